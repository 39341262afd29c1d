"""Training and scoring at (64, 4), beside torch's stock layers."""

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
from grokadd.analysis.scoring import mark, score
from grokadd.config.plan import resolve
from grokadd.config.recipes import FAST
from grokadd.models.engines import open_engine
from grokadd.models.transformer import Transformer, build_model
from grokadd.tasks.splits import stacked
from grokadd.tasks.task import Problems
from grokadd.tasks.tokens import PAD
from grokadd.training.ranks import Ranks
from grokadd.training.sampling import Sampler, make_sampler
from grokadd.training.trainer import Trainer
from smoothrate._runkit.threads import limit_threads

GOAL = 0.999
PEER_ARCHITECTURE, PEER_RATE = "prenorm", 0.01  # see docs/benchmarks.md for the search
_PEER_BATCH, _PEER_BUDGETS = 256, (3, 4, 6, 8, 10)  # the budgets are multiples of our time
_STEP_BATCH = 512
_PLAN = resolve({})
_TASK = _PLAN.task


@cache
def problems_of(split: str) -> Problems:
    return stacked(_PLAN.problems(split))


def _new_model(architecture: str) -> Transformer:
    return build_model(replace(_PLAN.model_config, architecture=architecture))


@contextmanager
def open_trainer(setup: Setup, **settings: object) -> Iterator[Trainer]:
    plan = resolve(settings)
    model = build_model(plan.model_config, plan.weights_seed).to(setup.device)
    with open_engine(model, setup.threads) as engine:
        yield Trainer(plan, engine, Ranks(torch.device(setup.device)))


def _tokens(problems: Problems, device: str, length: int = 0) -> Tensor:
    rows = _TASK.encode(problems).tokens
    rows = np.pad(rows, ((0, 0), (0, max(0, length - rows.shape[1]))), constant_values=PAD)
    return torch.from_numpy(rows).long().to(device)


def stock_step(
    model: StockTransformer, adam: torch.optim.AdamW, tokens: Tensor, answer_only: bool
) -> None:
    adam.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        (model.train().summed_loss(tokens, answer_only) / len(tokens)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    adam.step()


def step(setup: Setup) -> Iterator[list[str]]:
    problems = np.random.default_rng(0).choice(problems_of("train"), _STEP_BATCH)
    exact = _new_model("paper").to(setup.device)  # masks differ, so compare without any
    expected = (
        StockTransformer(exact)
        .summed_loss(_tokens(problems, "cpu", _TASK.max_length), False)
        .item()
    )
    with open_engine(exact, setup.threads) as engine:
        (batch,) = engine.batches([_TASK.encode(problems).scoring(answer_only=False)])
        found = engine.summed_loss(batch, 0).item()
    require_agreement("loss", abs(found / expected - 1), 1e-5 if setup.device == "cpu" else 1e-2)

    def stock(model: Transformer, length: int) -> Callable[[], None]:
        peer = StockTransformer(model).to(setup.device)
        adam = torch.optim.AdamW(peer.parameters(), 1e-4, fused=True)
        tokens = _tokens(problems, setup.device, length)

        def work() -> None:
            torch.set_num_threads(setup.threads)  # our engine holds the caller's at 1
            stock_step(peer, adam, tokens, answer_only=False)
            torch.set_num_threads(1)

        return work

    with open_trainer(setup, recipe="paper", batch=_STEP_BATCH) as trainer:
        contestants: list[Callable[[], object]] = [
            partial(trainer.train_block, 1),
            *(stock(cast(Transformer, trainer.model), n) for n in (_TASK.max_length, 0)),
        ]
        ours, *peers = race(3 * setup.rounds, *contestants, at_least=0.8)
    for peer, padding, target in zip(peers, ("20", "the longest"), (4, 2), strict=True):
        name = f"addition step, paper recipe, batch {_STEP_BATCH}"
        yield row(name, f"stock layers, padded to {padding}", ours, peer, target)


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
    recipe = replace(FAST.without_cells(), batch=_PEER_BATCH, cell_weights=weights)
    return make_sampler(resolve({}, recipe), _TASK.groups, 0)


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
        for weights in (FAST.cell_weights, FAST.late_cell_weights)
    )
    seconds, checks = 0.0, 0
    for count in itertools.count():
        start = clock()
        adam.param_groups[0]["lr"] = rate * min((count + 1) / 200, (1 - seconds / budget) / 0.6, 1)
        sampler = late if seconds > (1 - FAST.late_share) * budget else early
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
        require_agreement("scoring", (mark(engine, _TASK, part) != right).sum(), 0)
    yield row("scoring 100,000 problems", "token by token", mine, peer, 5, len(test) / len(part))
