"""The GPU's way to train: stacks, replayed steps, and many seeds."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from support import call

import grokadd as ga
from benchmarks.stacks import MOST_LAUNCHES, operations_in_a_step
from grokadd.comparisons import run_set
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.model import FlatLayout
from grokadd.models.stacked.plain import PlainStack
from grokadd.models.transformer import Layer
from grokadd.paper import running
from grokadd.paper.design import design_for
from grokadd.runs.plan import resolve
from grokadd.runs.start import new_model
from grokadd.runs.trainer import Lockstep, Trainer
from grokadd.runs.training import Options, stacks_of, train_runs
from grokadd.training.ranks import Ranks
from grokadd.training.stack import Stack, capture_cuda_graph
from smoothrate._runkit.jobs import Resources

CPU = torch.device("cpu")
TINY = {
    "width": 16,
    "layers": 1,
    "batch": 32,
    "steps": 12,
    "eval_every": 12,
    "cells": ("2d+2d", "1d+3d"),
}
RECIPES = {
    "muon": {"recipe": "fast", "precision": "float32"},
    "frozen": {"recipe": "study", "curriculum": "frozen", "layers": 2, "precision": "float32"},
    "adamw": {"recipe": "paper", "lr": 1e-3, "dropout": 0.0},
}


def new_trainer(device="cpu", ranks=None, **settings):
    plan = resolve(TINY | settings)
    engine = TorchEngine(new_model(plan).to(device))
    return Trainer(plan, engine, ranks or Ranks(torch.device(device)))


def train_together(trainers, capture=None, limit=5):
    """Returns each one's summed losses, and the last stack."""
    lockstep, losses = Lockstep(trainers, capture), 0
    while trainers[0].progress.step < trainers[0].plan.steps:
        losses += lockstep.train_block(trainers, limit).cpu()
    return losses, [*lockstep.stacks.values()][-1]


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
    losses, _ = train_together(trainers, capture_cuda_graph if device == "cuda" else None)
    assert losses.isnan().tolist() == [False, False, True]
    for member, loss in zip(members, losses, strict=False):
        with open_engine(new_model(member.plan), 1) as engine:
            alone, expected = Trainer(member.plan, engine, Ranks(CPU)), 0.0
            while alone.progress.step < TINY["steps"]:
                expected += alone.train_block().item()
        assert loss.item() == pytest.approx(expected, rel=1e-4)
        assert_same_training(member.model, alone.model, member.plan)
        assert member.optimizer.tensors().keys() == alone.optimizer.tensors().keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "fast", "curriculum": "free"},
        {"recipe": "paper", "cells": ("1d+1d",), "batch": 170, "label_noise": 0.3},
        {"recipe": "study", "digits": 5, "cells": None},
    ],
    ids=["weighted", "across epochs", "drawn"],
)
def test_the_device_gathers_the_batches_that_a_cpu_trains_on(settings):
    def listed(pairs):
        return sorted(row[:, row[1] >= 0].tolist() for row in pairs)

    tables, seeds = {}, []
    for seed in (0, 1):
        trainer = new_trainer(**settings, seed=seed)
        length = trainer.input_shape[1]
        for trainer.progress.step in (0, 3, 6):
            block, steps = trainer.next_block(3, length, tables), trainer.next_steps(3)
            assert block.rates == [step.lr for step in steps]
            for rows, step in zip(block.rows, steps, strict=True):
                (expected,) = trainer.engine.batches([step.batch])
                assert listed(block.table[rows]) == listed(expected.transpose(0, 1))
            seeds += block.seeds
    assert len(set(seeds)) == len(seeds) >= 6  # for dropout: no two members or steps share one


