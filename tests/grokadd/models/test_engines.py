import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.stock import StockTransformer, decode_token_by_token
from grokadd.models.config import ModelConfig
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.fused import kernels
from grokadd.models.fused.engine import FusedEngine
from grokadd.models.fused.products import add_gradients, multiply, tile_for
from grokadd.models.scoring import Exam, decode, mark
from grokadd.models.transformer import build_model
from grokadd.runs.plan import resolve
from grokadd.runs.trainer import has_stalled
from grokadd.tasks.addition import ThreeDigits
from grokadd.tasks.task import Sequences
from grokadd.tasks.tokens import EOS, PAD
from grokadd.training.fused_steps import FusedStepper, TiledOrthogonaliser
from grokadd.training.optimizer import Optimizer, orthogonalise, orthogonalise_any
from grokadd.training.ranks import Ranks
from grokadd.training.steps import AutogradStepper, Step

FAST, PAPER = (resolve({"recipe": name}).optimizer for name in ("fast", "paper"))
RNG = np.random.default_rng(0)
# Neighbours and a duplicate, so that prefixes are shared; short problems, so that lengths differ.
IDS = np.sort([*RNG.integers(10**6, size=150), *range(123_450, 123_460), 7, 7, 5_999, 12_003])
TASK = ThreeDigits()
ANSWERS = TASK.encode(np.column_stack(np.divmod(IDS, 1000)))
WHOLE, TOKENS = ANSWERS.scoring(answer_only=False), ANSWERS.tokens


def new_model(architecture, dropout=0.0, **sizes):
    sizes = {"vocabulary": 105, "max_length": 20, "width": 16, "layers": 2} | sizes
    return build_model(ModelConfig(architecture=architecture, dropout=dropout, **sizes))


def torch_loss(model, sequences):
    engine = TorchEngine(model)
    return engine.summed_loss(engine.batches([sequences])[0], seed=0)


def busy_model(architecture, dropout=0.0, **sizes):
    """No weight is zero or one, so every path carries a gradient."""
    model, generator = new_model(architecture, dropout, **sizes), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def loss_and_gradients(model, loss):
    return loss.detach().cpu(), [g.cpu() for g in torch.autograd.grad(loss, model.parameters())]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "scale"), [("paper", "none"), ("paper", "tutorial"), ("prenorm", "none")]
)
@pytest.mark.parametrize("answer_only", [False, True])
@pytest.mark.parametrize("fastest", [False, True])
def test_loss_and_gradients_match_stock_layers(architecture, scale, answer_only, fastest, device):
    model = busy_model(architecture, embedding_scale=scale)
    stock = StockTransformer(model)
    assert all(type(layer) is nn.TransformerEncoderLayer for layer in stock.layers)
    loss = stock.summed_loss(torch.from_numpy(TOKENS).long(), answer_only)
    expected = loss.detach(), list(torch.autograd.grad(loss, stock.counterparts(model)))
    with open_engine(model.to(device), 2) as engine:
        engine = engine if fastest else TorchEngine(model)
        batch = engine.batches([ANSWERS.scoring(answer_only)])[0]
        found = loss_and_gradients(model, engine.summed_loss(batch, seed=0))
    tolerance = 2e-5 if device == "cpu" else 5e-2  # bfloat16
    for mine, theirs in zip([found[0], *found[1]], [expected[0], *expected[1]], strict=True):
        assert (mine - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize(
    ("scale", "spread"), [("none", 1), ("sqrt", 8), ("tutorial", 0.8 / 3**0.5)]
)
def test_token_vectors_enter_the_stream_at_their_scale(scale, spread):
    model, seen = new_model("paper", width=64, embedding_scale=scale), []
    model.hook_embed.register_forward_hook(lambda *call: seen.append(call[-1]))
    model(torch.arange(100).view(10, 10))
    assert seen[0].std().item() == pytest.approx(spread, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"vocabulary": 300, "max_length": 40, "width": 16, "heads": 4, "ffn": 24},
        {"vocabulary": 9, "max_length": 3, "width": 1024, "heads": 256, "ffn": 4},
        {"vocabulary": 9, "max_length": 6, "width": 18, "heads": 3, "ffn": 64},
    ],
    ids=["long", "wide", "odd"],
)
def test_the_fused_engine_takes_its_sizes_from_the_config(sizes):
    model, length = busy_model("prenorm", layers=1, **sizes), sizes["max_length"]
    tokens = np.random.default_rng(0).integers(sizes["vocabulary"], size=(8, length), dtype="i4")
    batch = Sequences(tokens, np.arange(8) % 2, np.full(8, length - 1))
    expected = loss_and_gradients(model, torch_loss(model, batch))
    with open_engine(model, 1) as engine:
        assert isinstance(engine, FusedEngine)
        found = loss_and_gradients(model, engine.summed_loss(batch, seed=0))
    for mine, theirs in zip([found[0], *found[1]], [expected[0], *expected[1]], strict=True):
        assert (mine - theirs).norm() <= 2e-3 * theirs.norm()


