import csv
import json
import re
import shutil
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from support import FIXTURES, call, strict_json

import grokadd as ga
from grokadd.comparisons import cost, run_set
from grokadd.comparisons.outcomes import PATCHED_PERIODS, outcome_of, pack_records
from grokadd.comparisons.statistics import Arrival
from grokadd.grokking.delays import Rise
from grokadd.paper import design, report, running
from grokadd.paper.arms import ARMS
from grokadd.paper.catalogue import ALL, STUDIES
from grokadd.paper.design import design_for
from grokadd.runs import recipes
from grokadd.runs.folder import load_tensors
from grokadd.runs.plan import resolve
from grokadd.runs.trainer import Trainer
from grokadd.runs.training import Options
from grokadd.tasks.published import DEPTH
from grokadd.tasks.settings import CELLS
from grokadd.tasks.splits import stacked
from smoothrate._runkit import resumable
from smoothrate._runkit.jobs import Failure

CLAIMS = [claim.text for study in STUDIES.values() for claim in study.claims]


@pytest.mark.parametrize("flags", [{}, {"recipe": "paper", "equal": "steps"}])
def test_arms_get_equal_steps(flags, tmp_path):
    plans = design_for(tmp_path, "all", flags | {"repeats": 1}).plans(tuple(STUDIES))
    steps = {plan.steps for key, plan in plans.items() if key.arm != "grokking"}
    assert (len(plans), steps) == (len(ARMS), {391_000 if flags else 1600})


@pytest.mark.parametrize(
    ("arm", "batch", "steps", "shortened"),
    [("64x4", 2048, 391_000, 20_000), ("3d+2d", 2025, 32_000, 20_000), ("2d+2d", 1620, 4000, 4000),
     ("1d+1d", 80, 1000, 1000)],
)  # fmt: skip
def test_the_papers_recipes_give_every_arm_its_1000_epochs(arm, batch, steps, shortened, tmp_path):
    exact, short = (
        design_for(tmp_path, "cells", {"recipe": recipe, "repeats": 1}).plan(design.RunKey(arm, 0))
        for recipe in ("paper", "paper-short")
    )
    assert (exact.training.batch, exact.steps, short.steps) == (batch, steps, shortened)
    assert exact.steps / exact.epoch_steps == pytest.approx(1000, abs=1)
    assert exact.optimizer.lr == 1e-4
    assert short.optimizer.lr * shortened == pytest.approx(1e-4 * steps, rel=0.03)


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


@pytest.mark.slow
def test_a_study_reports_its_runs(finished):
    result, run = strict_json(finished / "result.json"), ga.load_run(finished / "runs/r2l-seed0")
    assert [claim["verdict"] for claim in result["claims"]] == ["undecided"]
    with (finished / "runs.csv").open() as file:
        _, row = csv.DictReader(file)
    assert (row["arm"], float(row["r2"])) == ("r2l", run.result["helix"]["r2"])
    assert run.settings.tokens == "r2l"
    assert (finished / "tokens.pdf").exists()


@pytest.mark.slow
def test_a_study_keeps_its_recipe_and_trains_only_what_is_missing(
    finished, tmp_path, monkeypatch, capsys, caplog
):
    folder, asked = shutil.copytree(finished, tmp_path / "copy"), []

    def fail(work, jobs, resources):
        asked.extend(jobs)
        yield from ((job, Failure("no")) for job in asked)

    monkeypatch.setattr(resumable, "run_jobs", fail)
    monkeypatch.setattr(report, "save_figure", lambda figure, stem: None)
    monkeypatch.setitem(recipes.RECIPES, "study", recipes.STUDY | {"lr": 1.0})
    assert "2 of 3 runs failed" in call("grokadd.study", "curriculum", *FLAGS, "--out", folder)
    assert "reusing 1 of 3 runs" in caplog.text
    assert [
        (f.name, plan.optimizer.lr) for _, work in asked for f, plan in work.args[0].items()
    ] == [(f"{arm}-seed0", recipes.STUDY["lr"]) for arm in ("frozen", "free")]
    assert "Arms with no finished run: frozen, free." in capsys.readouterr().out
    assert "## tokens" in (folder / "report.md").read_text()
    assert call("grokadd.study", "tokens", *FLAGS, "--seed", 1, "--out", folder) == 2
    assert "seed is 0 there, not 1" in capsys.readouterr().err


