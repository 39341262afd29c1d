import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import smoothrate as sr
from smoothrate.spaces.smoothness import (
    kept_blocks,
    risk_floor,
    term_variances,
    terms_needed,
    truncation_for,
)
from smoothrate.spaces.targets import Target, draw_target

seeds = st.integers(0, 2**32)
truncations = st.floats(0.5, 4.5)


@st.composite
def spaces(draw, shapes=((1, 1), (1, 3), (2, 1), (3, 1))):
    shape = draw(st.sampled_from(shapes))
    a = draw(st.lists(st.floats(1.2, 5), min_size=math.prod(shape), max_size=math.prod(shape)))
    return draw(st.sampled_from([sr.Mixed, sr.Anisotropic]))(np.reshape(a, shape))


def levels_of(frequencies):
    return np.vectorize(lambda r: int(abs(r)).bit_length())(frequencies)


def gamma_of(space, frequencies):
    costs = (levels_of(frequencies) * space.a).reshape(len(frequencies), -1)
    return costs.sum(1) if isinstance(space, sr.Mixed) else costs.max(1)


def exact_grid(f, degree=2):
    """Inputs on which the mean of any product of `degree` terms is its integral."""
    counts = degree * np.abs(f.frequencies).max(0).T.ravel() + 1
    points = np.indices(counts).reshape(len(counts), -1).T / counts
    return points.reshape(-1, *f.space.a.T.shape)


@given(spaces(), st.floats(0.5, 3.5), seeds)
def test_basis_is_orthonormal_and_parseval_holds(space, truncation, seed):
    f = sr.sample_target(space, truncation, seed)
    grid, terms = exact_grid(f), len(f.coefficients)
    basis = np.hstack([Target(space, truncation, unit)(grid) for unit in np.eye(terms)[-12:]])
    np.testing.assert_allclose(basis.T @ basis / len(grid), np.eye(min(terms, 12)), atol=1e-12)
    assert np.mean(f(grid) ** 2) == pytest.approx((f.coefficients**2).sum(), rel=1e-12)


@given(spaces(), truncations)
def test_blocks_partition_the_frequencies(space, truncation):
    box = np.array(list(itertools.product(range(-8, 9), repeat=space.a.size)))
    box = box.reshape(-1, *space.a.shape)
    expected = box[gamma_of(space, box).round(9) < round(truncation, 9)]
    found = sr.sample_target(space, truncation).frequencies
    assert sorted(found.tolist()) == sorted(expected.tolist())
    blocks, counts = np.unique(levels_of(found), axis=0, return_counts=True)
    assert (counts == 2 ** blocks.sum(axis=(1, 2))).all()
    assert (np.diff(gamma_of(space, found)) > -1e-8).all()


@given(spaces(), truncations, seeds, st.sampled_from([2, 4]), st.sampled_from([1, 2, 3, math.inf]))
def test_targets_fill_the_unit_ball(space, truncation, seed, p, theta):
    f = sr.sample_target(
        space, min(truncation, 3.5) if p > 2 else truncation, seed, p=p, theta=theta
    )
    parts, gamma = [], gamma_of(space, f.frequencies)
    block_of = np.unique(levels_of(f.frequencies), axis=0, return_inverse=True)[1].ravel()
    for block in np.unique(block_of):
        inside = block_of == block
        values = Target(space, f.truncation, f.coefficients * inside)(exact_grid(f, p))
        parts.append(2 ** gamma[inside][0] * np.mean(values**p) ** (1 / p))
    assert np.linalg.norm(parts, theta) == pytest.approx(1, rel=1e-8)
    assert 1 - 1e-12 < f.norm() <= 1


@given(spaces(), truncations, st.floats(0, 3), seeds)
def test_truncations_nest_up_to_a_factor(space, truncation, more, seed):
    low, high = (sr.sample_target(space, t, seed) for t in (truncation, truncation + more))
    count = len(low.coefficients)
    assert (high.frequencies[:count] == low.frequencies).all()
    ratios = high.coefficients[:count] / low.coefficients
    np.testing.assert_allclose(ratios, ratios[0])


