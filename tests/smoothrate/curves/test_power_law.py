import numpy as np
import pandas as pd
import pytest
from scipy.stats import linregress, t

import smoothrate as sr
from smoothrate.curves.power_law import compare_risks, exponent_of, paired_exponent
from smoothrate.spaces.smoothness import risk_floor, term_variances

SIZES = 2 ** np.arange(8, 17)


def test_one_error_a_size_is_ordinary_regression():
    errors = 3 * SIZES**-0.6 * np.exp(np.random.default_rng(0).normal(0, 0.1, 9))
    law, line = sr.fit_power_law(SIZES, errors), linregress(np.log(SIZES), np.log(errors))
    half = t.ppf(0.975, 7) * line.stderr
    assert law.interval == pytest.approx((-line.slope - half, -line.slope + half))
    assert law.scale == pytest.approx(np.exp(line.intercept))


def test_the_fit_is_to_the_mean_error_not_the_mean_slope():
    errors = np.array([SIZES**-0.2, SIZES**-1.0])
    expected = -np.polyfit(np.log(SIZES), np.log(errors.mean(0)), 1)[0]
    assert sr.fit_power_law(SIZES, errors).exponent == pytest.approx(expected)
    assert expected < 0.25


def lognormal(rng):
    run = rng.normal(0, 0.3, (5, 1)) + rng.normal(0, 0.03, (5, 1)) * np.log(SIZES / 4096)
    return SIZES**-0.5 * np.exp(run + rng.normal(0, 0.2, (5, 9)))


def ideal_estimator(rng, a_dagger):
    """The posterior mean's risk in the sequence model: few terms, so skewed."""
    variances, v = term_variances(a_dagger, 300), 1 / SIZES[:, None]
    truth = rng.standard_normal((5, 1, 300)) * np.sqrt(variances)
    seen = truth + rng.standard_normal((5, 9, 300)) * np.sqrt(v)
    return ((seen * variances / (variances + v) - truth) ** 2).sum(axis=2)


def ideal_exponent(a_dagger):
    return exponent_of(SIZES, [risk_floor(a_dagger, n, 1, 300) for n in SIZES])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "truth", "linked"),
    [
        (lognormal, 0.5, True),
        (lambda rng: ideal_estimator(rng, 1), ideal_exponent(1), True),
        (lambda rng: ideal_estimator(rng, 2), ideal_exponent(2), True),
        (lambda rng: SIZES**-0.5 * rng.gamma(4, size=(5, 9)), 0.5, False),
    ],
)
def test_intervals_cover_with_five_repeats(draw, truth, linked):
    rng, hits = np.random.default_rng(0), []
    for _ in range(600):
        errors = draw(rng)
        table = (SIZES, errors) if linked else (np.tile(SIZES, 5), errors.ravel())
        low, high = sr.fit_power_law(*table).interval
        hits.append(low <= truth <= high)
    assert 0.90 <= np.mean(hits) <= 0.99


def test_irreducible_error_and_the_curvature_warning():
    errors = 0.02 + 4 * SIZES**-0.6
    assert "irreducible" in sr.fit_power_law(SIZES, errors).warning
    for level in (0.02, "fit"):
        law = sr.fit_power_law(SIZES, errors, irreducible=level)
        assert (law.exponent, law.scale, law.irreducible) == pytest.approx((0.6, 4, 0.02), rel=1e-4)
        assert law.warning is None


@pytest.mark.slow
def test_interval_covers_when_the_irreducible_error_is_fitted():
    rng = np.random.default_rng(0)
    tables = (0.02 + 4 * SIZES**-0.6) * np.exp(rng.normal(0, 0.05, (120, 5, 9)))
    intervals = [sr.fit_power_law(SIZES, table, irreducible="fit").interval for table in tables]
    assert np.mean([low <= 0.6 <= high for low, high in intervals]) >= 0.9


@pytest.mark.parametrize(
    ("sizes", "errors", "words"),
    [
        ([1, 2, 2], [3, 2, 1], "at least 3"),
        ([1, 2, 3], [3, 0, 1], "every error at size 2 is 0"),
        ([1, 2, 3], [3, np.nan, 1], "2 different sizes have errors"),
        ([1, 2, 3], [-3, -2, -1], "scikit-learn's negated scores"),
        ([1, 2, 3], [[3, 3.1, 2.9], [2, 2.1, 1.9], [1, 1.1, 0.9]], "square"),
        ([1, 2, 3], [3, 2], "shape"),
    ],
)
def test_refusals(sizes, errors, words):
    with pytest.raises(ValueError, match=words):
        sr.fit_power_law(sizes, errors)


def test_a_table_may_come_either_way_round():
    errors = np.outer([1, 1.04, 0.97, 0.99], SIZES**-0.5)
    square, sizes = errors[:, :4], SIZES[:4]
    frames = pd.DataFrame(square, columns=sizes), pd.DataFrame(square.T, index=sizes)
    laws = [sr.fit_power_law(SIZES, table) for table in (errors, errors.T)]
    laws += [sr.fit_power_law(sizes, table) for table in (square, *frames)]
    assert [law.exponent for law in laws] == pytest.approx([0.5] * 5)


def test_a_perfect_fold_counts_and_a_missing_one_does_not():
    errors = np.array([[8, 4, 2, 0], [7, np.nan, 1, 0], [9, 4, 3, 3]])
    law = sr.fit_power_law([1, 4, 16, 64], errors)
    assert law.exponent == pytest.approx(0.5)
    assert -5 < law.interval[0] < 0.5 < law.interval[1] < 5


def test_a_shallow_curve_above_a_large_irreducible_error_gets_a_warning():
    noise = np.exp(np.random.default_rng(0).normal(0, 0.002, (5, 9)))
    law = sr.fit_power_law(SIZES, (1 + 5 * SIZES**-0.6) * noise)
    assert abs(law.curvature) < 0.1
    assert "--irreducible fit" in law.warning


@pytest.mark.slow
@pytest.mark.parametrize(("repeats", "sizes"), [(1, 3), (1, 5), (5, 3)])
@pytest.mark.parametrize("exponent", [0.05, 0.5])
def test_true_power_laws_seldom_get_a_warning(repeats, sizes, exponent):
    noise = np.random.default_rng(0).normal(0, exponent / 4, (200, repeats, sizes))
    laws = [sr.fit_power_law(SIZES[:sizes], SIZES[:sizes] ** -exponent * np.exp(e)) for e in noise]
    assert np.mean([law.warning is not None for law in laws]) <= 0.09


@pytest.mark.slow
def test_paired_intervals_cover_and_are_tighter():
    sizes = 4.0 ** np.arange(4, 9)
    rng, hits, widths = np.random.default_rng(0), np.zeros(3), np.zeros(2)
    for _ in range(150):
        cheap = sizes**-0.66 * rng.gamma(5, 1 / 5, (40, 5)) * rng.gamma(20, 1 / 20, (40, 1))
        costly = cheap[:8] * 2 * (sizes / 4096) ** 0.04 * rng.gamma(30, 1 / 30, (8, 5))
        found, steadied = compare_risks(sizes, costly, cheap), paired_exponent(sizes, costly, cheap)
        intervals = found.risk_ratio_interval, found.exponent_difference_interval, steadied[1]
        hits += [a < true < b for (a, b), true in zip(intervals, (2, -0.04, 0.62), strict=True)]
        widths += np.ptp(steadied[1]), np.ptp(sr.fit_power_law(sizes, costly).interval)
    assert (hits > 0.9 * 150).all()
    assert (hits < 150).all()
    assert widths[0] < 0.75 * widths[1]
