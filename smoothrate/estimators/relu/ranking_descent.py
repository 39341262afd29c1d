"""`transformer-relu` on piecewise targets: the order is learned first, and then the function.

In the first stage the heads' values go straight to the output, and Adam runs through soft
attention. That path is then pruned, the attention is sharpened and frozen, and the last ReLU
network is trained on the tokens that it fetches, exactly as it is on fixed offsets (`descent.py`).

The kernel fuses the forward and backward pass of `Ranking`. A sum of ReLUs on one number is a line
between two neighbouring turning points, so a source costs one look-up, however many ReLUs it has.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from numba import float32, uint32
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor, nn

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.seeds import derive_seed
from smoothrate._runkit.simd import exp, lanes, load, store
from smoothrate._runkit.threads import flushed_denormals
from smoothrate.estimators.adam import BETA1
from smoothrate.estimators.interface import Diverged, Task, windows
from smoothrate.estimators.loop import predict_in_pieces
from smoothrate.estimators.options import ReluOptions, grown
from smoothrate.estimators.relu.descent import TrainedTransformer, standardising
from smoothrate.estimators.relu.network import OffsetTransformer
from smoothrate.estimators.relu.ranking import GROUP_SMOOTHING, Ranking, in_paper_form
from smoothrate.networks import Transformer
from smoothrate.spaces.smoothness import Integers, Singles

_EIGHT = lanes(8)


class RankingWeights(NamedTuple):
    attention: Singles  # (neighbours, span)
    slopes: Singles  # (sources, segments, 1 + ranks): of the score, and of each head's value
    intercepts: Singles
    sharpness: Singles  # (ranks,)
    scalars: Singles  # the output's constant, the avoidance and its threshold


@inline
def _read_sources(window: Singles, attention: Singles, sources: Singles) -> None:
    (neighbours, span), channels = attention.shape, window.shape[1]
    sources[:] = 0
    for channel in range(channels):
        for token in range(sources.shape[1]):
            sources[channel, token] = window[token + span // 2, channel]
        for head in range(neighbours):
            fetched = sources[(head + 1) * channels + channel]
            for place in range(span):
                for token in range(len(fetched)):
                    fetched[token] += attention[head, place] * window[token + place, channel]


@inline
def _find_segments(sources: Singles, turns: Singles, segments: NDArray[np.uint32]) -> None:
    for source in range(len(sources)):
        for token in range(sources.shape[1]):
            value, passed = sources[source, token], uint32(0)
            for unit in range(turns.shape[1]):
                passed = uint32(passed + uint32(value > turns[source, unit]))
            segments[source, token] = passed


@inline
def _score(
    net: RankingWeights, sources: Singles, segments: NDArray[np.uint32], channels: int,
    outputs: Singles,
) -> None:  # fmt: skip
    """`outputs` (1 + ranks, tokens) are the scores, then the values. A neighbour adds no value."""
    slopes, intercepts = net.slopes, net.intercepts
    outputs[:] = 0
    for source in range(len(sources)):
        for k in range(len(outputs) if source < channels else 1):
            for token in range(sources.shape[1]):
                at, value = segments[source, token], sources[source, token]
                outputs[k, token] += slopes[source, at, k] * value + intercepts[source, at, k]


@inline
def _attend(net: RankingWeights, scores: Singles, weights: Singles, tokens: int) -> None:
    """From the scores of the first head. Rows are padded to a multiple of eight."""
    avoidance, threshold = net.scalars[1], net.scalars[2]
    for head in range(len(weights)):
        own, top, mass = weights[head], float32(-np.inf), float32(0)
        for token in range(tokens):
            own[token] = net.sharpness[head] * scores[head, token]
            top = max(top, own[token])
        own[tokens:] = top
        for at in range(0, len(own), 8):
            store(own, at, exp(load(own, at, _EIGHT) - top))
        for token in range(tokens):
            mass += own[token]
        for token in range(tokens):
            own[token] /= mass
            taken = max(own[token] - threshold, float32(0))
            scores[head + 1, token] = scores[head, token] - avoidance * taken


@inline
def _through_heads(
    net: RankingWeights, by: RankingWeights, scores: Singles, weights: Singles,
    values: Singles, error: float, by_score: Singles,
) -> None:  # fmt: skip
    """Sets `by_score`. Each head's `values` become the gradient by its weights."""
    avoidance, threshold = net.scalars[1], net.scalars[2]
    by_score[:] = 0
    for head in range(len(weights) - 1, -1, -1):
        own, by_weight, mean, by_sharpness = weights[head], values[head], float32(0), float32(0)
        for token in range(len(by_score)):
            by_weight[token] *= error
            if own[token] > threshold:
                by_weight[token] -= avoidance * by_score[token]
                by.scalars[1] -= (own[token] - threshold) * by_score[token]
                by.scalars[2] += avoidance * by_score[token]
            mean += own[token] * by_weight[token]
        for token in range(len(by_score)):
            by_logit = own[token] * (by_weight[token] - mean)
            by_sharpness += by_logit * scores[head, token]
            by_score[token] += by_logit * net.sharpness[head]
        by.sharpness[head] += by_sharpness


