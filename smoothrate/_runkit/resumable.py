"""The job loop of every experiment: do what a folder still lacks, and store each outcome."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from smoothrate._runkit.folder import CONFIG, RESULT, Stopwatch, claim
from smoothrate._runkit.jobs import Resources, run_jobs
from smoothrate._runkit.presentation import duration, progress_bar
from smoothrate._runkit.storage import write_json

_log = logging.getLogger(__name__)
_LOGGED_FAILURES = 3

Perform = Callable[[Callable[[str], Any]], Any]  # does `work(device)` now, where jobs are done


@dataclass(frozen=True, kw_only=True)
class Job:
    """`work(device)` runs on a worker, so it must pickle. `store` runs here.

    `store` gets the outcome, or a `Failure`, and the wall seconds since the job before ended. It
    returns the reason if the job failed, and else None.
    """

    name: str  # for messages
    work: Callable[[str], Any]
    store: Callable[[Any, float], str | None]
    cost: float = 1.0  # its share of the time, roughly
    count: int = 1  # of the fits or runs that it does together
    prefers_cpu: bool = False  # see `Resources.for_a_job`


class JobFolder(ABC):
    """A folder with a `config.json`, and a record for each job that is done."""

    folder: Path

    @abstractmethod
    def checked_config(self) -> dict[str, Any]:
        """The settings to store, once they are checked against the folder. It writes nothing."""

    @abstractmethod
    def job_count(self) -> int:
        """Fits or runs in all, done or not."""

    def review(self, perform: Perform) -> None:  # noqa: B027
        """Test the records by doing some of their work again, and move aside any that fail."""

    @abstractmethod
    def prepare_jobs(self) -> list[Job]:
        """The jobs to do. It may write what they need."""


@contextmanager
def completed(
    folders: Sequence[JobFolder],
    resources: Resources,
    noun: str,
    *,
    shown: bool = True,
    patience: float = math.inf,
) -> Iterator[None]:
    """Lock the folders, do their jobs, and keep the locks while the block writes the report.

    `noun` is the plural of a job, as in "fits". One that takes `patience` seconds is named.
    """
    for each in folders:
        each.checked_config()  # refuse before anything is written
    resources.check_scheduler()
    with ExitStack() as stack:
        with _one_at_a_time(resources) as perform:
            for each in folders:
                stack.enter_context(claim(each.folder))
                config = each.checked_config()  # another process may have come between
                each.review(perform)
                write_json(each.folder / CONFIG, config)
        pending = [each.prepare_jobs() for each in folders]
        jobs = [job for listed in pending for job in listed]
        for each, listed in zip(folders, pending, strict=True):
            if listed or (jobs and not each.job_count()):  # the latter sums up the others
                (each.folder / RESULT).unlink(missing_ok=True)
        total = sum(each.job_count() for each in folders)
        if reused := total - sum(job.count for job in jobs):
            message = f"reusing {reused:,} of {total:,} {noun}, stored in {folders[0].folder}"
            _log.warning("note: %s", message)  # the level that Python shows without any set-up
        do_jobs(jobs, resources, noun, shown=shown, patience=patience)
        yield


def do_jobs(
    jobs: list[Job], resources: Resources, noun: str, *, shown: bool, patience: float = math.inf
) -> None:
    """Do each job, and store its outcome."""
    for group, place in _by_device(jobs, resources):
        _run(group, place, noun, shown, patience)


@contextmanager
def _one_at_a_time(resources: Resources) -> Iterator[Perform]:
    """A local worker starts with the first work, and does all the rest."""
    waiting: list[Any] = []
    local = run_jobs(_perform, iter(waiting.pop, None), replace(resources, workers=1))

    def perform(work: Callable[[str], Any]) -> Any:
        if resources.scheduler is not None:
            return list(run_jobs(_perform, [(0, work)], resources))[0][1]  # noqa: RUF015
        waiting.append((0, work))
        return next(local)[1]

    with closing(local):
        yield perform


def _by_device(jobs: list[Job], resources: Resources) -> list[tuple[list[Job], Resources]]:
    """Beside a GPU, the jobs that are faster without it go first, on every core."""
    groups = [(jobs, resources)]
    if (on_cpu := resources.for_a_job(prefers_cpu=True)) != resources:
        groups = [
            ([job for job in jobs if job.prefers_cpu], on_cpu),
            ([job for job in jobs if not job.prefers_cpu], resources),
        ]
    return [(group, place) for group, place in groups if group]


def _perform(numbered: tuple[int, Callable[[str], Any]], device: str) -> Any:
    return numbered[1](device)


def _run(jobs: list[Job], resources: Resources, noun: str, shown: bool, patience: float) -> None:
    total, clock, failures = sum(job.cost for job in jobs), Stopwatch(), 0
    outcomes = run_jobs(_perform, enumerate(job.work for job in jobs), resources)
    with (
        progress_bar(noun, total, 0, shown) as bar,
        closing(outcomes),
        _naming_long_jobs(jobs, patience) as finished,
    ):
        for (index, _), outcome in outcomes:
            job = jobs[index]
            finished.add(index)
            if (reason := job.store(outcome, clock.lap())) is not None:
                failures += 1
                if failures <= _LOGGED_FAILURES:
                    _log.warning("%s failed: %s", job.name, reason)
            failed = f", {failures} failed" if failures else ""
            bar.set_postfix_str(f"{len(finished)}/{len(jobs)}{failed}", refresh=False)
            bar.update(min(job.cost, total - bar.n))


@contextmanager
def _naming_long_jobs(jobs: list[Job], patience: float) -> Iterator[set[int]]:
    """Yields the set of finished jobs. They start in order, so the first unfinished one runs."""
    finished, over = set[int](), threading.Event()

    def watch() -> None:
        oldest, since, limit = 0, time.monotonic(), patience
        while not over.wait(min(1.0, patience / 4)):
            while oldest in finished:
                oldest, since, limit = oldest + 1, time.monotonic(), patience
            if oldest < len(jobs) and time.monotonic() - since > limit:
                _log.warning("note: %s has run for over %s", jobs[oldest].name, duration(limit))
                limit *= 4

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield finished
    finally:
        over.set()
