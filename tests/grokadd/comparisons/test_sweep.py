"""`grokadd.study sweep`: a user's own grid, on every kind of task."""

import csv
from importlib import import_module

import numpy as np
import pytest
from support import call, strict_json

import grokadd as ga
from grokadd.comparisons.sweep import panel_columns

TINY = ["width=8", "layers=1", "steps=6", "eval-every=2"]

pytestmark = pytest.mark.usefixtures("no_figures", "no_report", "jobs_in_process")


def sweep(folder, *vary, flags=("--repeats", 1)):
    return call("grokadd.study", "sweep", "--vary", *vary, *TINY, *flags, "--out", folder)


@pytest.mark.slow
def test_a_grid_trains_each_point_and_may_only_grow(tmp_path, capsys, caplog):
    fixed, flags = ["recipe=modular", "modulus=7"], ["--repeats", 2]
    assert sweep(tmp_path, "weight-decay=0.1,1", *fixed, flags=flags) == 0
    assert sweep(tmp_path, "weight-decay=1.0,0.1,3", *fixed, flags=flags) == 0
    assert "reusing 4 of 6 runs" in caplog.text
    assert "weight-decay=3" in capsys.readouterr().out
    with (tmp_path / "runs.csv").open() as file:
        rows = {(float(r["weight_decay"]), int(r["seed"])): r for r in csv.DictReader(file)}
    runs = [ga.load_run(folder) for folder in (tmp_path / "runs").iterdir()]
    assert len(runs) == len(rows) == 6
    for run in runs:
        row = rows[run.settings.weight_decay, run.settings.seed]
        assert float(row["accuracy"]) == run.result["test"]["accuracy"]
        assert float(row["validation"]) == run.history[-1]["validation"]["accuracy"]
    for changed in (["weight-decay=1"], ["weight-decay=1,0.1,3", "heads=2"]):
        assert sweep(tmp_path, *changed, *fixed, flags=flags) == 2
        assert "other settings" in capsys.readouterr().err


@pytest.mark.slow
def test_long_numbers_sweep_and_a_diverged_seed_counts_as_a_failure(tmp_path, capsys):
    assert sweep(tmp_path, "lr=0.01,1e12", "digits=1", "answer=steps", "batch=8") == 0
    rows = strict_json(tmp_path / "result.json")["runs"]
    assert [row["status"] for row in rows] == ["finished", "diverged"]
    assert capsys.readouterr().out.count("0 of 1") == 4


@pytest.mark.slow
def test_a_users_task_and_model_sweep_and_are_asked_for_again(tmp_path, capsys):
    own = ["--task", "own_code:Larger", "--model", "own_code:Recurrent", "--repeats", 1]
    assert sweep(tmp_path, "lr=0.01,0.02", flags=own) == 2
    assert "your own model decides" in capsys.readouterr().err
    vary = ["--vary", "lr=0.01,0.02", "steps=6"]
    assert call("grokadd.study", "sweep", *vary, *own, "--out", tmp_path) == 0
    assert len(strict_json(tmp_path / "result.json")["runs"]) == 2
    assert sweep(tmp_path, "lr=0.01,0.02") == 2
    assert "give it again" in capsys.readouterr().err


@pytest.mark.slow
def test_seeds_that_would_be_identical_or_had_other_sources_are_not_pooled(tmp_path, capsys):
    modular = {"recipe": "modular", "modulus": 7, "width": 8, "layers": 1, "steps": 2}
    ga.train(source := tmp_path / "source", **modular)
    assert sweep(tmp_path / "same", f"from={source}", flags=["--repeats", 2]) == 2
    assert "every seed would give the same run" in capsys.readouterr().err

    np.save(matrix := tmp_path / "start.npy", np.random.default_rng(0).normal(size=(7, 8)))
    vary = ["recipe=modular", "modulus=7", f"embedding={matrix}"]
    assert sweep(tmp_path / "grown", *vary) == 0
    np.save(matrix, np.random.default_rng(1).normal(size=(7, 8)))
    assert sweep(tmp_path / "grown", *vary, flags=["--repeats", 2]) == 2
    assert "has changed since" in capsys.readouterr().err


def test_a_sweep_whose_runs_all_fail_does_not_exit_0(tmp_path, monkeypatch):
    monkeypatch.setattr("grokadd.runs.trainer.Trainer.train_block", lambda *_: 1 / 0)
    assert "2 of 2 runs failed" in sweep(tmp_path, "modulus=5,7")


OWN_TASK = """
from own_code import Larger

class Mine(Larger):
    pass
"""


@pytest.mark.slow
def test_a_cluster_that_shares_no_files_gives_what_a_local_sweep_gives(tmp_path, monkeypatch):
    from distributed import LocalCluster

    # Its worker starts before the move, so it finds neither the source nor the user's module.
    local = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        (tmp_path / "only_here.py").write_text(OWN_TASK)
        ga.train("source", task=import_module("only_here").Mine(), width=8, layers=1, steps=2)
        own = ["--task", "only_here:Mine", "--repeats", 1]
        for out, place in (("far", ["--scheduler", cluster.scheduler_address]), ("near", [])):
            assert sweep(out, "from=source", "keep-every=3", flags=[*own, *place]) == 0
    far, near = (
        ga.load_run(
            next((tmp_path / out / "runs").iterdir()), task=import_module("only_here").Mine()
        )
        for out in ("far", "near")
    )
    assert far.kept_steps == near.kept_steps == [0, 3, 6]
    assert far.history == near.history
    assert far.result["start"] == near.result["start"] is not None


@pytest.mark.parametrize(
    ("points", "values", "columns"), [(1, 1, 1), (6, 3, 3), (8, 2, 4), (18, 3, 6), (10, 10, 4)]
)
def test_a_column_of_the_figure_keeps_to_one_value(points, values, columns):
    assert panel_columns(points, values) == columns
