"""Score a model.

An answer is correct if greedy decoding gives exactly the true reply, its end included. That holds
exactly when every true token is the likeliest one given the true tokens before it, so one pass
decides it, and only the wrong answers need decoding.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from grokadd.models.engines import UNSCORED, Engine, TorchEngine
from grokadd.models.model import FlatLayout, Model
from grokadd.models.stacked.choice import can_stack, fused_pass
from grokadd.tasks.splits import Grouped, counts_by_group, stacked
from grokadd.tasks.task import (
    GAP,
    Count,
    Marks,
    Problems,
    Sequences,
    Task,
    Tokens,
    count,
    join,
    sorting_order,
)

if TYPE_CHECKING:
    from grokadd.models.stacked.fused import FusedStack

_PIECE, _CARD_PIECE = 8192, 32_768  # problems whose logits are held at once


class Scores(TypedDict):
    """The `test` of `result.json`. The task's extra scores are further keys."""

    accuracy: float
    correct: int
    total: int
    mse: float | None  # over the replies that are numbers
    no_number: int
    cells: dict[str, Count]
    unmirrored: NotRequired[Count]  # on pairs whose mirror (b, a) was not trained
    beyond: NotRequired[dict[str, Count]]  # on `Task.beyond`, if the task has such problems


class Scored(NamedTuple):
    scores: Scores
    wrong: list[tuple[int | None, ...]]  # each wrong answer's operands, true answer and reply


def _pieces(size: int) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, size, _PIECE))


def _logits(engine: Engine, sequences: Sequences) -> Tensor:
    """On the model's device: only what is computed from them is copied to the host."""
    if isinstance(engine, TorchEngine):
        return engine.device_logits(sequences)
    return torch.from_numpy(engine.logits(sequences))


def _likeliest(engine: Engine, sequences: Sequences) -> NDArray[np.int64]:
    logits = _logits(engine, sequences)
    if logits.is_cpu:
        return logits.numpy().argmax(axis=1)  # several times faster than torch's
    return logits.argmax(dim=1).cpu().numpy()


def mark_sequences(engine: Engine, sequences: Sequences) -> Marks:
    """Whether the model writes each sequence's own reply."""
    correct = np.empty(len(sequences), bool)
    for piece in _pieces(len(sequences)):
        part = sequences[piece]
        guesses = part.tokens[:, 1:].copy()
        guesses[part.scored_mask()] = _likeliest(engine, part)
        correct[piece] = (guesses == part.tokens[:, 1:]).all(axis=1)
    return correct


def mark(engine: Engine, task: Task, problems: Problems) -> Marks:
    """Whether each problem is answered correctly."""
    return Exam(engine, task.encode(problems)).marks()


class Exam:
    """Sequences to score a model on, perhaps again and again as it trains."""

    def __init__(self, engine: Engine, sequences: Sequences) -> None:
        order = sorting_order(sequences.tokens)  # a CPU takes a prefix of neighbours only once
        self._engine, self._sorted, self._places = engine, sequences[order], np.argsort(order)

    def marks(self) -> Marks:
        return mark_sequences(self._engine, self._sorted)[self._places]

    def mean_loss(self) -> float:
        """Cross-entropy for each scored token, without dropout."""
        sequences, sums = self._sorted, []
        for piece in _pieces(len(sequences)):
            logits = _logits(self._engine, sequences[piece])
            targets = torch.from_numpy(sequences[piece].targets()).to(logits.device).long()
            sums.append(functional.cross_entropy(logits, targets, reduction="none").double().sum())
        return torch.stack(sums).sum().item() / int(sequences.scored_mask().sum())


