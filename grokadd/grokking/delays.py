"""When accuracy rises and how suddenly, in training and in test.

Accuracy is counted from the chance level. Evaluations during a collapse are left out, and what
remains is cut at its plateaus. As in Miller et al. (arXiv 2402.08946), an error function is then
fitted to each rise. Ours has a fitted ceiling: a fixed one would mistake a low plateau for a slow
rise. A curve has no rise unless it gets half way from chance to 1.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import median_filter
from scipy.optimize import isotonic_regression, least_squares
from scipy.special import ndtr, ndtri

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError, check_real

DELAYED = 2.0  # a test midpoint of this many times the training's is late
ABRUPT = 2.0  # the rise takes under 1/this of the steps before its midpoint
_RISEN, _MEMORISED = 0.5, 0.9
_LEAST_WAIT = 0.1  # after memorising, as a share of the steps that it took
_CHANCES = (0.08, 0.85)  # an opening level below these is as good as 0, and above them is learned
_COIN = 0.55  # no task with balanced classes has a higher chance level
# Two rises are separate if each has this share of the whole gain, and their midpoints are this
# many times their two durations apart.
_LEAST_RISE, _APART = 0.15, 1.5
# A collapse is a fall from the best accuracy so far: a deep one, or a smaller one that lasts.
_DEEP_FALL, _LASTING_FALL, _LASTING_EVALUATIONS = 0.45, 0.25, 5
_RECOVERED = 0.9  # of the best accuracy before the collapse
_TEN_TO_NINETY = 2 * float(ndtri(0.9))


@dataclass(frozen=True)
class Rise:
    """An error function fitted to one rise of an accuracy curve."""

    midpoint: float  # the step at which the fitted curve is half way up
    duration: float  # steps from 10% to 90% of the way
    height: float = 1.0  # the accuracy gained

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


def _steady(accuracy: Floats) -> Floats:
    """A running median, of more evaluations the more there are. It leaves a clean rise as it is."""
    return median_filter(accuracy, 3 + 2 * min(len(accuracy) // 50, 3), mode="nearest")


def _opening_level(test: Floats) -> float:
    """The chance level: where test accuracy rests from its first evaluation on, or else 0."""
    start = np.median(test[:3])
    opening = test[: np.argmax(np.r_[_steady(test), np.inf] > start + (1 - start) / 4)]
    if len(opening) < 3:
        return 0.0
    opening = opening[: np.clip(len(opening) // 3, 3, 9)]
    level = float(np.median(opening))
    noise = np.abs(np.diff(opening, 2)).mean()  # about twice the standard deviation
    rests = level - test[0] <= min(level, 1 - level) / 10 + 1.5 * noise
    return level if rests and _CHANCES[0] <= level <= _CHANCES[1] else 0.0


def _collapsed(accuracy: Floats, chance: float) -> NDArray[np.bool_]:
    """Which evaluations lie between a collapse and its recovery."""
    accuracy = (accuracy - chance) / (1 - chance)
    best, down = np.maximum.accumulate(np.minimum(accuracy, _steady(accuracy))), False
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


def _collapses(steps: Floats, train: Floats, test: Floats, chance: float) -> tuple[Collapse, ...]:
    down = _collapsed(train, chance) | _collapsed(test, chance)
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


def _plateaus(t: Floats, smooth: Floats) -> list[int]:
    """The middle evaluations of stretches where a curve that never falls is far slower than before
    and after. Its pace is the steps that it takes to cross a tenth of its whole gain."""
    edges = np.linspace(0.02, 0.68, 67)[:, None] + np.arange(4) / 10
    places = np.searchsorted(smooth, smooth[0] + (smooth[-1] - smooth[0]) * edges)
    below, within, above = np.diff(t[places]).T
    is_flat = (within > 3 * np.maximum(below, above)) & (places[:, 2] - places[:, 1] >= 3)
    cuts: list[int] = []
    for start, end in places[is_flat, 1:3]:
        if not cuts or cuts[-1] < start:
            cuts.append(int(start + end) // 2)
    return cuts


def _fit(t: Floats, y: Floats, floor: float, half: float, room: float) -> Rise:
    """One rise from `floor`, which passes `half`. It takes at least the gap between evaluations."""
    crossing = max(int(np.argmax(y >= half)), int(np.argmax(t > t[0])))
    gap, end = t[crossing] - t[crossing - 1], t[-1]
    heights = (0.98 * (half - floor), room)
    height = np.clip(0.99 * (y.max() - floor), *heights)
    fit = least_squares(
        lambda p: floor + p[2] * ndtr(_TEN_TO_NINETY * (t - p[0]) / p[1]) - y,
        [t[crossing] - gap / 2, max(2 * gap, (end - t[0]) / 10), height],
        bounds=([t[0], gap, heights[0]], [4 * end, 20 * end, heights[1]]),
        x_scale=[end, end, 1],
    )
    return Rise(*map(float, fit.x))


def fit_rises(steps: Floats, accuracy: Floats, chance: float = 0.0) -> tuple[Rise, ...]:
    """Each rise of one curve, in order."""
    if _steady(accuracy).max() < (half := chance + _RISEN * (1 - chance)):
        return ()
    standing = ~_collapsed(accuracy, chance) | (np.arange(len(steps)) < 2)
    t, y = np.r_[0.0, steps[standing]], np.r_[chance, accuracy[standing]]
    smooth = np.maximum(isotonic_regression(y).x, chance)
    cuts, least = _plateaus(t, smooth), _LEAST_RISE * (smooth[-1] - chance)
    while cuts:
        stages = pairwise([(0, chance), *((end, smooth[end]) for end in [*cuts, len(t) - 1])])
        rises = tuple(
            _fit(t[start : end + 1], y[start : end + 1], low, (low + high) / 2, 1 - low)
            for (start, low), (end, high) in stages
        )
        apart = [
            (b.midpoint - a.midpoint) / (a.duration + b.duration)
            if min(a.height, b.height) > least
            else 0
            for a, b in pairwise(rises)
        ]
        if min(apart, default=np.inf) >= _APART:
            return rises
        del cuts[np.argmin(apart)]
    return (_fit(t, y, chance, half, 1 - chance),)


@dataclass(frozen=True)
class Grokking:
    """How a run learned, as `measure_grokking` describes it."""

    kind: str  # delayed, abrupt, gradual, memorised, not learned, or too early to time
    train: Rise | None  # None if the curve never got half way, or rose too early to time
    test: Rise | None
    collapses: tuple[Collapse, ...] = ()
    memorised_at: float | None = None  # the first step with a training accuracy of 90%
    chance: float = 0.0
    test_rises: tuple[Rise, ...] = ()  # all of them, of which `test` is one

    @property
    def delay(self) -> float | None:
        """Steps between the two midpoints. A run that never memorises has no delay."""
        if self.train and self.test and self.memorised_at is not None:
            return self.test.midpoint - self.train.midpoint
        return None


def _first_large(rises: tuple[Rise, ...]) -> Rise | None:
    return next((rise for rise in rises if 3 * rise.height >= max(r.height for r in rises)), None)


def _is_late(test: Rise, train: Rise, memorised_at: float) -> bool:
    """Long after is measured by training's own time: its midpoint, or its rise if that is brief."""
    long = min((DELAYED - 1) * train.midpoint, DELAYED * train.duration)
    return test.midpoint >= max(train.midpoint + long, (1 + _LEAST_WAIT) * memorised_at)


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


