"""γ-smooth spaces over channels × offsets: their blocks, the law of a target, and the floor.

A block is a level s ≥ 0 for each coordinate. Level 0 holds the frequency 0, and level s the 2^s
frequencies with 2^(s−1) ≤ |r| < 2^s. Truncation at T keeps the blocks with γ(s) < T.

Term k = 1, 2, … is Gaussian with variance λ_k = max(k, 2)^(−p)/(ζ(p) − 1), p = 2a† + 1. That is as
rough as the space allows, and the target's expected variance is 1 before truncation. The floor is
the risk that no estimator can beat under that law.

A space may fix the share of interactions. Terms of several tokens, and the others, then form two
such series, each ranked on its own and scaled by its share.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import zeta

from smoothrate._runkit.arrays import Floats, real_array
from smoothrate._runkit.checks import InputError, check_integer, check_real

Singles = NDArray[np.float32]
Integers = NDArray[np.int64]

MAX_RADIUS = 4096
MAX_CHANNELS = 4096
MAX_COORDINATES = 1_000_000
MAX_TERMS = 5_000_000
MAX_ENTRIES = 100_000_000  # terms × active coordinates
_VALUES_AT_ONCE = 2**24
_DECIMALS = 9  # γ is rounded, so that sums which are equal on paper tie


@dataclass(frozen=True)
class Blocks:
    active: Integers  # flat indices into `a` of the coordinates with a < T
    levels: NDArray[np.int8]  # (blocks, active)
    gamma: Floats

    @property
    def sizes(self) -> Integers:
        return 2 ** self.levels.sum(axis=1, dtype=np.int64)


def offset_ranks(radius: int) -> Integers:
    """For offsets −V..V, their places 1, 2, 3, … in the order 0, +1, −1, +2, …"""
    offsets = np.arange(-radius, radius + 1)
    return 2 * np.abs(offsets) + (offsets <= 0)


def _smoothness_array(a: ArrayLike) -> Floats:
    array = real_array("a", a).copy()
    if array.size == 0:
        raise InputError("a is empty; give at least one smoothness")
    if not (valid := array > 0).all():
        raise InputError(f"a holds {array[~valid].flat[0]:g}; smoothness must be above 0")
    if np.isinf(array).all():
        raise InputError("a is inf everywhere, which leaves no coordinate; make one finite")
    return array


class Space(ABC):
    """A class of functions of a window, and the law of their inputs."""

    kind: str
    a: Floats
    interactions: float | None = None

    @abstractmethod
    def combine_gamma(self, left: Floats, right: Floats) -> Floats:
        """γ of two groups of coordinates together."""

    @property
    @abstractmethod
    def a_dagger(self) -> float:
        """The effective smoothness a†."""

    @property
    def exponent(self) -> float:
        """2a†/(2a† + 1): the theorem has risk fall as n to minus this power."""
        return 2 * self.a_dagger / (2 * self.a_dagger + 1)

    @property
    def channels(self) -> int:
        return self.a.shape[0]

    @property
    def radius(self) -> int:
        return self.a.shape[1] // 2

    def to_arrays(self) -> dict[str, Any]:
        """What a target's file holds of its space."""
        share = {} if self.interactions is None else {"interactions": self.interactions}
        return {"space": self.kind, "a": self.a} | share

    def checked_inputs(self, x: ArrayLike) -> Floats:
        x, window = np.ascontiguousarray(real_array("x", x)), 2 * self.radius + 1
        if x.ndim != 3 or x.shape[1] < window or x.shape[2] != self.channels:
            raise InputError(f"x has shape {x.shape}; give (n, length ≥ {window}, {self.channels})")
        if not math.isfinite(x.sum()):
            raise InputError("x holds NaN or infinity; give numbers in [0, 1]")
        return x

    def pieces(self, x: Floats) -> list[Floats]:
        """x in runs of sequences whose windows can all be copied at once."""
        copied = (x.shape[1] - 2 * self.radius) * self.a.size
        step = max(1, _VALUES_AT_ONCE // copied)
        return np.split(x, range(step, len(x), step))

    def draw_inputs(self, rng: np.random.Generator, n: int, outputs: int) -> Floats:
        return rng.random((n, outputs + 2 * self.radius, self.channels))

    def arrange(self, x: Floats) -> Floats:
        """The sequences to which the Fourier series is applied."""
        return x

    def norm_points(self) -> Floats | None:
        """A sample of those sequences, unless they are known to be uniform."""
        return None


class FixedSpace(Space):
    """`a[c, V + j]` is the smoothness of channel c at offset j, for j in −V..V."""

    def __init__(self, a: ArrayLike, *, interactions: float | None = None) -> None:
        array = _smoothness_array(a)
        if array.ndim != 2 or array.shape[1] % 2 == 0:
            raise InputError(
                f"a has shape {array.shape}; give (channels, 2V+1), or pass a flat list to "
                f"{type(self).__name__}.from_offsets"
            )
        array.flags.writeable = False
        self.a = array
        if interactions is not None:
            check_real("interactions", interactions, 0, 1)
            if np.isfinite(array).any(axis=0).sum() < 2:
                raise InputError("interactions need two tokens; give a finite a to another")
            self.interactions = float(interactions)

    @classmethod
    def from_offsets(
        cls,
        a: Sequence[float],
        *,
        radius: int | None = None,
        channels: int = 1,
        interactions: float | None = None,
    ) -> Self:
        """The space whose first channel has smoothness `a` at offsets 0, +1, −1, +2, …

        Any other coordinate, on channel c = 1, 2, … at place k = 1, 2, … of that order, is
        smoother. With e = max(1, c·k − len(a)) it gets max(a) + 1.5·e in a mixed space, and
        10·max(a)·e² in an anisotropic one, where it lowers a† a little. An a of inf leaves its
        coordinate out of the targets, and so every unlisted one too.
        """
        listed = _smoothness_array(a)
        if listed.ndim != 1:
            raise InputError(f"a has shape {listed.shape}; from_offsets takes a flat list")
        radius = len(listed) // 2 if radius is None else radius
        check_integer("radius", radius, len(listed) // 2, MAX_RADIUS)
        check_integer("channels", channels, 1, MAX_CHANNELS)
        check_integer("channels × (2·radius + 1)", channels * (2 * radius + 1), 1, MAX_COORDINATES)
        ranks = offset_ranks(radius)
        excess = np.maximum(1, np.arange(1, channels + 1)[:, None] * ranks - len(listed))
        full = cls._smoother(listed.max(), excess.astype(np.float64))
        full[0, ranks <= len(listed)] = listed[ranks[ranks <= len(listed)] - 1]
        return cls(full, interactions=interactions)

    @staticmethod
    @abstractmethod
    def _smoother(smoothest: float, excess: Floats) -> Floats: ...

    def __repr__(self) -> str:
        share = "" if self.interactions is None else f", interactions={self.interactions}"
        return f"{type(self).__name__}({self.a.tolist()}{share})"


class Mixed(FixedSpace):
    """Mixed smoothness, γ(s) = Σ a·s. The roughest coordinate alone sets the rate: a† = min a.

    Arguments:
        a: The smoothness of each coordinate, as (channels, 2V+1) for the offsets −V..V. For a flat
            list in the order 0, +1, −1, …, use `Mixed.from_offsets`.
        interactions: The share of the targets' expected variance in terms of two or more tokens.
            By default the smoothness decides it.
    """

    kind = "mixed"

    @staticmethod
    def _smoother(smoothest: float, excess: Floats) -> Floats:
        return smoothest + 1.5 * excess

    def combine_gamma(self, left: Floats, right: Floats) -> Floats:
        return left + right

    @property
    def a_dagger(self) -> float:
        return float(self.a.min())


class Anisotropic(FixedSpace):
    """Anisotropic smoothness, γ(s) = max a·s. Every coordinate counts: a† = 1/Σ(1/a).

    Arguments:
        a: The smoothness of each coordinate, as (channels, 2V+1) for the offsets −V..V. For a flat
            list in the order 0, +1, −1, …, use `Anisotropic.from_offsets`.
        interactions: The share of the targets' expected variance in terms of two or more tokens.
            By default the smoothness decides it.
    """

    kind = "anisotropic"

    @staticmethod
    def _smoother(smoothest: float, excess: Floats) -> Floats:
        return 10 * smoothest * excess**2

    def combine_gamma(self, left: Floats, right: Floats) -> Floats:
        return np.maximum(left, right)

    @property
    def a_dagger(self) -> float:
        return float(1 / (1 / self.a).sum())


SPACES: dict[str, type[FixedSpace]] = {"mixed": Mixed, "anisotropic": Anisotropic}


def check_space(space: object) -> None:
    if not isinstance(space, Space):
        raise InputError(
            f"space is a {type(space).__name__}; give a Mixed, Anisotropic or Piecewise one"
        )


def kept_blocks(space: Space, truncation: float) -> Blocks:
    """The blocks with γ(s) < truncation. Terms are counted as they come, and refused in time."""
    check_real("truncation", truncation, 1e-6)
    bound = round(truncation, _DECIMALS)
    active = np.flatnonzero(space.a.round(_DECIMALS) < bound)
    limit = min(MAX_TERMS, MAX_ENTRIES // max(1, len(active)))
    levels, gamma, sizes = np.zeros((1, len(active)), np.int8), np.zeros(1), np.ones(1)
    for column, a in enumerate(space.a.flat[active]):
        parts, count, level = [(levels, gamma, sizes)], sizes.sum(), 1
        while True:
            raised = space.combine_gamma(gamma, np.full_like(gamma, a * level))
            keep = raised.round(_DECIMALS) < bound
            if not keep.any():
                break
            count += 2.0**level * sizes[keep].sum()
            if count > limit:
                raise InputError(
                    f"truncation {truncation:g} keeps more than {limit:,} terms, too many for "
                    "memory; use a lower truncation, smaller sizes or a smoother space"
                )
            parts.append((levels[keep], raised[keep], 2.0**level * sizes[keep]))
            parts[-1][0][:, column] = level
            level += 1
        levels, gamma, sizes = (np.concatenate(part) for part in zip(*parts, strict=True))
    return Blocks(active, levels, gamma.round(_DECIMALS))


def truncation_for(space: Space, terms: int) -> float:
    """A truncation that keeps the fewest whole blocks with at least `terms` terms."""
    step = space.a_dagger / 2
    truncation = step
    while (blocks := kept_blocks(space, truncation)).sizes.sum() < terms:
        truncation += step
    order = np.argsort(blocks.gamma)
    last = blocks.gamma[order][np.searchsorted(np.cumsum(blocks.sizes[order]), terms)]
    return float(blocks.gamma[blocks.gamma > last].min(initial=truncation))


def ordered_terms(space: Space, blocks: Blocks) -> tuple[NDArray[np.int32], Integers]:
    """Frequencies (terms, active) from rough to smooth, and the block of each.

    The order is by γ, then by Σ a·log₂(2|r|) over non-zero r, then lexicographic. So a lower
    truncation's terms are a prefix of a higher one's. Stored sweeps rely on this order.
    """
    sizes = blocks.sizes
    block = np.repeat(np.arange(len(sizes)), sizes)
    place = np.arange(len(block)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    frequencies = np.empty((len(block), len(blocks.active)), np.int32)
    cost = np.zeros(len(block))
    for column, a in enumerate(space.a.flat[blocks.active]):
        count = 2 ** blocks.levels[block, column].astype(np.int64)
        place, digit = np.divmod(place, count)
        r = np.where(digit >= count // 2, digit, digit - count + 1)
        frequencies[:, column] = r
        cost += a * np.log2(np.maximum(2 * np.abs(r), 1))
    order = np.lexsort((*frequencies.T[::-1], cost.round(_DECIMALS), blocks.gamma[block]))
    return frequencies[order], block[order]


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


def token_spans(space: Space, blocks: Blocks) -> tuple[Integers, Integers]:
    """The first and the last place in the window that each block reads."""
    window = space.a.shape[1]
    places, used = blocks.active % window, blocks.levels > 0
    first = np.where(used, places, window).min(axis=1, initial=window)
    return first, np.where(used, places, -1).max(axis=1, initial=-1)


def variances_of(space: Space, blocks: Blocks) -> Floats:
    """Of each coefficient of a random target, in the order of `ordered_terms`."""
    variances = term_variances(space.a_dagger, int(blocks.sizes.sum()))
    if (share := space.interactions) is None:
        return variances
    joint = np.less(*token_spans(space, blocks))[ordered_terms(space, blocks)[1]]
    if share and not joint.any():
        raise InputError("the truncation keeps no term of two tokens; raise it, or lower their a")
    places = np.where(joint, joint.cumsum(), (~joint).cumsum() - 1)  # place 0 is the constant's
    return np.where(joint, share, 1 - share) * variances[places]


def energy_beyond(space: Space, blocks: Blocks) -> float:
    """The expected variance that a truncation to these blocks cuts off."""
    share, sizes = space.interactions or 0.0, blocks.sizes
    joint = 0 if space.interactions is None else sizes[np.less(*token_spans(space, blocks))].sum()
    single, several = (cut_energy(space.a_dagger, int(k)) for k in (sizes.sum() - joint, joint + 1))
    return (1 - share) * single + share * several


def floor_of(variances: Floats, observations: float, noise: float) -> float:
    v = noise**2 / observations
    return float((variances * v / (variances + v)).sum())


def risk_floor(
    a_dagger: float, observations: float, noise: float, terms: int | None = None
) -> float:
    """The least average risk that any estimator can have: Σ λ_k·v/(λ_k + v), v = σ²/observations.

    It assumes targets of expected variance 1, as a sweep draws them, with no fixed share of
    interactions. `sample_target` scales its draw to norm 1 instead, so for such a target call
    `target.risk_floor(observations, noise)`.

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
    floor = floor_of(term_variances(a_dagger, terms or _SUMMED_TERMS), observations, noise)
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
    return bisect_left(range(2**40), True, 2, key=lambda k: cut_energy(a_dagger, k) < allowed)
