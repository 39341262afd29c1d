import re
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import call, design_matrix

import smoothrate as sr
from smoothrate.spaces.piecewise import IMPORTANCES

TOKENWISE = ("level", "content")
seeds = st.integers(0, 2**32)


def ranked(radius=2, kind=sr.Mixed, channels=1):
    a = [1, 1.5] if kind is sr.Mixed else [2, 3]
    return kind.from_offsets(a, radius=radius, channels=channels)


@st.composite
def spaces(draw, importances=IMPORTANCES):
    radius, beta = draw(st.integers(1, 9)), draw(st.sampled_from([0, 0.5, 1, 2]))
    importance = draw(st.sampled_from(importances))
    largest = (1 if importance == "level" else 0.6) / sum(
        i**-beta for i in range(1, 2 * radius + 1)
    )
    inner = ranked(
        radius, draw(st.sampled_from([sr.Mixed, sr.Anisotropic])), draw(st.integers(1, 3))
    )
    gap = draw(st.sampled_from([None, largest, largest / 10]))
    return sr.Piecewise(inner, importance, gap=gap, beta=beta, seed=draw(seeds))


def drawn(space, seed, outputs=4):
    f = sr.sample_target(space, 5, seed)
    return f, sr.sample_data(f, 6, outputs, seed=seed)[0]


def importance_windows(space, x):
    mu, window = space.importance_of(x), space.a.shape[1]
    return np.stack([mu[:, i : i + window] for i in range(mu.shape[1] - window + 1)], axis=1)


@pytest.mark.slow
@given(spaces(), seeds)
def test_the_gap_holds_in_every_window(space, seed):
    _, x = drawn(space, seed, outputs=25)
    falling = -np.sort(-importance_windows(space, x), axis=2)
    required = space.gap * np.arange(1.0, falling.shape[2]) ** -space.beta
    assert (falling[..., :-1] - falling[..., 1:] >= required - 1e-12).all()
    assert 0 <= x.min() <= x.max() <= 1
    assert space.gap_of(x) == pytest.approx(space.gap)


@given(spaces(), seeds)
def test_the_order_is_a_bijection_that_sorts(space, seed):
    _, x = drawn(space, seed)
    places = space.order(x) + space.ranked.radius
    assert (np.sort(places, axis=2) == np.arange(places.shape[2])).all()
    assert (np.diff(np.take_along_axis(importance_windows(space, x), places, 2)) < 0).all()


@given(spaces(TOKENWISE), seeds)
def test_shuffling_a_window_leaves_the_target_unchanged(space, seed):
    f, x = drawn(space, seed, outputs=1)
    shuffled = x[:, np.random.default_rng(seed).permutation(x.shape[1])]
    np.testing.assert_allclose(f(shuffled), f(x), atol=1e-13)


@given(spaces(), seeds)
def test_shift_equivariance_and_the_unit_ball(space, seed):
    f, x = drawn(space, seed)
    np.testing.assert_allclose(f(x[:, 2:]), f(x)[:, 2:], atol=1e-13)
    assert 0.999 < f.norm() <= 1


def test_a_target_is_the_series_of_the_sorted_window():
    f, x = drawn(sr.Piecewise(ranked(channels=2), "neighbours"), 0, outputs=3)
    waves = np.sin(2 * np.pi * x[..., 0])
    mu = x[:, 1:-1, 2] + 0.1 * (waves[:, :-2] + waves[:, 2:])
    np.testing.assert_allclose(f.space.importance_of(x), mu)
    for row, output in product(range(len(x)), range(3)):
        first, second, third, fourth, fifth = output + np.argsort(-mu[row, output : output + 5])
        window = x[row, 1:-1][[fifth, third, first, second, fourth], :2]
        expected = design_matrix(f.frequencies, window[None]) @ f.coefficients
        assert f(x)[row, output] == pytest.approx(expected.item())


@pytest.mark.parametrize("importance", ["content", "smooth"])
def test_the_norm_under_the_input_law_is_that_of_the_sorted_series(importance):
    f = sr.sample_target(sr.Piecewise(ranked(), importance), 4)
    x, gamma = sr.sample_data(f, 40_000)[0], f.blocks.gamma
    blocks = [type(f)(f.space, 4, f.coefficients * (f.block_of == b)) for b in range(len(gamma))]
    norms = [np.sqrt(np.mean(block(x) ** 2)) for block in blocks]
    assert max(2**gamma * norms) == pytest.approx(f.norm(), rel=0.02)


