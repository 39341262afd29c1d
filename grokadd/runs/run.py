"""A run, read back from its folder."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from grokadd import upgrade
from grokadd.geometry.fit import axes_or_new, checked_periods, natural_periods
from grokadd.geometry.patching import intervene
from grokadd.geometry.report import embeddings_animation
from grokadd.models.engines import TorchEngine
from grokadd.models.export import to_transformer_lens
from grokadd.models.model import Model
from grokadd.models.scoring import decode
from grokadd.models.tracing import Edit, Trace, trace_model
from grokadd.models.transformer import Transformer
from grokadd.models.user_model import as_model, check_answers, own_module
from grokadd.runs.folder import (
    EMBEDDINGS,
    MODEL,
    Evaluation,
    RunResult,
    Tensors,
    kept_steps,
    read_checkpoint,
    read_final,
    read_history,
    read_kept,
    read_result,
)
from grokadd.runs.plan import KIND, RunPlan, plan_from_config
from grokadd.runs.start import new_model, read_origin, starting_weights, with_origin
from grokadd.runs.user_code import Factory, UserCode, user_code
from grokadd.tasks.modular import Modular
from grokadd.tasks.questions import TypedProblems, read_typed
from grokadd.tasks.settings import SPLITS
from grokadd.tasks.splits import only, stacked, trial_sequences
from grokadd.tasks.task import Problems, Sequences, Task
from grokadd.training.settings import PATTERNS
from smoothrate._runkit.checks import InputError, check_choice, check_integer
from smoothrate._runkit.folder import CONFIG, RESULT, as_path, read_config
from smoothrate._runkit.presentation import COLOURS, data_frame
from smoothrate._runkit.storage import DamagedFile, writing_to

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes

MAX_ACTIVATIONS = 2**30
_MOST_FRAMES = 60
_CURVES = {"train": "training", "test": "test", "unmirrored": "test, where b, a was not trained"}

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A trained model and its records, as `train` and `load_run` return them.

    Attributes:
        folder: Where the run is stored.
        model: A torch module from tokens to logits, on the CPU and in evaluation mode. It is a
            `Transformer`, or what a user's factory returned.
        history: The rows of `metrics.jsonl`, one for each evaluation.
        result: The contents of `result.json`; None until the run has ended.
        plan: The settings, with the recipe, the task and the model's sizes that follow from them.
        snapshots: The number embeddings at each evaluation, which `embeddings` looks up.
        step: The step whose weights `model` holds. `history` and `result` cover the whole run.
    """

    folder: Path
    model: nn.Module
    history: list[Evaluation]
    result: RunResult | None
    plan: RunPlan
    snapshots: Tensors
    step: int

    def __repr__(self) -> str:
        status = self.result["status"] if self.result else "unfinished"
        test = self.result and self.result["test"]
        score = f", test accuracy {test['accuracy']:.2%}" if test else ""
        about = f"{self.settings.recipe}, step {self.step:,}, {status}{score}"
        return f"Run({str(self.folder)!r}, {about})"

    def to_frame(self) -> Any:
        """The history as a pandas DataFrame. A split's column, such as `test`, is its accuracy."""

        def flat(row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
            for name, value in row.items():
                if name == "beyond":
                    yield from ((kind, n["correct"] / n["total"]) for kind, n in value.items())
                    continue
                yield name, value["accuracy"] if isinstance(value, dict) else value
                if isinstance(value, dict) and "loss" in value:
                    yield f"{name}_loss", value["loss"]

        return data_frame([dict(flat(row)) for row in self.history])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Training and test accuracy by step, on `ax` or on new axes, which it returns."""
        ax = axes_or_new(ax, 7, 4)
        curves = learning_curves(self, self.plan.data.cells)
        for colour, (name, label) in zip(COLOURS, _CURVES.items(), strict=False):
            if name in curves:
                ax.plot(curves["step"], curves[name], color=colour, label=label)
        ax.set(xlabel="step", ylabel="accuracy", ylim=(-0.02, 1.02))
        ax.legend(frameon=False)
        return ax

    def animate(
        self, out: str | PathLike[str] | None = None, period: float | None = None
    ) -> "FuncAnimation":
        """The number embeddings through training, on the plane of their final circle.

        Arguments:
            out: A GIF file to write; by default nothing is written.
            period: The circle's; by default 10, or that of a modular run's strongest frequency.

        Returns:
            A matplotlib animation of up to 60 evaluations. `to_jshtml()` plays it in a notebook.
        """
        path = None if out is None else as_path("out", out)
        if path is not None and (path.suffix.lower() != ".gif" or path.is_dir()):
            raise InputError(f"out is {str(path)!r}; name a .gif file, or use the result's save")
        found = {row["step"]: self.embeddings(row["step"]) for row in self.history}
        with suppress(InputError):  # a run that began from given weights may not have kept them
            found = {0: self.embeddings(0)} | found
        steps = [step for step, rows in found.items() if np.isfinite(rows).all()]
        if len(steps) < 2 or not np.diff(final := found[steps[-1]], axis=0).any():
            raise InputError(
                f"{self.folder} has no number embeddings at two steps; give a run with an "
                "nn.Embedding and number_tokens, which has been evaluated"
            )
        chosen = natural_periods(self.task, final)[0] if period is None else period
        picks = np.linspace(0, len(steps) - 1, _MOST_FRAMES).round().astype(int)
        frames = {steps[pick]: found[steps[pick]].astype(float) for pick in picks}
        animation = embeddings_animation(frames, checked_periods([chosen])[0], self.plot)
        if path is not None:
            with writing_to(path.parent):
                animation.save(path, writer="pillow", dpi=90)
        return animation

    @property
    def settings(self) -> Any:
        """The run's settings as attributes, with every default filled in."""
        return self.plan.settings

    @property
    def task(self) -> Task:
        """What the model was trained on, with its tokens."""
        return self.plan.task

    @cached_property
    def _trial(self) -> Sequences:
        return trial_sequences(self.task)

    @cached_property
    def network(self) -> Model:
        """`model`, with the methods that scoring and analysis ask of any model."""
        if isinstance(self.model, Model):
            return self.model
        return as_model(self.model, self.task, self._trial)

    def check_answers(self) -> None:
        """Refuse a user's model whose scores would not be what it answers."""
        diverged = self.result and self.result["status"] == "diverged"  # which has no score
        if self.plan.user.model is not None and not diverged:
            check_answers(self.network, self.task, self._trial, self.step)

    def _transformer(self, wanted: str) -> Transformer:
        if not isinstance(self.model, Transformer):
            raise InputError(
                f"{wanted} needs the built-in transformer, and this run has its own model; "
                "put torch hooks on run.model"
            )
        return self.model

    @property
    def kept_steps(self) -> list[int]:
        """The steps whose weights `keep_every` kept, which `load_run` opens."""
        return kept_steps(self.folder)

    def answer(self, problems: Iterable[str]) -> list[int | None]:
        """Decode greedily.

        Arguments:
            problems: Texts such as "123+45".

        Returns:
            The model's answer to each; None where it gives no number.
        """
        operands = read_typed(self.task, problems).operands
        self.check_answers()
        return decode(TorchEngine(self.network), self.task, operands)

    def encode(self, problems: Iterable[str]) -> torch.Tensor:
        """Spell problems as the model reads them.

        Arguments:
            problems: Texts such as "123+45", which gives `BOS a + b =`, or "123+45=168", which
                adds that answer, right or wrong, and `EOS`.

        Returns:
            Tokens (problems, length) for `model`, padded on the right with `task.pad_token`.
        """
        tokens = read_typed(self.task, problems).encode().tokens
        return torch.from_numpy(tokens).long().to(self.network.device)

    def trace(
        self,
        problems: Iterable[str],
        edits: Mapping[str, Edit] | None = None,
        *,
        names: Collection[str] | None = None,
    ) -> Trace:
        """Run the model once, and read or edit its activations, named as in TransformerLens.

        The activations of your own model are the outputs of its modules, under their own names.

        Arguments:
            problems: Texts as for `encode`. "123+45=168" covers the answer's positions too.
            edits: For a name such as "blocks.1.attn.hook_z", a function that returns the
                activation's replacement, or changes it in place and returns None.
            names: The activations to keep; by default all of them.

        Returns:
            A `Trace`, with `logits`, `tokens`, and `trace[name]` for each activation after its
            edit. All are tensors without gradients, and shorter problems are padded on the right.
        """
        return trace_model(self.network, self.encode(problems), edits, names=names)

    def to_transformer_lens(self) -> Any:
        """A copy of the model as a `TransformerBridge`, with the same logits for `encode`'s tokens.

        It needs TransformerLens 4.5, which has no architecture for coupled positions, for rotary
        ones in the paper's layers, or for your own model.
        """
        return to_transformer_lens(self.model)

    def activations(self, problems: Iterable[str]) -> NDArray[np.float32]:
        """The residual stream after each layer, at the tokens `BOS a + b =`.

        Arguments:
            problems: Texts such as "123+45". An answer after "=" is left out, with a warning.

        Returns:
            (layers, problems, tokens, width). Places past the end of a shorter problem hold NaN.
        """
        typed = read_typed(self.task, problems)
        if any(answer is not None for answer in typed.answers):
            _log.warning(
                "note: activations leaves out the answer after '='; run.trace reads its tokens too"
            )
        return self._prompt_streams(typed.operands)

    @torch.no_grad()
    def _prompt_streams(self, problems: Problems) -> NDArray[np.float32]:
        model = self._transformer("the residual stream")
        prompts = TypedProblems(self.task, problems, [None] * len(problems)).encode()
        values = prompts.tokens.size * self.settings.width * self.settings.layers
        check_integer("layers × problems × tokens × width", values, 1, MAX_ACTIVATIONS)
        tokens = torch.from_numpy(prompts.tokens).long().to(model.device)
        streams = torch.stack(model.eval().residual_streams(tokens)).cpu().numpy()
        streams[:, np.arange(tokens.shape[1]) > prompts.stop[:, None]] = np.nan
        return streams

    def operand_streams(self) -> NDArray[np.float32]:
        """The residual stream at a first operand of one token, which nothing later can affect.

        Returns:
            (layers, numbers, width), for each number that has a token of its own.
        """
        problems = np.zeros((len(self.task.number_tokens), len(self.task.operand_names)), np.int64)
        problems[:, 0] = np.arange(len(problems))
        prompts = self.task.encode(problems[:2]).tokens
        position = int(np.argmax(prompts[0] != prompts[1]))
        return self._prompt_streams(problems)[:, :, position]

    def embeddings(self, step: int | None = None) -> NDArray[np.float32]:
        """The embeddings of the number tokens: 0 to 99, the ten digits, or the residues.

        Arguments:
            step: 0, the step of an evaluation in `history`, or one of `kept_steps`; by default
                the model as it is.

        Returns:
            (numbers, width).
        """
        if step is None:
            return self.network.number_embeddings(self.task.number_tokens).numpy()
        if str(step) in self.snapshots:
            return self.snapshots[str(step)].numpy().copy()
        if step in self.kept_steps:
            return read_run(self.folder, self.plan, step).embeddings()
        if str(step) != "0":
            raise InputError(f"step {step!r} was not evaluated; take a step from run.history")
        if (origin := read_origin(self.folder)) and origin.embeddings is not None:
            return origin.embeddings.numpy()
        if self.settings.from_run or self.settings.embedding not in (None, *PATTERNS):
            raise InputError(f"{self.folder} did not keep its step 0; read it from its source")
        model = new_model(self.plan)
        starting_weights(self.plan, model)
        return model.number_embeddings(self.task.number_tokens).numpy()

    def problems(self, split: str) -> Problems:
        """The problems of one split.

        Arguments:
            split: "train", "validation" or "test".

        Returns:
            Their operands, (problems, 2), cell by cell; a fixed sample if the task draws them.
            Validation and test lack those that a run which this one descends from trained on.
        """
        check_choice("split", split, SPLITS)
        return stacked(self.plan.problems(split))

    def patch_helix(self, periods: Sequence[float] = (10,)) -> dict[str, Any]:
        """Remove, keep and rotate the embeddings' helix, and score a copy of the model again.

        Arguments:
            periods: Those of the helix's circles.

        Returns:
            Accuracies on test problems of the trained cells, as `helix --patch --json` prints them.
        """
        if isinstance(self.task, Modular) or self.plan.user.task is not None:
            raise InputError(
                "patching moves the last decimal digit of b, which this run's task does not "
                "spell; drop --patch"
            )
        problems = stacked(only(self.plan.problems("test"), self.settings.cells))
        return intervene(self._transformer("patching"), self.task, problems, periods)


def learning_curves(run: Run, cells: tuple[str, ...]) -> dict[str, list[float]]:
    """Steps, and accuracy on the trained `cells` together, each weighted by its size.

    The curves are "train", "test" and "unmirrored". One that some evaluation lacks is left out.
    """
    sizes = {cell: run.task.training_size(cell, run.settings.split_seed) for cell in cells}

    def accuracy(row: Evaluation, split: str) -> float | None:
        scores: Mapping[str, Any] = row
        counts = {c: n for c, n in scores.get(split, {}).get("cells", {}).items() if c in cells}
        whole = row["test"]["cells"] if split == "unmirrored" else counts
        weights = [sizes[cell] * n["total"] / whole[cell]["total"] for cell, n in counts.items()]
        shares = [n["correct"] / n["total"] for n in counts.values()]
        return float(np.average(shares, weights=weights)) if counts else None

    curves: dict[str, list[float]] = {"step": [row["step"] for row in run.history]}
    for split in ("train", "test", "unmirrored"):
        curve = [found for row in run.history if (found := accuracy(row, split)) is not None]
        if len(curve) == len(run.history):
            curves[split] = curve
    return curves


def load_run(
    folder: str | PathLike[str],
    step: int | None = None,
    *,
    task: Task | None = None,
    model: Factory | None = None,
) -> Run:
    """Open a run folder, without writing to it, and without running any code that it names.

    Arguments:
        folder: What `train` or `grokadd run` got as `out`.
        step: Open the weights of this step, which `keep_every` kept; by default the latest.
        task: The task that `train` was given, if any. One that gives other problems is refused.
        model: The factory that `train` was given, if any. A changed one gets a warning.

    Returns:
        The `Run`. An unfinished one opens at its latest checkpoint.
    """
    path = as_path("folder", folder)
    run = read_run(path, _stored_plan(path, user_code(task, model)), step)
    try:
        run.check_answers()
    except InputError as fault:  # what was stored still opens, though it will give no answers
        _log.warning("note: the scores in %s are not what its model answers: %s", path, fault)
    return run


def _stored_plan(folder: Path, user: UserCode) -> RunPlan:
    config = read_config(folder / CONFIG, KIND)
    changes = user.changes(config)
    if "task" in changes:
        raise InputError(f"{folder} has another task ({changes['task']}); give the one it had")
    if "model" in changes:  # as with hooks added for an analysis; the weights must still fit
        _log.warning("note: %s had another model (%s)", folder, changes["model"])
    return plan_from_config(config, user=user)


def read_run(
    path: Path, plan: RunPlan, step: int | None = None, result: RunResult | None = None
) -> Run:
    """`load_run`, for a caller that has the folder's plan, and maybe a result not yet written."""
    plan = with_origin(path, plan)
    if result is None and (path / RESULT).exists():
        result = read_result(path, plan)
    if result is not None:
        weights, embeddings = (read_final(path, name, result) for name in (MODEL, EMBEDDINGS))
        history, latest = read_history(path, embeddings), result["steps"]
        result["helix"] = upgrade.helix(result["helix"], embeddings.get(str(latest), ()))
    elif checkpoint := read_checkpoint(path, plan):
        history, latest = checkpoint.progress.history, checkpoint.progress.step
        weights, embeddings = checkpoint.weights, checkpoint.embeddings
    else:
        raise InputError(f"{path} holds no weights yet; let its training run first")
    if step is not None and step != latest:
        weights = read_kept(path, step)
    model = own_module(new_model(plan)).cpu().eval()
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        if plan.user.model is not None:
            raise InputError(
                f"the weights in {path} do not fit this model; give the one that it had"
            ) from None
        raise DamagedFile(f"the weights in {path} do not fit its {CONFIG}; restore it") from None
    return Run(
        path, model, history, result, plan, embeddings, latest if step is None else int(step)
    )
