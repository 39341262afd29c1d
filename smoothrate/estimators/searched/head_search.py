"""Which coordinates deserve a head, judged from the training sample alone.

A coordinate's evidence is a Bayes factor: that the current residual holds a smooth function of it,
alone or times a smooth function of one of the first two chosen coordinates, against that the
residual is noise. Among d candidates it takes a factor of d/3 to get a head, so the price of
distractors grows like log d.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from smoothrate._runkit.jit import kernel
from smoothrate._runkit.simd import lanes, load, store
from smoothrate.estimators.searched.spline import matern_modes
from smoothrate.functions.spaces import Floats, Singles

_BINS, _MODES = 16, 6
_PARTNER_MODES = (4, 3)
_PROBES = 1 + sum(_PARTNER_MODES)
_LANES = lanes(_PROBES)
_AMPLITUDES = np.r_[0, np.geomspace(1e-5, 1, 11)]  # equally likely variances of an effect


@kernel
def _binned_sums(x: Floats, outputs: int, probes: Floats) -> Floats:
    """(coordinates, bins, probes): each probe summed over the windows that fall in each bin."""
    n, length, channels = x.shape
    sums = np.zeros(((length - outputs + 1) * channels, _BINS, _PROBES))
    flat = x.reshape(-1)
    for row in range(n * outputs):
        start = (row // outputs * length + row % outputs) * channels
        probe = load(probes, row * _PROBES, _LANES)
        for coordinate in range(len(sums)):
            place = max(0, min(int(flat[start + coordinate] * _BINS), _BINS - 1))
            at = (coordinate * _BINS + place) * _PROBES
            store(sums, at, load(sums, at, _LANES) + probe)
    return sums


def _log_factor(scores: Floats, variances: Floats) -> Floats:
    """Scores (coordinates, k) are N(0, 1 + amplitude · variances), against N(0, 1)."""
    spread = _AMPLITUDES[:, None] * variances
    evidence = (scores**2 @ (spread / (1 + spread)).T - np.log1p(spread).sum(axis=1)) / 2
    return logsumexp(evidence, axis=1) - np.log(len(_AMPLITUDES))


def head_evidence(
    x: Floats, residual: Floats, chosen: Singles, noise: float, a_dagger: float, length_scale: float
) -> Floats:
    """The log Bayes factor of each coordinate of the window, in the order (offset, channel).

    `residual` is (n, outputs), and `chosen` (n · outputs, heads) holds the fetched coordinates.
    """
    modes = matern_modes(min(a_dagger, 4), length_scale, _MODES, _BINS).astype(np.float64)
    variances = (modes**2).mean(axis=0)
    modes /= np.sqrt(variances)
    centred = residual.ravel() - residual.mean()
    probes, probe_variances = np.zeros((len(centred), _PROBES)), np.zeros(_PROBES)
    probes[:, 0], column = centred, 1
    for z, count in zip(chosen.T, _PARTNER_MODES, strict=False):
        bins = (z * _BINS).astype(int).clip(0, _BINS - 1)
        probes[:, column : column + count] = centred[:, None] * modes[bins, :count]
        probe_variances[column : column + count] = variances[:count]
        column += count
    scatter = max(centred.var(), noise**2)
    scores = modes.T @ _binned_sums(x, residual.shape[1], probes) / np.sqrt(len(centred) * scatter)
    signal = len(centred) / scatter * variances
    products = np.outer(signal, probe_variances[1:]).ravel()
    return _log_factor(scores[:, :, 0], signal) + _log_factor(
        scores[:, :, 1:].reshape(len(scores), -1), products
    )


def new_heads(evidence: Floats, taken: list[int]) -> NDArray[np.intp]:
    """New coordinates for heads, the likeliest first; at least one if there is no head yet."""
    order = np.argsort(-evidence, kind="stable")
    passing = evidence[order] > np.log(len(evidence) / 3)
    passing[0] |= not taken
    return order[passing & ~np.isin(order, taken)]
