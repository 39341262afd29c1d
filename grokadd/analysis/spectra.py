"""Trends, waves and spectra of a matrix whose row a belongs to the number a.

A smooth drift across the numbers leaks power into every frequency, and a period that does not
divide the row count falls between the bins of a plain Fourier transform. So the spectrum here is
taken after a polynomial trend is removed, on a grid much finer than one cycle across the rows.
"""

from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft

Floats = NDArray[np.float64]

TREND_DEGREE = 4
GRID_POINTS_PER_BIN = 20
_LISTED_PEAKS, _CANDIDATE_PEAKS = 5, 20
_COLUMNS_AT_ONCE = 64


class Peak(TypedDict):
    """A local maximum of the detrended spectrum."""

    period: float
    variance: float  # the fraction of the total that it adds to the trend and the higher peaks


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


def fourier_power(rows: NDArray[np.floating], length: int) -> Floats:
    """Power at the frequencies k/length from 0 to 1/2, summed over columns."""
    power = np.zeros(length // 2 + 1)
    for start in range(0, rows.shape[1], _COLUMNS_AT_ONCE):
        transform = fft.rfft(rows[:, start : start + _COLUMNS_AT_ONCE], length, axis=0)
        power += (transform.real**2 + transform.imag**2).sum(axis=1)
    return power


def fine_spectrum(rows: Floats) -> tuple[Floats, Floats]:
    """Frequencies in (0, 1/2], and the power that centred `rows` have there after the trend.

    Power is scaled so that a circle's peak is as high as its fraction of the total variance.
    At 1/2 a wave meets its mirror image, so a peak there is twice as high as its fraction.
    """
    count = len(rows)
    residual = without(trend_span(count), rows).astype(np.float32)
    # The summed autocorrelation fixes the spectrum on any grid, so only one series is padded.
    lags = fft.irfft(fourier_power(residual, 2 * count))[:count]
    length = GRID_POINTS_PER_BIN * count
    power = np.maximum(2 * fft.rfft(lags, length).real - lags[0], 0)
    return fft.rfftfreq(length)[1:], 2 * power[1:] / (count * np.vdot(rows, rows))


def strongest_peaks(rows: Floats) -> list[Peak]:
    """The peaks of `fine_spectrum` that explain most variance, the largest first."""
    frequencies, power = fine_spectrum(rows)
    padded = np.r_[np.inf, power, -np.inf]
    maxima = np.flatnonzero((power > padded[:-2]) & (power >= padded[2:]))
    candidates = frequencies[maxima[np.argsort(-power[maxima])][:_CANDIDATE_PEAKS]]
    # A side lobe adds nothing once its main peak has been fitted, and so drops out of the list.
    spans = [trend_span(len(rows))]
    for frequency in candidates:
        spans.append(span_beyond(np.hstack(spans), waves(len(rows), [frequency])))
    variances = ((np.hstack(spans).T @ rows) ** 2).sum(axis=1) / np.vdot(rows, rows)
    _, *by_peak, _ = np.split(variances, np.cumsum([span.shape[1] for span in spans]))
    peaks = [
        Peak(period=float(1 / frequency), variance=float(parts.sum()))
        for frequency, parts in zip(candidates, by_peak, strict=True)
    ]
    peaks.sort(key=lambda peak: -peak["variance"])
    return [peak for peak in peaks[:_LISTED_PEAKS] if peak["variance"] >= 0.001]
