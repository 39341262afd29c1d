import csv
import errno
import json
import os
import shutil
import signal
import sys

import numpy as np
import psutil
import pytest
import torch
from sklearn.linear_model import Ridge
from support import ROOT, as_flags, call, finish, is_gone, start, strict_json, wait_until
from toy_estimators import Mean

import smoothrate as sr
from smoothrate._runkit.cluster import host_slot
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.presentation import new_figure
from smoothrate.sweeps.fits import find_factory, pack
from smoothrate.sweeps.presets import PRESETS
from smoothrate.sweeps.sweep import Sweep

COMMAND = "smoothrate.rate_experiment"
SPACE = sr.Mixed.from_offsets([1, 2.5, 4])
SMALL = {"sizes": [16, 32, 64], "repeats": 2}
SWEEP = SMALL | {"repeats": 3, "estimators": ["transformer", "ridge", "toy_estimators:Slow"]}
HERE = Resources(device="cpu", in_process=True)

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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        Sweep(folder, SWEEP, HERE).run(HERE)
    return folder


def same_fits(folder, other):
    return (folder / "fits.csv").read_text() == (other / "fits.csv").read_text()


@pytest.mark.slow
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


@pytest.mark.slow
def test_ridge_follows_the_floor():
    (ridge,) = measure(["ridge"], sizes=[256, 2048, 16384], repeats=200).values()
    assert all(0.85 < point["risk"] / point["floor"] < 1.2 for point in ridge.points)
    assert ridge.verdict == "consistent"


def test_no_verdict_where_the_floor_is_off_or_repeats_are_few():
    assert "floor itself" in measure(["ridge"], noise=30.0, repeats=5)["ridge"].reason
    assert "5 repeats" in measure(["ridge"], sizes=[256, 1024, 4096])["ridge"].reason


@pytest.mark.slow
def test_the_ladders_repeats_tell_ridge_from_a_constant():
    settings = {name: PRESETS["ladder"].parts["rungs"][name] for name in ("sizes", "repeats")}
    result = measure({"ridge": "ridge", "mean": Mean}, **settings)
    assert [curve.verdict for curve in result.values()] == ["consistent", "slower"]
    assert result["mean"].versus_ridge["interval"][1] < -0.5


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


@pytest.mark.slow
def test_what_an_estimator_imports_of_the_users_goes_with_it_to_a_cluster(tmp_path, monkeypatch):
    (tmp_path / "far_helper.py").write_text("WIDTH = 1\n")
    (tmp_path / "far.py").write_text("import far_helper\nmake = lambda task: far_helper.WIDTH\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        __import__("far_helper").WIDTH = 2
        parcel = pack("far", find_factory("far", "far:make"), Resources(scheduler="unused"))
    del sys.modules["far"], sys.modules["far_helper"]
    assert parcel.open()(None) == 2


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


@pytest.mark.slow
def test_adapters_and_the_callers_state():
    def line(task):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3, 1))

    def state():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), np.random.get_state()[2]  # noqa: NPY002

    before = state()
    estimators = {"sklearn": sr.from_sklearn(Ridge(1e-6)), "torch": sr.from_torch(line)}
    result = measure(
        estimators, sizes=[512, 1024, 2048], repeats=1, options={"from_torch": {"lr": 0.05}}
    )
    assert state() == before
    risks = [[point["risk"] for point in curve.points] for curve in result.values()]
    assert risks[0] == pytest.approx(risks[1], rel=0.2)  # both are least squares on a line


@pytest.mark.slow
def test_extension_fits_only_what_is_new(tmp_path):
    measure(["ridge"], out=tmp_path)
    before, target = stamps(tmp_path), (tmp_path / "targets/r0.npz").read_bytes()
    result = measure(["ridge", "knn"], out=tmp_path, sizes=[16, 32, 64, 4096], repeats=3)
    assert before.items() <= stamps(tmp_path).items()
    assert len(stamps(tmp_path)) == 24
    assert (tmp_path / "targets/r0.npz").read_bytes() == target
    assert [point["fits"] for point in result["knn"].points] == [3] * 4


def test_another_option_is_refused_by_its_name(tmp_path):
    measure(["knn"], out=tmp_path, options={"knn": {"held_out": 4, "max_neighbours": 9}})
    before = stamps(tmp_path)
    with pytest.raises(ValueError, match=r"\(options\.knn\.held_out is 4 there, not 6\)"):
        measure(["knn"], out=tmp_path, options={"knn": {"held_out": 6}})
    for same in ({"options": {"knn": {"held_out": 4}}}, {}):
        measure(["knn"], out=tmp_path, **same)
    assert stamps(tmp_path) == before


def test_a_folder_that_another_process_takes_meanwhile_is_refused(tmp_path):
    request = SMALL | {"estimators": ["ridge"]}
    late, twin = (Sweep(tmp_path, request | {"seed": seed}, HERE) for seed in (1, 0))
    Sweep(tmp_path, request, HERE).run(HERE, reported=False)
    before = stamps(tmp_path)
    twin.run(HERE, reported=False)
    with pytest.raises(sr.InputError, match="another process"):
        late.run(HERE)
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


@pytest.mark.slow
def test_config_repeats_a_run_on_more_workers(unbroken, tmp_path):
    flags = ["--config", unbroken / "config.json", "--device", "cpu", "--out", tmp_path]
    assert call(COMMAND, *flags) == 0
    assert same_fits(tmp_path, unbroken)


@pytest.mark.slow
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


@pytest.mark.slow
def test_failed_fits_are_shown_and_the_others_go_on(tmp_path, capsys):
    changes = {"estimators": ["toy_estimators:Unreliable", "ridge"], "repeats": 1, "workers": 1}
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


@pytest.mark.slow
@pytest.mark.usefixtures("jobs_in_process")
def test_signals_and_a_second_process(unbroken, tmp_path, capsys):
    last = tmp_path / "fits/ridge/n64-r0.json"  # before the fit that each signal interrupts
    for number, code in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
        last.unlink(missing_ok=True)
        process = start(COMMAND, *flags_for(tmp_path, workers=1), env={"TOY_SECONDS": "600"})
        wait_until(last.exists, process)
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_tie_runs_with_a_note(caplog):
    result = sr.measure_rate(sr.Mixed([[1, 1, 2]]), ["ridge"], workers=1, **SMALL)
    assert "does not cover" in caplog.text
    assert "does not cover" in repr(result)


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import smoothrate as sr, toy_estimators\n"
        "mine = {'mine': lambda task: toy_estimators.Mean(task)}\n"
        "one_worker = {'workers': 1, 'fit_timeout': 200, 'repeats': 1}\n"
        "result = sr.measure_rate(sr.Mixed([[1]]), mine, sizes=[8, 16, 32], **one_worker)\n"
        "print([point['fits'] for point in result['mine'].points])\n"
    )
    assert finish(start("script", cwd=tmp_path)).stdout == "[1, 1, 1]\n"
