"""Every argument of every public function, against values that make no sense for any."""

import math

import numpy as np
import pytest
from support import FIXTURES

import grokadd as ga
import smoothrate as sr
from smoothrate._runkit.checks import InputError

SPACE = sr.Mixed.from_offsets([1, 2])
SORTED = sr.Piecewise(SPACE)
TARGET = sr.sample_target(SPACE, 4)
RUN = ga.load_run(FIXTURES / "format-1/addition")
NONSENSE = [math.nan, -math.inf, -(10**400), 2j, [], [[1], []], ["?"], {1: 2}, object(), b"\0"]

CALLS = [
    (sr.Mixed, {"a": [[1]]}),
    (sr.Anisotropic.from_offsets, {"a": [1], "radius": 1, "channels": 1}),
    (sr.Piecewise, {"ranked": SPACE, "importance": "level", "gap": 0.1, "beta": 1, "seed": 0}),
    (sr.Piecewise, {"ranked": SPACE, "importance": len, "reach": 0}),
    (SORTED.order, {"x": None}),
    (SORTED.gap_of, {"x": None}),
    (sr.sample_target, {"space": SPACE, "truncation": 3, "seed": 0, "p": 2, "theta": 2}),
    (sr.sample_data, {"target": TARGET, "n": 2, "outputs": 1, "noise": 1, "seed": 0}),
    (TARGET, {"x": None}),
    (TARGET.save, {"path": None}),
    (TARGET.export, {"path": "f.npz", "n": 2, "outputs": 1, "noise": 1, "seed": 0}),
    (sr.load_target, {"path": FIXTURES / "format-1/sweep/targets/r0.npz", "importance": None}),
    (sr.load_result, {"folder": None}),
    (sr.construct_network, {"target": TARGET, "accuracy": 0.1}),
    (
        sr.fit_power_law,
        {"sizes": [1, 2, 4], "errors": [3, 2, 1], "repeats": None, "irreducible": 0},
    ),
    (sr.from_sklearn, {"regressor": None}),
    (sr.from_torch, {"build": None}),
    (
        sr.measure_rate,
        {"space": SPACE, "estimators": ["ridge"], "out": "out", "device": "cpu", "workers": 1}
        | {"threads": 1, "scheduler": None, "sizes": [8, 16, 32], "repeats": 1, "noise": 1}
        | {"outputs": 1, "truncation": 3, "max_weight": 9, "max_nonzeros": 9, "tolerance": 0.1}
        | {"seed": 0, "permute_channels": False},
    ),
    (ga.encode_number, {"number": 1, "direction": "l2r"}),
    (ga.fit_helix, {"matrix": np.eye(9), "periods": [10]}),
    (ga.load_run, {"folder": None}),
    (RUN.activations, {"problems": None}),
    (RUN.embeddings, {"step": None}),
    (RUN.problems, {"split": None}),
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


def test_too_many_activations_are_refused(monkeypatch):
    monkeypatch.setattr("grokadd.storage.run.MAX_ACTIVATIONS", RUN.activations(["1+1"]).size)
    with pytest.raises(InputError, match="problems"):
        RUN.activations(["1+1", "2+2"])


def test_a_file_that_cannot_be_written(tmp_path):
    for path in (tmp_path, tmp_path / "missing/f.npz"):
        with pytest.raises(InputError, match="cannot write"):
            TARGET.save(path)
