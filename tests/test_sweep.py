import csv
import errno
import json
import os
import shutil
import signal
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from sklearn.linear_model import Ridge
from support import ROOT, as_flags, call, finish, is_gone, start, strict_json, wait_until
from toy_estimators import Mean

import smoothrate as sr
from smoothrate._runkit.cluster import host_slot
from smoothrate._runkit.presentation import new_figure
from smoothrate.experiments.plan import resolve
from smoothrate.experiments.records import Key, keys_of
from smoothrate.experiments.sources import Travel, find_source
from smoothrate.studies.presets import PRESETS

COMMAND = "smoothrate.rate_experiment"
SPACE = sr.Mixed.from_offsets([1, 2.5, 4])
SMALL = {"sizes": [16, 32, 64], "repeats": 2}
SIZES = [256, 2048, 16384]
SWEEP = SMALL | {"repeats": 3, "estimators": ["transformer", "ridge", "toy_estimators:Slow"]}

pytestmark = pytest.mark.usefixtures("no_figures")


def measure(estimators, **settings):
    return sr.measure_rate(
        SPACE, estimators, **(SMALL | {"workers": 1, "device": "cpu"} | settings)
    )


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("fits/*/*.json")}


def flags_for(folder, **changes):
    return as_flags(SWEEP | {"out": folder, "device": "cpu"} | changes)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert call(COMMAND, *flags_for(folder, workers=1)) == 0
    return folder


def same_fits(folder, other):
    return (folder / "fits.csv").read_text() == (other / "fits.csv").read_text()


