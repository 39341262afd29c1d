"""A stored run is never relabelled, and damage to it is reported or repaired."""

import inspect
import json
import shutil

import pytest
import torch
from support import FIXTURES

import grokadd as ga
from grokadd.runs.folder import latest_checkpoint, load_tensors
from grokadd.runs.plan import plan_for, resolve
from grokadd.training.settings import MAX_BATCH, MAX_STEPS

SMALL = {"width": 16, "layers": 1, "batch": 16, "steps": 20, "eval_every": 10, "cells": ["1d+1d"]}
HERE = {"device": "cpu", "threads": 1}
RELEASED = FIXTURES / "format-1/addition"

pytestmark = pytest.mark.usefixtures("quick_ending")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path


@pytest.fixture
def run(tmp_path):
    return ga.train(tmp_path / "run", **SMALL, **HERE)


@pytest.mark.slow
@pytest.mark.parametrize("finished", [True, False])
def test_an_edited_config_is_refused(run, finished):
    if not finished:
        (run.folder / "result.json").unlink()
    recipe = run.plan.to_config()["recipe_values"] | {"momentum": 0.5}
    for changes in ({"seed": 1}, {"operation": "sub"}, {"lr": 0.5}, {"recipe_values": recipe}):
        config = edit_config(run.folder, **run.plan.to_config() | changes)
        with pytest.raises(ga.InputError, match="no longer matches"):
            ga.load_run(run.folder)
        with pytest.raises(ga.InputError, match="no longer matches"):
            ga.train(run.folder, config=config, **HERE)
    edit_config(run.folder, **run.plan.to_config())
    assert ga.load_run(run.folder).history == run.history


def test_an_early_result_is_held_to_what_it_does_record(tmp_path):
    edit_config(folder := shutil.copytree(RELEASED, tmp_path / "run"), steps=200)
    with pytest.raises(ga.InputError, match="steps was 120, and is 200"):
        ga.load_run(folder)


@pytest.mark.slow
def test_a_damaged_history_is_reported_and_a_rerun_restores_it(run, caplog):
    whole = (path := run.folder / "metrics.jsonl").read_text()
    for damaged in ("", whole.splitlines()[0], whole[:-9], "[]\n", '{"step": 10}\n{"step": 20}'):
        path.write_text(damaged)
        with pytest.raises(ga.InputError, match=r"metrics\.jsonl is missing or damaged"):
            ga.load_run(run.folder)
    assert ga.train(run.folder, **SMALL, **HERE).history == run.history
    assert "metrics.jsonl is damaged; restored" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "embeddings.safetensors"])
def test_truncated_tensors_come_from_the_last_checkpoint_and_no_other(run, name, caplog):
    whole = load_tensors(path := run.folder / name)[0]
    path.write_bytes(b"cut")
    opened = ga.load_run(run.folder)
    torch.testing.assert_close(opened.model.state_dict(), run.model.state_dict(), rtol=0, atol=0)
    assert (f"{name} is damaged" in caplog.text, path.read_bytes()) == (True, b"cut")
    ga.train(run.folder, **SMALL, **HERE)
    torch.testing.assert_close(load_tensors(path)[0], whole, rtol=0, atol=0)
    path.write_bytes(b"cut")
    max((run.folder / "checkpoints").iterdir()).unlink()
    with pytest.raises(ga.InputError, match=name):
        ga.load_run(run.folder)


@pytest.mark.slow
def test_a_checkpoint_does_not_grow_and_outlives_a_damaged_page_of_evaluations(tmp_path):
    def watch(row):
        sizes[row["step"]] = max((tmp_path / "checkpoints").iterdir()).stat().st_size
        assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == row["step"]
        if row["step"] == 22:
            raise KeyboardInterrupt

    sizes, settings = {}, {"recipe": "modular-fast", "modulus": 7, "width": 8, "eval_every": 1}
    with pytest.raises(KeyboardInterrupt):
        ga.train(tmp_path, steps=23, on_eval=watch, **settings, **HERE)
    assert sizes[22] == pytest.approx(sizes[2], rel=0.01) and sizes[9] > 1.1 * sizes[2]
    whole = latest_checkpoint(tmp_path)
    assert [row["step"] for row in whole.progress.history] == list(range(1, 23))
    (tmp_path / "evaluations/0000a.safetensors").write_bytes(b"cut")
    (tmp_path / "evaluations/0001b.safetensors").unlink()
    (tmp_path / "metrics.jsonl").write_text('{"step": 1')
    run = ga.train(tmp_path, steps=23, on_eval=watch, **settings, **HERE)
    assert run.history[:22] == whole.progress.history
    torch.testing.assert_close(
        {step: run.snapshots[step] for step in whole.embeddings}, whole.embeddings, rtol=0, atol=0
    )


