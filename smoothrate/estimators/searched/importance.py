"""Learn which tokens matter, by gradient descent through soft attention.

A token's score is a sum of smooth functions of its channels, and of those of the tokens within
`reach`. Head k attends by that score to what heads 1..k−1 have left, and y is regressed on smooth
functions of what the heads fetch, and on products of the first head's with the others'. Descent
starts from the one channel, rising or falling, that fits the sample best; a group penalty keeps out
whatever else the sample does not call for.

The attention is made to sharpen. Left to itself it stays soft, since a blend of tokens then makes
up for a wrong score.

Inputs are binned, so every function of a channel is a table, and its gradient is a histogram.
Head k + 1 has the weights of head k times (1 − those weights)⁴, normalised: a token that has been
taken is all but left out.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.special import softmax

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import Length, load, store, total, zeros
from smoothrate.estimators.adam import adam_step
from smoothrate.estimators.interface import Diverged, Task
from smoothrate.estimators.options import REFERENCE, SearchOptions
from smoothrate.estimators.searched.spline import matern_modes
from smoothrate.spaces.smoothness import Integers

KNOTS = 33
_BINS = 256
_BETA2, _EPSILON = 0.999, 1e-8
_SCREENED_SEQUENCES, _SCREENED_VALUES = 8192, 2**24  # on fewer, a weak target can mislead


@dataclass(frozen=True)
class Scores:
    tables: Floats  # (2·reach + 1, channels, KNOTS): piecewise-linear functions on [0, 1]

    def __call__(self, x: Floats) -> Floats:
        """(n, length − 2·reach)."""
        span, channels, _ = self.tables.shape
        if x.ndim != 3 or x.shape[1] < span or x.shape[2] != channels:
            raise InputError(f"x has shape {x.shape}; give (n, length, {channels})")
        return summed_curves(self.tables, np.ascontiguousarray(x))


def _features(a_dagger: float, options: SearchOptions, at: Floats) -> Floats:
    """(points, 1 + modes): a line, then the leading modes of the smoothness prior."""
    modes = matern_modes(max(a_dagger, 1.0), options.length_scale, options.score_modes, KNOTS)
    grid = np.linspace(0, 1, KNOTS)
    return np.column_stack([at - 0.5, *(np.interp(at, grid, mode) for mode in modes.T)])


def _best_start(
    tokens: Floats, y: Floats, variance: float, sharpness: float
) -> tuple[int, float, Floats]:
    """The channel and sign whose one head fits best, and that fit's coefficients.

    `tokens` is (n, window, channels, features).
    """
    lines = sharpness * tokens[..., 0].swapaxes(1, 2)
    weights = softmax(np.concatenate([lines, -lines], axis=1), axis=2)
    pooled = (weights @ tokens.reshape(*tokens.shape[:2], -1)).swapaxes(0, 1)
    pooled -= pooled.mean(axis=1, keepdims=True)
    gram = pooled.swapaxes(1, 2) @ pooled / variance + np.eye(pooled.shape[2])
    moments = y @ pooled / variance
    solutions = np.linalg.solve(gram, moments[..., None])[..., 0]
    evidence = (solutions * moments).sum(axis=1) - np.linalg.slogdet(gram)[1]
    falling, channel = divmod(best := int(evidence.argmax()), tokens.shape[2])
    return channel, -1.0 if falling else 1.0, solutions[best].reshape(tokens.shape[2:])


class ScoreDescent:
    """The penalised regression. Its parameters are views of one vector, `weights`."""

    def __init__(self, task: Task, options: SearchOptions, x: Floats, y: Floats) -> None:
        a_dagger, noise = task.required_theory()
        self.options, self.labels = options, y - y.mean()
        self.variance = max(noise**2, 0.1 * float(y.var()))
        self.features = _features(a_dagger, options, (np.arange(_BINS) + 0.5) / _BINS)
        self.bins = np.ascontiguousarray(
            (x * _BINS).clip(0, _BINS - 1).astype(np.uint8).swapaxes(1, 2)
        )
        self.growth = (y.size / REFERENCE) ** min(options.score_growth, 1)
        self.sharpness = options.score_sharpness * self.growth
        self.batch = math.ceil(options.score_batch * self.growth)

        shape = (task.channels, self.features.shape[1])
        self.start = np.zeros((2 * task.reach + 1, *shape))
        values = (options.score_heads, *shape, 1 + options.score_products)
        self.weights = np.zeros(self.start.size + math.prod(values) + 2)
        change, readout, self.log_sharpness, self.constant = np.split(
            self.weights, [self.start.size, -2, -1]
        )
        self.change, self.readout = change.reshape(-1, *shape), readout.reshape(values)
        self._width = Length(values[-1])

        factors = self.readout[0, ..., 1:]  # a product of two zeros would have no gradient
        factors[:] = np.random.default_rng(task.seed).standard_normal(factors.shape)
        factors *= options.score_factor
        tokens, labels = self._screened(task)
        channel, sign, self.readout[0, ..., 0] = _best_start(
            tokens, labels, self.variance, self.sharpness
        )
        self.start[task.reach, channel, 0] = sign

    def _screened(self, task: Task) -> tuple[Floats, Floats]:
        """The features of the first windows, and their labels."""
        each = (task.ranked_window + 2 * task.channels) * self.start[0].size
        count = min(self.labels.size, _SCREENED_SEQUENCES, max(64, _SCREENED_VALUES // each))
        sequences, outputs = divmod(np.arange(count), task.outputs)
        windows = sliding_window_view(self.bins, task.ranked_window, axis=2)
        binned = windows[sequences, :, outputs + task.reach].swapaxes(1, 2)
        return self.features[binned], self.labels[sequences, outputs]

    def gradient(self, rows: Integers) -> Floats:
        """Of minus the log posterior of an observation, by `weights`."""
        options, features, count = self.options, self.features, self.labels.size
        scores = self.start + self.change
        sharpness = self.sharpness * np.exp(self.log_sharpness)
        tables = sharpness * scores @ features.T, features @ self.readout
        by_logit, by_value, by_constant = table_gradients(
            self.bins, self.labels, rows, *tables, self.constant[0], self._width
        )
        by_score = sharpness * (by_logit @ features) / self.variance
        norms = np.sqrt(np.square(self.change).sum(axis=2, keepdims=True) + 1e-8)
        parts = (
            by_score + options.score_penalty / count * self.change / norms,
            features.T @ by_value / self.variance + self.readout / count,
            (by_score * scores).sum(),
            by_constant / self.variance,
        )
        return np.concatenate(parts, axis=None)

    def run(self, steps: int, rng: np.random.Generator) -> None:
        """Adam, with a learning rate that falls to zero."""
        options, (mean, square, no_decay) = self.options, np.zeros((3, len(self.weights)))
        rates = np.full_like(self.weights, options.score_readout_lr)
        rates[: self.change.size] = options.score_lr
        rates /= self.growth  # sharp attention cannot bring back a score that has wandered off
        if options.score_hardening:
            rates[-2] = 0  # of the sharpness
        for step in range(1, steps + 1):
            self.log_sharpness += options.score_hardening / steps
            gradient = self.gradient(rng.integers(self.labels.size, size=self.batch))
            lr = min(step / 20, 1 - (step - 1) / steps)
            adam_step(
                self.weights, gradient, mean, square, rates, no_decay, lr, _BETA2, _EPSILON, step
            )


def fit_scores(task: Task, options: SearchOptions, x: Floats, y: Floats) -> Scores:
    """x is (n, outputs + 2·radius, channels); batches are drawn from all its windows."""
    descent = ScoreDescent(task, options, x, y)
    descent.run(options.score_step_count(task.information), np.random.default_rng(task.seed))
    if not np.isfinite(found := descent.start + descent.change).all():
        raise Diverged("the attention scores were not finite")
    features = _features(task.required_theory()[0], options, np.linspace(0, 1, KNOTS))
    return Scores(found @ features.T)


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
