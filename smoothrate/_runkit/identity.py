"""Hashes of a user's object that change when its behaviour may, and are alike in every process.

They follow a function's code, defaults, closure and the globals that it names; a class's methods
and attributes; and an instance's state. Code of installed libraries counts by its name alone. What
they cannot see are data files, the environment, and attributes looked up by a computed name.

`identity` reads code as it is compiled, so it needs no source file. `written_identity` reads its
syntax tree, so it outlasts a change of Python, of comments or of a setting that is never read.
An object is unchanged if either hash is.
"""

import ast
import dataclasses
import dis
import hashlib
import inspect
import linecache
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_OWN_PACKAGES = ("smoothrate", "grokadd")
_INERT_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "simple")
_COLLECTING = ("append", "extend", "add", "write")
_UNKNOWN = object()


def identity(thing: object) -> str:
    return _digest(thing, _parts)


def written_identity(thing: object) -> str:
    return _digest(thing, _written_parts)


def identities(thing: object, module_of: Callable[[Any], str]) -> tuple[str, ...]:
    """Both of the above, with each class or function of ours counted as in `module_of` it."""

    def parts(read: Callable[[Any], list[Any]], item: Any) -> list[Any]:
        found = read(item)
        if isinstance(item, type | FunctionType) and _is_ours(item.__module__, found[0]):
            found[0] = module_of(item) if read is _parts else _public(module_of(item))
        return found

    return tuple(_digest(thing, partial(parts, read)) for read in (_parts, _written_parts))


def _is_ours(module: str | None, hashed: object) -> bool:
    is_named = isinstance(hashed, str | list) and hashed in (module, _public(module))
    return is_named and (module or "").startswith("smoothrate.")


def _digest(thing: object, parts_of: Callable[[Any], list[Any]]) -> str:
    digest, waiting = hashlib.sha256(), [thing]
    seen: dict[int, tuple[int, object]] = {}  # holds each object, lest its id be used again
    while waiting:
        item = waiting.pop()
        if isinstance(item, bytes):
            digest.update(b"%d:" % len(item) + item)
        elif type(item) in (type(None), bool, int, float, complex, str):
            digest.update(f"{item!r};".encode())
        elif id(item) in seen:
            digest.update(b"again %d;" % seen[id(item)][0])
        else:
            if type(item) is not tuple:  # equal tuples are one object or two, as it happens
                seen[id(item)] = len(seen), item
            parts = parts_of(item)
            digest.update(f"{type(item).__name__} of {len(parts)};".encode())
            waiting += reversed(parts)
    return digest.hexdigest()[:16]


@cache
def _is_users_file(file: str) -> bool:
    library = Path(sysconfig.get_path("stdlib"))
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not (installed or Path(file).is_relative_to(library))


def is_users(module: str | None) -> bool:
    """Whether the module of this name is neither ours nor an installed library's."""
    top = (module or "").partition(".")[0]
    if top in (*_OWN_PACKAGES, *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module == "__main__" or file is None or _is_users_file(file)


def _parts(item: Any) -> list[Any]:
    if type(item) in (list, tuple):
        return list(item)
    if type(item) is dict:
        return [part for pair in item.items() for part in pair]
    if isinstance(item, set | frozenset):
        return sorted(map(identity, item))
    if isinstance(item, ModuleType):
        return [item.__name__]
    if isinstance(item, CodeType):
        return [item.co_code, item.co_consts, item.co_names]
    if isinstance(item, FunctionType):
        return _function_parts(item)
    if isinstance(item, type):
        return _class_parts(item)
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property | cached_property):
        return [item.fget if isinstance(item, property) else item.func]
    if (torch := sys.modules.get("torch")) and isinstance(item, torch.Tensor):
        return [item.detach().cpu().to_dense().to(torch.complex128).numpy(), str(item.dtype)]
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return [str(item.dtype), item.shape, item.tobytes()]
    if callable(item) and hasattr(item, "__wrapped__"):  # as under functools.cache or numba
        return [item.__wrapped__]
    return [type(item), *_state(item)]


