"""The tools of `grokadd.explain` find a circuit written by hand, and nothing in a random model."""

import shutil

import numpy as np
import pytest
import torch
from own_code import Larger, Recurrent
from support import FIXTURES, call, strict_json
from torch import nn

import grokadd as ga
from grokadd.inspect import report
from grokadd.inspect.aligned import (
    carry_kind,
    commonest_layout,
    contrasts,
    features,
    position_names,
)
from grokadd.inspect.components import component_name
from grokadd.inspect.explanation import Explainer, onset
from grokadd.inspect.interchange import carriers
from grokadd.models.config import ModelConfig
from grokadd.models.transformer import build_model
from grokadd.tasks.addition import ThreeDigits

A, B, NOISE, EQUALS, CARRY = range(5)  # positions
TOKEN, POSITION, COPY_OF_A, CARRY_BIT, UNITS, OUTPUT = 0, 11, 17, 27, 29, 39  # first dimensions
CONFIG = ModelConfig(vocabulary=11, max_length=6, width=64, layers=2, ffn=100)


class OneDigit(ga.Task):
    """`a b n = carry units`, where n is a digit that does not matter."""

    vocabulary, max_length, longest_reply = 11, 6, 2
    number_tokens, operand_names = range(10), ("a", "b", "n")
    decode = parse = None

    def problems(self, split, group, seed):
        # Whole sums are held out. With only n new, a probe of a wide stream could memorise them.
        rng = np.random.default_rng(seed)
        sums = rng.permutation(list(np.ndindex(10, 10)))
        chosen = sums[:70] if split == "train" else sums[70:]
        return rng.permutation([(a, b, n) for a, b in chosen for n in range(10)])

    def answers(self, problems):
        return problems[:, 0] + problems[:, 1]

    def prompts(self, problems):
        return np.column_stack([problems, np.full(len(problems), 10)])

    def replies(self, problems, answers):
        return np.column_stack(np.divmod(answers, 10))


def wire_head(layer, head, query, key, read=0, write=0, size=0):
    """`query` attends to `key`, every other position to itself, and `size` dimensions move."""
    q, k, v = layer.qkv.weight.view(3, 4, 16, 64)[:, head]
    for position in range(6):
        q[key if position == query else position, POSITION + position] = 100
        k[position, POSITION + position] = 1
    v[:size, read : read + size] = torch.eye(size)
    layer.out.weight[write : write + size, 16 * head : 16 * head + size] = torch.eye(size)


