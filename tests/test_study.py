import csv
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from scipy import stats
from support import call, strict_json

import grokadd as ga
from grokadd.analysis.grokking import Grokking, Rise
from grokadd.config import recipes
from grokadd.config.settings import resolve
from grokadd.reports.published import BY_CELL
from grokadd.studies import design, report, running
from grokadd.studies.claims import CLAIMS, Claim, judge
from grokadd.studies.design import ARMS, STUDIES, design_for
from grokadd.tasks.names import CELLS
from grokadd.tasks.problems import in_cells, split_problems

CLAIM = {claim.text: claim for claim in CLAIMS}


@pytest.mark.parametrize(
    ("margins", "verdict"),
    [
        ([5, 6, 7], "holds"),
        ([-5, -6, -7], "fails"),
        ([0, 0, 0], "fails"),
        ([1, 2, 9], "undecided"),
        ([5, 5.1], "undecided"),
        ([5, 6, 7, None], "undecided"),
    ],
)
def test_verdicts(margins, verdict):
    found = judge(Claim("", "", "", lambda runs: runs), margins)
    assert found["verdict"] == verdict
    if len(known := {m for m in margins if m is not None}) > 1:
        high = stats.ttest_1samp(list(known), 0).confidence_interval().high
        assert found["mean"] + found["half_width"] == pytest.approx(high)


def as_published(arm):
    """A run that behaves as the paper tells it."""
    strong = arm in (
        "1d+3d",
        "3d+1d",
        "2d+3d",
        "3d+2d",
        "mix",
        "2d+3d-small",
        "3d+2d-small",
        "64x4",
    )
    overall = {"32x4": 0.08, "32x8": 0.1, "64x4": 0.95, "frozen": 0.98, "r2l": 0.6}.get(arm, 0.999)
    r2 = {"free": 0.37}.get(arm, 0.3 if strong else 0.1)
    rise = Rise(600, 100 if strong else 900)
    ablation = {"helix": {"removed": 0.1}, "principal": {"removed": 0.5}, "random": {"removed": 1}}
    return SimpleNamespace(
        cells=(arm,),
        accuracy=lambda *cells: BY_CELL.get(arm, {}).get(cells[0], 20) / 100 if cells else overall,
        helix={"r2": r2, "r2_paper": r2},
        grokking=Grokking("", Rise(100, 50), rise),
        sharpness=rise.sharpness,
        curves={"step": [550, 650, 1000], "circular": [0.04, r2, r2], "train": [1, 1, 1]},
        step_at=lambda _, *cells: 500 if cells == ("3d+1d",) or arm == "free" else 900,
        patching={"10": {"ablation": ablation, "rotation": {"problems": 9, "helix": {"moved": 1}}}},
    )


@pytest.mark.parametrize("claim", CLAIMS, ids=lambda claim: claim.text)
def test_each_claim_holds_in_the_papers_world_but_not_in_a_flat_one(claim):
    story = {arm: as_published(arm) for arm in STUDIES[claim.study]}
    assert judge(claim, [story] * 3)["verdict"] == "holds"
    flat = as_published("flat")
    flat.grokking, flat.accuracy = Grokking("", Rise(800, 99), Rise(800, 99)), lambda *_: 1
    flat.step_at = lambda *_: 900
    flat.patching["10"]["ablation"]["helix"]["removed"] = 1
    flat.patching["10"]["rotation"]["helix"]["moved"] = 0
    assert judge(claim, [dict.fromkeys(story, flat)] * 3)["verdict"] == "fails"
    assert judge(claim, [story, story, {}])["verdict"] == "undecided"


@pytest.mark.parametrize("recipe", ["study", "paper"])
def test_arms_get_equal_steps(recipe, tmp_path):
    plans = design_for(tmp_path, "all", {"recipe": recipe, "repeats": 1}).plans()
    steps = {plan.steps for (arm, _), plan in plans.items() if arm != "grokking"}
    assert (len(plans), steps) == (len(ARMS), {resolve({"recipe": recipe}).steps})


def test_small_arms_have_the_size_of_2d_2d():
    for arm in (values for name, values in ARMS.items() if name.endswith("small")):
        assert (
            len(in_cells(split_problems(0, arm["train_fraction"])["train"], arm["cells"])) == 6480
        )


TINY = {"width": 8, "layers": 1, "batch": 16}
FLAGS = ["--steps", 4, "--repeats", 1, "--workers", 1]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A tokens study of tiny models, by real workers."""
    folder = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(design, "ARMS", {arm: values | TINY for arm, values in ARMS.items()})
        assert call("grokadd.study", "tokens", *FLAGS, "--workers", 2, "--out", folder) == 0
        yield folder


def test_a_study_reports_its_runs(finished):
    result, run = strict_json(finished / "result.json"), ga.load_run(finished / "runs/r2l-seed0")
    assert [claim["verdict"] for claim in result["claims"]] == ["undecided"] * 2
    with (finished / "runs.csv").open() as file:
        _, row = csv.DictReader(file)
    assert (row["arm"], float(row["r2"])) == ("r2l", run.result["helix"]["r2"])
    assert run._plan.settings.tokens == "r2l"
    assert (finished / "tokens.pdf").exists()


def test_a_study_keeps_its_recipe_and_trains_only_what_is_missing(
    finished, tmp_path, monkeypatch, capsys
):
    folder, asked = shutil.copytree(finished, tmp_path / "copy"), []

    def fail(work, jobs, resources):
        asked.extend(jobs)
        yield from ((job, running.Failure("no")) for job in jobs)

    monkeypatch.setattr(running, "run_jobs", fail)
    monkeypatch.setitem(recipes.RECIPES, "study", replace(recipes.STUDY, lr=1.0))
    assert call("grokadd.study", "curriculum", *FLAGS, "--out", folder) == 0
    assert [(f.name, plan.recipe.lr) for f, plan in asked] == [
        (f"{arm}-seed0", recipes.STUDY.lr) for arm in ("frozen", "free")
    ]
    assert "left out: frozen-seed0, free-seed0" in capsys.readouterr().out
    assert "## tokens" in (folder / "report.md").read_text()
    assert call("grokadd.study", "tokens", *FLAGS, "--seed", 1, "--out", folder) == 2
    assert "seed is 0 there, not 1" in capsys.readouterr().err


def test_every_table_and_figure_builds(finished, tmp_path, monkeypatch):
    whole = design_for(tmp_path, "all", {"repeats": 1})
    (tmp_path / "runs").mkdir()
    for arm in ARMS:
        whole.run_folder(arm, 0).symlink_to(finished / "runs/64x4-seed0")
    monkeypatch.setattr(report, "save_figure", lambda figure, stem: None)
    printed = report.write_report(whole)
    assert all(text in printed for text in (*CLAIM, *CELLS, "(95.63)", "(0.372)", "(strong)"))


def test_a_cluster_worker_sends_its_run_back(finished, tmp_path):
    plan = ga.load_run(finished / "runs/r2l-seed0")._plan
    files = running._train(False, (tmp_path / "unseen", plan), "cpu")
    assert not list(tmp_path.iterdir())
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert ga.load_run(tmp_path).history[-1]["loss"] == pytest.approx(
        ga.load_run(finished / "runs/r2l-seed0").history[-1]["loss"], rel=1e-4
    )
