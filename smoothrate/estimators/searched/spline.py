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
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import gamma, kv

from smoothrate._runkit.simd import lanes
from smoothrate.estimators.searched import spline_kernels
from smoothrate.estimators.searched.options import SearchOptions
from smoothrate.estimators.searched.spline_steps import FusedSteps, Problem, Stage, TorchSteps
from smoothrate.estimators.task import Diverged
from smoothrate.functions.spaces import Floats, Singles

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
        return spline_kernels.predict(z, *parts) + self.constant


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
        Problem(modes, z[order], y[order], batch, np.float32(schedule.rounding)),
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