@pytest.mark.parametrize(("recipe", "count"), [("paper", 1), ("fast", 2)])
def test_dropout_acts_where_the_plain_model_has_it(recipe, count, monkeypatch):
    settings = TINY | {"recipe": recipe, "dropout": 0.3, "layers": 2}
    models = [new_model(resolve(settings | {"seed": seed})) for seed in range(count)]
    flat = (layout := FlatLayout(models[0])).gather(models)
    flat += 0.2 * torch.randn(flat.shape, generator=(generator := torch.Generator()))
    tokens = torch.randint(105, (count, 40, 6), generator=generator)
    network = PlainStack(models[0].config, layout, tokens.shape, "float32", CPU)
    network.draw_masks(range(count))
    logits = network.logits(layout.views(flat := flat.detach().requires_grad_()), tokens)
    gradients = layout.views(torch.autograd.grad(logits[-1].square().sum(), flat)[0][-1])

    kept = [mask[-1] for mask in network.masks]
    assert torch.cat(kept).float().mean() == pytest.approx(0.7, abs=0.01)
    assert (kept[1] == kept[3]).float().mean() == pytest.approx(0.58, abs=0.03)
    monkeypatch.setattr(Layer, "_drop", lambda _, x: x * kept.pop(0).view_as(x) / 0.7)
    for layer in (model := models[-1]).layers:  # so that the pattern is formed
        layer.attn.hook_pattern.register_forward_hook(lambda *_: None)
    (expected := model(tokens[-1])).square().sum().backward()
    assert not kept
    torch.testing.assert_close(logits[-1], expected.flatten(0, 1), rtol=0, atol=1e-4)
    for name, parameter in model.named_parameters():
        assert (gradients[name] - parameter.grad).norm() < 1e-4 * parameter.grad.norm()


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_a_replayed_member_has_the_dropout_of_an_eager_run_alone(precision, tolerance):
    settings = {"recipe": "paper", "dropout": 0.5, "batch": 2, "steps": 4, "precision": precision}
    *_, member = trainers = [new_trainer("cuda", **settings, seed=seed) for seed in (0, 1)]
    losses, stack = train_together(trainers, capture_cuda_graph, limit=3)
    expected, eager = train_together([new_trainer("cuda", **settings, seed=1)], limit=1)
    assert stack.replays and not eager.replays
    assert losses[1].item() == pytest.approx(expected.item(), rel=tolerance)

    inputs = stack.send([member.next_block(2, member.input_shape[1], {})] * 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack.run(inputs, stack.eager)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.slow
@pytest.mark.gpu
def test_a_gpu_run_with_dropout_resumes_exactly(tmp_path, no_report):
    def stop(row):
        raise KeyboardInterrupt

    settings = {"recipe": "study", "modulus": 11, "dropout": 0.2, "precision": "float32"}
    settings |= {"width": 16, "layers": 1, "batch": 8, "steps": 6, "eval_every": 3}
    with pytest.raises(KeyboardInterrupt):
        ga.train(tmp_path / "broken", on_eval=stop, device="cuda", **settings)
    resumed, whole = (
        ga.train(tmp_path / n, device="cuda", **settings) for n in ("broken", "whole")
    )
    assert resumed.history == whole.history
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.slow
@pytest.mark.gpu
def test_own_code_and_a_given_start_train_on_a_gpu_as_on_a_cpu(tmp_path, no_report):
    class Own(ga.Transformer):
        pass

    settings = {"recipe": "study", "modulus": 11, "precision": "float32", "width": 16, "layers": 1}
    settings |= {"batch": 8, "steps": 2, "eval_every": 2, "keep_every": 1, "embedding": "line"}
    settings |= {"model": Own, "loss": torch.nn.functional.cross_entropy}
    settings |= {"optimizer": torch.optim.RMSprop, "metrics": {"sum": lambda m: m.head.bias.sum()}}
    there, here = (ga.train(tmp_path / name, device=name, **settings) for name in ("cuda", "cpu"))
    for key in ("loss", "sum"):
        assert there.history[0][key] == pytest.approx(here.history[0][key], rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("positions", ["rotary", "coupled"])
def test_other_position_codes_take_eager_steps_on_a_gpu(positions):
    sizes = {"digits": 4, "test_digits": 5, "cells": None, "batch": 4, "precision": "float32"}
    trainer = new_trainer("cuda", recipe="length", positions=positions, **sizes)
    assert 0 < trainer.train_block(2).item() < 10 and trainer.lockstep is None


def test_ranks_that_share_a_stacks_batches_match_one_process():
    gradients, barrier = {}, Barrier(2, timeout=60)

    class Threads(Ranks):
        def add_up(self, values):
            gradients[self.rank] = values.clone()
            barrier.wait()
            values.copy_(gradients[0] + gradients[1])
            barrier.wait()

    settings = RECIPES["muon"] | {"batch": 33, "steps": 4}
    first, second = (new_trainer(ranks=Threads(CPU, rank, 2), **settings) for rank in (0, 1))
    with ThreadPoolExecutor(2) as pool:  # only one of them rehearses and replays
        found = pool.map(train_together, [[first], [second]], [lambda work: lambda: work(), None])
    losses = sum(part for part, _ in found)
    expected, _ = train_together([alone := new_trainer(**settings)])
    assert losses.item() == pytest.approx(expected.item(), rel=1e-5)
    assert torch.equal(weights(first.model), weights(second.model))
    assert_same_training(first.model, alone.model, alone.plan)


def test_a_replay_on_stale_inputs_is_noticed_and_leaves_no_trace(caplog):
    def capture(work):
        work()
        first = stack._tokens.clone()  # as if they had been recorded as constants
        return lambda: (stack._tokens.copy_(first), work())

    trainer, eager = new_trainer(steps=3), new_trainer(steps=3)
    stack = Stack([trainer.model], [trainer.optimizer], trainer.input_shape, Ranks(CPU), capture)
    losses = stack.take([trainer.next_block(3, trainer.input_shape[1], {})])
    assert losses == train_together([eager])[0]
    assert not stack.replays and "without a CUDA graph" in caplog.text
    assert torch.equal(weights(trainer.model), weights(eager.model))


@pytest.mark.slow
@pytest.mark.gpu
def test_a_failed_capture_is_one_line_and_its_cure_works(tmp_path, monkeypatch, no_report):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing\nCompile with …")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    flags = [*FLAGS, "--modulus", 7, "--batch", 4, "--device", "cuda", "--out", tmp_path]
    message = call("grokadd.run", *flags)
    assert "not permitted" in message and "--no-graphs" in message and "\n" not in message
    assert call("grokadd.run", *flags, "--no-graphs") == 0


def test_weights_that_overflow_in_the_last_step_show_in_the_loss():
    trainer = new_trainer(steps=1)
    trainer.optimizer.muon["up"].momentum.fill_(torch.inf)
    assert train_together([trainer])[0].isnan().all()


def test_a_paper_step_has_few_operations():
    assert 100 < operations_in_a_step(fused=False) < MOST_LAUNCHES
    pytest.importorskip("triton")
    assert 6 * 4 < operations_in_a_step(fused=True) < 100


def test_only_runs_of_one_shape_and_recipe_share_a_stack():
    own = [{}, {"seed": 1, "lr": 0.1, "steps": 5}, {"layers": 2}, {"weight_decay": 1.0}, {}, {}]
    runs = {index: resolve(TINY | each) for index, each in enumerate(own)}
    assert [list(stack) for stack in stacks_of(runs)] == [[0, 1, 4, 5], [2], [3]]
    assert [list(stack) for stack in stacks_of(runs, cards=2)] == [[0, 1, 4], [5], [2], [3]]
    own = [{"precision": "float32"}, {}, {"cells": ("1d+1d",)}]
    for dropout, expected in ((0.0, [[0], [1, 2]]), (0.1, [[0], [1], [2]])):
        runs = {i: resolve(TINY | each | {"dropout": dropout}) for i, each in enumerate(own)}
        assert [list(stack) for stack in stacks_of(runs)] == expected


@pytest.mark.slow
def test_stacked_and_single_runs_resume_each_other(tmp_path, quick_ending, monkeypatch):
    settings = TINY | {"recipe": "study", "eval_every": 6, "keep_every": 4}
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
    flags = [*FLAGS, "--batch", 8, "--cells", "1d+1d", "--out", tmp_path]
    code = call("grokadd.run", *flags, "--device", device, "--seeds", 5, 7)
    assert code == 0 and capsys.readouterr().out.count("| finished") == 2
    for seed in (5, 7):
        assert json.loads((tmp_path / f"seed-{seed}/config.json").read_text())["seed"] == seed
    first, second = (ga.load_run(tmp_path / f"seed-{seed}") for seed in (5, 7))
    assert first.history[0]["loss"] != second.history[0]["loss"]
    changed = call("grokadd.run", *flags, "--seeds", 8, 7, "--lr", 0.5)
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
    assert [job.count for job in on_gpu.prepare_jobs()] == [6] and len(on_cpu.prepare_jobs()) == 6
    monkeypatch.setattr(
        run_set, "train_runs", lambda *given, options: trained.append((*given, options))
    )
    (job,) = on_gpu.prepare_jobs()
    assert job.store(job.work("cuda"), 0.0) is None
    assert trained == [(on_cpu.pending(), "cuda", options)]
