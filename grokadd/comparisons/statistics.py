"""Statistics over seeds that stay exact when outcomes are bimodal or times are censored.

No interval for a mean is exact with six seeds: a rare collapse can outweigh all that they show. So
inference is about the median, by the sign test, which assumes only that seeds are independent.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from scipy.special import bdtr, betaincinv, ndtri

# At each number of seeds, an interval runs from the kth lowest margin to the kth highest. Each end
# is wrong with chance 0.0156, 0.0193 and 0.0113, and 0.036 over all three looks.
STAGES = {6: 1, 12: 3, 24: 7}
COVERAGE = 0.928
ERROR_RATE = 0.05
_POWER = 0.8

Margins = Sequence[float | None]  # None: it could not be measured, which counts against either side


def median_interval(margins: Margins) -> tuple[float, float]:
    """For as many margins as one of `STAGES`."""
    rank = STAGES[len(margins)]
    lows = sorted(-math.inf if margin is None else margin for margin in margins)
    highs = sorted(math.inf if margin is None else margin for margin in margins)
    return lows[rank - 1], highs[-rank]


def exact_interval(values: Sequence[float]) -> tuple[float, float]:
    """The median's interval of at least 95%, at one look. Under six values it has no ends."""
    count, ordered = len(values), sorted(values)
    rank = sum(bdtr(below, count, 0.5) <= ERROR_RATE / 2 for below in range(count))
    return (ordered[rank - 1], ordered[-rank]) if rank else (-math.inf, math.inf)


def sign_test(agreeing: int, seeds: int) -> float:
    """The chance that so many seeds agree, or more, if each does so half the time."""
    return float(bdtr(seeds - agreeing, seeds, 0.5))


def survives_holm(p_values: Sequence[float]) -> list[bool]:
    survivors = [False] * len(p_values)
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > ERROR_RATE / (len(p_values) - place):
            break
        survivors[index] = True
    return survivors


def seeds_to_decide(agreeing: int, seeds: int) -> int | None:
    """About how many seeds one sign test needs if this share goes on; None if it is no majority."""
    share = (agreeing + 1) / (seeds + 2)  # so that unanimity among few is not taken at its word
    if share <= 0.5:
        return None
    level, power = ndtri(1 - ERROR_RATE / len(STAGES)), ndtri(_POWER)
    return math.ceil(((level / 2 + power * math.sqrt(share * (1 - share))) / (share - 0.5)) ** 2)


def share_interval(successes: int, seeds: int) -> tuple[float, float]:
    """Clopper and Pearson's exact 95% interval."""
    failures, tail = seeds - successes, ERROR_RATE / 2
    low = betaincinv(successes, failures + 1, tail) if successes else 0.0
    return float(low), float(betaincinv(successes + 1, failures, 1 - tail) if failures else 1.0)


@dataclass(frozen=True)
class Arrival:
    """When a run first reached some accuracy."""

    step: int | None  # None: never
    budget: int

    @property
    def restricted(self) -> int:
        """The steps that it spent short of that accuracy."""
        return self.budget if self.step is None else self.step


def arrival(
    steps: Sequence[float], accuracy: Sequence[float], level: float, budget: int
) -> Arrival:
    reached = (int(step) for step, value in zip(steps, accuracy, strict=True) if value >= level)
    return Arrival(next(reached, None), budget)


SUCCESS, RISEN, HALF = 0.99, 0.9, 0.5  # test accuracies


def arrival_columns(level: float) -> list[str]:
    return [f"seeds that reach {level:.0%}", f"restricted mean steps to {level:.0%}"]


LEARNING_COLUMNS = [f"seeds that end above {SUCCESS:.0%}", "95% interval", *arrival_columns(RISEN)]
LEARNING_NOTE = (
    "The interval of a share of seeds is Clopper and Pearson's. A restricted mean counts the whole "
    "budget for a seed that never gets there, and is then marked as a lower bound. A diverged seed "
    "counts as a failure."
)


def median_and_range(values: Iterable[float | None], digits: int) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "–"
    middle, low, high = (
        f"{value:z,.{digits}f}" for value in (median(known), min(known), max(known))
    )
    return middle if low == high else f"{middle} [{low} to {high}]"


def arrival_cells(arrivals: Sequence[Arrival]) -> list[str]:
    seeds, reached = len(arrivals), sum(each.step is not None for each in arrivals)
    mean = fmean(each.restricted for each in arrivals)
    return [f"{reached} of {seeds}", f"{'≥ ' * (reached < seeds)}{mean:,.0f}"]


def learning_cells(accuracies: Sequence[float], arrivals: Sequence[Arrival]) -> list[str]:
    """`LEARNING_COLUMNS`, from each seed's final accuracy and its arrival at `RISEN`."""
    seeds, successes = len(accuracies), sum(accuracy >= SUCCESS for accuracy in accuracies)
    if not seeds:
        return ["–"] * len(LEARNING_COLUMNS)
    low, high = share_interval(successes, seeds)
    return [f"{successes} of {seeds}", f"{low:.0%} to {high:.0%}", *arrival_cells(arrivals)]
