"""One training run in a folder: start or resume it, keep it safe, and write what it found."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch

from grokadd.analysis.scoring import mark, score
from grokadd.analysis.task_helix import task_helix
from grokadd.config.lineage import unseen
from grokadd.config.plan import RunPlan, plan_for, plan_from_config
from grokadd.config.settings import Settings
from grokadd.config.user_code import BUILT_IN, Factory, UserCode, user_code
from grokadd.models.engines import open_engine
from grokadd.models.model import Model
from grokadd.reports.run import write_report
from grokadd.reports.tensorboard_log import check_tensorboard, tensorboard_log
from grokadd.storage.checkpoints import save_checkpoint, save_tensors
from grokadd.storage.files import (
    EMBEDDINGS,
    MODEL,
    WRONG,
    read_checkpoint,
    restore_damaged,
    write_history,
)
from grokadd.storage.kept import keep_weights
from grokadd.storage.new_models import begin, check_start, new_model
from grokadd.storage.origin import list_own_task, with_origin
from grokadd.storage.records import Evaluation, RunResult
from grokadd.storage.run import Run, read_run
from grokadd.tasks.splits import stacked
from grokadd.tasks.task import Count, Task, count
from grokadd.training.ranks import Ranks, join_ranks
from grokadd.training.trainer import BLOCK, Trainer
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
MAX_THREADS = 1024

Callback = Callable[[Evaluation], object]


@documented(Settings)
def train(
    out: str | PathLike[str] = "runs/addition",
    *,
    task: Task | None = None,
    model: Factory | None = None,
    on_eval: Callback | None = None,
    config: str | PathLike[str] | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: bool = True,
    tensorboard: bool = False,
    graphs: bool = True,
    **settings: Any,
) -> Run:
    """Train a model and write its report, as `python -m grokadd.run` does.

    Arguments:
        out: The run folder. An interrupted run in it is resumed, and a finished one is reused.
        task: Your own `Task`, in place of the one that the settings describe.
        model: Your own factory: it takes the task, and returns a new torch module from tokens
            (batch, length) to logits (batch, length, vocabulary). AdamW is then the default.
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
    if "from" in settings:  # the flag's name, which Python takes only as **{"from": ...}
        settings["from_run"] = settings.pop("from")
    user = user_code(task, model)
    choose_plan = partial(plan_for, folder, settings, source, user)
    run_in_folder(
        folder,
        choose_plan,
        user=user,
        device=device,
        threads=threads,
        on_eval=on_eval,
        progress=progress,
        tensorboard=tensorboard,
        graphs=graphs,
    )
    return read_run(folder, choose_plan())


def checked_threads(threads: int | None) -> int:
    threads = thread_budget() if threads is None else threads
    check_integer("threads", threads, 1, MAX_THREADS)
    return threads


def run_in_folder(
    folder: Path,
    choose_plan: Callable[[], RunPlan],
    *,
    user: UserCode = BUILT_IN,
    device: str,
    threads: int | None = None,
    on_eval: Callback | None = None,
    progress: bool = False,
    tensorboard: bool = False,
    graphs: bool = True,
) -> bool:
    """Train whatever the folder lacks, and write its report.

    `choose_plan` checks the plan against the folder, and writes nothing. `user` is the code
    that its plan holds. Returns whether this process is the leader, who holds the results.
    """
    threads = checked_threads(threads)
    check_flag("tensorboard", tensorboard)
    check_flag("graphs", graphs)
    if tensorboard:
        check_tensorboard()
    with ExitStack() as stack:
        ranks = stack.enter_context(join_ranks(resolve_device(device)))

        def open_folder() -> tuple[dict[str, Any], bool]:
            plan = choose_plan()  # refuse before anything is written
            if plan.recipe.batch < ranks.count:
                raise InputError(f"batch is {plan.recipe.batch}; give one problem a rank or more")
            if not (folder / CONFIG).exists():
                check_start(plan)
            stack.enter_context(claim(folder))
            plan = choose_plan()  # another process may have come between
            if not (folder / CONFIG).exists():
                write_json(folder / CONFIG, plan.to_config())
            if finished := (folder / RESULT).exists():
                restore_damaged(folder, plan)
                list_own_task(folder, plan)
                _log.warning("note: reusing the finished run stored in %s", folder)
            elif plan.lr_note and (progress or plan.user.model):
                _log.warning("note: %s", plan.lr_note)
            return plan.to_config(), finished

        # A user's code may not pickle, so each rank joins its own to the leader's settings.
        config, finished = ranks.from_leader(open_folder)
        del config["kind"]
        plan = plan_from_config(config, user=user)
        if not finished:
            checkpoint = ranks.from_leader(lambda: read_checkpoint(folder, plan))
            model = new_model(plan).to(ranks.device)
            plan = _started(folder, plan, model, ranks, resumed=checkpoint is not None)
            with open_engine(model, threads) as engine:
                trainer = Trainer(plan, engine, ranks, graphs)
                if checkpoint:
                    trainer.restore(checkpoint)
                    if progress and ranks.leads:  # a study's branches start so too
                        _log.warning(
                            "note: resuming %s from step %d", folder, trainer.progress.step
                        )
                clock = Stopwatch(trainer.progress.seconds)
                listeners = [] if on_eval is None else [on_eval]
                if tensorboard and ranks.leads:
                    log = tensorboard_log(folder, trainer.progress.history)
                    listeners.insert(0, stack.enter_context(log))
                _train(trainer, folder, clock, listeners, progress and ranks.leads)
                ranks.from_leader(lambda: write_results(trainer, folder, clock, threads))
        elif ranks.leads:
            run = read_run(folder, plan)
            if tensorboard:
                stack.enter_context(tensorboard_log(folder, run.history))
            write_report(run)
        return ranks.leads


