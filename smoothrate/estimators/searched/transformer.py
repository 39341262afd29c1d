"""The `transformer` estimator: a one-block member of the paper's class, fitted in two parts.

As in the proof, each head fetches one channel at one offset, and a sparse ReLU network does the
rest. Where the heads look is found by a greedy search on the training sample, in turns with
gradient descent on the ReLU network (`spline.py`). Predictions come from the assembled
`Transformer`, so what is scored is in the class by construction.

A coordinate's evidence is a Bayes factor: that the current residual holds a smooth function of it,
alone or times a smooth function of one of the first two chosen coordinates, against that the
residual is noise. Among d candidates it takes a factor of d/3 to get a head, so the price of
distractors grows like log d.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.special import logsumexp
from torch import Tensor, nn

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.jit import kernel
from smoothrate._runkit.simd import lanes, load, store
from smoothrate.estimators.interface import Task
from smoothrate.estimators.loop import predict_in_pieces
from smoothrate.estimators.options import SearchOptions
from smoothrate.estimators.searched.importance import KNOTS, Scores, fit_scores
from smoothrate.estimators.searched.spline import (
    Schedule,
    SplineNetwork,
    matern_modes,
    train_spline,
)
from smoothrate.networks import POSITION_SIZE, Block, RankingTransformer, Transformer
from smoothrate.spaces.smoothness import Singles

_BINS, _MODES = 16, 6
_PARTNER_MODES = (4, 3)
_PROBES = 1 + sum(_PARTNER_MODES)
_LANES = lanes(_PROBES)
_AMPLITUDES = np.r_[0, np.geomspace(1e-5, 1, 11)]  # equally likely variances of an effect


@kernel
def _binned_sums(x: Floats, outputs: int, probes: Floats) -> Floats:
    """(coordinates, bins, probes): each probe summed over the windows that fall in each bin."""
    n, length, channels = x.shape
    sums = np.zeros(((length - outputs + 1) * channels, _BINS, _PROBES))
    flat = x.reshape(-1)
    for row in range(n * outputs):
        start = (row // outputs * length + row % outputs) * channels
        probe = load(probes, row * _PROBES, _LANES)
        for coordinate in range(len(sums)):
            place = max(0, min(int(flat[start + coordinate] * _BINS), _BINS - 1))
            at = (coordinate * _BINS + place) * _PROBES
            store(sums, at, load(sums, at, _LANES) + probe)
    return sums


def _log_factor(scores: Floats, variances: Floats) -> Floats:
    """Scores (coordinates, k) are N(0, 1 + amplitude · variances), against N(0, 1)."""
    spread = _AMPLITUDES[:, None] * variances
    evidence = (scores**2 @ (spread / (1 + spread)).T - np.log1p(spread).sum(axis=1)) / 2
    return logsumexp(evidence, axis=1) - np.log(len(_AMPLITUDES))


def head_evidence(
    x: Floats, residual: Floats, chosen: Singles, noise: float, a_dagger: float, length_scale: float
) -> Floats:
    """The log Bayes factor of each coordinate of the window, in the order (offset, channel).

    `residual` is (n, outputs), and `chosen` (n · outputs, heads) holds the fetched coordinates.
    """
    modes = matern_modes(min(a_dagger, 4), length_scale, _MODES, _BINS).astype(np.float64)
    variances = (modes**2).mean(axis=0)
    modes /= np.sqrt(variances)
    centred = residual.ravel() - residual.mean()
    probes, probe_variances = np.zeros((len(centred), _PROBES)), np.zeros(_PROBES)
    probes[:, 0], column = centred, 1
    for z, count in zip(chosen.T, _PARTNER_MODES, strict=False):
        bins = (z * _BINS).astype(int).clip(0, _BINS - 1)
        probes[:, column : column + count] = centred[:, None] * modes[bins, :count]
        probe_variances[column : column + count] = variances[:count]
        column += count
    scatter = max(centred.var(), noise**2)
    scores = modes.T @ _binned_sums(x, residual.shape[1], probes) / np.sqrt(len(centred) * scatter)
    signal = len(centred) / scatter * variances
    products = np.outer(signal, probe_variances[1:]).ravel()
    return _log_factor(scores[:, :, 0], signal) + _log_factor(
        scores[:, :, 1:].reshape(len(scores), -1), products
    )


def new_heads(evidence: Floats, taken: list[int]) -> NDArray[np.intp]:
    """New coordinates for heads, the likeliest first; at least one if there is no head yet."""
    order = np.argsort(-evidence, kind="stable")
    passing = evidence[order] > np.log(len(evidence) / 3)
    passing[0] |= not taken
    return order[passing & ~np.isin(order, taken)]


MARGIN = 20.0  # other offsets leak a weight of e^−20 into a head


class SearchedTransformer:
    """`eager` trains by autograd on the CPU too, as the reference for the fused kernel."""

    def __init__(self, task: Task, options: SearchOptions, eager: bool = False) -> None:
        self.task, self.options = task, options
        self._a_dagger, self._noise = task.required_theory()
        self._torch_device = task.device if eager or task.device != "cpu" else None
        self._precision = self.options.precision(task.information, self._a_dagger)
        # This many ReLUs make one rounded unit, to within rounding/(2·bundle²).
        self.bundle = (
            16 if self._precision > options.fine_units_from and task.max_nonzeros is None else 8
        )

    def _schedule(self, heads: int) -> Schedule:
        task, options = self.task, self.options
        count = options.mode_count(task.information, self._a_dagger)
        knots, width = max(2 * count + 1, 4 * self.bundle + 1), options.width
        while (heads * knots + 2) * (self.bundle * width + 2) > (task.max_nonzeros or np.inf):
            if width > 4 and 2 * width > knots:
                width //= 2
            elif knots > 3:
                knots -= 1
            else:
                break
        soft, late = options.softening(self._a_dagger), self._precision
        hard = late * max(0, 2 - soft)  # softening goes the same way, and takes its place
        roughest = task.roughest or self._a_dagger
        prior = options.prior(self._a_dagger, roughest)
        pooling = options.pooling if roughest >= options.pooled_from else 0.0
        split = options.pooled_split if pooling else 1
        band_power = 0.0 if pooling else options.band_power * options.late_band_power**hard
        return Schedule(
            modes=matern_modes(*prior, min(count, knots - 1), knots),
            width=width,
            steps=options.step_count(task.information) * split,
            batch=max(1, options.batch_size(task.n * task.outputs) // split),
            lr=options.lr * options.late_lr**late,
            rounding=options.rounding
            * soft**options.soft_rounding_power
            * options.late_rounding**hard,
            head_power=options.head_power * options.late_head_power**hard,
            band_power=band_power,
            pooling=pooling,
            options=options,
            penalty=options.weight_penalty(task.information)
            / soft**options.soft_penalty_power
            * options.late_penalty**hard,
        )

    def fetch(self, x: Floats, heads: list[int]) -> Singles:
        z = np.empty((len(x), self.task.outputs, len(heads)), np.float32)
        for head, coordinate in enumerate(heads):
            place, channel = divmod(coordinate, self.task.channels)
            z[..., head] = x[:, place : place + self.task.outputs, channel]
        return z.reshape(z.shape[0] * z.shape[1], len(heads))

    def _train(self, z: Singles, y: Floats, pilot: bool) -> SplineNetwork:
        schedule = self._schedule(z.shape[1])
        if pilot:
            schedule = replace(schedule, steps=schedule.steps // self.options.pilot_speedup)
        labels = y.ravel().astype(np.float32)
        return train_spline(z, labels, schedule, self.task.seed, self._torch_device)

    def train(self, x: Floats, y: Floats) -> None:
        """Find `heads`, as coordinates in the order (offset, channel), and the `spline` on them."""
        task, x = self.task, np.ascontiguousarray(x)
        most = min(self.options.max_heads, task.channels * (2 * task.radius + 1))
        heads: list[int] = []
        for _ in range(self.options.search_rounds):
            z = self.fetch(x, heads)
            residual = y - self._train(z, y, pilot=True)(z).reshape(y.shape) if heads else y
            prior = (self._noise, self._a_dagger, self.options.length_scale)
            found = new_heads(head_evidence(x, residual, z, *prior), heads)
            heads = [*heads, *found.tolist()][:most]
            if not len(found) or len(heads) == most:
                break
        self.heads, self.spline = heads, self._train(self.fetch(x, heads), y, pilot=False)

    def fit(self, x: Floats, y: Floats) -> None:
        self.train(x, y)
        self.model = _assemble(self, float(np.abs(y).max()))
        self.model.constrain(self.task.max_weight, self.task.max_nonzeros)
        self.details = {"heads": len(self.heads), **self.model.size()}

    def predict(self, x: Floats) -> Floats:
        return predict_in_pieces(self.model.to(self.task.device), x)


@torch.no_grad()
def _assemble(fitted: SearchedTransformer, clip: float) -> Transformer:
    task, heads = fitted.task, fitted.heads
    size = POSITION_SIZE + task.channels + len(heads)
    block = Block(task.radius, len(heads), feed_sizes(size, fitted))
    model = Transformer(task.channels, [block], clip).double()
    write_feed(block, model.fetch_by_offset(heads, MARGIN), fitted)
    return model


def feed_sizes(inputs: int, fitted: SearchedTransformer) -> list[int]:
    heads, knots, width = fitted.spline.tables.shape
    return [inputs, heads * (knots - 1), fitted.bundle * width, 1]


def write_hinges(layer: nn.Linear, slots: Tensor, tables: Tensor) -> Tensor:
    """Make the layer's first units the hinges of `tables` (slots, knots, outputs).

    Returns the weights (outputs, hinges) that give Σ g(z) − g(0): a piecewise-linear g is
    g(0) + Σ_k (its change of slope at t_k)·relu(z − t_k).
    """
    pieces = tables.shape[1] - 1
    slopes = tables.diff(dim=1) * pieces
    kinks = slopes.diff(dim=1, prepend=torch.zeros_like(slopes[:, :1])).flatten(0, 1).T
    # ReLU commutes with scale, so sharing the kinks' size between two layers keeps B small.
    gain, units = kinks.abs().max().clamp(min=1).sqrt(), torch.arange(kinks.shape[1])
    layer.weight[units] = 0
    layer.weight[units, slots.repeat_interleave(pieces)] = gain
    layer.bias[units] = -gain * (units % pieces).double() / pieces
    return kinks / gain


def write_feed(block: Block, slots: Tensor, fitted: SearchedTransformer) -> None:
    """Make the block's ReLU network the spline of the values in `slots`."""
    spline, bundle = fitted.spline, fitted.bundle
    hinges, mixing, readout = block.linears()
    tables = torch.from_numpy(spline.tables).double()
    shifts = spline.rounding * ((2 * torch.arange(bundle).double() + 1) / bundle - 1)
    mixing.weight.copy_(write_hinges(hinges, slots, tables).repeat(bundle, 1))
    mixing.bias.copy_(
        (torch.from_numpy(spline.bias) + tables[:, 0].sum(0) + shifts[:, None]).ravel()
    )
    readout.weight.copy_(torch.from_numpy(spline.readout).repeat(bundle) / bundle)
    readout.bias.fill_(spline.constant)


_SHARPNESS = 1e8


class RankedTransformer:
    """On piecewise targets, in the form that the proof uses.

    The first block scores each token (`importance.py`). Each later block has one head, which
    fetches the best-scored token that no earlier head took. The last ReLU network is fitted to
    those tokens exactly as it is to fixed offsets. The heads are sharp enough to sort, so
    `predict` sorts; the tests hold it to the assembled network.
    """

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
        self.model = _assemble_ranking(task, self.scores, self._search, float(np.abs(y).max()))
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
def _assemble_ranking(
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