def test_folder_keeps_the_contract(unbroken, capsys):
    result = strict_json(unbroken / "result.json")
    assert result["format"] == strict_json(unbroken / "config.json")["format"] == 1
    assert result["theory"] == pytest.approx({"a_dagger": 1, "exponent": 2 / 3})
    assert result["device"] == "cpu"
    assert result["wall_seconds"] > 0
    assert result["versions"]["torch"] == torch.__version__
    with (unbroken / "fits.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["estimator"] == "ridge"]
    means = [np.mean([float(r["risk"]) for r in rows if r["n"] == n]) for n in ("16", "32", "64")]
    ridge = result["estimators"]["ridge"]
    assert [point["risk"] for point in ridge["points"]] == pytest.approx(means)
    assert ridge["exponent"] == pytest.approx(
        -np.polyfit(np.log([16, 32, 64]), np.log(means), 1)[0]
    )
    assert ridge["verdict"] == "inconclusive"
    assert "(rate.png)" in (unbroken / "report.md").read_text()
    assert len(sr.load_result(unbroken).plot(new_figure(4, 4).subplots()).containers) == 3
    capsys.readouterr()
    assert call("smoothrate.fit_curve", unbroken / "fits.csv", "--json") == 0
    refitted = json.loads(capsys.readouterr().out)["estimators"]["ridge"]
    assert refitted["interval"] == pytest.approx(ridge["interval"])


def test_ridge_follows_the_floor_and_a_constant_does_not():
    result = measure({"ridge": "ridge", "mean": Mean}, sizes=[256, 2048, 16384], repeats=200)
    assert all(0.85 < point["risk"] / point["floor"] < 1.2 for point in result["ridge"].points)
    assert result["ridge"].verdict == "consistent"
    assert result["mean"].verdict == "slower"
    assert result["mean"].versus_ridge["interval"][1] < -0.5


def test_no_verdict_where_the_floor_is_off_or_repeats_are_few():
    assert "floor itself" in measure(["ridge"], noise=30.0, repeats=5)["ridge"].reason
    assert "5 repeats" in measure(["ridge"], sizes=[256, 1024, 4096])["ridge"].reason


def curves(heights, repeats=12, **settings):
    """Made-up fits, each within a few percent of so many times the floor."""
    values = {"sizes": SIZES, "repeats": repeats, "estimators": list(heights)} | settings
    plan, rng, records = resolve(values), np.random.default_rng(0), {}
    floors = {n: sr.risk_floor(1, n, 1) for n in SIZES}
    for key in keys_of(plan):
        height = heights[key.estimator][SIZES.index(key.n)] * rng.uniform(0.97, 1.03)
        outcome = {"status": "ok", "risk": height * floors[key.n], "details": {}}
        records[key] = key._asdict() | outcome | {"fingerprint": "own"}
    return sr.Result(plan, records)


def test_a_poor_start_is_catching_up_and_every_verdict_has_its_height():
    heights = {"late": [12, 4, 1.5], "high": [20, 20, 20], "worse": [1, 3, 9], "ridge": [1, 1, 1]}
    result = curves(heights)
    assert [(curve.verdict, round(curve.height)) for curve in result.values()][1:] == [
        ("consistent", 20), ("slower", 9), ("consistent", 1)
    ]  # fmt: skip
    for words in ("catching up, at 1.5 times the floor", "consistent, at 20 times the floor"):
        assert words in repr(result)
    assert "verdict='catching up', height=1.5" in repr(result["late"])
    assert curves(heights, inputs="markov")["late"].verdict == "catching up"  # on ridge
    assert curves({"late": heights["late"]}, inputs="markov")["late"].verdict == "faster"


@pytest.mark.parametrize(
    "path", sorted((ROOT / "docs/piecewise").glob("[cln]*.csv")), ids=lambda p: p.stem
)
def test_the_published_piecewise_verdicts_follow_from_the_fits(path):
    with path.open() as file:
        rows = list(csv.DictReader(file))
    plan, records = resolve(PRESETS["piecewise"].parts[path.stem]), {}
    for row in rows:
        key = Key(row["estimator"], int(row["n"]), int(row["repeat"]))
        outcome = {"status": "ok", "risk": float(row["risk"])}
        records[key] = key._asdict() | outcome | {"fingerprint": f"built-in {key.estimator}"}
    result, page = sr.Result(plan, records), (ROOT / "docs/results.md").read_text()
    line = page.partition("| `{}` | {} |".format(*path.stem.split("-")))[2].partition("\n")[0]
    for name in ("transformer-trained", "transformer"):
        curve = result[name]
        assert "that tokens are ranked" in curve.told
        half = np.ptp(curve.interval) / 2
        assert f"{curve.exponent:.3f} ± {half:.3f} | {curve.verdict} |" in line


def test_the_dimension_preset_draws_and_judges_the_rise_in_risk():
    def part(channels, heights, outputs=1):
        both = {"steady": [1.5] * 3, "lost": heights}
        return curves(both, a=(1.0,), radius=1, channels=channels, outputs=outputs)

    parts = {"few": part(1, [2, 2, 2]), "many": part(9, [96, 24, 6]), "more": part(9, [1] * 3, 2)}
    extras = PRESETS["dimension"].extras(parts)
    found = extras.findings["dimension"]
    assert [(round(each["rise"]), each["matters"]) for each in found.values()] == [
        (1, "no"), (12, "yes")
    ]  # fmt: skip
    drawn = extras.figures["dimension"].axes[0].lines[1]
    assert list(drawn.get_xdata()) == [3, 27]
    assert list(drawn.get_ydata()) == pytest.approx([2, 24], rel=0.02)


def test_the_ladders_repeats_can_give_a_verdict():
    values = PRESETS["ladder"].parts["rungs"]
    settings = {name: getattr(resolve(values).settings, name) for name in ("sizes", "repeats")}
    assert measure(["ridge"], **settings)["ridge"].verdict == "consistent"


@pytest.mark.usefixtures("jobs_in_process")
def test_another_tolerance_judges_the_same_fits_again(tmp_path, capsys):
    settings = {"sizes": [256, 1024, 4096], "repeats": 5, "out": tmp_path}
    assert measure({"mine": Mean}, **settings)["mine"].verdict == "slower"
    before = stamps(tmp_path)
    assert call(COMMAND, *as_flags(settings | {"tolerance": 0.99})) == 0
    assert "consistent, at " in capsys.readouterr().out
    assert strict_json(tmp_path / "result.json")["estimators"]["mine"]["verdict"] == "consistent"
    assert stamps(tmp_path) == before


@pytest.mark.parametrize(
    "flags",
    [
        "--estimators ridge --costly-repeats 5",
        "--estimators ridge mlp --max-weight 2",
        "--preset smoothness --estimators knn --max-nonzeros 900",
        "--preset quick --importance level",
        "--preset dimension --piecewise",
        "--preset approximation --tolerance 0.1",
        "--scheduler tcp://127.0.0.1:8786 --workers 2",
    ],
)
def test_a_flag_that_nothing_would_obey_is_refused(flags, tmp_path, capsys):
    assert call(COMMAND, *flags.split(), "--out", tmp_path) == 2
    flag = flags.rpartition("--")[2].split()[0]
    assert flag in capsys.readouterr().err.replace("_", "-")
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("jobs_in_process")
def test_a_command_whose_fits_all_failed_says_so_and_tries_them_again(tmp_path, monkeypatch):
    measure(["ridge"], out=tmp_path)
    flags = as_flags(SMALL | {"estimators": "toy_estimators:Slow", "out": tmp_path})
    monkeypatch.setenv("TOY_SECONDS", "no number")
    assert call(COMMAND, *flags) == 1
    monkeypatch.delenv("TOY_SECONDS")
    assert call(COMMAND, *flags) == 0


def test_what_an_estimator_imports_of_the_users_goes_with_it_to_a_cluster(tmp_path, monkeypatch):
    (tmp_path / "far_helper.py").write_text("WIDTH = 1\n")
    (tmp_path / "far.py").write_text("import far_helper\nmake = lambda task: far_helper.WIDTH\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        __import__("far_helper").WIDTH = 2
        source = find_source("far", "far:make", None, Travel(in_process=False, remote=True))
    del sys.modules["far"], sys.modules["far_helper"]
    assert source.factory.open()(None) == 2


def test_estimators_see_the_same_draws_and_channels_are_shuffled(tmp_path):
    seen = {"a": [], "b": []}

    class Spy(Mean):
        def fit(self, x, y):
            super().fit(x, y)
            seen[self.name].append((x.shape, y.shape, x.sum(), y.sum()))

    spies = {name: type("Named", (Spy,), {"name": name}) for name in seen}
    space = sr.Mixed.from_offsets([1], radius=1, channels=6)
    settings = SMALL | {"repeats": 4, "outputs": 2, "permute_channels": True}
    sr.measure_rate(space, spies, out=tmp_path, workers=1, **settings)
    assert seen["a"] == seen["b"]
    assert len(set(seen["a"])) == 12
    assert seen["a"][0][:2] == ((64, 4, 6), (64, 2))
    assert len({sr.load_target(p).space.a.argmin() for p in tmp_path.glob("targets/*")}) > 1


def test_adapters_and_the_callers_state():
    def line(task):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3, 1))

    def state():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), np.random.get_state()[2]  # noqa: NPY002

    before = state()
    estimators = {"sklearn": sr.from_sklearn(Ridge(1e-6)), "torch": sr.from_torch(line)}
    result = measure(estimators, sizes=[512, 1024, 2048], repeats=1, rule={"loop_rate": 0.05})
    assert state() == before
    risks = [[point["risk"] for point in curve.points] for curve in result.values()]
    assert risks[0] == pytest.approx(risks[1], rel=0.2)  # both are least squares on a line


