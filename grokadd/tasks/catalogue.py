"""The built-in task that settings describe."""

from grokadd.tasks.addition import ThreeDigits
from grokadd.tasks.long_numbers import LongNumbers, RespelledThreeDigits
from grokadd.tasks.modular import Modular
from grokadd.tasks.settings import MAX_DIGITS, SIGNS, SPELLING, TASK, TOKENS, TaskSettings
from grokadd.tasks.task import Task
from smoothrate._runkit.checks import InputError, check_choice, check_integer

PAIR_FRACTION = 0.8


def _refuse_any(settings: TaskSettings, names: tuple[str, ...], reason: str) -> None:
    if given := [name for name in names if getattr(settings, name) != getattr(TaskSettings, name)]:
        raise InputError(f"{given[0]} is {getattr(settings, given[0])!r}, but {reason}; drop it")


def task_for(settings: TaskSettings, own: Task | None = None) -> Task:
    if own is not None:
        _refuse_any(settings, TASK, "your own task decides its problems")
        return own
    operation, digits, tokens = settings.operation, settings.digits, settings.tokens
    if settings.modulus is not None:
        _refuse_any(settings, SPELLING, "with a modulus each number is one token")
        fraction = PAIR_FRACTION if settings.pair_fraction is None else settings.pair_fraction
        return Modular(settings.modulus, operation, fraction)
    _refuse_any(settings, ("pair_fraction",), "there is no modulus")
    check_choice("operation", operation, SIGNS)
    if operation == "div":
        raise InputError("operation is 'div', which needs a prime modulus; give one, such as 97")
    check_integer("digits", digits, 1, MAX_DIGITS)
    check_choice("tokens", tokens, TOKENS)
    more = {"test_digits": settings.test_digits, "padded": settings.padded}
    if digits != 3:
        return LongNumbers(operation, digits, tokens, settings.answer, **more)
    if tokens == "digit" or settings.answer != "plain" or settings.test_digits is not None:
        return RespelledThreeDigits(operation, tokens, settings.answer, **more)
    return ThreeDigits(operation, tokens)
