"""The problems that one run trains and is scored on, group by group."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.settings import CELLS, OPERANDS
from grokadd.tasks.task import Answers, Count, Marks, Problems, Sequences, Task, count

Grouped = dict[str, Problems]  # by group, in the order of the task's groups

_TRIED = 128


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


def among(problems: Problems, known: Problems) -> Marks:
    """Which of `problems` are rows of `known`."""
    if problems.shape[1:] != known.shape[1:] or not len(problems) or not len(known):
        return np.zeros(len(problems), bool)
    low = min(int(problems.min()), int(known.min()))
    span = max(int(problems.max()), int(known.max())) - low + 1
    if max(span ** problems.shape[1], abs(low)) < 2**62:  # a row fits in one integer
        places = span ** np.arange(problems.shape[1])
        asked, held = ((rows.astype(np.int64) - low) @ places for rows in (problems, known))
        return np.isin(asked, held)
    listed = set(map(tuple, known.tolist()))
    return np.array([tuple(row) in listed for row in problems.tolist()])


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


def noisy_answers(
    task: Task, problems: Problems, pool: Answers, share: float, seed: int
) -> Answers:
    """A `share` of the problems get an answer from `pool`. A problem always gets the same."""
    keys = np.zeros(len(problems), np.uint64)
    for operand in problems.T:
        keys = _shuffle_keys(keys.view(np.int64) ^ (operand % (2**61 - 1)).astype(np.int64), seed)
    chosen = (keys >> np.uint64(32)) < share * 2**32
    return np.where(chosen, pool[keys % np.uint64(len(pool))], task.answers(problems))


def trial_sequences(task: Task) -> Sequences:
    """Some problems of every group, to try a user's model on."""
    each = -(-_TRIED // len(task.groups))
    rows = (task.problems("validation", group, 0) for group in task.groups)
    return task.encode(np.concatenate([group[np.arange(each) % len(group)] for group in rows]))


def counts_by_group(grouped: Grouped, correct: Marks) -> dict[str, Count]:
    """`correct` follows the order of `stacked`."""
    ends = np.cumsum([len(rows) for rows in grouped.values()])
    return dict(zip(grouped, map(count, np.split(correct, ends[:-1])), strict=True))
