import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor
from support import design_matrix

import smoothrate as sr
from smoothrate._runkit.seeds import seeded
from smoothrate.estimators.factories import BUILT_IN, FROM_TORCH, all_options
from smoothrate.estimators.interface import Task, windows
from smoothrate.networks import Transformer
from smoothrate.spaces.smoothness import risk_floor, term_variances
from smoothrate.spaces.targets import draw_target

SPACE = sr.Mixed.from_offsets([1, 2.5, 4])


def fitted(
    name, space=SPACE, n=1024, outputs=1, noise=1.0, device="cpu", seed=0, options=None, **extras
):
    f = draw_target(space, 7, seed)
    x, y = sr.sample_data(f, n, outputs, noise, seed + 100)
    shape = {"radius": space.radius, "channels": space.channels, "outputs": outputs}
    told = {"a_dagger": space.a_dagger, "roughest": space.a.min(), "noise": noise, "basis": f}
    task = Task(n=n, seed=0, device=device, **told, **shape, **extras)
    with seeded(0, device):
        estimator = sr.estimator(name, **options or {})(task)
        estimator.fit(x, y)
    return estimator, f, x, y


def briefly(name, steps):
    budgets = {"base_steps": steps, "stages": steps / 15, "base_batch": 128}
    options = BUILT_IN[name].options
    if not hasattr(options, "base_batch"):
        return {}
    return {key: value for key, value in budgets.items() if hasattr(options, key)}


def risk(estimator, f, outputs=1):
    x, truth = sr.sample_data(f, 1000, outputs, noise=0, seed=999)
    return np.mean((estimator.predict(x) - truth) ** 2)


@pytest.mark.parametrize(
    "name",
    ["transformer-stock", "mlp", "cnn", "maxpool", "ssm", "gated-convolution", "linear-attention"],
)
def test_a_users_module_is_trained_as_each_built_in_network_is(name):
    ours, theirs = all_options(name, {}), all_options(FROM_TORCH, sr.from_torch(len).changes)
    assert {option: ours[option] for option in theirs} == theirs


def test_assembled_transformer_is_the_trained_network():
    space = sr.Mixed.from_offsets([1, 1.5, 2], radius=2, channels=2)
    estimator, _, x, _ = fitted("transformer", space, outputs=3)
    trained = estimator.spline(estimator.fetch(x, estimator.heads))
    assert isinstance(estimator.model, Transformer)
    np.testing.assert_allclose(estimator.predict(x).ravel(), trained, atol=0.015)
    feed = torch.cat([weight.flatten() for weight in estimator.model.blocks[0].feed.parameters()])
    assert estimator.details["nonzeros"] == (feed != 0).sum()


def test_heads_find_the_rough_coordinates_among_distractors():
    a = np.full((20, 9), 50.0)
    a[13, 1], a[4, 8] = 1, 1.2
    estimator, f, _, _ = fitted("transformer", sr.Mixed(a), n=4096)
    assert {divmod(head, 20) for head in estimator.heads[:2]} == {(1, 13), (8, 4)}
    assert risk(estimator, f) < 0.05


@pytest.mark.slow
@pytest.mark.real_card
def test_transformer_stays_near_the_floor(device):
    risks = [
        risk(*fitted("transformer", n=8192, seed=seed, device=device)[:2]) for seed in range(5)
    ]
    assert np.mean(risks) < 3 * risk_floor(1, 8192, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "transformer-plain"])
def test_bounds_on_weights_are_enforced(name):
    estimator, *_ = fitted(
        name, n=256, max_weight=2.0, max_nonzeros=1500, options=briefly(name, 100)
    )
    assert max(weight.abs().max() for weight in estimator.model.parameters()) <= 2
    assert 0 < sum(w.count_nonzero() for w in estimator.model.blocks[0].feed.parameters()) <= 1500


@pytest.mark.parametrize("noise", [1.0, 0.1])
def test_ridge_is_the_posterior_mean(noise):
    estimator, f, x, y = fitted("ridge", n=200, outputs=2, noise=noise)
    terms = estimator.details["terms"]
    matrix = design_matrix(f.frequencies[:terms], x)
    penalty = np.diag(noise**2 / term_variances(1, terms))
    expected = np.linalg.solve(matrix.T @ matrix + penalty, matrix.T @ y.ravel())
    np.testing.assert_allclose(estimator.predict(x).ravel(), matrix @ expected, atol=1e-4)


def test_neighbours_match_scikit_learn():
    estimator, f, x, y = fitted("knn", n=300, outputs=2)
    fresh, _ = sr.sample_data(f, 20, outputs=2, seed=5)
    peer = KNeighborsRegressor(estimator.k).fit(windows(x, 1), y.ravel())
    expected = peer.predict(np.hstack([fresh[:, 0:3, 0], fresh[:, 1:4, 0]]).reshape(-1, 3))
    np.testing.assert_allclose(estimator.predict(fresh).ravel(), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.real_card] if name == "transformer-stock" else [])
        for name in BUILT_IN
        if name not in ("maxpool", "transformer-frozen")  # blind to order, or nearly
    ],
)
def test_every_estimator_learns(name, device):
    estimator, f, x, _ = fitted(
        name, outputs=2, noise=0.5, device=device, seed=1, options=briefly(name, 300)
    )
    assert risk(estimator, f, outputs=2) < 0.35 * f(x).var()
