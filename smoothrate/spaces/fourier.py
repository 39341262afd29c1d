"""Evaluate Σ c_r ∏ ψ_r(x) without ever forming the points × terms matrix.

ψ_r is √2·cos(2π|r|x) for r < 0, 1 for r = 0 and √2·sin(2πrx) for r > 0.

- Points go 32 at a time, as one vector, and pieces of the input run on all threads.
- Each coordinate's harmonics are tabulated by rotation from one sine and cosine.
- Terms that differ in their first factors only are summed first, so most cost one multiply-add.
- A very high frequency is written r = 32q + m, which keeps the table in cache.

A series that is dense in one to three coordinates is interpolated from a grid, if that is cheaper.
This is a non-uniform FFT of type 2, in real arithmetic. Each coefficient is divided by the Fourier
transform of a Kaiser–Bessel window, and an FFT sums the series on a grid twice as fine as its
frequencies need. The value at a point is then the window's weighted sum of the 12 nearest grid
values along each coordinate, so its cost does not depend on the number of terms. It differs from
the plain sum by about 10⁻¹¹ of the coefficients' Euclidean norm.
"""

import math
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import lanes, load, store, total, zeros
from smoothrate._runkit.threads import over_ranges
from smoothrate.spaces.smoothness import Integers

Places = NDArray[np.uint32]  # positions in the table of harmonics

_POINTS = 32
_LANES = lanes(_POINTS)
_RADIX = 32
_SPLIT_FROM = 256
_WORK_PER_PIECE = 50_000_000  # points × terms: a few milliseconds
# Rough nanoseconds on one core for each point: in all, for a product and for a pair of table rows.
_POINT_COST, _PRODUCT_COST, _HARMONIC_COST = 5, 0.07, 0.3
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(8, -1, -1))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(8, -1, -1))


class FourierBasis:
    """A set of terms, prepared for the kernels.

    `frequencies` is (terms, coordinates). A row of the input `x` holds `outputs` points, `stride`
    numbers apart, and a point's coordinate i is `columns[i]` numbers past its start.
    """

    def __init__(
        self, frequencies: NDArray[np.integer], columns: Integers, stride: int = 0
    ) -> None:
        self._size, self._stride = len(frequencies), stride
        source = np.arange(len(frequencies))
        factors = np.sqrt(2) ** np.count_nonzero(frequencies, axis=1)
        reach = np.abs(frequencies).max(axis=0, initial=0)
        order = np.argsort(-reach, kind="stable")[: np.count_nonzero(reach)]
        frequencies, columns, scales = frequencies[:, order], columns[order], np.ones(len(order))
        self._grid = FourierGrid(frequencies, columns)
        if reach.max(initial=0) >= _SPLIT_FROM:
            frequencies, source, signs = _split_first(frequencies)
            factors = signs * factors[source]
            columns, scales = np.insert(columns, 1, columns[0]), np.insert(scales, 1, _RADIX)
        reach = np.abs(frequencies).max(axis=0, initial=0).astype(np.int64)
        self._coordinates = (columns.astype(np.int64), scales, reach)
        # Term source[i], times factors[i], adds to the kernels' product number product[i].
        product, self._products = _group_products(_table_rows(frequencies, reach))
        self._source, self._factors, self._product = source, factors, product
        self._grain = _POINTS * math.ceil(_WORK_PER_PIECE / (len(source) + 100) / _POINTS)
        products = len(self._products[0])
        self._cost = _POINT_COST + _PRODUCT_COST * products + _HARMONIC_COST * int(reach.sum())

    def _layout(self, x: Floats, outputs: int) -> tuple[Floats, int, int, int]:
        return x.reshape(-1), math.prod(x.shape[1:]), outputs, self._stride

    def _arguments(self, x: Floats, outputs: int) -> tuple[object, ...]:
        return (self._layout(x, outputs), self._coordinates, *self._products)

    def interpolates(self, points: int) -> bool:
        """Whether `combine` uses a grid for so many points. Counts decide it, never a clock."""
        return self._grid.cost(points) < self._cost * points

    def combine(self, coefficients: Floats, x: Floats, outputs: int = 1) -> Floats:
        """Σ_r c_r·ψ_r at each point, (len(x), outputs). `x` is C-contiguous."""
        values = np.empty((len(x), outputs))
        if self.interpolates(values.size):
            self._grid.combine(coefficients, self._layout(x, outputs), values.reshape(-1))
            return values
        weights = np.bincount(self._product, self._factors * coefficients[self._source])
        piece = partial(_combine, *self._arguments(x, outputs), weights, values.reshape(-1))
        over_ranges(piece, values.size, self._grain)
        return values

    def correlate(self, values: Floats, x: Floats) -> Floats:
        """Σ_points value·ψ_r for each term: the transpose of `combine`."""
        piece = partial(_correlate, *self._arguments(x, values.shape[1]), values.reshape(-1))
        sums = np.sum(over_ranges(piece, values.size, self._grain), axis=0)
        return np.bincount(self._source, self._factors * sums[self._product], self._size).astype(
            float
        )


