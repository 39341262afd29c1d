"""Run a model's passes on a team of threads.

A batch is cut into chunks, each computed whole by one thread with single-threaded BLAS. So threads
meet once a pass, and activations stay in cache. Chunks are summed in order, whichever ends first.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grokadd.models.fused import kernels
from grokadd.models.fused.kernels import Array32
from grokadd.models.fused.network import LONGEST_VECTOR, Arrays, Pass, pack, with_transposes
from grokadd.models.fused.products import Scratch, ThreadScratch
from grokadd.models.model import ComputedApart, FlatLayout
from grokadd.models.transformer import Transformer
from grokadd.tasks.task import Sequences
from smoothrate._runkit.threads import ThreadTeam

_SMALLEST_CHUNK, _LARGEST_CHUNK = 32, 128  # sequences
_SHORT = 16  # tokens; a chunk of such sequences may be twice as large


def _chunk_size(batch: Sequences, threads: int) -> int:
    """Equal chunks, and as many for each thread, so that none waits for another."""
    largest = _LARGEST_CHUNK * (2 if batch.tokens.shape[1] <= _SHORT else 1)
    chunks = threads * math.ceil(len(batch) / (threads * largest))
    return max(math.ceil(len(batch) / chunks), _SMALLEST_CHUNK)


def can_fuse(model: Transformer) -> bool:
    """The kernels hold a head in one vector, add a vector for each place, and call no hook."""
    hooked = any(point.hooked for point in model.hook_points().values())
    return (
        model.config.head_width <= LONGEST_VECTOR
        and model.config.position_code not in ("rotary", "coupled")
        and not hooked
    )


class FusedEngine:
    """Reads the model's weights at each call, so it sees every update of the optimiser."""

    def __init__(self, model: Transformer, team: ThreadTeam) -> None:
        self.model, self.config, self.team = model, model.config, team
        self.layout = FlatLayout(model)
        self._chunk_gradients: list[tuple[Tensor, Arrays]] = []
        self._transposes, self._scratch = Scratch(), ThreadScratch()

    def weights(self) -> Arrays:
        """The model's tensors as arrays that share their memory."""
        return {name: value.numpy() for name, value in self.model.state_dict().items()}

    def _for_a_pass(self, weights: Arrays) -> Arrays:
        table = weights["embedding.weight"] * np.float32(self.config.embedding_factor)
        return with_transposes(weights | {"embedding.weight": table}, self._transposes)

    def _may_share(self, training: bool) -> bool:
        """In training, shared rows would share what is drawn for them."""
        return not (training and self.config.dropout)

    def batches(self, steps: Sequence[Sequences]) -> Sequence[Sequences]:
        return steps

    def each(self, work: Callable[[Any], object], items: Iterable[Any]) -> list[object]:
        return self.team.each(work, items)

    def logits(self, sequences: Sequences, seed: int | None = None, offset: int = 0) -> Array32:
        """Logits at the scored positions of each sequence, stacked; with dropout, given a seed."""
        weights, share = self._for_a_pass(self.weights()), self._may_share(seed is not None)

        def chunk(start: int) -> Array32:
            rows, scratch = (
                pack(sequences[start : start + _LARGEST_CHUNK], share),
                self._scratch.own,
            )
            return (
                Pass(self.config, weights, {}, rows, scratch, seed, offset + start)
                .logits()[0]
                .copy()
            )

        return np.concatenate(self.team.each(chunk, range(0, len(sequences), _LARGEST_CHUNK)))

    def _joined(self, value: Tensor, gradient: Callable[[Tensor], Tensor]) -> Tensor:
        parameters = map(self.model.get_parameter, self.layout.shapes)
        return ComputedApart.apply(
            value, lambda d_value: self.layout.views(gradient(d_value)).values(), *parameters
        )

    def summed_loss(self, batch: Sequences, seed: int, offset: int = 0) -> Tensor:
        """Cross-entropy summed over the scored positions, with dropout, ready for `backward`."""
        loss, gradient = self.loss_and_gradient(self.weights(), batch, seed, offset)
        return self._joined(torch.tensor(loss), gradient.clone().mul)

    def training_logits(
        self, batch: Sequences, seed: int, offset: int = 0
    ) -> tuple[Tensor, Tensor]:
        """No activations are kept, so `backward` takes the forward pass again."""
        weights = self.weights()

        def gradient(d_logits: Tensor) -> Tensor:
            return self.loss_and_gradient(weights, batch, seed, offset, d_logits.numpy())[1].clone()

        logits = torch.from_numpy(self.logits(batch, seed % 2**32, offset))
        return self._joined(logits, gradient), torch.from_numpy(batch.targets()).long()

    def loss_and_gradient(
        self,
        weights: Arrays,
        batch: Sequences,
        seed: int,
        offset: int = 0,
        d_logits: Array32 | None = None,
    ) -> tuple[float, Tensor]:
        """The summed loss, and its gradient in `layout`, which the next call overwrites.

        Given `d_logits`, the gradient is that of the loss that they come from.
        """
        weights = self._for_a_pass(weights)
        size = _chunk_size(batch, self.team.size)
        starts = range(0, len(batch), size)
        while len(self._chunk_gradients) < len(starts):
            flat = torch.empty(self.layout.size)
            views = {name: view.numpy() for name, view in self.layout.views(flat).items()}
            self._chunk_gradients.append((flat, views))

        def chunk(start: int) -> float:
            part = batch[start : start + size]
            rows = pack(part, self._may_share(training=True))
            flat, gradients = self._chunk_gradients[start // size]
            flat.zero_()
            with np.errstate(all="ignore"):  # divergence is read from the loss
                logits, backward = Pass(
                    self.config, weights, gradients, rows, self._scratch.own,
                    seed % 2**32, offset + start,
                ).logits()  # fmt: skip
                losses = np.zeros(rows.scored, np.float32)
                if d_logits is None:
                    kernels.cross_entropy(logits, part.targets(), losses)
                else:
                    logits[:] = d_logits[(batch.stop - batch.first)[:start].sum() :][: rows.scored]
                backward(logits)
            return float(losses.sum())

        loss = sum(self.team.each(chunk, starts))
        gradient, views = self._chunk_gradients[0]
        for flat, _ in self._chunk_gradients[1 : len(starts)]:
            gradient += flat
        views["embedding.weight"] *= self.config.embedding_factor
        return loss, gradient
