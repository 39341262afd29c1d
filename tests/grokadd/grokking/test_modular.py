"""Arithmetic modulo p: its problems, its fast engine and its progress measures."""

import json
import shutil

import numpy as np
import pytest
import torch
from arithmetic_runs import HERE, interrupt, refused
from support import FIXTURES, call
from torch.nn import functional

import grokadd as ga
from benchmarks.modular import StockModular
from grokadd.grokking.progress import cross_entropy, fourier_measures, gini
from grokadd.grokking.report import measures_table
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.one_query import OneQueryEngine
from grokadd.runs.plan import plan_from_config, resolve
from grokadd.runs.report import follows_nanda
from grokadd.runs.start import new_model
from grokadd.tasks.modular import Modular
from grokadd.tasks.problem_file import read_problems
from grokadd.tasks.settings import SPLITS

TINY = {"recipe": "modular", "modulus": 13, "width": 16, "steps": 40, "eval_every": 20}


@pytest.mark.parametrize("operation", ["add", "sub", "mul", "div"])
def test_the_splits_hold_every_pair_once_with_its_answer(operation):
    task = Modular(11, operation, 0.3)
    problems = np.concatenate([task.problems(split, "all", 5) for split in SPLITS])
    lowest = 1 if operation == "div" else 0
    assert sorted(problems.tolist()) == [[a, b] for a in range(11) for b in range(lowest, 11)]
    (a, b), c = problems.T, task.answers(problems)
    residual = {"add": a + b - c, "sub": c + b - a, "mul": a * b - c, "div": c * b - a}[operation]
    assert not (residual % 11).any()
    assert set(c) == set(range(11))


def test_the_recipe_is_that_of_nanda_et_al():
    plan = resolve({"recipe": "modular"})
    recipe, model = plan.settings, new_model(plan)
    assert (recipe.lr, recipe.weight_decay, plan.optimizer.beta2, plan.optimizer.clip) == (
        1e-3,
        1,
        0.98,
        0,
    )
    assert recipe.batch == len(plan.problems("train")["all"]) == int(0.3 * 113**2)
    assert plan.task.encode(np.array([[100, 20]])).tokens.tolist() == [[100, 20, 113, 7]]
    # Theirs, and a fourth position that only an answer's token reads.
    weights = 2 * 114 * 128 + 3 * 128 + 4 * 128**2 + 2 * 128 * 512 + 512 + 128
    assert sum(p.numel() for p in model.parameters()) == weights + 128
    assert model.layers[0].down.weight.std().item() == pytest.approx(128**-0.5, rel=0.02)
    assert resolve({"recipe": "modular", "modulus": 1000}).training.batch == 300_000
    config = {name: value for name, value in plan.to_config().items() if name != "kind"}
    assert plan_from_config(config, {"modulus": 10}).training.batch == 30

    row = {"step": 1, "train": {"accuracy": 1}, "test": {"accuracy": 0}}
    history = [row | {"gini": 0.5, "key_frequencies": [3]}]
    assert "Nanda" in measures_table(history, follows_nanda(plan))
    other = resolve({"recipe": "modular", "lr": 0.1})
    assert "Nanda" not in measures_table(history, follows_nanda(other))


def _gradients(loss, model):
    return [loss.detach().double(), *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.mark.parametrize(
    ("modulus", "heads", "ffn", "threads"), [(41, 4, 24, 2), (300, 1, 24, 1), (53, 2, 64, 2)]
)
def test_the_fast_step_equals_stock_layers(modulus, heads, ffn, threads):
    plan = resolve(TINY | {"modulus": modulus, "heads": heads, "ffn": ffn})
    model = new_model(plan)
    for parameter in model.parameters():
        parameter.data += (
            torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)) / 4
        )
    batch = plan.task.encode(plan.problems("train")["all"][:500])
    stock, tokens = StockModular(model), torch.from_numpy(batch.tokens).long()
    expected = _gradients(stock.summed_loss(tokens), stock)
    with open_engine(model, threads) as fast:
        assert isinstance(fast, OneQueryEngine)
        for engine in (fast, TorchEngine(model)):
            found = _gradients(engine.summed_loss(engine.batches([batch])[0], seed=0), model)
            for mine, theirs in zip(found, expected, strict=True):
                assert (mine - theirs).norm() <= 2e-5 * theirs.norm()
        every_token = batch.scoring(answer_only=False)
        for sequences in (batch, every_token):
            assert np.allclose(fast.logits(sequences), engine.logits(sequences), atol=1e-4)


