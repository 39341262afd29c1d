"""Every tool on one model, and then what they found, followed back through its training."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict, cast

import numpy as np

from grokadd.geometry.fit import line_and_circle_shares
from grokadd.geometry.layers import stream_label
from grokadd.inspect.aligned import Aligned, commonest_layout, contrasts, position_names
from grokadd.inspect.components import (
    Ablation,
    Lens,
    ablate,
    component_name,
    components,
    logit_lens,
    mean_attention,
)
from grokadd.inspect.interchange import Interchange, Patcher, carriers, interchange
from grokadd.inspect.probes import Probe, Prober, Site
from grokadd.models.model import Model
from grokadd.models.tracing import Opened, stream_names
from grokadd.models.transformer import Transformer
from grokadd.tasks.task import Problems, Task
from smoothrate._runkit.checks import InputError

MIN_PROBLEMS = 20
FIT_RATIO, PAIR_RATIO = 4, 5  # probes are fitted on 4 times the problems; pairs are a fifth
MIN_COST, MIN_RISE = 0.1, 0.1  # of an ablation's accuracy, and of a curve, to count as found
_FOLLOWED = 3  # of the costliest heads, and of the costliest parts


class Explanation(TypedDict):
    problems: int
    fitted: int  # the problems that the probes were fitted on
    positions: list[str]
    prompt_length: int
    streams: list[str]  # the hook points, or a user's layers, that probes and patches are put at
    accuracy: float
    attention: list[list[list[list[float]]]]  # (layer, head, query, key)
    ablation: list[Ablation]
    lens: Lens
    probes: dict[str, Probe]
    patching: dict[str, Interchange]


class Curve(TypedDict):
    tool: str
    name: str
    values: list[float]
    onset: int | None


class Timeline(TypedDict):
    steps: list[int]
    curves: list[Curve]


def onset(steps: Sequence[int], values: Sequence[float]) -> int | None:
    """The first step from which a curve stays past halfway from its first value to its last."""
    if values[-1] - values[0] < MIN_RISE:
        return None
    below = np.flatnonzero(np.array(values) < (values[0] + values[-1]) / 2)
    return steps[below[-1] + 1]


def _last_carrier(found: Interchange) -> Site | None:
    """The deepest place that holds the difference, short of the last stream, which always does."""
    for stream, positions in reversed(list(enumerate(carriers(found)))[1:-1]):
        if positions:
            return {"stream": stream, "position": int(np.argmax(found["flipped"][stream]))}
    return None


class Explainer:
    """The problems that the tools share. Any model of the task can then be put to them.

    Arguments:
        task: Spells the problems.
        train: Problems to fit the probes on, and to take the ablations' means from.
        test: Problems to score on. Those with the commonest lengths are used.
        size: How many of them to score on.
        sign: The name of the token between the operands.
        seed: Of the pairs that are patched, and of the shuffled control.
    """

    def __init__(
        self, task: Task, train: Problems, test: Problems, size: int, sign: str, seed: int = 0
    ) -> None:
        aligned = commonest_layout(task, test[: 8 * size])  # only some line up, or make a pair
        self.test = aligned[:size]
        self.fit = aligned.like(train[: 2 * FIT_RATIO * size])[: FIT_RATIO * size]
        if min(len(self.test), len(self.fit)) < MIN_PROBLEMS:
            raise InputError(
                f"only {len(self.fit)} training and {len(self.test)} test problems have tokens "
                f"that line up; give a cell with {MIN_PROBLEMS} or more of each"
            )
        rng = np.random.default_rng(seed)
        self.task, self.reference = task, self.fit[:size]
        self.positions = position_names(self.test, sign)
        self.prober = Prober(self.fit, self.test, rng)
        self.pairs = contrasts(aligned, max(MIN_PROBLEMS, size // PAIR_RATIO), rng)

    def _opened(self, model: Model) -> Transformer:
        """Probes and patches need only hook points. The other tools need the built-in's parts."""
        if isinstance(model, Transformer):
            return model
        return cast(Transformer, Opened(model, self.test.inputs.to(model.device)))

    def explain(self, given: Model, advance: Callable[[], object] = lambda: None) -> Explanation:
        """Run every tool that fits. `advance` is called `stages` times, for a progress bar."""
        model, has_heads = self._opened(given), isinstance(given, Transformer)
        streams = stream_names(model)
        ablation = ablate(model, self.test, self.reference, components(model)) if has_heads else []
        advance()
        probes, patching = self.prober.everywhere(model), {}
        advance()
        for name, pairs in self.pairs.items():
            patching[name] = interchange(model, pairs)
            advance()
        return {
            "problems": len(self.test),
            "fitted": len(self.fit),
            "positions": self.positions,
            "prompt_length": self.test.prompt_length,
            "streams": streams,
            "accuracy": self.test.accuracy(self.test.trace(model).logits),
            "attention": (
                mean_attention(model, self.test).tolist() if has_heads else [[]] * len(streams[1:])
            ),
            "ablation": ablation,
            "lens": logit_lens(model, self.test) if has_heads else {"accuracy": [], "loss": []},
            "probes": probes,
            "patching": patching,
        }

    @property
    def stages(self) -> int:
        return 2 + len(self.pairs)

    def _site_name(self, feature: str, site: Site) -> str:
        return f"{feature} at {self.positions[site['position']]}, {stream_label(site['stream'])}"

    def _measure_parts(
        self, model: Transformer, final: Explanation, test: Aligned, reference: Aligned
    ) -> dict[tuple[str, str], float]:
        names, found = self.positions, {}
        costly = [part for part in final["ablation"] if part["accuracy_cost"] >= MIN_COST]
        costly.sort(key=lambda part: -part["loss_cost"])
        patterns = mean_attention(model, test)
        for part in [part for part in costly if part["links"]][:_FOLLOWED]:
            query, key = part["links"][0]["query"], part["links"][0]["key"]
            name = f"{component_name(part)}, {names[query]} → {names[key]}"
            found["attention", name] = float(patterns[part["layer"], part["head"], query, key])
        for part in ablate(model, test, reference, costly[:_FOLLOWED]):
            found["ablation", component_name(part)] = part["accuracy_cost"]
        if (stream := model.config.layers - 1) > 0:
            accuracies = logit_lens(model, test)["accuracy"][stream]
            for token, accuracy in zip(names[test.prompt_length :], accuracies, strict=True):
                found["lens", f"{token}, {stream_label(stream)}"] = accuracy
        return found

    def _measure(self, given: Model, final: Explanation) -> dict[tuple[str, str], float]:
        """What `final` found, measured at the same places in a model; by tool and name."""
        model, half = self._opened(given), slice(len(self.test) // 2)  # there are many such models
        test, reference = self.test[half], self.reference[half]
        embedding = model.number_embeddings(self.task.number_tokens).numpy()
        found = {
            ("overall", "accuracy"): test.accuracy(test.trace(model).logits),
            ("overall", "circle, T = 10"): line_and_circle_shares(embedding)[1],
        }
        if final["ablation"]:
            found |= self._measure_parts(model, final, test, reference)
        sites = {
            name: site
            for name, probe in final["probes"].items()
            if (site := probe["first_computed"])
        }
        for name, score in self.prober.computed_at(model, sites).items():
            found["probes", self._site_name(name, sites[name])] = score
        for name, patching in final["patching"].items():
            if site := _last_carrier(patching):
                effect = Patcher(model, self.pairs[name]).patched(site)
                found["patching", self._site_name(name, site)] = effect["flipped"]
        return found

    def follow(self, models: Iterable[tuple[int, Model]], final: Explanation) -> Timeline:
        """When each finding of `final` appears in `models`, which come with their steps."""
        measured = {step: self._measure(model, final) for step, model in models}
        steps, curves = list(measured), []
        for tool, name in measured[steps[0]]:
            values = [found[tool, name] for found in measured.values()]
            curves.append(Curve(tool=tool, name=name, values=values, onset=onset(steps, values)))
        return {"steps": steps, "curves": curves}
