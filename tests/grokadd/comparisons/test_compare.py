"""`ga.compare`: an idea beside its baseline."""

import math

import numpy as np
import pytest
from scipy import stats
from support import strict_json

import grokadd as ga
from grokadd.comparisons.compare import Timing, judge_arm
from grokadd.comparisons.statistics import exact_interval
from grokadd.runs.plan import resolve

BASE = [300, 320, 280, 400, 350, 310]
NEVER = [None] * 6


def timings(steps):
    return [Timing(0, each or 800, each or 800, each is not None, ([], [])) for each in steps]


@pytest.mark.parametrize(
    ("base", "mine", "speedup", "verdict", "bound"),
    [
        (BASE, [each / 2 for each in BASE], 2, "holds", None),
        (BASE, [each * 2 for each in BASE], 0.5, "fails", None),
        (BASE, [each / 1.05 for each in BASE], 1.05, "negligible", None),
        (BASE[:5], [each / 2 for each in BASE[:5]], 2, "undecided", None),
        (NEVER, [200] * 6, 4, "holds", "lower"),
        (NEVER, [790] * 6, 800 / 790, "holds", "lower"),  # the baseline may have needed far more
        ([200] * 6, NEVER, 0.25, "fails", "upper"),
        ([None, *[400] * 5], [None, *[200] * 5], 2, "undecided", "both"),
        (NEVER, NEVER, 1, "not testable", "both"),
    ],
)
def test_verdicts_and_bounds(base, mine, speedup, verdict, bound):
    arm = judge_arm("mine", resolve({}), timings(mine), timings(base))
    assert (arm.speedup, arm.verdict, arm.bound) == (pytest.approx(speedup), verdict, bound)
    assert arm.interval[0] <= arm.speedup <= arm.interval[1]


@pytest.mark.parametrize("count", [5, 6, 9, 20])
def test_the_interval_is_that_of_the_sign_test(count):
    values = np.random.default_rng(0).normal(size=count)
    expected = stats.quantile_test(values).confidence_interval(0.95)
    ends = np.nan_to_num(expected, nan=math.inf) * [-1 if count < 6 else 1, 1]
    assert exact_interval(values) == pytest.approx(tuple(ends))


# It reaches a low level within a few steps, by chance, so that runs stop at different times.
TINY = {"modulus": 7, "pair_fraction": 0.5, "width": 8, "steps": 6, "eval_every": 2, "stop_at": 0.1}
HERE = {"workers": 1, "device": "cpu", "progress": False}


@pytest.mark.slow
def test_arms_are_tuned_alike_on_other_seeds_and_the_folder_grows(tmp_path, no_figures, caplog):
    arms = {"base": {}, "mine/$1": {"schedule": lambda step, steps: 0.5, "weight_decay": 1.0}}
    found = ga.compare(arms, seeds=2, out=tmp_path, **TINY, **HERE)
    pilots = [ga.load_run(folder) for folder in (tmp_path / "pilots").iterdir()]
    assert sorted(each.settings.weight_decay for each in pilots) == [1] * 6 + [2] * 3 + [4] * 3
    assert {each.settings.seed for each in pilots}.isdisjoint(range(1000))
    for row in found.to_frame().itertuples():
        (folder,) = (tmp_path / "runs").glob(f"{row.arm[:4]}*-seed{row.seed}")
        run = ga.load_run(folder)
        assert (run.settings.lr, run.settings.weight_decay) == (row.lr, row.weight_decay)
        steps = [each["step"] for each in run.history if each["unmirrored"]["accuracy"] >= 0.1]
        assert steps[0] - 2 < row.steps <= steps[0] if steps else row.steps == 6
        assert not list(folder.glob("*.png"))
    assert (found["base"].speedup, found["mine/$1"].interval) == (1, (0, math.inf))
    assert len(found.plot().lines) == 4
    assert strict_json(tmp_path / "result.json")["arms"]["mine/$1"]["interval"] == [0, None]

    assert len(ga.compare(arms, seeds=3, out=tmp_path, **TINY, **HERE)["base"].timings) == 3
    assert "reusing 4 of 6 runs" in caplog.text
    arms["mine/$1"]["schedule"] = lambda step, steps: 0.25
    with pytest.raises(ga.InputError, match="other code"):
        ga.compare(arms, seeds=3, out=tmp_path, **TINY, **HERE)


@pytest.mark.parametrize(
    ("arms", "words"),
    [
        ({"base": {}}, "number of arms"),
        ([{}, {}], "dict of settings"),
        ({"a": {}, "A": {}}, "but for case"),
        ({"a": {}, "b": {"seed": 1}}, "all must share"),
        ({"a": {}, "b": {"weight_deacy": 1}}, "weight_decay"),
        ({"a": {}, "b": {"metrics": {"m": lambda model: "x"}}}, "one number"),
        ({"a": {}, "b": {"loss": lambda logits, targets: logits}}, "arm 'b', your loss gave"),
        ({"a": {}, "b": {"gradient_filter": lambda: lambda model: 0}}, "arm 'b'.*TypeError"),
    ],
)
def test_bad_arms_are_refused_before_anything_is_written(arms, words, tmp_path):
    with pytest.raises(ga.InputError, match=words):
        ga.compare(arms, out=tmp_path / "out", **TINY, **HERE)
    assert not (tmp_path / "out").exists()