@pytest.mark.parametrize("width", [16, 64, 24], ids=["narrow tile", "widest tile", "BLAS"])
def test_products_and_their_epilogues_match_numpy(width):
    tile, rng = tile_for(width, 2 * width), np.random.default_rng(0)
    assert (tile is None) == (width == 24)
    for rows in [*range(1, 8), 131]:  # every short last tile, and several blocks of a sum
        x = rng.standard_normal((rows, width), np.float32)
        weight = rng.standard_normal((width, 2 * width), np.float32)
        addend, factor = rng.standard_normal((2, rows, 2 * width), np.float32)
        out = np.full((rows + 1, 2 * width), 7, np.float32)
        multiply(x, weight, out[:rows], tile, weight[0], addend, factor)
        assert out[:rows] == pytest.approx((x @ weight + weight[0] + addend) * factor, abs=1e-4)
        assert (out[rows] == 7).all()
        d_weight, d_bias = np.ones((2 * width, width), np.float32), np.ones(2 * width, np.float32)
        add_gradients(addend, x, d_weight, d_bias, tile)
        np.testing.assert_allclose(d_weight, 1 + addend.T @ x, atol=1e-4)
        np.testing.assert_allclose(d_bias, 1 + addend.sum(axis=0), atol=1e-4)


@pytest.mark.parametrize("shape", [(3, 16, 16), (2, 64, 16), (2, 16, 64)])
def test_tiled_newton_schulz_matches_the_plain_one(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    found = TiledOrthogonaliser(tile_for(16, 64))(matrices)
    torch.testing.assert_close(found, orthogonalise_any(matrices), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("recipe", "frozen"), [("fast", False), ("fast", True), ("paper", False)])
def test_fused_steps_match_autograd_and_the_plain_optimiser(recipe, frozen):
    steps = [Step(ANSWERS[i::4], i, 0.01 / (i + 1)) for i in range(4)]
    plan = resolve({"recipe": recipe})
    start, states = busy_model(plan.model.architecture).state_dict(), []
    for fused in (True, False):
        model = busy_model(plan.model.architecture)
        optimizer, cpu = Optimizer(model, plan.optimizer), Ranks(torch.device("cpu"))
        AutogradStepper(TorchEngine(model), optimizer, cpu).take(steps[:1])  # a state to take over
        model.embedding.requires_grad_(not frozen)
        with open_engine(model, 2) as engine:
            plain = AutogradStepper(TorchEngine(model), optimizer, cpu)
            loss = (FusedStepper(engine, optimizer) if fused else plain).take(steps[1:])
        moves = {name: value - start[name] for name, value in model.state_dict().items()}
        states.append({"loss": loss, **moves, **optimizer.tensors()})
    assert states[0].keys() == states[1].keys()
    for name, expected in states[1].items():
        # A key's bias has no gradient but rounding noise, which Adam scales up.
        if not name.endswith("qkv.bias"):
            assert (states[0][name] - expected).norm() <= 2e-3 * expected.norm(), name


def test_dropout_keys_are_those_of_stored_runs_and_differ_past_32_positions():
    sequence, position = np.divmod(np.arange(100 * 128, dtype=np.int32), 128)
    keys = kernels.dropout_keys(1, 2, sequence, position)
    assert len(set(keys)) == len(keys)
    assert keys.reshape(100, 128)[[0, 3, 99], [0, 7, 31]].tolist() == [
        1681833769,
        489843183,
        3505071400,
    ]


def test_fused_dropout_has_the_gradient_of_its_own_loss():
    model = busy_model("paper", dropout=0.3)
    with open_engine(model, 2) as engine:
        _, gradients = loss_and_gradients(model, engine.summed_loss(WHOLE, seed=5))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            losses = []
            for step in (0.01, -0.02, 0.01):
                weight.data += step * gradient / gradient.norm()
                losses.append(engine.summed_loss(WHOLE, seed=5).item())
            assert (losses[0] - losses[1]) / 0.02 == pytest.approx(
                gradient.norm().item(), rel=0.02, abs=0.2
            )


@pytest.mark.slow
def test_fused_dropout_has_the_law_of_stock_dropout():
    model = busy_model("paper", dropout=0.3)
    stock, many = StockTransformer(model), WHOLE[np.tile(np.arange(len(WHOLE)), 40)]
    with torch.random.fork_rng(), open_engine(model, 2) as engine:
        torch.manual_seed(0)
        loss = stock.summed_loss(torch.from_numpy(many.tokens).long(), False)
        expected = torch.autograd.grad(loss, stock.counterparts(model))
        _, found = loss_and_gradients(model, engine.summed_loss(many, seed=1))
    plain = busy_model("paper")
    without = loss_and_gradients(plain, 40 * torch_loss(plain, WHOLE))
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
        parts = engine.summed_loss(WHOLE[:50], 3) + engine.summed_loss(WHOLE[50:], 3, 50)
        assert parts.item() == pytest.approx(engine.summed_loss(WHOLE, 3).item(), rel=1e-6)


@pytest.mark.slow
@pytest.mark.real_card
def test_scoring_matches_token_by_token_decoding(device):
    model, task = new_model("prenorm").to(device), TASK
    ids = np.array([(a, b) for a in (1, 20, 300) for b in range(0, 1000, 37)])
    optimizer = Optimizer(model, FAST)
    with open_engine(model, 2) as engine:
        for _ in range(150):  # learn some of them by heart
            (engine.summed_loss(engine.batches([task.encode(ids[::2])])[0], 0) / 100).backward()
            optimizer.step(0.01)
        replies = decode_token_by_token(StockTransformer(model).to(device), task, ids)
        truths = [
            row[row != PAD][-len(r) :].tolist()
            for row, r in zip(task.encode(ids).tokens, replies, strict=True)
        ]
        sums = ids.sum(1).tolist()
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
        assert decode(engine, task, ids) == numbers
        assert [decode(engine, task, ids[[i]])[0] for i in range(9)] == numbers[:9]
        tokens = torch.from_numpy(task.encode(ids).tokens).long().to(device)
        loss = (
            StockTransformer(model).to(device).summed_loss(tokens, False)
            / (tokens[:, 1:] != PAD).sum()
        )
        assert Exam(engine, task.encode(ids).scoring(False)).mean_loss() == pytest.approx(
            loss.item(), 1e-4
        )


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


def test_muon_treats_query_key_and_value_as_three_matrices():
    model, recipe = busy_model("prenorm"), replace(FAST, clip=0.0, weight_decay=0.0)
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.grad = torch.randn(weight.shape, generator=generator)
    qkv = model.layers[1].qkv.weight
    qkv.grad[:16] *= 100  # treated as one matrix, the query would take the whole update
    before, gradient = qkv.detach().clone(), qkv.grad.clone()
    Optimizer(model, recipe).step(0.1)
    expected = torch.cat([orthogonalise(part[None])[0] for part in gradient.split(16)])
    torch.testing.assert_close(before - qkv, 0.1 * expected, rtol=0, atol=1e-4)


def test_each_parameter_moves_at_its_groups_learning_rate():
    model = busy_model("prenorm")
    before = copy.deepcopy(model.state_dict())
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    Optimizer(model, replace(FAST, weight_decay=0.0, embedding_rate=4, head_rate=0.4)).step(0.01)
    for name, weight in model.named_parameters():
        if not (name.startswith("layers") and weight.ndim == 2):  # Adam's first step is its lr
            expected = 0.04 if name in ("embedding.weight", "positions") else 0.004
            assert (before[name] - weight).mean().item() == pytest.approx(expected, rel=1e-3), name


def test_the_learning_rate_warms_up_holds_and_decays():
    recipe = replace(FAST, lr=0.02, warmup=50, decay_share=0.6)
    rates = [recipe.lr_at(step, 1000) for step in (0, 24, 49, 400, 700, 999)]
    assert rates == pytest.approx([0.02 / 50, 0.01, 0.02, 0.02, 0.01, 0.02 / 600])
    assert PAPER.lr_at(0, 1000) == PAPER.lr_at(999, 1000) == 1e-4


def test_paper_optimizer_is_clipped_adamw():
    model = busy_model("paper")
    twin = copy.deepcopy(model)
    ours, theirs = Optimizer(model, PAPER), torch.optim.AdamW(twin.parameters(), 1e-4)
    for step in range(3):
        for network in (model, twin):
            torch_loss(network, WHOLE[step::3]).backward()
        ours.step(PAPER.lr_at(step, 3))
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(model.head.weight, twin.head.weight, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.gpu
def test_a_cuda_step_never_synchronises():
    model = new_model("prenorm", width=64, layers=4).cuda()
    engine, optimizer = TorchEngine(model), Optimizer(model, FAST)
    batches, before = engine.batches([ANSWERS] * 3), model.head.weight.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step, batch in enumerate(batches):
            engine.summed_loss(batch, step).backward()
            optimizer.step(0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(model.head.weight, before)


def test_early_stop_waits_for_two_windows_without_gain():
    assert not has_stalled([1.0] * 99, 50)
    assert has_stalled([1.0] * 50 + [1 - 9e-6] * 50, 50)
    assert not has_stalled([1.0] * 50 + [1 - 2e-5] * 50, 50)
