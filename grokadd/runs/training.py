"""The training loop: start or resume runs in their folders, keep them safe, and write results.

It takes one run, on any number of ranks, or several as a stack. Either way each run has an
ordinary folder, which also resumes alone.
"""

import gc
import json
import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch

from grokadd.geometry.fit import task_helix
from grokadd.models.engines import Engine, TorchEngine, open_engine, pinned_kernels, precision_of
from grokadd.models.scoring import score
from grokadd.runs.folder import (
    EMBEDDINGS,
    MODEL,
    WRONG,
    Checkpoint,
    Evaluation,
    RunResult,
    extend_history,
    keep_weights,
    latest_checkpoint,
    restore_damaged,
    save_checkpoint,
    save_tensors,
    write_history,
)
from grokadd.runs.plan import RunPlan, Runs, checked_plan, plan_for
from grokadd.runs.recipes import Settings
from grokadd.runs.report import write_report
from grokadd.runs.run import Run, read_run
from grokadd.runs.start import check_start, list_own_task, new_model, open_run
from grokadd.runs.tensorboard_log import check_tensorboard, tensorboard_log
from grokadd.runs.trainer import LONGEST_BLOCK, Lockstep, Trainer
from grokadd.runs.user_code import Factory, split_request
from grokadd.tasks.splits import stacked
from grokadd.tasks.task import Task
from grokadd.training.ranks import Ranks, join_ranks
from grokadd.training.stack import MOST_SEQUENCES, capture_cuda_graph
from smoothrate._runkit.checks import InputError, check_flag, check_integer
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.folder import CONFIG, RESULT, Stopwatch, as_path, claim, environment
from smoothrate._runkit.presentation import progress_bar, write_csv
from smoothrate._runkit.settings import documented
from smoothrate._runkit.signals import DeferredSignals
from smoothrate._runkit.storage import to_json, write_json
from smoothrate._runkit.threads import thread_budget

_log = logging.getLogger(__name__)
SAVE_SECONDS = 60
MAX_THREADS, LARGEST_STACK = 1024, 32

Callback = Callable[[Evaluation], object]
Advance = Callable[[Sequence[Trainer], int], torch.Tensor]  # to each one's summed mean losses


@documented(Settings)
def train(
    out: str | PathLike[str] = "runs/addition",
    *,
    task: Task | None = None,
    model: Factory | None = None,
    optimizer: str | Callable[..., Any] | None = None,
    schedule: Callable[[int, int], float] | None = None,
    loss: Callable[..., Any] | None = None,
    gradient_filter: Callable[[], Any] | None = None,
    metrics: Mapping[str, Callable[..., Any]] | None = None,
    on_eval: Callback | None = None,
    config: str | PathLike[str] | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = True,
    tensorboard: bool = False,
    graphs: bool = True,
    **settings: Any,
) -> Run:
    """Train a model and write its report, as `grokadd run` does.

    Arguments:
        out: The run folder. An interrupted run in it is resumed, and a finished one is reused.
        task: Your own `Task`, in place of the one that the settings describe.
        model: Your own factory: it takes the task, and returns a new torch module from tokens
            (batch, length) to logits (batch, length, vocabulary). AdamW is then the default,
            unless it is a subclass of `Transformer`.
        optimizer: "muon", "adamw", or a function from parameter groups, which carry `lr` and
            `weight_decay`, to a torch optimiser. By default the recipe's.
        schedule: `f(step, steps)`, a factor on the learning rate in place of the recipe's warm-up
            and cool-down.
        loss: `f(logits, targets)`, from the scored positions to their mean loss.
        gradient_filter: Called once. Its result is called as `f(model, step)` before each update
            and its clipping, and may change the gradients.
        metrics: Functions from the model to a number, by name. Each becomes a key of the history.
        on_eval: Called with each new row of the history, once that row is saved.
        config: Another run's `config.json` to repeat. Settings given here override it.
        device: "auto", "cpu" or "cuda".
        threads: CPU threads; by default all cores.
        progress: Whether to show a progress bar.
        tensorboard: Whether to log each evaluation for TensorBoard too, in the run folder.
        graphs: Whether a GPU replays each step as a CUDA graph.

    Returns:
        The finished `Run`.
    """
    if on_eval is not None and not callable(on_eval):
        raise InputError(f"on_eval is {on_eval!r}; give a function of one row")
    folder, source = as_path("out", out), None if config is None else as_path("config", config)
    parts = {"schedule": schedule, "loss": loss, "gradient_filter": gradient_filter}
    settings |= {"task": task, "model": model, "optimizer": optimizer, "metrics": metrics}
    request, user = split_request(settings | parts)
    plan = plan_for(folder, request, source, user)
    options = Options(threads, graphs, tensorboard, progress, on_eval)
    train_runs({folder: plan}, device, options)
    return read_run(folder, plan)


