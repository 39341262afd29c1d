import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.stock import StockTransformer, decode_token_by_token
from grokadd.analysis.scoring import decode, mark, mean_loss
from grokadd.config.recipes import FAST, PAPER
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.fused import kernels
from grokadd.models.transformer import build_model
from grokadd.tasks.problems import Task, operands
from grokadd.tasks.tokens import EOS, PAD
from grokadd.training.optimizer import Optimizer, orthogonalise
from grokadd.training.trainer import has_stalled

RNG = np.random.default_rng(0)
# Neighbours and a duplicate, so that prefixes are shared; short problems, so that lengths differ.
IDS = np.sort([*RNG.integers(10**6, size=150), *range(123_450, 123_460), 7, 7, 5_999, 12_003])
TOKENS = Task().sequences()[IDS]


def busy_model(architecture, dropout=0.0):
    """No weight is zero or one, so every path carries a gradient."""
    model, generator = build_model(16, 2, architecture, dropout), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def loss_and_gradients(model, loss):
    return loss.detach().cpu(), [g.cpu() for g in torch.autograd.grad(loss, model.parameters())]


@pytest.mark.parametrize("architecture", ["paper", "prenorm"])
@pytest.mark.parametrize("answer_only", [False, True])
@pytest.mark.parametrize("fastest", [False, True])
def test_loss_and_gradients_match_stock_layers(architecture, answer_only, fastest, device):
    model = busy_model(architecture)
    stock = StockTransformer(model)
    assert all(type(layer) is nn.TransformerEncoderLayer for layer in stock.layers)
    loss = stock.summed_loss(torch.from_numpy(TOKENS).long(), answer_only)
    expected = loss.detach(), list(torch.autograd.grad(loss, stock.counterparts(model)))
    with open_engine(model.to(device), 2) as engine:
        engine = engine if fastest else TorchEngine(model)
        batch = engine.batches(Task(), IDS[None])[0]
        found = loss_and_gradients(model, engine.summed_loss(batch, answer_only, seed=0))
    tolerance = 2e-5 if device == "cpu" else 5e-2  # bfloat16
    for mine, theirs in zip([found[0], *found[1]], [expected[0], *expected[1]], strict=True):
        assert (mine - theirs).norm() <= tolerance * theirs.norm()


def test_fused_dropout_has_the_gradient_of_its_own_loss():
    model = busy_model("paper", dropout=0.3)
    with open_engine(model, 2) as engine:
        _, gradients = loss_and_gradients(model, engine.summed_loss(TOKENS, False, seed=5))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            losses = []
            for step in (0.01, -0.02, 0.01):
                weight.data += step * gradient / gradient.norm()
                losses.append(engine.summed_loss(TOKENS, False, seed=5).item())
            assert (losses[0] - losses[1]) / 0.02 == pytest.approx(
                gradient.norm().item(), rel=0.02, abs=0.2
            )


def test_fused_dropout_has_the_law_of_stock_dropout():
    model = busy_model("paper", dropout=0.3)
    stock, many = StockTransformer(model), np.tile(TOKENS, (40, 1))
    with torch.random.fork_rng(), open_engine(model, 2) as engine:
        torch.manual_seed(0)
        loss = stock.summed_loss(torch.from_numpy(many).long(), False)
        expected = torch.autograd.grad(loss, stock.counterparts(model))
        _, found = loss_and_gradients(model, engine.summed_loss(many, False, seed=1))
    without = loss_and_gradients(model, model.eval().summed_loss(torch.tensor(many).long(), False))
    for mine, theirs, undropped in zip(found[1:-2], expected[1:-2], without[1][1:-2], strict=True):
        assert (mine - theirs).norm() < 0.25 * (undropped - theirs).norm()


