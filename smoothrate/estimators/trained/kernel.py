"""The trained transformer's loss and gradient on a CPU, in one pass over each sequence.

The embedding is piecewise linear in each channel. So its kinks are sorted, and an input needs one
slope and one intercept, however many units there are. A vector holds all the heads, and a token is
its values, then its key, and then the features of its query.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import (
    Length,
    absolute,
    exp,
    load,
    maximum,
    positive,
    reciprocal,
    sqrt,
    store,
    total,
    zeros,
)
from smoothrate.estimators.stage import Gradient
from smoothrate.spaces.smoothness import Singles

_EXTRA = 8  # room in a token for the key and the features
_BUCKETS = 4096
_ZERO, _ONE, _LOWEST = np.float32(0), np.float32(1), np.float32(-1e30)


class Weights(NamedTuple):
    """The network's parameters, in its order."""

    stretch: Singles
    shift: Singles
    values: Singles
    keys: Singles
    features: Singles
    queries: Singles
    logits: Singles
    hidden: Singles
    hidden_bias: Singles
    readout: Singles
    constant: Singles


class Constants(NamedTuple):
    first_gain: Singles
    first_centre: Singles
    heights: Singles
    means: Singles
    query_scale: Singles
    unit_rate: Any
    mean: Any
    scale: Any


class Kinks(NamedTuple):
    """In order of place. The last place is infinite."""

    places: Singles
    units: Any
    bends: Singles  # the change of slope


@inline
def _add(array: Singles, at: int, vector: Any, lanes: Any) -> None:
    store(array, at, load(array, at, lanes) + vector)


@kernel
def _kinks(gain: Singles, centre: Singles) -> tuple[Kinks, Any]:
    """They come with the number of kinks below each of many equal buckets."""
    count = 3 * len(gain)
    places, bends = np.full(count + 1, np.inf, np.float32), np.empty(count, np.float32)
    units, firsts = np.empty(count, np.int64), np.empty(_BUCKETS, np.uint32)
    for index in range(count):  # by insertion, which numba compiles far sooner than a sort
        unit, side, at = index // 3, index % 3 - 1, index
        place = np.float32(centre[unit] + side / gain[unit])
        while at and places[at - 1] > place:
            places[at], units[at], bends[at] = places[at - 1], units[at - 1], bends[at - 1]
            at -= 1
        places[at], units[at], bends[at] = place, unit, gain[unit] * (1 if side else -2)
    piece = 0
    for bucket in range(_BUCKETS):
        while piece < count and _bucket(places[piece]) < bucket:
            piece += 1
        firsts[bucket] = piece
    return Kinks(places, units, bends), firsts


@inline
def _bucket(value: Any) -> Any:
    """Most inputs lie in [0, 1], which has half the buckets."""
    place = (value + np.float32(0.5)) * np.float32(_BUCKETS / 2)
    return np.uint32(min(place, np.float32(_BUCKETS - 1)) if place > 0 else _ZERO)


@kernel
def _tabulate(w: Weights, fixed: Constants, kinks: Kinks, token: Any) -> tuple[Singles, Singles]:
    """The embedding (channels, units, token), and each piece's slope and intercept."""
    (channels, rows, heads), size, count = w.values.shape, w.keys.shape[2], len(kinks.units)
    width = len(token)
    embedding = np.zeros((channels, rows, width), np.float32)
    table = np.empty((channels, count + 1, 2, width), np.float32)
    for c in range(channels):
        intercept = zeros(table, token)
        for row in range(rows):
            for h in range(heads):
                embedding[c, row, h] = fixed.heights[row] * w.values[c, row, h]
            for d in range(size):
                embedding[c, row, heads + d] = fixed.heights[row] * w.keys[c, row, d]
                embedding[c, row, heads + size + d] = fixed.heights[row] * w.features[c, row, d]
            intercept -= fixed.means[c, row] * load(embedding, (c * rows + row) * width, token)
        slope = load(embedding, (c * rows + rows - 1) * width, token)
        for piece in range(count + 1):
            store(table, (c * (count + 1) + piece) * 2 * width, slope)
            store(table, ((c * (count + 1) + piece) * 2 + 1) * width, intercept)
            if piece < count:
                unit = load(embedding, (c * rows + kinks.units[piece]) * width, token)
                slope += kinks.bends[piece] * unit
                intercept -= kinks.places[piece] * kinks.bends[piece] * unit
    return embedding, table


