"""Which columns of a table hold the sizes, the errors, the repeats and the curves' names."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import counts_up, is_numeral
from smoothrate._runkit.tables import Table, words

SIZES = {"n", "size", "sizes", "samples", "sample size", "examples", "tokens", "x"}
_ERRORS = {"risk", "error", "errors", "mse", "loss", "err", "rmse", "mae", "y"}
_ACCURACIES = {"accuracy", "acc"}
_GROUPS = {"estimator", "model", "method", "algorithm", "curve", "name", "series", "group"}
_SUBSETS = {"split", "dataset", "corpus", "task"}  # these name curves if they hold text
# Each role's names, in order of preference.
_NAMES = {
    "size": (SIZES, {"step", "steps"}),
    "error": (_ERRORS, _ACCURACIES, {"value"}),
    "repeat": ({"repeat", "seed", "rep", "run", "trial", "replicate", "fold"}, {"random state"}),
    "group": (_GROUPS,),
}
_NOT_THE_THING = {"std", "sd", "se", "stderr", "standard", "var", "variance", "ci", "batch", "time"}

Roles = dict[str, list[int]]  # the columns of each role


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns, by header; what is None or empty is found by its name."""

    size: str | None = None
    errors: tuple[str, ...] = ()
    group: str | tuple[str, ...] | None = None  # "none" makes one curve of all rows
    decimal: str | None = None


def name_key(label: str) -> str:
    """Equal for names that differ only in case, spacing, Unicode form or a full stop."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")


def is_accuracy(name: str) -> bool:
    parts = words(name).split()
    return bool(_ACCURACIES & {*parts}) and not _ERRORS & {*parts} and parts[0] not in ("1", "100")


def _named(header: list[str], name: str) -> int:
    places = [i for i, cell in enumerate(header) if cell == name]
    places = places or [i for i, cell in enumerate(header) if words(cell) == words(name)]
    if len(places) != 1:
        raise InputError(f"{len(places)} columns are called {name!r}; choose from {header}")
    return places[0]


def _guess(header: dict[int, str], role: str) -> list[int]:
    """The columns with just one of the role's names; failing that, with one among their words."""
    # Weights & Biases adds loss__MIN and loss__MAX to every loss.
    plain = {i: words(name) for i, name in header.items() if name[-5:] not in ("__MIN", "__MAX")}
    parts = {i: {*name.split()} for i, name in plain.items()}
    for names in _NAMES[role]:
        found = [i for i in plain if plain[i] in names]
        if found := found or [
            i for i in plain if parts[i] & names and not parts[i] & _NOT_THE_THING
        ]:
            return found
    return []


def assign_roles(table: Table, asked: Columns) -> Roles:
    """Beside the four roles, "unused" lists the other named columns of numbers."""
    header = table.header
    numeric = set(table.filled(is_numeral))
    groups = [asked.group] if isinstance(asked.group, str) else list(asked.group or ())
    given = {"size": [asked.size], "error": asked.errors, "repeat": []}
    given["group"] = [] if [*map(words, groups)] == ["none"] else groups
    roles = {
        role: [_named(header, name) for name in names if name] for role, names in given.items()
    }

    def free() -> dict[int, str]:
        taken = {i for places in roles.values() for i in places}
        return {i: name for i, name in enumerate(header) if name and i not in taken}

    needed = [role for role in ("size", "error") if not roles[role]]
    for role in needed:
        roles[role] = _guess({i: name for i, name in free().items() if i in numeric}, role)
    roles["repeat"] = _guess(free(), "repeat")[:1]
    if not groups:
        roles["group"] = _guess(free(), "group")[:1]
    spare, missing = sorted(numeric & free().keys()), [role for role in needed if not roles[role]]
    if len(spare) == len(missing):
        roles |= {role: [i] for role, i in zip(missing, spare, strict=True)}
    for role in needed:
        if len(roles[role]) != 1:
            several = ", or name several for a curve each" if role == "error" else ""
            raise InputError(
                f"cannot tell the {role} among {header}; name it with --{role}{several}"
            )
    return roles | {"unused": sorted(numeric & free().keys())}


def settle_groups(table: Table, roles: Roles, sizes: dict[int, float], is_asked: bool) -> list[int]:
    """The columns that name the curves, so that no two curves are averaged unseen."""

    def split(columns: list[int]) -> list[set[float]]:
        """The different sizes of each curve that these columns name."""
        found = defaultdict(set)
        for line, size in sizes.items():
            found[tuple(name_key(table.rows[line][i]) for i in columns)].add(size)
        return list(found.values())

    def points(columns: list[int]) -> int:
        return sum(map(len, split(columns)))

    group, repeat, notes = list(roles["group"]), roles["repeat"], table.notes
    taken = {*roles["size"], *roles["error"], *repeat, *group}
    if group and not is_asked and max(map(len, split(group))) == 1:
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
        is_counter = counts_up(sorted(values, key=lambda value: value.zfill(9)))  # as seeds do
        flag = " ".join(["--group", *(repr(table.header[j]) for j in [*group, i])])
        if not is_asked and is_text and (words(name) in _SUBSETS or (overlaps and group)):
            group.append(i)
        elif not is_asked and overlaps and not is_counter:
            pooled = " ".join(repr(table.header[j]) for j in group) or "none"
            raise InputError(f"{name!r} may name curves; pass {flag}, or --group {pooled} to pool")
        elif is_text or overlaps:
            notes.append(f"rows that differ in {name!r} were pooled; {flag} fits them apart")
    return group
