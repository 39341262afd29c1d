"""Triton kernels for a stack of transformers. `fused.py` says how they make a pass.

A program works on a tile of rows, one for each token, of the model that its last index names. A
branch is a sum of parts: the heads of attention, or slices of the feed-forward layer's units.

- Forward, a program takes its tile through all the parts, and joins their sum to the stream.
- Backward, a program takes one part through many tiles. It recomputes what is inside the part,
  and keeps the part's weight gradients in registers. Each group of tiles has its own copy of the
  gradient, so nothing is added atomically, and a step repeats exactly.

Dropout hashes an entry's seed and place, so no mask is stored.
"""

from dataclasses import dataclass
from typing import TypeAlias

import triton
import triton.language as tl

Block: TypeAlias = tl.tensor
Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor
Span: TypeAlias = tl.tuple  # indices along an axis, and which of them are no padding


@dataclass(frozen=True)
class Sizes:
    """What a kernel is compiled for. A `_block` is a size padded to a power of two."""

    width: int
    width_block: int
    heads: int
    head_width: int
    head_block: int
    units: int
    vocabulary: int
    vocabulary_block: int
    prenorm: bool
    dropout: float
    bfloat16: bool
    tile: int = 0
    unit_block: int = 0


_kernel = triton.jit(do_not_specialize=["batch", "length", "site", "count"])


@triton.jit
def _dot(a: Block, b: Block, total: Block, c: tl.constexpr) -> Block:
    """a @ b, added to `total` unless that is None."""
    if c.bfloat16:
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    else:  # three TF32 products of the leading and trailing bits, which keep 21 of float32's 24
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total


@triton.jit
def _zeros(rows: tl.constexpr, columns: tl.constexpr) -> Block:
    return tl.zeros((rows, columns), tl.float32)


@triton.jit
def _span(part: Number, size: Number, stop: Number, block: tl.constexpr) -> Span:
    """Of `stop` indices that are cut into parts of `size`."""
    within = tl.arange(0, block)
    indices = part * size + within
    return indices, (within < size) & (indices < stop)


@triton.jit
def _columns(c: tl.constexpr) -> Span:
    columns = tl.arange(0, c.width_block)
    return columns, columns < c.width


@triton.jit
def _load(start: Pointer, rows: Span, columns: Span, stride: Number) -> Block:
    places = start + rows[0][:, None] * stride + columns[0][None, :]
    return tl.load(places, rows[1][:, None] & columns[1][None, :], 0.0)


@triton.jit
def _store(start: Pointer, rows: Span, columns: Span, stride: Number, values: Block) -> None:
    places = start + rows[0][:, None] * stride + columns[0][None, :]
    tl.store(places, values, rows[1][:, None] & columns[1][None, :])


@triton.jit
def _vector(start: Pointer, columns: Span) -> Block:
    return tl.load(start + columns[0], columns[1], 0.0)[None, :]


@triton.jit
def _store_sum(start: Pointer, columns: Span, values: Block) -> None:
    tl.store(start + columns[0], tl.sum(values, 0), columns[1])


@triton.jit
def _model() -> Number:
    return tl.program_id(2).to(tl.int64)


@triton.jit
def _slot(index: Number, count: Number) -> Number:
    """The place of one among the `count` that each model has."""
    return _model() * count + index


@triton.jit
def _mix(x: Block) -> Block:
    """Wellons's lowbias32."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _kept(
    seeds: Pointer, site: Number, rows: Block, length: Number, columns: Block, c: tl.constexpr
) -> Block:
    """Dropout's factors. `choice.hashed_masks` has the same formula in NumPy."""
    seed = tl.load(seeds + _model()) + rows // length
    place = (site * 256 + rows % length).to(tl.uint32)
    key = _mix(_mix(seed.to(tl.uint32)) + (seed >> 32).to(tl.uint32) + place * 0x9E3779B9)
    x = key[:, None] + (columns.to(tl.uint32) * 0x9E3779B9)[None, :]
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return tl.where(x >= int(c.dropout * 2**32), 1 / (1 - c.dropout), 0.0)


