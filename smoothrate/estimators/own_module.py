"""A user's module, as people write them, made ready for either trainer."""

import copy
import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.seeds import seeded
from smoothrate.estimators.interface import Standardised, Task, units_for
from smoothrate.estimators.loop import like
from smoothrate.estimators.options import LoopOptions
from smoothrate.estimators.trainer import trainer_for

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
        self._fit_in(units, partial(trainer_for, options=self.options, module=whole), x, y)
