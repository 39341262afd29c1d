"""One forward and backward pass over a chunk of sequences, on one thread.

Each operation returns its output and a function from the output's gradient to the input's, which
also writes the gradients of the operation's parameters.
"""

from collections.abc import Callable

import numpy as np
import torch

from grokadd.models.fused import kernels
from grokadd.models.fused.kernels import Floats, Keys
from grokadd.models.fused.packing import Rows
from grokadd.models.transformer import Transformer
from grokadd.tasks.names import HEADS
from smoothrate._runkit.simd import lanes

Backward = Callable[[Floats], Floats]
Step = tuple[Floats, Backward]

_CACHE_LINE = 16  # floats
_NO_KEYS = np.empty(0, np.uint32)


def _multiply(left: Floats, right: Floats, out: Floats) -> Floats:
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

    def take(self, rows: int, columns: int) -> Floats:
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
        model: Transformer,
        weights: dict[str, Floats],
        gradients: dict[str, Floats],
        rows: Rows,
        scratch: Scratch,
        seed: int | None = None,
        offset: int = 0,
    ) -> None:
        self.model, self.weights, self.gradients, self.rows = model, weights, gradients, rows
        self.rate = np.float32(0 if seed is None else model.dropout)
        self.seed, self.site, self.sequence = seed, 0, rows.sequence + np.int32(offset)
        self.width, self.head = lanes(model.width), lanes(model.width // HEADS)
        scratch.reset()
        self.take = scratch.take

    def logits(self) -> Step:
        """Logits of the scored rows."""
        backwards: list[Backward] = []

        def then(step: Step) -> Floats:
            backwards.append(step[1])
            return step[0]

        x = then(self._embed())
        depth = len(self.model.layers)
        for index in range(depth):
            name = f"layers.{index}."
            # Nothing attends to the last layer's output, so only its scored rows are needed.
            count = self.rows.scored if index == depth - 1 else len(x)
            x = then(self._block(x, self._attention, name, "norm1", "out", count))
            x = then(self._block(x, self._hidden, name, "norm2", "down", count))
        if self.model.prenorm:
            x = then(self._norm(x, "norm"))
        logits = then(self._product(x, "head"))
        kernels.add_bias(logits, self.weights["head.bias"])

        def backward(d: Floats) -> Floats:
            for step in reversed(backwards):
                d = step(d)
            return d

        return logits, backward

    def _next_keys(self) -> Keys:
        if not self.rate:
            return _NO_KEYS
        self.site += 1
        return kernels.dropout_keys(self.seed, self.site, self.sequence, self.rows.position)

    def _embed(self) -> Step:
        token, position = self.rows.token, self.rows.position
        x = self.take(len(token), self.model.width)
        table, places = self.weights["embedding.weight"], self.weights["positions"]
        kernels.embed(table, places, token, position, x)

        def backward(d: Floats) -> Floats:
            kernels.scatter_add(d, token, self.gradients["embedding.weight"], self.width)
            if self.model.prenorm:
                kernels.scatter_add(d, position, self.gradients["positions"], self.width)
            return d

        return x, backward

    def _product(self, x: Floats, name: str) -> Step:
        """A linear layer. The next kernel adds its bias, whose gradient is taken here."""
        weight = self.weights[name + ".weight"]

        def backward(d: Floats) -> Floats:
            kernels.add_rows(d, self.gradients[name + ".bias"])
            _multiply(d.T, x, self.gradients[name + ".weight"])
            return _multiply(d, weight, self.take(*x.shape))

        return _multiply(x, weight.T, self.take(len(x), len(weight))), backward

    def _norm(self, x: Floats, name: str) -> Step:
        gain, shift = self.weights[name + ".weight"], self.weights[name + ".bias"]
        out, stats = self.take(*x.shape), self.take(len(x), 2)
        kernels.norm(x, gain, shift, out, stats, self.width)

        def backward(d: Floats) -> Floats:
            d_gain, d_shift = self.gradients[name + ".weight"], self.gradients[name + ".bias"]
            kernels.norm_backward(d, x, stats, gain, d_gain, d_shift, self.width)
            return d

        return out, backward

    def _attention(self, x: Floats, layer: str, count: int) -> Step:
        rows = self.rows
        qkv, product_backward = self._product(x, layer + "qkv")
        kernels.add_bias(qkv, self.weights[layer + "qkv.bias"])
        weights = self.take(count, rows.paths.shape[1] * HEADS)
        out = self.take(count, self.model.width)
        layout = (rows.paths, rows.sequence, rows.position, self._next_keys(), self.rate)
        kernels.attend(qkv, *layout, weights, out, self.head)

        def backward(d: Floats) -> Floats:
            d_qkv = self.take(*qkv.shape)
            kernels.attend_backward(qkv, *layout, weights, out, d, d_qkv, self.head)
            return product_backward(d_qkv)

        return out, backward

    def _hidden(self, x: Floats, layer: str, count: int) -> Step:
        hidden, product_backward = self._product(x[:count], layer + "up")
        slope = self.take(*hidden.shape)
        kernels.gelu(hidden, self.weights[layer + "up.bias"], self._next_keys(), self.rate, slope)
        return hidden, lambda d: product_backward(np.multiply(d, slope, out=d))

    def _block(
        self,
        stream: Floats,
        inner: Callable[[Floats, str, int], Step],
        layer: str,
        norm: str,
        projection: str,
        count: int,
    ) -> Step:
        """stream + dropout(projection(inner(stream))), with its norm before or after."""
        prenorm = self.model.prenorm
        x = stream
        if prenorm:
            x, norm_backward = self._norm(stream, layer + norm)
        x, inner_backward = inner(x, layer, count)
        out, projection_backward = self._product(x, layer + projection)
        keys = self._next_keys()
        kernels.add_residual(
            out, self.weights[f"{layer}{projection}.bias"], stream, keys, self.rate
        )
        if not prenorm:
            out, norm_backward = self._norm(out, layer + norm)

        def backward(d_sum: Floats) -> Floats:
            d = d_sum = d_sum if prenorm else norm_backward(d_sum)
            if self.rate:
                d = self.take(*d_sum.shape)
                kernels.drop(d_sum, keys, self.rate, d)
            d = inner_backward(projection_backward(d))
            if prenorm:
                d = norm_backward(d)
            d[:count] += d_sum
            return d

        return out, backward
