import csv
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from scipy import stats
from support import call, strict_json

import grokadd as ga
from grokadd.analysis.grokking import Grokking, Rise
from grokadd.config import recipes
from grokadd.config.plan import resolve
from grokadd.reports.published import BY_CELL, DEPTH
from grokadd.storage.checkpoints import load_tensors
from grokadd.studies import design, report, running
from grokadd.studies.arms import ARMS
from grokadd.studies.catalogue import STUDIES
from grokadd.studies.claims import Claim, judge
from grokadd.studies.design import design_for
from grokadd.studies.outcomes import PATCHED_PERIODS, read_outcome
from grokadd.tasks.names import CELLS
from grokadd.tasks.splits import stacked
from smoothrate._runkit import resumable

CLAIM = {claim.text: (study, claim) for study in STUDIES.values() for claim in study.claims}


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
    found = judge("", Claim("", "", lambda runs: runs), margins)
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


@pytest.mark.parametrize(("study", "claim"), CLAIM.values(), ids=CLAIM)
def test_each_claim_holds_in_the_papers_world_but_not_in_a_flat_one(study, claim):
    story = {arm: as_published(arm) for arm in study.arms}
    assert judge(study.name, claim, [story] * 3)["verdict"] == "holds"
    flat = as_published("flat")
    flat.grokking, flat.accuracy = Grokking("", Rise(800, 99), Rise(800, 99)), lambda *_: 1
    flat.step_at = lambda *_: 900
    flat.patching["10"]["ablation"]["helix"]["removed"] = 1
    flat.patching["10"]["rotation"]["helix"]["moved"] = 0
    assert judge(study.name, claim, [dict.fromkeys(story, flat)] * 3)["verdict"] == "fails"
    assert judge(study.name, claim, [story, story, {}])["verdict"] == "undecided"


@pytest.mark.parametrize("recipe", ["study", "paper"])
def test_arms_get_equal_steps(recipe, tmp_path):
    plans = design_for(tmp_path, "all", {"recipe": recipe, "repeats": 1}).plans(tuple(STUDIES))
    steps = {plan.steps for (arm, _), plan in plans.items() if arm != "grokking"}
    assert (len(plans), steps) == (len(ARMS), {resolve({"recipe": recipe}).steps})


def test_small_arms_have_the_size_of_2d_2d():
    for arm in (values for name, values in ARMS.items() if name.endswith("small")):
        assert len(stacked(resolve(arm).problems("train"))) == 6480


