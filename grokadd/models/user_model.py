"""A user's own torch module, made ready for the trainer and held to what scoring assumes.

Scoring shows a model many true replies at once. That gives what it would answer only if its logits
at a position follow from that problem's tokens so far, and from the weights that are saved.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grokadd.models.model import Model, ParameterGroup
from grokadd.tasks.task import Sequences, Task
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.seeds import seeded

# Rounding that is allowed, as a fraction of the largest logit. Passes of one shape round alike,
# but those of two shapes may use other kernels.
_SAME_SHAPE, _OTHER_SHAPE, _OTHER_SHAPE_IN_HALF = 1e-4, 2e-3, 3e-2
_HOPELESS = 50.0  # a logit this far below the largest
_HALVES = (torch.bfloat16, torch.float16)
_MIXES = (
    "mixes the examples of a batch, so an answer would depend on what else is asked; keep them "
    "apart along the first dimension, as batch_first=True does"
)
_LOOKS_AHEAD = (
    "looks ahead: its logits depend on later tokens, so it would read its own answers; give it a "
    "causal mask"
)


def device_of(module: object) -> torch.device:
    if not isinstance(module, nn.Module) or (weight := next(module.parameters(), None)) is None:
        raise InputError(f"model is {module!r}; give a torch module that has weights")
    return weight.device


@contextmanager
def reading(length: int, largest: int) -> Iterator[None]:
    """Around the first passes of a model from elsewhere, which may be for other tokens."""
    try:
        yield
    except (IndexError, RuntimeError, TypeError, AssertionError) as error:
        raise InputError(
            f"the model raised {error!r} on {length} tokens from 0 to {largest}; give one that "
            "takes them, (batch, length), as its only argument"
        ) from error


def _inputs(sequences: Sequences, module: nn.Module) -> Tensor:
    tokens = torch.from_numpy(sequences.tokens[:, :-1])
    return tokens.long().to(device_of(module))


@torch.no_grad()
def _token_table(module: nn.Module, task: Task, sample: Sequences) -> nn.Embedding | None:
    """The table that looks up the tokens. It is found by watching, since others may be as large."""
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding)]
    tables.sort(key=lambda table: table is not getattr(module, "embedding", None))
    reads_tokens: dict[nn.Module, bool] = {}

    def watch(table: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs:
            reads_tokens[table] = reads_tokens.get(table, True) and bool((inputs[0] == token).all())

    with ExitStack() as stack, seeded(0):
        stack.callback(module.train, module.training)
        for table in tables:
            stack.enter_context(table.register_forward_hook(watch))
        for token in (0, task.vocabulary - 1):  # a lazy layer takes its shape here too
            module.eval()(torch.full_like(_inputs(sample, module), token))
    if found := [table for table in tables if reads_tokens.get(table)]:
        return found[0]
    # A table that is never called may still be indexed through its weight.
    found = [t for t in tables if t not in reads_tokens and t.num_embeddings >= task.vocabulary]
    named = found[:1] == [getattr(module, "embedding", None)]
    return found[0] if named or len(found) == 1 else None


class Adapter(Model):
    """Any module from tokens to logits, as a `Model`. Its weights keep their own names."""

    def __init__(self, module: nn.Module, table: nn.Embedding | None) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self.has_table = table is not None
        if table is not None:
            self.embedding = table

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.module(tokens)
        logits = getattr(logits, "logits", logits)  # as the models of transformers return them
        in_half = isinstance(logits, Tensor) and logits.dtype in _HALVES
        return logits.float() if in_half else logits

    def number_embeddings(self, number_tokens: Sequence[int]) -> Tensor:
        """Without a table all numbers get one vector, in which nothing looks for a helix."""
        if self.has_table:
            rows = super().number_embeddings(number_tokens)
            return (torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows).float()
        return torch.zeros(len(number_tokens), 1)

    def parameter_groups(self) -> list[ParameterGroup]:
        if self.has_table:
            return super().parameter_groups()
        return [ParameterGroup("other", "other", list(self.parameters()))]

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.module.state_dict(*arguments, **options)

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **more: Any) -> Any:
        return self.module.load_state_dict(state_dict, *arguments, **more)


def as_model(module: nn.Module, task: Task, sample: Sequences) -> Model:
    """`sample` is a few problems to try the module on."""
    if isinstance(module, Model):
        return module
    return Adapter(module, _token_table(module, task, sample[:2]))


def own_module(model: Model) -> nn.Module:
    """What `as_model` was given."""
    return model.module if isinstance(model, Adapter) else model


def from_factory(
    factory: Callable[[Task], object], task: Task, sample: Sequences, seed: int
) -> Model:
    """Initialised from `seed`, leaving the caller's random state as it was."""
    with seeded(seed):
        module = factory(task)
        if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
            raise InputError(f"model(task) gave {module!r}; return a torch module that has weights")
        if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
            with torch.no_grad():
                module.eval()(_inputs(sample, module))
    if isinstance(module, Model) and not hasattr(module, "embedding"):
        raise InputError(
            f"{type(module).__name__} is a grokadd.Model with no embedding; give its nn.Embedding "
            "that name, or subclass torch's Module"
        )
    for name, value in module.state_dict().items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise InputError(f"the model's {name} cannot be saved; keep it as a dense tensor")
    model = as_model(module, task, sample)
    model.users_own = True
    return model


