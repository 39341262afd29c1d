"""Find the table in a user's file, whatever its separator, title, blank rows or footer.

Curves, matrices and problem lists all come through `read_table`, and differ only in what a row of
data looks like. That test also finds the separator: csv.Sniffer is misled by titles and by
decimal commas.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.json_rows import json_records
from smoothrate._runkit.numerals import is_numeral
from smoothrate._runkit.text import decode_file

Rows = dict[int, list[str]]  # cells by line number, or by record number in JSON
RowTest = Callable[[list[str]], bool]

# In order of trust: a comma or a space may sit inside a number.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_SNIFFED_CHARACTERS = 20_000
_MAX_CELLS = 10**8
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*(\[|"|-?[\d.]+,)')
_COMMENT = re.compile(r"#(?!(N/A|[A-Z/0]+[!?]|#{3,})$)")  # but not a spreadsheet's #REF!
_SUMMARIES = {"total", "totals", "sum", "mean", "average", "grand total"}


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

    def locate(self, lines: Collection[int]) -> str:
        """For notes: "line 3", or "5 lines from 3 to 9"."""
        if len(lines) == 1:
            return f"{self.unit} {min(lines)}"
        return f"{len(lines):,} {self.unit}s from {min(lines)} to {max(lines)}"

    def describe(self, lines: Collection[int]) -> str:
        is_split = self.separator and len(self.header) > 1
        return self.locate(lines) + (
            f", split at {_SEPARATORS[self.separator]}" if is_split else ""
        )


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


def _find_separator(sample: list[str], choices: str, is_data: RowTest) -> str:
    """The most trusted one that finds nearly the most rows; first of all, rows of numbers only."""
    found = {}
    for separator in choices:
        quote = _find_quote(sample, separator)
        # Line by line, and only its start: an open quote or a wide row must not hide the rest.
        rows = (_split([line[:20_000]], separator, quote, is_data).get(1, []) for line in sample)
        found[separator] = [cells for cells in rows if len(cells) > 1 and is_data(cells)]
    enough = [s for s in choices if len(found[s]) >= 0.6 * max(map(len, found.values()))]
    clean = [s for s in enough if all(is_numeral(c) for row in found[s] for c in row[:-1] if c)]
    return (clean or enough)[0]


def _comments(rows: Rows, lines: list[str], data: list[int]) -> set[int]:
    """Lines that start with #, unless that starts a new name in a column of names: "#2 wide"."""
    if not (marked := {line for line, cells in rows.items() if _COMMENT.match(cells[0])}):
        return marked
    others = [rows[line] for line in data if line not in marked]
    names, widths = {cells[0] for cells in others}, {*map(len, others)}
    has_words = any(any(map(str.isalpha, name)) and not is_numeral(name) for name in names)
    if others and not (has_words and len(names) < len(others)):
        return marked
    return marked - {
        line
        for line in marked.intersection(data)
        if not lines[line - 1].startswith("# ")
        and rows[line][0][1:] not in names
        and (len(rows[line]) in widths or not widths)
    }


def _find_header(above: Rows, known: Collection[str], any_names: bool) -> int | None:
    """The last line of names before the data, preferring one with a `known` name."""
    lines = [line for line, cells in above.items() if sum(map(bool, cells)) >= 2]
    if any_names:
        lines = [line for line in lines if not any(map(is_numeral, above[line]))]
    named = [line for line in lines if any(words(cell) in known for cell in above[line])]
    others = [line for line in lines if any_names and not _COMMENT.match(above[line][0])]
    return max(named or others, default=None)


def _check_size(rows: int, columns: int) -> None:
    if rows * columns > _MAX_CELLS:
        raise InputError(f"{rows:,} rows by {columns:,} columns are too many; give fewer")


def _from_json(text: str) -> Table:
    records = json_records(text)
    header = list(dict.fromkeys(name for record in records for name in record))
    _check_size(len(records), len(header))
    rows = {n: [record.get(name, "") for name in header] for n, record in enumerate(records, 1)}
    if not (rows := {n: cells for n, cells in rows.items() if any(cells)}):
        raise InputError("the JSON holds no values; give a list of rows")
    return Table([name if not name.isdigit() else "" for name in header], rows, [])


