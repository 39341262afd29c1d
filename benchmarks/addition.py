"""Time to accuracy and scoring at (64, 4), beside torch's stock layers."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from benchmarks.stock import StockTransformer, decode_token_by_token
from benchmarks.timing import (
    Setup,
    Timing,
    clock,
    race,
    require_agreement,
    row,
    seconds_of,
    show_seconds,
    watch_memory,
)
from grokadd.models.engines import open_engine
from grokadd.models.scoring import mark, score
from grokadd.models.transformer import Transformer, build_model
from grokadd.runs.plan import resolve
from grokadd.runs.recipes import FAST, WITHOUT_CELLS
from grokadd.runs.trainer import Trainer
from grokadd.tasks.splits import stacked
from grokadd.tasks.task import Problems
from grokadd.tasks.tokens import PAD
from grokadd.training.ranks import Ranks
from grokadd.training.sampling import Sampler, make_sampler
from smoothrate._runkit.threads import limit_threads

GOAL = 0.999
PEER_ARCHITECTURE, PEER_RATE = "prenorm", 0.01  # see docs/benchmarks.md for the search
_PEER_BATCH, _PEER_BUDGETS = 256, (3, 4, 6, 8, 10)  # the budgets are multiples of our time
_PLAN = resolve({})
_TASK = _PLAN.task


@cache
def problems_of(split: str) -> Problems:
    return stacked(_PLAN.problems(split))


def _new_model(architecture: str) -> Transformer:
    return build_model(replace(_PLAN.model, architecture=architecture))


@contextmanager
def open_trainer(setup: Setup, **settings: object) -> Iterator[Trainer]:
    plan = resolve(settings)
    model = build_model(plan.model, plan.weights_seed).to(setup.device)
    with open_engine(model, setup.threads) as engine:
        yield Trainer(plan, engine, Ranks(torch.device(setup.device)))


def _tokens(problems: Problems, device: str) -> Tensor:
    return torch.from_numpy(_TASK.encode(problems).tokens).long().to(device)


def stock_step(
    model: StockTransformer, adam: torch.optim.AdamW, tokens: Tensor, answer_only: bool
) -> Tensor:
    """Returns the loss for each token that is not padding."""
    adam.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        loss = model.train().summed_loss(tokens, answer_only)
    (loss / len(tokens)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    adam.step()
    return loss.detach() / (tokens[:, 1:] != PAD).sum()


def _passes(marks_of: Callable[[Problems], np.ndarray]) -> tuple[bool, float]:
    """Whether all of validation reaches the goal, after a glance at a part; and the accuracy."""
    validation = problems_of("validation")
    accuracy = marks_of(validation[::50]).mean()
    if accuracy > 0.99:
        accuracy = marks_of(validation).mean()
    return accuracy >= GOAL, float(accuracy)


@cache
def _train_ours(setup: Setup, seed: int) -> tuple[float, bool, float, Transformer]:
    """Training seconds until validation passes, whether it did, test accuracy, and the model."""
    seconds, passed = 0.0, False
    with open_trainer(setup, seed=seed) as trainer:
        while not passed and trainer.progress.step < trainer.plan.steps:
            seconds += seconds_of(trainer.train_block)
            if trainer.evaluation_due:
                passed, _ = _passes(partial(mark, trainer.engine, _TASK))
        accuracy = mark(trainer.engine, _TASK, problems_of("test")).mean()
    return seconds, passed, float(accuracy), cast(Transformer, trainer.model)


def _peer_sampler(weights: tuple[float, ...] | None) -> Sampler:
    plan = resolve({"batch": _PEER_BATCH}, FAST | WITHOUT_CELLS | {"cell_weights": weights})
    return make_sampler(_TASK, plan.data, plan.training, 0)


def train_stock(
    setup: Setup, budget: float, weighted: bool, rate: float, architecture: str = PEER_ARCHITECTURE
) -> tuple[float | None, float]:
    """Seconds to the goal or None, and the last validation accuracy.

    The peer gets our recipe's head starts: no dropout, loss on the answer, short padding, and a
    rate that warms up and falls to zero at the end of its time. If `weighted`, it gets our cell
    weights too, with the late ones for the same share of its time.
    """
    ours = _new_model(architecture).to(setup.device)
    model = StockTransformer(ours).to(setup.device)
    adam = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    early, late = (
        _peer_sampler(weights if weighted else None)
        for weights in (FAST["cell_weights"], FAST["late_cell_weights"])
    )
    seconds, checks = 0.0, 0
    for count in itertools.count():
        start = clock()
        adam.param_groups[0]["lr"] = rate * min((count + 1) / 200, (1 - seconds / budget) / 0.6, 1)
        sampler = late if seconds > (1 - FAST["late_share"]) * budget else early
        stock_step(model, adam, _tokens(sampler.batch(count), setup.device), answer_only=True)
        if (seconds := seconds + clock() - start) > budget * (checks + 1) / 20:
            checks += 1
            for mine, theirs in zip(ours.parameters(), model.counterparts(ours), strict=True):
                mine.data.copy_(theirs.data)
            with open_engine(ours, setup.threads) as engine:
                passed, accuracy = _passes(partial(mark, engine, _TASK))
            if passed or seconds >= budget:
                break
    return seconds if passed else None, accuracy


def time_to_accuracy(setup: Setup) -> Iterator[list[str]]:
    """Ours over five seeds; each peer with one. Evaluations are off the clock for both."""
    ours = Timing()
    with watch_memory(ours, pause=0.25):
        runs = [_train_ours(setup, seed) for seed in range(5)]
    ours.seconds = [seconds for seconds, *_ in runs]
    passes, tests = sum(run[1] for run in runs), ", ".join(f"{run[2]:.3%}" for run in runs)
    work = f"time to 99.9%, {passes} seeds of {len(runs)} (test: {tests})"
    for weighted, budgets in ((False, (10,)), (True, _PEER_BUDGETS)):
        peer = Timing()
        for multiple in budgets:
            with watch_memory(peer, pause=0.25), limit_threads(setup.threads):
                seconds, accuracy = train_stock(setup, multiple * ours.median, weighted, PEER_RATE)
            if seconds is not None:
                break
        peer.seconds = [seconds or multiple * ours.median] * len(runs)
        beside = "stock layers, AdamW" + (", our cell weights" if weighted else "")
        cells = row(work, beside, ours, peer, 10)
        if seconds is None:
            cells[3:6] = [f"{accuracy:.1%} at {show_seconds(peer.median)}", "over 10×", "10×, met"]
        if passes < len(runs):
            cells[5] = "10×, MISSED"
        yield cells


def scoring(setup: Setup) -> Iterator[list[str]]:
    model, test = _train_ours(setup, 0)[3], problems_of("test")
    part = test[:: 5 if setup.device == "cpu" else 1]
    stock = StockTransformer(model).to(setup.device)

    def ours() -> object:
        with open_engine(model, setup.threads) as engine:
            return score(engine, _TASK, _PLAN.problems("test"), problems_of("train"))

    mine, peer = race(setup.rounds, ours, partial(decode_token_by_token, stock, _TASK, part))
    sequences = _TASK.encode(part)
    spans = zip(sequences.tokens, sequences.first, sequences.stop, strict=True)
    right = [
        reply == t[a + 1 : b + 1].tolist()
        for reply, (t, a, b) in zip(peer.output, spans, strict=True)
    ]
    with open_engine(model, setup.threads) as engine:
        # Rounding may break a near tie between two tokens either way.
        require_agreement("scoring", (mark(engine, _TASK, part) != right).mean(), 1e-4)
    yield row("scoring 100,000 problems", "token by token", mine, peer, 5, len(test) / len(part))
