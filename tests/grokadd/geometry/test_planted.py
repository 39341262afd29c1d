"""Runs whose number embeddings do not start at random, or do not move as usual."""

import numpy as np
import pytest
import torch
from arithmetic_runs import HERE, interrupt, refused

import grokadd as ga
from grokadd.runs.start import planted_embedding

RANDOM = np.random.default_rng(1).standard_normal((100, 64))
TINY = {"recipe": "study", "width": 16, "layers": 1, "batch": 16, "steps": 4, "keep_every": 4}
TINY |= {"eval_every": 2, "cells": ["1d+2d"]}

pytestmark = pytest.mark.usefixtures("quick_ending")


@pytest.mark.parametrize(
    ("pattern", "verdict", "has_line"),
    [
        ("helix", "circle", True),
        ("circle", "circle", False),
        ("scrambled", "periodic", True),
        ("lookup", "periodic", True),
        ("line", "none", True),
    ],
)
def test_each_pattern_is_what_the_helix_test_finds(pattern, verdict, has_line):
    fit = ga.fit_helix(planted_embedding(pattern, RANDOM, seed=0), [10])
    assert (fit.periodicity[0]["verdict"], fit.linear > 0.04) == (verdict, has_line)


def test_the_codes_of_the_last_digit_hold_equal_variance():
    for pattern in ("helix", "scrambled", "lookup"):
        added = planted_embedding(pattern, RANDOM, seed=0) - 0.6 * RANDOM
        assert added.var(axis=0).mean() == pytest.approx(3 * (1.5 * RANDOM.std()) ** 2)


@pytest.mark.parametrize("width", [2, 64, 200])
def test_a_matrix_of_any_width_keeps_its_geometry(width, tmp_path):
    source = RANDOM[:, :2] @ np.random.default_rng(0).standard_normal((2, width))
    np.save(tmp_path / "m.npy", source)
    found = planted_embedding(str(tmp_path / "m.npy"), RANDOM, seed=0)
    ours, theirs = (matrix - matrix.mean(0) for matrix in (found, source))
    scale = np.linalg.norm(ours) / np.linalg.norm(theirs)
    np.testing.assert_allclose(ours @ ours.T, scale**2 * theirs @ theirs.T, atol=1e-6)
    assert found.std() == pytest.approx((source if width == 64 else RANDOM).std())


def test_a_frozen_embedding_from_another_run_stays_as_it_was_through_a_resume(tmp_path):
    first = ga.train(tmp_path / "first", embedding="helix", **TINY, **HERE)
    settings = TINY | {"embedding": first.folder, "freeze_embedding": True, "seed": 1}
    interrupt(tmp_path / "second", **settings)
    (first.folder / "result.json").unlink()  # a run that has begun no longer needs its source
    second = ga.train(tmp_path / "second", **settings, **HERE)
    np.testing.assert_array_equal(second.embeddings(), first.embeddings())
    start = ga.load_run(second.folder, step=0)
    assert not torch.equal(start.model.head.weight, second.model.head.weight)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_embedding_rate_scales_the_first_update_of_the_embedding_alone(optimizer, tmp_path):
    settings, moves = TINY | {"steps": 1, "optimizer": optimizer, "weight_decay": 0}, []
    for rate in (2, 6):
        run = ga.train(tmp_path / str(rate), embedding_rate=rate, **settings, **HERE)
        before, after = ga.load_run(run.folder, step=0).model.state_dict(), run.model.state_dict()
        moves.append([(after[k] - before[k]).norm() for k in ("embedding.weight", "head.weight")])
    assert np.divide(moves[1], moves[0]) == pytest.approx([3, 1], rel=0.01)


def test_bad_embeddings_are_refused(tmp_path):
    np.save(tmp_path / "short.npy", RANDOM[:50])
    refused(tmp_path, "give helix, scrambled", embedding="helics", **TINY)
    refused(tmp_path, "50 rows", embedding=tmp_path / "short.npy", **TINY)
    refused(tmp_path, "10 number tokens", embedding="helix", modulus=7)
    refused(tmp_path, "drop one", freeze_embedding=True, embedding_rate=2)
    refused(tmp_path, "embedding_rate", embedding_rate=-1)


def test_a_planted_circle_outlasts_the_noisy_start_of_training(tmp_path):
    steps = {"steps": 120, "eval_every": 120, "keep_every": 120, "lr": 0.004, "cells": ["2d+2d"]}
    run = ga.train(tmp_path, embedding="helix", **TINY | steps, **HERE)
    assert ga.fit_helix(run.embeddings(), [10]).circular > 0.4
