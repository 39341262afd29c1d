"""`python -m benchmarks.ideas`: three published ways to grok sooner, each beside the baseline."""

from typing import Any

import torch
from torch import Tensor, nn

import grokadd as ga


class Grokfast:
    """Lee et al. (2024): add twice a moving average of past gradients."""

    def __init__(self) -> None:
        self.means: dict[str, Tensor] = {}

    def __call__(self, model: nn.Module, step: int) -> None:
        for name, weight in model.named_parameters():
            if (gradient := weight.grad) is not None:
                self.means[name] = self.means.get(name, gradient).lerp(gradient, 0.02)
                weight.grad = gradient + 2 * self.means[name]


class OrthogonalGradient:
    """Prieto et al. (2025): drop the part of a gradient that only rescales its weights."""

    @torch.no_grad()
    def __call__(self, model: nn.Module, step: int) -> None:
        for weight in model.parameters():
            if (gradient := weight.grad) is not None:
                along = (weight * gradient).sum() / (weight.square().sum() + 1e-30)
                across = gradient - along * weight
                weight.grad = across * gradient.norm() / (across.norm() + 1e-30)


def stable_max(logits: Tensor, targets: Tensor) -> Tensor:
    """Their cross-entropy, in which a ramp replaces the exponential."""
    return nn.functional.cross_entropy(logits.relu().log1p() - (-logits).relu().log1p(), targets)


ARMS: dict[str, dict[str, Any]] = {
    "baseline": {},
    "Grokfast": {"gradient_filter": Grokfast},
    "orthogonal": {"gradient_filter": OrthogonalGradient, "loss": stable_max, "weight_decay": 0.0},
    "small start": {"init_scale": 0.3},  # Liu et al. (2022)
}

if __name__ == "__main__":
    for tune, name in ((False, "untuned"), (True, "tuned")):
        print(ga.compare(ARMS, tune=tune, out=f"runs/ideas-{name}", modulus=53, pair_fraction=0.5))
