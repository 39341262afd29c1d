"""Train a stack of models in steps of fixed shapes that read nothing back from the device.

On a GPU even a single run is a stack, of one. Its step is replayed as a CUDA graph, which launches
its hundreds of small operations at once.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from grokadd.models.engines import UNSCORED, precision_of, products_in
from grokadd.models.model import Model
from grokadd.models.stacked import StackedTransformer
from grokadd.models.transformer import Transformer
from grokadd.tasks.task import Problems, Task
from grokadd.training.optimizer import FlatOptimizer, Optimizer
from grokadd.training.steps import Step

_log = logging.getLogger(__name__)
CHECKED_STEPS = 3
_TOLERANCE = 0.1  # of a tensor's change; a GPU sums in no fixed order, and Muon magnifies that

Work = Callable[[], object]
Capture = Callable[[Work], Work]


def capture_cuda_graph(step: Work) -> Work:
    """The step must keep all its inputs and outputs in tensors that outlive it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()  # libraries set themselves up for a stream on first use, which cannot be captured
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def checked_replay(
    step: Work, capture: Capture, state: Sequence[Tensor], rehearse: Callable[[Work], object]
) -> Work:
    """A replay of `step` if it does what `step` does, and else `step` itself.

    Arguments:
        step: Reads and writes fixed tensors.
        capture: Records a step. It may run it.
        state: All that a step changes. It is left as it was.
        rehearse: Takes a few steps, on different inputs, by the function that it is given.
    """
    start = [tensor.clone() for tensor in state]

    def changes(work: Work) -> list[Tensor]:
        try:
            rehearse(work)
            return [
                (now - then).nan_to_num(0, 0, 0) for now, then in zip(state, start, strict=True)
            ]
        finally:
            torch._foreach_copy_(list(state), start)

    expected = changes(step)
    try:
        replay = capture(step)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        _log.warning("note: training without a CUDA graph, whose capture failed: %s", reason)
        return step
    finally:
        torch._foreach_copy_(list(state), start)
    pairs = zip(changes(replay), expected, strict=True)
    if any((found - wanted).norm() > _TOLERANCE * wanted.norm() for found, wanted in pairs):
        _log.warning("note: training without a CUDA graph, whose steps differ from eager ones")
        return step
    return replay


MOST_SEQUENCES = 32_768  # in a step; CUDA's attention kernels take fewer than 2¹⁶
_ENCODED_AT_ONCE = 65_536


def can_stack(model: Model) -> bool:
    """`StackedTransformer` never calls `forward`, and has the layers with norms only."""
    return isinstance(model, Transformer) and model.is_stock and model.config.is_stackable


def input_shape(task: Task, problems: Problems, batch: int) -> tuple[int, int]:
    """The batch, and the most positions that any batch of these training problems needs."""
    if task.drawn:
        return batch, task.max_length - 1
    pieces = np.split(problems, range(_ENCODED_AT_ONCE, len(problems), _ENCODED_AT_ONCE))
    return batch, max(int(task.encode(piece).stop.max()) for piece in pieces)


def _varied(tokens: Tensor, seeds: Tensor, rates: Tensor) -> list[Tensor]:
    """A few steps with inputs that differ, even if only one was sent, to expose a stale input."""
    count = torch.arange(CHECKED_STEPS, dtype=torch.int32, device=tokens.device)
    chosen = count % len(tokens)
    return [
        tokens[chosen],
        seeds[chosen] + count[:, None],
        rates[chosen] / (1 + count[:, None, None]),
    ]


class Stack:
    """Models that take their steps together.

    Arguments:
        models: Those that `can_stack`, and that a `FlatOptimizer` takes.
        optimizers: One for each model.
        shape: The problems of a batch, and the positions that all are padded to.
        capture: Records the step for replay, on its first use; None for eager steps.
    """

    def __init__(
        self,
        models: Sequence[Transformer],
        optimizers: Sequence[Optimizer],
        shape: tuple[int, int],
        capture: Capture | None = None,
    ) -> None:
        count, device, (batch, length) = len(models), models[0].device, shape
        self.network = StackedTransformer(models[0].config, batch, length, device)
        self.optimizer = FlatOptimizer(models, optimizers)
        self._precision, self._precise = precision_of(models[0]), models[0].precise_loss
        # A replayed step finds its inputs, and leaves its losses, where the captured one did.
        self._tokens = torch.zeros(count, 2, batch, length, dtype=torch.int32, device=device)
        self._seeds = torch.zeros(count, dtype=torch.int32, device=device)
        self._lr = torch.zeros(count, 1, device=device)
        self._losses = torch.zeros(count, dtype=torch.float64, device=device)
        self._capture = capture
        self._work: Work | None = None if capture else self.step

    @property
    def replays(self) -> bool:
        """Whether the step was captured, and passed its check."""
        return self._work not in (None, self.step)

    def step(self) -> None:
        """One update of every model, from the inputs in place."""
        weights = self.optimizer.weights.detach().requires_grad_()
        inputs, targets = self._tokens.long().unbind(1)
        with products_in(self._precision, weights.device):
            logits = self.network.logits(self.optimizer.layout.views(weights), inputs, self._seeds)
        logits = logits.flatten(0, 1).to(torch.float64 if self._precise else torch.float32)
        losses = functional.cross_entropy(
            logits, targets.flatten(), ignore_index=UNSCORED, reduction="none"
        )
        means = losses.view(len(weights), -1).sum(dim=1) / (targets != UNSCORED).sum(dim=(1, 2))
        (gradient,) = torch.autograd.grad(means.sum(), weights)
        self.optimizer.step(gradient, self._lr)
        self._losses.add_(means.detach())

    def send(self, steps: Sequence[Sequence[Step]]) -> list[Tensor]:
        """Each model's next steps as tokens, seeds and learning rates on the device, by step."""
        tokens = np.zeros((len(steps[0]), *self._tokens.shape), np.int32)
        tokens[:, :, 1] = UNSCORED
        for model, own_steps in enumerate(steps):
            for (inputs, targets), step in zip(tokens[:, model], own_steps, strict=True):
                rows, scored = step.batch.tokens, step.batch.scored_mask()
                inputs[:, : scored.shape[1]] = rows[:, :-1]
                targets[:, : scored.shape[1]] = np.where(scored, rows[:, 1:], UNSCORED)
        by_step = list(zip(*steps, strict=True))
        seeds = np.array([[step.dropout_seed for step in row] for row in by_step]).astype(np.int32)
        rates = np.array([[[step.lr] for step in row] for row in by_step], np.float32)
        return [torch.from_numpy(array).to(self._lr.device) for array in (tokens, seeds, rates)]

    def run(self, inputs: Sequence[Tensor], work: Work) -> None:
        """`work` once for each step of what `send` returned."""
        self._losses.zero_()
        for values in zip(*inputs, strict=True):
            for place, value in zip((self._tokens, self._seeds, self._lr), values, strict=True):
                place.copy_(value)
            work()

    def take_each(self, steps: Sequence[Sequence[Step]]) -> Tensor:
        """Take as many steps for each model. Returns each one's summed mean losses."""
        inputs = self.send(steps)
        if self._work is None and self._capture is not None:
            rehearse = partial(self.run, _varied(*inputs))
            state = [*self.optimizer.state(), self._losses.zero_()]
            self._work = checked_replay(self.step, self._capture, state, rehearse)
        self.run(inputs, self._work or self.step)
        return self._losses.clone()

    def take(self, steps: list[Step]) -> Tensor:
        """A stack of one model is a `Stepper`."""
        return self.take_each([steps])[0]
