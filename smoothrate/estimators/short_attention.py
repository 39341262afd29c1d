"""Attention over short windows with small heads, where torch's own kernels are slow on a CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import exp, lanes, load, maximum, reciprocal, store, zeros
from smoothrate.spaces.smoothness import Singles

_WIDTH = 32  # lanes in one vector of `attend`
_LANES = lanes(_WIDTH)


@inline
def _dot(left: Singles, i: int, right: Singles, j: int) -> Any:
    size, product = left.shape[1], zeros(left, _LANES)
    for d in range(size):
        mine = load(left, (i * size + d) * _WIDTH, _LANES)
        product += mine * load(right, (j * size + d) * _WIDTH, _LANES)
    return product


@inline
def _add_scaled(out: Singles, i: int, factor: Any, source: Singles, j: int) -> None:
    size = out.shape[1]
    for d in range(size):
        at, part = (i * size + d) * _WIDTH, load(source, (j * size + d) * _WIDTH, _LANES)
        store(out, at, load(out, at, _LANES) + factor * part)


@inline
def _softmax(q: Singles, i: int, k: Singles, weights: Singles) -> Any:
    """Fills `weights` (keys, lanes), and returns the factor that normalises them."""
    top, total = _dot(q, i, k, 0), zeros(q, _LANES)
    for j in range(len(k)):
        score = _dot(q, i, k, j)
        store(weights, j * _WIDTH, score)
        top = maximum(top, score)
    for j in range(len(k)):
        weight = exp(load(weights, j * _WIDTH, _LANES) - top)
        store(weights, j * _WIDTH, weight)
        total += weight
    return reciprocal(total)


@kernel
def _forward(queries: Singles, keys: Singles, values: Singles, mixed: Singles) -> None:
    weights = np.empty((keys.shape[1], _WIDTH), np.float32)
    for group in range(len(queries)):
        q, k, v, out = queries[group], keys[group], values[group], mixed[group]
        for i in range(len(q)):
            scale = _softmax(q, i, k, weights)
            for j in range(len(k)):
                _add_scaled(out, i, scale * load(weights, j * _WIDTH, _LANES), v, j)


@kernel
def _backward(
    saved: tuple[Singles, ...], by_mixed: Singles, gradients: tuple[Singles, ...]
) -> None:
    queries, keys, values, mixed = saved
    weights = np.empty((keys.shape[1], _WIDTH), np.float32)
    for group in range(len(queries)):
        q, k, v, by_out = queries[group], keys[group], values[group], by_mixed[group]
        by_q, by_k, by_v = gradients[0][group], gradients[1][group], gradients[2][group]
        for i in range(len(q)):
            scale, mean = _softmax(q, i, k, weights), _dot(by_out, i, mixed[group], i)
            for j in range(len(k)):
                weight = scale * load(weights, j * _WIDTH, _LANES)
                by_score = weight * (_dot(by_out, i, v, j) - mean)
                _add_scaled(by_v, j, weight, by_out, i)
                _add_scaled(by_q, i, by_score, k, j)
                _add_scaled(by_k, j, by_score, q, i)


def _grouped(part: Tensor) -> Singles:
    """(groups of lanes, tokens, head size, `_WIDTH`), padded with zeros."""
    if spare := -part.shape[2] % _WIDTH:
        part = torch.nn.functional.pad(part, (0, spare))
    return part.detach().unflatten(2, (-1, _WIDTH)).permute(2, 0, 1, 3).contiguous().numpy()


def _ungrouped(part: Singles, count: int) -> Tensor:
    return torch.from_numpy(part).permute(1, 2, 0, 3).flatten(2)[..., :count]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parts: Tensor) -> Tensor:
        q, k, v = map(_grouped, parts)
        context.arrays = (q, k, v, mixed := np.zeros_like(q))
        _forward(*context.arrays)
        return _ungrouped(mixed, parts[0].shape[2])

    @staticmethod
    @once_differentiable
    def backward(context: Any, *by_mixed: Tensor) -> tuple[Tensor, ...]:
        gradients = tuple(np.zeros_like(part) for part in context.arrays[:3])
        _backward(context.arrays, _grouped(by_mixed[0]), gradients)
        return tuple(_ungrouped(part, by_mixed[0].shape[2]) for part in gradients)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q·k)·v.

    Arrays are (tokens, head size, lanes), and q is already scaled. A lane is one head of one
    sequence, so every operation is on whole vectors of lanes.
    """
    if q.is_cpu and q.dtype == torch.float32:
        return _Fused.apply(q, k, v)
    weights = (q[:, None] * k).sum(2, keepdim=True).softmax(dim=1)
    return (weights * v).sum(1)
