"""A stored fit is reused only for the estimator and the settings that produced it."""

import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import count
from types import ModuleType

import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPRegressor
from support import FIXTURES, ROOT, call
from toy_estimators import Mean

import smoothrate as sr
from grokadd.runs.user_code import user_code
from smoothrate._runkit.identity import identity, written_identity

SPACE = sr.Mixed.from_offsets([1, 2.5, 4])
SMALL = {"sizes": [16, 32, 64], "repeats": 1, "workers": 1, "device": "cpu"}
SETTINGS = {"shift": 0.0}


@pytest.fixture(autouse=True)
def no_sweep_report(monkeypatch, no_figures):
    monkeypatch.setattr("smoothrate.sweeps.sweep.write_report", lambda *_: None)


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
    for hashed in (identity, written_identity):
        first, again, other = (hashed(CHANGES[kind](value)) for value in (1.0, 1.0, 2.0))
        assert first == again != other


SCRIPT = """
import argparse, dataclasses, pathlib
import numpy as np

SIZES, CALLS = [16, 32, 64], []
ARGS, TABLE = argparse.Namespace(sizes=SIZES, scale=1.0), {n: 0.5 for n in SIZES}
twice, same = lambda value: 2 * value, lambda value: value

@dataclasses.dataclass
class Mine:
    task: object
    slack: list = dataclasses.field(default_factory=lambda: [0.0])

    def fit(self, x, y):
        CALLS.append(self.task.n)
        self.level = same(ARGS.scale) * y.mean() + self.slack[0]

    def predict(self, x):
        return np.full((len(x), 1), self.level)

class Tabled(Mine):
    def predict(self, x):
        return TABLE[self.task.n] * super().predict(x)
"""
HARMLESS = {
    "comment": ("    def fit", "    # least squares\n\n    def fit"),
    "docstring": ("x, y):\n", "x, y):\n        'Take the mean.'\n"),
    "annotation": ("fit(self, x, y)", "fit(self, x: np.ndarray, y) -> None"),
    "sizes": ("32, 64]", "32, 64, 128]"),
    "unused": ("2 * value", "3 * value"),
    "log": ("64], []", "64], [16]"),
}
REAL = {
    "setting": ("scale=1.0", "scale=2.0"),
    "helper": ("value: value", "value: -value"),
    "field": ("[0.0]", "[1.0]"),
    "large n": ("+ self.slack[0]", "+ self.slack[0] + (self.task.n > 32)"),
}


def loaded(folder, edit=("", "")):
    (path := folder / f"script{len(list(folder.glob('*.py')))}.py").write_text(
        SCRIPT.replace(*edit)
    )
    return runpy.run_path(str(path), run_name="script")


@pytest.mark.slow
@pytest.mark.parametrize("edit", [*HARMLESS, *REAL])
def test_a_model_under_another_python_is_known_by_what_it_reads(edit, tmp_path):
    config = user_code(None, loaded(tmp_path)["Mine"]).to_config()
    config["user_model"]["hash"] = "other bytecode"
    edited = user_code(None, loaded(tmp_path, (HARMLESS | REAL)[edit])["Mine"])
    assert list(edited.changes(config)) == ["model"] * (edit in REAL)


def test_a_written_identity_is_the_same_in_every_python(tmp_path):
    assert written_identity(loaded(tmp_path)["Mine"]) == "5ae164d3327f31b8"  # in 3.11 and 3.13


def test_a_file_that_is_edited_after_its_import_does_not_speak_for_the_old_code(tmp_path):
    old = loaded(tmp_path)["Mine"]
    (tmp_path / "script0.py").write_text(SCRIPT.replace(*REAL["large n"]))
    assert written_identity(old) != written_identity(loaded(tmp_path, REAL["large n"])["Mine"])


@pytest.mark.slow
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


def files(folder):
    return {path: path.read_bytes() for path in folder.glob("fits/*/*.json")}


def test_a_longer_list_of_sizes_keeps_the_fits_and_gives_a_fresh_sweeps_figures(tmp_path, caplog):
    def risks(script, **settings):
        estimators = {"mine": script["Mine"], "tabled": script["Tabled"], "ridge": "ridge"}
        result = sr.measure_rate(SPACE, estimators, **SMALL | settings | {"sizes": script["SIZES"]})
        return [result.risks(name).tolist() for name in result]

    risks(loaded(tmp_path), out=(out := tmp_path / "out"))
    before, grown = files(out), loaded(tmp_path, ("32, 64]", "32, 64, 8192]"))
    assert risks(grown, out=out) == risks(loaded(tmp_path, ("32, 64]", "32, 64, 8192]")))
    assert before.items() < files(out).items()
    assert "reusing 9 of 12 fits" in caplog.text
    assert grown["CALLS"] == [16, 16, 32, 64, 8192, 8192]  # the table has changed, and is tried
    grown["CALLS"].clear()
    risks(grown, out=out)
    assert grown["CALLS"] == [16, 16]


