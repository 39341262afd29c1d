"""Train any torch module that maps (batch, length, channels) to (batch, outputs).

The learning rate falls to zero, and a running average of the weights is kept. A part of the sample
is held out, to choose among checkpoints of that average, and among learning rates and decays.
`OwnModule` makes a user's module, as people write them, ready for this loop.
"""

import copy
import math
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.seeds import seeded
from smoothrate.estimators.interface import Diverged, Standardised, Task, units_for
from smoothrate.estimators.options import LoopOptions, as_tuple, grown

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


class TrainedModule:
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
        choices = list(product(as_tuple(self.options.lr), as_tuple(self.options.weight_decay)))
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
        batch = min(len(x) - held, max(min(16, options.batch), options.batch // task.outputs))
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
                _squared_loss(model(x[rows]), y[rows]).backward()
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


def _squared_loss(out: Tensor, y: Tensor) -> Tensor:
    if out.shape[:1] not in ((), y.shape[:1]) or out.numel() != y.numel():
        raise InputError(f"the module returned {tuple(out.shape)}; return {tuple(y.shape)}")
    return (out.reshape(y.shape) - y).square().mean()


_TRIED_ROWS = 64
# Nodes of torch's graph: those with a bounded range, and those that leave a range bounded.
_BOUNDING = re.compile("Sigmoid|Tanh|Softplus|Exp[^a]|Relu|Abs|Clamp|Hardtanh|Hardsigmoid")
_PASSING = re.compile("View|Squeeze|Unsqueeze|Select|Slice|Mul|Div|Add[^m]|Sub|Neg|Mean|Sum")
_trained = WeakIdKeyDictionary()  # every weight that a fit in this process has changed


class _Whole(nn.Module):
    """The module with the layers and weights that it uses but does not register.

    Those sit in a plain list or a closure, where torch would neither train them nor switch their
    dropout off.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.layers, self.weights = module, nn.ModuleList(), nn.ParameterList()

    def forward(self, x: Tensor) -> Tensor:
        out = self.module(x.clone())  # it may edit its input in place
        if not isinstance(out, Tensor):
            raise InputError(f"the module returned a {type(out).__name__}; return one tensor")
        return out

    def gather(self, x: Floats, device: str) -> Tensor:
        """One call finds what is unregistered, and gives lazy layers their shapes."""
        thread = threading.get_ident()

        def adopt(layer: nn.Module, _: Any) -> None:
            is_ours = threading.get_ident() == thread and torch.is_grad_enabled()
            if is_ours and layer not in set(self.modules()):
                self.layers.append(layer.to(device).eval())

        inputs = like(self.to(device).eval(), x).to(device)
        with register_module_forward_pre_hook(adopt):
            out = self(inputs)
        self.weights.extend(leaf for leaf in self._strays(out) if isinstance(leaf, nn.Parameter))
        if self._strays(out := self(inputs)):
            raise InputError(
                "the module has unregistered parameters, which would never be trained; make each "
                "layer once, in __init__, and each trainable tensor an nn.Parameter"
            )
        if not out.requires_grad:
            raise InputError("the module's output depends on no trainable parameter; give it one")
        return out

    def _strays(self, out: Tensor) -> list[Tensor]:
        known = set(self.parameters())
        leaves = (node.variable for node in _graph(out) if hasattr(node, "variable"))
        return [leaf for leaf in leaves if leaf not in known]

    def takes(self, standard: Floats, raw: Floats, device: str) -> bool:
        """Whether it can read standardised inputs, as an embedding or a logarithm cannot."""
        try:
            if (raw == raw.round()).all():  # they are tokens if no gradient reaches them
                self.gather(raw, device)
                out = self(inputs := like(self, raw).requires_grad_())
                if not any(leaf is inputs for leaf in self._strays(out)):
                    return False
            return bool(self.gather(standard, device).isfinite().all())
        except (AssertionError, IndexError, RuntimeError, ValueError):
            return False  # a fault of another kind shows again on the raw inputs


def _is_bounded(out: Tensor) -> bool:
    """Whether it came from something like a sigmoid, and so could not reach centred labels."""
    node = out.grad_fn
    while node is not None and _PASSING.match(node.name()):
        sources = [source for source, _ in node.next_functions if source is not None]
        node = sources[0] if len(sources) == 1 else None
    return node is not None and bool(_BOUNDING.match(node.name()))


def _graph(out: Tensor) -> Iterator[Any]:
    waiting, seen = [out.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield node


def _new_module(build: Callable[[Task], Any], task: Task) -> nn.Module:
    """What `build` hands out every time, such as a pretrained part, is trained as a copy."""
    with seeded(task.seed, task.device):  # so that this extra call draws nothing from the fit
        other = build(task)
    if not isinstance(module := build(task), nn.Module):
        raise InputError(f"build returned a {type(module).__name__}; return a torch module")
    if module is other or set(module.parameters()) & set(other.parameters()):
        computed = {  # as by pruning or weight_norm; torch refuses to copy them
            id(value): value.detach()
            for layer in module.modules()
            for value in vars(layer).values()
            if isinstance(value, Tensor) and not value.is_leaf
        }
        module = copy.deepcopy(module, computed)
    # A scripted module takes no hooks.
    return nn.Sequential(module) if isinstance(module, torch.jit.ScriptModule) else module


class OwnModule(Standardised):
    def __init__(
        self, task: Task, options: LoopOptions, build: Callable[[Task], Any], standardise: bool
    ) -> None:
        super().__init__(task, build, "standard" if standardise else None, standardise)
        self.options = options

    @property
    def model(self) -> nn.Module:
        return self._fitted.model.module

    def _fit(self, x: Floats, y: Floats) -> None:
        task, (inputs, labels), raw = self.task, self._scaling, x[:_TRIED_ROWS]
        whole = _Whole(_new_module(self._make, task))
        tried = units_for(task, x, y, inputs, labels).inputs(raw)
        if not whole.takes(tried, raw, task.device):
            inputs, tried = None, raw
        is_bounded = _is_bounded(whole.gather(tried, task.device))
        weights = [weight for weight in whole.parameters() if weight.requires_grad]
        if any(weight in _trained for weight in weights):
            raise InputError(
                "the module reuses a layer that an earlier fit trained; make it inside build"
            )
        _trained.update(dict.fromkeys(weights))
        units = units_for(task, x, y, inputs, labels and not is_bounded)
        self._fit_in(units, partial(TrainedModule, options=self.options, module=whole), x, y)
