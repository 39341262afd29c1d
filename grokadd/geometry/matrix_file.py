"""Read anyone's matrix of number embeddings: `.npy`, `.safetensors`, or a text table."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from grokadd.geometry.fit import MAX_ROWS, TRANSPOSED, check_shape, looks_transposed
from grokadd.tasks.tokens import NUMBER_TOKENS, VOCABULARY
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import counts_up, decimal_marks, is_numeral, parse_numeral
from smoothrate._runkit.tables import Table, blaming, read_table, words

LANGUAGE_EMBEDDINGS = "wte|embed_tokens|embed_in|word_embeddings|tok_embeddings|shared"
# Patterns for the name of a token embedding, the surest first. T5 stores copies of `shared`.
_EMBEDDINGS = (
    r"\bshared\W+(weight|embedding)$",
    r"\b(wte|w_e|embed_in)\b|(tok|word|vocab|input|num|digit)[a-z]*[._/]?emb|emb[a-z]*_tok",
    "emb",
)
_OTHER_TABLES = r"(?<![a-z])(w?pe\b|w?pos|time|type|segment|rotary|rel|patch|(un|de)_?emb|out|head)"
_ANOTHER_MATRIX = "save the right matrix alone, or name it to grokadd.helix with --tensor"
_FRAMEWORKS = {"F64": "np", "F32": "np", "F16": "np", "BF16": "pt"}  # NumPy has no bfloat16


def _embeddings_among(names: list[str]) -> list[str]:
    spelled = {name: re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in names}
    tables = [name for name in names if not re.search(_OTHER_TABLES, spelled[name])]
    matches = ([name for name in tables if re.search(each, spelled[name])] for each in _EMBEDDINGS)
    return next(filter(None, matches), [])


def choose_embedding(names: Iterable[str], asked: str | None, source: str) -> str:
    names = list(names)
    if asked is not None:
        found = [name for name in names if name == asked]
    else:
        found = names if len(names) == 1 else _embeddings_among(names)
    if len(found) != 1:
        what = "no single token embedding" if asked is None else f"no matrix {asked!r}"
        some = ", ".join((found or names)[:4]) or "none is there"
        raise InputError(f"{source} has {what} ({some}); {_ANOTHER_MATRIX}")
    return found[0]


class TensorReader:
    def __init__(self, path: Path, source: str) -> None:
        self._path, self._source = path, source
        try:
            file = safe_open(path, "np")
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read {source} as safetensors ({error}); replace it") from None
        tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (no dict)
        self._matrices = {name: t for name, t in tensors.items() if len(t.get_shape()) == 2}

    def embedding_name(self, asked: str | None) -> str:
        return choose_embedding(self._matrices, asked, self._source)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._matrices[name].get_shape())

    def rows(self, name: str, wanted: Sequence[int]) -> NDArray[np.float64]:
        kind, (count, width) = self._matrices[name].get_dtype(), self.shape(name)
        check_shape((len(wanted), width))
        if kind not in _FRAMEWORKS:
            raise InputError(f"{name} is stored as {kind}; give one of {', '.join(_FRAMEWORKS)}")
        if max(wanted) >= count:
            raise InputError(f"{name} has {count} rows, too few for its tokens; {_ANOTHER_MATRIX}")
        matrix = safe_open(self._path, _FRAMEWORKS[kind]).get_slice(name)
        rows = (matrix[i : i + 1][0] for i in wanted)
        return np.array([row.float().numpy() if kind == "BF16" else row for row in rows], float)


# Headers of columns that are no dimensions. Of those present, the first gives the row's number.
ROW_NAMES = ("number", "numbers", "num", "n", "integer", "token", "word", "label", "index", "row",
             "id", "unnamed 0", "token id", "token index")  # fmt: skip


def _without_top_row(table: Table) -> Table:
    """Two first rows look like data: pandas's header 0, 1, 2, …, and word2vec's count line."""
    (_, first), *rest = table.rows.items()
    is_count_line = len(first) > 2 and first[1] == str(len(first) - 1) and not any(first[2:])
    # Under a line of names, which may be a title, 0, 1, 2 is a header only among fractions.
    has_fractions = any(re.search("[.,]", cell) for _, row in rest[:3] for cell in row)
    is_corner = has_fractions and not is_numeral(first[0])  # it names the rows' labels
    numbered = [cell for cell in first[is_corner:] if words(cell) not in ("", *ROW_NAMES)]
    may_be_header = not any(table.header) or (len(numbered) > 2 and has_fractions)
    if table.separator == " " and is_count_line:
        header = ["word", *[""] * (len(first) - 1)]
    elif len(numbered) > 1 and counts_up(numbered) and may_be_header and table.separator:
        header = first
    else:
        return table
    return replace(table, header=header, rows=dict(rest)) if rest else table


def _first_column_labels(table: Table, index: int, others: list[int]) -> bool:
    """Whether a first column, with no known name, labels the rows."""
    cells, name = list(table.column(index).values()), table.header[index]
    if any(table.header) and not name:  # as pandas writes its index
        return True
    if len(set(cells)) < len(cells) or not others:
        return False
    if not all(map(is_numeral, cells)):  # words, unless they are faulty cells among fractions
        return sum(cell.isdecimal() or not is_numeral(cell) for cell in cells) > len(cells) / 2
    if not all(map(str.isdecimal, cells)):
        return False
    is_every_number = set(cells) == {str(number) for number in range(len(cells))}
    if name:  # it is a dimension if it is named like the others, as in d0, d1 or x, y, z
        stems = {table.header[i].rstrip("0123456789") for i in others}
        stands_out = len(stems) == 1 < len(others) and name.rstrip("0123456789") not in stems
        return stands_out or (is_every_number and not counts_up(cells))
    are_whole = all(row[i].lstrip("-").isdecimal() for row in table.rows.values() for i in others)
    if are_whole and is_every_number:
        raise InputError(
            "the first column could label the rows or be a dimension; "
            "add a header, such as number,d0,d1 or d0,d1,d2"
        )
    return not are_whole


def _says_no_order(cells: list[str]) -> bool:
    """Whether labels of text repeat, or are in order already: tok_0, tok_1, … or zero, one, …"""
    numbers = [re.sub(r"^\D+(?=\d)", "", cell) for cell in cells]
    return counts_up(numbers) or words(cells[0]) == "zero" or len(set(numbers)) < len(numbers)


def _lines_by_number(table: Table, index: int, count: int | None) -> list[int]:
    """The lines of 0, 1, 2, … A vocabulary may hold other words, and any larger numbers."""
    labels = table.column(index)
    is_vocabulary = sum(not is_numeral(label) for label in labels.values()) > 1
    lines: dict[str, int] = {}
    for line, label in labels.items():
        key = label if is_vocabulary else re.sub(r"[.,]0*$", "", label)
        if lines.setdefault(key, line) != line and key.isdecimal():
            raise InputError(
                f"{table.unit} {line} repeats the number {label} in column {index + 1}, "
                f"which labels the rows; keep one row"
            )
    reach = next(number for number in range(len(lines) + 1) if str(number) not in lines)
    if reach < min(len(labels), count or (2 if is_vocabulary else len(labels))):
        transposed = ", or give --numbers-in columns if it is transposed"
        raise InputError(
            f"column {index + 1} labels the rows ({min(labels.values())[:20]!r}, …), and has no "
            f'row for the number {reach}; number the rows from 0, under the header "number"'
            + transposed
            * counts_up(table.header[1:])
        )
    return [lines[str(number)] for number in range(reach)]


def table_matrix(table: Table, count: int | None, by_number: bool = True) -> NDArray[np.float64]:
    """The first `count` rows, or all. It adds to the table's notes how they were read.

    Unless `by_number`, the rows are no numbers, and their labels are left out.
    """
    table = _without_top_row(table)
    names, notes = [*map(words, table.header)], table.notes
    filled, numeric = table.filled(), table.filled(is_numeral)
    labels = [i for name in ROW_NAMES for i in filled if names[i] == name]
    first, others = filled[0], [i for i in numeric if i != filled[0]]
    if first not in labels and _first_column_labels(table, first, others):
        labels.append(first)
    dimensions = [i for i in numeric if i not in labels]
    labels = [i for i in labels if i in numeric or not _says_no_order([*table.column(i).values()])]
    labels = labels if by_number else []
    lines = (_lines_by_number(table, labels[0], count) if labels else list(table.rows))[:count]
    if unused := sorted(set(filled) - set(dimensions) - set(labels[:1])):
        listed = ", ".join(table.header[i] or str(i + 1) for i in unused)
        notes.append(f"left out: column(s) {listed}")
    texts = [table.rows[line][i] for line in lines for i in dimensions]
    # No embedding is written with thousands separators, so a lone mark is the decimal one.
    marks = decimal_marks(texts) or {mark for mark in ".," if any(mark in text for text in texts)}
    if len(marks) > 1:
        raise InputError("it mixes decimal points and decimal commas; use one of them")
    mark = "".join(marks) or "."
    values = [parse_numeral(text, mark) for text in texts]
    if None in values:
        line, text = lines[values.index(None) // len(dimensions)], texts[values.index(None)]
        raise InputError(f"{table.unit} {line}: {text[:40]!r} is not a number; mend that cell")
    whole = [i for i in dimensions if all(table.rows[line][i].isdecimal() for line in lines)]
    if whole and marks:
        notes.append(f"column {whole[0] + 1} holds whole numbers, and is read as a dimension; "
                     'if it only labels the rows, head it "number" or "id"')  # fmt: skip
    columns = "dimensions" if by_number else "numbers"
    order = f"numbered by column {labels[0] + 1}" if labels else "in the file's order"
    notes.append(f"read {table.describe(lines)}: {len(dimensions):,} {columns}, rows {order}")
    return np.array(values, np.float64).reshape(len(lines), len(dimensions))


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
