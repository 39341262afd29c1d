"""The Triton kernels against the plain model: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from grokadd.models.config import ModelConfig
from grokadd.models.engines import TorchEngine
from grokadd.models.model import FlatLayout
from grokadd.models.scoring import CardExam, Exam, exams
from grokadd.models.stacked import choice
from grokadd.models.stacked.plain import PlainStack
from grokadd.models.transformer import Layer, build_model
from grokadd.tasks.task import Sequences

fused = pytest.importorskip("grokadd.models.stacked.fused")

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
pytestmark = [pytest.mark.slow, *[pytest.mark.gpu] * HAS_GPU]  # the stand-in cannot run them

PAPER = {"architecture": "paper", "dropout": 0.1, "embedding_scale": "tutorial", "layers": 2}
ODD = {"dropout": 0.3, "width": 24, "heads": 3, "ffn": 70, "layers": 1, "vocabulary": 13}
LARGEST = {"width": 64, "heads": 1, "layers": 1, "vocabulary": 128, "max_length": 33}
SEED = 2**61 + 2**32 - 3  # a batch's seeds carry into the upper half


@pytest.fixture(autouse=True)
def kernels_anywhere(monkeypatch):
    monkeypatch.setattr(choice, "has_kernels", lambda device: True)
    monkeypatch.setattr(choice, "_TRIED", 2)


def new_models(number, precision="float32", **settings):
    config = ModelConfig(**{"vocabulary": 105, "max_length": 12} | settings)
    models = [build_model(config, seed).to(DEVICE) for seed in range(number)]
    weights = FlatLayout(models[0]).gather(models)
    weights += 0.05 * torch.randn(weights.shape, generator=torch.Generator()).to(DEVICE)
    models[0].training_precision = precision
    return models, weights


def plain_loss(model, inputs, targets, seed, monkeypatch):
    """In float64, under the kernels' masks."""
    masks, kept = choice.hashed_masks(model.config, seed, *inputs.shape), 1 - model.config.dropout
    monkeypatch.setattr(Layer, "_drop", lambda _, x: x * next(masks).view_as(x) / kept)
    for layer in model.cpu().double().layers:  # so that the pattern is formed
        layer.attn.hook_pattern.register_forward_hook(lambda *_: None)
    return cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")


@pytest.mark.parametrize(
    ("settings", "shape", "precision", "tolerance"),
    [
        (PAPER, (1, 8, 10), "float32", 1e-5),
        (ODD, (2, 21, 7), "float32", 1e-5),
        (LARGEST, (1, 3, 32), "float32", 1e-5),
        (PAPER, (3, 700, 10), "float32", 1e-5),
        (PAPER | {"width": 32}, (3, 700, 9), "float32", 1e-5),
        ({}, (3, 700, 10), "bfloat16", 0.03),
    ],
)
def test_loss_and_gradients_match_the_plain_model(
    settings, shape, precision, tolerance, monkeypatch
):
    if shape[1] > 100 and not HAS_GPU:
        pytest.skip("the interpreter is slow, and its bfloat16 is wrong")
    if not HAS_GPU:  # so that a program takes several tiles
        monkeypatch.setattr(fused, "PROGRAMS", 2 * shape[0] * settings.get("heads", 4))
    models, weights = new_models(shape[0], precision, **settings)
    layout, vocabulary = FlatLayout(models[0]), models[0].config.vocabulary
    tokens = torch.randint(vocabulary, (*shape[:2], 2, shape[2]), generator=torch.Generator())
    tokens[:, ::2, 1, :3] = -100
    network = fused.FusedStack(models[0].config, layout, shape[0], precision, DEVICE)
    network.draw_masks(*network.send_seeds([[*range(shape[0] - 1), SEED]]))
    losses, gradient = network.differentiate(weights, tokens.int().to(DEVICE))
    if HAS_GPU:
        assert torch.equal(gradient, network.differentiate(weights, tokens.int().cuda())[1])

    (expected := plain_loss(models[-1], *tokens[-1].unbind(1), SEED, monkeypatch)).backward()
    assert losses[-1].item() == pytest.approx(expected.item(), rel=tolerance)
    found = layout.views(gradient[-1].cpu())
    for name, parameter in models[-1].named_parameters():
        assert (found[name] - parameter.grad).norm() < tolerance * parameter.grad.norm(), name


