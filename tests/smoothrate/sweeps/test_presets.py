"""Each preset, from its flags to the page that compares its sweeps."""

from dataclasses import replace

import pytest
from support import as_flags, call, strict_json

import smoothrate as sr
from smoothrate.spaces.piecewise_report import attention_by_rank
from smoothrate.sweeps.presets import PRESETS

COMMAND = "smoothrate.rate_experiment"


SMALL = {"sizes": [16, 32, 64], "repeats": 2}


pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["smoothness", "dimension"])
@pytest.mark.usefixtures("jobs_in_process")
def test_presets(preset, tmp_path, capsys):
    flags = as_flags(SMALL | {"estimators": ["ridge"], "workers": 1})
    assert call(COMMAND, "--preset", preset, *flags, "--out", tmp_path) == 0
    parts = strict_json(tmp_path / "result.json")["parts"]
    expected = [0.5, 0.5, 1, 1, 2, 2] if preset == "smoothness" else [1] * 7
    assert [part["theory"]["a_dagger"] for part in parts.values()] == pytest.approx(expected)
    assert (tmp_path / f"{preset}.png").exists()
    loaded = sr.load_result(tmp_path)
    for name, part in parts.items():
        assert loaded[name]["ridge"].height == part["estimators"]["ridge"]["height"]
    assert loaded.to_frame().groupby("sweep").size().to_dict() == dict.fromkeys(parts, 6)
    assert repr(loaded) in capsys.readouterr().out
    assert call(COMMAND, "--config", tmp_path / "config.json", "--out", tmp_path, "--dry-run") == 0
    assert capsys.readouterr().out.count("jobs: 0 of 6") == len(parts)


@pytest.mark.slow
@pytest.mark.usefixtures("jobs_in_process")
def test_the_ladder_puts_each_ablation_in_its_own_row(tmp_path, monkeypatch, capsys):
    def briefly(values):
        own = values.get("options", {}).get("transformer-relu", {})
        options = {"transformer-relu": own | {"steps": 100}, "transformer-stock": {"steps": 2}}
        return values | {"options": options}

    parts = {name: briefly(values) for name, values in PRESETS["ladder"].parts.items()}
    monkeypatch.setitem(PRESETS, "ladder", replace(PRESETS["ladder"], parts=parts))
    flags = as_flags(SMALL | {"repeats": 1, "workers": 1, "device": "cpu", "out": tmp_path})
    assert call(COMMAND, "--preset", "ladder", *flags) == 0
    rows, seen = capsys.readouterr().out.splitlines(), set()
    for part, words in (("adam", "L2 penalty"), ("spectrum", "eigenvalues"), ("rungs", "evidence")):
        point = sr.load_result(tmp_path / part)["transformer-relu"].points[-1]
        assert f" {point['risk'] / point['floor']:.2f} " in next(r for r in rows if words in r)
        seen.add(point["risk"])
    assert len(seen) == 3


@pytest.mark.slow
@pytest.mark.usefixtures("jobs_in_process", "no_figures")
def test_the_preset_compares_rivals_and_shows_the_heads(tmp_path, monkeypatch, capsys):
    brief = {"starts": 1, "opening_steps": 2, "score_steps": 2, "steps": 20}
    small = {"sizes": (256, 512, 1024), "repeats": 1}
    search = PRESETS["piecewise"].parts["rivals-content-17"]["options"]["mlp"] | {"steps": 2}
    quick = {"transformer-relu": brief, "transformer": {"score_steps": 1}}
    changes = {
        "level-17": {"options": quick | {"transformer-trained": {"stages": 2}}},
        "rivals-level-17": {"estimators": ("mlp",), "options": {"mlp": search}},
    }
    parts = {name: PRESETS["piecewise"].parts[name] | small | new for name, new in changes.items()}
    monkeypatch.setitem(PRESETS, "piecewise", replace(PRESETS["piecewise"], parts=parts))
    flags = ["--preset", "piecewise", "--out", tmp_path, "--workers", 1]
    assert call("smoothrate.rate_experiment", *flags) == 0
    ours, rivals = (sr.load_result(tmp_path / name) for name in parts)
    ratio = rivals.risks("mlp")[0, -1] / ours.risks("transformer-trained")[0, -1]
    assert f"| transformer-trained | {ratio:.1f} " in capsys.readouterr().out
    assert rivals["mlp"].told == "nothing"  # its steps do not follow σ here
    searched, trained = (
        attention_by_rank(ours, name, 1024) for name in ("transformer", "transformer-relu")
    )
    assert searched[0][0] > 0.95 > trained[0][0]  # each estimator's own heads, and not their mean
    assert all((tmp_path / f"{name}.pdf").exists() for name in ("piecewise", "attention"))

    parts["rivals-level-17"]["options"] = {"mlp": {"steps": 3}}  # as if a release had retuned it
    assert call("smoothrate.rate_experiment", *flags) == 0
    assert strict_json(tmp_path / "rivals-level-17/config.json")["options"]["mlp"]["steps"] == 2
    parts["renamed"] = parts.pop("level-17")  # or had replaced its parts
    assert call("smoothrate.rate_experiment", *flags) == 0
    assert list(strict_json(tmp_path / "result.json")["parts"]) == list(changes)
