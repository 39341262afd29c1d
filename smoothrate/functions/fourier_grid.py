"""Evaluate a dense series in one to three coordinates by interpolating a grid of values.

This is a non-uniform FFT of type 2, in real arithmetic. Each coefficient is divided by the Fourier
transform of a Kaiser–Bessel window, and an FFT sums the series on a grid twice as fine as its
frequencies need. The value at a point is then the window's weighted sum of the 12 nearest grid
values along each coordinate, so its cost does not depend on the number of terms. It differs from
the plain sum by about 10⁻¹¹ of the coefficients' Euclidean norm.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import lanes, load, store, total, zeros
from smoothrate._runkit.threads import over_ranges
from smoothrate.functions.spaces import Floats, Integers

_WIDTH = 12  # of the window, in grid cells
_LANES = lanes(_WIDTH)
_BETA = 2.34 * _WIDTH  # the window's shape, which suits a grid twice as fine as needed
_DEGREE = 11  # odd; of the polynomial that stands in for the window within one cell
_MAX_GRID = 2**23  # values
_CACHED_GRID = 2**15  # a larger grid is visited in order, to keep its values in cache
_POINTS_PER_PIECE = 2**16
# Rough nanoseconds on one core: for a point, by the number of coordinates, and to make the grid.
_POINT_COST = {1: 25, 2: 70, 3: 450}
_GRID_VALUE_COST, _SETUP_COST = 30, 200_000


class FourierGrid:
    """The terms of a `FourierBasis`, in which every coordinate has a frequency other than 0."""

    def __init__(self, frequencies: NDArray[np.integer], columns: Integers) -> None:
        self._frequencies, self._columns = frequencies, columns.astype(np.int64)
        self._reach: list[int] = np.abs(frequencies).max(axis=0, initial=0).tolist()
        # Powers of two: the FFT is fast, and a point's place in the grid is exact.
        self._cells = [1 << (4 * reach - 1).bit_length() for reach in self._reach]

    def cost(self, points: int) -> float:
        """Rough nanoseconds for `combine`; infinite if the grid is out of the question."""
        size = math.prod(cells + _WIDTH for cells in self._cells)
        if len(self._cells) not in _POINT_COST or size > _MAX_GRID:
            return math.inf
        return _SETUP_COST + _GRID_VALUE_COST * size + _POINT_COST[len(self._cells)] * points

    def _tabulate(self, coefficients: Floats) -> Floats:
        """The grid, continued periodically so that no window has to wrap around."""
        grid = np.zeros([2 * reach + 1 for reach in self._reach])
        np.add.at(grid, tuple((self._frequencies + np.array(self._reach)).T), coefficients)
        for reach, cells in zip(self._reach, self._cells, strict=True):
            series = np.moveaxis(grid, 0, -1)  # each axis comes last in turn
            spectrum = (series[..., reach::-1] - 1j * series[..., reach:]) / np.sqrt(2)
            spectrum[..., 0] = series[..., reach]
            spectrum /= _window_transform(np.arange(reach + 1) / cells)
            grid = np.fft.irfft(spectrum, cells, norm="forward")
        return np.ascontiguousarray(np.pad(grid, (_WIDTH // 2 - 1, _WIDTH // 2 + 1), "wrap"))

    def combine(self, coefficients: Floats, layout: tuple, values: Floats) -> None:
        """Fill the flat array `values`. `layout` says where the points are, as in `fourier.py`."""
        grid, cells = self._tabulate(coefficients), np.array(self._cells)
        strides, window = np.array(grid.strides) // grid.itemsize, _window_polynomials()

        def piece(start: int, stop: int) -> None:
            corners, offsets = _locate(layout, self._columns, cells, strides, start, stop)
            if grid.size > _CACHED_GRID:  # NumPy sorts 16-bit keys in linear time
                order = np.argsort((corners * (2**16 / grid.size)).astype(np.uint16), kind="stable")
            else:
                order = np.arange(stop - start)
            _interpolate(grid.ravel(), strides, window, corners, offsets, order, values[start:stop])

        over_ranges(piece, len(values), _POINTS_PER_PIECE)


def _window(distance: Floats) -> Floats:
    return np.i0(_BETA * np.sqrt(1 - (2 * distance / _WIDTH) ** 2)) / np.i0(_BETA)


def _window_transform(cycles_per_cell: Floats) -> Floats:
    root = np.sqrt(_BETA**2 - (np.pi * _WIDTH * cycles_per_cell) ** 2)
    return _WIDTH * np.sinh(root) / root / np.i0(_BETA)


@cache
def _window_polynomials() -> Floats:
    """(power, neighbour), highest power first: each weight by the offset from a cell's middle."""
    offsets = np.polynomial.chebyshev.chebpts1(_DEGREE + 1) / 2
    distances = offsets[:, None] + (_WIDTH - 1) / 2 - np.arange(_WIDTH)
    return np.ascontiguousarray(np.polyfit(offsets, _window(distances), _DEGREE))


@kernel
def _locate(
    layout: tuple, columns: Integers, cells: Integers, strides: Integers, start: int, stop: int
) -> tuple[Integers, Floats]:
    """Each point's first neighbour in the flat grid, and its offsets from its cell's middle."""
    x, row_size, outputs, stride = layout
    corners, offsets = np.empty(stop - start, np.int64), np.empty((stop - start, len(cells)))
    row, output = divmod(start, outputs)
    for point in range(stop - start):
        corner = 0
        for axis in range(len(cells)):
            turns = x[row * row_size + output * stride + columns[axis]]
            place = (turns - np.floor(turns)) * cells[axis]
            cell = int(place) if place >= 0 else 0  # NaN must not lead outside the grid
            corner += cell * strides[axis]
            offsets[point, axis] = place - cell - 0.5
        corners[point] = corner
        row, output = (row + 1, 0) if output + 1 == outputs else (row, output + 1)
    return corners, offsets


@inline
def _weights(window: Floats, offset: float) -> Any:
    """Horner's rule on the odd and the even powers apart, which the processor runs side by side."""
    odd, even, square = load(window, 0, _LANES), load(window, _WIDTH, _LANES), offset * offset
    for row in range(2, _DEGREE, 2):
        odd = odd * square + load(window, row * _WIDTH, _LANES)
        even = even * square + load(window, (row + 1) * _WIDTH, _LANES)
    return odd * offset + even


@inline
def _weighted_rows(grid: Floats, corner: int, stride: int, weights: Floats) -> Any:
    rows = zeros(grid, _LANES)
    for i in range(_WIDTH):
        rows += weights[i] * load(grid, corner + i * stride, _LANES)
    return rows


@kernel
def _interpolate(
    grid: Floats, strides: Integers, window: Floats, corners: Integers, offsets: Floats,
    order: Integers, values: Floats,
) -> None:  # fmt: skip
    axes, first, second = len(strides), np.empty(_WIDTH), np.empty(_WIDTH)
    for point in order:
        corner = corners[point]
        if axes == 1:
            row = load(grid, corner, _LANES)
        elif axes == 2:
            store(first, 0, _weights(window, offsets[point, 0]))
            row = _weighted_rows(grid, corner, strides[0], first)
        else:
            store(first, 0, _weights(window, offsets[point, 0]))
            store(second, 0, _weights(window, offsets[point, 1]))
            row = zeros(grid, _LANES)
            for i in range(_WIDTH):
                row += first[i] * _weighted_rows(grid, corner + i * strides[0], strides[1], second)
        values[point] = total(row * _weights(window, offsets[point, axes - 1]))
