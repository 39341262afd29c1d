"""A file of problems: one a line, perhaps under a title, perhaps as a column of a spreadsheet."""

import csv
import logging
import re
from pathlib import Path

from grokadd.tasks.questions import match_problem
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.numerals import decimal_marks, is_numeral, parse_numeral
from smoothrate._runkit.tables import words
from smoothrate._runkit.text import read_text

_log = logging.getLogger(__name__)
_PADDING = " \t,;|\"'\xa0\u200b\ufeff"
_ANSWERS = {"answer", "answers", "result", "expected", "sum", "target", "label"}
_MAX_LINE = 1000


def _is_heading(line: str) -> bool:
    """Words, and nothing that looks like a mistyped problem."""
    has_problem = any(map(match_problem, re.split(r'[\t;|,"]', line)))
    return bool(re.search(r"[^\W\d]{2}", line)) and not (has_problem or re.search(r"[+*]", line))


def _cells(line: str, separator: str | None) -> list[str]:
    split = next(csv.reader([line], delimiter=separator), []) if separator else [line]
    return [cell.strip(_PADDING) for cell in split]


def _whole_number(text: str) -> int:
    readings = {parse_numeral(text, mark) for mark in decimal_marks([text]) or ".,"}
    whole = [value for value in readings if value is not None and value % 1 == 0]
    if len(whole) != 1:
        raise InputError(
            f"the answer {text[:40]!r} is not plainly a whole number; mend or clear it"
        )
    return int(whole[0])


def _problem_in(cells: list[str], answers: int | None) -> str | None:
    """The cell that holds a problem, with its answer: in the column so headed, or the next one."""
    found = [place for place, cell in enumerate(cells) if match_problem(cell)]
    if len(found) != 1:
        return None
    problem, place = cells[found[0]], found[0] + 1 if answers is None else answers
    answer = "".join(cells[place : place + 1])
    if not answer or (answers is None and not is_numeral(answer)):
        return problem
    return f"{problem.partition('=')[0]}={_whole_number(answer)}"


def read_problems(path: Path) -> dict[int, str]:
    """Each problem's text, by line number. A line that holds none comes whole, to be refused."""
    numbered = enumerate(read_text(path).splitlines(), 1)
    lines = {n: line for n, line in numbered if line.strip(_PADDING + "-:`")[:1] not in ("", "#")}
    for number in (number for number, line in lines.items() if len(line) > _MAX_LINE):
        raise InputError(f"{path}, line {number}, is too long; put one problem on each line")
    header = ""
    for end in (iter, reversed):
        while lines and _is_heading(lines[number := next(end(lines))]):
            _log.warning("note: line %d holds no problem, and was left out", number)
            header = lines[number] if end is iter else header
            del lines[number]
    # A comma may also group an answer's digits, so it separates cells only where it must.
    odd = [line for line in lines.values() if not match_problem(line.strip(_PADDING))]
    separator = next((s for s in "\t;|," if any(s in line for line in odd)), None)
    if "," in header and _ANSWERS & {*map(words, _cells(header, separator or ","))}:
        separator = separator or ","
    names = [words(cell) for cell in _cells(header, separator)]
    answers = next((i for i, name in enumerate(names) if name in _ANSWERS and separator), None)
    problems = {}
    for number, line in lines.items():
        try:
            problems[number] = _problem_in(_cells(line, separator), answers) or line
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return problems
