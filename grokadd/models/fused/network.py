"""One forward and backward pass over a chunk of sequences, on one thread.

Each operation returns its output and a function from the output's gradient to the input's, which
also adds to the gradients of the operation's parameters. A gradient overwrites an activation that
is no longer needed where it can, since that memory is already in the cache.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grokadd.models.config import ModelConfig
from grokadd.models.fused import kernels
from grokadd.models.fused.kernels import Array32, Keys
from grokadd.models.fused.products import NOTHING, Scratch, add_gradients, multiply, tile_for
from grokadd.tasks.task import Sequences
from smoothrate._runkit.simd import Length


class Rows(NamedTuple):
    """The first `scored` rows need logits; they come in reading order, and are never shared."""

    scored: int
    token: NDArray[np.int32]
    position: NDArray[np.int32]
    sequence: NDArray[np.int32]  # a sequence that holds the row
    paths: NDArray[np.int32]  # (sequences, length): the row of each token
    sequences: Sequences


def pack(sequences: Sequences, share: bool) -> Rows:
    """A row for each token that has to be computed: those up to the last that is scored.

    Under a causal mask, sequences that start alike have the same activations there. With `share`,
    neighbours in a sorted batch have the same rows for their common prefix.
    """
    tokens, positions = sequences.tokens, np.arange(sequences.tokens.shape[1])
    needed = positions < sequences.stop[:, None]
    context = needed & (positions < sequences.first[:, None])
    scored, own = needed & ~context, context.copy()
    if share:
        alike = context[1:] & context[:-1] & (tokens[1:] == tokens[:-1])
        own[1:] &= ~np.logical_and.accumulate(alike, axis=1)
    cells = np.concatenate([np.flatnonzero(scored), np.flatnonzero(own)]).astype(np.int32)
    paths = np.zeros(tokens.shape, np.int32)
    paths.reshape(-1)[cells] = np.arange(len(cells))
    # Context rows are numbered last and in order, so a token shares the largest above it.
    np.copyto(paths, np.maximum.accumulate(paths, axis=0), where=context)
    sequence, position = np.divmod(cells, np.int32(len(positions)))
    return Rows(int(scored.sum()), tokens.take(cells), position, sequence, paths, sequences)


Arrays = dict[str, Array32]
Backward = Callable[..., Array32]
Step = tuple[Array32, Backward]

LONGEST_VECTOR = 256  # floats; longer ones compile slowly, and past 1,000 not at all
_ATTENTION_SPAN, _GELU_SPAN = 64, 64  # floats that stay in registers
_NO_KEYS = np.empty(0, np.uint32)


@cache
def _divisor(size: int, limit: int) -> Length:
    """The longest vector within `limit` that divides `size`."""
    return Length(next(count for count in range(max(limit, 1), 0, -1) if size % count == 0))


@cache
def _head_lanes(heads: int, head_width: int) -> tuple[Length, Length]:
    """The columns and the heads that attention takes at a time."""
    group = _divisor(heads, _ATTENTION_SPAN // head_width)
    return Length(len(group) * head_width), group


def with_transposes(weights: Arrays, scratch: Scratch) -> Arrays:
    """Adds a copy of each linear layer's matrix with a row for each input, as `name.weight.T`."""
    scratch.reset()
    extended = dict(weights)
    for name, weight in weights.items():
        if weight.ndim == 2 and name.startswith(("layers.", "head.")):
            extended[name + ".T"] = scratch.take(*weight.T.shape)
            extended[name + ".T"][:] = weight.T
    return extended


