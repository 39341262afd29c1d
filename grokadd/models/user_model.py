"""A user's own torch module, made ready for the trainer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grokadd.models.model import Model, ParameterGroup
from grokadd.tasks.sequences import Sequences
from grokadd.tasks.task import Task
from smoothrate._runkit.checks import InputError


def _token_table(module: nn.Module, vocabulary: int) -> nn.Embedding | None:
    """The one called `embedding`, or else the first that is closest to a row for each token."""
    if isinstance(named := getattr(module, "embedding", None), nn.Embedding):
        return named
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding)]
    large = [table for table in tables if table.num_embeddings >= vocabulary]
    return min(large, key=lambda table: table.num_embeddings, default=None)


class Adapter(Model):
    """Any module from tokens to logits, as a `Model`. Its weights keep their own names."""

    def __init__(self, module: nn.Module, vocabulary: int) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        table = _token_table(module, vocabulary)
        self.has_table = table is not None
        if table is not None:
            self.embedding = table

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    def forward(self, tokens: Tensor) -> Tensor:
        return self.module(tokens)

    def number_embeddings(self, number_tokens: Sequence[int]) -> Tensor:
        """Without a table all numbers get one vector, in which nothing looks for a helix."""
        if self.has_table:
            return super().number_embeddings(number_tokens).float()
        return torch.zeros(len(number_tokens), 1)

    def parameter_groups(self) -> list[ParameterGroup]:
        if self.has_table:
            return super().parameter_groups()
        return [ParameterGroup("other", "other", list(self.parameters()))]

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.module.state_dict(*arguments, **options)

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **more: Any) -> Any:
        return self.module.load_state_dict(state_dict, *arguments, **more)


def as_model(module: nn.Module, task: Task) -> Model:
    return module if isinstance(module, Model) else Adapter(module, task.vocabulary)


def own_module(model: Model) -> nn.Module:
    """What `as_model` was given."""
    return model.module if isinstance(model, Adapter) else model


def from_factory(factory: Callable[[Task], object], task: Task) -> Model:
    module = factory(task)
    if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
        raise InputError(f"model(task) gave {module!r}; return a torch module that has weights")
    if isinstance(module, Model) and not hasattr(module, "embedding"):
        raise InputError(
            f"{type(module).__name__} is a grokadd.Model with no embedding; give its nn.Embedding "
            "that name, or subclass torch's Module"
        )
    model = as_model(module, task)
    model.users_own = True
    return model


@torch.no_grad()
def check_logits(model: Model, task: Task, sequences: Sequences) -> None:
    """Refuse logits of another shape, and a model that reads the reply that it is to predict."""
    tokens = torch.from_numpy(sequences.tokens[:, :-1]).long().to(model.device)
    logits, shape = model.eval()(tokens), (*tokens.shape, task.vocabulary)
    if not isinstance(logits, Tensor) or logits.shape != shape:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"the model gave {found} for tokens {tuple(tokens.shape)}; return logits {shape}"
        )
    first = torch.from_numpy(sequences.first).to(tokens.device)
    later = torch.arange(tokens.shape[1], device=tokens.device) > first[:, None]
    if later.any():
        other = model(torch.where(later, (tokens + 1) % task.vocabulary, tokens))
        at_first = torch.arange(len(tokens)), first
        if not torch.allclose(logits[at_first], other[at_first], 1e-4, 1e-5, equal_nan=True):
            raise InputError(
                "the model's logits depend on later tokens, so it would read its own answers; "
                "give it a causal mask"
            )
