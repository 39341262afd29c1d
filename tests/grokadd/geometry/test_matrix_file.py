"""Matrices of number embeddings, as people bring them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import FIXTURES, call

import grokadd as ga
from grokadd.geometry.matrix_file import read_matrix

MATRIX = np.random.default_rng(0).integers(-64, 64, (30, 3)) / 8  # exact in bfloat16
SHUFFLED = np.random.default_rng(1).permutation(30).tolist()
RUN = FIXTURES / "format-1/addition"


def lines(separator=",", label=False, order=range(30)):
    rows = ([str(a)] * label + [f"{value:.3f}" for value in MATRIX[a]] for a in order)
    return "".join(separator.join(row) + "\n" for row in rows)


def prefixed(labels, text):
    return "".join(f"{label},{row}\n" for label, row in zip(labels, text.split(), strict=True))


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
        lines(" ").replace(".", ","),
        lines(" ", label=True, order=SHUFFLED),
        lines(label=True),
        "30 3\n" + lines(" ", label=True),
        'the 1.5 2 3\n" 1.5 2 3\n1.0 1.5 2 3\n1990 1.5 2 3\n' + lines(" ", True, SHUFFLED),
        "Zahl,d0,d1,d2\n" + lines(label=True),
        "Zahl,x,y,z\n" + lines(label=True, order=SHUFFLED),
        "id,number,x,y,z\n" + prefixed(range(30), lines(label=True, order=SHUFFLED)),
        "token_id,token,0,1,2\n" + prefixed(range(500, 530), lines(label=True)),
        prefixed([f"tok_{a}" for a in range(30)], lines()),
        json.dumps(MATRIX.tolist()),
        "\n".join(json.dumps({"number": a, "vector": [*MATRIX[a]]}) for a in SHUFFLED),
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
        ("oak 0.5 1.5\nash 0.25 2.5\nelm 1.5 0.5\n", "no row for the number 0"),
        ("id,word,x,y\n0,oak,0.5,1.5\n1,ash,0.25,2.5\n2,elm,1.5,0.5\n", "column 2 labels"),
        (lines(" ", label=True, order=[0, 1, 2, 4]), "number 3"),
        ("0,5,7\n1,3,2\n2,8,8\n", "add a header"),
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


@pytest.mark.slow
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


def test_a_counting_column_that_is_named_like_the_others_is_a_dimension(tmp_path, caplog):
    (tmp_path / "m.csv").write_text("d0,d1,d2,d3\n" + lines(label=True))
    np.testing.assert_array_equal(read_matrix(tmp_path / "m.csv", None, None)[:, 0], range(30))
    assert "column 1 holds whole numbers" in caplog.text
    assert "30 lines from 2 to 31, split at commas: 4 dimensions" in caplog.text


@pytest.mark.slow
def test_a_header_of_any_width(tmp_path):
    matrix = np.random.default_rng(0).integers(-64, 64, (3, 12_000)) / 8
    header = ",".join(f"dimension_{i}" for i in range(12_000))
    np.savetxt(tmp_path / "m.csv", matrix, "%.3f", ",", header=header, comments="")
    np.testing.assert_array_equal(read_matrix(tmp_path / "m.csv", None, None), matrix)


@pytest.mark.parametrize(("name", "warns"), [("transformer.wte.weight", True), ("mine", False)])
def test_a_language_models_rows_are_said_to_be_token_ids(name, warns, tmp_path, caplog):
    save_file({name: torch.tensor(MATRIX)}, tmp_path / "model.safetensors")
    read_matrix(tmp_path / "model.safetensors", None, 20)
    assert ("token ids" in caplog.text and "hf:" in caplog.text) == warns


def test_a_title_of_one_word_a_column_does_not_turn_the_header_into_a_row(tmp_path):
    (path := tmp_path / "m.txt").write_text("my number embeddings\n0 1 2\n0.5 1.5 2\n3.5 4 5.5\n")
    assert read_matrix(path, None, None).tolist() == [[0.5, 1.5, 2], [3.5, 4, 5.5]]


def helix(width):
    angles = 2 * np.pi * np.arange(60) / 10
    features = np.column_stack([np.arange(60) / 60, np.cos(angles), np.sin(angles)])
    noise = np.random.default_rng(2).normal(0, 0.05, (60, width))
    return np.pad(features, ((0, 0), (0, width - 3))) + noise


@pytest.mark.parametrize(("name", "width"), [("m.csv", 24), ("m.npy", 3), ("m.safetensors", 128)])
def test_a_transposed_matrix_is_refused_until_its_layout_is_given(name, width, tmp_path, capsys):
    path, stored = tmp_path / name, helix(width).T.copy()
    np.savetxt(
        tmp_path / "m.csv", stored, "%.3f", ",", header=",".join(map(str, range(60))), comments=""
    )
    np.save(tmp_path / "m.npy", stored)
    save_file({"W_E": torch.tensor(stored)}, tmp_path / "m.safetensors")
    assert call("grokadd.helix", path) == 2
    assert "looks transposed" in capsys.readouterr().err
    found = fitted(capsys, path, "--numbers-in", "columns", "--numbers", 50)
    assert found["periodicity"][0]["verdict"] == "circle"
    assert found["r2"] == pytest.approx(ga.fit_helix(stored.T[:50]).r2, abs=1e-3)
    assert read_matrix(path, None, None, numbers_in="rows").shape == stored.shape


@pytest.mark.parametrize("labels", [["d0", "d1", "d2"], "xyz", "012"])
def test_a_transposed_table_may_label_its_dimensions(labels, tmp_path):
    rows = "\n".join(",".join(map(str, row)) for row in helix(3).T)
    header = ",".join(["dimension", *map(str, range(60))])
    (path := tmp_path / "m.csv").write_text(f"{header}\n{prefixed(labels, rows)}")
    with pytest.raises(ValueError, match=r"transposed"):
        read_matrix(path, None, None)
    np.testing.assert_array_equal(read_matrix(path, None, None, numbers_in="columns"), helix(3))


def test_only_a_transposed_array_gets_a_warning(caplog):
    shared = np.sin(np.arange(24))  # as a position's code is, in a residual stream
    for matrix in (helix(24), np.random.default_rng(3).normal(0, 0.1, (60, 24)) + shared):
        ga.fit_helix(matrix)
    assert not caplog.text
    ga.fit_helix(helix(24).T)
    assert "matrix.T" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        "embed.W_E pos_embed.W_pos unembed.W_U",
        "W_E W_E_pos W_pos W_U",
        "_orig_mod.transformer.wte.weight _orig_mod.transformer.wpe.weight lm_head.weight",
        "tok_emb.weight pos_emb head.weight",
        "token_embedding_table.weight position_embedding_table.weight lm_head.weight",
        "token_emb.emb.weight pos_emb.emb.weight to_logits.weight",
        "embed.weight posEmbed.weight unembed.weight",
        "embedding.weight embedding_out.weight pe",
        "gpt_neox.embed_in.weight embed_out.weight",
        "embeddings.word_embeddings.weight embeddings.token_type_embeddings.weight embedding_in.w",
        "shared.weight encoder.embed_tokens.weight decoder.embed_tokens.weight",
        "model.embed_tokens.weight model.embed_positions.weight mlp.shared_experts.up.weight",
        "params/Embed_0/embedding params/Dense_0/kernel",
    ],
)
def test_the_token_embedding_is_found_under_its_usual_names(names, tmp_path):
    wanted, *others = names.split()
    weights = {wanted: torch.tensor(MATRIX)} | {name: torch.eye(30) for name in others}
    save_file(weights, tmp_path / "m.safetensors")
    np.testing.assert_array_equal(read_matrix(tmp_path / "m.safetensors", None, None), MATRIX)


def test_weights_are_refused_if_the_numbers_rows_are_in_doubt(tmp_path):
    path = tmp_path / "m.safetensors"
    save_file({name: torch.eye(30) for name in ("ema.embed.W_E", "embed.W_E")}, path)
    with pytest.raises(ValueError, match=r"ema\.embed\.W_E, embed\.W_E.*--tensor"):
        read_matrix(path, None, None)
    save_file({"tok_emb.weight": torch.eye(30)}, path)
    (tmp_path / "tokenizer.json").touch()
    with pytest.raises(ValueError, match=r"token ids.*give hf:"):
        read_matrix(path, None, None)


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (RUN, "--encoding cp932"),
        (RUN, "--numbers-in rows"),
        (RUN, "--tensor head"),
        (RUN, "--device cuda --layers"),
        (RUN, "--numbers 50 --patch"),
        (RUN / "model.safetensors", "--encoding cp932"),
        (RUN / "model.safetensors", "--revision main"),
        (f"hf:{RUN}", "--encoding cp932"),
        (f"hf:{RUN}", "--device cuda"),
        (f"hf:{RUN}", "--tensor head --layers"),
        (f"hf:{RUN}", "--leading-space --layers --prompt {a}+{b}={c}"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused(source, flags, capsys):
    assert call("grokadd.helix", source, *flags.split()) == 2
    assert flags.split()[0] in capsys.readouterr().err
