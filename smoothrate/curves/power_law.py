"""Fit error ≈ irreducible + scale · n^(−exponent), with an interval.

The fit is to the log of the mean error at each size; averaging the repeats' slopes is biased.
The interval comes from the first of these that the data allow:

1. Repeats that span the sizes: a jackknife that leaves out whole repeats, with Student's t. (With
   five repeats a percentile bootstrap covers too seldom.)
2. Several unlinked errors at each size: their scatter, with Welch's degrees of freedom.
3. One error a size: the residuals about the fit.

Two estimators are compared on the same draws, which cause most of the scatter between repeats.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import least_squares
from scipy.special import stdtrit

from smoothrate._runkit.arrays import Floats, real_array
from smoothrate._runkit.checks import InputError, check_real

Interval = tuple[float, float]

MIN_SIZES = 3
# A change of the local exponent, end to end, earns a warning from half the exponent, kept within:
_NOTABLE_CHANGE = (0.01, 0.1)


@dataclass(frozen=True, kw_only=True)
class PowerLaw:
    exponent: float
    interval: Interval  # 95%
    scale: float
    irreducible: float
    curvature: float  # the local exponent at the largest size minus that at the smallest
    warning: str | None


def _spread(value: float, variance: float, freedom: float) -> Interval:
    half = float(stdtrit(freedom, 0.975) * math.sqrt(variance))
    return value - half, value + half


def jackknife(statistic: Callable[[Floats], float], table: Floats) -> Interval:
    """The 95% interval of a statistic of the column means; rows are repeats, and NaN is missing."""
    present, filled = ~np.isnan(table), np.nan_to_num(table)
    sums, counts = filled.sum(axis=0), present.sum(axis=0)
    without = [statistic(means) for means in (sums - filled) / (counts - present)]
    variance = float(np.var(without)) * (len(table) - 1)
    return _spread(statistic(sums / counts), variance, len(table) - 1)


def exponent_of(sizes: ArrayLike, means: ArrayLike) -> float:
    """Minus the log-log slope."""
    return -float(np.polyfit(np.log(sizes), np.log(means), 1)[0])


@dataclass(frozen=True)
class _Sample:
    """Errors, each with the index of its size and, if known, of its repeat."""

    errors: Floats
    column: Any
    row: Any

    @property
    def counts(self) -> Any:
        return np.bincount(self.column)

    @property
    def means(self) -> Floats:
        return np.bincount(self.column, self.errors) / self.counts

    def by_repeat(self) -> Floats | None:
        """(repeats, sizes), if repeats span sizes, and each size has two with an error above 0."""
        if self.row is None or self.counts.min() < 2 or self.row.max() + 1 > len(self.errors) / 2:
            return None
        shape = (self.row.max() + 1, len(self.counts))
        sums, counts = np.zeros(shape), np.zeros(shape)
        np.add.at(sums, (self.row, self.column), self.errors)
        np.add.at(counts, (self.row, self.column), 1)
        if (np.count_nonzero(sums, axis=0) < 2).any():  # or leaving one out gives a mean of 0
            return None
        return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)

    def interval(self, weights: Floats, residuals: Floats, parameters: int) -> Interval | None:
        """Of an estimate that moves by weights · δ when the mean errors move by shares δ.

        It is centred on 0. `residuals` are those shares about a fit with that many `parameters`.
        """
        means, counts = self.means, self.counts
        if (table := self.by_repeat()) is not None:
            low, high = jackknife(lambda other: float(weights @ np.log(other)), table)
            return (low - high) / 2, (high - low) / 2
        if counts.min() > 1:
            squares = np.bincount(self.column, (self.errors / means[self.column] - 1) ** 2)
            parts = weights**2 * squares / (counts - 1) / counts + 1e-150
            return _spread(0, parts.sum(), parts.sum() ** 2 / (parts**2 / (counts - 1)).sum())
        if (freedom := len(means) - parameters) < 1:
            return None
        return _spread(0, (weights**2).sum() * (residuals**2).sum() / freedom, freedom)


def _by_size(n: Floats, errors: ArrayLike, values: Floats) -> Floats:
    """A table of errors as (repeats, sizes), whichever way round it came."""
    if len(values) != len(n) or np.array_equal(getattr(errors, "columns", ()), n):
        return values
    if values.shape[1] != len(n) or np.array_equal(getattr(errors, "index", ()), n):
        return values.T
    trend = np.log(n) - np.log(n).mean()
    across, down = (abs(np.ma.masked_invalid(values).mean(axis).dot(trend)) for axis in (0, 1))
    if down > across + 1e-9 * np.nansum(values):
        raise InputError(
            f"errors is square, {values.shape}, and its rows look more like sizes than like "
            "repeats; if so pass errors.T, and otherwise a flat list with repeats="
        )
    return values


def _gather(
    sizes: ArrayLike, errors: ArrayLike, repeats: ArrayLike | None
) -> tuple[Floats, _Sample]:
    n, values = real_array("sizes", sizes), real_array("errors", errors)
    if not (valid := np.isfinite(n) & (n > 0)).all():
        raise InputError(f"sizes holds {n[~valid].flat[0]:g}; give finite numbers above 0")
    if (invalid := np.isinf(values) | (values < 0)).any():
        raise InputError(
            f"errors holds {values[invalid].flat[0]:g}; give finite numbers from 0 up, and change "
            "the sign of scikit-learn's negated scores"
        )
    if n.ndim != 1 or values.ndim not in (1, 2) or len(n) not in values.shape:
        raise InputError(
            f"sizes has shape {n.shape} and errors {values.shape}; "
            "give (k,) with (k,) or (repeats, k)"
        )
    if values.ndim == 2:
        values = _by_size(n, errors, values)
        repeats = np.repeat(np.arange(len(values)), len(n))
        n, values = np.tile(n, len(values)), values.ravel()
    if repeats is not None:
        labels = np.array(repeats, dtype=object)
        if labels.shape != n.shape or not all(map(np.isscalar, labels)):
            raise InputError(f"repeats has shape {labels.shape}; give a label for each error")
    kept = ~np.isnan(values)
    distinct, column = np.unique(n[kept], return_inverse=True)
    if len(distinct) < MIN_SIZES:
        raise InputError(f"{len(distinct)} different sizes have errors; give at least {MIN_SIZES}")
    row = None if repeats is None else np.unique(np.asarray(repeats)[kept], return_inverse=True)[1]
    sample = _Sample(values[kept], column, row)
    if len(perfect := distinct[sample.means == 0]):
        raise InputError(
            f"every error at size {perfect[0]:g} is 0, which no power law reaches; "
            "keep the sizes whose mean error is above 0"
        )
    return distinct, sample


def _fit_irreducible(log_n: Floats, means: Floats) -> tuple[float, float, float]:
    """Least squares on log error. Returns the irreducible error, log scale and exponent."""
    least = means.min()

    def misfit(p: Floats) -> Floats:
        return np.log(p[0] * least + np.exp(p[1] - p[2] * log_n)) - np.log(means)

    fits = []
    for share in (0.01, 0.5, 0.9, 0.999):
        slope, intercept = np.polyfit(log_n, np.log(means - share * least), 1)
        bounds = ([0, -np.inf, -np.inf], [1, np.inf, np.inf])
        fits.append(least_squares(misfit, [share, intercept, -slope], bounds=bounds, gtol=1e-14))
    share, intercept, exponent = min(fits, key=lambda fit: fit.cost).x
    return float(share * least), float(intercept), float(exponent)


def _warning(exponent: float, upper_bound: float, curvature: float) -> str | None:
    """`curvature` is 0 unless it stands out from the scatter."""
    least, most = _NOTABLE_CHANGE
    if upper_bound < -1e-9 or exponent < -most:
        return "the error rises with the size; if higher is better, fit what is left to gain"
    if abs(curvature) <= np.clip(abs(exponent) / 2, least, most):
        return None
    change = f"not a straight line: the exponent changes by {curvature:+.2f}; the curve"
    if curvature > 0:
        return f"{change} steepens"
    return f"{change} flattens, as near an irreducible error (try fit_curve --irreducible fit)"


def fit_power_law(
    sizes: ArrayLike,
    errors: ArrayLike,
    *,
    repeats: ArrayLike | None = None,
    irreducible: float | str = 0.0,
) -> PowerLaw:
    """Fit error ≈ irreducible + scale · size^(−exponent).

    Arguments:
        sizes: (k,) sample sizes. A size may occur many times; three must differ.
        errors: (k,) or (repeats, k); or (k, repeats), as scikit-learn's `learning_curve` has it.
            NaN marks a missing error. Zeros are fine while each size's mean is above 0.
        repeats: the run that each of a flat list of errors belongs to.
        irreducible: the error that no amount of data removes: a known value, or "fit" to
            estimate it, which needs four sizes.

    Returns:
        The fit, with a 95% interval of the exponent, and a warning if the error rises or is
        not a straight line on log axes.
    """
    n, sample = _gather(sizes, errors, repeats)
    means, log_n = sample.means, np.log(n) - np.log(n).mean()
    design = np.column_stack([np.ones_like(log_n), -log_n])
    if fitted := irreducible == "fit":
        if len(n) <= MIN_SIZES:
            raise InputError(f"fitting an irreducible error takes 4 sizes, not {len(n)}; add one")
        level, intercept, exponent = _fit_irreducible(log_n, means)
        falling = np.exp(intercept - exponent * log_n)
        curve = level + falling
        jacobian = np.column_stack([design * falling[:, None], np.full_like(n, means.min())])
        weights, residuals = np.linalg.pinv(jacobian / curve[:, None])[1], np.log(means / curve)
        heights, leverage = np.log(np.maximum(means - level, 1e-300)), np.ones_like(n)
    else:
        check_real("irreducible", irreducible, 0)
        if (level := float(irreducible)) >= means.min():
            raise InputError(
                f"irreducible is {level:g}; give less than the least error, {means.min():g}"
            )
        heights, leverage = np.log(means - level), means / (means - level)
        intercept, exponent = np.linalg.lstsq(design, heights)[0]
        weights = np.linalg.pinv(design)[1] * leverage
        residuals = (heights - design @ [intercept, exponent]) / leverage
    low, high = sample.interval(weights, residuals, 2 + fitted) or (-math.inf, math.inf)

    bowed = np.column_stack([design, -(log_n**2) / (2 * np.ptp(log_n))])
    shape = np.linalg.pinv(bowed)
    curvature = float(shape[2] @ heights)
    scatter = (heights - bowed @ (shape @ heights)) / leverage
    doubt = sample.interval(shape[2] * leverage, scatter, 3)
    # Three single errors leave no scatter to judge a curvature by, so none is claimed.
    is_curved = not fitted and doubt is not None and abs(curvature) > doubt[1]
    return PowerLaw(
        exponent=float(exponent),
        interval=(float(exponent + low), float(exponent + high)),
        scale=float(np.exp(np.clip(intercept + exponent * np.log(n).mean(), -700, 700))),
        irreducible=level,
        curvature=curvature,
        warning=_warning(exponent, exponent + high, curvature if is_curved else 0.0),
    )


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
