import numpy as np
import pytest
from scipy.stats import norm

from grokadd.analysis.grokking import first_step_at, fit_rise, measure_grokking
from grokadd.tasks.carries import carry_counts

STEPS = np.arange(20, 4001, 20)


def rising(midpoint, duration):
    return norm.cdf(STEPS, midpoint, duration / (norm.ppf(0.9) - norm.ppf(0.1)))


def test_a_planted_rise_is_found_through_binomial_noise():
    noisy = np.random.default_rng(0).binomial(200, rising(1500, 600)) / 200
    rise = fit_rise(STEPS, noisy)
    assert (rise.midpoint, rise.duration, rise.sharpness) == pytest.approx((1500, 600, 2.5), 0.03)


def test_a_jump_between_evaluations_has_a_finite_sharpness():
    assert fit_rise(STEPS, STEPS > 1000).duration == pytest.approx(20, rel=0.01)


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
    ],
)
def test_kinds_of_learning(train, test, kind, delay):
    found = measure_grokking(STEPS, train, test)
    assert (found.kind, found.delay) == (kind, pytest.approx(delay, abs=2))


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
