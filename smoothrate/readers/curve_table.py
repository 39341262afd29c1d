"""Read anyone's table of sizes and errors as curves."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import decimal_marks, parse_numeral, reads_either_way
from smoothrate._runkit.tables import Table, blaming, read_table
from smoothrate.readers.curve_columns import (
    SIZES,
    Columns,
    assign_roles,
    is_accuracy,
    name_key,
    settle_groups,
)

MAX_CURVES = 100

Slot = tuple[float, str]  # size and repeat
Point = tuple[float, float, str]  # size, error and repeat


@dataclass
class Series:
    sizes: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    repeats: list[str] = field(default_factory=list)


class UsedColumns(TypedDict):
    size: str
    error: str | list[str]  # a list if several were asked for
    group: list[str]
    repeat: str | None


@dataclass(frozen=True)
class CurveFile:
    curves: dict[str, Series]  # by name, which is "" for an unnamed one
    columns: UsedColumns
    rows: str  # where the curves were found, in words
    notes: list[str]  # on what was guessed, changed or left out


def _decimal_mark(cells: dict[int, str], is_size: bool, hint: set[str]) -> str:
    """For one column. `hint` holds the marks that the table's other numbers use."""
    own = decimal_marks(cells.values())
    if len(own) == 2:
        raise InputError("a column mixes decimal points and decimal commas; use one of them")
    if own:
        return own.pop()
    doubtful = {line: text for line, text in cells.items() if reads_either_way(text)}
    if not doubtful:  # whole numbers, perhaps like 1.048.576
        return "," if any("." in text for text in cells.values()) else "."
    line, text = next(iter(doubtful.items()))
    mark, other = (",", ".") if "," in text else (".", ",")
    if hint == {other} or (is_size and mark == "," and not hint):
        return other
    if not is_size and (hint == {mark} or (mark == "." and not hint)):
        return mark
    if is_size and len(doubtful) == len(cells):
        return mark  # either reading gives the same exponent
    raise InputError(
        f"line {line}: {text!r} could be thousands or a decimal; "
        "pass --decimal point or --decimal comma"
    )


def _numbers(
    table: Table, index: int, is_size: bool, hint: set[str], mark: str | None
) -> dict[int, float]:
    """By line. An error may be blank, as for a failed fit, and a size 0, as for a first step."""
    cells = {line: text for line, text in table.column(index).items() if text or is_size}
    mark, name = mark or _decimal_mark(cells, is_size, hint), table.header[index]
    parsed = {line: parse_numeral(text, mark) for line, text in cells.items()}
    values = {line: math.nan if value is None else value for line, value in parsed.items()}
    cure = "give a finite number above 0"
    if not is_size and is_accuracy(name):
        whole = 100 if sum(value > 1 for value in values.values()) > len(values) / 2 else 1
        values = {line: 1 - value / whole for line, value in values.items()}
        table.notes.append(f"the error is 1 − {name}" + (" / 100" if whole == 100 else ""))
        cure = f"give an accuracy below {whole}, or leave the row out"
    for line, value in values.items():
        if not (0 < value < math.inf or (is_size and value == 0)):
            raise InputError(f"{table.unit} {line}: {name} is {cells[line][:40]!r}; {cure}")
    return values


def _curve_names(table: Table, index: int, slots: dict[int, Slot]) -> dict[int, str]:
    """By line. Spellings of one name are merged, unless they are whole curves that overlap."""
    labels = {line: re.sub(r"^'(?=[=+\-@])", "", table.rows[line][index]) for line in slots}
    if any(labels.values()) and (blank := [line for line in labels if not labels[line]]):
        raise InputError(f"{table.unit} {blank[0]} names no {table.header[index]}; fill it in")
    filled, spellings = defaultdict(set), defaultdict(list)
    names: dict[str, str] = {}
    for line, label in labels.items():
        filled[label].add(slots[line])
    for label in filled:
        spellings[name_key(label)].append(label)
    for alike in spellings.values():
        whole = [filled[label] for label in alike if len({size for size, _ in filled[label]}) >= 3]
        apart = len(set().union(*whole)) < sum(map(len, whole))
        names |= {label: label if apart else alike[0] for label in alike}
        if len(alike) > 1:
            outcome = "different curves, as they share sizes" if apart else "one curve"
            table.notes.append(f"the names {alike} were read as {outcome}")
    return {line: names[label] for line, label in labels.items()}


