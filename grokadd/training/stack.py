"""Train a stack of models in steps of fixed shapes that read nothing back from the device.

On a GPU even a single run is a stack, of one. Its problems stay on the device, and the host sends
only their row numbers, for a block of steps at a time. The step is replayed as CUDA graphs, which
launch its hundreds of small operations at once.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grokadd.models.engines import UNSCORED, pinned_kernels
from grokadd.models.stacked.choice import training_pass
from grokadd.models.transformer import Transformer
from grokadd.tasks.task import Problems, Sequences, Task
from grokadd.training.optimizer import FlatOptimizer, Optimizer
from grokadd.training.ranks import Ranks
from grokadd.training.sampling import Rows

_log = logging.getLogger(__name__)
CHECKED_STEPS = 3
_TOLERANCE = 0.1  # of a tensor's change; a GPU sums in no fixed order, and Muon magnifies that

Work = Callable[[], object]
Capture = Callable[[Work], Work]


class CaptureFailed(RuntimeError):
    """Training ends, since torch may leave its allocator and generators in the capture."""


def capture_cuda_graph(work: Work) -> Work:
    """The work must keep all its inputs and outputs in tensors that outlive it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()  # libraries set themselves up for a stream on first use, which cannot be captured
        try:
            # Under torchrun, a thread of NCCL's makes calls that would spoil a global capture.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                work()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise CaptureFailed(
                f"the step could not be captured as a CUDA graph ({reason}); start again with "
                "--no-graphs, or graphs=False, and the run resumes"
            ) from error
    torch.cuda.current_stream().wait_stream(side)
    return graph.replay


def checked_replay(
    parts: list[Work],
    capture: Capture,
    state: Sequence[Tensor],
    rehearse: Callable[[list[Work]], object],
) -> list[Work]:
    """Replays of a step's `parts` if they do what the parts do, and else the parts themselves.

    Arguments:
        parts: They read and write fixed tensors.
        capture: Records a part. It may run it.
        state: All that a step changes. It is left as it was.
        rehearse: Takes a few steps, on different inputs, by the parts that it is given.
    """
    start = [tensor.clone() for tensor in state]

    def changes(work: list[Work]) -> list[Tensor]:
        try:
            rehearse(work)
            return [
                (now - then).nan_to_num(0, 0, 0) for now, then in zip(state, start, strict=True)
            ]
        finally:
            torch._foreach_copy_(list(state), start)

    expected = changes(parts)
    gc.collect()  # an earlier stack's graph, if it were freed during a capture, would spoil it
    try:
        replays = [capture(part) for part in parts]
    finally:
        torch._foreach_copy_(list(state), start)
    pairs = zip(changes(replays), expected, strict=True)
    if any((found - wanted).norm() > _TOLERANCE * wanted.norm() for found, wanted in pairs):
        _log.warning("note: training without a CUDA graph, whose steps differ from eager ones")
        return parts
    return replays


MOST_SEQUENCES = 32_768  # in a step; CUDA's attention kernels take fewer than 2¹⁶
_ENCODED_AT_ONCE = 65_536


def _pieces(problems: Problems) -> list[Problems]:
    return np.split(problems, range(_ENCODED_AT_ONCE, len(problems), _ENCODED_AT_ONCE))


def input_shape(task: Task, problems: Problems, batch: int) -> tuple[int, int]:
    """The batch, and the most positions that any batch of these training problems needs."""
    if task.drawn:
        return batch, task.max_length - 1
    return batch, max(int(task.encode(piece).stop.max()) for piece in _pieces(problems))


def table_of(
    spell: Callable[[Problems], Sequences], problems: Problems, length: int, also_without_end: bool
) -> Tensor:
    """Inputs and targets, (rows, 2, length), with a row for each problem.

    `also_without_end` adds all the rows once more, with their end tokens unscored.
    """
    table = np.zeros((1 + also_without_end, len(problems), 2, length), np.int32)
    table[:, :, 1], start = UNSCORED, 0
    for piece in map(spell, _pieces(problems)):
        rows, tokens = slice(start, start := start + len(piece)), piece.tokens
        part = table[:, rows, :, : tokens.shape[1] - 1]
        part[:, :, 0] = tokens[:, :-1]
        forms = piece, piece.scoring_last(np.zeros(len(piece), bool))
        for targets, form in zip(part[:, :, 1], forms, strict=False):
            np.copyto(targets, tokens[:, 1:], where=form.scored_mask())
    return torch.from_numpy(table).flatten(0, 1)