@dataclass(frozen=True)
class Options:
    """How runs are trained and watched. None of it is part of their settings."""

    threads: int | None = None
    graphs: bool = True
    tensorboard: bool = False
    progress: bool = False
    on_eval: Callback | None = None
    figures: bool = True  # they take longer than a short run does

    def __post_init__(self) -> None:
        if self.threads is not None:
            check_integer("threads", self.threads, 1, MAX_THREADS)
        check_flag("graphs", self.graphs)
        check_flag("tensorboard", self.tensorboard)
        if self.tensorboard:
            check_tensorboard()


@dataclass
class _Member:
    folder: Path
    trainer: Trainer
    clock: Stopwatch
    listeners: list[Callback]
    saves_each_evaluation: bool
    saved_step: int


def stacks_of(runs: Runs, cards: int = 1) -> list[Runs]:
    """Group the runs that can train together, in stacks small enough to give each card one."""
    groups: dict[object, list[Path]] = defaultdict(list)
    for folder, plan in runs.items():
        training, alone = plan.training, bool(plan.user.records) or not plan.model.is_stackable
        arithmetic = training.precision, training.precise_loss
        shared = plan.model, replace(plan.optimizer, lr=1.0), training.batch, arithmetic
        # Dropout's masks depend on the length that batches are padded to.
        padding = (plan.data, training.label_noise) if plan.model.dropout else None
        groups[folder if alone else (shared, padding)].append(folder)
    stacks = []
    for folders in groups.values():
        fitting = MOST_SEQUENCES // runs[folders[0]].training.batch
        size = max(1, min(LARGEST_STACK, fitting, -(-len(runs) // cards)))
        for start in range(0, len(folders), size):
            stacks.append({folder: runs[folder] for folder in folders[start : start + size]})
    return stacks


def train_runs(runs: Runs, device: str, options: Options) -> bool:
    """Train whatever one run, or one of `stacks_of`, lacks, and write the reports.

    A stack that is too large for the GPU is cut in two. Returns whether this process is the
    leader, who holds the results.
    """
    try:
        return _train_together(runs, device, options)
    except torch.OutOfMemoryError:
        if len(runs) == 1:
            raise
    gc.collect()  # outside the handler, whose traceback holds the stack's tensors
    _log.warning("note: %d runs do not fit the GPU at once; training half at a time", len(runs))
    items, half = list(runs.items()), len(runs) // 2
    for part in (items[:half], items[half:]):
        train_runs(dict(part), device, options)
    return True


def _train_together(runs: Runs, device: str, options: Options) -> bool:
    threads = options.threads or thread_budget()
    with ExitStack() as held:
        ranks = held.enter_context(join_ranks(resolve_device(device)))
        held.enter_context(pinned_kernels(ranks.device))
        members = []
        for folder, plan in runs.items():
            opened = ranks.from_leader(partial(_open, folder, plan, ranks, options, held))
            if opened is None:
                continue
            parts, checkpoint = opened
            plan = replace(plan, **parts)
            model = new_model(plan).to(ranks.device)
            engine: Engine = TorchEngine(model)
            if len(runs) == 1:
                engine = held.enter_context(open_engine(model, threads))
            trainer = Trainer(plan, engine, ranks, options.graphs)
            if checkpoint:
                trainer.restore(checkpoint)
            listeners = [options.on_eval] if options.on_eval and ranks.leads else []
            if options.tensorboard and ranks.leads:
                log = tensorboard_log(folder, trainer.progress.history)
                listeners.insert(0, held.enter_context(log))
            # A GPU reaches the next evaluation in less time than a checkpoint takes.
            each = bool(options.on_eval or options.tensorboard) or ranks.device.type == "cpu"
            clock, step = Stopwatch(trainer.progress.seconds), trainer.progress.step
            members.append(_Member(folder, trainer, clock, listeners, each, step))
        if members:
            advance: Advance = _advance_alone
            if len(runs) > 1:
                capture = options.graphs and ranks.device.type == "cuda"
                trainers = [member.trainer for member in members]
                advance = Lockstep(trainers, capture_cuda_graph if capture else None).train_block
            _loop(members, advance, ranks, options.progress and ranks.leads)
        for member in members:
            ranks.from_leader(partial(_write_results, member, threads, options.figures))
        return ranks.leads


def _open(
    folder: Path, plan: RunPlan, ranks: Ranks, options: Options, held: ExitStack
) -> tuple[dict[str, Any], Checkpoint | None] | None:
    """Lock the folder. Returns what every rank needs of it, or None if the run has finished."""
    checked_plan(folder, plan)  # refuse before anything is written
    if plan.training.batch < ranks.count:
        raise InputError(f"batch is {plan.training.batch}; give one problem a rank or more")
    if not (folder / CONFIG).exists():
        check_start(plan)
    held.enter_context(claim(folder))
    checked_plan(folder, plan)  # another process may have come between
    if not (folder / CONFIG).exists():
        held.enter_context(_undone_if_refused(folder))
    if (folder / RESULT).exists():
        restore_damaged(folder, plan)
        list_own_task(folder, plan)
        _log.warning("note: reusing the finished run stored in %s", folder)
        (run := read_run(folder, plan)).check_answers()
        write_report(run, options.figures)
        if options.tensorboard:
            held.enter_context(tensorboard_log(folder, run.history))
        return None
    if plan.lr_note and (options.progress or plan.user.model):
        _log.warning("note: %s", plan.lr_note)
    plan, checkpoint = open_run(folder, plan)
    if options.progress and checkpoint and checkpoint.progress.step:
        _log.warning("note: resuming %s from step %d", folder, checkpoint.progress.step)
    # A user's code may not pickle, so each rank keeps its own.
    parts = ("data", "model", "optimizer", "training", "recipe", "start", "ancestors")
    return {name: getattr(plan, name) for name in parts}, checkpoint


@contextmanager
def _undone_if_refused(folder: Path) -> Iterator[None]:
    """A user's part may fail only once it is used. A new run that has saved no step leaves nothing,
    so that the mended part can have its folder."""
    try:
        yield
    except InputError:
        checkpoint = latest_checkpoint(folder)
        if not (checkpoint and checkpoint.progress.step):
            for path in folder.glob("[!.]*"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise


def _advance_alone(trainers: Sequence[Trainer], limit: int) -> torch.Tensor:
    return trainers[0].train_block(limit)[None]


def _steps_until_kept(trainer: Trainer) -> int:
    every = trainer.plan.training.keep_every
    return every - trainer.progress.step % every if every else LONGEST_BLOCK


def _loop(members: list[_Member], advance: Advance, ranks: Ranks, shown: bool) -> None:
    def done() -> int:
        return sum(member.trainer.progress.step for member in members)

    total, saved_at = sum(member.trainer.plan.steps for member in members), time.monotonic()
    with progress_bar("training", total, done(), shown) as bar, DeferredSignals() as signals:
        for member in members:
            if member.trainer.progress.step == 0:
                _keep_if_due(member)
        while active := [member for member in members if member.trainer.progress.ending is None]:
            trainers = [member.trainer for member in active]
            parts = advance(trainers, min(map(_steps_until_kept, trainers)))
            overdue = time.monotonic() - saved_at > SAVE_SECONDS
            # Summed over ranks, so that all of them stop, or wait for a save, at the same step.
            wishes = parts.new_tensor([signals.received is not None, overdue])
            *losses, stopping, saving = ranks.add_up(torch.cat([parts, wishes])).tolist()
            for member, loss in zip(active, losses, strict=True):
                row = _after_block(member, loss, bool(stopping or saving))
                if row and len(members) == 1:
                    bar.set_postfix_str(f"validation {row['validation']['accuracy']:.1%}", False)
            saved_at = time.monotonic() if saving else saved_at
            bar.update(done() - bar.n)
            if stopping:
                break
    # Another rank got the signal, or its handler returned.
    if any(member.trainer.progress.ending is None for member in members):
        raise KeyboardInterrupt


def _after_block(member: _Member, loss: float, saving: bool) -> Evaluation | None:
    """Evaluate and save, if either is due. Returns a new row of the history."""
    trainer, ranks = member.trainer, member.trainer.ranks
    trainer.record_loss(loss)
    if trainer.epoch_ended:
        trainer.progress = ranks.from_leader(trainer.note_epoch)
    if evaluated := trainer.evaluation_due:
        trainer.progress = ranks.from_leader(trainer.evaluate)
    _keep_if_due(member)  # before the checkpoint, so that a resumed run has it
    if (evaluated and member.saves_each_evaluation) or saving or trainer.progress.ending:
        trainer.progress.seconds = member.clock.seconds
        ranks.from_leader(partial(_save, member))
    if not evaluated or trainer.progress.ending == "diverged":
        return None
    for listener in member.listeners:
        listener(deepcopy(trainer.progress.history[-1]))
    return trainer.progress.history[-1]


def _keep_if_due(member: _Member) -> None:
    trainer = member.trainer
    every, step = trainer.plan.training.keep_every, trainer.progress.step
    if every and (step % every == 0 or trainer.progress.ending):
        weights = dict(trainer.model.state_dict())
        trainer.ranks.from_leader(lambda: keep_weights(member.folder, step, weights))


def _save(member: _Member) -> None:
    save_checkpoint(member.folder, member.trainer.checkpoint(), member.saved_step)
    member.saved_step = member.trainer.progress.step
    extend_history(member.folder, member.trainer.progress.history)


def _write_results(member: _Member, threads: int, figures: bool) -> None:
    """`result.json` comes last, after the report: it marks the folder as finished."""
    trainer, folder = member.trainer, member.folder
    plan, progress, ranks = trainer.plan, trainer.progress, trainer.ranks
    write_history(folder, progress.history)
    save_tensors(folder / MODEL, dict(trainer.model.state_dict()))
    save_tensors(folder / EMBEDDINGS, trainer.embeddings)
    test = helix = None
    if progress.ending != "diverged":
        task, trained = trainer.task, stacked(trainer.splits["train"])
        unmirrored = None
        if plan.knows_its_training and len(task.operand_names) == 2:
            unmirrored = plan.unmirrored(stacked(trainer.splits["test"]))
        test, wrong = score(trainer.engine, task, trainer.splits["test"], trained, unmirrored)
        if beyond := trainer.evaluator.score_beyond():
            test["beyond"] = beyond
        write_csv(folder / WRONG, [*task.operand_names, "answer", "reply"], wrong)
        if fit := task_helix(task, trainer.embeddings[str(progress.step)].numpy()):
            helix = asdict(fit)
    result = {
        "recipe": plan.training.recipe,
        "status": progress.ending,
        "steps": progress.step,
        "parameters": sum(parameter.numel() for parameter in trainer.model.parameters()),
        "test": test,
        "helix": helix,
        "produced_by": plan.stamp(),
        "start": plan.start,
        **environment(),
        "device": ranks.device.type,
        "precision": "+".join(progress.precisions) or precision_of(trainer.model),
        "ranks": ranks.count,
        "threads": threads,
        "wall_seconds": member.clock.seconds,
    }
    as_stored = cast(RunResult, json.loads(to_json(result)))
    (run := read_run(folder, plan, result=as_stored)).check_answers()
    write_report(run, figures)
    write_json(folder / RESULT, result)
