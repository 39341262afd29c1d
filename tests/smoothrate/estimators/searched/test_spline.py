from dataclasses import replace

import numpy as np
import pytest

from smoothrate.estimators.interface import Task
from smoothrate.estimators.options import SearchOptions
from smoothrate.estimators.searched import spline
from smoothrate.estimators.searched.transformer import SearchedTransformer

SCHEDULE = spline.Schedule(
    modes=spline.matern_modes(1.0, 0.3, 10, 33),
    width=32, steps=100, batch=128, lr=0.02, penalty=1e-3, rounding=0.6,
    head_power=1.0, band_power=0.3, pooling=0, options=SearchOptions(saga=False),
)  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("pooling", "remember"), [(0, False), (0, True), (1, True)])
def test_fused_training_matches_autograd(device, pooling, remember):
    z = np.random.default_rng(0).random((501, 3), np.float32)
    z[0], z[1] = 0, 1
    y = np.sin(6 * z[:, 0]) * z[:, 1]
    schedule = replace(SCHEDULE, pooling=pooling, options=SearchOptions(saga=remember))
    fused, plain = (spline.train_spline(z, y, schedule, 0, way) for way in (None, device))
    np.testing.assert_allclose(fused.tables, plain.tables, atol=1e-3)
    np.testing.assert_allclose(fused(z), plain(z), atol=1e-3)
    assert np.mean((fused(z) - y) ** 2) < 0.1 * y.var()


def test_remembered_gradients_bring_small_batches_to_the_full_batchs_fit():
    rng = np.random.default_rng(0)
    z = rng.random((2048, 1), np.float32)
    y = np.sin(6 * z[:, 0]) + rng.standard_normal(len(z), np.float32)
    small = replace(SCHEDULE, steps=2000, batch=64)
    full, steadied, noisy = (
        spline.train_spline(z, y, replace(small, **change), 0)(z)
        for change in ({"batch": len(z)}, {"options": SearchOptions()}, {})
    )
    assert np.mean((steadied - full) ** 2) < 0.2 * np.mean((noisy - full) ** 2)


def test_gradients_are_remembered_only_if_they_stay_fresh_and_fit_in_memory():
    schedule = replace(SCHEDULE, options=SearchOptions())
    assert spline._slot_count(25 * 128, schedule, 1000) == 25
    assert spline._slot_count(26 * 128, schedule, 1000) == 1
    assert spline._slot_count(25 * 128, schedule, 2**21) == 1


def test_pooling_frees_the_shapes_in_use_and_no_others():
    shapes = np.linalg.qr(np.random.default_rng(0).standard_normal((4, 4)))[0].T
    heads = np.stack([4 * shapes[0], shapes[1]])[..., None]
    use = np.array([1, 1 / 4, 0, 0])
    found = shapes @ spline._pooled(heads, 1, 0.1) @ shapes.T
    np.testing.assert_allclose(found, np.diag((use + 0.01) ** -0.5), atol=1e-5)
    assert np.isfinite(spline._pooled(0 * heads, 1, 0.1)).all()


@pytest.mark.slow
def test_pooling_lowers_the_risk_when_coordinates_share_shapes():
    task = Task(
        n=16384, seed=0, device="cpu", a_dagger=2, noise=1, radius=1, channels=1, outputs=1
    )  # fmt: skip
    risks = {0: 0.0, 1: 0.0}
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.random((task.n, 3, 1))
        bump = np.exp(-20 * (x[..., 0] - 0.4) ** 2) - 0.4
        truth = bump @ [3, 1, 0.3] + bump[:, 0] * bump[:, 1]
        y = truth + rng.standard_normal(task.n)
        for pooling in risks:
            fitted = SearchedTransformer(task, SearchOptions(pooling=pooling))
            fitted.train(x, y[:, None])
            risks[pooling] += np.mean((fitted.spline(fitted.fetch(x, fitted.heads)) - truth) ** 2)
    assert risks[1] < 0.9 * risks[0]
