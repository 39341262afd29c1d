"""Problems spelled as tokens, in the form that training and scoring take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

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
