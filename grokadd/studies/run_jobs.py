"""The training runs of a study or a sweep, as jobs for local workers, GPUs or a cluster."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from grokadd.config.plan import RunPlan
from grokadd.experiments.branches import shared_steps, train_branches
from grokadd.experiments.cost import estimate_cost
from grokadd.experiments.stacked_runs import Runs, stacks_of, train_stack
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.dry_run import Forecast, describe
from smoothrate._runkit.folder import CONFIG, RESULT
from smoothrate._runkit.jobs import Failure, Resources
from smoothrate._runkit.resumable import Job, JobFolder
from smoothrate._runkit.storage import write_atomic

_TIMING_SECONDS = 0.3  # that a dry run spends on the steps of each arm

Files = dict[str, bytes]  # by name


def train_in_place(runs: Runs, device: str, graphs: bool = True) -> Files:
    train_branches(runs, device, graphs)
    return {}


def train_stack_in_place(runs: Runs, device: str, graphs: bool) -> Files:
    train_stack(runs, device, graphs)
    return {}


def train_and_send(plan: RunPlan, device: str, graphs: bool = True) -> Files:
    """A cluster's worker may not see the study's folder, so it sends the finished files back."""
    with TemporaryDirectory() as scratch:
        train_in_place({Path(scratch): plan}, device, graphs)
        return {file.name: file.read_bytes() for file in Path(scratch).glob("[!.]*.*")}


def _relative_cost(plan: RunPlan) -> float:
    return plan.steps * plan.settings.layers * plan.settings.width**1.3 * plan.recipe.batch


def _branches_of(runs: Runs) -> list[Runs]:
    groups: dict[object, Runs] = defaultdict(dict)
    for folder, plan in sorted(runs.items(), key=lambda run: run[1].steps):
        groups[replace(plan.settings, steps=None), plan.base][folder] = plan
    places = {folder: place for place, folder in enumerate(runs)}
    return sorted(groups.values(), key=lambda group: places[next(iter(group))])


class RunJobs(JobFolder):
    """A job trains a stack on a local GPU, one run on a cluster, and else one run's budgets."""

    def __init__(self, folder: Path, resources: Resources, graphs: bool = True) -> None:
        self.folder, self.resources, self.graphs = folder, resources, graphs
        self.on_cluster = resources.scheduler is not None
        self.device = "cpu" if self.on_cluster else resolve_device(resources.device)

    @abstractmethod
    def run_count(self) -> int:
        """Runs in all, done or not."""

    @abstractmethod
    def pending(self) -> Runs:
        """The runs to train."""

    def note_ending(self, folder: Path) -> None:
        """Called in the main process for each run that a job has ended."""

    def _groups(self) -> list[Runs]:
        if self.on_cluster:
            return [{folder: plan} for folder, plan in self.pending().items()]
        if self.device == "cuda":
            return stacks_of(self.pending(), self.resources.local_workers)
        return _branches_of(self.pending())

    def job_count(self) -> int:
        return self.run_count() - len(self.pending()) + len(self._groups())

    def prepare_jobs(self) -> list[Job]:
        return [self._job(runs) for runs in self._groups()]

    def _job(self, runs: Runs) -> Job:
        train: Callable[..., Files] = partial(train_in_place, runs)
        if self.on_cluster:
            train = partial(train_and_send, next(iter(runs.values())))
        elif self.device == "cuda" and len(runs) > 1:
            train = partial(train_stack_in_place, runs)
        return Job(
            name=" ".join(member.name for member in runs),
            work=partial(train, graphs=self.graphs),
            store=partial(self._store, list(runs)),
            cost=sum(map(_relative_cost, runs.values())),
        )

    def _store(self, folders: list[Path], files: Files | Failure, seconds: float) -> str | None:
        if not isinstance(files, Failure):
            folders[0].mkdir(parents=True, exist_ok=True)
            # The config makes it a run folder, and the result marks it as finished.
            for name in sorted(files, key=lambda name: (name == RESULT, name != CONFIG)):
                write_atomic(folders[0] / name, files[name])
        for folder in folders:
            if (folder / RESULT).exists():
                self.note_ending(folder)
        return f"{files.reason}; a rerun will try again" if isinstance(files, Failure) else None

    def _inherited_steps(self) -> dict[Path, int]:
        groups = [] if self.device == "cuda" else self._groups()
        pairs = (pair for runs in groups for pair in pairwise(runs))
        pending = self.pending()
        return {longer: shared_steps(pending[shorter]) for shorter, longer in pairs}

    def describe(self, notes: list[str], start_up: float, report_seconds: float) -> str:
        """Times a few steps of each arm. `start_up` is the seconds that this process has taken."""
        config, pending, threads = (
            self.checked_config(),
            self.pending(),
            self.resources.threads or 1,
        )
        workers = 1 if self.on_cluster else max(1, min(len(pending), self.resources.local_workers))
        timed, costs, inherited = {}, [], self._inherited_steps()
        for folder, plan in pending.items():
            steps = inherited.get(folder, 0)
            begun = folder if folder.exists() else None  # it has less to do than other seeds
            if (kind := (replace(plan.settings, seed=0), plan.base, steps, begun)) not in timed:
                timed[kind] = estimate_cost(
                    plan, folder, self.device, threads, _TIMING_SECONDS, steps
                )
            costs.append(timed[kind])
        names = " ".join(folder.name for folder in pending)
        forecast = Forecast(
            config=config,
            jobs=f"{len(pending)} of {self.run_count()} runs to do: {names}",
            seconds=[cost.seconds for cost in costs],
            memory=max((cost.memory for cost in costs), default=0),
            notes=notes,
        )
        worker_start = start_up + costs[0].set_up if costs else 0.0
        return describe([forecast], workers, overhead=start_up + worker_start + report_seconds)
