"""How much of a set of number embeddings is a helix (Kantamneni and Tegmark, 2025).

Row a is regressed on [a, sin(2πa/T), cos(2πa/T)] for each period T.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smoothrate._runkit.checks import InputError, check_integer, check_real

Floats = NDArray[np.float64]

MAX_ROWS, MAX_COLUMNS, MAX_PERIODS = 5000, 65_536, 2500
_PERMUTATIONS = 999


@dataclass(frozen=True, kw_only=True)
class HelixFit:
    """Shares are of the variance about the mean row."""

    periods: list[float]
    r2: float  # with an intercept
    r2_paper: float  # without, as published: a perfect straight line scores only 0.257
    chance: float  # the mean of `r2` over random embeddings
    lookup: float  # its mean over embeddings that are a random vector for each last digit
    p_value: float  # of `r2`, against shuffled rows
    linear: float  # the share of the line alone
    circular: float  # what the circles add to it
    importance: list[float]  # power at 1/T over the mean power; 1 for noise
    spectrum: list[float]  # the same at the frequencies k/numbers, k = 1..numbers/2


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not (2 <= shape[0] <= MAX_ROWS and 1 <= shape[1] <= MAX_COLUMNS):
        raise InputError(
            f"the matrix has shape {shape}; give (numbers, width), "
            f"at most ({MAX_ROWS}, {MAX_COLUMNS})"
        )


def checked_periods(periods: Any) -> list[float]:
    listed = np.array(periods, dtype=object, ndmin=1).tolist()
    check_integer("the count of periods", len(listed), 1, MAX_PERIODS)
    for period in listed:
        check_real("a period", period, 2)
    return [int(period) if period == int(period) else float(period) for period in listed]


def _centred(matrix: ArrayLike) -> Floats:
    if hasattr(matrix, "shape"):  # before any copy is made
        check_shape(tuple(matrix.shape))
    if hasattr(matrix, "detach"):  # a torch tensor
        matrix = matrix.detach().cpu().double().numpy()
    try:
        if np.iscomplexobj(matrix):
            raise TypeError
        rows = np.asarray(matrix, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            "the matrix is not a rectangular array of real numbers; give one"
        ) from None
    check_shape(rows.shape)
    if not np.isfinite(rows).all():
        raise InputError("the matrix holds NaN or infinity; give finite numbers")
    if (rows == rows[0]).all():
        raise InputError("all rows of the matrix are equal; give one that varies")
    rows = rows / np.abs(rows).max()
    return rows - rows.mean(axis=0)


def orthonormal_span(columns: Floats) -> Floats:
    """An orthonormal basis; it drops the sine at T = 2, which is zero, and repeated periods."""
    vectors, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, sizes > 1e-9 * sizes[0]]


def _share(span: Floats, rows: Floats) -> float:
    return float(((span.T @ rows) ** 2).sum() / (rows**2).sum())


def spectrum(matrix: ArrayLike, frequencies: ArrayLike) -> Floats:
    """Power at each frequency, summed over dimensions, over the mean of all non-zero ones."""
    rows = _centred(matrix)
    waves = np.exp(-2j * np.pi * np.outer(np.asarray(frequencies), np.arange(len(rows))))
    mean_power = len(rows) * (rows**2).sum() / (len(rows) - 1)  # by Parseval
    return (np.abs(waves @ rows) ** 2).sum(axis=1) / mean_power


def helix_directions(matrix: Floats, periods: Sequence[float]) -> Floats:
    """(1 + 2·periods, width): the least-squares vector of each column of `helix_basis`."""
    basis = helix_basis(len(matrix), periods)
    return np.linalg.lstsq(basis - basis.mean(axis=0), matrix - matrix.mean(axis=0), 1e-9)[0]


def circle_coordinates(matrix: ArrayLike, period: float) -> Floats:
    """(numbers, 2): the rows projected on the plane of the fitted circle."""
    rows = _centred(matrix)
    points = rows @ np.linalg.qr(helix_directions(rows, [period])[1:].T)[0]
    return np.pad(points, ((0, 0), (0, 2 - points.shape[1])))


def helix_basis(count: int, periods: Sequence[float]) -> Floats:
    """Columns: the line, each period's sine, and each period's cosine."""
    a = np.arange(count)
    angles = 2 * np.pi * a[:, None] / np.array(periods)
    return np.column_stack([a / count, np.sin(angles), np.cos(angles)])


def _linear_share(rows: Floats) -> float:
    line = helix_basis(len(rows), [])
    return _share(orthonormal_span(line - line.mean()), rows)


def fit_helix(matrix: ArrayLike, periods: Sequence[float] = (10,)) -> HelixFit:
    """Fit a helix to a matrix whose row a is the embedding of the number a."""
    periods, rows = checked_periods(periods), _centred(matrix)
    if len(rows) < 2 * len(periods) + 3:
        raise InputError(
            f"{len(rows)} rows are too few for {len(periods)} period(s); "
            f"give at least {2 * len(periods) + 3}"
        )
    basis = helix_basis(len(rows), periods)
    span = orthonormal_span(basis - basis.mean(axis=0))
    r2, linear = _share(span, rows), _linear_share(rows)
    digits = np.eye(10)[np.arange(len(rows)) % 10]
    rng = np.random.default_rng(0)
    compact = np.linalg.qr(rows.T).R.T  # the same inner products, in few columns
    shuffled = np.array([_share(rng.permutation(span), compact) for _ in range(_PERMUTATIONS)])
    return HelixFit(
        periods=periods,
        r2=r2,
        r2_paper=_share(orthonormal_span(basis), rows),
        chance=span.shape[1] / (len(rows) - 1),
        lookup=_share(span, digits - digits.mean(axis=0)),
        p_value=float((1 + (shuffled >= r2).sum()) / (1 + _PERMUTATIONS)),
        linear=linear,
        circular=r2 - linear,
        importance=spectrum(rows, 1 / np.array(periods)).tolist(),
        spectrum=spectrum(compact, np.arange(1, len(rows) // 2 + 1) / len(rows)).tolist(),
    )


def helix_r2(matrix: ArrayLike, period: float = 10) -> float:
    """`fit_helix(matrix).r2` alone, cheap enough for every evaluation."""
    rows = _centred(matrix)
    basis = helix_basis(len(rows), [period])
    return _share(orthonormal_span(basis - basis.mean(axis=0)), rows)


def circular_share(matrix: ArrayLike) -> float:
    """`fit_helix(matrix).circular` alone."""
    rows = _centred(matrix)
    return helix_r2(rows) - _linear_share(rows)
