"""The forward and backward pass of `Ranking`, fused.

A sum of ReLUs on one number is a line between any two neighbouring turning points. So a source
costs one look-up, however many ReLUs it has.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, uint32
from numpy.typing import NDArray

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import exp, lanes, load, store
from smoothrate.functions.spaces import Integers, Singles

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
