"""The largest matrix of number embeddings, which readers check before they load one."""

from smoothrate._runkit.checks import InputError

MAX_ROWS, MAX_COLUMNS = 5000, 65_536


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not (2 <= shape[0] <= MAX_ROWS and 1 <= shape[1] <= MAX_COLUMNS):
        raise InputError(
            f"the matrix has shape {shape}; give (numbers, width), "
            f"at most ({MAX_ROWS}, {MAX_COLUMNS})"
        )
