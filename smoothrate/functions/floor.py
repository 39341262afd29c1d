"""The law of a target's coefficients, and the risk that no estimator can beat under it.

Term k = 1, 2, … is Gaussian with variance λ_k = max(k, 2)^(−p)/(ζ(p) − 1), p = 2a† + 1. That is as
rough as the space allows, and the target's expected variance is 1 before truncation.
"""

import math

import numpy as np
from scipy.special import zeta

from smoothrate._runkit.checks import check_integer, check_real
from smoothrate.functions.spaces import MAX_TERMS, Floats

CUT_SHARE = 0.05  # the energy cut off stays below this share of the smallest floor
_SUMMED_TERMS = 200_000


def _variance(a_dagger: float, k: Floats) -> Floats:
    p = 2 * a_dagger + 1
    return np.maximum(k, 2) ** -p / zeta(p, 2)


def term_variances(a_dagger: float, terms: int) -> Floats:
    return _variance(a_dagger, np.arange(1.0, terms + 1))


def cut_energy(a_dagger: float, terms: int) -> float:
    """Σ λ_k over k > terms."""
    return float(zeta(2 * a_dagger + 1, terms + 1) / zeta(2 * a_dagger + 1, 2))


def risk_floor(
    a_dagger: float, observations: float, noise: float, terms: int | None = None
) -> float:
    """The least average risk that any estimator can have: Σ λ_k·v/(λ_k + v), v = σ²/observations.

    It assumes targets of expected variance 1, as a sweep draws them. `sample_target` scales its
    draw to norm 1 instead, so for such a target call `target.risk_floor(observations, noise)`.

    Arguments:
        a_dagger: The space's effective smoothness a†.
        observations: Sequences times the outputs of each.
        noise: The standard deviation σ of the noise.
        terms: How many terms the targets have; by default infinitely many.
    """
    check_real("a_dagger", a_dagger, 0.01, 500)
    check_real("observations", observations, 0, strict=True)
    check_real("noise", noise, 0, strict=True)
    if terms is not None:
        check_integer("terms", terms, 1, MAX_TERMS)
    v = noise**2 / observations
    variances = term_variances(a_dagger, terms or _SUMMED_TERMS)
    floor = float((variances * v / (variances + v)).sum())
    if terms is not None:
        return floor
    # The far terms as an integral over log k, out to where λ is negligible beside v.
    start = _SUMMED_TERMS + 0.5
    end = 1e4 * max(start, v ** (-1 / (2 * a_dagger + 1)))
    k = np.geomspace(start, end, 4000)
    far = _variance(a_dagger, k)
    integral = np.trapezoid(k * far * v / (far + v), np.log(k))
    return floor + float(integral) + cut_energy(a_dagger, math.ceil(end))


def terms_needed(a_dagger: float, observations: float, noise: float) -> int:
    """The fewest terms that leave out less than `CUT_SHARE` of the floor."""
    return terms_within(a_dagger, CUT_SHARE * risk_floor(a_dagger, observations, noise))


def terms_within(a_dagger: float, allowed: float) -> int:
    """The fewest terms that leave out less energy than `allowed`; at most 2^40."""
    low, high = 1, 2**40
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if cut_energy(a_dagger, middle) < allowed else (middle, high)
    return high
