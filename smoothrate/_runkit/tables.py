"""Find the table in a user's file, whatever its separator, title, blank rows or footer.

Curves, matrices and problem lists all come through `read_table`, and differ only in what a row of
data looks like. That test also finds the separator: csv.Sniffer is misled by titles and by
decimal commas.
"""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import is_numeral
from smoothrate._runkit.storage import ENCODINGS, decode_file

Rows = dict[int, list[str]]  # cells by line number, or by record number in JSON
RowTest = Callable[[list[str]], bool]

# In order of trust: a comma or a space may sit inside a number.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_SNIFFED_CHARACTERS = 20_000
_MAX_CELLS = 10**8
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*(\[|"|-?[\d.]+,)')
_NOT_SPACE = re.compile(r"\S")
_COMMENT = re.compile(r"#(?!(N/A|[A-Z/0]+[!?]|#{3,})$)")  # but not a spreadsheet's #REF!
_SUMMARIES = {"total", "totals", "sum", "mean", "average", "grand total"}
_FITS_HEADER = "estimator,n,repeat,risk,status,"  # a sweep wrote it, so there is nothing to guess


@dataclass(frozen=True)
class Table:
    """Every row is as long as the header, whose names are empty if the file has none."""

    header: list[str]
    rows: Rows
    notes: list[str]  # on what was guessed or left out
    separator: str = ""  # none in JSON
    margins: Rows = field(default_factory=dict)  # titles and footers

    @property
    def unit(self) -> str:
        return "line" if self.separator else "record"

    def column(self, index: int) -> dict[int, str]:
        return {line: cells[index] for line, cells in self.rows.items()}

    def filled(self, test: Callable[[str], bool] = bool) -> list[int]:
        """The columns in which some cell passes the test."""
        return [i for i in range(len(self.header)) if any(test(r[i]) for r in self.rows.values())]

    def locate(self, lines: Collection[int]) -> str:
        """For notes: "line 3", or "5 lines from 3 to 9"."""
        if len(lines) == 1:
            return f"{self.unit} {min(lines)}"
        return f"{len(lines):,} {self.unit}s from {min(lines)} to {max(lines)}"

    def describe(self, lines: Collection[int]) -> str:
        separator = _SEPARATORS.get(self.separator)
        return self.locate(lines) + (f", split at {separator}" if separator else "")


def words(name: str) -> str:
    """A header without its case and punctuation: "Test_Error" and "testError" are "test error"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", name))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def has_two_numbers(cells: list[str]) -> bool:
    numbers = filter(is_numeral, cells)
    return bool(next(numbers, None) and next(numbers, None))


@contextmanager
def blaming(path: Path, notes: Collection[str] = ()) -> Iterator[None]:
    """Name the file in any refusal, and a guessed encoding, which may be the cause."""
    try:
        yield
    except InputError as error:
        guess = "".join(f" ({note})" for note in notes if "--encoding" in note)
        raise InputError(f"{path}: {error}{guess}") from None


def _find_quote(sample: list[str], separator: str) -> str:
    """The double quote, unless only single quotes enclose whole cells."""
    start, end = rf"(^|{re.escape(separator)}) ?", rf"({re.escape(separator)}|$)"
    opener, single = re.compile(f"{start}'"), re.compile(f"{start}'([^']|'')*'{end}")
    double = re.compile(f'{start}"([^"]|"")*"{end}')
    opened = [line for line in sample if "'" in line and opener.search(line)]
    is_single = opened and all(map(single.search, opened)) and not any(map(double.search, sample))
    return "'" if is_single else '"'


def _split(lines: list[str], separator: str, quote: str, is_data: RowTest) -> Rows:
    """The rows that hold anything. A quoted cell may span lines, unless it swallows rows."""
    rows: Rows = {}
    if separator == " ":
        cell = re.compile(rf"{quote}((?:[^{quote}]|{quote}{quote})*){quote}(?!\S)|(\S+)")
        for number, line in enumerate(lines, 1):
            rows[number] = [a.replace(quote * 2, quote) or b for a, b in cell.findall(line)]
    else:
        reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
        start = 1
        try:
            for cells in reader:
                if len(span := lines[start - 1 : reader.line_num]) > 1:
                    next(csv.reader(span, reader.dialect, strict=True))
                    parts = [line.strip().split(separator) for line in span]
                    if sum(len(part) >= len(cells) and is_data(part) for part in parts) > 1:
                        raise csv.Error  # two stray quotes, such as ditto marks
                rows[start], start = cells, reader.line_num + 1
        except csv.Error:
            raise InputError(
                f"line {start} opens a quote that it does not close, or has a huge cell; mend it"
            ) from None
    rows = {n: [cell.strip(" \t\0\xa0\u200b\ufeff") for cell in cells] for n, cells in rows.items()}
    return {n: cells for n, cells in rows.items() if "".join(cells).strip("-:=`\n")}


def _find_dialect(lines: list[str], choices: Collection[str], is_data: RowTest) -> tuple[str, str]:
    """The most trusted separator that finds nearly the most rows, and its quote."""
    sample = [line for line in lines if not line.startswith("# ") and line.strip()]
    sample = sample[: max(10, "".join(sample)[:_SNIFFED_CHARACTERS].count("\n"))]
    found = {}
    for separator in choices:
        quote = _find_quote(sample, separator)
        # Line by line, and only its start: an open quote or a wide row must not hide the rest.
        rows = (_split([line[:20_000]], separator, quote, is_data).get(1, []) for line in sample)
        found[separator] = [cells for cells in rows if len(cells) > 1 and is_data(cells)]
    enough = [s for s in choices if len(found[s]) >= 0.6 * max(map(len, found.values()))]
    clean = [s for s in enough if all(is_numeral(c) for row in found[s] for c in row[:-1] if c)]
    separator = (clean or enough)[0]  # in "0,5 0,25" only the space leaves nothing but numbers
    return separator, _find_quote(sample, separator)


def _comments(rows: Rows, lines: list[str], data: list[int]) -> set[int]:
    """Lines that start with #, unless that starts a new name in a column of names: "#2 wide"."""
    marked = {line for line, cells in rows.items() if _COMMENT.match(cells[0])}
    if not marked or lines[0].startswith(_FITS_HEADER):
        return marked.difference(data)
    others = [rows[line][0] for line in data if line not in marked]
    names = {name for name in set(others) if any(map(str.isalpha, name)) and not is_numeral(name)}
    if others and not (names and len(set(others)) < len(others)):
        return marked
    new = {line for line in marked.intersection(data) if rows[line][0][1:] not in names}
    return marked - {line for line in new if not lines[line - 1].startswith("# ")}


def _find_header(rows: Rows, data: list[int], known: Collection[str], numeric: bool) -> int:
    """The last line of names before the data, preferring one with a `known` name; else 0."""
    above = [line for line in rows if line < data[0] and sum(map(bool, rows[line])) >= 2]
    above = [line for line in above if not (numeric and any(map(is_numeral, rows[line])))]
    named = [line for line in above if any(words(cell) in known for cell in rows[line])]
    others = [line for line in above if numeric and not _COMMENT.match(rows[line][0])]
    return max(named or others, default=0)


def _check_size(rows: int, columns: int) -> None:
    if rows * columns > _MAX_CELLS:
        raise InputError(f"{rows:,} rows by {columns:,} columns are too many; give fewer")


def _flatten(value: Any, name: str = "") -> dict[str, str]:
    """Nested values get dotted names, such as test.loss."""
    if not isinstance(value, dict | list):
        return {name[1:]: "" if value is None else str(value).strip()}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in _flatten(item, f"{name}.{key}").items()}


def _records(document: Any) -> list[Any]:
    """A list, the one list of objects inside an object, an object of columns, or a lone record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if value and isinstance(value, list)}
    tables = [key for key, value in lists.items() if isinstance(value[0], dict | list)]
    if len(tables) > 1 or len({*map(len, lists.values())}) > 1 > len(tables):
        raise InputError(f"the lists {', '.join(lists)} are not one table; keep one list of rows")
    if tables or not lists:
        return lists[tables[0]] if tables else [document]
    if any(map(str.isdigit, lists)):
        raise InputError("numbered lists could be rows or columns; give one list of rows")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _from_json(text: str) -> Table:
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    documents, end = [], 0
    try:
        while start := _NOT_SPACE.search(text, end):
            document, end = decoder.raw_decode(text, start.start())
            documents.append(document)
        records = [*map(_flatten, _records(documents[0]) if len(documents) == 1 else documents)]
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"the JSON is not valid ({error}); repair it") from None
    header = list(dict.fromkeys(name for record in records for name in record))
    _check_size(len(records), len(header))
    rows = {n: [record.get(name, "") for name in header] for n, record in enumerate(records, 1)}
    rows = {n: cells for n, cells in rows.items() if any(cells)}
    return Table([name if not name.isdigit() else "" for name in header], rows, [])


def _margins(rows: Rows, data: list[int], first: int, numeric: bool) -> Rows:
    """Titles above the line `first`, a last row of totals, and footers."""

    def label(line: int) -> str:
        return words(next(filter(None, rows[line])))

    def is_footer(line: int) -> bool:
        if label(line) in _SUMMARIES:  # "mean" may also be the name of a curve
            return line > data[-1] or label(line) not in map(label, data[:-1])
        return line > data[-1] and not (numeric and any(map(is_numeral, rows[line])))

    return {n: rows[n] for n in rows if n < first or (n >= data[-1] and is_footer(n))}


def _from_text(text: str, known: Collection[str], is_data: RowTest) -> Table:
    lines = list(io.StringIO(text, newline=None))
    # Where data may be text, a space separates nothing, and a header is told by its names alone.
    numeric = is_data is has_two_numbers
    choices = [separator for separator in _SEPARATORS if numeric or separator != " "]
    is_ours = text.startswith(_FITS_HEADER)
    separator, quote = (",", '"') if is_ours else _find_dialect(lines, choices, is_data)
    rows = _split(lines, separator, quote, is_data)
    shaped = [line for line, cells in rows.items() if is_data(cells)]
    comments = _comments(rows, lines, shaped)
    if not (data := [line for line in shaped if line not in comments]):
        return Table([], {}, [])
    if top := _find_header(rows, data, known, numeric):
        # numpy.savetxt writes its header as a comment, and "#" may then be a cell too many.
        surplus = rows[top][0] == "#" and len(rows[top]) > len(rows[data[0]])
        header, first = [cell.lstrip("# ") for cell in rows[top][surplus:]], top + 1
    else:
        header = [""] * max(len(rows[line]) for line in data)
        # A full row above the data is data with faulty cells, and must not pass for a title.
        full = (n for n, cells in rows.items() if len(cells) == len(header) and all(cells))
        first = min([data[0], *full]) if numeric else data[0]
    _check_size(len(rows), width := len(header))
    padded = {line: (cells + [""] * width)[:width] for line, cells in rows.items()}
    # The header may come again, as in files that were joined.
    names, others = [*map(words, header)], rows.keys() - set(data)
    skipped = comments | {top} | {n for n in others if top and [*map(words, padded[n])] == names}
    rows = {line: cells for line, cells in rows.items() if line not in skipped}
    margins = _margins(rows, data, first, numeric)
    table = Table(header, {n: padded[n] for n in rows if n not in margins}, [], separator, margins)
    if long := [line for line in table.rows if any(rows[line][width:])]:
        raise InputError(
            f"line {long[0]} has more cells than the header; quote cells that hold the separator"
        )
    remarks = {
        "left out, as not data": [*margins],
        "left out, as commented out": [line for line in shaped if line in comments],
        "read as data, not as comments": [line for line in data if _COMMENT.match(rows[line][0])],
    }
    table.notes.extend(f"{what}: {table.locate(where)}" for what, where in remarks.items() if where)
    return table


def read_table(
    path: Path,
    known: Collection[str],
    encoding: str | None = None,
    is_data: RowTest = has_two_numbers,
    wanted: str = "two numbers; give a table of numbers",
    encodings: frozenset[str] = ENCODINGS,
) -> Table:
    """Read delimited text, JSON or JSON Lines.

    `known` holds names that mark a header, as `words` spells them. `is_data` tells a row of data
    from a title, and `wanted` describes such a row to a user whose file has none.
    """
    text, used = decode_file(path, encoding, encodings)
    guessed = encoding is None and used.lower() not in ("ascii", "utf-8", "utf-8-sig", "utf-16")
    notes = [f"the encoding was guessed to be {used}; --encoding names another"] if guessed else []
    with blaming(path, notes):
        is_json = _JSON_START.match(text)
        table = _from_json(text) if is_json else _from_text(text, known, is_data)
        if not table.rows:
            raise InputError(f"there are no rows with {wanted}")
    table.notes.extend(notes)
    return table
