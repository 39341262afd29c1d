"""The problems that one run trains and is scored on, group by group."""

from collections.abc import Collection

import numpy as np

from grokadd.tasks.task import Count, Marks, Problems, Task, count

Grouped = dict[str, Problems]  # by group, in the order of the task's groups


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
