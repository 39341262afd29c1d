"""The constants of an estimator. A sweep stores them, and resumes with them after an upgrade."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_flag,
    check_integer,
    check_real,
)

REFERENCE = 4096  # observations at which a growing size has its stated value
OPTIMIZERS = ("adamw", "adam", "sgd")
Choices = float | tuple[float, ...]  # a tuple is chosen from, on the sample

_MAX_GROWN, _MAX_STEPS, _MAX_CHOICES = 100_000, 10**8, 64


def grown(value: float, size: float, power: float) -> int:
    return min(_MAX_GROWN, math.ceil(value * (size / REFERENCE) ** min(power, 1)))


def as_tuple(choices: Choices) -> tuple[float, ...]:
    return choices if isinstance(choices, tuple) else (choices,)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field by its type. Numbers are positive, except those in `may_be_zero`."""

    may_be_zero: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            strict = name not in self.may_be_zero
            if field.type is int:
                check_integer(name, value, int(strict), 4096)
            elif field.type is bool:
                check_flag(name, value)
            elif field.type is float:
                check_real(name, value, 0, 1e6, strict=strict)
            elif field.type == Choices:
                if not 1 <= len(as_tuple(value)) <= _MAX_CHOICES:
                    raise InputError(f"{name} is {value!r}; give 1 to {_MAX_CHOICES} numbers")
                for choice in as_tuple(value):
                    check_real(name, choice, 0, 1e6, strict=strict)


@dataclass(frozen=True, kw_only=True)
class LoopOptions(Options):
    """Of the loop that trains torch modules."""

    may_be_zero = ("weight_decay",)

    optimizer: str = "adamw"
    lr: Choices = 0.01
    weight_decay: Choices = 0.1
    steps: int | None = None  # by default `base_steps`, grown with the sample
    base_steps: float = 800
    growth: float = 0.35
    trial_fraction: float = 1.0  # of the steps, in the runs that choose a learning rate and decay
    steps_follow_noise: bool = True  # they grow with m/σ², and not with m alone
    batch: int = 256  # outputs
    warmup: int = 20
    beta2: float = 0.99
    averaged_fraction: float = 0.1
    checkpoints: int = 20
    held_out: int = 8  # one sequence in this many chooses the checkpoint

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_real("trial_fraction", self.trial_fraction, 0, 1)
        check_real("beta2", self.beta2, 0, 0.99999)
        check_integer("held_out", self.held_out, 2, 4096)
        if self.steps is not None:
            check_integer("steps", self.steps, 1, _MAX_STEPS)
