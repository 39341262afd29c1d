"""What earlier releases stored opens whole, and resumes. Never regenerate these fixtures."""

import shutil
import sys
from importlib import import_module

import numpy as np
import pytest
from support import FIXTURES, call, strict_json

import smoothrate as sr
from smoothrate import upgrade
from smoothrate.sweeps.records import hashes_of

SPACE = sr.Mixed.from_offsets([1, 2.5, 4])


HERE = {"workers": 1, "device": "cpu", "progress": False}


SMALL = HERE | {"sizes": [16, 32, 64]}
COMMAND = "smoothrate.rate_experiment"

pytestmark = pytest.mark.usefixtures("jobs_in_process", "no_figures")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "a7d8d52-rates", tmp_path / "stored")


def contents(folder, pattern):
    return {path: path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def exponents(result):
    return {name: curve["exponent"] for name, curve in result["estimators"].items()}


def resume(folder):
    """With one more repeat. Every stored fit or network stays in use, in a config of today."""
    before = contents(folder, "*-r[0-9].json")
    assert call(COMMAND, "--config", folder / "config.json", "--repeats", 2, "--out", folder) == 0
    after = contents(folder, "*-r[0-9].json")
    assert before.items() <= after.items()
    assert len(after) == 2 * len(before) > 0
    assert not any(b'"rule"' in config for config in contents(folder, "config.json").values())


def test_a_preset_opens_untouched_and_resumes(stored):
    before, written = contents(stored, "*"), strict_json(stored / "preset/result.json")["parts"]
    found = sr.load_result(stored / "preset")
    assert list(found) == list(written)
    for name, part in written.items():
        assert exponents(found[name].to_json()) == pytest.approx(exponents(part))
    assert contents(stored, "*") == before
    resume(stored / "preset")


def test_submitted_fits_on_a_space_with_interactions_open_and_resume(tmp_path):
    folder = shutil.copytree(FIXTURES / "submitted", tmp_path / "stored")
    space, risks = sr.Mixed.from_offsets([1, np.inf, 2], interactions=0.3), []
    for trial in sr.trials(
        space, sizes=[16, 32, 64], repeats=1, permute_coordinates=True, out=folder
    ):
        risks.append(trial.submit("zero", np.zeros(len(trial.x_test))))
    assert risks == pytest.approx(sr.load_result(FIXTURES / "submitted").risks("zero")[0])
    assert not (folder / "superseded").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "constants"), [("general-trainer", (0, 1, 2)), ("pruned-fibres", (1, 6, 4))]
)
def test_fits_of_the_general_trainer_open_and_resume(name, constants, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "stored")
    assert exponents(sr.load_result(folder).to_json()) == pytest.approx(
        exponents(strict_json(folder / "result.json"))
    )
    resume(folder)
    options = sr.load_result(folder).fitted("transformer-trained").estimator.options
    assert (options.sparsity, options.tries, options.key_size) == constants


def test_an_approximation_opens_and_resumes(stored):
    written = strict_json(stored / "approximation/result.json")["networks"]
    for kind, curve in sr.load_result(stored / "approximation").items():
        assert curve["points"] == written[kind]["points"]
    resume(stored / "approximation")


@pytest.mark.slow
def test_a_rule_and_a_labelled_built_in_keep_their_constants(stored):
    for _ in range(2):  # from the rule, and then from the options that replace it
        result = sr.load_result(stored / "tuned")
        fit = result.fitted("brief")
        options = fit.estimator.options
        assert (options.lr, options.width, options.steps) == (0.05, 8, 20)
        assert fit.risk == pytest.approx(result.risks("brief")[0, -1], rel=1e-3)
        sr.measure_rate(SPACE, out=stored / "tuned", repeats=1, **SMALL)
    assert result.spec.options["from_torch"]["lr"] == 0.05
    resume(stored / "tuned")


def test_fits_that_were_adopted_stay_in_use(stored, monkeypatch, caplog):
    monkeypatch.syspath_prepend(FIXTURES / "format-1-own-estimator")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    mine = {"mine": import_module("frozen_model").Zero}
    sr.measure_rate(SPACE, mine, out=stored / "adopted", repeats=3, **SMALL)
    assert "reusing 6 of 9" in caplog.text


@pytest.mark.parametrize("kind", ["level", "target", "own"])
def test_a_target_of_each_importance_opens(kind):
    path, own = FIXTURES / f"a7d8d52-rates/{kind}.npz", lambda x: x[..., -1] ** 2
    target = sr.load_target(path, importance=own if kind == "own" else None)
    with np.load(path) as sample:
        np.testing.assert_allclose(target(sample["x"]), sample["truth"])


def test_a_hand_written_rule_sets_only_what_it_names():
    found = upgrade.config(
        {"rule": {"rate": 0.5, "width": 4}, "options": {"transformer": {"width": 8}}}
    )
    assert found == {"options": {"transformer": {"lr": 0.5, "width": 8}}}
    for rule, words in (({"rat": 1}, "did you mean 'rate'"), ([1], "give names")):
        with pytest.raises(sr.InputError, match=words):
            upgrade.config({"rule": rule})


@pytest.mark.parametrize(
    ("thing", "written"),
    [
        (sr.from_torch(len), "e062c65ff37e8458"),
        ([sr.estimator("knn"), sr.Task, sr.sample_data, sr.Mixed.from_offsets], "c2afc8eab2c37f10"),
        (sr.Problem(abs).sampler, "d87bf8aa6d398b33"),
    ],
)
def test_a_hash_that_took_in_our_modules_is_still_known(thing, written):
    assert hashes_of(thing).meet([written])
    assert not hashes_of([thing]).meet([written])


def test_a_hash_of_today_outlasts_a_move_of_our_code(monkeypatch):
    before = hashes_of(factory := sr.from_torch(len)).current
    monkeypatch.setattr(type(factory), "__module__", "smoothrate.elsewhere")
    assert hashes_of(factory).current == before != hashes_of(sr.from_torch(abs)).current


def test_sweeps_of_a_trained_transformer_and_of_a_data_set_open_and_extend(tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / "rate-problems", tmp_path / "stored")
    expected = strict_json(folder / "expected.json")
    for name, exponents in expected.items():
        result = sr.load_result(folder / name)
        assert {key: curve.exponent for key, curve in result.items()} == pytest.approx(exponents)
    options = {"sizes": [16, 32, 64], "repeats": 2, "out": folder / "trained"}
    sr.measure_rate(SPACE, ["transformer-trained"], **options, **HERE)
    assert "reusing 3 of 6" in caplog.text
    # The name keeps its earlier design there, so the new fits are that design's.
    result = sr.load_result(folder / "trained")
    fit = result.fitted("transformer-trained", n=16, repeat=1)
    assert hasattr(fit.model, "in_paper_form")
    assert fit.risk == pytest.approx(result.risks("transformer-trained")[1, 0])
