"""The error for bad input, and the checks that raise it."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from numbers import Integral, Real


class InputError(ValueError):
    """Input that cannot be used. The message names the value and the cure."""

    def __init__(self, message: str) -> None:
        # A value may be a whole array: keep to one line, and keep the cure at its end.
        line = re.sub(r"(\d{20})\d{20,}", r"\1…", re.sub(r"\s*\n\s*", " ", message))
        super().__init__(line if len(line) <= 600 else f"{line[:300]} … {line[-300:]}")


def check_integer(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} is {value!r}; give a whole number from {low:,} to {high:,}")


def check_real(
    name: str, value: object, low: float, high: float = math.inf, *, strict: bool = False
) -> None:
    """Require a finite number in [low, high], or in (low, high] if `strict`."""
    number = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            number = float(value)
    if not (math.isfinite(number) and low <= number <= high) or (strict and number == low):
        lower = f"above {low:g}" if strict else f"of at least {low:g}"
        upper = f" and at most {high:g}" if math.isfinite(high) else ""
        raise InputError(f"{name} is {value!r}; give a finite number {lower}{upper}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {value!r}; choose from {', '.join(choices)}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, Integral) or value not in (0, 1):
        raise InputError(f"{name} is {value!r}; give true or false")


def check_seed(name: str, value: object) -> None:
    check_integer(name, value, 0, 2**63 - 1)
