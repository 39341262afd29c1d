"""A run folder: one process at a time, one set of settings."""

import os
import platform
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.storage import PARTIAL_SUFFIX, read_json, writing_to

CONFIG = "config.json"
RESULT = "result.json"
REPORT = "report.md"
_LOCK = ".lock"
_PATIENCE = 1.0  # seconds; a process that was just killed may take a moment to let go


def read_config(path: Path, kind: str) -> dict[str, Any]:
    config = read_json(path)
    if (found := config.pop("kind", None)) != kind:
        raise InputError(f"{path} is of kind {found!r}; give the config.json of a {kind} run")
    return config


def stored_config(folder: Path, kind: str) -> dict[str, Any] | None:
    """The folder's settings, or None if it is new. Someone else's files are never overwritten."""
    if (folder / CONFIG).exists():
        return read_config(folder / CONFIG, kind)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder as --out")
    if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise InputError(f"{folder} holds files but no {CONFIG}; give a new or empty --out")
    return None


def refuse_changes(
    folder: Path, stored: dict[str, Any], asked: dict[str, Any], free: Collection[str] = ()
) -> None:
    """Refuse settings that differ from the stored ones, but for the `free` ones."""
    fixed = {name: value for name, value in asked.items() if name not in free}
    if changes := list(_changes(stored, fixed)):
        raise InputError(
            f"{folder} holds a run with other settings ({'; '.join(changes)}); "
            "repeat its settings or give another --out"
        )


def _changes(stored: dict[str, Any], asked: dict[str, Any]) -> Iterator[str]:
    for name, value in asked.items():
        held = stored.get(name)
        if isinstance(value, dict) and isinstance(held, dict) and value.keys() == held.keys():
            yield from (f"{name}.{change}" for change in _changes(held, value))
        elif _as_json(value) != _as_json(held):
            yield f"{name} is {held!r} there, not {value!r}"


def _as_json(value: object) -> object:
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Create and lock the folder. The operating system drops the lock when its owner dies."""
    lock = FileLock(folder / _LOCK, timeout=_PATIENCE)
    with writing_to(folder):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"another process is using {folder}; wait for it or give another --out"
            ) from None
    try:
        for leftover in folder.rglob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def environment() -> dict[str, Any]:
    """What is needed, beside the settings, to get the same numbers again."""
    versions = {"python": platform.python_version()}
    for package in ("smoothrate", "numpy", "scipy", "numba", "torch"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return {"versions": versions, "platform": f"{sys.platform} {platform.machine()}"}


class Stopwatch:
    """Wall time of a run, added up over its restarts."""

    def __init__(self, earlier: float = 0.0) -> None:
        self._start = time.perf_counter() - earlier
        self._lapped = earlier

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def lap(self) -> float:
        """Seconds since the last lap. Records that each carry one add up over restarts."""
        before, self._lapped = self._lapped, self.seconds
        return self._lapped - before


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise InputError(f"{name} is {value!r}; give a path")
    return Path(value).expanduser()


def check_writable(file: Path) -> None:
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise InputError(f"cannot write {file}; give a file name in a folder that can be written")
