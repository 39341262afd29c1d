"""Products of small matrices, with the work that follows them done while still in registers.

BLAS first copies both matrices into its own layout, and leaves a bias or a residual to another
pass over memory. At our sizes those cost about as much as the arithmetic. The kernel here reads
its operands in place, and holds a tile of six rows in registers. Matrices that are large, or that
no tile divides, go to BLAS.
"""

import threading
from functools import cache

import numpy as np
import torch
from numpy import float32

from grokadd.models.fused.kernels import Array32, add_bias, add_rows
from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import Length, element, load, prefetch, store, zeros

_CACHE_LINE = 16  # floats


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
        return np.ndarray((rows, columns), np.float32, self._memory, 4 * start)


class ThreadScratch(threading.local):
    def __init__(self) -> None:
        self.own = Scratch()


NOTHING, _NO_BIAS = np.empty((0, 0), float32), np.empty(0, float32)
_LARGEST_MATRIX = 128 * 512  # entries; a larger one leaves the L2 cache
_NARROWEST_TILE = 16
_SUMMED_ROWS = 64  # of a weight's gradient at a time, so that they stay in the L1 cache


@cache
def tile_for(width: int, hidden: int) -> Length | None:
    """The tile's columns for matrices with sides of `width` and `hidden`; None for BLAS.

    Six rows must fit the vector registers: 32 of 16 floats with AVX-512, and else 16 of 8.
    """
    if width * max(hidden, 3 * width) > _LARGEST_MATRIX:
        return None
    wider = (64, 32) if torch.backends.cpu.get_cpu_capability() == "AVX512" else ()
    sizes = (*wider, _NARROWEST_TILE)
    return next((Length(size) for size in sizes if width % size == hidden % size == 0), None)


def multiply(
    left: Array32,
    right: Array32,
    out: Array32,
    tile: Length | None,
    bias: Array32 = _NO_BIAS,
    addend: Array32 = NOTHING,
    factor: Array32 = NOTHING,
) -> Array32:
    """out ← (left @ right + bias + addend) · factor. `addend` may be `out` itself."""
    if tile:
        _tiled(left, right, out, 1, False, len(right), 1.0, bias, addend, 1.0, factor, tile)
        return out
    # At these sizes torch's BLAS is faster than NumPy's.
    a, b, c = torch.from_numpy(left), torch.from_numpy(right), torch.from_numpy(out)
    if len(addend):
        torch.addmm(torch.from_numpy(addend[: len(out)]), a, b, out=c)
    else:
        torch.mm(a, b, out=c)
    if len(bias):
        add_bias(out, bias)
    if len(factor):
        out *= factor
    return out


def add_gradients(
    d_out: Array32, x: Array32, d_weight: Array32, d_bias: Array32, tile: Length | None
) -> None:
    """A linear layer's: d_weight += d_outᵀ @ x, and d_bias += the sum of the rows of d_out."""
    if tile:
        _tiled(d_out, x, d_weight, 1, True, _SUMMED_ROWS, 1.0, d_bias, d_weight, 1.0, NOTHING, tile)
    else:
        torch.from_numpy(d_weight).addmm_(torch.from_numpy(d_out).T, torch.from_numpy(x))
        add_rows(d_out, d_bias)


def multiply_each(
    left: Array32,
    right: Array32,
    out: Array32,
    count: int,
    tile: Length,
    transposed: bool = False,
    scale: float = 1.0,
    left_scale: float = 0.0,
) -> None:
    """out ← scale · left @ right + left_scale · left, for `count` matrices stacked by rows."""
    addend, depth = left if left_scale else NOTHING, len(right) // count
    _tiled(
        left, right, out, count, transposed, depth, scale, _NO_BIAS, addend, left_scale, NOTHING,
        tile,
    )  # fmt: skip


@inline
def _fetch(array: Array32, start: int, size: int) -> int:
    """Ask for these bytes of it ahead of their use. Returns where they end."""
    for at in range(start, start + size, 4 * _CACHE_LINE):
        prefetch(array, at)
    return start + size


@kernel
def _tiled(
    left: Array32, right: Array32, out: Array32, count: int, transposed: bool, block: int,
    scale: float, bias: Array32, addend: Array32, addend_scale: float, factor: Array32,
    tile: Length,
) -> None:  # fmt: skip
    """The sum runs over `block` terms at a time; if it has more, `addend` must be `out`.

    If `left` is `transposed`, `bias` is no input: the rows of `left` are added to it.
    """
    rows, depth, columns = len(out) // count, len(right) // count, out.shape[1]
    down, along = (1, rows) if transposed else (depth, 1)  # steps through `left`
    # Activations come from beyond L2. Two of them are fetched ahead, at the pace of their use.
    far = right if transposed else factor if len(factor) else out
    pace = 6 * 4 * len(tile)  # bytes of a tile
    left_pace, far_pace = pace // columns, pace // (rows if transposed else depth)
    left_ahead = 4 * (block * rows if transposed else 12 * depth)
    far_ahead = 4 * columns * (block if transposed else 12)
    for matrix in range(count):
        for start in range(0, depth, block):
            stop = start + block if start + block < depth else depth
            for i in range(0, rows, 6):
                # A last tile that is short computes its first row again in place of the others.
                a0, height = matrix * rows * depth + i * down, rows - i
                a1 = a0 + down * (height > 1)
                a2 = a0 + 2 * down * (height > 2)
                a3 = a0 + 3 * down * (height > 3)
                a4 = a0 + 4 * down * (height > 4)
                a5 = a0 + 5 * down * (height > 5)
                for j in range(0, columns, len(tile)):
                    c0 = c1 = c2 = c3 = c4 = c5 = shift = zeros(out, tile)
                    if len(tile) == _NARROWEST_TILE:  # its loop has no loads to spare
                        left_ahead = _fetch(left, left_ahead, (stop - start) * pace // columns)
                        far_ahead = _fetch(far, far_ahead, (stop - start) * far_pace)
                    for k in range(start, stop):
                        b, step = load(right, (matrix * depth + k) * columns + j, tile), k * along
                        if len(tile) > _NARROWEST_TILE:
                            prefetch(left, left_ahead)
                            prefetch(far, far_ahead)
                            left_ahead, far_ahead = left_ahead + left_pace, far_ahead + far_pace
                        c0 = c0 + b * element(left, a0 + step)
                        c1 = c1 + b * element(left, a1 + step)
                        c2 = c2 + b * element(left, a2 + step)
                        c3 = c3 + b * element(left, a3 + step)
                        c4 = c4 + b * element(left, a4 + step)
                        c5 = c5 + b * element(left, a5 + step)
                    if len(bias) and not transposed:
                        shift = load(bias, j, tile)
                    at = (matrix * rows + i) * columns + j
                    for _ in range(height if height < 6 else 6):
                        row = c0 * float32(scale) + shift
                        if len(addend):
                            row = row + load(addend, at, tile) * float32(addend_scale)
                        if len(factor):
                            row = row * load(factor, at, tile)
                        store(out, at, row)
                        c0, c1, c2, c3, c4, at = c1, c2, c3, c4, c5, at + columns
            for j in range(0, len(bias) * transposed, len(tile)):
                sums = load(bias, j, tile)
                for k in range(start, stop):
                    sums = sums + load(left, k * rows + j, tile)
                store(bias, j, sums)
