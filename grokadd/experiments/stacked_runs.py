"""Train several runs as one stack. Each keeps an ordinary folder, which also resumes alone."""

import gc
import logging
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from grokadd.config.plan import RunPlan, checked_plan
from grokadd.experiments import single_run
from grokadd.models.engines import TorchEngine
from grokadd.storage.files import read_checkpoint
from grokadd.storage.new_models import begin, new_model
from grokadd.storage.origin import with_origin
from grokadd.training.graphs import capture_cuda_graph
from grokadd.training.lockstep import Lockstep
from grokadd.training.ranks import Ranks
from grokadd.training.stack import MOST_SEQUENCES
from grokadd.training.trainer import BLOCK, Trainer
from smoothrate._runkit.folder import CONFIG, RESULT, Stopwatch, claim
from smoothrate._runkit.presentation import progress_bar
from smoothrate._runkit.signals import DeferredSignals
from smoothrate._runkit.storage import write_json
from smoothrate._runkit.threads import thread_budget

_log = logging.getLogger(__name__)
LARGEST_STACK = 32

Runs = dict[Path, RunPlan]  # by folder


def stacks_of(runs: Runs, cards: int = 1) -> list[Runs]:
    """Group the runs that can train together, in stacks small enough to give each card one."""
    groups: dict[object, list[Path]] = defaultdict(list)
    for folder, plan in runs.items():
        alone = bool(plan.user.records) or plan.model_config.bare
        shared = replace(plan.recipe, lr=1.0, steps=None)
        groups[folder if alone else (plan.model_config, shared)].append(folder)
    stacks = []
    for folders in groups.values():
        fitting = MOST_SEQUENCES // runs[folders[0]].recipe.batch
        size = max(1, min(LARGEST_STACK, fitting, -(-len(runs) // cards)))
        for start in range(0, len(folders), size):
            stacks.append({folder: runs[folder] for folder in folders[start : start + size]})
    return stacks


def train_stack(runs: Runs, device: str, graphs: bool = True, progress: bool = False) -> None:
    """Train whatever one of `stacks_of` lacks. One too large for the GPU is cut in two."""
    try:
        return _train_together(runs, device, graphs, progress)
    except torch.OutOfMemoryError:
        if len(runs) == 1:
            raise
    gc.collect()  # outside the handler, whose traceback holds the stack's tensors
    _log.warning("note: %d runs do not fit the GPU at once; training half at a time", len(runs))
    items, half = list(runs.items()), len(runs) // 2
    for part in (items[:half], items[half:]):
        train_stack(dict(part), device, graphs, progress)


def _open_trainer(folder: Path, plan: RunPlan, device: str) -> Trainer:
    if not (folder / CONFIG).exists():
        write_json(folder / CONFIG, plan.to_config())
    model = new_model(plan).to(device)
    checkpoint = read_checkpoint(folder, plan)
    plan = with_origin(folder, plan) if checkpoint else begin(folder, plan, model)
    trainer = Trainer(plan, TorchEngine(model), Ranks(torch.device(device)))
    if checkpoint:
        trainer.restore(checkpoint)
    else:
        single_run.keep_if_due(trainer, folder)
    return trainer


def _train_together(runs: Runs, device: str, graphs: bool, progress: bool) -> None:
    with ExitStack() as locks:
        folders: dict[Trainer, Path] = {}
        for folder, plan in runs.items():
            locks.enter_context(claim(folder))
            checked_plan(folder, plan)
            if not (folder / RESULT).exists():
                folders[_open_trainer(folder, plan, device)] = folder
        if folders:
            capture = capture_cuda_graph if graphs and device == "cuda" else None
            _train(folders, Lockstep(list(folders), capture), progress)
        for trainer, folder in folders.items():
            clock = Stopwatch(trainer.progress.seconds)
            single_run.write_results(trainer, folder, clock, thread_budget())


def _steps_until_kept(trainer: Trainer) -> int:
    every = trainer.plan.settings.keep_every or BLOCK
    return every - trainer.progress.step % every


def _train(folders: dict[Trainer, Path], lockstep: Lockstep, shown: bool) -> None:
    def done() -> int:
        return sum(trainer.progress.step for trainer in folders)

    clocks = {trainer: Stopwatch(trainer.progress.seconds) for trainer in folders}
    total, saved_at = sum(trainer.plan.steps for trainer in folders), time.monotonic()
    with progress_bar("training", total, done(), shown) as bar, DeferredSignals() as signals:
        while active := [trainer for trainer in folders if trainer.progress.ending is None]:
            losses = lockstep.train_block(active, min(map(_steps_until_kept, active)))
            stopping = signals.received is not None
            saving = stopping or time.monotonic() - saved_at > single_run.SAVE_SECONDS
            for trainer, loss in zip(active, losses, strict=True):
                trainer.record_loss(loss)
                if evaluated := trainer.evaluation_due:
                    trainer.evaluate()
                single_run.keep_if_due(trainer, folders[trainer])
                if evaluated or saving or trainer.progress.ending:
                    trainer.progress.seconds = clocks[trainer].seconds
                    single_run.save_progress(trainer, folders[trainer])
            saved_at = time.monotonic() if saving else saved_at
            bar.update(done() - bar.n)
            if stopping:
                break
    if any(trainer.progress.ending is None for trainer in folders):  # the signal's handler returned
        raise KeyboardInterrupt
