"""Muon for the layers' matrices and AdamW for the rest, or AdamW alone.

Muon (Jordan et al., 2024) steps along the momentum with its singular values pushed towards 1.
Unlike `torch.optim.Muon`, this one iterates in float32, since bfloat16 is tens of times slower on
processors without it, and treats all matrices of one shape as a batch.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from grokadd.config.recipes import Recipe
from grokadd.models.model import Model, ParameterGroup

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton–Schulz iteration on a batch (count, rows, columns) with rows ≤ columns."""
    a, b, c = _QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class MuonGroup:
    """Matrices of one shape. A stacked query, key and value matrix counts as three."""

    def __init__(self, group: ParameterGroup, recipe: Recipe) -> None:
        self.parameters: list[Tensor] = list(group.parameters)
        self.recipe = recipe
        rows, columns = self.parameters[0].shape
        shape = (len(self.parameters) * group.blocks, rows // group.blocks, columns)
        self.momentum = self.parameters[0].new_zeros(shape)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        gradient = torch.stack([p.grad for p in self.parameters if p.grad is not None])
        gradient = gradient.view_as(self.momentum)
        self.momentum.lerp_(gradient, 1 - self.recipe.momentum)
        direction = gradient.lerp_(self.momentum, self.recipe.momentum)  # Nesterov
        _, rows, columns = direction.shape
        update = orthogonalise(direction.mT).mT if rows > columns else orthogonalise(direction)
        updates = update.reshape(len(self.parameters), -1, columns).unbind()
        torch._foreach_mul_(self.parameters, 1 - lr * self.recipe.weight_decay)
        torch._foreach_add_(self.parameters, updates, alpha=-lr * max(1, rows / columns) ** 0.5)


class Optimizer:
    """Skips a parameter whose gradient is None, so a frozen one is not even decayed."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self.recipe, self.named = recipe, dict(model.named_parameters())
        self.muon: dict[str, MuonGroup] = {}
        adamw_groups = []
        lr_factors = {"embedding": recipe.embedding_rate, "other": recipe.head_rate}
        for group in model.parameter_groups():
            if recipe.optimizer == "adamw":
                adamw_groups.append({"params": group.parameters, "lr_factor": 1.0})
            elif group.role == "matrix":
                self.muon[group.name] = MuonGroup(group, recipe)
            else:
                factor = lr_factors[group.role]
                adamw_groups.append({"params": group.parameters, "lr_factor": factor})
        self.adamw = torch.optim.AdamW(
            adamw_groups,
            betas=(0.9, recipe.beta2),
            weight_decay=recipe.weight_decay,
            fused=True,
        )

    def step(self, lr: float, each: Callable[..., Iterable[object]] = map) -> None:
        """Update at learning rate `lr`. `each` may map the independent parts over threads."""
        if self.recipe.clip:
            torch.nn.utils.clip_grad_norm_(self.named.values(), self.recipe.clip, foreach=True)
        for group in self.adamw.param_groups:
            group["lr"] = lr * group["lr_factor"]
        parts = [*(partial(group.step, lr) for group in self.muon.values()), self.adamw.step]
        list(each(lambda part: part(), parts))
        for parameter in self.named.values():
            parameter.grad = None

    def tensors(self) -> dict[str, Tensor]:
        """The whole state, by name."""
        state = {f"muon/{kind}/momentum": group.momentum for kind, group in self.muon.items()}
        for name, parameter in self.named.items():
            for key, value in self.adamw.state.get(parameter, {}).items():
                state[f"adamw/{name}/{key}"] = value
        return state

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for path, value in tensors.items():
            owner, name, key = path.split("/")
            if owner == "muon":
                self.muon[name].momentum.copy_(value)
            else:
                parameter = self.named[name]
                self.adamw.state[parameter][key] = value.to(parameter.device, copy=True)
