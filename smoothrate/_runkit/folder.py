"""A run folder: one process at a time, one set of settings."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    config = read_json(path, hand_edited=True)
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


def _owner(lock: Path) -> str:
    """The process id and host that the lock file names."""
    with suppress(OSError, ValueError):
        pid, host, *_ = lock.read_text().split()
        return f"process {int(pid)} on {host}"
    return "its owner is not recorded"


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Create and lock the folder.

    The operating system drops the lock when its owner dies. On a file system without locks, the
    file itself is the lock, and one that another host left behind has to be deleted by hand.
    """
    path = folder / _LOCK
    lock = FileLock(path, timeout=_PATIENCE)
    with writing_to(folder):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"another process is using {folder} ({_owner(path)}); wait for it or give "
                f"another --out, or delete {path} if that process is gone"
            ) from None
    try:
        with suppress(OSError):  # Windows lets nobody else write to a locked file
            if not path.stat().st_size:
                path.write_text(f"{os.getpid()}\n{socket.gethostname()}\n")
        for leftover in folder.rglob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        yield
    finally:
        lock.release()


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
