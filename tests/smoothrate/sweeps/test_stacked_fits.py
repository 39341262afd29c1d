"""On a GPU, the repeats of a built-in network train as one stack."""

import gc
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import smoothrate as sr
from smoothrate._runkit.seeds import seeded
from smoothrate.estimators import trainer
from smoothrate.estimators.factories import BUILT_IN, BuiltIn
from smoothrate.estimators.interface import Diverged
from smoothrate.estimators.options import TrainerOptions
from smoothrate.estimators.stage import Stage

pytestmark = pytest.mark.slow
NETWORKS = [name for name in BUILT_IN if BuiltIn(name).is_generally_trained]
SPACE = sr.Mixed.from_offsets([1, 2, 3])
SWEEP = {"sizes": [32, 64, 128], "repeats": 2, "test_points": 64, "workers": 1, "progress": False}
TASK = sr.Task(n=128, seed=0, device="cuda", radius=1, channels=2, outputs=2)


@pytest.fixture
def stack_sizes(monkeypatch):
    sizes, train = [], trainer._train
    monkeypatch.setattr(trainer, "_train", lambda fits: (sizes.append(len(fits)), train(fits)))
    return sizes


def predictions(make, task, seed):
    rng = np.random.default_rng(seed)
    x = rng.random((task.n, 4, 2))
    y = (1 + seed) * (np.sin(4 * x[:, 1:3, seed]) + 0.3 * rng.standard_normal((task.n, 2)))
    with seeded(seed, task.device):
        (estimator := make(replace(task, seed=seed))).fit(x, y)
    return estimator.predict(x)


def assert_members_end_as_alone(make, task, stack_sizes, tolerance):
    fits = [partial(predictions, make, task, seed) for seed in (0, 1)]
    for together, fit in zip(trainer.as_a_stack(fits), fits, strict=True):
        assert np.linalg.norm(together - fit()) < tolerance * np.linalg.norm(together)
    assert stack_sizes == [2, 1, 1]


def small_network(task, **options):
    # Few weights and float64, since rounding decides the eigenvectors of a deficient covariance.
    module = nn.Sequential(nn.Conv1d(4, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(3, 2))
    return trainer.Trainer(task, TrainerOptions(stages=10, **options), module.double())


def test_each_member_has_its_own_prior_curvature_and_noise(device, stack_sizes):
    assert_members_end_as_alone(small_network, replace(TASK, device=device), stack_sizes, 1e-6)


def test_only_the_member_that_blows_up_takes_smaller_steps(stack_sizes, monkeypatch):
    due, draw = [], Stage._draw_jitters

    def noting(stage, size, is_due):
        due.append(is_due.tolist())
        draw(stage, size, is_due)

    monkeypatch.setattr(Stage, "_draw_jitters", noting)
    hasty = partial(small_network, rate=5.0)
    assert_members_end_as_alone(hasty, replace(TASK, device="cpu"), stack_sizes, 1e-6)
    assert [True, False] in due


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_takes_the_same_steps_in_a_stack(name, stack_sizes):
    make = sr.estimator(name, stages=1, stage_steps=4, rate=0.3)
    assert_members_end_as_alone(make, TASK, stack_sizes, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options", "device", "stacks"),
    [
        ("mlp", {}, "auto", [2] * 3),
        ("mlp", {}, "cpu", [1] * 6),
        ("mlp", {"steps": 2}, "cuda", []),
        ("transformer-trained", {"stages": 5}, "cuda", [2] * 3),
        ("transformer-trained", {}, "auto", [1] * 6),
    ],
)
def test_a_sweep_stacks_what_a_gpu_trains(name, options, device, stacks, stack_sizes):
    brief = sr.estimator(name, **{"stages": 1, "stage_steps": 2} | options)
    result = sr.measure_rate(SPACE, {"brief": brief}, device=device, **SWEEP)
    assert stack_sizes == stacks
    assert len(np.unique(result.risks("brief"))) == 6 and np.isfinite(result.risks("brief")).all()


@pytest.mark.gpu
@pytest.mark.parametrize("trouble", [Diverged, torch.OutOfMemoryError])
def test_a_stack_that_fails_is_fitted_one_by_one(trouble, monkeypatch, tmp_path, caplog):
    def train(fits, train=trainer._train):
        if len(fits) > 1:
            raise trouble
        train(fits)

    monkeypatch.setattr(trainer, "_train", train)
    monkeypatch.setattr("smoothrate.sweeps.sweep.write_report", lambda *_: None)
    brief = {"brief": sr.estimator("mlp", stages=1, stage_steps=2)}
    for repeats in (2, 4):
        result = sr.measure_rate(SPACE, brief, out=tmp_path, **SWEEP | {"repeats": repeats})
    assert np.isfinite(result.risks("brief")).all()
    assert "reusing 6 of 12 fits" in caplog.text


@pytest.mark.gpu
def test_a_fits_graph_is_freed_as_it_ends_and_not_during_a_later_capture(monkeypatch):
    graphs, graph = [], torch.cuda.CUDAGraph

    def noted():
        graphs.append(weakref.ref(made := graph()))
        return made

    monkeypatch.setattr(torch.cuda, "CUDAGraph", noted)
    gc.disable()
    try:
        predictions(sr.estimator("transformer-trained", stages=4, stage_steps=2), TASK, 0)
        assert [each() for each in graphs] == [None]
    finally:
        gc.enable()
