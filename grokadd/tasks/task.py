"""What a model is asked to learn: problems, and the tokens that spell them.

Training, scoring and storage know a task only through `Task`. A problem is a row of integers, its
operands. The model reads the problem's *prompt* and must write its *reply*.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from smoothrate._runkit.checks import InputError

Tokens = NDArray[np.int32]
Positions = NDArray[np.int64]
TokenRows = Sequence[Sequence[int]] | NDArray[np.integer]

GAP = -1  # fills an array of rows of unequal length, and is no token


@dataclass(frozen=True)
class Sequences:
    """Rows of tokens, padded on the right, and the positions whose next token is scored."""

    tokens: Tokens  # (problems, length)
    first: Positions  # the first scored position: for the reply alone, the prompt's last token
    stop: Positions  # one past the last scored position, which is where the last token stands

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | NDArray[np.integer | np.bool_]) -> "Sequences":
        return Sequences(self.tokens[rows], self.first[rows], self.stop[rows])

    def scoring(self, answer_only: bool) -> Self:
        """The same rows, scored on the reply alone or on every token."""
        return self if answer_only else replace(self, first=np.zeros_like(self.first))

    def scoring_last(self, rows: NDArray[np.bool_]) -> Self:
        """The same rows, with the last token scored only in these, or where no other is."""
        return replace(self, stop=np.maximum(self.stop - ~rows, self.first + 1))

    def scored_mask(self) -> NDArray[np.bool_]:
        """(problems, length − 1): true where the next token is scored."""
        positions = np.arange(self.tokens.shape[1] - 1)
        return (self.first[:, None] <= positions) & (positions < self.stop[:, None])

    def targets(self) -> Tokens:
        """The next token of each scored position, row after row."""
        return self.tokens[:, 1:][self.scored_mask()]


def as_array(rows: TokenRows) -> Tokens:
    if isinstance(rows, np.ndarray):
        return rows.astype(np.int32, copy=False)
    array = np.full((len(rows), max(map(len, rows), default=0)), GAP, np.int32)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


def join(prompts: TokenRows, replies: TokenRows, pad_token: int) -> Sequences:
    """Put each reply after its prompt, close the gaps, and pad to the longest."""
    prompt_array = as_array(prompts)
    wide = np.hstack([prompt_array, as_array(replies)])
    present = wide != GAP
    lengths = present.sum(axis=1)
    tokens = np.full((len(wide), lengths.max(initial=0)), pad_token, np.int32)
    tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = wide[present]
    return Sequences(tokens, (prompt_array != GAP).sum(axis=1) - 1, lengths - 1)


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
        return self.encode_with(problems, self.answers(problems))

    def encode_with(self, problems: Problems, answers: Answers) -> Sequences:
        """`encode`, with these answers in place of the true ones."""
        sequences = join(self.prompts(problems), self.replies(problems, answers), self.pad_token)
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
