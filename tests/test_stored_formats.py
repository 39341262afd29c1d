"""Folders written in format 1 must open in every release. Never regenerate these fixtures."""

import json
import shutil

import numpy as np
import pytest
from support import FIXTURES, call

import grokadd as ga
import smoothrate as sr
from grokadd.paper.design import design_for
from smoothrate.estimators.options import SearchOptions

EXPECTED = json.loads((FIXTURES / "format-1/expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")


@pytest.mark.usefixtures("jobs_in_process", "no_figures")
def test_a_sweep_opens_and_extends(stored):
    result = sr.load_result(stored / "sweep")
    assert {name: curve.exponent for name, curve in result.items()} == pytest.approx(
        EXPECTED["exponents"]
    )
    target = sr.load_target(stored / "sweep/targets/r0.npz")
    assert target([[[0.1], [0.2], [0.3]]]).item() == pytest.approx(EXPECTED["target_value"])
    flags = ["--config", stored / "sweep/config.json", "--out", stored / "sweep", "--repeats", 2]
    assert call("smoothrate.rate_experiment", *flags, "--workers", 1) == 0
    assert [point["fits"] for point in sr.load_result(stored / "sweep")["ridge"].points] == [2] * 3


def test_a_training_run_opens(stored):
    run = ga.load_run(stored / "addition")
    assert run.answer(EXPECTED["problems"]) == EXPECTED["answers"]
    assert ga.fit_helix(run.embeddings()).r2 == pytest.approx(run.result["helix"]["r2"])
    assert ga.fit_helix(run.embeddings(40)).r2 == pytest.approx(run.history[0]["helix_r2"])


@pytest.mark.slow
def test_a_checkpoint_resumes(stored, quick_ending):
    expected = ga.load_run(stored / "addition").history
    (stored / "addition/result.json").unlink()
    max((stored / "addition/checkpoints").iterdir()).unlink()
    run = ga.train(stored / "addition", config=stored / "addition/config.json", device="cpu")
    assert run.history[:-1] == expected[:-1]
    assert run.history[-1]["loss"] == pytest.approx(expected[-1]["loss"], rel=0.02)


def test_an_interrupted_run_resumes_with_its_learning_rate_and_dropout(tmp_path, quick_ending):
    """The first release wrote this folder. It gave AdamW the learning rate of the recipe's Muon."""
    folder = shutil.copytree(FIXTURES / "interrupted-run", tmp_path / "run")
    settings = {"recipe": "study", "width": 8, "layers": 1, "batch": 32, "steps": 40}
    settings |= {"eval_every": 20, "dropout": 0.1, "optimizer": "adamw"}
    run = ga.train(folder, device="cpu", **settings)
    assert run.settings.lr == 0.008
    assert run.history[1]["loss"] == pytest.approx(4.258817, rel=1e-5)  # as that release found


@pytest.mark.parametrize(
    ("load", "folder", "file"),
    [
        (sr.load_result, "sweep", "config.json"),
        (sr.load_result, "sweep", "fits/ridge/n16-r0.json"),
        (ga.load_run, "addition", "config.json"),
        (ga.load_run, "addition", "model.safetensors"),
    ],
)
def test_a_newer_format_is_refused(stored, load, folder, file):
    path = stored / folder / file
    content = path.read_bytes().replace(b'"format": 1', b'"format": 2')
    path.write_bytes(content.replace(b'"format":"1"', b'"format":"2"'))
    with pytest.raises(ValueError, match=r"format 2.*upgrade"):
        load(stored / folder)


def test_an_earlier_sweep_keeps_the_rule_that_it_started_with(stored):
    kept = SearchOptions(**sr.load_result(stored / "sweep").spec.options_of("transformer"))
    assert (kept.precision(2**20, 1), kept.prior(1, 2.5)) == (0, (1, kept.length_scale))
    assert (kept.pooling, kept.saga, kept.head_power) == (0, False, 1.0)
    assert (kept.score_sharpness, kept.score_readout_lr, kept.score_penalty) == (15, 0.03, 20)
    assert (kept.score_products, kept.score_hardening, kept.score_growth) == (0, 0, 0)
    assert (SearchOptions().precision(2**20, 1), SearchOptions().prior(1, 2.5)[0]) == (1, 2.5)


def test_a_piecewise_sweep_keeps_its_attention_schedule():
    result = sr.load_result(FIXTURES / "piecewise-rule")
    kept = SearchOptions(**result.spec.options_of("transformer"))
    assert (kept.score_sharpness, kept.score_hardening, kept.score_products) == (16, 1, 3)
    written = json.loads((FIXTURES / "piecewise-rule/result.json").read_text())["estimators"]
    assert result["transformer"].exponent == pytest.approx(written["transformer"]["exponent"])


def test_a_piecewise_target_opens(stored):
    target = sr.load_target(stored / "piecewise.npz")
    with np.load(stored / "piecewise.npz") as sample:
        np.testing.assert_allclose(target(sample["x"]), sample["truth"])
        assert target.space.gap_of(sample["x"]) == pytest.approx(target.space.gap)


@pytest.mark.slow
def test_a_study_and_an_approximation_open(stored):
    design = design_for(stored / "study", "depth", {})
    assert design.held == ("depth", "tokens")
    assert {(plan.steps, plan.optimizer.lr) for plan in design.plans(design.asked).values()} == {
        (1600, 0.008)
    }
    folder = stored / "approximation"
    before = json.loads((folder / "result.json").read_text())["networks"]["constructed"]
    assert (
        call("smoothrate.rate_experiment", "--config", folder / "config.json", "--out", folder) == 0
    )
    after = json.loads((folder / "result.json").read_text())["networks"]["constructed"]
    assert after["exponent"] == pytest.approx(before["exponent"])


GRID = ["recipe=modular", "modulus=7", "width=8", "ffn=8", "steps=4", "eval-every=2"]


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("name", "flags", "runs"),
    [
        ("records-only", ["tokens", "--budgets", 4, 8, "--rates", "64x4=0.004"], 4),
        ("grid", ["sweep", "--vary", *GRID, "lr=0.01,0.02"], 2),
    ],
)
def test_a_study_of_records_and_a_grid_report_again_without_training(
    name, flags, runs, tmp_path, caplog
):
    folder = shutil.copytree(FIXTURES / "studies" / name, tmp_path / name)
    before = json.loads((folder / "result.json").read_text())["runs"]
    (folder / "result.json").unlink()
    assert call("grokadd.study", *flags, "--repeats", 1, "--out", folder) == 0
    assert f"reusing {runs} of {runs} runs" in caplog.text
    after = json.loads((folder / "result.json").read_text())["runs"]
    for old, new in zip(before, after, strict=True):
        assert {key: new[key] for key in old} == pytest.approx(old)
