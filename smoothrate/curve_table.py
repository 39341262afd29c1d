"""Read anyone's table of sizes and errors."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import decimal_marks, is_numeral, parse_numeral, reads_either_way
from smoothrate._runkit.text import read_text

Row = tuple[int, list[str]]  # a line number and its cells

MAX_CURVES = 100
_NAMES = {
    "size": ("n", "size", "sizes", "samples", "sample size", "examples", "tokens", "x"),
    "error": ("risk", "error", "errors", "mse", "loss", "err", "rmse", "mae", "y"),
    "group": ("estimator", "model", "method", "algorithm", "curve", "name", "series", "group"),
    "repeat": ("repeat", "seed", "rep", "run", "trial", "replicate", "fold"),
}
_SPREADS = {"std", "sd", "se", "stderr", "standard", "var", "variance", "ci", "batch"}
_SUMMARIES = {"total", "totals", "sum", "mean", "average", "grand total"}


@dataclass
class Series:
    sizes: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    repeats: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns, by header; what is None or empty is found by its name."""

    size: str | None = None
    errors: tuple[str, ...] = ()
    group: str | None = None
    decimal: str | None = None


def _words(header: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", header))
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def _split(text: str, separator: str) -> list[Row]:
    if separator == " ":
        rows = [(i, line.split()) for i, line in enumerate(text.splitlines(), 1)]
    else:
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, cells) for cells in reader]
        except csv.Error:
            return []
    stripped = (
        (line, [cell.strip(" \t\xa0\u200b\ufeff") for cell in cells]) for line, cells in rows
    )
    return [
        (line, cells)
        for line, cells in stripped
        if any(cell.strip("-:=") for cell in cells) and not cells[0].startswith("#")
    ]


def _is_data(cells: list[str]) -> bool:
    return sum(map(is_numeral, cells)) >= 2


def _table(path: Path) -> tuple[list[str] | None, list[Row], str]:
    """The header, the rows below it, and the separator: the one that yields most rows of numbers."""
    text = read_text(path)
    # A commented header, as numpy.savetxt writes it, is still a header.
    text = re.sub(r"^#[ \t]*(?=[^\n]*\n[-+.\d])", "", text, count=1, flags=re.MULTILINE) if re.match(
        r"(#[^\n]*\n)+[-+.\d]", text
    ) else text  # fmt: skip
    splits = {separator: _split(text, separator) for separator in "\t;|, "}
    scores = {s: sum(_is_data(cells) for _, cells in rows[:2000]) for s, rows in splits.items()}
    separator = next(s for s in splits if scores[s] >= 0.6 * max(scores.values()))
    rows = splits[separator]
    if not scores[separator]:
        raise InputError(f"{path} has no rows with a size and an error; give a table of both")
    first = next(i for i, (_, cells) in enumerate(rows) if _is_data(cells))
    above = [
        i
        for i in range(first)
        if sum(map(bool, rows[i][1])) >= 2 and not any(map(is_numeral, rows[i][1]))
    ]
    if not above:
        return None, rows[first:], separator
    named = [i for i in above if any(_words(cell) in _NAMES["size"] for cell in rows[i][1])]
    header = (named or above)[-1]
    return rows[header][1], rows[header + 1 :], separator


def _named(header: list[str], name: str) -> int:
    places = [i for i, cell in enumerate(header) if _words(cell) == _words(name)]
    if len(places) != 1:
        raise InputError(
            f"{len(places)} columns are called {name!r}; choose from {', '.join(header)}"
        )
    return places[0]


def _guess(header: list[str], role: str, taken: list[int]) -> list[int]:
    """The columns with exactly one of the role's names; failing that, with one among its words."""
    free = {i: _words(cell) for i, cell in enumerate(header) if i not in taken}
    for name in _NAMES[role]:
        if exact := [i for i, words in free.items() if words == name]:
            return exact
    split = {i: set(words.split()) for i, words in free.items()}
    return [i for i, words in split.items() if words & set(_NAMES[role]) and not words & _SPREADS]


def _choose(header: list[str], rows: list[Row], asked: Columns) -> dict[str, list[int]]:
    numeric = Counter(i for _, cells in rows for i, cell in enumerate(cells) if is_numeral(cell))
    places = {
        "size": [_named(header, asked.size)] if asked.size else [],
        "error": [_named(header, name) for name in asked.errors],
        "group": [_named(header, asked.group)] if asked.group else [],
    }

    def taken() -> list[int]:
        return [i for chosen in places.values() for i in chosen]

    guessed = [role for role in ("size", "error") if not places[role]]
    for role in guessed:
        places[role] = [i for i in _guess(header, role, taken()) if numeric[i]]
    places["repeat"] = _guess(header, "repeat", taken())[:1]
    places["group"] = places["group"] or _guess(header, "group", taken())[:1]
    spare = [i for i in sorted(numeric) if i not in taken() and i < len(header) and header[i]]
    if len(spare) == len(missing := [role for role in guessed if not places[role]]):
        places |= {role: [i] for role, i in zip(missing, spare, strict=True)}
    for role in guessed:
        if len(places[role]) != 1:
            raise InputError(
                f"cannot tell which of {', '.join(filter(None, header))} is the {role}; "
                f"name it with --{role}"
                + (", or name several for a curve each" * (role == "error"))
            )
    for i, name in enumerate(header):
        labels = {cells[i] for _, cells in rows if i < len(cells) and _is_data(cells)} - {""}
        sizes = [
            cells[places["size"][0]]
            for _, cells in rows
            if _is_data(cells) and len(cells) > places["size"][0]
        ]
        several = 1 < len(labels) <= len(sizes) / 3 and len(set(sizes)) < len(sizes)
        if not places["group"] and i not in taken() and not numeric[i] and several:
            raise InputError(
                f"the column {name!r} may name several curves; pass --group {name!r}, or drop it"
            )
    return places