def test_extension_fits_only_what_is_new(tmp_path):
    measure(["ridge"], out=tmp_path)
    before, target = stamps(tmp_path), (tmp_path / "targets/r0.npz").read_bytes()
    result = measure(["ridge", "knn"], out=tmp_path, sizes=[16, 32, 64, 4096], repeats=3)
    assert before.items() <= stamps(tmp_path).items()
    assert len(stamps(tmp_path)) == 24
    assert (tmp_path / "targets/r0.npz").read_bytes() == target
    assert [point["fits"] for point in result["knn"].points] == [3] * 4


def test_another_rule_is_refused_by_the_name_of_its_constant(tmp_path):
    measure(["ridge"], out=tmp_path, rule={"steps": 50, "width": 8})
    before = stamps(tmp_path)
    with pytest.raises(ValueError, match=r"\(rule\.steps is 50 there, not 60\)"):
        measure(["ridge"], out=tmp_path, rule={"steps": 60})
    for same in ({"rule": {"steps": 50}}, {}):
        measure(["ridge"], out=tmp_path, **same)
    assert stamps(tmp_path) == before


@pytest.mark.usefixtures("jobs_in_process")
def test_other_settings_are_refused_and_a_finished_folder_only_reports(unbroken, tmp_path, capsys):
    folder = shutil.copytree(unbroken, tmp_path / "copy")
    before = stamps(folder)
    for change in ({"noise": 2}, {"repeats": 2}, {"sizes": [16, 32, 128]}, {"seed": 1}):
        assert call(COMMAND, *flags_for(folder, **change)) == 2
        assert f"{next(iter(change))} is" in capsys.readouterr().err
    (folder / "report.md").unlink()
    assert call(COMMAND, *flags_for(folder)) == 0
    assert stamps(folder) == before
    for name in ("report.md", "result.json"):
        assert (folder / name).read_text() == (unbroken / name).read_text()


