"""Language models, from a folder or from a mocked hub."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save_file
from support import call
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import grokadd as ga
from grokadd.geometry.hub import hub_embeddings
from grokadd.runs.start import planted_embedding

MATRIX = np.random.default_rng(0).integers(-64, 64, (30, 3)) / 8
NUMBERS = [*map(str, range(30))]


def save_model(folder, tokenizer, weights="model.safetensors"):
    """The token of a holds MATRIX[a], and minus that after a space."""
    tokenizer.save(str(folder / "tokenizer.json"))
    table = np.ones((tokenizer.get_vocab_size(), 3), np.float16)
    for token, place in tokenizer.get_vocab().items():
        if (number := token.lstrip("▁Ġ")) in NUMBERS:
            table[place] = MATRIX[int(number)] * (1 if token == number else -1)
    save_file({"model.embed_tokens.weight": table, "z": np.zeros((9, 9))}, folder / weights)
    return str(folder)


def ids(pieces):
    return {piece: place for place, piece in enumerate(pieces)}


def sentence_piece(pieces):
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["?", "▁", *pieces]], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


@pytest.fixture
def model(tmp_path):
    """Tokens for 0..29 in reverse order, and for "##0" to "##9"; weights in two shards."""
    pieces = ["[UNK]", *(f"##{digit}" for digit in range(10)), *NUMBERS[::-1]]
    save_model(tmp_path, Tokenizer(models.WordPiece(ids(pieces), unk_token="[UNK]")), "one")
    shards = {"model.embed_tokens.weight": "one", "lm_head.weight": "never read"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return tmp_path


def test_a_model_folder_and_a_tokenizer_that_splits_numbers(model, capsys, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(model.parent))
    assert call("grokadd.helix", f"hf:~/{model.name}", "--numbers", 30, "--json") == 0
    assert json.loads(capsys.readouterr().out)["r2"] == pytest.approx(ga.fit_helix(MATRIX).r2)
    assert call("grokadd.helix", f"hf:{model}", "--tensor", "model.embed_tokens.weight") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "splits 30 into ['3', '##0']" in line
    assert "--numbers 30" in line
    assert call("grokadd.helix", model) == 2
    assert f"give hf:{model}" in capsys.readouterr().err


def test_a_planted_number_that_is_split_starts_at_the_mean_of_its_tokens(model):
    planted = planted_embedding(f"hf:{model}", np.ones((300, 3)), seed=0)
    np.testing.assert_array_equal(planted[:30], MATRIX)
    # 47 is "4" and "##7", whose row is all ones.
    np.testing.assert_allclose(planted[30:], (MATRIX[np.arange(30, 300) // 10] + 1) / 2)


def test_a_bare_space_is_no_part_of_a_planted_number(tmp_path):
    folder = save_model(tmp_path, sentence_piece(NUMBERS))
    np.testing.assert_array_equal(planted_embedding(f"hf:{folder}", MATRIX, seed=0), MATRIX)


def test_digit_tokens_are_not_planted_because_their_mean_confuses_numbers(tmp_path):
    folder = save_model(tmp_path, sentence_piece(NUMBERS[:10]))
    with pytest.raises(ValueError, match=r"spells 11 as .*tokens of several digits"):
        planted_embedding(f"hf:{folder}", MATRIX, seed=0)


def test_a_single_file_wins_over_a_stale_index(model):
    (model / "one").rename(model / "model.safetensors")
    np.testing.assert_array_equal(hub_embeddings(str(model), None, 30), MATRIX)


def test_sentence_piece_tokens_have_one_form_throughout(tmp_path):
    folder = save_model(tmp_path, sentence_piece([*NUMBERS, "▁0", "▁10", "▁20"]))
    np.testing.assert_array_equal(hub_embeddings(folder, None, 30), MATRIX)
    with pytest.raises(ValueError, match="drop --leading-space"):
        hub_embeddings(folder, None, 30, leading_space=True)
    save_model(tmp_path, sentence_piece([*NUMBERS[:10], *(f"▁{a}" for a in NUMBERS)]))
    np.testing.assert_array_equal(hub_embeddings(folder, None, 30), -MATRIX)


@pytest.mark.parametrize("space", ["▁", "Ġ"])
def test_leading_space_picks_the_other_form(space, tmp_path):
    pieces = [*NUMBERS, *(space + number for number in NUMBERS)]
    tokenizer = sentence_piece(pieces)
    if space == "Ġ":
        tokenizer = Tokenizer(models.WordLevel(ids(pieces)))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    folder = save_model(tmp_path, tokenizer)
    np.testing.assert_array_equal(hub_embeddings(folder, None, 30), MATRIX)
    np.testing.assert_array_equal(hub_embeddings(folder, None, 30, leading_space=True), -MATRIX)


@pytest.mark.parametrize(
    "normalizer", [{"type": "Unheard"}, {"type": "Precompiled", "precompiled_charsmap": None}]
)
def test_a_tokenizer_that_does_not_load_is_blamed(normalizer, model):
    content = json.loads((model / "tokenizer.json").read_text()) | {"normalizer": normalizer}
    (model / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"tokenizer\.json .*version of tokenizers"):
        hub_embeddings(str(model), None, 30)


@pytest.fixture
def hub(model, monkeypatch):
    """Serves the model to the real client. A (status, code) in `faults` answers one request."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.paths.append(self.path)
            file = model / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            usual = (200, "") if content else (404, "EntryNotFound")
            status, code = server.faults.pop() if server.faults else usual
            self.send_response(status)
            headers = {
                "X-Repo-Commit": "a" * 40,
                "ETag": file.name.encode().hex(),
                "X-Error-Code": code,
            }
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.faults = [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": model / "cache"}
        monkeypatch.setattr(
            "huggingface_hub.hf_hub_download",
            lambda *names, **options: hf_hub_download(*names, **options, **local, token=False),
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


def test_a_download_outlasts_a_503_and_then_works_offline(hub, monkeypatch):
    hub.faults.append((503, ""))
    np.testing.assert_array_equal(hub_embeddings("a/b", None, 30, revision="step8"), MATRIX)
    assert "/a/b/resolve/step8/one" in hub.paths
    assert not any("never" in path for path in hub.paths)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(hub_embeddings("a/b", None, 30, revision="step8"), MATRIX)
    with pytest.raises(ValueError, match="connection"):
        hub_embeddings("a/other", None, 30)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ((401, "GatedRepo"), "gated.*hf auth login"),
        ((404, "RepoNotFound"), "no folder or model"),
        ((404, "RevisionNotFound"), "--revision"),
        ((404, "EntryNotFound"), "no tokenizer.json"),
    ],
)
def test_the_hubs_refusals_name_their_cause(fault, words, hub):
    hub.faults.append(fault)
    with pytest.raises(ValueError, match=words):
        hub_embeddings("a/b", None, 30)
