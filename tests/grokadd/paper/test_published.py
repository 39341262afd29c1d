"""The published studies can be taken up from their records, and the manual quotes them rightly."""

import csv
import re
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
from support import ROOT

from benchmarks.paper import (
    CLAIMS,
    RESULTS,
    SHOWN,
    early_stop,
    open_study,
    read_all_cells,
    short_on_all_cells,
)
from grokadd.paper.catalogue import ALL, STUDIES
from grokadd.paper.report import judge_study, run_row

pytestmark = pytest.mark.slow


@cache
def stored(name):
    return open_study(RESULTS / name)


def published():
    return list(csv.DictReader((RESULTS / CLAIMS).read_text("utf-8").splitlines()))


def test_the_shortened_study_has_a_record_of_every_run():
    study = stored("short")
    assert study.outcomes.keys() == study.design.plans(ALL).keys()


def test_the_manual_quotes_the_rerun_with_a_warm_up():
    study, page = stored("warm-up"), (ROOT / "docs/grokadd/results.md").read_text("utf-8")
    (found,) = (v for v in judge_study(study.design, study.outcomes) if v["seeds"])
    margin = "{median:.0f}% of the budget ({low:.0f} to {high:.0f})".format(**found)
    assert (study.design.settings.warmup, found["seeds"]) == (500, 6)
    assert f"claim {found['number']} {found['verdict']},** by {margin}" in page


def test_the_published_verdicts_follow_from_the_records():
    verdicts = [v for s in map(stored, SHOWN) for v in judge_study(s.design, s.outcomes)]
    verdicts, rows = [found for found in verdicts if found["seeds"]], published()
    names = ("claim", "recipe", "verdict", "at_budget")
    assert [[v[name] for name in names] for v in verdicts] == [[r[n] for n in names] for r in rows]
    for end in ("low", "median", "high"):
        expected = [float(row[end]) if row[end] else None for row in rows]
        assert [found[end] for found in verdicts] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("page", "column", "recipes"),
    [
        ("README.md", "at_budget", ["paper", "paper-short", "study"]),
        ("docs/grokadd/results.md", "verdict", ["study", "paper-short"]),
    ],
)
def test_the_manual_gives_each_of_the_papers_claims_its_published_verdict(page, column, recipes):
    lines = re.findall(r"^\| (\d+) \|(.*)", (ROOT / page).read_text("utf-8"), re.MULTILINE)
    shown = defaultdict(list)
    for number, line in lines:
        shown[number] += re.findall(r"\*\*(.*?)\*\*", line)
    expected = {str(number): [] for number in range(1, 14)}
    for recipe in recipes:
        for row in published():
            is_judged = int(row["seeds"]) >= 6 and (recipe != "study" or row["budget"] == "6400")
            if row["number"] and row["recipe"] == recipe and is_judged:
                expected[row["number"]].append(row[column])
    assert shown == expected and all(expected.values())


@pytest.mark.parametrize(
    ("study", "table", "label", "row", "arm", "column", "theirs"),
    [
        ("depth", 2, "on 2d+2d", "(32, 16)", "32x16", "2d+2d", [100.0]),
        ("depth", 2, "on all cells", "(32, 8)", "32x8", "accuracy", [10.25]),
        ("depth", 2, "squared error", "(64, 4)", "64x4", "mse", [2.03]),
        ("cells", 3, "sharpness", "3d+3d (medium)", "3d+3d", "sharpness", []),
        ("cells", 4, "R²", "3d+2d", "3d+2d", "r2_paper", [0.274]),
        ("cells", 4, "importance", "mix", "mix", "importance", [1.65]),
        ("curriculum", 5, "accuracy", "frozen", "frozen", "accuracy", [98.42]),
        ("curriculum", 6, "at once", "2d+1d", "64x4", "2d+1d", [66.67]),
        ("curriculum", 6, "free", "1d+2d", "free", "1d+2d", [23.44]),
    ],
)
def test_a_drawn_table_puts_each_seed_and_the_papers_value_in_their_row(
    study, table, label, row, arm, column, theirs
):
    study = STUDIES[study]
    last = {key: run for key, run in stored("study").outcomes.items() if key.budget == 6400}
    runs = {name: [run for key, run in last.items() if key.arm == name] for name in study.arms}
    figure = study.figures[f"table-{table}"](runs, study.arms)
    height = [tick.get_text() for tick in figure.axes[0].get_yticklabels()].index(row)
    (axes,) = (axes for axes in figure.axes if label in " ".join(axes.get_xlabel().split()))

    def drawn(kind):
        lines = (line.get_xydata() for line in axes.lines if line.get_label() == kind)
        return [x for points in lines for x, y in points if abs(y - height) < 0.5]

    scale = 100 if axes.get_xlabel().endswith("%") else 1
    listed = [run_row(key, run) for key, run in last.items() if key.arm == arm]
    assert len(listed) >= 6
    assert drawn("one seed") == pytest.approx([scale * float(r[column]) for r in listed])
    assert drawn("the paper") == theirs


def test_the_manual_quotes_the_exact_run_on_all_cells():
    page = (ROOT / "docs/grokadd/results.md").read_text("utf-8")
    exact, shortened = read_all_cells(), short_on_all_cells()
    assert f"at epoch {early_stop(exact)} of 1,000" in page
    assert f"passes 50% at epoch {np.argmax(np.array(exact['test']) >= 0.5) + 1}." in page
    assert f"{len(exact['step'])} of the paper's 1,000 epochs" in page
    for progress in (1.0, 2.0, 4.0):
        loss = np.interp(progress / 1e-4, exact["step"], exact["loss"])
        short = [np.interp(progress / 0.002, run["step"], run["loss"]) for run in shortened]
        spread = f"{np.median(short):.3f} ({min(short):.3f} to {max(short):.3f})"
        assert f"| {progress} | {loss:.3f} | {spread} |" in page