def test_config_repeats_a_run_on_more_workers(unbroken, tmp_path):
    flags = ["--config", unbroken / "config.json", "--device", "cpu", "--out", tmp_path]
    assert call(COMMAND, *flags) == 0
    assert same_fits(tmp_path, unbroken)


def test_refit_and_damage_are_fitted_again_and_an_edited_file_is_not(tmp_path, monkeypatch, caplog):
    source, folder = tmp_path / "my_model.py", tmp_path / "out"
    source.write_text("from toy_estimators import Mean as make\n")
    monkeypatch.syspath_prepend(tmp_path)

    def refitted(**settings):
        before = stamps(folder)
        measure(["my_model:make", "ridge"], out=folder, **settings)
        return [path.parent.name[:5] for path, _ in stamps(folder).items() - before.items()]

    assert len(refitted()) == 12
    source.write_text(source.read_text() + "EDITED = True\n")
    assert refitted() == []
    assert refitted(refit=["ridge"]) == ["ridge"] * 6
    assert len(list(folder.glob("superseded/ridge/1/*.json"))) == 6
    (folder / "fits/ridge/n16-r0.json").write_text('{"format": 1, "ris')
    assert refitted() == ["ridge"]
    assert "damaged" in caplog.text


def test_failed_fits_are_shown_and_the_others_go_on(tmp_path, capsys):
    changes = {"estimators": ["toy_estimators:Unreliable", "ridge"], "repeats": 1}
    assert call(COMMAND, *flags_for(tmp_path, sizes=[16, 32, 64, 128, 256, 512], **changes)) == 0
    unreliable, ridge = strict_json(tmp_path / "result.json")["estimators"].values()
    assert [f["status"] for f in unreliable["failures"]] == ["crashed", "diverged", "crashed"]
    assert [point["risk"] is None for point in unreliable["points"]] == [True] * 3 + [False] * 3
    assert unreliable["verdict"] == "inconclusive"
    assert [point["fits"] for point in ridge["points"]] == [1] * 6
    for text in (capsys.readouterr().out, (tmp_path / "report.md").read_text()):
        assert "no luck" in text
        assert "died twice" in text


def test_users_names_stay_text(tmp_path):
    measure({"=1+1": Mean, "../up": Mean}, out=tmp_path / "out")
    assert "\n'=1+1," in (tmp_path / "out/fits.csv").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert len(stamps(tmp_path / "out")) == 12


def test_signals_and_a_second_process(unbroken, tmp_path, capsys):
    for number, code in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
        done = len(stamps(tmp_path))
        process = start(COMMAND, *flags_for(tmp_path, workers=1), env={"TOY_SECONDS": "2"})
        wait_until(lambda done=done: len(stamps(tmp_path)) > done, process)
        if number == signal.SIGKILL:
            assert call(COMMAND, *flags_for(tmp_path)) == 2
            assert "another process" in capsys.readouterr().err
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        stopped = finish(process)
        assert stopped.returncode == code
        assert "Traceback" not in stopped.stderr
        wait_until(lambda children=children: all(map(is_gone, children)))
    assert "not done" in sr.load_result(tmp_path)["ridge"].reason
    kept = stamps(tmp_path)
    assert call(COMMAND, *flags_for(tmp_path)) == 0
    assert kept.items() <= stamps(tmp_path).items()
    assert same_fits(tmp_path, unbroken)


@pytest.mark.usefixtures("jobs_in_process")
def test_a_full_disk_loses_nothing(unbroken, tmp_path, monkeypatch, capsys):
    def fill_up(descriptor):
        if len(stamps(tmp_path)) == 5:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        assert call(COMMAND, *flags_for(tmp_path, workers=1)) == 1
    assert "No space left" in capsys.readouterr().err
    assert len(stamps(tmp_path)) == 5
    assert not list(tmp_path.rglob("*.partial"))
    assert call(COMMAND, *flags_for(tmp_path)) == 0
    assert same_fits(tmp_path, unbroken)


