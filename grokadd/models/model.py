"""What training and scoring ask of a model, and its parameters as one vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that the optimiser treats alike.

    Arguments:
        name: Names the group's state in a checkpoint.
        role: Muon updates a "matrix" group, whose members have one shape. Beside Muon, AdamW
            updates "embedding" and "other" groups, each role at its own learning rate.
        parameters: The members. Each parameter of a model is in exactly one group.
        blocks: Each member is this many matrices stacked by rows, which Muon treats apart.
    """

    name: str
    role: Literal["matrix", "embedding", "other"]
    parameters: list[nn.Parameter]
    blocks: int = 1


class Model(nn.Module):
    """A causal model: `forward` maps tokens (batch, length) to logits (batch, length, vocabulary).

    A subclass writes `forward`, and keeps its table of token vectors as `embedding`.

    Attributes:
        training_precision: Of the matrix products: "float32", "bfloat16" or "auto".
        precise_loss: Whether training takes its softmax in float64.
        users_own: Whether a user's factory made it. If so, nothing stands in for its `forward`.
    """

    embedding: nn.Embedding
    training_precision: str = "auto"
    precise_loss: bool = False
    users_own: bool = False

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def number_embeddings(self, number_tokens: Sequence[int]) -> Tensor:
        """A copy, on the CPU, of the vectors of a task's `number_tokens`: (numbers, width)."""
        return self.embedding.weight.detach()[list(number_tokens)].cpu()

    def parameter_groups(self) -> list[ParameterGroup]:
        """By default no parameter is left to Muon."""
        table = self.embedding.weight
        others = [parameter for parameter in self.parameters() if parameter is not table]
        return [
            ParameterGroup("embedding", "embedding", list(self.embedding.parameters())),
            ParameterGroup("other", "other", others),
        ]


class ComputedApart(torch.autograd.Function):
    """Joins a value from the kernels to autograd, so that DDP and optimisers work as usual.

    `backward` takes the value's gradient, and gives one for each of `parameters`.
    """

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, backward: Callable[..., Any], *parameters: Tensor
    ) -> Tensor:
        ctx.gradients = backward
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *d_value: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(d_value[0])


class FlatLayout:
    """Parameters lie end to end, group after group, with the "matrix" groups first."""

    def __init__(self, model: Model) -> None:
        names = {parameter: name for name, parameter in model.named_parameters()}
        groups = sorted(model.parameter_groups(), key=lambda group: group.role != "matrix")
        self.shapes: dict[str, torch.Size] = {}
        self.spans: dict[str, slice] = {}  # of each group
        self.size = 0
        for group in groups:
            start = self.size
            self.shapes |= {names[parameter]: parameter.shape for parameter in group.parameters}
            self.size += sum(parameter.numel() for parameter in group.parameters)
            self.spans[group.name] = slice(start, self.size)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of `flat`, whose leading dimensions are kept."""
        parts = flat.split([shape.numel() for shape in self.shapes.values()], dim=-1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.unflatten(-1, shape) for (name, shape), part in pairs}

    def gather(self, models: Sequence[Model]) -> Tensor:
        """Move the models' parameters into the rows of one matrix, where they then live."""
        flat = torch.empty(len(models), self.size, device=models[0].device)
        for model, row in zip(models, flat, strict=True):
            for name, view in self.views(row).items():
                parameter = model.get_parameter(name)
                parameter.data = view.copy_(parameter.data)
        return flat
