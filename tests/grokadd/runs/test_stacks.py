"""The GPU's way to train, run on the CPU: stacks, replayed steps, and many seeds."""

import json

import pytest
import torch
from support import call
from torch.fx.experimental.proxy_tensor import make_fx

import grokadd as ga
from grokadd.comparisons import run_set
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.paper import running
from grokadd.paper.design import design_for
from grokadd.runs.plan import resolve
from grokadd.runs.start import new_model
from grokadd.runs.trainer import Lockstep, Trainer
from grokadd.runs.training import Options, stacks_of, train_runs
from grokadd.training.ranks import Ranks
from grokadd.training.stack import Stack, capture_cuda_graph
from smoothrate._runkit.jobs import Resources

TINY = {
    "width": 16,
    "layers": 1,
    "batch": 32,
    "steps": 12,
    "eval_every": 12,
    "cells": ("2d+2d", "1d+3d"),
}
RECIPES = {
    "muon": {"recipe": "fast"},
    "frozen": {"recipe": "study", "dropout": 0.2, "curriculum": "frozen", "layers": 2},
    "adamw": {"recipe": "paper", "lr": 1e-3},
}


def new_trainer(device="cpu", **settings):
    plan = resolve(TINY | settings)
    return Trainer(plan, TorchEngine(new_model(plan).to(device)), Ranks(torch.device(device)))


def new_stack(trainers, capture=None):
    models, optimizers = [t.model for t in trainers], [t.optimizer for t in trainers]
    return Stack(models, optimizers, trainers[0].input_shape, capture)


def weights(model):
    # A key's bias has no gradient but rounding noise, which Adam scales up.
    named = model.named_parameters()
    return torch.cat([p.detach().cpu().flatten() for name, p in named if "qkv.bias" not in name])


def assert_same_training(found, expected, plan, tolerance=0.01):
    moved = weights(expected) - weights(new_model(plan))
    assert (weights(found) - weights(expected)).norm() < tolerance * moved.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_members_of_a_stack_match_single_runs_beside_one_that_diverges(name, device):
    own = [{"seed": 1}, {"seed": 2, "lr": 0.003, "phase_share": 0.25}, {"seed": 3}]
    *members, broken = trainers = [new_trainer(device, **RECIPES[name] | each) for each in own]
    broken.model.head.bias.data[0] = torch.nan
    lockstep = Lockstep(trainers, capture_cuda_graph if device == "cuda" else None)
    losses = torch.zeros(3)
    while broken.progress.step < TINY["steps"]:
        losses += lockstep.train_block(trainers).cpu()
    assert losses.isnan().tolist() == [False, False, True]
    tolerance = 1e-4 if device == "cpu" else 0.02  # bfloat16
    for member, loss in zip(members, losses, strict=False):
        with open_engine(new_model(member.plan), 1) as engine:
            alone, expected = Trainer(member.plan, engine, Ranks(torch.device("cpu"))), 0.0
            while alone.progress.step < TINY["steps"]:
                expected += alone.train_block().item()
        assert loss.item() == pytest.approx(expected, rel=tolerance)
        assert_same_training(member.model, alone.model, member.plan, max(0.01, 25 * tolerance))
        assert member.optimizer.tensors().keys() == alone.optimizer.tensors().keys()


@pytest.mark.slow
def test_the_whole_step_traces_as_one_graph_which_serves_every_later_step():
    traces = []

    def trace(step):  # like a CUDA graph, it fixes every shape and number, and refuses .item()
        traces.append(make_fx(lambda: step())())
        return traces[-1]

    settings = {"recipe": "study", "dropout": 0.2, "batch": 1, "cells": ("2d+2d",)}
    replayed, eager = new_trainer(**settings), new_trainer(**settings)
    stacks, lengths = {replayed: new_stack([replayed], trace), eager: new_stack([eager])}, set()
    for trainer, stack in stacks.items():
        for limit in (3, *[1] * 9):
            steps = trainer.next_steps(limit)
            lengths.add(steps[0].batch.tokens.shape[1])
            stack.take(steps)
            trainer.progress.step += limit
    assert len(lengths) > 1 and len(traces) == 1
    assert stacks[replayed].replays and not stacks[eager].replays
    assert torch.equal(weights(replayed.model), weights(eager.model))


@pytest.mark.parametrize("fault", ["stale inputs", "no capture"])
def test_a_faulty_replay_is_noticed_and_leaves_no_trace(fault, caplog):
    def capture(step):
        step()
        if fault == "no capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        first = [values[:1] for values in stack.send([steps])]
        return lambda: stack.run(first, step)  # as if they had been recorded as constants

    trainer, eager = new_trainer(), new_trainer()
    stack, steps = new_stack([trainer], capture), trainer.next_steps(1)
    assert stack.take(steps) == new_stack([eager]).take(steps)
    assert not stack.replays and "without a CUDA graph" in caplog.text
    assert torch.equal(weights(trainer.model), weights(eager.model))


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_gpu_replays_its_step_without_synchronising(name):
    trainer = new_trainer("cuda", **RECIPES[name])
    trainer.train_block(3)
    stack = trainer.stepper
    assert stack.replays
    inputs = stack.send([trainer.next_steps()])
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack.run(inputs, stack.step)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_only_runs_of_one_shape_and_recipe_share_a_stack():
    own = [{}, {"seed": 1, "lr": 0.1, "steps": 5}, {"layers": 2}, {"weight_decay": 1.0}, {}, {}]
    runs = {index: resolve(TINY | each) for index, each in enumerate(own)}
    assert [list(stack) for stack in stacks_of(runs)] == [[0, 1, 4, 5], [2], [3]]
    assert [list(stack) for stack in stacks_of(runs, cards=2)] == [[0, 1, 4], [5], [2], [3]]


