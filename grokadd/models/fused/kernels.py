"""Everything between the matrix products, one pass over memory each.

Arrays are C-contiguous float32, a row for each token. A name that starts with `d_` is a gradient;
those of parameters are added to. Dropout stores no mask: it is a hash of the row's key, the site
and the column, so it is the same however the batch is divided among threads or ranks.
`piece`, `span` and `group` are vector lengths; a kernel is compiled again for each value of them.

Kernels allocate nothing and call no NumPy function, which would multiply their compilation time.
"""

import math

import numpy as np
import torch
from numpy import float32, int32, uint32
from numpy.typing import NDArray

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import (
    Length,
    absolute,
    element,
    exp,
    load,
    maximum,
    positive,
    reciprocal,
    repeat,
    run_totals,
    store,
    total,
    zeros,
)

Array32 = NDArray[float32]
Indices = NDArray[int32]
Keys = NDArray[uint32]

ZERO, HALF, ONE = float32(0), float32(0.5), float32(1)
NORM_EPSILON = float32(1e-5)
_LOWEST = float32(-np.inf)
# Abramowitz and Stegun 7.1.26, halved: the normal tail to 1e-7.
_TAIL = tuple(
    float32(c / 2) for c in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
)
_TAIL_SCALE = float32(0.3275911 / np.sqrt(2))
_DENSITY = float32(1 / np.sqrt(2 * np.pi))


@inline
def _mix(key: uint32) -> uint32:
    """Wellons's lowbias32 integer hash."""
    key = uint32((key ^ (key >> uint32(16))) * uint32(0x7FEB352D))
    key = uint32((key ^ (key >> uint32(15))) * uint32(0x846CA68B))
    return uint32(key ^ (key >> uint32(16)))


@inline
def _keep(key: uint32, column: int, rate: float32) -> float32:
    """The dropout factor: 0 with probability `rate`, else 1/(1 − rate)."""
    dropped = _mix(uint32(key + uint32(column))) < uint32(rate * float32(2**32))
    return ZERO if dropped else ONE / (ONE - rate)


def dropout_keys(seed: int, site: int, sequence: Indices, position: Indices) -> Keys:
    keys = np.empty(len(position), uint32)
    _fill_keys(seed, site, sequence, position, keys)
    return keys


