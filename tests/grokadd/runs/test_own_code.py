"""A user's own task and model, other sizes, and starting from an earlier run."""

import json
import shutil
import sys

import pytest
import torch
from arithmetic_runs import HERE, interrupt, refused
from own_code import Larger, Recurrent
from support import FIXTURES, call
from torch import nn

import grokadd as ga
from grokadd.models.config import ModelConfig
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.transformer import Transformer

pytestmark = pytest.mark.usefixtures("no_figures")

OWN = {"task": Larger(), "model": Recurrent, "steps": 8, "eval_every": 4, "batch": 16}
SMALL = {"width": 8, "layers": 1, "steps": 2, "eval_every": 2, "batch": 8}
STORED = FIXTURES / "tasks"


@pytest.mark.slow
def test_own_code_resumes_exactly_and_opens_as_the_users_module(tmp_path):
    whole = ga.train(tmp_path / "whole", **OWN, **HERE)
    interrupt(tmp_path / "cut", **OWN)
    assert ga.train(tmp_path / "cut", **OWN, **HERE).history == whole.history
    run = ga.load_run(tmp_path / "cut", task=Larger(), model=Recurrent)
    assert type(run.model) is Recurrent
    assert run.settings.optimizer == "adamw"
    assert (run.embeddings() == whole.model.tokens.weight[:8].detach().numpy()).all()
    assert "Larger with Recurrent" in (run.folder / "report.md").read_text()
    with pytest.raises(ga.InputError, match="built-in transformer"):
        run.activations(["1,2"])


def test_changed_code_is_refused(tmp_path, caplog):
    class Smaller(Larger):
        def answers(self, problems):
            return problems.min(axis=1)

    class Doubled(Recurrent):
        def forward(self, tokens):
            return 2 * super().forward(tokens)

    interrupt(tmp_path, **OWN)
    for change in ({"task": Smaller()}, {"model": Doubled}):
        with pytest.raises(ga.InputError, match="other code"):
            ga.train(tmp_path, **OWN | change, **HERE)
    with pytest.raises(ga.InputError, match="give it again"):
        ga.train(tmp_path, **OWN | {"model": None}, **HERE)
    with pytest.raises(ga.InputError, match="another task"):
        ga.load_run(tmp_path, task=Smaller(), model=Recurrent)
    assert type(ga.load_run(tmp_path, task=Larger(), model=Doubled).model) is Doubled
    assert "another model" in caplog.text


@pytest.mark.slow
def test_a_stored_folder_opens_only_with_its_code_and_never_imports_a_name(
    tmp_path, monkeypatch, capsys
):
    folder = shutil.copytree(STORED / "own-code", tmp_path / "run")
    run = ga.load_run(folder, task=Larger(), model=Recurrent)
    problems = run.problems("test")
    right = run.answer([f"{a},{b}" for a, b in problems]) == problems.max(axis=1)
    assert right.sum() == run.result["test"]["correct"] > 0

    (tmp_path / "named_in_folder.py").write_text("factory = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config["user_model"]["name"] = "named_in_folder:factory"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ga.InputError, match="give it again"):
        ga.load_run(folder, task=Larger())
    assert call("grokadd.ask", folder, "3,5") == 2
    assert call("grokadd.helix", folder, "--json") == 0
    assert json.loads(capsys.readouterr().out)["r2"] == pytest.approx(run.result["helix"]["r2"])
    assert call("grokadd.helix", folder, "--patch") == 2
    code = ["--task", "own_code:Larger", "--model", "own_code:Recurrent"]
    assert call("grokadd.ask", folder, "3,5", *code) == 0
    assert capsys.readouterr().out == f"{run.answer(['3,5'])[0]}\n"
    (asked := tmp_path / "asked.txt").write_text("3,5\n\n7,0\n")
    assert call("grokadd.ask", folder, "--file", asked, *code) == 0
    assert capsys.readouterr().out.split() == [*map(str, run.answer(["3,5", "7,0"]))]
    for problem in ("three", "3,50"):
        assert call("grokadd.ask", folder, problem, *code) == 2
    assert "named_in_folder" not in sys.modules


def _transformer(task):
    sizes = {"vocabulary": task.vocabulary, "max_length": task.max_length}
    return Transformer(ModelConfig(**sizes, width=8, layers=1))


@pytest.mark.slow
def test_a_hook_on_a_users_transformer_is_trained_through_and_frozen_weights_stay(
    tmp_path, no_report
):
    def silenced(task):
        model = _transformer(task)
        model.embedding.requires_grad_(False)
        model.head.register_forward_hook(lambda module, inputs, logits: 0 * logits)
        return model

    run = ga.train(tmp_path, **OWN | {"model": silenced}, **HERE)
    assert run.history[-1]["loss"] == pytest.approx(torch.tensor(10.0).log().item())
    assert (run.embeddings(4) == run.embeddings(8)).all()


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: model.register_forward_pre_hook(lambda *_: None),
        lambda model: model.layers[0].up.register_full_backward_hook(lambda *_: None),
        lambda model: setattr(model.layers[0], "forward", lambda x: x),
        lambda model: setattr(model, "norm", nn.Tanh()),
    ],
)
def test_no_kernel_stands_in_for_an_altered_transformer(alter):
    model = _transformer(Larger())
    assert model.is_stock
    alter(model)
    with open_engine(model, 1) as engine:
        assert type(engine) is TorchEngine


