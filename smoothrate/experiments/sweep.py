"""A sweep's folder as resumable jobs: which fits it still lacks, and how each is stored."""

import inspect
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.identity import identity
from smoothrate._runkit.jobs import Failure, Resources
from smoothrate._runkit.resumable import Job, JobFolder
from smoothrate._runkit.storage import DamagedFile, read_json, write_json
from smoothrate.estimators.catalogue import BUILT_IN, BuiltIn
from smoothrate.experiments.constants import Values
from smoothrate.experiments.fitting import Fit
from smoothrate.experiments.plan import MIN_SIZE, Plan, plan_for
from smoothrate.experiments.records import (
    Key,
    Outcome,
    Record,
    keys_of,
    read_records,
    record_path,
    settings_stamp,
    target_path,
    write_record,
)
from smoothrate.experiments.sources import Parcel, Source, Travel, find_source, pack
from smoothrate.functions.problem import Problem, Sampler, UsersProblem
from smoothrate.functions.space_problem import SpaceProblem, TargetSampler
from smoothrate.functions.spaces import Space
from smoothrate.functions.target_file import load_target
from smoothrate.functions.targets import Target

_log = logging.getLogger(__name__)
PATIENCE = 120.0  # seconds after which a fit that has not ended is named
_ADOPTED = "adopted.json"  # the identities that were first seen with fits that stored none


def check_refit(refit: Collection[str], estimators: Collection[str]) -> None:
    if unknown := [name for name in refit if name not in estimators]:
        raise InputError(f"cannot refit {unknown[0]!r}; choose from {', '.join(estimators)}")


def _check_needs(name: str, source: Source, plan: Plan) -> None:
    known = {
        "a_dagger": plan.problem.a_dagger,
        "noise": plan.noise,
        "basis": isinstance(plan.problem, SpaceProblem),
    }
    needs = BUILT_IN[source.built_in.name].needs if source.built_in else ()
    if missing := [need for need in needs if not known[need]]:
        raise InputError(
            f"{name} must be told the {missing[0]}, which this problem lacks; "
            "use transformer-trained, splines or your own estimator"
        )