@given(spaces(), st.floats(0.5, 7))
def test_term_count_confirms_a_dagger(space, truncation):
    count, ordered = kept_blocks(space, truncation).sizes.sum(), np.sort(space.a, axis=None)
    if isinstance(space, sr.Anisotropic):
        assert abs(math.log2(count) - truncation / space.a_dagger) <= space.a.size + 1e-9
    else:
        share = count * 2 ** (-truncation / space.a_dagger)
        assert share >= 0.5 - 1e-9
        assert share * np.prod(1 - 2 ** (1 - ordered[1:] / ordered[0])) <= 2


@given(spaces(), truncations, seeds, st.sampled_from([1, 2, 4, math.inf]))
def test_tail_bound(space, truncation, seed, theta):
    f = sr.sample_target(space, truncation + 2.5, seed, theta=theta)
    gamma = gamma_of(space, f.frequencies)
    beyond = gamma >= truncation
    bound = 2**-truncation
    if theta > 2:
        q = 1 / (0.5 - 1 / theta)
        first = np.unique(levels_of(f.frequencies), axis=0, return_index=True)[1]
        bound = (2 ** (-q * gamma[first][beyond[first]])).sum() ** (1 / q)
    assert np.linalg.norm(f.coefficients[beyond]) <= bound * f.norm() * (1 + 1e-9)


@given(spaces(shapes=((1, 3), (2, 3), (1, 5))), seeds, st.integers(1, 5))
def test_shift_equivariance(space, seed, shift):
    f = sr.sample_target(space, 3.0, seed)
    x = np.random.default_rng(seed).random((3, 12, space.channels))
    np.testing.assert_allclose(f(x[:, shift:]), f(x)[:, shift:], atol=1e-14)


@given(spaces(), seeds)
def test_same_seed_same_target_and_data(space, seed):
    f, g, other = (sr.sample_target(space, 4.0, s) for s in (seed, seed, seed + 1))
    assert (f.coefficients == g.coefficients).all()
    assert len(f.coefficients) == 1 or (f.coefficients != other.coefficients).any()
    assert (sr.sample_data(f, 5, seed=seed)[1] == sr.sample_data(g, 5, seed=seed)[1]).all()


def test_offsets_and_the_rule_for_added_coordinates():
    assert sr.Mixed.from_offsets([1, 2.5, 4]).a.tolist() == [[4, 1, 2.5]]
    assert sr.Mixed.from_offsets([1, 2]).a.tolist() == [[3.5, 1, 2]]
    places = np.array([5, 3, 1, 2, 4])
    expected = 1 + 1.5 * (np.outer([1, 2, 3], places) - 1)
    assert (sr.Mixed.from_offsets([1], radius=2, channels=3).a == expected).all()
    assert sr.Anisotropic.from_offsets([2, 3, 6]).exponent == pytest.approx(2 / 3)


def test_output_belongs_to_the_centre_token_and_noise_is_sigma():
    f = sr.sample_target(sr.Mixed([[50, 1, 50]]), 5)
    x, y = sr.sample_data(f, 4000, outputs=4, noise=0.5)
    alone = sr.sample_target(sr.Mixed([[1]]), 5)
    assert x.shape == (4000, 6, 1)
    assert (y - alone(x[:, 1:-1])).std() == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "a", "terms", "small", "large"),
    [
        (sr.Mixed, (0.5, 1, 1.5), 5119, 0.120, 0.00763),
        (sr.Anisotropic, (1.2, 1.5, 2), 29295, 0.120, 0.00763),
        (sr.Mixed, (1, 1.5, 2), 263, 0.0491, 0.00126),
        (sr.Anisotropic, (2.5, 3, 3.75), 735, 0.0491, 0.00126),
        (sr.Mixed, (2, 2.5, 3), 27, 0.0225, 0.000282),
        (sr.Anisotropic, (5, 6, 7.5), 27, 0.0225, 0.000282),
    ],
)
def test_truncation_and_floor_of_the_six_spaces(kind, a, terms, small, large):
    space = kind.from_offsets(a)
    needed = terms_needed(space.a_dagger, 2**16, 1)
    assert kept_blocks(space, truncation_for(space, needed)).sizes.sum() == terms
    floors = [risk_floor(space.a_dagger, n, 1) for n in (2**8, 2**16)]
    assert floors == pytest.approx([small, large], rel=5e-3)


@pytest.mark.slow
def test_draws_have_the_variances_that_the_floor_assumes():
    draws = np.array([draw_target(sr.Mixed([[1]]), 3, seed).coefficients for seed in range(1500)])
    expected = np.array([2, 2, 3, 4, 5, 6, 7]) ** -3.0 / 0.2020569
    np.testing.assert_allclose(draws.var(axis=0), expected, rtol=0.12)


