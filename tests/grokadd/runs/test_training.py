import csv
import json
import resource
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from support import as_flags, call, finish, run, start, strict_json, wait_until

import grokadd as ga
from grokadd.runs import recipes, trainer
from grokadd.runs import training as loop
from grokadd.runs.folder import latest_checkpoint, save_checkpoint
from grokadd.tasks.addition import ThreeDigits

COMMAND = "grokadd.run"
# Dropout, Muon and a frozen phase: everything that a resumed run must restore.
TINY = {
    "recipe": "study", "width": 16, "layers": 1, "batch": 32, "steps": 600, "eval_every": 75,
    "dropout": 0.1, "curriculum": "frozen", "device": "cpu", "threads": 1,
}  # fmt: skip
TORCHRUN = [
    "--nnodes", 1, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0",
    "--local-addr", "127.0.0.1",
]  # fmt: skip


class Enough(Exception):
    pass


def train_until(folder, step, **settings):
    def stop(row):
        if row["step"] >= step:
            raise Enough

    with pytest.raises(Enough):
        ga.train(folder, on_eval=stop, **(TINY | settings))
    return ga.load_run(folder)


def saved_step(folder):
    return max((int(path.stem[5:]) for path in folder.glob("checkpoints/step-*")), default=0)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    rows = []
    finished = ga.train(tmp_path_factory.mktemp("unbroken"), on_eval=rows.append, **TINY)
    assert rows == finished.history
    return finished


def assert_same(found, expected):
    torch.testing.assert_close(
        found.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )
    for mine, theirs in zip(found.history, expected.history, strict=True):
        # Under `quick_ending` the test cells have other sizes, and so other weights.
        mine, theirs = (
            row | {split: row[split]["cells"] for split in ("test", "unmirrored")}
            for row in (mine, theirs)
        )
        assert mine == theirs
    assert found.result["helix"] == expected.result["helix"]


