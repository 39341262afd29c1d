"""What a helix report and a run's report say and draw."""

import json
import shutil
from dataclasses import asdict, replace
from itertools import combinations

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from support import FIXTURES

import grokadd as ga
from grokadd.geometry.report import helix_summary, verdict_figure
from grokadd.runs import report as run_report

A = np.arange(100)
HELIX = np.column_stack([np.sin(2 * np.pi * A / 10), np.cos(2 * np.pi * A / 10), A / 50])


def test_a_report_leads_with_the_verdict_of_each_period():
    line, helix = (asdict(ga.fit_helix(matrix, [10, 100])) for matrix in (HELIX[:, 2:], HELIX))
    first, second, *_ = helix_summary(line).split("\n\n")
    assert first.startswith("Helix verdict at T = 10: none")
    assert second.startswith("Helix verdict at T = 100: not testable")
    lines = helix_summary(helix | {"layers": [line, helix]}).splitlines()
    assert lines[0].startswith("Helix verdict at T = 10: circle")
    (verdicts,) = (text.replace("|", "").split() for text in lines if text.startswith("| verdict"))
    assert verdicts[1:4] == ["circle", "none", "circle"]


def test_a_stored_none_without_measures_reads_as_not_testable():
    stored = json.loads((FIXTURES / "tasks/digits/result.json").read_text())["helix"]
    assert stored["periodicity"][0]["verdict"] == "none"
    assert helix_summary(stored).startswith("Helix verdict at T = 10: not testable")


def test_the_figure_has_a_third_axis_ten_styles_and_no_labels_overprinted():
    close = np.column_stack([np.sin(2 * np.pi * A / period) for period in (8.3, 4)])
    matrix = np.column_stack([HELIX, close])
    figure = verdict_figure(matrix, asdict(ga.fit_helix(matrix, [10, 20])), "mine")
    assert figure.get_suptitle() == "mine: verdict at T = 10 is circle"
    space, plane, powers = figure.axes
    assert np.corrcoef(space.lines[0].get_data_3d()[2], A)[0, 1] > 0.99
    assert len({line.get_color() for line in plane.lines}) == 10
    assert len({line.get_marker() for line in plane.lines}) == 10
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in powers.texts]
    assert len(boxes) >= 2
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_a_run_stored_without_a_verdict_gets_one_with_its_curves_and_collapses(
    tmp_path, monkeypatch
):
    run = ga.load_run(shutil.copytree(FIXTURES / "format-1/addition", tmp_path / "run"))
    stored, figures = (run.folder / "result.json").read_bytes(), {}
    assert b"periodicity" not in stored
    for row, correct in zip(run.history, (0, 10, 10, 0), strict=True):
        row["test"]["cells"]["1d+1d"]["correct"] = correct
    monkeypatch.setattr(run_report, "save_figure", lambda f, stem: figures.update({stem.name: f}))
    run_report.write_report(run)

    report = (run.folder / "report.md").read_text()
    verdict = ga.fit_helix(run.embeddings()).periodicity[0]["verdict"]
    assert f"## Helix\n\nHelix verdict at T = 10: {verdict} " in report
    assert f"at {run.history[-1]['step']}, not recovered" in report
    assert (run.folder / "result.json").read_bytes() == stored
    fits = [ga.fit_helix(run.embeddings(row["step"])) for row in run.history]
    circle, line = figures["accuracy"].axes[1].lines[:2]
    assert circle.get_ydata() == pytest.approx([fit.circular for fit in fits])
    assert line.get_ydata() == pytest.approx([fit.linear for fit in fits])


def test_the_search_and_the_plot_show_every_period_on_the_users_axes():
    others = np.column_stack([np.sin(2 * np.pi * A / 7), np.cos(2 * np.pi * A / 7), A % 2])
    fit, ax = ga.fit_helix(np.hstack([HELIX, others]), "auto"), Figure().add_subplot()
    assert fit.plot(ax) is ax
    titles = [plane.get_title() for plane in ax.child_axes]
    assert titles == ["10: circle", "7: circle", "2: periodic"]
    assert fit.plot(period=7).get_title() == "T = 7: circle"
    with pytest.raises(ga.InputError, match="choose from"):
        fit.plot(period=3)
    with pytest.raises(ga.InputError, match="one matplotlib Axes"):
        fit.plot("helix.png")


def test_an_animation_moves_the_numbers_on_to_their_final_circle(tmp_path):
    run, rng = ga.load_run(FIXTURES / "format-1/addition"), np.random.default_rng(0)
    first, last = run.history[0], run.history[-1]
    final = np.hstack([HELIX, np.zeros((100, run.settings.width - 3))])
    rows = {first["step"]: 9 * rng.normal(size=final.shape), last["step"]: final}
    snapshots = {str(step): torch.from_numpy(each) for step, each in rows.items()}
    run = replace(run, history=[first, last], snapshots=snapshots)
    animation, radii = run.animate(tmp_path / "new/run.gif"), []
    assert Image.open(tmp_path / "new/run.gif").n_frames == 3
    for frame in (1, 2):
        animation._func(frame)
        points = np.vstack([line.get_xydata() for line in animation._fig.axes[0].lines])
        radii.append(np.hypot(*points.T))
    assert radii[0].mean() < 0.5
    assert radii[1] == pytest.approx(np.full(100, HELIX.var(axis=0).sum() ** -0.5))
    for bad, words in [({"out": tmp_path / "run.mp4"}, r"\.gif"), ({"period": 1}, "a period")]:
        with pytest.raises(ga.InputError, match=words):
            run.animate(**bad)
    with pytest.raises(ga.InputError, match="two steps"):
        replace(run, history=[]).animate()
