"""Train the transformer's ReLU network on the coordinates z that its heads fetch.

The network is v·φ(Σ_h g_h(z_h) + b) + c. Its first layer has fixed knots, one ReLU for each
knot and head, so every g_h is a vector of piecewise-linear functions and costs two table rows.

- φ is the mean of ReLUs with biases spread over ±`bend`, so near 0 it is a square, from which
  a few units make a product. A lone ReLU needs many, and the penalty would remove them.
- The tables are written in the modes of a Matérn kernel that follows a†, so weight decay is a
  smoothness penalty. The kernel is not periodic, and knows nothing of the target's basis.
- The penalty on each head, and on each octave of its modes, is reweighted by its norm, as in the
  group lasso. That silences idle heads and adapts to coordinates smoother than a†.
- Adam, a rate that falls to zero, and an average of late weights. The penalty does the work of
  early stopping, whose choice on a held-out part is noisy enough to raise the risk by half.

`weights` is one matrix (heads · modes + 3, width): the modes' rows, then b, v, and c in column 0.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import gamma, kv

from smoothrate._runkit.simd import lanes
from smoothrate.estimators import spline_kernels
from smoothrate.estimators.spline_kernels import BETAS, EPSILON, Singles
from smoothrate.estimators.task import Diverged
from smoothrate.spaces import Floats

_STAGES = 20  # the heads' penalties are reweighted after each
_WARMUP = 20
_AVERAGED_SHARE = 0.1
_BIAS_PENALTY = 0.2
_IDLE_SHARE = 0.01  # a head's penalty is at most 1/this times the strongest head's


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
    rate: float
    penalty: float
    bend: float
    head_power: float
    band_power: float


@dataclass(frozen=True)
class SplineNetwork:
    tables: Singles  # (heads, knots, width): g_h at the knots
    bias: Singles
    readout: Singles
    constant: float
    bend: float

    def __call__(self, z: Singles) -> Floats:
        parts = (self.tables, self.bias, self.readout, np.float32(self.bend), lanes(len(self.bias)))
        return spline_kernels.predict(z, *parts) + self.constant


class FusedSteps:
    """Whole runs of steps in one kernel call."""

    def __init__(
        self, weights: Singles, modes: Singles, z: Singles, y: Singles, bend: float
    ) -> None:
        self._state = np.stack([weights, weights, 0 * weights, 0 * weights])
        self._data, self._unit = (modes, z, y), (np.float32(bend), lanes(weights.shape[1]))

    def run(
        self, rows: NDArray[np.int32], rates: Floats, penalty: Singles, taken: int, blend: float
    ) -> Singles:
        """Take a step for each batch of `rows`, after `taken` earlier ones; returns the average."""
        schedule = (rows, rates, penalty, taken, blend)
        spline_kernels.run_steps(self._state, *self._data, *schedule, *self._unit)
        return self._state[1]


class TorchSteps:
    """The same steps by autograd: the reference, and the path on a GPU."""

    def __init__(
        self, weights: Singles, modes: Singles, z: Singles, y: Singles, bend: float, device: str
    ) -> None:
        self.bend = bend
        self.weights = torch.tensor(weights, device=device, requires_grad=True)
        self.average = self.weights.detach().clone()
        self.modes, self.y = (torch.as_tensor(part, device=device) for part in (modes, y))
        place = torch.as_tensor(z, device=device) * (len(modes) - 1)
        knot = place.long().clamp(max=len(modes) - 2)
        self.shares = torch.stack([1 - (place - knot), place - knot], dim=2).flatten(1)
        knot += len(modes) * torch.arange(z.shape[1], device=device)
        self.knots = torch.stack([knot, knot + 1], dim=2).flatten(1)
        self.adam = torch.optim.Adam([self.weights], betas=BETAS, eps=EPSILON, fused=True)

    def _loss(self, rows: torch.Tensor) -> torch.Tensor:
        by_mode, bias, readout, constant = self.weights.split([len(self.weights) - 3, 1, 1, 1])
        tables = (self.modes @ by_mode.unflatten(0, (-1, self.modes.shape[1]))).flatten(0, 1)
        corners = tables.index_select(0, self.knots[rows].flatten()).unflatten(0, (len(rows), -1))
        summed = (self.shares[rows, :, None] * corners).sum(1) + bias
        upper, lower = (summed + self.bend).relu(), (summed - self.bend).relu()
        hidden = (upper.square() - lower.square()) / (4 * self.bend)
        return (hidden @ readout[0] + constant[0, 0] - self.y[rows]).square().mean() / 2

    def run(
        self, rows: NDArray[np.int32], rates: Floats, penalty: Singles, taken: int, blend: float
    ) -> Singles:
        device = self.weights.device
        batches = torch.as_tensor(rows, device=device).long()
        decay = torch.as_tensor(penalty, device=device)[:, None]
        for step, (batch, rate) in enumerate(zip(batches, rates.tolist(), strict=True), taken + 1):
            (gradient,) = torch.autograd.grad(self._loss(batch), self.weights)
            self.weights.grad = gradient.addcmul_(decay, self.weights.detach())
            self.adam.param_groups[0]["lr"] = rate
            self.adam.step()
            self.average.lerp_(self.weights.detach(), max(blend, 1 / step))
        return self.average.cpu().numpy()


def _initial_weights(heads: int, modes: int, width: int, rng: np.random.Generator) -> Singles:
    scales = np.r_[np.full(heads * modes, 0.3 / np.sqrt(heads)), 0.4, 0.5 / np.sqrt(width), 0]
    return (scales[:, None] * rng.standard_normal((len(scales), width))).astype(np.float32)


def _reweighted(energy: Singles, schedule: Schedule) -> Floats:
    """Penalty factors for the modes (heads, modes): high where a head, or an octave, is weak."""
    octave = np.log2(np.arange(energy.shape[1]) // 2 + 2).astype(int)
    alike = octave[:, None] == octave

    def weakness(power: Floats) -> Floats:
        size = np.sqrt(power) + 1e-12
        return 1 / (size / size.max() + _IDLE_SHARE)

    by_head = weakness(energy.sum(axis=1, keepdims=True)) ** schedule.head_power
    return (by_head * weakness(energy @ (alike / alike.sum(axis=0))) ** schedule.band_power).ravel()


def train_spline(
    z: Singles, y: Singles, schedule: Schedule, seed: int, torch_device: str | None = None
) -> SplineNetwork:
    """Fit z (m, heads) in [0, 1] to y (m,): by the fused kernel, or by torch on `torch_device`."""
    rng, modes, heads = np.random.default_rng(seed), schedule.modes, z.shape[1]
    start = (
        _initial_weights(heads, modes.shape[1], schedule.width, rng),
        modes,
        z,
        y,
        schedule.bend,
    )
    steps = FusedSteps(*start) if torch_device is None else TorchSteps(*start, torch_device)
    counts = np.arange(schedule.steps)
    rates = schedule.rate * np.minimum((counts + 1) / _WARMUP, 1) * (1 - counts / schedule.steps)
    order = rng.permutation(len(y)).astype(np.int32)
    by_mode = np.ones(heads * modes.shape[1])
    for index, stage in enumerate(np.array_split(counts, min(_STAGES, schedule.steps))):
        # A batch is a window on the shuffled sample; a random start keeps epochs from repeating.
        first = rng.integers(len(y))
        rows = order.take(np.arange(first, first + len(stage) * schedule.batch), mode="wrap")
        shares = np.r_[by_mode, _BIAS_PENALTY, 1, 0]
        penalty = (schedule.penalty * shares).astype(np.float32)
        blend = 1 / (_AVERAGED_SHARE * (stage[-1] + 1))
        weights = steps.run(
            rows.reshape(len(stage), -1), rates[stage], penalty, stage[0], min(blend, 1)
        )
        if not np.isfinite(weights).all():
            raise Diverged(f"the weights were not finite after step {stage[-1] + 1}")
        if index > 0:
            by_mode = _reweighted((weights[:-3] ** 2).sum(axis=1).reshape(heads, -1), schedule)
    tables = modes @ weights[:-3].reshape(heads, -1, schedule.width)
    return SplineNetwork(
        tables, weights[-3].copy(), weights[-2].copy(), float(weights[-1, 0]), schedule.bend
    )
