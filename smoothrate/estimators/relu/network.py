"""The trained transformer in plain torch. This defines the mathematics, and makes the predictions.

It is one block of the paper's class, in a form with few parameters:

1. The embedding scales each channel.
2. A head attends by a learned score for each offset, which is what queries and keys give under a
   full Fourier position code. Its value is one number: a learned mixture of the channels.
3. A first layer of ReLUs reads the heads, each unit one head.
4. A second layer reads `width` sums of those units, with a bundle of ReLUs on each sum.
5. The output is a weighted sum of the second layer.

`in_paper_form` writes the same function with the paper's own matrices.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from smoothrate._runkit.arrays import Floats
from smoothrate.estimators.options import ReluOptions
from smoothrate.networks import Block, Transformer
from smoothrate.spaces.smoothness import Singles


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
    weights: Weights, head: int, options: ReluOptions, rng: np.random.Generator
) -> None:
    """Every offset, and every channel, has the same law."""
    weights.logits[head] = options.initial_logit * rng.standard_normal(weights.sizes.window)
    direction = rng.standard_normal(weights.sizes.channels)
    weights.values[head] = direction / np.linalg.norm(direction * weights.embedding)


def draw_units(count: int, options: ReluOptions, rng: np.random.Generator) -> Floats:
    """(2, count): the gains and biases of ReLUs on one standardised number."""
    gain = rng.choice([-1, 1], count)
    turning_points = options.initial_reach * _stratified(rng, (count,), margin=0.1)
    return np.array([gain, -gain * turning_points])


def random_weights(sizes: Sizes, options: ReluOptions, rng: np.random.Generator) -> Weights:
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


class OffsetTransformer(nn.Module):
    """Maps (n, length, channels) to (n, length − 2·radius).

    Inputs are standardised by `centre` and `spread`, and outputs scaled back by `mean` and `scale`.
    """

    logits: Tensor
    values: Tensor
    embedding: Tensor
    gain: Tensor
    bias: Tensor
    mixing: Tensor
    shift: Tensor
    readout: Tensor
    constant: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        weights: Weights,
        centre: np.ndarray | float = 0.0,
        spread: np.ndarray | float = 1.0,
        mean: float = 0.0,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        for name, array in weights.named().items():
            self.register_parameter(name, nn.Parameter(torch.tensor(array)))
        for name, value in (("centre", centre), ("spread", spread)):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))
        self.mean, self.scale = mean, scale

    def attention(self) -> Tensor:
        """(heads, 2·radius + 1): each head's weights on the offsets −radius..radius."""
        return self.logits.softmax(dim=1)

    def _value_vectors(self) -> Tensor:
        # Over the length of the attention, so that a head's spread stays the same as it sharpens.
        return self.values / self.attention().norm(dim=1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = ((x - self.centre) / self.spread).to(self.embedding.dtype) * self.embedding
        values = (tokens @ self._value_vectors().T).unfold(1, self.logits.shape[1], 1)
        heads = (values * self.attention()).sum(dim=3)  # (n, outputs, heads)
        first = torch.addcmul(self.bias, heads[..., None], self.gain).relu()
        sums = first.flatten(2) @ self.mixing.flatten(0, 1)
        second = (sums[:, :, None] + self.shift).relu()
        out = second.flatten(2) @ self.readout.flatten() + self.constant
        return out.double() * self.scale + self.mean

    @torch.no_grad()
    def in_paper_form(self, clip: float = math.inf) -> Transformer:
        """The same function as embedding, position code, Q, K, V and dense ReLU layers."""
        (heads, window), units = self.logits.shape, self.gain.shape[1]
        (bundle, width), channels = self.shift.shape, len(self.embedding)
        harmonics = max(1, window // 2)
        first_slot = 2 * harmonics + channels
        sizes = [first_slot + heads, heads * units, bundle * width, 1]
        with torch.random.fork_rng(devices=[]):  # the layers draw weights, which are replaced
            block = Block(window // 2, heads, sizes, key_size=2 * harmonics)
        model = Transformer(channels, [block], clip, harmonics).double()
        own = {name: weight.double().cpu() for name, weight in self.state_dict().items()}
        tokens, slots = slice(2 * harmonics, first_slot), first_slot + torch.arange(heads)
        scaled = own["embedding"] / own["spread"]
        model.embedding[tokens] = scaled.diag()
        model.score_offsets(block, own["logits"])
        vectors = self._value_vectors().double().cpu()
        block.value[torch.arange(heads), slots, tokens] = vectors
        centres = vectors @ (scaled * own["centre"])  # the class's embedding has no bias
        first, second, out = block.linears()
        first.weight.zero_()
        first.weight[torch.arange(heads * units), slots.repeat_interleave(units)] = own[
            "gain"
        ].ravel()
        first.bias.copy_((own["bias"] - own["gain"] * centres[:, None]).ravel())
        second.weight.copy_(own["mixing"].flatten(0, 1).T.repeat(bundle, 1))
        second.bias.copy_(own["shift"].ravel())
        out.weight.copy_(self.scale * own["readout"].ravel())
        out.bias.copy_(self.scale * own["constant"] + self.mean)
        return model
