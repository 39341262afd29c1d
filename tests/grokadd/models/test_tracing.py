"""`run.trace`, and the weights that `keep_every` keeps."""

import shutil

import pytest
import torch
from own_code import Larger
from support import FIXTURES
from torch import nn

import grokadd as ga
from grokadd.models.tracing import Opened
from grokadd.models.transformer import build_model
from grokadd.models.user_model import Adapter
from grokadd.tasks.questions import parse_question

STORED = FIXTURES / "format-1" / "addition"
PROBLEMS = ["123+45=168", "7+8"]
TINY = {"width": 8, "layers": 1, "steps": 12, "batch": 16, "eval_every": 8, "dropout": 0.1}
TINY |= {"cells": ["1d+2d"], "threads": 1, "device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def run():
    return ga.load_run(STORED)


def test_a_trace_without_edits_has_the_models_logits_and_every_activation(run):
    trace = run.trace(PROBLEMS)
    assert torch.equal(trace.logits, run.model(run.encode(PROBLEMS)))
    assert set(trace) == set(run.model.hook_points())
    q, k, v = (trace[f"blocks.0.attn.hook_{name}"] for name in "qkv")
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    pattern = (scores + torch.full((9, 9), -torch.inf).triu(1)).softmax(-1)
    torch.testing.assert_close(trace["blocks.0.attn.hook_pattern"], pattern)
    z = torch.einsum("bhqk,bkhd->bqhd", pattern, v)
    torch.testing.assert_close(trace["blocks.0.attn.hook_z"], z)


def test_zeroing_the_heads_equals_zeroing_their_output_weights(run):
    trace = run.trace(PROBLEMS, edits={"blocks.0.attn.hook_z": lambda z: z * 0})
    other = ga.load_run(STORED)
    other.model.layers[0].out.weight.data.zero_()
    torch.testing.assert_close(trace.logits, other.trace(PROBLEMS).logits)
    assert not torch.allclose(trace.logits, run.trace(PROBLEMS).logits)
    assert not trace["blocks.0.attn.hook_z"].any()


def test_an_edit_in_place_reaches_only_what_follows_it(run):
    def erase(stream):
        stream[:, 3] = 0

    plain, edited = run.trace(PROBLEMS), run.trace(PROBLEMS, {"hook_embed": erase})
    torch.testing.assert_close(edited.logits[:, :3], plain.logits[:, :3])
    assert not torch.allclose(edited.logits[:, 3], plain.logits[:, 3])
    assert list(run.trace(PROBLEMS, names=["hook_embed"])) == ["hook_embed"]


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"blocks.0.attn.z": abs}, "did you mean 'blocks.0.attn.hook_z'"),
        ({"hook_embed": lambda x: x[0]}, r"return a tensor of shape \(2, 9,"),
        ({"hook_embed": 0}, "map names to functions"),
    ],
)
def test_a_bad_edit_is_refused_and_leaves_no_hook(run, edits, message):
    with pytest.raises(ga.InputError, match=message):
        run.trace(PROBLEMS, edits)
    assert not any(point.hooked for point in run.model.hook_points().values())


def test_activations_with_an_answer_point_to_trace(run, caplog):
    run.activations(PROBLEMS)
    assert "run.trace" in caplog.text


def same_weights(model, other):
    return all(map(torch.equal, model.state_dict().values(), other.state_dict().values()))


