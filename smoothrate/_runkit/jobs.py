"""Run independent jobs here, on local processes, or on a Dask cluster.

A job's outcome travels back to the caller, who alone writes to disk, so workers need no shared
folder. An exception or a dead worker costs one job: it comes back as a `Failure`.
"""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from smoothrate._runkit.checks import InputError, check_choice, check_integer
from smoothrate._runkit.device import DEVICES, resolve_device
from smoothrate._runkit.seeds import derive_seed
from smoothrate._runkit.threads import core_count, limit_threads

Job = TypeVar("Job")
Work = Callable[[Job, str], Any]  # (job, "cpu" or "cuda") to an outcome
Outcomes = Generator[tuple[Job, Any], None, None]

MAX_WORKERS = 1024
_ONE_JOB_AT_A_TIME = threading.Lock()
_SLOT_LOCKS: list[object] = []


@dataclass(frozen=True)
class Failure:
    reason: str


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Where jobs run. None of it changes what is computed."""

    device: str = "auto"
    workers: int | None = None
    threads: int | None = None  # of each worker
    scheduler: str | None = None
    in_process: bool = False  # no isolation from crashes, but debuggers work

    def __post_init__(self) -> None:
        for name in ("workers", "threads"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1, MAX_WORKERS)
        if self.scheduler is not None:
            address = getattr(self.scheduler, "scheduler_address", self.scheduler)  # of a Cluster
            if not (isinstance(address, str) and address):
                raise InputError(f"scheduler is {address!r}; give one like tcp://127.0.0.1:8786")
            check_choice("device", self.device, DEVICES)  # the workers' GPUs are not visible here
            return
        resolve_device(self.device)
        if (asked := (self.workers or 1) * (self.threads or 1)) > core_count():
            raise InputError(
                f"workers × threads is {asked}, and there are {core_count()} cores; ask for fewer"
            )

    def check_scheduler(self) -> None:
        """Refuse an address where nobody answers, while nothing is written yet."""
        if self.scheduler is not None:
            _connect(self.scheduler).close()

    @property
    def local_workers(self) -> int:
        """As asked; else one for each GPU, or as many as fill the cores."""
        return self.workers or _card_count(self.device) or core_count() // (self.threads or 1)


def _card_count(device: str) -> int:
    if resolve_device(device) == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()


def _attempt(work: Work[Job], device: str, threads: int, slot: int | None, job: Job) -> Any:
    """`slot` numbers the worker among those on its machine, and picks its card."""
    import torch  # before the thread limit, which covers only what is loaded

    try:
        with ExitStack() as stack:
            device = resolve_device(device)
            if device == "cuda" and slot is not None:
                stack.enter_context(torch.cuda.device(slot % torch.cuda.device_count()))
            stack.enter_context(limit_threads(threads))
            return work(job, device)
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}")


def run_jobs(work: Work[Job], jobs: Sequence[Job], resources: Resources) -> Outcomes[Job]:
    """Yield (job, outcome or Failure) as each ends. Closing the generator stops the workers."""
    if not jobs:
        return
    threads = resources.threads or 1
    attempt = partial(_attempt, work, resources.device, threads)
    if resources.scheduler is not None:
        yield from _on_cluster(attempt, jobs, resources.scheduler)
    elif resources.in_process:
        yield from ((job, attempt(None, job)) for job in jobs)
    else:
        yield from _on_processes(attempt, jobs, min(len(jobs), resources.local_workers), threads)


def _exit_with(parent: int) -> None:
    """After `kill -9` on the parent, a worker must not compute on for nobody."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _on_processes(
    attempt: Callable[..., Any], jobs: Sequence[Job], workers: int, threads: int
) -> Outcomes[Job]:
    # A pool for each worker: a crash breaks its whole pool, and so can be laid on the right job.
    from loky import BrokenProcessPool, ProcessPoolExecutor

    limits = {f"{name}_NUM_THREADS": str(threads) for name in ("OMP", "OPENBLAS", "MKL")}
    start = {"initializer": _exit_with, "initargs": (os.getpid(),), "env": limits}
    new_pool = partial(ProcessPoolExecutor, 1, **start)
    pools = [new_pool() for _ in range(workers)]
    waiting = deque((job, False) for job in jobs)
    idle = list(range(workers))
    running: dict[Any, tuple[int, Job, bool]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                slot, (job, retried) = idle.pop(), waiting.popleft()
                try:
                    running[pools[slot].submit(attempt, slot, job)] = slot, job, retried
                except BrokenProcessPool:  # it died between jobs
                    pools[slot] = new_pool()
                    running[pools[slot].submit(attempt, slot, job)] = slot, job, retried
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, job, retried = running.pop(future)
                idle.append(slot)
                error = future.exception()
                if error is None:
                    yield job, future.result()
                elif not isinstance(error, BrokenProcessPool):
                    yield job, Failure(f"{type(error).__name__}: {error.__cause__ or error}")
                elif retried:
                    yield job, Failure("its worker process died twice (a crash, or out of memory)")
                else:
                    waiting.appendleft((job, True))
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


@cache
def host_slot() -> int:
    """The lowest number that no other live process of this user, on these GPUs, has taken."""
    cards = derive_seed(str(Path.home()), os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    for slot in range(MAX_WORKERS):
        lock = FileLock(Path(gettempdir(), f"smoothrate-{cards}-{slot}.lock"), thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            _SLOT_LOCKS.append(lock)  # held until the process dies
            break
    return slot


def _on_worker(attempt: Callable[..., Any], job: Job) -> Any:
    with _ONE_JOB_AT_A_TIME:  # thread limits and torch's random state belong to the process
        return attempt(host_slot(), job)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "--scheduler needs Dask; install it with: pip install distributed"
        ) from None
    try:
        return Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError):
        raise InputError(f"no Dask scheduler answers at {address}; check the address") from None


def _on_cluster(attempt: Callable[..., Any], jobs: Sequence[Job], address: str) -> Outcomes[Job]:
    # The scheduler waits for workers as long as it takes, and reruns the jobs of one that dies.
    with _connect(address) as client:
        from distributed import KilledWorker, as_completed

        futures = {
            client.submit(_on_worker, attempt, job, key=f"job-{client.id}-{i}", priority=-i): job
            for i, job in enumerate(jobs)
        }
        for future in as_completed(list(futures), loop=client.loop):
            job = futures.pop(future)
            if future.status == "cancelled":
                raise ConnectionError(f"the scheduler at {address} dropped the jobs")
            try:
                yield job, future.result()
            except KilledWorker:
                yield job, Failure("it killed every worker that tried it")