def _decimal_mark(path: Path, cells: list[tuple[int, str]], is_size: bool, hint: set[str]) -> str:
    """For one column. `hint` holds the marks that the file's other numbers use."""
    own = decimal_marks(text for _, text in cells)
    if len(own) == 2:
        raise InputError(f"{path} mixes decimal points and decimal commas in one column; use one")
    doubtful = [(line, text) for line, text in cells if reads_either_way(text)]
    if own or not doubtful:
        return next(iter(own), ",") if own or any("." in t for _, t in cells) else "."
    line, text = doubtful[0]
    mark, other = (",", ".") if "," in text else (".", ",")
    if hint == {other} or (is_size and mark == "," and not hint):
        return other
    if not is_size and (hint == {mark} or (mark == "." and not hint)):
        return mark
    if is_size and hint <= {mark} and len(doubtful) == len(cells):
        return mark  # either reading scales all sizes alike
    raise InputError(
        f"{path}, line {line}: {text!r} could be thousands or a decimal; "
        "pass --decimal point or --decimal comma"
    )


def read_curves(path: Path, asked: Columns) -> tuple[dict[str, Series], list[str]]:
    """The curves by name ("" for an unnamed one), and notes on rows that were left out."""
    header, rows, _ = _table(path)
    if header is None:
        used = sorted({i for _, cells in rows for i, cell in enumerate(cells) if cell})
        if len(used) != 2:
            raise InputError(
                f"{path} has {len(used)} columns and no header; add one, such as n,error"
            )
        header = [
            dict(zip(used, ("n", "error"), strict=True)).get(i, "") for i in range(used[1] + 1)
        ]
    places, notes, kept = _choose(header, rows, asked), [], []
    (size,), errors = places["size"], places["error"]
    last = max(i for i, (_, cells) in enumerate(rows) if _is_data(cells))
    for index, (line, cells) in enumerate(rows):
        if any(cells[len(header) :]) and index <= last:
            raise InputError(
                f"{path}, line {line}, has more cells than the header; quote cells that hold the separator"
            )
        cells = (cells + [""] * len(header))[: len(header)]
        lead = _words(next(filter(None, cells), ""))
        is_footer = (
            index >= last
            and lead in _SUMMARIES
            and lead not in {_words(next(filter(None, c))) for _, c in kept}
        )
        if is_footer or (index > last and not is_numeral(cells[size])):
            notes.append(f"line {line} is not data, and was left out")
        elif list(map(_words, cells)) != list(map(_words, header)):  # files joined end to end
            kept.append((line, cells))

    def column(i: int) -> list[float | None]:
        cells = [(line, row[i]) for line, row in kept if row[i] or i == size]
        hint = decimal_marks(row[j] for _, row in kept for j in (size, *errors))
        mark = asked.decimal or _decimal_mark(path, cells, i == size, hint)
        values = {line: parse_numeral(text, mark) for line, text in cells}
        for line, text in cells:
            if not 0 < (values[line] or 0) < float("inf"):
                raise InputError(
                    f"{path}, line {line}: {header[i]} is {text[:40]!r}; give a finite number above 0"
                )
        return [values.get(line) for line, _ in kept]

    curves: dict[str, Series] = {}
    spellings: dict[str, str] = {}
    sizes = column(size)
    for i in errors:
        values = column(i)
        if blank := [line for (line, _), value in zip(kept, values, strict=True) if value is None]:
            notes.append(
                f"{len(blank)} row(s) have no {header[i]}, first line {blank[0]}; left out"
            )
        for (line, cells), n, error in zip(kept, sizes, values, strict=True):
            labels = [cells[j] for j in places["group"]]
            if "" in labels and any(row[places["group"][0]] for _, row in kept):
                raise InputError(
                    f"{path}, line {line}, names no {header[places['group'][0]]}; fill it in"
                )
            name = " ".join([*labels, *[header[i]] * (len(errors) > 1)]).strip()
            name = re.sub(r"^'(?=[=+\-@])", "", name)
            series = curves.setdefault(spellings.setdefault(name.casefold(), name), Series())
            if n is not None and error is not None:
                series.sizes.append(n)
                series.errors.append(error)
                series.repeats += [cells[j] for j in places["repeat"]]
    if len(curves) > MAX_CURVES:
        raise InputError(f"{path} names {len(curves)} curves; give at most {MAX_CURVES}")
    return curves, notes
