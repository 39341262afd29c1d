"""Arithmetic modulo p, spelled `a b = c` as in Nanda et al. (2023): one token for each residue."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.questions import parse_question
from grokadd.tasks.settings import MAX_MODULUS, SIGNS
from grokadd.tasks.splits import shuffled_pairs
from grokadd.tasks.task import Answers, Problems, Task, Tokens
from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_real


def is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


class Modular(Task):
    """All pairs of residues, except division by zero. Token p is "=", and the sign has no token.

    Arguments:
        modulus: p.
        operation: "add", "sub", "mul" or, if p is prime, "div".
        pair_fraction: The fraction of the pairs in the training split. Validation and test get
            half of the others each.
    """

    max_length, longest_reply = 4, 1
    probes = 5000

    def __init__(self, modulus: int, operation: str = "add", pair_fraction: float = 0.8) -> None:
        check_integer("modulus", modulus, 2, MAX_MODULUS)
        check_choice("operation", operation, SIGNS)
        check_real("pair_fraction", pair_fraction, 0, 1, strict=True)
        if operation == "div" and not is_prime(modulus):
            prime = next(filter(is_prime, range(modulus, 1, -1)))
            raise InputError(f"div needs a prime modulus, and {modulus} is not; try {prime}")
        self.modulus, self.operation = modulus, operation
        self.vocabulary, self.number_tokens = modulus + 1, range(modulus)
        self._second_operands = range(1 if operation == "div" else 0, modulus)
        self.pairs = modulus * len(self._second_operands)
        # Rounded down, as by Nanda et al., but not by an error in the fraction's last bit.
        trained = math.floor(round(pair_fraction * self.pairs, 6))
        tested = (self.pairs - trained + 1) // 2
        if not 1 <= trained <= self.pairs - 2:
            raise InputError(
                f"pair_fraction {pair_fraction:g} of the {self.pairs:,} pairs mod {modulus} leaves "
                "a split empty; change either"
            )
        self._splits = {
            "train": slice(0, trained),
            "validation": slice(trained, self.pairs - tested),
            "test": slice(self.pairs - tested, self.pairs),
        }

    def problems(self, split: str, group: str, seed: int) -> Problems:
        return shuffled_pairs(range(self.modulus), self._second_operands, seed)[self._splits[split]]

    def training_size(self, group: str, seed: int) -> int:
        return self._splits["train"].stop

    @cached_property
    def _inverses(self) -> NDArray[np.int64]:
        return np.array([0, *(pow(b, -1, self.modulus) for b in range(1, self.modulus))])

    def answers(self, problems: Problems) -> Answers:
        a, b = problems.T
        if self.operation in ("add", "sub"):
            return (a + b if self.operation == "add" else a - b) % self.modulus
        return a * (b if self.operation == "mul" else self._inverses[b]) % self.modulus

    def prompts(self, problems: Problems) -> Tokens:
        return np.column_stack([problems, np.full(len(problems), self.modulus)]).astype(np.int32)

    def replies(self, problems: Problems, answers: Answers) -> Tokens:
        return answers[:, None].astype(np.int32)

    def decode(self, reply: Sequence[int]) -> int | None:
        return reply[0] if reply[0] < self.modulus else None

    def parse(self, text: str) -> tuple[tuple[int, ...], int | None]:
        a, b, expected = parse_question(text, self.operation, self.modulus)
        if b not in self._second_operands:
            raise InputError(f"{text!r} divides by zero; use 1 to {self.modulus - 1}")
        if expected is not None and not 0 <= expected < self.modulus:
            raise InputError(
                f"the answer in {text!r} is no residue mod {self.modulus}; "
                f"write {expected % self.modulus}"
            )
        return (a, b), expected

    @cached_property
    def cycle(self) -> NDArray[np.int64] | None:
        """The residues in the order in which the operation adds or subtracts their places.

        For × and ÷ these are the powers of the smallest primitive root, which leaves out 0.
        Multiplication with a modulus that is not prime has no such order.
        """
        p = self.modulus
        if self.operation in ("add", "sub"):
            return np.arange(p)
        if p == 2 or not is_prime(p):
            return None
        powers = ([pow(root, place, p) for place in range(p - 1)] for root in range(2, p))
        return np.array(next(row for row in powers if len(set(row)) == p - 1))