def test_no_fixed_threshold_finds_the_top_token_even_among_513():
    f = sr.sample_target(sr.Piecewise(ranked(256)), 4)
    levels = np.sort(sr.sample_data(f, 200)[0][..., 1], axis=1)
    assert levels.shape[1] == 513
    assert levels[:, -1].min() < levels[:, -2].max()
    assert 0 < levels.min() < levels.max() < 1


@pytest.mark.parametrize(("importance", "largest"), [("level", 0.2957), ("smooth", 0.1774)])
def test_an_impossible_gap_is_refused_with_the_largest_that_works(importance, largest):
    with pytest.raises(ValueError, match=f"largest c that works is {largest}$"):
        sr.Piecewise(ranked(8), importance, gap=0.3)
    sr.Piecewise(ranked(8), importance, gap=largest)
    with pytest.raises(ValueError, match="largest c"):
        sr.Piecewise(ranked(8), importance, gap=largest + 1e-4)


def squared(x):
    return (1 + x[..., -1]) ** 2 / 4


def test_a_users_importance_is_checked_against_the_gap():
    with pytest.raises(ValueError, match="largest c it meets") as refusal:
        sr.sample_target(sr.Piecewise(ranked(), squared), 4)
    gap = 0.99 * float(re.search(r"[\d.]+$", str(refusal.value))[0])
    f, x = drawn(sr.Piecewise(ranked(), squared, gap=gap), 0)
    plain = sr.sample_target(sr.Piecewise(ranked()), 5)
    np.testing.assert_allclose(f(x), plain(x), rtol=0.03)  # the same order; its norm is sampled
    with pytest.raises(ValueError, match="ties"):
        sr.sample_target(sr.Piecewise(ranked(), lambda x: 0 * x[..., 0]), 4)
    with pytest.raises(ValueError, match="reach"):
        sr.sample_target(sr.Piecewise(ranked(), lambda x: x[:, 1:-1, 0]), 4)


GIVEN = sr.sample_target(sr.Anisotropic.from_offsets([2, 2, 3, 3, 4]), 5)


@pytest.mark.parametrize("importance", [None, *IMPORTANCES, GIVEN, squared])
def test_every_kind_of_target_saves_and_exports(importance, tmp_path):
    space = ranked(kind=sr.Anisotropic)
    if importance is not None:
        space = sr.Piecewise(space, importance, gap=0.01, beta=0.5, seed=3).with_importance_at(1)
    f, again = sr.sample_target(space, 5), {"importance": squared} if importance is squared else {}
    f.save(tmp_path / "f.npz")
    f.export(tmp_path / "data.npz", 20, outputs=2, noise=0.5, seed=7)
    with np.load(tmp_path / "data.npz") as data:
        np.testing.assert_array_equal(data["truth"], f(data["x"]))
        for name in ("f.npz", "data.npz"):
            x, y = sr.sample_data(sr.load_target(tmp_path / name, **again), 20, 2, 0.5, 7)
            np.testing.assert_array_equal(x, data["x"])
            np.testing.assert_array_equal(y, data["y"])
    with pytest.raises(ValueError, match="importance="):
        sr.load_target(tmp_path / "f.npz", importance=None if again else squared)


@pytest.mark.usefixtures("jobs_in_process", "no_figures")
def test_a_piecewise_sweep_from_python_equals_the_commands(tmp_path):
    flags = "--piecewise --a 1 1.5 --radius 2 --importance smooth --beta 0.5 --estimators ridge"
    sweep = ["--sizes", 32, 64, 128, "--repeats", 2, "--workers", 1, "--out", tmp_path]
    assert call("smoothrate.rate_experiment", *flags.split(), *sweep) == 0
    space = sr.Piecewise(ranked(), "smooth", beta=0.5)
    result = sr.measure_rate(space, ["ridge"], sizes=[32, 64, 128], repeats=2, workers=1)
    assert result["ridge"].exponent == pytest.approx(sr.load_result(tmp_path)["ridge"].exponent)
    first, second = (sr.load_target(tmp_path / f"targets/r{r}.npz").space for r in (0, 1))
    assert not np.allclose(first.correction.coefficients, second.correction.coefficients)
