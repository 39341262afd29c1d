"""From an estimator's name to its factory: a built-in one, or a user's `module:factory`."""

import hashlib
import inspect
import sys
from dataclasses import dataclass
from functools import partial, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle

from smoothrate._runkit.checks import InputError
from smoothrate.estimators.adapters import Adapter
from smoothrate.estimators.task import Estimator, Task
from smoothrate.functions.targets import Target

BUILT_IN = {
    "transformer": "searched.transformer:SearchedTransformer",
    "transformer-plain": "baselines.rivals:PlainTransformer",
    "ridge": "baselines.ridge:Ridge",
    "mlp": "baselines.rivals:mlp",
    "cnn": "baselines.rivals:cnn",
    "maxpool": "baselines.rivals:maxpool",
    "knn": "baselines.neighbours:NearestNeighbours",
}
_RANKING = "searched.ranking:RankedTransformer"


def _import(path: str) -> Any:
    module, _, name = path.partition(":")
    return reduce(getattr, name.split("."), import_module(module))


@dataclass(frozen=True)
class Source:
    """An estimator in a form that travels to a worker. `fingerprint` changes with its code."""

    factory: Any  # a built-in's name, a callable, or a pickled callable
    fingerprint: str

    def make(self, task: Task, target: Target) -> Estimator:
        if isinstance(self.factory, str):
            ranks = task.piecewise and self.factory == "transformer"
            built_in = _import(f"{__package__}.{_RANKING if ranks else BUILT_IN[self.factory]}")
            return built_in(task, target) if self.factory == "ridge" else built_in(task)
        is_pickled = isinstance(self.factory, bytes)
        return (cloudpickle.loads(self.factory) if is_pickled else self.factory)(task)


def _code_of(thing: Any) -> bytes:
    """The file that defines a factory, with the values that were bound to it."""
    if isinstance(thing, Adapter):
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


def _pickled(name: str, factory: Any, modules: list[Any]) -> bytes:
    """`modules` travel whole, for workers that cannot import them."""
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps(factory)
    except Exception as error:
        raise InputError(
            f"estimator {name!r} cannot be sent to a worker ({error}); "
            "define it at the top of a module, or pass workers=1"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def find_source(name: str, given: Any, *, in_process: bool, remote: bool) -> Source:
    """`given` is a built-in's name, "module:factory", or a factory."""
    if isinstance(given, str) and given in BUILT_IN:
        return Source(given, f"built-in {given}")
    factory, home, code = given, None, b""
    if isinstance(given, str):
        if ":" not in given:
            raise InputError(
                f"there is no estimator {given!r}; choose from {', '.join(BUILT_IN)}, "
                "or give module:factory"
            )
        try:
            factory = _import(given)
        except Exception as error:
            raise InputError(
                f"cannot load estimator {given!r} ({type(error).__name__}: {error}); "
                "give module:factory, with the module importable from here"
            ) from None
        home = sys.modules[given.partition(":")[0]]
        code = Path(file).read_bytes() if (file := getattr(home, "__file__", None)) else b""
    if not callable(factory):
        raise InputError(f"estimator {name!r} is not callable; give a function of the task")
    fingerprint = hashlib.sha256(code + _code_of(factory)).hexdigest()[:16]
    if in_process:
        return Source(factory, fingerprint)
    home = home or inspect.getmodule(getattr(factory, "wrapped", factory))
    local = remote and home is not None and "-packages" not in str(getattr(home, "__file__", ""))
    return Source(_pickled(name, factory, [home] if local else []), fingerprint)
