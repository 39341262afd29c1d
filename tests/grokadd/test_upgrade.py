"""What a7d8d52 stored opens whole, and resumes. Never regenerate these fixtures."""

import json
import shutil

import pytest
from support import FIXTURES, call

import grokadd as ga

EXPECTED = json.loads((FIXTURES / "a7d8d52-addition/expected.json").read_text())
SOURCE = {"recipe": "modular-fast", "modulus": 7, "width": 8, "ffn": 8, "steps": 4}
SOURCE |= {"eval_every": 2, "keep_every": 2, "embedding_rate": 3.0}

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(FIXTURES / "a7d8d52-addition", tmp_path / "stored"))
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_opens_with_its_kept_steps_and_is_not_rewritten(stored):
    before, run = contents(stored), ga.load_run("source")
    assert run.answer(["1+2", "3+6"]) == EXPECTED["answers"]
    assert (run.kept_steps, ga.load_run("source", step=2).step) == ([0, 2, 4], 2)
    assert (run.settings.embedding_rate, run.settings.embedding_scale) == (3, "none")
    assert contents(stored) == before
    assert ga.train("source", **SOURCE).history == run.history


def test_an_interrupted_run_from_another_ends_as_it_would_have():
    settings = {"steps": 6, "eval_every": 2, "optimizer": "muon", "batch": 8}
    run = ga.train("child", from_run="source", device="cpu", **settings)
    assert [row["loss"] for row in run.history] == pytest.approx(EXPECTED["losses"], rel=1e-4)


def test_a_study_keeps_and_shows_its_verdicts(stored):
    before = (stored / "study/claims.csv").read_text()
    flags = ["tokens", "--budgets", 4, 8, "--rates", "64x4=0.004", "--out", "study"]
    for _ in range(2):
        assert call("grokadd.study", *flags) == 0
        assert (stored / "study/earlier-claims.csv").read_text() == before
        assert "L2R ends higher than R2L" in (stored / "study/report.md").read_text()
