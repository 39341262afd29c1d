"""What `--dry-run` prints: the resolved settings, the jobs, and their time and memory."""

import json
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