class Sweep(JobFolder):
    """`values` are the settings, and `factories` says what the estimators' names stand for."""

    def __init__(
        self,
        folder: Path,
        values: Values,
        resources: Resources,
        problem: Space | Problem | None = None,
        factories: Mapping[str, Any] | None = None,
        refit: Collection[str] = (),
    ) -> None:
        factories = factories or {}
        named = (item.name if isinstance(item, BuiltIn) else item for item in factories.values())
        built_ins = tuple(name for name in named if isinstance(name, str) and name in BUILT_IN)
        described = UsersProblem(problem.facts) if isinstance(problem, Problem) else problem
        self._planned = partial(plan_for, folder, values, described, built_ins)
        self.folder, self.plan, self.refit = folder, self._planned(), refit
        travel = Travel(resources.in_process, remote=resources.scheduler is not None)
        self.sources = {
            name: find_source(name, factories.get(name, name), self.plan.constants, travel)
            for name in self.plan.settings.estimators
        }
        for name, source in self.sources.items():
            _check_needs(name, source, self.plan)
        self._users_sampler: Parcel[Sampler] | None = None
        self._problem_identity: str | None = None
        if isinstance(problem, Problem):
            self._adopt_problem(problem, travel)
        elif not isinstance(self.plan.problem, SpaceProblem):
            raise InputError("this sweep is of your own problem; pass that to measure_rate again")
        elif resources.timeout:  # compile the sampler now, so that no fit's time goes on that
            self.sampler(0).open().sample(1, 1, 0.0, 0)

    def _adopt_problem(self, problem: Problem, travel: Travel) -> None:
        self._problem_identity, settings = identity(problem.sampler), self.plan.settings
        for n in (MIN_SIZE + 1, min(settings.sizes[-1], self.plan.test_points)):
            problem.sampler.sample(n, settings.outputs, 0.0, 0)  # refuses NaN and a wrong shape
        homes = [inspect.getmodule(part) for part in problem.code]
        self._users_sampler = pack("the problem", problem.sampler, travel, homes)

    def checked_config(self) -> Values:
        config = self._planned().to_config()
        records = read_records(self.folder, self.plan).values()
        if any(record.get("problem") != self._problem_identity for record in records):
            raise InputError(
                f"{self.folder} holds fits of another target, input law or data set; "
                "give another out"
            )
        return config

    def job_count(self) -> int:
        return len(keys_of(self.plan))

    def _adopted(self) -> dict[str, Any]:
        with suppress(InputError):
            return read_json(self.folder / _ADOPTED)["identities"]
        return {}

    def _current_records(self) -> dict[Key, Record]:
        """Those of the estimators as they are now. A failed fit counts, unless it timed out."""
        adopted, current = self._adopted(), {}
        for key, record in read_records(self.folder, self.plan).items():
            source = self.sources[key.estimator]
            known = record.get("identity", adopted.get(key.estimator, source.identity))
            same = record["fingerprint"] == source.fingerprint and source.identity in (known, None)
            if same and key.estimator not in self.refit and not record.get("retry"):
                current[key] = record
        return current

    def pending(self) -> list[Key]:
        current = self._current_records()
        return [key for key in keys_of(self.plan) if key not in current]

    def sampler(self, repeat: int, target: Target | None = None) -> Parcel[Sampler]:
        if self._users_sampler is not None:
            return self._users_sampler
        target = target or self._drawn_target(repeat)
        return Parcel(TargetSampler.of(target, self.plan.settings.inputs))

    def _drawn_target(self, repeat: int) -> Target:
        return cast(SpaceProblem, self.plan.problem).target(self.plan.settings.seed, repeat)

    def _stored_target(self, repeat: int) -> Target | None:
        if self._users_sampler is not None:
            return None
        path = target_path(self.folder, repeat)
        if path.exists():
            try:
                return load_target(path)
            except DamagedFile:
                _log.warning("the target %s is damaged; drawing it again from its seed", path)
        path.parent.mkdir(exist_ok=True)
        (target := self._drawn_target(repeat)).save(path)
        return target

    def fit(self, key: Key, sampler: Parcel[Sampler]) -> Fit:
        factory = self.sources[key.estimator].factory
        return Fit(plan=self.plan, factory=factory, sampler=sampler, n=key.n, repeat=key.repeat)

    def _adopt_older_fits(self, current: dict[Key, Record]) -> None:
        """So that from now on a change to these estimators is noticed."""
        adopted = self._adopted()
        older = {key.estimator for key, record in current.items() if "identity" not in record}
        new = {name: self.sources[name].identity for name in sorted(older - adopted.keys())}
        if new := {name: value for name, value in new.items() if value is not None}:
            _log.warning(
                "note: an earlier release stored the fits of %s, and noted only their file; "
                "if a model or its settings have changed since, give --refit",
                ", ".join(new),
            )
            write_json(self.folder / _ADOPTED, {"identities": adopted | new})

    def prepare_jobs(self) -> list[Job]:
        for caution in self.plan.cautions():
            _log.warning("note: %s", caution)
        current = self._current_records()
        self._adopt_older_fits(current)
        pending = [key for key in keys_of(self.plan) if key not in current]
        outdated = [key for key in pending if record_path(self.folder, key).exists()]
        for name in dict.fromkeys(key.estimator for key in outdated):
            _log.warning("note: fitting %s again", name)
        for key in outdated:  # now, so that an interruption cannot mix old fits with new
            record_path(self.folder, key).unlink()
        repeats = sorted({key.repeat for key in pending})
        samplers = {repeat: self.sampler(repeat, self._stored_target(repeat)) for repeat in repeats}
        coordinates = (2 * self.plan.problem.radius + 1) * self.plan.problem.channels
        return [
            Job(
                name="{} at n = {:,}, repeat {}".format(*key),
                work=self.fit(key, samplers[key.repeat]),
                store=partial(self._store, key),
                cost=(key.n * self.plan.settings.outputs) ** 0.7 * (1 + coordinates / 100),
                prefers_cpu=self.sources[key.estimator].prefers_cpu,
            )
            for key in pending
        ]

    def _store(self, key: Key, outcome: Outcome | Failure, seconds: float) -> str | None:
        if isinstance(outcome, Failure):
            outcome = {"status": "crashed", "reason": outcome.reason, "retry": outcome.retry}
        source = self.sources[key.estimator]
        built_in = source.built_in
        origin = {
            "fingerprint": source.fingerprint,
            "identity": source.identity,
            "problem": self._problem_identity,
            "changes": built_in.changes if built_in else None,
            "settings": settings_stamp(self.plan, built_in.name if built_in else None),
        }
        known = {name: value for name, value in origin.items() if value}
        record = {**key._asdict(), **outcome, "wall_seconds": seconds, **known}
        write_record(self.folder, cast(Record, record))
        return outcome.get("reason")
