"""The paper's task: `BOS a + b = c EOS` for the million pairs of numbers up to 999.

The groups are the nine cells: the problems whose operands have given numbers of digits.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from grokadd.tasks.questions import parse_question
from grokadd.tasks.settings import CELLS, DIRECTIONS, IMBALANCED_MIX
from grokadd.tasks.splits import shuffled_pairs
from grokadd.tasks.task import Answers, Count, Marks, Problems, Task, Tokens, count
from grokadd.tasks.tokens import (
    BOS,
    EOS,
    EQUALS,
    NUMBER_TOKENS,
    OPERATOR,
    PAD,
    VOCABULARY,
    decode_number,
    encode_numbers,
)
from smoothrate._runkit.checks import check_choice

_COLUMNS = {"units": 10, "tens": 100, "hundreds": 1000}


def _carrying_columns(pattern: int) -> str:
    return ", ".join(name for bit, name in enumerate(_COLUMNS) if pattern >> bit & 1) or "none"


def carry_counts(problems: Problems, correct: Marks, operation: str) -> dict[str, Count]:
    """Under subtraction, by the borrows of the larger minus the smaller. Products have none."""
    if operation == "mul":
        return {}
    low, high = np.minimum(*problems.T), np.maximum(*problems.T)
    patterns = np.zeros(len(problems), np.int64)  # a bit for each column
    for bit, unit in enumerate(_COLUMNS.values()):
        carry = high % unit + low % unit >= unit if operation == "add" else high % unit < low % unit
        patterns |= carry << bit
    return {
        _carrying_columns(pattern): count(correct[patterns == pattern])
        for pattern in np.unique(patterns).tolist()
    }


OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_NUMBERS_OF_LENGTH = {"1": range(10), "2": range(10, 100), "3": range(100, 1000)}
_TENTHS = {"train": (0, 8), "validation": (8, 9), "test": (9, 10)}


def _operand_ranges(cell: str) -> tuple[range, range]:
    return _NUMBERS_OF_LENGTH[cell[0]], _NUMBERS_OF_LENGTH[cell[3]]


def _column(token: int, rows: int) -> Tokens:
    return np.full((rows, 1), token, np.int32)


@dataclass(frozen=True)
class ThreeDigits(Task):
    """Each cell is split 80/10/10.

    Arguments:
        operation: "add", "sub" or "mul".
        direction: Cut numbers into tokens from the left ("l2r") or from the right ("r2l").
    """

    operation: str = "add"
    direction: str = "l2r"

    vocabulary = VOCABULARY
    max_length = 20
    longest_reply = 7  # no true reply has more than 6 tokens
    number_tokens = range(NUMBER_TOKENS)
    pad_token = PAD
    end_token = EOS
    groups = CELLS
    curriculum_groups = IMBALANCED_MIX

    def __post_init__(self) -> None:
        check_choice("operation", self.operation, OPERATORS)
        check_choice("tokens", self.direction, DIRECTIONS)

    def problems(self, split: str, group: str, seed: int) -> Problems:
        cell = shuffled_pairs(*_operand_ranges(group), seed)
        start, stop = (tenths * len(cell) // 10 for tenths in _TENTHS[split])
        return cell[start:stop]

    def training_size(self, group: str, seed: int) -> int:
        first, second = _operand_ranges(group)
        return len(first) * len(second) * _TENTHS["train"][1] // 10

    def answers(self, problems: Problems) -> Answers:
        return OPERATORS[self.operation](*problems.T)

    def prompts(self, problems: Problems) -> Tokens:
        a, b = (encode_numbers(operands, self.direction) for operands in problems.T)
        start, sign, equals = (_column(token, len(a)) for token in (BOS, OPERATOR, EQUALS))
        return np.hstack([start, a, sign, b, equals])

    def replies(self, problems: Problems, answers: Answers) -> Tokens:
        return np.hstack([encode_numbers(answers, self.direction), _column(EOS, len(answers))])

    def decode(self, reply: Sequence[int]) -> int | None:
        return decode_number(reply, signed=self.operation == "sub")

    def parse(self, text: str) -> tuple[tuple[int, ...], int | None]:
        question = parse_question(text, self.operation)
        return (question.a, question.b), question.expected

    def extra_scores(
        self, problems: Problems, correct: Marks, trained: Problems
    ) -> Mapping[str, Count | Mapping[str, Count]]:
        return {"carries": carry_counts(problems, correct, self.operation)}
