"""Does an idea make a model generalise sooner? Named arms on paired seeds, each tuned alike."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from os import PathLike
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np
import torch

from grokadd.comparisons.run_set import RunSet
from grokadd.comparisons.statistics import RISEN, STAGES, exact_interval
from grokadd.comparisons.verdicts import NOT_TESTABLE, name_interval
from grokadd.geometry.fit import axes_or_new
from grokadd.models.engines import open_engine
from grokadd.runs.folder import EMBEDDINGS, read_final, read_history, read_result
from grokadd.runs.plan import RunPlan, Runs, inherited, refuse_idle, resolve, with_plain_paths
from grokadd.runs.recipes import RECIPES, Recipe
from grokadd.runs.start import check_start, new_model
from grokadd.runs.trainer import Trainer
from grokadd.runs.training import Options
from grokadd.runs.user_code import STEP_PARTS, split_request
from grokadd.training.ranks import Ranks
from smoothrate._runkit.checks import InputError, check_flag, check_integer, check_seed
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.folder import (
    REPORT,
    RESULT,
    as_path,
    environment,
    refuse_changes,
    stored_config,
)
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.presentation import (
    COLOURS,
    data_frame,
    literal,
    save_figure,
    table,
    write_csv,
)
from smoothrate._runkit.resumable import completed
from smoothrate._runkit.storage import write_atomic, write_json

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KIND = "grokadd comparison"
MAX_ARMS, MAX_SEEDS, _LONGEST_NAME = 32, 1000, 100
SMALLEST = 1.1  # the least speed-up that matters
_SEARCHED, _FACTORS = ("lr", "weight_decay"), (1, 2, 0.5)  # a tie goes to the first
_PILOT_OFFSET = 10**6  # past any seed that is reported


@dataclass(frozen=True)
class Timing:
    """When one run generalised. One that never did counts its whole budget."""

    seed: int
    steps: float
    seconds: float
    reached: bool
    curve: tuple[list[int], list[float]]


def _timing(folder: Path, plan: RunPlan, split: str) -> Timing:
    result = read_result(folder, plan)
    history: list[Any] = read_history(folder, read_final(folder, EMBEDDINGS, result))
    if split == "test" and all("unmirrored" in row for row in history):
        split = "unmirrored"
    steps = [0, *(row["step"] for row in history)]
    accuracy = [0.0, *(row[split]["accuracy"] for row in history)]
    level = plan.training.stop_at or RISEN
    after = next((index for index, value in enumerate(accuracy) if value >= level), None)
    taken = float(plan.steps)
    if after is not None:  # between two evaluations, so that close arms do not tie
        taken = float(
            np.interp(level, accuracy[after - 1 : after + 1], steps[after - 1 : after + 1])
        )
    seconds = result["wall_seconds"] * taken / max(1, result["steps"])
    return Timing(plan.training.seed, taken, seconds, after is not None, (steps[1:], accuracy[1:]))


@dataclass(frozen=True)
class Arm:
    """One arm of a `Comparison`, beside its baseline.

    Attributes:
        name: Its key among the arms.
        speedup: The median over seeds of the baseline's steps to generalise over this arm's.
        interval: That median's exact interval of at least 95%; (0, inf) with under six seeds.
        verdict: On "this arm generalises sooner": "holds", "negligible" (within 10% either way),
            "fails", "undecided" or, if no run of either got there, "not testable".
        bound: None; or, since some run never got there, "lower", "upper" or "both", which says
            that the true speed-up may be larger, smaller, or either.
        speedup_in_seconds: As `speedup`, by the clock.
        lr: Its learning rate, after any search.
        weight_decay: Likewise.
        timings: Each seed's `steps`, `seconds`, and whether it `reached` the level.
    """

    name: str
    speedup: float
    interval: tuple[float, float]
    verdict: str
    bound: str | None
    speedup_in_seconds: float
    lr: float
    weight_decay: float
    timings: tuple[Timing, ...]

    def __repr__(self) -> str:
        low, high = self.interval
        sign = {"lower": "≥ ", "upper": "≤ ", "both": "≈ "}.get(self.bound or "", "")
        return f"{sign}{self.speedup:.2f}× ({low:.2f} to {high:.2f}), {self.verdict}"


def judge_arm(name: str, plan: RunPlan, own: list[Timing], baseline: list[Timing]) -> Arm:
    pairs = list(zip(baseline, own, strict=True))
    gains = [math.log(base.steps / mine.steps) for base, mine in pairs]
    interval = exact_interval(gains)
    # A run that never got there may have needed any number of steps.
    lows = [
        gain if mine.reached else -math.inf for gain, (_, mine) in zip(gains, pairs, strict=True)
    ]
    highs = [
        gain if base.reached else math.inf for gain, (base, _) in zip(gains, pairs, strict=True)
    ]
    verdict = name_interval(exact_interval(lows)[0], exact_interval(highs)[1], math.log(SMALLEST))
    larger, smaller = (not all(each.reached for each in runs) for runs in (baseline, own))
    bound = "both" if larger and smaller else "lower" if larger else "upper" if smaller else None
    if not any(each.reached for each in (*baseline, *own)):
        verdict = NOT_TESTABLE
    if own is baseline:
        interval, verdict, bound = (0.0, 0.0), "baseline", None
    return Arm(
        name=name,
        speedup=math.exp(median(gains)),
        interval=(math.exp(interval[0]), math.exp(interval[1])),
        verdict=verdict,
        bound=bound,
        speedup_in_seconds=median(base.seconds / mine.seconds for base, mine in pairs),
        lr=plan.optimizer.lr,
        weight_decay=plan.optimizer.weight_decay,
        timings=tuple(own),
    )


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Mapping[str, Arm]):
    """What `compare` found: an `Arm` for each name, the baseline first.

    Attributes:
        arms: The arms, by name.
        folder: Where the runs and the report are stored.
    """

    arms: dict[str, Arm]
    folder: Path

    def __getitem__(self, name: str) -> Arm:
        return self.arms[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arms)

    def __len__(self) -> int:
        return len(self.arms)

    def __repr__(self) -> str:
        rows = (
            [
                name,
                f"{arm.lr:g}",
                f"{arm.weight_decay:g}",
                f"{sum(each.reached for each in arm.timings)} of {len(arm.timings)}",
                f"{median(each.steps for each in arm.timings):,.0f}",
                "" if arm.verdict == "baseline" else repr(arm),
                f"{arm.speedup_in_seconds:.2f}×",
            ]
            for name, arm in self.items()
        )
        header = ["arm", "lr", "weight decay", "get there", "steps", "speed-up", "in seconds"]
        return table(header, rows)

    def rows(self) -> list[dict[str, Any]]:
        """A row for each arm and seed."""
        return [
            {"arm": name, "seed": each.seed, "steps": each.steps, "seconds": each.seconds}
            | {"reached": each.reached, "lr": arm.lr, "weight_decay": arm.weight_decay}
            | {"speedup": arm.speedup, "verdict": arm.verdict}
            for name, arm in self.items()
            for each in arm.timings
        ]

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each arm and seed."""
        return data_frame(self.rows())

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Each seed's test accuracy through training, on `ax` or on new axes, which it returns."""
        ax = axes_or_new(ax, 7, 4)
        for index, (name, arm) in enumerate(self.items()):
            label = literal(f"{name}: {arm!r}" if index else name)
            for each in arm.timings:
                ax.plot(*each.curve, color=COLOURS[index % len(COLOURS)], linewidth=1, label=label)
                label = ""
        ax.set(
            xlabel="step", ylabel="test accuracy, where b, a was not trained", ylim=(-0.02, 1.02)
        )
        ax.legend(
            frameon=False, fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2
        )
        return ax