def test_a_stored_checkpoint_with_a_page_of_evaluations_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "paged-checkpoint", tmp_path / "run")
    stored = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert ga.load_run(folder).history == stored and len(stored) == 11
    run = ga.train(folder, config=folder / "config.json", **HERE)
    assert run.history[:-1] == stored and len(run.snapshots) == 12


def test_a_stored_checkpoint_keeps_the_epochs_that_its_early_stop_has_seen(tmp_path):
    folder = shutil.copytree(FIXTURES / "between-evaluations", tmp_path / "stored")
    run = ga.train(folder, config=folder / "config.json", **HERE)
    # It learns nothing, so it stops after 100 epochs of two steps, of which 35 were stored.
    assert [row["step"] for row in run.history] == [70, 140, 200]


def test_an_optimizer_without_a_learning_rate_takes_its_own(tmp_path, caplog):
    assert ga.train(tmp_path / "a", optimizer="adamw", **SMALL, **HERE).settings.lr == 0.001
    assert "adamw trains at a learning rate of 0.001" in caplog.text
    assert resolve({"optimizer": "adamw", "lr": 0.3}).optimizer.lr == 0.3
    assert resolve({"recipe": "paper", "optimizer": "muon"}).optimizer.lr == 0.02
    assert resolve({"recipe": "paper", "optimizer": "adamw"}).optimizer.lr == 1e-4
    changed = plan_for(tmp_path / "b", {"optimizer": "adamw"}, RELEASED / "config.json")
    assert changed.optimizer.lr == 0.001


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["sub", "mul"])
def test_other_operations_are_learned(operation, tmp_path):
    settings = SMALL | {"steps": 250, "batch": 80, "eval_every": 250, "operation": operation}
    trained = ga.train(tmp_path, **settings, **HERE)
    a, b = trained.problems("train").T
    sign, truths = ("-", a - b) if operation == "sub" else ("*", a * b)
    assert trained.answer(f"{x}{sign}{y}" for x, y in zip(a, b, strict=True)) == truths.tolist()


@pytest.mark.slow
def test_a_width_of_1024_trains(tmp_path):
    def stop(row):
        raise StopIteration(row["loss"])

    settings = SMALL | {"width": 1024, "eval_every": 1, "optimizer": "adamw"}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration) as stopped:
        patch.setattr("grokadd.runs.evaluation.PROBES", 1)
        patch.setattr("grokadd.runs.training.save_checkpoint", lambda *_: None)
        ga.train(tmp_path, on_eval=stop, **settings, **HERE)
    assert 3 < stopped.value.value < 7  # about log(105)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"layers": 64}, {"batch": MAX_BATCH, "steps": 1}])
def test_the_most_layers_and_the_largest_batch_train(limit, tmp_path, monkeypatch):
    monkeypatch.setattr("grokadd.runs.training.score", lambda *_: (None, []))
    monkeypatch.setattr("grokadd.runs.evaluation.PROBES", 1)
    assert ga.train(tmp_path, **SMALL | {"steps": 2} | limit, **HERE).result["status"] == "finished"


@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        ({"width": 1024}, {"width": 1028}),
        ({"width": 1024, "layers": 4}, {"layers": 5}),
        ({"layers": 64}, {"layers": 65}),
        ({"batch": MAX_BATCH}, {"batch": MAX_BATCH + 1}),
        ({"steps": MAX_STEPS}, {"steps": MAX_STEPS + 1}),
        ({"steps": 10_000, "eval_every": 1}, {"steps": 10_001}),
    ],
)
def test_each_limit_is_where_the_docs_put_it(inside, outside):
    assert vars(resolve(inside).settings).items() >= inside.items()
    with pytest.raises(ga.InputError):
        resolve(inside | outside)


def test_encode_keeps_an_answer_and_activations_says_that_it_does_not(caplog):
    stored = ga.load_run(RELEASED)
    assert isinstance(stored, ga.Run)
    assert stored.encode(["123+45=168", "1+2", "1+2=4"]).tolist() == [
        [103, 12, 3, 100, 45, 101, 16, 8, 104],
        [103, 1, 100, 2, 101, 102, 102, 102, 102],
        [103, 1, 100, 2, 101, 4, 104, 102, 102],
    ]
    with pytest.raises(ga.InputError, match="20 positions"):
        stored.encode([f"1+2={10**17}"])
    plain = stored.activations(["23+45"])
    assert not caplog.text
    assert (stored.activations(["23+45=68"]) == plain).all()
    assert "run.trace" in caplog.text
    assert stored.operand_streams()[:, 23] == pytest.approx(plain[:, 0, 1], abs=1e-5)


def test_help_shows_the_settings():
    assert inspect.signature(ga.train).parameters["width"].default == 64
    assert "weight_decay: Decoupled weight decay" in ga.train.__doc__
