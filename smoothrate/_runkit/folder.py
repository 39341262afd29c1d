"""A run folder: one process at a time, one set of settings, and what produced its records."""

import hashlib
import json
import os
import platform
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol, TypeVar

from filelock import FileLock, Timeout

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.storage import PARTIAL_SUFFIX, DamagedFile, read_json, writing_to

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


class Storable(Protocol):
    def to_config(self) -> dict[str, Any]: ...


Plan = TypeVar("Plan", bound=Storable)


def reconcile(
    folder: Path,
    kind: str,
    read: Callable[[dict[str, Any]], Plan],
    resolve: Callable[[Plan | None], Plan],
    *,
    growing: Collection[str] = (),
    free: Collection[str] = (),
    gaining: Collection[str] = (),
) -> Plan:
    """The plan to follow in `folder`. Nothing is written.

    `read` makes a plan of a stored config. `resolve` makes the plan that is asked for, and gets the
    stored one, if any, to fill what the user left open. The two must agree, except that a
    `growing` count may rise, a `growing` list may gain members, a `gaining` table may gain entries,
    and `free` settings may change.
    """
    if (stored := stored_config(folder, kind)) is None:
        return resolve(None)
    earlier = read(stored)
    plan = resolve(earlier)
    old, new = earlier.to_config(), plan.to_config()
    for name in gaining:
        old[name] = new[name] | old[name]
    grown = [name for name in growing if _includes(new[name], old[name])]
    refuse_changes(folder, old, new, [*free, *grown])
    return plan


def _includes(new: Any, old: Any) -> bool:
    if new is None or old is None:  # a count with no limit
        return new is None
    return set(new) >= set(old) if isinstance(old, list | tuple) else bool(new >= old)


def refuse_changes(
    folder: Path, stored: Mapping[str, Any], asked: Mapping[str, Any], free: Collection[str] = ()
) -> None:
    """Refuse settings that differ from the stored ones, except the `free` ones."""
    fixed = {name: value for name, value in asked.items() if name not in free}
    if changes := [
        f"{name} is {held!r} there, not {value!r}"
        for name, held, value in differences(stored, fixed)
    ]:
        raise InputError(
            f"{folder} holds a run with other settings ({'; '.join(changes)}); "
            "repeat its settings or give another --out"
        )


def differences(
    stored: Mapping[str, Any], asked: Mapping[str, Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Each asked setting that differs: its dotted name, its stored value and its asked one."""
    for name, value in asked.items():
        held = stored.get(name)
        if isinstance(value, dict) and isinstance(held, dict) and value.keys() == held.keys():
            for inner, old, new in differences(held, value):
                yield f"{name}.{inner}", old, new
        elif _as_json(value) != _as_json(held):
            yield name, held, value


def _as_json(value: object) -> object:
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value


_LONGEST_KEPT = 60  # characters of JSON


def stamp(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, small enough for every record to keep: a long value becomes its hash."""

    def short(value: Any) -> Any:
        text = json.dumps(value, sort_keys=True)
        if len(text) <= _LONGEST_KEPT:
            return json.loads(text)
        # 1 and 1.0 are one setting.
        text = json.dumps(json.loads(text, parse_int=float), sort_keys=True)
        return f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:12]}"

    return {name: short(value) for name, value in settings.items()}


def check_stamp(folder: Path, recorded: object, current: Mapping[str, Any]) -> None:
    """Refuse a record whose stamp differs from the `current` one, of the folder's config.

    Only the names that both have are compared, so a release may add settings. A record from
    before stamps has none, and passes.
    """
    if not isinstance(recorded, dict):
        return
    shared = {name: value for name, value in current.items() if name in recorded}
    if changes := [
        f"{name} was {held!r}, and is {value!r}"
        for name, held, value in differences(recorded, shared)
    ]:
        raise edited_config(folder, "; ".join(changes))


def edited_config(folder: Path, evidence: str) -> InputError:
    return InputError(
        f"{folder / CONFIG} no longer matches the results beside it ({evidence}); "
        "restore it, or pass it as --config with another --out"
    )


def environment() -> dict[str, Any]:
    """What is needed, beside the settings, to get the same numbers again."""
    versions = {"python": platform.python_version()}
    for package in ("smoothrate", "numpy", "scipy", "numba", "torch"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return {"versions": versions, "platform": f"{sys.platform} {platform.machine()}"}


def provenance(folder: Path, records: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Versions, devices and wall time, for the `result.json` that sums up these records.

    A rebuilt report keeps the versions that did the computing: those of the earlier result, or
    else of the first record that names its own.
    """
    records = list(records)
    sources = [environment(), *records[:1]]
    if (folder / RESULT).exists():
        with suppress(DamagedFile):  # it is being rewritten from the records
            sources.append(read_json(folder / RESULT))
    facts = {name: source[name] for source in sources for name in sources[0] if name in source}
    devices = sorted({record["device"] for record in records if "device" in record})
    seconds = sum(record.get("wall_seconds", 0) for record in records)
    return facts | {"device": "+".join(devices) or "none", "wall_seconds": seconds}
