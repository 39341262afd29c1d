"""Trends, waves and spectra of a matrix whose row a belongs to the number a.

A smooth drift across the numbers leaks power into every frequency, and so does a strong wave whose
period does not divide the row count. So a polynomial trend and all the waves are fitted together,
and each wave is judged on what it adds to the others.
"""

from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft
from scipy.special import fdtrc

from smoothrate._runkit.arrays import Floats

TREND_DEGREE = 4
GRID_POINTS_PER_BIN = 20  # a bin is one cycle across the rows
MIN_CYCLES, MIN_ROWS = 4, 16  # to tell a period from the trend
PEAK_LEVEL, MIN_PEAK = 0.01, 1.5
RESOLUTION = 0.5  # in bins: closer frequencies are taken for one
_NEIGHBOURS = 4  # bins on each side of a peak
_SHARPNESS = 2  # a wave's power over that of one a bin slower, both above the noise
_TREND_CYCLES = 2  # the trend absorbs most of a slower wave
_ROUNDING = 1e-6  # power under this fraction of the mean is taken for rounding error
_MOST_WAVES = 12, 24  # among few numbers, and among many
_LEAST_LISTED = 0.001  # of the variance after the trend
_PATIENCE = 3  # waves that hide one another stand out only once all of them are fitted
_ON_HARMONIC, _NEAR_HARMONIC = 0.15, 0.35  # in bins: to count for a period, and to be named by it
_FEWEST_HARMONICS = 4  # to name their period
_NEWTON_STEPS = 8
_COLUMNS_AT_ONCE = 64


class Peak(TypedDict):
    """A wave that stands out from the frequencies beside it."""

    period: float
    variance: float  # the fraction of the total that it adds to the trend and the other waves


class Prominence(NamedTuple):
    """The power at one frequency, beside that of its neighbours."""

    ratio: float
    p_value: float
    noise: float  # the neighbours' power for each degree of freedom
    is_sharp: bool  # whether a wave one bin slower explains much less

    def stands_out(self, frequencies_tried: int = 1) -> bool:
        is_significant = self.p_value * frequencies_tried <= PEAK_LEVEL
        return is_significant and self.ratio >= MIN_PEAK and self.is_sharp


def orthonormal_span(columns: Floats) -> Floats:
    """An orthonormal basis; it drops the sine at T = 2, which is zero, and repeated periods."""
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes > 1e-9 * sizes[0]]


def span_beyond(known: Floats, columns: Floats) -> Floats:
    """An orthonormal basis of what `columns`, of order 1, add to the orthonormal `known`."""
    vectors, sizes, _ = np.linalg.svd(without(known, columns), full_matrices=False)
    return vectors[:, sizes > 1e-6]


def without(span: Floats, rows: Floats) -> Floats:
    """`rows` minus their projection on the orthonormal columns of `span`."""
    projection = span @ (span.T @ rows)
    return np.subtract(rows, projection, out=projection)


def trend_span(count: int) -> Floats:
    """An orthonormal basis of the polynomials in a, up to `TREND_DEGREE`."""
    return orthonormal_span(np.vander(np.linspace(-1, 1, count), TREND_DEGREE + 1))


def waves(count: int, frequencies: ArrayLike) -> Floats:
    """Columns: each frequency's sine, then each frequency's cosine."""
    angles = 2 * np.pi * np.outer(np.arange(count), np.asarray(frequencies))
    return np.column_stack([np.sin(angles), np.cos(angles)])


def with_waves(known: Floats, frequencies: ArrayLike) -> Floats:
    """The orthonormal `known`, followed by what the waves of `frequencies` add to it."""
    return np.hstack([known, span_beyond(known, waves(len(known), frequencies))])


