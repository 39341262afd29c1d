"""`measure_grokking` on curves that fall after they rise, and on input that is no curve."""

import numpy as np
import pytest
from scipy.stats import norm

import grokadd as ga
from grokadd.grokking.delays import Collapse

STEPS = np.arange(50, 30_001, 50)


def rising(midpoint, spread, steps=STEPS):
    return norm.cdf(steps, midpoint, spread)


def fallen(curve, level, start, end=np.inf):
    return np.where((start <= STEPS) & (end > STEPS), level, curve)


TRAIN, TEST = rising(300, 60), rising(1200, 100)


@pytest.mark.parametrize(
    ("train", "test", "collapses"),
    [
        (TRAIN, TEST, []),
        (fallen(TRAIN, 0.01, 2000), fallen(TEST, 0.03, 2000), [(2000, None, 0.01, 0.03)]),
        (TRAIN, fallen(TEST, 0.6, 2000), [(2000, None, 1, 0.6)]),
        (TRAIN, fallen(TEST, 0.6, 2000, 2100), []),  # neither deep nor lasting
        (
            fallen(TRAIN, 0.1, 2000, 2050),
            fallen(fallen(TEST, 0.2, 2000, 20_000), 0.3, 25_000, 25_050),
            [(2000, 20_000, 0.1, 0.2), (25_000, 25_050, 1, 0.3)],
        ),
        (fallen(TRAIN, 0.1, 550, 650), TEST, [(550, 650, 0.1, pytest.approx(0, abs=1e-6))]),
    ],
)
def test_the_first_rise_is_measured_and_each_collapse_is_listed(train, test, collapses):
    found = ga.measure_grokking(STEPS, train, test)
    assert found.kind == "delayed"
    assert (found.train.midpoint, found.test.midpoint) == pytest.approx((300, 1200), abs=2)
    assert found.collapses == tuple(Collapse(*collapse) for collapse in collapses)


def test_a_collapse_is_reported_when_the_rise_cannot_be_timed():
    found = ga.measure_grokking([1, 2, 3], [1, 1, 0], [1, 1, 0])
    assert (found.kind, found.collapses) == ("too early to time", (Collapse(3, None, 0, 0),))


def test_a_fall_to_chance_on_two_classes_is_a_collapse():
    test = fallen(0.5 + 0.4 * TEST, 0.5, 9000, 9100)
    assert ga.measure_grokking(STEPS, 0.5 + TRAIN / 2, test).collapses == (
        Collapse(9000, 9100, 1, 0.5),
    )


def test_sampling_noise_is_no_collapse():
    rng = np.random.default_rng(0)
    noisy = (rng.binomial(200, 0.7 * curve) / 200 for curve in (TRAIN, TEST))
    assert ga.measure_grokking(STEPS, *noisy).collapses == ()


def test_evaluations_on_a_log_scale():
    steps = np.r_[0, np.geomspace(1, 1e6, 120)]
    found = ga.measure_grokking(steps, rising(100, 30, steps), rising(50_000, 9000, steps))
    assert (found.train.midpoint, found.test.midpoint) == pytest.approx((100, 50_000), rel=0.01)
    assert found.train.duration == pytest.approx(30 * 2 * norm.ppf(0.9), rel=0.01)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"steps": [1, 3, 2]}, "step 2 follows 3"),
        ({"steps": [1, 1, 2]}, "step 1 follows 1"),
        ({"steps": [-1, 1, 2]}, "count them up from 0"),
        ({"steps": []}, "steps is not a flat list"),
        ({"train": [0, 50, 100]}, "not percentages"),
        ({"train": [0, 1]}, "2 values for 3 steps"),
        ({"train": [[0], [1], []]}, "train is not a flat list"),
        ({"test": ["a", "b", "c"]}, "test is not a flat list"),
        ({"test": None}, "test is not a flat list"),
        ({"test": [0, np.nan, 1]}, "NaN"),
        ({"chance": 50}, "chance is 50"),
    ],
)
def test_refusals(changed, words):
    with pytest.raises(ga.InputError, match=words):
        ga.measure_grokking(**{"steps": [1, 2, 3], "train": [0, 1, 1], "test": [0, 0, 1]} | changed)