class _Stage(RunSet):
    """The pilots or the reported runs, in the comparison's folder."""

    def __init__(self, folder: Path, runs: Runs, resources: Resources, config: dict[str, Any]):
        super().__init__(folder, runs, resources, Options(figures=False))
        self.config = config

    def checked_config(self) -> dict[str, Any]:
        if stored := stored_config(self.folder, KIND):
            refuse_changes(
                self.folder, stored, {name: self.config[name] for name in ("seed", "tune")}
            )
        super().checked_config()
        return self.config

    def refuse_failures(self) -> None:
        for folder, reason in self.failures.items():
            raise InputError(f"the run {folder.name} failed ({reason}); the others are kept")


def _plan(settings: Mapping[str, Any], recipes: dict[str, Recipe]) -> RunPlan:
    request, user = split_request(settings)
    request = with_plain_paths(request)
    plan = resolve(inherited(request, None, user) | request, None, user, recipes)
    refuse_idle(request, plan)
    return plan


def _try_a_step(name: str, plan: RunPlan) -> None:
    """So that an arm's faulty part is refused now, and not after the other arms have run."""
    if not plan.user.records.keys() & set(STEP_PARTS):
        return
    try:
        check_start(plan)
        with open_engine(new_model(plan), 1) as engine:
            Trainer(plan, engine, Ranks(torch.device("cpu"))).train_block(limit=1)
    except InputError as error:
        raise InputError(f"in the arm {name!r}, {error}") from error.__cause__


