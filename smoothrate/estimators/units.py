"""What stands between a sample and every built-in or adapted estimator.

Arrays are checked here, since kernels check nothing, and are put into the units that the estimator
was made for. So a fit does not depend on the offset or the units of a channel, or of the labels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from smoothrate._runkit.arrays import finite_array
from smoothrate._runkit.checks import InputError
from smoothrate.estimators.task import Task
from smoothrate.functions.spaces import Floats

# What each channel is given: mean 0 and variance 1, the mean and variance of the uniform law on
# [0, 1], or that interval as its range.
InputScale = Literal["standard", "uniform", "interval"]

_UNIFORM_GAIN = math.sqrt(12)


@dataclass(frozen=True)
class Units:
    """The estimator sees (x − centre)·gain + shift, and (y − mean)/scale."""

    centre: Floats | float = 0.0
    gain: Floats | float = 1.0
    shift: float = 0.0
    mean: float = 0.0
    scale: float = 1.0
    precision: type[np.floating] = np.float64

    def inputs(self, x: Floats) -> Floats:
        centred = x.astype(self.precision, copy=False) - self.centre
        return np.ascontiguousarray(centred * self.gain + self.shift, np.float64)


def measured_units(x: Floats, y: Floats, inputs: InputScale | None, labels: bool) -> Units:
    """A channel has one unit at every token. One that is constant in the sample stays constant."""
    units = Units(mean=float(y.mean()), scale=float(y.std()) or 1.0) if labels else Units()
    if inputs is None:
        return units
    known = np.where(np.isnan(x).all(axis=(0, 1)), 0, x).reshape(-1, x.shape[2])
    if inputs == "interval":
        low, high = np.nanmin(known, axis=0), np.nanmax(known, axis=0)
        centre, spread = (low + high) / 2, high - low
    else:
        centre, spread = np.nanmean(known, axis=0), np.nanstd(known, axis=0)
        spread *= _UNIFORM_GAIN if inputs == "uniform" else 1
    gain = 1 / np.where(spread > 1e-12 * np.abs(centre), spread, np.inf)
    return replace(units, centre=centre, gain=gain, shift=0.0 if inputs == "standard" else 0.5)


def has_known_units(task: Task, x: Floats) -> bool:
    """A built-in space has inputs in [0, 1] and targets of variance 1, so nothing is measured."""
    return task.roughest is not None and bool(x.min() >= 0 and x.max() <= 1)


def units_for(task: Task, x: Floats, y: Floats, inputs: InputScale | None, labels: bool) -> Units:
    if not has_known_units(task, x):
        return measured_units(x, y, inputs, labels)
    # In the networks' own precision: other rounding would change stored and published fits.
    return Units(0.5, _UNIFORM_GAIN, precision=np.float32) if inputs == "standard" else Units()


@dataclass
class _Hooks:
    """They make a fitted torch module take and return the user's own units."""

    units: Units
    paused: bool = False

    def before(self, module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self.paused or not arguments:
            return None
        units, x = self.units, arguments[0].double()
        x = (x - x.new_tensor(units.centre)) * x.new_tensor(units.gain) + units.shift
        return x.to(arguments[0].dtype), *arguments[1:]

    def after(self, module: Any, arguments: Any, output: Any) -> Any:
        return None if self.paused else output * self.units.scale + self.units.mean


class Standardised:
    """`make(task)` is fitted to the checked sample in its units, and lends its attributes.

    `inputs` is None, and `labels` false, for what the estimator is to get as it is.
    """

    takes_any_table = False  # with missing values, or columns of text

    def __init__(
        self, task: Task, make: Callable[[Task], Any], inputs: InputScale | None, labels: bool
    ) -> None:
        self.task, self._make, self._scaling = task, make, (inputs, labels)
        self._fitted: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or vars(self).get("_fitted") is None:
            raise AttributeError(f"the estimator has no {name!r} before it is fitted")
        return getattr(self._fitted, name)

    def _checked_inputs(self, x: Any) -> Floats:
        task = self.task
        x = finite_array("x", x, may_be_missing=True)
        length = task.outputs + 2 * task.radius
        if x.shape[1:] != (length, task.channels) or not len(x):
            raise InputError(f"x has shape {x.shape}; give (n, {length}, {task.channels})")
        if self.takes_any_table:
            return x
        cure = "or use from_sklearn with a pipeline that does"
        if task.columns and (text := task.columns.not_numeric):
            raise InputError(f"the column {text[0]!r} holds no numbers; encode it, {cure}")
        if np.isnan(x).any():
            raise InputError(f"x holds NaN; fill in what is missing, {cure}")
        return x

    def fit(self, x: Floats, y: Floats) -> None:
        x, y = self._checked_inputs(x), finite_array("y", y)
        shape = (len(x), self.task.outputs)
        if (y[:, None] if y.ndim == 1 else y).shape != shape:
            raise InputError(f"y has shape {y.shape} and x {x.shape}; give y of shape {shape}")
        if len(x) < 2:
            raise InputError("x has one sequence; give two or more")
        self._fit(x, y.reshape(shape))

    def _fit(self, x: Floats, y: Floats) -> None:
        self._fit_in(units_for(self.task, x, y, *self._scaling), self._make, x, y)

    def _fit_in(self, units: Units, make: Callable[[Task], Any], x: Floats, y: Floats) -> None:
        noise = self.task.noise and self.task.noise / units.scale
        fitted = make(replace(self.task, noise=noise))
        fitted.fit(units.inputs(x), np.ascontiguousarray((y - units.mean) / units.scale))
        for row in getattr(fitted, "history", ()):
            if "validation_loss" in row:
                row["validation_loss"] *= units.scale**2
        self._fitted, self._hooks = fitted, _Hooks(units)
        if (model := getattr(self, "model", None)) is not None and not _changes_nothing(units):
            model.register_forward_pre_hook(self._hooks.before, prepend=True)
            model.register_forward_hook(self._hooks.after)

    def predict(self, x: Floats) -> Floats:
        if self._fitted is None:
            raise InputError("the estimator is not fitted; call fit before predict")
        x, units = self._checked_inputs(x), self._hooks.units
        self._hooks.paused = True  # a large offset must come off before x is rounded to float32
        try:
            return self._fitted.predict(units.inputs(x)) * units.scale + units.mean
        finally:
            self._hooks.paused = False


def _changes_nothing(units: Units) -> bool:
    return all(np.all(value == getattr(Units, name)) for name, value in vars(units).items())
