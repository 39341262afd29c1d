"""The quantities that claims compare. A margin is positive if its claim is true of one seed.

Times are percentages of the budget, so that one smallest effect serves every budget. A claim of
several parts takes the least of their margins, so it holds only if they all do.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from grokadd.comparisons.outcomes import Outcome, Seed
from grokadd.comparisons.statistics import Arrival
from grokadd.comparisons.verdicts import Measure
from grokadd.grokking.delays import DELAYED

Value = Callable[[Outcome], float]

_ONSET = 0.1  # of the circle's growth


def points(run: Outcome) -> float:
    return 100 * run.accuracy()


def r2_paper(run: Outcome) -> float:
    return 100 * float(run.helix["r2_paper"])


def circle(run: Outcome) -> float:
    """The percentage of variance on the circle; 0 unless the helix test finds one."""
    return 100 * float(run.helix["circular"]) if run.helix["verdict"] == "circle" else 0.0


def sharpness(run: Outcome) -> float:
    return run.sharpness


def _mean_over(runs: Seed, arms: Sequence[str], value: Value) -> float:
    return fmean(value(runs[arm]) for arm in arms)


def mean_of(value: Value, arms: Sequence[str]) -> Measure:
    return Measure(lambda runs: _mean_over(runs, arms, value), tuple(arms))


def contrast(value: Value, higher: Sequence[str], lower: Sequence[str]) -> Measure:
    def margin(runs: Seed) -> float:
        return _mean_over(runs, higher, value) - _mean_over(runs, lower, value)

    return Measure(margin, (*higher, *lower))


def all_of(*parts: Measure) -> Measure:
    def margin(runs: Seed) -> float | None:
        found = [part.margin(runs) for part in parts]
        known = [each for each in found if each is not None]
        return min(known) if len(known) == len(found) else None

    arms = dict.fromkeys(arm for part in parts for arm in part.arms)
    return replace(parts[0], margin=margin, arms=tuple(arms))


def ends_higher(higher: str, lower: str, cells: tuple[str, ...] = ()) -> Measure:
    found = contrast(lambda run: 100 * run.accuracy(*cells), [higher], [lower])
    return replace(found, final=True, capped=True, cells=cells)


def ends_below(level: float, arm: str) -> Measure:
    """On the cells that it was trained on."""
    found = mean_of(lambda run: 100 * (level - run.accuracy(*run.cells)), [arm])
    return replace(found, final=True)


def _lead(early: Sequence[Arrival], late: Sequence[Arrival]) -> float | None:
    """Unknown if none got there."""
    if all(each.step is None for each in (*early, *late)):
        return None
    first, second = (fmean(each.restricted for each in group) for group in (early, late))
    return 100 * (second - first) / early[0].budget


def cells_lead(level: float, arm: str, early: Sequence[str], late: Sequence[str]) -> Measure:
    def margin(runs: Seed) -> float | None:
        return _lead(*([runs[arm].arrival(level, c) for c in cells] for cells in (early, late)))

    return Measure(margin, (arm,))


def sooner(level: float, early: str, late: str) -> Measure:
    def margin(runs: Seed) -> float | None:
        return _lead([runs[early].arrival(level)], [runs[late].arrival(level)])

    return Measure(margin, (early, late))


def lateness(arms: Sequence[str]) -> Measure:
    """Over the runs in which both accuracies rose. One that never memorised has no delay."""

    def margin(runs: Seed) -> float | None:
        rises = [runs[arm].grokking for arm in arms]
        ratios = [1 + (g.delay or 0) / g.train.midpoint for g in rises if g.test and g.train]
        return fmean(ratios) - DELAYED if ratios else None

    return Measure(margin, tuple(arms))


def _doublings_apart(run: Outcome, midpoint: float) -> float:
    """Between the circle's onset and `midpoint`. A circle that never forms counts as two."""
    if run.helix["verdict"] != "circle":
        return 2.0
    share = np.array(run.curves["circular"])
    level = share.min() + _ONSET * (share[-1] - share.min())
    onset = run.curves["step"][np.flatnonzero(share <= level)[-1]]
    return abs(math.log2(onset / midpoint))


def circle_in_step(arms: Sequence[str]) -> Measure:
    """Over the runs that learned to add. As for grokking, a delay is a factor of two in time."""

    def margin(runs: Seed) -> float | None:
        rises = [(runs[arm], runs[arm].rise) for arm in arms]
        apart = [_doublings_apart(run, rise.midpoint) for run, rise in rises if rise]
        return math.log2(DELAYED) - fmean(apart) if apart else None

    return Measure(margin, tuple(arms))


def removal(control: str) -> Measure:
    def margin(runs: Seed) -> float | None:
        found = runs["free"].patching.get("10", {}).get("ablation", {})
        if control not in found:
            return None
        return 100 * float(found[control]["removed"] - found["helix"]["removed"])

    return Measure(margin, ("free",))


def rotation() -> Measure:
    def margin(runs: Seed) -> float | None:
        found = runs["free"].patching.get("10", {}).get("rotation", {})
        return 100 * found["helix"]["moved"] - 50 if found.get("problems") else None

    return Measure(margin, ("free",))
