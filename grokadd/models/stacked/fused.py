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

PROGRAMS = 264  # of a backward kernel: two for each multiprocessor of an H100
_SMALLEST_BLOCK = 16  # of a product, and of the rows' alignment


class Tiling(NamedTuple):
    rows: int
    units: int  # in a part of the feed-forward layer, or of a table
    warps: int
    stages: int = 1


# Small enough to spill few registers, by the compiler's report. They have not been timed.
TILINGS = {
    "embed": Tiling(32, 32, 4),
    "attention": Tiling(64, 32, 4),
    "feed_forward": Tiling(64, 32, 4),
    "head": Tiling(32, 32, 4),
    "join": Tiling(32, 32, 4),
    "attention_backward": Tiling(64, 32, 4),
    "feed_forward_backward": Tiling(64, 32, 4),
    "table": Tiling(64, 32, 4),
}


def _block(size: int) -> int:
    return max(_SMALLEST_BLOCK, next_power_of_2(size))


def fits(config: ModelConfig, length: int) -> bool:
    """Whether a tile holds a sequence, and a program's registers hold a part's gradients."""
    return length <= 32 and config.width <= 64 and config.vocabulary <= 128


class _Join(NamedTuple):
    """Where its parameters start among the weights."""

    into: int  # the branch's first layer
    into_bias: int
    out: int  # and its second
    out_bias: int
    gain: int  # the norm
    shift: int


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
        self.config, self._layout = config, layout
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
            vocabulary=config.vocabulary,
            vocabulary_block=_block(config.vocabulary),
            prenorm=config.prenorm,
            dropout=config.dropout,
            bfloat16=precision == "bfloat16",
        )
        layers = [f"layers.{index}." for index in range(config.layers)]
        intos, outs, norms = (
            [layer + name for layer in layers for name in names]
            for names in (("qkv", "up"), ("out", "down"), ("norm1", "norm2"))
        )
        norms = [*norms, "norm"] if config.prenorm else ["", *norms]
        self._joins = [
            _Join(*self._places(into), *self._places(out), *self._places(norm))
            for into, out, norm in zip(["", *intos], ["", *outs], norms, strict=True)
        ]
        starts = torch.tensor([(join.gain, join.shift, join.out_bias) for join in self._joins])
        self._vector_places = (starts[..., None] + torch.arange(config.width)).flatten().to(device)

    def send_seeds(self, seeds: list[list[int]]) -> Iterable[Tensor]:
        return self._seeds.new_tensor(seeds).unbind()

    def draw_masks(self, seeds: Tensor) -> None:
        self._seeds.copy_(seeds)

    def _places(self, module: str) -> tuple[int, int]:
        if not module:
            return self._layout.size, self._layout.size
        return self._at[module + ".weight"], self._at[module + ".bias"]

    def _options(self, name: str) -> dict[str, Any]:
        tiling = TILINGS[name]
        sizes = replace(self._sizes, tile=tiling.rows, unit_block=tiling.units)
        return {"c": sizes, "num_warps": tiling.warps, "num_stages": tiling.stages}

    def _aligned(self, weights: Tensor) -> Tensor:
        return functional.pad(weights, (0, self._stride - self._layout.size))

    def _forward(self, weights: Tensor, tokens: Tensor, keep: bool) -> list[tuple[Tensor, Tensor]]:
        """The sum and the norm of every join, or of the last one."""
        config, first, (models, batch, length) = self.config, self._joins[0], tokens.shape
        shape = 2, models, batch * length, config.width
        summed, normed = weights.new_empty(shape)
        kernels.embed[cdiv(batch * length, TILINGS["embed"].rows), 1, models](
            weights, self._stride, self._at["embedding.weight"], first.gain, first.shift,
            tokens, self._sinusoids, self._at.get("positions", 0), config.embedding_factor,
            summed, normed, batch, length, **self._options("embed"),
        )  # fmt: skip
        kept = [(summed, normed)]
        for index, join in enumerate(self._joins[1:]):
            attends = index % 2 == 0
            rows = TILINGS[name := "attention" if attends else "feed_forward"].rows
            tiles = cdiv(batch, rows // length) if attends else cdiv(batch * length, rows)
            inputs, stream = normed, summed if config.prenorm else normed
            summed, normed = weights.new_empty(shape)
            kernels.branch[tiles, 1, models](
                weights, self._stride, *join, inputs, stream, summed, normed,
                self._seeds, 2 * index, batch, length, attends, **self._options(name),
            )  # fmt: skip
            kept = [*kept, (summed, normed)] if keep else [(summed, normed)]
        return kept

    def logits(self, weights: Tensor, tokens: Tensor) -> Tensor:
        """(models, batch · length, vocabulary), for tokens (models, batch, length)."""
        ((_, normed),) = self._forward(self._aligned(weights), tokens.contiguous(), keep=False)
        named = self._layout.views(weights)
        return torch.baddbmm(named["head.bias"][:, None], normed, named["head.weight"].mT)

    def differentiate(self, weights: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        config, stride, (models, batch, _, length) = self.config, self._stride, tokens.shape
        (inputs, targets), rows = tokens.movedim(2, 0).contiguous(), batch * length
        kept = self._forward(weights := self._aligned(weights), inputs, keep=True)
        new, tiles = weights.new_empty, cdiv(rows, TILINGS["join"].rows)
        groups = min(PROGRAMS // (models * config.heads) or 1, cdiv(rows, 64))
        gradients, losses = new(models, groups, stride), new(models, groups)
        d_stream, d_branch = torch.zeros_like(kept[0][0]), torch.empty_like(kept[0][0])
        d_parts = new(models, parts := 1, rows, config.width)
        d_vectors = new(len(kept), models, tiles, 3 * config.width)
        kernels.head_and_loss[1, groups, models](
            weights, gradients, stride, *self._places("head"), kept[-1][1], targets, losses,
            d_parts, batch, length, **self._options("head"),
        )  # fmt: skip
        for place, join in reversed(list(enumerate(self._joins))):
            kernels.join_backward[tiles, 1, models](
                weights, stride, join.gain, kept[place][0], d_parts, d_stream, d_branch,
                d_vectors[place], self._seeds, 2 * place - 1, batch, length, parts,
                config.prenorm or place > 0, **self._options("join"),
            )  # fmt: skip
            if place:
                name = "attention_backward" if place % 2 else "feed_forward_backward"
                parts = config.heads if place % 2 else cdiv(config.ffn_width, TILINGS[name].units)
                d_parts = new(models, parts, rows, config.width)
                getattr(kernels, name)[parts, groups, models](
                    weights, gradients, stride, join.into, join.into_bias, join.out,
                    kept[place - 1][1], d_branch, d_parts, self._seeds, 2 * place - 2,
                    batch, length, **self._options(name),
                )  # fmt: skip
        self._differentiate_tables(inputs, d_stream, gradients)
        vectors = d_vectors.sum(dim=2).transpose(0, 1).flatten(1)
        gradient = gradients.sum(dim=1).index_copy_(1, self._vector_places, vectors)
        return losses.sum(dim=1, dtype=torch.float64), gradient[:, : self._layout.size]

    def _differentiate_tables(self, inputs: Tensor, d_stream: Tensor, gradients: Tensor) -> None:
        config, (models, batch, length) = self.config, inputs.shape
        tables = [("embedding.weight", config.vocabulary, config.embedding_factor, inputs)]
        if config.prenorm:
            places = torch.arange(length, dtype=inputs.dtype, device=inputs.device)
            tables += [("positions", config.max_length, 1.0, places.repeat(models, batch))]
        for name, count, factor, chosen in tables:
            kernels.table_backward[cdiv(count, TILINGS["table"].units), gradients.shape[1], models](
                gradients, self._stride, self._at[name], count, factor, chosen, d_stream,
                batch, length, **self._options("table"),
            )  # fmt: skip