def _started(folder: Path, plan: RunPlan, model: Model, ranks: Ranks, resumed: bool) -> RunPlan:
    """The plan with its origin. A run that begins here gets its starting weights on every rank."""

    def on_leader() -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        found = with_origin(folder, plan) if resumed else begin(folder, plan, model)
        weights = model.state_dict() if ranks.count > 1 and plan.has_given_start else {}
        origin = {"start": found.start, "ancestors": found.ancestors}
        return origin, {name: value.cpu() for name, value in weights.items()}

    origin, weights = ranks.from_leader(on_leader)
    if weights:
        model.load_state_dict(weights)
    return replace(plan, **origin)


def _train(
    trainer: Trainer, folder: Path, clock: Stopwatch, listeners: list[Callback], shown: bool
) -> None:
    ranks, saved_at = trainer.ranks, time.monotonic()
    bar = progress_bar("training", trainer.plan.steps, trainer.progress.step, shown)
    with bar, DeferredSignals() as signals:
        if trainer.progress.step == 0:
            keep_if_due(trainer, folder)
        while trainer.progress.ending is None:
            part = _train_block(trainer, folder)
            overdue = time.monotonic() - saved_at > SAVE_SECONDS
            # Summed over ranks, so that all of them stop, or wait for a save, at the same step.
            wishes = part.new_tensor([signals.received is not None, overdue])
            loss, stopping, saving = ranks.summed(torch.cat([part[None], wishes]))
            trainer.record_loss(loss)
            if evaluated := trainer.evaluation_due:
                trainer.progress = ranks.from_leader(trainer.evaluate)
            keep_if_due(trainer, folder)  # before the checkpoint, so that a resumed run has it
            if evaluated or stopping or saving or trainer.progress.ending:
                trainer.progress.seconds = clock.seconds
                ranks.from_leader(lambda: save_progress(trainer, folder))
                saved_at = time.monotonic()
            if evaluated and ranks.leads and trainer.progress.ending != "diverged":
                row = trainer.progress.history[-1]
                bar.set_postfix_str(f"validation {row['validation']['accuracy']:.1%}", False)
                for listener in listeners:
                    listener(deepcopy(row))
            bar.update(trainer.progress.step - bar.n)
            if stopping:
                break
    if trainer.progress.ending is None:  # another rank got the signal, or its handler returned
        raise KeyboardInterrupt


def _train_block(trainer: Trainer, folder: Path) -> torch.Tensor:
    """The same block as without `keep_every`, taken step by step if it may hold a kept step."""
    if (trainer.plan.settings.keep_every or BLOCK) % BLOCK == 0:
        return trainer.train_block()
    losses = [trainer.train_block(limit=1)]
    while trainer.progress.step % BLOCK and not trainer.evaluation_due:
        keep_if_due(trainer, folder)
        losses.append(trainer.train_block(limit=1))
    return torch.stack(losses).sum()


def keep_if_due(trainer: Trainer, folder: Path) -> None:
    every, step = trainer.plan.settings.keep_every, trainer.progress.step
    if every and (step % every == 0 or trainer.progress.ending):
        weights = dict(trainer.model.state_dict())
        trainer.ranks.from_leader(lambda: keep_weights(folder, step, weights))


def save_progress(trainer: Trainer, folder: Path) -> None:
    save_checkpoint(folder, trainer.checkpoint())
    write_history(folder, trainer.progress.history)


def _beyond_training(trainer: Trainer) -> dict[str, Count]:
    """Counts on `Task.beyond`, less the kinds and problems that were trained on after all."""
    plan, task = trainer.plan, trainer.task
    kinds = {cell for each in plan.ancestors for cell in each.settings.cells}
    beyond = {
        n: rows for n, rows in task.beyond(plan.settings.split_seed).items() if n not in kinds
    }
    left = unseen(plan.lineage, beyond).items()
    return {name: count(mark(trainer.engine, task, rows)) for name, rows in left if len(rows)}


def write_results(trainer: Trainer, folder: Path, clock: Stopwatch, threads: int) -> None:
    """`result.json` comes last, after the report: it marks the folder as finished."""
    plan, progress, ranks = trainer.plan, trainer.progress, trainer.ranks
    write_history(folder, trainer.progress.history)
    save_tensors(folder / MODEL, dict(trainer.model.state_dict()))
    save_tensors(folder / EMBEDDINGS, trainer.embeddings)
    test = helix = None
    if progress.ending != "diverged":
        task, trained = trainer.task, stacked(trainer.splits["train"])
        unmirrored = None
        if plan.knows_its_training and len(task.operand_names) == 2:
            unmirrored = plan.unmirrored(stacked(trainer.splits["test"]))
        test, wrong = score(trainer.engine, task, trainer.splits["test"], trained, unmirrored)
        if beyond := _beyond_training(trainer):
            test["beyond"] = beyond
        write_csv(folder / WRONG, [*task.operand_names, "answer", "reply"], wrong)
        if fit := task_helix(task, trainer.embeddings[str(progress.step)].numpy()):
            helix = asdict(fit)
    result = {
        "recipe": plan.settings.recipe,
        "status": progress.ending,
        "steps": progress.step,
        "parameters": sum(parameter.numel() for parameter in trainer.model.parameters()),
        "test": test,
        "helix": helix,
        "produced_by": plan.stamp(),
        "start": plan.start,
        **environment(),
        "device": ranks.device.type,
        "ranks": ranks.count,
        "threads": threads,
        "wall_seconds": clock.seconds,
    }
    as_stored = cast(RunResult, json.loads(to_json(result)))
    write_report(read_run(folder, plan, result=as_stored))
    write_json(folder / RESULT, result)
