"""A folder of jobs as one experiment, and a sweep as such a folder: what it lacks, and its cost."""

import logging
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.dry_run import Forecast, Prober, describe, probing
from smoothrate._runkit.folder import differences, stored_config
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.resumable import Job, JobFolder, Perform, completed
from smoothrate._runkit.storage import DamagedFile, write_json
from smoothrate._runkit.workers import Failure
from smoothrate.estimators.factories import BUILT_IN, BuiltIn, TorchFactory, Values
from smoothrate.estimators.interface import Factory, check_numbers
from smoothrate.spaces.problems import Problem, Sampler, _DataSet
from smoothrate.spaces.smoothness import Space
from smoothrate.spaces.target_file import load_target
from smoothrate.spaces.targets import sample_data
from smoothrate.sweeps.analysis import Curves
from smoothrate.sweeps.fits import (
    Fit,
    Outcome,
    Parcel,
    find_factory,
    fit_together,
    options_name,
    pack,
    sampler_of,
)
from smoothrate.sweeps.records import (
    PROBLEM,
    ProblemMarks,
    Record,
    Source,
    StoredFits,
    any_finished,
    built_in_factory,
    is_finished,
    is_stored_problem,
    marks_of,
    read_records,
    settings_stamp,
    target_path,
    write_record,
)
from smoothrate.sweeps.report import summary, write_report
from smoothrate.sweeps.settings import KIND
from smoothrate.sweeps.spec import Draws, Key, Spec, spec_for

_log = logging.getLogger(__name__)
PATIENCE = 120.0  # seconds after which a fit that has not ended is named
LIBRARY_BYTES = 500 * 2**20  # in each worker
LARGEST_STACK, _STACKED_INPUTS = 32, 2**26  # fits, and numbers in their samples together
_REPORT_SECONDS = 2.5  # of each folder


class Experiment(JobFolder):
    """What the command runs: a sweep, a preset's sweeps, or the approximation experiment.

    Making one resolves its settings against the folder, and writes nothing.
    """

    noun = "fits"
    parts: Sequence["Experiment"] = ()  # in folders below this one

    def __init__(self, folder: Path) -> None:
        self.folder, self._found = folder, stored_config(folder, KIND)

    @abstractmethod
    def config(self) -> Values: ...

    @abstractmethod
    def records(self) -> Mapping[Any, Any]:
        """Of the jobs that are done. One that was made under other settings is refused."""

    @abstractmethod
    def forecasts(self, prober: Prober) -> list[Forecast]: ...

    @abstractmethod
    def write_report(self) -> str:
        """Returns the closing table."""

    @abstractmethod
    def has_results(self) -> bool:
        """Whether any job that was asked for has succeeded."""

    def checked_config(self) -> Values:
        config, stored = self.config(), stored_config(self.folder, KIND)
        if stored != self._found and any(differences(config, stored or {})):
            raise InputError(f"another process has just changed {self.folder}; run this again")
        self.records()
        return config

    def run(self, resources: Resources, *, progress: bool = True, reported: bool = True) -> str:
        folders = [self, *self.parts]
        with completed(folders, resources, self.noun, shown=progress, patience=PATIENCE):
            return self.write_report() if reported else ""

    def dry_run(self, resources: Resources) -> str:
        for each in (self, *self.parts):
            each.checked_config()
        with probing(resources) as prober:
            forecasts = self.forecasts(prober)
        workers = 1 if resources.scheduler else resources.local_workers
        # This process has loaded as much as a worker has.
        overhead = 1.5 * prober.overhead + _REPORT_SECONDS * (1 + len(self.parts))
        return describe(forecasts, workers, overhead)


def check_refit(refit: Collection[str], estimators: Collection[str]) -> None:
    if unknown := [name for name in refit if name not in estimators]:
        raise InputError(f"cannot refit {unknown[0]!r}; choose from {', '.join(estimators)}")


def _check_suited(name: str, factory: Factory, draws: Draws, sampler: Sampler | None) -> None:
    """Refuse, before any fit, an estimator of ours that every fit would fail with."""
    known = {"a_dagger": draws.problem.a_dagger, "noise": draws.noise, "basis": sampler is None}
    needs = BUILT_IN[factory.name].needs if isinstance(factory, BuiltIn) else ()
    if missing := [need for need in needs if not known[need]]:
        raise InputError(
            f"{name} must be told the {missing[0]}, which this problem lacks; "
            "use transformer-trained, splines or your own estimator"
        )
    if isinstance(factory, BuiltIn | TorchFactory) and isinstance(sampler, _DataSet):
        try:
            for x, _ in (sampler.pool, sampler.held_out):
                check_numbers(x, getattr(sampler, "columns", None))
        except InputError as error:
            raise InputError(f"{name} cannot read this data set: {error}") from None


