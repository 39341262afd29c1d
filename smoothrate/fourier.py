"""Evaluate Σ c_r ∏ ψ_r(x) without ever forming the points × terms matrix.

ψ_r is √2·cos(2π|r|x) for r < 0, 1 for r = 0 and √2·sin(2πrx) for r > 0.

- Points go 32 at a time, as one vector, and pieces of the input run on all threads.
- Each coordinate's harmonics are tabulated by rotation from one sine and cosine.
- Terms that differ in one factor only are summed first, so most cost one multiply-add.
- A very high frequency is written r = 32q + m, which keeps the table in cache.
"""

import math

import numpy as np
from numpy.typing import NDArray

from smoothrate._runkit.jit import inline, kernel
from smoothrate._runkit.simd import lanes, load, store, zeros
from smoothrate._runkit.threads import over_ranges
from smoothrate.spaces import Floats, Integers

_POINTS = 32
_LANES = lanes(_POINTS)
_RADIX = 32
_SPLIT_FROM = 256
_WORK_PER_PIECE = 50_000_000  # points × terms: a few milliseconds
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(8, -1, -1))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(8, -1, -1))


def basis_matrix(points: Floats, frequencies: NDArray[np.integer]) -> Floats:
    """ψ_r at each point, (points, terms), in plain NumPy: for those who need the matrix itself."""
    basis = np.ones((len(points), len(frequencies)))
    for x, r in zip(points.T, frequencies.T, strict=True):
        distinct, places = np.unique(r, return_inverse=True)
        phase = 2 * np.pi * np.outer(x, np.abs(distinct)) + np.pi / 2 * (distinct < 0)
        basis *= np.where(distinct == 0, 1, np.sqrt(2) * np.sin(phase))[:, places]
    return basis


class FourierSeries:
    """A series prepared for the kernel.

    `frequencies` is (terms, coordinates). Coordinate i of a point that starts at flat position p of
    the input is read at p + columns[i].
    """

    def __init__(
        self, frequencies: NDArray[np.integer], coefficients: Floats, columns: Integers
    ) -> None:
        weights = coefficients * np.sqrt(2) ** np.count_nonzero(frequencies, axis=1)
        reach = np.abs(frequencies).max(axis=0, initial=0)
        order = np.argsort(-reach, kind="stable")[: np.count_nonzero(reach)]
        frequencies, columns, scales = frequencies[:, order], columns[order], np.ones(len(order))
        if reach.max(initial=0) >= _SPLIT_FROM:
            frequencies, weights = _split_first(frequencies, weights)
            columns, scales = np.insert(columns, 1, columns[0]), np.insert(scales, 1, _RADIX)
        reach = np.abs(frequencies).max(axis=0, initial=0).astype(np.int64)
        self._coordinates = (columns.astype(np.int64), scales, reach)
        self._terms = _group_terms(_table_rows(frequencies, reach), weights)
        self._grain = _POINTS * math.ceil(_WORK_PER_PIECE / (len(weights) + 100) / _POINTS)

    def __call__(self, x: Floats, outputs: int = 1, stride: int = 0) -> Floats:
        """Values (len(x), outputs); a row's points start `stride` apart. `x` is C-contiguous."""
        values = np.empty((len(x), outputs))
        layout = (x.reshape(-1), math.prod(x.shape[1:]), outputs, stride)

        def piece(start: int, stop: int) -> None:
            _evaluate(*layout, *self._coordinates, *self._terms, start, stop, values.reshape(-1))

        over_ranges(piece, values.size, self._grain)
        return values


