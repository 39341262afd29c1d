"""The defaults that depend on other settings, and the task that settings describe."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from grokadd.config.recipes import RECIPE_SETTINGS
from grokadd.config.settings import Settings
from grokadd.config.user_code import UserCode
from grokadd.tasks.long_numbers import LongNumbers, RespelledThreeDigits
from grokadd.tasks.modular import Modular
from grokadd.tasks.names import MAX_DIGITS, SIGNS, TOKENS
from grokadd.tasks.task import Task
from grokadd.tasks.three_digits import ThreeDigits
from smoothrate._runkit.checks import InputError, check_choice, check_integer

SIZES = ("width", "layers", "heads", "ffn")
SPELLING = ("digits", "tokens", "answer")
TASK = (*SPELLING, "operation", "modulus", "pair_fraction")
_PAIR_FRACTION = 0.8


def with_defaults(values: Mapping[str, Any], user: UserCode) -> dict[str, Any]:
    defaults: dict[str, Any] = dict(RECIPE_SETTINGS.get(str(values.get("recipe")), {}))
    if user.task is not None:
        defaults = {name: value for name, value in defaults.items() if name not in TASK}
    if user.model is not None:
        defaults["optimizer"] = "adamw"  # Muon needs to be told which weights are its own
    if values.get("answer") == "steps":
        defaults["tokens"] = "digit"
    if values.get("modulus") is not None:
        defaults.setdefault("pair_fraction", _PAIR_FRACTION)
    return defaults | {
        name: value for name, value in values.items() if value is not None or name not in defaults
    }


def inherited_settings(
    source: Mapping[str, Any], values: Mapping[str, Any], user: UserCode
) -> dict[str, Any]:
    """What a run takes from the one it starts from. The split keeps its test problems unseen."""
    names = [
        "recipe",
        *SIZES,
        "embedding_scale",
        "split_seed",
        *(TASK if user.task is None else ()),
    ]
    return {name: source[name] for name in names if name in source and name not in values}


def refuse_idle(values: Mapping[str, Any], user: UserCode) -> None:
    """Refuse settings that were given to a new run, and that it would ignore."""
    recipe = values.get("recipe", Settings.recipe)
    usual = asdict(Settings()) | RECIPE_SETTINGS.get(str(recipe), {})
    if user.model is not None:
        for name in (*SIZES, "dropout", "embedding_scale"):
            if values.get(name) not in (None, usual[name]):
                raise InputError(
                    f"{name} is {values[name]!r}, but your own model decides that; drop it"
                )
    curriculum = values.get("curriculum", "none")
    if curriculum == "none" and values.get("phase_share") not in (None, usual["phase_share"]):
        raise InputError(f"phase_share is {values['phase_share']!r}; give a curriculum, or drop it")
    if curriculum == "free" and values.get("freeze_embedding"):
        raise InputError("freeze_embedding leaves nothing free; give curriculum frozen, or drop it")


def _refuse_any(settings: Settings, names: tuple[str, ...], reason: str) -> None:
    if given := [name for name in names if getattr(settings, name) != getattr(Settings, name)]:
        raise InputError(f"{given[0]} is {getattr(settings, given[0])!r}, but {reason}; drop it")


def task_for(settings: Settings, user: UserCode) -> Task:
    if user.task is not None:
        _refuse_any(settings, TASK, "your own task decides its problems")
        return user.task
    operation, digits, tokens = settings.operation, settings.digits, settings.tokens
    if settings.modulus is not None:
        _refuse_any(settings, SPELLING, "with a modulus each number is one token")
        fraction = _PAIR_FRACTION if settings.pair_fraction is None else settings.pair_fraction
        return Modular(settings.modulus, operation, fraction)
    _refuse_any(settings, ("pair_fraction",), "there is no modulus")
    check_choice("operation", operation, SIGNS)
    if operation == "div":
        raise InputError("operation is 'div', which needs a prime modulus; give one, such as 97")
    check_integer("digits", digits, 1, MAX_DIGITS)
    check_choice("tokens", tokens, TOKENS)
    if digits != 3:
        return LongNumbers(operation, digits, tokens, settings.answer)
    if tokens == "digit" or settings.answer != "plain":
        return RespelledThreeDigits(operation, tokens, settings.answer)
    return ThreeDigits(operation, tokens)
