"""A set of runs, as jobs for local workers, GPUs or a cluster.

Seeds, sweeps and studies differ only in how they list their runs, and in how they read them.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from grokadd.comparisons.cost import estimate_cost
from grokadd.runs.folder import (
    Evaluation,
    latest_checkpoint,
    read_result,
    restore_damaged,
    save_checkpoint,
)
from grokadd.runs.plan import RunPlan, Runs, checked_plan
from grokadd.runs.start import check_seeds, check_start, open_run
from grokadd.runs.training import Options, stacks_of, train_runs
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.dry_run import Forecast, describe
from smoothrate._runkit.folder import CONFIG, RESULT, claim
from smoothrate._runkit.jobs import Failure, Resources
from smoothrate._runkit.resumable import Job, JobFolder
from smoothrate._runkit.storage import write_atomic

_TIMING_SECONDS = (2.0, 0.3)  # that a dry run spends on steps: in all, but at least on each kind

Files = dict[str, bytes]  # by their paths within a run's folder


def shared_steps(plan: RunPlan) -> int:
    """The last evaluation before the cool-down, the late cell weights or a second phase."""
    training = plan.training
    if training.keep_every:  # each run must pass the steps that it keeps
        return 0
    steady = int((1 - max(plan.optimizer.decay_share, training.late_share)) * plan.steps)
    last = min(steady, training.phase_change or plan.steps, plan.steps - 1)
    return last // training.eval_every * training.eval_every


def _branch(source: Path, step: int, folder: Path, plan: RunPlan, row: Evaluation) -> None:
    if row["step"] != step or (folder / CONFIG).exists():
        return
    checkpoint = latest_checkpoint(source)
    if checkpoint and checkpoint.progress.ending is None:
        with claim(folder):
            open_run(folder, plan)
            checkpoint.progress.produced_by = plan.stamp()
            save_checkpoint(folder, checkpoint)


def train_branches(runs: Runs, device: str, options: Options) -> None:
    """Train runs that differ only in their steps or their second phase, shortest first.

    Batches follow from the seed and the step, so two such runs agree up to the `shared_steps` of
    the first. Its checkpoint there starts the next, which ends as it would have alone.
    """
    for (folder, plan), longer in zip_longest(runs.items(), list(runs.items())[1:]):
        on_eval = longer and partial(_branch, folder, shared_steps(plan), *longer)
        train_runs({folder: plan}, device, replace(options, on_eval=on_eval))


def _branches_of(runs: Runs) -> list[Runs]:
    groups: dict[object, Runs] = defaultdict(dict)
    for folder, plan in sorted(runs.items(), key=lambda run: run[1].steps):
        # A user's parts may look at the number of steps, so such a run shares none.
        start = plan.values | {"steps": None, "curriculum": plan.training.curriculum != "none"}
        groups[folder if plan.code else tuple(start.values())][folder] = plan
    places = {folder: place for place, folder in enumerate(runs)}
    return sorted(groups.values(), key=lambda group: places[next(iter(group))])


def _read_files(folder: Path) -> Files:
    paths = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _write_files(folder: Path, files: Files) -> None:
    # The config makes it a run folder, and the result marks it as finished.
    for name in sorted(files, key=lambda name: (name == RESULT, name != CONFIG)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(folder / name, files[name])


def train_elsewhere(plan: RunPlan, files: Files, device: str, options: Options) -> Files:
    """A cluster's worker may share no files, so the run's folder travels there and back."""
    with TemporaryDirectory() as scratch:
        _write_files(folder := Path(scratch), files)
        train_runs({folder: plan}, device, options)
        return _read_files(folder)


def _relative_cost(plan: RunPlan) -> float:
    return plan.steps * plan.model.layers * plan.model.width**1.3 * plan.training.batch


class RunSet(JobFolder):
    """A job trains a stack on a local GPU, one run on a cluster, and else one run's budgets."""

    def __init__(self, folder: Path, runs: Runs, resources: Resources, options: Options) -> None:
        self.folder, self.runs, self.resources, self.options = folder, runs, resources, options
        self.on_cluster = resources.scheduler is not None
        self.device = "cpu" if self.on_cluster else resolve_device(resources.device)
        self.failures: dict[Path, str] = {}

    def checked_config(self) -> dict[str, Any]:
        """Refuse runs that cannot start, differ from their folders, or would not count as seeds."""
        experiments: dict[object, Runs] = defaultdict(dict)
        for folder, plan in self.runs.items():
            experiments[plan.but_for_seed][folder] = checked_plan(folder, plan)
            if (folder / RESULT).exists():
                read_result(folder, plan)
        for seeds in experiments.values():
            if new := [plan for folder, plan in seeds.items() if not (folder / CONFIG).exists()]:
                check_start(new[0])
            check_seeds(seeds)
        return next(iter(self.runs.values())).to_config()

    def pending(self) -> Runs:
        """The runs to train."""
        return {f: plan for f, plan in self.runs.items() if not (f / RESULT).exists()}

    def note_ending(self, folder: Path) -> None:
        """Called in the main process for each run that a job has ended."""

    def _groups(self) -> list[Runs]:
        if self.on_cluster:
            return [{folder: plan} for folder, plan in self.pending().items()]
        if self.device == "cuda":
            return stacks_of(self.pending(), self.resources.local_workers)
        return _branches_of(self.pending())

    def job_count(self) -> int:
        return len(self.runs)

    def prepare_jobs(self) -> list[Job]:
        for folder, plan in self.runs.items():
            if (folder / RESULT).exists():
                restore_damaged(folder, plan)
        return [self._job(runs) for runs in self._groups()]

    def _job(self, runs: Runs) -> Job:
        train: Callable[..., object]
        if self.on_cluster:
            ((folder, plan),) = runs.items()
            with claim(folder):
                open_run(folder, plan)  # here, where its sources are
            train = partial(train_elsewhere, plan, _read_files(folder))
        else:
            train = partial(train_runs if self.device == "cuda" else train_branches, runs)
        return Job(
            name=" ".join(member.name for member in runs),
            work=partial(train, options=self.options),
            store=partial(self._store, list(runs)),
            cost=sum(map(_relative_cost, runs.values())),
            count=len(runs),
        )

    def _store(self, folders: list[Path], outcome: Any, seconds: float) -> str | None:
        failed = isinstance(outcome, Failure)
        if self.on_cluster and not failed:
            _write_files(folders[0], outcome)
        for folder in folders:
            if (folder / RESULT).exists():
                self.note_ending(folder)
            elif failed:
                self.failures[folder] = outcome.reason
        return f"{outcome.reason}; a rerun will try again" if failed else None

    def exit_if_any_failed(self) -> None:
        if self.failures:
            folder, reason = next(iter(self.failures.items()))
            count = f"{len(self.failures)} of {len(self.runs)}"
            raise SystemExit(f"error: {count} runs failed; {folder}: {reason}")

    def _inherited_steps(self) -> dict[Path, int]:
        groups = [] if self.device == "cuda" else self._groups()
        pairs = (pair for runs in groups for pair in pairwise(runs))
        return {longer: shared_steps(self.runs[shorter]) for shorter, longer in pairs}

    def describe(self, start_up: float, report_seconds: float = 0.0) -> str:
        """For `--dry-run`: times a few steps of each kind of run.

        `start_up` is the seconds that this process took to load, which a worker will take too.
        """
        config, pending, inherited = self.checked_config(), self.pending(), self._inherited_steps()
        workers = 1 if self.on_cluster else max(1, min(len(pending), self.resources.local_workers))
        threads = self.options.threads or self.resources.threads or 1
        kinds = {  # one that has begun has less to do than other seeds
            folder: (plan.but_for_seed, inherited.get(folder, 0), folder.exists() and folder)
            for folder, plan in pending.items()
        }
        examples = {kind: folder for folder, kind in kinds.items()}
        budget = max(_TIMING_SECONDS[0] / max(1, len(examples)), _TIMING_SECONDS[1])
        timed = {
            kind: estimate_cost(pending[f], f, self.device, threads, budget, inherited.get(f, 0))
            for kind, f in examples.items()
        }
        costs = [timed[kind] for kind in kinds.values()]
        names = " ".join(folder.name for folder in pending)
        forecast = Forecast(
            config=config,
            jobs=f"{len(pending)} of {len(self.runs)} runs to do on {self.device}: {names}",
            seconds=[cost.seconds for cost in costs],
            memory=max((cost.memory for cost in costs), default=0),
            notes=self.notes(),
        )
        overhead = start_up + report_seconds
        if costs:
            overhead += costs[0].set_up + (0 if self.resources.in_process else start_up)
        return describe([forecast], workers, overhead)

    def notes(self) -> list[str]:
        """On learning rates that were not asked for, and are not the recipes' own."""
        return sorted({plan.lr_note for plan in self.runs.values() if plan.lr_note})
