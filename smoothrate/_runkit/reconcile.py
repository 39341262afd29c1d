"""Hold the settings that are asked for to those that a folder has stored."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import stored_config


class Storable(Protocol):
    def to_config(self) -> dict[str, Any]: ...


Plan = TypeVar("Plan", bound=Storable)


def reconcile(
    folder: Path,
    kind: str,
    read: Callable[[dict[str, Any]], Plan],
    resolve: Callable[[Plan | None], Plan],
    *,
    growing: Collection[str] = (),
    free: Collection[str] = (),
    gaining: Collection[str] = (),
) -> Plan:
    """The plan to follow in `folder`. Nothing is written.

    `read` makes a plan of a stored config. `resolve` makes the plan that is asked for, and gets the
    stored one, if any, to fill what the user left open. The two must agree, except that a
    `growing` count may rise, a `growing` list may gain members, a `gaining` table may gain entries,
    and `free` settings may change.
    """
    if (stored := stored_config(folder, kind)) is None:
        return resolve(None)
    earlier = read(stored)
    plan = resolve(earlier)
    old, new = earlier.to_config(), plan.to_config()
    for name in gaining:
        old[name] = new[name] | old[name]
    grown = [name for name in growing if _includes(new[name], old[name])]
    refuse_changes(folder, old, new, [*free, *grown])
    return plan


def _includes(new: Any, old: Any) -> bool:
    if new is None or old is None:  # a count with no limit
        return new is None
    return set(new) >= set(old) if isinstance(old, list | tuple) else bool(new >= old)


def refuse_changes(
    folder: Path, stored: Mapping[str, Any], asked: Mapping[str, Any], free: Collection[str] = ()
) -> None:
    """Refuse settings that differ from the stored ones, except the `free` ones."""
    fixed = {name: value for name, value in asked.items() if name not in free}
    if changes := [
        f"{name} is {held!r} there, not {value!r}"
        for name, held, value in differences(stored, fixed)
    ]:
        raise InputError(
            f"{folder} holds a run with other settings ({'; '.join(changes)}); "
            "repeat its settings or give another --out"
        )


def differences(
    stored: Mapping[str, Any], asked: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Each asked setting that differs: its dotted name, its stored value and its asked one."""
    for name, value in asked.items():
        held = stored.get(name)
        if isinstance(value, dict) and isinstance(held, dict) and value.keys() == held.keys():
            for inner, old, new in differences(held, value):
                yield f"{name}.{inner}", old, new
        elif _as_json(value) != _as_json(held):
            yield name, held, value


def _as_json(value: object) -> object:
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value