TINY = {"width": 16, "layers": 1, "batch": 16}
FLAGS = ["--steps", 4, "--repeats", 1, "--workers", 1]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A tokens study of tiny models, by a real worker."""
    folder = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(design, "ARMS", {arm: values | TINY for arm, values in ARMS.items()})
        assert call("grokadd.study", "tokens", *FLAGS, "--out", folder) == 0
        yield folder


def test_a_study_reports_its_runs(finished):
    result, run = strict_json(finished / "result.json"), ga.load_run(finished / "runs/r2l-seed0")
    assert [claim["verdict"] for claim in result["claims"]] == ["undecided"] * 2
    with (finished / "runs.csv").open() as file:
        _, row = csv.DictReader(file)
    assert (row["arm"], float(row["r2"])) == ("r2l", run.result["helix"]["r2"])
    assert run.settings.tokens == "r2l"
    assert (finished / "tokens.pdf").exists()


def test_a_study_keeps_its_recipe_and_trains_only_what_is_missing(
    finished, tmp_path, monkeypatch, capsys, caplog
):
    folder, asked = shutil.copytree(finished, tmp_path / "copy"), []

    def fail(work, jobs, resources):
        asked.extend(jobs)
        yield from ((job, running.Failure("no")) for job in asked)

    monkeypatch.setattr(resumable, "run_jobs", fail)
    monkeypatch.setattr(report, "save_figure", lambda figure, stem: None)
    monkeypatch.setitem(recipes.RECIPES, "study", replace(recipes.STUDY, lr=1.0))
    assert call("grokadd.study", "curriculum", *FLAGS, "--out", folder) == 0
    assert "reusing 1 of 3 runs" in caplog.text
    assert [(work.args[0].name, work.args[1].recipe.lr) for _, work in asked] == [
        (f"{arm}-seed0", recipes.STUDY.lr) for arm in ("frozen", "free")
    ]
    assert "left out: frozen-seed0, free-seed0" in capsys.readouterr().out
    assert "## tokens" in (folder / "report.md").read_text()
    assert call("grokadd.study", "tokens", *FLAGS, "--seed", 1, "--out", folder) == 2
    assert "seed is 0 there, not 1" in capsys.readouterr().err


def test_every_table_and_figure_builds(finished, tmp_path, monkeypatch):
    whole, source = design_for(tmp_path, "all", {"repeats": 1}), finished / "runs/64x4-seed0"
    shutil.copytree(source, whole.run_folder("64x4", 0))
    for arm in ARMS.keys() - {"64x4"}:
        whole.run_folder(arm, 0).symlink_to(whole.run_folder("64x4", 0))
    monkeypatch.setattr("grokadd.analysis.patching.PROBLEMS", 20)
    running.StudyFolder(whole, on_cluster=False).patch_helices()
    outcome = read_outcome(whole.run_folder("64x4", 0))
    assert outcome.patching["10"]["ablation"]["rank"] == 3
    assert outcome.training_set == (800_000, 0)
    monkeypatch.setattr(type(outcome), "training_set", (800_000, 0))
    monkeypatch.setattr(report, "read_outcome", lambda folder: outcome)
    monkeypatch.setattr(report, "save_figure", lambda figure, stem: None)
    printed = report.write_report(whole)
    assert all(text in printed for text in (*CLAIM, *CELLS, "(95.63)", "(0.372)", "(strong)"))


def marked(number):
    """A run whose every accuracy is `number` percent, and whose every helix figure is `number`."""
    fractions = dict.fromkeys(("variance", "removed", "kept", "moved", "unchanged"), number / 100)
    spaces = dict.fromkeys(("helix", "principal", "random"), fractions) | {"intact": number / 100}
    return SimpleNamespace(
        cells=(),
        accuracy=lambda *cells: number / 100,
        test={"mse": number},
        helix={"r2": number, "r2_paper": number, "importance": [number]},
        curves={"train": [number / 100]},
        grokking=SimpleNamespace(kind="gradual", test=Rise(number, 1), delay=number),
        sharpness=number,
        training_set=(number, number),
        patching=dict.fromkeys(PATCHED_PERIODS, {"ablation": spaces, "rotation": spaces}),  # noqa: RUF024
        run=SimpleNamespace(plan=SimpleNamespace(epoch_steps=1)),
    )


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_each_figure_in_a_table_comes_from_the_arm_that_its_label_names(study):
    numbers = {arm: number for number, arm in enumerate(ARMS, 11)}
    arm_of = {arm: arm for arm in ARMS} | {"at once": "64x4", "L2R": "64x4", "R2L": "r2l"}
    arm_of |= {size: "{}x{}".format(*size) for size in DEPTH}
    seen = set()
    for header, rows in study.tables({arm: [marked(numbers[arm])] for arm in ARMS}, study.arms):
        for row in rows:
            for column, cell in zip(header[1:], row[1:], strict=True):
                if column not in ("periods", "subspace", "learning"):
                    seen.add(arm := arm_of[column if header[0] == "test, %" else row[0]])
                    assert float(str(cell).split()[0]) == numbers[arm], (row[0], column)
    assert seen == set(study.arms)


def test_an_edited_config_is_refused_and_a_truncated_model_is_restored(
    finished, tmp_path, monkeypatch, capsys
):
    folder = shutil.copytree(finished, tmp_path / "copy")
    model = folder / "runs/r2l-seed0/model.safetensors"
    model.write_bytes(model.read_bytes()[:100])
    monkeypatch.setattr(report, "save_figure", lambda figure, stem: None)
    assert call("grokadd.study", "tokens", *FLAGS, "--out", folder) == 0
    assert (folder / "runs.csv").read_text() == (finished / "runs.csv").read_text()
    assert load_tensors(model)[0]["head.bias"].shape == (105,)
    for config in folder.rglob("config.json"):  # the study's, and then each run's too
        config.write_text(json.dumps(json.loads(config.read_text()) | {"dropout": 0.5}))
        assert call("grokadd.study", "grokking", *FLAGS, "--dropout", 0.5, "--out", folder) == 2
        assert "dropout" in capsys.readouterr().err


def test_a_cluster_worker_sends_its_run_back(finished, tmp_path, quick_ending):
    plan = ga.load_run(finished / "runs/r2l-seed0").plan
    files = running.train_and_send(plan, "cpu")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert ga.load_run(tmp_path).history[-1]["loss"] == pytest.approx(
        ga.load_run(finished / "runs/r2l-seed0").history[-1]["loss"], rel=1e-4
    )