def test_a_rescaled_target_has_a_floor_that_ridge_cannot_beat():
    space, risks, floors = sr.Mixed.from_offsets([1, 2.5, 4]), [], []
    shape = {"n": 256, "radius": 1, "channels": 1, "outputs": 1, "seed": 0, "device": "cpu"}
    for seed in range(60):
        f = sr.sample_target(space, 7, seed)
        ridge = sr.estimator("ridge")(sr.Task(**shape, a_dagger=1, noise=0.3, basis=f))
        ridge.fit(*sr.sample_data(f, 256, noise=0.3, seed=seed))
        x, truth = sr.sample_data(f, 300, noise=0, seed=99)
        risks.append(np.mean((ridge.predict(x) - truth) ** 2))
        floors.append(f.risk_floor(256, 0.3))
    assert np.mean(floors) < np.mean(risks) < sr.risk_floor(1, 256, 0.3)
    typical = f.with_coefficients(3 * term_variances(1, len(f.terms)) ** 0.5)
    assert typical.risk_floor(256, 3) == pytest.approx(9 * sr.risk_floor(1, 256, 1, len(f.terms)))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("coefficients", lambda c: c * np.nan),
        ("coefficients", lambda c: c + np.inf),
        ("coefficients", lambda c: c + 1j),
        ("coefficients", lambda c: c.astype(str)),
        ("coefficients", lambda c: c[1:]),
        ("importance_coefficients", lambda c: c * np.nan),
        ("active", lambda active: active + 1),
        ("channel", lambda channel: channel + 5),
        *(
            (name, lambda value: value * np.nan)
            for name in ("a", "truncation", "p", "theta", "gap")
        ),
    ],
)
def test_a_target_file_of_nonsense_is_damaged(name, spoil, tmp_path):
    space = sr.Piecewise(sr.Mixed.from_offsets([1, 2]), "content")
    sr.sample_target(space, 4).save(path := tmp_path / "f.npz")
    with np.load(path) as file:
        arrays = dict(file)
    np.savez(path, **arrays | {name: spoil(arrays[name])})
    with pytest.raises(sr.InputError, match=r"f\.npz is damaged"):
        sr.load_target(path)


def test_target_file_round_trip_and_refusals(tmp_path):
    f = sr.sample_target(sr.Anisotropic([[2, 3, 4], [5, 6, 7]]), 6, seed=3, p=4, theta=2)
    f.save(path := tmp_path / "target")
    g, x = sr.load_target(path), np.random.default_rng(0).random((4, 5, 2))
    assert (g(x) == f(x)).all()
    assert g.norm() == f.norm()
    with np.load(path) as stored:
        np.savez(tmp_path / "newer.npz", **{**stored, "format": 2})
        np.savez(tmp_path / "pickled.npz", **{**stored, "a": np.array([print], dtype=object)})
    path.write_bytes(path.read_bytes()[:300])
    for name, words in (
        ("newer.npz", "upgrade"),
        ("pickled.npz", "damaged"),
        ("target", "damaged"),
    ):
        with pytest.raises(ValueError, match=words):
            sr.load_target(tmp_path / name)


LINE = sr.Mixed([[1]])


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: sr.Mixed([1, 2, 3]), "from_offsets"),
        (lambda: sr.Mixed([[1, 2]]), "2V"),
        (lambda: sr.Mixed([[0]]), "above 0"),
        (lambda: sr.Anisotropic.from_offsets([1, math.nan]), "nan"),
        (lambda: sr.Mixed.from_offsets([1, 2, 3], radius=0), "radius"),
        (lambda: sr.sample_target(LINE, 60), "terms"),
        (lambda: sr.sample_target(sr.Anisotropic(np.ones((100, 101))), 2), "terms"),
        (lambda: sr.sample_target(LINE, p=1), "p is 1"),
        (lambda: sr.sample_target(LINE, 3)(np.ones((2, 3))), "shape"),
        (lambda: sr.sample_target(LINE, 3)([[[math.nan]]]), "NaN"),
        (lambda: sr.sample_data(sr.sample_target(LINE, 3), 10**9, outputs=9), "length"),
    ],
)
def test_refusals(action, words):
    with pytest.raises(ValueError, match=words):
        action()