def test_targets_that_are_too_short_for_a_new_size_are_continued(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1/sweep", tmp_path / "sweep")
    before, old = files(folder), sr.load_result(folder)["ridge"].points
    options = SMALL | {"sizes": [16, 32, 64, 8192]}
    fresh = sr.measure_rate(SPACE, ["ridge"], **options)["ridge"].points
    for _ in range(2):
        sr.measure_rate(SPACE, ["ridge"], out=folder, **options)
        grown = sr.load_result(folder)
        assert grown["ridge"].points == [*old, fresh[-1]]
    assert before.items() < files(folder).items()
    assert grown.fitted("ridge", 64).risk == pytest.approx(old[-1]["risk"])
    assert grown.spec.cautions() == []
    short, long = sorted(
        (sr.load_target(p).coefficients for p in folder.glob("targets/*")), key=len
    )
    assert short == pytest.approx(long[: len(short)])


@pytest.mark.slow
@pytest.mark.parametrize("edit", REAL)
def test_a_changed_estimators_fits_are_kept_aside_until_it_is_back(edit, tmp_path, caplog):
    def risks(*change, **settings):
        mine = {"mine": loaded(tmp_path, *change)["Mine"]}
        return sr.measure_rate(SPACE, mine, **SMALL, **settings).risks("mine").tolist()

    first = risks(out=(out := tmp_path / "out"))
    before = files(out)
    assert risks(REAL[edit], out=out) == risks(REAL[edit]) != first
    assert "fitting mine again" in caplog.text
    assert {path.read_bytes() for path in out.glob("superseded/mine/1/*")} == {*before.values()}
    assert risks(out=out) == first
    assert files(out) == before


def test_a_changed_file_that_an_estimator_reads_is_noticed(tmp_path):
    (data := tmp_path / "shift.txt").write_text("0")
    out = tmp_path / "out"

    def reading(task):
        return shifted(task, float(data.read_text()))

    risk(out, reading)
    data.write_text("0.01")
    assert risk(out, reading, repeats=2) == risk(None, reading, repeats=2)
    before = files(out)
    data.unlink()
    with pytest.raises(sr.InputError, match=r"now fails.*shift\.txt"):
        risk(out, reading, repeats=3)
    assert files(out) == before


@pytest.fixture
def entropy(monkeypatch):
    """Generators without a seed differ from one another, but not from one test run to the next."""
    make, seeds = np.random.default_rng, count()
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: make(next(seeds) if seed is None else seed)
    )


@pytest.mark.usefixtures("entropy")
def test_an_estimator_that_no_seed_repeats_keeps_its_fits_unless_they_lie_far_off(tmp_path):
    (data := tmp_path / "shift.txt").write_text("0")
    out = tmp_path / "out"

    def unseeded(task):
        return shifted(task, float(data.read_text()) + np.random.default_rng().normal(0, 0.1))

    assert risk(out, unseeded) == risk(out, unseeded) < 3
    data.write_text("9")
    assert risk(out, unseeded) > 50


@pytest.mark.parametrize(("factor", "is_kept"), [(1.001, True), (1.03, False)])
def test_a_built_in_of_another_design_is_reported_but_never_pooled(factor, is_kept, tmp_path):
    fresh = risk(tmp_path, "knn")
    for path in files(tmp_path):
        edit(path, identity="another release", risk=factor * json.loads(path.read_text())["risk"])
    before = files(tmp_path)
    assert risk(tmp_path, "knn") == factor * fresh
    grown = sr.measure_rate(SPACE, out=tmp_path, **SMALL | {"repeats": 2})
    assert grown.risks("mine")[0, 0] == (factor * fresh if is_kept else fresh)
    assert {*before.values()} <= {path.read_bytes() for path in tmp_path.rglob("n*.json")}


