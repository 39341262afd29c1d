"""A sweep's folder: one JSON file a fit, and one `.npz` file a target."""

import hashlib
import logging
import math
import re
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from smoothrate._runkit.folder import RESULT
from smoothrate._runkit.provenance import check_stamp, edited_config, stamp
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

    status: str  # ok, diverged or crashed
    reason: str  # if it is not ok
    retry: bool  # whether a rerun tries again
    risk: float
    seconds: float
    device: str
    target_norm: float
    target_sup: float
    details: dict[str, float]
    attention: list[list[float]]  # on piecewise targets: (heads, ranks)
    attention_history: list[Attention]


class Record(Outcome):
    """An outcome, and what produced it. The first release stored no `settings` or `identity`."""

    estimator: str
    n: int
    repeat: int
    fingerprint: str
    wall_seconds: float
    settings: NotRequired[dict[str, Any]]
    identity: NotRequired[str]
    problem: NotRequired[str]  # the identity of a user's problem
    changes: NotRequired[dict[str, Any]]  # to a built-in's options


def built_in_of(record: Record) -> str | None:
    """The name of the built-in estimator that made this fit, under whatever label."""
    words = str(record.get("fingerprint")).split()
    return words[1] if words[0] == "built-in" and words[1] in BUILT_IN else None


def settings_stamp(plan: Plan, built_in: str | None) -> dict[str, Any]:
    """All in the config that a fit depends on."""
    options = plan.constants.of(built_in) if built_in else plan.constants.of_loop()
    return stamp(plan.draws() | {f"the option {name}": value for name, value in options.items()})


def keys_of(plan: Plan) -> list[Key]:
    """Repeat by repeat, so that a sweep cut short is still balanced over sizes."""
    settings = plan.settings
    order = product(range(settings.repeats), settings.sizes[::-1], settings.estimators)
    return [Key(name, n, repeat) for repeat, n, name in order if repeat < plan.repeats_of(name)]


def record_path(folder: Path, key: Key) -> Path:
    name = re.sub(r"[^a-z0-9-]+", "_", key.estimator.lower())[:40]
    if name != key.estimator:  # any name must be safe, and distinct, as a folder
        name += "-" + hashlib.sha256(key.estimator.encode()).hexdigest()[:8]
    return folder / "fits" / name / f"n{key.n}-r{key.repeat}.json"


def target_path(folder: Path, repeat: int) -> Path:
    return folder / "targets" / f"r{repeat}.npz"


def write_record(folder: Path, record: Record) -> None:
    path = record_path(folder, Key(record["estimator"], record["n"], record["repeat"]))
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


def read_records(folder: Path, plan: Plan) -> dict[Key, Record]:
    """The whole records. One that was made under other settings than the plan's is refused."""
    records, stamps = {}, {name: settings_stamp(plan, name) for name in (None, *BUILT_IN)}
    for key in keys_of(plan):
        if not (path := record_path(folder, key)).exists():
            continue
        try:
            content = read_json(path)
        except DamagedFile:
            content = {}
        if not _is_whole(content, key):
            _log.warning("the record %s is damaged; its fit counts as not done", path)
            continue
        records[key] = record = cast(Record, content)
        check_stamp(folder, record.get("settings"), stamps[built_in_of(record)])
    if any("settings" not in record for record in records.values()):
        _check_unstamped(folder, plan)
    return records


def _check_unstamped(folder: Path, plan: Plan) -> None:
    """The first release's records hold no settings, but its floors and targets follow from them."""
    floors = {}
    with suppress(DamagedFile, LookupError, TypeError, AttributeError):
        if (folder / RESULT).exists():
            curves = read_json(folder / RESULT)["estimators"].values()
            floors = {int(p["n"]): float(p["floor"]) for curve in curves for p in curve["points"]}
    if any(not math.isclose(plan.floor(n) or 0, floor) for n, floor in floors.items()):
        raise edited_config(folder, "they have another floor, so another noise, space or outputs")
    if isinstance(plan.problem, SpaceProblem) and target_path(folder, 0).exists():
        with suppress(DamagedFile):
            stored = load_target(target_path(folder, 0))
            drawn = plan.problem.target(plan.settings.seed, 0)
            pairs = (stored.space.a, drawn.space.a), (stored.coefficients, drawn.coefficients)
            if not all(a.shape == b.shape and np.allclose(a, b) for a, b in pairs):
                raise edited_config(folder, "they have other targets, so another seed or space")