def test_dask_cluster_with_a_worker_killed_midway(unbroken, tmp_path):
    from distributed import Client

    # The workers start elsewhere and cannot import the user's module: it has to travel.
    away = {
        "cwd": tmp_path,
        "env": {"PYTHONPATH": str(ROOT), "TOY_SECONDS": "1", "TMPDIR": str(tmp_path)},
    }
    contact, folder = tmp_path / "scheduler.json", tmp_path / "out"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", contact]
    scheduler = ["--port", 0, "--dashboard-address", "127.0.0.1:0", *local]
    worker = ["--no-nanny", "--nthreads", 1, "--dashboard-address", "127.0.0.1:0", *local]
    processes = [start("distributed.cli.dask_scheduler", *scheduler, **away)]
    try:
        processes += [start("distributed.cli.dask_worker", *worker, **away) for _ in range(2)]
        with Client(scheduler_file=str(contact), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            assert set(client.run(host_slot).values()) == {0, 1}  # a card each
            processes.append(start(COMMAND, *flags_for(folder, scheduler=client.scheduler.address)))
            wait_until(lambda: len(stamps(folder)) >= 4, processes[-1])
            processes[1].kill()
            assert len(stamps(folder)) < 27
            done = finish(processes[-1])
        assert done.returncode == 0, done.stderr
        assert same_fits(folder, unbroken)
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("preset", ["smoothness", "dimension"])
@pytest.mark.usefixtures("jobs_in_process")
def test_presets(preset, tmp_path, capsys):
    flags = as_flags(SMALL | {"estimators": ["ridge"], "workers": 1})
    assert call(COMMAND, "--preset", preset, *flags, "--out", tmp_path) == 0
    parts = strict_json(tmp_path / "result.json")["parts"]
    expected = [0.5, 0.5, 1, 1, 2, 2] if preset == "smoothness" else [1] * 6
    assert [part["theory"]["a_dagger"] for part in parts.values()] == pytest.approx(expected)
    assert (tmp_path / f"{preset}.png").exists()
    loaded = sr.load_result(tmp_path)
    for name, part in parts.items():
        assert loaded[name]["ridge"].height == part["estimators"]["ridge"]["height"]
    assert loaded.to_frame().groupby("sweep").size().to_dict() == dict.fromkeys(parts, 6)
    assert repr(loaded) in capsys.readouterr().out
    assert call(COMMAND, "--config", tmp_path / "config.json", "--out", tmp_path, "--dry-run") == 0
    assert capsys.readouterr().out.count("jobs: 0 of 6") == 6


def test_a_tie_runs_with_a_note(caplog):
    result = sr.measure_rate(sr.Mixed([[1, 1, 2]]), ["ridge"], workers=1, **SMALL)
    assert "does not cover" in caplog.text
    assert "does not cover" in repr(result)


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import smoothrate as sr, toy_estimators\n"
        "mine = {'mine': lambda task: toy_estimators.Mean(task)}\n"
        "result = sr.measure_rate(sr.Mixed([[1]]), mine, sizes=[8, 16, 32], repeats=1)\n"
        "print([point['fits'] for point in result['mine'].points])\n"
    )
    assert finish(start("script", cwd=tmp_path)).stdout == "[1, 1, 1]\n"


@pytest.mark.usefixtures("jobs_in_process")
def test_the_ladder_puts_each_ablation_in_its_own_row(tmp_path, monkeypatch, capsys):
    def briefly(values):
        own = values.get("options", {}).get("transformer-trained", {})
        options = {"transformer-trained": own | {"steps": 100}, "transformer-stock": {"steps": 2}}
        return values | {"options": options}

    parts = {name: briefly(values) for name, values in PRESETS["ladder"].parts.items()}
    monkeypatch.setitem(PRESETS, "ladder", replace(PRESETS["ladder"], parts=parts))
    flags = as_flags(SMALL | {"repeats": 1, "workers": 1, "device": "cpu", "out": tmp_path})
    assert call(COMMAND, "--preset", "ladder", *flags) == 0
    rows, seen = capsys.readouterr().out.splitlines(), set()
    for part, words in (("adam", "L2 penalty"), ("spectrum", "eigenvalues"), ("rungs", "evidence")):
        point = sr.load_result(tmp_path / part)["transformer-trained"].points[-1]
        assert f" {point['risk'] / point['floor']:.2f} " in next(r for r in rows if words in r)
        seen.add(point["risk"])
    assert len(seen) == 3