def _with(plan: RunPlan, seed: int, **rates: Any) -> RunPlan:
    training, optimizer = replace(plan.training, seed=seed), replace(plan.optimizer, **rates)
    return replace(plan, training=training, optimizer=optimizer)


def _candidates(plan: RunPlan, fixed: Mapping[str, Any]) -> list[dict[str, float]]:
    """Half and twice each rate. One that the arm itself sets is part of its idea, and is kept."""
    values = (
        dict.fromkeys(
            plan.values[name] * factor for factor in ((1,) if name in fixed else _FACTORS)
        )
        for name in _SEARCHED
    )
    return [dict(zip(_SEARCHED, pair, strict=True)) for pair in product(*values)]


def _check_arms(arms: Any) -> None:
    if not (isinstance(arms, Mapping) and all(isinstance(arm, Mapping) for arm in arms.values())):
        raise InputError('arms is not a dict of settings; give one like {"base": {}, "mine": {…}}')
    check_integer("the number of arms", len(arms), 2, MAX_ARMS)
    folders = set()
    for name, arm in arms.items():
        if not (isinstance(name, str) and 0 < len(quote(name, safe="")) <= _LONGEST_NAME):
            raise InputError(f"an arm is called {name!r}; give it a short text as its name")
        if name.lower() in folders:
            raise InputError(f"two arms are called {name.lower()!r}, but for case; rename one")
        folders.add(name.lower())
        if taken := arm.keys() & {"seed", "stop_at"}:
            raise InputError(f"the arm {name!r} sets {taken.pop()}, which all must share; move it")


