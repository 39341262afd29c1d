"""Folders written in format 1 must open in every release. Never regenerate these fixtures."""

import json
import shutil

import pytest
from support import FIXTURES, call

import grokadd as ga
import smoothrate as sr

EXPECTED = json.loads((FIXTURES / "format-1/expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")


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


def test_a_checkpoint_resumes(stored):
    expected = ga.load_run(stored / "addition").history
    (stored / "addition/result.json").unlink()
    max((stored / "addition/checkpoints").iterdir()).unlink()
    run = ga.train(stored / "addition", config=stored / "addition/config.json", device="cpu")
    assert run.history[:-1] == expected[:-1]
    assert run.history[-1]["loss"] == pytest.approx(expected[-1]["loss"], rel=0.02)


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
