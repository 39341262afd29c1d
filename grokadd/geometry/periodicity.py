"""Do number embeddings lie on a circle of period T? A test that can say no.

A regression on a helix also scores high for a line, a random walk or any table of last digits.
So four narrower questions are asked of the rows, the first three beyond the trend and the waves of
other periods:

1. Peak: is there more power at 1/T than at the frequencies beside it? If not, `none`.
2. Order: does the first harmonic outweigh the higher ones, over which a table spreads evenly?
3. Roundness: does that harmonic fill a plane? If 2 and 3 hold, `circle`; if not, `periodic`.
4. Probe: can a mod T be read linearly from a number that was held out? This decides nothing.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular

from grokadd.geometry.spectra import (
    MIN_CYCLES,
    MIN_ROWS,
    RESOLUTION,
    Prominence,
    harmonics_of,
    prominence,
    rounding_power,
    span_beyond,
    trend_span,
    waves,
    with_waves,
    without,
)
from smoothrate._runkit.arrays import Floats

FOLDS = 10
_FEWEST_BINS = 5


def phase_classes(count: int, period: float) -> NDArray[np.intp]:
    """The class of each number: a mod T, or its bin of phase if T is no whole number."""
    phase_bins = max(_FEWEST_BINS, min(round(3 * period), count // 4))
    bins = period if period == int(period) else phase_bins
    nearest = np.rint(np.arange(count) * (bins / period)) % float(bins)
    return np.unique(nearest, return_inverse=True)[1]


def whiten(rows: Floats, penalty: float) -> Floats:
    """`rows` in coordinates where rowsᵀ rows + penalty · I is the identity."""
    # Single precision is twice as fast, and enough when the penalty bounds the condition number.
    if penalty > 1e-5 * np.vdot(rows, rows):
        rows = rows.astype(np.float32)
    gram = rows.T @ rows
    gram[np.diag_indices_from(gram)] += penalty
    factor = cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False)
    return solve_triangular(factor, rows.T, lower=True, check_finite=False).T


def stratified_folds(classes: NDArray[np.intp]) -> NDArray[np.intp]:
    """The fold of each row: the members of every class are dealt to the folds in turn."""
    order = np.argsort(classes, kind="stable")
    folds = np.empty_like(classes)
    folds[order] = (
        np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    ) % FOLDS
    return folds


def probe_accuracy(whitened: Floats, classes: NDArray[np.intp]) -> float:
    """Cross-validated accuracy of linear discriminant analysis, with `whiten`'s ridge penalty.

    A fold's penalised within-class scatter is I - UᵀU, where U stacks the held-out rows and the
    scaled class means. So U (I - UᵀU)⁻¹ Uᵀ = (I - U Uᵀ)⁻¹ - I holds every product that the
    discriminant needs, and no fold factorises a matrix as large as the width.
    """
    folds, sizes = stratified_folds(classes), np.bincount(classes)
    sums = (classes == np.arange(len(sizes))[:, None]) @ whitened
    correct = 0
    for fold in np.unique(folds):
        held, labels = whitened[folds == fold], classes[folds == fold]
        members = labels == np.arange(len(sizes))[:, None]
        trained = sizes - members.sum(axis=1)
        roots = np.sqrt(np.maximum(trained, 1))
        stacked = np.vstack([(sums - members @ held) / roots[:, None], held], dtype=held.dtype)
        identity = np.eye(len(stacked))
        products = (np.linalg.inv(identity - stacked @ stacked.T) - identity)[:, : len(sizes)]
        scores = products[len(sizes) :] / roots - products.diagonal() / (2 * roots**2)
        correct += int((np.where(trained > 0, scores, -np.inf).argmax(axis=1) == labels).sum())
    return correct / len(classes)


Verdict = Literal["not testable", "none", "periodic", "circle"]

ORDER_LEVEL = 0.01
SEARCHED_ORDER_LEVEL = 0.001  # a search picks out whichever harmonic of a table is strong by luck
MIN_ROUNDNESS = 0.5
_FEWEST_HARMONICS = 4  # a period that is no whole number has harmonics without end
_PLANES = 999
_FEWEST_TEETH, _LEAST_TOOTH = 3, 0.1  # the second is a fraction of the next tooth's power


class Periodicity(TypedDict):
    """The verdict at one period. A measure is None where it cannot be taken."""

    period: float
    verdict: Verdict
    reason: str  # what decided the verdict, or why the period cannot be tested
    peak: float | None  # power at 1/T over that of its neighbours; 1 for noise
    peak_p: float | None  # of `peak`, by an F test
    first_harmonic: float | None  # its fraction of the power of all harmonics; 2/(T-1) by chance
    order_p: float | None  # of the first harmonic's power, against that of a random table
    roundness: float | None  # the circle's short axis over its long one
    net_first_harmonic: float | None  # `first_harmonic` without the noise and the other periods
    net_roundness: float | None  # `roundness` with the noise subtracted
    probe: float | None  # accuracy of reading the class of a held-out number


class _Order(NamedTuple):
    first_harmonic: float
    net_first_harmonic: float
    chance: float  # the `net_first_harmonic` of a random table
    p_value: float


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else 0.0


def _power(span: Floats, rows: Floats) -> float:
    return float(((span.T @ rows) ** 2).sum())


def _is_among(frequencies: Floats, others: Floats, count: int) -> NDArray[np.bool_]:
    return np.abs(frequencies[:, None] - others).min(axis=1) * count < RESOLUTION


def _combs(rows: Floats, frequencies: Floats) -> list[set[int]]:
    """For each frequency, the whole periods of which it is just one harmonic in a row of several.

    A table of the tens digit has such a comb at 2/100, 3/100, …. Its teeth fall away, so each
    outweighs its own harmonics as a circle does. A helix leaves gaps between its circles.
    """
    count, beyond_trend = len(rows), without(trend_span(len(rows)), rows)
    powers = np.array([_power(waves(count, [each]), beyond_trend) for each in frequencies])
    found: list[set[int]] = [set() for _ in frequencies]
    for whole in range(2, count // 2 + 1):
        multiples = harmonics_of(whole, frequencies, count)
        if np.count_nonzero(multiples) < _FEWEST_TEETH:
            continue
        is_tooth = multiples > 1
        for index in np.flatnonzero(is_tooth):
            beside = is_tooth & (np.abs(multiples - multiples[index]) == 1)
            if (powers[beside] >= _LEAST_TOOTH * powers[index]).any():
                found[index].add(whole)
    return found


def _higher_harmonics(
    period: float, asked: Floats, count: int, searched: bool
) -> tuple[Floats, NDArray[np.bool_]]:
    """Their frequencies up to 1/2, and which of them may be circles in their own right.

    Those are the periods that were asked for, and the whole periods that divide this one: a helix
    with 10 may also have 5 and 2, but unlike a table it has nothing at 10/3 and 10/4. A search
    lists a table's harmonics too, so those that it found count only if they are the exception.
    """
    multiples = np.arange(2, max(period // 2, _FEWEST_HARMONICS) + 1)
    frequencies = np.abs(multiples / period - np.rint(multiples / period))  # f is also 1 - f
    earlier = np.r_[1 / period, frequencies]
    # An estimate's error grows with the multiple: 4.95 may be 5, which has no third harmonic.
    is_estimate = searched and period != int(period)
    blur = RESOLUTION * (np.minimum(multiples, _FEWEST_HARMONICS)[:, None] if is_estimate else 1)
    is_repeat = np.tril(np.abs(frequencies[:, None] - earlier) * count < blur).any(axis=1)
    kept = ~is_repeat & (frequencies * count >= MIN_CYCLES)
    frequencies, divides = frequencies[kept], period % multiples[kept] == 0
    is_asked = _is_among(frequencies, asked, count) & ~divides
    if searched and 2 * is_asked.sum() >= (~divides).sum():
        return frequencies, divides
    return frequencies, divides | is_asked


@lru_cache(maxsize=8)
def _random_planes(dimensions: int) -> Floats:
    """(planes, dimensions): the squared length of each axis, projected on each plane."""
    normal = np.random.default_rng(0).standard_normal((_PLANES, dimensions, 2))
    return (np.linalg.qr(normal)[0] ** 2).sum(axis=2)


def _test_order(
    rows: Floats,
    known: Floats,
    period: float,
    higher: Floats,
    is_own: NDArray[np.bool_],
    noise: float,
) -> _Order | None:
    """None if there are too few harmonics, as there are with fewer than five classes."""
    count, first = len(rows), waves(len(rows), [1 / period])
    with_first = with_waves(known, [1 / period])
    everything = with_waves(with_first, higher)
    if everything.shape[1] - known.shape[1] < 4:
        return None
    if is_own.all():  # a table fills even the weakest
        spans = [span_beyond(with_first, waves(count, [each])) for each in higher]
        weakest = np.argmin([_power(s, rows) / s.shape[1] if s.size else np.inf for s in spans])
        is_own = np.arange(len(higher)) != weakest
    others = with_waves(known, higher[is_own])
    circle = span_beyond(others, first)
    rivals = span_beyond(np.hstack([others, circle]), waves(count, higher[~is_own]))
    signal = np.hstack([circle, rivals]).T @ rows
    # A random table is as likely to put this power in any plane among the harmonics.
    eigenvalues, on_circle = np.linalg.eigvalsh(signal @ signal.T), _power(circle, rows)
    as_high = int((_random_planes(len(signal)) @ eigenvalues >= on_circle * (1 - 1e-9)).sum())

    # Differences measure the noise at the higher harmonics, and not slow drift.
    jumps = np.diff(without(everything, rows), axis=0)
    free = 2 * (count - 1) - (np.diff(everything, axis=0) ** 2).sum()
    scatter = _ratio(float(np.vdot(jumps, jumps)), free)
    net_circle = max(on_circle - 2 * noise, 0.0)
    net_rivals = max(_power(rivals, rows) - rivals.shape[1] * scatter, 0.0)
    repeating = _power(everything[:, known.shape[1] :], rows)
    return _Order(
        first_harmonic=_ratio(_power(with_first[:, known.shape[1] :], rows), repeating),
        net_first_harmonic=_ratio(net_circle, net_circle + net_rivals),
        chance=2 / len(signal),
        p_value=(1 + as_high) / (1 + _PLANES),
    )


def _roundness(rows: Floats, known: Floats, period: float, noise: float) -> tuple[float, float]:
    """Of the fitted ellipse: as it is, and with the noise's part of each axis subtracted."""
    fit = np.linalg.pinv(without(known, waves(len(rows), [1 / period])), 1e-6)
    directions = fit @ rows
    ellipse = directions @ directions.T
    axes = np.maximum(np.linalg.eigvalsh([ellipse, ellipse - noise * fit @ fit.T]), 0)
    raw, net = (_ratio(short, long) ** 0.5 for short, long in axes)
    return raw, net


