"""`grokadd.study sweep`: a user's own grid, on every kind of task."""

import csv

import pytest
from support import call, strict_json

import grokadd as ga
from grokadd.studies.sweep_report import panel_columns

TINY = ["width=8", "layers=1", "steps=6", "eval-every=2"]

pytestmark = pytest.mark.usefixtures("no_figures", "no_report", "jobs_in_process")


def sweep(folder, *vary, flags=("--repeats", 1)):
    return call("grokadd.study", "sweep", "--vary", *vary, *TINY, *flags, "--out", folder)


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


def test_long_numbers_sweep_and_a_diverged_seed_counts_as_a_failure(tmp_path, capsys):
    assert sweep(tmp_path, "lr=0.01,1e12", "digits=1", "answer=steps", "batch=8") == 0
    rows = strict_json(tmp_path / "result.json")["runs"]
    assert [row["status"] for row in rows] == ["finished", "diverged"]
    assert capsys.readouterr().out.count("0 of 1") == 4


def test_a_users_task_and_model_sweep_and_are_asked_for_again(tmp_path, capsys):
    own = ["--task", "own_code:Larger", "--model", "own_code:Recurrent", "--repeats", 1]
    assert sweep(tmp_path, "lr=0.01,0.02", flags=own) == 0
    assert len(strict_json(tmp_path / "result.json")["runs"]) == 2
    assert sweep(tmp_path, "lr=0.01,0.02") == 2
    assert "give it again" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("points", "values", "columns"), [(1, 1, 1), (6, 3, 3), (8, 2, 4), (18, 3, 6), (10, 10, 4)]
)
def test_a_column_of_the_figure_keeps_to_one_value(points, values, columns):
    assert panel_columns(points, values) == columns
