"""A space as a rate problem: each repeat draws a random target, and inputs from a chosen law.

The theorem allows any law. A target reads each coordinate through its distribution function, and so
always sees uniform marginals. Its basis stays orthonormal, and the floor holds, as long as
coordinates are independent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import betainc, ndtr

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError, check_choice
from smoothrate._runkit.seeds import derive_seed
from smoothrate.spaces.piecewise import IMPORTANCES, Piecewise
from smoothrate.spaces.problems import RateProblem, Sample
from smoothrate.spaces.smoothness import (
    CUT_SHARE,
    SPACES,
    Space,
    energy_beyond,
    floor_of,
    kept_blocks,
    ordered_terms,
    risk_floor,
    token_spans,
    variances_of,
)
from smoothrate.spaces.targets import Target, draw_target, sample_data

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


@dataclass(frozen=True)
class TargetSampler:
    """One repeat's target, without its table of terms, so that it is light to send to a worker."""

    space: Space
    truncation: float
    coefficients: Floats
    inputs: str = "uniform"

    @classmethod
    def of(cls, target: Target, inputs: str) -> "TargetSampler":
        return cls(target.space, target.truncation, target.coefficients, inputs)

    @cached_property
    def target(self) -> Target:
        return Target(self.space, self.truncation, self.coefficients)

    def sample(self, n: int, outputs: int, noise: float, seed: int) -> Sample:
        if self.inputs == "uniform":
            return sample_data(self.target, n, outputs, noise, seed)
        law, rng = INPUT_LAWS[self.inputs], np.random.default_rng(seed)
        x = law.draw(rng, (n, outputs + 2 * self.space.radius, self.space.channels))
        return x, self.target(law.to_uniform(x)) + noise * rng.standard_normal((n, outputs))

    def test_sample(self, n: int, outputs: int, seed: int) -> Sample:
        return self.sample(n, outputs, 0, seed)


def describe_space(space: Space) -> dict[str, Any]:
    """The settings that make this space again."""
    values = {"space": space.kind, "a": space.a, "interactions": space.interactions}
    values["piecewise"] = isinstance(space, Piecewise)
    if not isinstance(space, Piecewise):
        return values | {"importance": "level", "gap": None, "beta": 1.0}
    if not isinstance(space.importance, str):
        raise InputError(
            f"a sweep stores its importance by name; choose from {', '.join(IMPORTANCES)}"
        )
    return values | {"importance": space.importance, "gap": space.gap, "beta": space.beta}


