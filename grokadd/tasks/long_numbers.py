"""Sums, differences and products of up to 20 digits, which are too many to list.

Every ten problems that differ only in the last digit of b are dealt out by a hash of the rest: one
to test, one to validation and eight to training. So no draw of one split can be in another.
"""

import random
from collections.abc import Collection
from typing import Any

import numpy as np

from grokadd.tasks.addition import ThreeDigits
from grokadd.tasks.settings import CELLS, IMBALANCED_MIX
from grokadd.tasks.spelling import Spelled
from grokadd.tasks.task import Marks, Problems, exact_integers
from smoothrate._runkit.seeds import derive_seed

_PLACES = {"train": range(8), "validation": range(8, 9), "test": range(9, 10)}
# A wrong test answer is decoded token by token, so long replies get a smaller sample.
_DECODED_TOKENS, _FEWEST, _MOST = 3_000_000, 50, 1000


def _number(length: int, rng: random.Random) -> int:
    return rng.randrange(0 if length == 1 else 10 ** (length - 1), 10**length)


def _draw(length: int, split: str, seed: int, rng: random.Random) -> tuple[int, int]:
    """One operand has `length` digits. So has the other half the time, and else any up to that."""
    lengths = [length, length if rng.random() < 0.5 else rng.randint(1, length)]
    rng.shuffle(lengths)
    a, tens = _number(lengths[0], rng), _number(lengths[1], rng) // 10
    return a, 10 * tens + (derive_seed(seed, a, tens) + rng.choice(_PLACES[split])) % 10


class LongNumbers(Spelled):
    """The groups are "1d", "2d" and so on: the number of digits of the longer operand."""

    drawn = True

    def __init__(self, operation: str, digits: int, tokens: str, answer: str, **more: Any) -> None:
        super().__init__(operation, digits, tokens, answer, **more)
        self._scores_carries = operation == "add" and more.get("test_digits") is not None
        self.groups = tuple(f"{length}d" for length in range(1, digits + 1))

    @property
    def sample_size(self) -> int:
        """The most problems of a group that are scored."""
        affordable = _DECODED_TOKENS // (len(self.groups) * self.longest_reply * self.max_length)
        return min(max(affordable, _FEWEST), _MOST)

    def _sample(self, split: str, length: int, seed: int) -> Problems:
        rng = random.Random(derive_seed(seed, split, length))
        drawn = (_draw(length, split, seed, rng) for _ in range(self.sample_size))
        return exact_integers(dict.fromkeys(drawn))

    def problems(self, split: str, group: str, seed: int) -> Problems:
        return self._sample(split, self.groups.index(group) + 1, seed)

    def draw(self, group: str, size: int, seed: int, rng: np.random.Generator) -> Problems:
        length = self.groups.index(group) + 1
        source = random.Random(int(rng.integers(2**63)))  # NumPy draws no more than 64 bits
        return exact_integers(_draw(length, "train", seed, source) for _ in range(size))

    def may_draw(self, problems: Problems, groups: Collection[str], seed: int) -> Marks:
        """Which of `problems` training on these groups can draw."""
        if problems.shape[1] != 2:
            return np.zeros(len(problems), bool)
        drawn = (
            min(a, b) >= 0
            and f"{len(str(max(a, b)))}d" in groups
            and (b - derive_seed(seed, a, b // 10)) % 10 in _PLACES["train"]
            for a, b in problems.tolist()
        )
        return np.fromiter(drawn, bool, len(problems))

    def beyond(self, seed: int) -> dict[str, Problems]:
        lengths = range(self.digits + 1, self.test_digits + 1)
        found = {f"{length}d": self._sample("test", length, seed) for length in lengths}
        if self._scores_carries:  # random sums almost never carry through every column
            whole, longest = 10**self.test_digits, found[f"{self.test_digits}d"].tolist()
            pairs = ((max(pair), whole - max(pair)) for pair in longest if max(pair) % 10)
            found[f"{self.test_digits}d, all carry"] = exact_integers(pairs)
        return found


class RespelledThreeDigits(LongNumbers):
    """The paper's cells and splits in another spelling, so that spellings can be compared."""

    drawn = False
    curriculum_groups = IMBALANCED_MIX

    def __init__(self, operation: str, tokens: str, answer: str, **more: Any) -> None:
        super().__init__(operation, 3, tokens, answer, **more)
        self.groups, self._paper = CELLS, ThreeDigits(operation)

    def problems(self, split: str, group: str, seed: int) -> Problems:
        rows = self._paper.problems(split, group, seed)
        return rows[: self.sample_size] if self.answer == "steps" and split != "train" else rows
