"""The Fourier kernels and the grid, against the direct sum."""

import numpy as np
import pytest
from support import design_matrix

import smoothrate as sr
from smoothrate._runkit.threads import limit_threads
from smoothrate.spaces.fourier import FourierBasis
from smoothrate.spaces.smoothness import kept_blocks
from smoothrate.spaces.targets import Target


def every_term(*reach):
    return np.indices([2 * r + 1 for r in reach]).reshape(len(reach), -1).T - np.array(reach)


def plain_sum(frequencies, coefficients, points):
    angles = 2 * np.pi * np.abs(frequencies) * points[:, None]
    factors = np.sqrt(2) * np.where(frequencies > 0, np.sin(angles), np.cos(angles))
    return np.where(frequencies == 0, 1, factors).prod(axis=2) @ coefficients


@pytest.mark.parametrize("reach", [(128,), (1000,), (0, 16, 40), (16, 8, 16)])
def test_the_grid_matches_the_plain_sum(reach):
    rng, frequencies = np.random.default_rng(0), every_term(*reach)
    coefficients = rng.standard_normal(len(frequencies)) / len(frequencies) ** 0.5
    columns, stride, outputs = np.array([4, 0, 3])[: len(reach)], 2, 3
    x = rng.uniform(-1, 2, (23_000, 9))  # more points than one piece holds
    x[0], x[1], x[2] = 0, 1, -1e-20
    basis = FourierBasis(frequencies, columns, stride)
    assert basis.interpolates(len(x) * outputs)
    values, rows = basis.combine(coefficients, x, outputs), [0, 1, 2, *range(-1, -23_000, -1100)]
    for output in range(outputs):
        expected = plain_sum(frequencies, coefficients, x[rows][:, columns + output * stride])
        np.testing.assert_allclose(values[rows, output], expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("frequency", [-256, 255, 256, 1, 0])
def test_a_lone_term_is_accurate_up_to_the_highest_frequency(frequency):
    frequencies, x = every_term(256), np.random.default_rng(0).random((20_000, 1))
    basis = FourierBasis(frequencies, np.arange(1))
    assert basis.interpolates(len(x))
    values = basis.combine(1.0 * (frequencies[:, 0] == frequency), x)[:, 0]
    assert np.abs(values - plain_sum(np.array([[frequency]]), [1], x)).max() < 1e-10


def test_a_value_depends_on_neither_the_other_points_nor_the_threads():
    rng, frequencies = np.random.default_rng(0), every_term(63, 63)
    coefficients, x = rng.standard_normal(len(frequencies)) / 127, rng.random((70_000, 2))
    x[5, 0], x[6, 1] = np.nan, np.inf
    basis = FourierBasis(frequencies, np.arange(2))
    assert basis.interpolates(len(x)) and not basis.interpolates(100)
    with limit_threads(1):
        many = basis.combine(coefficients, x)
    with limit_threads(2):
        np.testing.assert_array_equal(basis.combine(coefficients, x), many)
    np.testing.assert_allclose(basis.combine(coefficients, x[:100]), many[:100], rtol=0, atol=1e-10)
    assert np.flatnonzero(np.isnan(many)).tolist() == [5, 6]


def test_sparse_or_wide_series_are_always_summed():
    target = sr.sample_target(sr.Mixed.from_offsets([1, 2.5, 4]), 9)
    default = target.frequencies[:219, 0]
    assert len(default) == 219
    # Ridge regression takes any number of the first terms.
    series = [default[:count] for count in range(1, 220)]
    for frequencies in [*series, every_term(4, 4, 4, 4), 5000 * every_term(40, 40)]:
        assert not FourierBasis(frequencies, np.arange(frequencies.shape[1])).interpolates(10**9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "truncation"),
    [
        (sr.Mixed.from_offsets([1, 2.5, 4]), 0.5),  # the constant alone
        (sr.Mixed.from_offsets([1, 2.5, 4]), 7),
        (sr.Mixed.from_offsets([1, 2.5, 4]), 12),  # frequencies high enough to be split
        (sr.Mixed([[0.5]]), 7.25),
        (sr.Anisotropic.from_offsets([1.2, 1.5, 2]), 5),
        (sr.Mixed(np.linspace(1, 3, 50).reshape(10, 5)), 4),
    ],
)
def test_kernels_match_the_direct_sum(space, truncation):
    rng = np.random.default_rng(0)
    terms = kept_blocks(space, truncation).sizes.sum()
    f = Target(space, truncation, rng.standard_normal(terms) / terms**0.5)  # no term is negligible
    x = rng.random((23, space.a.shape[1] + 2, space.channels))
    x[0], x[1] = 0, 1
    matrix, values = design_matrix(f.frequencies, x), rng.standard_normal((23, 3))
    np.testing.assert_allclose(f(x).ravel(), matrix @ f.coefficients, rtol=0, atol=1e-10)
    np.testing.assert_allclose(f._basis.correlate(values, x), values.ravel() @ matrix, atol=1e-9)


def test_values_do_not_depend_on_threads():
    f = sr.sample_target(sr.Mixed.from_offsets([1, 2.5, 4]), 12)
    x = np.random.default_rng(0).random((30_001, 3, 1))
    with limit_threads(1):
        alone = f(x)
    with limit_threads(3):
        assert (f(x) == alone).all()
    assert f(x[:0]).shape == (0, 1)