COMPILE = """
import torch
from unittest.mock import Mock
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver
from grokadd.models.config import ModelConfig
from grokadd.models.model import FlatLayout
from grokadd.models.stacked.fused import FusedStack
from grokadd.models.transformer import build_model

driver.set_active(Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
JITFunction.__getitem__ = lambda kernel, grid: lambda *values, **options: print(
    kernel.__name__, len(kernel.warmup(*values, grid=grid, **options).asm["cubin"]) > 0
)
config = ModelConfig(vocabulary=13, max_length=8, width=16, layers=1, dropout=0.1)
layout = FlatLayout(build_model(config))
FusedStack(config, layout, 1, "bfloat16", "cpu").differentiate(
    torch.zeros(1, layout.size), torch.zeros(1, 4, 2, 7, dtype=torch.int32)
)
"""


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile them")
def test_every_kernel_compiles_for_an_h100():
    """The interpreter accepts Python that the compiler refuses."""
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=compiling, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    names, built = zip(*map(str.split, done.stdout.decode().splitlines()), strict=True)
    assert len(set(names)) == 7 and set(built) == {"True"}


def test_dropout_is_independent_across_sequences_positions_sites_and_columns():
    config = ModelConfig(vocabulary=2, max_length=2, width=8, layers=1, dropout=0.1)
    masks = torch.cat([m.flatten(1) for m in choice.hashed_masks(config, SEED, 20_001, 2)], dim=1)
    assert masks.float().mean() == pytest.approx(0.9, abs=0.001)
    entries = torch.cat([masks[1:], masks[:-1]], dim=1).float()
    correlations = entries.T.corrcoef().fill_diagonal_(0) * len(entries) ** 0.5
    assert correlations.abs().max() < 5.5 and correlations.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", [PlainStack, fused.FusedStack])
def test_a_members_dropout_follows_its_own_seed_at_each_step(kind, monkeypatch):
    monkeypatch.setattr(choice, "has_kernels", lambda device: kind is fused.FusedStack)
    monkeypatch.setattr(choice, "_error_of", lambda *_: 0.0)
    (model,), weights = new_models(1, **ODD)
    network = choice.training_pass(model, (2, 2, 5))
    assert isinstance(network, kind)
    tokens = torch.randint(13, (1, 2, 2, 5), generator=torch.Generator()).int().to(DEVICE)
    losses = []
    for seeds in network.send_seeds([[10, 20], [30, 20]]):
        network.draw_masks(seeds)
        twins = weights.repeat(2, 1), tokens.repeat(2, 1, 1, 1)
        losses += network.differentiate(*twins)[0].tolist()
    assert len(set(losses[:3])) == 3 and losses[3] == losses[1]


def test_an_exam_on_the_card_marks_as_the_plain_model_does(monkeypatch):
    monkeypatch.setattr("grokadd.models.scoring._CARD_PIECE", 8)
    (model,), _ = new_models(1, **ODD)
    tokens = np.random.default_rng(0).integers(13, size=(12, 7))
    first = np.tile([3, 4, 4], 4)
    for place in (3, 4):  # half of the sequences get the model's own replies
        logits = model.eval()(torch.from_numpy(tokens).to(DEVICE))
        tokens[::2, place + 1] = logits[::2, place].argmax(dim=1).cpu()
    sequences, engine = Sequences(tokens, first, np.full(12, 5)), TorchEngine(model)
    there, here = exams(engine, {"test": sequences})["test"], Exam(engine, sequences)
    assert isinstance(there, CardExam) and 6 <= here.marks().sum() < 12
    assert there.marks().tolist() == here.marks().tolist()
    model.head.bias.data[0] += 1  # it reads the weights as they are now
    assert there.mean_loss() == pytest.approx(here.mean_loss(), rel=1e-5)


def test_plain_torch_takes_what_the_kernels_cannot(monkeypatch, caplog):
    (small,), (wide,) = new_models(1, **ODD)[0], new_models(1, width=68, layers=1)[0]
    assert isinstance(choice.training_pass(small, (1, 1, 7)), fused.FusedStack)
    assert isinstance(choice.training_pass(wide, (1, 1, 7)), PlainStack) and not caplog.text

    def fail(*_):
        raise RuntimeError("Failed to find C compiler.\nPlease specify …")

    with monkeypatch.context() as patch:
        patch.setattr(fused.FusedStack, "differentiate", fail)
        assert isinstance(choice.training_pass(small, (1, 1, 7)), PlainStack)
    assert "C compiler" in caplog.text and "specify" not in caplog.text

    monkeypatch.setattr(fused.FusedStack, "draw_masks", lambda *_: None)  # so its masks are wrong
    assert isinstance(choice.training_pass(small, (1, 1, 7)), PlainStack)
    assert "differ from it" in caplog.text
