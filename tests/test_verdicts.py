"""The rule that judges a claim, on margins whose truth is known."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from grokadd.analysis.grokking import Grokking, Rise
from grokadd.reports.published import BY_CELL
from grokadd.studies import t_rule
from grokadd.studies.catalogue import STUDIES
from grokadd.studies.claims import Claim, judge, margins_of, mark_holm
from grokadd.studies.margins import sooner
from grokadd.studies.statistics import (
    STAGES,
    Arrival,
    seeds_to_decide,
    share_interval,
    survives_holm,
)
from grokadd.studies.summaries import learning_cells

ANY = Claim("", "", lambda runs: None, smallest=1.0)
CLAIMS = {claim.text: claim for study in STUDIES.values() for claim in study.claims}


@pytest.mark.parametrize(
    ("margins", "verdict", "seeds"),
    [
        ([5, 6, 7, 8, 9], "undecided", 5),
        ([5, 6, 7, 8, 9, 0.1], "holds", 6),
        ([0] * 6, "fails", 6),  # no difference can be decided
        ([-3, 0.9, 0, 0, 0, 0], "fails", 6),
        ([5, 6, 7, 8, 9, None], "undecided", 6),
        ([-5, -6, -7, -8, -9, None], "undecided", 6),
        ([-1, None, *[5] * 9], "undecided", 6),  # there is no look at 11 seeds
        ([-1, None, *[5] * 10], "holds", 12),
        ([-1, -1, -1, *[5] * 9], "undecided", 12),
        ([*[5] * 6, *[-5] * 6], "holds", 6),  # the first look that decides stands
    ],
)
def test_verdicts(margins, verdict, seeds):
    found = judge("", ANY, margins)
    assert (found["verdict"], found["seeds"]) == (verdict, seeds)


def _censored_lead(rng, size):
    """Two arms that are alike, and miss their goal a third of the time."""

    def run(step):
        return SimpleNamespace(arrival=lambda _: Arrival(step if step <= 100 else None, 100))

    margin, _ = sooner(0.9, "a", "b")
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
    rng, claim = np.random.default_rng(0), Claim("", "", ANY.margin)
    draws = ([m and m + shift for m in world(rng, max(STAGES))] for _ in range(studies))
    return np.mean([judge("", claim, margins)["verdict"] == "holds" for margins in draws])


@pytest.mark.parametrize("world", WORLDS.values(), ids=WORLDS)
def test_a_false_claim_holds_at_most_5_percent_of_the_time_over_all_looks(world):
    assert _share_that_holds(world) <= 0.05


def test_a_true_claim_usually_holds_and_the_looks_spend_under_5_percent():
    assert _share_that_holds(WORLDS["normal"], shift=1, studies=200) > 0.85
    assert sum(stats.binom.cdf(rank - 1, seeds, 0.5) for seeds, rank in STAGES.items()) < 0.05


def test_holm_steps_down_and_counts_undecided_claims():
    assert survives_holm([0.04, 0.012, 0.03, 0.016]) == [False, True, False, True]
    family = [judge("", ANY, margins) for margins in ([5] * 12, [5] * 6, [-5, 5] * 3)]
    mark_holm(family)
    assert [each["holm"] for each in family] == [True, False, None]
    assert family[0]["p_value"] == pytest.approx(6 / 2**12)


def test_the_seeds_that_an_open_claim_needs_would_usually_decide_it():
    needed = seeds_to_decide(17, 24)
    enough = stats.binom.isf(0.05 / 3, needed, 0.5)
    assert stats.binom.sf(enough, needed, 18 / 26) == pytest.approx(0.8, abs=0.06)
    assert judge("", ANY, [-5, 5] * 3)["seeds_needed"] is None


@pytest.mark.parametrize("successes", [0, 2, 6])
def test_shares_have_exact_intervals(successes):
    exact = stats.binomtest(successes, 6).proportion_ci(method="exact")
    assert share_interval(successes, 6) == pytest.approx(tuple(exact))


def test_a_run_that_never_arrives_is_not_counted_as_arriving_at_its_last_step():
    late, never = Arrival(100, 100), Arrival(None, 100)
    assert learning_cells([1, 0.5], [Arrival(20, 100), never])[2:] == ["1 of 2", "≥ 60"]
    assert learning_cells([1, 0.5], [Arrival(20, 100), late])[2:] == ["2 of 2", "60"]


@pytest.mark.parametrize(
    ("margins", "verdict"),
    [
        ([5, 6, 7], "holds"),
        ([-5, -6, -7], "fails"),
        ([0, 0, 0], "fails"),
        ([1, 2, 9], "undecided"),
        ([5, 5.1], "undecided"),
        ([5, 6, 7, None], "undecided"),
    ],
)
def test_the_t_rule_of_early_folders(margins, verdict):
    found = t_rule.judge("", ANY, margins, len(margins))
    assert found["verdict"] == verdict
    if len(known := {m for m in margins if m is not None}) > 1:
        high = stats.ttest_1samp(list(known), 0).confidence_interval().high
        assert found["mean"] + found["half_width"] == pytest.approx(high)


def as_published(arm):
    """A run that behaves as the paper tells it."""
    for level in ("adamw", "dropout", "every-token"):
        arm = "64x4" if arm == level else arm.removeprefix(f"{level}-")
    strong = arm.removesuffix("-small") in ("1d+3d", "3d+1d", "2d+3d", "3d+2d", "mix", "64x4")
    overall = {"32x4": 0.08, "32x8": 0.1, "64x4": 0.95, "frozen": 0.98, "r2l": 0.6}.get(arm, 0.999)
    r2 = {"free": 0.37}.get(arm, 0.3 if strong else 0.1)
    rise, early = Rise(600, 100 if strong else 900), arm in ("free", "helix")
    ablation = {name: {"removed": 0.5} for name in ("principal", "random", "matched")}
    ablation["helix"] = {"removed": 0.1}
    return SimpleNamespace(
        diverged=False,
        budget=1000,
        cells=(arm,),
        accuracy=lambda *cells: BY_CELL.get(arm, {}).get(cells[0], 20) / 100 if cells else overall,
        helix={"r2": r2, "r2_paper": r2, "circular": r2, "verdict": "circle"},
        grokking=Grokking("", Rise(100, 50), rise),
        sharpness=rise.sharpness,
        curves={"step": [550, 650, 1000], "circular": [0.04, r2, r2], "train": [1, 1, 1]},
        arrival=lambda _, cell="": Arrival(500 if cell == "3d+1d" or early else 900, 1000),
        patching={"10": {"ablation": ablation, "rotation": {"problems": 9, "helix": {"moved": 1}}}},
    )


def verdict_of(claim, seeds):
    return judge("", claim, margins_of(claim, seeds))["verdict"]


@pytest.mark.parametrize("claim", CLAIMS.values(), ids=CLAIMS)
def test_each_claim_holds_in_the_papers_world_but_not_in_a_flat_one(claim):
    story = {arm: as_published(arm) for arm in claim.arms}
    assert verdict_of(claim, [story] * 6) == "holds"
    flat = as_published("flat")
    flat.grokking, flat.accuracy = Grokking("", Rise(800, 99), Rise(800, 99)), lambda *_: 1
    flat.arrival, flat.helix["verdict"] = lambda *_: Arrival(900, 1000), "periodic"
    flat.patching["10"]["ablation"]["helix"]["removed"] = 0.5
    flat.patching["10"]["rotation"]["helix"]["moved"] = 0
    assert verdict_of(claim, [dict.fromkeys(story, flat)] * 6) == "fails"
    assert verdict_of(claim, [*[story] * 5, {}, story]) == "undecided"
    diverged = story | {claim.arms[0]: SimpleNamespace(diverged=True)}
    assert verdict_of(claim, [*[story] * 5, diverged]) == "undecided"


def test_a_large_r2_without_a_circle_supports_no_helix_claim():
    claim = CLAIMS["A free embedding strengthens the helix"]
    story = {arm: as_published(arm) for arm in claim.arms}
    story["free"].helix["verdict"] = "none"
    assert verdict_of(claim, [story] * 6) == "fails"


def test_the_paper_has_15_claims_and_early_folders_keep_their_20():
    assert sum(claim.source == "paper" for claim in CLAIMS.values()) == 15
    stored = [claim for name in list(STUDIES)[:6] for claim in t_rule.claims_of(name)]
    story = {arm: as_published(arm) for claim in stored for arm in claim.arms}
    margins = {claim.text: claim.margin(story) for claim in stored}
    assert len(margins) == 20
    assert margins["The curriculum learns sooner"] == margins["3d+1d is learned first"] == 400
    assert margins["A free embedding raises R²"] == pytest.approx(0.27)
