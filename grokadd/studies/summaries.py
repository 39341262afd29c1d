"""A group of seeds in a few words, for the tables of studies and sweeps."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median

from grokadd.studies.statistics import Arrival, share_interval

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
