"""Read anyone's matrix of number embeddings: `.npy`, `.safetensors`, or a text table."""

import logging
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from grokadd.readers.limits import MAX_ROWS, TRANSPOSED, looks_transposed
from grokadd.readers.matrix_table import ROW_NAMES, table_matrix
from grokadd.readers.tensor_reader import LANGUAGE_EMBEDDINGS, TensorReader
from grokadd.tasks.tokens import NUMBER_TOKENS, VOCABULARY
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.tables import blaming, read_table

_log = logging.getLogger(__name__)
LAYOUTS = ("rows", "columns")
_NOT_READ = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".npz", ".h5", ".gguf", ".xlsx")
_TOKEN_IDS = (
    "warning: %s looks like a language model's embedding, whose rows are token ids, not numbers; "
    "give hf:MODEL or hf:FOLDER to look the numbers up in its tokenizer"
)


def _from_npy(path: Path, count: int | None) -> NDArray[np.generic]:
    try:
        matrix = np.lib.format.open_memmap(path, "r")  # its shape is checked before it is read
    except (OSError, ValueError, EOFError):
        raise InputError(
            f"{path} is not a plain NumPy array; save one with numpy.save(path, matrix)"
        ) from None
    if matrix.ndim == 2 and len(matrix) > MAX_ROWS and count:
        _log.warning(_TOKEN_IDS, path)
    return matrix[:count] if matrix.ndim else matrix


def _from_safetensors(path: Path, asked: str | None, count: int | None) -> NDArray[np.float64]:
    reader = TensorReader(path, str(path))
    name = reader.embedding_name(asked)
    if asked is None and path.with_name("tokenizer.json").is_file():
        raise InputError(
            f"the rows of {name} are the token ids of the tokenizer beside it, not numbers; "
            f"give hf:{path.parent}"
        )
    rows = reader.shape(name)[0]
    if (name, rows) == ("embedding.weight", VOCABULARY):  # a run's weights
        rows = NUMBER_TOKENS
    elif rows > MAX_ROWS or re.search(LANGUAGE_EMBEDDINGS, name):
        _log.warning(_TOKEN_IDS, name)
    matrix = reader.rows(name, range(min(rows, count or rows)))
    _log.info("note: read the first %d rows of %s", len(matrix), name)
    return matrix


def _read_rows(
    path: Path, tensor: str | None, count: int | None, encoding: str | None, by_number: bool
) -> NDArray[np.generic]:
    if not path.is_file():
        raise InputError(f"there is no file or run folder {path}; check the path")
    suffix = path.suffix.lower()
    if suffix in _NOT_READ:
        raise InputError(
            f"{suffix} files are not read; save the matrix as .npy or .csv, or the weights as "
            ".safetensors"
        )
    if encoding is not None and suffix in (".safetensors", ".npy"):
        raise InputError(f"--encoding belongs to a text matrix, not a {suffix} file; drop it")
    if suffix == ".safetensors":
        return _from_safetensors(path, tensor, count)
    if tensor is not None:
        raise InputError("--tensor belongs to a .safetensors file or an hf: model; drop it")
    if suffix == ".npy":
        return _from_npy(path, count)
    table = read_table(path, ROW_NAMES, encoding)
    with blaming(path, table.notes):
        matrix = table_matrix(table, count, by_number)
    for note in table.notes:
        _log.warning("note: %s", note)
    return matrix


def read_matrix(
    path: Path,
    tensor: str | None,
    count: int | None,
    encoding: str | None = None,
    numbers_in: str | None = None,
) -> NDArray[np.generic]:
    """(numbers, width), for the first `count` numbers or all.

    `tensor` names one matrix of a `.safetensors` file. `numbers_in` is one of `LAYOUTS`; without
    it the numbers are the rows, and a matrix that looks otherwise is refused.
    """
    if numbers_in == "columns":
        matrix = _read_rows(path, tensor, None, encoding, by_number=False)
        return matrix.T[:count] if matrix.ndim else matrix
    matrix = _read_rows(path, tensor, count, encoding, by_number=True)
    if numbers_in is None and looks_transposed(matrix):
        raise InputError(
            f"{path}: {TRANSPOSED}; save it with a row for each number, or give grokadd.helix "
            "--numbers-in columns (or rows, if it is right as it is)"
        )
    return matrix