def fourier_power(rows: NDArray[np.floating], length: int) -> Floats:
    """Power at the frequencies k/length from 0 to 1/2, summed over columns."""
    power = np.zeros(length // 2 + 1)
    for start in range(0, rows.shape[1], _COLUMNS_AT_ONCE):
        transform = fft.rfft(rows[:, start : start + _COLUMNS_AT_ONCE], length, axis=0)
        power += (transform.real**2 + transform.imag**2).sum(axis=1)
    return power


def rounding_power(rows: Floats) -> float:
    """The least power of one degree of freedom that is not put down to rounding."""
    return _ROUNDING * float(np.vdot(rows, rows)) / len(rows)


def _mean_power(samples: Floats) -> float:
    return float(np.vdot(samples, samples)) / max(len(samples), 1)


def _is_slow(frequency: float, count: int) -> bool:
    """Whether a wave, whose frequency is only an estimate, may as well be part of the trend."""
    return frequency * count < MIN_CYCLES - RESOLUTION


def _effective_width(samples: Floats) -> float:
    """tr(Σ)² / tr(Σ²) of the samples' covariance Σ: how many independent columns they act like.

    Only products of different samples are used, as those are unbiased when samples are few.
    """
    products = samples @ samples.T
    pairs = ~np.eye(len(samples), dtype=bool)
    lengths = np.outer(products.diagonal(), products.diagonal())[pairs].sum()
    overlaps = (products[pairs] ** 2).sum()
    return float(np.clip(lengths / overlaps, 1, samples.shape[1])) if overlaps else 1.0


def prominence(rows: Floats, known: Floats, frequency: float) -> Prominence:
    """An F test of the wave at `frequency` against its neighbours, beyond the span `known`."""
    count, cycles = len(rows), len(rows) * frequency
    # As many bins below as above: on a falling spectrum, those above alone would fake a peak.
    reach = int(np.clip(cycles - _TREND_CYCLES + 1e-9, 1, _NEIGHBOURS))
    bins = cycles + np.r_[-reach:0, 1 : reach + 1]
    beside = bins[(bins > 0) & (bins <= count / 2)] / count
    plane = span_beyond(known, waves(count, [frequency]))
    samples = span_beyond(np.hstack([known, plane]), waves(count, beside)).T @ rows
    if not plane.size or not samples.size:
        return Prominence(0.0, 1.0, 0.0, is_sharp=False)
    noise = max(_mean_power(samples), rounding_power(rows))
    power, width = _mean_power(plane.T @ rows), _effective_width(samples)
    # A few waves can trace any smooth curve, but for that a slower one would do about as well.
    slower = _mean_power(span_beyond(known, waves(count, [frequency - 1 / count])).T @ rows)
    return Prominence(
        ratio=power / noise,
        p_value=float(fdtrc(plane.shape[1] * width, len(samples) * width, power / noise)),
        noise=noise,
        is_sharp=_is_slow(frequency, count) or power - noise >= _SHARPNESS * (slower - noise),
    )


def _fine_power(residual: Floats) -> tuple[Floats, Floats]:
    count = len(residual)
    # The summed autocorrelation fixes the spectrum on any grid, so only one series is padded.
    lags = fft.irfft(fourier_power(residual.astype(np.float32), 2 * count))[:count]
    length = GRID_POINTS_PER_BIN * count
    power = np.maximum(2 * fft.rfft(lags, length).real - lags[0], 0)
    return fft.rfftfreq(length)[1:], power[1:]


def _newton_step(rows: Floats, trend: Floats, frequencies: Floats) -> Floats:
    """The change of `frequencies` that lowers the error of the joint fit most, by Gauss-Newton."""
    count, size = len(rows), len(frequencies)
    columns = waves(count, frequencies)
    vectors, sizes, turn = np.linalg.svd(without(trend, columns), full_matrices=False)
    vectors, sizes, turn = vectors[:, sizes > 1e-6], sizes[sizes > 1e-6], turn[sizes > 1e-6]
    directions = (turn.T / sizes) @ (vectors.T @ rows)
    slopes = np.hstack([columns[:, size:], -columns[:, :size]]) * np.arange(count)[:, None]
    slopes = without(np.hstack([trend, vectors]), 2 * np.pi * slopes)
    gradient = ((slopes.T @ rows) * directions).reshape(2, size, -1).sum(axis=(0, 2))
    curvature = ((slopes.T @ slopes) * (directions @ directions.T)).reshape(2, size, 2, size)
    return np.linalg.lstsq(curvature.sum(axis=(0, 2)), gradient)[0]


def _refined(rows: Floats, trend: Floats, frequencies: Floats) -> Floats:
    """The frequencies nearby that fit best together, as long as they stay apart."""
    one_bin = 1 / len(rows)
    for _ in range(_NEWTON_STEPS):
        step = np.clip(_newton_step(rows, trend, frequencies), -one_bin / 2, one_bin / 2)
        moved = np.maximum(frequencies + step, one_bin / 2)
        moved[moved > (1 - RESOLUTION * one_bin) / 2] = 0.5  # too near its alias, 1 - f
        if (np.diff(np.sort(moved)) < 1.5 * RESOLUTION * one_bin).any():
            break
        frequencies, change = moved, np.abs(moved - frequencies).max()
        if change < 0.01 * one_bin:
            break
    return frequencies


def _beside_the_rest(rows: Floats, trend: Floats, frequencies: Floats, index: int) -> Prominence:
    return prominence(rows, with_waves(trend, np.delete(frequencies, index)), frequencies[index])


def find_waves(rows: Floats) -> Floats:
    """The frequencies that stand out in centred `rows`, allowing for the search among all."""
    count, trend = len(rows), trend_span(len(rows))
    found = tried = np.zeros(0)
    searched = GRID_POINTS_PER_BIN * count // 2
    most = min(np.clip(count // 20, *_MOST_WAVES), count // 5) if count >= MIN_ROWS else 0
    while len(tried) < min(most, len(found) + _PATIENCE):
        grid, power = _fine_power(without(with_waves(trend, tried), rows))
        power[(np.abs(grid[:, None] - tried) < 1 / count).any(axis=1)] = 0
        if power.max() <= count * rounding_power(rows):
            break
        tried = _refined(rows, trend, np.r_[tried, grid[power.argmax()]])
        if _beside_the_rest(rows, trend, tried, -1).stands_out(searched):
            found = tried
    while len(found):
        tests = [_beside_the_rest(rows, trend, found, i) for i in range(len(found))]
        weak = [i for i, test in enumerate(tests) if not test.stands_out(searched)]
        if not weak:
            break
        found = np.delete(found, max(weak, key=lambda i: tests[i].p_value))
        found = _refined(rows, trend, found) if len(found) else found
    return found


def fine_spectrum(rows: Floats, found: Floats) -> tuple[Floats, Floats]:
    """Frequencies in (0, 1/2], and the power that centred `rows` have there after the trend.

    Of the waves `found`, those too slow to tell from the trend are removed with it. Power is
    scaled so that a circle's peak is as high as its fraction of the total variance. At 1/2 a wave
    meets its mirror image, so a peak there is twice as high as its fraction.
    """
    trend = with_waves(trend_span(len(rows)), [f for f in found if _is_slow(f, len(rows))])
    frequencies, power = _fine_power(without(trend, rows))
    return frequencies, 2 * power / (len(rows) * np.vdot(rows, rows))


def harmonics_of(period: int, frequencies: Floats, count: int) -> Floats:
    """Which harmonic of `period` each frequency is, or 0 if it lies on none."""
    multiples = np.rint(frequencies * period)
    return multiples * (np.abs(frequencies - multiples / period) * count < _ON_HARMONIC)


def _shared_period(found: Floats, count: int) -> int | None:
    """The shortest whole period that has most of the waves as harmonics, if it has several."""
    wholes = range(2, max(count // MIN_CYCLES, 2) + 1)
    sizes = [np.count_nonzero(harmonics_of(whole, found, count)) for whole in wholes]
    return wholes[int(np.argmax(sizes))] if max(sizes) >= _FEWEST_HARMONICS else None


def strongest_peaks(rows: Floats, found: Floats) -> list[Peak]:
    """The waves `found` that are neither slow nor negligible, the largest first.

    A long period is hard to measure, so its harmonics name it: 101 beside 50, 25 and 20 is 100.
    Otherwise a whole period is preferred if it fits as well.
    """
    count, trend, peaks = len(rows), trend_span(len(rows)), []
    least, shared = _LEAST_LISTED * (without(trend, rows) ** 2).sum(), _shared_period(found, count)
    for index, frequency in enumerate(found):
        if _is_slow(frequency, count):
            continue
        rest, period = with_waves(trend, np.delete(found, index)), float(1 / frequency)
        best, whole = (
            span_beyond(rest, waves(count, [1 / each])).T @ rows for each in (period, round(period))
        )
        power = float(np.vdot(best, best))
        # A whole period fits as well if it is within four standard errors. Only the noise in the
        # wave's own directions moves its frequency.
        noise = prominence(rows @ best.T, rest, frequency).noise / power
        multiple = min(round(frequency * shared), shared // 2) if shared else 0
        if shared and abs(frequency - multiple / shared) * count < _NEAR_HARMONIC:
            period = shared / multiple
        elif power - np.vdot(whole, whole) <= 4**2 * noise:
            period = float(round(period))
        if power >= least:
            peaks.append(Peak(period=period, variance=power / float(np.vdot(rows, rows))))
    return sorted(peaks, key=lambda peak: -peak["variance"])
