"""A sweep's folder as resumable jobs: which fits it still lacks, and how each is stored."""

import logging
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.jobs import Failure, Resources
from smoothrate._runkit.resumable import Job, JobFolder, Perform
from smoothrate._runkit.storage import DamagedFile, write_json
from smoothrate.estimators.catalogue import BUILT_IN, BuiltIn
from smoothrate.experiments.constants import Values
from smoothrate.experiments.fitting import Fit
from smoothrate.experiments.plan import Plan, plan_for
from smoothrate.experiments.records import (
    Key,
    Outcome,
    Record,
    any_finished,
    built_in_of,
    is_finished,
    keys_of,
    read_records,
    settings_stamp,
    target_path,
    write_record,
)
from smoothrate.experiments.reuse import (
    PROBLEM,
    ProblemMarks,
    StoredFits,
    is_stored_problem,
    marks_of,
)
from smoothrate.experiments.sources import Parcel, Source, Travel, find_source, pack
from smoothrate.functions.problem import Problem, Sampler, UsersProblem
from smoothrate.functions.space_problem import SpaceProblem, TargetSampler
from smoothrate.functions.spaces import Space
from smoothrate.functions.target_file import load_target
from smoothrate.functions.targets import Target

_log = logging.getLogger(__name__)
PATIENCE = 120.0  # seconds after which a fit that has not ended is named
_LOST = object()  # the code of a user's estimator that was not given again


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


def drawn_target(plan: Plan, n: int, repeat: int) -> Target:
    return cast(SpaceProblem, plan.at(n).problem).target(plan.settings.seed, repeat)


def sampler_of(plan: Plan, target: Target) -> Parcel[Sampler]:
    return Parcel(TargetSampler.of(target, plan.settings.inputs))


