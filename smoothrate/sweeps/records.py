"""A sweep's stored fits: a JSON file for each, and whether they are those of the code given now.

A hash of code misses a changed data file, and changes with much that does not matter. So what
decides is what the code does: stored fits are made again, and the problem draws again. The hash
says how many fits that takes. Fits that do not come out the same are moved aside, never deleted.
"""

import hashlib
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, cast

import numpy as np

from smoothrate import upgrade
from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import check_stamp, stamp
from smoothrate._runkit.identity import identities, identity
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.resumable import Perform
from smoothrate._runkit.seeds import seeded
from smoothrate._runkit.storage import DamagedFile, read_json, write_atomic, write_json
from smoothrate._runkit.workers import Failure
from smoothrate.estimators.factories import BUILT_IN, FROM_TORCH, BuiltIn, Values
from smoothrate.estimators.interface import Factory, Task
from smoothrate.spaces.problems import Problem, _DataSet
from smoothrate.sweeps.fits import Fit, Outcome, Parcel, configured, pack
from smoothrate.sweeps.spec import MIN_SIZE, Draws, Key, Spec

_log = logging.getLogger(__name__)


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


def built_in_factory(record: Record) -> BuiltIn | None:
    name = built_in_of(record)
    return BuiltIn(name, record.get("changes", {})) if name else None


def settings_stamp(spec: Spec, n: int, built_in: str | None) -> Values:
    """All in the config that a fit depends on."""
    options = spec.options_of(built_in) if built_in else spec.options.get(FROM_TORCH, {})
    return stamp(spec.at(n).to_config() | {f"the option {k}": v for k, v in options.items()})


def fits_folder(folder: Path, estimator: str) -> Path:
    name = re.sub(r"[^a-z0-9-]+", "_", estimator.lower())[:40]
    if name != estimator:  # any name must be safe, and distinct, as a folder
        name += "-" + hashlib.sha256(estimator.encode()).hexdigest()[:8]
    return folder / "fits" / name


def _file_name(key: Key) -> str:
    return f"n{key.n}-r{key.repeat}.json"


def target_path(folder: Path, spec: Spec, n: int, repeat: int) -> Path:
    """A longer series of the same target gets a file of its own."""
    stage = spec.at(n)
    suffix = "" if stage is spec.at(0) else f"-truncation{stage.random_targets.truncation:g}"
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
    """One of the estimator's finished fits, whatever the settings."""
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


def read_fits(folder: Path, spec: Spec, estimator: str, place: Path) -> dict[Key, Record]:
    """The whole records in `place`. One made under other settings than these is refused."""
    records, stamp_for = {}, cache(partial(settings_stamp, spec))
    for key in spec.fit_keys():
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


def read_records(folder: Path, spec: Spec) -> dict[Key, Record]:
    records: dict[Key, Record] = {}
    for name in spec.estimators:
        records |= read_fits(folder, spec, name, fits_folder(folder, name))
    upgrade.check_unstamped_fits(folder, records.values(), spec.floor, lambda: spec.at(0).target(0))
    return records


PROBLEM = "problem.json"
_SUPERSEDED = "superseded"
_EQUIVALENTS = "identities.txt"  # hashes of other code that gave the same fits
_ROUNDING, _MAGNIFIED = 1e-6, 1e-4
_REPEATS_TRIED = 8  # at the smallest size, of code that has changed
_RETOUCHED, _TIPPED = 0.01, 0.05  # how far a built-in's fits may move: every one, and one alone
_DOUBTS, _NUDGES, _MOST_NUDGES, _DEVIATIONS = 3, 7, 31, 6.0
_DIVERGED = 1e100  # stands for the risk of such a fit


class Hashes(NamedTuple):
    """Of a user's object, as compiled and as written. It is unchanged if any of them is."""

    current: tuple[str, ...]
    former: tuple[str, ...] = ()  # with our modules in them, as `upgrade` names those

    def meet(self, stored: Iterable[object]) -> bool:
        return not {*self.current, *self.former}.isdisjoint(stored)


