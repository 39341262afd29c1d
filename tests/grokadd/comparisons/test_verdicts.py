"""The rule that judges a claim, on margins whose truth is known."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from grokadd.comparisons.outcomes import Outcome
from grokadd.comparisons.settings import StudySettings
from grokadd.comparisons.statistics import (
    COVERAGE,
    STAGES,
    Arrival,
    learning_cells,
    seeds_to_decide,
    share_interval,
    survives_holm,
)
from grokadd.comparisons.verdicts import Claim, Measure, judge, judge_margins, mark_holm
from grokadd.paper.catalogue import STUDIES
from grokadd.paper.margins import sooner
from grokadd.tasks.published import BY_CELL, HELIX
from grokadd.tasks.settings import CELLS

ANY = Claim("", "", Measure(lambda runs: None, ()), smallest=1.0)
CLAIMS = {claim.text: claim for study in STUDIES.values() for claim in study.claims}
NUMBERED = {claim.number: claim for claim in CLAIMS.values() if claim.number}


@pytest.mark.parametrize(
    ("margins", "verdict", "seeds"),
    [
        ([5, 6, 7, 8, 9], "undecided", 5),
        ([5, 6, 7, 8, 9, 0.1], "holds", 6),
        ([0] * 6, "negligible", 6),
        ([0.003, 0.1, 0.2, 0.3, 0.4, 0.51], "negligible", 6),  # above zero, by too little
        ([-0.1] * 6, "negligible", 6),
        ([-3, -0.1, -0.1, -0.1, -0.1, -0.1], "fails", 6),
        ([-3, 0.9, 0, 0, 0, 0], "undecided", 6),
        ([5, 6, 7, 8, 9, None], "undecided", 6),
        ([-5, -6, -7, -8, -9, None], "undecided", 6),
        ([-1, None, *[5] * 9], "undecided", 6),  # there is no look at 11 seeds
        ([-1, None, *[5] * 10], "holds", 12),
        ([-1, -1, -1, *[5] * 9], "undecided", 12),
        ([*[5] * 6, *[-5] * 6], "holds", 6),  # the first look that decides stands
    ],
)
def test_verdicts(margins, verdict, seeds):
    found = judge_margins(ANY, margins)
    assert (found["verdict"], found["seeds"]) == (verdict, seeds)


def test_the_default_number_of_seeds_can_give_a_verdict():
    assert judge_margins(ANY, [5] * StudySettings.repeats)["verdict"] == "holds"


def _censored_lead(rng, size):
    """Two arms that are alike, and miss their goal a third of the time."""

    def run(step):
        return SimpleNamespace(arrival=lambda _: Arrival(step if step <= 100 else None, 100))

    margin = sooner(0.9, "a", "b").margin
    times = 1 + rng.exponential(90, (size, 2)).astype(int)
    return [margin({"a": run(a), "b": run(b)}) for a, b in times]


def _plateaus(rng, size):
    return rng.choice([28, 84, 99], size, p=[0.2, 0.4, 0.4]) + rng.normal(0, 0.3, size)


WORLDS = {  # in each, the median margin is zero
    "normal": lambda rng, size: rng.standard_normal(size),
    "skewed": lambda rng, size: 20 * (rng.exponential(1, size) - math.log(2)),
    "bimodal": lambda rng, size: _plateaus(rng, size) - _plateaus(rng, size),
    "lopsided": lambda rng, size: rng.choice([-1.5, 60], size) + rng.normal(0, 0.1, size),
    "censored": _censored_lead,
}


def _share_that_holds(world, shift=0.0, studies=1500):
    rng, claim = np.random.default_rng(0), replace(ANY, smallest=1e-9)
    draws = ([m and m + shift for m in world(rng, max(STAGES))] for _ in range(studies))
    return np.mean([judge_margins(claim, margins)["verdict"] == "holds" for margins in draws])


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS.values(), ids=WORLDS)
def test_a_false_claim_holds_at_most_5_percent_of_the_time_over_all_looks(world):
    assert _share_that_holds(world) <= 0.05


def test_a_true_claim_usually_holds_and_the_looks_spend_under_5_percent():
    assert _share_that_holds(WORLDS["normal"], shift=1, studies=200) > 0.85
    assert sum(stats.binom.cdf(rank - 1, seeds, 0.5) for seeds, rank in STAGES.items()) < 0.05


def test_the_stated_coverage_is_that_of_the_three_looks():
    ways, seen = np.ones(1), 0  # the chance of each count of seeds above the median, so far covered
    for seeds, rank in STAGES.items():
        ways = np.convolve(ways, stats.binom.pmf(range(seeds - seen + 1), seeds - seen, 0.5))
        ways[:rank], ways[-rank:], seen = 0, 0, seeds
    assert ways.sum() == pytest.approx(COVERAGE, abs=5e-4)


def test_holm_steps_down_and_counts_undecided_claims():
    assert survives_holm([0.04, 0.012, 0.03, 0.016]) == [False, True, False, True]
    family = [judge_margins(ANY, margins) for margins in ([5] * 12, [5] * 6, [-5, 5] * 3)]
    mark_holm(family)
    assert [each["holm"] for each in family] == [True, False, None]
    assert family[0]["p_value"] == pytest.approx(6 / 2**12)


def test_the_seeds_that_an_open_claim_needs_would_usually_decide_it():
    needed = seeds_to_decide(17, 24)
    enough = stats.binom.isf(0.05 / 3, needed, 0.5)
    assert stats.binom.sf(enough, needed, 18 / 26) == pytest.approx(0.8, abs=0.06)
    assert judge_margins(ANY, [-5, 5] * 3)["seeds_needed"] is None


@pytest.mark.parametrize("successes", [0, 2, 6])
def test_shares_have_exact_intervals(successes):
    exact = stats.binomtest(successes, 6).proportion_ci(method="exact")
    assert share_interval(successes, 6) == pytest.approx(tuple(exact))


def test_a_run_that_never_arrives_is_not_counted_as_arriving_at_its_last_step():
    late, never = Arrival(100, 100), Arrival(None, 100)
    assert learning_cells([1, 0.5], [Arrival(20, 100), never])[2:] == ["1 of 2", "≥ 60"]
    assert learning_cells([1, 0.5], [Arrival(20, 100), late])[2:] == ["2 of 2", "60"]


STEPS = np.arange(25, 1001, 25)


def curve(final, midpoint=500, duration=100):
    return tuple(final * stats.norm.cdf(2.56 * (STEPS - midpoint) / duration))


def run(final=0.97, midpoint=500, duration=100, r2=0.1, trained=CELLS, cells=None, **changes):
    """A record of 1,000 steps. `cells` gives some their own final accuracy and midpoint."""
    by_cell = dict.fromkeys(CELLS, (final, midpoint)) | (cells or {})
    counts = {cell: {"correct": 1e4 * own[0], "total": 1e4} for cell, own in by_cell.items()}
    test = curve(final, midpoint, duration)
    curves = {"step": tuple(STEPS), "train": curve(1, 200), "test": test}
    curves |= {cell: curve(*own, duration) for cell, own in by_cell.items()}
    ablation = {name: {"removed": 0.5} for name in ("principal", "random", "matched", "helix")}
    fields = {
        "cells": trained, "budget": 1000, "steps": 1000, "phase_change": 0, "epoch_steps": 1,
        "training_set": (1, 0), "curves": curves | {"circular": curve(r2, midpoint, duration)},
        "test": {"correct": 1e4 * final, "total": 1e4, "cells": counts},
        "helix": {"r2_paper": r2, "circular": r2, "verdict": "none"},
        "patching": {"10": {"ablation": ablation, "rotation": {"problems": 9}}},
        "embeddings": (), "machine": {}, "produced_by": {},
    }  # fmt: skip
    fields["patching"]["10"]["rotation"]["helix"] = {"moved": 0}
    return Outcome(**fields | changes)


def as_published(arm):
    """A run that behaves as the paper tells it."""
    for level in ("adamw", "dropout", "every-token"):
        arm = "64x4" if arm == level else arm.removeprefix(f"{level}-")
    arm = arm.removesuffix("-small")
    strong = arm not in ("1d+1d", "2d+1d", "2d+2d", "3d+3d", "r2l")
    finals = {"32x4": 0.08, "32x8": 0.1, "64x4": 0.95, "frozen": 0.98, "1d+1d": 0, "2d+1d": 0.1}
    midpoint = 450 if arm in ("free", "helix") else 550
    cells = {cell: (percent / 100, midpoint) for cell, percent in BY_CELL.get(arm, {}).items()}
    if arm == "64x16":
        cells = dict.fromkeys(("3d+1d", "3d+3d"), (1, 300))
    r2 = HELIX.get(arm, [0.3 if strong else 0.1])[0]
    found = run(finals.get(arm, 0.999), midpoint, 100 if strong else 400, r2, cells=cells)
    found.helix["verdict"] = "circle"
    found.patching["10"]["ablation"]["helix"]["removed"] = 0.1
    found.patching["10"]["rotation"]["helix"]["moved"] = 1
    return found


def verdict_of(claim, seeds):
    return judge(claim, seeds)["verdict"]


@pytest.mark.slow
@pytest.mark.parametrize("claim", CLAIMS.values(), ids=CLAIMS)
def test_each_claim_holds_in_the_papers_world_but_not_in_a_flat_one(claim):
    story = {arm: as_published(arm) for arm in claim.arms}
    assert verdict_of(claim, [story] * 6) == "holds"
    flat = dict.fromkeys(story, run(0.93, midpoint=200))
    assert verdict_of(claim, [flat] * 6) in ("fails", "negligible")
    assert verdict_of(claim, [*[story] * 5, {}, story]) == "undecided"
    diverged = story | {claim.arms[0]: run(test={})}
    assert verdict_of(claim, [*[story] * 5, diverged]) == "undecided"


def test_the_paper_has_13_claims_and_its_own_figures_give_their_published_margins():
    assert sorted(NUMBERED) == list(range(1, 14))
    for number in (7, 11):
        story = {arm: as_published(arm) for arm in NUMBERED[number].arms}
        assert NUMBERED[number].measure.margin(story) == pytest.approx(NUMBERED[number].published)


def test_a_claim_about_the_end_is_not_testable_while_an_arm_still_learns():
    rising = {"32x16": run(0.85, midpoint=800, duration=300), "64x4": run(0.997)}
    found = judge(NUMBERED[1], [rising] * 6)
    assert (found["verdict"], found["at_budget"]) == ("not testable", "fails")
    assert found["reason"] == "not converged: 32x16"
    stopped = rising | {"32x16": replace(rising["32x16"], steps=999)}
    assert verdict_of(NUMBERED[1], [stopped] * 6) == "fails"
    assert verdict_of(NUMBERED[1], [rising | {"32x16": run(0.85)}] * 6) == "fails"


def test_arms_at_the_ceiling_cannot_be_compared():
    found = judge(NUMBERED[10], [{"free": run(0.9999), "frozen": run(0.9975)}] * 6)
    assert (found["verdict"], found["at_budget"]) == ("not testable", "negligible")
    assert verdict_of(NUMBERED[10], [{"free": run(0.9999), "frozen": run(0.98)}] * 6) == "holds"


def test_a_circle_that_forms_long_after_the_rise_or_never_is_not_in_step():
    story = {arm: as_published(arm) for arm in NUMBERED[8].arms}
    early = run(midpoint=150, helix=story["mix"].helix)
    early.curves["circular"] = curve(0.3, 800)
    assert verdict_of(NUMBERED[8], [dict.fromkeys(story, early)] * 6) == "fails"
    for each in story.values():
        each.helix["verdict"] = "periodic"
    assert verdict_of(NUMBERED[8], [story] * 6) == "fails"
