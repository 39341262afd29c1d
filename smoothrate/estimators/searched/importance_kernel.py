"""The kernels of `importance_fit.py`: the scores, and the gradient of its regression.

Inputs are binned, so every function of a channel is a table, and its gradient is a histogram.
Head k + 1 has the weights of head k times (1 − those weights)⁴, normalised: a token that has been
taken is all but left out.
"""

import math

import numpy as np
from numpy.typing import NDArray

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import Length, load, store, total, zeros
from smoothrate.functions.spaces import Floats, Integers

_LEAST_SHARE = 1e-12  # of a token that is left for later heads; below it, rounding would show


@kernel
def summed_curves(tables: Floats, x: Floats) -> Floats:
    """(n, length − span + 1). `tables` (span, channels, knots) are piecewise linear on [0, 1]."""
    span, channels, knots = tables.shape
    sums = np.zeros((len(x), x.shape[1] - span + 1))
    for sequence, token in np.ndindex(sums.shape):
        for place in range(span):
            for channel in range(channels):
                at = min(max(x[sequence, token + place, channel], 0.0), 1.0) * (knots - 1)
                knot = max(0, min(int(at), knots - 2))
                low, high = tables[place, channel, knot], tables[place, channel, knot + 1]
                sums[sequence, token] += low + (at - knot) * (high - low)
    return sums


@inline
def _attend(logits: Floats, weights: Floats) -> None:
    top = logits.max()
    for token in range(len(logits)):
        weights[0, token] = math.exp(logits[token] - top)
    for head in range(len(weights)):
        if head:
            for token in range(len(logits)):
                earlier = weights[head - 1, token]
                weights[head, token] = earlier * max(1 - earlier, _LEAST_SHARE) ** 4
        scale = 1 / weights[head].sum()
        for token in range(len(logits)):
            weights[head, token] *= scale


@inline
def _through_heads(weights: Floats, values: Floats, on_logits: Floats, on_weights: Floats) -> None:
    """Sets `on_logits` to the gradient of Σ weights · values. `on_weights` is scratch."""
    on_logits[:] = 0
    for head in range(len(weights) - 1, -1, -1):
        mean = 0.0
        for token in range(len(on_logits)):
            left = 1 - weights[head, token]
            later = 4 * on_logits[token] / left if left > _LEAST_SHARE else 0.0
            on_weights[token] = values[head, token] - later
            mean += weights[head, token] * on_weights[token]
        for token in range(len(on_logits)):
            on_logits[token] += weights[head, token] * (on_weights[token] - mean)


@inline
def _output(fetched: Floats, slopes: Floats) -> float:
    """Of the heads' values (heads, 1 + products). `slopes` is set to its gradient by them."""
    output = fetched[:, 0].sum()
    slopes[:, 0] = 1
    for product in range(1, fetched.shape[1]):
        first, others = fetched[0, product], fetched[1:, product].sum()
        slopes[0, product], slopes[1:, product] = others, first
        output += first * others
    return output


@kernel
def table_gradients(
    bins: NDArray[np.uint8],
    y: Floats,
    rows: Integers,
    logit_tables: Floats,
    value_tables: Floats,
    constant: float,
    width: Length,
) -> tuple[Floats, Floats, float]:
    """Of half the mean squared error on `rows` of y.ravel(), by both tables and the constant.

    `bins` is (n, channels, length), `logit_tables` (2·reach + 1, channels, bins), and
    `value_tables` (heads, channels, bins, width).
    """
    (span, channels, count), heads, outputs = logit_tables.shape, len(value_tables), y.shape[1]
    window, size = bins.shape[2] - outputs - span + 2, len(width)
    by_logit, by_value, by_constant = np.zeros_like(logit_tables), np.zeros_like(value_tables), 0.0
    logits, on_logits, scratch = np.empty(window), np.empty(window), np.empty(window)
    weights, effects = np.empty((heads, window)), np.empty((heads, window))
    fetched, slopes = np.empty((heads, size)), np.empty((heads, size))
    for row in rows:
        sequence, first = divmod(row, outputs)
        logits[:], effects[:] = 0, 0
        for channel in range(channels):
            for place in range(span):
                seen = bins[sequence, channel, first + place :]
                for token in range(window):
                    logits[token] += logit_tables[place, channel, seen[token]]
        _attend(logits, weights)
        for head in range(heads):
            pooled = zeros(fetched, width)
            for channel in range(channels):
                seen = bins[sequence, channel, first + span // 2 :]
                for token in range(window):
                    at = ((head * channels + channel) * count + seen[token]) * size
                    pooled += weights[head, token] * load(value_tables, at, width)
            store(fetched, head * size, pooled)
        error = (_output(fetched, slopes) + constant - y[sequence, first]) / len(rows)
        by_constant += error
        for head in range(heads):
            slope = error * load(slopes, head * size, width)
            for channel in range(channels):
                seen = bins[sequence, channel, first + span // 2 :]
                for token in range(window):
                    at = ((head * channels + channel) * count + seen[token]) * size
                    effects[head, token] += total(slope * load(value_tables, at, width))
                    store(by_value, at, load(by_value, at, width) + weights[head, token] * slope)
        _through_heads(weights, effects, on_logits, scratch)
        for channel in range(channels):
            for place in range(span):
                seen = bins[sequence, channel, first + place :]
                for token in range(window):
                    by_logit[place, channel, seen[token]] += on_logits[token]
    return by_logit, by_value, by_constant
