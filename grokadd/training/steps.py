"""What it takes to train for a few steps, and the way that works for any model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from grokadd.models.engines import Engine
from grokadd.tasks.task import Sequences
from grokadd.training.optimizer import Optimizer
from grokadd.training.own_parts import Loss, OwnOptimizer, own_loss
from grokadd.training.ranks import Ranks
from smoothrate._runkit.seeds import seeded


@dataclass(frozen=True)
class Step:
    batch: Sequences  # over all ranks
    dropout_seed: int
    lr: float
    number: int = 0

    @property
    def scored_tokens(self) -> int:
        return int((self.batch.stop - self.batch.first).sum())


class Stepper(Protocol):
    """It fixes which parameters are trained, so make another after freezing one."""

    def take(self, steps: list[Step]) -> Tensor:
        """Update the model. Returns this rank's part of the steps' summed mean losses.

        The sum is in float64, so that it does not depend on how steps are cut into blocks.
        """


class _Objective(nn.Module):
    """The loss as a module that owns the parameters, which is what DDP wraps."""

    def __init__(self, engine: Engine, loss: Loss | None) -> None:
        super().__init__()
        self.model, self.engine, self.loss = engine.model, engine, loss

    def forward(self, batch: Any, seed: int, offset: int) -> Tensor:
        if self.loss is None:
            return self.engine.summed_loss(batch, seed, offset)
        logits, targets = self.engine.training_logits(batch, seed, offset)
        with seeded(seed + offset, self.model.device.type):
            precise = logits.double() if self.model.precise_loss else logits.float()
            return own_loss(self.loss, precise, targets) * len(targets)


class AutogradStepper:
    """`backward`, then the optimiser: for any model, and any number of ranks."""

    def __init__(
        self, engine: Engine, optimizer: Optimizer, ranks: Ranks, loss: Loss | None = None
    ) -> None:
        self.engine, self.optimizer, self.ranks = engine, optimizer, ranks
        self._objective = ranks.wrap(_Objective(engine, loss), engine.model.users_own)
        self._last: tuple[Sequences | None, Any] = (None, None)  # a batch, and the engine's form

    def _prepared(self, steps: list[Step], mine: slice) -> Sequence[Any]:
        """A full batch comes again at every step, and is prepared once."""
        if all(step.batch is self._last[0] for step in steps):
            return [self._last[1]] * len(steps)
        batches = self.engine.batches([step.batch[mine] for step in steps])
        self._last = steps[-1].batch, batches[-1]
        return batches

    def take(self, steps: list[Step]) -> Tensor:
        mine, losses = self.ranks.share(len(steps[0].batch)), []
        for step, batch in zip(steps, self._prepared(steps, mine), strict=True):
            loss = self._objective(batch, step.dropout_seed, mine.start) / step.scored_tokens
            (loss * self.ranks.count).backward()  # DDP averages over ranks, and we need the sum
            if isinstance(self.optimizer, OwnOptimizer):
                self.optimizer.update(step.lr, step.number, step.dropout_seed, self.engine.each)
            else:
                self.optimizer.step(step.lr, self.engine.each)
            losses.append(loss.detach())
        return torch.stack(losses).double().sum()
