"""The studies in docs/ can be taken up from their records, and the manual quotes them rightly."""

import csv
import json
import re
from dataclasses import fields

import pytest
from support import ROOT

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


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_published_verdicts_follow_from_the_records(folder):
    config = json.loads((folder / "config.json").read_text())
    values = {field.name: config[field.name] for field in fields(StudySettings)}
    study = StudyFolder(design_for(folder, config["studies"][0], values), Resources(device="cpu"))
    study.checked_config()
    # Records may arrive before the report is built again.
    keys = [RunKey(r["arm"], int(r["seed"]), int(r["budget"])) for r in rows(folder / "runs.csv")]
    verdicts = _verdicts(study.design, {key: study.outcomes[key] for key in keys})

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
