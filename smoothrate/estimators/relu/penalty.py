"""The coordinates in which the second layer is optimised, and the strength of its penalty.

ReLUs on one number are nearly collinear: the eigenvalues of their covariance fall like the fourth
power of the rank, and Adam on the raw weights crawls. So, as in SOAP (Vyas et al., 2024), Adam runs
in the eigenbasis of that covariance. It is measured on the sample, from the units as they have been
learned so far, and is renewed as they move.

Each eigenvector is scaled to its prior standard deviation, so that one L2 penalty fits them all.

That penalty is set by the evidence (MacKay, 1992).
At the evidence's maximum, a group of weights pays as much penalty as it has degrees of freedom,
times the noise's variance over the number of observations. A group is a head's eigenvectors of
about the same rank. So each head learns how strong and how smooth its function is, with no part of
the sample held out, and an idle head is silenced.
"""

from dataclasses import dataclass

import numpy as np

from smoothrate._runkit.arrays import Floats
from smoothrate.estimators.options import ReluOptions
from smoothrate.estimators.relu.network import Weights
from smoothrate.spaces.smoothness import Singles

_POINTS_PER_UNIT = 4
_SMALLEST = 1e-9  # of the largest eigenvalue


@dataclass(frozen=True)
class Eigenbasis:
    to_weights: Singles  # (heads, units, units): coefficients to the second layer's weights
    from_weights: Singles
    means: Singles  # (heads, units): each eigenvector's mean activation, which the biases cancel
    variances: Floats  # (heads, units): the variance of its activation, at a coefficient of 1


def first_layer(heads: Floats | Singles, gain: Singles, bias: Singles) -> Floats:
    """(heads, rows, units), from the heads' outputs (rows, heads)."""
    return np.maximum(heads.T[:, :, None] * gain[:, None] + bias[:, None], 0)


def eigenbasis(heads: Singles, gain: Singles, bias: Singles, options: ReluOptions) -> Eigenbasis:
    """`heads` (rows, heads) are their outputs on some of the sample."""
    count = min(len(heads), _POINTS_PER_UNIT * gain.shape[1])
    evenly = np.linspace(0, len(heads) - 1, count).round().astype(int)
    activations = first_layer(np.sort(heads, axis=0)[evenly].astype(np.float64), gain, bias)
    means = activations.mean(axis=1, keepdims=True)
    centred = activations - means
    values, vectors = np.linalg.eigh(centred.mT @ centred / count)
    values, vectors = values[:, ::-1], vectors[:, :, ::-1]
    values = np.maximum(values, _SMALLEST * np.maximum(values[:, :1], 1))  # a constant input has 0
    if options.precondition:  # LAPACK builds differ in sign
        vectors = vectors * np.where(vectors[:, :1] < 0, -1, 1)
    else:
        vectors = np.broadcast_to(np.eye(gain.shape[1]), vectors.shape)
    variances = (values[:, :1] / values + options.flat_modes**4) ** -options.spectrum_power
    variances /= variances.sum(axis=1, keepdims=True)
    scales = np.sqrt(variances / values)[:, None]
    return Eigenbasis(
        to_weights=np.ascontiguousarray(vectors * scales, np.float32),
        from_weights=(vectors / scales).mT.astype(np.float32),
        means=(means @ (vectors * scales))[:, 0].astype(np.float32),
        variances=variances,
    )


_ROWS = 256
_LARGEST_MOVE = 3.0  # a factor, in one update
_NEGLIGIBLE = 1e-3  # degrees of freedom


def curvatures(weights: Weights, heads: Singles) -> Floats:
    """Eigenvalues of the Gauss–Newton matrix in the sums that the second layer reads."""
    sums = (first_layer(heads[:_ROWS], weights.gain, weights.bias) @ weights.mixing).sum(axis=0)
    slopes = ((sums[:, None] + weights.shift > 0) * weights.readout).sum(axis=1, dtype=np.float64)
    return np.linalg.eigvalsh(slopes.T @ slopes / len(slopes)).clip(0)


def updated_factors(
    factors: Floats,
    coefficients: Singles,
    variances: Floats,
    curvature: Floats,
    noise: float,
    options: ReluOptions,
) -> Floats:
    """New multiples (heads, units) of the base penalty. `noise` is σ² over the observations.

    The Hessian is taken as a Kronecker product, of `variances` and `curvature`.
    """
    penalties = options.penalty * noise * factors
    signal = (variances / penalties)[..., None] * curvature
    freedom = (signal / (1 + signal)).sum(axis=2)
    paid = penalties * np.square(coefficients, dtype=np.float64).sum(axis=2) / noise
    ranks = np.arange(1, factors.shape[1] + 1)
    distance = np.subtract.outer(np.log(ranks + 1), np.log(ranks + 1)) / options.evidence_window
    window = np.exp(-(distance**2) / 2)
    move = (options.evidence_weight * freedom @ window + _NEGLIGIBLE) / (
        paid @ window + _NEGLIGIBLE
    )
    moved = factors * move.clip(1 / _LARGEST_MOVE, _LARGEST_MOVE)
    slope = ranks**options.penalty_slope
    return np.maximum.accumulate(moved.clip(options.lightest, options.heaviest) * slope, 1) / slope
