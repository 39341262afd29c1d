"""What produced a record: its settings, and the versions and machine that computed it."""

import hashlib
import json
import platform
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, RESULT
from smoothrate._runkit.reconcile import differences
from smoothrate._runkit.storage import DamagedFile, read_json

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
