"""The `transformer` estimator on piecewise targets, in the form that the proof uses.

The first block scores each token (`importance_fit.py`). Each later block has one head, which
fetches the best-scored token that no earlier head took. The last ReLU network is fitted to those
tokens exactly as it is to fixed offsets (`transformer.py`).

The heads are sharp enough to sort, so `predict` sorts; the tests hold it to the assembled network.
"""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from smoothrate.estimators.loop import predict_in_pieces
from smoothrate.estimators.searched.importance_fit import KNOTS, Scores, fit_scores
from smoothrate.estimators.searched.options import SearchOptions
from smoothrate.estimators.searched.transformer import (
    MARGIN,
    SearchedTransformer,
    feed_sizes,
    write_feed,
    write_hinges,
)
from smoothrate.estimators.task import Task
from smoothrate.functions.spaces import Floats
from smoothrate.networks.transformer import POSITION_SIZE, Block, RankingTransformer, Transformer

_SHARPNESS = 1e8


class RankedTransformer:
    def __init__(self, task: Task, options: SearchOptions) -> None:
        self.task, self.options, self._window = task, options, task.ranked_window
        self._ranks = min(options.ranks, self._window)
        flat = task.one_output(self._ranks // 2, task.channels)
        self._search = SearchedTransformer(flat, options)

    def _best_tokens(self, x: Floats) -> Floats:
        """(n · outputs, ranks, channels)."""
        windows = sliding_window_view(self.scores(x), self._window, axis=1)
        places = np.argsort(-windows, axis=2)[..., : self._ranks]
        tokens = places + self.task.reach + np.arange(places.shape[1])[:, None]
        return x[np.arange(len(x))[:, None, None], tokens].reshape(-1, self._ranks, x.shape[2])

    def fit(self, x: Floats, y: Floats) -> None:
        task = self.task
        self.scores = fit_scores(task, self.options, x, y)
        self._search.train(self._best_tokens(x), y.reshape(-1, 1))
        self.model = _assemble(task, self.scores, self._search, float(np.abs(y).max()))
        self.model.constrain(task.max_weight, task.max_nonzeros)
        self.details = {"heads": len(self.model.blocks) - 1, **self.model.size()}

    def predict(self, x: Floats) -> Floats:
        if self.task.max_weight or self.task.max_nonzeros:  # a clipped head may no longer sort
            return predict_in_pieces(self.model, x)
        values = self._search.spline(self._search.fetch(self._best_tokens(x), self._search.heads))
        return values.reshape(len(x), -1).clip(-self.model.clip, self.model.clip)

    @torch.no_grad()
    def weights_on_windows(self, x: Floats) -> Floats:
        """(heads, n, outputs, 2V+1): the assembled network's weights on each window."""
        return self.model.trace(torch.from_numpy(x))[1].numpy()


def transformer(task: Task, options: SearchOptions) -> RankedTransformer | SearchedTransformer:
    return (RankedTransformer if task.piecewise else SearchedTransformer)(task, options)


def _write_scoring(model: Transformer, block: Block, scores: Scores, stream: list[Tensor]) -> None:
    """The first block: it writes the constant 1, the score, the channels and the place."""
    one, score, channels, place = stream[:4]
    span, count = scores.tables.shape[:2]
    slots = POSITION_SIZE + count + torch.arange(span * count).view(span, count)
    for head in range(span):
        model.aim(block, head, head - span // 2, 2 * MARGIN)
        block.value[head, slots[head], POSITION_SIZE + torch.arange(count)] = 1
    hidden, out = block.linears()
    for weight in block.feed.parameters():
        weight.zero_()
    tables = torch.from_numpy(scores.tables).flatten(0, 1)[..., None]
    kinks = write_hinges(hidden, slots.flatten(), tables)[0]
    copies, spikes = torch.arange(len(kinks), len(hidden.bias)).split([count, model.period])
    out.bias[one], out.weight[score, : len(kinks)] = 1, kinks
    hidden.weight[copies, POSITION_SIZE + torch.arange(count)] = 1
    out.weight[channels, copies] = 1
    # relu(cos(θ − θ_k) − cos φ) is zero at every position but the k-th of each period.
    step = math.tau / model.period
    angles = step * torch.arange(model.period).double()
    hidden.weight[spikes, :POSITION_SIZE] = torch.stack([angles.cos(), angles.sin()], dim=1)
    hidden.bias[spikes] = -math.cos(step)
    out.weight[place, spikes] = 1 / (1 - math.cos(step))


@torch.no_grad()
def _assemble(
    task: Task, scores: Scores, search: SearchedTransformer, clip: float
) -> RankingTransformer:
    radius, span, count = task.radius - task.reach, 2 * task.reach + 1, task.channels
    period, heads = 2 * max(radius, task.reach) + 1, [divmod(h, count) for h in search.heads]
    sizes = [1, 1, count, period, period, len(heads)]
    stream, size = list(torch.arange(sum(sizes)).split(sizes)), sum(sizes)
    one, score, channels, place, taken, slots = stream
    hidden = span * count * (KNOTS - 1) + count + period
    first = Block(task.reach, span, [POSITION_SIZE + (span + 1) * count, hidden, size])
    feeds = [[size, size]] * max(heads)[0] + [feed_sizes(size, search)]
    later = [Block(radius, 1, feed, key_size=1 + period) for feed in feeds]
    model = RankingTransformer(count, [first, *later], clip).double()
    model.embedding[POSITION_SIZE : POSITION_SIZE + count] = torch.eye(count)
    _write_scoring(model, first, scores, stream)
    gain, spread = math.sqrt(_SHARPNESS), 1 + float(np.ptp(scores.tables, axis=2).sum())
    marks = 1 + torch.arange(period)
    for block in later:
        block.query[0, 0, one], block.key[0, 0, score] = gain, gain / spread
        block.query[0, marks, taken], block.key[0, marks, place] = -gain, gain
        block.value[0, taken, place] = 1
    for block in later[:-1]:
        block.linears()[0].weight.copy_(torch.eye(size))
        block.linears()[0].bias.zero_()
    for slot, (rank, channel) in zip(slots, heads, strict=True):
        later[rank].value[0, slot, channels[channel]] = 1
    write_feed(later[-1], slots, search)
    return model
