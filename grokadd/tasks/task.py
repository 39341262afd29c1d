"""What a model is asked to learn: problems, and the tokens that spell them.

Training, scoring and storage know a task only through `Task`. A problem is a row of integers, its
operands. The model reads the problem's *prompt* and must write its *reply*.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.sequences import Sequences, TokenRows, join
from smoothrate._runkit.checks import InputError

Problems = NDArray[Any]  # (problems, operands): int64, or Python integers where those overflow
Answers = NDArray[Any]  # (problems,), likewise
Marks = NDArray[np.bool_]  # whether each problem was answered correctly


class Count(TypedDict):
    correct: int
    total: int


def count(correct: Marks) -> Count:
    return {"correct": int(correct.sum()), "total": len(correct)}


def exact_integers(values: Iterable[Any]) -> NDArray[Any]:
    """An int64 array, or one of Python integers if a value is too large for that."""
    listed = list(values)
    try:
        return np.array(listed, np.int64)
    except OverflowError:
        return np.array(listed, object)


def sorting_order(problems: Problems) -> NDArray[np.intp]:
    """By the first operand, then the next. Neighbours then share the start of their prompts."""
    return np.lexsort(problems.T[::-1])


class Task(ABC):
    """An arithmetic task. A subclass sets the attributes and writes the abstract methods.

    Attributes:
        vocabulary: The number of token ids.
        max_length: The most tokens in a prompt and its reply together.
        longest_reply: Decoding stops after this many tokens.
        number_tokens: The token of each number from 0 up. Helices are fitted to their embeddings.
        pad_token: Fills the end of a short sequence. It is never scored, so any token will do.
        end_token: Ends every reply; None if all replies have `longest_reply` tokens.
        groups: Names of the kinds of problem that are split, sampled and scored apart. The
            three-digit task calls them cells.
        curriculum_groups: The groups of a curriculum's first phase; empty if the task has none.
        operand_names: A name for each column of a problem.
        drawn: Whether training problems come from `draw`, because there are too many to list.
        probes: The most problems of a group and split that an evaluation scores; by default 200.
    """

    vocabulary: int
    max_length: int
    longest_reply: int
    number_tokens: Sequence[int]
    pad_token: int = 0
    end_token: int | None = None
    groups: tuple[str, ...] = ("all",)
    curriculum_groups: tuple[str, ...] = ()
    operand_names: tuple[str, ...] = ("a", "b")
    drawn: bool = False
    probes: int | None = None

    @abstractmethod
    def problems(self, split: str, group: str, seed: int) -> Problems:
        """The problems of one group in one split; a fixed sample of them if the task is `drawn`.

        Arguments:
            split: "train", "validation" or "test". No problem may be in two splits.
            group: One of `groups`.
            seed: Decides the split. The same arguments must always give the same rows.

        Returns:
            (problems, operands), in random order, so that any first few are a fair sample.
        """

    @abstractmethod
    def answers(self, problems: Problems) -> Answers:
        """The true answer to each problem, as an array of integers."""

    @abstractmethod
    def prompts(self, problems: Problems) -> TokenRows:
        """The tokens that pose each problem: lists, or an array with −1 where there is none."""

    @abstractmethod
    def replies(self, problems: Problems, answers: Answers) -> TokenRows:
        """The tokens that give each of `answers`, with any `end_token`; shaped like `prompts`."""

    @abstractmethod
    def decode(self, reply: Sequence[int]) -> int | None:
        """The number that a reply without its `end_token` gives, or None if it gives none."""

    @abstractmethod
    def parse(self, text: str) -> tuple[tuple[int, ...], int | None]:
        """Read a problem as a person types it, and raise `InputError` if it is none.

        Returns:
            Its operands, and the answer written after it or None.
        """

    def draw(self, group: str, size: int, seed: int, rng: np.random.Generator) -> Problems:
        """Fresh training problems. Only a `drawn` task needs this method.

        Arguments:
            group: One of `groups`.
            size: How many problems to return.
            seed: The seed of the split. No validation or test problem of it may be returned.
            rng: The only source of randomness, so that a resumed run draws the same problems.
        """
        raise NotImplementedError(f"{type(self).__name__} sets drawn, and so must define draw")

    def training_size(self, group: str, seed: int) -> int:
        """How many training problems a group has. Override it if listing them is slow."""
        return len(self.problems("train", group, seed))

    def extra_scores(
        self, problems: Problems, correct: Marks, trained: Problems
    ) -> Mapping[str, Count | Mapping[str, Count]]:
        """Further entries for `test` in `result.json`: each a count, or counts by name.

        Arguments:
            problems: The test problems.
            correct: Whether the model answered each of them correctly.
            trained: The training problems.
        """
        return {}

    def beyond(self, seed: int) -> Mapping[str, Problems]:
        """Problems unlike any in training, such as longer ones, by name. They are scored apart."""
        return {}

    def encode(self, problems: Problems) -> Sequences:
        """Each problem's prompt and true reply, scored on the reply."""
        replies = self.replies(problems, self.answers(problems))
        sequences = join(self.prompts(problems), replies, self.pad_token)
        # The kernels do not check their indices.
        tokens, name = sequences.tokens, type(self).__name__
        if len(strays := tokens[(tokens < 0) | (tokens >= self.vocabulary)]):
            raise InputError(
                f"{name} uses token {strays[0]}, and its vocabulary is {self.vocabulary}; keep "
                "tokens from 0 to vocabulary − 1"
            )
        if tokens.shape[1] > self.max_length:
            raise InputError(
                f"{name} spells a problem in {tokens.shape[1]} tokens, and its max_length is "
                f"{self.max_length}; raise that"
            )
        if (sequences.first < 0).any():
            raise InputError(f"{name} gives an empty prompt; give at least one token")
        return sequences
