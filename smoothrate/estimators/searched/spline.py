"""Train the transformer's ReLU network on the coordinates z that its heads fetch.

The network is v·φ(Σ_h g_h(z_h) + b) + c. Its first layer has fixed knots, one ReLU for each
knot and head, so every g_h is a vector of piecewise-linear functions and costs two table rows.

- φ is the mean of ReLUs with biases spread over ±`rounding`, so near 0 it is a square, from which
  a few units make a product. A lone ReLU needs many, and the penalty would remove them.
- The tables are written in the modes of a Matérn kernel that follows a†, so weight decay is a
  smoothness penalty. The kernel is not periodic, and knows nothing of the target's basis.
- The penalty on each head, and on each octave of its modes, is reweighted by its norm, as in the
  group lasso. That silences idle heads and adapts to coordinates smoother than a†.
- Where every coordinate is smooth, the heads also pool what they learn: shapes that any of them
  uses become cheap for all. A weak term then pays for a few shapes, not for every mode.
- Each batch's last gradient is remembered, and cancels most of its noise (SAGA: Defazio, Bach and
  Lacoste-Julien, 2014). At large n that does the work of a batch four times the size.
- Adam, a learning rate that falls to zero, and an average of late weights. The penalty does the
  work of early stopping, whose choice on a held-out part is noisy enough to raise the risk by half.

`weights` is one matrix (heads · modes + 3, width): the modes' rows, then b, v, and c in column 0.
In the kernels, a sample's hidden layer is one vector.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32
from numpy.typing import NDArray
from scipy.special import gamma, kv

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import Lanes, lanes, load, positive, store, total, zeros
from smoothrate.estimators.adam import BETA1, adam_factors, adam_rule
from smoothrate.estimators.interface import Diverged
from smoothrate.estimators.options import SearchOptions
from smoothrate.spaces.smoothness import Singles

_BETA2, _EPSILON = 0.99, 1e-9
_BLOCK = 32  # rows that go through each pass together, so that none waits for the one before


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
def _predict(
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
def _update(
    state: Singles, gradient: Singles, penalised: Singles, penalty: Singles, rate: float,
    step: int, blend: float,
) -> None:  # fmt: skip
    weights, average, first, second = state[0], state[1], state[2], state[3]
    factors = adam_factors(float32, rate, _BETA2, _EPSILON, step)
    share = float32(max(blend, 1 / step))
    for i in range(len(weights)):
        decay = penalty[i]
        for j in range(weights.shape[1]):
            slope = gradient[i, j] + decay * penalised[i, j]
            fall, m, v = adam_rule(slope, first[i, j], second[i, j], float32(1), factors)
            weight = weights[i, j] - fall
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
        _update(state, gradient, penalised, penalty, rates[step], taken + step + 1, blend)


class Batches(NamedTuple):
    """A batch is `batch` consecutive rows of z and y, which the cache can fetch ahead."""

    modes: Singles
    z: Singles
    y: Singles
    batch: int
    rounding: np.float32


class Stage(NamedTuple):
    starts: NDArray[np.int64]  # each step's first row
    slots: NDArray[np.int64]  # and where its gradient is remembered
    rates: Floats
    penalty: Singles  # on each row of the weights
    coupling: Singles  # (modes, modes), between a head's rows in the penalty; empty for none
    taken: int  # steps before this stage
    blend: float  # the newest weights' share in the average


def _memory(weights: Singles, slots: int) -> Singles:
    """Each slot's last gradient, then their mean."""
    return np.zeros((slots + 1, *weights.shape), np.float32)


class FusedSteps:
    """A whole stage in one kernel call."""

    def __init__(self, weights: Singles, batches: Batches, slots: int) -> None:
        self._state = np.stack([weights, weights, 0 * weights, 0 * weights])
        self._fixed = (_memory(weights, slots), *batches, lanes(weights.shape[1]))

    def run(self, stage: Stage) -> Singles:
        """Returns the average of the weights."""
        run_steps(self._state, *self._fixed, *stage)
        return self._state[1]