@pytest.mark.parametrize(("margin", "target"), [(30.0, 0), (200.0, 1)])
def test_a_loss_that_float32_would_round_keeps_its_value_and_gradient(margin, target):
    plan = resolve(TINY)
    model, batch = new_model(plan), plan.task.encode(np.array([[0, target]]))
    model.head.weight.data[:, 0] = torch.eye(14)[0]
    model.layers[0].down.bias.data[0] = margin
    logits = model(torch.from_numpy(batch.tokens[:, :3]).long())[:, -1]
    loss = functional.cross_entropy(logits.double(), torch.tensor([target]))
    assert 0 < loss < 1e-9 or loss > 150
    with open_engine(model, 1) as fast:
        expected = _gradients(loss, model)
        for engine in (fast, TorchEngine(model)):
            found = _gradients(engine.summed_loss(engine.batches([batch])[0], seed=0), model)
            for mine, theirs in zip(found, expected, strict=True):
                assert (mine - theirs).double().norm() <= 0.02 * theirs.double().norm()


def _waves(task, frequencies):
    """An embedding that has these frequencies in the order of the task's cycle."""
    angles = 2 * np.pi * np.outer(np.arange(len(task.cycle)), frequencies) / len(task.cycle)
    embedding = np.zeros((task.modulus, 2 * len(frequencies)))
    embedding[task.cycle] = np.hstack([np.cos(angles), np.sin(angles)])
    return embedding


@pytest.mark.parametrize("operation", ["add", "sub", "mul", "div"])
def test_restricted_and_excluded_loss_equal_a_regression_on_the_waves(operation):
    task, rng = Modular(17, operation, 0.4), np.random.default_rng(0)
    table, embedding = rng.standard_normal((17, 17, 18)), _waves(task, [2, 5])
    trained = task.problems("train", "all", 0)
    found = fourier_measures(lambda rows: table[*rows.T], task, embedding, trained)
    assert found["key_frequencies"] == [2, 5]
    assert found["gini"] == pytest.approx(0.75)

    def loss(logits, rows):
        return functional.cross_entropy(*map(torch.tensor, (logits, task.answers(rows)))).item()

    pairs = np.array([[a, b] for a in task.cycle for b in task.cycle])
    logits, waves = table[*pairs.T, :17], embedding[task.answers(pairs)]
    fit = np.linalg.lstsq(waves, logits)[0]
    assert found["restricted_loss"] == pytest.approx(loss(waves @ fit + logits.mean(0), pairs))
    rows = trained[trained.min(axis=1) >= task.cycle.min()]
    rest = table[*rows.T, :17] - embedding[task.answers(rows)] @ fit
    assert found["excluded_loss"] == pytest.approx(loss(rest, rows))


def test_the_measures_tell_a_circuit_from_a_memory_even_on_a_sample_of_the_pairs():
    task = Modular(131, "add", 0.1)
    embedding, trained = _waves(task, [7, 20, 33, 50]), task.problems("train", "all", 0)
    known = np.zeros((131, 131, 1))
    known[*trained.T] = 20

    def circuit(rows):
        return 10 * embedding[task.answers(rows)] @ embedding.T

    def memory(rows):
        return known[*rows.T] * np.eye(131)[task.answers(rows)]

    real, impostor = (fourier_measures(f, task, embedding, trained) for f in (circuit, memory))
    assert real["restricted_loss"] < 0.01 < 4.5 < impostor["restricted_loss"]
    assert impostor["excluded_loss"] < 0.01 < 4.5 < real["excluded_loss"]
    noise = np.random.default_rng(0).standard_normal((131, 128))
    assert fourier_measures(memory, task, noise, trained)["key_frequencies"] == []
    assert gini(np.ones(5)) == 0
    assert fourier_measures(memory, Modular(12, "mul"), noise, trained) == {}


@pytest.mark.slow
def test_a_run_resumes_exactly_and_reports_its_measures(tmp_path, no_figures):
    whole = ga.train(tmp_path / "whole", **TINY, **HERE)
    interrupt(tmp_path / "cut", **TINY)
    assert ga.train(tmp_path / "cut", **TINY, **HERE).history == whole.history
    first, last = whole.history
    assert last["train"]["loss"] < first["train"]["loss"]
    weights = torch.cat([p.flatten() for p in whole.model.parameters()])
    assert last["weight_norm"] == pytest.approx(weights.norm().item())
    report = (whole.folder / "report.md").read_text()
    assert f"{last['gini']:.2f}" in report
    assert "50 of the 169 pairs" in report


