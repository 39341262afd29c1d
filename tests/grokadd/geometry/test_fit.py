import numpy as np
import pytest
from scipy.stats import binomtest

import grokadd as ga
from grokadd.geometry.fit import circle_coordinates, circular_share, helix_r2
from grokadd.runs.report import wilson_interval

A = np.arange(100)
CIRCLE = np.column_stack([np.sin(2 * np.pi * A / 10), np.cos(2 * np.pi * A / 10)])


def test_a_planted_helix():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 3)))[0].T
    matrix = np.column_stack([A / 50, CIRCLE]) @ rotation + 7
    fit = ga.fit_helix(matrix, periods=[10])
    assert (fit.r2, fit.p_value) == pytest.approx((1, 0.001))
    radii = np.hypot(*circle_coordinates(matrix, 10).T)
    assert radii / radii[0] == pytest.approx(np.ones(100))


def test_a_straight_line_scores_low_by_the_papers_formula():
    fit = ga.fit_helix(A[:, None])
    assert (fit.r2, fit.linear, fit.r2_paper) == pytest.approx((1, 1, 0.257), abs=1e-3)


def test_against_least_squares_and_the_fft():
    matrix = np.random.default_rng(1).normal(size=(100, 8)) + CIRCLE[:, :1]
    fit, centred = ga.fit_helix(matrix), matrix - matrix.mean(0)
    for found, basis in ((fit.r2, [A, CIRCLE, A**0]), (fit.r2_paper, [A, CIRCLE])):
        residual = np.linalg.lstsq(np.column_stack(basis), centred)[1].sum()
        assert found == pytest.approx(1 - residual / (centred**2).sum())
    power = (np.abs(np.fft.fft(centred, axis=0)) ** 2).sum(1)
    assert fit.importance == pytest.approx([power[10] / power[1:].mean()])
    assert helix_r2(matrix) == pytest.approx(fit.r2)


def test_baselines_are_what_random_embeddings_score():
    rng = np.random.default_rng(2)
    noise = ga.fit_helix(rng.normal(size=(100, 4000)), periods=[2, 10])
    assert noise.chance == pytest.approx(4 / 99)  # the sine at T = 2 is dropped
    assert noise.r2 == pytest.approx(noise.chance, rel=0.05)
    assert noise.importance == pytest.approx([1, 1], abs=0.08)
    lookup = ga.fit_helix(rng.normal(size=(10, 4000))[A % 10])
    assert lookup.r2 == pytest.approx(lookup.lookup, rel=0.05)


@pytest.mark.parametrize(
    ("matrix", "periods", "words"),
    [
        (A, [10], "shape"),
        (np.ones((100, 3)), [10], "equal"),
        (CIRCLE * np.nan, [10], "NaN"),
        (CIRCLE, [0], "period"),
        (CIRCLE, [], "period"),
        (CIRCLE[:4], [10], "too few"),
    ],
)
def test_refusals(matrix, periods, words):
    with pytest.raises(ValueError, match=words):
        ga.fit_helix(matrix, periods)


@pytest.mark.parametrize("correct", [0, 9, 10])
def test_wilson_interval(correct):
    expected = binomtest(correct, 10).proportion_ci(method="wilson")
    assert wilson_interval(correct, 10) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_cheap_circular_share_is_the_fits():
    matrix = np.random.default_rng(0).standard_normal((100, 8))
    assert circular_share(matrix) == pytest.approx(ga.fit_helix(matrix).circular)


def test_auto_finds_the_periods_and_the_fit_draws_its_circle():
    rng, angles = np.random.default_rng(0), 2 * np.pi * np.arange(120)[:, None] / [7, 12]
    circles = np.hstack([np.cos(angles), np.sin(angles)]) * [2, 1, 2, 1]
    noise = rng.normal(size=(120, 32))
    fit = ga.fit_helix(circles @ rng.normal(size=(4, 32)) + 0.3 * noise, periods="auto")
    assert fit.periods == [7, 12]
    assert list(fit.to_frame()["verdict"]) == ["circle"] * 2
    assert repr(fit).startswith("HelixFit(T = 7: circle, T = 12: circle; r2 = 0.9")
    clusters = [line.get_xydata() for line in fit.plot(period=7).lines]
    assert len(clusters) == 7
    assert all(each.std(axis=0).max() < 0.5 * np.hypot(*each.mean(axis=0)) for each in clusters)
    assert "circle" not in repr(ga.fit_helix(noise, periods="auto"))
