"""Everything between the matrix products, one pass over memory each.

Arrays are C-contiguous float32, a row for each token. A name that starts with `d_` is a gradient;
those of parameters are added to. Dropout stores no mask: it is a hash of the row's key, the site
and the column, so it is the same however the batch is divided among threads or ranks.
`piece` and `head` are vector lengths, and a kernel is compiled again for each value of them.
"""

import numpy as np
from numpy import float32, int32, uint32
from numpy.typing import NDArray

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import Lanes, load, store, total, zeros

Array32 = NDArray[float32]
Indices = NDArray[int32]
Keys = NDArray[uint32]

ZERO, HALF, ONE = float32(0), float32(0.5), float32(1)
NORM_EPSILON = float32(1e-5)
_TAYLOR = tuple(float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))
# Abramowitz and Stegun 7.1.26, halved: the normal tail to 1e-7.
_TAIL = tuple(
    float32(c / 2) for c in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
)
_TAIL_SCALE = float32(0.3275911 / np.sqrt(2))
_DENSITY = float32(1 / np.sqrt(2 * np.pi))


@inline
def _exp(x: float32) -> float32:
    """exp(x) for x ≤ 0, in arithmetic that vectorises where a call to libm would not."""
    x = float32(-80) if x < float32(-80) else x
    power = np.floor(x * float32(1.4426950409) + HALF)
    rest = x - power * float32(0.6931471806)
    c = _TAYLOR
    series = ((c[0] * rest + c[1]) * rest + c[2]) * rest + c[3]
    series = ((series * rest + c[4]) * rest + c[5]) * rest + c[6]
    return series * int32((int32(power) + 127) << 23).view(float32)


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


