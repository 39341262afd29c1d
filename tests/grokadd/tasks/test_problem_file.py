"""Lists of problems, as people bring them."""

import contextlib
import csv
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES, call

import grokadd as ga
from grokadd.tasks.problem_file import read_problems
from grokadd.tasks.questions import parse_question
from smoothrate._runkit.checks import InputError

RUN = FIXTURES / "format-1/addition"
parse = partial(parse_question, operation="add")


@pytest.mark.parametrize(
    "text",
    [
        "100+23=123\n999 + 999 = 1,998\n",
        "Homework\n\n# easy first\n１００＋２３＝１２３\n999+999=1998,,\n",
        "problem,answer\n100+23,123\n999+999,1998\nTotal,2121\n",
        "Answer;Problem\n123,0;100+23=\n1.998;999+999=\n",
        "| n | problem | answer |\n|---|---|---|\n| 1 | 100+23 | 123 |\n| 2 | 999+999 | 1 998 |\n",
        '"100+23"\t123\n"999+999"\t1.998E+03\n',
        "100+23,123\n999+999,1998\n",
        "\x1b[32m100+23=123\x1b[0m\n999+999=\x1b[1;31m1998\x1b[m\x1b[K\n\x1a",
        'problem,answer,note\n100+23,123,"easy; no carry"\n999+999,1998,\n',
        "a,b,answer,reply\n100,23,123,7\n999,999,1998,\n",
        "Sheet one\nA;Op;B;Result\n100;+;23;123\n999;+;999;1998\n",
        "$100+23=123$\n- `999+999=1998`\n",
        "1. 100+23=123\n2) \\(999+999=1998\\)\nThe end\n",
        '{"prompt": "100+23=", "reply": "123"}\n{"prompt": "999+999=", "reply": 1998}\n',
        '["100+23=123", "999+999=1998"]',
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
        ("problem,answer\n1+1=2,3\n", "second answer"),
        ("412,77,489\n", "a,b,answer"),
        ('{"prompt": "Add 4 and 7.", "reply": "11"}\n' * 3, "record 1"),
        pytest.param("Some words, and no sums.\n" * 5000, "no rows with a problem", id="prose"),
    ],
)
def test_a_faulty_problem_is_named(text, words, tmp_path, capsys, caplog):
    (tmp_path / "p.txt").write_text(text)
    assert call("grokadd.ask", RUN, "--file", tmp_path / "p.txt") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not caplog.records


@pytest.mark.parametrize("text", ["12×34\n", "12 × 34 = 408\n5 × 6 = 30\n"])
def test_a_short_list_of_products_in_cp1252(text, tmp_path):
    (tmp_path / "p.txt").write_text(text, encoding="cp1252")
    assert list(read_problems(tmp_path / "p.txt").values()) == text.splitlines()


def test_colour_codes_are_named_and_then_left_out(tmp_path):
    (path := tmp_path / "p.txt").write_text("\x1b[32m12+30=42\x1b[0m\n\x1b[1;31m7+8=15\x1b[0m\n")
    with pytest.raises(InputError, match="terminal colour codes; try --encoding utf-8"):
        read_problems(path)
    assert read_problems(path, "utf-8") == {1: "12+30=42", 2: "7+8=15"}


def test_a_comma_that_could_group_digits(tmp_path):
    (path := tmp_path / "p.csv").write_text("500+0,500\n")
    assert read_problems(path, check=parse) == {1: "500+0=500"}
    path.write_text("123+45,168\n")
    assert read_problems(path, check=parse) == {1: "123+45=168"}
    with pytest.raises(InputError, match="could group digits"):
        read_problems(path, check=lambda text: None)  # as for a model of five-digit operands


def test_the_score_says_how_many_problems_were_in_training(tmp_path, capsys):
    run = ga.load_run(RUN)
    pairs = [*run.problems("train")[-3:], *run.problems("test")[-2:]]
    rows = "".join(f"{a},{b},{a + b},模型\n" for a, b in pairs)
    (path := tmp_path / "p.csv").write_text("a,b,answer,note\n" + rows, encoding="euc-jp")
    assert call("grokadd.ask", RUN, "--file", path, "--encoding", "euc-jp") == 0
    printed = capsys.readouterr()
    assert printed.out.split() == [
        "?" if reply is None else str(reply) for reply in run.answer([f"{a}+{b}" for a, b in pairs])
    ]
    assert "3 of the 5 were in training" in printed.err


@pytest.mark.slow
@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999)), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from([[], ["problem", "answer"], ["a", "b", "answer"]]),
)
def test_written_problems_read_back(tmp_path_factory, pairs, delimiter, quoting, header):
    rows = [[a, b, a + b] if len(header) == 3 else [f"{a}+{b}", a + b] for a, b in pairs]
    with (path := tmp_path_factory.getbasetemp() / "written.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    found = [*map(parse, read_problems(path, check=parse).values())]
    assert found == [(a, b, a + b) for a, b in pairs]


PIECES = [*'\n\n,,;|"#$=+-[]{}: .', "1+2", "12", "0", "1e999", "a,b", "answer", "op", '{"a":']


@pytest.mark.slow
@settings(max_examples=200)
@given(st.text() | st.lists(st.sampled_from(PIECES), min_size=4).map("".join))
def test_any_text_gives_problems_or_a_refusal(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.txt").write_text(text, encoding="utf-8")
    with contextlib.suppress(InputError):
        assert read_problems(path, "utf-8", check=parse)