@kernel
def _tabulate_back(
    fixed: Constants, kinks: Kinks, centre: Singles, embedding: Singles, by_table: Singles,
    by: Weights, token: Any,
) -> None:  # fmt: skip
    (channels, rows, heads), size, count = by.values.shape, by.keys.shape[2], len(kinks.units)
    width = len(token)
    by_rows = np.empty((rows, width), np.float32)
    for c in range(channels):
        by_rows[:] = 0
        moment, mass = zeros(by_rows, token), zeros(by_rows, token)  # of the inputs beyond a kink
        for kink in range(count - 1, -2, -1):
            at = (c * (count + 1) + kink + 1) * 2 * width
            moment += load(by_table, at, token)
            mass += load(by_table, at + width, token)
            if kink >= 0:
                unit, bend = kinks.units[kink], kinks.bends[kink]
                _add(by_rows, unit * width, bend * (moment - kinks.places[kink] * mass), token)
                weight = bend * fixed.unit_rate * load(embedding, (c * rows + unit) * width, token)
                by.stretch[unit] += total(weight * (moment - centre[unit] * mass))
                by.shift[unit] -= total(weight * mass) / fixed.first_gain[unit]
        store(by_rows, (rows - 1) * width, moment)
        for row in range(rows):
            centred = load(by_rows, row * width, token) - fixed.means[c, row] * mass
            store(by_rows, row * width, fixed.heights[row] * centred)
            for h in range(heads):
                by.values[c, row, h] = by_rows[row, h]
            for d in range(size):
                by.keys[c, row, d] = by_rows[row, heads + d]
                by.features[c, row, d] = by_rows[row, heads + size + d]


