"""Read anyone's table of sizes and errors as curves.

Columns get their roles from their names. Then the cells become numbers, scores become errors, and
the rows are cut into curves.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import covariance
from typing import NamedTuple

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import decimal_marks, is_numeral, parse_numeral, reads_either_way
from smoothrate._runkit.tables import Table, blaming, read_table, words

MAX_CURVES = 100

_SIZES = {"n", "size", "sizes", "samples", "sample size", "examples", "tokens", "x"}
_ERRORS = {"risk", "error", "errors", "mse", "loss", "err", "rmse", "mae"}
_SCORES = {"accuracy", "acc", "r2", "f1", "auc", "auroc", "precision", "recall", "iou", "dice"}
_VAGUE = {"score", "scores", "mean test score", "value"}
_REPEATS = {"repeat", "seed", "rep", "run", "trial", "replicate", "fold"}
_SUBSETS = {"split", "dataset", "corpus", "task"}  # these name curves if they hold text
_NAMES = {  # each role's, in order of preference
    "size": (_SIZES, {"global"}, {"step", "steps", "iter", "iteration"}, {"epoch", "epochs"}),
    "error": (_ERRORS | {"y"}, {"accuracy", "acc"}, _SCORES, _VAGUE),
    "repeat": (_REPEATS, {"random state"}),
    "group": ({"estimator", "model", "method", "algorithm", "curve", "name", "series", "group"},),
}
# A size's name has no other words than these, so that samples_per_second and batch_size are none.
_COUNTING = {"train", "training", "trainer", "num", "number", "of", "total", "data", "dataset",
             "set", "sample", "input", "seen", "abs", "model", "params", "count", "k", "m", "b",
             "millions", "billions"}.union(*_NAMES["size"])  # fmt: skip
_ASIDES = re.compile(r"\b(std|sd|se|stderr|standard|var|variance|ci|time|rank|scale|step size)\b")
_RATE = re.compile(r"\b(per|throughput|speed|runtime|[fst]ps|lr)\b|\b(tok|sample|it)\w* s(ec)?\b")
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "--", "–", "—"}

Roles = dict[str, list[int]]  # the columns of each role
Slot = tuple[float, str]  # size and repeat
Point = tuple[float, str, float]  # size, repeat and error


class ColumnChoices(NamedTuple):
    """The user's choices, as `fit_curve` describes them; what is None or empty is found."""

    size: str | None = None
    errors: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    decimal: str | None = None
    best: float | None = None
    zero: str | None = None


class Series(NamedTuple):
    sizes: list[float]
    repeats: list[str]
    errors: list[float]


class CurveFile(NamedTuple):
    curves: dict[str, Series]  # by name, which is "" for an unnamed one
    columns: dict[str, str | list[str] | None]  # the headers that were used, by role
    rows: str  # where the curves were found, in words
    notes: list[str]  # on what was guessed, changed or left out


def _name_key(label: str) -> str:
    """Equal for names that differ only in case, spacing, Unicode form or a full stop."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")


def _named(header: list[str], name: str) -> int:
    places = [i for i, cell in enumerate(header) if cell == name]
    places = places or [i for i, cell in enumerate(header) if words(cell) == words(name)]
    if len(places) != 1:
        raise InputError(f"{len(places)} columns are called {name!r}; choose from {header}")
    return places[0]


def _by_name(header: dict[int, str], role: str) -> list[int]:
    """The columns with just one of the role's names; failing that, with one among their words."""
    parts = {i: {*name.split()} for i, name in header.items() if not _ASIDES.search(name)}
    parts = {i: own for i, own in parts.items() if role != "size" or own <= _COUNTING}
    for names in _NAMES[role]:
        exact = [i for i in parts if header[i] in names]
        if found := exact or [i for i in parts if parts[i] & names]:
            return found
    return []


def _rise_together(table: Table, *columns: int) -> bool:
    rows = ([parse_numeral(row[i], ".") or 0 for i in columns] for row in table.rows.values())
    return all(a[1] <= b[1] for a, b in pairwise(sorted(filter(all, rows))))


