import json

import numpy as np
import pytest
from support import FIXTURES, call

from smoothrate._runkit.presentation import write_csv
from smoothrate.curves.table import ColumnChoices, read_curves

CLEAN = "n,error\n256,0.5\n1024,0.25\n4096,0.125\n"
LOG = [{"epoch": n / 512, "test": {"loss": 8 / n**0.5}, "step": n} for n in (256, 1024, 4096)]


def read(tmp_path, text, encoding="utf-8", **columns):
    (path := tmp_path / "curve.csv").write_bytes(text.encode(encoding))
    found = read_curves(path, ColumnChoices(**columns))
    return found.curves, found.notes


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        CLEAN.replace(",", "   "),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("n,error\n", ""),
        "# " + CLEAN,
        "My results, 2026\n\n" + CLEAN.upper().replace("\n", "\n,\n"),
        "sep=;\nSample size;Test error\n256;0,5\n1.024;0,25\n4.096;0,125\n",
        'n,error\n256,50%\n"1,024",25%\n"4,096",12.5%\nTotal,87.5%\n',
        ",error std,error,n\n0,9,5e-1,256\n1,9,2.5E-01,1 024\n2,9,.125,4096.0\n",
        "| n | error |\n|---|---|\n| 256 | 0.5 |\n| 1024 | 0.25 |\n| 4096 | 0.125 |\n",
        "Anzahl,Fehler\n256,0.5\n1024,0.25\nAnzahl,Fehler\n4096,0.125\n",
        CLEAN + "#16384,0.9\n",
        "Wall time,Step,Value\n17.5,0,9\n18.5,256,0.5\n19.5,1024,0.25\n20.5,4096,0.125\n",
        "Step,a - loss,a - loss__MIN\n256,0.5,1\n1024,0.25,1\n4096,0.125,1\n",
        "n,accuracy\n256,0.5\n1024,0.75\n4096,0.875\n",
        "n,Top-1 acc\n256,50\n1024,75\n4096,87.5\n",
        "n,1 - accuracy" + CLEAN.removeprefix("n,error"),
        CLEAN + CLEAN,
        CLEAN + "1024,0.25\n",
        "model,n,error\nsmall,256,0.5\nmedium,1024,0.25\nlarge,4096,0.125\n",
        json.dumps({"global_step": 9, "log_history": [*LOG, {"step": 4096, "seconds": 3}]}),
        "\n".join(map(json.dumps, LOG)),
        json.dumps({"n": [256, 1024, 4096], "error": [0.5, 0.25, 0.125]}),
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (series,) = read(tmp_path, text, encoding)[0].values()
        assert series.sizes == [256, 1024, 4096]
        assert series.errors == pytest.approx([0.5, 0.25, 0.125])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no rows"),
        (CLEAN.replace("0.25", "inf"), "line 3"),
        (CLEAN.replace("0.25", "-1"), "line 3"),
        (CLEAN.replace("1024", "1.024"), "--decimal"),
        (CLEAN.replace("1024", "1,024"), "more cells"),
        ("n;error\n1;1,500\n2;1,250\n4;1,125\n", "--decimal"),
        ("n,train loss,test loss\n1,3,3\n2,2,2\n4,1,1\n", "--error"),
        ("kind,n,error\n" + "".join(f"{k},{n},1\n" for k in "ab" for n in (1, 2, 4)), "--group"),
        (
            "lr,n,error\n" + "".join(f"{k},{n},1\n" for k in (0.1, 0.2) for n in (1, 2, 4)),
            "--group",
        ),
        ("n,accuracy\n1,0.5\n2,0.9\n4,1.2\n", "line 4.*best possible value, 1"),
        ("layers,n,error\n" + "".join(f"{k},{n},1\n" for k in "12" for n in (1, 2, 4)), "--group"),
        ("Fehler,Anzahl\n0.5,256\n0.25,1024\n0.125,4096\n", "--size"),
        ("0.5,256\n0.25,1024\n0.125,4096\n", "--size"),
        ("step,tokens,loss\n1,4090,3\n2,4102,2\n4,4077,1\n", "'tokens', 'step'"),
        ("tokens/s,loss\n4090,3\n4102,2\n4077,1\n", "--size"),
        ("step_time,loss\n4090,3\n4102,2\n4077,1\n", "--size"),
        ("step,samples_per_second\n1,412\n2,405\n4,398\n", "--error"),
        ("n,train_scores,test_scores\n1,0.9,0.5\n2,0.8,0.6\n4,0.7,0.7\n", "--error"),
        ("n,train_score\n1,0.9\n2,0.8\n4,0.7\n", "an error, or a score"),
        ("n,bleu\n1,12\n2,18\n4,21\n", "an error, or a score where higher is better"),
        ("Wall time,Step,Value\n7,10,0.5\n8,20,0.7\n9,40,0.8\n", "an error, or a score"),
        ("epoch,val_loss\n0,2\n1,1.4\n2,1.2\n", "epoch is counted from 0.*shift.*drop"),
        ("Step,Value\n0,2\n1,1.4\n2,1.2\n3,1\n", "Step is counted from 0"),
        ('{"n": 1, "error": 2}\n{"n": 2, "err', "JSON is not valid"),
        (json.dumps({"train": LOG, "test": LOG}), "not one table"),
    ],
)
def test_ambiguous_or_bad_tables_name_the_cause(tmp_path, text, words):
    with pytest.raises(ValueError, match=words):
        read(tmp_path, text)


