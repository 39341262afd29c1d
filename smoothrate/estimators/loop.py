"""Train any torch module that maps (batch, length, channels) to (batch, outputs).

The learning rate falls to zero, and a running average of the weights is kept. A part of the sample
is held out, to choose among checkpoints of that average, and among learning rates and decays.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from smoothrate._runkit.checks import InputError
from smoothrate.estimators.options import LoopOptions, as_tuple, grown
from smoothrate.estimators.task import Diverged, Task
from smoothrate.functions.spaces import Floats

_TOKENS_AT_ONCE = 8192


class Checkpoint(TypedDict):
    step: int
    validation_loss: float


@dataclass(frozen=True)
class _Trial:
    """One training run, at its best checkpoint."""

    model: nn.Module
    loss: float
    history: list[Checkpoint]
    details: dict[str, float]


@torch.no_grad()
def _apply(module: nn.Module, x: Tensor) -> Tensor:
    pieces = x.split(max(1, _TOKENS_AT_ONCE // x.shape[1]))
    return torch.cat([module.eval()(piece).reshape(len(piece), -1) for piece in pieces])


def _like(module: nn.Module, array: Floats) -> Tensor:
    return torch.as_tensor(array).to(next(module.parameters()))


def predict_in_pieces(module: nn.Module, x: Floats) -> Floats:
    return _apply(module, _like(module, x)).double().cpu().numpy()


def _optimizer(model: nn.Module, options: LoopOptions, decay: float) -> torch.optim.Optimizer:
    if options.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=decay)
    kind = torch.optim.AdamW if options.optimizer == "adamw" else torch.optim.Adam
    return kind(model.parameters(), betas=(0.9, options.beta2), weight_decay=decay, fused=True)


def _still_falling(errors: list[Tensor]) -> bool:
    """Whether the second half of training lowered the held-out errors by two standard errors."""
    if len(errors) < 2:
        return True
    gains = errors[len(errors) // 2 - 1] - errors[-1]
    return len(gains) > 1 and bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))


class TrainedModule:
    """`project`, if given, maps a module back into its class after each step."""

    def __init__(
        self,
        task: Task,
        options: LoopOptions,
        module: nn.Module,
        project: Callable[[nn.Module], None] | None = None,
    ) -> None:
        if not isinstance(module, nn.Module) or not list(module.parameters()):
            raise InputError(f"got a {type(module).__name__}; build a torch module with parameters")
        self.task, self.options, self._project = task, options, project
        self.model = module.to(task.device)
        size = task.information if options.steps_follow_noise else task.n * task.outputs
        self.steps = options.steps or max(100, grown(options.base_steps, size, options.growth))

    def fit(self, x: Floats, y: Floats) -> None:
        inputs, labels = _like(self.model, x), _like(self.model, y)
        choices = list(product(as_tuple(self.options.lr), as_tuple(self.options.weight_decay)))
        steps = (
            self.steps if len(choices) == 1 else math.ceil(self.steps * self.options.trial_fraction)
        )
        best, failure = None, Diverged()
        for lr, decay in choices:  # each from the same weights, on the same batches
            model = self.model if len(choices) == 1 else copy.deepcopy(self.model)
            try:
                trial = self._train(model, inputs, labels, lr, decay, steps)
            except Diverged as error:
                failure = error
                continue
            if best is None or trial.loss < best.loss:
                best = trial
        if best is None:
            raise failure
        if steps < self.steps:
            chosen = best.details["lr"], best.details["weight_decay"]
            whole = self._train(self.model, inputs, labels, *chosen, self.steps)
            best.details["cut_short"] = False  # more steps have now been tried
            best = min(whole, best, key=lambda trial: trial.loss)
        self.model, self.history, self.details = best.model, best.history, best.details

    def predict(self, x: Floats) -> Floats:
        return predict_in_pieces(self.model, x)

    def _train(
        self, model: nn.Module, x: Tensor, y: Tensor, lr: float, decay: float, steps: int
    ) -> _Trial:
        task, options = self.task, self.options
        held = max(1, len(x) // options.held_out)
        batch = min(len(x) - held, max(min(16, options.batch), options.batch // task.outputs))
        rng, optimizer = np.random.default_rng(task.seed), _optimizer(model, options, decay)
        average, best, best_loss, best_step = copy.deepcopy(model), model, math.inf, 0
        means, current = ([p.detach() for p in m.parameters()] for m in (average, model))
        history, errors = list[Checkpoint](), list[Tensor]()
        for stage in np.array_split(np.arange(1, steps + 1), min(steps, options.checkpoints)):
            drawn = rng.integers(held, len(x), (len(stage), batch))
            model.train()
            for step, rows in zip(stage.tolist(), torch.as_tensor(drawn).to(x.device), strict=True):
                schedule = min(step / options.warmup, 1 - (step - 1) / steps)
                optimizer.param_groups[0]["lr"] = lr * schedule
                optimizer.zero_grad()
                _squared_loss(model(x[rows]), y[rows]).backward()
                optimizer.step()
                if self._project:
                    self._project(model)
                torch._foreach_lerp_(means, current, min(1, 1 / (options.averaged_fraction * step)))
            for kept, buffer in zip(average.buffers(), model.buffers(), strict=True):
                kept.copy_(buffer)
            if self._project:
                self._project(average)
            squares = (_apply(average, x[:held]) - y[:held]).square()
            if not math.isfinite(loss := squares.mean().item()):
                raise Diverged(f"the validation loss was not finite after step {step}")
            errors.append(squares.mean(1))
            history.append({"step": step, "validation_loss": loss})
            if loss < best_loss:
                best, best_loss, best_step = copy.deepcopy(average), loss, step
        details = {"lr": lr, "weight_decay": decay, "steps": steps}
        details["best_is_last"] = best_step == steps
        details["cut_short"] = best_step > 0.8 * steps and _still_falling(errors)
        return _Trial(best, best_loss, history, details)


def _squared_loss(out: Tensor, y: Tensor) -> Tensor:
    if out.shape[0] != len(y) or out.numel() != y.numel():
        raise InputError(f"the module returned {tuple(out.shape)}; return {tuple(y.shape)}")
    return (out.reshape(y.shape) - y).square().mean()
