"""The built-in estimators: for each, its code, its options and what it is told."""

from dataclasses import asdict, dataclass, field
from functools import partial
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
from smoothrate.estimators.units import InputScale, Standardised


@dataclass(frozen=True)
class Entry:
    code: str  # module:name of a function of (task, options); loaded late, since it needs torch
    options: type[Options]
    told: str
    costly: bool = False  # `costly_repeats` applies to it
    prefers_cpu: bool = False  # one fit on each core beats one on a GPU, by count of operations
    needs: tuple[str, ...] = ()  # fields of the task that it cannot do without
    inputs: InputScale | None = "standard"  # None if it minds the units of x and y itself


_TOLD_NOISE = "σ"  # the loop's number of steps follows it

BUILT_IN = {
    "transformer-trained": Entry(
        "trained.ranked:transformer",
        TrainedOptions,
        "nothing",
        costly=True,
        prefers_cpu=True,
        inputs=None,
    ),
    "transformer-stock": Entry("baselines.stock:stock", StockOptions, "nothing", costly=True),
    "splines": Entry(
        "baselines.sorted_splines:splines", SplineOptions, "nothing", prefers_cpu=True, inputs=None
    ),
    "transformer": Entry(
        "searched.ranking:transformer",
        SearchOptions,
        "a†, σ, least a",
        prefers_cpu=True,
        needs=("a_dagger", "noise"),
        inputs="interval",
    ),
    "transformer-plain": Entry(
        "baselines.rivals:PlainTransformer", PlainOptions, _TOLD_NOISE, inputs="uniform"
    ),
    "ridge": Entry(
        "baselines.ridge:Ridge",
        RidgeOptions,
        "everything",
        prefers_cpu=True,
        needs=("basis",),
        inputs=None,
    ),
    "mlp": Entry("baselines.rivals:mlp", NetworkOptions, _TOLD_NOISE),
    "cnn": Entry("baselines.rivals:cnn", NetworkOptions, _TOLD_NOISE),
    "maxpool": Entry("baselines.rivals:maxpool", NetworkOptions, _TOLD_NOISE),
    "ssm": Entry("baselines.state_space:ssm", StateSpaceOptions, "nothing", costly=True),
    "knn": Entry(
        "baselines.neighbours:NearestNeighbours", NeighbourOptions, "nothing", inputs="uniform"
    ),
}


@dataclass(frozen=True)
class BuiltIn:
    """The factory of a built-in estimator, with the options that differ from its defaults."""

    name: str
    changes: dict[str, Any] = field(default_factory=dict)

    def __call__(self, task: Task) -> Estimator:
        entry = BUILT_IN[self.name]
        code = resolve_name(f"{__package__}.{entry.code}")
        make = partial(code, options=build(entry.options, self.changes))
        return Standardised(task, make, entry.inputs, labels=entry.inputs is not None)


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
