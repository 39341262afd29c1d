"""Hold a user's task to the contract of `Task`, and tell when it has changed."""

import hashlib
from numbers import Integral

import numpy as np

from grokadd.tasks.settings import SPLITS
from grokadd.tasks.splits import split_problems, stacked
from grokadd.tasks.task import Problems, Task
from smoothrate._runkit.checks import InputError, check_integer

_MAX_SIZE = 10**6  # of a vocabulary or a sequence
_ENCODED = 20_000  # problems of each group and split that a fingerprint spells out
_SCORES = ("accuracy", "correct", "total", "mse", "no_number", "cells", "beyond")
_DRAWN, _DECODED = 500, 50  # problems of each group


def check_attributes(task: object) -> None:
    if not isinstance(task, Task):
        raise InputError(f"task is {task!r}; give an instance of a subclass of grokadd.Task")
    name = type(task).__name__
    for attribute in ("vocabulary", "max_length", "longest_reply", "number_tokens"):
        if not hasattr(task, attribute):
            raise InputError(f"{name} has no {attribute}; set it, as help(grokadd.Task) describes")
    check_integer(f"{name}.vocabulary", task.vocabulary, 2, _MAX_SIZE)
    check_integer(f"{name}.max_length", task.max_length, 2, _MAX_SIZE)
    check_integer(f"{name}.longest_reply", task.longest_reply, 1, _MAX_SIZE)
    ending = [] if task.end_token is None else [task.end_token]
    for token in (*task.number_tokens, task.pad_token, *ending):
        check_integer(f"a token of {name}", token, 0, task.vocabulary - 1)
    groups = task.groups
    if not (isinstance(groups, tuple) and groups and all(isinstance(g, str) for g in groups)):
        raise InputError(f"{name}.groups is {groups!r}; give a tuple of names")
    if len(set(groups)) < len(groups):
        raise InputError(f"{name}.groups is {groups!r}; give each name once")


def _checked_rows(task: Task, source: str, rows: object) -> Problems:
    columns = len(task.operand_names)
    if not (
        isinstance(rows, np.ndarray)
        and rows.shape[1:] == (columns,)
        and len(rows)
        and isinstance(rows[0, 0], Integral)
    ):
        raise InputError(
            f"{type(task).__name__}.{source} gave {rows!r}; return a NumPy array of integers, "
            f"with at least one row and a column for each of the {columns} operand_names"
        )
    return rows


def _drawn(task: Task, group: str, seed: int) -> Problems:
    rows = task.draw(group, _DRAWN, seed, np.random.default_rng(0))
    return _checked_rows(task, f"draw({group!r})", rows)


def fingerprint(task: Task) -> str:
    """A hash of what the task gives, so that a new comment or a filled cache changes nothing."""
    sizes = (task.vocabulary, task.max_length, task.longest_reply, *task.number_tokens)
    digest = hashlib.sha256(repr([*map(int, sizes), task.groups, task.curriculum_groups]).encode())
    for group in task.groups:
        samples = [
            _checked_rows(task, f"problems({split!r}, {group!r})", task.problems(split, group, 0))
            for split in SPLITS
        ]
        for rows in [*samples, _drawn(task, group, 0)] if task.drawn else samples:
            sequences = task.encode(rows[:_ENCODED])
            digest.update(repr([rows.tolist(), task.answers(rows).tolist()]).encode())
            digest.update(sequences.tokens.tobytes() + sequences.first.tobytes())
    return digest.hexdigest()[:16]


def _check_replies(task: Task, problems: Problems) -> None:
    """Scoring takes a true reply for a correct answer, so decoding it must give that answer."""
    sequences, name = task.encode(problems), type(task).__name__
    for row, answer in enumerate(task.answers(problems).tolist()):
        reply = sequences[row : row + 1].targets().tolist()
        if task.end_token is None:
            fits, number = len(reply) == task.longest_reply, reply
        else:
            fits, number = len(reply) <= task.longest_reply, reply[:-1]
            fits = fits and reply[-1:] == [task.end_token]
        if not fits:
            raise InputError(
                f"{name} replies {reply}; give up to longest_reply tokens that end in end_token, "
                "or exactly that many if there is no end_token"
            )
        if (decoded := task.decode(number)) != answer:
            raise InputError(f"{name} spells {answer} as {reply} but decodes {decoded}; mend one")


def check_problems(task: Task, seed: int) -> None:
    """Refuse splits that overlap or vary, and replies that do not give their answers."""
    name, owners = type(task).__name__, dict[tuple[int, ...], str]()
    for split in SPLITS:
        grouped = split_problems(task, split, seed, task.groups)
        rows = stacked(grouped)
        if not np.array_equal(rows, stacked(split_problems(task, split, seed, task.groups))):
            raise InputError(f"{name}.problems varies from call to call; use its seed alone")
        _check_replies(task, np.concatenate([group[:_DECODED] for group in grouped.values()]))
        if split == "train" and task.drawn:
            rows = np.concatenate([rows, *(_drawn(task, group, seed) for group in task.groups)])
        for problem in map(tuple, rows.tolist()):
            if owners.setdefault(problem, split) != split:
                raise InputError(
                    f"{name} has {problem} in both {owners[problem]} and {split}; keep the "
                    "splits apart"
                )
    train, test = (stacked(split_problems(task, s, seed, task.groups)) for s in ("train", "test"))
    for score in task.extra_scores(test, np.arange(len(test)) % 2 == 0, train):
        if score in _SCORES:
            raise InputError(f"{name}.extra_scores gives {score!r}, which is taken; rename it")
