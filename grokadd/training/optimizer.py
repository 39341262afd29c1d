"""Muon for the layers' matrices and AdamW for the rest, or AdamW alone.

Muon (Jordan et al., 2024) steps along the momentum with its singular values pushed towards 1.
Unlike `torch.optim.Muon`, this one iterates in float32, since bfloat16 is tens of times slower on
processors without it, and treats all matrices of one shape as a batch.

`Optimizer` takes any model, and holds the state that is saved. `flat_optimizer.py` makes the same
update faster.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import torch
from torch import Tensor

from grokadd.config.recipes import Recipe
from grokadd.models.model import Model, ParameterGroup

QUINTIC, ITERATIONS, SMALLEST_NORM = (3.4445, -4.7750, 2.0315), 5, 1e-7
BETA1, EPSILON = 0.9, 1e-8


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton–Schulz iteration on a batch (count, rows, columns) with rows ≤ columns."""
    a, b, c = QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=SMALLEST_NORM)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def orthogonalise_any(matrices: Tensor) -> Tensor:
    """`orthogonalise` for matrices of any shape."""
    _, rows, columns = matrices.shape
    return orthogonalise(matrices.mT).mT if rows > columns else orthogonalise(matrices)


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
        updates = orthogonalise_any(direction).reshape(len(self.parameters), -1, columns).unbind()
        torch._foreach_mul_(self.parameters, 1 - lr * self.recipe.weight_decay)
        torch._foreach_add_(self.parameters, updates, alpha=-lr * max(1, rows / columns) ** 0.5)


class Optimizer:
    """Skips a parameter whose gradient is None, so a frozen one is not even decayed."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        self.recipe, self.named = recipe, dict(model.named_parameters())
        self.muon: dict[str, MuonGroup] = {}
        self.lr_factors: dict[str, float] = {}  # of each parameter that AdamW updates
        names = {parameter: name for name, parameter in self.named.items()}
        by_role = {"embedding": recipe.embedding_rate, "other": recipe.head_rate}
        if recipe.optimizer == "adamw":
            by_role = {"embedding": recipe.adamw_embedding_rate, "other": 1.0, "matrix": 1.0}
        for group in model.parameter_groups():
            if recipe.optimizer == "muon" and group.role == "matrix":
                self.muon[group.name] = MuonGroup(group, recipe)
            else:
                factor = by_role[group.role]
                self.lr_factors |= {names[parameter]: factor for parameter in group.parameters}
        self.adamw_state: dict[str, dict[str, Tensor]] = {name: {} for name in self.lr_factors}

    @cached_property
    def adamw(self) -> torch.optim.AdamW:
        """Built on first use, since that loads torch's compiler, which takes seconds."""
        by_factor: dict[float, list[Tensor]] = {}
        for name, factor in self.lr_factors.items():
            by_factor.setdefault(factor, []).append(self.named[name])
        adamw = torch.optim.AdamW(
            [{"params": members, "lr_factor": factor} for factor, members in by_factor.items()],
            betas=(BETA1, self.recipe.beta2),
            eps=EPSILON,
            weight_decay=self.recipe.weight_decay,
            fused=not any(parameter.is_complex() for parameter in self.named.values()),
        )
        adamw.state.update({self.named[name]: state for name, state in self.adamw_state.items()})
        return adamw

    def step(self, lr: float, each: Callable[..., Iterable[object]] = map) -> None:
        """Update at learning rate `lr`. `each` may map the independent parts over threads."""
        for parameter in self.named.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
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
        for name, entries in self.adamw_state.items():
            state |= {f"adamw/{name}/{key}": value for key, value in entries.items()}
        return state

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Copies in place, since a `FlatOptimizer` may share the state's memory."""
        for path, value in tensors.items():
            owner, name, key = path.split("/")
            if owner == "muon":
                self.muon[name].momentum.copy_(value)
            else:
                blank = torch.empty_like(value, device=self.named[name].device)
                self.adamw_state[name].setdefault(key, blank).copy_(value)