@triton.jit
def _standardise(x: Block, c: tl.constexpr) -> tl.tuple:
    centred = tl.where(_columns(c)[1][None, :], x - tl.sum(x, 1)[:, None] * (1 / c.width), 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) * (1 / c.width) + 1e-5)[:, None]
    return centred * scale, scale


@triton.jit
def _gelu(x: Block) -> tl.tuple:
    """And its slope. The normal law's tail is Abramowitz and Stegun's 26.2.17, within 7.5e-8."""
    density = 0.3989422804014327 * tl.exp2(-0.7213475204444817 * x * x)
    t = 1 / (1 + 0.2316419 * tl.abs(x))
    series = -0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))
    tail = density * t * (0.319381530 + t * series)
    below = tl.where(x < 0, tail, 1 - tail)
    return x * below, below + x * density


@triton.jit
def _head(
    x: Block, matrix: Pointer, bias: Pointer, which: tl.constexpr, head: Span, c: tl.constexpr
) -> tl.tuple:
    """A head's queries, keys or values, and the matrix that gives them."""
    rows = _load(matrix + which * c.width * c.width, head, _columns(c), c.width)
    return _dot(x, tl.trans(rows), None, c) + _vector(bias + which * c.width, head), rows


@triton.jit
def _pattern(q: Block, k: Block, length: Number, c: tl.constexpr) -> Block:
    """Over a tile of whole sequences, each of which sees only itself."""
    keys = tl.arange(0, c.tile)
    seen = (keys[None, :] <= keys[:, None]) & (keys[None, :] >= (keys - keys % length)[:, None])
    scores = _dot(q, tl.trans(k), None, c) * (1.4426950408889634 / c.head_width**0.5)
    scores = tl.where(seen, scores, float("-inf"))
    weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
    return weights * (1 / tl.sum(weights, 1))[:, None]


@triton.jit
def _pattern_kept(
    seeds: Pointer, site: Number, rows: Span, length: Number, head: Number,
    c: tl.constexpr,
) -> Block:  # fmt: skip
    return _kept(seeds, site, rows[0], length, head * 256 + tl.arange(0, c.tile) % length, c)


@triton.jit
def _store_stream(
    x: Block, weights: Pointer, gain: Number, shift: Number, summed: Pointer, normed: Pointer,
    rows: Span, c: tl.constexpr,
) -> None:  # fmt: skip
    columns = _columns(c)
    _store(summed, rows, columns, c.width, x)
    x = _standardise(x, c)[0] * _vector(weights + gain, columns) + _vector(weights + shift, columns)
    _store(normed, rows, columns, c.width, x)