class CardExam:
    """An `Exam` that stays on the GPU, and is taken by its kernels."""

    def __init__(self, model: Model, fused: "FusedStack", sequences: Sequences) -> None:
        (pairs,) = TorchEngine(model).batches([sequences])
        self._pieces = pairs.int().split(_CARD_PIECE, dim=1)
        self._parameters = [model.get_parameter(name) for name in FlatLayout(model).shapes]
        self._fused, self._scored = fused, int(sequences.scored_mask().sum())

    def _logits_and_targets(self) -> Iterator[tuple[Tensor, Tensor]]:
        weights = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        for inputs, targets in self._pieces:
            yield self._fused.logits(weights[None], inputs[None])[0], targets.long()

    def marks(self) -> Marks:
        correct = [
            ((logits.argmax(dim=1).view_as(targets) == targets) | (targets == UNSCORED)).all(dim=1)
            for logits, targets in self._logits_and_targets()
        ]
        return torch.cat(correct).cpu().numpy()

    def mean_loss(self) -> float:
        losses = [
            functional.cross_entropy(logits, targets.flatten(), reduction="none")
            for logits, targets in self._logits_and_targets()
        ]
        return torch.cat(losses).sum(dtype=torch.float64).item() / self._scored


def exams(engine: Engine, named: Mapping[str, Sequences]) -> dict[str, Exam | CardExam]:
    """The quickest that take this model. On a GPU they share one pass, which is tried once."""
    model, longest = engine.model, max(each.tokens.shape[1] for each in named.values())
    fused = fused_pass(model, (1, 1, longest - 1), training=False) if can_stack(model) else None
    return {
        name: CardExam(model, fused, each) if fused else Exam(engine, each)
        for name, each in named.items()
    }


def _greedy_replies(engine: Engine, task: Task, problems: Problems) -> Tokens:
    """(problems, longest reply), with `GAP` after a reply's end."""
    room = np.full((len(problems), task.longest_reply), task.pad_token)
    blank = join(task.prompts(problems), room, task.pad_token)
    tokens, replies = blank.tokens, np.full(room.shape, GAP, np.int32)
    writing = np.arange(len(problems))
    for written in range(task.longest_reply):
        writing = writing[blank.first[writing] + written < task.max_length]
        if not len(writing):
            break
        last = blank.first[writing] + written
        chosen = _likeliest(engine, Sequences(tokens[writing], last, last + 1))
        tokens[writing, last + 1] = replies[writing, written] = chosen
        writing = writing[chosen != task.end_token]
    return replies


def decode(engine: Engine, task: Task, problems: Problems) -> list[int | None]:
    """Greedy answers; None where the reply is no number or does not end."""

    @cache  # many problems get the same reply
    def number_of(reply: tuple[int, ...]) -> int | None:
        if task.end_token is None:
            return task.decode(reply)
        if task.end_token not in reply:
            return None
        return task.decode(reply[: reply.index(task.end_token)])

    return [
        number_of(tuple(reply))
        for piece in _pieces(len(problems))
        for reply in _greedy_replies(engine, task, problems[piece]).tolist()
    ]


def score(
    engine: Engine,
    task: Task,
    grouped: Grouped,
    trained: Problems,
    unmirrored: Marks | None = None,
) -> Scored:
    """Accuracy overall and by group, the mean squared error, and the task's own scores.

    `unmirrored` picks the problems, in the order of `stacked`, whose mirror was not trained.
    """
    problems = stacked(grouped)
    correct = mark(engine, task, problems)
    wrong = problems[~correct]
    wrong = wrong[sorting_order(wrong)]
    replies, truths = decode(engine, task, wrong), task.answers(wrong).tolist()
    errors = [(a - b) ** 2 for a, b in zip(replies, truths, strict=True) if a is not None]
    numbers = int(correct.sum()) + len(errors)
    scores = {
        "accuracy": float(correct.mean()),
        **count(correct),
        "mse": sum(errors) / numbers if numbers else None,
        "no_number": len(problems) - numbers,
        "cells": counts_by_group(grouped, correct),
        **({} if unmirrored is None else {"unmirrored": count(correct[unmirrored])}),
        **task.extra_scores(problems, correct, trained),
    }
    return Scored(cast(Scores, scores), list(zip(*wrong.T.tolist(), truths, replies, strict=True)))
