"""The gradient of half the mean squared error on a batch: by fused kernels, or by autograd.

The ReLUs that read one head add up to a piecewise-linear function of it. So each step sorts them by
the point at which they turn on, and a sample then needs one slope and one intercept for each head,
however many units there are. The sums are the same as in the plain module, in another order.
"""

from typing import Any, Protocol

import numpy as np
import torch
from numpy import float32
from numpy.typing import NDArray

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import Lanes, lanes, load, positive, store, total, zeros
from smoothrate.estimators.relu.network import OffsetTransformer, Weights
from smoothrate.spaces.smoothness import Singles

_BLOCK = 32  # rows that go through each pass together, so that none waits for the one before
_CELLS_PER_UNIT = 16
_REACH = float32(3)  # the lookup covers ±this many standard deviations; beyond it, a scan does


@inline
def _unit_attention(logits: Singles) -> Singles:
    """Each head's softmax, scaled to length 1."""
    attention = np.empty_like(logits)
    for h in range(len(logits)):
        top, squares = logits[h].max(), float32(0)
        for j in range(logits.shape[1]):
            attention[h, j] = np.exp(logits[h, j] - top)
            squares += attention[h, j] ** 2
        for j in range(logits.shape[1]):
            attention[h, j] /= np.sqrt(squares)
    return attention


@kernel
def read_vectors(logits: Singles, values: Singles, embedding: Singles) -> tuple[Singles, Singles]:
    """The attention at length 1, and each head's weight on each coordinate of the window."""
    attention, (heads, window), channels = _unit_attention(logits), logits.shape, len(embedding)
    reads = np.empty((heads, window * channels), float32)
    for h in range(heads):
        for j in range(window):
            for c in range(channels):
                reads[h, j * channels + c] = attention[h, j] * values[h, c] * embedding[c]
    return attention, reads


@inline
def _add_logit_gradient(attention: Singles, d_attention: Singles, d_logits: Singles) -> None:
    along = float32(0)
    for j in range(len(attention)):
        along += d_attention[j] * attention[j]
    for j in range(len(attention)):
        d_logits[j] += attention[j] * (d_attention[j] - attention[j] * along)


@kernel
def read_gradient(
    attention: Singles, values: Singles, embedding: Singles, d_reads: Singles,
    d_logits: Singles, d_values: Singles, d_embedding: Singles,
) -> None:  # fmt: skip
    """The chain rule through `read_vectors`."""
    (heads, window), channels = attention.shape, len(embedding)
    d_logits[:], d_values[:], d_embedding[:] = 0, 0, 0
    for h in range(heads):
        d_attention = np.zeros(window, float32)
        for j in range(window):
            for c in range(channels):
                d = d_reads[h, j * channels + c]
                d_attention[j] += d * values[h, c] * embedding[c]
                d_values[h, c] += d * attention[h, j] * embedding[c]
                d_embedding[c] += d * attention[h, j] * values[h, c]
        _add_logit_gradient(attention[h], d_attention, d_logits[h])


@kernel
def focus_gradient(
    logits: Singles, values: Singles, embedding: Singles, focus: Singles, overlap: float,
    length_penalty: float, d_logits: Singles, d_values: Singles, d_embedding: Singles,
) -> None:  # fmt: skip
    """Add the gradient of the penalty on what the heads read. It involves no data.

    Head h has squared weights p over offsets and q over channels, each scaled to sum to 1, and a
    value vector u. It pays −focus·(Σp² + Σq²) and length_penalty·(|u|² − 1)²/4. Each pair of heads
    pays overlap·(p·p′)(q·q′).
    """
    attention, (heads, window), channels = _unit_attention(logits), logits.shape, len(embedding)
    p, q, lengths = np.empty_like(logits), np.empty_like(values), np.zeros(heads, float32)
    for h in range(heads):
        for j in range(window):
            p[h, j] = attention[h, j] ** 2
        for c in range(channels):
            lengths[h] += (values[h, c] * embedding[c]) ** 2
        for c in range(channels):
            q[h, c] = (values[h, c] * embedding[c]) ** 2 / lengths[h]
    for h in range(heads):
        d_p, d_q = np.zeros(window, float32), np.zeros(channels, float32)
        for other in range(heads):
            on_p = on_q = -2 * focus[h]
            if other != h:
                on_p = float32(overlap) * np.dot(q[h], q[other])
                on_q = float32(overlap) * np.dot(p[h], p[other])
            for j in range(window):
                d_p[j] += on_p * p[other, j]
            for c in range(channels):
                d_q[c] += on_q * q[other, c]
        for j in range(window):
            d_p[j] *= 2 * attention[h, j]
        _add_logit_gradient(attention[h], d_p, d_logits[h])
        along = np.dot(d_q, q[h])
        for c in range(channels):
            pull = 2 * (d_q[c] - along) / lengths[h] + length_penalty * (lengths[h] - 1)
            d_values[h, c] += pull * values[h, c] * embedding[c] ** 2
            d_embedding[c] += pull * values[h, c] ** 2 * embedding[c]