def hashes_of(thing: object) -> Hashes:
    """Our own classes and functions count by name alone, so that they are free to move."""
    current = identities(thing, lambda ours: "smoothrate")
    return Hashes(current, identities(thing, upgrade.hashed_module))


@cache
def _built_in_code() -> str:
    """A hash that changes with any release that touches the estimators."""
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("estimators/**/*.py"), package / "networks.py"])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


@dataclass(frozen=True)
class Source:
    """An estimator's factory, ready for a worker, and what its records say of it."""

    factory: Parcel[Factory]
    fingerprint: str
    hashes: Hashes
    built_in: BuiltIn | None = None  # with the user's changes alone

    @classmethod
    def of(cls, name: str, factory: Factory, spec: Spec, resources: Resources) -> "Source":
        ready = configured(factory, spec)
        if not isinstance(factory, BuiltIn):
            return cls(pack(f"estimator {name!r}", ready, resources), "own", hashes_of(factory))
        changed = f" {identity(sorted(factory.changes.items()))}" if factory.changes else ""
        fingerprint = f"built-in {factory.name}{changed}"
        return cls(Parcel(ready), fingerprint, Hashes((_built_in_code(),)), factory)

    @property
    def prefers_cpu(self) -> bool:
        return self.built_in is not None and BUILT_IN[self.built_in.name].prefers_cpu

    @property
    def can_stack(self) -> bool:
        """Our networks under the general trainer can. A user's may hold state that we miss."""
        return self.built_in is not None and cast(BuiltIn, self.factory.open()).is_generally_trained


def _shelved(folder: Path, place: Path) -> list[Path]:
    """What was moved aside from `place`, newest first."""
    found = (folder / _SUPERSEDED / place.name).glob("*")
    return sorted((p for p in found if p.name.isdecimal()), key=lambda p: -int(p.name))


def set_aside(folder: Path, place: Path) -> Path:
    """Move a folder of records in one step, so that an interruption cannot mix old with new."""
    number = max((int(path.name) for path in _shelved(folder, place)), default=0) + 1
    (shelf := folder / _SUPERSEDED / place.name).mkdir(parents=True, exist_ok=True)
    return place.rename(shelf / str(number))


def _log_risk(outcome: Outcome) -> float:
    return math.log(max(outcome.get("risk", _DIVERGED), 1e-300))


def _gap(first: Outcome, second: Outcome) -> float:
    return abs(_log_risk(first) - _log_risk(second))


def is_among(stored: float, risks: list[float], further: Iterable[float]) -> bool:
    """Whether a stored log risk belongs with those that rounding gives today.

    A fit that magnifies rounding may end in a rarer basin, which a few risks miss. So `further`
    ones are drawn, until one of them lies as far out as the stored one.
    """
    mean, deviation = float(np.mean(risks)), float(np.std(risks))
    if abs(stored - mean) <= _DEVIATIONS * deviation:
        return True
    return deviation > _MAGNIFIED and any((risk - mean) / (stored - mean) >= 1 for risk in further)


class _Nudged:
    """An estimator whose labels are off by a rounding error, as they are on another machine."""

    def __init__(self, factory: Parcel[Factory], nudge: int, reseed: bool, task: Task) -> None:
        self._rng = np.random.default_rng(nudge)
        if reseed:  # a GPU draws other random numbers from the same seed
            import torch

            task = replace(task, seed=nudge)
            torch.manual_seed(nudge)
        self._estimator = factory.open()(task)
        self.predict = self._estimator.predict

    def fit(self, x: Floats, y: Floats) -> None:
        self._estimator.fit(x, y * (1 + _ROUNDING * self._rng.standard_normal(y.shape)))


def _as_before(fit: Fit, earlier_device: str | None, device: str) -> Outcome:
    return fit("cpu" if earlier_device == "cpu" else device)


