"""The gradient of half the mean squared error on a batch: by the fused kernels, or by autograd."""

from typing import Protocol

import numpy as np
import torch

from smoothrate._runkit.simd import lanes
from smoothrate.estimators.trained import kernels
from smoothrate.estimators.trained.module import OffsetTransformer
from smoothrate.estimators.trained.weights import Weights
from smoothrate.functions.spaces import Singles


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
        attention, reads = kernels.read_vectors(*weights[:3])
        heads = self.x[rows] @ reads.T
        d_heads, width = np.empty_like(heads), lanes(weights.shift.shape[1])
        feed = (weights[3:9], gradient[3:9], self._order)
        loss = kernels.feed_gradient(heads, self.y[rows], *feed, d_heads, width)
        kernels.read_gradient(attention, *weights[1:3], d_heads.T @ self.x[rows], *gradient[:3])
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
