"""The networks that our transformers are compared with, each a module for `trainer.py`.

All but `PlainTransformer` are given standardised inputs.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError
from smoothrate.estimators.interface import Estimator, Task
from smoothrate.estimators.loop import PlainLoop
from smoothrate.estimators.options import (
    LayerOptions,
    NetworkOptions,
    PlainOptions,
    StateSpaceOptions,
    StockOptions,
)
from smoothrate.estimators.short_attention import attend
from smoothrate.estimators.trainer import trainer_for
from smoothrate.networks import POSITION_SIZE, Block, Transformer, relu_network


class WindowMLP(nn.Module):
    """A dense ReLU network on each output's whole window."""

    def __init__(self, task: Task, width: int) -> None:
        super().__init__()
        self.window = 2 * task.radius + 1
        self.layers = relu_network([self.window * task.channels, width, width, width, 1])

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x.unfold(1, self.window, 1).flatten(2))[..., 0]


@lru_cache(maxsize=16)
def _reads(dilations: tuple[int, ...], length: int, device: torch.device) -> list[Tensor]:
    """The tokens that the outputs depend on, and then the places that each layer's taps read."""
    places, reads = np.arange(length - 2 * sum(dilations)), list[Any]()
    for d in reversed(dilations):
        places, inverse = np.unique(places[:, None] + [0, d, 2 * d], return_inverse=True)
        reads.insert(0, inverse.ravel())
    with torch.inference_mode(False):  # a later fit takes gradients through them
        return [torch.tensor(each).to(device) for each in (places, *reads)]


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
        needed, *reads = _reads(tuple(self.dilations), x.shape[1], x.device)
        x = x.index_select(1, needed)
        for read, taps in zip(reads, self.taps, strict=True):
            x = taps(x.index_select(1, read).view(len(x), -1, 3 * x.shape[2])).relu()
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


def _gelu_network(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, outputs))


class GatedConvolution(nn.Module):
    """One block of gate · (filter ∗ (key · value)), as in H3 and Hyena, with a free filter."""

    def __init__(self, task: Task, width: int) -> None:
        super().__init__()
        self.radius, window = task.radius, 2 * task.radius + 1
        self.tokens = _gelu_network(task.channels, 2 * width, width)
        self.gate, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.filter = nn.Parameter(torch.randn(window, width) / window**0.5)
        self.head = _gelu_network(width, 2 * width, 1)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.tokens(x)
        own = tokens[:, self.radius : x.shape[1] - self.radius]
        sources = self.key(tokens).sigmoid() * self.value(tokens)
        mixed = (_windows(sources, len(self.filter)) * self.filter).sum(2)
        return self.head(own + self.gate(own).sigmoid() * 4 * mixed)[..., 0]


