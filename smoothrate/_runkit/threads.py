"""Thread counts, and a team of threads for kernels that release the GIL."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_budget: ContextVar[int | None] = ContextVar("thread_budget", default=None)


def core_count() -> int:
    """Cores that this process may use, within its affinity mask and container quota."""
    from loky import cpu_count

    return int(cpu_count())


def thread_budget() -> int:
    """Threads for one computation: the enclosing `limit_threads`, OMP_NUM_THREADS, or all cores."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return _budget.get() or (int(requested) if requested.isdecimal() else 0) or core_count()


@lru_cache(maxsize=1)
def _thread_pools(modules_loaded: int) -> ThreadpoolController:
    """Finding them takes longer than a small fit, and only an import can add one."""
    return ThreadpoolController()


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Hold our kernels, and the BLAS and torch loaded so far, to `count` threads; then restore."""
    with ExitStack() as stack:
        stack.callback(_budget.reset, _budget.set(count))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(count)
        stack.enter_context(_thread_pools(len(sys.modules)).limit(limits=count))
        yield


class ThreadTeam(ThreadPoolExecutor):
    def __init__(self, size: int, initializer: Callable[[], None] | None = None) -> None:
        super().__init__(size, initializer=initializer)
        self.size = size

    def each(self, work: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
        """`work` on every item, with the outcomes in the items' order."""
        return list(self.map(work, items))


@contextmanager
def training_team(size: int) -> Iterator[ThreadTeam]:
    """Threads that each run torch and BLAS alone, with denormals flushed to zero.

    Denormals slow late training. The mode is per thread, so the caller's is left untouched.
    """
    import torch

    def prepare() -> None:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)

    with limit_threads(1), ThreadTeam(size, initializer=prepare) as team:
        yield team


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """Flush denormals to zero in this thread, and then restore its mode."""
    import torch

    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def over_ranges(work: Callable[[int, int], Outcome], count: int, grain: int) -> list[Outcome]:
    """`work(start, stop)` over `range(count)` in pieces of `grain`, on the thread budget."""
    starts = range(0, count, grain)
    threads = min(len(starts), thread_budget()) if len(starts) > 1 else 1

    def piece(start: int) -> Outcome:
        return work(start, min(start + grain, count))

    if threads == 1:
        return [piece(start) for start in starts]
    with ThreadTeam(threads) as team:
        return team.each(piece, starts)
