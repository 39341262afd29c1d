"""`Optimizer`'s update for a stack of models, on one matrix with a row for each model.

A step is a few large operations of fixed shapes, and reads nothing back from the device. Nothing
mixes the rows, so each model has its own clipping, Muon and learning rate, and diverges alone.
The models' weights and their optimisers' state become views of the tensors here, so each model is
scored and saved as usual.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from grokadd.models.flat import FlatLayout
from grokadd.models.model import Model
from grokadd.training.optimizer import BETA1, EPSILON, Optimizer, orthogonalise_any


class FlatOptimizer:
    """The models must agree in shape, in what is frozen, and in their recipes but for `lr`.

    Only parameters that AdamW updates may be frozen.
    """

    def __init__(
        self,
        models: Sequence[Model],
        optimizers: Sequence[Optimizer],
        orthogonalise: Callable[[Tensor], Tensor] = orthogonalise_any,
    ) -> None:
        first = optimizers[0]
        self.recipe, self.orthogonalise = first.recipe, orthogonalise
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
        if self.recipe.clip:
            norms = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
            gradient.mul_((self.recipe.clip / (norms + 1e-6)).clamp(max=1))
        parts = [*(partial(self._muon, name) for name in self.momenta), self._adamw]
        list(each(lambda part: part(gradient, lr), parts))

    def _muon(self, name: str, gradient: Tensor, lr: Tensor) -> None:
        span, momentum = self.layout.spans[name], self.momenta[name]
        *_, rows, columns = momentum.shape
        direction = gradient[:, span].view_as(momentum)
        momentum.lerp_(direction, 1 - self.recipe.momentum)
        direction.lerp_(momentum, self.recipe.momentum)  # Nesterov
        update = self.orthogonalise(direction.flatten(0, 1)).unflatten(0, (len(lr), -1))
        weights = self.weights[:, span].mul_(1 - lr * self.recipe.weight_decay).view_as(momentum)
        weights.addcmul_(update, lr[..., None, None], value=-(max(1, rows / columns) ** 0.5))

    def _adamw(self, gradient: Tensor, lr: Tensor) -> None:
        gradient, beta2 = gradient[:, self._adamw_span], self.recipe.beta2
        self._mean.lerp_(gradient, 1 - BETA1)
        self._square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        # Freezing is for good, so a model's free parameters have all taken the same steps.
        steps = self._steps.add_(1).amax(1, keepdim=True).double()  # float32 would blur 1 − β₂
        mean_bias, square_bias = (1 - BETA1**steps).float(), (1 - beta2**steps).float()
        scale = (self._square / square_bias).sqrt_().add_(EPSILON).mul_(mean_bias)
        rates = lr * self._lr_factors
        weights = self.weights[:, self._adamw_span].mul_(1 - rates * self.recipe.weight_decay)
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