@pytest.fixture(scope="module")
def outcome(finished):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grokadd.geometry.patching.PROBLEMS", 20)
        return outcome_of(ga.load_run(finished / "runs/64x4-seed0"), patched=True, drawn=True)


@pytest.mark.slow
def test_every_table_and_figure_builds(outcome, tmp_path, monkeypatch):
    assert outcome.patching["10"]["ablation"]["rank"] == 3
    assert outcome.training_set == (800_000, 0)
    whole = design_for(tmp_path, "all", {"repeats": 1, "budgets": (4, 8)})
    whole = replace(whole, asked=tuple(STUDIES), held=tuple(STUDIES))
    monkeypatch.setattr(report, "save_figure", lambda figure, stem: None)
    printed = report.write_report(whole, dict.fromkeys(whole.keys(ARMS, whole.seeds), outcome))
    assert all(text in printed for text in (*CLAIMS, *CELLS, "(95.63)", "(0.372)", "(strong)"))
    with (tmp_path / "claims.csv").open() as file:
        rows = [(row["claim"], row["budget"], row["seeds"]) for row in csv.DictReader(file)]
    assert rows == [(claim, budget, "1") for claim in CLAIMS for budget in "48"]


@pytest.mark.slow
def test_the_table_of_starts_censors_a_seed_that_never_reaches_half(outcome):
    curves = outcome.curves | {"step": (10, 20, 40), "circular": (0.6, 0.3, 0.1)}
    tests = ((0.1, 0.5, 0.9), (0.1, 0.2, 0.4))
    runs = [
        replace(
            outcome, budget=40, curves=curves | dict.fromkeys(("test", "train", "unmirrored"), test)
        )
        for test in tests
    ]
    (_, rows), _ = STUDIES["planted"].tables({"helix": runs}, {"helix": "helix"})
    assert rows == [["helix", "1 of 2", "≥ 30", "60.0", "30.0"]]


@pytest.mark.slow
def test_a_partial_report_tells_what_is_not_run_from_what_is_open(outcome, tmp_path, monkeypatch):
    saved = {}
    monkeypatch.setattr(report, "save_figure", lambda figure, stem: saved.update({stem: figure}))
    whole = design_for(tmp_path, "all", {"repeats": 6})
    outcomes = dict.fromkeys(whole.keys(["64x4", "r2l", "free"], range(6)), outcome)
    del outcomes[design.RunKey("free", 5)]
    for seed in range(6):
        rising = outcome.curves | {"step": (1, 2, 3, 4), "test": (0, 0, 1, 1)}
        outcomes[design.RunKey(("r2l", "64x4")[seed % 2], seed)] = replace(outcome, curves=rising)
    printed = report.write_report(whole, outcomes)
    rows = {line.split("|")[1].strip(): line for line in printed.splitlines() if "|" in line}
    assert "left out: free-seed5." in printed
    assert "not run" in rows["1"]
    assert "evenly split" in rows["3"]
    assert "unknown in 3 seed(s)" in rows["13"]
    assert "not converged: 64x4, free; at this budget: undecided" in rows["12"]
    titles = [axes.get_title().split(".")[0] for axes in saved[tmp_path / "claims"].axes]
    assert titles[:3] == ["3", "12", "13"]
    assert [axes.get_title() for axes in saved[tmp_path / "depth"].axes] == ["width 64, 4 layers"]


@pytest.mark.slow
def test_only_the_arms_of_open_claims_gain_seeds(outcome, tmp_path):
    depth = design_for(tmp_path, "depth", {"repeats": 6})
    outcomes = dict.fromkeys(depth.plans(depth.asked), outcome)
    # Claim 1 is not testable and claim 2 fails. No cell reaches 50%, so their order is open.
    assert set(running.next_stage(depth, outcomes, 24)) == set(depth.keys(["64x16"], range(12)))
    assert running.next_stage(depth, outcomes, 6) == []