class TorchSteps:
    """The same steps by autograd: the reference, and the path on a GPU."""

    def __init__(self, weights: Singles, batches: Batches, slots: int, device: str) -> None:
        modes, z, y, self.batch, rounding = batches
        self.rounding = float(rounding)
        self.weights = torch.tensor(weights, device=device, requires_grad=True)
        self.average = self.weights.detach().clone()
        self.modes, self.y, self.memory = (
            torch.as_tensor(part, device=device) for part in (modes, y, _memory(weights, slots))
        )
        place = torch.as_tensor(z, device=device) * (len(modes) - 1)
        knot = place.long().clamp(max=len(modes) - 2)
        self.shares = torch.stack([1 - (place - knot), place - knot], dim=2).flatten(1)
        knot += len(modes) * torch.arange(z.shape[1], device=device)
        self.knots = torch.stack([knot, knot + 1], dim=2).flatten(1)
        self.adam = torch.optim.Adam(
            [self.weights], betas=(BETA1, _BETA2), eps=_EPSILON, fused=True
        )

    def _loss(self, rows: slice) -> torch.Tensor:
        by_mode, bias, readout, constant = self.weights.split([len(self.weights) - 3, 1, 1, 1])
        tables = (self.modes @ by_mode.unflatten(0, (-1, self.modes.shape[1]))).flatten(0, 1)
        corners = tables.index_select(0, self.knots[rows].flatten()).unflatten(0, (self.batch, -1))
        summed = (self.shares[rows, :, None] * corners).sum(1) + bias
        upper, lower = (summed + self.rounding).relu(), (summed - self.rounding).relu()
        hidden = (upper.square() - lower.square()) / (4 * self.rounding)
        return (hidden @ readout[0] + constant[0, 0] - self.y[rows]).square().mean() / 2

    def _steadied(self, gradient: torch.Tensor, slot: int) -> torch.Tensor:
        if (slots := len(self.memory) - 1) == 1:
            return gradient
        change = gradient - self.memory[slot]
        steadied = change + self.memory[-1]
        self.memory[slot] = gradient
        self.memory[-1].add_(change, alpha=1 / slots)
        return steadied

    def run(self, stage: Stage) -> Singles:
        weights = self.weights.detach()
        decay, coupling = map(weights.new_tensor, (stage.penalty[:, None], stage.coupling))
        steps = zip(stage.starts.tolist(), stage.slots.tolist(), stage.rates.tolist(), strict=True)
        for step, (start, slot, rate) in enumerate(steps, stage.taken + 1):
            loss = self._loss(slice(start, start + self.batch))
            (gradient,) = torch.autograd.grad(loss, self.weights)
            penalised = weights
            if len(coupling):
                by_head = weights[:-3].unflatten(0, (-1, len(coupling)))
                penalised = torch.cat([(coupling @ by_head).flatten(0, 1), weights[-3:]])
            self.weights.grad = self._steadied(gradient, slot).addcmul_(decay, penalised)
            self.adam.param_groups[0]["lr"] = rate
            self.adam.step()
            self.average.lerp_(weights, max(stage.blend, 1 / step))
        return self.average.cpu().numpy()


_MAX_REMEMBERED = 2**25  # numbers


@cache
def matern_modes(smoothness: float, length_scale: float, count: int, knots: int) -> Singles:
    """(knots, count): the centred kernel's leading eigenvectors times √eigenvalue; variance 1."""
    nu, grid = float(np.clip(smoothness, 0.25, 20)), np.linspace(0, 1, knots)
    distance = np.sqrt(2 * nu) * grid / length_scale + 1e-9
    by_lag = 2 ** (1 - nu) / gamma(nu) * distance**nu * kv(nu, distance)
    covariance = by_lag[np.abs(np.subtract.outer(range(knots), range(knots)))]
    covariance -= covariance.mean(axis=0)
    covariance -= covariance.mean(axis=1, keepdims=True)
    variances, vectors = np.linalg.eigh(covariance)
    modes = (vectors * np.sqrt(variances.clip(0)))[:, ::-1][:, :count]
    modes *= np.where(modes[0] < 0, -1, 1)  # LAPACK builds differ in sign
    return np.ascontiguousarray(modes / np.sqrt((modes**2).sum(axis=1).mean()), np.float32)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    modes: Singles
    width: int
    steps: int
    batch: int
    lr: float
    penalty: float
    rounding: float
    head_power: float
    band_power: float
    pooling: float
    options: SearchOptions  # the constants that do not depend on the sample


@dataclass(frozen=True)
class SplineNetwork:
    tables: Singles  # (heads, knots, width): g_h at the knots
    bias: Singles
    readout: Singles
    constant: float
    rounding: float

    def __call__(self, z: Singles) -> Floats:
        parts = (
            self.tables,
            self.bias,
            self.readout,
            np.float32(self.rounding),
            lanes(len(self.bias)),
        )
        return _predict(z, *parts) + self.constant