def _assign_roles(table: Table, asked: ColumnChoices) -> Roles:
    """Beside the four roles, "unused" lists the other named columns of numbers."""
    header = table.header
    groups = () if [*map(words, asked.group)] == ["none"] else asked.group
    given = {"size": [asked.size], "error": asked.errors, "group": groups}
    roles = {role: [_named(header, name) for name in given[role] if name] for role in given}
    # Weights & Biases adds loss__MIN and loss__MAX to every loss.
    names = {i: words(n) for i, n in enumerate(header) if n and n[-5:] not in ("__MIN", "__MAX")}
    numeric = table.filled(is_numeral)

    def free(among: list[int]) -> dict[int, str]:
        return {i: names[i] for i in among if i in names.keys() - set().union(*roles.values())}

    varying = [i for i in numeric if len({*table.column(i).values()} - {""}) > 1]
    roles["error"] = roles["error"] or _by_name(free(numeric), "error")
    roles["size"] = roles["size"] or _by_name(free(varying), "size")
    roles["repeat"] = _by_name(free([*names]), "repeat")[:1]
    roles["group"] = roles["group"] if asked.group else _by_name(free([*names]), "group")[:1]
    if len(size := roles["size"]) == 1 and not asked.size:  # tokens so far, or tokens in a step?
        steps = [i for i, name in free(varying).items() if name.split()[-1:] == ["step"]]
        size += [i for i in steps[:1] if not _rise_together(table, i, size[0])]
    # Columns of unknown names fill the gaps, unless only the second of two holds whole numbers.
    spare = [i for i, n in free(numeric).items() if not (_RATE.search(n) or _ASIDES.search(n))]
    whole = [all(map(str.isdecimal, table.column(i).values())) for i in spare[:2]]
    missing = [role for role in ("size", "error") if not roles[role]]
    if len(spare) == len(missing) and whole != [False, True]:
        roles |= {role: [i] for role, i in zip(missing, spare, strict=True)}
    for role in ("size", "error"):
        if len(roles[role]) != 1 and not any(given[role]):
            among = [header[i] for i in roles[role]] or header
            raise InputError(f"cannot tell the {role} among {among}; name it with --{role}")
    return roles | {"unused": [*free(numeric)]}


def _decimal_mark(sizes: list[str], errors: list[str]) -> str:
    """A number such as 1,024 or 1.024 follows the others, unless they leave a doubt."""
    if len(marks := decimal_marks(sizes + errors)) == 2:
        raise InputError("the table mixes decimal points and decimal commas; use one of them")
    mark, doubtful = "".join(marks) or ".", [] if marks else [e for e in errors if "," in e]
    if not (decimal_marks(sizes) or all(map(reads_either_way, sizes))):  # else it changes no slope
        doubtful += [size for size in sizes if mark in size]
    if text := next(filter(reads_either_way, doubtful), None):
        raise InputError(f"{text!r} could be thousands or a decimal; pass --decimal point or comma")
    return mark


def _numbers(table: Table, index: int, mark: str, is_size: bool = False) -> dict[int, float]:
    """By line. An error may be missing, as for a failed fit."""
    cells = {n: c for n, c in table.column(index).items() if is_size or c.lower() not in _MISSING}
    values = {}
    for line, text in cells.items():
        value = parse_numeral(text, mark)
        if value is None or math.isinf(value) or (is_size and value < 0):
            where = f"{table.unit} {line}: {table.header[index]} is {text[:40]!r}"
            raise InputError(f"{where}; give a finite number{' above 0' * is_size}")
        values[line] = value
    return values


def _sizes(table: Table, index: int, mark: str, zero: str | None) -> dict[int, float]:
    """Without 0, where a power law has no value."""
    sizes = _numbers(table, index, mark, is_size=True)
    name, found = table.header[index], {*sizes.values()}
    is_epoch = "epoch" in words(name) and all(size % 1 == 0 for size in found)
    if zero is None and 0 in found and (is_epoch or found >= {1, 2, 3}):
        raise InputError(
            f"{name} is counted from 0; pass --zero shift if 0 is the first epoch or step, "
            "as Keras logs epochs, or --zero drop if it comes before any training"
        )
    if zero == "shift":
        table.notes.append(f"the size is {name} + 1")
        return {line: size + 1 for line, size in sizes.items()}
    if dropped := [line for line in sizes if not sizes[line]]:
        table.notes.append(f"left out, as a power law has no value at 0: {table.locate(dropped)}")
    return {line: size for line, size in sizes.items() if size}


