"""Train any torch module that maps (batch, length, channels) to (batch, outputs).

AdamW with a rate that falls to zero, and a running average of the weights. An eighth of the
sample is held out to choose among 20 checkpoints of that average.
"""

import copy
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from smoothrate._runkit.checks import InputError
from smoothrate.estimators.task import Diverged, Task
from smoothrate.functions.spaces import Floats

_CHECKPOINTS, _HELD_OUT, _WARMUP, _AVERAGED_SHARE = 20, 8, 20, 0.1
_TOKENS_AT_ONCE = 8192


@torch.no_grad()
def _apply(module: nn.Module, x: Tensor) -> Tensor:
    pieces = x.split(max(1, _TOKENS_AT_ONCE // x.shape[1]))
    return torch.cat([module.eval()(piece).reshape(len(piece), -1) for piece in pieces])


def _like(module: nn.Module, array: Floats) -> Tensor:
    return torch.as_tensor(array).to(next(module.parameters()))


def predict_in_pieces(module: nn.Module, x: Floats) -> Floats:
    return _apply(module, _like(module, x)).double().cpu().numpy()


class TrainedModule:
    """`project`, if given, maps a module back into its class after each step."""

    def __init__(
        self, task: Task, module: nn.Module, project: Callable[[nn.Module], None] | None = None
    ) -> None:
        if not isinstance(module, nn.Module) or not list(module.parameters()):
            raise InputError(f"got a {type(module).__name__}; build a torch module with parameters")
        self.task, self.model, self._project = task, module.to(task.device), project

    def _loss(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.model(x)
        if out.shape[0] != len(y) or out.numel() != y.numel():
            raise InputError(f"the module returned {tuple(out.shape)}; return {tuple(y.shape)}")
        return (out.reshape(y.shape) - y).square().mean()

    def fit(self, x: Floats, y: Floats) -> None:
        task, rule, model = self.task, self.task._rule, self.model
        inputs, labels, held = _like(model, x), _like(model, y), max(1, len(x) // _HELD_OUT)
        steps = rule.loop_step_count(task._information)
        batch = min(len(x) - held, max(16, rule.loop_batch // task.outputs))
        rng = np.random.default_rng(task.seed)
        adam = torch.optim.AdamW(
            model.parameters(), betas=(0.9, 0.99), weight_decay=rule.loop_decay, fused=True
        )
        average, best, best_loss, best_step = copy.deepcopy(model), model, math.inf, 0
        means, current = ([p.detach() for p in m.parameters()] for m in (average, model))
        for stage in np.array_split(np.arange(1, steps + 1), _CHECKPOINTS):
            rows = torch.as_tensor(
                rng.integers(held, len(x), (len(stage), batch)), device=task.device
            )
            model.train()
            for step, chosen in zip(stage.tolist(), rows, strict=True):
                shape = min(step / _WARMUP, 1 - (step - 1) / steps)
                adam.param_groups[0]["lr"] = rule.loop_rate * shape
                adam.zero_grad()
                self._loss(inputs[chosen], labels[chosen]).backward()
                adam.step()
                if self._project:
                    self._project(model)
                torch._foreach_lerp_(means, current, min(1, 1 / (_AVERAGED_SHARE * step)))
            for kept, buffer in zip(average.buffers(), model.buffers(), strict=True):
                kept.copy_(buffer)
            if self._project:
                self._project(average)
            loss = (_apply(average, inputs[:held]) - labels[:held]).square().mean().item()
            if not math.isfinite(loss):
                raise Diverged(f"the validation loss was not finite after step {stage[-1]}")
            if loss < best_loss:
                best, best_loss, best_step = copy.deepcopy(average), loss, int(stage[-1])
        self.model = best
        self.details: dict[str, float] = {"best_is_last": best_step == steps}

    def predict(self, x: Floats) -> Floats:
        return predict_in_pieces(self.model, x)
