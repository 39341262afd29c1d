"""Up to 20 digits, a token for each digit, reversed answers and written-out steps."""

import operator
import shutil

import numpy as np
import pytest
from arithmetic_runs import HERE, interrupt, refused
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES, call

import grokadd as ga
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.fused.engine import FusedEngine
from grokadd.runs.plan import resolve
from grokadd.runs.start import new_model
from grokadd.tasks import long_numbers
from grokadd.tasks.contract import check_problems
from grokadd.tasks.long_numbers import LongNumbers
from grokadd.tasks.questions import read_typed
from grokadd.tasks.settings import SPLITS
from grokadd.tasks.task import exact_integers

SPELLINGS = [(t, a) for t in ("l2r", "r2l", "digit") for a in ("plain", "reversed")]
SPELLINGS.append(("digit", "steps"))


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(long_numbers, "_MOST", 2)


@pytest.mark.parametrize(
    ("operation", "answer", "problem", "spelled"),
    [
        ("add", "plain", (57, 8), "^57+08=065$"),
        ("add", "reversed", (57, 8), "^57+08=560$"),
        ("add", "steps", (57, 8), "^57+08=7851;5060;065$"),
        ("add", "reversed", (957, 48), "^957+048=5001$"),
        ("sub", "reversed", (8, 57), "^08+57=+94$"),
        ("sub", "steps", (8, 57), "^08+57=7891;5040;+49$"),
        ("mul", "steps", (57, 38), "^57+38=8654654;3171612;2166$"),
    ],
)
def test_spellings_worked_by_hand(operation, answer, problem, spelled):
    (tokens,) = LongNumbers(operation, 2, "digit", answer).encode(np.array([problem])).tokens
    assert "".join("0123456789+=_^$;"[token] for token in tokens) == spelled


@pytest.mark.parametrize("operation", ["add", "sub", "mul"])
@given(data=st.data())
def test_every_reply_fits_and_decodes_to_the_exact_answer(operation, data):
    tokens, answer = data.draw(st.sampled_from(SPELLINGS))
    digits = 7 if (operation, answer) == ("mul", "steps") else 20
    task, limit = LongNumbers(operation, digits, tokens, answer), 10 ** (digits + 2)
    a, b = (data.draw(st.integers(0, limit - 1)) for _ in range(2))
    for pair in ([a, b], [limit - 1, limit - 1], [limit // 10, limit // 10]):
        *reply, end = task.encode(exact_integers([pair])).targets().tolist()
        assert (task.decode(reply), end) == (getattr(operator, operation)(*pair), task.end_token)
        assert len(reply) < task.longest_reply


def test_drawn_problems_never_meet_another_split():
    task, rng = LongNumbers("add", 2, "digit", "plain"), np.random.default_rng(0)
    sets = {split: {*map(tuple, task.problems(split, "1d", 3).tolist())} for split in SPLITS}
    assert [len(sets[split]) for split in SPLITS] == [80, 10, 10]
    assert len(set.union(*sets.values())) == 100
    assert {*map(tuple, task.draw("1d", 2000, 3, rng).tolist())} == sets["train"]
    assert sets["test"] != {*map(tuple, task.problems("test", "1d", 4).tolist())}
    check_problems(task, 3)
    long = LongNumbers("add", 20, "digit", "plain").draw("20d", 50, 0, rng)
    assert {len(str(max(pair))) for pair in long.tolist()} == {20}


def test_three_digits_keep_the_papers_cells_and_split_in_any_spelling():
    settings = {"cells": ["2d+1d", "1d+3d"], "curriculum": "free"}
    paper, respelled = (resolve(settings | more) for more in ({}, {"answer": "steps"}))
    assert respelled.settings.tokens == "digit"
    assert (respelled.problems("train")["2d+1d"] == paper.problems("train")["2d+1d"]).all()
    assert list(respelled.task.beyond(0)) == ["4d", "5d"]


def test_the_fused_engine_agrees_with_torch_on_the_longest_sequences():
    plan = resolve({"digits": 20, "answer": "steps", "width": 16, "layers": 2, "recipe": "study"})
    typed = read_typed(plan.task, [f"{10**22 - 1}+{10**21}=5", "1+2=3"])
    model, sequences = new_model(plan), typed.encode()
    assert sequences.tokens.shape[1] > 128
    with open_engine(model, 1) as engine:
        assert isinstance(engine, FusedEngine)
        assert np.allclose(
            engine.logits(sequences), TorchEngine(model).logits(sequences), atol=1e-4
        )


@pytest.mark.slow
def test_twenty_digits_resume_exactly_and_are_scored_by_length(tmp_path, small_samples, no_figures):
    settings = {"digits": 20, "tokens": "digit", "answer": "reversed", "operation": "mul"}
    settings |= {"width": 16, "layers": 1, "batch": 8, "steps": 20, "eval_every": 10}
    whole = ga.train(tmp_path / "whole", **settings, **HERE)
    max((whole.folder / "checkpoints").iterdir()).unlink()
    (whole.folder / "result.json").unlink()
    interrupt(whole.folder, **settings)  # at the second evaluation, since it resumes from the first
    assert ga.load_run(whole.folder).history == whole.history
    assert whole.history[1]["loss"] < whole.history[0]["loss"]
    assert list(whole.result["test"]["cells"]) == [f"{length}d" for length in range(1, 21)]
    assert list(whole.result["test"]["beyond"]) == ["21d", "22d"]
    assert "22d, beyond training" in (whole.folder / "report.md").read_text()
    a, b, product, _ = (whole.folder / "wrong.csv").read_text().splitlines()[-1].split(",")
    assert int(a) * int(b) == int(product) > 2**64

    (tmp_path / "asked.csv").write_text(f"a,b,answer\n{a},{b},{product}\n")
    assert call("grokadd.ask", whole.folder, "--file", tmp_path / "asked.csv") == 0
    assert call("grokadd.ask", whole.folder, f"{10**22}*1") == 2


def test_a_stored_run_answers_and_resumes(tmp_path, capsys, no_report, monkeypatch):
    folder = shutil.copytree(FIXTURES / "tasks/digits", tmp_path / "run")
    run = ga.load_run(folder)  # of one digit, with steps
    problems = run.problems("test")
    right = run.answer([f"{a}+{b}" for a, b in problems]) == problems.sum(axis=1)
    assert right.sum() == run.result["test"]["correct"] > 0
    assert call("grokadd.helix", folder, "--layers") == 0
    assert "layer 1" in capsys.readouterr().out
    (folder / "result.json").unlink()
    monkeypatch.setattr(long_numbers, "_MOST", 2)
    resumed = ga.train(folder, config=folder / "config.json", **HERE)
    assert resumed.history[-1]["loss"] == pytest.approx(run.history[-1]["loss"], rel=0.02)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"digits": 21}, "1 to 20"),
        ({"digits": 8, "operation": "mul", "answer": "steps"}, "limit is 256"),
        ({"answer": "steps", "tokens": "r2l"}, "digit by digit"),
        ({"answer": "backwards"}, "reversed"),
        ({"digits": 5, "curriculum": "free"}, "no cells"),
        ({"digits": 5, "cells": ["3d+2d"]}, "choose from 1d"),
        ({"digits": 5, "train_fraction": 0.5}, "train_fraction"),
    ],
)
def test_impossible_settings_are_refused(settings, words, tmp_path):
    refused(tmp_path, words, **settings)