def compare(
    arms: Mapping[str, Mapping[str, Any]],
    recipe: str = "modular-fast",
    seeds: int = min(STAGES),
    tune: bool = True,
    out: str | PathLike[str] = "runs/compare",
    *,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Measure how much sooner each arm generalises than the first, and judge that.

    A run generalises when it reaches 90%, or the setting `stop_at`, on test problems whose mirror
    was not trained, and it ends there.

    Arguments:
        arms: For each name, any arguments of `train` that say how to train. The first arm is the
            baseline.
        recipe: The recipe of all arms that name none.
        seeds: How many seeds each arm gets. Six are the fewest that can give a verdict.
        tune: Whether each arm first tries half and twice its learning rate and weight decay, on a
            seed of its own, and keeps the pair that generalises soonest on validation problems.
            A rate that the arm itself sets is not searched.
        out: The folder. A second call resumes it, and may add arms and seeds.
        seed: The first seed; the others follow it.
        device: "auto", "cpu" or "cuda".
        workers: Processes; by default one for each core. With 1, runs train in this process.
        scheduler: The address of a Dask scheduler, to train on its workers.
        progress: Whether to show a progress bar.
        settings: Further arguments of `train`, which all arms share.

    Returns:
        A `Comparison`, which maps each name to its `Arm`.
    """
    _check_arms(arms)
    check_integer("seeds", seeds, 1, MAX_SEEDS)
    check_seed("seed", seed)
    check_flag("tune", tune)
    folder, resources = as_path("out", out), Resources.for_a_call(device, workers, None, scheduler)
    recipes = RECIPES | (stored_config(folder, KIND) or {}).get("recipes", {})
    config = {"kind": KIND, "arms": list(arms), "seed": seed, "seeds": seeds, "tune": tune}
    config["recipes"] = recipes  # so that a run added later matches the earlier ones
    shared = {"recipe": recipe, "stop_at": RISEN} | settings
    plans = {name: _plan(shared | dict(arm), recipes) for name, arm in arms.items()}
    if scheduler is None and resolve_device(device) == "cpu":  # a part may need its own device
        for name, plan in plans.items():
            _try_a_step(name, plan)

    def members(name: str) -> Runs:
        paths = {
            each: f"runs/{quote(name, safe='')}-seed{each}" for each in range(seed, seed + seeds)
        }
        return {folder / path: _with(plans[name], each) for each, path in paths.items()}

    if tune:
        pilots: dict[str, Runs] = {name: {} for name in arms}
        for name, plan in plans.items():
            for rates in _candidates(plan, arms[name]):
                label = "{},lr={lr:g},weight_decay={weight_decay:g}".format(
                    quote(name, safe=""), **rates
                )
                pilots[name][folder / "pilots" / label] = _with(plan, seed + _PILOT_OFFSET, **rates)
        runs = {path: plan for each in pilots.values() for path, plan in each.items()}
        with completed(
            [stage := _Stage(folder, runs, resources, config)], resources, "pilots", shown=progress
        ):
            stage.refuse_failures()
        plans = {name: min(each.items(), key=_slowness)[1] for name, each in pilots.items()}

    by_arm = {name: members(name) for name in arms}
    by_seed = zip(*(each.items() for each in by_arm.values()), strict=True)
    stage = _Stage(folder, dict(pair for row in by_seed for pair in row), resources, config)
    with completed([stage], resources, "runs", shown=progress):
        stage.refuse_failures()
        timings = {
            name: [_timing(*run, "test") for run in runs.items()] for name, runs in by_arm.items()
        }
        baseline = next(iter(timings.values()))
        judged = {name: judge_arm(name, plans[name], timings[name], baseline) for name in arms}
        _write_report(found := Comparison(judged, folder), tune)
    return found


def _slowness(pilot: tuple[Path, RunPlan]) -> tuple[float, float]:
    """Among pilots that never got there, the one that ended highest is the least slow."""
    timing = _timing(*pilot, "validation")
    return timing.steps, 0.0 if timing.reached else -(timing.curve[1] or [0.0])[-1]


def _write_report(found: Comparison, tuned: bool) -> None:
    folder, rows = found.folder, found.rows()
    save_figure(found.plot().figure, folder / "compare")  # type: ignore[arg-type]
    write_csv(folder / "runs.csv", list(rows[0]), (list(row.values()) for row in rows))
    method = (
        "A speed-up is the median over paired seeds of the baseline's steps to generalise over the "
        "arm's, with its exact interval. A run that never gets there counts its whole budget, "
        "which makes the speed-up a bound. "
        + ("Each arm had the same search." if tuned else "No arm was tuned.")
    )
    page = ["# A comparison", "![compare](compare.png)", repr(found), method]
    write_atomic(folder / REPORT, "\n\n".join(page) + "\n")
    arms = {
        name: {key: value for key, value in vars(arm).items() if key != "timings"}
        | {"interval": [end if math.isfinite(end) else None for end in arm.interval]}
        for name, arm in found.items()
    }
    write_json(folder / RESULT, {"arms": arms, "runs": rows} | environment())
