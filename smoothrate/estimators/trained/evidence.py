"""Set the penalty on the second layer by the evidence (MacKay, 1992).

At the evidence's maximum, a group of weights pays as much penalty as it has degrees of freedom,
times the noise's variance over the number of observations. A group is a head's eigenvectors of
about the same rank. So each head learns how strong and how smooth its function is, with no part of
the sample held out, and an idle head is silenced.
"""

import numpy as np

from smoothrate.estimators.trained.eigenbasis import first_layer
from smoothrate.estimators.trained.options import TrainedOptions
from smoothrate.estimators.trained.weights import Weights
from smoothrate.functions.spaces import Floats, Singles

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
    options: TrainedOptions,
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