@_kernel
def embed(
    weights: Pointer, stride: Number, table: Number, gain: Number, shift: Number,
    tokens: Pointer, sinusoids: Pointer, positions: Number, factor: Number,
    summed: Pointer, normed: Pointer, batch: Number, length: Number, c: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = _span(tl.program_id(0), c.tile, batch * length, c.tile), _columns(c)
    first = _model() * batch * length
    weights += _model() * stride
    chosen = tl.load(tokens + first + rows[0], rows[1], 0)
    x = factor * _load(weights + table, (chosen, rows[1]), columns, c.width)
    first *= c.width
    if c.prenorm:
        x += _load(weights + positions, (rows[0] % length, rows[1]), columns, c.width)
        _store_stream(x, weights, gain, shift, summed + first, normed + first, rows, c)
    else:
        x += _load(sinusoids, (rows[0] % length, rows[1]), columns, c.width)
        _store(normed + first, rows, columns, c.width, x)


@_kernel
def branch(
    weights: Pointer, stride: Number, into: Number, into_bias: Number, out: Number,
    out_bias: Number, gain: Number, shift: Number,
    inputs: Pointer, stream: Pointer, summed: Pointer, normed: Pointer,
    seeds: Pointer, site: Number, batch: Number, length: Number,
    attends: tl.constexpr, c: tl.constexpr,
) -> None:  # fmt: skip
    """`summed` is the stream plus the branch, and `normed` is its norm."""
    size = c.tile - c.tile % length if attends else c.tile
    rows, columns = _span(tl.program_id(0), size, batch * length, c.tile), _columns(c)
    first = _model() * batch * length * c.width
    weights += _model() * stride
    x = _load(inputs + first, rows, columns, c.width)
    y = _zeros(c.tile, c.width_block)
    if attends:
        for part in range(c.heads):
            head = _span(part, c.head_width, c.width, c.head_block)
            q = _head(x, weights + into, weights + into_bias, 0, head, c)[0]
            k = _head(x, weights + into, weights + into_bias, 1, head, c)[0]
            v = _head(x, weights + into, weights + into_bias, 2, head, c)[0]
            pattern = _pattern(q, k, length, c)
            if c.dropout > 0:
                pattern *= _pattern_kept(seeds, site, rows, length, part, c)
            down = _load(weights + out, columns, head, c.width)
            y = _dot(_dot(pattern, v, None, c), tl.trans(down), y, c)
    else:
        for part in range(tl.cdiv(c.units, c.unit_block)):
            units = _span(part, c.unit_block, c.units, c.unit_block)
            up = _load(weights + into, units, columns, c.width)
            hidden = _gelu(_dot(x, tl.trans(up), None, c) + _vector(weights + into_bias, units))[0]
            if c.dropout > 0:
                hidden *= _kept(seeds, site, rows[0], length, units[0], c)
            y = _dot(hidden, tl.trans(_load(weights + out, columns, units, c.units)), y, c)
    y += _vector(weights + out_bias, columns)
    if c.dropout > 0:
        y *= _kept(seeds, site + 1, rows[0], length, columns[0], c)
    y += _load(stream + first, rows, columns, c.width)
    _store_stream(y, weights, gain, shift, summed + first, normed + first, rows, c)


@_kernel
def head_and_loss(
    weights: Pointer, gradients: Pointer, stride: Number, matrix: Number, bias: Number,
    inputs: Pointer, targets: Pointer, losses: Pointer, d_inputs: Pointer,
    batch: Number, length: Number, c: tl.constexpr,
) -> None:  # fmt: skip
    """A negative target is not scored. Each group of tiles gives its summed loss."""
    group, groups, columns = tl.program_id(1), tl.num_programs(1), _columns(c)
    tokens = _span(0, c.vocabulary, c.vocabulary, c.vocabulary_block)
    first = _model() * batch * length
    weights += _model() * stride
    offsets = tl.where(tokens[1][None, :], _vector(weights + bias, tokens), float("-inf"))
    d_head = _zeros(c.vocabulary_block, c.width_block)
    d_bias, loss = tl.sum(_zeros(1, c.vocabulary_block), 0), tl.sum(_zeros(1, c.tile), 0)
    for tile in range(group, tl.cdiv(batch * length, c.tile), groups):
        rows = _span(tile, c.tile, batch * length, c.tile)
        x = _load(inputs + first * c.width, rows, columns, c.width)
        wanted = tl.load(targets + first + rows[0], rows[1], -1)
        is_target = tokens[0][None, :] == wanted[:, None]
        # Outside the loop, all its split and turned forms would fill shared memory at once.
        head = _load(weights + matrix, tokens, columns, c.width)
        logits = _dot(x, tl.trans(head), None, c) + offsets
        logits -= tl.max(logits, 1)[:, None]
        powers = tl.exp(logits)
        total = tl.sum(powers, 1)
        surprise = tl.log(total) - tl.sum(tl.where(is_target, logits, 0.0), 1)
        loss += tl.where(wanted >= 0, surprise, 0.0)
        chances = powers * tl.where(wanted >= 0, 1 / total, 0.0)[:, None]
        d_logits = chances - is_target.to(tl.float32)
        d_head = _dot(tl.trans(d_logits), x, d_head, c)
        d_bias += tl.sum(d_logits, 0)
        _store(d_inputs + first * c.width, rows, columns, c.width, _dot(d_logits, head, None, c))
    tl.store(losses + _slot(group, groups), tl.sum(loss))
    gradients += _slot(group, groups) * stride
    _store(gradients + matrix, tokens, columns, c.width, d_head)
    tl.store(gradients + bias + tokens[0], d_bias, tokens[1])


@_kernel
def join_backward(
    weights: Pointer, stride: Number, gain: Number, summed: Pointer,
    d_parts: Pointer, d_stream: Pointer, d_branch: Pointer, d_vectors: Pointer,
    seeds: Pointer, site: Number, batch: Number, length: Number,
    parts: tl.constexpr, norms: tl.constexpr, c: tl.constexpr,
) -> None:  # fmt: skip
    """Takes `d_stream` back through a norm, with the gradients from the parts that read it.

    Each tile gives three `d_vectors`: of the norm's gain and shift, and of the branch's last bias.
    """
    rows, columns = _span(tl.program_id(0), c.tile, batch * length, c.tile), _columns(c)
    size = batch * length * c.width
    d_stream += _model() * size
    d_vectors += _slot(tl.program_id(0), tl.num_programs(0)) * 3 * c.width
    passed = _load(d_stream, rows, columns, c.width)
    d_x = tl.zeros_like(passed) if c.prenorm else passed
    for part in tl.static_range(parts):
        d_x += _load(d_parts + _slot(part, parts) * size, rows, columns, c.width)
    if norms:
        x, scale = _standardise(_load(summed + _model() * size, rows, columns, c.width), c)
        _store_sum(d_vectors, columns, d_x * x)
        _store_sum(d_vectors + c.width, columns, d_x)
        d_x *= _vector(weights + _model() * stride + gain, columns)
        along = tl.sum(d_x, 1)[:, None] + x * tl.sum(d_x * x, 1)[:, None]
        d_x = scale * (d_x - along * (1 / c.width))
    if c.prenorm:
        d_x += passed
    _store(d_stream, rows, columns, c.width, d_x)
    if c.dropout > 0:
        d_x *= _kept(seeds, site, rows[0], length, columns[0], c)
    _store(d_branch + _model() * size, rows, columns, c.width, d_x)
    _store_sum(d_vectors + 2 * c.width, columns, d_x)


@_kernel
def feed_forward_backward(
    weights: Pointer, gradients: Pointer, stride: Number, into: Number, into_bias: Number,
    out: Number, inputs: Pointer, d_branch: Pointer, d_parts: Pointer,
    seeds: Pointer, site: Number, batch: Number, length: Number, c: tl.constexpr,
) -> None:  # fmt: skip
    part, group, groups = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    units, columns = _span(part, c.unit_block, c.units, c.unit_block), _columns(c)
    size = batch * length * c.width
    weights += _model() * stride
    up = _load(weights + into, units, columns, c.width)
    down = _load(weights + out, columns, units, c.units)
    bias = _vector(weights + into_bias, units)
    d_up = _zeros(c.width_block, c.unit_block)
    d_down, d_bias = tl.zeros_like(d_up), tl.sum(_zeros(1, c.unit_block), 0)
    for tile in range(group, tl.cdiv(batch * length, c.tile), groups):
        rows = _span(tile, c.tile, batch * length, c.tile)
        x = _load(inputs + _model() * size, rows, columns, c.width)
        d_y = _load(d_branch + _model() * size, rows, columns, c.width)
        hidden, slope = _gelu(_dot(x, tl.trans(up), None, c) + bias)
        if c.dropout > 0:
            kept = _kept(seeds, site, rows[0], length, units[0], c)
            hidden, slope = hidden * kept, slope * kept
        d_down = _dot(tl.trans(d_y), hidden, d_down, c)
        d_hidden = _dot(d_y, down, None, c) * slope
        d_up = _dot(tl.trans(x), d_hidden, d_up, c)
        d_bias += tl.sum(d_hidden, 0)
        d_x = _dot(d_hidden, up, None, c)
        _store(d_parts + _slot(part, tl.num_programs(0)) * size, rows, columns, c.width, d_x)
    gradients += _slot(group, groups) * stride
    _store(gradients + into, units, columns, c.width, tl.trans(d_up))
    _store(gradients + out, columns, units, c.units, d_down)
    tl.store(gradients + into_bias + units[0], d_bias, units[1])


@_kernel
def attention_backward(
    weights: Pointer, gradients: Pointer, stride: Number, into: Number, into_bias: Number,
    out: Number, inputs: Pointer, d_branch: Pointer, d_parts: Pointer,
    seeds: Pointer, site: Number, batch: Number, length: Number, c: tl.constexpr,
) -> None:  # fmt: skip
    part, group, groups = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    head, columns = _span(part, c.head_width, c.width, c.head_block), _columns(c)
    size, tile_rows = batch * length * c.width, c.tile - c.tile % length
    weights += _model() * stride
    down = _load(weights + out, columns, head, c.width)
    d_down = _zeros(c.width_block, c.head_block)
    d_to_q, d_to_k, d_to_v = d_down, d_down, d_down
    all_d_q = _zeros(c.tile, c.head_block)
    all_d_k, all_d_v = all_d_q, all_d_q
    for tile in range(group, tl.cdiv(batch * length, tile_rows), groups):
        rows = _span(tile, tile_rows, batch * length, c.tile)
        x = _load(inputs + _model() * size, rows, columns, c.width)
        d_y = _load(d_branch + _model() * size, rows, columns, c.width)
        q, to_q = _head(x, weights + into, weights + into_bias, 0, head, c)
        k, to_k = _head(x, weights + into, weights + into_bias, 1, head, c)
        v, to_v = _head(x, weights + into, weights + into_bias, 2, head, c)
        pattern = _pattern(q, k, length, c)
        mixing = pattern
        if c.dropout > 0:
            mixing *= _pattern_kept(seeds, site, rows, length, part, c)
        d_down = _dot(tl.trans(d_y), _dot(mixing, v, None, c), d_down, c)
        d_z = _dot(d_y, down, None, c)
        d_v = _dot(tl.trans(mixing), d_z, None, c)
        d_scores = mixing * _dot(d_z, tl.trans(v), None, c)
        d_scores = (d_scores - pattern * tl.sum(d_scores, 1)[:, None]) * (1 / c.head_width**0.5)
        d_q, d_k = _dot(d_scores, k, None, c), _dot(tl.trans(d_scores), q, None, c)
        all_d_q, all_d_k, all_d_v = all_d_q + d_q, all_d_k + d_k, all_d_v + d_v
        d_to_q = _dot(tl.trans(x), d_q, d_to_q, c)
        d_to_k = _dot(tl.trans(x), d_k, d_to_k, c)
        d_to_v = _dot(tl.trans(x), d_v, d_to_v, c)
        d_x = _dot(d_q, to_q, _dot(d_k, to_k, _dot(d_v, to_v, None, c), c), c)
        _store(d_parts + _slot(part, c.heads) * size, rows, columns, c.width, d_x)
    gradients += _slot(group, groups) * stride
    _store(gradients + out, columns, head, c.width, d_down)
    matrices, biases = (d_to_q, d_to_k, d_to_v), (all_d_q, all_d_k, all_d_v)
    for which in tl.static_range(3):
        matrix = gradients + into + which * c.width * c.width
        _store(matrix, head, columns, c.width, tl.trans(matrices[which]))
        _store_sum(gradients + into_bias + which * c.width, head, biases[which])


@_kernel
def table_backward(
    gradients: Pointer, stride: Number, table: Number, count: Number, factor: Number,
    chosen: Pointer, d_stream: Pointer, batch: Number, length: Number, c: tl.constexpr,
) -> None:  # fmt: skip
    """Of a table of `count` vectors, of which each row has `chosen` one."""
    group, groups, columns = tl.program_id(1), tl.num_programs(1), _columns(c)
    entries = _span(tl.program_id(0), c.unit_block, count, c.unit_block)
    first = _model() * batch * length
    d_table = _zeros(c.unit_block, c.width_block)
    for tile in range(group, tl.cdiv(batch * length, c.tile), groups):
        rows = _span(tile, c.tile, batch * length, c.tile)
        is_chosen = entries[0][:, None] == tl.load(chosen + first + rows[0], rows[1], -1)[None, :]
        d_x = _load(d_stream + first * c.width, rows, columns, c.width)
        d_table = _dot(is_chosen.to(tl.float32), d_x, d_table, c)
    gradients += _slot(group, groups) * stride
    _store(gradients + table, entries, columns, c.width, factor * d_table)
