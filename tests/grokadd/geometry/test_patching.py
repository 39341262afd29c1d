"""Interventions on models whose use of the embedding is known."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from grokadd.geometry import patching
from grokadd.models.config import ModelConfig
from grokadd.models.engines import TorchEngine
from grokadd.models.transformer import build_model
from grokadd.tasks.addition import ThreeDigits
from grokadd.tasks.task import Sequences
from grokadd.tasks.tokens import EQUALS, PAD, VOCABULARY, encode_number

TASK = ThreeDigits()
PROBLEMS = np.array([(a, b) for a in range(10, 40, 7) for b in range(10)])
ANGLES = 2 * np.pi * np.arange(100) / 10


def new_model(width):
    sizes = {"vocabulary": VOCABULARY, "max_length": 20, "width": width, "layers": 1}
    return build_model(ModelConfig(**sizes, architecture="paper"))


class Oracle:
    """Adds perfectly, but takes b, a digit, from its embedding as `read` tells it to."""

    def __init__(self, model, read):
        self.model, self.read = model, read

    def logits(self, sequences):
        table, wanted = self.model.embedding.weight.detach().numpy(), []
        for row, start, end in zip(sequences.tokens, sequences.first, sequences.stop, strict=True):
            assert row[start] == EQUALS
            reply = [*encode_number(int(row[1]) + self.read(table[row[start - 1]])), 104, PAD, PAD]
            wanted += reply[: end - start]
        return np.eye(VOCABULARY)[wanted]


def from_the_circle(vector):
    return round(np.arctan2(vector[1], vector[2]) / (2 * np.pi) * 10) % 10


def from_elsewhere(vector):
    return int(vector[3:13].argmax())


def planted():
    """A large helix, and a small code for the digit from which the helix's part is taken out."""
    model, helix = (
        new_model(128),
        [np.arange(100) / 50, *np.sin([ANGLES]), np.cos(ANGLES)],
    )
    basis, code = np.column_stack([np.ones(100), *helix]), np.eye(10)[np.arange(100) % 10]
    code -= basis @ np.linalg.lstsq(basis, code)[0]
    with torch.no_grad():
        model.embedding.weight.zero_()
        model.embedding.weight[:100, :13] = torch.tensor(np.column_stack([*helix, 0.3 * code]))
    return model


@pytest.mark.parametrize(("read", "used"), [(from_the_circle, True), (from_elsewhere, False)])
def test_a_helix_that_is_used_is_told_from_one_that_is_only_there(read, used, monkeypatch):

    monkeypatch.setattr(patching, "open_engine", lambda model, _: nullcontext(Oracle(model, read)))
    found = patching.intervene(planted(), TASK, PROBLEMS, [10])
    ablation, rotation = found["ablation"], found["rotation"]
    assert (ablation["rank"], ablation["intact"], rotation["problems"]) == (3, 1, 45)
    assert (ablation["helix"]["removed"] < 0.5, ablation["helix"]["kept"] == 1) == (used, used)
    assert ablation["random"]["removed"] == 1
    assert ablation["matched"]["variance"] == pytest.approx(ablation["helix"]["variance"])
    assert ablation["random"]["variance"] < ablation["helix"]["variance"] / 10
    assert rotation["helix"] == {"moved": used, "unchanged": not used}
    assert rotation["random"]["moved"] < 0.05


def test_the_fused_engine_reads_patched_rows_and_the_model_is_untouched(device):
    model = new_model(16).to(device)
    before, tokens = model.embedding.weight.clone(), TASK.encode(PROBLEMS)
    rows = np.random.default_rng(0).standard_normal((100, 16))
    spared, span = tokens.tokens.copy(), (np.full(len(PROBLEMS), 4), np.full(len(PROBLEMS), 5))
    spared[:, [1, 3]] += VOCABULARY
    with patching.open_bench(model, TASK) as bench:
        bench.marks(tokens, bench.numbers, rows)
        found = bench.engine.logits(Sequences(spared, *span))
    assert torch.equal(model.embedding.weight, before)
    with torch.no_grad():
        model.embedding.weight[:100] = torch.tensor(rows)
    expected = TorchEngine(model).logits(Sequences(tokens.tokens, *span))
    np.testing.assert_allclose(found, expected, atol=1e-4)
