"""Read and edit a model's activations by name, through hooks on its hook points."""

import difflib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from grokadd.models.model import Model
from grokadd.models.transformer import Transformer
from grokadd.models.user_model import own_module
from smoothrate._runkit.checks import InputError, check_integer

MAX_VALUES = 2**30

Edit = Callable[[Tensor], Tensor | None]


class UnknownActivation(InputError, KeyError):
    """A KeyError too, as a mapping's caller expects."""

    __str__ = InputError.__str__  # KeyError's own puts the message in quotes


def _unknown(name: object, known: Collection[str]) -> UnknownActivation:
    close = difflib.get_close_matches(str(name), known, n=1)
    cure = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
    return UnknownActivation(f"there is no activation {name!r}; {cure}")


class Trace(Mapping[str, Tensor]):
    """One forward pass: a mapping from each hook point's name to its activation, after any edit.

    Attributes:
        tokens: What the model read, (problems, positions).
        logits: What it predicts after each of them, (problems, positions, vocabulary).
    """

    def __init__(self, tokens: Tensor, logits: Tensor, activations: dict[str, Tensor]) -> None:
        self.tokens, self.logits, self._activations = tokens, logits, activations

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._activations:
            raise _unknown(name, self._activations)
        return self._activations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._activations)

    def __len__(self) -> int:
        return len(self._activations)

    def __repr__(self) -> str:
        return f"Trace(logits={tuple(self.logits.shape)}, {len(self)} activations)"


def _output(returned: object) -> object:
    """A recurrent or attention layer gives its output first in a tuple."""
    return returned[0] if isinstance(returned, tuple) and returned else returned


class Opened(Model):
    """A user's model, with the outputs of its layers in the place of a residual stream.

    A layer counts if it is called once, and gives (batch, length, width) from the tokens.
    """

    def __init__(self, model: Model, tokens: Tensor) -> None:
        super().__init__()
        self.model, self.users_own, module = model, True, own_module(model)
        calls: dict[nn.Module, list[object]] = {}
        with ExitStack() as stack, torch.no_grad():
            for part in module.modules():
                stack.enter_context(
                    part.register_forward_hook(
                        lambda part, _, out: calls.setdefault(part, []).append(_output(out))
                    )
                )
            logits = self.eval()(tokens)

        def is_stream(part: nn.Module) -> bool:
            out, *again = calls.get(part, [None])
            if again or not isinstance(out, Tensor) or not out.is_floating_point():
                return False
            fits = out.ndim == 3 and out.shape[:2] == tokens.shape
            return fits and bool((out != out[:1]).any()) and not torch.equal(out, logits)

        def layers(prefix: str, parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
            for name, part in parent.named_children():
                is_stack = any(isinstance(p, nn.ModuleList) for p in part.children())
                inner = list(layers(f"{prefix}{name}.", part))
                if is_stream(part) and not (inner and (is_stack or type(part) is nn.Sequential)):
                    yield prefix + name, part
                else:
                    yield from inner

        order = list(calls)
        self._points = dict(sorted(layers("", module), key=lambda named: order.index(named[1])))
        if not self._points:
            raise InputError(
                "no layer of the model gives (batch, length, width), so it has no stream to "
                "explain; put torch hooks on run.model"
            )

    @property
    def device(self) -> torch.device:
        return self.model.device

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens)

    def number_embeddings(self, number_tokens: Sequence[int]) -> Tensor:
        return self.model.number_embeddings(number_tokens)

    def hook_points(self) -> dict[str, nn.Module]:
        return self._points


def stream_names(model: Transformer | Opened) -> list[str]:
    """The residual stream before the first layer, and after each."""
    if isinstance(model, Opened):
        return list(model.hook_points())
    after = (f"blocks.{layer}.hook_resid_post" for layer in range(model.config.layers))
    return ["blocks.0.hook_resid_pre", *after]


def _edited(name: str, edit: Edit, activation: Tensor) -> Tensor:
    # On a copy: an edit in place must not reach the same tensor under an earlier name.
    copy = activation.clone()
    result = edit(copy)
    if result is None:
        return copy
    if not isinstance(result, Tensor) or result.shape != activation.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"the edit of {name} returned {found}; return a tensor of shape "
            f"{tuple(activation.shape)}"
        )
    return result.to(activation)


@torch.no_grad()
def run_with_hooks(
    model: Transformer,
    tokens: Tensor,
    edits: Mapping[str, Edit] | None = None,
    names: Collection[str] = (),
) -> Trace:
    """One pass without dropout that applies `edits` and keeps `names`. It leaves no hook behind."""
    edits, points = edits or {}, model.hook_points()
    kept: dict[str, Tensor] = {}

    def visit(name: str, point: nn.Module, inputs: object, returned: Any) -> Any:
        activation = cast(Tensor, _output(returned))
        if name in edits:
            activation = _edited(name, edits[name], activation)
        if name in names:  # a user's next layer may work in place
            kept[name] = activation.clone() if model.users_own else activation
        return (activation, *returned[1:]) if isinstance(returned, tuple) else activation

    with ExitStack() as stack:
        stack.callback(model.train, model.training)
        for name in dict.fromkeys([*edits, *names]):
            if name not in points:
                raise _unknown(name, points)
            stack.enter_context(points[name].register_forward_hook(partial(visit, name)))
        return Trace(tokens, model.eval()(tokens), kept)


def trace_model(
    model: Transformer,
    tokens: Tensor,
    edits: Mapping[str, Edit] | None = None,
    names: Collection[str] | None = None,
) -> Trace:
    """`run_with_hooks` on a user's arguments. By default it keeps every activation."""
    if edits is not None and not (
        isinstance(edits, Mapping) and all(map(callable, edits.values()))
    ):
        raise InputError(
            f"edits is {edits!r}; map names to functions, as in {{'hook_embed': lambda x: x * 0}}"
        )
    if names is None:
        names = list(model.hook_points())
    names = [names] if isinstance(names, str) else list(names)
    one = run_with_hooks(model, tokens[:1], names=names)
    size = len(tokens) * sum(tensor.numel() for tensor in (one.logits, *one.values()))
    check_integer("the count of numbers in the trace", size, 1, MAX_VALUES)
    trace = run_with_hooks(model, tokens, edits, names)
    if not edits:  # attention rounds differently when a hook makes it form its pattern
        trace.logits = run_with_hooks(model, tokens).logits
    return trace
