"""Importance functions whose gap holds by construction.

Each is μ_j = (the importance channel of token j) + h(the other channels near j), with h a small
γ-smooth function. The sampler draws μ and subtracts h, so ranks are independent of those channels.
"""

import numpy as np

from smoothrate._runkit.checks import InputError
from smoothrate.functions.spaces import FixedSpace, Mixed
from smoothrate.functions.targets import Target, draw_target

AMPLITUDE = 0.2  # |h| stays below this
_UNUSED = 100.0  # a smoothness that no truncation here reaches


def _on_first_channel(a: list[float], channels: int) -> Mixed:
    return Mixed([a] + [[_UNUSED] * len(a)] * (channels - 1))


def _sines(a: list[float], channels: int) -> Target:
    """The sum of sin(2πx) over the coordinates with a = 1."""
    space = _on_first_channel(a, channels)
    terms = draw_target(space, 1.5, 0).terms
    return Target(space, 1.5, (terms > 0).any(axis=1).astype(float))


def built_in_correction(name: str, channels: int, seed: int) -> Target | None:
    """The h of a name in `IMPORTANCES`."""
    if name == "level":
        return None
    if name == "smooth":
        return scaled(draw_target(_on_first_channel([3.5, 2, 3], channels), 6, seed), channels)
    return scaled(_sines([1.0] if name == "content" else [1, _UNUSED, 1], channels), channels)


def scaled(h: Target, channels: int) -> Target:
    """h without its constant, which orders nothing, and with Σ|c|·sup|ψ| at `AMPLITUDE`."""
    if not isinstance(h.space, FixedSpace) or h.space.channels != channels:
        raise InputError(
            f"the importance is a target on {h.space.channels} channel(s); give one from a Mixed "
            f"or Anisotropic space with {channels}, as the ranked space has"
        )
    coefficients = np.r_[0, h.coefficients[1:]]
    bound = np.abs(coefficients) @ np.sqrt(2) ** np.count_nonzero(h.terms, axis=1)
    if bound == 0:
        raise InputError("the importance is a constant; draw it with a higher truncation")
    return Target(h.space, h.truncation, coefficients * (AMPLITUDE / bound))