def measure_grokking(
    steps: ArrayLike, train: ArrayLike, test: ArrayLike, *, chance: float | None = None
) -> Grokking:
    """Time the rises of training and of test accuracy, and find any collapses.

    Arguments:
        steps: The step or epoch of each evaluation, increasing. They need not be evenly spaced.
        train: Training accuracy at each, from 0 to 1.
        test: Test accuracy at each, from 0 to 1.
        chance: The accuracy of a guess. By default it is where test accuracy rests at first.

    Returns:
        A `Grokking`. Its `kind` is "delayed" if test accuracy rises long after training accuracy
        has reached 90%, and otherwise "abrupt" or "gradual". Without a rise in test accuracy it is
        "memorised" or "not learned", and with one by the second evaluation "too early to time".
        `train.midpoint`, `test.midpoint` and `delay` are in the units of `steps`. Each of
        `collapses` has a `step` and a `recovery`, which is None if accuracy never came back.
    """
    steps = _checked_steps(steps)
    train = _checked_accuracy("train", train, len(steps))
    test = _checked_accuracy("test", test, len(steps))
    if is_inferred := chance is None:
        chance = _opening_level(test)
    check_real("chance", chance, 0, _CHANCES[1])
    memorised_at = next(map(float, steps[_steady(train) >= _MEMORISED]), None)
    trains, tests = fit_rises(steps, train, chance), fit_rises(steps, test, chance)
    collapses, half = _collapses(steps, train, test, chance), chance + _RISEN * (1 - chance)
    found = partial(Grokking, collapses=collapses, memorised_at=memorised_at, chance=chance)
    if trains and memorised_at is not None:
        last = next((rise for rise in trains[::-1] if rise.midpoint <= memorised_at), trains[0])
        late = _first_large(tuple(rise for rise in tests if _is_late(rise, last, memorised_at)))
        if late and tests[-1].midpoint > steps[:2][-1]:
            return found("delayed", last, late, test_rises=tests)
    # A high level from which training accuracy was not seen to rise was learned, not guessed.
    began_high = is_inferred and chance > _COIN and (train[0] >= half or not trains)
    if np.median(test[:3]) >= half or (began_high and not tests):
        return found("too early to time", None, None, chance=0.0 if began_high else chance)
    if rise := _first_large(tests):
        kind = "abrupt" if rise.sharpness >= ABRUPT else "gradual"
    else:
        kind = "not learned" if memorised_at is None else "memorised"
    return found(kind, _first_large(trains), rise, test_rises=tests)


def first_step_at(steps: ArrayLike, accuracy: ArrayLike, level: float) -> int:
    """The first evaluation that reaches `level`, or else the last of all."""
    reached = np.flatnonzero(np.asarray(accuracy) >= level)
    return int(np.asarray(steps)[reached[0] if len(reached) else -1])
