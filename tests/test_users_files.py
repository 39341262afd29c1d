"""Matrices, models and problem lists, as people bring them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import FIXTURES, call

import grokadd as ga
from grokadd.readers import hub
from grokadd.readers.matrix_file import read_matrix
from grokadd.readers.problem_file import read_problems
from grokadd.tasks.questions import parse_question

MATRIX = np.random.default_rng(0).integers(-64, 64, (30, 3)) / 8  # exact in bfloat16
RUN = FIXTURES / "format-1/addition"


def lines(separator=",", label=False, order=range(30)):
    rows = ([str(a)] * label + [f"{value:.3f}" for value in MATRIX[a]] for a in order)
    return "".join(separator.join(row) + "\n" for row in rows)


def fitted(capsys, *flags):
    assert call("grokadd.helix", *flags, "--json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "text",
    [
        lines(),
        lines(" "),
        "My embeddings\n\nd0\td1\td2\n" + lines("\t") + "\n\n",
        lines(";").replace(".", ","),
        "0,1,2\n" + lines(),
        ",0,1,2\n" + lines(label=True),
        "Number,x,y,z\n" + lines(label=True, order=range(29, -1, -1)),
        "x,y,z,note,token\n" + "".join(f"{r},ok,{a}\n" for a, r in enumerate(lines().split())),
    ],
)
def test_a_table_reads_like_a_clean_one(text, tmp_path):
    (tmp_path / "m.csv").write_text(text, encoding="utf-8-sig")
    np.testing.assert_array_equal(read_matrix(tmp_path / "m.csv", None, None), MATRIX)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#DIV/0!,1.5,2\n" + lines(), "line 1: '#DIV/0!'"),
        ("n/a,n/a,2\n" + lines(), "line 1: 'n/a'"),
        (lines() + "1.5,,2\n", "line 31"),
        ("number,x,y,z\n" + lines(label=True, order=range(1, 30)), "number 0"),
        ("number,x,y,z\n" + lines(label=True, order=[0, 1, 1]), "repeats"),
        ("0.5;1,5;2\n" + lines(";"), "decimal"),
    ],
)
def test_a_faulty_table_loses_no_row_silently(text, words, tmp_path):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(ValueError, match=words):
        read_matrix(tmp_path / "m.csv", None, None)


def test_binary_files_and_a_run_give_the_same_fit(tmp_path, capsys):
    np.save(tmp_path / "m.npy", MATRIX)
    weights = {"a.wte.weight": torch.tensor(MATRIX).bfloat16(), "head": torch.eye(30)}
    save_file(weights, tmp_path / "m.safetensors")
    for name in ("m.npy", "m.safetensors"):
        found = fitted(capsys, tmp_path / name, "--periods", 2, 10, "--numbers", 20)
        assert found["r2"] == pytest.approx(ga.fit_helix(MATRIX[:20], [2, 10]).r2)
    other = fitted(capsys, tmp_path / "m.safetensors", "--tensor", "head")
    assert other["r2"] == pytest.approx(other["chance"])
    stored = ga.load_run(RUN).result["helix"]["r2"]
    assert fitted(capsys, RUN / "model.safetensors")["r2"] == pytest.approx(stored)


def test_layers_spectrum_and_files(tmp_path, capsys):
    found, run = fitted(capsys, RUN, "--layers", "--patch", "--out", tmp_path), ga.load_run(RUN)
    streams = run.activations([f"{a}+987" for a in range(100)])[:, :, 1]
    expected = [ga.fit_helix(stream).r2 for stream in streams]
    assert [fit["r2"] for fit in found["layers"]] == pytest.approx(expected, rel=1e-4)
    power = (np.abs(np.fft.fft(run.embeddings().astype(float), axis=0)) ** 2).sum(axis=1)[1:]
    assert found["spectrum"] == pytest.approx(power[:50] / power.mean())
    assert found["patching"]["ablation"]["rank"] == 3
    assert (tmp_path / "spectrum.csv").read_text().splitlines()[10].startswith("0.1,10.0,")


@pytest.mark.parametrize("name", ["m.npy", "m.safetensors", "m.csv", "m.pt"])
def test_a_damaged_file_gets_one_line(name, tmp_path, capsys):
    (tmp_path / name).write_bytes(bytes(range(256)))
    assert call("grokadd.helix", tmp_path / name) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.fixture
def model(tmp_path):
    """Tokens for 0..29 in reverse order, and for "##0" to "##9"; weights in two shards."""
    pieces = ["[UNK]", *(f"##{digit}" for digit in range(10)), *map(str, range(29, -1, -1))]
    wordpiece = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    wordpiece |= {"max_input_chars_per_word": 99, "vocab": {p: i for i, p in enumerate(pieces)}}
    empty = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    tokenizer = {"version": "1.0", "added_tokens": [], "model": wordpiece, **dict.fromkeys(empty)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    table = torch.tensor(np.vstack([np.ones((11, 3)), MATRIX[::-1]])).half()
    save_file({"model.embed_tokens.weight": table, "z": torch.zeros(999, 999)}, tmp_path / "one")
    shards = {"model.embed_tokens.weight": "one", "lm_head.weight": "never read"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return tmp_path


def test_a_model_folder_and_a_tokenizer_that_splits_numbers(model, capsys):
    found = fitted(capsys, f"hf:{model}", "--numbers", 30)
    assert found["r2"] == pytest.approx(ga.fit_helix(MATRIX).r2)
    assert call("grokadd.helix", f"hf:{model}") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "splits 30 into ['3', '##0']" in line
    assert "--numbers 30" in line


def test_only_the_embedding_is_downloaded(model, monkeypatch):
    sent = []

    class Ranges(BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            sent.append((model / self.path[1:]).read_bytes()[first : last + 1])
            self.send_response(206)
            self.end_headers()
            self.wfile.write(sent[-1])

    with ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda _, name: f"{address}/{name}")
        monkeypatch.setattr("huggingface_hub.utils.build_hf_headers", dict)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: model / name)
        try:
            np.testing.assert_array_equal(hub.hub_embeddings("some/model", None, 30), MATRIX)
        finally:
            server.shutdown()
    assert sum(map(len, sent)) < 1000


@pytest.mark.parametrize(
    "text",
    [
        "100+23=123\n999 + 999 = 1,998\n",
        "Homework\n\n# easy first\n１００＋２３＝１２３\n999+999=1998,,\n",
        "problem,answer\n100+23,123\n999+999,1998\nTotal,2121\n",
        "Answer;Problem\n123,0;100+23=\n1.998;999+999=\n",
        "| n | problem | answer |\n|---|---|---|\n| 1 | 100+23 | 123 |\n| 2 | 999+999 | 1 998 |\n",
        '"100+23"\t123\n"999+999"\t1.998E+03\n',
    ],
)
def test_a_problem_list_reads_like_a_clean_one(text, tmp_path):
    (tmp_path / "p.txt").write_text(text, encoding="utf-16")
    found = [parse_question(line, "add") for line in read_problems(tmp_path / "p.txt").values()]
    assert found == [(100, 23, 123), (999, 999, 1998)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("abc+45\n1+1\n", "line 1"),
        ("1+1\noops\n2+2\n", "line 2"),
        ("problem,answer\n1+1,n/a\n", "line 2: the answer 'n/a'"),
        ("1+1\n1,000+5\n", "line 2"),
        ("1+1\n5+1,000\n", "line 2: 1000"),
    ],
)
def test_a_faulty_problem_is_named(text, words, tmp_path, capsys):
    (tmp_path / "p.txt").write_text(text)
    assert call("grokadd.ask", RUN, "--file", tmp_path / "p.txt") == 2
    assert words in capsys.readouterr().err
