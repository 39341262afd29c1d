"""Find the table in a user's text file, whatever its separator, title, blank rows or footer."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import is_numeral
from smoothrate._runkit.text import read_text

Rows = dict[int, list[str]]  # cells by line number

_SEPARATORS = "\t;|, "  # in order of trust: a comma or a space may sit inside a number
_SNIFFED_CHARACTERS = 100_000
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?]|#{3,})")
_SUMMARIES = {"total", "totals", "sum", "mean", "average", "grand total"}


@dataclass(frozen=True)
class Table:
    """Every row is as long as the header, whose names are empty if the file has none."""

    header: list[str]
    rows: Rows
    notes: list[str]  # on lines that were left out

    def column(self, index: int) -> dict[int, str]:
        return {line: cells[index] for line, cells in self.rows.items()}


def words(name: str) -> str:
    """A header without its case and punctuation: "Test_Error" and "testError" are "test error"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", name))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def _split(text: str, separator: str) -> Rows:
    lines = io.StringIO(text, newline=None)
    if separator == " ":
        rows = {number: line.split() for number, line in enumerate(lines, 1)}
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            rows = {reader.line_num: cells for cells in reader}  # noqa: B035  (it moves on)
        except csv.Error:
            return {}
    rows = {n: [cell.strip(" \t\xa0\u200b\ufeff") for cell in cells] for n, cells in rows.items()}
    return {n: cells for n, cells in rows.items() if any(cell.strip("-:=") for cell in cells)}


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not _SPREADSHEET_ERROR.fullmatch(cells[0])


def _is_data(cells: list[str]) -> bool:
    return sum(map(is_numeral, cells)) >= 2 and not _is_comment(cells)


def _find_separator(text: str) -> str:
    start = text[:_SNIFFED_CHARACTERS]
    scores = {s: sum(map(_is_data, _split(start, s).values())) for s in _SEPARATORS}
    return next(s for s, score in scores.items() if score >= 0.6 * max(scores.values()))


def _find_header(above: Rows, known: Collection[str]) -> int | None:
    """The last line of names before the data, preferring one with a `known` name."""
    lines = [
        line
        for line, cells in above.items()
        if sum(map(bool, cells)) >= 2 and not any(map(is_numeral, cells))
    ]
    named = [line for line in lines if any(words(cell) in known for cell in above[line])]
    return max(named or [line for line in lines if not _is_comment(above[line])], default=None)


def _first_word(cells: list[str]) -> str:
    return words(next(filter(None, cells)))


def read_table(path: Path, known: Collection[str]) -> Table:
    """A table with at least two columns of numbers."""
    text = read_text(path)
    rows = _split(text, _find_separator(text))
    if not (data := [line for line, cells in rows.items() if _is_data(cells)]):
        raise InputError(f"{path} has no rows with two numbers; give a table of numbers")
    top = _find_header({line: rows[line] for line in rows if line < data[0]}, known)
    if top is None:
        header = [""] * max(len(rows[line]) for line in data)
        # A full row above the data is data with faulty cells, and must not pass for a title.
        full = (n for n, cells in rows.items() if len(cells) == len(header) and all(cells))
        top = min([data[0], *full]) - 1
    else:  # numpy.savetxt writes its header as a comment, and "#" may then be a cell too many
        surplus = rows[top][0] == "#" and len(rows[top]) > len(rows[data[0]])
        header = [cell.lstrip("# ") for cell in rows[top][surplus:]]
    kept: Rows = {}
    notes = []
    for line, cells in rows.items():
        padded = (cells + [""] * len(header))[: len(header)]
        repeats_header = not _is_data(cells) and [*map(words, padded)] == [*map(words, header)]
        if line <= top or _is_comment(cells) or (repeats_header and any(header)):
            continue
        is_summary = (
            line >= data[-1]
            and _first_word(cells) in _SUMMARIES
            and _first_word(cells) not in map(_first_word, kept.values())
        )
        if is_summary or (line > data[-1] and not any(map(is_numeral, cells))):
            notes.append(f"line {line} is not data, and was left out")
        elif any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}, has more cells than the header; "
                "quote the cells that hold the separator"
            )
        else:
            kept[line] = padded
    return Table(header, kept, notes)
