"""The quantities that claims compare. A margin is positive if its claim is true of one seed.

Each comes with the arms that it reads. Times are percentages of the budget, so that one smallest
effect serves every budget.
"""

from collections.abc import Callable, Sequence

import numpy as np

from grokadd.analysis.grokking import DELAYED
from grokadd.studies.arms import SPLITTING
from grokadd.studies.claims import Margin
from grokadd.studies.outcomes import Outcome, Seed
from grokadd.studies.statistics import Arrival
from grokadd.tasks.names import CELLS

Value = Callable[[Outcome], float]
Reading = tuple[Margin, tuple[str, ...]]


def _mean_over(runs: Seed, arms: Sequence[str], value: Value) -> float:
    return float(np.mean([value(runs[arm]) for arm in arms]))


def mean_of(value: Value, arms: Sequence[str]) -> Reading:
    return lambda runs: _mean_over(runs, arms, value), tuple(arms)


def contrast(value: Value, higher: Sequence[str], lower: Sequence[str]) -> Reading:
    def margin(runs: Seed) -> float:
        return _mean_over(runs, higher, value) - _mean_over(runs, lower, value)

    return margin, (*higher, *lower)


def points(run: Outcome) -> float:
    return 100 * run.accuracy()


def helix_figure(name: str) -> Value:
    return lambda run: float(run.helix[name])


def circle(run: Outcome) -> float:
    """The percentage of variance on the circle; 0 unless the helix test finds one."""
    return 100 * float(run.helix["circular"]) if run.helix["verdict"] == "circle" else 0.0


def sharpness(run: Outcome) -> float:
    return run.sharpness


def generalisation_gap(run: Outcome) -> float:
    return 100 * (run.curves["train"][-1] - run.accuracy(*run.cells)) - 10


def threshold(*arms: str) -> Reading:
    def margin(runs: Seed) -> float:
        shallow, middle, deep = (points(runs[arm]) for arm in arms)
        return (deep - middle) - (middle - shallow)

    return margin, arms


def _lead(early: Arrival, late: Arrival) -> float | None:
    """Unknown if neither got there."""
    if early.step is None and late.step is None:
        return None
    return 100 * (late.restricted - early.restricted) / early.budget


def lead_of(cell: str, arm: str) -> Reading:
    def margin(runs: Seed) -> float | None:
        others = (runs[arm].arrival(0.5, other) for other in CELLS if other != cell)
        next_ = min(others, key=lambda each: (each.restricted, each.step is None))
        return _lead(runs[arm].arrival(0.5, cell), next_)

    return margin, (arm,)


def sooner(level: float, early: str, late: str) -> Reading:
    return lambda runs: _lead(runs[early].arrival(level), runs[late].arrival(level)), (early, late)


def lateness(arms: Sequence[str]) -> Reading:
    """Over the runs in which both accuracies rose."""

    def margin(runs: Seed) -> float | None:
        rises = [runs[arm].grokking for arm in arms]
        ratios = [g.test.midpoint / g.train.midpoint for g in rises if g.test and g.train]
        return float(np.mean(ratios)) - DELAYED if ratios else None

    return margin, tuple(arms)


def helix_in_the_jump() -> Reading:
    def margin(runs: Seed) -> float | None:
        fractions = []
        for run in (runs[arm] for arm in SPLITTING):
            steps, share = run.curves["step"], run.curves["circular"]  # the line comes long before
            if (rise := run.grokking.test) and share[-1] > share[0]:
                ends = rise.midpoint + rise.duration * np.r_[-0.5, 0.5]
                before, after = np.interp(ends, steps, share)
                fractions.append((after - before) / (share[-1] - share[0]))
        return 100 * float(np.mean(fractions)) - 50 if fractions else None

    return margin, SPLITTING


def removal(control: str) -> Reading:
    def margin(runs: Seed) -> float | None:
        found = runs["free"].patching.get("10", {}).get("ablation", {})
        if control not in found:
            return None
        return 100 * float(found[control]["removed"] - found["helix"]["removed"])

    return margin, ("free",)


def rotation() -> Reading:
    def margin(runs: Seed) -> float | None:
        found = runs["free"].patching.get("10", {}).get("rotation", {})
        return 100 * found["helix"]["moved"] - 50 if found.get("problems") else None

    return margin, ("free",)
