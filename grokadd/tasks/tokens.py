"""The vocabulary, and how numbers are cut into tokens.

Tokens 0..99 are numbers. None has a leading zero, so joining their digits restores the number.
"""

from collections.abc import Sequence

from smoothrate._runkit.checks import check_choice, check_integer

NUMBER_TOKENS = 100
# OPERATOR is the run's own sign (+, − or ×); under subtraction it also marks a negative answer.
OPERATOR, EQUALS, PAD, BOS, EOS = range(NUMBER_TOKENS, NUMBER_TOKENS + 5)
VOCABULARY = EOS + 1
MAX_LENGTH = 20
DIRECTIONS = ("l2r", "r2l")


def encode_number(number: int, direction: str = "l2r") -> list[int]:
    """Cut a number into the longest tokens, from the left ("l2r") or the right ("r2l").

    >>> encode_number(1005, "l2r"), encode_number(123, "r2l")
    ([10, 0, 5], [1, 23])
    """
    check_integer("number", number, -(10**18), 10**18)
    check_choice("direction", direction, DIRECTIONS)
    digits = str(abs(int(number)))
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
    return [OPERATOR, *pieces] if number < 0 else pieces


def decode_number(tokens: Sequence[int], *, signed: bool = False) -> int | None:
    """The number that the tokens spell, or None if they spell none."""
    negative = signed and len(tokens) > 0 and tokens[0] == OPERATOR
    pieces = tokens[1:] if negative else tokens
    if len(pieces) == 0 or any(piece >= NUMBER_TOKENS for piece in pieces):
        return None
    return (-1 if negative else 1) * int("".join(map(str, pieces)))
