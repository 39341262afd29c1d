"""One forward and backward pass over a chunk of sequences, on one thread.

Each operation returns its output and a function from the output's gradient to the input's, which
also writes the gradients of the operation's parameters.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from grokadd.models.config import ModelConfig
from grokadd.models.fused import kernels
from grokadd.models.fused.kernels import Array32, Keys
from grokadd.models.fused.packing import Rows
from smoothrate._runkit.simd import Lanes, lanes

Backward = Callable[[Array32], Array32]
Step = tuple[Array32, Backward]

LONGEST_VECTOR = 256  # floats; longer ones compile slowly, and past 1,000 not at all
_CACHE_LINE = 16  # floats
_NO_KEYS = np.empty(0, np.uint32)


@cache
def _piece_of_row(width: int) -> Lanes:
    """The longest vector that divides a row."""
    return lanes(next(size for size in range(LONGEST_VECTOR, 0, -1) if width % size == 0))


def _multiply(left: Array32, right: Array32, out: Array32) -> Array32:
    # At these sizes torch's BLAS is faster than NumPy's.
    torch.mm(torch.from_numpy(left), torch.from_numpy(right), out=torch.from_numpy(out))
    return out


class Scratch:
    """Memory that a thread reuses from pass to pass; fresh pages cost more than the kernels do."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.float32)
        self._used = 0

    def reset(self) -> None:
        if self._used > len(self._memory):
            memory = np.empty(2 * self._used, np.float32)
            self._memory = memory[-(memory.ctypes.data // 4) % _CACHE_LINE :]
        self._used = 0

    def take(self, rows: int, columns: int) -> Array32:
        start, size = self._used, rows * columns
        self._used += size + -size % _CACHE_LINE
        if self._used > len(self._memory):
            return np.empty((rows, columns), np.float32)
        return self._memory[start : start + size].reshape(rows, columns)


class Pass:
    """`weights` and `gradients` are keyed like the model's `state_dict`.

    Dropout is on if `seed` is given; `offset` is the chunk's place in the global batch.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: dict[str, Array32],
        gradients: dict[str, Array32],
        rows: Rows,
        scratch: Scratch,
        seed: int | None = None,
        offset: int = 0,
    ) -> None:
        self.config, self.weights, self.gradients, self.rows = config, weights, gradients, rows
        self.dropout = np.float32(0 if seed is None else config.dropout)
        self.seed, self.site, self.sequence = seed, 0, rows.sequence + np.int32(offset)
        self.piece, self.head = _piece_of_row(config.width), lanes(config.head_width)
        scratch.reset()
        self.take = scratch.take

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
        kernels.add_bias(logits, self.weights["head.bias"])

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
        kernels.embed(table, places, token, position, x)

        def backward(d: Array32) -> Array32:
            kernels.scatter_add(d, token, self.gradients["embedding.weight"])
            if self.config.prenorm:
                kernels.scatter_add(d, position, self.gradients["positions"])
            return d

        return x, backward

    def _product(self, x: Array32, name: str) -> Step:
        """A linear layer. The next kernel adds its bias, whose gradient is taken here."""
        weight = self.weights[name + ".weight"]

        def backward(d: Array32) -> Array32:
            kernels.add_rows(d, self.gradients[name + ".bias"])
            _multiply(d.T, x, self.gradients[name + ".weight"])
            return _multiply(d, weight, self.take(*x.shape))

        return _multiply(x, weight.T, self.take(len(x), len(weight))), backward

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
        qkv, product_backward = self._product(x, layer + "qkv")
        kernels.add_bias(qkv, self.weights[layer + "qkv.bias"])
        weights = self.take(count, rows.paths.shape[1] * self.config.heads)
        out = self.take(count, self.config.width)
        layout = (rows.paths, rows.sequence, rows.position, self._next_keys(), self.dropout)
        kernels.attend(qkv, *layout, weights, out, self.head)

        def backward(d: Array32) -> Array32:
            d_qkv = self.take(*qkv.shape)
            kernels.attend_backward(qkv, *layout, weights, out, d, d_qkv, self.head)
            return product_backward(d_qkv)

        return out, backward

    def _hidden(self, x: Array32, layer: str, count: int) -> Step:
        hidden, product_backward = self._product(x[:count], layer + "up")
        slope = self.take(*hidden.shape)
        kernels.gelu(
            hidden, self.weights[layer + "up.bias"], self._next_keys(), self.dropout, slope
        )
        return hidden, lambda d: product_backward(np.multiply(d, slope, out=d))

    def _block(
        self,
        stream: Array32,
        inner: Callable[[Array32, str, int], Step],
        layer: str,
        norm: str,
        projection: str,
        count: int,
    ) -> Step:
        """stream + dropout(projection(inner(stream))), with its norm before or after."""
        prenorm = self.config.prenorm
        x = stream
        if prenorm:
            x, norm_backward = self._norm(stream, layer + norm)
        x, inner_backward = inner(x, layer, count)
        out, projection_backward = self._product(x, layer + projection)
        keys = self._next_keys()
        kernels.add_residual(
            out, self.weights[f"{layer}{projection}.bias"], stream, keys, self.dropout
        )
        if not prenorm:
            out, norm_backward = self._norm(out, layer + norm)

        def backward(d_sum: Array32) -> Array32:
            d = d_sum = d_sum if prenorm else norm_backward(d_sum)
            if self.dropout:
                d = self.take(*d_sum.shape)
                kernels.drop(d_sum, keys, self.dropout, d)
            d = inner_backward(projection_backward(d))
            if prenorm:
                d = norm_backward(d)
            d[:count] += d_sum
            return d

        return out, backward
