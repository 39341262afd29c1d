"""Steps on a CPU without autograd: the fused engine's gradient goes straight to the optimiser."""

import numpy as np
import torch
from torch import Tensor

from grokadd.models.fused.engine import FusedEngine
from grokadd.models.fused.products import ThreadScratch, multiply_each, tile_for
from grokadd.training.optimizer import (
    ITERATIONS,
    QUINTIC,
    SMALLEST_NORM,
    FlatOptimizer,
    Optimizer,
    orthogonalise_any,
)
from grokadd.training.steps import Step
from smoothrate._runkit.simd import Length


class TiledOrthogonaliser:
    """`orthogonalise_any` by our own kernel, which takes tall matrices without a transpose.

    Fresh pages would cost half as much as the products, so each thread keeps its memory. A result
    therefore lasts only until that thread's next call.
    """

    def __init__(self, tile: Length) -> None:
        self._tile, self._scratch = tile, ThreadScratch()

    def __call__(self, matrices: Tensor) -> Tensor:
        count, rows, columns = matrices.shape
        if rows < columns:
            return self(matrices.mT).mT
        scratch, tile, (a, b, c) = self._scratch.own, self._tile, QUINTIC
        scratch.reset()
        x, following = (scratch.take(count * rows, columns) for _ in range(2))
        gram, polynomial = (scratch.take(count * columns, columns) for _ in range(2))
        np.copyto(x.reshape(count, rows, columns), matrices.numpy())
        flat = torch.from_numpy(x).view(count, -1)
        flat *= 1 / torch.linalg.vector_norm(flat, dim=1, keepdim=True).clamp(min=SMALLEST_NORM)
        for _ in range(ITERATIONS):
            multiply_each(x, x, gram, count, tile, transposed=True)
            multiply_each(gram, gram, polynomial, count, tile, scale=c, left_scale=b)
            multiply_each(x, polynomial, following, count, tile, left_scale=a)
            x, following = following, x
        return torch.from_numpy(x).view(count, rows, columns)


class FusedStepper:
    def __init__(self, engine: FusedEngine, optimizer: Optimizer) -> None:
        tile = tile_for(engine.config.width, engine.config.ffn_width)
        orthogonalise = TiledOrthogonaliser(tile) if tile else orthogonalise_any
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
        return torch.from_numpy(losses).double().sum()