def test_a_problem_is_known_by_what_it_draws(tmp_path):
    (data := tmp_path / "scale.txt").write_text("1")
    out, x = tmp_path / "out", np.random.default_rng(0).random((5000, 3))

    def target(x):
        return float(data.read_text()) * x[:, 1:-1, 0]

    sr.measure_rate(sr.Problem(target), {"a": Mean}, out=out, **SMALL)
    before = files(out)
    data.write_text("1.001")
    for problem, name in ((sr.Problem(target), "a"), (sr.Problem(lambda x: x[:, 2:, 0]), "b")):
        with pytest.raises(sr.InputError, match="another target"):
            sr.measure_rate(problem, {name: Mean}, out=out, **SMALL | {"repeats": 2})
    rounded = sr.Problem(lambda x: x[:, 1:-1, 0].astype(np.float32))
    assert list(sr.measure_rate(rounded, {"b": Mean}, out=out, **SMALL)) == ["a", "b"]
    assert before.items() < files(out).items()

    options = SMALL | {"out": tmp_path / "table"}
    sr.measure_rate(sr.Problem.from_data(x, x[:, 0]), {"a": Mean}, **options)
    x[-1, -1] = 0
    with pytest.raises(sr.InputError, match="data set"):
        sr.measure_rate(sr.Problem.from_data(x, x[:, 0]), {"a": Mean}, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("entropy")
@pytest.mark.parametrize("other_python", [False, True])
def test_folders_with_hashes_of_files_and_bytecode_keep_their_fits(
    other_python, tmp_path, monkeypatch
):
    folder = shutil.copytree(FIXTURES / "hashed-code", tmp_path / "stored")
    (path := folder / "stored_code.py").write_text(f"# a comment\n{path.read_text()}")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "stored_code", raising=False)
    code, options = import_module("stored_code"), SMALL | {"repeats": 2}
    estimators = {"shrunk": code.Shrunk}
    if other_python:
        for path in files(folder / "target"):
            edit(path, identity="other bytecode", problem="other bytecode")
    elif sys.version_info[:2] == (3, 11):  # which wrote them; only a hash can vouch for this one
        estimators["unseeded"] = code.Unseeded
    before = files(folder / "target") | files(folder / "table")
    with pytest.raises(sr.InputError, match="another target"):
        sr.measure_rate(
            sr.Problem(lambda x: x[:, 2:, 0]), estimators, out=folder / "target", **SMALL
        )
    sr.measure_rate(sr.Problem(code.wave), estimators, out=folder / "target", **options)
    sr.measure_rate(code.table(), {"shrunk": code.Shrunk}, out=folder / "table", **options)
    assert before.items() < (files(folder / "target") | files(folder / "table")).items()
    assert not list(folder.glob("*/superseded"))


def test_a_built_in_is_fitted_again_with_other_options_and_without_them(tmp_path):
    makers = ["knn", sr.estimator("knn", max_neighbours=1), "knn"]
    plain, tuned, again = (risk(tmp_path, maker) for maker in makers)
    assert plain == again != tuned


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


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


def test_a_result_has_every_estimator_of_its_folder_and_fits_only_those_listed(tmp_path):
    first = sr.measure_rate(SPACE, {"ridge": "ridge", "mine": Mean}, out=tmp_path, **SMALL)
    second = sr.measure_rate(SPACE, ["knn"], out=tmp_path, **SMALL | {"repeats": 2})
    for result in (second, sr.load_result(tmp_path)):
        assert {name: curve.points[0]["fits"] for name, curve in result.items()} == {
            "ridge": 1, "mine": 1, "knn": 2
        }  # fmt: skip
        assert result["mine"].exponent == first["mine"].exponent
    assert second.fitted("ridge").risk == first.risks("ridge")[0, -1]


def test_a_released_folder_gains_no_new_default_estimator(tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / "format-1/sweep", tmp_path / "sweep")
    config = json.loads((folder / "config.json").read_text())
    flags = ["--sizes", *config["sizes"], "--repeats", 1, "--out", folder]
    assert call("smoothrate.rate_experiment", *flags) == 0
    assert list(sr.load_result(folder)) == ["transformer", "ridge"]
    assert "reusing 6 of 6" in caplog.text


@pytest.mark.usefixtures("jobs_in_process")
def test_a_config_whose_flags_outgrow_its_truncation_gets_a_fresh_one(tmp_path):
    flags = ["--config", FIXTURES / "format-1/sweep/config.json", "--estimators", "ridge"]
    sizes = [16, 32, 8192]
    assert call("smoothrate.rate_experiment", *flags, "--sizes", *sizes, "--out", tmp_path) == 0
    fresh = sr.measure_rate(SPACE, ["ridge"], **SMALL | {"sizes": sizes})
    assert sr.load_result(tmp_path)["ridge"].points == fresh["ridge"].points


@pytest.mark.usefixtures("jobs_in_process")
def test_networks_of_another_design_are_kept_aside_when_more_are_added(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "format-1/approximation", tmp_path / "stored")
    stored = json.loads((folder / "result.json").read_text())["networks"]["trained"]
    assert sr.load_result(folder)["trained"]["exponent"] == pytest.approx(stored["exponent"])
    made = {"error": 0.5, "nonzeros": 9, "max_weight": 1}
    monkeypatch.setattr("smoothrate.approximation.experiment._measure", lambda *_: made)
    flags = ["--config", folder / "config.json", "--repeats", 2, "--out", folder]
    assert call("smoothrate.rate_experiment", *flags) == 0
    assert [point["error"] for point in sr.load_result(folder)["trained"]["points"]] == [0.5] * 3
    assert len(list(folder.glob("superseded/networks/1/*"))) == 6
