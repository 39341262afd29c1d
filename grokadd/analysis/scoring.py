"""Score a model.

An answer is correct if greedy decoding gives exactly its tokens and then EOS. That holds exactly
when every true token is the likeliest one given the true tokens before it, so one pass decides
it, and only the wrong answers need decoding.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from grokadd.analysis.carries import carry_counts
from grokadd.models.engines import Engine
from grokadd.tasks.names import CELLS
from grokadd.tasks.problems import (
    OPERANDS,
    Ids,
    Task,
    Tokens,
    answers,
    cell_index,
    encode_prompts,
    operands,
    scored_span,
    span_mask,
)
from grokadd.tasks.tokens import EOS, PAD, decode_number

Marks = NDArray[np.bool_]

_LONGEST_REPLY = 7  # tokens with EOS; no true answer has more than 6
_PIECE = 8192  # problems whose logits are held at once


def mark_sequences(engine: Engine, sequences: Tokens) -> Marks:
    """Whether the model writes each sequence's own answer."""
    marks = []
    for tokens in np.split(sequences, range(_PIECE, len(sequences), _PIECE)):
        first, stop = scored_span(tokens, answer_only=True)
        scored = span_mask(first, stop, tokens.shape[1] - 1)
        guesses = tokens[:, 1:].copy()
        guesses[scored] = engine.logits(tokens, first, stop).argmax(axis=1)
        marks.append((guesses == tokens[:, 1:]).all(axis=1))
    return np.concatenate(marks)


def mark(engine: Engine, task: Task, ids: Ids) -> Marks:
    """Whether each problem is answered correctly."""
    order = np.argsort(ids)  # neighbours then share a prefix
    correct = np.empty(len(ids), bool)
    correct[order] = mark_sequences(engine, task.sequences()[ids[order]])
    return correct


def mean_loss(engine: Engine, task: Task, ids: Ids, answer_only: bool) -> float:
    """Cross-entropy for each scored token, without dropout."""
    from scipy.special import log_softmax

    losses = []
    for piece in np.split(np.sort(ids), range(_PIECE, len(ids), _PIECE)):
        tokens = task.sequences()[piece]
        first, stop = scored_span(tokens, answer_only)
        targets = tokens[:, 1:][span_mask(first, stop, tokens.shape[1] - 1)]
        scores = log_softmax(engine.logits(tokens, first, stop), axis=1)
        losses.append(-scores[np.arange(len(targets)), targets])
    return float(np.concatenate(losses).mean(dtype=np.float64))


def decode(engine: Engine, task: Task, pairs: Ids) -> list[int | None]:
    """Greedy answers to (a, b) pairs; None where the reply is no number or does not end."""
    replies: list[int | None] = [None] * len(pairs)
    for offset in range(0, len(pairs), _PIECE):
        prompts = encode_prompts(pairs[offset : offset + _PIECE], task.direction)
        tokens = np.pad(prompts, ((0, 0), (0, _LONGEST_REPLY)), constant_values=PAD)
        starts = (prompts != PAD).sum(axis=1)
        rows = np.arange(len(tokens))
        for written in range(_LONGEST_REPLY):
            stop = starts[rows] + written
            tokens[rows, stop] = chosen = engine.logits(tokens[rows], stop - 1, stop).argmax(axis=1)
            for row in rows[chosen == EOS]:
                reply = tokens[row, starts[row] : starts[row] + written].tolist()
                replies[offset + row] = decode_number(reply, signed=task.operation == "sub")
            if not len(rows := rows[chosen != EOS]):
                break
    return replies


def cell_counts(ids: Ids, correct: Marks) -> dict[str, dict[str, int]]:
    cells = cell_index(ids)
    return {
        name: {"correct": int(correct[cells == cell].sum()), "total": int((cells == cell).sum())}
        for cell, name in enumerate(CELLS)
        if (cells == cell).any()
    }


def score(engine: Engine, task: Task, ids: Ids, trained: Ids) -> dict[str, Any]:
    """Accuracy overall, by cell, by carries, and where the mirror (b, a) is not in `trained`; MSE.

    Under "wrong" are the rows (a, b, the true answer, the reply).
    """
    correct = mark(engine, task, ids)
    wrong = np.sort(ids[~correct])
    replies = decode(engine, task, operands(wrong))
    truths = answers(wrong, task.operation).tolist()
    errors = [(a - b) ** 2 for a, b in zip(replies, truths, strict=True) if a is not None]
    numbers = int(correct.sum()) + len(errors)
    unmirrored = ~np.isin(ids % OPERANDS * OPERANDS + ids // OPERANDS, trained)
    return {
        "accuracy": float(correct.mean()),
        "correct": int(correct.sum()),
        "total": len(ids),
        "mse": sum(errors) / numbers if numbers else None,
        "no_number": len(ids) - numbers,
        "cells": cell_counts(ids, correct),
        "unmirrored": {"correct": int(correct[unmirrored].sum()), "total": int(unmirrored.sum())},
        "carries": carry_counts(ids, correct, task.operation),
        "wrong": list(zip(*operands(wrong).T.tolist(), truths, replies, strict=True)),
    }
