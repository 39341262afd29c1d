"""The one table reader, and the text below it."""

import contextlib
import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grokadd.geometry.matrix_file import read_matrix
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import read_config
from smoothrate._runkit.tables import read_table
from smoothrate.curves.table import ColumnChoices, read_curves

NAMES = st.text("abé森 ,;|\t\"'#", max_size=6).map(lambda middle: f"m{middle}m")
ROWS = st.lists(st.tuples(NAMES, st.integers(1, 10**9), st.floats(1e-9, 1e9)), min_size=1)
DIALECTS = st.fixed_dictionaries(
    {
        "dialect": st.sampled_from(["excel", "excel-tab", "unix"]),
    },
    optional={
        "delimiter": st.sampled_from(",;\t| "),
        "quotechar": st.sampled_from("\"'"),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        "lineterminator": st.sampled_from(["\n", "\r\n", "\r"]),
    },
)


@pytest.mark.slow
@settings(max_examples=150)
@given(ROWS, DIALECTS)
def test_a_table_written_in_any_dialect_reads_back(tmp_path_factory, rows, dialect):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([("model", "n", "error"), *rows])
    table = read_table(path, {"n"}, "utf-8")
    assert table.header == ["model", "n", "error"]
    assert list(table.rows.values()) == [[*map(str, row)] for row in rows]


PIECES = [*'\n\n\n,,,;\t|"#%-[]{}: .', "1", "0", "2.5", "1,2\n", "1e999", "n,error\n", "number"]
PIECES += ["model", "acc", "Total", '{"n":', "[1,"]


@pytest.mark.slow
@settings(max_examples=250)
@given(st.text() | st.lists(st.sampled_from(PIECES), min_size=4).map("".join))
def test_any_text_gives_a_result_or_a_refusal(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text(text, encoding="utf-8")
    with contextlib.suppress(InputError):
        assert read_curves(path, ColumnChoices(), "utf-8").curves
    with contextlib.suppress(InputError):
        assert read_matrix(path, None, None, "utf-8").ndim == 2


@pytest.mark.parametrize(("first", "last"), [('"again', ""), ('"', '"'), ('"again', '"and again')])
def test_a_stray_quote_swallows_no_rows(first, last, tmp_path):
    (path := tmp_path / "t.csv").write_text(f"n,error,note\n1,9,\n2,5,{first}\n4,3,\n8,2,{last}\n")
    with pytest.raises(InputError, match="line 3 opens a quote"):
        read_table(path, {"n"})


def test_a_quoted_cell_may_span_lines(tmp_path):
    (path := tmp_path / "t.csv").write_text('n,error,note\n1,9,"two\nlines"\n2,5,\n')
    assert read_table(path, {"n"}).rows == {2: ["1", "9", "two\nlines"], 4: ["2", "5", ""]}


def test_a_guessed_encoding_is_named_and_can_be_overridden(tmp_path):
    (path := tmp_path / "t.csv").write_text("model,n,error\nモデル,1,2\n", encoding="cp932")
    table = read_table(path, {"n"})
    assert table.rows[2][0] == "モデル"
    assert "CP932" in table.notes[0]
    path.write_text("model,n,error\n모형,1,2\n", encoding="euc-kr")
    assert read_table(path, {"n"}, "euc-kr").rows[2][0] == "모형"
    for wrong in ("utf-8", "no-such", "base64"):
        with pytest.raises(InputError, match="--encoding"):
            read_table(path, {"n"}, wrong)


@pytest.mark.parametrize("text", ["1,2\n", "n,error\n1,0.5\n2,0.25\n", "0.25,0.75\n" * 9])
def test_utf_16_without_a_mark_is_read_or_points_to_the_flag(text, tmp_path):
    (path := tmp_path / "t.csv").write_text(text, encoding="utf-16-le")
    expected = read_table(path, {"n"}, "utf-16-le").rows
    assert [*expected.values()][-1] == text.split()[-1].split(",")
    try:
        assert read_table(path, {"n"}).rows == expected
    except InputError as error:
        assert "--encoding" in str(error)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_config_reads_as_an_editor_saved_it(encoding, tmp_path):
    text = json.dumps({"format": 1, "kind": "rate", "title": "Größe"}, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding=encoding)
    assert read_config(tmp_path / "config.json", "rate") == {"title": "Größe"}
