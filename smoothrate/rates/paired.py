"""Two estimators on the same draws, which cause most of the scatter between repeats."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from smoothrate._runkit.checks import InputError
from smoothrate.functions.spaces import Floats
from smoothrate.rates.power_law import Interval, exponent_of, jackknife


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Of a first estimator with a second. Intervals are 95%, by a jackknife over repeats."""

    risk_ratio: float  # the geometric mean, over sizes, of the ratio of mean risks
    risk_ratio_interval: Interval
    exponent_difference: float  # the first's exponent minus the second's
    exponent_difference_interval: Interval
    by_size: dict[int, float]  # the ratio of mean risks at each n
    repeats: int


def _ratios(means: Floats) -> Floats:
    first, second = np.split(means, 2)
    return first / second


def compare_risks(sizes: ArrayLike, first: Floats, second: Floats) -> Comparison:
    """The tables are (repeats, sizes). A repeat with any fit missing is left out."""
    shared = min(len(first), len(second))
    both = np.hstack([first[:shared], second[:shared]])
    both = both[(both > 0).all(axis=1)]
    if len(both) < 2:
        raise InputError(f"the estimators share {len(both)} whole repeat(s); a comparison takes 2")

    def log_ratio(means: Floats) -> float:
        return float(np.log(_ratios(means)).mean())

    def difference(means: Floats) -> float:
        return exponent_of(sizes, _ratios(means))

    means, (low, high) = both.mean(axis=0), jackknife(log_ratio, both)
    return Comparison(
        risk_ratio=math.exp(log_ratio(means)),
        risk_ratio_interval=(math.exp(low), math.exp(high)),
        exponent_difference=difference(means),
        exponent_difference_interval=jackknife(difference, both),
        by_size=dict(zip(np.asarray(sizes).tolist(), _ratios(means).tolist(), strict=True)),
        repeats=len(both),
    )


def paired_exponent(sizes: ArrayLike, costly: Floats, cheap: Floats) -> tuple[float, Interval]:
    """The exponent of an estimator that has only the first few of another's repeats.

    Its curve is taken to be its ratio to the other on those repeats, times the other's curve on
    all. The degrees of freedom are those of the few.
    """
    few, many = len(costly), len(cheap)
    shared = np.full((many, 2 * costly.shape[1]), np.nan)
    shared[:few] = np.hstack([costly, cheap[:few]])
    table = np.hstack([shared, cheap])

    def exponent(means: Floats) -> float:
        mine, theirs, all_theirs = np.split(means, 3)
        return exponent_of(sizes, mine / theirs * all_theirs)

    low, high = jackknife(exponent, table)
    middle = (low + high) / 2
    half = (high - middle) * float(stdtrit(few - 1, 0.975) / stdtrit(many - 1, 0.975))
    return middle, (middle - half, middle + half)
