"""Laws of the inputs. The theorem allows any.

A target reads each coordinate through its distribution function, and so always sees uniform
marginals. Its basis stays orthonormal, and the floor holds, as long as coordinates are independent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, ndtr

from smoothrate.functions.spaces import Floats

Shape = tuple[int, int, int]  # sequences, tokens, channels

_BETA = (2, 5)
_CORRELATION = 0.7


@dataclass(frozen=True)
class InputLaw:
    draw: Callable[[np.random.Generator, Shape], Floats]
    to_uniform: Callable[[Floats], Floats] = np.asarray
    is_independent: bool = True


def _markov(rng: np.random.Generator, shape: Shape) -> Floats:
    """Each channel is a stationary Gaussian AR(1) chain along the tokens, made uniform."""
    chain = rng.standard_normal(shape)
    for token in range(1, shape[1]):
        fresh = math.sqrt(1 - _CORRELATION**2) * chain[:, token]
        chain[:, token] = _CORRELATION * chain[:, token - 1] + fresh
    return ndtr(chain)


INPUT_LAWS = {
    "uniform": InputLaw(lambda rng, shape: rng.random(shape)),
    "beta": InputLaw(lambda rng, shape: rng.beta(*_BETA, shape), lambda x: betainc(*_BETA, x)),
    "markov": InputLaw(_markov, is_independent=False),
}