@torch.no_grad()
def handwritten():
    """A head brings a to b, an MLP looks up their sum there, and two heads fetch its digits."""
    model = build_model(CONFIG)
    for weights in model.parameters():
        weights.zero_()
    first, second = model.layers
    model.norm = first.norm1 = first.norm2 = second.norm1 = second.norm2 = nn.Identity()
    model.embedding.weight[:, TOKEN : TOKEN + 11] = torch.eye(11)
    model.positions[:, POSITION : POSITION + 6] = torch.eye(6)
    wire_head(first, 0, B, A, TOKEN, COPY_OF_A, 10)
    wire_head(first, 3, EQUALS, A)  # a decoy, which attends and writes nothing
    for neuron, (a, b) in enumerate(np.ndindex(10, 10)):
        first.up.weight[neuron, [COPY_OF_A + a, TOKEN + b, POSITION + B]] = 20
        first.down.weight[[CARRY_BIT + (a + b) // 10, UNITS + (a + b) % 10], neuron] = 0.1
    first.up.bias[:] = -50
    wire_head(second, 1, EQUALS, B, CARRY_BIT, OUTPUT, 2)
    wire_head(second, 2, CARRY, B, UNITS, OUTPUT, 10)
    model.head.weight[:10, OUTPUT : OUTPUT + 10] = 10 * torch.eye(10)
    return model


@torch.no_grad()
def random_model():
    """With live residual branches, which a new model starts at zero."""
    model, generator = build_model(CONFIG), torch.Generator().manual_seed(0)
    for layer in model.layers:
        for weights in (layer.out.weight, layer.down.weight):
            weights.normal_(std=weights.shape[1] ** -0.5, generator=generator)
    return model


@pytest.fixture(scope="module")
def explainer():
    task = OneDigit()
    return Explainer(
        task, *(task.problems(split, "all", 0) for split in ("train", "test")), 200, "+"
    )


@pytest.fixture(scope="module")
def circuit(explainer):
    return explainer.explain(handwritten())


@pytest.mark.slow
def test_ablation_and_attention_find_the_parts_and_not_the_decoy(circuit):
    assert (circuit["accuracy"], circuit["positions"]) == (1, ["a", "b", "n", "=", "c1", "c2"])
    parts = {component_name(part): part for part in circuit["ablation"]}
    used = {name for name, part in parts.items() if part["accuracy_cost"] > 0.3}
    assert used == {"blocks.0 head 0", "blocks.0 MLP", "blocks.1 head 1", "blocks.1 head 2"}
    assert all(parts[name]["accuracy_cost"] == 0 for name in parts.keys() - used)
    links = {(n, link["query"], link["key"]) for n, part in parts.items() for link in part["links"]}
    assert links == {
        ("blocks.0 head 0", B, A),
        ("blocks.0 head 3", EQUALS, A),
        ("blocks.1 head 1", EQUALS, B),
        ("blocks.1 head 2", CARRY, B),
    }


def test_the_lens_sees_the_answer_only_once_it_is_fetched(circuit):
    _, before, after = circuit["lens"]["accuracy"]
    assert (before[1] < 0.2, after) == (True, [1, 1])


def test_probes_find_the_sum_at_b_after_the_first_layer(circuit):
    probes = circuit["probes"]
    for name in ("units carry", "answer units"):
        assert probes[name]["first_computed"] == {"stream": 1, "position": B}
        assert probes[name]["accuracy"][1][B] == 1
        assert probes[name]["computed"][1][B] > 0.99
    assert np.max(probes["answer units"]["shuffled"]) < 0.4
    assert probes["a units"]["accuracy"][0][B] < 0.2 < 0.99 < probes["a units"]["accuracy"][1][B]
    assert probes["a units"]["first_computed"] is None  # it is only copied


def test_patching_follows_a_digit_and_the_carry_to_the_answer(circuit):
    patching = circuit["patching"]
    assert set(patching) == {"a units", "b units", "units carry"}
    assert carriers(patching["a units"], 0.99) == [[A], [B], [CARRY]]
    assert carriers(patching["units carry"])[1:] == [[B], [EQUALS]]
    assert patching["a units"]["logit_difference"][1][B] == pytest.approx(10, abs=0.01)


@pytest.mark.slow
def test_a_random_model_has_no_findings_though_its_carry_can_be_read(explainer):
    found = explainer.explain(random_model())
    assert np.max(found["probes"]["units carry"]["accuracy"]) > 0.85
    assert not any(part["links"] for part in found["ablation"])
    assert np.max(np.array(found["lens"]["accuracy"])[:, 1]) < 0.2
    assert report.summary(found, None).split("\n\n")[1:] == [
        "No single head or MLP costs 10% of accuracy.",
        "No probe finds a digit or a carry that the model has computed.",
        "No patch moves the answer.",
    ]


@pytest.mark.slow
def test_each_finding_is_dated_to_the_step_at_which_it_was_wired(explainer, circuit):
    first_half = handwritten()
    first_half.layers[1].out.weight.data.zero_()
    models = [(0, random_model()), (10, first_half), (20, handwritten())]
    curves = explainer.follow(models, circuit)["curves"]
    onsets = {(curve["tool"], curve["name"]): curve["onset"] for curve in curves}
    assert onsets["probes", "units carry at b, layer 1"] == 10
    assert onsets["attention", "blocks.0 head 0, b → a"] == 10
    assert onsets["patching", "a units at b, layer 1"] == onsets["overall", "accuracy"] == 20
    assert (onset([0, 1, 2, 3], [0, 1, 0, 1]), onset([0, 1], [0.5, 0.55])) == (3, None)


@pytest.mark.parametrize(("operation", "word"), [("add", "carry"), ("sub", "borrow")])
def test_pairs_differ_in_what_they_name(operation, word):
    task = ThreeDigits(operation)
    sample = commonest_layout(task, task.problems("test", "3d+2d", 0)[:500])
    assert position_names(sample, "+") == "BOS a1 a2 + b = c1 c2 EOS".split()  # noqa: SIM905
    pairs = contrasts(sample, 50, np.random.default_rng(0))

    def changed(name):
        base, source = (features(side, carry_kind(sample)) for side in vars(pairs[name]).values())
        return {key for key in base if (base[key] != source[key]).any()}

    assert changed("a tens") == {"a tens", "answer tens"}
    assert {f"units {word}", "answer tens"} <= changed(f"units {word}")
    assert "answer units" not in changed(f"units {word}")


def test_the_command_writes_a_report_and_leaves_other_files_alone(tmp_path, monkeypatch, capsys):
    run = shutil.copytree(FIXTURES / "format-1/addition", tmp_path / "run")
    (run / "kept").mkdir()
    shutil.copy(run / "model.safetensors", run / "kept" / "step-000000000.safetensors")
    drawn = []
    monkeypatch.setattr(report, "save_figure", lambda figure, stem: drawn.append(stem.name))
    assert call("grokadd.explain", run, "--problems", 20, "--cell", "2d+2d", "--threads", 1) == 0
    record = strict_json(run / "explain/explanation.json")
    assert (record["problems"], record["training"]["steps"]) == (20, [0, 120])
    assert len(drawn) == 7
    assert all(f"({name}.png)" in (run / "explain/report.md").read_text() for name in drawn)
    for flags, cure in [(["--out", run], "--out"), (["--cell", "1d+1d"], "give a cell")]:
        assert call("grokadd.explain", run, *flags) == 2
        assert cure in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_from_elsewhere_is_explained_and_traced_by_its_own_layers(tmp_path, no_report):
    run = ga.train(tmp_path, modulus=23, model=Recurrent, steps=2, device="cpu")
    stored, foreign = ga.explain_model(run), ga.explain_model(run.model, task=run.task)
    assert stored.findings == foreign.findings
    trace = run.trace(["3+7"], {"gru": lambda x: x * 0})
    assert list(trace) == [*foreign.findings["streams"], "head"]
    torch.testing.assert_close(trace.logits[0, 0], run.model.head.bias)
    with pytest.raises(ga.InputError, match="with its task"):
        ga.explain_model(run.model)
    with pytest.raises(ga.InputError, match="tokens from 0 to 23"):
        ga.explain_model(Recurrent(Larger()), task=run.task)
    with pytest.raises(ga.InputError, match="a function of one tensor"):
        run.trace(["3+7"], {"gru": lambda x, hook: x})
