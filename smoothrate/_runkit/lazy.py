"""Package exports that load on first use, so that `--help` imports no numerics."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def exports(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """A module `__getattr__`; `modules` maps each public name to the submodule that defines it."""

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return load
