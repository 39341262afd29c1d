"""When accuracy rises and how suddenly, in training and in test.

As in Miller et al. (arXiv 2402.08946), an error function is fitted to each curve. Ours runs from
0 to a fitted ceiling: a fixed one would mistake a low plateau for a slow rise. A curve has a rise
only if it gets past one half. Evaluations during a collapse are left out of the fit, so it is the
first rise that is measured.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import least_squares
from scipy.special import ndtr, ndtri

from grokadd.analysis.spectra import Floats
from smoothrate._runkit.checks import InputError

DELAYED = 2.0  # the test's midpoint is this many times the training's, or more
ABRUPT = 2.0  # the rise takes under 1/this of the steps before its midpoint
_RISEN, _MEMORISED = 0.5, 0.9
# A collapse is a fall from the best accuracy so far: a deep one, or a smaller one that lasts.
_DEEP_FALL, _LASTING_FALL, _LASTING_EVALUATIONS = 0.45, 0.25, 5
_RECOVERED = 0.9  # of the best accuracy before the collapse
_TEN_TO_NINETY = 2 * float(ndtri(0.9))


@dataclass(frozen=True)
class Rise:
    """An error function fitted to one accuracy curve."""

    midpoint: float  # the step at which the fitted curve is half way up
    duration: float  # steps from 10% to 90% of the way

    @property
    def sharpness(self) -> float:
        """The midpoint over the duration."""
        return self.midpoint / self.duration


@dataclass(frozen=True)
class Collapse:
    """A stretch in which training accuracy, test accuracy or both had fallen after rising."""

    step: float  # its first evaluation
    recovery: float | None  # the first evaluation after it; None if it lasts to the end
    lowest_train: float
    lowest_test: float


def _collapsed(accuracy: Floats) -> NDArray[np.bool_]:
    """Which evaluations lie between a collapse and its recovery."""
    best, down = np.maximum.accumulate(accuracy), False
    collapsed = np.zeros(len(accuracy), dtype=bool)
    for index in np.flatnonzero(best >= _RISEN):
        fall = best[index] - accuracy[index]
        if down:
            down = accuracy[index] < _RECOVERED * best[index]
        elif fall > _LASTING_FALL:
            ahead = accuracy[index : index + _LASTING_EVALUATIONS]
            lasts = len(ahead) == _LASTING_EVALUATIONS and best[index] - ahead.max() > _LASTING_FALL
            down = lasts or fall > _DEEP_FALL
        collapsed[index] = down
    return collapsed


def _collapses(steps: Floats, train: Floats, test: Floats) -> tuple[Collapse, ...]:
    down = _collapsed(train) | _collapsed(test)
    edges = np.flatnonzero(np.diff(np.r_[False, down, False]))
    return tuple(
        Collapse(
            step=float(steps[start]),
            recovery=float(steps[end]) if end < len(steps) else None,
            lowest_train=float(train[start:end].min()),
            lowest_test=float(test[start:end].min()),
        )
        for start, end in edges.reshape(-1, 2)
    )


def fit_rise(steps: ArrayLike, accuracy: ArrayLike) -> Rise | None:
    """The first rise. It is never taken to be shorter than the gap between its evaluations."""
    t, y = np.r_[0.0, np.asarray(steps)], np.r_[0.0, np.asarray(accuracy)]
    if y.max() < _RISEN:
        return None
    crossing = max(int(np.argmax(y >= _RISEN)), int(np.argmax(t > 0)))
    gap, crossed, end = t[crossing] - t[crossing - 1], t[crossing], t[-1]
    standing = ~_collapsed(y)
    t, y = t[standing], y[standing]
    start = [crossed - gap / 2, max(2 * gap, t[-1] / 10), 0.99 * y.max()]
    fit = least_squares(
        lambda p: p[2] * ndtr(_TEN_TO_NINETY * (t - p[0]) / p[1]) - y,
        start,
        bounds=([0, gap, 0.49], [4 * end, 20 * end, 1]),
        x_scale=[end, end, 1],
    )
    return Rise(*map(float, fit.x[:2]))


@dataclass(frozen=True)
class Grokking:
    """How a run learned, as `measure_grokking` describes it."""

    kind: str  # delayed, abrupt, gradual, memorised, not learned, or too early to time
    train: Rise | None  # None if the curve never reached one half, or rose too early to time
    test: Rise | None
    collapses: tuple[Collapse, ...] = ()

    @property
    def delay(self) -> float | None:
        """Steps between the two midpoints."""
        return self.test.midpoint - self.train.midpoint if self.train and self.test else None


def _checked_series(name: str, values: ArrayLike) -> Floats:
    try:
        series = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        series = np.array(None)
    if series.dtype.kind not in "biuf" or series.ndim != 1 or not len(series):
        raise InputError(f"{name} is not a flat list of numbers; give one for each evaluation")
    if not np.isfinite(series).all():
        raise InputError(f"{name} holds NaN or infinity; leave those evaluations out")
    return series.astype(float)


def _checked_steps(steps: ArrayLike) -> Floats:
    series = _checked_series("steps", steps)
    if series[0] < 0 or series[-1] <= 0:
        raise InputError(f"steps run from {series[0]:g} to {series[-1]:g}; count them up from 0")
    if len(stalls := np.flatnonzero(np.diff(series) <= 0)):
        before, after = series[stalls[0] : stalls[0] + 2]
        raise InputError(f"step {after:g} follows {before:g}; give one run, with increasing steps")
    return series


def _checked_accuracy(name: str, accuracy: ArrayLike, count: int) -> Floats:
    series = _checked_series(name, accuracy)
    if len(series) != count:
        raise InputError(f"{name} has {len(series)} values for {count} steps; give one for each")
    if series.min() < 0 or series.max() > 1 + 1e-6:
        raise InputError(
            f"{name} runs from {series.min():g} to {series.max():g}; give accuracies from 0 to 1, "
            "not percentages or losses"
        )
    return np.minimum(series, 1)


def measure_grokking(steps: ArrayLike, train: ArrayLike, test: ArrayLike) -> Grokking:
    """Time the first rise of training and of test accuracy, and find any collapses.

    Arguments:
        steps: The step or epoch of each evaluation, increasing. They need not be evenly spaced.
        train: Training accuracy at each, from 0 to 1.
        test: Test accuracy at each, from 0 to 1.

    Returns:
        A `Grokking`. Its `kind` is "delayed" if the test's midpoint is at least twice the
        training's, and otherwise "abrupt" or "gradual". Without a rise in test accuracy it is
        "memorised" or "not learned", and with one by the second evaluation "too early to time".
        `train.midpoint`, `test.midpoint` and `delay` are in the units of `steps`. Each of
        `collapses` has a `step` and a `recovery`, which is None if accuracy never came back.
    """
    steps = _checked_steps(steps)
    train = _checked_accuracy("train", train, len(steps))
    test = _checked_accuracy("test", test, len(steps))
    collapses = _collapses(steps, train, test)
    if test[:2].max() >= _RISEN:  # too few evaluations come before the rise
        return Grokking("too early to time", None, None, collapses)
    first, second = fit_rise(steps, train), fit_rise(steps, test)
    if second is None:
        kind = "memorised" if train.max() >= _MEMORISED else "not learned"
    elif first is not None and second.midpoint >= DELAYED * first.midpoint:
        kind = "delayed"
    else:
        kind = "abrupt" if second.sharpness >= ABRUPT else "gradual"
    return Grokking(kind, first, second, collapses)


def first_step_at(steps: ArrayLike, accuracy: ArrayLike, level: float) -> int:
    """The first evaluation that reaches `level`, or else the last of all."""
    reached = np.flatnonzero(np.asarray(accuracy) >= level)
    return int(np.asarray(steps)[reached[0] if len(reached) else -1])