def _series(points: list[Point], name: str, notes: list[str]) -> Series:
    """Without copies, which would narrow the interval. Repeats that tie here and there are kept."""
    counts, has_repeats = Counter(points), any(repeat for _, _, repeat in points)
    one_a_size = {point[0]: point for point in points}
    if all(one_a_size[size][1] == error for size, error, _ in points):
        kept = list(one_a_size.values())
    else:
        kept = list(counts) if has_repeats or min(counts.values()) > 1 else points
    if copies := len(points) - len(kept):
        notes.append(f"left out, as duplicates: {copies} row(s) of {name}")
    if has_repeats and len({(size, repeat) for size, _, repeat in kept}) < len(kept):
        notes.append(
            f"{name} has several errors for one size and repeat; they were averaged, "
            "so give --group if they belong to different curves"
        )
    repeats = [point[2] for point in kept if has_repeats]
    return Series([point[0] for point in kept], [point[1] for point in kept], repeats)


def _curves(table: Table, asked: Columns) -> CurveFile:
    if not any(table.header):
        if len(used := table.filled()) != 2:
            raise InputError(f"there are {len(used)} columns and no header; add one, like n,error")
        table.header[used[0]], table.header[used[1]] = "n", "error"
    roles, header, notes = assign_roles(table, asked), table.header, table.notes
    size, mark = roles["size"][0], asked.decimal or (None if table.separator else ".")
    hint = decimal_marks(text for i in [size, *roles["error"]] for text in table.column(i).values())
    errors = {i: _numbers(table, i, False, hint, mark) for i in roles["error"]}
    for i in errors:
        if blank := table.rows.keys() - errors[i].keys():
            notes.append(f"left out, with no {header[i]}: {table.locate(blank)}")
    measured = set().union(*errors.values())
    rows = {line: row for line, row in table.rows.items() if line in measured or row[size]}
    sizes = _numbers(replace(table, rows=rows), size, True, hint, mark)
    if zero := [line for line in sizes if not sizes[line]]:
        notes.append(f"left out, as a power law has no value at 0: {table.locate(zero)}")
    sizes = {line: value for line, value in sizes.items() if value}
    if not (fitted := {line: value for line, value in sizes.items() if line in measured}):
        raise InputError("no row has both a size and an error; check --size and --error")
    group = settle_groups(table, roles, fitted, bool(asked.group))
    slots = {n: (sizes[n], "".join(table.rows[n][i] for i in roles["repeat"])) for n in sizes}
    labels = [_curve_names(table, i, slots) for i in group]
    points: dict[str, list[Point]] = defaultdict(list)
    for i, values in errors.items():
        suffix = header[i] if len(errors) > 1 else ""
        for line, (n, repeat) in slots.items():  # a curve whose fits all failed is still named
            name = f"{' / '.join(label[line] for label in labels)} {suffix}".strip()
            points[name] += [(n, values[line], repeat)] if line in values else []
    if len(points) > MAX_CURVES:
        raise InputError(f"there are {len(points)} curves; give at most {MAX_CURVES}")
    curves = {name: _series(found, name or "the curve", notes) for name, found in points.items()}
    if unused := [header[i] for i in roles["unused"] if i not in group]:
        listed = ", ".join(unused[:12]) + (", …" if len(unused) > 12 else "")
        notes.append(f"other columns that --size or --error could name: {listed}")
    error_names = [header[i] for i in errors]
    columns = UsedColumns(
        size=header[size],
        error=error_names if len(errors) > 1 else error_names[0],
        group=[header[i] for i in group],
        repeat=next((header[i] for i in roles["repeat"]), None),
    )
    return CurveFile(curves, columns, table.describe(fitted), notes)


def read_curve_file(path: Path, asked: Columns, encoding: str | None = None) -> CurveFile:
    table = read_table(path, SIZES, encoding)
    with blaming(path, table.notes):
        return _curves(table, asked)


def read_curves(path: Path, asked: Columns) -> tuple[dict[str, Series], list[str]]:
    """The curves and the notes of `read_curve_file`."""
    found = read_curve_file(path, asked)
    return found.curves, found.notes
