"""Runs of optimiser steps for `spline.py`: by the fused kernel, or by autograd."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from smoothrate._runkit.simd import lanes
from smoothrate.estimators.searched import spline_kernels
from smoothrate.estimators.searched.spline_kernels import BETAS, EPSILON
from smoothrate.functions.spaces import Floats, Singles


class Problem(NamedTuple):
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

    def __init__(self, weights: Singles, problem: Problem, slots: int) -> None:
        self._state = np.stack([weights, weights, 0 * weights, 0 * weights])
        self._fixed = (_memory(weights, slots), *problem, lanes(weights.shape[1]))

    def run(self, stage: Stage) -> Singles:
        """Returns the average of the weights."""
        spline_kernels.run_steps(self._state, *self._fixed, *stage)
        return self._state[1]


class TorchSteps:
    """The same steps by autograd: the reference, and the path on a GPU."""

    def __init__(self, weights: Singles, problem: Problem, slots: int, device: str) -> None:
        modes, z, y, self.batch, rounding = problem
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
        self.adam = torch.optim.Adam([self.weights], betas=BETAS, eps=EPSILON, fused=True)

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
