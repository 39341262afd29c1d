"""A sweep's folder: one JSON file a fit, and one `.npz` file a target."""

import hashlib
import logging
import re
from itertools import product
from pathlib import Path
from typing import Any

from smoothrate._runkit.storage import DamagedFile, read_json, write_json
from smoothrate.experiments.plan import Plan

_log = logging.getLogger(__name__)

Key = tuple[str, int, int]  # estimator, n, repeat
Record = dict[str, Any]


def keys_of(plan: Plan) -> list[Key]:
    """Repeat by repeat, so that a sweep cut short is still balanced over sizes."""
    settings = plan.settings
    order = product(range(settings.repeats), settings.sizes[::-1], settings.estimators)
    return [(estimator, n, repeat) for repeat, n, estimator in order]


def record_path(folder: Path, key: Key) -> Path:
    estimator, n, repeat = key
    name = re.sub(r"[^a-z0-9-]+", "_", estimator.lower())[:40]
    if name != estimator:  # any name must be safe, and distinct, as a folder
        name += "-" + hashlib.sha256(estimator.encode()).hexdigest()[:8]
    return folder / "fits" / name / f"n{n}-r{repeat}.json"


def target_path(folder: Path, repeat: int) -> Path:
    return folder / "targets" / f"r{repeat}.npz"


def write_record(folder: Path, key: Key, outcome: Record) -> Record:
    record = dict(zip(("estimator", "n", "repeat"), key, strict=True)) | outcome
    path = record_path(folder, key)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, record)
    return record


def read_records(folder: Path, plan: Plan) -> dict[Key, Record]:
    records = {}
    for key in keys_of(plan):
        if (path := record_path(folder, key)).exists():
            try:
                record = read_json(path)
            except DamagedFile:
                record = {}
            has_risk = isinstance(record.get("risk"), float)
            if has_risk if record.get("status") == "ok" else "reason" in record:
                records[key] = record
            else:
                _log.warning("the record %s is damaged; its fit counts as not done", path)
    return records
