"""The problems that one run trains and is scored on, group by group."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.names import CELLS, OPERANDS
from grokadd.tasks.task import Count, Marks, Problems, Task, count

Grouped = dict[str, Problems]  # by group, in the order of the task's groups


def _shuffle_keys(ids: NDArray[np.int64], seed: int) -> NDArray[np.uint64]:
    # SplitMix64. Stored runs name their split by its seed, and NumPy's streams may change.
    keys = (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


@lru_cache(maxsize=2 * len(CELLS))
def shuffled_pairs(first: range, second: range, seed: int) -> Problems:
    """Every pair of operands from two ranges below `OPERANDS`."""
    ids = np.add.outer(OPERANDS * np.array(first), second).ravel()
    problems = np.stack(np.divmod(ids[np.argsort(_shuffle_keys(ids, seed))], OPERANDS), axis=1)
    problems.flags.writeable = False  # every caller shares it
    return problems


def count_unmirrored(problems: Problems, correct: Marks, trained: Problems) -> Count:
    """Over the pairs, of operands below `OPERANDS`, whose mirror image was not trained on."""
    seen = np.zeros((OPERANDS, OPERANDS), bool)
    seen[trained[:, 0], trained[:, 1]] = True
    return count(correct[~seen[problems[:, 1], problems[:, 0]]])


def kept_size(size: int, fraction: float) -> int:
    """How many of a group's training problems a fraction keeps: at least one."""
    return max(1, round(size * fraction))


def split_problems(
    task: Task, split: str, seed: int, groups: Collection[str], fraction: float = 1.0
) -> Grouped:
    """A fraction keeps the first rows of each group, so smaller fractions nest in larger ones."""
    whole = {group: task.problems(split, group, seed) for group in task.groups if group in groups}
    return {group: rows[: kept_size(len(rows), fraction)] for group, rows in whole.items()}


def only(grouped: Grouped, groups: Collection[str]) -> Grouped:
    return {group: rows for group, rows in grouped.items() if group in groups}


def stacked(grouped: Grouped) -> Problems:
    return np.concatenate(list(grouped.values()))


def counts_by_group(grouped: Grouped, correct: Marks) -> dict[str, Count]:
    """`correct` follows the order of `stacked`."""
    ends = np.cumsum([len(rows) for rows in grouped.values()])
    return dict(zip(grouped, map(count, np.split(correct, ends[:-1])), strict=True))
