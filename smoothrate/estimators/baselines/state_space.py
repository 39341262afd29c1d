"""`ssm`: long convolutions with gating, between token-wise networks.

Nishikawa and Suzuki (2024) prove the transformer's rate for this class, on piecewise targets too.
As in diagonal state space models, a channel's filter is a sum of damped oscillations. There is one
for each direction, since an output sees both sides of its window.
"""

import math

import torch
from torch import Tensor, nn

from smoothrate.estimators.baselines.options import StateSpaceOptions
from smoothrate.estimators.loop import TrainedModule
from smoothrate.estimators.task import Task
from smoothrate.networks.transformer import relu_network


def _on_tokens(network: nn.Linear | nn.Sequential, x: Tensor) -> Tensor:
    """A layer or ReLU network along the first axis, where the convolutions need the channels."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    columns = x.flatten(1)
    for depth, layer in enumerate(layers):
        columns = torch.addmm(
            layer.bias[:, None], layer.weight, columns.relu_() if depth else columns
        )
    return columns.unflatten(1, x.shape[1:])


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
        """From (width, window, batch) to the same at the `wanted` places."""
        by_pair = self.filters().unfold(1, x.shape[1], 1).flip(1)[:, wanted]
        mixed, x = by_pair @ _on_tokens(self.value, x), x[:, wanted]
        x = torch.addcmul(x, _on_tokens(self.gate, x), mixed)
        return x + _on_tokens(self.feed, x)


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
        windows = x.unfold(1, 2 * self.radius + 1, 1).flatten(0, 1)
        stream = _on_tokens(self.tokens, windows.permute(1, 2, 0))
        for block in self.blocks[:-1]:
            stream = block(stream, slice(None))
        centre = self.blocks[-1](stream, slice(self.radius, self.radius + 1))
        return _on_tokens(self.head, centre).view(len(x), -1)


def ssm(task: Task, options: StateSpaceOptions) -> TrainedModule:
    return TrainedModule(task, options, StateSpaceModel(task, options))