@kernel
def _fill_keys(seed: int, site: int, sequence: Indices, position: Indices, keys: Keys) -> None:
    base = _mix(uint32(_mix(uint32(seed)) + site))
    for i in range(len(keys)):
        # Each further run of 32 positions gets a base of its own; _mix(0) is 0.
        run_base = uint32(base + _mix(uint32(position[i] // 32)))
        keys[i] = _mix(uint32(run_base ^ _mix(uint32(sequence[i] * 32 + position[i] % 32))))


@kernel
def embed(
    table: Array32, places: Array32, token: Indices, position: Indices, out: Array32, piece: Length
) -> None:
    width = out.shape[1]
    for i in range(len(out)):
        for j in range(0, width, len(piece)):
            row = load(table, element(token, i) * width + j, piece)
            store(out, i * width + j, row + load(places, element(position, i) * width + j, piece))


@kernel
def scatter_add(d_out: Array32, index: Indices, d_table: Array32, piece: Length) -> None:
    width = d_out.shape[1]
    for i in range(len(d_out)):
        for j in range(0, width, len(piece)):
            at = index[i] * width + j
            store(d_table, at, load(d_table, at, piece) + load(d_out, i * width + j, piece))


@kernel
def add_residual(branch: Array32, stream: Array32, keys: Keys, rate: float32) -> None:
    """branch ← stream + dropout(branch)."""
    for i in range(len(branch)):
        key = keys[i]
        for j in range(branch.shape[1]):
            branch[i, j] = stream[i, j] + branch[i, j] * _keep(key, j, rate)


@kernel
def drop(x: Array32, keys: Keys, rate: float32, out: Array32) -> None:
    for i in range(len(x)):
        key = keys[i]
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] * _keep(key, j, rate)


@kernel
def drop_both(x: Array32, y: Array32, keys: Keys, rate: float32) -> None:
    """In place, with one mask."""
    for i in range(len(x)):
        key = keys[i]
        for j in range(x.shape[1]):
            factor = _keep(key, j, rate)
            x[i, j] *= factor
            y[i, j] *= factor


@kernel
def fill_mask(out: Array32, keys: Keys, rate: float32) -> None:
    for i in range(len(out)):
        key = keys[i]
        for j in range(out.shape[1]):
            out[i, j] = _keep(key, j, rate)


def add_rows(d_out: Array32, d_bias: Array32) -> None:
    d_bias += torch.from_numpy(d_out).sum(dim=0).numpy()


def add_bias(x: Array32, bias: Array32) -> None:
    x += bias


@kernel
def norm(
    x: Array32, gain: Array32, shift: Array32, out: Array32, stats: Array32, piece: Length
) -> None:
    """LayerNorm, piece by piece; `stats` keeps each row's mean and inverse deviation."""
    width, size = x.shape[1], len(piece)
    inverse_width = ONE / float32(width)
    for i in range(len(x)):
        start, mean, squares = i * width, ZERO, ZERO
        for j in range(0, width, size):
            mean += total(load(x, start + j, piece))
        mean *= inverse_width
        for j in range(0, width, size):
            centred = load(x, start + j, piece) - mean
            squares += total(centred * centred)
        scale = ONE / math.sqrt(squares * inverse_width + NORM_EPSILON)
        stats[i, 0], stats[i, 1] = mean, scale
        for j in range(0, width, size):
            unit = (load(x, start + j, piece) - mean) * scale
            store(out, start + j, unit * load(gain, j, piece) + load(shift, j, piece))


@kernel
def norm_backward(
    d_out: Array32, x: Array32, stats: Array32, gain: Array32, d_gain: Array32, d_shift: Array32,
    piece: Length,
) -> None:  # fmt: skip
    """Turns `d_out` into the gradient of `x`, in place."""
    width, size = x.shape[1], len(piece)
    inverse_width = ONE / float32(width)
    for i in range(len(d_out)):
        start, mean, scale = i * width, stats[i, 0], stats[i, 1]
        d_sum, d_along_unit = ZERO, ZERO
        for j in range(0, width, size):
            unit = (load(x, start + j, piece) - mean) * scale
            d = load(d_out, start + j, piece)
            store(d_gain, j, load(d_gain, j, piece) + d * unit)
            store(d_shift, j, load(d_shift, j, piece) + d)
            d = d * load(gain, j, piece)
            d_sum += total(d)
            d_along_unit += total(d * unit)
            store(d_out, start + j, d)
        for j in range(0, width, size):
            unit = (load(x, start + j, piece) - mean) * scale
            d = load(d_out, start + j, piece) - d_sum * inverse_width
            store(d_out, start + j, (d - unit * (d_along_unit * inverse_width)) * scale)


@kernel
def gelu(x: Array32, slope: Array32, piece: Length) -> None:
    """x ← x·Φ(x), keeping the derivative in `slope`."""
    c = _TAIL
    for at in range(0, x.size, len(piece)):
        value = load(x, at, piece)
        bell = exp(value * value * -HALF)
        t = reciprocal(absolute(value) * _TAIL_SCALE + ONE)
        tail = ((((t * c[0] + c[1]) * t + c[2]) * t + c[3]) * t + c[4]) * t * bell
        below = absolute(positive(value) - tail)
        store(x, at, value * below)
        store(slope, at, below + value * bell * _DENSITY)


@kernel
def attend(
    qkv: Array32, paths: Indices, sequence: Indices, position: Indices, keep: Array32,
    weights: Array32, out: Array32, span: Length, group: Length,
) -> None:  # fmt: skip
    """Causal attention for the first `len(out)` rows, a `group` of heads at a time.

    A group covers `span` columns. `weights` is (rows, length · heads), and so is `keep`, the
    dropout factors, unless it is empty.
    """
    width, head_width = out.shape[1], len(span) // len(group)
    heads, scale = width // head_width, ONE / math.sqrt(float32(head_width))
    for i in range(len(out)):
        path, seen = sequence[i] * paths.shape[1], position[i] + 1
        for column in range(0, width, len(span)):
            first = i * weights.shape[1] + column // head_width
            query = load(qkv, 3 * width * i + column, span) * scale
            top = zeros(qkv, group) + _LOWEST
            for p in range(seen):
                key = load(qkv, (3 * element(paths, path + p) + 1) * width + column, span)
                score = run_totals(query * key, group)
                store(weights, first + p * heads, score)
                top = maximum(top, score)
            mass = zeros(qkv, group)
            for p in range(seen):
                weight = exp(load(weights, first + p * heads, group) - top)
                store(weights, first + p * heads, weight)
                mass = mass + weight
            mixed, inverse = zeros(qkv, span), reciprocal(mass)
            for p in range(seen):
                weight = load(weights, first + p * heads, group) * inverse
                store(weights, first + p * heads, weight)
                if len(keep):
                    weight = weight * load(keep, first + p * heads, group)
                value = load(qkv, (3 * element(paths, path + p) + 2) * width + column, span)
                mixed = mixed + repeat(weight, span) * value
            store(out, width * i + column, mixed)


@kernel
def attend_backward(
    qkv: Array32, paths: Indices, sequence: Indices, position: Indices, keep: Array32,
    weights: Array32, out: Array32, d_out: Array32, d_qkv: Array32, span: Length, group: Length,
) -> None:  # fmt: skip
    for at in range(0, d_qkv.size, len(span)):
        store(d_qkv, at, zeros(qkv, span))
    width, head_width = out.shape[1], len(span) // len(group)
    heads, scale = width // head_width, ONE / math.sqrt(float32(head_width))
    for i in range(len(out)):
        path, seen = sequence[i] * paths.shape[1], position[i] + 1
        for column in range(0, width, len(span)):
            first = i * weights.shape[1] + column // head_width
            query = load(qkv, 3 * width * i + column, span)
            d_mixed = load(d_out, width * i + column, span)
            mean = run_totals(d_mixed * load(out, width * i + column, span), group)
            d_query = zeros(qkv, span)
            for p in range(seen):
                key_at = (3 * element(paths, path + p) + 1) * width + column
                value_at = key_at + width
                weight = kept = load(weights, first + p * heads, group)
                if len(keep):
                    kept = weight * load(keep, first + p * heads, group)
                d_kept = run_totals(d_mixed * load(qkv, value_at, span), group)
                d_score = repeat((kept * d_kept - weight * mean) * scale, span)
                d_query = d_query + d_score * load(qkv, key_at, span)
                store(d_qkv, key_at, load(d_qkv, key_at, span) + d_score * query)
                store(d_qkv, value_at, load(d_qkv, value_at, span) + repeat(kept, span) * d_mixed)
            store(d_qkv, 3 * width * i + column, d_query)


def cross_entropy(logits: Array32, targets: Indices, losses: Array32) -> None:
    """Write each row's loss, and turn its logits into their gradient."""
    scores, true = torch.from_numpy(logits), (np.arange(len(logits)), targets)
    log_chances = scores.log_softmax(dim=1)
    np.negative(log_chances.numpy()[true], out=losses)
    torch.exp(log_chances, out=scores)
    logits[true] -= ONE
