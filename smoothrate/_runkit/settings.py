"""Settings dataclasses from JSON and keywords."""

import ast
import dataclasses
import difflib
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, fields
from itertools import pairwise
from typing import Any, TypeVar

from smoothrate._runkit.checks import InputError

Settings = TypeVar("Settings")
Function = TypeVar("Function", bound=Callable[..., Any])


def _frozen(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value


def check_names(names: Collection[object], known: Collection[str]) -> None:
    if unknown := [str(name) for name in names if name not in known]:
        close = difflib.get_close_matches(unknown[0], known, n=1)
        cure = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
        raise InputError(f"there is no setting {unknown[0]!r}; {cure}")


def build(kind: type[Settings], values: object) -> Settings:
    """An instance of the dataclass `kind`. Lists become tuples."""
    if not isinstance(values, dict):
        raise InputError(f"the settings are {values!r}; give names with their values")
    known = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
    check_names(values, known)
    for name, field in known.items():
        if name not in values and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"the setting {name!r} is missing; add it")
    return kind(**{name: _frozen(value) for name, value in values.items()})


def take(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """`build`, from those of the values that are fields of `kind`."""
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    return build(kind, {name: values[name] for name in names if name in values})


def gathered(name: str, parts: Iterable[type], left_open: Collection[str], module: str) -> type:
    """One frozen dataclass with the documented fields of all `parts`, as a request has them.

    A field's default is None if it has none in its part, or if it is `left_open`.
    """
    columns: list[tuple[str, Any, Any]] = []
    for part in parts:
        docs = _field_docs(part)
        for each in (each for each in fields(part) if each.name in docs):
            kind: Any = each.type
            default = each.default
            if default is MISSING or each.name in left_open:
                kind, default = kind | None, None
            described = dataclasses.field(default=default, metadata={"help": docs[each.name]})
            columns.append((each.name, kind, described))
    made = dataclasses.make_dataclass(name, columns, frozen=True, kw_only=True)
    made.__module__ = module
    return made


def _field_docs(kind: type) -> dict[str, str]:
    """The string under each field, which `--help` shows too."""
    if docs := {each.name: each.metadata["help"] for each in fields(kind) if each.metadata}:
        return docs
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for field, after in pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def documented(kind: type, without: Collection[str] = ()) -> Callable[[Function], Function]:
    """Show the fields of the dataclass `kind` in `help`, in place of a function's `**settings`."""

    def decorate(function: Function) -> Function:
        signature, docs = inspect.signature(function), _field_docs(kind)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        shown = [f for f in fields(kind) if f.name not in (*without, *signature.parameters)]
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(field.name, keyword, default=field.default, annotation=field.type)
            for field in shown
            if field.default is not MISSING
        ]
        vars(function)["__signature__"] = signature.replace(parameters=own + added)
        lines = (
            textwrap.fill(f"{p.name}: {docs[p.name]}", 92, subsequent_indent="    ") for p in added
        )
        listing = textwrap.indent("\n".join(lines), "    ")
        function.__doc__ = f"{inspect.getdoc(function)}\n\nSettings:\n{listing}"
        return function

    return decorate
