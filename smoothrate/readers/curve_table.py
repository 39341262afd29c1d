"""Read anyone's table of sizes and errors as curves."""

import math
import re
import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import decimal_marks, is_numeral, parse_numeral, reads_either_way
from smoothrate._runkit.tables import Table, read_table, words

MAX_CURVES = 100
_NAMES = {
    "size": ("n", "size", "sizes", "samples", "sample size", "examples", "tokens", "x"),
    "error": ("risk", "error", "errors", "mse", "loss", "err", "rmse", "mae", "y"),
    "repeat": ("repeat", "seed", "rep", "run", "trial", "replicate", "fold"),
    "group": ("estimator", "model", "method", "algorithm", "curve", "name", "series", "group"),
}
_NOT_THE_THING = {"std", "sd", "se", "stderr", "standard", "var", "variance", "ci", "batch", "time"}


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


def _named(header: list[str], name: str) -> int:
    places = [i for i, cell in enumerate(header) if words(cell) == words(name)]
    if len(places) != 1:
        raise InputError(f"{len(places)} columns are called {name!r}; choose from {header}")
    return places[0]


def _guess(names: dict[int, str], role: str) -> list[int]:
    """The columns with just one of the role's names; failing that, with one among their words."""
    if exact := [i for i, name in names.items() if words(name) in _NAMES[role]]:
        return exact
    split = {i: set(words(name).split()) for i, name in names.items()}
    return [
        i for i, parts in split.items() if parts & {*_NAMES[role]} and not parts & _NOT_THE_THING
    ]


def _assign_roles(table: Table, asked: Columns) -> dict[str, list[int]]:
    header = table.header
    numeric = {i for i in range(len(header)) if any(map(is_numeral, table.column(i).values()))}
    given = {"size": [asked.size], "error": asked.errors, "repeat": [], "group": [asked.group]}
    roles = {
        role: [_named(header, name) for name in names if name] for role, names in given.items()
    }

    def free() -> dict[int, str]:
        taken = {i for places in roles.values() for i in places}
        return {i: name for i, name in enumerate(header) if name and i not in taken}

    needed = [role for role in ("size", "error") if not roles[role]]
    for role in needed:
        roles[role] = _guess({i: name for i, name in free().items() if i in numeric}, role)
    for role in ("repeat", "group"):
        roles[role] = roles[role] or _guess(free(), role)[:1]
    spare, missing = sorted(numeric & free().keys()), [role for role in needed if not roles[role]]
    if len(spare) == len(missing):
        roles |= {role: [i] for role, i in zip(missing, spare, strict=True)}
    for role in needed:
        if len(roles[role]) != 1:
            several = ", or name several for a curve each" if role == "error" else ""
            raise InputError(
                f"cannot tell the {role} among {header}; name it with --{role}{several}"
            )
    sizes = table.column(roles["size"][0]).values()
    if not roles["group"] and len(set(sizes)) < len(sizes):
        for i in free().keys() - numeric:
            if 1 < len(set(table.column(i).values()) - {""}) <= len(sizes) / 3:
                raise InputError(f"{header[i]!r} may name curves; pass it to --group, or drop it")
    return roles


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
    """By line. An error may be blank, as for a failed fit; a size may not."""
    cells = {line: text for line, text in table.column(index).items() if text or is_size}
    mark = mark or _decimal_mark(cells, is_size, hint)
    values = {line: parse_numeral(text, mark) or 0.0 for line, text in cells.items()}
    for line, value in values.items():
        if not 0 < value < math.inf:
            raise InputError(
                f"line {line}: {table.header[index]} is {cells[line][:40]!r}; "
                "give a finite number above 0"
            )
    return values


def _name_key(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")


def _curve_names(table: Table, group: list[int]) -> dict[int, str]:
    """By line. Names that differ only in case, spacing, Unicode form or a full stop are one."""
    labels = table.column(group[0]) if group else dict.fromkeys(table.rows, "")
    if any(labels.values()) and (blank := [line for line in labels if not labels[line]]):
        raise InputError(f"line {blank[0]} names no {table.header[group[0]]}; fill it in")
    spellings: dict[str, str] = {}
    return {
        line: spellings.setdefault(_name_key(label), re.sub(r"^'(?=[=+\-@])", "", label))
        for line, label in labels.items()
    }


def _curves(table: Table, asked: Columns) -> tuple[dict[str, Series], list[str]]:
    if not any(table.header):
        used = [i for i in range(len(table.header)) if any(table.column(i).values())]
        if len(used) != 2:
            raise InputError(f"there are {len(used)} columns and no header; add one, like n,error")
        names = dict(zip(used, ("n", "error"), strict=True))
        table = replace(table, header=[names.get(i, "") for i in range(len(table.header))])
    roles, notes = _assign_roles(table, asked), list(table.notes)
    columns = roles["size"] + roles["error"]
    hint = decimal_marks(text for i in columns for text in table.column(i).values())
    sizes = _numbers(table, columns[0], True, hint, asked.decimal)
    labels = _curve_names(table, roles["group"])
    curves: dict[str, Series] = {}
    for i in roles["error"]:
        errors = _numbers(table, i, False, hint, asked.decimal)
        if blank := sorted(sizes.keys() - errors.keys()):
            notes.append(
                f"{len(blank)} row(s) with no {table.header[i]} left out, from line {blank[0]}"
            )
        suffix = table.header[i] if len(roles["error"]) > 1 else ""
        for line, cells in table.rows.items():
            series = curves.setdefault(f"{labels[line]} {suffix}".strip(), Series())
            if line in errors:
                series.sizes.append(sizes[line])
                series.errors.append(errors[line])
                series.repeats += [cells[j] for j in roles["repeat"]]
    if len(curves) > MAX_CURVES:
        raise InputError(f"there are {len(curves)} curves; give at most {MAX_CURVES}")
    return curves, notes


def read_curves(path: Path, asked: Columns) -> tuple[dict[str, Series], list[str]]:
    """The curves by name ("" for an unnamed one), and notes on rows that were left out."""
    table = read_table(path, _NAMES["size"])
    try:
        return _curves(table, asked)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
