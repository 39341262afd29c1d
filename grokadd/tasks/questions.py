"""Problems as people type them: `123+45`, `123 + 45 =`, `１２３＋４５`, `123+45=168`."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from grokadd.tasks.settings import OPERANDS, SIGNS
from grokadd.tasks.task import GAP, Problems, Sequences, Task, as_array, exact_integers, join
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


@dataclass(frozen=True)
class TypedProblems:
    task: Task
    operands: Problems
    answers: list[int | None]  # as typed, right or wrong

    def encode(self) -> Sequences:
        """Each prompt, followed by the reply that spells its typed answer if it has one."""
        task = self.task
        if not len(self.operands):
            raise InputError("problems is empty; give at least one")
        numbers = exact_integers(answer or 0 for answer in self.answers)
        answered = np.array([answer is not None for answer in self.answers])
        replies = np.where(answered[:, None], as_array(task.replies(self.operands, numbers)), GAP)
        sequences = join(task.prompts(self.operands), replies, task.pad_token)
        if sequences.tokens.shape[1] > task.max_length:
            raise InputError(
                f"the answer {self.answers[sequences.stop.argmax()]} does not fit in the model's "
                f"{task.max_length} positions; give a shorter one"
            )
        return sequences


def parse_text(task: Task, text: str) -> tuple[tuple[int, ...], int | None]:
    """`task.parse`. A user's own may leave bad text to `int`, which raises a plain `ValueError`."""
    try:
        return task.parse(text)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{text!r} is not a problem ({error}); write it as {type(task).__name__}.parse reads it"
        ) from None


def read_typed(task: Task, problems: Iterable[str]) -> TypedProblems:
    if isinstance(problems, str) or not isinstance(problems, Iterable):
        raise InputError(f"problems is {problems!r}; give a list, such as ['123+45']")
    parsed = [parse_text(task, text) for text in problems]
    operands = exact_integers(operands for operands, _ in parsed)
    answers = [answer for _, answer in parsed]
    operands = operands.reshape(-1, len(task.operand_names))
    if len(operands) and (as_array(task.prompts(operands)) >= task.vocabulary).any():
        raise InputError(
            f"a problem needs a token outside the vocabulary of {task.vocabulary}; keep to the "
            "trained range"
        )
    return TypedProblems(task, operands, answers)
