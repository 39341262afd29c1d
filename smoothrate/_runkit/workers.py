"""Jobs on local processes. A crash or a timeout costs one job, and comes back as a `Failure`."""

import os
import signal
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from smoothrate._runkit.processes import exit_with_parent
from smoothrate._runkit.signals import DeferredSignals

Job = TypeVar("Job")
Attempt = Callable[[int | None, Job], Any]  # (the worker's number, job) to an outcome
Outcomes = Generator[tuple[Job, Any], None, None]

MAX_WORKERS = 1024
_THREAD_LIMITS = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"
)  # fmt: skip
_PAUSE = 0.2  # seconds; on Windows, Ctrl-C does not interrupt a wait without a limit


@dataclass(frozen=True)
class Failure:
    reason: str
    retry: bool = False  # the resources were at fault, so a rerun should try again


def _start(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    exit_with_parent(parent)


def _load_libraries(job: object) -> None:
    """Unpickling the job has loaded the others."""
    import torch  # noqa: F401


class _Worker(Generic[Job]):
    """A pool of one process: a crash breaks its whole pool, and so is laid on the right job."""

    def __init__(self, attempt: Attempt[Job], slot: int, threads: int) -> None:
        self._attempt, self._slot = attempt, slot
        self._limits = dict.fromkeys(_THREAD_LIMITS, str(threads))
        self._limits["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e15"  # it takes a larger job for a leak
        self._pool: Any = None

    def _restart(self) -> None:
        from loky import ProcessPoolExecutor

        self.stop()
        self._pool = ProcessPoolExecutor(
            1, initializer=_start, initargs=(os.getpid(),), env=self._limits
        )
        self._loaded = self._pool.submit(_load_libraries, self.job)

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
            self._pool = None

    def submit(self, job: Job, retried: bool = False) -> None:
        from loky import BrokenProcessPool

        self.job, self._retried, self._started = job, retried, time.monotonic()
        if self._pool is None:
            self._restart()
        try:
            self.future: Future[Any] = self._pool.submit(self._attempt, self._slot, job)
        except BrokenProcessPool:  # it died between jobs
            self._restart()
            self.future = self._pool.submit(self._attempt, self._slot, job)

    def poll(self, timeout: float | None) -> tuple[Job, Any] | None:
        """The job and its outcome, once it has ended."""
        from loky import BrokenProcessPool

        if not self.future.done():
            if not self._loaded.done():  # starting and importing are not the job's time
                self._started = time.monotonic()
            if timeout is None or time.monotonic() - self._started < timeout:
                return None
            self.stop()
            return self.job, Failure(f"it timed out after {timeout:g} s", retry=True)
        if (error := self.future.exception()) is None:
            return self.job, self.future.result()
        if not isinstance(error, BrokenProcessPool):
            return self.job, Failure(f"{type(error).__name__}: {error.__cause__ or error}")
        if self._retried:
            return self.job, Failure("its worker process died twice (a crash, or out of memory)")
        self.submit(self.job, retried=True)
        return None


def on_processes(
    attempt: Attempt[Job], jobs: Iterable[Job], count: int, threads: int, timeout: float | None
) -> Outcomes[Job]:
    """A job is taken from `jobs` only when a worker is free for it."""
    workers = [_Worker(attempt, slot, threads) for slot in range(count)]
    idle, busy, waiting = workers[::-1], list[_Worker[Job]](), iter(jobs)
    try:
        while True:
            while idle and (job := next(waiting, None)) is not None:
                busy.append(idle.pop())
                busy[-1].submit(job)
            if not busy:
                return
            wait([worker.future for worker in busy], _PAUSE, FIRST_COMPLETED)
            for worker in list(busy):
                if ended := worker.poll(timeout):
                    busy.remove(worker)
                    idle.append(worker)
                    yield ended
    finally:
        # Workers ignore Ctrl-C, so a repeated one must not skip any: the exit would wait for it.
        with DeferredSignals(), ExitStack() as stopping:
            for worker in workers:
                stopping.callback(worker.stop)