@dataclass(frozen=True)
class Block:
    """One model's next steps."""

    table: Tensor  # from `table_of`, on the device
    rows: Rows  # (steps, batch), over all ranks
    seeds: list[int]  # of dropout; a batch apart, since each rank adds its place in the batch
    rates: list[float]

    def varied(self) -> "Block":
        """A few steps that differ, even if this block has only one, to expose a stale input."""
        steps = range(CHECKED_STEPS)
        return Block(
            self.table,
            self.rows.take(steps, axis=0, mode="wrap"),
            [self.seeds[0] + step for step in steps],
            [self.rates[0] / (1 + step) for step in steps],
        )


Inputs = list[tuple[Tensor, Tensor, Any]]  # each step's tokens, learning rates and seeds


class Stack:
    """Models that take their steps together.

    A step has two parts, between which the ranks add up their gradients. So no graph holds an
    exchange with another process.

    Arguments:
        models: Those that `can_stack`, and that a `FlatOptimizer` takes.
        optimizers: One for each model.
        shape: The problems of a batch, and the positions that all are padded to.
        ranks: They share each batch.
        capture: Records the step for replay, on its first use; None for eager steps.
    """

    def __init__(
        self,
        models: Sequence[Transformer],
        optimizers: Sequence[Optimizer],
        shape: tuple[int, int],
        ranks: Ranks,
        capture: Capture | None = None,
    ) -> None:
        count, device, (batch, length) = len(models), models[0].device, shape
        self._ranks, self._mine = ranks, ranks.share(batch)
        own_shape = count, self._mine.stop - self._mine.start, length
        self.network = training_pass(models[0], own_shape)
        self.optimizer = FlatOptimizer(models, optimizers)
        # A replayed step finds its inputs, and leaves its results, where the captured one did.
        self._tokens = torch.zeros(count, batch, 2, length, dtype=torch.int32, device=device)
        self._lr = torch.zeros(count, 1, device=device)
        self._gradient = torch.zeros_like(self.optimizer.weights)
        self._losses = torch.zeros(count, dtype=torch.float64, device=device)
        self._capture = capture
        self._replays: list[Work] = []

    @property
    def replays(self) -> bool:
        """Whether the step was captured, and passed its check."""
        return bool(self._replays)

    @property
    def eager(self) -> list[Work]:
        return [self._differentiate, self._update]

    def _differentiate(self) -> None:
        mine = self._tokens[:, self._mine]
        losses, gradient = self.network.differentiate(self.optimizer.weights, mine)
        scored = (self._tokens[:, :, 1] != UNSCORED).sum(dim=(1, 2))
        torch.div(gradient, scored[:, None], out=self._gradient)
        self._losses.add_(losses / scored)

    def _update(self) -> None:
        self.optimizer.step(self._gradient, self._lr)

    def send(self, blocks: Sequence[Block]) -> Inputs:
        """Gather the batches on the device."""
        device = self._lr.device
        rows = torch.from_numpy(np.stack([block.rows for block in blocks])).to(device)
        rates = torch.tensor([block.rates for block in blocks], dtype=torch.float32, device=device)
        gathered = [block.table[own] for block, own in zip(blocks, rows, strict=True)]
        by_step = zip(*(block.seeds for block in blocks), strict=True)
        seeds = self.network.send_seeds([[s + self._mine.start for s in step] for step in by_step])
        return list(zip(torch.stack(gathered, dim=1), rates.T[..., None], seeds, strict=True))

    def run(self, inputs: Inputs, parts: list[Work], rehearsal: bool = False) -> None:
        """Each rank rehearses by itself, so that the ranks need not agree on what they replay."""
        differentiate, update = parts
        self._losses.zero_()
        for tokens, rates, seeds in inputs:
            self._tokens.copy_(tokens)
            self._lr.copy_(rates)
            self.network.draw_masks(seeds)
            differentiate()
            if not rehearsal:
                self._ranks.add_up(self._gradient)
            update()

    def take(self, blocks: Sequence[Block]) -> Tensor:
        """Take a block of steps for each model.

        Returns this rank's part of each model's summed mean losses; NaN if a weight is not finite.
        """
        with pinned_kernels(self._lr.device):
            if self._capture is not None:
                varied = self.send([block.varied() for block in blocks])
                rehearse = partial(self.run, varied, rehearsal=True)
                state = [*self.optimizer.state(), self._losses.zero_()]
                parts = checked_replay(self.eager, self._capture, state, rehearse)
                self._capture, self._replays = None, [] if parts == self.eager else parts
            self.run(self.send(blocks), self._replays or self.eager)
        return self._losses + 0 * self.optimizer.weights.sum(dim=1)
