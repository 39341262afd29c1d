"""Muon for the layers' matrices and AdamW for the rest, or AdamW alone.

Muon (Jordan et al., 2024) steps along the momentum with its singular values pushed towards 1.
Unlike `torch.optim.Muon`, this one iterates in float32, since bfloat16 is tens of times slower on
processors without it, and treats all matrices of one shape as a batch.

`Optimizer` takes any model, and holds the state that is saved. `FlatOptimizer` makes the same
update on one matrix with a row for each model, in a few operations of fixed shapes that read
nothing back. Nothing mixes the rows, so each model has its own clipping and learning rate, and
diverges alone. Weights and state become views of its tensors, and are scored and saved as usual.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from grokadd.models.model import FlatLayout, Model, ParameterGroup
from grokadd.training.settings import OptimizerSettings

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

    def __init__(self, group: ParameterGroup, settings: OptimizerSettings) -> None:
        self.parameters: list[Tensor] = list(group.parameters)
        self.settings = settings
        rows, columns = self.parameters[0].shape
        shape = (len(self.parameters) * group.blocks, rows // group.blocks, columns)
        self.momentum = self.parameters[0].new_zeros(shape)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        gradient = torch.stack([p.grad for p in self.parameters if p.grad is not None])
        gradient = gradient.view_as(self.momentum)
        self.momentum.lerp_(gradient, 1 - self.settings.momentum)
        direction = gradient.lerp_(self.momentum, self.settings.momentum)  # Nesterov
        _, rows, columns = direction.shape
        updates = orthogonalise_any(direction).reshape(len(self.parameters), -1, columns).unbind()
        torch._foreach_mul_(self.parameters, 1 - lr * self.settings.weight_decay)
        torch._foreach_add_(self.parameters, updates, alpha=-lr * max(1, rows / columns) ** 0.5)


class Optimizer:
    """Skips a parameter whose gradient is None, so a frozen one is not even decayed."""

    def __init__(self, model: Model, settings: OptimizerSettings) -> None:
        self.settings, self.named = settings, dict(model.named_parameters())
        self.muon: dict[str, MuonGroup] = {}
        self.lr_factors: dict[str, float] = {}  # of each parameter that AdamW updates
        names = {parameter: name for name, parameter in self.named.items()}
        for group in model.parameter_groups():
            if settings.optimizer == "muon" and group.role == "matrix":
                self.muon[group.name] = MuonGroup(group, settings)
            else:
                factor = settings.lr_factor(group.role)
                self.lr_factors |= {names[parameter]: factor for parameter in group.parameters}
        self.adamw_state: dict[str, dict[str, Tensor]] = {name: {} for name in self.lr_factors}

    def by_lr_factor(self) -> dict[float, list[Tensor]]:
        groups: dict[float, list[Tensor]] = {}
        for name, factor in self.lr_factors.items():
            groups.setdefault(factor, []).append(self.named[name])
        return groups

    @cached_property
    def adamw(self) -> torch.optim.AdamW:
        """Built on first use, since that loads torch's compiler, which takes seconds."""
        by_factor = self.by_lr_factor()
        adamw = torch.optim.AdamW(
            [{"params": members, "lr_factor": factor} for factor, members in by_factor.items()],
            betas=(BETA1, self.settings.beta2),
            eps=EPSILON,
            weight_decay=self.settings.weight_decay,
            fused=not any(parameter.is_complex() for parameter in self.named.values()),
        )
        adamw.state.update({self.named[name]: state for name, state in self.adamw_state.items()})
        return adamw

    def step(self, lr: float, each: Callable[..., Iterable[object]] = map) -> None:
        """Update at learning rate `lr`. `each` may map the independent parts over threads."""
        for parameter in self.named.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        if self.settings.clip:
            torch.nn.utils.clip_grad_norm_(self.named.values(), self.settings.clip, foreach=True)
        parts = [*(group.step for group in self.muon.values()), self._step_the_rest]
        list(each(lambda part: part(lr), parts))
        for parameter in self.named.values():
            parameter.grad = None

    def _step_the_rest(self, lr: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self.adamw.step()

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


class FlatOptimizer:
    """The models must agree in shape, in what is frozen, and in their settings but for `lr`.

    Only parameters that AdamW updates may be frozen.
    """

    def __init__(
        self,
        models: Sequence[Model],
        optimizers: Sequence[Optimizer],
        orthogonalise: Callable[[Tensor], Tensor] = orthogonalise_any,
    ) -> None:
        first = optimizers[0]
        self.settings, self.orthogonalise = first.settings, orthogonalise
        self.layout = FlatLayout(models[0])
        self.weights = self.layout.gather(models)
        self.momenta: dict[str, Tensor] = {}
        for name in first.muon:
            self.momenta[name] = torch.stack([each.muon[name].momentum for each in optimizers])
            for each, momentum in zip(optimizers, self.momenta[name], strict=True):
                each.muon[name].momentum = momentum

        # AdamW's parameters are the last ones in the layout.
        names = [name for name in self.layout.shapes if name in first.lr_factors]
        sizes = [first.named[name].numel() for name in names]
        self._adamw_span = slice(self.layout.size - sum(sizes), None)
        owners = torch.arange(len(names)).repeat_interleave(torch.tensor(sizes))
        self._owners = owners.to(self.weights.device)  # the parameter of each entry
        self._free = self._per_entry([first.named[name].requires_grad for name in names])
        self._lr_factors = self._free * self._per_entry([first.lr_factors[name] for name in names])
        self._mean, self._square = self.weights.new_zeros(2, len(models), sum(sizes))
        self._steps = self.weights.new_zeros(len(models), len(names))
        for row, optimizer in enumerate(optimizers):
            parts = (self._steps[row], self._mean[row].split(sizes), self._square[row].split(sizes))
            for name, step, mean, square in zip(names, *parts, strict=True):
                _share_state(optimizer, name, step, mean, square)

    def _per_entry(self, values: Sequence[float]) -> Tensor:
        return self.weights.new_tensor(values)[self._owners]

    def state(self) -> list[Tensor]:
        """All that a step changes."""
        return [self.weights, *self.momenta.values(), self._mean, self._square, self._steps]

    @torch.no_grad()
    def step(
        self, gradient: Tensor, lr: Tensor, each: Callable[..., Iterable[object]] = map
    ) -> None:
        """`gradient` is (models, parameters), and is overwritten. `lr` is (models, 1)."""
        gradient[:, self._adamw_span].mul_(self._free)
        if self.settings.clip:
            norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
            gradient.mul_((self.settings.clip / (norms + 1e-6)).clamp(max=1))
        parts = [*(partial(self._muon, name) for name in self.momenta), self._adamw]
        list(each(lambda part: part(gradient, lr), parts))

    def _muon(self, name: str, gradient: Tensor, lr: Tensor) -> None:
        span, momentum = self.layout.spans[name], self.momenta[name]
        *_, rows, columns = momentum.shape
        direction = gradient[:, span].view_as(momentum)
        momentum.lerp_(direction, 1 - self.settings.momentum)
        direction.lerp_(momentum, self.settings.momentum)  # Nesterov
        update = self.orthogonalise(direction.flatten(0, 1)).unflatten(0, (len(lr), -1))
        weights = self.weights[:, span].mul_(1 - lr * self.settings.weight_decay).view_as(momentum)
        weights.addcmul_(update, lr[..., None, None], value=-(max(1, rows / columns) ** 0.5))

    def _adamw(self, gradient: Tensor, lr: Tensor) -> None:
        gradient, beta2 = gradient[:, self._adamw_span], self.settings.beta2
        self._mean.lerp_(gradient, 1 - BETA1)
        self._square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        # Freezing is for good, so a model's free parameters have all taken the same steps.
        steps = self._steps.add_(1).amax(1, keepdim=True).double()  # float32 would blur 1 − β₂
        mean_bias, square_bias = (1 - BETA1**steps).float(), (1 - beta2**steps).float()
        scale = (self._square / square_bias).sqrt_().add_(EPSILON).mul_(mean_bias)
        rates = lr * self._lr_factors
        weights = self.weights[:, self._adamw_span].mul_(1 - rates * self.settings.weight_decay)
        weights.addcdiv_(rates * self._mean, scale, value=-1)


def _share_state(
    optimizer: Optimizer, name: str, step: Tensor, mean: Tensor, square: Tensor
) -> None:
    """Move a parameter's AdamW state into these views. A frozen one's stays as it is."""
    parameter, state = optimizer.named[name], optimizer.adamw_state[name]
    if not parameter.requires_grad:
        return
    views = {
        "step": step,
        "exp_avg": mean.view_as(parameter),
        "exp_avg_sq": square.view_as(parameter),
    }
    for key, value in state.items():
        views[key].copy_(value)
    state.update(views)
