"""What a model has trained on, in its own run and in those that it descends from.

A run's *ancestors* are the runs whose weights or embeddings it starts from, and their ancestors. No
score counts a problem that one of them trained on. A problem is known by its operands alone, so
another spelling, operation or modulus does not hide it.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grokadd.tasks.catalogue import task_for
from grokadd.tasks.long_numbers import LongNumbers
from grokadd.tasks.settings import TASK, TaskSettings
from grokadd.tasks.splits import Grouped, among, only, split_problems, stacked
from grokadd.tasks.task import Marks, Problems, Task, exact_integers
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.settings import take

_KEPT = (*TASK, "cells", "split_seed", "train_fraction", "embedding")


@dataclass(frozen=True)
class TrainingSet:
    """One run's training problems, in a form that needs neither its folder nor its code."""

    run: str  # only ever shown
    chosen: dict[str, Any] | None  # its settings; None if it was gone before they were noted
    own_task: str | None = None  # the hash of a user's task
    listed: list[list[int]] | None = None  # that task's problems, unless it draws them

    @cached_property
    def settings(self) -> TaskSettings:
        return take(TaskSettings, self.chosen or {})

    @property
    def embedding(self) -> str | None:
        """What its number embeddings started from."""
        return (self.chosen or {}).get("embedding")

    @cached_property
    def _task(self) -> Task:
        return task_for(self.settings)

    @property
    def is_known(self) -> bool:
        return self.chosen is not None and (self.own_task is None or self.listed is not None)

    @property
    def is_drawn(self) -> bool:
        """If so, it holds every problem that could be drawn, and not only those that were."""
        return self.is_known and self.own_task is None and self._task.drawn

    @cached_property
    def _rows(self) -> Problems:
        if self.listed is None:
            return _listing(self._task, self.settings)
        return exact_integers(self.listed)

    def holds(self, problems: Problems) -> Marks:
        if self.is_drawn:
            assert isinstance(self._task, LongNumbers)
            return self._task.may_draw(problems, self.settings.cells, self.settings.split_seed)
        return among(problems, self._rows)


def _listing(task: Task, settings: TaskSettings) -> Problems:
    seed, fraction = settings.split_seed, settings.train_fraction
    return stacked(split_problems(task, "train", seed, settings.cells, fraction))


def training_set(
    run: str, config: Mapping[str, Any], own_task: str | None, task: Task | None
) -> TrainingSet:
    """Of a run with these settings. `task` is the one with the hash `own_task`, if at hand."""
    chosen = {name: config[name] for name in _KEPT if name in config}
    if task is None or task.drawn:
        return TrainingSet(run, chosen, own_task)
    return TrainingSet(run, chosen, own_task, _listing(task, take(TaskSettings, chosen)).tolist())


def held_by(sets: Iterable[TrainingSet], problems: Problems) -> Marks:
    """Which of `problems` are in any of the sets that are known."""
    held = np.zeros(len(problems), bool)
    for each in sets:
        if each.is_known:
            held[~held] = each.holds(problems[~held])
    return held


def unseen(sets: Collection[TrainingSet], grouped: Grouped) -> Grouped:
    """The problems that are in none of the sets. A group may be left empty."""
    if not grouped:
        return {}
    ends = np.cumsum([len(rows) for rows in grouped.values()])
    held = np.split(held_by(sets, stacked(grouped)), ends[:-1])
    return {group: rows[~mask] for (group, rows), mask in zip(grouped.items(), held, strict=True)}


def held_out(
    ancestors: tuple[TrainingSet, ...], task: Task, settings: TaskSettings
) -> dict[str, Grouped]:
    """The validation and test problems that no ancestor trained on, in the groups that have any."""
    validation, test = (
        unseen(ancestors, split_problems(task, split, settings.split_seed, task.groups))
        for split in ("validation", "test")
    )
    for group in task.groups:
        if not (len(validation[group]) and len(test[group])):  # the two share what is left
            left = np.concatenate([validation[group], test[group]])
            validation[group], test[group] = left[1::2], left[::2]
    splits = {
        split: {group: rows for group, rows in grouped.items() if len(rows)}
        for split, grouped in (("validation", validation), ("test", test))
    }
    if not all(only(grouped, settings.cells) for grouped in splits.values()):
        names = ", ".join(dict.fromkeys(each.run for each in ancestors))
        raise InputError(
            f"no problem is left to score that {names} did not train on; keep the split that "
            "was used there, or start from another run"
        )
    return splits
