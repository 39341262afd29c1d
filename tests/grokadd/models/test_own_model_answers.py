"""A user's model is scored on what it would answer, or else refused for the right cause."""

import pytest
import torch
from arithmetic_runs import HERE, interrupt, refused
from own_code import Larger
from support import call, strict_json
from torch import nn
from torch.nn import functional

import grokadd as ga

pytestmark = pytest.mark.usefixtures("no_report")

DIGITS = {"digits": 1, "tokens": "digit", "lr": 0.03, "batch": 16, "steps": 4, "eval_every": 2}
LARGER = {"task": Larger(), "lr": 0.03, "batch": 16, "steps": 4, "eval_every": 2}


class Summing(nn.Module):
    """Causal, until its `branch` is not. A `gate` of zero hides that branch at first."""

    def __init__(self, task, branch=torch.tanh, gate=1.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(task.vocabulary, 8), nn.Linear(8, task.vocabulary)
        self.branch, self.gate = branch, nn.Parameter(torch.tensor(gate))

    def forward(self, tokens):
        stream = self.embedding(tokens)
        return self.head(stream.cumsum(1) + self.gate * self.branch(stream))


def _in_pairs(stream):
    """Only each odd position sees the next."""
    return stream.roll(-1, 1) * (torch.arange(stream.shape[1]) % 2)[:, None]


FAULTS = [
    (lambda x: x.roll(-1, 1), "looks ahead"),
    (_in_pairs, "looks ahead"),
    (lambda x: x.mean(1, keepdim=True), "looks ahead"),
    (lambda x: x * x.shape[1], "looks ahead"),
    (lambda x: x.cumsum(0), "mixes the examples"),
    (lambda x: x - x.mean(0), "mixes the examples"),
    (lambda x: x * torch.arange(len(x))[:, None, None].cos(), "mixes the examples"),
    (lambda x: functional.dropout(x, 0.1), "random in evaluation"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("branch", "cause"), FAULTS)
def test_a_fault_is_named_whether_it_is_there_at_first_or_is_learned(branch, cause, tmp_path):
    refused(tmp_path, f"^the model.* {cause}", model=lambda task: Summing(task, branch), **DIGITS)
    with pytest.raises(ga.InputError, match=f"at step [24] the model.* {cause}"):
        ga.train(tmp_path, model=lambda task: Summing(task, branch, 0.0), **DIGITS, **HERE)
    assert not (tmp_path / "result.json").exists()


def test_masked_tokens_hide_no_fault(tmp_path):
    class Masked(Summing):
        def forward(self, tokens):
            return super().forward(tokens).index_fill(-1, torch.tensor(10), -1e9)

    refused(tmp_path, "looks ahead", model=lambda task: Masked(task, FAULTS[0][0]), **DIGITS)


def peeking(task):
    return Summing(task, FAULTS[0][0])


@pytest.mark.slow
def test_a_stored_model_is_held_to_the_same_when_it_is_opened_or_asked(tmp_path, capsys, caplog):
    run = ga.train(tmp_path, model=Summing, **DIGITS, **HERE)
    opened = ga.load_run(tmp_path, model=peeking)  # what was stored always opens
    assert opened.history == run.history and "looks ahead" in caplog.text
    with pytest.raises(ga.InputError, match="looks ahead"):
        opened.answer(["1+2"])
    for command in (["grokadd.ask", tmp_path, "1+2"], ["grokadd.explain", tmp_path]):
        assert call(*command, "--model", f"{__name__}:peeking") == 2
        assert "looks ahead" in capsys.readouterr().err
    run.model.branch = lambda x: x.cumsum(0)
    with pytest.raises(ga.InputError, match="mixes the examples"):
        run.answer(["1+2", "3+4"])


def test_state_that_is_not_saved_or_not_fresh_is_refused(tmp_path):
    class Annealed(Summing):
        calls = 0

        def forward(self, tokens):
            self.calls += self.training
            return super().forward(tokens).roll(self.calls, -1)

    built = Summing(Larger())
    refused(tmp_path, "build the module inside", model=lambda task: built, **LARGER)
    with pytest.raises(ga.InputError, match="saved weights"):
        ga.train(tmp_path, model=Annealed, **LARGER, **HERE)


class Turning(Summing):
    def __init__(self, task, kind):
        super().__init__(task)
        self.turn = nn.Parameter(torch.randn(8, dtype=kind))

    def forward(self, tokens):
        return self.head((self.embedding(tokens).cumsum(1) * self.turn).real.float())


def _with(**parts):
    def build(task):
        model = Summing(task)
        for name, make in parts.items():
            setattr(model, name, make())
        return model

    return build


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        _with(embedding=lambda: nn.Embedding(10, 8, sparse=True)),
        _with(head=lambda: nn.LazyLinear(10)),
        lambda task: Turning(task, torch.complex64),
        lambda task: Turning(task, torch.complex128),
        lambda task: Summing(task).bfloat16(),
    ],
    ids=["sparse", "lazy", "complex64", "complex128", "bfloat16"],
)
def test_unusual_weights_train_resume_and_answer_as_scored(model, tmp_path):
    settings = LARGER | {"model": model, "steps": 20, "eval_every": 10}
    whole = ga.train(tmp_path / "whole", **settings, **HERE)
    interrupt(tmp_path / "cut", **settings)
    assert ga.train(tmp_path / "cut", **settings, **HERE).history == whole.history
    assert whole.history[1]["loss"] < whole.history[0]["loss"]
    right = [whole.answer([f"{a},{b}"]) == [max(a, b)] for a, b in whole.problems("test")]
    assert sum(right) == whole.result["test"]["correct"]


class Placed(nn.Module):
    """The position table has the usual name, and is nearer the vocabulary in size."""

    def __init__(self, task):
        super().__init__()
        self.embedding, self.tokens = nn.Embedding(32, 4), nn.Embedding(64, 12)
        self.gru, self.head = nn.GRU(16, 8, batch_first=True), nn.Linear(8, task.vocabulary)

    def forward(self, tokens):
        places = self.embedding(torch.arange(tokens.shape[1]).expand_as(tokens))
        return self.head(self.gru(torch.cat([self.tokens(tokens), places], -1))[0])


@pytest.mark.slow
def test_any_model_gives_its_token_table_and_is_explained_by_its_layers(
    tmp_path, no_figures, caplog
):
    run = ga.train(tmp_path, modulus=23, model=Placed, steps=2, keep_every=2, **HERE)
    assert (run.embeddings() == run.model.tokens.weight[:23].detach().numpy()).all()
    assert "adamw at a learning rate of 0.001, not with the recipe's muon at 0.03" in caplog.text
    assert call("grokadd.explain", tmp_path, "--model", f"{__name__}:Placed", "--threads", 1) == 0
    found = strict_json(tmp_path / "explain/explanation.json")
    assert (found["streams"], found["training"]["steps"]) == (["tokens", "gru"], [0, 2])
    assert found["accuracy"] == run.result["test"]["accuracy"]
    units = found["probes"]["a units"]["accuracy"]
    assert units[0][0] > 0.8 > 0.3 > units[0][1]
