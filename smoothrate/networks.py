"""The paper's class of transformers: f_M ∘ g_M ∘ … ∘ f_1 ∘ g_1 ∘ (EX + P), clipped to ±R.

g adds windowed attention to each token, with no 1/√D, LayerNorm or output projection. f is a ReLU
network on each token, with no residual. P is fixed: (cos iφ, sin iφ) in the first two dimensions,
with φ = 2π/(2U+1) for the widest window. With more `harmonics`, 2φ, 3φ, … follow.

Attention costs time linear in the sequence's length. Queries are (…, length − 2U, size), keys and
values (…, length, size): query i sees tokens i..i + 2U, and nothing is padded.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.jit import kernel
from smoothrate._runkit.simd import Lanes, lanes, load, store, total, zeros
from smoothrate._runkit.threads import over_ranges

POSITION_SIZE = 2


def relu_network(sizes: Sequence[int]) -> nn.Sequential:
    layers = [part for a, b in pairwise(sizes) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Block(nn.Module):
    """Attention of radius U, then a ReLU network with layers of `sizes`. Drops U tokens a side."""

    def __init__(self, radius: int, heads: int, sizes: Sequence[int], key_size: int = 2) -> None:
        super().__init__()
        self.radius = radius
        self.query = nn.Parameter(torch.zeros(heads, key_size, sizes[0]))
        self.key = nn.Parameter(torch.zeros(heads, key_size, sizes[0]))
        self.value = nn.Parameter(torch.zeros(heads, sizes[0], sizes[0]))
        self.feed = relu_network(sizes)

    def attend(self, x: Tensor) -> Tensor:
        centre = x[:, self.radius : x.shape[1] - self.radius]
        queries = torch.einsum("hkd,nid->nhik", self.query, centre)
        keys = torch.einsum("hkd,nid->nhik", self.key, x)
        mixed = windowed_attention(queries, keys, x[:, None].expand(-1, len(self.key), -1, -1))
        return centre + torch.einsum("hed,nhid->nie", self.value, mixed)

    def forward(self, x: Tensor) -> Tensor:
        return self.feed(self.attend(x))

    def linears(self) -> list[nn.Linear]:
        return [layer for layer in self.feed if isinstance(layer, nn.Linear)]


class Transformer(nn.Module):
    """Maps (n, length, channels) to (n, length − 2·ΣU)."""

    def __init__(
        self, channels: int, blocks: Sequence[Block], clip: float = math.inf, harmonics: int = 1
    ) -> None:
        super().__init__()
        self.harmonics = harmonics
        self.embedding = nn.Parameter(torch.zeros(blocks[0].key.shape[2], channels))
        self.blocks, self.clip = nn.ModuleList(blocks), clip
        self.period = 2 * max(block.radius for block in blocks) + 1

    def typed_blocks(self) -> list[Block]:
        return [block for block in self.blocks if isinstance(block, Block)]

    def encode(self, x: Tensor) -> Tensor:
        angles = torch.arange(x.shape[1], dtype=x.dtype, device=x.device) * (math.tau / self.period)
        angles = angles[:, None] * torch.arange(1, self.harmonics + 1, device=x.device)
        circles = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
        positions = nn.functional.pad(circles, (0, len(self.embedding) - circles.shape[1]))
        return x @ self.embedding.T + positions

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        for block in self.blocks:
            x = block(x)
        return x[..., 0].clamp(-self.clip, self.clip)

    @torch.no_grad()
    def aim(self, block: Block, head: int, offset: int, margin: float) -> None:
        """Point a head at `offset`, which then outscores every other by at least `margin`."""
        step = math.tau / self.period
        gain = math.sqrt(margin / (1 - math.cos(step))) if self.period > 1 else 0.0
        cos, sin = math.cos(offset * step), math.sin(offset * step)
        block.query[head, :2, :2] = gain * block.query.new_tensor([[cos, -sin], [sin, cos]])
        block.key[head, :2, :2] = gain * torch.eye(2, dtype=block.key.dtype)

    @torch.no_grad()
    def score_offsets(self, block: Block, logits: Tensor) -> None:
        """Give each head these scores (heads, 2U+1) for the offsets, up to a constant.

        It takes U harmonics, each of which turns and scales the query by one Fourier coefficient.
        """
        offsets = torch.arange(-block.radius, block.radius + 1, dtype=logits.dtype)
        for k in range(1, block.radius + 1):
            angles, pair = offsets * (k * math.tau / self.period), slice(2 * k - 2, 2 * k)
            cos, sin = (logits @ wave * (2 / self.period) for wave in (angles.cos(), angles.sin()))
            block.query[:, pair, pair] = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)
            block.key[:, pair, pair] = torch.eye(2, dtype=logits.dtype)

    @torch.no_grad()
    def fetch_by_offset(self, coordinates: Sequence[int], margin: float) -> Tensor:
        """Have the first block's heads copy `coordinates`, in the order (offset, channel).

        A token then holds its position, its channels and a slot for each head. Returns the slots.
        """
        block, channels = self.typed_blocks()[0], self.embedding.shape[1]
        slots = POSITION_SIZE + channels + torch.arange(len(coordinates))
        self.embedding[POSITION_SIZE : POSITION_SIZE + channels] = torch.eye(channels)
        for head, coordinate in enumerate(coordinates):
            place, channel = divmod(coordinate, channels)
            self.aim(block, head, place - block.radius, margin)
            block.value[head, slots[head], POSITION_SIZE + channel] = 1
        return slots

    def size(self) -> dict[str, float]:
        """The paper's B, the largest weight, and S, the most non-zeros in one ReLU network."""
        nonzeros = (
            sum(int(weight.count_nonzero()) for weight in block.feed.parameters())
            for block in self.typed_blocks()
        )
        weights = (weight.detach() for weight in self.parameters() if weight.numel())
        largest = max(weight.abs().max().item() for weight in weights)
        return {"max_weight": largest, "nonzeros": max(nonzeros)}

    @torch.no_grad()
    def constrain(self, max_weight: float | None, max_nonzeros: int | None) -> None:
        """Project on the class with these B and S: clip weights, and keep only the largest."""
        if max_weight is not None:
            for weight in self.parameters():
                weight.clamp_(-max_weight, max_weight)
        if max_nonzeros is None:
            return
        for block in self.typed_blocks():
            weights = list(block.feed.parameters())
            sizes = torch.cat([weight.abs().flatten() for weight in weights])
            if len(sizes) > max_nonzeros:
                largest_dropped = sizes.kthvalue(len(sizes) - max_nonzeros).values
                for weight in weights:
                    weight.mul_(weight.abs() > largest_dropped)


