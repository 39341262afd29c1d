"""What an estimator is told, what it must offer, and the units in which it sees its sample.

Arrays are checked here, since kernels check nothing, and are put into the units that the estimator
was made for. So a fit does not depend on the offset or the units of a channel, or of the labels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from smoothrate._runkit.arrays import Floats, finite_array
from smoothrate._runkit.checks import InputError, check_integer, check_real
from smoothrate.spaces.problems import Columns
from smoothrate.spaces.targets import Target


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a factory gets: the shapes of one fit, and what is known of its problem.

    x is (n, outputs + 2·radius, channels) and y is (n, outputs). An estimator that reads `noise`,
    `a_dagger`, `roughest` or `basis` is told something that a learner seldom knows.

    Arguments:
        n: Sequences in the sample.
        seed: For the estimator's own randomness. It is below 2³², which every library accepts.
        device: "cpu" or "cuda".
        radius: Tokens on each side of an output.
        channels: Numbers in a token.
        outputs: Outputs of each sequence.
        noise: The noise's standard deviation σ; None for a data set.
        a_dagger: The effective smoothness a†; None for a problem with no theory.
        roughest: The smallest smoothness of any coordinate.
        basis: The target with all its coefficients set to zero.
        inputs: The name of the inputs' law, in a built-in space.
        piecewise: Whether the tokens that matter move with the input.
        reach: If so, how far a token's importance looks. `radius` includes it.
        max_weight, max_nonzeros: The paper's B and S, if the transformers must keep to them.
        columns: Of a data set that was a pandas table, the `names` of its channels. A column that
            holds no numbers comes as places among its `levels`, and a missing value as NaN.
    """

    n: int
    seed: int
    device: str
    radius: int
    channels: int
    outputs: int
    noise: float | None = None
    a_dagger: float | None = None
    roughest: float | None = None
    basis: Target | None = field(default=None, repr=False)
    inputs: str = "uniform"
    piecewise: bool = False
    reach: int = 0
    max_weight: float | None = None
    max_nonzeros: int | None = None
    columns: Columns | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, least in (("n", 1), ("radius", 0), ("channels", 1), ("outputs", 1)):
            check_integer(name, getattr(self, name), least, 2**40)
        check_integer("reach", self.reach, 0, self.radius)
        for name in ("noise", "a_dagger", "roughest"):
            if (value := getattr(self, name)) is not None:
                check_real(name, value, 0)
        if self.basis is not None:
            space = self.basis.space
            if (space.radius, space.channels) != (self.radius, self.channels):
                raise InputError(
                    f"basis has radius {space.radius} and {space.channels} channel(s); "
                    "give the task the same"
                )

    @property
    def information(self) -> float:
        """Observations over σ², or the observations alone if σ is unknown or zero."""
        return self.n * self.outputs / (self.noise or 1) ** 2

    def one_output(self, radius: int, channels: int) -> "Task":
        """The task of fitting each output apart, to tokens that were picked from its window."""
        n = self.n * self.outputs
        return replace(self, n=n, outputs=1, radius=radius, channels=channels, reach=0, basis=None)

    @property
    def ranked_window(self) -> int:
        """How many tokens a piecewise target sorts."""
        return 2 * (self.radius - self.reach) + 1

    def required_theory(self) -> tuple[float, float]:
        """a† and σ, for an estimator that cannot do without them."""
        if not (self.a_dagger and self.noise):
            raise InputError("this estimator must be told a† and σ; use transformer-trained")
        return self.a_dagger, self.noise


class Estimator(Protocol):
    """It may also set any of these, in `fit`.

    - `details`: a dict of numbers and flags, which is kept in the fit's record.
    - `model` and `history`, which `Result.fitted` hands on.
    - `attention_history`: rows with a `step` and `weights` (heads, offsets), for the report.
    """

    def fit(self, x: Floats, y: Floats) -> Any: ...

    def predict(self, x: Floats) -> Any: ...


Factory = Callable[[Task], Estimator]


class Diverged(ArithmeticError):
    """Training produced numbers that are not finite."""


def windows(x: Floats, radius: int) -> Floats:
    """(n · outputs, (2·radius + 1) · channels): each output's window as one row."""
    view = sliding_window_view(x, 2 * radius + 1, axis=1).swapaxes(2, 3)
    return view.reshape(-1, (2 * radius + 1) * x.shape[2])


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


def check_numbers(x: Floats, columns: Columns | None) -> None:
    """Refuse text and missing values, which only a scikit-learn pipeline can take."""
    cure = "or use from_sklearn with a pipeline that does"
    if columns and (text := columns.not_numeric):
        raise InputError(f"the column {text[0]!r} holds no numbers; encode it, {cure}")
    if np.isnan(x).any():
        raise InputError(f"x holds NaN; fill in what is missing, {cure}")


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
        if not self.takes_any_table:
            check_numbers(x, task.columns)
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
