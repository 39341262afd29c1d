"""Piecewise γ-smooth spaces: g = f∘Π, where Π sorts the window's tokens by falling importance.

The input law must keep the importance at rank i above that at rank i + 1 by c·i^(−β). Independent
tokens do not, so each sequence gets 2V + 1 levels with those spacings, in a random order that
repeats: every window then holds each level once. A random shift of all the levels keeps a fixed
threshold from finding a rank.

A built-in importance is μ_j = (the importance channel of token j) + h(the other channels near j),
with h a small γ-smooth function. The sampler draws μ and subtracts h, so the gap holds by
construction, and ranks are independent of those channels.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_integer,
    check_real,
    check_seed,
)
from smoothrate.spaces.smoothness import FixedSpace, Integers, Mixed, Space, offset_ranks
from smoothrate.spaces.targets import Target, draw_target

IMPORTANCES = ("level", "content", "neighbours", "smooth")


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


MAX_RANKED_RADIUS, MAX_REACH = 512, 64
_SMALLEST_STEP = 1e-9  # between two levels; far above rounding
_CLEARANCE = 0.05  # the share of the spare room that is left free at each end of [0, 1]
_NORM_POINTS = 8192
NESTED = "importance_"  # in a file, the prefix of the arrays of an importance's h


class Piecewise(Space):
    """Functions that are smooth in the window's tokens once those are sorted by importance.

    `ranked` gives the smoothness: its offsets 0, +1, −1, … stand for ranks 1, 2, 3, … A token has
    the channels of `ranked` and, last, one that carries importance. `importance` is

    - "level": that channel alone;
    - "content" or "neighbours": that channel plus a sine of the token, or of its two neighbours;
    - "smooth": that channel plus a γ-smooth function of all three, drawn from `seed`;
    - a target from `sample_target`: that channel plus this function, scaled down to ±0.2;
    - your own function from x (n, length, channels) to (n, length − 2·reach). It gets inputs made
      as for "level", and each sample is checked against the gap.

    Arguments:
        ranked: A `Mixed` or `Anisotropic` space with a radius of at least 1.
        importance: One of the above.
        gap: c, where ranks i and i + 1 lie c·i^(−β) apart. By default the levels span half of
            [0, 1].
        beta: β.
        reach: How many tokens your own importance function reads on each side.
        seed: Seed of the "smooth" importance. A sweep draws one for each repeat instead.
    """

    def __init__(
        self,
        ranked: FixedSpace,
        importance: str | Target | Callable[[Floats], ArrayLike] = "level",
        *,
        gap: float | None = None,
        beta: float = 1.0,
        reach: int | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(ranked, FixedSpace):
            raise InputError(
                f"ranked is a {type(ranked).__name__}; give a Mixed or Anisotropic space"
            )
        check_integer("the radius of a piecewise space", ranked.radius, 1, MAX_RANKED_RADIUS)
        check_real("beta", beta, 0, 100)
        check_seed("seed", seed)
        self.ranked, self.kind, self.a, self.beta = ranked, ranked.kind, ranked.a, float(beta)
        if ranked.interactions is not None:
            self.interactions = ranked.interactions
        self.importance, self.importance_channel = importance, ranked.channels
        self.correction: Target | None = None
        self.own_importance: Callable[[Floats], ArrayLike] | None = None
        if isinstance(importance, Target):
            self.correction = scaled(importance, ranked.channels)
        elif callable(importance):
            self.own_importance = importance
        else:
            check_choice("importance", importance, IMPORTANCES)
            self.correction = built_in_correction(importance, ranked.channels, seed)
        if reach is not None and self.own_importance is None:
            raise InputError("reach belongs to your own importance function; drop it")
        own_reach = 0 if reach is None else reach
        self.reach = self.correction.space.radius if self.correction else own_reach
        check_integer("reach", self.reach, 0, MAX_REACH)
        self._steps = np.arange(1.0, 2 * ranked.radius + 1) ** -self.beta
        self._margin = AMPLITUDE if self.correction else 0.0
        self.gap = self._checked_gap(gap)

    def _checked_gap(self, gap: float | None) -> float:
        largest = (1 - 2 * self._margin) / self._steps.sum()
        gap = 0.5 / self._steps.sum() if gap is None else gap
        check_real("gap", gap, 0, strict=True)
        where = f"at β = {self.beta:g} and V = {self.ranked.radius}"
        if gap > largest * (1 + 1e-12):
            raise InputError(
                f"gap is {gap:g}, but {where} such levels do not fit in [0, 1]; "
                f"the largest c that works is {_rounded_down(largest)}"
            )
        if gap * self._steps[-1] < _SMALLEST_STEP:
            raise InputError(
                f"with gap {gap:.3g} {where} the last ranks are under {_SMALLEST_STEP:g} apart; "
                "use a larger gap, or a smaller beta or radius"
            )
        return float(gap)

    def with_importance_at(self, channel: int) -> Self:
        check_integer("the importance channel", channel, 0, self.ranked.channels)
        moved = copy.copy(self)
        moved.importance_channel = channel
        return moved

    def to_arrays(self) -> dict[str, Any]:
        unnamed = "own" if self.own_importance else "target"
        arrays = super().to_arrays() | {
            "space": f"piecewise {self.kind}",
            "importance": self.importance if isinstance(self.importance, str) else unnamed,
            "channel": self.importance_channel,
            **{name: getattr(self, name) for name in ("gap", "beta", "reach")},
        }
        nested = self.correction.to_arrays() if self.correction else {}
        return arrays | {NESTED + name: part for name, part in nested.items()}

    def combine_gamma(self, left: Floats, right: Floats) -> Floats:
        return self.ranked.combine_gamma(left, right)

    @property
    def a_dagger(self) -> float:
        return self.ranked.a_dagger

    @property
    def channels(self) -> int:
        return self.ranked.channels + 1

    @property
    def radius(self) -> int:
        """V, and as many more tokens as the importance reaches."""
        return self.ranked.radius + self.reach

    def __repr__(self) -> str:
        return f"Piecewise({self.ranked}, {self.importance!r}, gap={self.gap}, beta={self.beta})"

    def _values(self, x: Floats) -> Floats:
        return np.delete(x, self.importance_channel, axis=2)

    def _inner(self, x: Floats) -> Floats:
        return x[:, self.reach : x.shape[1] - self.reach]

    def importance_of(self, x: ArrayLike) -> Floats:
        """μ, (n, length − 2·reach)."""
        x = self.checked_inputs(x)
        level = self._inner(x)[..., self.importance_channel]
        if self.own_importance is None:
            return level + (self.correction(self._values(x)) if self.correction else 0)
        own = np.asarray(self.own_importance(x.copy()), dtype=np.float64)
        if own.shape != level.shape or not np.isfinite(own).all():
            raise InputError(
                f"the importance function returned shape {own.shape}, or NaN; return finite "
                f"numbers of shape {level.shape}, or set reach"
            )
        return own

    def _windows(self, x: ArrayLike) -> Floats:
        return sliding_window_view(self.importance_of(x), self.a.shape[1], axis=1)

    def order(self, x: ArrayLike) -> Integers:
        """Π, (n, outputs, 2V+1): the offsets of each window's tokens, most important first."""
        return np.argsort(-self._windows(x), axis=2, kind="stable") - self.ranked.radius

    def gap_of(self, x: ArrayLike) -> float:
        """The largest c that every window of x meets."""
        spacings = np.diff(np.sort(-self._windows(x), axis=2), axis=2)
        return float((spacings / self._steps).min(initial=math.inf))

    def draw_inputs(self, rng: np.random.Generator, n: int, outputs: int) -> Floats:
        x, window = super().draw_inputs(rng, n, outputs), self.a.shape[1]
        # A user's function may squeeze the levels, so a small gap does not crowd them.
        spacing = max(self.gap, 0.5 / self._steps.sum()) if self.own_importance else self.gap
        levels = spacing * np.r_[0, np.cumsum(self._steps[::-1])]
        room = max(0.0, 1 - 2 * self._margin - levels[-1])
        shifts = self._margin + room * rng.uniform(_CLEARANCE, 1 - _CLEARANCE, (n, 1))
        shuffled = rng.permuted(np.broadcast_to(levels, (n, window)), axis=1)
        carried = shuffled[:, np.arange(x.shape[1]) % window] + shifts
        if self.correction:
            self._inner(carried)[:] -= self.correction(self._values(x))
        x[..., self.importance_channel] = carried.clip(0, 1)
        if self.own_importance:
            met = min(self.gap_of(piece) for piece in self.pieces(x))
            if met < self.gap * (1 - 1e-6):
                cure = f"the largest c it meets is {_rounded_down(met)}" if met else "it has ties"
                raise InputError(f"your importance breaks the gap c = {self.gap:.4g}; {cure}")
        return x

    def arrange(self, x: Floats) -> Floats:
        """(n · outputs, 2V+1, channels of `ranked`): each window sorted, as `ranked` reads it."""
        offsets = self.order(x)[..., offset_ranks(self.ranked.radius) - 1]
        tokens = offsets + self.radius + np.arange(offsets.shape[1])[:, None]
        rows = np.arange(len(x))[:, None, None]
        return np.ascontiguousarray(self._values(x)[rows, tokens]).reshape(-1, *self.a.shape[::-1])

    def norm_points(self) -> Any:
        if self.own_importance is None:
            return None
        return self.arrange(self.draw_inputs(np.random.default_rng(0), _NORM_POINTS, 1))


def _rounded_down(value: float) -> str:
    """So that the figure in a message can be typed back."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 3)
    return f"{math.floor(value / unit * (1 + 1e-13)) * unit:.4g}"
