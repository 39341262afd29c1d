"""A hash of a user's object that changes when its behaviour may, and is alike in every process.

It follows a function's code, defaults, closure and the globals that it names; a class's methods and
attributes; and an instance's state. Code of installed libraries counts by its name alone. What it
cannot see are data files, the environment, and attributes that are looked up by a computed name.
"""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_OWN_PACKAGES = ("smoothrate", "grokadd")


def identity(thing: object) -> str:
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
            parts = _parts(item)
            digest.update(f"{type(item).__name__} of {len(parts)};".encode())
            waiting += reversed(parts)
    return digest.hexdigest()[:16]


@cache
def _is_users_file(file: str) -> bool:
    library = Path(sysconfig.get_path("stdlib"))
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not (installed or Path(file).is_relative_to(library))


def _is_users(module: str | None) -> bool:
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
    if not _is_users(kind.__module__):
        return [kind.__module__, kind.__qualname__]
    members = {
        name: value
        for name, value in vars(kind).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return [kind.__qualname__, kind.__bases__, members]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _function_parts(function: FunctionType) -> list[Any]:
    closure = []
    for cell in function.__closure__ or ():
        try:
            closure.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            closure.append(None)
    if not _is_users(function.__globals__.get("__name__")):
        return [function.__module__, function.__qualname__, closure]
    steps = list(_instructions(function.__code__))

    def named_by(*operations: str) -> list[str]:
        return sorted({step.argval for step in steps if step.opname in operations})

    scope = function.__globals__
    read = {name: scope[name] for name in named_by("LOAD_GLOBAL", "LOAD_NAME") if name in scope}
    attributes = named_by("LOAD_ATTR", "LOAD_METHOD")
    members = list(_module_members([*read.values(), *closure], attributes))
    imported = [_source(name) for name in named_by("IMPORT_NAME")]
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [function.__code__, defaults, closure, read, members, imported]


def _module_members(values: list[Any], attributes: list[str]) -> Iterator[Any]:
    """What a function may read as `config.width` or `package.models.Net`."""
    waiting, seen = list(values), set[str]()
    while waiting:
        module = waiting.pop()
        if isinstance(module, ModuleType) and module.__name__ not in seen:
            seen.add(module.__name__)
            if _is_users(module.__name__):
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
