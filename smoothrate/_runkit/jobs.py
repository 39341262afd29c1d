"""Run independent jobs here, on local processes, or on a Dask cluster.

A job's outcome travels back to the caller, who alone writes to disk, so workers need no shared
folder. An exception or a dead worker costs one job: it comes back as a `Failure`.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_real
from smoothrate._runkit.cluster import check_cluster, on_cluster
from smoothrate._runkit.device import DEVICES, resolve_device
from smoothrate._runkit.threads import core_count, limit_threads
from smoothrate._runkit.workers import MAX_WORKERS, Failure, Job, Outcomes, on_processes

Work = Callable[[Job, str], Any]  # (job, "cpu" or "cuda") to an outcome


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Where jobs run. None of it changes what is computed."""

    device: str = "auto"
    workers: int | None = None
    threads: int | None = None  # of each worker
    scheduler: str | None = None
    timeout: float | None = None  # seconds that a job may take
    in_process: bool = False  # no isolation from crashes, but debuggers work

    def __post_init__(self) -> None:
        for name in ("workers", "threads"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1, MAX_WORKERS)
        if self.timeout is not None:
            check_real("fit_timeout", self.timeout, 0, strict=True)
        if self.scheduler is not None:
            address = getattr(self.scheduler, "scheduler_address", self.scheduler)  # of a Cluster
            if not (isinstance(address, str) and address):
                raise InputError(f"scheduler is {address!r}; give one like tcp://127.0.0.1:8786")
            if self.timeout is not None:
                raise InputError("Dask cannot stop a running fit; drop --fit-timeout")
            check_choice("device", self.device, DEVICES)  # the workers' GPUs are not visible here
            return
        resolve_device(self.device)
        if (asked := (self.workers or 1) * (self.threads or 1)) > core_count():
            raise InputError(
                f"workers × threads is {asked}, and there are {core_count()} cores; ask for fewer"
            )

    @classmethod
    def for_a_call(
        cls,
        device: str,
        workers: int | None,
        threads: int | None,
        scheduler: str | None,
        timeout: float | None = None,
    ) -> "Resources":
        """From Python, one worker is the caller's own process, unless it may have to be stopped."""
        return cls(
            device=device,
            workers=workers,
            threads=threads,
            scheduler=scheduler,
            timeout=timeout,
            in_process=workers == 1 and scheduler is None and timeout is None,
        )

    def check_scheduler(self) -> None:
        """Refuse a cluster that cannot be used, while nothing is written yet."""
        if self.scheduler is not None:
            check_cluster(self.scheduler)

    def for_a_job(self, prefers_cpu: bool) -> "Resources":
        """With device "auto", a job that is faster without a GPU stays off it."""
        may_use_gpu = self.scheduler is not None or resolve_device(self.device) == "cuda"
        stays_off = prefers_cpu and self.device == "auto" and may_use_gpu
        return replace(self, device="cpu") if stays_off else self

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
    except torch.OutOfMemoryError:
        return Failure("the GPU ran out of memory; use fewer workers, or --device cpu", retry=True)
    except MemoryError:
        return Failure("it ran out of memory; use fewer workers", retry=True)
    except (Exception, SystemExit) as error:
        return Failure(f"{type(error).__name__}: {error}")


def run_jobs(work: Work[Job], jobs: Iterable[Job], resources: Resources) -> Outcomes[Job]:
    """Yield (job, outcome or Failure) as each ends. Closing the generator stops the workers."""
    threads = resources.threads or 1
    attempt = partial(_attempt, work, resources.device, threads)
    if resources.scheduler is not None:
        yield from on_cluster(attempt, jobs, resources.scheduler)
    elif resources.in_process:
        yield from ((job, attempt(None, job)) for job in jobs)
    else:
        yield from on_processes(attempt, jobs, resources.local_workers, threads, resources.timeout)