def test_spellings_of_one_name_are_one_curve(tmp_path):
    text = "model,n,error\ncafé,1,4\nCAFE\u0301,2,3\nｃａｆé,4,2\ncafé.,8,1\ncafé+,8,1\n"
    curves = read(tmp_path, text)[0]
    assert {name: len(curve.sizes) for name, curve in curves.items()} == {"café": 4, "café+": 1}


def test_wide_tables_and_blank_errors(tmp_path):
    curves, notes = read(tmp_path, "n,A,B\n1,3,6\n2,2,\n4,1,4\n", errors=("a", "b"))
    assert (curves["A"].errors, curves["B"].sizes) == ([3, 2, 1], [1, 4])
    assert "line 3" in notes[0]


@pytest.mark.slow
def test_a_curve_for_each_estimator(tmp_path, capsys, request):
    rows = [
        f"{name},{n},{seed},{(1 + seed / 10) * n**-exponent}"
        for name, exponent in (("$\\x$ | b", 0.5), ("_other", 0.8))
        for n in (10, 100, 1000)
        for seed in range(3)
    ]
    (path := tmp_path / "mine.csv").write_text("\n".join(["Model,N,Seed,Loss", *rows]))
    assert call("smoothrate.fit_curve", path, "--json", "--out", tmp_path) == 0
    fits = json.loads(capsys.readouterr().out)["estimators"]
    assert [fit["exponent"] for fit in fits.values()] == pytest.approx([0.5, 0.8])
    assert (tmp_path / "mine.png").read_bytes().startswith(b"\x89PNG")
    request.getfixturevalue("no_figures")
    assert call("smoothrate.fit_curve", path, "--out", tmp_path) == 0
    assert r"\$\\x\$ \| b" in capsys.readouterr().out


