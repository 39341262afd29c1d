"""The blocks with which the trained transformer orders a window, in plain torch.

1. The first block has a head for each neighbour within `reach`. Its ReLU network gives each token
   a *score*: a linear function of its own and its neighbours' channels, plus ReLUs on each of them.
2. Each later block has one head, which attends by that score, less a penalty on every place that
   earlier heads have taken. It fetches the channels of the tokens there.

`in_paper_form` writes the same function with the paper's own matrices.
After the first block a token holds the constant 1, its score, its channels, its place as a one-hot
vector, the last head's weights, the penalty on places taken, and a slot for each head's channels.
A ReLU layer hands a number x on as relu(x) − relu(−x).
"""

import math
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from smoothrate.estimators.options import REFERENCE, ReluOptions
from smoothrate.estimators.relu.network import OffsetTransformer, draw_units
from smoothrate.estimators.relu.penalty import eigenbasis
from smoothrate.networks import Block, RankingTransformer, Transformer

GROUP_SMOOTHING = 1e-6  # so that a group at zero has a gradient


def _parameter(values: object) -> nn.Parameter:
    return nn.Parameter(torch.tensor(values, dtype=torch.float32))


class Ranking(nn.Module):
    """Reads standardised windows (batch, tokens + 2·reach, channels).

    A *source* is one channel of a token or of a neighbour, and the token's own come first.
    `curves` and `readout` are in the eigenbasis of the ReLUs, which `measure_basis` sets.
    """

    to_weights: Tensor
    to_score_weights: Tensor
    means: Tensor

    def __init__(
        self, channels: int, reach: int, ranks: int, options: ReluOptions, seed: int
    ) -> None:
        super().__init__()
        rng, span, units = np.random.default_rng(seed), 2 * reach + 1, options.score_units
        self.channels, self.reach, self.options = channels, reach, options
        sources, spread = span * channels, options.initial_mixing
        neighbours = rng.permutation(np.delete(np.eye(span), reach, axis=0))
        noise = options.initial_logit * rng.standard_normal(neighbours.shape)
        self.logits = _parameter(options.neighbour_margin * neighbours + noise)
        gain, bias = np.stack([draw_units(units, options, rng) for _ in range(sources)], axis=1)
        self.gain, self.bias = _parameter(gain), _parameter(bias)
        direction = rng.standard_normal(sources)
        self.direction = _parameter(direction / np.linalg.norm(direction))
        self.curves = _parameter(spread / units * rng.standard_normal((sources, units)))
        self.readout = _parameter(spread / units * rng.standard_normal((channels, units, ranks)))
        self.constant = _parameter(0.0)
        self.log_sharpness = _parameter(np.zeros(ranks))
        self.avoidance = _parameter(options.avoidance)
        self.threshold = _parameter(options.taken_above)
        self.sharpness = options.first_sharpness  # a factor on all keys, which follows a schedule
        for name in ("to_weights", "to_score_weights"):
            self.register_buffer(name, torch.eye(units).repeat(sources, 1, 1))
        self.register_buffer("means", torch.zeros(sources, units))

    @torch.no_grad()
    def measure_basis(self, windows: Tensor) -> None:
        """From the inputs alone."""
        arrays = (self.sources(windows).flatten(0, 1), self.gain, self.bias)
        outputs, gain, bias = (array.detach().cpu().numpy() for array in arrays)
        basis = eigenbasis(outputs, gain, bias, self.options)
        self.to_weights.copy_(torch.from_numpy(basis.to_weights))
        self.means.copy_(torch.from_numpy(basis.means))
        smoother = replace(self.options, spectrum_power=self.options.score_spectrum_power)
        basis = eigenbasis(outputs, gain, bias, smoother)
        self.to_score_weights.copy_(torch.from_numpy(basis.to_weights))

    def sources(self, windows: Tensor) -> Tensor:
        """(batch, tokens, sources)."""
        own = windows[:, self.reach : windows.shape[1] - self.reach]
        fetched = windows.unfold(1, 2 * self.reach + 1, 1) @ self.logits.softmax(1).T
        return torch.cat([own, fetched.mT.flatten(2)], dim=2)

    def score_weights(self) -> tuple[Tensor, Tensor]:
        """On the sources, and on their ReLUs. The first has length 1, which fixes the scale."""
        on_units = (self.to_score_weights @ self.curves[..., None]).flatten()
        return self.direction / self.direction.norm(), on_units

    def head_sharpness(self) -> Tensor:
        return self.sharpness * self.log_sharpness.exp()

    def attend(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Weights (batch, ranks, tokens), and the ReLUs (batch, tokens, sources, units)."""
        sources, (on_sources, on_units) = self.sources(windows), self.score_weights()
        units = torch.addcmul(self.bias, sources[..., None], self.gain).relu()
        scores, weights = sources @ on_sources + units.flatten(2) @ on_units, []
        for sharpness in self.head_sharpness():
            weights.append((sharpness * scores).softmax(1))
            scores = scores - self.avoidance * (weights[-1] - self.threshold).relu()
        return torch.stack(weights, dim=1), units

    def fetch(self, windows: Tensor) -> Tensor:
        """(batch, ranks · channels): what the heads hand to the last ReLU network."""
        own = windows[:, self.reach : windows.shape[1] - self.reach]
        return (self.attend(windows)[0] @ own).flatten(1)

    def forward(self, windows: Tensor) -> Tensor:
        """(batch,): the output of the first stage, in which the heads' values go straight to it."""
        weights, units = self.attend(windows)
        own = slice(self.channels)
        on_units = (self.to_weights[own] @ self.readout).flatten(0, 1)
        values = units[:, :, own].flatten(2) @ on_units
        centre = (self.means[own, :, None] * self.readout).sum()
        return (weights * values.mT).sum((1, 2)) - centre + self.constant

    def penalty_factors(self, observations: int) -> tuple[float, float]:
        """On the scores, and on the values."""
        options = self.options
        growth = (observations / REFERENCE) ** options.score_penalty_growth
        return options.score_penalty * growth / observations, options.value_penalty / observations

    def penalty(self, observations: int) -> Tensor:
        """A group lasso on each source's part of the score, and an L2 penalty on the values."""
        on_scores, on_values = self.penalty_factors(observations)
        squares = torch.cat([self.curves.square().sum(1), self.score_weights()[0].square()])
        groups = (squares + GROUP_SMOOTHING).sqrt().sum()
        return on_scores * groups + on_values * self.readout.square().sum() / 2


class _Stream(NamedTuple):
    """The indices of each part."""

    one: Tensor
    score: Tensor
    channels: Tensor
    place: Tensor
    attended: Tensor
    taken: Tensor
    slots: Tensor


def _place_reader(period: int) -> Tensor:
    """From the full position code to the one-hot place, less 1/period."""
    angles = torch.arange(period)[:, None] * torch.arange(1, period // 2 + 1).double()
    angles = angles * (math.tau / period)
    return 2 / period * torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)


def _scoring_block(ranking: Ranking, standard: Tensor, stream: _Stream, size: int) -> Block:
    """`standard` is what standardising adds to a scaled channel; the embedding has no bias."""
    period, (sources, units), count = len(stream.place), ranking.gain.shape, ranking.channels
    code, reader = period - 1, _place_reader(period)
    sizes = [code + sources, sources * units + 2 * sources + period, size]
    block = Block(ranking.reach, max(1, 2 * ranking.reach), sizes, key_size=period).double()
    for head, logits in enumerate(ranking.logits):
        by_offset = torch.cat([logits, logits.new_zeros(period - len(logits))])
        by_pair = torch.stack([by_offset.roll(i - ranking.reach) for i in range(period)], dim=1)
        block.query[head, :, :code], block.key[head, :, :code] = by_pair @ reader, reader
        block.value[
            head, code + (head + 1) * count + torch.arange(count), code + torch.arange(count)
        ] = 1
    for weight in block.feed.parameters():
        weight.zero_()
    (hidden, out), (on_sources, on_units) = block.linears(), ranking.score_weights()
    relus, up, down, places = torch.arange(sizes[1]).split(
        [sources * units, *[sources] * 2, period]
    )
    inputs, shifts = code + torch.arange(sources), standard.repeat(sources // count)
    hidden.weight[relus, inputs.repeat_interleave(units)] = ranking.gain.flatten()
    hidden.bias[relus] = (ranking.bias + ranking.gain * shifts[:, None]).flatten()
    hidden.weight[places, :code], hidden.bias[places] = reader, 1 / period
    out.bias[stream.one], out.weight[stream.score, relus] = 1, on_units
    out.weight[stream.place, places] = 1
    for sign, copies in ((1, up), (-1, down)):
        hidden.weight[copies, inputs], hidden.bias[copies] = sign, sign * shifts
        out.weight[stream.score, copies] = sign * on_sources
        out.weight[stream.channels, copies[:count]] = sign
    return block


def _write_marking(block: Block, stream: _Stream, threshold: Tensor) -> None:
    """Hand the stream on, and move the head's weights, less the threshold, to the places taken."""
    hidden, out = block.linears()
    identity = torch.eye(len(out.bias))
    hidden.weight.copy_(torch.cat([identity, -identity]))
    out.weight.copy_(hidden.weight.T)
    hidden.bias.zero_()
    out.bias.zero_()
    hidden.bias[stream.attended] = -threshold
    out.weight[stream.attended] = 0
    out.weight[stream.taken, stream.attended] = 1


def _write_last(block: Block, slots: Tensor, last: Transformer) -> None:
    """`last` has a window of one token, so its embedding and attention are one linear map."""
    (own,) = last.typed_blocks()
    for mine, theirs in zip(block.linears()[1:], own.linears()[1:], strict=True):
        mine.load_state_dict(theirs.state_dict())
    first, source = block.linears()[0], own.linears()[0]
    first.weight.zero_()
    first.weight[:, slots] = source.weight @ (last.embedding + own.value.sum(0) @ last.embedding)
    first.bias.copy_(source.bias)


@torch.no_grad()
def in_paper_form(
    radius: int, centre: Tensor, spread: Tensor, ranking: Ranking, last: OffsetTransformer
) -> RankingTransformer:
    """`radius` includes the reach, and inputs are standardised by `centre` and `spread`."""
    ranking, ending = deepcopy(ranking).cpu().double(), last.in_paper_form()
    centre, spread, count = centre.cpu(), spread.cpu(), ranking.channels
    radius, sharpness = radius - ranking.reach, ranking.head_sharpness()
    period = 2 * max(radius, ranking.reach) + 1
    lengths = [1, 1, count, period, period, period, len(sharpness) * count]
    size = sum(lengths)
    stream = _Stream(*torch.arange(size).split(lengths))
    feeds = [[size, 2 * size, size]] * (len(sharpness) - 1)
    feeds.append([size, *(len(layer.bias) for layer in ending.typed_blocks()[0].linears())])
    with torch.random.fork_rng(devices=[]):  # the layers draw weights, which are replaced
        first = _scoring_block(ranking, -centre / spread, stream, size)
        later = [Block(radius, 1, feed, key_size=1 + period).double() for feed in feeds]
    model = RankingTransformer(count, [first, *later], harmonics=period // 2).double()
    model.embedding[period - 1 : period - 1 + count] = (1 / spread).diag()
    marks = 1 + torch.arange(period)
    for block, sharp, slot in zip(later, sharpness, stream.slots.split(count), strict=True):
        block.query[0, 0, stream.one], block.key[0, 0, stream.score] = sharp, 1
        block.query[0, marks, stream.taken] = -sharp * ranking.avoidance
        block.key[0, marks, stream.place] = 1
        block.value[0, stream.attended, stream.place] = block.value[0, slot, stream.channels] = 1
    for block in later[:-1]:
        _write_marking(block, stream, ranking.threshold)
    _write_last(later[-1], stream.slots, ending)
    return model