@kernel
def dropout_keys(seed: int, site: int, sequence: Indices, position: Indices) -> Keys:
    keys = np.empty(len(position), uint32)
    base = _mix(uint32(_mix(uint32(seed)) + site))
    for i in range(len(keys)):
        # Each further run of 32 positions gets a base of its own; _mix(0) is 0.
        run_base = uint32(base + _mix(uint32(position[i] // 32)))
        keys[i] = _mix(uint32(run_base ^ _mix(uint32(sequence[i] * 32 + position[i] % 32))))
    return keys


@kernel
def embed(table: Array32, places: Array32, token: Indices, position: Indices, out: Array32) -> None:
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = table[token[i], j] + places[position[i], j]


@kernel
def scatter_add(d_out: Array32, index: Indices, d_table: Array32) -> None:
    for i in range(len(d_out)):
        row = index[i]
        for j in range(d_out.shape[1]):
            d_table[row, j] += d_out[i, j]


@kernel
def add_residual(
    branch: Array32, bias: Array32, stream: Array32, keys: Keys, rate: float32
) -> None:
    """branch ← stream + dropout(branch + bias)."""
    for i in range(len(branch)):
        if rate > 0:
            key = keys[i]
            for j in range(len(bias)):
                branch[i, j] = stream[i, j] + (branch[i, j] + bias[j]) * _keep(key, j, rate)
        else:
            for j in range(len(bias)):
                branch[i, j] += stream[i, j] + bias[j]


@kernel
def drop(x: Array32, keys: Keys, rate: float32, out: Array32) -> None:
    for i in range(len(x)):
        key = keys[i]
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] * _keep(key, j, rate)


@kernel
def add_rows(d_out: Array32, d_bias: Array32) -> None:
    for i in range(len(d_out)):
        for j in range(len(d_bias)):
            d_bias[j] += d_out[i, j]


@kernel
def add_bias(x: Array32, bias: Array32) -> None:
    for i in range(len(x)):
        for j in range(len(bias)):
            x[i, j] += bias[j]


@kernel
def norm(
    x: Array32, gain: Array32, shift: Array32, out: Array32, stats: Array32, piece: Lanes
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
        scale = ONE / np.sqrt(squares * inverse_width + NORM_EPSILON)
        stats[i, 0], stats[i, 1] = mean, scale
        for j in range(0, width, size):
            unit = (load(x, start + j, piece) - mean) * scale
            store(out, start + j, unit * load(gain, j, piece) + load(shift, j, piece))


@kernel
def norm_backward(
    d_out: Array32, x: Array32, stats: Array32, gain: Array32, d_gain: Array32, d_shift: Array32,
    piece: Lanes,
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
            d *= load(gain, j, piece)
            d_sum += total(d)
            d_along_unit += total(d * unit)
            store(d_out, start + j, d)
        for j in range(0, width, size):
            unit = (load(x, start + j, piece) - mean) * scale
            d = load(d_out, start + j, piece) - d_sum * inverse_width
            store(d_out, start + j, (d - unit * (d_along_unit * inverse_width)) * scale)


@inline
def _gelu(x: float32) -> tuple[float32, float32]:
    """x·Φ(x) and its derivative."""
    bell = _exp(-HALF * x * x)
    t = ONE / (ONE + _TAIL_SCALE * abs(x))
    c = _TAIL
    tail = ((((c[0] * t + c[1]) * t + c[2]) * t + c[3]) * t + c[4]) * t * bell
    below = ONE - tail if x > ZERO else tail
    return x * below, below + x * bell * _DENSITY


@kernel
def gelu(x: Array32, bias: Array32, keys: Keys, rate: float32, slope: Array32) -> None:
    """x ← dropout(gelu(x + bias)), keeping the derivative in `slope`."""
    for i in range(len(x)):
        if rate > 0:
            key = keys[i]
            for j in range(len(bias)):
                value, derivative = _gelu(x[i, j] + bias[j])
                keep = _keep(key, j, rate)
                x[i, j], slope[i, j] = value * keep, derivative * keep
        else:
            for j in range(len(bias)):
                x[i, j], slope[i, j] = _gelu(x[i, j] + bias[j])


@kernel
def attend(
    qkv: Array32, paths: Indices, sequence: Indices, position: Indices, keys: Keys, rate: float32,
    weights: Array32, out: Array32, head: Lanes,
) -> None:  # fmt: skip
    """Causal attention for the first `len(out)` rows. `weights` is (rows, length · heads)."""
    size, width = len(head), out.shape[1]
    heads, scale = width // size, ONE / np.sqrt(float32(size))
    weights[:] = ZERO
    for i in range(len(out)):
        s = sequence[i]
        for h in range(heads):
            query = load(qkv, 3 * width * i + h * size, head) * scale
            top = float32(-np.inf)
            for p in range(position[i] + 1):
                score = total(query * load(qkv, (3 * paths[s, p] + 1) * width + h * size, head))
                weights[i, p * heads + h] = score
                top = max(top, score)
            for p in range(position[i] + 1):
                weights[i, p * heads + h] -= top
    flat = weights.reshape(-1)  # one long loop, so that exp vectorises
    for j in range(len(flat)):
        flat[j] = _exp(flat[j])
    for i in range(len(out)):
        s = sequence[i]
        for h in range(heads):
            mass = ZERO
            for p in range(position[i] + 1):
                mass += weights[i, p * heads + h]
            mixed, inverse = zeros(qkv, head), ONE / mass
            for p in range(position[i] + 1):
                weight = weights[i, p * heads + h] * inverse
                weights[i, p * heads + h] = weight
                if rate > 0:
                    weight *= _keep(keys[i], p * heads + h, rate)
                mixed += weight * load(qkv, (3 * paths[s, p] + 2) * width + h * size, head)
            store(out, width * i + h * size, mixed)


@kernel
def attend_backward(
    qkv: Array32, paths: Indices, sequence: Indices, position: Indices, keys: Keys, rate: float32,
    weights: Array32, out: Array32, d_out: Array32, d_qkv: Array32, head: Lanes,
) -> None:  # fmt: skip
    size, width = len(head), out.shape[1]
    heads, scale = width // size, ONE / np.sqrt(float32(size))
    d_qkv[:] = ZERO
    for i in range(len(out)):
        s = sequence[i]
        for h in range(heads):
            query = load(qkv, 3 * width * i + h * size, head)
            d_mixed = load(d_out, width * i + h * size, head)
            mean = total(d_mixed * load(out, width * i + h * size, head))
            d_query = zeros(qkv, head)
            for p in range(position[i] + 1):
                key_at = (3 * paths[s, p] + 1) * width + h * size
                value_at = key_at + width
                weight = weights[i, p * heads + h]
                keep = _keep(keys[i], p * heads + h, rate) if rate > 0 else ONE
                d_weight = keep * total(d_mixed * load(qkv, value_at, head))
                d_score = weight * (d_weight - mean) * scale
                d_query += d_score * load(qkv, key_at, head)
                store(d_qkv, key_at, load(d_qkv, key_at, head) + d_score * query)
                store(d_qkv, value_at, load(d_qkv, value_at, head) + weight * keep * d_mixed)
            store(d_qkv, 3 * width * i + h * size, d_query)


@kernel
def cross_entropy(logits: Array32, targets: Indices, losses: Array32) -> None:
    """Write each row's loss, and turn its logits into their gradient."""
    for i in range(len(logits)):
        top = logits[i, 0]
        for j in range(logits.shape[1]):
            top = max(top, logits[i, j])
        margin, mass = top - logits[i, targets[i]], ZERO
        for j in range(logits.shape[1]):
            logits[i, j] = _exp(logits[i, j] - top)
            mass += logits[i, j]
        for j in range(logits.shape[1]):
            logits[i, j] /= mass
        logits[i, targets[i]] -= ONE
        losses[i] = margin + np.log(mass)