def _judge(
    peak: Prominence, order: _Order | None, roundness: float, level: float
) -> tuple[Verdict, str]:
    if not peak.stands_out():
        return "none", "the power at this period does not stand out from its neighbours"
    if order is None:
        return "periodic", "there is a peak, but its classes are too few to test their order"
    if order.p_value > level or order.net_first_harmonic < (1 + order.chance) / 2:
        return "periodic", "there is a peak, but one circle explains too little of what repeats"
    if roundness < MIN_ROUNDNESS:
        return "periodic", "there is a peak, but it is flat like a ramp, and not round"
    return "circle", "there is a peak, its classes are in order, and it is round"


def _not_testable(period: float, count: int) -> Periodicity:
    needed = max(MIN_ROWS, np.ceil(MIN_CYCLES * float(period)))
    return Periodicity(
        period=period,
        verdict="not testable",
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


def measure_periodicity(
    rows: Floats, periods: Sequence[float], found: Floats, searched: bool = False
) -> list[Periodicity]:
    """The verdict at each period, for centred `rows` with no more columns than rows.

    `found` holds the frequencies of their waves, from `find_waves`. If the periods were taken from
    those, they are `searched`, and a circle needs more evidence.
    """
    level = SEARCHED_ORDER_LEVEL if searched else ORDER_LEVEL
    count, trend, asked = len(rows), trend_span(len(rows)), 1 / np.array(periods, dtype=float)
    residual = without(trend, rows)
    # The probe's penalty is the mean eigenvalue after the trend, so a long line cannot inflate it.
    whitened = whiten(rows, max(np.vdot(residual, residual) / rows.shape[1], rounding_power(rows)))

    combs = _combs(rows, asked) if searched else [set() for _ in periods]

    def measure(period: float, tooth_of: set[int]) -> Periodicity:
        if count < max(MIN_ROWS, MIN_CYCLES * period):
            return _not_testable(period, count)
        higher, is_own = _higher_harmonics(period, asked, count, searched)
        for frequency in asked[[period in each for each in combs]]:
            is_own &= np.abs(higher - frequency) * count >= RESOLUTION
        known = with_waves(trend, found[~_is_among(found, np.r_[1 / period, higher], count)])
        all_others = with_waves(known, higher)
        peak = prominence(rows, all_others, 1 / period)
        order = _test_order(rows, known, period, higher, is_own, peak.noise)
        roundness, net_roundness = _roundness(rows, all_others, period, peak.noise)
        verdict, reason = _judge(peak, order, net_roundness, level)
        if verdict == "circle" and tooth_of:
            verdict, reason = "periodic", f"it is one of many harmonics of {min(tooth_of)}"
        return Periodicity(
            period=period,
            verdict=verdict,
            reason=reason,
            peak=peak.ratio,
            peak_p=peak.p_value,
            first_harmonic=order.first_harmonic if order else None,
            order_p=order.p_value if order else None,
            roundness=roundness,
            net_first_harmonic=order.net_first_harmonic if order else None,
            net_roundness=net_roundness,
            probe=probe_accuracy(whitened, phase_classes(count, period)),
        )

    return list(map(measure, periods, combs))