def _cross(records: list[Record]) -> list[Record]:
    """Of records sorted by size: a few of the smallest, one that diverged, one of each size."""
    smallest = [record for record in records if record["n"] == records[0]["n"]]
    by_size = {record["n"]: record for record in reversed(records)}
    diverged = [record for record in records if "risk" not in record]
    chosen = [*smallest[:_REPEATS_TRIED], *diverged[:1], *reversed(by_size.values())]
    return list({key_of(record): record for record in chosen}.values())


@dataclass(frozen=True, kw_only=True)
class StoredFits:
    """Those that a sweep's folder has under one estimator's name."""

    folder: Path
    spec: Spec
    name: str
    source: Source
    fit: Callable[[Key], Fit]

    @property
    def _place(self) -> Path:
        return fits_folder(self.folder, self.name)

    def _finished(self, place: Path) -> list[Record]:
        records = sorted(read_fits(self.folder, self.spec, self.name, place).items())
        return [record for _, record in records if is_finished(record)]

    def _has_same_code(self, place: Path, records: list[Record]) -> bool | None:
        """None if the hashes cannot tell: a built-in of another release, or none were stored."""
        given, first = self.source.built_in, records[0]
        if (given or built_in_of(first)) and first["fingerprint"] != self.source.fingerprint:
            return False
        known = {record.get(key) for record in records for key in ("identity", "written")} - {None}
        with suppress(OSError):
            known.update((place / _EQUIVALENTS).read_text(errors="replace").split())
        if self.source.hashes.meet(known):
            return True
        return False if known and not given else None

    def seem_changed(self) -> bool:
        """By the hashes alone, for an estimate."""
        records = self._finished(self._place)
        return bool(records) and self._has_same_code(self._place, records) is False

    def _again(self, perform: Perform, record: Record, fit: Fit | None = None) -> Any:
        return perform(partial(_as_before, fit or self.fit(key_of(record)), record.get("device")))

    def _repeats(self, perform: Perform, record: Record) -> bool:
        again = self._again(perform, record)
        return not isinstance(again, Failure) and _gap(record, again) < _ROUNDING

    def smallest_repeats(self, perform: Perform) -> bool:
        """Whether the smallest fit has a risk, which comes out again."""
        records = [record for record in self._finished(self._place) if "risk" in record]
        return bool(records) and self._repeats(perform, records[0])

    def _is_within_scatter(self, perform: Perform, record: Record, again: Outcome) -> bool:
        """Whether rounding, or randomness that no seed reaches, moves the fit this far."""
        fit, reseed = self.fit(key_of(record)), again.get("device") != record.get("device")

        def nudged(nudges: range) -> Iterator[float]:
            for nudge in nudges:
                factory = Parcel[Factory](partial(_Nudged, fit.factory, nudge, reseed))
                outcome = self._again(perform, record, replace(fit, factory=factory))
                if not isinstance(outcome, Failure):
                    yield _log_risk(outcome)

        risks = [_log_risk(again), *nudged(range(_NUDGES))]
        return is_among(_log_risk(record), risks, nudged(range(_NUDGES, _MOST_NUDGES)))

    def _come_out_again(self, perform: Perform, records: list[Record]) -> bool:
        """Of code that is not known to have changed, allowing for another machine.

        A built-in of another release is the same unless its design is: it may be retouched, and
        rounding may tip one of its choices.
        """
        usual, limit = (_RETOUCHED, _TIPPED) if self.source.built_in else (_ROUNDING, _ROUNDING)
        doubts = 0
        for record in records:
            if isinstance(again := self._again(perform, record), Failure):
                raise InputError(
                    f"{self.name} now fails on a fit that {self.folder} holds ({again.reason}); "
                    f"mend that, or give --refit {self.name}"
                )
            if (gap := _gap(record, again)) < limit:
                limit = limit if gap < usual else usual
            elif not self._is_within_scatter(perform, record, again):
                return False
            elif (doubts := doubts + 1) == _DOUBTS:
                break
        return True

    def _are_its_own(self, perform: Perform, place: Path) -> bool:
        if not (records := self._finished(place)):
            return place == self._place
        if same_code := self._has_same_code(place, records):  # a user's may still read a file
            return bool(self.source.built_in) or self._come_out_again(perform, records[:1])
        if same_code is None:
            are_own = self._come_out_again(perform, _cross(records))
        else:
            is_users = not (self.source.built_in or built_in_of(records[0]))
            are_own = is_users and all(self._repeats(perform, each) for each in _cross(records))
        if are_own:
            listed = (place / _EQUIVALENTS).read_bytes() if (place / _EQUIVALENTS).exists() else b""
            added = "".join(f"{each}\n" for each in self.source.hashes.current)
            write_atomic(place / _EQUIVALENTS, listed + added.encode())
        return are_own

    def keep_only_its_own(self, perform: Perform, refit: bool) -> None:
        """Move the fits of another estimator aside, and bring back any that are this one's."""
        place = self._place
        if not refit and self._are_its_own(perform, place):
            return
        shelved = [] if refit else _shelved(self.folder, place)
        if place.exists():
            cause = "as asked" if refit else "since it has changed"
            kept = set_aside(self.folder, place)
            _log.warning(
                "note: fitting %s again, %s; its old fits are in %s", self.name, cause, kept
            )
        for earlier in shelved:
            if self._are_its_own(perform, earlier):
                earlier.rename(place)
                _log.warning("note: the fits of %s in %s are back in use", self.name, earlier)
                return