@kernel
def centre_gradient(rotated: Singles, means: Singles, d_shift: Singles, out: Singles) -> None:
    """The gradient of coefficients whose mean activations are subtracted from the biases."""
    summed = np.zeros(d_shift.shape[1], float32)
    for r in range(len(d_shift)):
        for m in range(len(summed)):
            summed[m] += d_shift[r, m]
    for h in range(len(means)):
        for k in range(means.shape[1]):
            for m in range(len(summed)):
                out[h, k, m] = rotated[h, k, m] - means[h, k] * summed[m]


@inline
def _tabulate(
    gain: Singles, bias: Singles, mixing: Singles, order: Any, edges: Singles, lookup: Any,
    lines: Singles, width: Lanes,
) -> None:  # fmt: skip
    """For one head: its sorted turning points, and the slope and intercept between each two."""
    units, size = len(gain), len(width)
    for i in range(units):  # an insertion sort, since the last step's order is nearly right
        unit, j = order[i], i
        edge = -bias[unit] / gain[unit]
        while j > 0 and edges[j - 1] > edge:
            edges[j], order[j] = edges[j - 1], order[j - 1]
            j -= 1
        edges[j], order[j] = edge, unit
    edges[units] = np.inf
    piece, step = 0, 2 * _REACH / float32(len(lookup))
    lookup[0] = 0
    for cell in range(1, len(lookup)):
        while edges[piece] < float32(cell) * step - _REACH:
            piece += 1
        lookup[cell] = piece
    slope, intercept = zeros(mixing, width), zeros(mixing, width)
    for unit in range(units):
        if gain[unit] < 0:
            slope += gain[unit] * load(mixing, unit * size, width)
            intercept += bias[unit] * load(mixing, unit * size, width)
    for i in range(units + 1):
        store(lines, 2 * i * size, slope)
        store(lines, (2 * i + 1) * size, intercept)
        if i < units:
            unit = order[i]
            turn = load(mixing, unit * size, width) * np.sign(gain[unit])
            slope += gain[unit] * turn
            intercept += bias[unit] * turn


@inline
def _unit_gradients(
    gain: Singles, bias: Singles, mixing: Singles, order: Any, d_lines: Singles,
    d_gain: Singles, d_bias: Singles, d_mixing: Singles, width: Lanes,
) -> None:  # fmt: skip
    """For one head: each unit sums the gradients of the pieces on which it is on."""
    units, size = len(gain), len(width)
    for rising in (False, True):
        d_slope, d_intercept = zeros(mixing, width), zeros(mixing, width)
        for i in range(units):
            piece = units - i if rising else i
            unit = order[piece - 1 if rising else piece]
            d_slope += load(d_lines, 2 * piece * size, width)
            d_intercept += load(d_lines, (2 * piece + 1) * size, width)
            if (gain[unit] >= 0) == rising:
                weights = load(mixing, unit * size, width)
                d_gain[unit], d_bias[unit] = total(weights * d_slope), total(weights * d_intercept)
                store(d_mixing, unit * size, gain[unit] * d_slope + bias[unit] * d_intercept)


