"""A sweep's folder: one JSON file a fit, and one `.npz` file a target."""

import hashlib
import logging
import math
import re
from contextlib import suppress
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from smoothrate._runkit.folder import RESULT, check_stamp, edited_config, stamp
from smoothrate._runkit.storage import DamagedFile, read_json, write_json
from smoothrate.estimators.catalogue import BUILT_IN
from smoothrate.experiments.plan import Plan
from smoothrate.functions.space_problem import SpaceProblem
from smoothrate.functions.target_file import load_target

_log = logging.getLogger(__name__)


class Key(NamedTuple):
    estimator: str
    n: int
    repeat: int


class Attention(TypedDict):
    step: int
    weights: list[list[float]]  # (heads, offsets)


class Outcome(TypedDict, total=False):
    """What a fit sends back."""

    status: str  # ok, diverged, or crashed, which a rerun tries again
    reason: str  # if it is not ok
    risk: float
    seconds: float
    device: str
    target_norm: float
    target_sup: float
    details: dict[str, float]
    attention: list[list[float]]  # on piecewise targets: (heads, ranks)
    attention_history: list[Attention]


class Record(Outcome):
    """An outcome, and what produced it."""

    estimator: str
    n: int
    repeat: int
    fingerprint: str  # "built-in NAME", with a hash of any `changes`; else the user's own
    wall_seconds: float
    settings: NotRequired[dict[str, Any]]
    identity: NotRequired[str]  # this and `written` are hashes of the estimator's code
    written: NotRequired[str]
    problem: NotRequired[str]  # the identity of a user's problem
    changes: NotRequired[dict[str, Any]]  # to a built-in's options


def key_of(record: Record) -> Key:
    return Key(record["estimator"], record["n"], record["repeat"])


def is_finished(record: Record) -> bool:
    """To diverge is a result of the estimator. To crash may be a fault of anything."""
    return record["status"] != "crashed"


def built_in_of(record: Record) -> str | None:
    """The name of the built-in estimator that made this fit, under whatever label."""
    words = str(record.get("fingerprint")).split()
    return words[1] if words[0] == "built-in" and words[1] in BUILT_IN else None


def settings_stamp(plan: Plan, n: int, built_in: str | None) -> dict[str, Any]:
    """All in the config that a fit depends on."""
    options = plan.constants.of(built_in) if built_in else plan.constants.of_loop()
    draws = {name: value for name, value in plan.at(n).draws().items() if name != "outgrown"}
    return stamp(draws | {f"the option {name}": value for name, value in options.items()})


def keys_of(plan: Plan) -> list[Key]:
    """Repeat by repeat, so that a sweep cut short is still balanced over sizes."""
    settings = plan.settings
    order = product(range(settings.repeats), settings.sizes[::-1], settings.estimators)
    return [Key(name, n, repeat) for repeat, n, name in order if repeat < plan.repeats_of(name)]


def fits_folder(folder: Path, estimator: str) -> Path:
    name = re.sub(r"[^a-z0-9-]+", "_", estimator.lower())[:40]
    if name != estimator:  # any name must be safe, and distinct, as a folder
        name += "-" + hashlib.sha256(estimator.encode()).hexdigest()[:8]
    return folder / "fits" / name


def _file_name(key: Key) -> str:
    return f"n{key.n}-r{key.repeat}.json"


def target_path(folder: Path, plan: Plan, n: int, repeat: int) -> Path:
    """A longer series of the same target gets a file of its own."""
    stage = plan.at(n)
    suffix = "" if stage is plan.at(0) else f"-truncation{stage.settings.truncation:g}"
    return folder / "targets" / f"r{repeat}{suffix}.npz"


def write_record(folder: Path, record: Record) -> None:
    path = fits_folder(folder, record["estimator"]) / _file_name(key_of(record))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, dict(record))


def _is_whole(record: dict[str, Any], key: Key) -> bool:
    if tuple(map(record.get, Key._fields)) != key or not record.get("fingerprint"):
        return False
    if record.get("status") != "ok":
        return isinstance(record.get("reason"), str) and "risk" not in record and "status" in record
    risk = record.get("risk")
    return (
        isinstance(risk, float) and 0 <= risk < math.inf and isinstance(record.get("details"), dict)
    )


def any_finished(folder: Path, estimator: str) -> Record | None:
    """One of the estimator's finished fits, whatever the plan."""
    for path in fits_folder(folder, estimator).glob("*.json"):
        with suppress(DamagedFile, KeyError):
            record = cast(Record, content := read_json(path))
            if _is_whole(content, key_of(record)) and is_finished(record):
                return record
    return None


@cache
def _report_damage(path: Path, modified: int) -> None:
    """Once, though a run reads its records several times."""
    _log.warning("the record %s is damaged; its fit counts as not done", path)


def read_fits(folder: Path, plan: Plan, estimator: str, place: Path) -> dict[Key, Record]:
    """The whole records in `place`. One made under other settings than the plan's is refused."""
    records, stamp_for = {}, cache(partial(settings_stamp, plan))
    for key in keys_of(plan):
        if key.estimator != estimator or not (path := place / _file_name(key)).exists():
            continue
        try:
            content = read_json(path)
        except DamagedFile:
            content = {}
        if not _is_whole(content, key):
            _report_damage(path, path.stat().st_mtime_ns)
            continue
        records[key] = record = cast(Record, content)
        check_stamp(folder, record.get("settings"), stamp_for(key.n, built_in_of(record)))
    return records


def read_records(folder: Path, plan: Plan) -> dict[Key, Record]:
    records: dict[Key, Record] = {}
    for name in plan.settings.estimators:
        records |= read_fits(folder, plan, name, fits_folder(folder, name))
    if any("settings" not in record for record in records.values()):
        _check_unstamped(folder, plan)
    return records


def _check_unstamped(folder: Path, plan: Plan) -> None:
    """Records that hold no settings are checked by the floors and targets beside them."""
    floors = {}
    with suppress(DamagedFile, LookupError, TypeError, AttributeError):
        if (folder / RESULT).exists():
            curves = read_json(folder / RESULT)["estimators"].values()
            floors = {int(p["n"]): float(p["floor"]) for curve in curves for p in curve["points"]}
    if any(not math.isclose(plan.floor(n) or 0, floor) for n, floor in floors.items()):
        raise edited_config(folder, "they have another floor, so another noise, space or outputs")
    problem, path = plan.at(0).problem, target_path(folder, plan, 0, 0)
    if isinstance(problem, SpaceProblem) and path.exists():
        with suppress(DamagedFile):
            stored = load_target(path)
            drawn = problem.target(plan.settings.seed, 0)
            pairs = (stored.space.a, drawn.space.a), (stored.coefficients, drawn.coefficients)
            if not all(a.shape == b.shape and np.allclose(a, b) for a, b in pairs):
                raise edited_config(folder, "they have other targets, so another seed or space")