def test_a_lone_curve_is_printed_at_the_top_level(tmp_path, capsys):
    (path := tmp_path / "mine.csv").write_text(CLEAN)
    assert call("smoothrate.fit_curve", path, "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert [printed["exponent"], *printed["interval"]] == pytest.approx([0.5] * 3)


def test_a_spreadsheet_error_is_no_comment(tmp_path, capsys):
    (tmp_path / "c.csv").write_text("n,risk\n#REF!,0.9\n10,0.5\n20,0.3\n40,0.2\n")
    assert call("smoothrate.fit_curve", tmp_path / "c.csv", "--json") == 2
    assert "line 2" in capsys.readouterr().err


def fit(tmp_path, capsys, header, curves, *flags):
    """`curves` maps the cells that lead a row to an exponent."""
    rows = [f"{lead},{n},{n**-e}" for lead, e in curves.items() for n in (10, 100, 1000)]
    (path := tmp_path / "mine.csv").write_text("\n".join([header, *rows]))
    assert call("smoothrate.fit_curve", *flags, path, "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    exponents = {name: round(law["exponent"], 6) for name, law in printed["estimators"].items()}
    return exponents, printed["columns"], " ".join(printed["notes"])


@pytest.mark.parametrize("column", ["split", "flavour"])
def test_every_column_that_tells_curves_apart_names_them(column, tmp_path, capsys):
    header = f"model,{column},seed,n,error"
    curves = {f"cnn,{part},{seed}": e for part, e in (("a", 0.75), ("b", 0.25)) for seed in (0, 1)}
    exponents, columns, _ = fit(tmp_path, capsys, header, curves)
    assert exponents == {"cnn / a": 0.75, "cnn / b": 0.25}
    assert columns == {"size": "n", "error": "error", "group": ["model", column], "repeat": "seed"}
    exponents = fit(tmp_path, capsys, header, curves, "--group", column, "model")[0]
    assert exponents == {"a / cnn": 0.75, "b / cnn": 0.25}
    for group, name in (("model", "cnn"), ("none", "curve")):
        exponents, _, notes = fit(tmp_path, capsys, header, curves, "--group", group)
        assert list(exponents) == [name]
        assert f"differ in {column!r} were pooled" in notes


@pytest.mark.parametrize("names", [("ViT-B", "ViT-b"), ("base", "#2 wide"), ("#1", "#2")])
def test_no_curve_is_merged_or_lost_for_its_name(names, tmp_path, capsys):
    curves = dict(zip(names, (0.5, 0.25), strict=True))
    assert fit(tmp_path, capsys, "model,n,error", curves)[0] == curves


def test_unnamed_curves_that_share_their_seeds_are_noted(tmp_path, capsys):
    assert "were averaged" in fit(tmp_path, capsys, "seed,n,error", {"0": 0.5, " 0": 0.25})[2]


def test_numbered_splits_are_repeats(tmp_path, capsys):
    exponents, _, notes = fit(tmp_path, capsys, "split,n,error", {"0": 0.5, "1": 0.6})
    assert list(exponents) == ["curve"]
    assert "--group 'split'" in notes


def test_rows_that_are_commented_out_are_noted(tmp_path, capsys):
    exponents, _, notes = fit(tmp_path, capsys, "model,n,error", {"a": 0.5, "#a": 1, "# b": 1})
    assert exponents == {"a": 0.5}
    assert "commented out: 6 lines from 5 to 10" in notes


def test_our_own_table_reads_back_whole(tmp_path):
    names = ["#2 wide", "=1+1", 'a, "b"; c', "a", "A", "7", "mean"]
    rows = [[name, n, 0, 1 / n] for name in names for n in (1, 2, 4)]
    write_csv(tmp_path / "fits.csv", ["estimator", "n", "repeat", "risk"], rows)
    curves = read_curves(tmp_path / "fits.csv", ColumnChoices()).curves
    assert {name: curve.sizes for name, curve in curves.items()} == {n: [1, 2, 4] for n in names}


@pytest.mark.parametrize("names", [["# wide"], ["wide", "# wide", "#wide", "#", "'a'", "total"]])
def test_a_sweeps_table_has_no_comments(names, tmp_path):
    header = (FIXTURES / "format-1/sweep/fits.csv").read_text().split()[0].split(",")
    rows = [[name, n, 0, 1 / n, "ok", ""] for name in names for n in (1, 2, 4)]
    write_csv(tmp_path / "fits.csv", header, [["failed", 1, 0, "", "diverged", "NaN"], *rows])
    curves = read_curves(tmp_path / "fits.csv", ColumnChoices()).curves
    sizes = {name: curve.sizes for name, curve in curves.items()}
    assert sizes == {"failed": []} | {name: [1, 2, 4] for name in names}


@pytest.mark.parametrize("seed", ["", "7"])
def test_folds_that_tie_are_kept_and_a_pasted_copy_is_not(seed, tmp_path):
    folds = {50: [8, 8, 8, 8, 4, 4], 100: [5, 5, 5, 6, 6, 6], 200: [3, 3, 4, 4, 4, 4]}
    rows = "".join(f"{n},{error},{seed}\n" for n in folds for error in folds[n])
    for copies in (1, 2):
        curves, notes = read(tmp_path, "n,error,seed\n" + rows * copies)
        assert curves[""].errors == [error for n in folds for error in folds[n]]
        assert ("duplicates: 18 row" in " ".join(notes)) == (copies == 2)


N = np.array([100, 200, 400, 800, 1600])
E, JITTER = 2 * N**-0.5, [412, 398, 405, 420, 401]


def exponent(tmp_path, capsys, columns, *flags):
    write_csv(tmp_path / "log.csv", [*columns], zip(*columns.values(), strict=True))
    assert call("smoothrate.fit_curve", tmp_path / "log.csv", "--json", *flags) == 0
    return json.loads(capsys.readouterr().out)["exponent"]


@pytest.mark.parametrize(
    "columns",
    [
        {"step": N, "eval_loss": E, "eval_samples_per_second": JITTER},
        {"_step": N, "loss": E, "tokens/sec": JITTER, "batch_size": JITTER, "loss_scale": JITTER},
        {"Step": range(5), "trainer/global_step": N, "focal-loss - val/acc": 1 - E},
        {"step": N + 50, "num_input_tokens_seen": 512 * N, "loss": E},
        {"epoch": N // 100, "eval_samples": [500] * 5, "eval_loss": E, "lr": E**2},
        *({"n": N, name: 1 - E} for name in ("r2", "R^2", "f1", "val_roc_auc", "test_score")),
        {"n": N, "F1 (%)": 100 - 100 * E},
        {"train_sizes": N, "test_scores_mean": 1 - E, "test_scores_std": E**2},
        {"n": N, "split0_test_score": E, "mean_test_score": 1 - E, "rank_test_score": N[::-1]},
        {"n": N, "neg_mean_squared_error": -30 * E},
        {"train_size": N, "test_score": -30 * E},
        {"step": N, "perplexity": 100 * E},
        {"n": N, "error": ["NA", E[1], "nan", E[3], E[4]]},
        {"n": N, "error": [E[0], "#N/A", E[2], E[3], "null"]},
        {"n": [*N, *N], "fold": [0] * 5 + [1] * 5, "error": [*E[:4], 0, *E[:4], 2 * E[4]]},
    ],
    ids=",".join,
)
def test_what_loggers_and_scikit_learn_export(columns, tmp_path, capsys):
    assert exponent(tmp_path, capsys, columns) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        ({"epoch": range(5), "val_loss": np.arange(1, 6) ** -0.5}, "--zero shift"),
        ({"epoch": range(5), "val_loss": [9, *np.arange(1, 5) ** -0.5]}, "--zero drop"),
        ({"n": N, "bleu": 100 - 90 * E}, "--best 100"),
        ({"n": N, "brier_score": E}, "--best 0"),
        ({"step": [*N, *N], "tag": [*"aaaaabbbbb"], "value": [*E, *1 - E]}, "--group tag"),
    ],
)
def test_a_flag_settles_two_readings(columns, flags, tmp_path, capsys):
    assert exponent(tmp_path, capsys, columns, *flags.split()) == pytest.approx(0.5)


@pytest.mark.usefixtures("no_figures")
def test_the_output_names_the_choice_and_the_other_candidates(tmp_path, capsys):
    (path := tmp_path / "c.csv").write_text("N;D;loss;val_loss\n1;5;1;3\n2;6;2;2\n4;7;4;1\n")
    assert call("smoothrate.fit_curve", path, "--out", tmp_path) == 0
    printed = capsys.readouterr()
    assert "3 lines from 2 to 4, split at semicolons: size 'N', error 'loss'" in printed.out
    assert "the error rises" in printed.out
    assert "could name: D, val_loss" in printed.err