def _split_first(
    frequencies: NDArray[np.integer], weights: Floats
) -> tuple[NDArray[np.integer], Floats]:
    """Rewrite the first coordinate x as two, x and 32x, by the angle-sum formulas."""
    r, rest = frequencies[:, 0], frequencies[:, 1:]
    q, m = np.divmod(np.abs(r), _RADIX)
    sine = r > 0
    # sin(m + q) = sin m cos q + cos m sin q;  cos(m + q) = cos m cos q − sin m sin q
    with_cosine = np.column_stack([np.where(sine, m, -m), -q, rest])
    with_sine = np.column_stack([np.where(sine, -m, m), q, rest])
    keep = np.concatenate([~sine | (m > 0), (q > 0) & (sine | (m > 0))])  # sin 0 is not row 0
    weights = np.concatenate([weights, np.where(sine, weights, -weights)])
    return np.concatenate([with_cosine, with_sine])[keep], weights[keep]


def _table_rows(frequencies: NDArray[np.integer], reach: Integers) -> Integers:
    """Each term's non-trivial factors as rows of the table, padded with row 0, the constant 1."""
    first_row = 1 + 2 * (np.cumsum(reach) - reach)
    term, coordinate = np.nonzero(frequencies)
    r = frequencies[term, coordinate]
    slot = np.arange(len(term)) - np.searchsorted(term, term)
    rows = np.zeros((len(frequencies), max(2, slot.max(initial=0) + 1)), np.int64)
    rows[term, slot] = first_row[coordinate] + 2 * (np.abs(r) - 1) + (r > 0)
    return rows


def _group_terms(rows: Integers, weights: Floats) -> tuple[NDArray[np.generic], ...]:
    """Merge equal terms, and group those that share all factors but the first."""
    order = np.lexsort(rows.T)
    rows, weights = rows[order], weights[order]
    distinct = np.flatnonzero(np.diff(rows, axis=0, prepend=-1).any(axis=1))
    rows, weights = rows[distinct], np.add.reduceat(weights, distinct)
    starts = np.flatnonzero(np.diff(rows[:, 1:], axis=0, prepend=-1).any(axis=1))
    places = (rows * _POINTS).astype(np.uint32)
    return places[:, 0].copy(), weights, np.append(starts, len(rows)), places[starts, 1:].copy()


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
        cosine, sine = cosine * cosine_step - sine * sine_step, sine * cosine_step + cosine * sine_step
        store(table, at + 2 * r * _POINTS, cosine)
        store(table, at + (2 * r + 1) * _POINTS, sine)


@kernel
def _evaluate(
    x: Floats, row_size: int, outputs: int, stride: int,
    columns: Integers, scales: Floats, reach: Integers,
    inner: NDArray[np.uint32], weights: Floats, groups: Integers, shared: NDArray[np.uint32],
    start: int, stop: int, values: Floats,
) -> None:  # fmt: skip
    memory = np.ones((2 * reach.sum() + 2) * _POINTS)
    table = memory[-np.int64(memory.ctypes.data // np.uint64(8)) % 8 :]  # on a cache line
    origins, buffer = np.empty(_POINTS, np.int64), np.empty(_POINTS)
    for first in range(start, stop, _POINTS):
        for lane in range(_POINTS):
            row, output = divmod(min(first + lane, stop - 1), outputs)
            origins[lane] = row * row_size + output * stride
        at = _POINTS
        for i in range(len(columns)):
            for lane in range(_POINTS):
                buffer[lane] = scales[i] * x[origins[lane] + columns[i]]
            if reach[i] > 0:
                _tabulate(buffer, reach[i], table, at)
            at += 2 * reach[i] * _POINTS
        result = zeros(table, _LANES)
        for group in range(len(shared)):
            part = zeros(table, _LANES)
            for term in range(np.uint64(groups[group]), np.uint64(groups[group + 1])):
                part += weights[term] * load(table, inner[term], _LANES)
            for slot in range(shared.shape[1]):
                if shared[group, slot] == 0:
                    break
                part *= load(table, shared[group, slot], _LANES)
            result += part
        store(buffer, 0, result)
        for lane in range(min(_POINTS, stop - first)):
            values[first + lane] = buffer[lane]
