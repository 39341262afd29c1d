"""Fit whatever a sweep's folder still lacks."""

import logging
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, RESULT, Stopwatch
from smoothrate._runkit.jobs import Failure, Resources, run_jobs
from smoothrate._runkit.presentation import progress_bar
from smoothrate._runkit.storage import DamagedFile, write_json
from smoothrate.estimators.catalogue import Source, find_source
from smoothrate.experiments.fitting import Job, run_fit, target_for
from smoothrate.experiments.plan import Plan
from smoothrate.experiments.records import (
    Key,
    keys_of,
    read_records,
    record_path,
    target_path,
    write_record,
)
from smoothrate.functions.target_file import load_target
from smoothrate.functions.targets import Target

_log = logging.getLogger(__name__)
_LOGGED_FAILURES = 3


def find_sources(
    plan: Plan, resources: Resources, factories: Mapping[str, Any] | None = None
) -> dict[str, Source]:
    remote = resources.scheduler is not None
    return {
        name: find_source(
            name, (factories or {}).get(name, name), in_process=resources.in_process, remote=remote
        )
        for name in plan.settings.estimators
    }


def check_refit(refit: Collection[str], estimators: Collection[str]) -> None:
    for name in set(refit) - set(estimators):
        raise InputError(f"cannot refit {name!r}; choose from {', '.join(estimators)}")


def cost_of(n: int, plan: Plan) -> float:
    """A fit's share of the work, roughly, so that the time left is a fair guess."""
    return (n * plan.settings.outputs) ** 0.7 * (1 + plan.space.a.size / 100)


@dataclass(frozen=True)
class Sweep:
    folder: Path
    plan: Plan
    sources: dict[str, Source]
    refit: Collection[str] = ()

    def __post_init__(self) -> None:
        check_refit(self.refit, self.sources)

    def pending(self) -> list[Key]:
        """Fits with no record, or whose estimator has changed. A failed fit counts as done."""
        records = read_records(self.folder, self.plan)
        return [
            key
            for key in keys_of(self.plan)
            if key[0] in self.refit
            or records.get(key, {}).get("fingerprint") != self.sources[key[0]].fingerprint
        ]

    def _target(self, repeat: int) -> Target:
        path = target_path(self.folder, repeat)
        if path.exists():
            try:
                return load_target(path)
            except DamagedFile:
                _log.warning("the target %s is damaged; drawing it again from its seed", path)
        path.parent.mkdir(exist_ok=True)
        (target := target_for(self.plan, repeat)).save(path)
        return target

    def prepare(self) -> dict[Job, Key]:
        """Store the plan and its targets, and drop what is about to be outdated."""
        pending = self.pending()
        write_json(self.folder / CONFIG, self.plan.to_config())
        for caution in self.plan.cautions():
            _log.warning("note: %s", caution)
        if pending:
            (self.folder / RESULT).unlink(missing_ok=True)
        outdated = [key for key in pending if record_path(self.folder, key).exists()]
        for name in dict.fromkeys(key[0] for key in outdated):
            _log.info("fitting %s again", name)
        for key in outdated:  # now, so that an interruption cannot mix old fits with new
            record_path(self.folder, key).unlink()
        drawn: dict[int, dict[str, Any]] = {}
        for repeat in sorted({key[2] for key in pending}):
            target = self._target(repeat)
            drawn[repeat] = {"space": target.space, "coefficients": target.coefficients}
        return {
            Job(plan=self.plan, source=self.sources[name], n=n, repeat=r, **drawn[r]): (name, n, r)
            for name, n, r in pending
        }


def run_sweeps(sweeps: list[Sweep], resources: Resources, shown: bool) -> None:
    """Fit all pending jobs on one set of workers. The caller holds the folders' locks."""
    places = {job: (sweep, key) for sweep in sweeps for job, key in sweep.prepare().items()}
    total = sum(cost_of(job.n, job.plan) for job in places)
    clock, failures = Stopwatch(), 0
    outcomes = run_jobs(run_fit, list(places), resources)
    with progress_bar("fitting", total, 0, shown) as bar, closing(outcomes):
        for done, (job, outcome) in enumerate(outcomes, 1):
            sweep, key = places[job]
            if isinstance(outcome, Failure):
                outcome = {"status": "crashed", "reason": outcome.reason}
            extras = {"fingerprint": job.source.fingerprint, "wall_seconds": clock.lap()}
            write_record(sweep.folder, key, outcome | extras)
            if outcome["status"] != "ok" and (failures := failures + 1) <= _LOGGED_FAILURES:
                _log.warning("%s at n = %d, repeat %d: %s", *key, outcome["reason"])
            failed = f", {failures} failed" if failures else ""
            bar.set_postfix_str(f"{done}/{len(places)} fits{failed}", refresh=False)
            bar.update(min(cost_of(job.n, job.plan), total - bar.n))
