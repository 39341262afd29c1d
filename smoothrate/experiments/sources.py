"""From what a user names as an estimator to a factory that travels, and that a record can know."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

import cloudpickle

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.cluster import with_users_modules
from smoothrate._runkit.identity import identity, written_identity
from smoothrate.estimators.adapters import TorchFactory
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


def pack(what: str, content: Content, travel: Travel) -> Parcel[Content]:
    if travel.in_process:
        return Parcel(content)
    try:
        return Parcel((with_users_modules if travel.remote else cloudpickle.dumps)(content))
    except Exception as error:
        raise InputError(
            f"{what} cannot be sent to a worker ({error}); "
            "define it at the top of a module, or pass workers=1"
        ) from None


@dataclass(frozen=True)
class Source:
    """An estimator's factory, and what its records say of it."""

    factory: Parcel[Factory]
    fingerprint: str
    identities: tuple[str, ...]  # hashes of its code
    built_in: BuiltIn | None = None  # with the user's changes alone

    @property
    def prefers_cpu(self) -> bool:
        return self.built_in is not None and BUILT_IN[self.built_in.name].prefers_cpu


@cache
def _built_in_code() -> str:
    """A hash that changes with any release that touches the estimators."""
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("estimators/**/*.py"), *package.glob("networks/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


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
    return Source(Parcel(BuiltIn(given.name, changes)), fingerprint, (_built_in_code(),), given)


def find_source(name: str, given: Any, constants: Constants, travel: Travel) -> Source:
    """`given` is a built-in's name, "module:factory", or a factory."""
    factory = given
    if isinstance(given, str):
        factory = BuiltIn(given) if given in BUILT_IN else _imported(given)
    if isinstance(factory, BuiltIn):
        return _built_in_source(factory, constants)
    if not callable(factory):
        raise InputError(f"estimator {name!r} is not callable; give a function of the task")
    identities = identity(factory), written_identity(factory)
    if isinstance(factory, TorchFactory):
        factory = replace(factory, changes=constants.of_loop() | factory.changes)
    return Source(pack(f"estimator {name!r}", factory, travel), "own", identities)
