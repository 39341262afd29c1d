"""What a run will cost, for `--dry-run`: a little of each stage is timed, and scaled up."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from grokadd.models.engines import open_engine
from grokadd.models.scoring import mark
from grokadd.runs.folder import read_checkpoint
from grokadd.runs.plan import RunPlan
from grokadd.runs.start import new_model
from grokadd.runs.trainer import BLOCK, Trainer
from grokadd.tasks.splits import only, stacked
from grokadd.tasks.task import Problems, sorting_order
from grokadd.training.ranks import Ranks
from smoothrate._runkit.folder import Stopwatch

REPORT_SECONDS = 4.0  # loading matplotlib and drawing the figures, whatever the model
_LIBRARIES = 600 * 2**20  # bytes that torch, numba and the problems take
_SAVED_BYTES_A_SECOND = 1e8
_TIMED_PROBLEMS = 512
_DECODING_PASSES = 3  # one for each token of a usual reply
_WRONG_ANSWER_SECONDS = 2e-5  # to read its reply as a number, and to list it
_PROCESS_SECONDS = 1.5  # for Python to start, and to unload torch at the end


@dataclass(frozen=True)
class Cost:
    set_up: float  # seconds that a process spends once, as on loading the kernels
    seconds: float  # training, evaluations, the final test and the report
    memory: float  # bytes


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _step_seconds(trainer: Trainer, budget: float) -> float:
    clock, steps = Stopwatch(), 0
    while clock.seconds < budget and steps < trainer.plan.steps:
        trainer.progress.step = 0
        trainer.train_block(limit=min(BLOCK, steps + 1)).item()
        steps += trainer.progress.step
    return clock.seconds / steps


def _sample(problems: Problems) -> Problems:
    """Neighbours, so that they share as many prefixes as they will in the whole."""
    middle = max(0, len(problems) - _TIMED_PROBLEMS) // 2
    return problems[sorting_order(problems)[middle : middle + _TIMED_PROBLEMS]]


def _likely_to_learn(plan: RunPlan) -> bool:
    """A guess. Wrong test answers must be decoded, which takes several passes each."""
    settings = plan.settings
    trained_widely = plan.task.groups[-1] in settings.cells and settings.train_fraction > 0.05
    large = settings.width * settings.layers >= 128 and plan.steps * plan.training.batch >= 200_000
    return trained_widely and large and settings.operation != "mul"


def _scoring_seconds(trainer: Trainer, evaluations: int) -> float:
    plan, engine = trainer.plan, trainer.engine

    def marking(problems: Problems) -> float:
        sample = _sample(problems)
        return _seconds(partial(mark, engine, plan.task, sample)) * len(problems) / len(sample)

    by_split = trainer.evaluator.probes
    probes = stacked(by_split["test"])
    every = len(probes) // _TIMED_PROBLEMS + 1
    probed = sum(len(rows) for split in by_split.values() for rows in split.values())
    mark(engine, plan.task, probes[::every])  # grows the scratch memory
    evaluation = marking(probes[::every]) * probed / len(probes[::every])
    if plan.check_every:
        validation = marking(stacked(only(trainer.splits["validation"], plan.settings.cells)))
        evaluation += validation * max(1, plan.training.eval_every / plan.check_every)
    test = stacked(trainer.splits["test"])
    final = marking(test)
    if not _likely_to_learn(plan):
        final += _DECODING_PASSES * final + _WRONG_ANSWER_SECONDS * len(test)
    return evaluations * evaluation + final


def estimate_cost(
    plan: RunPlan, folder: Path, device: str, threads: int, budget: float = 2.0, inherited: int = 0
) -> Cost:
    """What is left to do in `folder`. Steps are timed for about `budget` seconds.

    A run that has not begun will take `inherited` steps over from a shorter one.
    """
    from numba.core.event import install_timer

    checkpoint = read_checkpoint(folder, plan)
    steps = plan.steps - (checkpoint.progress.step if checkpoint else inherited)
    evaluations = -(-steps // plan.training.eval_every)
    clock, compiling = Stopwatch(), list[float]()
    model = new_model(plan).to(device)
    with open_engine(model, threads) as engine:
        with install_timer("numba:compile", compiling.append):
            trainer = Trainer(plan, engine, Ranks(torch.device(device)))
            trainer.train_block(limit=1).item()
        set_up = clock.seconds - (sum(compiling) if _kernels_are_cached() else 0.0)
        seconds = steps * _step_seconds(trainer, budget) + _scoring_seconds(trainer, evaluations)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    seconds += evaluations * 12 * parameters / _SAVED_BYTES_A_SECOND + REPORT_SECONDS
    batch, settings = plan.training.batch, plan.settings
    at_once = batch if device == "cuda" else min(batch, 128 * threads)
    gradients = threads if plan.model.has_one_query else batch / 128  # held at once
    floats = parameters * (6 + gradients) + at_once * 10 * 60 * settings.width * settings.layers
    return Cost(_PROCESS_SECONDS + set_up, seconds, _LIBRARIES + 4 * floats)


def _kernels_are_cached() -> bool:
    """If so, what the dry run has just compiled will not be compiled again."""
    from grokadd.models.fused import kernels

    return kernels.norm.stats.cache_path is not None  # type: ignore[attr-defined]
