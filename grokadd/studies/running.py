"""Train whatever runs a study's folder still lacks, and then report."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from grokadd.config.plan import RunPlan, checked_plan
from grokadd.experiments.cost import estimate_cost
from grokadd.experiments.single_run import run_in_folder
from grokadd.experiments.stacked_runs import Runs, stacks_of, train_stack
from grokadd.storage.files import PATCHING, read_result, restore_damaged
from grokadd.studies.catalogue import STUDIES
from grokadd.studies.design import Design, reconciled
from grokadd.studies.outcomes import PATCHED_PERIODS, read_outcome
from grokadd.studies.report import write_report
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.dry_run import Forecast, describe
from smoothrate._runkit.folder import CONFIG, RESULT
from smoothrate._runkit.jobs import Failure, Resources
from smoothrate._runkit.resumable import Job, JobFolder, completed
from smoothrate._runkit.storage import write_atomic, write_json

_log = logging.getLogger(__name__)
_FIGURE_SECONDS = 1.5  # for each figure of the study's report
_TIMING_SECONDS = 0.3  # that a dry run spends on the steps of each arm

Files = dict[str, bytes]  # by name


def train_in_place(folder: Path, plan: RunPlan, device: str, graphs: bool = True) -> Files:
    run_in_folder(folder, partial(checked_plan, folder, plan), device=device, graphs=graphs)
    return {}


def train_stack_in_place(runs: Runs, device: str, graphs: bool) -> Files:
    train_stack(runs, device, graphs)
    return {}


def train_and_send(plan: RunPlan, device: str, graphs: bool = True) -> Files:
    """A cluster's worker may not see the study's folder, so it sends the finished files back."""
    with TemporaryDirectory() as scratch:
        train_in_place(Path(scratch), plan, device, graphs)
        return {file.name: file.read_bytes() for file in Path(scratch).glob("[!.]*.*")}


def _store(folder: Path, files: Files | Failure, seconds: float) -> str | None:
    if isinstance(files, Failure):
        return f"{files.reason}; a rerun will try again"
    folder.mkdir(parents=True, exist_ok=True)
    # The config makes it a run folder, and the result marks it as finished.
    for name in sorted(files, key=lambda name: (name == RESULT, name != CONFIG)):
        write_atomic(folder / name, files[name])
    return None


def _relative_cost(plan: RunPlan) -> float:
    return plan.steps * plan.settings.layers * plan.settings.width**1.3 * plan.recipe.batch


class StudyFolder(JobFolder):
    """With local GPUs, which `cards` counts, a job trains a stack of runs; else it trains one."""

    def __init__(
        self, design: Design, on_cluster: bool, cards: int = 0, graphs: bool = True
    ) -> None:
        self.cards, self.graphs = cards, graphs
        self.folder, self.design, self.on_cluster = design.folder, design, on_cluster

    def runs(self, studies: tuple[str, ...]) -> dict[Path, RunPlan]:
        plans = self.design.plans(studies)
        return {self.design.run_folder(*key): plan for key, plan in plans.items()}

    def pending(self) -> dict[Path, RunPlan]:
        runs = self.runs(self.design.asked)
        return {folder: plan for folder, plan in runs.items() if not (folder / RESULT).exists()}

    def checked_config(self) -> dict[str, Any]:
        self.design = reconciled(self.folder, self.design.settings, self.design.asked)
        # The report covers every study held, so each of their runs must be what it claims to be.
        for folder, plan in self.runs(self.design.held).items():
            checked_plan(folder, plan)
            if (folder / RESULT).exists():
                read_result(folder, plan)
        return self.design.to_config()

    def job_count(self) -> int:
        return len(self.runs(self.design.asked)) - len(self.pending()) + len(self._groups())

    def _groups(self) -> list[Runs]:
        if self.cards:
            return stacks_of(self.pending(), self.cards)
        return [{folder: plan} for folder, plan in self.pending().items()]

    def prepare_jobs(self) -> list[Job]:
        for folder, plan in self.runs(self.design.held).items():
            if (folder / RESULT).exists():
                restore_damaged(folder, plan)
        return [self._job(runs) for runs in self._groups()]

    def _job(self, runs: Runs) -> Job:
        folder, plan = next(iter(runs.items()))
        train: Callable[..., Files] = partial(train_in_place, folder, plan)
        if self.on_cluster:
            train = partial(train_and_send, plan)
        elif len(runs) > 1:
            train = partial(train_stack_in_place, runs)
        return Job(
            name=" ".join(member.name for member in runs),
            work=partial(train, graphs=self.graphs),
            store=partial(_store, folder),
            cost=sum(map(_relative_cost, runs.values())),
        )

    def patch_helices(self) -> None:
        """Store the interventions that the report needs beside each run, since it runs no model."""
        for folder in self.runs(tuple(name for name in self.design.held if STUDIES[name].patched)):
            outcome = read_outcome(folder)
            if outcome is not None and outcome.patching.keys() != PATCHED_PERIODS.keys():
                patch = outcome.run.patch_helix
                found = {name: patch(periods) for name, periods in PATCHED_PERIODS.items()}
                write_json(folder / PATCHING, found)


def describe_study(design: Design, resources: Resources, start_up: float) -> str:
    """Times a few steps of each arm. `start_up` is the seconds that this process took to load."""
    study = StudyFolder(design, on_cluster=resources.scheduler is not None)
    config, pending = study.checked_config(), study.pending()
    device = "cpu" if study.on_cluster else resolve_device(resources.device)
    workers = 1 if study.on_cluster else max(1, min(len(pending), resources.local_workers))
    by_arm, costs = {}, []
    for (arm, seed), plan in design.plans(design.asked).items():
        if (folder := design.run_folder(arm, seed)) in pending:
            if arm not in by_arm:
                threads = resources.threads or 1
                by_arm[arm] = estimate_cost(plan, folder, device, threads, _TIMING_SECONDS)
            costs.append(by_arm[arm])
    names = " ".join(folder.name for folder in pending)
    forecast = Forecast(
        config=config,
        jobs=f"{len(pending)} of {study.job_count()} runs to do: {names}",
        seconds=[cost.seconds for cost in costs],
        memory=max((cost.memory for cost in costs), default=0),
        notes=design.lr_notes(),
    )
    worker_start = start_up + costs[0].set_up if costs else 0.0
    report = _FIGURE_SECONDS * sum(len(STUDIES[name].figures) for name in design.held)
    return describe([forecast], workers, overhead=start_up + worker_start + report)


def run_study(design: Design, resources: Resources, graphs: bool = True) -> str:
    """Returns the closing tables."""
    on_cluster = resources.scheduler is not None
    on_gpus = not on_cluster and resolve_device(resources.device) == "cuda"
    study = StudyFolder(design, on_cluster, resources.local_workers if on_gpus else 0, graphs)
    for note in design.lr_notes():
        _log.warning("note: %s", note)
    with completed([study], resources, "runs"):
        study.patch_helices()
        return write_report(study.design)