@torch.no_grad()
def varies_with_seed(
    factory: Callable[[Task], object], task: Task, sample: Sequences, fresh: bool
) -> bool:
    """Whether two seeds give two models, or dropout. Unless `fresh`, both get the same weights."""
    models = [from_factory(factory, task, sample, seed) for seed in (0, 1)]
    if not fresh:
        models[1].load_state_dict(models[0].state_dict())
    found = []
    for seed, model in enumerate(models):
        with seeded(seed):
            state = torch.get_rng_state()
            found.append([model.train()(_inputs(sample, model)), *model.state_dict().values()])
            if not torch.equal(state, torch.get_rng_state()):
                return True
    return not all(map(torch.equal, *found))


def _logits(model: Model, tokens: Tensor, vocabulary: int) -> Tensor:
    logits, shape = model.eval()(tokens.clone()), (*tokens.shape, vocabulary)
    if not isinstance(logits, Tensor) or logits.shape != shape or not logits.is_floating_point():
        found = f"a {type(logits).__name__}"
        if isinstance(logits, Tensor):
            found = f"{tuple(logits.shape)} of {logits.dtype}"
        raise InputError(
            f"the model gave {found} for tokens {tuple(tokens.shape)}; return logits {shape}"
        )
    # A token that is masked out by a huge negative logit must not set the scale of rounding.
    return logits.clamp(min=logits.amax(dim=-1, keepdim=True) - _HOPELESS)


def _fault(
    model: Model, vocabulary: int, sample: Sequences, step: int, reopened: Model | None
) -> str | None:
    tokens = _inputs(sample, model)
    logits = _logits(model, tokens, vocabulary)
    scored = torch.from_numpy(sample.scored_mask()).to(tokens.device)
    scale = logits[scored].nan_to_num(0, 0, 0).abs().max()
    largest = logits[scored].amax(dim=-1)
    in_half = logits.is_cuda or any((largest.to(half) == largest).all() for half in _HALVES)
    loosely = _OTHER_SHAPE_IN_HALF if in_half else _OTHER_SHAPE

    def changes(inputs: Tensor, where: Tensor | None = None, by: Model = model) -> bool:
        """Whether a pass over `inputs`, a corner of the batch, moves the logits `where`."""
        corner = tuple(map(slice, inputs.shape))
        compared = (scored if where is None else scored & where)[corner]
        moves = (_logits(by, inputs, vocabulary) - logits[corner])[compared].abs()
        allowed = _SAME_SHAPE if inputs.shape == tokens.shape else loosely
        return bool((moves > allowed * scale).any())

    if changes(tokens):
        return (
            "is random in evaluation, or keeps a state from call to call; use dropout and other "
            "randomness only when self.training is true"
        )
    odd = (torch.arange(len(tokens), device=tokens.device) % 2 == 1)[:, None]
    if changes(torch.where(odd, tokens, (tokens + 1) % vocabulary), odd):
        return _MIXES
    backwards = _logits(model, tokens.flip(0), vocabulary).flip(0)
    if changes(tokens[:1]) or ((backwards - logits)[scored].abs() > loosely * scale).any():
        return _MIXES
    # Each row is cut at another place in its reply, so that one pass tries them all.
    cuts = np.random.default_rng(step).integers(sample.first, sample.stop)
    so_far = torch.from_numpy(np.arange(tokens.shape[1]) <= cuts[:, None]).to(tokens.device)
    for later in ((tokens + 1) % vocabulary, tokens.roll(1, 0)):
        if changes(torch.where(so_far, tokens, later), so_far):
            return _LOOKS_AHEAD
    if any(changes(tokens[:, : last + 1]) for last in {sample.first.min(), sample.first.max()}):
        return _LOOKS_AHEAD
    if reopened is not None:
        reopened.load_state_dict(model.state_dict())
        if changes(tokens, by=reopened):
            return (
                "answers otherwise once its saved weights are opened; keep all that it learns or "
                "counts in parameters and buffers"
            )
    return None


@torch.no_grad()
def check_answers(
    model: Model, task: Task, sample: Sequences, step: int = 0, reopened: Model | None = None
) -> None:
    """Refuse a model whose score would not be what it answers.

    Weights that start at zero hide a fault, so ask again whenever they have changed. `reopened`
    is another model from the same factory, on the same device.
    """
    with seeded(0, model.device.type):
        if fault := _fault(model, task.vocabulary, sample, step, reopened):
            raise InputError(f"{f'at step {step:,} ' if step else ''}the model {fault}")