def test_keeping_steps_changes_no_number_and_survives_an_interruption(tmp_path, quick_ending):
    def interrupt(row):
        raise KeyboardInterrupt

    plain = ga.train(tmp_path / "plain", **TINY)
    with pytest.raises(KeyboardInterrupt):
        ga.train(tmp_path / "kept", keep_every=4, on_eval=interrupt, **TINY)
    halfway = ga.load_run(tmp_path / "kept")
    kept = ga.train(tmp_path / "kept", keep_every=4, **TINY)
    assert (kept.history, kept.kept_steps) == (plain.history, [0, 4, 8, 12])
    assert same_weights(kept.model, plain.model)
    assert same_weights(ga.load_run(kept.folder, step=8).model, halfway.model)
    start = ga.load_run(kept.folder, step=0)
    assert same_weights(start.model, build_model(kept.plan.model, kept.plan.weights_seed))
    assert (start.step, halfway.step, kept.step) == (0, 8, 12)
    with pytest.raises(ga.InputError, match="choose from 0, 4, 8, 12"):
        ga.load_run(kept.folder, step=5)
    with pytest.raises(ga.InputError, match="train with --keep-every"):
        ga.load_run(plain.folder, step=8)


def test_stored_kept_steps_open(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    (folder / "kept").mkdir()
    shutil.copy(folder / "model.safetensors", folder / "kept" / "step-000000070.safetensors")
    assert ga.load_run(folder, step=70).kept_steps == [70]


@pytest.mark.parametrize("settings", [{"keep_every": 0}, {"keep_every": 1, "steps": 20_000}])
def test_too_many_kept_steps_are_refused(settings, tmp_path):
    with pytest.raises(ga.InputError, match="keep_every is"):
        ga.train(tmp_path / "run", **settings)


def test_a_thousands_mark_never_follows_a_leading_zero():
    assert parse_question("500+500=1,000", "add") == (500, 500, 1000)
    with pytest.raises(ga.InputError, match="is not a problem"):
        parse_question("500+0,500", "add")


class LengthFirst(nn.Module):
    """torch's own layers in their default layout, with a dropout that is called twice."""

    def __init__(self):
        super().__init__()
        self.tokens, self.drop, self.head = nn.Embedding(10, 8), nn.Dropout(0.5), nn.Linear(8, 10)
        layer = nn.TransformerEncoderLayer(8, 2, 12)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        x = self.encoder(self.drop(self.tokens(tokens.T)), mask)
        return self.head(self.drop(x)).transpose(0, 1)


@pytest.mark.parametrize("count", [2, 3])  # three problems are as many as their tokens
def test_a_model_from_elsewhere_is_traced_by_any_module_and_left_as_it_was(count):
    model, texts = LengthFirst(), ["1,2", "3,4", "5,6"][:count]
    model.drop.eval()
    trace = ga.trace_model(model, texts, task=Larger())
    assert (model.training, model.encoder.training, model.drop.training) == (True, True, False)
    assert "drop" not in trace
    assert trace["encoder.layers.1.linear1"].shape == (count, 3, 12)
    torch.testing.assert_close(trace["tokens"], model.tokens(trace.tokens))
    torch.testing.assert_close(trace.logits, model.eval()(trace.tokens))
    swapped = ga.trace_model(model, trace.tokens, {"encoder.layers.0": lambda x: x.flip(0)})
    torch.testing.assert_close(swapped.logits, trace.logits.flip(0))
    streams = Opened(Adapter(model, None), trace.tokens).streams
    assert streams == ["tokens", "encoder.layers.0", "encoder.layers.1"]


@pytest.mark.parametrize(
    ("model", "problems", "words"),
    [
        ("gpt2", ["1,2"], "give a torch module"),
        (LengthFirst(), ["1,2"], "the task that spells"),
        (LengthFirst(), torch.tensor([[1], [10]]), "IndexError.*from 0 to 10"),
        (LengthFirst(), torch.ones(2, 3), "give whole numbers"),
        (LengthFirst(), torch.ones(3, dtype=int), r"\(problems, length\)"),
        (nn.Sequential(nn.Embedding(2, 2), nn.GRU(2, 2)), torch.ones(1, 3, dtype=int), "a tuple"),
    ],
)
def test_what_cannot_be_traced_is_named(model, problems, words):
    with pytest.raises(ga.InputError, match=words):
        ga.trace_model(model, problems)