@pytest.mark.parametrize(
    "settings",
    [{"modulus": 2, "pair_fraction": 0.5}, {"modulus": 12, "operation": "mul", "recipe": "fast"}],
)
def test_moduli_without_a_helix_or_a_cycle_still_get_a_report(settings, tmp_path, no_figures):
    run = ga.train(tmp_path, **TINY | {"steps": 2} | settings, **HERE)
    assert (run.result["status"], run.result["helix"]) == ("finished", None)
    assert "progress.png" in (tmp_path / "report.md").read_text()


def test_a_stored_run_answers_and_resumes(tmp_path, capsys, no_report):
    folder = shutil.copytree(FIXTURES / "tasks/modular", tmp_path / "run")
    run = ga.load_run(folder)  # of division mod 7
    rows = [f"{a},{b},{a * pow(int(b), -1, 7) % 7}" for a, b in run.problems("train")]
    (tmp_path / "asked.csv").write_text("\n".join(["a,b,answer", *rows]))
    assert call("grokadd.ask", folder, "6 ÷ 3", "--file", tmp_path / "asked.csv") == 0
    assert f"{len(rows)} of {len(rows)} match" in capsys.readouterr().err
    for problem in ("6/0", "7/1", "6+3", "6/3=9"):
        assert call("grokadd.ask", folder, problem) == 2
    assert call("grokadd.helix", folder) == 2
    assert "no helix" in capsys.readouterr().err

    (folder / "result.json").unlink()
    resumed = ga.train(folder, config=folder / "config.json", **HERE)
    assert resumed.history[-1]["loss"] == pytest.approx(run.history[-1]["loss"], rel=0.02)


def test_a_date_beside_a_problem_is_no_division(tmp_path):
    for text in ("day,problem\n3/4,1+2\n", "day,a,b\n3/4,1,2\n"):
        (tmp_path / "asked.csv").write_text(text)
        assert list(read_problems(tmp_path / "asked.csv").values()) == ["1+2"]


def test_helix_tests_the_periods_of_the_key_frequencies(tmp_path, capsys, monkeypatch, no_report):
    ga.train(tmp_path, **TINY | {"modulus": 97, "steps": 1}, **HERE)
    planted = _waves(Modular(97), [14]) + np.random.default_rng(0).normal(0, 0.1, (97, 2))
    monkeypatch.setattr(ga.Run, "embeddings", lambda run: planted)
    assert call("grokadd.helix", tmp_path, "--json") == 0
    (test,) = json.loads(capsys.readouterr().out)["periodicity"]
    assert (test["period"], test["verdict"]) == (pytest.approx(97 / 14), "circle")
    assert call("grokadd.helix", tmp_path, "--patch") == 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"modulus": 100, "operation": "div"}, "prime.*try 97"),
        ({"operation": "div"}, "prime modulus"),
        ({"modulus": 1001}, "1,000"),
        ({"modulus": 7, "curriculum": "free"}, "no cells"),
        ({"modulus": 7, "digits": 5}, "one token"),
        ({"modulus": 7, "pair_fraction": 1}, "split empty"),
        ({"pair_fraction": 0.5}, "no modulus"),
        ({"recipe": "modular", "modulus": 997, "layers": 2}, "16,384"),
    ],
)
def test_impossible_settings_are_refused(settings, words, tmp_path):
    refused(tmp_path, words, **settings)


@pytest.mark.parametrize("lead", [-30.0, 0.0, 5.0, 40.0])
def test_a_loss_of_any_size_is_as_precise_as_in_float64(lead):
    logits, targets = (
        np.random.default_rng(0).standard_normal((50, 9), np.float32),
        np.arange(50) % 9,
    )
    logits[np.arange(50), targets] += lead
    odds = np.exp(logits.astype(float) - logits[np.arange(50), targets][:, None])
    expected = np.log1p(np.where(np.eye(9, dtype=bool)[targets], 0, odds).sum(axis=1)).mean()
    assert cross_entropy(logits, targets) == pytest.approx(expected, rel=1e-5, abs=0)