def _errors(
    table: Table, index: int, values: dict[int, float], best: float | None
) -> tuple[dict[int, float], bool]:
    """Each value's distance from the best possible one, and whether that best is beyond doubt."""
    name = table.header[index]
    parts = re.sub(r"\br (2|squared)\b", "r2", words(name)).split() or [""]
    kind = next((word for word in parts[::-1] if word in _ERRORS | _SCORES), None)
    is_negated = min(values.values(), default=0) < 0 >= max(values.values())
    is_sure = best is not None or kind in _SCORES or (kind in _ERRORS and not is_negated)
    is_large = sum(value > 1 for value in values.values()) > len(values) / 2
    is_share = not kind and {"score", "scores"} & {*parts} and not (is_large or is_negated)
    if best is None and (kind in _SCORES or is_share) and parts[0] not in ("1", "100"):
        best = 100 if is_large else 1
    if best or is_negated:
        values = {line: ((best or 0) - value) / (best or 1) for line, value in values.items()}
        scale = f" / {best:g}" if best and best != 1 else ""
        table.notes.append(f"the error is {'1 − ' if best else '−'}{name}{scale}")
    if wrong := [line for line in values if values[line] < 0]:
        raise InputError(
            f"{table.unit} {wrong[0]}: {name} is {table.rows[wrong[0]][index]!r}, which is past "
            f"the best possible value, {best or 0:g}; mend it, or give another with --best"
        )
    return values, is_sure


def _settle_groups(table: Table, roles: Roles, sizes: dict[int, float], asked: bool) -> list[int]:
    """The columns that name the curves, so that no two curves are averaged unseen."""

    def split(columns: list[int]) -> list[set[float]]:
        """The different sizes of each curve that these columns name."""
        found = defaultdict(set)
        for line, size in sizes.items():
            found[tuple(_name_key(table.rows[line][i]) for i in columns)].add(size)
        return list(found.values())

    def points(columns: list[int]) -> int:
        return sum(map(len, split(columns)))

    group, repeat, notes = list(roles["group"]), roles["repeat"], table.notes
    taken = {*roles["size"], *roles["error"], *repeat, *group}
    if group and not asked and max(map(len, split(group))) == 1:
        notes.append(f"{table.header[group.pop()]!r} has one size a name, so it names no curves")
    for i, name in enumerate(table.header):
        values = {table.rows[line][i] for line in sizes} - {""}
        if i in taken or not 1 < len(values) <= len(sizes) / 3:
            continue
        curves, parts = ([s for s in split(c) if len(s) >= 3] for c in (group, [*group, i]))
        if len(parts) <= len(curves) or 2 * sum(map(len, parts)) < points([*group, i]):
            continue  # its values do not cut the rows into more whole curves
        is_text = not all(map(is_numeral, values))
        overlaps = points([*group, *repeat, i]) >= 1.25 * points(group + repeat)
        flag = " ".join(["--group", *(repr(table.header[j]) for j in [*group, i])])
        if not asked and is_text and (words(name) in _SUBSETS or (overlaps and group)):
            group.append(i)
        elif not asked and overlaps and not {*words(name).split()} & {*_REPEATS, "split"}:
            pooled = " ".join(repr(table.header[j]) for j in group) or "none"
            raise InputError(f"{name!r} may name curves; pass {flag}, or --group {pooled} to pool")
        elif is_text or overlaps:
            notes.append(f"rows that differ in {name!r} were pooled; {flag} fits them apart")
    return group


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
        spellings[_name_key(label)].append(label)
    for alike in spellings.values():
        whole = [filled[label] for label in alike if len({size for size, _ in filled[label]}) >= 3]
        apart = len(set().union(*whole)) < sum(map(len, whole))
        names |= {label: label if apart else alike[0] for label in alike}
        if len(alike) > 1:
            outcome = "different curves, as they share sizes" if apart else "one curve"
            table.notes.append(f"the names {alike} were read as {outcome}")
    return {line: names[label] for line, label in labels.items()}


