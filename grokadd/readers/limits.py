"""The size and the layout that a matrix of number embeddings must have."""

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.special import betaincc

from smoothrate._runkit.checks import InputError

MAX_ROWS, MAX_COLUMNS = 5000, 65_536
TRANSPOSED = (
    "the matrix looks transposed, with a pattern from column to column and none down its rows"
)
_INSPECTED = 512  # rows and columns
_NO_PATTERN, _CLEAR_PATTERN = 1e-4, 1e-12  # p-values


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not (2 <= shape[0] <= MAX_ROWS and 1 <= shape[1] <= MAX_COLUMNS):
        raise InputError(
            f"the matrix has shape {shape}; give (numbers, width), "
            f"at most ({MAX_ROWS}, {MAX_COLUMNS})"
        )


def _pattern_p_value(rows: NDArray[np.float64]) -> float:
    """Of the largest share of the variance at one frequency, if the rows were in no order."""
    rows = rows - rows.mean(axis=0)
    count, total = len(rows), np.vdot(rows, rows)
    if count < 4 or not total > 0:
        return 1.0
    power = (np.abs(fft.rfft(rows, axis=0)) ** 2).sum(axis=1)
    power[1 : (count + 1) // 2] *= 2  # for the mirror images
    share = min(power.max() / (count * total), 1)
    width = total**2 / ((rows @ rows.T) ** 2).sum()  # so many independent columns act alike
    return float(count / 2 * betaincc(width, width * (count - 3) / 2, share))


def looks_transposed(matrix: NDArray[np.generic]) -> bool:
    """Whether the columns follow a trend or a wave as numbers do, and the rows do not."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        return False
    corner = np.asarray(matrix[:_INSPECTED, :_INSPECTED], float)
    if not np.isfinite(corner).all() or not corner.any():
        return False
    corner = corner / np.abs(corner).max()
    corner -= corner.mean(axis=0)  # what all rows share, such as a position's code, says nothing
    return _pattern_p_value(corner) > _NO_PATTERN and _pattern_p_value(corner.T) < _CLEAR_PATTERN
