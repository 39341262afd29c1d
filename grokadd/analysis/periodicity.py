"""Do number embeddings lie on a circle of period T? A test that can say no.

A regression on a helix also scores high for a line, a random walk or any table of last digits.
So four narrower questions are asked of the rows, the first three after their trend is removed:

1. Peak: is there more power at 1/T than at the frequencies beside it? If not, `none`.
2. Order: do the classes of a mod T follow one another round the first harmonic?
3. Roundness: does that harmonic fill a plane? If 2 and 3 hold, `circle`; if not, `periodic`.
4. Probe: can a mod T be read linearly from a number that was held out? This decides nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from math import factorial
from typing import Literal, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc

from grokadd.analysis.residues import MIN_CLASSES, class_sums, phase_classes, probe_accuracy, whiten
from grokadd.analysis.spectra import Floats, span_beyond, trend_span, waves, without

Verdict = Literal["none", "periodic", "circle"]

PEAK_LEVEL, ORDER_LEVEL = 0.01, 0.05  # of the two p-values
MIN_PEAK = 1.5
MIN_ROUNDNESS = 0.5
MIN_CYCLES, MIN_ROWS = 4, 16
_NEIGHBOURS = 4  # bins on each side of 1/T
_TREND_CYCLES = 2  # the trend absorbs slower waves
_ORDERS = 999
_ROUNDING = 1e-6  # power under this fraction of the mean is taken for rounding error


class Periodicity(TypedDict):
    """The verdict at one period. A measure is None where it cannot be taken."""

    period: float
    verdict: Verdict
    reason: str  # what decided the verdict, or why the period cannot be tested
    peak: float | None  # power at 1/T over that of its neighbours; 1 for noise
    peak_p: float | None  # of `peak`, by an F test
    first_harmonic: float | None  # its fraction of the class means' variance; 2/(T-1) by chance
    order_p: float | None  # of `first_harmonic`, against other orders of the classes
    roundness: float | None  # the circle's short axis over its long one
    net_first_harmonic: float | None  # `first_harmonic` with the noise subtracted
    net_roundness: float | None  # `roundness` with the noise subtracted
    probe: float | None  # accuracy of reading the class of a held-out number


@dataclass(frozen=True)
class _Peak:
    ratio: float
    p_value: float
    noise: float  # the neighbours' power for each degree of freedom
    axes: Floats  # (2,): the power along the long and the short axis of the fitted ellipse


@dataclass(frozen=True)
class _Order:
    first_harmonic: float
    net_first_harmonic: float
    p_value: float


def _effective_width(samples: Floats) -> float:
    """tr(Σ)² / tr(Σ²) of the samples' covariance Σ: how many independent columns they act like.

    Only products of different samples are used, as those are unbiased when samples are few.
    """
    products = samples @ samples.T
    pairs = np.triu_indices(len(samples), 1)
    lengths = np.outer(products.diagonal(), products.diagonal())[pairs].sum()
    overlaps = (products[pairs] ** 2).sum()
    return float(np.clip(lengths / overlaps, 1, samples.shape[1])) if overlaps else 1.0


def _test_peak(residual: Floats, trend: Floats, period: float, floor: float) -> _Peak:
    count = len(residual)
    cycles = count / period
    # As many bins below as above: on a falling spectrum, those above alone would fake a peak.
    reach = min(_NEIGHBOURS, int(cycles - _TREND_CYCLES))
    bins = cycles + np.r_[-reach:0, 1 : reach + 1]
    plane = span_beyond(trend, waves(count, [1 / period]))
    beside = waves(count, bins[bins <= count / 2] / count)
    signal = plane.T @ residual
    samples = span_beyond(np.column_stack([trend, plane]), beside).T @ residual
    noise = max(float((samples**2).sum()) / len(samples), floor)
    ratio = float((signal**2).sum()) / len(signal) / noise
    width = _effective_width(samples)
    p_value = float(fdtrc(len(signal) * width, len(samples) * width, ratio))
    axes = np.r_[np.linalg.svd(signal, compute_uv=False) ** 2, 0.0][:2]
    return _Peak(ratio, p_value, noise, axes)


@lru_cache(maxsize=4)
def _other_orders(count: int) -> NDArray[np.intp]:
    """Orders of `count` classes round a circle, besides the natural one: all, or a sample."""
    if factorial(min(count, 10) - 1) <= _ORDERS:
        return np.array([(0, *rest) for rest in permutations(range(1, count))])[1:]
    return np.random.default_rng(0).permuted(np.tile(np.arange(count), (_ORDERS, 1)), axis=1)


def _test_order(residual: Floats, classes: NDArray[np.intp], period: float, noise: float) -> _Order:
    count, sizes = len(residual), np.bincount(classes)[:, None]
    means = class_sums(classes, residual) / sizes
    # Differences measure the scatter within classes at the higher harmonics, and not slow drift.
    jumps = np.diff(residual - means[classes], axis=0)
    scatter = np.vdot(jumps, jumps) / (2 * (count - 1)) * count / (count - len(means))

    # Scaled by its class's size, each mean carries as much noise as one row.
    scaled = (means - means.mean(axis=0)) * np.sqrt(sizes.mean())
    products = scaled @ scaled.T
    phases = class_sums(classes, waves(count, [1 / period])) / sizes
    circle = span_beyond(np.full(sizes.shape, len(sizes) ** -0.5), phases)
    first, total = float(np.vdot(circle, products @ circle)), float(products.trace())
    reordered = circle[_other_orders(len(means))].transpose(1, 0, 2)  # (classes, orders, 2)
    others = (reordered * np.tensordot(products, reordered, 1)).sum(axis=(0, 2))
    as_high = int((others >= first * (1 - 1e-9)).sum())

    net_first = max(first - 2 * noise, 0.0)
    net_rest = max(total - first - (len(means) - 3) * float(scatter), 0.0)
    return _Order(
        first_harmonic=_ratio(first, total),
        net_first_harmonic=_ratio(net_first, net_first + net_rest),
        p_value=(1 + as_high) / (1 + len(others)),
    )


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else 0.0


def _roundness(axes: Floats, noise: float = 0.0) -> float:
    long, short = np.maximum(axes - noise, 0)
    return _ratio(short, long) ** 0.5


def _judge(peak: _Peak, order: _Order | None, classes: int, period: float) -> tuple[Verdict, str]:
    if peak.p_value > PEAK_LEVEL or peak.ratio < MIN_PEAK:
        return "none", "the power at this period does not stand out from its neighbours"
    if order is None:
        return "periodic", f"there is a peak, but {classes} classes are too few to test their order"
    # What a random table of T entries scores. A fractional T may have more classes than that.
    chance = 2 / (max(period, 4) - 1)
    # Five classes have only 12 orders round a circle, so there the natural one must be the best.
    level = 1 / 12 if classes == MIN_CLASSES else ORDER_LEVEL
    if order.p_value > level or order.net_first_harmonic < chance + (1 - chance) / 3:
        return "periodic", "there is a peak, but one circle explains too little of what repeats"
    if _roundness(peak.axes, peak.noise) < MIN_ROUNDNESS:
        return "periodic", "there is a peak, but it is flat like a ramp, and not round"
    return "circle", "there is a peak, its classes are in order, and it is round"


def _untested(period: float, count: int) -> Periodicity:
    needed = max(MIN_ROWS, np.ceil(MIN_CYCLES * float(period)))
    return Periodicity(
        period=period,
        verdict="none",
        reason=f"this period is too long to tell from the trend in {count} numbers; "
        f"it needs {needed:.6g}",
        peak=None,
        peak_p=None,
        first_harmonic=None,
        order_p=None,
        roundness=None,
        net_first_harmonic=None,
        net_roundness=None,
        probe=None,
    )


def measure_periodicity(rows: Floats, periods: Sequence[float]) -> list[Periodicity]:
    """The verdict at each period, for centred `rows` with no more columns than rows."""
    count, trend = len(rows), trend_span(len(rows))
    residual = without(trend, rows)
    floor = _ROUNDING * float(np.vdot(rows, rows)) / count
    # The probe's penalty is the mean eigenvalue after the trend, so a long line cannot inflate it.
    whitened = whiten(rows, max(np.vdot(residual, residual) / rows.shape[1], floor))

    def measure(period: float) -> Periodicity:
        if count < max(MIN_ROWS, MIN_CYCLES * period):
            return _untested(period, count)
        classes = phase_classes(count, period)
        class_count = int(classes.max()) + 1
        peak, order = _test_peak(residual, trend, period, floor), None
        if class_count >= MIN_CLASSES:
            order = _test_order(residual, classes, period, peak.noise)
        verdict, reason = _judge(peak, order, class_count, period)
        return Periodicity(
            period=period,
            verdict=verdict,
            reason=reason,
            peak=peak.ratio,
            peak_p=peak.p_value,
            first_harmonic=order.first_harmonic if order else None,
            order_p=order.p_value if order else None,
            roundness=_roundness(peak.axes),
            net_first_harmonic=order.net_first_harmonic if order else None,
            net_roundness=_roundness(peak.axes, peak.noise),
            probe=probe_accuracy(whitened, classes),
        )

    return [measure(period) for period in periods]
