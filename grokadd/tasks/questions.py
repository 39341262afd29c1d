"""Problems as people type them: `123+45`, `123 + 45 =`, `１２３＋４５`, `123+45=168`."""

import re
import unicodedata
from typing import NamedTuple

from grokadd.tasks.names import OPERANDS, SIGNS
from smoothrate._runkit.checks import InputError

_SPELLINGS = str.maketrans("−–×xX·÷", "--****/")
_NUMBER = r"(-?(?:[1-9]\d{0,2}(?:,\d{3}){1,15}|\d{1,48}))"
_PROBLEM = re.compile(rf"{_NUMBER}\s*([-+*/])\s*{_NUMBER}\s*(?:=\s*(?:{_NUMBER}|\?)?)?")


class Question(NamedTuple):
    a: int
    b: int
    expected: int | None  # what followed "="


def match_problem(text: str) -> re.Match[str] | None:
    return _PROBLEM.fullmatch(unicodedata.normalize("NFKC", text).translate(_SPELLINGS).strip())


def parse_question(text: object, operation: str, limit: int = OPERANDS) -> Question:
    """Operands must be below `limit`."""
    sign = SIGNS[operation]
    if not (match := match_problem(str(text))):
        raise InputError(f"{str(text)[:60]!r} is not a problem; write it like 123{sign}45")
    if match[2] != sign:
        raise InputError(f"{text!r} uses {match[2]}; this run was trained on {sign}")
    a, b = (int(match[i].replace(",", "")) for i in (1, 3))
    for operand in (a, b):
        if not 0 <= operand < limit:
            raise InputError(
                f"{operand} in {text!r} is outside the trained range; use 0 to {limit - 1:,}"
            )
    return Question(a, b, int(match[4].replace(",", "")) if match[4] else None)
