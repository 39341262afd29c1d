"""A file of problems: one a line, or in the columns of a table."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from grokadd.tasks.questions import match_problem
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import decimal_marks, is_numeral, parse_numeral
from smoothrate._runkit.storage import ENCODINGS, decode_file
from smoothrate._runkit.tables import Rows, Table, blaming, has_two_numbers, read_table, words

Check = Callable[[str], object]  # raises InputError for a problem that the model cannot take

_log = logging.getLogger(__name__)
_ANSWERS = ("answer", "answers", "result", "expected", "sum", "target", "label")
_SIGNS = ("op", "operator", "sign")
_OPERANDS = (("a", "b"), ("x", "y"), ("left", "right"), ("operand1", "operand2"),
             ("operand 1", "operand 2"), ("num1", "num2"))  # fmt: skip
_NAMES = {"problem", "question", "prompt", *_ANSWERS, *(first for first, _ in _OPERANDS)}
_MARKUP = re.compile(r"^(?:[-*•]|\d+[.)])\s+|\\[()\[\]]|\*\*|[$`]")  # of lists, LaTeX and Markdown
_DIGIT = re.compile(r"\d")
# A sign beside a digit, other than the ** of bold type; or no words.
_MISTYPED = re.compile(r"\d ?(\+|\*(?!\*))|(\+|(?<!\*)\*) ?\d|^[\W\d]*$")
# 123+45,168 may be a problem and its answer; 5+1,000 and 1+1=2,345 may not.
_DOUBTFUL = re.compile(r"[^,=]*[-+*x×/÷][^,=]*,[1-9]\d\d")
_MAX_CELL = 1000
_ENCODINGS = ENCODINGS - {"cp1251"}  # among digits, the × of cp1252 would be taken for its Ч


def _bare(cell: str) -> str:
    if len(cell) > _MAX_CELL:
        return cell[:60] + "…"  # prose, which need not be searched
    return _MARKUP.sub("", cell).replace(r"\times", "*").strip(" ,;|\"'")


def _is_data(cells: list[str]) -> bool:
    cells = [*filter(_DIGIT.search, cells)]
    return any(match_problem(_bare(cell)) for cell in cells) or has_two_numbers(cells)


def _whole_number(role: str, text: str) -> int:
    readings = {parse_numeral(text, mark) for mark in decimal_marks([text]) or ".,"}
    whole = [value for value in readings if value is not None and value % 1 == 0]
    if len(whole) != 1:
        raise InputError(f"the {role} {text[:40]!r} is not plainly a whole number; mend it")
    return int(text) if re.fullmatch(r"-?\d{1,48}", text) else int(whole[0])


def _rejoined(table: Table, check: Check | None) -> Rows:
    """Without a header, a comma may group digits, as in 999+999=1,998, or end a cell."""
    joined = {n: _bare(",".join(cells)) for n, cells in table.rows.items() if any(cells[1:])}
    if table.separator != "," or any(table.header) or not all(map(match_problem, joined.values())):
        return table.rows
    if not (doubtful := {n: text for n, text in joined.items() if _DOUBTFUL.fullmatch(text)}):
        return table.rows | {line: [text] for line, text in joined.items()}
    if check is None or any(re.search(r"\b0\d*,", text) for text in doubtful.values()):
        return table.rows
    try:
        for text in doubtful.values():
            check(text)
    except InputError:
        return table.rows
    raise InputError(
        f"line {min(doubtful)}: the comma could group digits or set off an answer; "
        "add the header problem,answer, or write the operands without commas"
    )


def _problem_in(cells: list[str], operands: list[int], sign: str, answers: int | None) -> str:
    """The row's problem, with its answer: after "=", in the column so headed, or the next one."""
    cells = [*map(_bare, cells), ""]
    found = [place for place, cell in enumerate(cells) if match_problem(cell)]
    if sign != "/" and (operands or len(found) > 1):  # 3/4 beside a problem is a date or a mark
        found = [place for place in found if "/" not in cells[place]]
    if len(found) == 1:
        problem, place = cells[found[0]], found[0]
    elif operands and not found:
        problem = sign.join(str(_whole_number("operand", cells[i])) for i in operands)
        place = len(cells) - 2  # no next column counts as the answer
    else:
        raise InputError(
            f"{', '.join(filter(None, cells))[:60]!r} is not one problem; write it like "
            f"123{sign}45, or head columns of operands a,b,answer"
        )
    text = cells[place + 1 if answers is None else answers]
    if not text or (answers is None and not is_numeral(text)):
        return problem
    question, stated = re.split("[=＝]", problem + "=")[:2]
    answer = _whole_number("answer", text)
    if is_numeral(stated) and _whole_number("answer", stated.strip()) != answer:
        raise InputError(f"{problem!r} has a second answer, {text!r}; keep one")
    return f"{question}={answer}"


def read_problems(
    path: Path, encoding: str | None = None, sign: str = "+", check: Check | None = None
) -> dict[int, str]:
    """Each problem's text, by line number. `sign` joins operands that come in two columns."""
    wanted = f"a problem; write one like 123{sign}45"
    table = read_table(path, _NAMES, encoding, _is_data, wanted, _ENCODINGS)
    names = [*map(words, table.header)]
    answers = next((names.index(name) for name in _ANSWERS if name in names), None)
    signs = next((names.index(name) for name in _SIGNS if name in names), None)
    operands = next(([*map(names.index, pair)] for pair in _OPERANDS if {*pair} <= {*names}), [])
    # A mistyped problem is refused, not left out as a title.
    mistyped = {n: row for n, row in table.margins.items() if _MISTYPED.search(" ".join(row))}
    problems = {}
    with blaming(path, table.notes):
        for line, cells in sorted((_rejoined(table, check) | mistyped).items()):
            cells = cells + [""] * (len(names) - len(cells))
            try:
                own_sign = sign if signs is None else cells[signs].lstrip("'")
                problems[line] = _problem_in(cells, operands, own_sign or sign, answers)
                if check is not None:
                    check(problems[line])
            except InputError as error:
                raise InputError(f"{table.unit} {line}: {error}") from None
    place = "after = or in the next column" if answers is None else f"in {table.header[answers]!r}"
    for note in [*table.notes, f"read {table.locate(problems)}, with any answers {place}"]:
        _log.warning("note: %s", note)
    return problems


def read_lines(path: Path, encoding: str | None, parse: Callable[[str], object]) -> list[str]:
    problems = []
    for number, line in enumerate(decode_file(path, encoding)[0].splitlines(), 1):
        if problem := line.strip():
            try:
                parse(problem)
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            problems.append(problem)
    if not problems:
        raise InputError(f"{path} is empty; write a problem on each line")
    return problems
