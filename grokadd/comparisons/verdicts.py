"""How a claim is judged. Each is stated as a margin that is positive if the claim is true.

A margin is taken within each seed, and the verdict follows from the interval of its median. It is
judged at each of `STAGES`, and the first look that decides it stands.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean, median
from typing import TypedDict

from grokadd.comparisons.outcomes import Seed
from grokadd.comparisons.statistics import (
    STAGES,
    Margins,
    median_interval,
    seeds_to_decide,
    sign_test,
    survives_holm,
)

UNDECIDED, NOT_TESTABLE = "undecided", "not testable"


@dataclass(frozen=True)
class Measure:
    margin: Callable[[Seed], float | None]  # None if this seed cannot tell
    arms: tuple[str, ...]  # those that it reads
    final: bool = False  # it is about final accuracy, in points, so the arms must have converged
    capped: bool = False  # it compares accuracies, so some arm must be below the ceiling
    cells: tuple[str, ...] = ()  # of those accuracies; by default the ones trained on


@dataclass(frozen=True)
class Claim:
    text: str
    described: str  # what the margin is, in words
    measure: Measure
    smallest: float  # the least margin that would matter
    number: int | None = None  # among the paper's claims; ours have none
    published: float | None = None  # the margin in the paper's tables

    @property
    def arms(self) -> tuple[str, ...]:
        return self.measure.arms


class Verdict(TypedDict):
    study: str
    number: int | None
    claim: str
    source: str  # "paper" or "ours"
    measure: str
    recipe: str | None
    budget: int | None
    verdict: str  # "holds", "negligible", "fails", "undecided" or "not testable"
    at_budget: str  # the verdict on the claim as one about this budget; never "not testable"
    reason: str | None  # why it is not testable
    seeds: int  # that the verdict rests on
    margins: list[float | None]  # of each of them
    median: float | None
    mean: float | None
    low: float | None  # None if the interval has no such end
    high: float | None
    smallest: float
    published: float | None
    p_value: float | None  # allowing for both directions and for every look
    holm: bool | None
    seeds_needed: int | None


def name_interval(low: float, high: float, smallest: float) -> str:
    """The verdict of an interval. No two of them overlap."""
    if -smallest < low and high < smallest:
        return "negligible"
    return "holds" if low > 0 else "fails" if high < 0 else UNDECIDED


def _agreeing(margins: Margins, smallest: float) -> dict[str, int]:
    """The seeds on the side of each verdict. `negligible` needs both of its bounds."""
    known = [margin for margin in margins if margin is not None]
    return {
        "holds": sum(m > 0 for m in known),
        "fails": sum(m < 0 for m in known),
        "negligible": min(sum(m < smallest for m in known), sum(m > -smallest for m in known)),
    }


def judge_margins(claim: Claim, margins: Margins, study: str = "") -> Verdict:
    """The verdict of these margins alone, whatever the runs behind them."""
    looks = [margins[:count] for count in STAGES if count <= len(margins)]
    seen, low, high, verdict = margins, -math.inf, math.inf, UNDECIDED
    for seen in looks:
        low, high = median_interval(seen)
        if (verdict := name_interval(low, high, claim.smallest)) != UNDECIDED:
            break
    p_value = needed = None
    if verdict == UNDECIDED:
        needed = seeds_to_decide(max(_agreeing(margins, claim.smallest).values()), len(margins))
    else:
        tests = (sign_test(_agreeing(m, claim.smallest)[verdict], len(m)) for m in looks)
        p_value = min(1.0, 2 * len(STAGES) * min(tests))
    known = [margin for margin in seen if margin is not None]
    return Verdict(
        study=study,
        number=claim.number,
        claim=claim.text,
        source="paper" if claim.number else "ours",
        measure=claim.described,
        recipe=None,
        budget=None,
        verdict=verdict,
        at_budget=verdict,
        reason=None,
        seeds=len(seen),
        margins=list(seen),
        median=median(known) if known else None,
        mean=fmean(known) if known else None,
        low=low if math.isfinite(low) else None,
        high=high if math.isfinite(high) else None,
        smallest=claim.smallest,
        published=claim.published,
        p_value=p_value,
        holm=None,
        seeds_needed=needed and max(needed, len(margins) + 1),
    )


def _obstacle(claim: Claim, seeds: Sequence[Seed]) -> str | None:
    """Why these runs cannot test the claim. An arm is taken at its median seed."""
    measure, tolerance = claim.measure, claim.smallest / 100
    runs = {arm: [seed[arm] for seed in seeds if not seed[arm].diverged] for arm in claim.arms}
    if not all(runs.values()):
        return None
    if measure.final:
        learning = [
            arm
            for arm, own in runs.items()
            if median(run.has_converged(tolerance, *measure.cells) for run in own) < 1
        ]
        if learning:
            return f"not converged: {', '.join(learning)}"
    if measure.capped:
        lowest = min(median(run.accuracy(*measure.cells) for run in own) for own in runs.values())
        if lowest > 1 - tolerance:
            return "every arm is at the ceiling"
    return None


def complete_seeds(claim: Claim, seeds: Sequence[Seed]) -> list[Seed]:
    """The seeds before the first that lacks a run, so that no seed is passed over."""
    return list(takewhile(lambda runs: all(arm in runs for arm in claim.arms), seeds))


def judge(claim: Claim, seeds: Sequence[Seed], study: str = "") -> Verdict:
    seeds = complete_seeds(claim, seeds)
    margins = [
        None if any(runs[arm].diverged for arm in claim.arms) else claim.measure.margin(runs)
        for runs in seeds
    ]
    found = judge_margins(claim, margins, study)
    if reason := _obstacle(claim, seeds[: found["seeds"]]):
        found["verdict"], found["reason"] = NOT_TESTABLE, reason
        found["p_value"] = found["seeds_needed"] = None
    return found


def mark_holm(verdicts: Sequence[Verdict]) -> None:
    """Of one budget's verdicts, those of one source are a family, with the undecided ones."""
    for source in {each["source"] for each in verdicts}:
        family = [each for each in verdicts if each["source"] == source]
        survivors = survives_holm([each["p_value"] or 1.0 for each in family])
        for each, survives in zip(family, survivors, strict=True):
            each["holm"] = None if each["p_value"] is None else survives