class LinearAttention(nn.Module):
    """One block of Katharopoulos et al.'s (2020) attention, with a learned key for each offset."""

    def __init__(self, task: Task, width: int, heads: int = 4) -> None:
        super().__init__()
        self.radius, self.heads, inner = task.radius, heads, heads * max(1, width // heads)
        self.tokens = _gelu_network(task.channels, 2 * width, width)
        self.query, self.key, self.value = (nn.Linear(width, inner) for _ in range(3))
        self.positions = nn.Parameter(torch.randn(2 * task.radius + 1, inner))
        self.out, self.head = nn.Linear(inner, width), _gelu_network(width, 2 * width, 1)

    def forward(self, x: Tensor) -> Tensor:
        tokens, window, by_head = self.tokens(x), len(self.positions), (self.heads, -1)
        own = tokens[:, self.radius : x.shape[1] - self.radius]
        query = nn.functional.elu(self.query(own))[:, :, None] + 1
        keys = nn.functional.elu(_windows(self.key(tokens), window) + self.positions) + 1
        weights = (query * keys).unflatten(3, by_head).sum(4, keepdim=True)
        values = _windows(self.value(tokens), window).unflatten(3, by_head)
        mixed = (weights * values).sum(2) / (weights.sum(2) + 1e-6)
        return self.head(own + self.out(mixed.flatten(2)))[..., 0]


def _windows(tokens: Tensor, window: int) -> Tensor:
    """(batch, outputs, window, width). A lone window skips `unfold`, whose gradient is slow."""
    return tokens[:, None] if tokens.shape[1] == window else tokens.unfold(1, window, 1).mT


def gated_convolution(task: Task, options: LayerOptions) -> Estimator:
    return trainer_for(task, options, GatedConvolution(task, options.width))


def linear_attention(task: Task, options: LayerOptions) -> Estimator:
    return trainer_for(task, options, LinearAttention(task, options.width))


def maxpool(task: Task, options: NetworkOptions) -> Estimator:
    return trainer_for(task, options, MaxPool(task, options.width))


def mlp(task: Task, options: NetworkOptions) -> Estimator:
    return trainer_for(task, options, WindowMLP(task, options.width))


def cnn(task: Task, options: NetworkOptions) -> Estimator:
    return trainer_for(task, options, DilatedCNN(task, options.width))


class PlainTransformer(PlainLoop):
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


def _on_tokens(network: nn.Linear | nn.Sequential, x: Tensor) -> Tensor:
    """A layer or ReLU network along the first axis, where the convolutions need the channels."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    columns = x.flatten(1)
    for depth, layer in enumerate(layers):
        columns = torch.addmm(
            layer.bias[:, None], layer.weight, columns.relu_() if depth else columns
        )
    return columns.unflatten(1, x.shape[1:])


class StateSpaceBlock(nn.Module):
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
    """`ssm`: long convolutions with gating, between token-wise networks.

    Nishikawa and Suzuki (2024) prove the transformer's rate for this class, on piecewise targets
    too. As in diagonal state space models, a channel's filter is a sum of damped oscillations.
    There is one for each direction, since an output sees both sides of its window.
    """

    def __init__(self, task: Task, options: StateSpaceOptions) -> None:
        super().__init__()
        self.radius, width = task.radius, options.width
        self.tokens = relu_network([task.channels, 2 * width, width])
        self.blocks = nn.ModuleList(
            StateSpaceBlock(2 * task.radius + 1, width, options.states)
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


def ssm(task: Task, options: StateSpaceOptions) -> Estimator:
    return trainer_for(task, options, StateSpaceModel(task, options))


def _rotations(window: int, size: int) -> Tensor:
    """(window, size, size): turns each pair of a head's dimensions, at a speed of its own."""
    speeds = (2.0 * window) ** -torch.linspace(0, 1, size // 2) * math.pi / 2
    angles = torch.arange(window)[:, None] * speeds
    pairs = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], dim=2)
    return torch.stack([torch.block_diag(*turns.view(-1, 2, 2)) for turns in pairs])


class StockBlock(nn.Module):
    turns: Tensor

    def __init__(self, window: int, heads: int, head_size: int) -> None:
        super().__init__()
        width, self.heads = heads * head_size, heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.register_buffer("turns", _rotations(window, head_size))

    def forward(self, x: Tensor, wanted: slice) -> Tensor:
        """x is (window, batch, width). Only the `wanted` tokens are updated and returned."""
        window, batch, _ = x.shape
        parts = self.qkv(self.norm1(x)).mT.contiguous().view(window, 3, self.heads, -1, batch)
        q, k, v = (part.transpose(1, 2).flatten(2) for part in parts.unbind(1))
        q, k = self.turns[wanted].mT @ q[wanted], self.turns.mT @ k
        mixed = attend(q / math.sqrt(q.shape[1]), k, v).unflatten(2, (self.heads, batch))
        mixed = mixed.permute(0, 3, 2, 1).flatten(2)
        x = x[wanted] + self.out(mixed)
        return x + self.feed(self.norm2(x))


class StockTransformer(nn.Module):
    """`transformer-stock`: the transformer that people usually train, on each output's window.

    Pre-norm blocks with residuals, scaled dot-product attention with rotary positions, and a GELU
    network four times as wide. Every block attends over the window, and none beyond it.
    """

    def __init__(self, task: Task, options: StockOptions) -> None:
        super().__init__()
        if options.head_size % 2:
            raise InputError(f"head_size is {options.head_size}; rotary positions need an even one")
        self.radius, width = task.radius, options.heads * options.head_size
        self.embedding = nn.Linear(task.channels, width)
        self.blocks = nn.ModuleList(
            StockBlock(2 * task.radius + 1, options.heads, options.head_size)
            for _ in range(options.blocks)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        windows = x.unfold(1, 2 * self.radius + 1, 1).flatten(0, 1)
        stream = self.embedding(windows.permute(2, 0, 1).contiguous())
        for block in self.blocks[:-1]:
            stream = block(stream, slice(None))
        centre = self.blocks[-1](stream, slice(self.radius, self.radius + 1))
        return self.head(self.norm(centre)).view(len(x), -1)


def stock(task: Task, options: StockOptions) -> Estimator:
    return trainer_for(task, options, StockTransformer(task, options))
