"""`ssm`: long convolutions with gating, between token-wise networks.

Nishikawa and Suzuki (2024) prove the transformer's rate for this class, on piecewise targets too.
As in diagonal state space models, a channel's filter is a sum of damped oscillations. There is one
for each direction, since an output sees both sides of its window.
"""

import math

import torch
from torch import Tensor, nn

from smoothrate.estimators.baselines.options import StateSpaceOptions
from smoothrate.estimators.baselines.rivals import standardised
from smoothrate.estimators.loop import TrainedModule
from smoothrate.estimators.task import Task
from smoothrate.networks.transformer import relu_network


class GatedConvolution(nn.Module):
    """Adds gate(x) · (filter ∗ value(x)) to each token, and then a ReLU network of the token."""

    lags: Tensor

    def __init__(self, window: int, width: int, states: int) -> None:
        super().__init__()
        shape = (2, width, states, 1)  # earlier tokens, and later ones
        self.log_decay = nn.Parameter(torch.empty(shape).uniform_(-math.log(8 * window), 0))
        self.frequency = nn.Parameter(torch.rand(shape) * math.pi * self.log_decay.detach().exp())
        self.cosine, self.sine = (nn.Parameter(torch.randn(shape) / states**0.5) for _ in range(2))
        self.gate, self.value = nn.Linear(width, width), nn.Linear(width, width)
        self.feed = relu_network([width, 2 * width, width])
        self.register_buffer("lags", torch.arange(float(window)))

    def filters(self) -> Tensor:
        """(width, 2·window − 1): the weights of the tokens at offsets 1 − window to window − 1."""
        angles, envelope = self.frequency * self.lags, (-self.log_decay.exp() * self.lags).exp()
        waves = self.cosine * angles.cos() + self.sine * angles.sin()
        earlier, later = (waves * envelope / envelope.sum(3, keepdim=True)).sum(2)
        return torch.cat([earlier.flip(1), later[:, 1:]], dim=1)

    def forward(self, x: Tensor, wanted: slice) -> Tensor:
        """From (batch, window, width) to the same at the `wanted` places."""
        by_pair = self.filters().unfold(1, x.shape[1], 1).flip(1)[:, wanted]
        mixed = torch.einsum("dij,bjd->bid", by_pair, self.value(x))
        x = x[:, wanted] + self.gate(x[:, wanted]) * mixed
        return x + self.feed(x)


class StateSpaceModel(nn.Module):
    def __init__(self, task: Task, options: StateSpaceOptions) -> None:
        super().__init__()
        self.radius, width = task.radius, options.width
        self.tokens = relu_network([task.channels, 2 * width, width])
        self.blocks = nn.ModuleList(
            GatedConvolution(2 * task.radius + 1, width, options.states)
            for _ in range(options.blocks)
        )
        self.head = relu_network([width, 2 * width, 1])

    def forward(self, x: Tensor) -> Tensor:
        stream = self.tokens(standardised(x)).unfold(1, 2 * self.radius + 1, 1).flatten(0, 1).mT
        for block in self.blocks[:-1]:
            stream = block(stream, slice(None))
        centre = self.blocks[-1](stream, slice(self.radius, self.radius + 1))
        return self.head(centre).view(len(x), -1)


def ssm(task: Task, options: StateSpaceOptions) -> TrainedModule:
    return TrainedModule(task, options, StateSpaceModel(task, options))