class RankingTransformer(Transformer):
    """A member of the class whose later blocks read nothing that their attention writes.

    So an output needs its own window only, and only the centre token's stream has to be updated.
    `Transformer.forward` gives the same outputs, whatever tokens surround that window.
    """

    def trace(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, *later = self.typed_blocks()
        windows = first(self.encode(x)).unfold(1, 2 * later[0].radius + 1, 1).mT
        centre, attention = windows[:, :, later[0].radius], []
        for block in later:
            weights = (windows @ (centre @ block.query[0].T @ block.key[0])[..., None]).softmax(2)
            centre = block.feed(centre + (weights.mT @ windows)[:, :, 0] @ block.value[0].T)
            attention.append(weights[..., 0])
        return centre[..., 0].clamp(-self.clip, self.clip), torch.stack(attention)

    def forward(self, x: Tensor) -> Tensor:
        return self.trace(x)[0]


Array = NDArray[np.floating]

_MAX_LANES = 256
_PAIRS_PER_PIECE = 100_000  # query-key pairs: about a millisecond


def plain_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The reference, and the path on a GPU."""
    window = keys.shape[-2] - queries.shape[-2] + 1
    weights = (queries.unsqueeze(-1) * keys.unfold(-2, window, 1)).sum(-2).softmax(-1)
    return (weights.unsqueeze(-2) * values.unfold(-2, window, 1)).sum(-1)


def windowed_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    *batch, count, size = queries.shape
    if not (
        keys.shape[:-1] == values.shape[:-1] == (*batch, keys.shape[-2])
        and (keys.shape[-1], keys.dtype, values.dtype) == (size, queries.dtype, queries.dtype)
        and 1 <= count <= keys.shape[-2]
    ):
        shapes = ", ".join(str(tuple(part.shape)) for part in (queries, keys, values))
        raise InputError(f"attention cannot take shapes {shapes}; give x a whole window of tokens")
    fused = queries.is_cpu and queries.dtype in (torch.float32, torch.float64)
    # A kernel is compiled for each size, and gains nothing on a single query.
    if not fused or queries.shape[-2] == 1 or max(keys.shape[-1], values.shape[-1]) > _MAX_LANES:
        return plain_attention(queries, keys, values)
    flat = (part.reshape(-1, *part.shape[-2:]).contiguous() for part in (queries, keys, values))
    return _Fused.apply(*flat).view(*queries.shape[:-1], values.shape[-1])


def _launch(work: Any, *tensors: Tensor, widths: tuple[Tensor, ...]) -> None:
    """Run a kernel over sequences. The first tensor is (sequences, queries, window)."""
    arrays = (tensor.detach().numpy() for tensor in tensors)
    sizes = (lanes(tensor.shape[-1]) for tensor in widths)
    count, queries, window = tensors[0].shape
    over_ranges(partial(work, *arrays, *sizes), count, -(-_PAIRS_PER_PIECE // (queries * window)))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        weights = queries.new_empty(*queries.shape[:2], keys.shape[1] - queries.shape[1] + 1)
        out = values.new_empty(*queries.shape[:2], values.shape[2])
        _launch(_forward, weights, queries, keys, values, out, widths=(keys, values))
        ctx.save_for_backward(weights, queries, keys, values, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_out: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        gradients = tuple(torch.empty_like(part) for part in saved[1:4])
        _launch(_backward, *saved, d_out[0].contiguous(), *gradients, widths=saved[2:4])
        return gradients


@kernel
def _forward(
    weights: Array, queries: Array, keys: Array, values: Array, out: Array,
    key_lanes: Lanes, value_lanes: Lanes, start: int, stop: int,
) -> None:  # fmt: skip
    _, count, window = weights.shape
    key_size, value_size = len(key_lanes), len(value_lanes)
    for s in range(start, stop):
        for i in range(count):
            row, first = s * count + i, s * keys.shape[1] + i
            query, top = load(queries, row * key_size, key_lanes), weights.dtype.type(-np.inf)
            for j in range(window):
                score = total(query * load(keys, (first + j) * key_size, key_lanes))
                weights[s, i, j], top = score, max(top, score)
            mass, mixed = weights.dtype.type(0), zeros(values, value_lanes)
            for j in range(window):
                weights[s, i, j] = np.exp(weights[s, i, j] - top)
                mass += weights[s, i, j]
            for j in range(window):
                weights[s, i, j] /= mass
                mixed += weights[s, i, j] * load(values, (first + j) * value_size, value_lanes)
            store(out, row * value_size, mixed)


@kernel
def _backward(
    weights: Array, queries: Array, keys: Array, values: Array, out: Array, d_out: Array,
    d_queries: Array, d_keys: Array, d_values: Array,
    key_lanes: Lanes, value_lanes: Lanes, start: int, stop: int,
) -> None:  # fmt: skip
    _, count, window = weights.shape
    key_size, value_size = len(key_lanes), len(value_lanes)
    for s in range(start, stop):
        d_keys[s], d_values[s] = 0, 0
        for i in range(count):
            row, first = s * count + i, s * keys.shape[1] + i
            query, d_query = load(queries, row * key_size, key_lanes), zeros(queries, key_lanes)
            d_mixed = load(d_out, row * value_size, value_lanes)
            mean = total(d_mixed * load(out, row * value_size, value_lanes))
            for j in range(window):
                key_at, value_at = (first + j) * key_size, (first + j) * value_size
                weight = weights[s, i, j]
                d_score = weight * (total(d_mixed * load(values, value_at, value_lanes)) - mean)
                d_query += d_score * load(keys, key_at, key_lanes)
                store(d_keys, key_at, load(d_keys, key_at, key_lanes) + d_score * query)
                store(d_values, value_at, load(d_values, value_at, value_lanes) + weight * d_mixed)
            store(d_queries, row * key_size, d_query)
