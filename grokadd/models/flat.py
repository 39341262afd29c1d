"""All of a model's parameters as one vector, so that an update is a few large operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from grokadd.models.model import Model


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