def test_dropout_masks_are_fair_and_independent_of_the_division_of_a_batch():
    rows = np.arange(4000, dtype=np.int32)
    masks = np.empty((2, 4000, 64), np.float32)
    for site, mask in enumerate(masks):
        keys = kernels.dropout_keys(1, site, rows // 10, rows % 10)
        kernels.drop(np.ones_like(mask), keys, np.float32(0.1), mask)
    assert (masks == 0).mean() == pytest.approx(0.1, abs=0.002)
    assert masks.mean() == pytest.approx(1, abs=0.002)
    for other in (masks[1], np.roll(masks[0], 1, 0), np.roll(masks[0], 1, 1)):
        assert abs(np.corrcoef(masks[0].ravel(), other.ravel())[0, 1]) < 0.01
    with open_engine(busy_model("paper", dropout=0.3), 2) as engine:
        parts = engine.summed_loss(TOKENS[:50], False, 3) + engine.summed_loss(
            TOKENS[50:], False, 3, 50
        )
        assert parts.item() == pytest.approx(engine.summed_loss(TOKENS, False, 3).item(), rel=1e-6)


def test_scoring_matches_token_by_token_decoding(device):
    model, task = build_model(16, 2, "prenorm").to(device), Task()
    ids = np.array([1000 * a + b for a in (1, 20, 300) for b in range(0, 1000, 37)])
    optimizer = Optimizer(model, FAST)
    with open_engine(model, 2) as engine:
        for _ in range(150):  # learn some of them by heart
            (engine.summed_loss(engine.batches(task, ids[None, ::2])[0], True, 0) / 100).backward()
            optimizer.step(0.01)
        replies = decode_token_by_token(StockTransformer(model).to(device), task, ids)
        truths = [
            row[row != PAD][-len(r) :].tolist()
            for row, r in zip(task.sequences()[ids], replies, strict=True)
        ]
        sums = operands(ids).sum(1).tolist()
        numbers = [
            int("".join(map(str, r[:-1])))
            if r[-1] == EOS and max(r[:-1], default=100) < 100
            else None
            for r in replies
        ]
        expected = [
            r == t and n == s for r, t, n, s in zip(replies, truths, numbers, sums, strict=True)
        ]
        assert 10 < sum(expected) < 75
        assert mark(engine, task, ids[::-1])[::-1].tolist() == expected
        assert decode(engine, task, operands(ids)) == numbers
        assert [decode(engine, task, operands(ids[[i]]))[0] for i in range(9)] == numbers[:9]
        tokens = torch.from_numpy(task.sequences()[ids]).long().to(device)
        loss = model.eval().summed_loss(tokens, False) / (tokens[:, 1:] != PAD).sum()
        assert mean_loss(engine, task, ids, False) == pytest.approx(loss.item(), rel=1e-4)


def test_newton_schulz_is_its_polynomial_on_the_singular_values():
    matrices = torch.randn(
        3, 8, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    u, s, vt = torch.linalg.svd(matrices, full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalise(matrices), u * s[:, None] @ vt)


def test_batched_muon_matches_torchs():
    model, recipe = busy_model("prenorm"), replace(FAST, clip=0.0)
    ours, start = Optimizer(model, recipe), copy.deepcopy(model.state_dict())
    names = ["layers.1.up.weight", "layers.0.down.weight", "layers.1.out.weight"]
    twins = [start[name].clone().requires_grad_() for name in names]
    theirs = torch.optim.Muon(twins, 0.02, recipe.weight_decay, recipe.momentum)
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for weight in model.parameters():  # of full rank, or rounding would fill the null space
            weight.grad = torch.randn(weight.shape, generator=generator)
        for name, twin in zip(names, twins, strict=True):
            twin.grad = model.get_parameter(name).grad.clone()
        ours.step(0.02)
        theirs.step()
    for name, twin in zip(names, twins, strict=True):  # torch iterates in bfloat16
        assert (model.get_parameter(name) - twin).norm() < 0.05 * (twin - start[name]).norm()


def test_paper_optimizer_is_clipped_adamw():
    model = busy_model("paper")
    twin, tokens = copy.deepcopy(model), torch.from_numpy(TOKENS).long()
    ours, theirs = Optimizer(model, PAPER), torch.optim.AdamW(twin.parameters(), 1e-4)
    for step in range(3):
        for network in (model, twin):
            network.summed_loss(tokens[step::3], False).backward()
        ours.step(PAPER.rate_at(step, 3))
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(model.head.weight, twin.head.weight, rtol=0, atol=1e-6)


def test_a_torch_step_reads_nothing_back_from_its_device():
    # Meta tensors have no values, so .item() or a shape that depends on data would raise.
    model = build_model(16, 1, "prenorm", 0.1).to("meta")
    engine = TorchEngine(model)
    engine.summed_loss(engine.batches(Task(), IDS[None])[0], True, 0).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for group in Optimizer(model, FAST).muon.values():
        group.step(0.01)
    assert model.head.weight.grad.shape == (105, 16)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_cuda_step_never_synchronises():
    model = build_model(64, 4, "prenorm").cuda()
    engine, optimizer = TorchEngine(model), Optimizer(model, FAST)
    batches, before = engine.batches(Task(), np.tile(IDS, (3, 1))), model.head.weight.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step, batch in enumerate(batches):
            engine.summed_loss(batch, True, step).backward()
            optimizer.step(0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(model.head.weight, before)


def test_early_stop_waits_for_two_windows_without_gain():
    assert not has_stalled([1.0] * 99, 50)
    assert has_stalled([1.0] * 50 + [1 - 9e-6] * 50, 50)
    assert not has_stalled([1.0] * 50 + [1 - 2e-5] * 50, 50)