class ProblemMarks(NamedTuple):
    """What a folder keeps of a user's problem, to know it again."""

    hashes: Hashes
    draws: str | list[float] | None  # a data set's hash, a sample's moments, or None if they vary


def _moments(values: Floats) -> list[float]:
    """The mean, the deviation and two projections. Rounding barely moves them; a change does."""
    values = np.nan_to_num(np.ravel(values))
    centred, places = values - values.mean(), np.arange(values.size, dtype=float)
    projections = [centred @ np.cos(k * places**1.5) / values.size**0.5 for k in (1, 2)]
    return [float(number) for number in (values.mean(), values.std(), *projections)]


def _are_alike(first: Any, second: Any) -> bool:
    if isinstance(first, str) or isinstance(second, str) or len(first) != len(second):
        return bool(first == second)
    one, other = np.reshape([first, second], (2, -1, 4))
    return bool((abs(one - other) <= _ROUNDING * (10 * one[:, 1:2] + abs(one[:, :1]))).all())


def marks_of(problem: Problem, asked: Draws) -> ProblemMarks:
    """Drawing also refuses a problem that gives NaN or a wrong shape."""
    sampler, outputs = problem.sampler, asked.outputs
    if isinstance(sampler, _DataSet):  # by its numbers alone, whatever its columns are called
        rows = sampler.pool, sampler.held_out
        return ProblemMarks(hashes_of(_DataSet(*rows)), identity(rows))

    def drawn() -> list[float]:
        with seeded(0):
            sizes = MIN_SIZE + 1, math.ceil(asked.test_points / outputs)
            arrays = [array for n in sizes for array in sampler.sample(n, outputs, 0.0, 0)]
        return [number for array in arrays for number in _moments(array)]

    draws = drawn()
    return ProblemMarks(hashes_of(sampler), draws if _are_alike(draws, drawn()) else None)


def is_stored_problem(folder: Path, marks: ProblemMarks, records: Iterable[Record]) -> bool | None:
    """None if only a stored fit can tell: there are no draws to compare, and the hashes differ."""
    known = {record.get("problem") for record in records}
    with suppress(InputError, KeyError, TypeError, ValueError):  # a damaged file tells nothing
        stored = read_json(folder / PROBLEM)
        if stored["draws"] is not None and marks.draws is not None:
            return _are_alike(stored["draws"], marks.draws)
        if marks.hashes.meet(stored["identities"]):
            return True
    return all(marks.hashes.meet([each]) for each in known) or None
