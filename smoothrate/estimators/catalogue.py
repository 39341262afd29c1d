"""The built-in estimators: for each, its code, its options and what it is told."""

from dataclasses import asdict, dataclass, field
from pkgutil import resolve_name
from typing import Any

from smoothrate._runkit.checks import check_choice
from smoothrate._runkit.settings import build
from smoothrate.estimators.baselines.options import (
    NeighbourOptions,
    NetworkOptions,
    PlainOptions,
    RidgeOptions,
    SplineOptions,
    StateSpaceOptions,
    StockOptions,
)
from smoothrate.estimators.options import Options
from smoothrate.estimators.searched.options import SearchOptions
from smoothrate.estimators.task import Estimator, Task
from smoothrate.estimators.trained.options import TrainedOptions


@dataclass(frozen=True)
class Entry:
    code: str  # module:name of a function of (task, options); loaded late, since it needs torch
    options: type[Options]
    told: str
    costly: bool = False  # `costly_repeats` applies to it
    prefers_cpu: bool = False  # one fit on each core beats one on a GPU, by count of operations
    needs: tuple[str, ...] = ()  # fields of the task that it cannot do without


_TOLD_NOISE = "σ"  # the loop's number of steps follows it

BUILT_IN = {
    "transformer-trained": Entry(
        "trained.ranked:transformer",
        TrainedOptions,
        "nothing",
        costly=True,
        prefers_cpu=True,
    ),
    "transformer-stock": Entry("baselines.stock:stock", StockOptions, "nothing", costly=True),
    "splines": Entry(
        "baselines.sorted_splines:splines", SplineOptions, "nothing", prefers_cpu=True
    ),
    "transformer": Entry(
        "searched.ranking:transformer",
        SearchOptions,
        "a†, σ, least a",
        prefers_cpu=True,
        needs=("a_dagger", "noise"),
    ),
    "transformer-plain": Entry("baselines.rivals:PlainTransformer", PlainOptions, _TOLD_NOISE),
    "ridge": Entry(
        "baselines.ridge:Ridge", RidgeOptions, "everything", prefers_cpu=True, needs=("basis",)
    ),
    "mlp": Entry("baselines.rivals:mlp", NetworkOptions, _TOLD_NOISE),
    "cnn": Entry("baselines.rivals:cnn", NetworkOptions, _TOLD_NOISE),
    "maxpool": Entry("baselines.rivals:maxpool", NetworkOptions, _TOLD_NOISE),
    "ssm": Entry("baselines.state_space:ssm", StateSpaceOptions, "nothing", costly=True),
    "knn": Entry("baselines.neighbours:NearestNeighbours", NeighbourOptions, "nothing"),
}


@dataclass(frozen=True)
class BuiltIn:
    """The factory of a built-in estimator, with the options that differ from its defaults."""

    name: str
    changes: dict[str, Any] = field(default_factory=dict)

    def __call__(self, task: Task) -> Estimator:
        entry = BUILT_IN[self.name]
        return resolve_name(f"{__package__}.{entry.code}")(task, build(entry.options, self.changes))


def estimator(name: str, **options: Any) -> BuiltIn:
    """The factory of a built-in estimator, to tune or to wrap.

    Arguments:
        name: As for `--estimators`, such as "transformer-trained".
        options: Constants to change. A misspelt one is refused with the list of those that exist,
            and a sweep's `config.json` shows their values.

    Returns:
        A function from a `Task` to an object with `fit` and `predict`.
    """
    check_choice("the estimator", name, BUILT_IN)
    checked = asdict(build(BUILT_IN[name].options, options))
    return BuiltIn(name, {option: checked[option] for option in options})