@pytest.mark.slow
def test_pieces_merge_by_their_records_alone(
    finished, tmp_path, monkeypatch, capsys, no_figures, jobs_in_process
):
    piece, merged = tmp_path / "piece", tmp_path / "merged"
    flags = ["tokens", *FLAGS, "--repeats", 2]
    assert call("grokadd.study", *flags, "--only-seeds", 1, "--out", piece) == 0
    assert {run.name for run in (piece / "runs").iterdir()} == {"64x4-seed1", "r2l-seed1"}
    for source in (finished, piece):
        shutil.copytree(source / "records", merged / "records", dirs_exist_ok=True)
    shutil.copy(piece / "config.json", merged)
    assert call("grokadd.study", *flags, "--out", merged) == 0
    assert not (merged / "runs").exists()
    rows = [strict_json(folder / "result.json")["runs"] for folder in (finished, piece, merged)]
    assert rows[2] == [rows[0][0], rows[1][0], rows[0][1], rows[1][1]]
    shutil.copy(merged / "records/r2l-seed0.json", merged / "records/r2l-seed1.json")
    assert call("grokadd.study", *flags, "--out", merged) == 2
    assert "seed was 0, and is 1" in capsys.readouterr().err


@pytest.mark.slow
def test_a_piece_may_be_one_arm_of_one_seed(tmp_path, no_figures, jobs_in_process):
    piece = ["--only-arms", "r2l", "--only-seeds", 1]
    assert call("grokadd.study", "tokens", *FLAGS, "--repeats", 2, *piece, "--out", tmp_path) == 0
    assert [record.stem for record in (tmp_path / "records").iterdir()] == ["r2l-seed1"]
    assert "Arms with no finished run: 64x4." in (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_a_piece_may_be_one_budget(tmp_path, no_figures, jobs_in_process, monkeypatch):
    monkeypatch.setattr(design, "ARMS", {arm: values | TINY for arm, values in ARMS.items()})
    flags = ["tokens", "--budgets", 4, 8, "--repeats", 1, "--workers", 1, "--device", "cpu"]
    flags += ["--only-arms", "r2l"]
    assert call("grokadd.study", *flags, "--only-budgets", 8, "--out", tmp_path / "piece") == 0
    assert [record.stem for record in (tmp_path / "piece/records").iterdir()] == ["r2l-8-seed0"]
    page = (tmp_path / "piece/report.md").read_text()
    assert "Arms with no finished run: 64x4, r2l (at 4 steps)." in page
    assert "Unfinished" not in page

    assert call("grokadd.study", *flags, "--out", tmp_path / "whole") == 0
    piece, whole = (
        strict_json(tmp_path / name / "records/r2l-8-seed0.json") for name in ("piece", "whole")
    )
    assert (piece["curves"], piece["test"]) == (whole["curves"], whole["test"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "steps", "shared"),
    [
        ("none", "none", 24, 14),
        ("free", "free", 24, 10),
        ("frozen", "free", 20, 10),
        ("free", "frozen", 20, 10),
        ("free", "none", 20, 0),
    ],
)
def test_a_branch_ends_as_it_would_have_alone_in_fewer_steps(
    first, second, steps, shared, tmp_path, quick_ending, monkeypatch, caplog
):
    values = TINY | {"eval_every": 2, "cells": ["1d+2d", "1d+3d"]}
    base = recipes.STUDY | {"decay_share": 0.25, "warmup": 4}
    runs = {
        tmp_path / "first": resolve(values | {"curriculum": first, "steps": 20}, base),
        tmp_path / "second": resolve(values | {"curriculum": second, "steps": steps}, base),
    }
    run_set.train_branches({tmp_path / "alone": runs[tmp_path / "second"]}, "cpu", Options())
    taken, next_steps = [], Trainer.next_steps

    def counted(trainer, *limit):
        taken.extend(steps := next_steps(trainer, *limit))
        return steps

    monkeypatch.setattr(Trainer, "next_steps", counted)
    for branches in run_set._branches_of(runs):
        run_set.train_branches(branches, "cpu", Options())
    assert len(taken) == 20 + steps - shared
    assert "resuming" not in caplog.text  # nothing was interrupted
    branch, alone = (ga.load_run(tmp_path / name) for name in ("second", "alone"))
    assert branch.history == alone.history
    torch.testing.assert_close(branch.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)


def test_a_dry_run_counts_the_steps_that_budgets_share_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(design, "ARMS", {arm: values | TINY for arm, values in ARMS.items()})
    monkeypatch.setattr(cost, "_step_seconds", lambda *_: 360.0)
    monkeypatch.setattr(cost, "_scoring_seconds", lambda *_: 0.0)
    flags = ["--budgets", 40, 80, "--repeats", 1, "--workers", 1, "--device", "cpu", "--dry-run"]
    assert call("grokadd.study", "tokens", *flags, "--out", tmp_path) == 0
    # Two arms, whose cool-down starts at step 16 of 40: 2 × (40 + 80 - 16) steps of 0.1 h.
    assert "about 20.8 h" in capsys.readouterr().out


def test_each_shape_has_its_rate_and_the_bridge_changes_one_thing_at_a_time(tmp_path):
    study = design_for(
        tmp_path, "all", {"rates": ("32x16=0.002", "64x4=0.005"), "budgets": (80, 40)}
    )
    plans = {arm: study.plan(design.RunKey(arm, 0, 80)) for arm in ARMS}
    rates = [plans[arm].optimizer.lr for arm in ("32x16", "free", "32x4", "grokking")]
    assert rates == [0.002, 0.005, recipes.STUDY["lr"], recipes.GROKKING["lr"]]
    assert {plan.training.eval_every for plan in plans.values()} == {1}
    steps = [plans[arm].values for arm in ("64x4", "adamw", "dropout", "every-token")]
    changes = [{k for k in a if a[k] != b[k]} for a, b in pairwise(steps)]
    assert changes == [{"optimizer", "lr"}, {"dropout"}, {"answer_only"}]


def test_a_warm_up_reaches_every_arm_and_changes_nothing_else(tmp_path):
    plain, warmed = (
        design_for(tmp_path, "all", {"recipe": "paper-short", "repeats": 1} | flags).plans(ALL)
        for flags in ({}, {"warmup": 500})
    )
    assert {key: plan.values for key, plan in warmed.items()} == {
        key: plan.values | {"warmup": 500} for key, plan in plain.items()
    }


@pytest.mark.slow
def test_an_early_folder_shows_its_stored_verdicts_and_is_judged_by_todays_rule(
    outcome, tmp_path, no_figures
):
    folder = shutil.copytree(FIXTURES / "format-1/study", tmp_path / "study")
    stored = "study,claim,verdict,mean,half_width,measure\ntokens,L2R ends higher,fails,-1,0.2,x\n"
    (folder / "claims.csv").write_text(stored)
    early = design_for(folder, "tokens", {})
    assert early.settings.repeats == 3
    for _ in range(2):
        report.write_report(early, dict.fromkeys(early.plans(early.held), outcome))
        assert (folder / "earlier-claims.csv").read_text() == stored
        assert re.search(r"L2R ends higher +\| +\| fails", (folder / "report.md").read_text())
    assert [c["verdict"] for c in strict_json(folder / "result.json")["claims"]] == ["undecided"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["depth", "--rates", "32x5=0.1"], "a shape in rates"),
        (["depth", "--rates", "32x4=fast"], "32x16=0.004"),
        (["depth", "--budgets", 10, "--steps", 5], "drop one"),
        (["bridge", "--lr", 0.1], "drop --lr"),
        (["bridge", "--optimizer", "muon"], "drop --optimizer"),
        (["bridge", "--dropout", 0.2], "drop --dropout"),
        (["bridge", "--rates", "64x4=0.1"], "drop --rates"),
        (["grokking", "--recipe", "fast"], "drop --recipe"),
        (["depth", "--warmup", -1], "warmup"),
        (["depth", "--equal", "time"], "steps, epochs"),
        (["depth", "--most-repeats", 7], "most_repeats"),
        (["depth", "--only-seeds", 6], "only_seeds"),
        (["depth", "--only-arms", "r2l"], "64x16"),
        (["depth", "--only-budgets", 10], "has none"),
        (["depth", "--budgets", 10, 20, "--only-budgets", 30], "a budget of only_budgets"),
        (["sweep", "--vary", "lr=1", "--only-arms", "r2l"], "other studies"),
        (["depth", "--vary", "lr=1"], "belongs to sweep"),
        (["sweep"], "needs settings"),
        (["sweep", "--vary", "weight-deacy=1"], "weight_decay"),
        (["sweep", "--vary", "width=1.5"], "whole numbers"),
        (["sweep", "--vary", "lr=1", "--vary", "lr=2"], "once"),
        (["sweep", "--vary", "seed=1,2"], "--repeats"),
        (["sweep", "--vary", "modulus=7,8", "operation=div"], "prime"),
        (["sweep", "--vary", "embedding=helix,helics"], "helics"),
        (["sweep", "--vary", "lr=1", "--budgets", 5], "other studies"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flags, words, tmp_path, capsys):
    assert call("grokadd.study", *flags, "--out", tmp_path / "out") == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def marked(number):
    """A run whose every accuracy is `number` percent, and whose every helix figure is `number`."""
    fractions = dict.fromkeys(("variance", "removed", "kept", "moved", "unchanged"), number / 100)
    spaces = dict.fromkeys(("helix", "principal", "random", "matched"), fractions)
    spaces["intact"] = number / 100
    circle = {"circular": number / 100, "verdict": "circle"}
    return SimpleNamespace(
        cells=(),
        accuracy=lambda *cells: number / 100,
        test={"mse": number},
        helix={"r2": number, "r2_paper": number, "importance": [number]} | circle,
        curves={"step": [number], "train": [number / 100], "circular": [number / 100]},
        arrival=lambda level: Arrival(number, 100),
        grokking=SimpleNamespace(kind="gradual", test=Rise(number, 1), delay=number),
        sharpness=number,
        training_set=(number, number),
        patching=dict.fromkeys(PATCHED_PERIODS, {"ablation": spaces, "rotation": spaces}),  # noqa: RUF024
        epoch_steps=1,
    )


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_each_figure_in_a_table_comes_from_the_arm_that_its_label_names(study):
    numbers = {arm: number for number, arm in enumerate(ARMS, 11)}
    arm_of = {arm: arm for arm in ARMS} | {
        "at once": "64x4",
        "all cells": "64x4",
        "L2R": "64x4",
        "R2L": "r2l",
    }
    arm_of |= {size: "{}x{}".format(*size) for size in DEPTH}
    arm_of |= {
        label: arm
        for arm, label in study.arms.items()
        if study.name in ("planted", "bridge", "scale")
    }
    seen, reached = set(), "seeds that reach 50%"
    for header, rows in study.tables({arm: [marked(numbers[arm])] for arm in ARMS}, study.arms):
        for row in rows:
            for column, cell in zip(header[1:], row[1:], strict=True):
                if column not in ("periods", "subspace", "learning", "circles", reached):
                    seen.add(arm := arm_of[column if header[0] == "test, %" else row[0]])
                    assert float(str(cell).split()[0]) == numbers[arm], (row[0], column)
    assert seen == set(study.arms)


@pytest.mark.slow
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


@pytest.mark.slow
def test_packed_records_give_the_same_report(finished, tmp_path, no_figures, capsys):
    folder = shutil.copytree(finished, tmp_path / "copy", ignore=shutil.ignore_patterns("runs"))
    pack_records(folder)
    assert not list((folder / "records").iterdir())
    assert call("grokadd.study", "tokens", *FLAGS, "--out", folder) == 0
    assert (folder / "runs.csv").read_text() == (finished / "runs.csv").read_text()
    (folder / "records.jsonl").write_text((folder / "records.jsonl").read_text()[:-9])
    assert call("grokadd.study", "tokens", *FLAGS, "--out", folder) == 2
    assert "line 2 of" in capsys.readouterr().err
