"""Factories from scikit-learn regressors and torch modules."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from smoothrate._runkit import settings
from smoothrate._runkit.checks import InputError, check_flag
from smoothrate.estimators.options import LoopOptions
from smoothrate.estimators.task import Estimator, Factory, Task, windows
from smoothrate.estimators.units import Standardised, Units, has_known_units, measured_units
from smoothrate.functions.spaces import Floats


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

    It gets the standardised inputs and labels, and the training loop, of the built-in networks.
    An eighth of each sample is held out. It chooses the checkpoint, and among the values of a list.
    A sweep warns of fits whose held-out loss was still falling when their steps ran out.

    Arguments:
        build: Makes a new module from the `Task`. The module maps (batch, length, channels) to
            (batch, outputs).
        optimizer: "adamw" (the default), "adam", or "sgd", which has a momentum of 0.9.
        lr: The peak learning rate, or a list to choose from; by default 0.01.
        weight_decay: A number, or a list to choose from; by default 0.1 with AdamW, and 0 with the
            others, in which it is a far stronger L2 penalty.
        steps: Updates of each fit. By default they are 800 at n = 4,096, and grow like (n/σ²)^0.35.
        batch: Outputs in each update; by default 256.
        standardise: False for a module that relies on the data's own units, such as one that
            scales them itself or takes sines of inputs in [0, 1].
    """
    if not callable(build) or (hasattr(build, "forward") and not isinstance(build, type)):
        raise InputError("build must make a new module from the task, as in `lambda task: Net()`")
    check_flag("standardise", standardise)
    if weight_decay is None and optimizer in ("adam", "sgd"):
        weight_decay = 0.0
    asked = {"optimizer": optimizer, "lr": lr, "weight_decay": weight_decay, "steps": steps}
    given = {name: value for name, value in (asked | {"batch": batch}).items() if value is not None}
    checked = settings.build(LoopOptions, given)
    return TorchFactory(build, {name: getattr(checked, name) for name in given}, bool(standardise))
