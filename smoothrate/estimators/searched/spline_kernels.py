"""The steps of `spline.py` in numba: a sample's hidden layer is one vector."""

from typing import Any

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import Lanes, load, positive, store, total, zeros
from smoothrate.functions.spaces import Floats, Singles

BETAS = (0.9, 0.99)
EPSILON = 1e-9
_BLOCK = 32  # rows that go through each pass together, so that none waits for the one before
_TINY = float32(1e-15)  # a silenced unit keeps this gradient, lest denormals slow the step


@inline
def _locate(z: float32, head: int, knots: int, width: int) -> tuple[int, float32]:
    """The table position of the knot below z, and how far z is towards the next."""
    place = z * float32(knots - 1)
    knot = max(0, min(int(place), knots - 2))
    return (head * knots + knot) * width, place - float32(knot)


@inline
def _hidden(z: Singles, row: int, tables: Singles, bias: Singles, width: Lanes) -> Any:
    """Σ_h g_h(z_h) + b, before the activation."""
    hidden = load(bias, 0, width)
    for head in range(len(tables)):
        at, share = _locate(z[row, head], head, tables.shape[1], len(width))
        below = load(tables, at, width)
        hidden += below + share * (load(tables, at + len(width), width) - below)
    return hidden


@inline
def _activate(hidden: Any, rounding: float32) -> tuple[Any, Any]:
    """The mean of relu(hidden + u) over u in ±rounding, and its derivative."""
    upper, lower = hidden + rounding, hidden - rounding
    upper, lower = upper * positive(upper), lower * positive(lower)
    slope = (upper - lower) * (float32(0.5) / rounding)
    return slope * (upper + lower) * float32(0.5), slope


@kernel
def predict(
    z: Singles, tables: Singles, bias: Singles, readout: Singles, rounding: float32, width: Lanes
) -> Floats:
    out = np.empty(len(z))
    for row in range(len(z)):
        hidden, _ = _activate(_hidden(z, row, tables, bias, width), rounding)
        out[row] = total(hidden * load(readout, 0, width))
    return out


@inline
def _gradient(
    weights: Singles, tables: Singles, z: Singles, y: Singles, gradient: Singles,
    d_tables: Singles, rounding: float32, width: Lanes,
) -> None:  # fmt: skip
    """Of half the mean squared error, for the tables and the last three rows of the weights."""
    bias, readout, constant = weights[-3], load(weights[-2], 0, width), weights[-1, 0]
    d_bias, d_readout, d_constant = zeros(weights, width), zeros(weights, width), float32(0)
    d_tables[:] = 0
    block = np.empty((_BLOCK, len(width)), float32)
    for first in range(0, len(y), _BLOCK):
        rows = min(_BLOCK, len(y) - first)
        for i in range(rows):
            store(block, i * len(width), _hidden(z, first + i, tables, bias, width))
        for i in range(rows):
            hidden, slope = _activate(load(block, i * len(width), width), rounding)
            error = (total(hidden * readout) + constant - y[first + i]) / float32(len(y))
            store(block, i * len(width), slope * readout * error)
            d_readout, d_constant = d_readout + hidden * error, d_constant + error
        for i in range(rows):
            d_hidden = load(block, i * len(width), width)
            d_bias += d_hidden
            for head in range(len(tables)):
                at, share = _locate(z[first + i, head], head, tables.shape[1], len(width))
                above = at + len(width)
                store(d_tables, at, load(d_tables, at, width) + d_hidden * (float32(1) - share))
                store(d_tables, above, load(d_tables, above, width) + d_hidden * share)
    store(gradient[-3], 0, d_bias)
    store(gradient[-2], 0, d_readout)
    gradient[-1] = 0
    gradient[-1, 0] = d_constant


@inline
def _steady(gradient: Singles, memory: Singles, slot: int, width: Lanes) -> None:
    """SAGA: swap this batch's last gradient for the mean of every batch's last gradient."""
    last, mean, share = memory[slot], memory[-1], float32(1 / (len(memory) - 1))
    for at in range(0, gradient.size, len(width)):
        fresh, before = load(gradient, at, width), load(mean, at, width)
        change = fresh - load(last, at, width)
        store(gradient, at, change + before)
        store(last, at, fresh)
        store(mean, at, before + change * share)


@inline
def _adam(
    state: Singles, gradient: Singles, penalised: Singles, penalty: Singles, rate: float,
    step: int, blend: float,
) -> None:  # fmt: skip
    weights, average, first, second = state[0], state[1], state[2], state[3]
    pace, unbias = float32(rate / (1 - BETAS[0] ** step)), float32(1 / (1 - BETAS[1] ** step))
    share = float32(max(blend, 1 / step))
    for i in range(len(weights)):
        decay = penalty[i]
        for j in range(weights.shape[1]):
            g = gradient[i, j] + decay * penalised[i, j]
            g = _TINY if abs(g) < _TINY else g
            m = first[i, j] + float32(1 - BETAS[0]) * (g - first[i, j])
            v = second[i, j] + float32(1 - BETAS[1]) * (g * g - second[i, j])
            weight = weights[i, j] - pace * m / (np.sqrt(v * unbias) + float32(EPSILON))
            first[i, j], second[i, j], weights[i, j] = m, v, weight
            average[i, j] += share * (weight - average[i, j])


@kernel
def run_steps(
    state: Singles, memory: Singles, modes: Singles, z: Singles, y: Singles, batch: int,
    rounding: float32, width: Lanes, starts: NDArray[np.int64], slots: NDArray[np.int64],
    rates: Floats, penalty: Singles, coupling: Singles, taken: int, blend: float,
) -> None:  # fmt: skip
    """`state` stacks the weights, their running average and Adam's two moments."""
    weights, (knots, count), heads = state[0], modes.shape, z.shape[1]
    tables = np.empty((heads, knots, len(width)), float32)
    d_tables, gradient = np.empty_like(tables), np.zeros_like(weights)
    penalised = np.empty_like(weights)
    for step, start in enumerate(starts):
        for at in range(0, weights.size, len(width)):
            store(penalised, at, load(weights, at, width))
        for head in range(heads):
            own = slice(head * count, (head + 1) * count)
            np.dot(modes, weights[own], tables[head])
            if len(coupling):
                np.dot(coupling, weights[own], penalised[own])
        rows = slice(start, start + batch)
        _gradient(weights, tables, z[rows], y[rows], gradient, d_tables, rounding, width)
        for head in range(heads):
            np.dot(modes.T, d_tables[head], gradient[head * count : (head + 1) * count])
        if len(memory) > 2:
            _steady(gradient, memory, slots[step], width)
        _adam(state, gradient, penalised, penalty, rates[step], taken + step + 1, blend)