def _from_text(text: str, known: Collection[str], is_data: RowTest, wanted: str) -> Table:
    lines = list(io.StringIO(text, newline=None))
    # Where data may be text, a space separates nothing, and a header is told by its names alone.
    numeric = is_data is has_two_numbers
    choices = "".join(_SEPARATORS) if numeric else "".join(_SEPARATORS).strip(" ")
    sample = [line for line in lines if not line.startswith("# ") and line.strip()]
    sample = sample[: max(10, len(text[:_SNIFFED_CHARACTERS].splitlines()))]
    separator = _find_separator(sample, choices, is_data)
    rows = _split(lines, separator, _find_quote(sample, separator), is_data)
    shaped = [line for line, cells in rows.items() if is_data(cells)]
    comments = _comments(rows, lines, shaped)
    if not (data := [line for line in shaped if line not in comments]):
        raise InputError(f"there are no rows with {wanted}")
    top = _find_header({line: rows[line] for line in rows if line < data[0]}, known, numeric)
    if top is None:
        header = [""] * max(len(rows[line]) for line in data)
        # A full row above the data is data with faulty cells, and must not pass for a title.
        full = (n for n, cells in rows.items() if len(cells) == len(header) and all(cells))
        first = min([data[0], *full]) if numeric else data[0]
    else:  # numpy.savetxt writes its header as a comment, and "#" may then be a cell too many
        surplus = rows[top][0] == "#" and len(rows[top]) > len(rows[data[0]])
        header, first = [cell.lstrip("# ") for cell in rows[top][surplus:]], top + 1
    _check_size(len(rows), len(header))

    def label(line: int) -> str:
        return words(next(filter(None, rows[line])))

    table, names = Table(header, {}, [], separator), [*map(words, header)]
    totals, width, data_lines = _SUMMARIES, len(header), set(data)
    if label(data[-1]) in totals:  # "mean" may also be the name of a curve
        totals = totals - {*map(label, data[:-1])}
    for line, cells in rows.items():
        if line in comments or line == top:
            continue
        padded = cells if len(cells) == width else (cells + [""] * width)[:width]
        is_footer = line > data[-1] and not (numeric and any(map(is_numeral, cells)))
        if any(names) and line not in data_lines and [*map(words, padded)] == names:
            continue  # the header again, as in files that were joined
        if line < first or is_footer or (line >= data[-1] and label(line) in totals):
            table.margins[line] = cells
        elif any(cells[width:]):
            raise InputError(
                f"line {line} has more cells than the header; quote cells that hold the separator"
            )
        else:
            table.rows[line] = padded
    if not table.rows:
        raise InputError(f"there are no rows with {wanted}")
    left_out = {"not data": table.margins.keys(), "commented out": comments.intersection(shaped)}
    table.notes.extend(f"left out, as {why}: {table.locate(n)}" for why, n in left_out.items() if n)
    if named := [line for line in data if _COMMENT.match(rows[line][0])]:
        table.notes.append(f'read as data: {table.locate(named)}; a comment starts with "# "')
    return table


def read_table(
    path: Path,
    known: Collection[str],
    encoding: str | None = None,
    is_data: RowTest = has_two_numbers,
    wanted: str = "two numbers; give a table of numbers",
) -> Table:
    """Read delimited text, JSON or JSON Lines.

    `known` holds names that mark a header, as `words` spells them. `is_data` tells a row of data
    from a title, and `wanted` describes such a row to a user whose file has none.
    """
    text, used = decode_file(path, encoding)
    guessed = encoding is None and not used.lower().startswith(("ascii", "utf"))
    notes = [f"the encoding was guessed to be {used}; --encoding names another"] if guessed else []
    with blaming(path, notes):
        is_json = _JSON_START.match(text)
        table = _from_json(text) if is_json else _from_text(text, known, is_data, wanted)
    table.notes.extend(notes)
    return table