class Sweep(Experiment):
    """`named` says what the estimators' names stand for, where they are not ours.

    `sources` are the estimators to fit. The spec also has the folder's others, for the report.
    """

    def __init__(
        self,
        folder: Path,
        request: Values,
        resources: Resources,
        problem: Space | Problem | None = None,
        named: Mapping[str, Any] | None = None,
        refit: Collection[str] = (),
    ) -> None:
        super().__init__(folder)
        given = problem.facts if isinstance(problem, Problem) else problem
        spec = spec_for(folder, request, given, partial(any_finished, folder))
        factories = self._factories(spec, request.get("estimators"), named or {})
        self.spec = spec.with_options_of(filter(None, map(options_name, factories.values())))
        self.refit, self.resources = refit, resources
        self.sources = {
            name: Source.of(name, factory, self.spec, resources)
            for name, factory in factories.items()
        }
        self.users_sampler: Parcel[Sampler] | None = None
        self._marks: ProblemMarks | None = None
        sampler = problem.sampler if isinstance(problem, Problem) else None
        if sampler is not None:
            self.users_sampler = pack("the problem", sampler, resources)
        else:
            targets = spec.draws.random_targets  # the config of a user's problem has none
            if resources.timeout:  # compile the sampler now, so that no fit's time goes on that
                sample_data(targets.target(0, 0), 1)
        for name, factory in factories.items():
            _check_suited(name, factory, spec.draws, sampler)
        if isinstance(problem, Problem):
            self._marks = marks_of(problem, spec.draws)

    def _factories(self, spec: Spec, listed: Any, named: Mapping[str, Any]) -> dict[str, Factory]:
        """A bare label means what its stored fits say. A user's code that is not given is left."""
        factories = {}
        for name in spec.estimators if listed is None else map(str, listed):
            is_explicit = name in named or ":" in name or (listed is not None and name in BUILT_IN)
            if is_explicit or (record := any_finished(self.folder, name)) is None:
                factories[name] = find_factory(name, named.get(name, name))
            elif built_in := built_in_factory(record):
                factories[name] = built_in
        return factories

    def config(self) -> Values:
        return self.spec.to_config()

    def records(self) -> dict[Key, Record]:
        return read_records(self.folder, self.spec)

    def _keys(self) -> list[Key]:
        return [key for key in self.spec.fit_keys() if key.estimator in self.sources]

    def job_count(self) -> int:
        return len(self._keys())

    def _finished(self) -> dict[Key, Record]:
        return {key: record for key, record in self.records().items() if is_finished(record)}

    def _stored_fits(self) -> list[StoredFits]:
        def fit(key: Key) -> Fit:
            return self._fit(key, self._stored_sampler(key))

        return [
            StoredFits(folder=self.folder, spec=self.spec, name=name, source=source, fit=fit)
            for name, source in self.sources.items()
        ]

    def _check_problem(self, perform: Perform, finished: dict[Key, Record]) -> None:
        """Refuse another problem of the user's than the stored one. A new one is noted."""
        if self._marks is not None and finished:
            is_same = is_stored_problem(self.folder, self._marks, finished.values())
            if is_same is None:
                is_same = any(fits.smallest_repeats(perform) for fits in self._stored_fits())
            if not is_same:
                raise InputError(
                    f"{self.folder} holds fits of another target, input law or data set; "
                    "give another out"
                )
        if self._marks is not None and not (finished and (self.folder / PROBLEM).exists()):
            kept = {"identities": self._marks.hashes.current, "draws": self._marks.draws}
            write_json(self.folder / PROBLEM, kept)

    def review(self, perform: Perform) -> None:
        self._check_problem(perform, finished := self._finished())
        growing = {key.estimator for key in self._keys() if key not in finished}
        for fits in self._stored_fits():
            refit = fits.name in self.refit
            # A finished curve of a built-in stands, whichever release made it.
            if refit or fits.name in growing or not fits.source.built_in or fits.seem_changed():
                fits.keep_only_its_own(perform, refit)

    def _stored_sampler(self, key: Key) -> Parcel[Sampler]:
        if self.users_sampler is not None:
            return self.users_sampler
        draws, path = self.spec.at(key.n), target_path(self.folder, self.spec, key.n, key.repeat)
        if path.exists():
            try:
                return sampler_of(draws, load_target(path))
            except DamagedFile:
                _log.warning("the target %s is damaged; drawing it again from its seed", path)
        path.parent.mkdir(exist_ok=True)
        (target := draws.target(key.repeat)).save(path)
        return sampler_of(draws, target)

    def _fit(self, key: Key, sampler: Parcel[Sampler]) -> Fit:
        draws, factory = self.spec.at(key.n), self.sources[key.estimator].factory
        return Fit(draws=draws, factory=factory, sampler=sampler, n=key.n, repeat=key.repeat)

    def prepare_jobs(self) -> list[Job]:
        spec, finished = self.spec, self._finished()
        for caution in spec.cautions():
            _log.warning("note: %s", caution)
        pending = [key for key in self._keys() if key not in finished]
        paths = {key: target_path(self.folder, spec, key.n, key.repeat) for key in pending}
        firsts = {path: key for key, path in paths.items()}
        samplers = {path: self._stored_sampler(key) for path, key in firsts.items()}
        return [
            self._job({key: self._fit(key, samplers[paths[key]]) for key in keys})
            for keys in self._stacks(pending)
        ]

    def _stack_size(self, name: str, n: int) -> int:
        """On a local GPU a network's repeats train together, unless each has a time limit."""
        source, problem = self.sources[name], self.spec.problem
        place = self.resources.for_a_job(source.prefers_cpu)
        is_on_a_local_gpu = place.scheduler is None and resolve_device(place.device) == "cuda"
        if not is_on_a_local_gpu or place.timeout or not source.can_stack:
            return 1
        inputs = n * (self.spec.draws.outputs + 2 * problem.radius) * problem.channels
        return max(1, min(LARGEST_STACK, _STACKED_INPUTS // inputs))

    def _stacks(self, keys: list[Key]) -> list[list[Key]]:
        """In the order of their first fits."""
        stacks, size = defaultdict(list), cache(self._stack_size)
        for key in keys:
            name, n, repeat = key
            stacks[name, n, repeat // size(name, n)].append(key)
        return list(stacks.values())

    def _job(self, fits: dict[Key, Fit]) -> Job:
        (name, n, _), spec = next(iter(fits)), self.spec
        cost = (n * spec.draws.outputs) ** 0.7 * (1 + spec.problem.coordinates / 100)
        return Job(
            name=f"{name} at n = {n:,}, repeat {', '.join(str(key.repeat) for key in fits)}",
            work=partial(fit_together, list(fits.values())),
            store=partial(self._store_all, list(fits)),
            cost=cost * len(fits),
            count=len(fits),
            prefers_cpu=self.sources[name].prefers_cpu,
        )

    def _store_all(self, keys: list[Key], outcomes: Any, seconds: float) -> str | None:
        each = [outcomes] * len(keys) if isinstance(outcomes, Failure) else outcomes
        reasons = [self._store(*pair, seconds / len(keys)) for pair in zip(keys, each, strict=True)]
        return next(filter(None, reasons), None)

    def _store(self, key: Key, outcome: Outcome | Failure, seconds: float) -> str | None:
        if isinstance(outcome, Failure):
            outcome = {"status": "crashed", "reason": outcome.reason}
        source = self.sources[key.estimator]
        built_in = source.built_in
        origin = {
            "fingerprint": source.fingerprint,
            **dict(zip(("identity", "written"), source.hashes.current, strict=False)),
            "problem": self._marks.hashes.current[0] if self._marks else None,
            "changes": built_in.changes if built_in else None,
            "settings": settings_stamp(self.spec, key.n, built_in.name if built_in else None),
        }
        known = {name: value for name, value in origin.items() if value}
        record = {**key._asdict(), **outcome, "wall_seconds": seconds, **known}
        write_record(self.folder, cast(Record, record))
        return outcome.get("reason")

    def forecasts(self, prober: Prober) -> list[Forecast]:
        """The jobs are those that can be told without making a fit. Trial fits give the times."""
        spec, draws, finished = self.spec, self.spec.draws, self._finished()
        again = {*self.refit, *(fits.name for fits in self._stored_fits() if fits.seem_changed())}
        pending = [key for key in self._keys() if key not in finished or key.estimator in again]
        sampler, seconds, notes = sampler_of(draws, draws.target(0)), {}, spec.cautions()
        for name in dict.fromkeys(key.estimator for key in pending):
            sizes = sorted({key.n for key in pending if key.estimator == name})
            works = {n: self._fit(Key(name, n, 0), sampler) for n in sizes}
            seconds[name], trouble = prober.seconds(works, warm_up=name)
            if trouble:
                notes.append(
                    f"the estimate is too low, since a trial fit of {name} failed: {trouble}"
                )
        n, problem = spec.sizes[-1], draws.random_targets
        inputs = n * (draws.outputs + 2 * problem.radius) * problem.channels
        forecast = Forecast(
            config=self.config(),
            jobs=(
                f"{len(pending):,} of {self.job_count():,} fits to do ({len(self.sources)} "
                f"estimators × {len(spec.sizes)} sizes × up to {spec.repeats} repeats), "
                f"on targets of {problem.terms:,} terms"
            ),
            seconds=[seconds[key.estimator][key.n] for key in pending],
            memory=LIBRARY_BYTES + 20 * inputs + 100 * n * draws.outputs + 200 * problem.terms,
            notes=notes,
        )
        return [forecast]

    def reported_curves(self) -> Curves:
        curves = Curves(self.spec, self.records())
        write_report(self.folder, curves)
        return curves

    def write_report(self) -> str:
        return summary(self.reported_curves())

    def has_results(self) -> bool:
        asked = self.sources or self.spec.estimators
        return any("risk" in r and key.estimator in asked for key, r in self.records().items())
