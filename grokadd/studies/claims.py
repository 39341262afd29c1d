"""How a claim is judged. Each is stated as a margin that is positive if the claim is true.

A margin is taken within each seed. A claim holds if the interval of its median lies above zero, and
otherwise fails if that interval lies below the smallest effect that would matter. It is judged at
each of `STAGES`, and the first that decides it stands.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import TypedDict

from grokadd.studies.outcomes import Seed
from grokadd.studies.statistics import (
    STAGES,
    Margins,
    median_interval,
    seeds_to_decide,
    sign_test,
    survives_holm,
)

Margin = Callable[[Seed], float | None]


@dataclass(frozen=True)
class Claim:
    text: str
    measure: str  # what the margin is, in words
    margin: Margin
    arms: tuple[str, ...] = ()  # those that it reads
    smallest: float = 0.0  # the least margin that would matter
    source: str = "paper"  # or "ours"
    published: float | None = None  # the margin in the paper's tables


class Verdict(TypedDict):
    study: str
    claim: str
    source: str
    measure: str
    budget: int | None
    verdict: str  # "holds", "fails" or "undecided"
    seeds: int  # that the verdict rests on
    margins: list[float | None]  # of each of them
    median: float | None
    mean: float | None
    half_width: float | None  # under the t rule alone
    low: float | None  # None if the interval has no such end
    high: float | None
    smallest: float
    published: float | None
    p_value: float | None  # allowing for both directions and for every look
    holm: bool | None
    seeds_needed: int | None


def margins_of(claim: Claim, seeds: Sequence[Seed]) -> list[float | None]:
    """Of the seeds before the first that lacks a run, so that no seed is passed over."""
    margins: list[float | None] = []
    for runs in seeds:
        if any(arm not in runs for arm in claim.arms):
            break
        diverged = any(runs[arm].diverged for arm in claim.arms)
        margins.append(None if diverged else claim.margin(runs))
    return margins


def undecided(study: str, claim: Claim, margins: Margins) -> Verdict:
    known = [margin for margin in margins if margin is not None]
    return Verdict(
        study=study,
        claim=claim.text,
        source=claim.source,
        measure=claim.measure,
        budget=None,
        verdict="undecided",
        seeds=len(margins),
        margins=list(margins),
        median=median(known) if known else None,
        mean=fmean(known) if known else None,
        half_width=None,
        low=None,
        high=None,
        smallest=claim.smallest,
        published=claim.published,
        p_value=None,
        holm=None,
        seeds_needed=None,
    )


def _agreeing(margins: Margins, smallest: float) -> dict[str, int]:
    known = [margin for margin in margins if margin is not None]
    return {"holds": sum(m > 0 for m in known), "fails": sum(m < smallest for m in known)}


def judge(study: str, claim: Claim, margins: Margins) -> Verdict:
    found = undecided(study, claim, margins)
    looks = [margins[:count] for count in STAGES if count <= len(margins)]
    for seen in looks:
        low, high = median_interval(seen)
        found = undecided(study, claim, seen)
        found["low"], found["high"] = (end if math.isfinite(end) else None for end in (low, high))
        if low > 0 or high < claim.smallest:
            found["verdict"] = verdict = "holds" if low > 0 else "fails"
            tests = (sign_test(_agreeing(m, claim.smallest)[verdict], len(m)) for m in looks)
            found["p_value"] = min(1.0, 2 * len(STAGES) * min(tests))
            return found
    needed = seeds_to_decide(max(_agreeing(margins, claim.smallest).values()), len(margins))
    found["seeds_needed"] = needed and max(needed, len(margins) + 1)
    return found


def mark_holm(verdicts: Sequence[Verdict]) -> None:
    """Of one budget's verdicts, those of one source are a family, with the undecided ones."""
    for source in {each["source"] for each in verdicts}:
        family = [each for each in verdicts if each["source"] == source]
        survivors = survives_holm([each["p_value"] or 1.0 for each in family])
        for each, survives in zip(family, survivors, strict=True):
            each["holm"] = None if each["p_value"] is None else survives
