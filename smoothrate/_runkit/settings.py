"""Settings dataclasses from JSON and keywords."""

import difflib
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from smoothrate._runkit.checks import InputError

Settings = TypeVar("Settings")


def _frozen(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value


def build(kind: type[Settings], values: object) -> Settings:
    """An instance of the dataclass `kind`. Lists become tuples."""
    if not isinstance(values, dict):
        raise InputError(f"the settings are {values!r}; give names with their values")
    known = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    for name in values.keys() - known.keys():
        close = difflib.get_close_matches(name, known, n=1)
        cure = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
        raise InputError(f"there is no setting {name!r}; {cure}")
    for name, field in known.items():
        if name not in values and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"the setting {name!r} is missing; add it")
    return kind(**{name: _frozen(value) for name, value in values.items()})