@kernel
def feed_gradient(
    z: Singles, y: Singles, weights: tuple, gradients: tuple, order: NDArray[np.int32],
    d_z: Singles, width: Lanes,
) -> float:  # fmt: skip
    """Half the mean squared error of the ReLU network on the heads' outputs z (rows, heads)."""
    gain, bias, mixing, shift, readout, constant = weights
    d_gain, d_bias, d_mixing, d_shift, d_readout, d_constant = gradients
    (heads, units), size, rows = gain.shape, len(width), len(y)
    edges = np.empty((heads, units + 1), float32)
    lookup = np.empty((heads, _CELLS_PER_UNIT * units), np.uint16)
    lines = np.empty((heads, units + 1, 2, size), float32)
    d_lines = np.zeros_like(lines)
    for h in range(heads):
        _tabulate(gain[h], bias[h], mixing[h], order[h], edges[h], lookup[h], lines[h], width)
    d_shift[:], d_readout[:] = 0, 0
    hidden, errors = np.empty((_BLOCK, size), float32), np.empty(_BLOCK, float32)
    d_hidden, places = np.empty_like(hidden), np.empty((_BLOCK, heads), np.uint32)
    density, last = float32(lookup.shape[1]) / (2 * _REACH), float32(lookup.shape[1] - 1)
    loss, summed_error = 0.0, 0.0
    for first in range(0, rows, _BLOCK):
        count = min(_BLOCK, rows - first)
        for i in range(count):
            summed = zeros(lines, width)
            for h in range(heads):
                value = z[first + i, h]
                cell = (value + _REACH) * density
                piece = np.uint64(lookup[h, np.uint64(min(cell, last) if cell > 0 else 0)])
                piece += np.uint64(edges[h, piece] < value)  # nearly always the only move
                while edges[h, piece] < value:
                    piece += np.uint64(1)
                places[i, h] = at = (h * (units + 1) + np.int64(piece)) * 2 * size
                summed += load(lines, at, width) * value + load(lines, at + size, width)
            store(hidden, i * size, summed)
        for i in range(count):
            summed, out, slope = (
                load(hidden, i * size, width),
                zeros(lines, width),
                zeros(lines, width),
            )
            for r in range(len(shift)):
                before = summed + load(shift, r * size, width)
                weight = positive(before) * load(readout, r * size, width)
                out, slope = out + weight * before, slope + weight
            error = total(out) + constant[0] - y[first + i]
            loss += error * error
            errors[i] = error / float32(rows)
            summed_error += errors[i]
            store(d_hidden, i * size, slope * errors[i])
        for r in range(len(shift)):
            offset = load(shift, r * size, width)
            on, active = zeros(lines, width), zeros(lines, width)
            for i in range(count):
                before = load(hidden, i * size, width) + offset
                gate = positive(before) * errors[i]
                on, active = on + gate, active + gate * before
            on *= load(readout, r * size, width)
            store(d_shift, r * size, load(d_shift, r * size, width) + on)
            store(d_readout, r * size, load(d_readout, r * size, width) + active)
        for i in range(count):
            d = load(d_hidden, i * size, width)
            for h in range(heads):
                at = places[i, h]
                d_z[first + i, h] = total(d * load(lines, at, width))
                store(d_lines, at, load(d_lines, at, width) + d * z[first + i, h])
                store(d_lines, at + size, load(d_lines, at + size, width) + d)
    d_constant[0] = summed_error
    for h in range(heads):
        _unit_gradients(
            gain[h],
            bias[h],
            mixing[h],
            order[h],
            d_lines[h],
            d_gain[h],
            d_bias[h],
            d_mixing[h],
            width,
        )
    return loss / (2 * rows)


class Gradient(Protocol):
    x: Singles  # (rows, window · channels): standardised windows
    y: Singles

    def __call__(self, weights: Weights, rows: slice, gradient: Weights) -> float:
        """Write the gradient on these rows into `gradient`, and return the loss."""


class FusedGradient:
    def __init__(self, x: Singles, y: Singles) -> None:
        self.x, self.y = x, y
        self._order = np.empty((0, 0), np.int32)  # of each head's units, at the last step

    def __call__(self, weights: Weights, rows: slice, gradient: Weights) -> float:
        if self._order.shape != weights.gain.shape:
            self._order = np.argsort(-weights.bias / weights.gain).astype(np.int32)
        attention, reads = read_vectors(*weights[:3])
        heads = self.x[rows] @ reads.T
        d_heads, width = np.empty_like(heads), lanes(weights.shift.shape[1])
        feed = (weights[3:9], gradient[3:9], self._order)
        loss = feed_gradient(heads, self.y[rows], *feed, d_heads, width)
        read_gradient(attention, *weights[1:3], d_heads.T @ self.x[rows], *gradient[:3])
        return loss


class PlainGradient:
    """The reference, and the path on a GPU, where the sample stays."""

    def __init__(self, x: Singles, y: Singles, device: str) -> None:
        self.x, self.y = x, y
        self._x, self._y = (torch.as_tensor(part, device=device) for part in (x, y))
        self._module: OffsetTransformer | None = None

    def __call__(self, weights: Weights, rows: slice, gradient: Weights) -> float:
        if self._module is None or self._module.logits.shape != weights.logits.shape:
            self._module = OffsetTransformer(weights).to(self._x.device)
        parameters = list(self._module.parameters())
        torch.nn.utils.vector_to_parameters(self._x.new_tensor(weights.flat), parameters)
        with torch.enable_grad():
            outputs = self._module(self._x[rows].unflatten(1, (weights.sizes.window, -1)))
            loss = (outputs[:, 0] - self._y[rows]).square().mean() / 2
            parts = torch.autograd.grad(loss, parameters)
        gradient.flat[:] = torch.nn.utils.parameters_to_vector(parts).cpu().numpy()
        return loss.item()
