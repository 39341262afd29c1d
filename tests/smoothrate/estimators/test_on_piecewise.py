"""Estimators on piecewise targets."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import smoothrate as sr
from smoothrate._runkit.seeds import derive_seed, seeded
from smoothrate.estimators.interface import Task
from smoothrate.estimators.options import SearchOptions
from smoothrate.estimators.rivals import MaxPool
from smoothrate.estimators.searched.importance import fit_scores
from smoothrate.networks import Transformer
from smoothrate.spaces.smoothness import risk_floor
from smoothrate.spaces.targets import draw_target
from smoothrate.sweeps.presets import PRESETS
from smoothrate.sweeps.spec import resolve


def ranked(radius=2, kind=sr.Mixed, channels=1):
    a = [1, 1.5] if kind is sr.Mixed else [2, 3]
    return kind.from_offsets(a, radius=radius, channels=channels)


def task_for(space, n, outputs=1, device="cpu", **extras):
    shape = {"radius": space.radius, "channels": space.channels, "outputs": outputs}
    told = {"piecewise": True, "reach": space.reach, "a_dagger": 1.0, "noise": 1.0}
    return Task(n=n, seed=0, device=device, **shape, **told, **extras)


def fitted(name, f, task, **options):
    with seeded(0, task.device):
        estimator = sr.estimator(name, **options)(replace(task, basis=f, roughest=1.0))
        estimator.fit(*sr.sample_data(f, task.n, task.outputs, seed=1))
    return estimator


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "ridge"])
@pytest.mark.real_card
def test_the_fit_nears_the_floor_wherever_the_importance_is(name, device):
    space, risks = sr.Piecewise(ranked(8, channels=2)).with_importance_at(1), []
    for seed in range(4):  # the floor is a mean over targets
        f = draw_target(space, 7, seed)
        estimator = fitted(name, f, task_for(space, 2048, device=device))
        x, truth = sr.sample_data(f, 1000, noise=0, seed=2)
        risks.append(np.mean((estimator.predict(x) - truth) ** 2))
    assert np.mean(risks) < 3 * risk_floor(1, 2048, 1)


@pytest.mark.slow
def test_max_pooling_learns_a_piecewise_target(device):
    f = draw_target(sr.Piecewise(ranked()), 7, 1)
    task = task_for(f.space, 2048, device=device)
    pooled = fitted("maxpool", f, task, base_steps=400, width=32)
    x, truth = sr.sample_data(f, 1000, noise=0, seed=2)
    assert np.mean((pooled.predict(x) - truth) ** 2) < 0.35 * truth.var()


def test_descent_learns_an_importance_that_no_channel_holds():
    space, found = sr.Piecewise(ranked(4), "content"), []
    for seed in range(3):
        x, y = sr.sample_data(draw_target(space, 7, seed), 5096, seed=1)
        scores = fit_scores(task_for(space, 4096), SearchOptions(), x[:4096], y[:4096])
        top = space.importance_of(x[4096:]).argmax(axis=1)
        found.append(np.mean(scores(x[4096:]).argmax(axis=1) == top))
        assert found[-1] > np.mean(x[4096:, :, 1].argmax(axis=1) == top) + 0.1
    assert np.median(found) > 0.97  # a weak target leaves the importance partly unlearned


@pytest.mark.slow
def test_soft_attention_does_not_hide_a_wrong_score_on_a_large_sample():
    space, second = sr.Piecewise(sr.Mixed.from_offsets([1, 1.5], radius=8), "content"), []
    for seed in range(4):
        x, y = sr.sample_data(draw_target(space, 7, seed), 2**15, seed=1)
        scores = fit_scores(task_for(space, len(x)), SearchOptions(), x, y)
        second.append(np.mean(np.argsort(-scores(x))[:, 1] == space.order(x)[:, 0, 1] + 8))
    assert min(second) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("part", "repeat"), [("neighbours-17", 50), ("content-65", 62)])
def test_a_weak_target_neither_misleads_the_start_nor_lets_the_score_wander(part, repeat):
    spec = resolve(PRESETS["piecewise"].parts[part] | {"seed": 100})
    f = spec.draws.target(repeat)
    x, y = sr.sample_data(f, 2**15, seed=derive_seed(100, "sample", 2**15, repeat))
    task = replace(
        task_for(f.space, len(x)), seed=derive_seed(100, "estimator", 2**15, repeat) % 2**32
    )
    scores = fit_scores(task, SearchOptions(), x, y)
    assert np.mean(scores(x).argmax(axis=1) == f.space.importance_of(x).argmax(axis=1)) > 0.97


@pytest.mark.parametrize("importance", ["level", "neighbours"])
def test_sorting_equals_the_papers_network_whatever_lies_outside_the_window(importance):
    f = draw_target(sr.Piecewise(ranked(), importance), 7, 0)
    estimator = fitted("transformer", f, task_for(f.space, 700, 3), steps=200)
    model, x = estimator.model, sr.sample_data(f, 50, 3, seed=2)[0]
    assert len(model.blocks) > 2
    extra = sum(block.radius for block in model.blocks) - f.space.radius
    before, after = np.random.default_rng(0).random((2, len(x), extra, 2))
    with torch.no_grad():
        whole = Transformer.forward(model, torch.tensor(np.hstack([before, x, after])))
        torch.testing.assert_close(model(torch.tensor(x)), whole, atol=1e-6, rtol=0)
    np.testing.assert_allclose(estimator.predict(x), whole, atol=0.02)  # rounded units, in ReLUs


def test_max_pooling_takes_each_windows_maximum():
    with seeded(0):
        network, x = MaxPool(task_for(sr.Piecewise(ranked()), 9, 3), 64), torch.rand(4, 7, 2)
    features = network.tokens(x)
    pooled = torch.stack([features[:, i : i + 5].amax(1) for i in range(3)], dim=1)
    torch.testing.assert_close(network(x), network.head(pooled)[..., 0])
