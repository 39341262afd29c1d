"""`transformer-stock`: the transformer that people usually train, on each output's window.

Pre-norm blocks with residuals, scaled dot-product attention with rotary positions, and a GELU
network four times as wide. Every block attends over the window, and none beyond it.
"""

import math

import torch
from torch import Tensor, nn

from smoothrate._runkit.checks import InputError
from smoothrate.estimators.baselines.options import StockOptions
from smoothrate.estimators.baselines.short_attention import attend
from smoothrate.estimators.loop import TrainedModule
from smoothrate.estimators.task import Task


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


def stock(task: Task, options: StockOptions) -> TrainedModule:
    return TrainedModule(task, options, StockTransformer(task, options))