def _split_first(frequencies: NDArray[np.integer]) -> tuple[Integers, Integers, Integers]:
    """Rewrite the first coordinate x as two, x and 32x: new terms, their sources and signs."""
    r, rest = frequencies[:, 0], frequencies[:, 1:]
    q, m = np.divmod(np.abs(r), _RADIX)
    sine = r > 0
    # sin(m + q) = sin m cos q + cos m sin q;  cos(m + q) = cos m cos q − sin m sin q
    with_cosine = np.column_stack([np.where(sine, m, -m), -q, rest])
    with_sine = np.column_stack([np.where(sine, -m, m), q, rest])
    keep = np.concatenate([~sine | (m > 0), (q > 0) & (sine | (m > 0))])  # drops factors sin 0
    source = np.tile(np.arange(len(r)), 2)
    signs = np.concatenate([np.ones_like(r), np.where(sine, 1, -1)])
    return np.concatenate([with_cosine, with_sine])[keep], source[keep], signs[keep]


def _table_rows(frequencies: NDArray[np.integer], reach: Integers) -> Integers:
    """Each term's non-trivial factors as rows of the table, padded with row 0, the constant 1."""
    first_row = 1 + 2 * (np.cumsum(reach) - reach)
    term, coordinate = np.nonzero(frequencies)
    r = frequencies[term, coordinate]
    slot = np.arange(len(term)) - np.searchsorted(term, term)
    rows = np.zeros((len(frequencies), max(3, slot.max(initial=0) + 1)), np.int64)
    rows[term, slot] = first_row[coordinate] + 2 * (np.abs(r) - 1) + (r > 0)
    return rows


def _changes(rows: Integers) -> NDArray[np.bool_]:
    return np.asarray(np.diff(rows, axis=0, prepend=-1).any(axis=1))


def _group_products(rows: Integers) -> tuple[Integers, tuple[Places, Integers, Integers, Places]]:
    """Number the distinct products, and nest them as in Horner's rule.

    A group shares all factors but the first, and a family of groups all but the first two.
    """
    order = np.lexsort(rows.T)
    family = np.cumsum(_changes(rows[order, 2:]))
    # Families of one shape come together, so that the kernels' branches are predictable.
    shape = (np.bincount(family)[family], np.count_nonzero(rows[order, 2:], axis=1))
    order = order[np.lexsort(shape)]
    is_new = _changes(rows[order])
    product = np.empty(len(rows), np.int64)
    product[order] = np.cumsum(is_new) - 1
    rows = rows[order[is_new]]
    groups = np.flatnonzero(_changes(rows[:, 1:]))
    families = np.flatnonzero(_changes(rows[groups, 2:]))
    places = (rows * _POINTS).astype(np.uint32)
    edges = np.append(groups, len(rows)), np.append(families, len(groups))
    return product, (places[:, 0].copy(), *edges, places[groups, 1:].copy())


@inline
def _cos_sin(turns: float) -> tuple[float, float]:
    """cos and sin of 2π·turns: Taylor series at a quarter of the angle, then doubled twice."""
    angle = (turns - np.floor(turns + 0.5)) * (np.pi / 2)
    cosine = sine = 0.0
    for k in range(len(_SINE)):
        cosine = cosine * angle * angle + _COSINE[k]
        sine = sine * angle * angle + _SINE[k]
    sine *= angle
    for _ in range(2):
        cosine, sine = 1 - 2 * sine * sine, 2 * sine * cosine
    return cosine, sine


@inline
def _tabulate(turns: Floats, reach: int, table: Floats, at: int) -> None:
    """Rows cos x, sin x, cos 2x, sin 2x, … of the table, from position `at`."""
    row = table[at : at + 2 * _POINTS]
    for lane in range(len(turns)):
        row[lane], row[_POINTS + lane] = _cos_sin(turns[lane])
    cosine = cosine_step = load(table, at, _LANES)
    sine = sine_step = load(table, at + _POINTS, _LANES)
    for r in range(1, reach):
        cosine, sine = (
            cosine * cosine_step - sine * sine_step,
            sine * cosine_step + cosine * sine_step,
        )
        store(table, at + 2 * r * _POINTS, cosine)
        store(table, at + (2 * r + 1) * _POINTS, sine)