class SpaceProblem(RateProblem):
    """`listed` is `a` as the request spelt it: by offset, or as a whole array."""

    def __init__(
        self,
        space: Space,
        truncation: float,
        permute_channels: bool = False,
        inputs: str = "uniform",
        listed: tuple[Any, ...] | None = None,
        permute_coordinates: bool = False,
    ) -> None:
        check_choice("inputs", inputs, INPUT_LAWS)
        if inputs != "uniform" and isinstance(space, Piecewise):
            raise InputError("piecewise targets have an input law of their own; drop --inputs")
        self.inputs, self.listed, self.permute_coordinates = inputs, listed, permute_coordinates
        self.space, self.truncation, self.permute_channels = space, truncation, permute_channels
        self.radius, self.channels, self.exponent = space.radius, space.channels, space.exponent
        self.terms = int(kept_blocks(space, truncation).sizes.sum())
        kind = f"piecewise {space.kind}" if isinstance(space, Piecewise) else space.kind
        self.title = f"{kind} space, a† = {space.a_dagger:.3g}, {space.a.size} coordinates"
        if inputs != "uniform":
            self.title += f", {inputs} inputs"

    def to_config(self) -> dict[str, Any]:
        space = self.space
        a = np.array(self.listed or space.a.tolist(), dtype=object)
        a[a == math.inf] = None  # JSON has no infinity
        return describe_space(space) | {
            "a": a.tolist(),
            "radius": space.a.shape[1] // 2,
            "channels": len(space.a),
            "permute_channels": self.permute_channels,
            "permute_coordinates": self.permute_coordinates,
            "inputs": self.inputs,
            "truncation": self.truncation,
        }

    def truncated(self, truncation: float) -> "SpaceProblem":
        rest = self.permute_channels, self.inputs, self.listed, self.permute_coordinates
        return SpaceProblem(self.space, truncation, *rest)

    @property
    def a_dagger(self) -> float:
        return self.space.a_dagger

    def floor(self, observations: int, noise: float) -> float | None:
        """Over the terms that the targets have, so that it is a true lower bound."""
        if not INPUT_LAWS[self.inputs].is_independent:
            return None
        variances = variances_of(self.space, kept_blocks(self.space, self.truncation))
        return floor_of(variances, observations, noise)

    def target(self, seed: int, repeat: int) -> Target:
        """A repeat has its own order of coordinates, if asked for, and its own importance."""
        space = self.space
        rng = np.random.default_rng(derive_seed(seed, "channels", repeat))
        a = rng.permutation(space.a) if self.permute_channels else space.a
        if self.permute_coordinates:  # whole tokens move, so that interactions stay what they are
            a = rng.permuted(a, axis=0)[:, rng.permutation(a.shape[1])]
        fixed = SPACES[space.kind](a, interactions=space.interactions)
        drawn: Space = fixed
        if isinstance(space, Piecewise):
            own_seed = derive_seed(seed, "importance", repeat)
            drawn = Piecewise(
                fixed, space.importance, gap=space.gap, beta=space.beta, seed=own_seed
            )
            if self.permute_channels:
                drawn = drawn.with_importance_at(int(rng.integers(drawn.channels)))
        return draw_target(drawn, self.truncation, derive_seed(seed, "target", repeat))

    def variance_shares(self) -> dict[str, float]:
        """The targets' expected variance, by the tokens that a term reads.

        On piecewise targets the centre token is the one of rank 1.
        """
        blocks = kept_blocks(self.space, self.truncation)
        block_of = ordered_terms(self.space, blocks)[1]
        energy = np.bincount(block_of, variances_of(self.space, blocks))
        window, (first, last) = self.space.a.shape[1], token_spans(self.space, blocks)
        kinds = {
            "centre": (first == last) & (first == window // 2),
            "other_additive": (first == last) & (first != window // 2),
            "interactions": first < last,
        }
        total = energy[first <= last].sum() or 1.0  # the constant has no variance
        return {name: float(energy[kind].sum() / total) for name, kind in kinds.items()}

    def is_short(self, observations: int, noise: float) -> bool:
        """Whether the terms that are cut off would matter to a sample of this size."""
        least = risk_floor(self.a_dagger, observations, noise)
        cut = energy_beyond(self.space, kept_blocks(self.space, self.truncation))
        return cut >= CUT_SHARE * least

    def cautions(self, largest: int, outputs: int, noise: float) -> list[str]:
        space, notes = self.space, []
        if space.kind == "mixed" and (space.a == self.a_dagger).sum() > 1:
            notes.append("The two smallest a are equal, a case that the theorem does not cover.")
        if isinstance(space, Piecewise) and outputs > 1:
            notes.append(
                "Neighbouring outputs mostly share their top tokens, so the floor may be out of "
                "reach. Measure piecewise rates with one output a sequence."
            )
        if not INPUT_LAWS[self.inputs].is_independent:
            notes.append(
                "With dependent inputs there is no floor, so compare with ridge. The shares of "
                "variance are those that independent inputs would give."
            )
        if self.is_short(largest * outputs, noise):
            notes.append(
                f"The truncation is too tight for n = {largest:,}: it cuts off over "
                f"{CUT_SHARE:.0%} of the floor, and curves will fall too fast. Start a new folder "
                "with these sizes and the default truncation."
            )
        return notes
