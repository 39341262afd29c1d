import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

from grokadd.grokking.delays import first_step_at, fit_rises, measure_grokking
from grokadd.tasks.addition import carry_counts

STEPS = np.arange(20, 4001, 20)


def rising(midpoint, duration):
    return norm.cdf(STEPS, midpoint, duration / (norm.ppf(0.9) - norm.ppf(0.1)))


def test_a_planted_rise_is_found_through_binomial_noise():
    noisy = np.random.default_rng(0).binomial(200, rising(1500, 600)) / 200
    (rise,) = fit_rises(STEPS, noisy)
    assert (rise.midpoint, rise.duration, rise.sharpness) == pytest.approx((1500, 600, 2.5), 0.03)


def test_a_jump_between_evaluations_has_a_finite_sharpness():
    assert fit_rises(STEPS, 1.0 * (STEPS > 1000))[0].duration == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize(
    ("train", "test", "kind", "delay"),
    [
        (rising(200, 100), rising(3000, 500), "delayed", 2800),
        (rising(2000, 200), rising(2050, 200), "abrupt", 50),
        (rising(300, 100), 0.7 * rising(320, 100), "abrupt", 20),
        (rising(2000, 2500), rising(2100, 2500), "gradual", 100),
        (rising(200, 100), 0.1 * rising(200, 100), "memorised", None),
        (0.3 * rising(200, 100), 0.3 * rising(200, 100), "not learned", None),
        (rising(5, 1), 0.7 * rising(5, 1), "too early to time", None),
        (0.7 * rising(5, 1), 0.7 * rising(5, 1), "too early to time", None),
        (rising(3000, 60), rising(3100, 60), "abrupt", 100),  # a short lag, late in a run
        (rising(200, 100), 0.9 * (STEPS == 2000), "memorised", None),  # one lucky evaluation
    ],
)
def test_kinds_of_learning(train, test, kind, delay):
    found = measure_grokking(STEPS, train, test)
    assert (found.kind, found.delay) == (kind, pytest.approx(delay, abs=2))


LONG = np.arange(100, 30_001, 100)
FLAT = np.zeros(len(LONG))


def jump(at, width=200):
    return expit(2 * (LONG - at) / width)


@pytest.mark.slow
@pytest.mark.parametrize("chance", [0, 1 / 113, 0.1, 0.5])
@pytest.mark.parametrize(
    ("train", "test", "kind", "delay"),
    [
        (jump(1000), jump(12_000), "delayed", 11_000),
        (jump(8000), jump(15_000), "delayed", 7000),
        (jump(20_000), jump(25_000), "delayed", 5000),
        (jump(9000), jump(9100), "abrupt", 100),
        (0.55 * jump(1000), 0.6 * jump(9000), "abrupt", None),
        (jump(1000), FLAT, "memorised", None),
        (FLAT, FLAT, "not learned", None),
    ],
)
def test_the_kind_is_the_same_at_any_chance_level(chance, train, test, kind, delay):
    curves = [chance + (1 - chance) * curve for curve in (train, test)]
    found = measure_grokking(LONG, *curves)
    assert (found.kind, found.delay) == (kind, pytest.approx(delay, abs=10))
    noisy = measure_grokking(LONG, *np.random.default_rng(0).binomial(300, curves) / 300)
    assert (noisy.kind, noisy.delay) == (kind, pytest.approx(delay, abs=60))
    assert (noisy.chance, noisy.collapses) == (pytest.approx(chance, abs=0.03), ())


def test_a_test_curve_that_trails_a_slow_training_curve_is_not_delayed():
    found = measure_grokking(LONG, 1 - np.exp(-LONG / 1000), 1 - np.exp(-LONG / 2500))
    assert found.test.midpoint > 2 * found.train.midpoint
    assert found.kind == "gradual"


def test_a_run_that_never_memorises_has_no_delay():
    found = measure_grokking(LONG, 0.55 * jump(1000), 0.52 * jump(9000))
    assert (found.kind, found.delay, found.memorised_at) == ("abrupt", None, None)


def test_a_chance_level_that_the_curves_do_not_show_can_be_given():
    test = 0.5 * jump(2000)  # the model first learns to give one of the two answers
    assert measure_grokking(LONG, test + 0.5 * jump(4000), test, chance=0.5).kind == "memorised"


@pytest.mark.parametrize("steps", [(5000, 20_000), (5000, 12_000, 20_000)])
def test_separate_jumps_are_timed_apart(steps):
    curve = np.mean([jump(step) for step in steps], axis=0)
    found = measure_grokking(LONG, curve, curve)
    assert [rise.midpoint for rise in found.test_rises] == pytest.approx(steps, abs=5)
    assert (found.kind, found.test, found.delay) == ("abrupt", found.test_rises[0], 0)
    assert found.test.duration == pytest.approx(200 * np.log(9), rel=0.02)


@pytest.mark.parametrize("leaked", [0.3, 0.6, 0.8])
def test_problems_that_are_learned_with_the_training_set_hide_no_later_rise(leaked):
    test = leaked * jump(500) + (1 - leaked) * jump(12_000, 2000)
    found = measure_grokking(LONG, jump(500), np.random.default_rng(0).binomial(500, test) / 500)
    assert (found.kind, found.delay) == ("delayed", pytest.approx(11_500, rel=0.02))


def test_the_shape_of_power_et_al():
    """Division mod 97 (arXiv 2201.02177): memorised before step 1,000, general near 1,000,000."""
    steps = np.geomspace(1, 1e6, 150)
    train, test = (1 / 97 + 96 / 97 * expit(5 * np.log(steps / at)) for at in (400, 4e5))
    found = measure_grokking(steps, train, test)
    assert found.kind == "delayed"
    assert (found.train.midpoint, found.test.midpoint) == pytest.approx((400, 4e5), rel=0.03)


def test_the_shape_of_nanda_et_al():
    """Addition mod 113 (arXiv 2301.05217): a few per cent in test until about epoch 10,000."""
    test = 1 / 113 + 0.04 * jump(150, 40) + 0.95 * jump(11_500, 1800)
    found = measure_grokking(LONG, jump(150, 40), test)
    assert (found.kind, found.test.midpoint) == ("delayed", pytest.approx(11_500, rel=0.02))


def test_first_step_at_a_level():
    assert [first_step_at([5, 10, 15], [0.2, 0.6, 0.4], at) for at in (0.5, 0.9)] == [10, 15]


@pytest.mark.parametrize("operation", ["add", "sub"])
def test_carry_patterns_are_those_of_column_arithmetic(operation):
    rng, expected = np.random.default_rng(0), {}
    ids, correct = rng.integers(10**6, size=500), rng.random(500) < 0.5
    for problem, right in zip(ids.tolist(), correct.tolist(), strict=True):
        (low, high), carry, names = sorted(divmod(problem, 1000)), False, []
        for name in ("units", "tens", "hundreds"):
            (high, top), (low, bottom) = divmod(high, 10), divmod(low, 10)
            carry = top + bottom + carry > 9 if operation == "add" else top - carry < bottom
            names += [name] * carry
        count = expected.setdefault(", ".join(names) or "none", {"correct": 0, "total": 0})
        count["correct"] += right
        count["total"] += 1
    assert carry_counts(np.column_stack(np.divmod(ids, 1000)), correct, operation) == expected