class Sweep(JobFolder):
    """`values` are the settings, and `factories` says what the estimators' names stand for.

    `sources` are the estimators to fit. The plan also has the folder's others, for the report.
    """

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
        has_fits = partial(any_finished, folder)
        self._planned = partial(plan_for, folder, values, described, built_ins, has_fits)
        self.folder, self.plan, self.refit = folder, self._planned(), refit
        travel = Travel(resources.in_process, remote=resources.scheduler is not None)
        listed = values.get("estimators")
        self.sources = {
            name: find_source(name, given, self.plan.constants, travel)
            for name in (self.plan.settings.estimators if listed is None else map(str, listed))
            if (given := factories.get(name, self._meant_by(name, listed is not None))) is not _LOST
        }
        for name, source in self.sources.items():
            _check_needs(name, source, self.plan)
        self._users_sampler: Parcel[Sampler] | None = None
        self._marks: ProblemMarks | None = None
        if isinstance(problem, Problem):
            self._marks = marks_of(problem, self.plan)
            self._users_sampler = pack("the problem", problem.sampler, travel)
        elif not isinstance(self.plan.problem, SpaceProblem):
            raise InputError("this sweep is of your own problem; pass that to measure_rate again")
        elif resources.timeout:  # compile the sampler now, so that no fit's time goes on that
            self.sampler(0, 0).open().sample(1, 1, 0.0, 0)

    def _meant_by(self, name: str, is_listed: bool) -> Any:
        """A name that came without a factory. If it is only a label, its stored fits explain it."""
        record = None if is_listed and name in BUILT_IN else any_finished(self.folder, name)
        if record is None or ":" in name:
            return name
        built_in = built_in_of(record)
        return BuiltIn(built_in, record.get("changes", {})) if built_in else _LOST

    def checked_config(self) -> Values:
        config = self._planned().to_config()
        read_records(self.folder, self.plan)  # refuses an edited config
        return config

    def _keys(self) -> list[Key]:
        return [key for key in keys_of(self.plan) if key.estimator in self.sources]

    def job_count(self) -> int:
        return len(self._keys())

    def _finished(self) -> dict[Key, Record]:
        records = read_records(self.folder, self.plan)
        return {key: record for key, record in records.items() if is_finished(record)}

    def _stored_fits(self) -> list[StoredFits]:
        def fit(key: Key) -> Fit:
            return self.fit(key, self._stored_sampler(key))

        return [
            StoredFits(folder=self.folder, plan=self.plan, name=name, source=source, fit=fit)
            for name, source in self.sources.items()
        ]

    def expected_jobs(self) -> list[Key]:
        """As far as can be told without making any fit."""
        again = {*self.refit, *(fits.name for fits in self._stored_fits() if fits.seem_changed())}
        finished = self._finished()
        return [key for key in self._keys() if key not in finished or key.estimator in again]

    def review(self, perform: Perform) -> None:
        finished, stored = self._finished(), self._stored_fits()
        if self._marks is not None and finished:
            is_same = is_stored_problem(self.folder, self._marks, finished.values())
            if is_same is None:
                is_same = any(fits.smallest_repeats(perform) for fits in stored)
            if not is_same:
                raise InputError(
                    f"{self.folder} holds fits of another target, input law or data set; "
                    "give another out"
                )
        growing = {key.estimator for key in self._keys() if key not in finished}
        for fits in stored:
            refit = fits.name in self.refit
            # A finished curve of a built-in stands, whichever release made it.
            if refit or fits.name in growing or not fits.source.built_in or fits.seem_changed():
                fits.keep_only_its_own(perform, refit)

    def sampler(self, n: int, repeat: int) -> Parcel[Sampler]:
        """From its seed. Nothing is written."""
        return self._users_sampler or sampler_of(self.plan, drawn_target(self.plan, n, repeat))

    def _stored_sampler(self, key: Key) -> Parcel[Sampler]:
        if self._users_sampler is not None:
            return self._users_sampler
        path = target_path(self.folder, self.plan, key.n, key.repeat)
        if path.exists():
            try:
                return sampler_of(self.plan, load_target(path))
            except DamagedFile:
                _log.warning("the target %s is damaged; drawing it again from its seed", path)
        path.parent.mkdir(exist_ok=True)
        (target := drawn_target(self.plan, key.n, key.repeat)).save(path)
        return sampler_of(self.plan, target)

    def fit(self, key: Key, sampler: Parcel[Sampler]) -> Fit:
        factory = self.sources[key.estimator].factory
        return Fit(plan=self.plan, factory=factory, sampler=sampler, n=key.n, repeat=key.repeat)

    def prepare_jobs(self) -> list[Job]:
        for caution in self.plan.cautions():
            _log.warning("note: %s", caution)
        finished = self._finished()
        if self._marks is not None and not (finished and (self.folder / PROBLEM).exists()):
            write_json(self.folder / PROBLEM, dict(self._marks))
        pending = [key for key in self._keys() if key not in finished]
        paths = {key: target_path(self.folder, self.plan, key.n, key.repeat) for key in pending}
        firsts = {path: key for key, path in paths.items()}
        samplers = {path: self._stored_sampler(key) for path, key in firsts.items()}
        coordinates = (2 * self.plan.problem.radius + 1) * self.plan.problem.channels
        return [
            Job(
                name="{} at n = {:,}, repeat {}".format(*key),
                work=self.fit(key, samplers[paths[key]]),
                store=partial(self._store, key),
                cost=(key.n * self.plan.settings.outputs) ** 0.7 * (1 + coordinates / 100),
                prefers_cpu=self.sources[key.estimator].prefers_cpu,
            )
            for key in pending
        ]

    def _store(self, key: Key, outcome: Outcome | Failure, seconds: float) -> str | None:
        if isinstance(outcome, Failure):
            outcome = {"status": "crashed", "reason": outcome.reason}
        source = self.sources[key.estimator]
        built_in = source.built_in
        origin = {
            "fingerprint": source.fingerprint,
            **dict(zip(("identity", "written"), source.identities, strict=False)),
            "problem": self._marks["identities"][0] if self._marks else None,
            "changes": built_in.changes if built_in else None,
            "settings": settings_stamp(self.plan, key.n, built_in.name if built_in else None),
        }
        known = {name: value for name, value in origin.items() if value}
        record = {**key._asdict(), **outcome, "wall_seconds": seconds, **known}
        write_record(self.folder, cast(Record, record))
        return outcome.get("reason")
