"""The studies in docs/ can be taken up from their records, and the manual quotes them rightly."""

import csv
import json
import math
import re
from dataclasses import fields
from functools import cache

import pytest
from support import ROOT

from grokadd.studies.arms import BRIDGE
from grokadd.studies.catalogue import STUDIES
from grokadd.studies.design import RunKey, design_for
from grokadd.studies.report import _verdicts
from grokadd.studies.running import StudyFolder
from grokadd.studies.settings import StudySettings
from smoothrate._runkit.jobs import Resources

REPORTED = sorted(claims.parent for claims in (ROOT / "docs").glob("*/claims.csv"))
FOLDERS = [folder for folder in REPORTED if (folder / "records").exists()]


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@cache
def published_runs(folder):
    """The design, and the outcomes in its report; records may arrive before that is built again."""
    config = json.loads((folder / "config.json").read_text())
    values = {field.name: config[field.name] for field in fields(StudySettings)}
    study = StudyFolder(design_for(folder, config["studies"][0], values), Resources(device="cpu"))
    study.checked_config()
    keys = [RunKey(r["arm"], int(r["seed"]), int(r["budget"])) for r in rows(folder / "runs.csv")]
    return study.design, {key: study.outcomes[key] for key in keys}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_published_verdicts_follow_from_the_records(folder):
    verdicts = _verdicts(*published_runs(folder))
    published = rows(folder / "claims.csv")
    assert [(v["claim"], v["verdict"]) for v in verdicts] == [
        (row["claim"], row["verdict"]) for row in published
    ]
    for end in ("low", "median", "high"):
        expected = [float(row[end]) if row[end] else None for row in published]
        assert [found[end] for found in verdicts] == pytest.approx(expected)


def test_the_page_gives_each_of_the_papers_claims_its_published_verdicts():
    page = (ROOT / "docs/addition-study.md").read_text(encoding="utf-8")
    table = re.search(r"\| claim \|.*\n\|-.*\n((?:\|.*\n)+)", page)[1]
    shown = [
        re.search("holds|fails|undecided|not run", cell)[0]
        for line in table.splitlines()
        for cell in line.split("|")[2:5]
    ]
    claims = [row for row in rows(ROOT / "docs/study/claims.csv") if row["source"] != "ours"]
    assert shown == [row["verdict"] if int(row["seeds"]) else "not run" for row in claims]


def test_a_verdict_survives_the_bridge_if_every_seed_lies_on_its_side():
    page = (ROOT / "docs/addition-study.md").read_text(encoding="utf-8")
    table = re.search(r"\| claim \| our recipe \|.*\n\|-.*\n((?:\|.*\n)+)", page)[1]
    ours = {row["claim"]: row["verdict"] for row in rows(ROOT / "docs/study/claims.csv")}
    bridged = {v["claim"]: v for v in _verdicts(*published_runs(ROOT / "docs/bridge"))}
    for line in table.splitlines():
        label, verdict, *levels = (cell.strip() for cell in line.split("|")[1:-1])
        claim = label.split(", in ")[0]
        assert verdict == ours[claim]  # of its last row, at the largest budget
        for level, shown in zip(BRIDGE, levels, strict=True):
            found = bridged[f"{claim} ({level})"]
            sides = {"holds": (0, math.inf), "fails": (-math.inf, found["smallest"])}
            low, high = sides.get(verdict, (0, 0))
            survives = all(each is not None and low < each < high for each in found["margins"])
            assert ("survives" in shown) == survives, (claim, level)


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
    folder, study = ROOT / "docs/study", STUDIES[study]
    last = {key: run for key, run in published_runs(folder)[1].items() if key.budget == 6400}
    runs = {name: [run for key, run in last.items() if key.arm == name] for name in study.arms}
    figure = study.figures[f"table-{table}"](runs, study.arms)
    height = [tick.get_text() for tick in figure.axes[0].get_yticklabels()].index(row)
    (axes,) = (axes for axes in figure.axes if label in " ".join(axes.get_xlabel().split()))

    def drawn(kind):
        lines = (line.get_xydata() for line in axes.lines if line.get_label() == kind)
        return [x for points in lines for x, y in points if abs(y - height) < 0.5]

    scale = 100 if axes.get_xlabel().endswith("%") else 1
    listed = [r for r in rows(folder / "runs.csv") if (r["arm"], r["budget"]) == (arm, "6400")]
    assert len(listed) >= 6
    assert drawn("one seed") == pytest.approx([scale * float(r[column]) for r in listed])
    assert drawn("the paper") == theirs