@inline
def _new_table(reach: Integers) -> Floats:
    memory = np.ones((2 * reach.sum() + 2) * _POINTS)
    return memory[-np.int64(memory.ctypes.data // np.uint64(8)) % 8 :]  # on a cache line


@inline
def _fill_table(
    table: Floats, layout: tuple, coordinates: tuple, first: int, stop: int, buffer: Floats
) -> None:
    """The harmonics of the 32 points from `first`; lanes past `stop` repeat the last point."""
    (x, row_size, outputs, stride), (columns, scales, reach) = layout, coordinates
    origins = np.empty(_POINTS, np.int64)
    row, output = divmod(first, outputs)
    for lane in range(_POINTS):
        origins[lane] = row * row_size + output * stride
        if first + lane + 1 < stop:
            row, output = (row + 1, 0) if output + 1 == outputs else (row, output + 1)
    at = _POINTS
    for i in range(len(columns)):
        for lane in range(_POINTS):
            buffer[lane] = scales[i] * x[origins[lane] + columns[i]]
        if reach[i] > 0:
            _tabulate(buffer, reach[i], table, at)
        at += 2 * reach[i] * _POINTS


@inline
def _times_family(part: Any, table: Floats, shared: Places, group: int) -> Any:
    for slot in range(1, shared.shape[1]):
        if shared[group, slot] == 0:
            break
        part *= load(table, shared[group, slot], _LANES)
    return part


@kernel
def _combine(
    layout: tuple, coordinates: tuple, inner: Places, groups: Integers, families: Integers,
    shared: Places, weights: Floats, values: Floats, start: int, stop: int,
) -> None:  # fmt: skip
    table, buffer = _new_table(coordinates[2]), np.empty(_POINTS)
    for first in range(start, stop, _POINTS):
        _fill_table(table, layout, coordinates, first, stop, buffer)
        result = zeros(table, _LANES)
        for family in range(len(families) - 1):
            subtotal = zeros(table, _LANES)
            for group in range(np.uint64(families[family]), np.uint64(families[family + 1])):
                part = zeros(table, _LANES)
                for i in range(np.uint64(groups[group]), np.uint64(groups[group + 1])):
                    part += weights[i] * load(table, inner[i], _LANES)
                subtotal += part * load(table, shared[group, 0], _LANES)
            result += _times_family(subtotal, table, shared, families[family])
        store(buffer, 0, result)
        for lane in range(min(_POINTS, stop - first)):
            values[first + lane] = buffer[lane]


@kernel
def _correlate(
    layout: tuple, coordinates: tuple, inner: Places, groups: Integers, families: Integers,
    shared: Places, values: Floats, start: int, stop: int,
) -> Floats:  # fmt: skip
    table, buffer, sums = _new_table(coordinates[2]), np.empty(_POINTS), np.zeros(len(inner))
    for first in range(start, stop, _POINTS):
        _fill_table(table, layout, coordinates, first, stop, buffer)
        for lane in range(_POINTS):
            buffer[lane] = values[first + lane] if first + lane < stop else 0.0
        for family in range(len(families) - 1):
            common = _times_family(load(buffer, 0, _LANES), table, shared, families[family])
            for group in range(np.uint64(families[family]), np.uint64(families[family + 1])):
                part = common * load(table, shared[group, 0], _LANES)
                for i in range(np.uint64(groups[group]), np.uint64(groups[group + 1])):
                    sums[i] += total(part * load(table, inner[i], _LANES))
    return sums


_WIDTH = 12  # of the window, in grid cells
_WINDOW_LANES = lanes(_WIDTH)
_BETA = 2.34 * _WIDTH  # the window's shape, which suits a grid twice as fine as needed
_DEGREE = 11  # odd; of the polynomial that stands in for the window within one cell
_MAX_GRID = 2**23  # values
_CACHED_GRID = 2**15  # a larger grid is visited in order, to keep its values in cache
_POINTS_PER_PIECE = 2**16
# Rough nanoseconds on one core: for a point, by the number of coordinates, and to make the grid.
_LOOKUP_COST = {1: 25, 2: 70, 3: 450}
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
        if len(self._cells) not in _LOOKUP_COST or size > _MAX_GRID:
            return math.inf
        return _SETUP_COST + _GRID_VALUE_COST * size + _LOOKUP_COST[len(self._cells)] * points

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
        """Fill the flat array `values`. `layout` says where the points are."""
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
    odd, even, square = (
        load(window, 0, _WINDOW_LANES),
        load(window, _WIDTH, _WINDOW_LANES),
        offset * offset,
    )
    for row in range(2, _DEGREE, 2):
        odd = odd * square + load(window, row * _WIDTH, _WINDOW_LANES)
        even = even * square + load(window, (row + 1) * _WIDTH, _WINDOW_LANES)
    return odd * offset + even


@inline
def _weighted_rows(grid: Floats, corner: int, stride: int, weights: Floats) -> Any:
    rows = zeros(grid, _WINDOW_LANES)
    for i in range(_WIDTH):
        rows += weights[i] * load(grid, corner + i * stride, _WINDOW_LANES)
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
            row = load(grid, corner, _WINDOW_LANES)
        elif axes == 2:
            store(first, 0, _weights(window, offsets[point, 0]))
            row = _weighted_rows(grid, corner, strides[0], first)
        else:
            store(first, 0, _weights(window, offsets[point, 0]))
            store(second, 0, _weights(window, offsets[point, 1]))
            row = zeros(grid, _WINDOW_LANES)
            for i in range(_WIDTH):
                row += first[i] * _weighted_rows(grid, corner + i * strides[0], strides[1], second)
        values[point] = total(row * _weights(window, offsets[point, axes - 1]))