@pytest.mark.slow
def test_stacked_and_single_runs_resume_each_other(tmp_path, quick_ending, monkeypatch):
    settings = TINY | {"recipe": "study", "dropout": 0.2, "eval_every": 6, "keep_every": 4}
    runs = {tmp_path / str(seed): resolve(settings | {"seed": seed}) for seed in range(4)}
    (ahead, *_, behind), train_block, sizes = runs, Lockstep.train_block, []

    def stop(row):
        raise KeyboardInterrupt

    def small_gpu(lockstep, trainers, limit):
        sizes.append(len(trainers))
        if len(trainers) > 2:
            raise torch.OutOfMemoryError
        if trainers[-1].plan == runs[behind] and trainers[-1].progress.step > 6:
            raise KeyboardInterrupt
        return train_block(lockstep, trainers, limit)

    with pytest.raises(KeyboardInterrupt):
        ga.train(ahead, on_eval=stop, device="cpu", **settings)
    monkeypatch.setattr(Lockstep, "train_block", small_gpu)
    with pytest.raises(KeyboardInterrupt):
        train_runs(runs, "cpu", Options())
    assert sizes[:2] == [4, 2] and 1 in sizes  # cut in two; and one member ends first
    assert (ahead / "result.json").exists() and not (behind / "result.json").exists()
    ga.train(behind, device="cpu", seed=3, **settings)
    for folder, seed in ((ahead, 0), (behind, 3)):
        run = ga.load_run(folder)
        alone = ga.train(tmp_path / f"alone-{seed}", device="cpu", seed=seed, **settings)
        assert_same_training(run.model, alone.model, runs[folder])
        assert run.kept_steps == alone.kept_steps == [0, 4, 8, 12]
        losses = [row["loss"] for row in alone.history]
        assert [row["loss"] for row in run.history] == pytest.approx(losses, rel=1e-4)


FLAGS = ["--width", 16, "--layers", 1, "--steps", 4, "--eval-every", 4, "--threads", 1]


@pytest.mark.slow
def test_seeds_leave_an_ordinary_folder_each(tmp_path, quick_ending, device, capsys):
    code = call("grokadd.run", *FLAGS, "--device", device, "--out", tmp_path, "--seeds", 5, 7)
    assert code == 0 and capsys.readouterr().out.count("| finished") == 2
    for seed in (5, 7):
        assert json.loads((tmp_path / f"seed-{seed}/config.json").read_text())["seed"] == seed
    first, second = (ga.load_run(tmp_path / f"seed-{seed}") for seed in (5, 7))
    assert first.history[0]["loss"] != second.history[0]["loss"]
    changed = call("grokadd.run", *FLAGS, "--out", tmp_path, "--seeds", 8, 7, "--lr", 0.5)
    assert changed == 2 and not (tmp_path / "seed-8").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [((1, 1), "twice"), ((), "0 seeds"), ((-1,), "a seed"), ((1, "--seed", 2), "both")],
)
def test_bad_seeds_are_refused(flags, cause, tmp_path, capsys):
    code = call("grokadd.run", "--out", tmp_path / "runs", "--seeds", *flags)
    assert code == 2 and cause in capsys.readouterr().err and not (tmp_path / "runs").exists()


@pytest.mark.parametrize("flags", [(), ("--seeds", 1)])
def test_running_out_of_gpu_memory_is_one_line(flags, tmp_path, monkeypatch):
    def exhausted(trainer, limit=0):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")

    monkeypatch.setattr(Trainer, "train_block", exhausted)
    message = call("grokadd.run", *FLAGS, "--out", tmp_path, *flags)
    assert "the GPU ran out of memory" in message and "\n" not in message


def test_a_study_on_a_gpu_has_a_job_for_each_stack(tmp_path, monkeypatch):
    design = design_for(tmp_path, "tokens", {"repeats": 3})
    resources, options = Resources(device="cpu", workers=1), Options(graphs=False)
    on_cpu, on_gpu = (running.StudyFolder(design, resources, options) for _ in range(2))
    for study in (on_cpu, on_gpu):
        study.checked_config()
    on_gpu.device = "cuda"
    trained = []
    assert on_gpu.job_count() == 1 and on_cpu.job_count() == len(on_cpu.prepare_jobs()) == 6
    monkeypatch.setattr(
        run_set, "train_runs", lambda *given, options: trained.append((*given, options))
    )
    (job,) = on_gpu.prepare_jobs()
    assert job.store(job.work("cuda"), 0.0) is None
    assert trained == [(on_cpu.pending(), "cuda", options)]
