"""From what a user names as an estimator to a factory that travels, and that a record can know."""

import hashlib
import inspect
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

import cloudpickle

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.identity import identity
from smoothrate.estimators.adapters import SklearnFactory, TorchFactory
from smoothrate.estimators.catalogue import BUILT_IN, BuiltIn
from smoothrate.estimators.task import Factory
from smoothrate.experiments.constants import Constants

Content = TypeVar("Content")


@dataclass(frozen=True)
class Travel:
    """Where users' code has to go."""

    in_process: bool = True
    remote: bool = False  # to workers that may be unable to import it


@dataclass(frozen=True)
class Parcel(Generic[Content]):
    """A user's object, pickled now if it has to travel, so that a failure is refused at once."""

    content: Content | bytes

    def open(self) -> Content:
        return cloudpickle.loads(self.content) if isinstance(self.content, bytes) else self.content


def pack(what: str, content: Content, travel: Travel, homes: list[Any]) -> Parcel[Content]:
    """The modules in `homes` go whole to remote workers, unless they are installed packages."""
    if travel.in_process:
        return Parcel(content)
    whole = {
        module
        for module in homes
        if travel.remote and module and "-packages" not in str(getattr(module, "__file__", ""))
    }
    try:
        for module in whole:
            cloudpickle.register_pickle_by_value(module)
        return Parcel(cloudpickle.dumps(content))
    except Exception as error:
        raise InputError(
            f"{what} cannot be sent to a worker ({error}); "
            "define it at the top of a module, or pass workers=1"
        ) from None
    finally:
        for module in whole:
            cloudpickle.unregister_pickle_by_value(module)


@dataclass(frozen=True)
class Source:
    """A stored fit is reused only if it has this `fingerprint` and this `identity`."""

    factory: Parcel[Factory]
    fingerprint: str  # of the file that defines it
    identity: str | None = None  # of all that it reads; None for a built-in as it comes
    built_in: BuiltIn | None = None  # with the user's changes alone

    @property
    def prefers_cpu(self) -> bool:
        return self.built_in is not None and BUILT_IN[self.built_in.name].prefers_cpu


def _code_of(thing: Any) -> bytes:
    """A factory's file, and its plain arguments. Stored folders rely on these very bytes."""
    if isinstance(thing, SklearnFactory | TorchFactory):
        return _code_of(thing.wrapped)
    if isinstance(thing, partial):
        return _code_of(thing.func) + _plain_values([*thing.args, *thing.keywords.items()])
    if hasattr(thing, "get_params") and not isinstance(thing, type):
        return type(thing).__name__.encode() + _plain_values(sorted(thing.get_params().items()))
    owner = thing if inspect.isroutine(thing) or isinstance(thing, type) else type(thing)
    bound = [cell.cell_contents for cell in getattr(thing, "__closure__", None) or ()]
    try:
        code = "".join(inspect.findsource(owner)[0]).encode()
    except (OSError, TypeError):  # typed at a prompt
        compiled = getattr(owner, "__code__", None)
        code = compiled.co_code + _plain_values(compiled.co_consts) if compiled else b""
    return owner.__qualname__.encode() + code + _plain_values(bound)


def _plain_values(values: Any) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return value if isinstance(value, int | float | str | None) else type(value).__name__

    return repr([plain(value) for value in values]).encode()


def _imported(path: str) -> Any:
    if ":" not in path:
        raise InputError(
            f"there is no estimator {path!r}; choose from {', '.join(BUILT_IN)}, "
            "or give module:factory"
        )
    try:
        return resolve_name(path)
    except Exception as error:
        raise InputError(
            f"cannot load estimator {path!r} ({type(error).__name__}: {error}); "
            "give module:factory, with the module importable from here"
        ) from None


def _built_in_source(given: BuiltIn, constants: Constants) -> Source:
    changes = constants.of(given.name) | given.changes
    fingerprint = f"built-in {given.name}"
    if given.changes:
        fingerprint += f" {identity(sorted(given.changes.items()))}"
    return Source(Parcel(BuiltIn(given.name, changes)), fingerprint, built_in=given)


def find_source(name: str, given: Any, constants: Constants, travel: Travel) -> Source:
    """`given` is a built-in's name, "module:factory", or a factory."""
    factory, home, code = given, None, b""
    if isinstance(given, str) and given in BUILT_IN:
        factory = BuiltIn(given)
    elif isinstance(given, str):
        factory, home = _imported(given), sys.modules[given.partition(":")[0]]
        code = Path(file).read_bytes() if (file := getattr(home, "__file__", None)) else b""
    if isinstance(factory, BuiltIn):
        return _built_in_source(factory, constants)
    if not callable(factory):
        raise InputError(f"estimator {name!r} is not callable; give a function of the task")
    fingerprint = hashlib.sha256(code + _code_of(factory)).hexdigest()[:16]
    marks = fingerprint, identity(factory)
    if isinstance(factory, TorchFactory):
        factory = replace(factory, changes=constants.of_loop() | factory.changes)
    home = home or inspect.getmodule(getattr(factory, "wrapped", factory))
    return Source(pack(f"estimator {name!r}", factory, travel, [home]), *marks)