def _series(points: list[Point], name: str, notes: list[str]) -> Series:
    """Without copies, which would narrow the interval. Errors that merely tie are all kept."""
    counts, slots = Counter(points), {point[:2] for point in points}
    pasted = math.gcd(*counts.values()) if len(counts) > len(slots) else 0
    kept = [point for point in counts for _ in range(counts[point] // pasted if pasted else 1)]
    if copies := len(points) - len(kept):
        notes.append(f"left out, as duplicates: {copies} row(s) of {name}")
    repeats = [point[1] for point in kept] if any(repeat for _, repeat in slots) else []
    if pasted and repeats:
        notes.append(f"errors of {name} at one size and repeat were averaged; --group parts them")
    return Series([point[0] for point in kept], repeats, [point[2] for point in kept])


def _rises(curve: Series) -> bool:
    varies = len({*curve.sizes}) > 1 and len({*curve.errors}) > 1
    return varies and covariance([*map(math.log, curve.sizes)], curve.errors) > 0


def _curves(table: Table, asked: ColumnChoices) -> CurveFile:
    if not any(table.header):
        if len(used := table.filled()) != 2:
            raise InputError(f"there are {len(used)} columns and no header; add one, like n,error")
        table.header[used[0]], table.header[used[1]] = "column 1", "column 2"
    roles, header, notes = _assign_roles(table, asked), table.header, table.notes
    size, texts = roles["size"][0], [c for i in roles["error"] for c in table.column(i).values()]
    mark = asked.decimal or (None if table.separator else ".")
    mark = mark or _decimal_mark([*filter(None, table.column(size).values())], texts)
    columns = {i: _numbers(table, i, mark) for i in roles["error"]}
    measured = set().union(*columns.values())
    rows = {n: row for n, row in table.rows.items() if n in measured or is_numeral(row[size])}
    sizes = _sizes(replace(table, rows=rows), size, mark, asked.zero)
    if not (fitted := {line: value for line, value in sizes.items() if line in measured}):
        raise InputError("no row has both a size and an error; check --size and --error")
    group = _settle_groups(table, roles, fitted, bool(asked.group))
    slots = {n: (sizes[n], "".join(table.rows[n][i] for i in roles["repeat"])) for n in sizes}
    labels = [_curve_names(table, i, slots) for i in group]
    curves, doubts = {}, []
    for i, values in columns.items():
        if blank := table.rows.keys() - values.keys():
            notes.append(f"left out, with no {header[i]}: {table.locate(blank)}")
        errors, is_sure = _errors(table, i, values, asked.best)
        suffix, points = header[i] if len(columns) > 1 else "", defaultdict[str, list[Point]](list)
        for line, slot in slots.items():  # a curve whose fits all failed is still named
            name = f"{' / '.join(label[line] for label in labels)} {suffix}".strip()
            points[name] += [(*slot, errors[line])] if line in errors else []
        for name, found in points.items():
            curves[name] = _series(found, name or "the curve", notes)
            if not is_sure and _rises(curves[name]):
                del curves[name]
                doubts.append(
                    f"{name or header[i]!r} could be an error, or a score where higher is better; "
                    "pass --best 0 for an error, or --best 1 (or 100) for a score"
                )
    if len(curves) > MAX_CURVES:
        raise InputError(f"there are {len(curves)} curves; give at most {MAX_CURVES}")
    if not curves:
        raise InputError(doubts[0])
    notes += [f"left out, as {doubt}" for doubt in doubts]
    if unused := [header[i] for i in roles["unused"] if i not in group]:
        notes.append(f"other columns that --size or --error could name: {', '.join(unused[:12])}")
    chosen: dict[str, str | list[str] | None] = {
        "size": header[size],
        "error": [header[i] for i in columns] if len(columns) > 1 else header[roles["error"][0]],
        "group": [header[i] for i in group],
        "repeat": next((header[i] for i in roles["repeat"]), None),
    }
    return CurveFile(curves, chosen, table.describe(fitted), notes)


def read_curves(path: Path, asked: ColumnChoices, encoding: str | None = None) -> CurveFile:
    table = read_table(path, _SIZES, encoding)
    with blaming(path, table.notes):
        return _curves(table, asked)
