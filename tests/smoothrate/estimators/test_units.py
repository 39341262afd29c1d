"""Every built-in or adapted estimator checks its arrays, and ignores their offset and units."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.svm import SVR
from torch import nn

import smoothrate as sr
from smoothrate._runkit.seeds import seeded
from smoothrate.estimators.factories import BUILT_IN
from smoothrate.estimators.rivals import WindowMLP
from smoothrate.spaces.targets import draw_target

SPACE = sr.Mixed.from_offsets([1, 2.5, 4], channels=2)
TARGET = draw_target(SPACE, 4, 0)
X, Y = sr.sample_data(TARGET, 64, noise=0.3)
TASK = sr.Task(n=64, seed=0, device="cpu", radius=1, channels=2, outputs=1, a_dagger=1, noise=0.3)
GAIN, OFFSET = np.array([50, 1e-3]), np.array([1e9, -3])  # float32 cannot hold the first channel


def small_net(task):
    return nn.Sequential(nn.Flatten(), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))


def brief(name, options):
    if hasattr(options, "base_batch") and name not in ("mlp", "transformer-plain"):
        return sr.estimator(name, stages=1)  # later ones magnify rounding
    return sr.estimator(name, **{"steps": 20} if hasattr(options, "steps") else {})


FACTORIES = {name: brief(name, entry.options) for name, entry in BUILT_IN.items()} | {
    "torch": sr.from_torch(small_net, steps=20),
    "sklearn": sr.from_sklearn(SVR()),
}


def fitted(factory, x=X, y=Y, **told):
    with seeded(0):
        estimator = factory(replace(TASK, **told))
        estimator.fit(x, y)
    return estimator


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FACTORIES if name != "ridge"])  # spaces only
def test_a_fit_ignores_offset_and_units_and_its_model_takes_the_users(name):
    plain, x = fitted(FACTORIES[name]), OFFSET + GAIN * X
    moved = fitted(FACTORIES[name], x, 5000 + 200 * Y, noise=200 * TASK.noise)
    expected = plain.predict(X)
    assert np.abs((moved.predict(x) - 5000) / 200 - expected).max() < 0.05 * expected.std()
    if hasattr(moved, "model"):
        with torch.no_grad():
            found = moved.model.double()(torch.tensor(x))
        np.testing.assert_allclose(found, moved.predict(x), rtol=1e-6)


@pytest.mark.slow
def test_a_sweep_of_a_data_set_in_other_units_has_the_same_relative_risk():
    estimators = {name: FACTORIES[name] for name in ("torch", "mlp")}
    options = {"sizes": [16, 24, 32], "repeats": 1, "workers": 1, "progress": False}
    plain, moved = (
        sr.measure_rate(sr.Problem.from_data(x, y), estimators, **options)
        for x, y in ((X, Y), (1000 + 50 * X, 5000 + 200 * Y))
    )
    np.testing.assert_allclose(moved.to_frame().risk / 200**2, plain.to_frame().risk, rtol=1e-3)
    first, second = (result.fitted("torch") for result in (plain, moved))
    losses = [fit.history[-1]["validation_loss"] for fit in (first, second)]
    assert losses[1] == pytest.approx(200**2 * losses[0], rel=1e-3)
    assert isinstance(second.model, nn.Sequential)
    assert len(second.model) == 4


def test_the_searched_transformer_is_as_good_on_another_interval_as_in_its_own_space():
    x, y = sr.sample_data(TARGET, 1024, noise=0.3)
    fresh, truth = sr.sample_data(TARGET, 500, noise=0, seed=1)
    own = fitted(sr.estimator("transformer"), x, y, n=1024, roughest=1).predict(fresh)
    wide = fitted(sr.estimator("transformer"), 6 * x - 3, y, n=1024).predict(6 * fresh - 3)
    assert np.mean((wide - truth) ** 2) < 1.3 * np.mean((own - truth) ** 2) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("roughest", [1, None], ids=["in a space", "on a user's problem"])
def test_a_module_is_fitted_alike_as_a_users_and_as_a_built_in(roughest):
    mine = sr.from_torch(lambda task: WindowMLP(task, 64))
    own, built_in = (fitted(factory, roughest=roughest) for factory in (mine, sr.estimator("mlp")))
    np.testing.assert_array_equal(own.predict(X), built_in.predict(X))
    copy = pickle.loads(pickle.dumps(built_in))
    np.testing.assert_array_equal(copy.predict(X), built_in.predict(X))


BAD_INPUTS = [X[:, :2], X[..., :1], X[..., 0], X[0, 0, 0], X[:0], np.hstack([X, X]), X[None]]
BAD_INPUTS += [X + 1j, X.astype(str), X * np.inf, [X[0], X[0, 0]], None]
BAD_LABELS = [Y[:9], np.vstack([Y, Y]), Y.T, np.hstack([Y, Y]), Y[..., None], 1.0, Y + 1j]
BAD_LABELS += [Y * np.nan, np.ma.masked_greater(Y, 0), Y.astype(str)]


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORIES)
def test_arrays_of_the_wrong_shape_length_or_type_are_refused(name):
    with pytest.raises(sr.InputError, match="call fit"):
        FACTORIES[name](TASK).predict(X)
    estimator = fitted(
        FACTORIES[name], torch.tensor(X[:16]).float(), Y[:16, 0].tolist(), basis=TARGET
    )
    for x in BAD_INPUTS + ([] if name == "sklearn" else [X * np.nan]):
        with pytest.raises(sr.InputError, match=r"^x "):
            estimator.predict(x)
        with pytest.raises(sr.InputError, match=r"^x "):
            estimator.fit(x, Y)
    for y in BAD_LABELS:
        with pytest.raises(sr.InputError, match=r"^y "):
            estimator.fit(X, y)
    with pytest.raises(sr.InputError, match="two or more"):
        estimator.fit(X[:1], Y[:1])
    assert estimator.predict(X[::-2]).shape == (32, 1)  # a refusal loses no fit


@pytest.mark.parametrize("change", [{"reach": 2}, {"radius": -1}, {"channels": 1, "basis": TARGET}])
def test_a_task_whose_shapes_disagree_is_refused(change):
    with pytest.raises(sr.InputError, match=list(change)[-1]):
        replace(TASK, **change)


def test_a_network_refuses_less_than_a_window():
    with pytest.raises(sr.InputError, match="whole window"):
        fitted(FACTORIES["transformer"]).model(torch.tensor(X[:, :2]))
