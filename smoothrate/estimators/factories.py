"""Factories of estimators: the built-ins by name, and adapters for scikit-learn and torch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from smoothrate._runkit import settings
from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError, check_choice, check_flag
from smoothrate.estimators.interface import (
    Estimator,
    Factory,
    InputScale,
    Standardised,
    Task,
    Units,
    has_known_units,
    measured_units,
    windows,
)
from smoothrate.estimators.options import (
    PLAIN_LOOP,
    FrozenOptions,
    LayerOptions,
    LoopOptions,
    NeighbourOptions,
    NetworkOptions,
    Options,
    PlainOptions,
    ReluOptions,
    RidgeOptions,
    SearchOptions,
    SplineOptions,
    StateSpaceOptions,
    StockOptions,
    TrainerOptions,
    TransformerOptions,
    TreeOptions,
)

Values = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    code: str  # module:name of a function of (task, options); loaded late, since it needs torch
    options: type[Options]
    told: str
    inputs: InputScale | None = "standard"  # None if it minds the units of x and y itself
    costly: bool = False  # `costly_repeats` applies to it
    bounded: bool = False  # it keeps to the task's `max_weight` and `max_nonzeros`
    ranks: bool = False  # on piecewise targets, its design knows that tokens are ranked
    prefers_cpu: bool = False  # one fit on each core beats one on a GPU, by count of operations
    needs: tuple[str, ...] = ()  # fields of the task that it cannot do without


BUILT_IN = {
    "transformer-trained": Entry(
        "trained.transformer:TrainedTransformer", TransformerOptions, "nothing", "uniform",
        costly=True, bounded=True, prefers_cpu=True,
    ),
    "transformer-stock": Entry("rivals:stock", StockOptions, "nothing", costly=True),
    "splines": Entry(
        "classical:splines", SplineOptions, "nothing", None, ranks=True, prefers_cpu=True
    ),
    "transformer": Entry(
        "searched.transformer:transformer", SearchOptions, "a†, σ, least a", "interval",
        bounded=True, ranks=True, prefers_cpu=True, needs=("a_dagger", "noise"),
    ),
    "transformer-plain": Entry(
        "rivals:PlainTransformer", PlainOptions, "nothing", "uniform", bounded=True
    ),
    "ridge": Entry(
        "classical:Ridge", RidgeOptions, "everything", None, prefers_cpu=True, needs=("basis",)
    ),
    "mlp": Entry("rivals:mlp", NetworkOptions, "nothing"),
    "cnn": Entry("rivals:cnn", NetworkOptions, "nothing"),
    "maxpool": Entry("rivals:maxpool", NetworkOptions, "nothing"),
    "ssm": Entry("rivals:ssm", StateSpaceOptions, "nothing", costly=True),
    "knn": Entry("classical:NearestNeighbours", NeighbourOptions, "nothing", "uniform"),
    "transformer-relu": Entry(
        "relu.ranking_descent:transformer", ReluOptions, "nothing", None,
        costly=True, bounded=True, ranks=True, prefers_cpu=True,
    ),
    "transformer-frozen": Entry(
        "trained.transformer:TrainedTransformer", FrozenOptions, "nothing", "uniform",
        costly=True, bounded=True, prefers_cpu=True,
    ),
    "gated-convolution": Entry("rivals:gated_convolution", LayerOptions, "nothing"),
    "linear-attention": Entry("rivals:linear_attention", LayerOptions, "nothing"),
    "trees": Entry("classical:BoostedTrees", TreeOptions, "nothing", prefers_cpu=True),
}  # fmt: skip
DESIGN = "design"  # among a sweep's options: another built-in, for which the name stands there
FROM_TORCH = "from_torch"  # in a sweep's options, those of the loop that trains users' modules
_OPTIONS = {name: entry.options for name, entry in BUILT_IN.items()} | {FROM_TORCH: LoopOptions}


def _table(name: str, value: object) -> Values:
    if not isinstance(value, dict):
        raise InputError(f"{name} is {value!r}; give names with their values")
    return value


def layered_options(*layers: object) -> dict[str, Values]:
    """Each layer has options by estimator, and overrides those before it."""
    options: dict[str, Values] = {}
    for layer in layers:
        for name, changes in _table("options", layer).items():
            check_choice("an estimator in options", name, _OPTIONS)
            options[name] = options.get(name, {}) | _table(f"options of {name}", changes)
    return options


def design_of(name: str, options: Values) -> str:
    check_choice(DESIGN, design := options.get(DESIGN, name), _OPTIONS)
    return design


def _built_options(name: str, changes: Values) -> Options:
    own = {option: value for option, value in changes.items() if option != DESIGN}
    return settings.build(_OPTIONS[design_of(name, changes)], own)


def all_options(name: str, changes: Values) -> Values:
    """Checked, and with the default of each option that `changes` leaves out."""
    return changes | asdict(_built_options(name, changes))


@dataclass(frozen=True)
class BuiltIn:
    """The factory of a built-in estimator, with the options that differ from its defaults."""

    name: str
    changes: dict[str, Any] = field(default_factory=dict)

    @property
    def is_generally_trained(self) -> bool:
        options = _built_options(self.name, self.changes)
        return isinstance(options, TrainerOptions) and options.is_general

    def __call__(self, task: Task) -> Estimator:
        entry = BUILT_IN[design_of(self.name, self.changes)]
        code = resolve_name(f"{__package__}.{entry.code}")
        make = partial(code, options=_built_options(self.name, self.changes))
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
    checked = all_options(name, options)
    return BuiltIn(name, {option: checked[option] for option in options})


class _OnWindows:
    def __init__(self, task: Task, regressor: Any, typed: bool) -> None:
        from sklearn.base import clone

        self._task, self._typed, self.regressor = task, typed, clone(regressor)

    def _table(self, x: Floats) -> Any:
        rows, columns = windows(x, self._task.radius).copy(), self._task.columns
        return columns.frame(rows, typed=self._typed) if columns else rows

    def fit(self, x: Floats, y: Floats) -> None:
        self.regressor.fit(self._table(x), y.ravel())

    def predict(self, x: Floats) -> Floats:
        return np.asarray(self.regressor.predict(self._table(x)), np.float64).reshape(len(x), -1)


class _OwnRegressor(Standardised):
    """What a regressor transforms itself, as a pipeline does its inputs, it gets as it is."""

    takes_any_table = True

    def __init__(self, task: Task, regressor: Any, standardise: bool) -> None:
        from sklearn.compose import TransformedTargetRegressor

        parts = [regressor, *regressor.get_params(deep=True).values()]
        has_text = bool(task.columns and task.columns.not_numeric)
        inputs = standardise and not (has_text or any(hasattr(p, "transform") for p in parts))
        labels = standardise and not any(isinstance(p, TransformedTargetRegressor) for p in parts)
        self._as_given = partial(_OnWindows, regressor=regressor, typed=True)
        make = partial(self._as_given, typed=not inputs)
        super().__init__(task, make, "standard" if inputs else None, labels)

    def _fit(self, x: Floats, y: Floats) -> None:
        if any(self._scaling) and not has_known_units(self.task, x):
            with suppress(ValueError):  # as from a Poisson loss, which takes no negative label
                return self._fit_in(measured_units(x, y, *self._scaling), self._make, x, y)
        return self._fit_in(Units(), self._as_given, x, y)


@dataclass(frozen=True)
class SklearnFactory:
    wrapped: Any
    standardise: bool = True

    def __call__(self, task: Task) -> Estimator:
        return _OwnRegressor(task, self.wrapped, self.standardise)


@dataclass(frozen=True)
class TorchFactory:
    wrapped: Callable[[Task], Any]
    changes: dict[str, Any]  # to the defaults of `LoopOptions`
    standardise: bool = True

    def __call__(self, task: Task) -> Estimator:
        from smoothrate.estimators.own_module import OwnModule

        options = settings.build(LoopOptions, self.changes)
        return OwnModule(task, options, self.wrapped, self.standardise)


def from_sklearn(regressor: Any, *, standardise: bool = True) -> Factory:
    """A factory that fits a scikit-learn regressor to each output's window, flattened.

    On your own problem, inputs and labels are first given mean 0 and variance 1. A pipeline
    prepares its own inputs, so it gets them as they are, with any names, text and missing values.

    Arguments:
        regressor: An instance, which is cloned for each fit.
        standardise: False for a regressor whose constants you chose in your data's own units.
    """
    if isinstance(regressor, type) or not hasattr(regressor, "get_params"):
        raise InputError(f"regressor is {regressor!r}; give a scikit-learn regressor instance")
    if not hasattr(regressor, "predict"):
        raise InputError(f"{regressor!r} cannot predict; end the pipeline with a regressor")
    check_flag("standardise", standardise)
    return SklearnFactory(regressor, bool(standardise))


def from_torch(
    build: Callable[[Task], Any],
    *,
    optimizer: str | None = None,
    lr: float | Sequence[float] | None = None,
    weight_decay: float | Sequence[float] | None = None,
    steps: int | None = None,
    batch: int | None = None,
    standardise: bool = True,
) -> Factory:
    """A factory that trains a torch module on the squared loss.

    It gets the standardised inputs and labels, the general trainer and the budget of the built-in
    networks. That trainer sets its own penalties, and needs no tuning.

    Giving `optimizer`, `lr`, `weight_decay` or `steps` selects a plain loop, whose defaults are
    below. It holds out an eighth of each sample, to choose the checkpoint and among the values of
    a list. A sweep warns of fits whose held-out loss was still falling when their steps ran out.

    Arguments:
        build: Makes a new module from the `Task`. The module maps (batch, length, channels) to
            (batch, outputs).
        optimizer: "adamw" (the default), "adam", or "sgd", which has a momentum of 0.9.
        lr: The peak learning rate, or a list to choose from; by default 0.01.
        weight_decay: A number, or a list to choose from; by default 0.1 with AdamW, and 0 with the
            others, in which it is a far stronger L2 penalty.
        steps: Updates of each fit. By default they are 800 at n = 4,096, and grow like (n/σ²)^0.35.
        batch: Outputs in each update; by default 256 in the plain loop, and otherwise growing
            with n.
        standardise: False for a module that relies on the data's own units, such as one that
            scales them itself or takes sines of inputs in [0, 1].
    """
    if not callable(build) or (hasattr(build, "forward") and not isinstance(build, type)):
        raise InputError("build must make a new module from the task, as in `lambda task: Net()`")
    check_flag("standardise", standardise)
    if weight_decay is None and optimizer in ("adam", "sgd"):
        weight_decay = 0.0
    asked = {"optimizer": optimizer, "lr": lr, "weight_decay": weight_decay, "steps": steps}
    given: Values = {name: value for name, value in asked.items() if value is not None}
    given = (PLAIN_LOOP | given if given else {}) | ({} if batch is None else {"batch": batch})
    checked = all_options(FROM_TORCH, given)
    return TorchFactory(build, {name: checked[name] for name in given}, bool(standardise))