def _initial_weights(heads: int, schedule: Schedule, rng: np.random.Generator) -> Singles:
    options, width = schedule.options, schedule.width
    by_mode = np.full(heads * schedule.modes.shape[1], options.initial_modes / np.sqrt(heads))
    scales = np.r_[by_mode, options.initial_bias, options.initial_readout / np.sqrt(width), 0]
    return (scales[:, None] * rng.standard_normal((len(scales), width))).astype(np.float32)


def _reweighted(energy: Singles, schedule: Schedule) -> Floats:
    """Penalty factors for the modes (heads, modes): high where a head, or an octave, is weak."""
    octave = np.log2(np.arange(energy.shape[1]) // 2 + 2).astype(int)
    alike = octave[:, None] == octave

    def weakness(power: Floats) -> Floats:
        size = np.sqrt(power) + 1e-12
        return 1 / (size / size.max() + schedule.options.idle_head)

    by_head = weakness(energy.sum(axis=1, keepdims=True)) ** schedule.head_power
    return (by_head * weakness(energy @ (alike / alike.sum(axis=0))) ** schedule.band_power).ravel()


def _pooled(by_head: Singles, power: float, unused: float) -> Singles:
    """A penalty (modes, modes) that is light on the shapes in use in (heads, modes, width)."""
    weights = by_head.astype(np.float64)
    # Each head counts by its norm, not its energy, or the strongest would decide alone.
    norms = np.sqrt((weights**2).sum(axis=(1, 2), keepdims=True)) + 1e-12
    energy, shapes = np.linalg.eigh((weights @ weights.swapaxes(1, 2) / norms).sum(axis=0))
    use = energy.clip(0) / max(energy[-1], 1e-30)
    return ((shapes * (use + unused**2) ** (-power / 2)) @ shapes.T).astype(np.float32)


def _slot_count(rows: int, schedule: Schedule, weights: int) -> int:
    """Into how many fixed batches the sample is cut, to remember their gradients; 1 for none."""
    slots = round(rows / schedule.batch)
    repeated = slots * schedule.options.saga_epochs <= schedule.steps
    useful = repeated and slots * weights <= _MAX_REMEMBERED
    return max(slots, 1) if schedule.options.saga and useful else 1


def train_spline(
    z: Singles, y: Singles, schedule: Schedule, seed: int, torch_device: str | None = None
) -> SplineNetwork:
    """Fit z (m, heads) in [0, 1] to y (m,): by the fused kernel, or by torch on `torch_device`."""
    rng, modes, (rows, heads) = np.random.default_rng(seed), schedule.modes, z.shape
    weights = _initial_weights(heads, schedule, rng)
    options = schedule.options
    slots = _slot_count(rows, schedule, weights.size)
    batch = schedule.batch if slots == 1 else math.ceil(rows / slots)
    order = np.resize(rng.permutation(rows), rows + batch)  # the last batch wraps around
    start = (
        weights,
        Batches(modes, z[order], y[order], batch, np.float32(schedule.rounding)),
        slots,
    )
    steps = FusedSteps(*start) if torch_device is None else TorchSteps(*start, torch_device)
    counts = np.arange(schedule.steps)
    rates = (
        schedule.lr * np.minimum((counts + 1) / options.warmup, 1) * (1 - counts / schedule.steps)
    )
    by_mode, coupling = np.ones(heads * modes.shape[1]), np.zeros((0, 0), np.float32)
    for index, stage in enumerate(np.array_split(counts, min(options.stages, schedule.steps))):
        if slots > 1:  # drawn independently, for SAGA diverges on batches taken in turn
            drawn = rng.integers(slots, size=len(stage))
            starts = drawn * batch % rows
        else:  # a random start keeps epochs from repeating
            drawn = np.zeros(len(stage), np.int64)
            starts = (rng.integers(rows) + batch * np.arange(len(stage))) % rows
        penalty = (schedule.penalty * np.r_[by_mode, options.bias_penalty, 1, 0]).astype(np.float32)
        blend = min(1 / (options.averaged_fraction * (stage[-1] + 1)), 1.0)
        weights = steps.run(Stage(starts, drawn, rates[stage], penalty, coupling, stage[0], blend))
        if not np.isfinite(weights).all():
            raise Diverged(f"the weights were not finite after step {stage[-1] + 1}")
        by_head = weights[:-3].reshape(heads, -1, schedule.width)
        if index > 0:
            by_mode = _reweighted((by_head**2).sum(axis=2), schedule)
            if schedule.pooling:
                coupling = _pooled(by_head, schedule.pooling, options.unused_shape)
    return SplineNetwork(
        modes @ by_head,
        weights[-3].copy(),
        weights[-2].copy(),
        float(weights[-1, 0]),
        schedule.rounding,
    )
