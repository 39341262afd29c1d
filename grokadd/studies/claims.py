"""How a claim is judged. Each is stated as a margin that is positive if the claim is true.

A margin is taken within each seed. A claim holds if the 95% t interval of its mean lies above zero,
fails if it lies at or below zero, and is otherwise undecided.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from scipy.special import stdtrit

from grokadd.studies.outcomes import Seed

MIN_SEEDS = 3


@dataclass(frozen=True)
class Claim:
    text: str
    measure: str  # what the margin is, in words
    margin: Callable[[Seed], float | None]


class Verdict(TypedDict):
    study: str
    claim: str
    measure: str
    margins: list[float | None]  # of each seed
    mean: float | None
    half_width: float | None
    verdict: str  # "holds", "fails" or "undecided"


def mean_interval(values: Iterable[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% interval."""
    data = np.array(list(values), dtype=float)
    if len(data) < 2:
        return float(data[0]), None
    half = stdtrit(len(data) - 1, 0.975) * data.std(ddof=1) / np.sqrt(len(data))
    return float(data.mean()), float(half)


def judge(study: str, claim: Claim, seeds: list[Seed]) -> Verdict:
    margins = []
    for runs in seeds:
        try:
            margins.append(claim.margin(runs))
        except KeyError:  # a run is missing
            margins.append(None)
    known = [margin for margin in margins if margin is not None]
    mean, half = mean_interval(known) if known else (None, None)
    verdict = "undecided"
    if mean is not None and half is not None and len(known) == len(seeds) >= MIN_SEEDS:
        if mean - half > 0:
            verdict = "holds"
        elif mean + half <= 0:
            verdict = "fails"
    return Verdict(
        study=study,
        claim=claim.text,
        measure=claim.measure,
        margins=margins,
        mean=mean,
        half_width=half,
        verdict=verdict,
    )
