"""Every argument of every public function, against values that make no sense for any."""

import math

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from support import FIXTURES

import grokadd as ga
import smoothrate as sr
from smoothrate._runkit.checks import InputError

SPACE = sr.Mixed.from_offsets([1, 2])
SORTED = sr.Piecewise(SPACE)
TARGET = sr.sample_target(SPACE, 4)
RUN = ga.load_run(FIXTURES / "format-1/addition")
RESULT = sr.load_result(FIXTURES / "format-1/sweep")
NONSENSE = [math.nan, -math.inf, -(10**400), 2j, [], [[1], []], ["?"], {1: 2}, object(), b"\0"]

CALLS = [
    (sr.Mixed, {"a": [[1]]}),
    (sr.Anisotropic.from_offsets, {"a": [1], "radius": 1, "channels": 1}),
    (sr.Piecewise, {"ranked": SPACE, "importance": "level", "gap": 0.1, "beta": 1, "seed": 0}),
    (sr.Piecewise, {"ranked": SPACE, "importance": len, "reach": 0}),
    (SORTED.order, {"x": np.ones((1, 3, 2))}),
    (SORTED.gap_of, {"x": np.ones((1, 3, 2))}),
    (sr.sample_target, {"space": SPACE, "truncation": 3, "seed": 0, "p": 2, "theta": 2}),
    (sr.sample_data, {"target": TARGET, "n": 2, "outputs": 1, "noise": 1, "seed": 0}),
    (TARGET, {"x": np.ones((1, 3, 1))}),
    (TARGET.risk_floor, {"observations": 9, "noise": 1}),
    (TARGET.save, {"path": "f.npz"}),
    (TARGET.export, {"path": "f.npz", "n": 2, "outputs": 1, "noise": 1, "seed": 0}),
    (sr.load_target, {"path": FIXTURES / "format-1/sweep/targets/r0.npz", "importance": None}),
    (sr.load_result, {"folder": FIXTURES / "format-1/sweep"}),
    (sr.construct_network, {"target": TARGET, "accuracy": 0.1}),
    (
        sr.fit_power_law,
        {"sizes": [1, 2, 4], "errors": [3, 2, 1], "repeats": None, "irreducible": 0},
    ),
    (sr.from_sklearn, {"regressor": LinearRegression(), "standardise": False}),
    (
        sr.from_torch,
        {"build": len, "optimizer": "sgd", "lr": [1, 2], "weight_decay": 0, "steps": 1, "batch": 1},
    ),
    (sr.estimator, {"name": "transformer-relu", "heads": 2, "lr": 0.1, "precondition": True}),
    (sr.risk_floor, {"a_dagger": 1, "observations": 9, "noise": 1, "terms": 3}),
    (sr.Problem, {"target": len, "inputs": len, "radius": 0, "channels": 1, "exponent": 1}),
    (
        sr.Problem.from_data,
        {"x": np.eye(9), "y": np.ones(9), "test_fraction": 0.5, "exponent": 1, "seed": 0},
    ),
    (RESULT.fitted, {"name": "ridge", "n": 16, "repeat": 0, "factory": None, "device": "cpu"}),
    (
        sr.measure_rate,
        {"space": SPACE, "estimators": ["ridge"], "out": "out", "device": "cpu", "workers": 1}
        | {"threads": 1, "scheduler": None, "sizes": [8, 16, 32], "repeats": 1, "noise": 1}
        | {"outputs": 1, "truncation": 3, "max_weight": 9, "max_nonzeros": 9, "tolerance": 0.1}
        | {"seed": 0, "permute_channels": False, "costly_repeats": 1, "fit_timeout": None},
    ),
    (ga.encode_number, {"number": 1, "direction": "l2r"}),
    (ga.fit_helix, {"matrix": np.eye(9), "periods": [10]}),
    (ga.load_run, {"folder": FIXTURES / "format-1/addition"}),
    (RUN.activations, {"problems": ["1+1"]}),
    (RUN.embeddings, {"step": None}),
    (RUN.problems, {"split": "test"}),
    (
        ga.train,
        {"out": "out", "on_eval": None, "config": None, "device": "cpu", "threads": 1}
        | {"recipe": "fast", "width": 4, "layers": 1, "steps": 1, "cells": ["1d+1d"], "batch": 1}
        | {"tokens": "l2r", "curriculum": "none", "phase_share": 0.5, "operation": "add"}
        | {"optimizer": "muon", "lr": 1, "weight_decay": 0, "dropout": 0, "train_fraction": 1}
        | {"eval_every": 1, "split_seed": 0, "seed": 0, "tensorboard": False},
    ),
]


@pytest.mark.parametrize(
    ("function", "good", "name"),
    [
        pytest.param(function, good, name, id=f"{getattr(function, '__name__', 'target')}-{name}")
        for function, good in CALLS
        for name in good
    ],
)
def test_nonsense_gets_a_short_refusal(function, good, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value in NONSENSE:
        with pytest.raises(InputError) as refusal:
            function(**good | {name: value})
        assert "\n" not in str(refusal.value)
        assert len(str(refusal.value)) < 330
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures", "quick_ending")
@pytest.mark.parametrize(("function", "good"), CALLS)
def test_the_good_arguments_are_accepted(function, good, tmp_path, monkeypatch):
    """Or a refusal above could be of another argument than the nonsensical one."""
    monkeypatch.chdir(tmp_path)
    assert function(**good) is not None or (tmp_path / good["path"]).exists()


def test_too_many_activations_are_refused(monkeypatch):
    monkeypatch.setattr("grokadd.runs.run.MAX_ACTIVATIONS", RUN.activations(["1+1"]).size)
    with pytest.raises(InputError, match="problems"):
        RUN.activations(["1+1", "2+2"])


def test_a_file_that_cannot_be_written(tmp_path):
    for path in (tmp_path, tmp_path / "missing/f.npz"):
        with pytest.raises(InputError, match="cannot write"):
            TARGET.save(path)
