"""A stack's forward and backward pass in Triton kernels: six launches for each layer.

The pass is a chain of *joins*. The first embeds the tokens, and each later one adds a branch to the
stream. A join leaves the sum and its norm, which is all that is kept for the way back. The next
branch reads the norm. The stream goes on from the sum under pre-norm, and else from the norm.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from grokadd.models.config import ModelConfig
from grokadd.models.model import FlatLayout
from grokadd.models.positions import sinusoidal_positions
from grokadd.models.stacked import kernels

PRODUCTS = {"float32": "tf32x3", "bfloat16": "bfloat16"}
_SMALLEST_BLOCK = 16  # of a product, and of the rows' alignment
PROGRAMS = [264]


class Tiling(NamedTuple):
    rows: int
    units: int
    warps: int
    stages: int


TILINGS = {
    name: Tiling(64, 64, 4, 1)
    for name in [
        "embed",
        "attention",
        "feed_forward",
        "head",
        "join",
        "attention_backward",
        "feed_forward_backward",
        "table",
    ]
}


def _block(size: int) -> int:
    return max(_SMALLEST_BLOCK, next_power_of_2(size))


def fits(config: ModelConfig, length: int) -> bool:
    """Whether a tile holds a sequence, and a program's registers a part's gradients."""
    return (
        length <= 32
        and config.width <= 128
        and config.head_width <= 64
        and config.vocabulary <= 128
    )


class FusedStack:
    """Takes batches of any size."""

    def __init__(
        self,
        config: ModelConfig,
        layout: FlatLayout,
        models: int,
        precision: str,
        device: torch.device,
    ) -> None:
        self.config, self._layout, self._size = config, layout, layout.size
        sizes = (shape.numel() for shape in layout.shapes.values())
        self._at = dict(zip(layout.shapes, accumulate(sizes, initial=0), strict=False))
        # Rows are padded, to be aligned, and to have a spare place for what has no parameter.
        self._stride = cdiv(layout.size + config.width, _SMALLEST_BLOCK) * _SMALLEST_BLOCK
        self._sinusoids = sinusoidal_positions(config.max_length, config.width).to(device)
        self._seeds = torch.zeros(models, dtype=torch.int64, device=device)
        self._sizes = kernels.Sizes(
            width=config.width,
            width_block=_block(config.width),
            heads=config.heads,
            head_width=config.head_width,
            head_block=_block(config.head_width),
            units=config.ffn_width,
            unit_block=0,
            vocabulary=config.vocabulary,
            vocabulary_block=_block(config.vocabulary),
            tile=0,
            prenorm=config.prenorm,
            dropout=config.dropout,
            products=PRODUCTS[precision],
        )
        layers = [f"layers.{index}." for index in range(config.layers)]
        pairs = ("qkv", "out"), ("up", "down")
        self._branches = [(layer + into, layer + out) for layer in layers for into, out in pairs]
        norms = [layer + norm for layer in layers for norm in ("norm1", "norm2")]
        self._norms = [*norms, "norm"] if config.prenorm else ["", *norms]  # of each join
        outs = ["", *(out for _, out in self._branches)]
        starts = [
            (*self._places(norm), self._places(out)[1])
            for norm, out in zip(self._norms, outs, strict=True)
        ]
        places = torch.tensor(starts)[..., None] + torch.arange(config.width)
        self._vector_places = places.flatten().to(device)

    def send_seeds(self, seeds: list[list[int]]) -> Iterable[Tensor]:
        return self._seeds.new_tensor(seeds).unbind()

    def draw_masks(self, seeds: Tensor) -> None:
        self._seeds.copy_(seeds)

    def _places(self, module: str) -> tuple[int, int]:
        """Where its weight and its bias start."""
        if not module:
            return self._size, self._size
        return self._at[module + ".weight"], self._at[module + ".bias"]

    def _options(self, name: str) -> dict[str, Any]:
        tiling = TILINGS[name]
        sizes = replace(self._sizes, tile=tiling.rows, unit_block=tiling.units)
        return {"c": sizes, "num_warps": tiling.warps, "num_stages": tiling.stages}

    def _forward(self, weights: Tensor, tokens: Tensor, keep: bool) -> list[tuple[Tensor, Tensor]]:
        """The sum and the norm of every join, or of the last one."""
        config, (models, batch, length) = self.config, tokens.shape
        shape = 2, models, batch * length, config.width
        summed, normed = weights.new_empty(shape)
        kernels.embed[cdiv(batch * length, TILINGS["embed"].rows), 1, models](
            weights, self._stride, self._at["embedding.weight"], *self._places(self._norms[0]),
            tokens, self._sinusoids, self._at.get("positions", 0), config.embedding_factor,
            summed, normed, batch, length, **self._options("embed"),
        )  # fmt: skip
        joins = [(summed, normed)]
        for index, (into, out) in enumerate(self._branches):
            name = "feed_forward" if index % 2 else "attention"
            rows = TILINGS[name].rows
            tiles = cdiv(batch * length, rows) if index % 2 else cdiv(batch, rows // length)
            read = normed, summed if config.prenorm else normed
            summed, normed = weights.new_empty(shape)
            kernels.branch[tiles, 1, models](
                weights, self._stride, *self._places(into), *self._places(out),
                *self._places(self._norms[index + 1]), *read, summed, normed,
                self._seeds, 2 * index, batch, length, index % 2 == 0,
                **self._options(name),
            )  # fmt: skip
            joins = [*joins, (summed, normed)] if keep else [(summed, normed)]
        return joins

    def _aligned(self, weights: Tensor) -> Tensor:
        return functional.pad(weights, (0, self._stride - self._size))

    def logits(self, weights: Tensor, tokens: Tensor) -> Tensor:
        """(models, batch · length, vocabulary), for tokens (models, batch, length)."""
        ((_, normed),) = self._forward(self._aligned(weights), tokens.contiguous(), keep=False)
        named = self._layout.views(weights)
        return torch.baddbmm(named["head.bias"][:, None], normed, named["head.weight"].mT)

    def differentiate(self, weights: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Each model's summed loss, and its gradient."""
        tokens, targets = pairs.movedim(2, 0).contiguous()
        config, stride, (models, batch, length) = self.config, self._stride, tokens.shape
        weights, rows = self._aligned(weights), batch * length
        joins = self._forward(weights, tokens, keep=True)
        groups = max(1, min(PROGRAMS[0] // (models * config.heads), cdiv(rows, 64)))
        gradients, losses = (
            weights.new_empty(models, groups, stride),
            weights.new_empty(models, groups),
        )
        d_stream, d_parts = (
            torch.zeros_like(joins[-1][1]),
            weights.new_empty(models, 1, rows, config.width),
        )
        d_branch, tiles = torch.empty_like(d_stream), cdiv(rows, TILINGS["join"].rows)
        d_vectors = weights.new_empty(len(joins), models, tiles, 3 * config.width)
        kernels.head_and_loss[1, groups, models](
            weights, gradients, stride, *self._places("head"), joins[-1][1], targets, losses,
            d_parts, batch, length, **self._options("head"),
        )  # fmt: skip
        for join in reversed(range(len(joins))):
            norm = self._norms[join]
            kernels.join_backward[tiles, 1, models](
                weights, stride, self._places(norm)[0], joins[join][0], d_parts, d_stream, d_branch,
                d_vectors[join], self._seeds, 2 * join - 1, batch, length, d_parts.shape[1], bool(norm),
                **self._options("join"),
            )  # fmt: skip
            if (index := join - 1) < 0:
                break
            name = "feed_forward_backward" if index % 2 else "attention_backward"
            parts = cdiv(config.ffn_width, TILINGS[name].units) if index % 2 else config.heads
            d_parts, (into, out) = (
                weights.new_empty(models, parts, rows, config.width),
                self._branches[index],
            )
            getattr(kernels, name)[parts, groups, models](
                weights, gradients, stride, *self._places(into), self._places(out)[0],
                joins[index][1], d_branch, d_parts, self._seeds, 2 * index, batch, length,
                **self._options(name),
            )  # fmt: skip
        tables = [("embedding.weight", config.vocabulary, config.embedding_factor, tokens)]
        if config.prenorm:
            places = torch.arange(length, dtype=tokens.dtype, device=tokens.device)
            tables += [("positions", config.max_length, 1.0, places.repeat(models, batch))]
        for name, count, factor, chosen in tables:
            kernels.table_backward[cdiv(count, TILINGS["table"].units), groups, models](
                gradients, stride, self._at[name], count, factor, chosen, d_stream, batch, length,
                **self._options("table"),
            )  # fmt: skip
        vectors = d_vectors.sum(dim=2).transpose(0, 1).flatten(1)
        gradient = gradients.sum(dim=1).index_copy_(1, self._vector_places, vectors)
        return losses.sum(dim=1, dtype=torch.float64), gradient[:, : self._size]
