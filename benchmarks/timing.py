"""Time contestants in turns, so that a drifting machine slows them alike."""

import contextlib
import ctypes
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import psutil
import torch

COLUMNS = ("work", "beside", "ours", "peer", "ratio (range)", "target", "MiB, ours / peer")


class Skipped(Exception):
    """A group cannot run here. The message says why."""


class Disagreement(Exception):
    """A group's contestants do not do what it says, so their times cannot be compared."""


@dataclass(frozen=True)
class Setup:
    device: str
    threads: int
    rounds: int


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    peak: float = 0.0  # bytes above the level at the start
    output: Any = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def _resident() -> int:
    me, size = psutil.Process(), 0
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            size += process.memory_info().rss
    return size


@contextlib.contextmanager
def watch_memory(timing: Timing, pause: float = 0.002) -> Iterator[None]:
    """Sample the resident memory of this process and its workers; add the GPU's peak."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed pages would hide new use
    start, done = _resident(), threading.Event()

    def sample() -> None:
        while not done.wait(pause):
            timing.peak = max(timing.peak, _resident() - start)

    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    (watcher := threading.Thread(target=sample)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        timing.peak = max(timing.peak, _resident() - start)
        timing.peak += torch.cuda.max_memory_allocated() if on_gpu else 0


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object], times: int = 1) -> float:
    start = clock()
    for _ in range(times):
        work()
    return (clock() - start) / times


def race(rounds: int, *contestants: Callable[[], Any], at_least: float = 0.4) -> list[Timing]:
    """A first, untimed call gives memory and output. Short work is repeated for `at_least` s."""
    timings, repeats = [Timing() for _ in contestants], []
    for timing, work in zip(timings, contestants, strict=True):
        start = clock()
        with watch_memory(timing):
            timing.output = work()
        once = clock() - start
        repeats.append(1 if once > 2 else max(1, round(at_least / seconds_of(work))))
    for _ in range(rounds):
        for timing, work, times in zip(timings, contestants, repeats, strict=True):
            timing.seconds.append(seconds_of(work, times))
    return timings


def show_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def row(
    work: str, beside: str, ours: Timing, peer: Timing, target: float | None, scale: float = 1
) -> list[str]:
    """`scale` takes the peer's time from its part of the work to the whole."""
    ratios = [
        scale * theirs / mine for mine, theirs in zip(ours.seconds, peer.seconds, strict=True)
    ]
    ratio = statistics.median(ratios)
    return [
        work,
        beside,
        show_seconds(ours.median),
        show_seconds(scale * peer.median),
        f"{ratio:.3g}× ({min(ratios):.3g}–{max(ratios):.3g})",
        "" if target is None else f"{target:g}×, {'met' if ratio >= target else 'MISSED'}",
        f"{ours.peak / 2**20:.0f} / {peer.peak / 2**20:.0f}",
    ]


def require_package(name: str) -> None:
    if find_spec(name) is None:
        raise Skipped(f'it needs {name}: pip install ".[benchmarks]"')


def require_agreement(what: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:
        raise Disagreement(f"{what}: outputs differ by {difference:g}, over {tolerance:g}")
