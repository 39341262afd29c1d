"""The helix's fit and patch by layer: on known streams, our own models and a language model."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import FIXTURES, call

import grokadd as ga
from grokadd.geometry.adders import LanguageAdder, TaskAdder, load_language_model
from grokadd.geometry.layers import PERIODS, Reading, fit_layers, patch_layers
from grokadd.geometry.report import helix_summary, layers_figure, patching_table

NUMBERS = np.arange(100)
NOISE = np.random.default_rng(0).standard_normal((100, 120))
CIRCLES = np.column_stack([f(2 * np.pi * NUMBERS / t) for t in (10, 100) for f in (np.sin, np.cos)])
SPLIT = (7, 43)
PROMPT = "sum {a}+{b}={c}"


def test_only_a_helix_is_predicted_for_numbers_held_out():
    kept = np.delete(NUMBERS, SPLIT)
    streams = np.stack([(CIRCLES @ NOISE[:4] + 5)[kept], NOISE[kept]])
    fits = fit_layers(kept, streams, PERIODS)
    helix, noise = ({name: r2[i] for name, r2 in fits["r2"].items()} for i in (0, 1))
    assert fits["rank"] == 8
    assert [helix[name] for name in ("helix", "circles", "pca")] == pytest.approx([1, 1, 1])
    assert helix["shuffled"] < 0 < helix["polynomial"] < 0.7
    assert noise["helix"] < 0  # a fit that saw its own rows would score 8/97


class NearestNumber:
    """Adds the number whose stream, in `columns`, is nearest to the one at a."""

    numbers = NUMBERS
    streams = np.stack([np.hstack([CIRCLES, 0.1 * NOISE])] * 2)

    def __init__(self, columns):
        self.columns = columns

    def problems(self, rng):
        return np.column_stack([NUMBERS, NUMBERS]), np.column_stack([NUMBERS[::-1], NUMBERS])

    def read(self, base, source, patch=None):
        vectors = self.streams[0][base[:, 0]] if patch is None else patch[1]
        logits = -np.square(vectors[:, None] - self.streams[0])[:, :, self.columns].sum(axis=2)
        return Reading(logits[np.arange(len(base)), source[:, 0]], logits.argmax(1) == source[:, 0])


@pytest.mark.parametrize(("columns", "used"), [(slice(4), True), (slice(4, None), False)])
def test_the_patch_tells_a_helix_that_is_used_from_one_that_is_only_there(columns, used):
    found = patch_layers(NearestNumber(columns), PERIODS)
    wins = {name: outcome["wins"][0] for name, outcome in found["patches"].items()}
    assert (found["accuracy"], found["pairs"], wins["activation"]) == (1, 100, 1)
    assert wins["helix"] > 0.95 if used else wins["helix"] < 0.05
    assert wins["shuffled"] < 0.05
    assert "(100%)" in patching_table(found)
    assert len(layers_figure(None, found, "title").axes[0].lines) == 7


def assert_first_patch_equals_the_source(adder):
    base, source = adder.problems(np.random.default_rng(0))
    vectors = adder.streams[0][np.searchsorted(adder.numbers, source[:, 0])]
    patched = adder.read(base, source, (0, vectors))
    assert not np.allclose(patched.logits, adder.read(base, source).logits)
    return base, source, patched


def test_our_model_patched_at_its_input_answers_as_for_the_other_number():
    run = ga.load_run(FIXTURES / "format-1/addition")
    adder = TaskAdder(run.model, run.task, run.problems("test")[:60], 100)
    np.testing.assert_allclose(adder.streams[1:], run.operand_streams(), atol=1e-5)
    base, source, patched = assert_first_patch_equals_the_source(adder)
    for one, other, logit in zip(base, source, patched.logits, strict=True):
        own, tokens = run.encode([f"{a}+{b}={a + b}" for a, b in (one, other)])
        place = next(i for i in range(2, len(own)) if own[i] != tokens[i])
        expected = run.model(tokens[None])[0, place - 1, tokens[place]].item()
        assert logit == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A random GPT-2, whose tokenizer has each number below 100 but for 7, and 43 in two."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = ["?", "sum", "+", "=", "##3", *(str(a) for a in NUMBERS if a not in SPLIT)]
    tokenizer = Tokenizer(
        models.WordPiece({word: i for i, word in enumerate(words)}, unk_token="?")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    path = tmp_path_factory.mktemp("language-model")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    sizes = {"vocab_size": len(words), "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(path)
    return path


@pytest.mark.slow
def test_a_language_models_streams_and_patches_match_its_own_outputs(folder):
    language = load_language_model(str(folder), None, "cpu")
    adder = LanguageAdder(language, PROMPT, 100)
    assert set(NUMBERS) - set(adder.numbers) == {7}
    assert adder.numbers[adder.lengths > 1].tolist() == [43]
    for a in (0, 42, 43, 44, 99):
        tokens = language.tokenizer(f"sum {a}", return_tensors="pt")["input_ids"]
        states = torch.stack(language.model(tokens, output_hidden_states=True).hidden_states)
        found = adder.streams[:2, adder.numbers == a]
        np.testing.assert_allclose(found, states[:2, :, -1].detach(), atol=1e-6)
    base, source, patched = assert_first_patch_equals_the_source(adder)
    assert 43 not in np.r_[base[:, 0], source[:, 0]]
    tokens = language.tokenizer([f"sum {a}+{b}={a + b}" for a, b in source], return_tensors="pt")
    logits = language.model(tokens["input_ids"]).logits[:, -2].detach()
    expected = logits.gather(1, tokens["input_ids"][:, -1:])[:, 0]
    np.testing.assert_allclose(patched.logits, expected, atol=1e-5)


def test_the_command_counts_split_numbers_and_says_that_the_model_cannot_add(folder, capsys):
    flags = [f"hf:{folder}", "--layers", "--patch", "--prompt", PROMPT, "--device", "cpu"]
    assert call("grokadd.helix", *flags, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["left_out"], found["consecutive"], len(found["layers"])) == (1, [8, 99], 2)
    assert (found["split"], found["search"]["layers"]) == (1, 3)
    assert (found["layer_fits"]["numbers"], found["layer_patching"]["pairs"]) == (99, 0)
    accuracy = found["layer_patching"]["accuracy"]
    assert f"cannot add: it answers {accuracy:.1%}" in patching_table(found["layer_patching"])
    for extra, cure in [(["--numbers", 10], "needs 20"), (["--prompt", "{a}+{b}="], "ending in c")]:
        assert call("grokadd.helix", *flags, *extra) == 2
        assert cure in capsys.readouterr().err


@pytest.mark.parametrize(("whole", "uneven"), [(range(10), False), (range(10, 100, 10), True)])
def test_numbers_of_several_tokens_are_read_at_their_last(
    whole, uneven, folder, tmp_path, capsys, no_figures
):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = dict.fromkeys(["?", *map(str, [*range(10), *whole]), *(f"##{d}" for d in range(10))])
    tokenizer = Tokenizer(models.WordPiece({w: i for i, w in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    model = shutil.copytree(folder, tmp_path / "model")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(model)
    assert call("grokadd.helix", f"hf:{model}", "--json", "--out", tmp_path / "out") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["split"], found["left_out"]) == (100 - len({*range(10), *whole}), 0)
    assert ("a period by itself" in helix_summary(found)) == uneven
    # A random vector for each last digit is periodic, and no circle.
    first = {c["period"]: c["verdict"] for c in found["search"]["codes"] if c["layer"] == 0}
    assert (first[10], set(first.values())) == ("periodic", {"periodic"})
    rows = (tmp_path / "out/periods.csv").read_text().splitlines()
    assert len(rows) == 1 + len(found["search"]["codes"])


def test_half_precision_weights_run_in_float32_on_any_device(folder, tmp_path):
    language = load_language_model(str(folder), None, "cpu")
    language.model.half().save_pretrained(tmp_path)
    language.tokenizer.save_pretrained(tmp_path)
    assert load_language_model(str(tmp_path), None, "meta").model.dtype == torch.float32


@pytest.mark.parametrize("method", ["to", "forward"])
def test_a_gpu_that_runs_out_of_memory_gets_one_line(method, folder, capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")

    monkeypatch.setattr(f"transformers.GPT2LMHeadModel.{method}", fail)
    assert call("grokadd.helix", f"hf:{folder}", "--layers", "--prompt", PROMPT) == 2
    assert "out of memory for this model; give --device cpu" in capsys.readouterr().err


def test_a_models_own_code_is_never_run(folder, tmp_path, capsys):
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": classes}))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert call("grokadd.helix", f"hf:{tmp_path}", "--layers") == 2
    assert "needs its own code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
