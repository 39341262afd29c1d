"""Adam, for the estimators whose weights are NumPy arrays.

The kernel in `searched/spline.py` inlines `adam_rule`, and numba's cache misses an edit to a callee
in another file: delete the `*.nbi` files after changing it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smoothrate._runkit.jit import inline, kernel

Array = NDArray[np.floating]
BETA1 = 0.9
_TINY = np.float32(1e-15)  # a silenced weight keeps this gradient, lest denormals slow the step


@inline
def adam_factors(real: Any, lr: float, beta2: float, epsilon: float, step: int) -> tuple:
    """What every weight of a step shares, in the precision `real`."""
    unbiased = real(lr / (1 - BETA1**step)), real(1 / (1 - beta2**step))
    return (*unbiased, real(1 - BETA1), real(1 - beta2), real(epsilon))


@inline
def adam_rule(gradient: Any, first: Any, second: Any, rate: Any, factors: tuple) -> tuple:
    """One weight's fall, and its new moments."""
    lr, unbias, fresh1, fresh2, epsilon = factors
    gradient = _TINY if abs(gradient) < _TINY else gradient
    first += fresh1 * (gradient - first)
    second += fresh2 * (gradient * gradient - second)
    return lr * rate * first / (np.sqrt(second * unbias) + epsilon), first, second


@kernel
def adam_step(
    weights: Array, gradient: Array, first: Array, second: Array, rates: Array, decays: Array,
    lr: float, beta2: float, epsilon: float, step: int,
) -> None:  # fmt: skip
    """On flat arrays of one length. `rates` multiply `lr`, and `decays` are L2 penalties."""
    factors = adam_factors(weights.dtype.type, lr, beta2, epsilon, step)
    for i in range(len(weights)):
        slope = gradient[i] + decays[i] * weights[i]
        fall, first[i], second[i] = adam_rule(slope, first[i], second[i], rates[i], factors)
        weights[i] -= fall
