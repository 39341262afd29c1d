"""Read anyone's matrix of number embeddings: `.npy`, `.safetensors`, or a text table."""

import logging
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from grokadd.readers.tensor_reader import TensorReader, local_bytes
from grokadd.tasks.tokens import NUMBER_TOKENS, VOCABULARY
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import decimal_marks, is_numeral, parse_numeral
from smoothrate._runkit.tables import Rows, read_table, words

_log = logging.getLogger(__name__)
_ROW_NAMES = {"", "number", "numbers", "num", "n", "token", "index", "id", "row", "unnamed 0"}


def _from_npy(path: Path) -> NDArray[np.generic]:
    try:
        return np.lib.format.open_memmap(path, "r")  # its shape is checked before it is read
    except (OSError, ValueError, EOFError):
        raise InputError(
            f"{path} is not a plain NumPy array; save one with numpy.save(path, matrix)"
        ) from None


def _from_safetensors(path: Path, name: str | None, count: int | None) -> NDArray[np.float64]:
    reader = TensorReader(local_bytes(path), str(path))
    name = reader.embedding_name(name)
    rows = reader.shape(name)[0]
    if (name, rows) == ("embedding.weight", VOCABULARY):  # a run's weights
        rows = NUMBER_TOKENS
    return reader.rows(name, range(min(rows, count or rows)))


def _counts_up(cells: list[str]) -> bool:
    return any(cells == [str(start + i) for i in range(len(cells))] for start in (0, 1))


def _in_number_order(path: Path, rows: Rows) -> Rows:
    """The first column names each row's number."""
    lines: dict[str, int] = {}
    for line, cells in rows.items():
        if lines.setdefault(re.sub(r"[.,]0*$", "", cells[0]), line) != line:
            raise InputError(f"{path}, line {line}, repeats the number {cells[0]}; keep one row")
    for number in map(str, range(len(rows))):
        if number not in lines:
            raise InputError(f"{path} has no row for the number {number}; number the rows from 0")
    return {(line := lines[str(number)]): rows[line][1:] for number in range(len(rows))}


def _from_table(path: Path) -> NDArray[np.float64]:
    table = read_table(path, _ROW_NAMES - {""})
    rows, header = dict(table.rows), table.header
    first = next(iter(rows.values()))
    if _counts_up(first) or (words(first[0]) in _ROW_NAMES and _counts_up(first[1:])):
        header = rows.pop(next(iter(rows)))  # columns named 0, 1, 2, …, as pandas writes them
    used = [i for i in range(len(header)) if any(is_numeral(cells[i]) for cells in rows.values())]
    for i in sorted(set(range(len(header))) - set(used)):
        if header[i] or any(cells[i] for cells in rows.values()):
            _log.warning("note: column %d holds no number, and was left out", i + 1)
    labels = [i for i in used if words(header[i]) in _ROW_NAMES - {""}]
    labels = [i for i in used[:1] if any(header) and not header[i]] + labels
    order = labels[-1:] + [i for i in used if i not in labels]
    rows = {line: [cells[i] for i in order] for line, cells in rows.items()}
    if labels:
        rows = _in_number_order(path, rows)
    elif _counts_up([cells[0] for cells in rows.values()]):
        _log.warning(
            "note: the first column counts the rows, and is read as a dimension; "
            'if it only labels them, head it "number"'
        )
    for note in table.notes:
        _log.warning("note: %s", note)
    texts = [text for cells in rows.values() for text in cells]
    # No embedding is written with thousands separators, so a lone mark is the decimal one.
    marks = decimal_marks(texts) or {mark for mark in ".," if any(mark in text for text in texts)}
    if len(marks) > 1:
        raise InputError(f"{path} mixes decimal points and decimal commas; use one of them")
    mark, matrix = "".join(marks) or ".", []
    for line, cells in rows.items():
        matrix.append([parse_numeral(text, mark) for text in cells])
        if None in matrix[-1]:
            text = cells[matrix[-1].index(None)][:40]
            raise InputError(f"{path}, line {line}: {text!r} is not a number; mend that cell")
    return np.array(matrix, dtype=np.float64)


def read_matrix(path: Path, tensor: str | None, count: int | None) -> NDArray[np.generic]:
    """The first `count` rows, or all. `tensor` names one matrix of a `.safetensors` file."""
    if not path.is_file():
        raise InputError(f"there is no file or run folder {path}; check the path")
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _from_safetensors(path, tensor, count)
    if tensor is not None:
        raise InputError("--tensor belongs to a .safetensors file or an hf: model; drop it")
    if suffix in (".pt", ".pth", ".bin", ".pkl", ".npz", ".xlsx"):
        raise InputError(f"{suffix} files are not read; save the matrix as .npy or .csv")
    matrix = _from_npy(path) if suffix == ".npy" else _from_table(path)
    return matrix[:count] if matrix.ndim else matrix
