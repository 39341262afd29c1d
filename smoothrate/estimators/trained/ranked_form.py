"""The trained transformer for piecewise targets, written with the paper's own matrices.

After the first block a token holds the constant 1, its score, its channels, its place as a one-hot
vector, the last head's weights, the penalty on places taken, and a slot for each head's channels.
A ReLU layer hands a number x on as relu(x) − relu(−x).
"""

import math
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from smoothrate.estimators.trained.module import OffsetTransformer
from smoothrate.estimators.trained.ranking import Ranking
from smoothrate.networks.transformer import Block, RankingTransformer, Transformer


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