def _state(item: Any) -> list[Any]:
    """What pickle would keep of an instance."""
    try:
        reduced = item.__reduce_ex__(4)
    except Exception:  # as of a lock or an open file, whatever its own code raises
        return [dict(item) if isinstance(item, Mapping) else getattr(item, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _class_parts(kind: type) -> list[Any]:
    if not is_users(kind.__module__):
        return [kind.__module__, kind.__qualname__]
    members = {
        name: value
        for name, value in vars(kind).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return [kind.__qualname__, kind.__bases__, members]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _function_parts(function: FunctionType, definition: ast.AST | None = None) -> list[Any]:
    closure = []
    for cell in function.__closure__ or ():
        try:
            closure.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            closure.append(None)
    if not is_users(function.__globals__.get("__name__")):
        return [function.__module__, function.__qualname__, closure]
    steps = [s for code in _with_nested(function.__code__) for s in dis.get_instructions(code)]

    def named_by(*operations: str) -> list[str]:
        return sorted({step.argval for step in steps if step.opname in operations})

    scope = function.__globals__
    read = {name: scope[name] for name in named_by("LOAD_GLOBAL", "LOAD_NAME") if name in scope}
    attributes = named_by("LOAD_ATTR", "LOAD_METHOD")
    members = list(_module_members([*read.values(), *closure], attributes))
    imported = [_source(name) for name in named_by("IMPORT_NAME")]
    defaults = [function.__defaults__, function.__kwdefaults__]
    if definition is None:
        return [function.__code__, defaults, closure, read, members, imported]
    visible = read | dict(zip(function.__code__.co_freevars, closure, strict=True))
    code = [_syntax(getattr(definition, part)) for part in ("args", "body")]
    modules = [_syntax(_parsed(source)) for source in imported]
    return [repr([code, modules]), defaults, list(_values_read(definition, visible)), members]


def _module_members(values: list[Any], attributes: list[str]) -> Iterator[Any]:
    """What a function may read as `config.width` or `package.models.Net`."""
    waiting, seen = list(values), set[str]()
    while waiting:
        module = waiting.pop()
        if isinstance(module, ModuleType) and module.__name__ not in seen:
            seen.add(module.__name__)
            if is_users(module.__name__):
                members = [vars(module)[name] for name in attributes if name in vars(module)]
                waiting += members
                yield from members


def _source(module: str) -> bytes:
    """Of a user's module that a function imports as it runs."""
    if module.partition(".")[0] in _OWN_PACKAGES:
        return b""
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):  # a relative or an optional import
        return b""
    if spec and spec.has_location and spec.origin and _is_users_file(spec.origin):
        return Path(spec.origin).read_bytes()
    return b""


def _written_parts(item: Any) -> list[Any]:
    """As `_parts`, without what differs between versions of Python."""
    if isinstance(item, FunctionType):
        if is_users(item.__globals__.get("__name__")):
            return _function_parts(item, _definition(item))
        return [_public(item.__module__), *_function_parts(item)[1:]]
    if isinstance(item, type):
        return _written_class_parts(item)
    if isinstance(item, set | frozenset):
        return sorted(map(written_identity, item))
    if isinstance(item, Enum):
        return [item.name, item.value]
    return [str(item)] if isinstance(item, PurePath) else _parts(item)


def _public(module: str | None) -> list[str]:
    """Libraries move their code between private modules."""
    return [part for part in (module or "").lstrip("_").split(".") if not part.startswith("_")]


def _written_class_parts(kind: type) -> list[Any]:
    if not is_users(kind.__module__):
        return [_public(kind.__module__), kind.__qualname__]

    def is_generated(name: str, member: Any) -> bool:
        if not isinstance(member, FunctionType):
            return name.startswith("_") and issubclass(kind, Enum | tuple)
        made = inspect.unwrap(member)
        return name.startswith("_") and (
            name.startswith("__annotate")
            or not is_users(getattr(made, "__globals__", {}).get("__name__"))
            or made.__code__.co_qualname.startswith("__create_fn__")  # by a dataclass
        )

    members = _class_parts(kind)[-1]
    written = {name: m for name, m in sorted(members.items()) if not is_generated(name, m)}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [kind.__bases__, written, [(f.name, f.default, f.default_factory) for f in fields]]


@lru_cache(maxsize=64)
def _parsed(source: str | bytes) -> ast.Module:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return ast.Module([], [])


@lru_cache(maxsize=64)
def _compiled(source: str) -> set[CodeType]:
    """All that the source compiles to: as a file, and statement by statement as in a notebook."""
    tree, found = _parsed(source), set[CodeType]()
    for unit in (tree, *(ast.Module([statement], []) for statement in tree.body)):
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            found.update(_with_nested(compile(unit, "", "exec", dont_inherit=True)))
    return found


def _definition(function: FunctionType) -> ast.AST | None:
    """None if there is no source, or if it was edited after the function was loaded."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if code not in _compiled(source):
        return None
    places = {(line, start) for line, _, start, end in code.co_positions() if start != end}
    found: ast.AST | None = None
    for node in ast.walk(_parsed(source)):  # outer ones first
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if code.co_firstlineno in (node.lineno, *(part.lineno for part in node.decorator_list)):
                return node
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":  # a line may have many
            body = node.body
            first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            if places and all(first <= place < last for place in places):
                found = node
    return found


def _syntax(node: Any) -> Any:
    """A tree as lists, without docstrings, annotations and the empty fields of newer Pythons."""
    if isinstance(node, list):
        return [
            _syntax(item)
            for item in node
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
        ]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _INERT_FIELDS]
    return [type(node).__name__, *((n, _syntax(v)) for n, v in fields if v not in (None, []))]


def _value_of(node: ast.AST, visible: dict[str, Any]) -> Any:
    """Of `name`, `name.attribute` or `name["key"]`, where no code has to run to find it."""
    if isinstance(node, ast.Name):
        return visible.get(node.id, _UNKNOWN)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        table = _value_of(node.value, visible)
        return table.get(node.slice.value, _UNKNOWN) if type(table) is dict else _UNKNOWN
    if not isinstance(node, ast.Attribute):
        return _UNKNOWN
    owner = _value_of(node.value, visible)
    value = getattr(owner, "__dict__", {}).get(node.attr, _UNKNOWN)
    if isinstance(owner, ModuleType):
        return value if is_users(owner.__name__) else _UNKNOWN
    return _UNKNOWN if hasattr(value, "__get__") else value


def _values_read(node: ast.AST, visible: dict[str, Any]) -> Iterator[Any]:
    """Of `config.width` only the width, and nothing of a log or a counter that is only written."""
    children, written = list(ast.iter_child_nodes(node)), None
    match node:
        case ast.Name(ctx=ast.Store()):
            return
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            written = node.value
        case ast.Expr(ast.Call(ast.Attribute(owner, method), args)) if method in _COLLECTING:
            children, written = [owner, *args], owner
        case _ if (value := _value_of(node, visible)) is not _UNKNOWN:
            yield value
            return
    for child in children:
        if child is not written or _value_of(child, visible) is _UNKNOWN:
            yield from _values_read(child, visible)
