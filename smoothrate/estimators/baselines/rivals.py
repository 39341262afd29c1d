"""Networks trained end to end by `loop.py`. All but the last are given standardised inputs."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from smoothrate.estimators.baselines.options import NetworkOptions, PlainOptions
from smoothrate.estimators.loop import TrainedModule
from smoothrate.estimators.task import Task
from smoothrate.functions.spaces import Floats
from smoothrate.networks.transformer import POSITION_SIZE, Block, Transformer, relu_network


class WindowMLP(nn.Module):
    """A dense ReLU network on each output's whole window."""

    def __init__(self, task: Task, width: int) -> None:
        super().__init__()
        self.window = 2 * task.radius + 1
        self.layers = relu_network([self.window * task.channels, width, width, width, 1])

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.unfold(1, self.window, 1).flatten(2))[..., 0]


class DilatedCNN(nn.Module):
    """Convolutions of three taps at dilations 1, 2, 4, … that just cover the window, then an MLP.

    The class for which Okumoto and Suzuki (2022) proved the rate before the transformer had it.
    """

    def __init__(self, task: Task, width: int) -> None:
        super().__init__()
        self.dilations: list[int] = []
        while (left := task.radius - sum(self.dilations)) > 0:
            self.dilations.append(min(2 ** len(self.dilations), left))
        sizes = [task.channels] + [width] * len(self.dilations)
        self.taps = nn.ModuleList(nn.Linear(3 * size, width) for size in sizes[:-1])
        self.head = relu_network([sizes[-1], width, width, 1])

    def forward(self, x: Tensor) -> Tensor:
        for d, taps in zip(self.dilations, self.taps, strict=True):
            x = taps(torch.cat([x[:, : -2 * d], x[:, d:-d], x[:, 2 * d :]], dim=2)).relu()
        return self.head(x)[..., 0]


class MaxPool(nn.Module):
    """A ReLU network on each token, the maximum of each feature over the window, then an MLP.

    It can pick out a token by its content, so it is the strongest rival without attention.
    """

    def __init__(self, task: Task, width: int) -> None:
        super().__init__()
        self.span, self.window = 2 * task.reach + 1, task.ranked_window
        self.tokens = relu_network([self.span * task.channels, width, width])
        self.head = relu_network([width, width, width, 1])

    def forward(self, x: Tensor) -> Tensor:
        features = self.tokens(x.unfold(1, self.span, 1).flatten(2))
        pooled = nn.functional.max_pool2d(features.mT[..., None], (self.window, 1), stride=1)
        return self.head(pooled[..., 0].mT)[..., 0]


def maxpool(task: Task, options: NetworkOptions) -> TrainedModule:
    return TrainedModule(task, options, MaxPool(task, options.width))


def mlp(task: Task, options: NetworkOptions) -> TrainedModule:
    return TrainedModule(task, options, WindowMLP(task, options.width))


def cnn(task: Task, options: NetworkOptions) -> TrainedModule:
    return TrainedModule(task, options, DilatedCNN(task, options.width))


class PlainTransformer(TrainedModule):
    """The paper's class with every weight, attention too, learned by gradient descent.

    Heads start on the offsets nearest 0, and the first ReLUs have their knots inside the data.
    """

    model: Any

    def __init__(self, task: Task, options: PlainOptions) -> None:
        heads, width = min(2 * task.radius + 1, options.heads), options.width
        slot = min(task.channels, options.head_size)
        first_slot = POSITION_SIZE + task.channels
        block = Block(task.radius, heads, [first_slot + heads * slot, width, width, 1])
        model = Transformer(task.channels, [block], clip=20.0)
        with torch.no_grad():
            model.embedding[POSITION_SIZE:first_slot] = math.sqrt(12) * torch.eye(task.channels)
            for head in range(heads):
                model.aim(block, head, (head + 1) // 2 * (-1) ** (head + 1), options.margin)
                rows = slice(first_slot + head * slot, first_slot + (head + 1) * slot)
                reader = nn.init.orthogonal_(torch.empty(slot, task.channels))
                block.value[head, rows, POSITION_SIZE:first_slot] = reader
            hinges = block.linears()[0]
            hinges.weight[:, :POSITION_SIZE] = 0
            tokens = model.encode(torch.rand(width, 2 * task.radius + 1, task.channels))
            hinges.bias.copy_(-(hinges.weight * block.attend(tokens)[:, 0]).sum(1))
        bounds = (task.max_weight, task.max_nonzeros)
        project: Any = (lambda module: module.constrain(*bounds)) if any(bounds) else None
        super().__init__(task, options, model, project)

    def fit(self, x: Floats, y: Floats) -> None:
        super().fit(x, y)
        self.details |= self.model.size()