class Pass:
    """`gradients` is keyed like the model's `state_dict`, and `weights` is `with_transposes`.

    Dropout is on if `seed` is given; `offset` is the chunk's place in the global batch.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: Arrays,
        gradients: Arrays,
        rows: Rows,
        scratch: Scratch,
        seed: int | None = None,
        offset: int = 0,
    ) -> None:
        self.config, self.weights, self.gradients, self.rows = config, weights, gradients, rows
        self.dropout = np.float32(0 if seed is None else config.dropout)
        self.seed, self.site, self.sequence = seed or 0, 0, rows.sequence + np.int32(offset)
        self.piece = _divisor(config.width, LONGEST_VECTOR)
        self.tile = tile_for(config.width, config.ffn_width)
        self.hidden_piece = _divisor(config.ffn_width, _GELU_SPAN)
        self.head_lanes = _head_lanes(config.heads, config.head_width)
        scratch.reset()
        self.take = scratch.take
        self.spare = cache(scratch.take)  # one array of each shape, which the layers use in turn

    def logits(self) -> Step:
        """Logits of the scored rows."""
        backwards: list[Backward] = []

        def then(step: Step) -> Array32:
            backwards.append(step[1])
            return step[0]

        x = then(self._embed())
        depth = self.config.layers
        for index in range(depth):
            name = f"layers.{index}."
            # Nothing attends to the last layer's output, so only its scored rows are needed.
            count = self.rows.scored if index == depth - 1 else len(x)
            x = then(self._block(x, self._attention, name, "norm1", "out", count))
            x = then(self._block(x, self._hidden, name, "norm2", "down", count))
        if self.config.prenorm:
            x = then(self._norm(x, "norm"))
        logits = then(self._product(x, "head"))

        def backward(d: Array32) -> Array32:
            for step in reversed(backwards):
                d = step(d)
            return d

        return logits, backward

    def _next_keys(self) -> Keys:
        if not self.dropout:
            return _NO_KEYS
        self.site += 1
        return kernels.dropout_keys(self.seed, self.site, self.sequence, self.rows.position)

    def _embed(self) -> Step:
        token, position = self.rows.token, self.rows.position
        x = self.take(len(token), self.config.width)
        table, places = self.weights["embedding.weight"], self.weights["positions"]
        kernels.embed(table, places, token, position, x, self.piece)

        def backward(d: Array32) -> Array32:
            kernels.scatter_add(d, token, self.gradients["embedding.weight"], self.piece)
            if self.config.learns_positions:
                kernels.scatter_add(d, position, self.gradients["positions"], self.piece)
            return d

        return x, backward

    def _product(self, x: Array32, name: str, addend: Array32 = NOTHING) -> Step:
        """A linear layer, plus `addend`. Its backward takes the options of `multiply`."""
        weight = self.weights[name + ".weight"]
        tile = None if name == "head" else self.tile

        def backward(d: Array32, out: Array32 = x, **options: Array32) -> Array32:
            d_weight, d_bias = self.gradients[name + ".weight"], self.gradients[name + ".bias"]
            add_gradients(d, x, d_weight, d_bias, tile)
            return multiply(d, weight, out, tile, **options)

        out, bias = self.take(len(x), len(weight)), self.weights[name + ".bias"]
        return multiply(x, self.weights[name + ".weight.T"], out, tile, bias, addend), backward

    def _tables_are_smaller(self) -> bool:
        config = self.config
        table_rows = len(self.weights["embedding.weight"]) + config.max_length
        fixed = not (config.prenorm or config.learns_positions)
        return fixed and config.layers > 1 and 2 * table_rows < len(self.rows.token)

    def _first_qkv(self, x: Array32, name: str) -> Step:
        """`_product` of the embedded tokens: the sum of one for the token and one for the position.

        The two tables have far fewer rows than a chunk. The positions must be fixed.
        """
        tables = [self.weights["embedding.weight"], self.weights["positions"]]
        token, vocabulary = self.rows.token, len(tables[0])
        position = self.rows.position + np.int32(vocabulary)
        inputs = np.concatenate(tables, out=self.take(sum(map(len, tables)), x.shape[1]))
        weight = self.weights[name + ".weight"]
        products = self.take(len(inputs), len(weight))
        multiply(inputs, self.weights[name + ".weight.T"], products, self.tile)
        products[vocabulary:] += self.weights[name + ".bias"]
        out = self.take(len(x), len(weight))
        kernels.embed(products, products, token, position, out, self.piece)

        def backward(d: Array32, addend: Array32) -> Array32:
            products.fill(0)
            for index in (token, position):
                kernels.scatter_add(d, index, products, self.piece)
            d_weight, d_bias = self.gradients[name + ".weight"], self.gradients[name + ".bias"]
            add_gradients(products, inputs, d_weight, d_bias, self.tile)
            d_bias /= 2  # each row of `d` is in both tables
            d_table = self.gradients["embedding.weight"]
            multiply(products[:vocabulary], weight, d_table, self.tile, addend=d_table)
            return addend  # nothing of this gradient passes through the stream

        return out, backward

    def _norm(self, x: Array32, name: str) -> Step:
        gain, shift = self.weights[name + ".weight"], self.weights[name + ".bias"]
        out, stats = self.take(*x.shape), self.take(len(x), 2)
        kernels.norm(x, gain, shift, out, stats, self.piece)

        def backward(d: Array32) -> Array32:
            d_gain, d_shift = self.gradients[name + ".weight"], self.gradients[name + ".bias"]
            kernels.norm_backward(d, x, stats, gain, d_gain, d_shift, self.piece)
            return d

        return out, backward

    def _attention(self, x: Array32, layer: str, count: int) -> Step:
        rows = self.rows
        by_table = layer == "layers.0." and self._tables_are_smaller()
        qkv, product_backward = (self._first_qkv if by_table else self._product)(x, layer + "qkv")
        weights = self.take(count, rows.paths.shape[1] * self.config.heads)
        out, keep = self.take(count, self.config.width), NOTHING
        if self.dropout:
            keep = self.take(*weights.shape)
            kernels.fill_mask(keep, self._next_keys(), self.dropout)
        layout = (rows.paths, rows.sequence, rows.position, keep)
        kernels.attend(qkv, *layout, weights, out, *self.head_lanes)

        def backward(d: Array32, projection_backward: Backward, addend: Array32) -> Array32:
            d_out, d_qkv = projection_backward(d, self.spare(*out.shape)), self.spare(*qkv.shape)
            kernels.attend_backward(qkv, *layout, weights, out, d_out, d_qkv, *self.head_lanes)
            return product_backward(d_qkv, addend=addend)

        return out, backward

    def _hidden(self, x: Array32, layer: str, count: int) -> Step:
        hidden, product_backward = self._product(x, layer + "up")
        slope = (self.take if self.gradients else self.spare)(*hidden.shape)
        kernels.gelu(hidden, slope, self.hidden_piece)
        if self.dropout:
            kernels.drop_both(hidden, slope, self._next_keys(), self.dropout)

        def backward(d: Array32, projection_backward: Backward, addend: Array32) -> Array32:
            return product_backward(projection_backward(d, factor=slope), addend=addend)

        return hidden, backward

    def _block(
        self,
        stream: Array32,
        inner: Callable[[Array32, str, int], Step],
        layer: str,
        norm: str,
        projection: str,
        count: int,
    ) -> Step:
        """stream + dropout(projection(inner(stream))), with its norm before or after.

        `inner` runs the projection's backward itself, so that it can fuse its own work into it.
        """
        prenorm = self.config.prenorm
        x = stream
        if prenorm:
            x, norm_backward = self._norm(stream, layer + norm)
        x, inner_backward = inner(x, layer, count)
        out, projection_backward = self._product(
            x, layer + projection, NOTHING if self.dropout else stream
        )
        if self.dropout:
            keys = self._next_keys()
            kernels.add_residual(out, stream, keys, self.dropout)
        if not prenorm:
            out, norm_backward = self._norm(out, layer + norm)

        def backward(d_sum: Array32) -> Array32:
            d = d_sum = d_sum if prenorm else norm_backward(d_sum)
            if self.dropout:
                d = self.take(*d_sum.shape)
                kernels.drop(d_sum, keys, self.dropout, d)
            if not prenorm and count == len(stream):
                return inner_backward(d, projection_backward, d_sum)
            d = inner_backward(d, projection_backward, NOTHING)
            if prenorm:
                d = norm_backward(d)
            d[:count] += d_sum
            return d

        return out, backward
