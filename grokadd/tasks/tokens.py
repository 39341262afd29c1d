"""The three-digit task's vocabulary, and how numbers are cut into tokens.

Tokens 0..99 are numbers. None has a leading zero, so joining their digits restores the number.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.settings import DIRECTIONS
from grokadd.tasks.task import GAP, Tokens
from smoothrate._runkit.checks import check_choice, check_integer

NUMBER_TOKENS = 100
# OPERATOR is the run's own sign (+, − or ×); under subtraction it also marks a negative answer.
OPERATOR, EQUALS, PAD, BOS, EOS = range(NUMBER_TOKENS, NUMBER_TOKENS + 5)
VOCABULARY = EOS + 1
_POWERS_OF_TEN = 10 ** np.arange(19)


def encode_number(number: int, direction: str = "l2r") -> list[int]:
    """Cut a number into the longest tokens, from the left ("l2r") or the right ("r2l").

    Arguments:
        number: An integer of up to 18 digits.
        direction: "l2r" or "r2l".

    Returns:
        Tokens from 0 to 99, none with a leading zero, after the sign's token if it is negative.

    >>> encode_number(1005, "l2r"), encode_number(123, "r2l")
    ([10, 0, 5], [1, 23])
    """
    check_integer("number", number, -(10**18), 10**18)
    check_choice("direction", direction, DIRECTIONS)
    pieces = cut_digits(str(abs(int(number))), direction)
    return [OPERATOR, *pieces] if number < 0 else pieces


def cut_digits(digits: str, direction: str) -> list[int]:
    pieces: list[int] = []
    while digits:
        pair = digits[:2] if direction == "l2r" else digits[-2:]
        size = 1 if pair[0] == "0" else 2
        if direction == "l2r":
            pieces.append(int(digits[:size]))
            digits = digits[size:]
        else:
            pieces.insert(0, int(digits[-size:]))
            digits = digits[:-size]
    return pieces


def encode_numbers(numbers: NDArray[np.int64], direction: str) -> Tokens:
    """`encode_number` on a whole array: a row for each number, with `GAP` where it has no token."""
    rest, places = np.unique(np.abs(numbers), return_inverse=True)
    digits = np.searchsorted(_POWERS_OF_TEN[1:], rest, side="right") + 1  # those still to be cut
    columns = []
    while digits.any():
        # A token takes two digits, unless the first of the two would be a leading zero.
        leading_place = digits - 1 if direction == "l2r" else 1
        has_leading_digit = rest // _POWERS_OF_TEN[leading_place] % 10 > 0
        size = np.minimum(digits, 1 + has_leading_digit)
        if direction == "l2r":
            piece, rest = np.divmod(rest, _POWERS_OF_TEN[digits - size])
        else:
            rest, piece = np.divmod(rest, _POWERS_OF_TEN[size])
        columns.append(np.where(size > 0, piece, GAP))
        digits = digits - size
    ordered = columns if direction == "l2r" else columns[::-1]
    signs = np.where(numbers < 0, OPERATOR, GAP)
    return np.column_stack([signs, *(column[places] for column in ordered)]).astype(np.int32)


def decode_number(tokens: Sequence[int], *, signed: bool = False) -> int | None:
    """The number that the tokens spell, or None if they spell none."""
    negative = signed and len(tokens) > 0 and tokens[0] == OPERATOR
    pieces = tokens[1:] if negative else tokens
    if len(pieces) == 0 or any(piece >= NUMBER_TOKENS for piece in pieces):
        return None
    return (-1 if negative else 1) * int("".join(map(str, pieces)))
