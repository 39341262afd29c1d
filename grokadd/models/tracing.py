"""Read and edit a model's activations by name, through hooks on its hook points."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from grokadd.models.model import Model
from grokadd.models.transformer import Transformer
from grokadd.models.user_model import Adapter, device_of, own_module, reading
from grokadd.tasks.contract import check_attributes
from grokadd.tasks.questions import read_typed
from grokadd.tasks.task import Task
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
    """A recurrent or attention layer gives its output first in a tuple or a list."""
    return returned[0] if type(returned) in (tuple, list) and returned else returned  # type: ignore[index]


class Opened(Model):
    """A user's model, with its named modules as hook points.

    A module counts if it is called once on `tokens`, and gives a float tensor.

    Attributes:
        streams: The outermost of them that give (batch, length, width) from the tokens, in the
            order of their calls. They take the place of a residual stream.
        length_first: Those that give (length, batch, width), which hooks see transposed.
    """

    def __init__(self, model: Model, tokens: Tensor) -> None:
        super().__init__()
        self.model, self.users_own, module = model, True, own_module(model)
        if len(tokens) == tokens.shape[1]:  # a square would not tell the batch from the length
            tokens = torch.cat([tokens, tokens[:1]])
        calls: dict[nn.Module, list[object]] = {}
        with ExitStack() as stack, torch.no_grad():
            for part in module.modules():
                stack.enter_context(
                    part.register_forward_hook(
                        lambda part, _, out: calls.setdefault(part, []).append(_output(out))
                    )
                )
            logits = self.eval()(tokens)
        if not isinstance(logits, Tensor):
            raise InputError(f"the model gave a {type(logits).__name__}; return logits as a tensor")

        names = {part: name for name, part in module.named_modules() if name}
        outputs = {
            names[part]: out
            for part, (out, *again) in calls.items()
            if part in names and not again and isinstance(out, Tensor) and out.is_floating_point()
        }
        self._points = {name: part for part in calls if (name := names.get(part, "")) in outputs}
        self.length_first = {
            name
            for name, out in outputs.items()
            if out.ndim == 3 and out.shape[:2] == tokens.shape[::-1]
        }

        def is_stream(name: str) -> bool:
            if name not in outputs:
                return False
            out = outputs[name].transpose(0, 1) if name in self.length_first else outputs[name]
            fits = out.ndim == 3 and out.shape[:2] == tokens.shape
            return fits and bool((out != out[:1]).any()) and not torch.equal(out, logits)

        def layers(parent: nn.Module) -> Iterator[str]:
            for part in parent.children():
                is_stack = any(isinstance(p, nn.ModuleList) for p in part.children())
                inner = list(layers(part))
                opens = inner and (is_stack or type(part) is nn.Sequential)
                yield from [names[part]] if is_stream(names[part]) and not opens else inner

        outermost = set(layers(module))
        self.streams = [name for name in outputs if name in outermost]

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
        if not model.streams:
            raise InputError(
                "no layer of the model gives (batch, length, width), so it has no stream to "
                "explain; read its modules with trace_model"
            )
        return model.streams
    after = (f"blocks.{layer}.hook_resid_post" for layer in range(model.config.layers))
    return ["blocks.0.hook_resid_pre", *after]


def _edited(name: str, edit: Edit, activation: Tensor) -> Tensor:
    # On a copy: an edit in place must not reach the same tensor under an earlier name.
    copy = activation.clone()
    try:
        result = edit(copy)
    except (TypeError, IndexError, RuntimeError) as error:
        raise InputError(
            f"the edit of {name} raised {error!r}; give a function of one tensor, "
            f"{tuple(activation.shape)}"
        ) from error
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
    length_first = model.length_first if isinstance(model, Opened) else ()
    kept: dict[str, Tensor] = {}

    def visit(name: str, point: nn.Module, inputs: object, returned: Any) -> Any:
        activation, turned = cast(Tensor, _output(returned)), name in length_first
        activation = activation.transpose(0, 1) if turned else activation
        if name in edits:
            activation = _edited(name, edits[name], activation)
        if name in names:  # a user's next layer may work in place
            kept[name] = activation.clone() if model.users_own else activation
        activation = activation.transpose(0, 1) if turned else activation
        if isinstance(returned, Tensor):
            return activation
        return type(returned)([activation, *returned[1:]])

    with ExitStack() as stack:
        stack.callback(model.train, model.training)
        for name in dict.fromkeys([*edits, *names]):
            if name not in points:
                raise _unknown(name, points)
            stack.enter_context(points[name].register_forward_hook(partial(visit, name)))
        return Trace(tokens, model.eval()(tokens), kept)


def _tokens(problems: Iterable[str] | Tensor, task: Task | None) -> Tensor:
    if isinstance(problems, Tensor | np.ndarray):
        tokens = torch.as_tensor(problems)
        if tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point():
            raise InputError(
                f"the tokens are {tuple(tokens.shape)} of {tokens.dtype}; give whole numbers, "
                "(problems, length)"
            )
        return tokens.long()
    if task is None:
        raise InputError("problems is no tensor of tokens; give one, or the task that spells texts")
    check_attributes(task)
    return torch.from_numpy(read_typed(task, problems).encode().tokens).long()


def trace_model(
    model: nn.Module,
    problems: Iterable[str] | Tensor,
    edits: Mapping[str, Edit] | None = None,
    *,
    names: Collection[str] | None = None,
    task: Task | None = None,
) -> Trace:
    """`Run.trace` for a model that was trained elsewhere, which is left as it was.

    Arguments:
        model: A torch module from tokens to logits. An activation is the output of a module that
            it calls once, under that module's name in `named_modules`.
        problems: Tokens (problems, length), or texts such as "123+45".
        edits: For a name, a function that returns the activation's replacement, or changes it in
            place and returns None.
        names: The activations to keep; by default all of them.
        task: For texts, the task that spells them.

    Returns:
        A `Trace`, with `logits`, `tokens`, and `trace[name]` for each activation after its edit.
    """
    device = device_of(model)
    tokens = _tokens(problems, task).to(device)
    with ExitStack() as modes:
        for part in model.modules():
            modes.callback(setattr, part, "training", part.training)
        with reading(tokens.shape[1], int(tokens.max())), torch.no_grad():
            model.eval()(tokens[tokens.amax(dim=1).argmax(), None])
        if not isinstance(model, Transformer):
            model = Opened(model if isinstance(model, Model) else Adapter(model, None), tokens)
        return _checked_trace(cast(Transformer, model), tokens, edits, names)


def _checked_trace(
    model: Transformer,
    tokens: Tensor,
    edits: Mapping[str, Edit] | None,
    names: Collection[str] | None,
) -> Trace:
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
