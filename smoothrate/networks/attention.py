"""Attention over a window of 2U+1 tokens, at a cost linear in the sequence's length.

Queries are (…, length − 2U, size), keys and values (…, length, size): query i sees tokens
i..i + 2U. Nothing is padded, and scores are not scaled.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.jit import kernel
from smoothrate._runkit.simd import Lanes, lanes, load, store, total, zeros
from smoothrate._runkit.threads import over_ranges

Array = NDArray[np.floating]

_MAX_LANES = 256
_PAIRS_PER_PIECE = 100_000  # query-key pairs: about a millisecond


def plain_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The reference, and the path on a GPU."""
    window = keys.shape[-2] - queries.shape[-2] + 1
    weights = (queries.unsqueeze(-1) * keys.unfold(-2, window, 1)).sum(-2).softmax(-1)
    return (weights.unsqueeze(-2) * values.unfold(-2, window, 1)).sum(-1)


def windowed_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    *batch, count, size = queries.shape
    if not (
        keys.shape[:-1] == values.shape[:-1] == (*batch, keys.shape[-2])
        and (keys.shape[-1], keys.dtype, values.dtype) == (size, queries.dtype, queries.dtype)
        and 1 <= count <= keys.shape[-2]
    ):
        shapes = ", ".join(str(tuple(part.shape)) for part in (queries, keys, values))
        raise InputError(f"attention cannot take shapes {shapes}; give x a whole window of tokens")
    fused = queries.is_cpu and queries.dtype in (torch.float32, torch.float64)
    # A kernel is compiled for each size, and gains nothing on a single query.
    if not fused or queries.shape[-2] == 1 or max(keys.shape[-1], values.shape[-1]) > _MAX_LANES:
        return plain_attention(queries, keys, values)
    flat = (part.reshape(-1, *part.shape[-2:]).contiguous() for part in (queries, keys, values))
    return _Fused.apply(*flat).view(*queries.shape[:-1], values.shape[-1])


def _launch(work: Any, *tensors: Tensor, widths: tuple[Tensor, ...]) -> None:
    """Run a kernel over sequences. The first tensor is (sequences, queries, window)."""
    arrays = (tensor.detach().numpy() for tensor in tensors)
    sizes = (lanes(tensor.shape[-1]) for tensor in widths)
    count, queries, window = tensors[0].shape
    over_ranges(partial(work, *arrays, *sizes), count, -(-_PAIRS_PER_PIECE // (queries * window)))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        weights = queries.new_empty(*queries.shape[:2], keys.shape[1] - queries.shape[1] + 1)
        out = values.new_empty(*queries.shape[:2], values.shape[2])
        _launch(_forward, weights, queries, keys, values, out, widths=(keys, values))
        ctx.save_for_backward(weights, queries, keys, values, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        gradients = tuple(torch.empty_like(part) for part in saved[1:4])
        _launch(_backward, *saved, d_out[0].contiguous(), *gradients, widths=saved[2:4])
        return gradients


@kernel
def _forward(
    weights: Array, queries: Array, keys: Array, values: Array, out: Array,
    key_lanes: Lanes, value_lanes: Lanes, start: int, stop: int,
) -> None:  # fmt: skip
    _, count, window = weights.shape
    key_size, value_size = len(key_lanes), len(value_lanes)
    for s in range(start, stop):
        for i in range(count):
            row, first = s * count + i, s * keys.shape[1] + i
            query, top = load(queries, row * key_size, key_lanes), weights.dtype.type(-np.inf)
            for j in range(window):
                score = total(query * load(keys, (first + j) * key_size, key_lanes))
                weights[s, i, j], top = score, max(top, score)
            mass, mixed = weights.dtype.type(0), zeros(values, value_lanes)
            for j in range(window):
                weights[s, i, j] = np.exp(weights[s, i, j] - top)
                mass += weights[s, i, j]
            for j in range(window):
                weights[s, i, j] /= mass
                mixed += weights[s, i, j] * load(values, (first + j) * value_size, value_lanes)
            store(out, row * value_size, mixed)


@kernel
def _backward(
    weights: Array, queries: Array, keys: Array, values: Array, out: Array, d_out: Array,
    d_queries: Array, d_keys: Array, d_values: Array,
    key_lanes: Lanes, value_lanes: Lanes, start: int, stop: int,
) -> None:  # fmt: skip
    _, count, window = weights.shape
    key_size, value_size = len(key_lanes), len(value_lanes)
    for s in range(start, stop):
        d_keys[s], d_values[s] = 0, 0
        for i in range(count):
            row, first = s * count + i, s * keys.shape[1] + i
            query, d_query = load(queries, row * key_size, key_lanes), zeros(queries, key_lanes)
            d_mixed = load(d_out, row * value_size, value_lanes)
            mean = total(d_mixed * load(out, row * value_size, value_lanes))
            for j in range(window):
                key_at, value_at = (first + j) * key_size, (first + j) * value_size
                weight = weights[s, i, j]
                d_score = weight * (total(d_mixed * load(values, value_at, value_lanes)) - mean)
                d_query += d_score * load(keys, key_at, key_lanes)
                store(d_keys, key_at, load(d_keys, key_at, key_lanes) + d_score * query)
                store(d_values, value_at, load(d_values, value_at, value_lanes) + weight * d_mixed)
            store(d_queries, row * key_size, d_query)
