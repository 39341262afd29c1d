"""The weights of `module.py` as NumPy arrays, and their random start."""

import math
from typing import NamedTuple

import numpy as np

from smoothrate.estimators.trained.options import TrainedOptions
from smoothrate.functions.spaces import Floats, Singles


class Sizes(NamedTuple):
    heads: int
    window: int
    channels: int
    units: int
    width: int
    bundle: int


class Weights(NamedTuple):
    """Views of one flat array, so that the optimiser can treat them all in one loop."""

    logits: Singles  # (heads, window): queries and keys, as a score for each offset
    values: Singles  # (heads, channels)
    embedding: Singles  # (channels,): a diagonal matrix
    gain: Singles  # (heads, units): the first ReLU layer
    bias: Singles
    mixing: Singles  # (heads, units, width): the second
    shift: Singles  # (bundle, width)
    readout: Singles  # (bundle, width): the output
    constant: Singles  # (1,)
    flat: Singles

    @property
    def sizes(self) -> Sizes:
        (heads, window), (bundle, width) = self.logits.shape, self.shift.shape
        return Sizes(heads, window, len(self.embedding), self.gain.shape[1], width, bundle)

    def named(self) -> dict[str, Singles]:
        return {name: array for name, array in self._asdict().items() if name != "flat"}

    def of_heads(self, heads: list[int]) -> "Weights":
        """A copy with only these heads."""
        kept = zero_weights(self.sizes._replace(heads=len(heads)))
        for name, array in self.named().items():
            kept.named()[name][:] = array[heads] if name in _BY_HEAD else array
        return kept


_BY_HEAD = ("logits", "values", "gain", "bias", "mixing")


def zero_weights(sizes: Sizes) -> Weights:
    heads, window, channels, units, width, bundle = sizes
    attention = [(heads, window), (heads, channels), (channels,)]
    first, second = [(heads, units)] * 2, [(heads, units, width), (bundle, width)]
    shapes = [*attention, *first, *second, (bundle, width), (1,)]
    counts = [math.prod(shape) for shape in shapes]
    flat = np.zeros(sum(counts), np.float32)
    parts = zip(np.split(flat, np.cumsum(counts)[:-1]), shapes, strict=True)
    return Weights._make([*(part.reshape(shape) for part, shape in parts), flat])


def _stratified(rng: np.random.Generator, shape: tuple[int, ...], margin: float = 0) -> Floats:
    """Uniform on [−1, 1], with one draw in each of `shape[0]` equal parts."""
    within = rng.uniform(margin, 1 - margin, shape)
    return (2 * (np.arange(shape[0]) + within.T) / shape[0] - 1).T


def draw_attention(
    weights: Weights, head: int, options: TrainedOptions, rng: np.random.Generator
) -> None:
    """Every offset, and every channel, has the same law."""
    weights.logits[head] = options.initial_logit * rng.standard_normal(weights.sizes.window)
    direction = rng.standard_normal(weights.sizes.channels)
    weights.values[head] = direction / np.linalg.norm(direction * weights.embedding)


def draw_units(count: int, options: TrainedOptions, rng: np.random.Generator) -> Floats:
    """(2, count): the gains and biases of ReLUs on one standardised number."""
    gain = rng.choice([-1, 1], count)
    turning_points = options.initial_reach * _stratified(rng, (count,), margin=0.1)
    return np.array([gain, -gain * turning_points])


def random_weights(sizes: Sizes, options: TrainedOptions, rng: np.random.Generator) -> Weights:
    """They depend on the sizes and the seed, and on no data."""
    weights, (heads, _, _, units, width, bundle) = zero_weights(sizes), sizes
    weights.embedding[:] = 1
    for head in range(heads):
        draw_attention(weights, head, options, rng)
        weights.gain[head], weights.bias[head] = draw_units(units, options, rng)
    scale = options.initial_mixing / math.sqrt(heads)
    weights.mixing[:] = scale * rng.standard_normal(weights.mixing.shape)
    weights.shift[:] = options.initial_spread * _stratified(rng, (bundle, width))
    weights.shift[:] += options.initial_offset * rng.standard_normal(width)
    scale = options.initial_readout / math.sqrt(width) / bundle
    weights.readout[:] = scale * rng.standard_normal(width)
    return weights
