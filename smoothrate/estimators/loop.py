"""The plain loop, for any torch module that maps (batch, length, channels) to (batch, outputs).

The learning rate falls to zero, and a running average of the weights is kept. A part of the sample
is held out, to choose among checkpoints of that average, and among learning rates and decays.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError
from smoothrate.estimators.interface import Diverged, Task
from smoothrate.estimators.options import LoopOptions, grown

_TOKENS_AT_ONCE = 8192


class Checkpoint(TypedDict):
    step: int
    validation_loss: float


@dataclass(frozen=True)
class _Trial:
    """One training run, at its best checkpoint."""

    state: dict[str, Any]
    loss: float
    history: list[Checkpoint]
    details: dict[str, float]


@torch.no_grad()
def _apply(module: nn.Module, x: Tensor) -> Tensor:
    pieces = x.split(max(1, _TOKENS_AT_ONCE // x.shape[1]))
    return torch.cat([module.eval()(piece).reshape(len(piece), -1) for piece in pieces])


def like(module: nn.Module, array: Floats) -> Tensor:
    """The array in the precision of the module's weights, and on their device."""
    floats = (w for w in module.parameters() if w.is_floating_point() or w.is_complex())
    weight = next(floats, torch.empty(0))
    return torch.tensor(array, dtype=weight.dtype.to_real(), device=weight.device)


def predict_in_pieces(module: nn.Module, x: Floats) -> Floats:
    return _apply(module, like(module, x)).double().cpu().numpy()


def _optimizer(weights: list[Any], options: LoopOptions, decay: float) -> torch.optim.Optimizer:
    if options.optimizer == "sgd":
        return torch.optim.SGD(weights, momentum=0.9, weight_decay=decay)
    kind = torch.optim.AdamW if options.optimizer == "adamw" else torch.optim.Adam
    fused = all(weight.is_floating_point() for weight in weights)
    return kind(weights, betas=(0.9, options.beta2), weight_decay=decay, fused=fused)


def _state(model: nn.Module) -> dict[str, Any]:
    return copy.deepcopy(model.state_dict())


def _exchange(these: list[Tensor], those: list[Tensor]) -> None:
    for this, that in zip(these, those, strict=True):
        kept = this.clone()
        this.copy_(that)
        that.copy_(kept)


def _still_falling(errors: list[Tensor]) -> bool:
    """Whether the second half of training lowered the held-out errors by two standard errors."""
    if len(errors) < 2:
        return True
    gains = errors[len(errors) // 2 - 1] - errors[-1]
    return len(gains) > 1 and bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))


class PlainLoop:
    """`project`, if given, maps a module back into its class after each step.

    Only the module's state is ever copied, since many a module cannot be.
    """

    def __init__(
        self,
        task: Task,
        options: LoopOptions,
        module: nn.Module,
        project: Callable[[nn.Module], None] | None = None,
    ) -> None:
        self.task, self.options, self._project = task, options, project
        self.model = module.to(task.device)
        size = task.information if options.steps_follow_noise else task.n * task.outputs
        self.steps = options.steps or max(100, grown(options.base_steps, size, options.growth))

    def fit(self, x: Floats, y: Floats) -> None:
        inputs, labels = like(self.model, x), like(self.model, y)
        choices = self.options.choices()
        steps = (
            self.steps if len(choices) == 1 else math.ceil(self.steps * self.options.trial_fraction)
        )
        best, failure, start = None, Diverged(), _state(self.model)
        for lr, decay in choices:  # each from the same weights, on the same batches
            try:
                trial = self._train(start, inputs, labels, lr, decay, steps)
            except Diverged as error:
                failure = error
                continue
            if best is None or trial.loss < best.loss:
                best = trial
        if best is None:
            raise failure
        if steps < self.steps:
            chosen = best.details["lr"], best.details["weight_decay"]
            whole = self._train(start, inputs, labels, *chosen, self.steps)
            best.details["cut_short"] = False  # more steps have now been tried
            best = min(whole, best, key=lambda trial: trial.loss)
        self.model.eval().load_state_dict(best.state)
        self.model.zero_grad()
        self.history, self.details = best.history, best.details

    def predict(self, x: Floats) -> Floats:
        return predict_in_pieces(self.model, x)

    def _train(
        self, start: dict[str, Any], x: Tensor, y: Tensor, lr: float, decay: float, steps: int
    ) -> _Trial:
        task, options, model = self.task, self.options, self.model
        model.load_state_dict(start)
        weights = [w for w in model.parameters() if w.requires_grad and not is_lazy(w)]
        held = max(1, len(x) // options.held_out)
        outputs = options.batch_size(y.numel())
        batch = min(len(x) - held, max(min(16, outputs), outputs // task.outputs))
        rng, optimizer = np.random.default_rng(task.seed), _optimizer(weights, options, decay)
        best, best_loss, best_step = start, math.inf, 0
        current = [weight.detach() for weight in weights]
        means = [weight.clone() for weight in current]
        history, errors = list[Checkpoint](), list[Tensor]()
        for stage in np.array_split(np.arange(1, steps + 1), min(steps, options.checkpoints)):
            drawn = rng.integers(held, len(x), (len(stage), batch))
            model.train()
            for step, rows in zip(stage.tolist(), torch.as_tensor(drawn).to(x.device), strict=True):
                schedule = min(step / options.warmup, 1 - (step - 1) / steps)
                optimizer.param_groups[0]["lr"] = lr * schedule
                optimizer.zero_grad()
                squared_loss(model(x[rows]), y[rows]).backward()
                for weight in weights:
                    if weight.grad is not None and weight.grad.is_sparse:
                        weight.grad = weight.grad.to_dense()
                optimizer.step()
                if self._project:
                    self._project(model)
                torch._foreach_lerp_(means, current, min(1, 1 / (options.averaged_fraction * step)))
            _exchange(current, means)
            if self._project:
                self._project(model)
            squares = (_apply(model, x[:held]) - y[:held]).square()
            if not math.isfinite(loss := squares.mean().item()):
                raise Diverged(f"the validation loss was not finite after step {step}")
            errors.append(squares.mean(1))
            history.append({"step": step, "validation_loss": loss})
            if loss < best_loss:
                best, best_loss, best_step = _state(model), loss, step
            _exchange(current, means)
        details = {"lr": lr, "weight_decay": decay, "steps": steps}
        details["best_is_last"] = best_step == steps
        details["cut_short"] = best_step > 0.8 * steps and _still_falling(errors)
        return _Trial(best, best_loss, history, details)


def squared_loss(out: Tensor, y: Tensor) -> Tensor:
    if out.shape[:1] not in ((), y.shape[:1]) or out.numel() != y.numel():
        raise InputError(f"the module returned {tuple(out.shape)}; return {tuple(y.shape)}")
    return (out.reshape(y.shape) - y).square().mean()
