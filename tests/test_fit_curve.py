import json

import pytest
from support import call

from smoothrate.readers.curve_table import Columns, read_curves

CLEAN = "n,error\n256,0.5\n1024,0.25\n4096,0.125\n"


def read(tmp_path, text, encoding="utf-8", **columns):
    (path := tmp_path / "curve.csv").write_bytes(text.encode(encoding))
    return read_curves(path, Columns(**columns))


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
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tables_as_people_save_them(tmp_path, text, encoding):
    (series,) = read(tmp_path, text, encoding)[0].values()
    assert series.sizes == [256, 1024, 4096]
    assert series.errors == pytest.approx([0.5, 0.25, 0.125])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no rows"),
        (CLEAN.replace("0.25", "nan"), "line 3"),
        (CLEAN.replace("0.25", "-1"), "line 3"),
        (CLEAN.replace("1024", "1.024"), "--decimal"),
        (CLEAN.replace("1024", "1,024"), "more cells"),
        ("n;error\n1;1,500\n2;1,250\n4;1,125\n", "--decimal"),
        ("n,train loss,test loss\n1,3,3\n2,2,2\n4,1,1\n", "--error"),
        ("kind,n,error\n" + "".join(f"{k},{n},1\n" for k in "ab" for n in (1, 2, 4)), "--group"),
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


def test_a_curve_for_each_estimator(tmp_path, capsys):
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
