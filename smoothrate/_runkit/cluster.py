"""Jobs on a Dask cluster."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import cloudpickle
from filelock import FileLock, Timeout

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.seeds import derive_seed
from smoothrate._runkit.workers import MAX_WORKERS, Attempt, Failure, Job, Outcomes

_ONE_JOB_AT_A_TIME = threading.Lock()
_SLOT_LOCKS: list[object] = []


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


@cache
def _installed_packages() -> set[str]:
    return set(packages_distributions())


def _users_modules() -> list[Any]:
    """The loaded modules that no worker can be expected to have."""
    from smoothrate._runkit.identity import is_users  # NumPy is slow to load

    return [
        module
        for name, module in list(sys.modules.items())
        if name == getattr(module, "__name__", None)
        and name.partition(".")[0] not in _installed_packages()
        and str(vars(module).get("__file__")).endswith(".py")
        and is_users(name)
    ]


def with_users_modules(content: object) -> bytes:
    """Pickled with what it uses of the user's modules, which a remote worker cannot import."""
    modules = _users_modules()
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(content)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _on_worker(attempt: Callable[..., Any], packed: bytes) -> Any:
    try:
        job = cloudpickle.loads(packed)
    except ImportError as error:
        return Failure(f"a worker lacks what your code imports ({error}); install it there")
    with _ONE_JOB_AT_A_TIME:  # thread limits and torch's random state belong to the process
        return attempt(host_slot(), job)


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "--scheduler needs Dask; install it with: pip install distributed"
        ) from None
    log = logging.getLogger("distributed")
    level = log.level
    log.setLevel(logging.CRITICAL + 1)  # it logs a traceback for each fault that we report
    try:
        try:
            client = Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError):
            raise InputError(f"no Dask scheduler answers at {address}; check the address") from None
        with client:
            yield client
    finally:
        log.setLevel(level)


def check_cluster(address: str) -> None:
    """Refuse a scheduler that does not answer, and a cluster that lacks this package."""

    def is_installed() -> bool:  # a local function travels by value, and so needs no import
        from importlib.util import find_spec

        return find_spec("smoothrate") is not None

    with _connected(address) as client:
        found = {"the scheduler": client.run_on_scheduler(is_installed), **client.run(is_installed)}
    if lacking := [machine for machine, installed in found.items() if not installed]:
        raise InputError(
            f"smoothrate is not installed on {lacking[0]}; install it all over the Dask cluster"
        )


def on_cluster(attempt: Attempt[Job], jobs: Iterable[Job], address: str) -> Outcomes[Job]:
    """The scheduler waits for workers as long as it takes, and reruns the jobs of one that dies."""
    with _connected(address) as client:
        from distributed import KilledWorker, as_completed

        futures = {}
        for i, job in enumerate(jobs):
            packed, key = with_users_modules(job), f"job-{client.id}-{i}"
            futures[client.submit(_on_worker, attempt, packed, key=key, priority=-i)] = job
        for future in as_completed(list(futures), loop=client.loop):
            job = futures.pop(future)
            if future.status == "cancelled":
                raise ConnectionError(f"the scheduler at {address} is gone, or dropped the jobs")
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = Failure("it killed every worker that tried it")
            except Exception as error:  # a job's own errors come back as outcomes
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
                raise ConnectionError(f"the cluster at {address} failed ({cause})") from None
            yield job, outcome