@inline
def _attend(
    w: Weights, scales: Singles, tokens: Singles, first: int, scratch: tuple[Singles, ...],
    head: Any, extra: Any,
) -> Any:  # fmt: skip
    """The heads, on the window from token `first`. It fills `scratch`."""
    queries, shares, weights = scratch
    heads, width, window, size = len(head), len(head) + _EXTRA, len(weights), len(queries) // 2
    for d in range(2 * size):
        query = load(w.queries, (size * 2 * size + d) * heads, head)
        for e in range(size):
            feature = tokens[first + window // 2, heads + size + e]
            query += feature * load(w.queries, (e * 2 * size + d) * heads, head)
        store(queries, d * heads, scales[d, 0] * query)
    top, mass = zeros(tokens, extra) + _LOWEST, zeros(tokens, extra)
    for j in range(window):
        top = maximum(top, load(tokens, (first + j) * width + heads, extra))
    for j in range(window):
        share = exp(load(tokens, (first + j) * width + heads, extra) - top)
        store(shares, j * _EXTRA, share)
        mass += share
    mass, highest = reciprocal(mass), zeros(tokens, head) + _LOWEST
    for j in range(window):
        store(shares, j * _EXTRA, mass * load(shares, j * _EXTRA, extra))
    for j in range(window):
        score = load(w.logits, j * heads, head)
        for d in range(size):
            score += tokens[first + j, heads + d] * load(queries, d * heads, head)
            score += shares[j, d] * load(queries, (size + d) * heads, head)
        store(weights, j * heads, score)
        highest = maximum(highest, score)
    squares, mixed = zeros(tokens, head), zeros(tokens, head)
    for j in range(window):
        weight = exp(load(weights, j * heads, head) - highest)
        store(weights, j * heads, weight)
        squares += weight * weight
        mixed += weight * load(tokens, (first + j) * width, head)
    scale = reciprocal(sqrt(squares))
    return scale * mixed, scale


@inline
def _attend_back(
    w: Weights, scales: Singles, tokens: Singles, first: int, scratch: tuple[Singles, ...],
    mixed: Any, scale: Any, by_mixed: Any, by_tokens: Singles, by: Weights, head: Any,
) -> None:  # fmt: skip
    queries, shares, weights = scratch
    heads, width, window, size = len(head), len(head) + _EXTRA, len(weights), len(queries) // 2
    for j in range(window):
        weight = scale * load(weights, j * heads, head)
        by_score = weight * by_mixed * (load(tokens, (first + j) * width, head) - weight * mixed)
        _add(by_tokens, (first + j) * width, weight * by_mixed, head)
        _add(by.logits, j * heads, by_score, head)
        store(weights, j * heads, by_score)
    for d in range(size):
        on_key, on_share = load(queries, d * heads, head), load(queries, (size + d) * heads, head)
        by_on_key, by_on_share = zeros(tokens, head), zeros(tokens, head)
        for j in range(window):
            by_on_key += tokens[first + j, heads + d] * load(weights, j * heads, head)
            by_on_share += shares[j, d] * load(weights, j * heads, head)
        mean = total(by_on_share * on_share)
        for j in range(window):
            by_key = total(load(weights, j * heads, head) * (on_key + shares[j, d] * on_share))
            by_tokens[first + j, heads + d] += by_key - shares[j, d] * mean
        for part in range(d, 2 * size, size):
            by_query = scales[part, 0] * (by_on_key if part == d else by_on_share)
            _add(by.queries, (size * 2 * size + part) * heads, by_query, head)
            for e in range(size):
                own, at = (first + window // 2, heads + size + e), (e * 2 * size + part) * heads
                _add(by.queries, at, tokens[own] * by_query, head)
                by_tokens[own] += total(by_query * load(w.queries, at, head))


@inline
def _read_out(
    w: Weights, fixed: Constants, mixed: Singles, label: Any, share: Any, by: Weights, unit: Any
) -> Any:
    """The error of one output. `mixed` has the heads, and gets the gradient in their place."""
    width, direct = len(unit), np.float32(len(mixed) ** -0.5)
    gate, signal = load(w.hidden_bias, 0, unit), load(w.hidden_bias, width, unit)
    out = w.constant[0]
    for h in range(len(mixed)):
        gate += mixed[h] * load(w.hidden, 2 * h * width, unit)
        signal += mixed[h] * load(w.hidden, (2 * h + 1) * width, unit)
        out += direct * mixed[h]
    small, is_open = exp(_ZERO - absolute(gate)), positive(gate)
    sigmoid = (is_open + (_ONE - is_open) * small) * reciprocal(_ONE + small)
    gated, readout = gate * sigmoid * signal, load(w.readout, 0, unit)
    error = (out + total(gated * readout)) * fixed.scale + fixed.mean - label
    by_out = share * error * fixed.scale
    by_signal = by_out * readout * gate * sigmoid
    by_gate = by_out * readout * signal * sigmoid * (_ONE + gate * (_ONE - sigmoid))
    by.constant[0] += by_out
    _add(by.readout, 0, by_out * gated, unit)
    _add(by.hidden_bias, 0, by_gate, unit)
    _add(by.hidden_bias, width, by_signal, unit)
    for h in range(len(mixed)):
        _add(by.hidden, 2 * h * width, mixed[h] * by_gate, unit)
        _add(by.hidden, (2 * h + 1) * width, mixed[h] * by_signal, unit)
        through = by_gate * load(w.hidden, 2 * h * width, unit)
        through += by_signal * load(w.hidden, (2 * h + 1) * width, unit)
        mixed[h] = total(through) + direct * by_out
    return error


@kernel
def _gradient(
    x: Singles, y: Singles, rows: Any, w: Weights, fixed: Constants, by: Weights,
    head: Any, extra: Any, token: Any, unit: Any,
) -> float:  # fmt: skip
    """x is (n, length, channels). It adds to `by`, and returns the mean squared error."""
    gain, centre = np.empty_like(w.stretch), np.empty_like(w.shift)
    for k in range(len(gain)):
        gain[k] = fixed.first_gain[k] * np.exp(fixed.unit_rate * w.stretch[k])
        centre[k] = fixed.first_centre[k] + fixed.unit_rate * w.shift[k] / fixed.first_gain[k]
    kinks, firsts = _kinks(gain, centre)
    embedding, table = _tabulate(w, fixed, kinks, token)
    (length, channels), outputs, width, window = x.shape[1:], y.shape[1], len(token), len(w.logits)
    by_table, pieces = np.zeros_like(table), np.empty((length, channels), np.int64)
    tokens, by_tokens = np.empty((length, width), np.float32), np.empty((length, width), np.float32)
    shares, passed = np.empty((window, _EXTRA), np.float32), np.empty(len(head), np.float32)
    scratch = np.empty_like(w.queries[0]), shares, np.empty_like(w.logits)
    share, loss, places, scales = 2 / (len(rows) * outputs), 0.0, kinks.places, fixed.query_scale
    for row in rows.view(np.uint64):
        for j in range(length):
            for c in range(channels):
                piece = np.uint64(firsts[_bucket(x[row, j, c])])
                piece += np.uint64(x[row, j, c] > places[piece])  # which leaves the loop idle
                while x[row, j, c] > places[piece]:
                    piece += np.uint64(1)
                pieces[j, c] = (c * len(places) + np.int64(piece)) * 2 * width
        for j in range(length):
            sums = zeros(x, token)
            store(by_tokens, j * width, sums)
            for c in range(channels):
                at = pieces[j, c]
                sums += x[row, j, c] * load(table, at, token) + load(table, at + width, token)
            store(tokens, j * width, sums)
        for i in range(outputs):
            mixed, scale = _attend(w, scales, tokens, i, scratch, head, extra)
            store(passed, 0, mixed)
            loss += _read_out(w, fixed, passed, y[row, i], np.float32(share), by, unit) ** 2
            back = load(passed, 0, head)
            _attend_back(w, scales, tokens, i, scratch, mixed, scale, back, by_tokens, by, head)
        for j in range(length):
            by_token = load(by_tokens, j * width, token)
            for c in range(channels):
                at = pieces[j, c]
                _add(by_table, at, x[row, j, c] * by_token, token)
                _add(by_table, at + width, by_token, token)
    _tabulate_back(fixed, kinks, centre, embedding, by_table, by, token)
    return loss * share / 2


def fused_gradient(network: Any, x: Tensor, y: Tensor) -> Gradient:
    """It follows the network's weights as they change in place."""
    tensors = [getattr(network, name) for name in Weights._fields]
    weights = Weights(*(tensor.detach().numpy() for tensor in tensors))
    fixed = Constants(*(np.asarray(getattr(network, n), np.float32)[()] for n in Constants._fields))
    learned = [tensor.numel() * tensor.requires_grad for tensor in tensors]
    flat = torch.zeros(sum(learned))
    pairs = zip(flat.split(learned), tensors, strict=True)
    by = Weights(*((p.view(w.shape) if len(p) else torch.zeros(w.shape)).numpy() for p, w in pairs))
    sample, heads = (x.contiguous().numpy(), y.contiguous().numpy()), weights.logits.shape[1]
    lanes = [Length(count) for count in (heads, _EXTRA, heads + _EXTRA, weights.readout.size)]

    def gradient(rows: Tensor, out: Tensor) -> float:
        flat.zero_()
        loss = _gradient(*sample, rows.numpy(), weights, fixed, by, *lanes)
        out.copy_(flat)
        return loss

    return gradient
