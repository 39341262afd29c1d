"""A stored fit is reused only for the estimator and the settings that produced it."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType

import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPRegressor
from support import FIXTURES, ROOT, call
from toy_estimators import Mean

import smoothrate as sr
from smoothrate._runkit.identity import identity

SPACE = sr.Mixed.from_offsets([1, 2.5, 4])
SMALL = {"sizes": [16, 32, 64], "repeats": 1, "workers": 1, "device": "cpu"}
SETTINGS = {"shift": 0.0}

pytestmark = pytest.mark.usefixtures("no_figures")


class Shifted(Mean):
    shift = 0.0

    def predict(self, x):
        return super().predict(x) + self.shift


def shifted(task, shift=0.0, kind=Shifted):
    estimator = kind(task)
    estimator.shift += np.sum(list(shift.values()) if isinstance(shift, dict) else shift)
    return estimator


@dataclass
class Maker:
    shift: float

    def __call__(self, task):
        return shifted(task, self.shift)


def reading_a_global(value):
    SETTINGS["shift"] = value
    return lambda task: shifted(task, SETTINGS["shift"])


def reading_a_module(value):
    config = ModuleType("config")
    config.shift = value
    return lambda task: shifted(task, config.shift)


CHANGES = {
    "class": lambda v: partial(shifted, kind=type("Net", (Shifted,), {"shift": v})),
    "dict": lambda v: partial(shifted, shift={"a": v}),
    "list": lambda v: partial(shifted, shift=[0, v]),
    "array": lambda v: partial(shifted, shift=np.array([v])),
    "instance": Maker,
    "method": lambda v: Maker(v).__call__,
    "closure": lambda v: (lambda values: lambda task: shifted(task, values))([v]),
    "default": lambda v: lambda task, shift=v: shifted(task, shift),
    "global": reading_a_global,
    "module": reading_a_module,
    "tensor": lambda v: partial(shifted, shift=torch.tensor([v])),
    "set": lambda v: partial(shifted, shift={"a", "b", v}),
    "sklearn": lambda v: sr.from_sklearn(MLPRegressor(hidden_layer_sizes=[int(v)])),
    "from_torch": lambda v: sr.from_torch(Mean, lr=[0.1, v]),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_an_identity_changes_with_the_model_and_with_nothing_else(kind):
    first, again, other = (identity(CHANGES[kind](value)) for value in (1.0, 1.0, 2.0))
    assert first == again != other


def test_an_identity_is_alike_in_another_process_and_follows_a_late_import(tmp_path):
    (tmp_path / "script.py").write_text(
        "import threading\n"
        "from smoothrate._runkit.identity import identity\n"
        "NAMES, LOCK = {'x', 'y', 'z', object}, threading.Lock()\n"
        "def make(task):\n"
        "    import helper\n"
        "    return NAMES, LOCK, make\n"
        "print(identity(make))\n"
    )
    found = []
    for seed, width in ((1, 1), (2, 1), (1, 2)):
        (tmp_path / "helper.py").write_text(f"WIDTH = {width}\n")
        env = {"PYTHONHASHSEED": str(seed), "PYTHONPATH": str(ROOT)}
        found.append(subprocess.check_output([sys.executable, tmp_path / "script.py"], env=env))
    assert found[0] == found[1] != found[2]


def risk(folder, factory, **settings):
    result = sr.measure_rate(SPACE, {"mine": factory}, out=folder, **SMALL | settings)
    return result["mine"].points[0]["risk"]


def test_a_changed_model_is_fitted_again_and_reuse_is_announced(tmp_path, caplog):
    first = risk(tmp_path, CHANGES["class"](0.0))
    assert "reusing" not in caplog.text
    assert risk(tmp_path, CHANGES["class"](0.0), repeats=1) == first
    assert "reusing 3 of 3 fits" in caplog.text
    assert risk(tmp_path, CHANGES["class"](9.0)) > first + 30
    assert "fitting mine again" in caplog.text


def test_a_built_in_is_fitted_again_with_other_options_and_without_them(tmp_path):
    makers = ["knn", sr.estimator("knn", max_neighbours=1), "knn"]
    plain, tuned, again = (risk(tmp_path, maker) for maker in makers)
    assert plain == again != tuned


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_first_release(folder):
    for path in folder.glob("fits/*/*.json"):
        record = json.loads(path.read_text())
        del record["settings"], record["identity"]
        path.write_text(json.dumps(record))


def test_an_older_folder_is_reused_until_its_model_changes(tmp_path, caplog):
    first = risk(tmp_path, CHANGES["class"](0.0))
    as_first_release(tmp_path)
    risk(tmp_path, CHANGES["class"](0.0))
    assert "reusing 3 of 3" in caplog.text
    assert "give --refit" in caplog.text
    assert risk(tmp_path, CHANGES["class"](9.0)) > first + 30


def test_a_released_folders_own_estimator_is_not_fitted_again(tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(FIXTURES / "format-1-own-estimator", tmp_path / "stored")
    monkeypatch.syspath_prepend(folder)
    risk(folder / "sweep", import_module("frozen_model").Zero)
    assert "reusing 3 of 3" in caplog.text


@pytest.mark.parametrize("change", [{"noise": 2.0}, {"seed": 1}, {"outputs": 2}])
@pytest.mark.parametrize("released", [False, True])
def test_an_edited_config_is_refused(change, released, tmp_path, capsys):
    if released:
        shutil.copytree(FIXTURES / "format-1/sweep", tmp_path, dirs_exist_ok=True)
    else:
        sr.measure_rate(SPACE, ["ridge"], out=tmp_path, **SMALL)
    edit(config := tmp_path / "config.json", **change)
    assert call("smoothrate.rate_experiment", "--config", config, "--out", tmp_path) == 2
    assert next(iter(change)) in capsys.readouterr().err
    with pytest.raises(sr.InputError, match="no longer matches"):
        sr.load_result(tmp_path)


def test_an_edited_option_is_refused_and_a_stored_one_outlives_a_new_default(tmp_path):
    sr.measure_rate(SPACE, ["knn"], out=tmp_path, options={"knn": {"held_out": 4}}, **SMALL)
    grown = sr.measure_rate(SPACE, ["knn"], out=tmp_path, **SMALL | {"repeats": 2})
    assert grown.fitted("knn").estimator.options.held_out == 4
    edit(tmp_path / "config.json", options={"knn": {"held_out": 5}})
    with pytest.raises(sr.InputError, match="held_out was 4"):
        sr.load_result(tmp_path)


@pytest.mark.parametrize("change", [{"risk": -1.0}, {"risk": float("nan")}, {"n": 32}])
def test_an_impossible_record_is_damaged(change, tmp_path, caplog):
    sr.measure_rate(SPACE, ["ridge"], out=tmp_path, **SMALL)
    edit(tmp_path / "fits/ridge/n16-r0.json", **change)
    assert sr.load_result(tmp_path)["ridge"].points[0]["fits"] == 0
    assert "damaged" in caplog.text


def test_a_rule_that_states_a_default_changes_nothing():
    rules = [{}, {"rule": {"max_heads": 12}}]
    plans = [sr.measure_rate(SPACE, ["ridge"], **SMALL, **rule).plan for rule in rules]
    assert plans[0].constants == plans[1].constants


def test_a_subclass_that_changes_the_inputs_is_refused():
    class Skewed(sr.Mixed):
        def draw_inputs(self, rng, n, outputs):
            return super().draw_inputs(rng, n, outputs) ** 2

    class Described(sr.Mixed):
        def describe(self):
            return "only a helper"

    for space in (Skewed([[1, 2, 3]]), sr.Piecewise(Skewed([[1, 2, 3]]))):
        with pytest.raises(sr.InputError, match=r"draw_inputs.*Problem"):
            sr.measure_rate(space, ["ridge"], **SMALL)
    assert sr.measure_rate(Described([[1]]), ["ridge"], **SMALL)["ridge"].exponent is not None


def test_an_estimator_may_be_dropped_and_comes_back_with_its_fits(tmp_path, caplog):
    sr.measure_rate(SPACE, ["ridge", "knn"], out=tmp_path, **SMALL)
    assert list(sr.measure_rate(SPACE, ["ridge"], out=tmp_path, **SMALL)) == ["ridge"]
    sr.measure_rate(SPACE, ["ridge", "knn"], out=tmp_path, **SMALL)
    assert "reusing 6 of 6" in caplog.text


def test_a_released_folder_gains_no_new_default_estimator(tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / "format-1/sweep", tmp_path / "sweep")
    config = json.loads((folder / "config.json").read_text())
    edit(folder / "config.json", a=[1.0, 2.5, 4.0])  # the same space, as the flag gives it
    flags = ["--sizes", *config["sizes"], "--repeats", 1, "--out", folder]
    assert call("smoothrate.rate_experiment", *flags) == 0
    assert list(sr.load_result(folder)) == ["transformer", "ridge"]
    assert "reusing 6 of 6" in caplog.text