@inline
def _through_sources(
    net: RankingWeights, by: RankingWeights, window: Singles, sources: Singles,
    segments: NDArray[np.uint32], by_outputs: Singles,
) -> None:  # fmt: skip
    slopes, by_slopes, by_intercepts = net.slopes, by.slopes, by.intercepts
    for source in range(len(sources)):
        head, channel = divmod(source, window.shape[1])
        for k in range(1 if head else len(by_outputs)):
            for token in range(sources.shape[1]):
                at, slope = segments[source, token], by_outputs[k, token]
                by_slopes[source, at, k] += slope * sources[source, token]
                by_intercepts[source, at, k] += slope
        for place in range(net.attention.shape[1] if head else 0):
            summed = float32(0)
            for token in range(sources.shape[1]):
                by_source = by_outputs[0, token] * slopes[source, segments[source, token], 0]
                summed += by_source * window[uint32(token + place), channel]
            by.attention[head - 1, place] += summed


@kernel
def add_gradient(
    windows: Singles, labels: Singles, rows: Integers, turns: Singles, net: RankingWeights,
    by: RankingWeights,
) -> float:  # fmt: skip
    """Adds the gradient of half the sum of squared errors to `by`, and returns that sum.

    `turns` (sources, units) are the ReLUs' turning points.
    """
    ranks, tokens = len(net.sharpness), windows.shape[1] - len(net.attention)
    sources = np.empty((len(turns), tokens), float32)
    segments = np.empty(sources.shape, uint32)
    scores, outputs = np.empty((ranks + 1, tokens), float32), np.empty((ranks + 1, tokens), float32)
    weights, squares = np.empty((ranks, -(-tokens // 8) * 8), float32), 0.0
    for row in rows:
        _read_sources(windows[row], net.attention, sources)
        _find_segments(sources, turns, segments)
        _score(net, sources, segments, windows.shape[2], outputs)
        for token in range(tokens):
            scores[0, token] = outputs[0, token]
        _attend(net, scores, weights, tokens)
        error = net.scalars[0] - labels[row]
        for head in range(ranks):
            for token in range(tokens):
                error += weights[head, token] * outputs[1 + head, token]
        squares += error * error
        by.scalars[0] += error
        _through_heads(net, by, scores, weights, outputs[1:], error, outputs[0])
        for head in range(ranks):
            for token in range(tokens):
                outputs[1 + head, token] = error * weights[head, token]
        _through_sources(net, by, windows[row], sources, segments, outputs)
    return squares


_LEAST_VARIANCE = 1e-6  # so that constant labels leave the objective finite


def objective(ranking: Ranking, windows: Tensor, labels: Tensor, rows: Tensor | slice) -> Tensor:
    """Minus the log posterior of an observation, with the noise set from the residuals."""
    variance = (ranking(windows[rows]) - labels[rows]).square().mean() + _LEAST_VARIANCE
    return variance.log() / 2 + ranking.penalty(len(labels))


class PlainGradient:
    """The reference, and the path on a GPU. `weights` is one vector that the parameters share."""

    def __init__(self, ranking: Ranking, windows: Tensor, labels: Tensor) -> None:
        self.ranking, self.windows, self.labels = ranking, windows, labels
        self.weights = torch.nn.utils.parameters_to_vector(ranking.parameters()).detach()
        torch.nn.utils.vector_to_parameters(self.weights, ranking.parameters())

    def __call__(self, rows: Integers) -> Tensor:
        drawn = torch.as_tensor(rows, device=self.labels.device)
        value = objective(self.ranking, self.windows, self.labels, drawn)
        parts = torch.autograd.grad(value, list(self.ranking.parameters()))
        return torch.cat([part.flatten() for part in parts])


def _active_units(gain: Singles, turns: Singles) -> Singles:
    """(sources, segments, units): 1 where a ReLU is on, past that many turning points."""
    places = turns.argsort(axis=1).argsort(axis=1)
    is_past = np.arange(turns.shape[1] + 1)[:, None] > places[:, None]
    return (is_past == (gain > 0)[:, None]).astype(np.float32)


class FusedGradient(PlainGradient):
    def __init__(self, ranking: Ranking, windows: Tensor, labels: Tensor) -> None:
        super().__init__(ranking, windows, labels)
        self._arrays = {name: part.numpy() for name, part in ranking.state_dict().items()}
        self._names = [name for name, _ in ranking.named_parameters()]
        self._sample = windows.numpy(), labels.numpy()

    def _on_units(self) -> Singles:
        """(sources, units, 1 + ranks): each ReLU's weight in the score, and in each value."""
        own, channels = self._arrays, self.ranking.channels
        weights = np.zeros((*own["gain"].shape, 1 + own["readout"].shape[2]), np.float32)
        weights[..., :1] = own["to_score_weights"] @ own["curves"][..., None]
        weights[:channels, :, 1:] = own["to_weights"][:channels] @ own["readout"]
        return weights

    def __call__(self, rows: Integers) -> Tensor:
        own, channels = self._arrays, self.ranking.channels
        gain, bias, on_units = own["gain"][..., None], own["bias"][..., None], self._on_units()
        active = _active_units(own["gain"], turns := -own["bias"] / own["gain"])
        lines = own["direction"] / (length := np.linalg.norm(own["direction"]))
        means, attention = own["means"][:channels, :, None], softmax(own["logits"], axis=1)
        constant = own["constant"] - (means * own["readout"]).sum()
        net = RankingWeights(
            attention=attention,
            slopes=active @ (gain * on_units),
            intercepts=active @ (bias * on_units),
            sharpness=self.ranking.sharpness * np.exp(own["log_sharpness"]),
            scalars=np.array([constant, own["avoidance"], own["threshold"]]),
        )
        net.slopes[..., 0] += lines[:, None]

        by = RankingWeights(*(np.zeros(part.shape, np.float32) for part in net))
        squares = add_gradient(*self._sample, rows, turns, net, by)
        for part in by:
            part /= squares + len(rows) * _LEAST_VARIANCE

        # The chain rule back to the parameters, with the gradient of `Ranking.penalty`.
        on_scores, on_values = self.ranking.penalty_factors(len(self.labels))
        by_slope, by_intercept = active.mT @ by.slopes, active.mT @ by.intercepts
        by_units, by_logits = gain * by_slope + bias * by_intercept, attention * by.attention
        by_lines = by.slopes[..., 0].sum(axis=1) + on_scores * _group_slopes(lines[:, None])[:, 0]
        parts = {
            "logits": by_logits - attention * by_logits.sum(axis=1, keepdims=True),
            "gain": (on_units * by_slope).sum(axis=2),
            "bias": (on_units * by_intercept).sum(axis=2),
            "direction": (by_lines - lines * (lines @ by_lines)) / length,
            "curves": (own["to_score_weights"].mT @ by_units[..., :1])[..., 0]
            + on_scores * _group_slopes(own["curves"]),
            "readout": own["to_weights"][:channels].mT @ by_units[:channels, :, 1:]
            - by.scalars[0] * means
            + on_values * own["readout"],
            "log_sharpness": by.sharpness * net.sharpness,
            **dict(zip(("constant", "avoidance", "threshold"), by.scalars, strict=True)),
        }
        return torch.from_numpy(np.concatenate([parts[name] for name in self._names], axis=None))


def _group_slopes(groups: Singles) -> Singles:
    """The gradient of the sum of the rows' smoothed lengths."""
    return groups / np.sqrt((groups**2).sum(axis=1, keepdims=True) + GROUP_SMOOTHING)


_JUDGING_ROWS = 2048
_FAST = ("direction", "curves", "readout")


class RankingDescent:
    """`windows` (observations, length, channels) and `labels` are standardised and shuffled."""

    def __init__(self, windows: Tensor, labels: Tensor, options: ReluOptions, seed: int) -> None:
        self._windows, self._labels, self._options = windows, labels, options
        self._rng = np.random.default_rng(seed)

    def _peak_rates(self, ranking: Ranking) -> Tensor:
        """Of each weight."""
        factors = [
            torch.full_like(part.flatten(), 1.0 if name in _FAST else self._options.slow_rate)
            for name, part in ranking.named_parameters()
        ]
        return self._options.score_lr * torch.cat(factors)

    def run(self, ranking: Ranking, rates: np.ndarray, sharpness: np.ndarray, batch: int) -> None:
        """Adam in torch, so that on a GPU the weights stay there."""
        kind = FusedGradient if self._labels.is_cpu else PlainGradient
        gradient, peaks = kind(ranking, self._windows, self._labels), self._peak_rates(ranking)
        (mean, square), beta2 = peaks.new_zeros(2, len(peaks)), self._options.beta2
        drawn = self._rng.integers(len(self._labels), size=(len(rates), batch))
        for step, (rate, sharp, rows) in enumerate(zip(rates, sharpness, drawn, strict=True), 1):
            ranking.sharpness = float(sharp)
            slope = gradient(rows)
            mean.lerp_(slope, 1 - BETA1)
            square.lerp_(slope.square(), 1 - beta2)
            scale = (square / (1 - beta2**step)).sqrt_().add_(1e-8)
            gradient.weights.addcdiv_(peaks * mean, scale, value=-rate / (1 - BETA1**step))

    @torch.no_grad()
    def judged(self, ranking: Ranking) -> float:
        value = objective(ranking, self._windows, self._labels, slice(_JUDGING_ROWS)).item()
        if not np.isfinite(value):
            raise Diverged("the attention scores were not finite")
        return value


def learn_ranking(task: Task, options: ReluOptions, windows: Tensor, labels: Tensor) -> Ranking:
    """Several random starts take a few steps, and the one with the lowest objective goes on.

    Soft attention cannot tell the most important token from the least at first, so each start has
    a twin with the opposite score.
    """
    descent, starts = RankingDescent(windows, labels, options, task.seed), []
    ranks, opening = min(options.ranks, task.ranked_window), np.ones(options.opening_steps)
    for pair, sign in np.ndindex(options.starts, 2):
        seed = derive_seed(task.seed, "ranking", pair)
        ranking = Ranking(task.channels, task.reach, ranks, options, seed).to(task.device)
        ranking.direction.data *= (-1) ** sign
        ranking.measure_basis(windows[:_JUDGING_ROWS])
        descent.run(ranking, opening, options.first_sharpness * opening, options.opening_batch)
        starts.append(ranking)
    best = min(starts, key=descent.judged)
    steps, batch = (
        grown(size, len(labels), options.growth)
        for size in (options.score_steps, options.score_batch)
    )
    sharpness = np.geomspace(options.first_sharpness, options.last_sharpness, steps)
    descent.run(best, 1 - np.arange(steps) / steps, sharpness, batch)
    descent.judged(best)
    best.sharpness = options.hard_sharpness
    return best


_ROWS_AT_ONCE = 512


class RankedNetwork(nn.Module):
    """Maps (n, length, channels) to (n, length − 2·radius)."""

    centre: Tensor
    spread: Tensor

    def __init__(
        self, radius: int, centre: Floats, spread: Floats, ranking: Ranking, last: OffsetTransformer
    ) -> None:
        super().__init__()
        self.radius, self.ranking, self.last = radius, ranking, last
        self.register_buffer("centre", torch.tensor(centre))
        self.register_buffer("spread", torch.tensor(spread))

    def windows(self, x: Tensor) -> Tensor:
        standard = (x - self.centre) / self.spread
        return standard.unfold(1, 2 * self.radius + 1, 1).mT.flatten(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.ranking.fetch(self.windows(x))[:, None]).view(len(x), -1)

    def in_paper_form(self) -> Transformer:
        """The same function as embedding, position code, Q, K, V and dense ReLU layers."""
        return in_paper_form(self.radius, self.centre, self.spread, self.ranking, self.last)


class TrainedRankedTransformer:
    def __init__(self, task: Task, options: ReluOptions) -> None:
        self.task, self.options = task, options

    def fit(self, x: Floats, y: Floats) -> None:
        task, (centre, spread) = self.task, standardising(x)
        order = np.random.default_rng(task.seed).permutation(y.size)
        rows = windows(((x - centre) / spread).astype(np.float32), task.radius)[order]
        inputs = torch.from_numpy(rows).view(y.size, -1, task.channels).to(task.device)
        y = y.reshape(-1, 1)[order]
        labels = torch.from_numpy((y[:, 0] - y.mean()) / (y.std() or 1.0)).to(inputs)
        with flushed_denormals():
            ranking = learn_ranking(task, self.options, inputs, labels)
            with torch.no_grad():
                fetched = torch.cat([ranking.fetch(part) for part in inputs.split(_ROWS_AT_ONCE)])
        flat = replace(task, n=len(x)).one_output(0, fetched.shape[1])
        last = TrainedTransformer(replace(flat, max_weight=None, max_nonzeros=None), self.options)
        last.fit(fetched[:, None].double().cpu().numpy(), y)
        parts = ranking, cast(OffsetTransformer, last.model)
        self._network = RankedNetwork(task.radius, centre, spread, *parts).to(task.device).double()
        self.model: RankedNetwork | Transformer = self._network
        self.history = last.history
        self.details: dict[str, float] = {"heads": len(ranking.log_sharpness)}
        if task.max_weight or task.max_nonzeros:
            self.model = self._network.in_paper_form().to(task.device)
            self.model.constrain(task.max_weight, task.max_nonzeros)
            self.details |= self.model.size()

    def predict(self, x: Floats) -> Floats:
        return predict_in_pieces(self.model, x)

    @torch.no_grad()
    def weights_on_windows(self, x: Floats) -> Floats:
        """(heads, n, outputs, 2V+1): each ranking head's weights on each window."""
        network = self._network
        weights = network.ranking.attend(network.windows(torch.from_numpy(x).to(self.task.device)))
        return weights[0].transpose(0, 1).unflatten(1, (len(x), -1)).cpu().numpy()


def transformer(task: Task, options: ReluOptions) -> TrainedRankedTransformer | TrainedTransformer:
    return (TrainedRankedTransformer if task.piecewise else TrainedTransformer)(task, options)
