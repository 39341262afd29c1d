"""The `transformer` estimator: a one-block member of the paper's class, fitted in two parts.

As in the proof, each head fetches one channel at one offset, and a sparse ReLU network does the
rest. Where the heads look is found by a greedy search on the training sample (`head_search.py`),
in turns with gradient descent on the ReLU network (`spline.py`). Predictions come from the
assembled `network.Transformer`, so what is scored is in the class by construction.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from smoothrate.estimators.loop import predict_in_pieces
from smoothrate.estimators.searched.head_search import head_evidence, new_heads
from smoothrate.estimators.searched.options import SearchOptions
from smoothrate.estimators.searched.spline import (
    Schedule,
    SplineNetwork,
    matern_modes,
    train_spline,
)
from smoothrate.estimators.task import Task
from smoothrate.functions.spaces import Floats, Singles
from smoothrate.networks.transformer import POSITION_SIZE, Block, Transformer

MARGIN = 20.0  # other offsets leak a weight of e^−20 into a head


class SearchedTransformer:
    """`eager` trains by autograd on the CPU too, as the reference for the fused kernel."""

    def __init__(self, task: Task, options: SearchOptions, eager: bool = False) -> None:
        self.task, self.options = task, options
        self._a_dagger, self._noise = task.required_theory()
        self._torch_device = task.device if eager or task.device != "cpu" else None
        self._precision = self.options.precision(task.information, self._a_dagger)
        # This many ReLUs make one rounded unit, to within rounding/(2·bundle²).
        self.bundle = (
            16 if self._precision > options.fine_units_from and task.max_nonzeros is None else 8
        )

    def _schedule(self, heads: int) -> Schedule:
        task, options = self.task, self.options
        count = options.mode_count(task.information, self._a_dagger)
        knots, width = max(2 * count + 1, 4 * self.bundle + 1), options.width
        while (heads * knots + 2) * (self.bundle * width + 2) > (task.max_nonzeros or np.inf):
            if width > 4 and 2 * width > knots:
                width //= 2
            elif knots > 3:
                knots -= 1
            else:
                break
        soft, late = options.softening(self._a_dagger), self._precision
        hard = late * max(0, 2 - soft)  # softening goes the same way, and takes its place
        roughest = task.roughest or self._a_dagger
        prior = options.prior(self._a_dagger, roughest)
        pooling = options.pooling if roughest >= options.pooled_from else 0.0
        split = options.pooled_split if pooling else 1
        band_power = 0.0 if pooling else options.band_power * options.late_band_power**hard
        return Schedule(
            modes=matern_modes(*prior, min(count, knots - 1), knots),
            width=width,
            steps=options.step_count(task.information) * split,
            batch=max(1, options.batch_size(task.n * task.outputs) // split),
            lr=options.lr * options.late_lr**late,
            rounding=options.rounding
            * soft**options.soft_rounding_power
            * options.late_rounding**hard,
            head_power=options.head_power * options.late_head_power**hard,
            band_power=band_power,
            pooling=pooling,
            options=options,
            penalty=options.weight_penalty(task.information)
            / soft**options.soft_penalty_power
            * options.late_penalty**hard,
        )

    def fetch(self, x: Floats, heads: list[int]) -> Singles:
        z = np.empty((len(x), self.task.outputs, len(heads)), np.float32)
        for head, coordinate in enumerate(heads):
            place, channel = divmod(coordinate, self.task.channels)
            z[..., head] = x[:, place : place + self.task.outputs, channel]
        return z.reshape(z.shape[0] * z.shape[1], len(heads))

    def _train(self, z: Singles, y: Floats, pilot: bool) -> SplineNetwork:
        schedule = self._schedule(z.shape[1])
        if pilot:
            schedule = replace(schedule, steps=schedule.steps // self.options.pilot_speedup)
        labels = y.ravel().astype(np.float32)
        return train_spline(z, labels, schedule, self.task.seed, self._torch_device)

    def train(self, x: Floats, y: Floats) -> None:
        """Find `heads`, as coordinates in the order (offset, channel), and the `spline` on them."""
        task, x = self.task, np.ascontiguousarray(x)
        most = min(self.options.max_heads, task.channels * (2 * task.radius + 1))
        heads: list[int] = []
        for _ in range(self.options.search_rounds):
            z = self.fetch(x, heads)
            residual = y - self._train(z, y, pilot=True)(z).reshape(y.shape) if heads else y
            prior = (self._noise, self._a_dagger, self.options.length_scale)
            found = new_heads(head_evidence(x, residual, z, *prior), heads)
            heads = [*heads, *found.tolist()][:most]
            if not len(found) or len(heads) == most:
                break
        self.heads, self.spline = heads, self._train(self.fetch(x, heads), y, pilot=False)

    def fit(self, x: Floats, y: Floats) -> None:
        self.train(x, y)
        self.model = _assemble(self, float(np.abs(y).max()))
        self.model.constrain(self.task.max_weight, self.task.max_nonzeros)
        self.details = {"heads": len(self.heads), **self.model.size()}

    def predict(self, x: Floats) -> Floats:
        return predict_in_pieces(self.model.to(self.task.device), x)


@torch.no_grad()
def _assemble(fitted: SearchedTransformer, clip: float) -> Transformer:
    task, heads = fitted.task, fitted.heads
    size = POSITION_SIZE + task.channels + len(heads)
    block = Block(task.radius, len(heads), feed_sizes(size, fitted))
    model = Transformer(task.channels, [block], clip).double()
    write_feed(block, model.fetch_by_offset(heads, MARGIN), fitted)
    return model


def feed_sizes(inputs: int, fitted: SearchedTransformer) -> list[int]:
    heads, knots, width = fitted.spline.tables.shape
    return [inputs, heads * (knots - 1), fitted.bundle * width, 1]


def write_hinges(layer: nn.Linear, slots: Tensor, tables: Tensor) -> Tensor:
    """Make the layer's first units the hinges of `tables` (slots, knots, outputs).

    Returns the weights (outputs, hinges) that give Σ g(z) − g(0): a piecewise-linear g is
    g(0) + Σ_k (its change of slope at t_k)·relu(z − t_k).
    """
    pieces = tables.shape[1] - 1
    slopes = tables.diff(dim=1) * pieces
    kinks = slopes.diff(dim=1, prepend=torch.zeros_like(slopes[:, :1])).flatten(0, 1).T
    # ReLU commutes with scale, so sharing the kinks' size between two layers keeps B small.
    gain, units = kinks.abs().max().clamp(min=1).sqrt(), torch.arange(kinks.shape[1])
    layer.weight[units] = 0
    layer.weight[units, slots.repeat_interleave(pieces)] = gain
    layer.bias[units] = -gain * (units % pieces).double() / pieces
    return kinks / gain


def write_feed(block: Block, slots: Tensor, fitted: SearchedTransformer) -> None:
    """Make the block's ReLU network the spline of the values in `slots`."""
    spline, bundle = fitted.spline, fitted.bundle
    hinges, mixing, readout = block.linears()
    tables = torch.from_numpy(spline.tables).double()
    shifts = spline.rounding * ((2 * torch.arange(bundle).double() + 1) / bundle - 1)
    mixing.weight.copy_(write_hinges(hinges, slots, tables).repeat(bundle, 1))
    mixing.bias.copy_(
        (torch.from_numpy(spline.bias) + tables[:, 0].sum(0) + shifts[:, None]).ravel()
    )
    readout.weight.copy_(torch.from_numpy(spline.readout).repeat(bundle) / bundle)
    readout.bias.fill_(spline.constant)
