"""What `--dry-run` prints, and the trial jobs from which it estimates time."""

import json
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smoothrate._runkit.jobs import Failure, Resources, run_jobs
from smoothrate._runkit.presentation import duration

_LINE = 300  # characters; a study may list hundreds of runs


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Of one folder."""

    config: Mapping[str, Any]
    jobs: str  # such as "12 of 30 fits to do"
    seconds: Sequence[float]  # of each job that is still to do, on one worker
    memory: float  # bytes that a worker needs
    title: str = ""
    notes: Sequence[str] = ()


def describe(forecasts: Iterable[Forecast], workers: int = 1, overhead: float = 0.0) -> str:
    """`overhead` is the seconds that no worker shares: starting, compiling and the report."""
    lines, seconds, memory = [], list[float](), 0.0
    for forecast in forecasts:
        if forecast.title:
            lines.append(forecast.title)
        lines += [json.dumps(forecast.config), f"jobs: {textwrap.shorten(forecast.jobs, _LINE)}"]
        lines += [f"note: {note}" for note in forecast.notes]
        seconds += forecast.seconds
        memory = max(memory, forecast.memory)
    time = overhead + max([sum(seconds) / workers, *seconds])
    lines.append(
        f"estimate: about {duration(time)} on {workers} worker(s), "
        f"with {memory / 2**30:.1f} GiB of memory each"
    )
    return "\n".join(lines)


Work = Callable[[str], Any]

_AFFORDABLE = 4.0  # seconds; a job that would take longer is extrapolated to
_TIMEOUT = 60.0
_UNKNOWN_GROWTH = 0.5  # time grows as this power of the size, until two sizes have been timed


def _perform(work: Work, device: str) -> None:
    work(device)


def _extended(timed: Mapping[float, float], size: float) -> float:
    """Between timed sizes a power law; beyond them, the last one, if it is plausible."""
    x, y = np.log(sorted(timed.items())).T
    growth = np.clip((y[-1] - y[-2]) / (x[-1] - x[-2]), 0, 1) if len(x) > 1 else _UNKNOWN_GROWTH
    return float(np.exp(np.interp(np.log(size), x, y) + growth * max(0, np.log(size) - x[-1])))


class Prober:
    """`overhead` adds up the seconds that a real run would spend once: starting, and compiling."""

    def __init__(self, resources: Resources) -> None:
        device = "cpu" if resources.scheduler else resources.device
        alone = replace(resources, device=device, workers=1, scheduler=None, timeout=_TIMEOUT)
        self._next: Work | None = None
        self.outcomes = run_jobs(_perform, iter(lambda: self._next, None), alone)
        self._warm: set[str] = set()
        self.overhead = 0.0

    def _time(self, work: Work) -> tuple[float, str | None]:
        self._next, start = work, time.perf_counter()
        outcome = next(self.outcomes)[1]
        return time.perf_counter() - start, outcome.reason if isinstance(outcome, Failure) else None

    def seconds(
        self, works: Mapping[Any, Work], warm_up: str
    ) -> tuple[dict[Any, float], str | None]:
        """The time of each of `works`, which are keyed by rising size; and any failure's reason.

        The first job of each kind, named by `warm_up`, also pays for imports and compilation.
        """
        sizes = list(works)
        first, trouble = self._time(works[sizes[0]])
        timed = {sizes[0]: first}
        if warm_up not in self._warm and not trouble:
            self._warm.add(warm_up)
            timed[sizes[0]], trouble = self._time(works[sizes[0]])
            self.overhead += max(0.0, first - timed[sizes[0]])
        for size in sizes[:0:-2][::-1]:  # every other size, ending with the largest
            if not trouble and _extended(timed, size) < _AFFORDABLE:
                timed[size], trouble = self._time(works[size])
        return {size: _extended(timed, size) for size in sizes}, trouble


@contextmanager
def probing(resources: Resources) -> Iterator[Prober]:
    prober = Prober(resources)
    with closing(prober.outcomes):
        yield prober
