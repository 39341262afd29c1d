"""The rule of study folders whose `config.json` names none: a t interval over three seeds or more.

Its error rate is not controlled on bimodal outcomes, and its helix claims rest on `r2`, which
detects no helix. It is kept so that those folders keep their verdicts.
"""

from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from grokadd.studies import margins
from grokadd.studies.arms import BASELINE, EQUAL_SIZED, IMBALANCED, SAME_DIGIT
from grokadd.studies.catalogue import STUDIES
from grokadd.studies.claims import Claim, Verdict, undecided
from grokadd.studies.outcomes import Seed
from grokadd.studies.statistics import Margins

METHOD = (
    "This folder keeps the rule that it began with: a claim holds if the 95% t interval of its "
    "mean margin lies above zero, fails if it lies at or below zero, and is otherwise undecided, "
    "as it is with under three seeds."
)
_FEWEST_SEEDS = 3


def _in_steps(measure: str, arm: str, claim: Claim) -> Claim:
    def margin(runs: Seed) -> float | None:
        share = claim.margin(runs)
        return None if share is None else share * runs[arm].budget / 100

    return replace(claim, measure=measure, margin=margin)


def claims_of(study: str) -> list[Claim]:
    claims = list(STUDIES[study].claims)
    r2 = margins.helix_figure("r2")
    if study == "depth":
        measure = "its lead over the next cell to 50%, at (64, 16); steps"
        claims[2] = _in_steps(measure, "64x16", claims[2])
    elif study == "cells":
        claims[2:5] = [
            Claim(
                "Imbalanced cells form more of a helix",
                "r2, imbalanced minus same-digit",
                *margins.contrast(r2, IMBALANCED, SAME_DIGIT),
            ),
            Claim(
                "They do so at equal training size too",
                "the same, on 6,480 to 7,200 problems each",
                *margins.contrast(r2, *EQUAL_SIZED),
                source="ours",
            ),
        ]
    elif study == "curriculum":
        claims[0] = _in_steps("steps to 90%, at once minus free", BASELINE, claims[0])
        claims[4] = Claim(
            "A free embedding raises R²",
            "r2_paper, free minus frozen",
            *margins.contrast(margins.helix_figure("r2_paper"), ["free"], ["frozen"]),
        )
    elif study == "patching":
        del claims[-1]
    return [replace(claim, smallest=0.0) for claim in claims]


def judge(study: str, claim: Claim, values: Margins, repeats: int) -> Verdict:
    found = undecided(study, claim, values)
    known = [value for value in values if value is not None]
    if len(known) > 1:
        mean = float(np.mean(known))
        half = float(stdtrit(len(known) - 1, 0.975) * np.std(known, ddof=1) / np.sqrt(len(known)))
        found["half_width"], found["low"], found["high"] = half, mean - half, mean + half
        if len(known) == repeats >= _FEWEST_SEEDS and not mean - half <= 0 < mean + half:
            found["verdict"] = "holds" if mean - half > 0 else "fails"
    return found
