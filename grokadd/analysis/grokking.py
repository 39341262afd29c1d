"""When accuracy rises and how suddenly, in training and in test.

As in Miller et al. (arXiv 2402.08946), an error function is fitted to each curve. Ours runs from
0 to a fitted ceiling: a fixed one would mistake a low plateau for a slow rise. A curve has a rise
only if it gets past one half.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import least_squares
from scipy.special import ndtr, ndtri

DELAYED = 2.0  # the test's midpoint is this many times the training's, or more
ABRUPT = 2.0  # the rise takes under 1/this of the steps before its midpoint
_MEMORISED = 0.9
_TEN_TO_NINETY = 2 * float(ndtri(0.9))


@dataclass(frozen=True)
class Rise:
    midpoint: float  # the step at which the fitted curve is half way up
    duration: float  # steps from 10% to 90% of the way

    @property
    def sharpness(self) -> float:
        return self.midpoint / self.duration


def fit_rise(steps: ArrayLike, accuracy: ArrayLike) -> Rise | None:
    """A rise is never taken to be shorter than the gap between evaluations."""
    t, y = np.r_[0.0, np.asarray(steps)], np.r_[0.0, np.asarray(accuracy)]
    if y.max() < 0.5:
        return None
    gap = float(np.median(np.diff(t)))
    start = [t[np.argmax(y >= 0.5)] - gap / 2, max(2 * gap, t[-1] / 10), 0.99 * y.max()]
    fit = least_squares(
        lambda p: p[2] * ndtr(_TEN_TO_NINETY * (t - p[0]) / p[1]) - y,
        start,
        bounds=([0, gap, 0.49], [4 * t[-1], 20 * t[-1], 1]),
        x_scale=[t[-1], t[-1], 1],
    )
    return Rise(*map(float, fit.x[:2]))


@dataclass(frozen=True)
class Grokking:
    kind: str
    train: Rise | None
    test: Rise | None

    @property
    def delay(self) -> float | None:
        """Steps between the two midpoints."""
        return self.test.midpoint - self.train.midpoint if self.train and self.test else None


def measure_grokking(steps: ArrayLike, train: ArrayLike, test: ArrayLike) -> Grokking:
    if np.asarray(test)[:2].max() >= 0.5:  # too few evaluations come before the rise
        return Grokking("too early to time", None, None)
    first, second = fit_rise(steps, train), fit_rise(steps, test)
    if second is None:
        kind = "memorised" if np.max(np.asarray(train)) >= _MEMORISED else "not learned"
    elif first is not None and second.midpoint >= DELAYED * first.midpoint:
        kind = "delayed"
    else:
        kind = "abrupt" if second.sharpness >= ABRUPT else "gradual"
    return Grokking(kind, first, second)


def first_step_at(steps: ArrayLike, accuracy: ArrayLike, level: float) -> int:
    """The first evaluation that reaches `level`, or else the last of all."""
    reached = np.flatnonzero(np.asarray(accuracy) >= level)
    return int(np.asarray(steps)[reached[0] if len(reached) else -1])
