"""What a run's report says, and that each flag of a run is obeyed or refused."""

import csv

import numpy as np
import pytest
from arithmetic_runs import HERE, refused
from own_code import Larger, Recurrent
from support import FIXTURES, call, strict_json

import grokadd as ga
from grokadd.grokking.report import progress_figure
from grokadd.runs import report as run_report
from grokadd.runs.plan import plan_for, resolve
from grokadd.runs.run import learning_curves
from grokadd.runs.user_code import user_code
from smoothrate._runkit.storage import write_json

pytestmark = pytest.mark.usefixtures("no_figures")

TINY = {"width": 12, "layers": 1, "steps": 2, "batch": 8, "recipe": "modular-fast"}


@pytest.mark.slow
def test_grokking_is_judged_where_the_mirror_was_not_trained(tmp_path):
    settings = {"modulus": 31, "pair_fraction": 0.6, "width": 48, "steps": 400, "eval_every": 10}
    run = ga.train(tmp_path, recipe="modular-fast", **settings, **HERE)
    trained = set(map(tuple, run.problems("train").tolist()))
    apart = [(a, b) for a, b in run.problems("test").tolist() if (b, a) not in trained]
    counts = run.history[-1]["unmirrored"]["cells"]["all"]
    assert counts == run.result["test"]["unmirrored"]
    assert counts["total"] == len(apart)
    early = run.history[7]
    assert early["unmirrored"]["accuracy"] < 0.1 < 0.5 < early["test"]["accuracy"]

    curves = learning_curves(run, ("all",))
    found = ga.measure_grokking(curves["step"], curves["train"], curves["unmirrored"])
    assert (found.kind, found.test.midpoint) == ("delayed", pytest.approx(232, abs=40))
    (row,) = [r for r in (tmp_path / "report.md").read_text().splitlines() if "| delayed" in r]
    assert f"| {found.test.midpoint:.0f} " in row
    drawn = progress_figure(run.history, "").axes[0].lines
    for line, name in zip(drawn, ("train", "test", "unmirrored"), strict=True):
        assert line.get_ydata() == pytest.approx(100 * np.array(curves[name]))


@pytest.mark.slow
def test_a_planted_embedding_is_named_and_a_file_of_that_name_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = TINY | {"modulus": 20, "freeze_embedding": True}
    planted = ga.train("planted", embedding="helix", **settings, **HERE)
    helix = (planted.folder / "report.md").read_text().split("## Helix")[1]
    assert "planted as the pattern `helix`, and frozen" in helix

    monkeypatch.setattr("grokadd.runs.training.write_report", lambda *_: None)
    heir = ga.train("heir", from_run="planted", steps=1, **HERE)
    assert "descends from the planted pattern `helix`" in run_report.summary(heir)
    assert (heir.embeddings(step=0) == planted.embeddings()).all()
    matrix = np.random.default_rng(0).standard_normal((20, 12))
    np.savetxt("helix", matrix, delimiter=",")
    read = ga.train("read", embedding="./helix", **settings, **HERE)
    assert read.embeddings() == pytest.approx(matrix, abs=1e-6)


@pytest.mark.slow
def test_embeddings_open_at_step_zero_and_at_kept_steps(tmp_path, no_report):
    settings = TINY | {"modulus": 7, "eval_every": 2}
    kept = ga.train(tmp_path / "kept", keep_every=1, **settings, **HERE)
    run = ga.train(tmp_path / "plain", **settings, **HERE)
    first, second = (ga.load_run(kept.folder, step).embeddings() for step in (0, 1))
    assert (run.embeddings(step=0) == first).all()
    assert (kept.embeddings(step=1) == second).all()
    (run.folder / "origin.safetensors").unlink()
    assert (run.embeddings(step=0) == first).all()


class TwoGroups(Larger):
    groups = ("all", "rest")

    def problems(self, split, group, seed):
        rows = super().problems(split, group, seed)
        return rows[:3] if group == "all" else rows[3:]


@pytest.mark.slow
def test_a_killed_run_gets_its_report_and_a_group_named_all_its_row(tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("grokadd.runs.training.write_report", killed)
        with pytest.raises(KeyboardInterrupt):
            ga.train(tmp_path, task=TwoGroups(), **TINY, **HERE)
    assert not (tmp_path / "result.json").exists()
    ga.train(tmp_path, task=TwoGroups(), **TINY, **HERE)
    with (tmp_path / "accuracy.csv").open() as file:
        totals = {row["group"]: row["total"] for row in csv.DictReader(file)}
    assert totals == {"all": "3", "rest": "5", "all together": "8"}
    assert "| all together " in (tmp_path / "report.md").read_text()


class Wider(Larger):
    vocabulary, number_tokens = 32, range(20)

    def problems(self, split, group, seed):
        pairs = np.random.default_rng(seed).permutation(list(np.ndindex(20, 20)))
        return {"train": pairs[:320], "validation": pairs[320:360], "test": pairs[360:]}[split]

    def prompts(self, problems):
        return [[a, b, 30] for a, b in problems]

    def replies(self, problems, answers):
        return [[answer] for answer in answers]

    end_token, longest_reply = None, 1

    def decode(self, reply):
        return reply[0]


@pytest.mark.slow
def test_explain_takes_an_own_task(tmp_path, no_report, monkeypatch, capsys):
    monkeypatch.setattr("grokadd.inspect.report._sections", lambda *_: [])
    run = ga.train(tmp_path, task=Wider(), **TINY, **HERE)
    flags = [tmp_path, "--task", f"{__name__}:Wider", "--threads", 1]
    assert call("grokadd.explain", *flags) == 0
    found = strict_json(tmp_path / "explain/explanation.json")
    assert (found["problems"], found["accuracy"]) == (40, run.result["test"]["accuracy"])
    assert call("grokadd.explain", *flags, "--points", 5) == 2
    assert "--keep-every" in capsys.readouterr().err


def test_a_config_is_repeated_on_another_task(tmp_path):
    def repeated(config, task=None, **changes):
        return plan_for(tmp_path / "new", changes, config, user_code(task, None))

    write_json(usual := tmp_path / "config.json", resolve({}).to_config())
    longer = repeated(usual, digits=5)
    assert (longer.settings.cells[-1], longer.training.cell_weights) == ("5d", None)
    assert repeated(usual, Larger()).settings.cells == ("all",)
    for config in (usual, FIXTURES / "tasks/digits/config.json"):
        assert repeated(config, modulus=7).task.pairs == 49


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": Recurrent, "width": 32}, "width is 32, but your own model"),
        ({"model": Recurrent, "dropout": 0.1}, "dropout is 0.1, but your own model"),
        ({"phase_share": 0.2}, "give a curriculum"),
        ({"warmup": 7, "schedule": lambda step, steps: 1.0}, "warmup is 7, but your schedule"),
        ({"curriculum": "free", "freeze_embedding": True}, "nothing free"),
        ({"task": type("Clash", (Larger,), {"extra_scores": lambda *_: {"total": {}}})()}, "taken"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, words, tmp_path):
    refused(tmp_path, words, **settings)


def test_commands_refuse_in_one_plain_line(tmp_path, capsys):
    assert call("grokadd.run", "--steps", 10001, "--keep-every", 1, "--out", tmp_path) == 2
    assert call("grokadd.ask", FIXTURES / "tasks/modular", "1+2", "--encoding", "cp932") == 2
    assert capsys.readouterr().err.splitlines() == [
        "error: keep_every is 1, which is over 10,000 times in 10,001 steps; give 2 or more",
        "error: --encoding belongs to a --file; drop it",
    ]