def test_a_model_needs_no_embedding_table(tmp_path):
    class OneHot(nn.Linear):
        def forward(self, tokens):
            return super().forward(nn.functional.one_hot(tokens, 10).float())

    run = ga.train(tmp_path, **OWN | {"model": lambda task: OneHot(10, 10)}, **HERE)
    assert (run.result["status"], run.result["helix"]) == ("finished", None)


class Peeking(Recurrent):
    def forward(self, tokens):
        return super().forward(tokens.flip(1)).flip(1)


def _altered(**members):
    return type("Altered", (Larger,), members)()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"task": Larger}, "an instance"),
        ({"task": _altered(vocabulary=9)}, "a token of Altered"),
        ({"task": _altered(prompts=lambda _, rows: rows + 4)}, "uses token"),
        ({"task": _altered(max_length=4)}, "max_length is 4"),
        ({"task": _altered(longest_reply=1)}, "longest_reply"),
        ({"task": _altered(decode=lambda *_: 0)}, "decodes 0"),
        ({"task": _altered(problems=lambda *_: [[1, 2]])}, "NumPy array"),
        ({"task": _altered(problems=lambda *_: Larger().problems("test", "", 0))}, "both train"),
        ({"model": nn.Linear(1, 1)}, "builds a new"),
        ({"model": lambda task: None}, "torch module"),
        ({"model": lambda task: nn.Embedding(10, 3)}, "return logits"),
        ({"model": Peeking}, "causal mask"),
        ({"optimizer": "muon"}, "no matrices"),
        ({"curriculum": "free"}, "no cells"),
    ],
)
def test_code_that_breaks_its_contract_is_refused_before_anything_is_written(
    change, words, tmp_path
):
    refused(tmp_path, words, **OWN | change)


@pytest.mark.slow
def test_a_run_starts_from_the_weights_and_sizes_of_another(tmp_path, no_report):
    sizes = {"modulus": 7, "heads": 2, "ffn": 12, "split_seed": 3}
    first = ga.train(tmp_path / "first", **SMALL, **sizes, **HERE)
    assert first.trace(["1+2"])["blocks.0.attn.hook_pattern"].shape == (1, 2, 3, 3)
    assert first.model.layers[0].up.weight.shape == (12, 8)

    start = {"from": first.folder, "steps": 2}
    refused(tmp_path, "heads 2", **start, heads=4)
    refused(tmp_path, "architecture", **start, recipe="study")
    refused(tmp_path, "same tokens", **start, modulus=11)
    refused(tmp_path, "no finished run", from_run=tmp_path)

    flags = ["--from", first.folder, "--steps", 2, "--batch", 8, "--keep-every", 1]
    assert call("grokadd.run", *flags, "--out", tmp_path / "next") == 0
    began = ga.load_run(tmp_path / "next", step=0)
    torch.testing.assert_close(began.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert (began.problems("test") == first.problems("test")).all()
    shutil.rmtree(first.folder)
    assert call("grokadd.run", *flags, "--out", tmp_path / "next") == 0


@pytest.mark.slow
def test_a_run_on_longer_numbers_keeps_the_positions_that_it_starts_from(tmp_path):
    source = ga.load_run(STORED / "digits")
    interrupt(tmp_path, from_run=source.folder, steps=1, batch=4, keep_every=1, digits=2)
    positions = ga.load_run(tmp_path, step=0).model.positions
    assert len(positions) > len(source.model.positions)
    assert (positions[: len(source.model.positions)] == source.model.positions).all()


@pytest.mark.parametrize(
    ("change", "words"), [({"heads": 3}, "multiple of 3"), ({"ffn": 0}, "ffn")]
)
def test_impossible_sizes_are_refused(change, words, tmp_path):
    refused(tmp_path, words, **change)
