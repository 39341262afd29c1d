"""The million problems: their cells, their splits and their token sequences.

A problem is known by its id, 1000·a + b.
"""

import operator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.names import CELLS
from grokadd.tasks.tokens import BOS, EOS, EQUALS, OPERATOR, PAD, encode_number

Ids = NDArray[np.int64]
Tokens = NDArray[np.uint8]

OPERANDS = 1000
SPLITS = ("train", "validation", "test")
_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def operands(ids: Ids) -> Ids:
    """(problems, 2): a and b."""
    return np.stack(np.divmod(ids, OPERANDS), axis=1)


def cell_index(ids: Ids) -> Ids:
    """Each problem's place in `CELLS`."""
    a, b = np.searchsorted([10, 100], np.divmod(ids, OPERANDS), side="right")
    return 3 * a + b


def in_cells(ids: Ids, cells: tuple[str, ...]) -> Ids:
    return ids[np.isin(cell_index(ids), [CELLS.index(cell) for cell in cells])]


def answers(ids: Ids, operation: str) -> Ids:
    return _OPERATORS[operation](*np.divmod(ids, OPERANDS))


def _shuffle_keys(ids: Ids, seed: int) -> NDArray[np.uint64]:
    # SplitMix64. Stored runs name their split by its seed, and NumPy's streams may change.
    keys = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def split_problems(seed: int, train_fraction: float = 1.0) -> dict[str, Ids]:
    """Split each cell 80/10/10. Ids come cell by cell, in random order within a cell.

    A smaller `train_fraction` keeps a prefix of each cell's training problems (at least one), so
    fractions are nested and leave validation and test unchanged.
    """
    ids = np.arange(OPERANDS**2)
    cells = cell_index(ids)
    parts: dict[str, list[Ids]] = {name: [] for name in SPLITS}
    for cell in range(len(CELLS)):
        members = ids[cells == cell]
        members = members[np.argsort(_shuffle_keys(members, seed))]
        tenth = len(members) // 10
        parts["train"].append(members[: max(1, round(8 * tenth * train_fraction))])
        parts["validation"].append(members[8 * tenth : 9 * tenth])
        parts["test"].append(members[9 * tenth :])
    return {name: np.concatenate(part) for name, part in parts.items()}


def first_of_each_cell(ids: Ids, count: int) -> Ids:
    """At most `count` problems a cell: a random subset, given the order of `split_problems`."""
    cells = cell_index(ids)
    return np.concatenate([ids[cells == cell][:count] for cell in range(len(CELLS))])


def _number_rows(numbers: Ids, direction: str) -> Tokens:
    distinct, places = np.unique(numbers, return_inverse=True)
    encoded = [encode_number(number, direction) for number in distinct.tolist()]
    table = np.full((len(encoded), max(map(len, encoded))), PAD, np.uint8)
    for row, tokens in zip(table, encoded, strict=True):
        row[: len(tokens)] = tokens
    return table[places]


def _join(*columns: Tokens | int) -> Tokens:
    """Put columns side by side, and move each row's padding to its end."""
    count = next(len(column) for column in columns if isinstance(column, np.ndarray))
    wide = np.hstack(
        [np.full((count, 1), c, np.uint8) if isinstance(c, int) else c for c in columns]
    )
    lengths = (wide != PAD).sum(axis=1)
    rows = np.full((count, lengths.max()), PAD, np.uint8)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = wide[wide != PAD]
    return rows


def encode_prompts(pairs: Ids, direction: str) -> Tokens:
    """(problems, length): `BOS a + b =`, padded on the right."""
    a, b = (_number_rows(column, direction) for column in pairs.T)
    return _join(BOS, a, OPERATOR, b, EQUALS)


def scored_span(tokens: Tokens, answer_only: bool) -> tuple[Ids, Ids]:
    """For each sequence, the range of positions whose next token counts in the loss."""
    stop = (tokens != PAD).sum(axis=1) - 1
    return (tokens == EQUALS).argmax(axis=1) if answer_only else np.zeros_like(stop), stop


def span_mask(first: Ids, stop: Ids, length: int) -> NDArray[np.bool_]:
    positions = np.arange(length)
    return (first[:, None] <= positions) & (positions < stop[:, None])


@dataclass(frozen=True)
class Task:
    """What the model is asked: an operation, and the direction in which numbers are cut."""

    operation: str = "add"
    direction: str = "l2r"

    def sequences(self) -> Tokens:
        """(1,000,000, length): row `id` is `BOS a + b = c EOS`, padded to the longest problem."""
        return _sequences(self)


@cache
def _sequences(task: Task) -> Tokens:
    ids = np.arange(OPERANDS**2)
    prompts = encode_prompts(operands(ids), task.direction)
    return _join(prompts, _number_rows(answers(ids, task.operation), task.direction), EOS)
