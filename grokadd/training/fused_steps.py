"""Steps on a CPU without autograd: the fused engine's gradient goes straight to the optimiser."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from grokadd.models.fused.engine import FusedEngine
from grokadd.models.fused.products import multiply_each, tile_for
from grokadd.training.flat_optimizer import FlatOptimizer
from grokadd.training.optimizer import (
    ITERATIONS,
    QUINTIC,
    SMALLEST_NORM,
    Optimizer,
    orthogonalise_any,
)
from grokadd.training.steps import Step
from smoothrate._runkit.simd import Length


def orthogonalise_tiled(matrices: Tensor, tile: Length) -> Tensor:
    """`orthogonalise_any` by our own kernel, which takes tall matrices without a transpose."""
    count, rows, columns = matrices.shape
    if rows < columns:
        return orthogonalise_tiled(matrices.mT.contiguous(), tile).mT
    a, b, c = QUINTIC
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=SMALLEST_NORM)
    buffers = torch.empty(2, count, rows, columns)
    torch.mul(matrices, 1 / norms, out=buffers[0])
    x, following = buffers.flatten(1, 2).numpy()
    gram, polynomial = torch.empty(2, count * columns, columns).numpy()
    for _ in range(ITERATIONS):
        multiply_each(x, x, gram, count, tile, transposed=True)
        multiply_each(gram, gram, polynomial, count, tile, scale=c, left_scale=b)
        multiply_each(x, polynomial, following, count, tile, left_scale=a)
        x, following = following, x
    return torch.from_numpy(x).view(count, rows, columns)


class FusedStepper:
    def __init__(self, engine: FusedEngine, optimizer: Optimizer) -> None:
        tile = tile_for(engine.config.width, engine.config.ffn_width)
        orthogonalise = partial(orthogonalise_tiled, tile=tile) if tile else orthogonalise_any
        self.engine = engine
        self.optimizer = FlatOptimizer([engine.model], [optimizer], orthogonalise)
        self._weights = engine.weights()  # now that the optimiser has moved them

    def take(self, steps: list[Step]) -> Tensor:
        losses = np.empty(len(steps), np.float32)
        for index, step in enumerate(steps):
            loss, gradient = self.engine.loss_and_gradient(
                self._weights, step.batch, step.dropout_seed
            )
            losses[index] = loss / step.scored_tokens
            gradient /= step.scored_tokens
            self.optimizer.step(gradient[None], torch.tensor([[step.lr]]), self.engine.each)
        return torch.from_numpy(losses).sum()