@pytest.mark.slow
def test_folder_keeps_the_contract(unbroken):
    result = strict_json(unbroken.folder / "result.json")
    assert (result["format"], result["recipe"], result["steps"]) == (1, "study", 600)
    assert result["parameters"] == sum(weight.numel() for weight in unbroken.model.parameters())
    assert result["test"]["cells"]["1d+1d"]["total"] == 10
    assert sum(cell["total"] for cell in result["test"]["cells"].values()) == 100_000
    assert result["helix"]["r2"] == pytest.approx(ga.fit_helix(unbroken.embeddings()).r2)
    assert [row["step"] for row in unbroken.history] == list(range(75, 601, 75))
    assert unbroken.history[-1]["loss"] < 0.8 * unbroken.history[0]["loss"]
    report = (unbroken.folder / "report.md").read_text()
    for name in ("accuracy.png", "helix.png"):
        assert name in report
        assert (unbroken.folder / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_scores_are_those_of_the_models_own_answers(unbroken):
    pairs = unbroken.problems("test")[:1000]  # 1d+1d, 1d+2d and 1d+3d
    replies = unbroken.answer([f"{a}+{b}" for a, b in pairs])
    right = sum(reply == total for reply, total in zip(replies, pairs.sum(1), strict=True))
    cells = unbroken.result["test"]["cells"]
    assert right == sum(cells[cell]["correct"] for cell in ("1d+1d", "1d+2d", "1d+3d")) > 0


@pytest.mark.slow
def test_wrong_answers_are_listed_and_carries_add_up(unbroken):
    test = unbroken.result["test"]
    with (unbroken.folder / "wrong.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == test["total"] - test["correct"]
    some = rows[::997]
    assert [int(row["answer"]) for row in some] == [int(r["a"]) + int(r["b"]) for r in some]
    replies = unbroken.answer([f"{row['a']}+{row['b']}" for row in some])
    assert [int(row["reply"]) if row["reply"] else None for row in some] == replies
    for key in ("correct", "total"):
        assert sum(count[key] for count in test["carries"].values()) == test[key]


@pytest.mark.slow
def test_tensorboard_has_each_evaluation_once_after_a_resume(unbroken, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_until(tmp_path, 75, tensorboard=True)
    train_until(tmp_path, 150, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [75, 150]
    expected = [row["loss"] for row in unbroken.history[:2]]
    assert [event.value for event in events] == pytest.approx(expected)


@pytest.mark.slow
def test_activations(unbroken):
    streams = unbroken.activations(["123+45", "1+2"])
    assert streams.shape == (1, 2, 6, 16)
    assert np.isnan(streams[0, 1, 5]).all()
    with torch.no_grad():
        logits = unbroken.model(torch.tensor([[103, 12, 3, 100, 45, 101]]))
        torch.testing.assert_close(unbroken.model.head(torch.tensor(streams[-1, :1])), logits)


@pytest.mark.slow
def test_ask(unbroken, tmp_path, capsys):
    expected = unbroken.answer(["123+45", "7+800"])
    (path := tmp_path / "problems.txt").write_text(f"# mine\n\n7 + 800 = {expected[1]}\r\n")
    assert call("grokadd.ask", unbroken.folder, "123+45", "--file", path) == 0
    printed = capsys.readouterr()
    assert printed.out.split() == list(map(str, expected))
    assert "1 of 1" in printed.err


@pytest.mark.slow
def test_a_frozen_embedding_stays_bit_identical_and_a_free_one_moves(unbroken, tmp_path):
    assert (unbroken.embeddings(300) == unbroken.embeddings()).all()
    assert (unbroken.embeddings(225) != unbroken.embeddings(300)).any()
    free = train_until(tmp_path, 375, curriculum="free")
    assert (free.embeddings(300) == unbroken.embeddings(300)).all()
    assert (free.embeddings(375) != free.embeddings(300)).any()


def test_each_phase_trains_on_its_cells_of_the_training_split(tmp_path, monkeypatch):
    seen, encode, train_block = [], ThreeDigits.encode, trainer.Trainer.train_block

    def spied_block(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(ThreeDigits, "encode", lambda *a: (seen.append(a[1]), encode(*a))[1])
            return train_block(*arguments)

    monkeypatch.setattr(trainer.Trainer, "train_block", spied_block)
    trained = train_until(tmp_path, 40, recipe="fast", steps=40).problems("train") @ [1000, 1]
    ids = np.concatenate(seen) @ [1000, 1]
    lengths = [
        {(len(str(i // 1000)), len(str(i % 1000))) for i in half.flat} for half in np.split(ids, 2)
    ]
    assert np.isin(ids, trained).all()
    assert lengths[0] == {(1, 3), (3, 1), (2, 3), (3, 2)}
    assert lengths[1] > lengths[0] | {(3, 3)}


@pytest.mark.slow
def test_signals_a_second_process_and_a_full_disk(unbroken, tmp_path, capsys, quick_ending):
    flags = as_flags(TINY | {"out": tmp_path})
    for number, code in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
        step, process = saved_step(tmp_path), start(COMMAND, *flags)
        wait_until(lambda step=step: saved_step(tmp_path) > step, process)
        if number == signal.SIGKILL:
            process.send_signal(signal.SIGSTOP)
            assert call(COMMAND, *flags) == 2
            assert "another process" in capsys.readouterr().err
        process.send_signal(number)
        stopped = finish(process)
        assert stopped.returncode == code
        assert "Traceback" not in stopped.stderr
    step = saved_step(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # fails in the middle of a write
    try:
        code = call(COMMAND, *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1
    assert "same command" in capsys.readouterr().err
    assert latest_checkpoint(tmp_path).progress.step == step
    assert call(COMMAND, *flags) == 0
    assert_same(ga.load_run(tmp_path), unbroken)


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_across_the_phase_change(
    unbroken, tmp_path, caplog, quick_ending
):
    train_until(tmp_path, 300)
    newest = tmp_path / "checkpoints/step-000000300.safetensors"
    content = bytearray(newest.read_bytes())
    content[-100] ^= 1
    newest.write_bytes(content)
    caplog.set_level("INFO", "grokadd")
    assert_same(ga.train(tmp_path, **TINY), unbroken)
    assert "damaged; using the one before" in caplog.text
    assert "from step 225" in caplog.text


@pytest.mark.slow
def test_checkpoints_come_by_the_clock_too(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    train_until(tmp_path, 75)
    assert sorted(path.stem[-2:] for path in tmp_path.glob("checkpoints/*")) == ["70", "75"]


@pytest.mark.slow
def test_stored_settings_win_over_a_changed_recipe(unbroken, tmp_path, monkeypatch):
    train_until(tmp_path / "old", 75)
    monkeypatch.setitem(recipes.RECIPES, "study", recipes.STUDY | {"lr": 1.0, "momentum": 0.1})
    assert train_until(tmp_path / "old", 150).history == unbroken.history[:2]

    def stop(row):
        assert row == unbroken.history[0]
        raise Enough

    with pytest.raises(Enough):
        ga.train(
            tmp_path / "new",
            config=unbroken.folder / "config.json",
            on_eval=stop,
            device="cpu",
            threads=1,
        )


@pytest.mark.slow
def test_other_settings_are_refused_and_a_finished_folder_only_reports(unbroken, tmp_path, caplog):
    folder = shutil.copytree(unbroken.folder, tmp_path / "copy")
    with pytest.raises(ValueError, match="steps is 600 there, not 700"):
        ga.train(folder, **TINY | {"steps": 700})
    (folder / "report.md").unlink()
    assert ga.train(folder, **TINY | {"threads": 2}).result == unbroken.result
    assert "reusing the finished run" in caplog.text
    assert (folder / "report.md").read_text() == (unbroken.folder / "report.md").read_text()


def test_divergence_is_recorded_and_the_callers_state_is_kept(tmp_path):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        denormal = (torch.tensor(1e-30) * 1e-10).item()
        return torch.get_rng_state().tolist(), torch.get_num_threads(), handlers, denormal

    before = state()
    diverged = ga.train(tmp_path, **TINY | {"lr": 1e9})
    assert state() == before
    assert strict_json(tmp_path / "result.json")["status"] == "diverged"
    assert diverged.result["test"] is None
    assert "diverged" in (tmp_path / "report.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("every", "evaluated", "released"),
    [(None, [1, 2, 3, 4], False), (None, [1, 2, 3, 4], True), (3, [3, 4], False)],
)
def test_paper_recipe_stops_early_on_validation_loss_whenever_it_evaluates(
    every, evaluated, released, tmp_path, monkeypatch, device, quick_ending
):
    def stop(row):
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "STOP_EPOCHS", 2)
    settings = {"width": 16, "layers": 1, "cells": ["1d+1d"], "lr": 1e-9, "batch": 80}
    settings |= {"recipe": "paper", "device": device} | ({"eval_every": every} if every else {})
    with pytest.raises(KeyboardInterrupt):
        ga.train(tmp_path, on_eval=stop, **settings)
    if released:  # its checkpoints had these losses in the history alone
        (checkpoint := latest_checkpoint(tmp_path)).progress.epoch_losses = []
        save_checkpoint(tmp_path, checkpoint)
    stopped = ga.train(tmp_path, **settings)
    assert (stopped.result["status"], stopped.result["steps"]) == ("stopped early", 4)
    assert [row["step"] for row in stopped.history] == evaluated
    assert json.loads((tmp_path / "config.json").read_text())["steps"] == 1000


@pytest.mark.slow
def test_two_ranks_match_one_process_through_a_frozen_phase_and_a_resume(tmp_path, quick_ending):
    # An odd batch gives the ranks unequal parts. A low rate keeps rounding from growing.
    settings = TINY | {"batch": 33, "steps": 200, "eval_every": 25, "lr": 0.001}
    alone = ga.train(tmp_path / "alone", **settings)
    launch = [*TORCHRUN, "--nproc-per-node", 2, "-m", COMMAND]
    flags, folder = as_flags(settings), tmp_path / "pair"
    loopback = {"env": {"GLOO_SOCKET_IFNAME": "lo"}}
    process = start("torch.distributed.run", *launch, *flags, "--out", folder, **loopback)
    wait_until(lambda: saved_step(folder) > 0, process)
    process.terminate()
    assert finish(process).returncode != 0
    assert saved_step(folder) < 200
    done = run("torch.distributed.run", *launch, *flags, "--out", folder, **loopback)
    pair = ga.load_run(folder)
    assert "resuming" in done.stderr
    assert done.stdout.count("Report:") == 1
    assert pair.result["ranks"] == 2
    assert (pair.embeddings(100) == pair.embeddings()).all()
    losses = [[row["loss"] for row in each.history] for each in (pair, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    for name in ("embedding.weight", "layers.0.up.weight", "head.weight"):
        weights = (each.model.get_parameter(name) for each in (pair, alone))
        torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_rank_ends_when_torchrun_is_killed(tmp_path):
    (script := tmp_path / "rank.py").write_text(
        "import os, time\n"
        "from grokadd.training.ranks import join_ranks\n"
        "with join_ranks('cpu'):\n"
        "    print(os.getpid(), flush=True)\n"
        "    time.sleep(100)\n"
    )
    with start("torch.distributed.run", *TORCHRUN, "--nproc-per-node", 1, script) as launcher:
        rank = int(launcher.stdout.readline())
        launcher.kill()
        killed_at = time.monotonic()
        launcher.stdout.read()  # the rank holds the pipe open for as long as it lives
    assert time.monotonic() - killed_at < 50, f"rank {rank} lived on"
