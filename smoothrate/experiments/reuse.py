"""Whether a folder's fits are those of the estimator and the problem that are given now.

A hash of code misses a changed data file, and changes with much that does not matter. So what
decides is what the code does: stored fits are made again, and the problem draws again. The hash
says how many fits that takes. Fits that do not come out the same are moved aside, never deleted.
"""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.identity import identity, written_identity
from smoothrate._runkit.jobs import Failure
from smoothrate._runkit.resumable import Perform
from smoothrate._runkit.seeds import seeded
from smoothrate._runkit.storage import read_json, write_atomic
from smoothrate.estimators.task import Factory, Task
from smoothrate.experiments.fitting import Fit
from smoothrate.experiments.plan import MIN_SIZE, Plan
from smoothrate.experiments.records import (
    Key,
    Outcome,
    Record,
    built_in_of,
    fits_folder,
    is_finished,
    key_of,
    read_fits,
)
from smoothrate.experiments.sources import Parcel, Source
from smoothrate.functions.problem import Problem, _DataSet
from smoothrate.functions.spaces import Floats

_log = logging.getLogger(__name__)

PROBLEM = "problem.json"
_SUPERSEDED = "superseded"
_EQUIVALENTS = "identities.txt"  # hashes of other code that gave the same fits
_ROUNDING = 1e-6
_REPEATS_TRIED = 8  # at the smallest size, of code that has changed
_RETOUCHED, _TIPPED = 0.01, 0.05  # how far a built-in's fits may move: every one, and one alone
_DOUBTS, _NUDGES, _DEVIATIONS = 3, 7, 6.0
_DIVERGED = 1e100  # stands for the risk of such a fit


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
    plan: Plan
    name: str
    source: Source
    fit: Callable[[Key], Fit]

    @property
    def _place(self) -> Path:
        return fits_folder(self.folder, self.name)

    def _finished(self, place: Path) -> list[Record]:
        records = sorted(read_fits(self.folder, self.plan, self.name, place).items())
        return [record for _, record in records if is_finished(record)]

    def _has_same_code(self, place: Path, records: list[Record]) -> bool | None:
        """None if the hashes cannot tell: a built-in of another release, or none were stored."""
        given = self.source.built_in
        if (given or built_in_of(records[0])) and records[0][
            "fingerprint"
        ] != self.source.fingerprint:
            return False
        known = {record.get(key) for record in records for key in ("identity", "written")} - {None}
        with suppress(OSError):
            known.update((place / _EQUIVALENTS).read_text(errors="replace").split())
        if known.intersection(self.source.identities):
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
        outcomes = [again]
        for nudge in range(_NUDGES):
            nudged = Parcel[Factory](partial(_Nudged, fit.factory, nudge, reseed))
            outcomes.append(self._again(perform, record, replace(fit, factory=nudged)))
        risks = [_log_risk(outcome) for outcome in outcomes if not isinstance(outcome, Failure)]
        return bool(abs(_log_risk(record) - np.mean(risks)) <= _DEVIATIONS * np.std(risks))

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
            added = "".join(f"{each}\n" for each in self.source.identities)
            write_atomic(place / _EQUIVALENTS, listed + added.encode())
        return are_own

    def keep_only_its_own(self, perform: Perform, refit: bool) -> None:
        """Move the fits of another estimator aside, and bring back any that are this one's."""
        place = self._place
        if not refit and self._are_its_own(perform, place):
            return
        shelved = [] if refit else _shelved(self.folder, place)
        if place.exists():
            cause, kept = (
                "as asked" if refit else "since it has changed",
                set_aside(self.folder, place),
            )
            _log.warning(
                "note: fitting %s again, %s; its old fits are in %s", self.name, cause, kept
            )
        for earlier in shelved:
            if self._are_its_own(perform, earlier):
                earlier.rename(place)
                _log.warning("note: the fits of %s in %s are back in use", self.name, earlier)
                return


class ProblemMarks(TypedDict):
    """What a folder keeps of a user's problem, to know it again."""

    identities: list[str]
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


def marks_of(problem: Problem, plan: Plan) -> ProblemMarks:
    """Drawing also refuses a problem that gives NaN or a wrong shape."""
    sampler, outputs = problem.sampler, plan.settings.outputs
    if isinstance(sampler, _DataSet):  # by its numbers alone, whatever its columns are called
        rows = sampler.pool, sampler.held_out
        return {"identities": [identity(_DataSet(*rows))], "draws": identity(rows)}
    identities = [identity(sampler), written_identity(sampler)]

    def drawn() -> list[float]:
        with seeded(0):
            sizes = MIN_SIZE + 1, math.ceil(plan.test_points / outputs)
            arrays = [array for n in sizes for array in sampler.sample(n, outputs, 0.0, 0)]
        return [number for array in arrays for number in _moments(array)]

    draws = drawn()
    return {"identities": identities, "draws": draws if _are_alike(draws, drawn()) else None}


def is_stored_problem(folder: Path, marks: ProblemMarks, records: Iterable[Record]) -> bool | None:
    """None if only a stored fit can tell: there are no draws to compare, and the hashes differ."""
    known = {record.get("problem") for record in records}
    with suppress(InputError, KeyError, TypeError, ValueError):  # a damaged file tells nothing
        stored = cast(ProblemMarks, read_json(folder / PROBLEM))
        if stored["draws"] is not None and marks["draws"] is not None:
            return _are_alike(stored["draws"], marks["draws"])
        if set(stored["identities"]) & set(marks["identities"]):
            return True
    return known <= set(marks["identities"]) or None
