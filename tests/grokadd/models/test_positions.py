"""The position codes, and sums longer than those in training."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import FIXTURES

import grokadd as ga
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.positions import column_bias, coupled_positions, rotated, sinusoidal_positions
from grokadd.runs.plan import resolve
from grokadd.runs.start import new_model
from grokadd.tasks.splits import stacked

SMALL = {"recipe": "length", "digits": 4, "test_digits": 6, "width": 16}


def test_coupled_digits_of_equal_significance_share_a_position():
    plan = resolve(SMALL)
    tokens = torch.from_numpy(plan.task.encode(np.array([[653, 49], [10**6 - 1, 1]])).tokens)
    assert tokens[0, :13].tolist() == [13, 6, 5, 3, 10, 0, 4, 9, 11, 2, 0, 7, 0]
    own = replace(plan.model, locality=0)
    assert coupled_positions(tokens, own)[0, :3].tolist() == [0, 2, 3]
    short, longest = coupled_positions(tokens, plan.model).tolist()
    assert short[:13] == [1, 2, 3, 4, 5, 2, 3, 4, 5, 4, 3, 2, 1]
    assert longest[7] == plan.model.position_count - 1
    shifted = coupled_positions(tokens, plan.model, torch.tensor([0.6, 0.0])).tolist()
    assert (shifted[0][:13], shifted[1]) == ([5, 6, 7, 8, 1, 6, 7, 8, 1, 8, 7, 6, 5], longest)


def test_attention_falls_with_the_columns_between_two_tokens():
    plan = resolve(SMALL | {"locality": 2})
    tokens = torch.from_numpy(plan.task.encode(np.array([[653, 49]])).tokens[:, :12])
    from_the_tens = [2, 1, 0, 1, 2, 1, 0, 1, 2, 1, 0]  # of BOS 6 5 3 + 0 4 9 = 2 0
    assert column_bias(tokens, 2)[0, 0, 10, :11].tolist() == [-2 * d for d in from_the_tens]

    (layer,), patterns = (model := new_model(plan)).layers, []
    layer.qkv.weight.data.zero_()
    layer.attn.hook_pattern.register_forward_hook(lambda *call: patterns.append(call[-1]))
    model(tokens)
    expected = (-2.0 * torch.tensor([*from_the_tens, torch.inf])).softmax(0)
    torch.testing.assert_close(patterns[0][0, :, 10], expected.expand(2, -1))


def test_rotary_scores_are_those_of_complex_rotation():
    q, k = torch.randn(2, 1, 5, 1, 4, generator=torch.Generator().manual_seed(0))
    found = [rotated(x, sinusoidal_positions(5, 4))[0, :, 0] for x in (q, k)]
    q, k = (torch.view_as_complex(x.view(5, 2, 2)) for x in (q, k))
    turns = torch.exp(1j * (4 - 1) * torch.tensor([1, 0.01]))
    torch.testing.assert_close(found[0][4] @ found[1][1], (q[4] * k[1].conj() * turns).real.sum())


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "none"])
@pytest.mark.parametrize("architecture", ["paper", "prenorm"])
def test_the_fastest_engine_agrees_with_torch_under_each_code(positions, architecture):
    recipe = resolve(SMALL).recipe | {"architecture": architecture}
    plan = resolve(SMALL | {"positions": positions, "layers": 2}, recipe)
    model = new_model(plan)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    batch, plain = plan.task.encode(plan.task.beyond(0)["6d"][:40]), TorchEngine(model)
    mixed = plan.task.encode(stacked(plan.problems("test"))[::50])
    expected = torch.autograd.grad(
        plain.summed_loss(*plain.batches([batch]), 0), model.parameters()
    )
    with open_engine(model, 1) as engine:
        assert engine.logits(mixed) == pytest.approx(plain.logits(mixed), abs=1e-4)
        found = torch.autograd.grad(
            engine.summed_loss(*engine.batches([batch]), 0), model.parameters()
        )
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=2e-3)


def test_training_on_short_sums_uses_every_coupled_position():
    plan = resolve(SMALL)
    with open_engine(model := new_model(plan), 1) as engine:
        model.layers[0].out.weight.data.fill_diagonal_(1)
        (batch,) = engine.batches([plan.task.encode(plan.problems("train")["2d"][:64])])
        engine.summed_loss(batch, 0).backward()
    assert model.positions.grad[1:].abs().sum(dim=1).all()


@pytest.mark.slow
def test_a_run_scores_and_answers_each_length_up_to_test_digits(tmp_path, no_figures):
    run = ga.train(tmp_path, steps=2, eval_every=1, device="cpu", **SMALL)
    assert list(run.history[0]["beyond"]) == ["5d", "6d", "6d, all carry"]
    assert list(run.result["test"]["beyond"]) == list(run.to_frame().columns[-3:])
    assert {a + b for a, b in run.task.beyond(0)["6d, all carry"].tolist()} == {10**6}
    assert "length.png" in (tmp_path / "report.md").read_text()
    assert len(ga.load_run(tmp_path).answer(["999999+1"])) == 1
    with pytest.raises(ga.InputError):
        run.answer(["1000000+1"])


@pytest.mark.parametrize("name", ["coupled", "local"])
def test_a_stored_run_with_coupled_positions_answers_as_it_did(name):
    run = ga.load_run(FIXTURES / name)
    rows = list(csv.DictReader((FIXTURES / name / "wrong.csv").read_text().splitlines()))
    replies = [int(row["reply"]) if row["reply"] else None for row in rows]
    assert rows and run.answer([f"{row['a']}+{row['b']}" for row in rows]) == replies
    assert list(run.history[-1]["beyond"]) == ["2d", "3d", "3d, all carry"]


@pytest.mark.parametrize(
    "settings",
    [{"tokens": "l2r"}, {"operation": "mul"}, {"recipe": "paper"}, {"test_digits": 4}],
)
def test_what_coupling_cannot_spell_is_refused(settings):
    with pytest.raises(ga.InputError):
        resolve(SMALL | {"positions": "coupled"} | settings)
