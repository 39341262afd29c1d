"""One set of settings with several seeds: stacks on a GPU, and a job for each run on a CPU."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from grokadd.config.plan import RunPlan
from grokadd.experiments.single_run import run_in_folder
from grokadd.experiments.stacked_runs import Runs, stacks_of, train_stack
from grokadd.reports.tensorboard_log import check_tensorboard
from grokadd.storage.files import read_result
from grokadd.storage.new_models import check_seeds, check_start
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.folder import CONFIG, RESULT
from smoothrate._runkit.jobs import Failure, Resources, run_jobs
from smoothrate._runkit.presentation import progress_bar, table
from smoothrate._runkit.threads import core_count


def seed_resources(count: int, device: str, threads: int) -> Resources:
    """A worker for each GPU, or `threads` shared among `count` runs."""
    if resolve_device(device) == "cuda":
        return Resources(device="cuda", in_process=Resources(device="cuda").local_workers == 1)
    threads = min(threads, core_count())
    workers = min(count, threads)
    return Resources(
        device="cpu", workers=workers, threads=threads // workers, in_process=workers == 1
    )


def _train_job(
    choose_plan: Callable[[Path], RunPlan], graphs: bool, tensorboard: bool, shown: bool,
    runs: Runs, device: str,
) -> None:  # fmt: skip
    if len(runs) > 1:
        train_stack(runs, device, graphs, shown)
    if len(runs) == 1 or tensorboard:  # a finished run's log is written from its history
        for folder, plan in runs.items():
            run_in_folder(
                folder,
                partial(choose_plan, folder),
                user=plan.user,
                device=device,
                progress=shown,
                tensorboard=tensorboard,
                graphs=graphs,
            )


def _with_siblings(runs: Runs, failed: Collection[Path] = ()) -> Runs:
    """The runs, and the other seeds that their folder holds. All are taken to share a plan."""
    folder, plan = next(iter(runs.items()))
    beside = dict.fromkeys(
        sorted(path.parent for path in folder.parent.glob(f"seed-*/{RESULT}")), plan
    )
    return {path: each for path, each in (runs | beside).items() if path not in failed}


def check_runs(runs: Runs) -> None:
    """Refuse runs that cannot start, or that would not be seeds of one experiment."""
    for folder, plan in runs.items():
        if not (folder / CONFIG).exists():
            check_start(plan)
    check_seeds(_with_siblings(runs))


def train_seeds(
    folders: Sequence[Path],
    choose_plan: Callable[[Path], RunPlan],
    resources: Resources,
    *,
    graphs: bool = True,
    tensorboard: bool = False,
) -> dict[Path, str]:
    """Train whatever each folder lacks. Returns the reason for each run that failed."""
    runs = {folder: choose_plan(folder) for folder in folders}
    if tensorboard:
        check_tensorboard()
    check_runs(runs)
    pending = {folder: plan for folder, plan in runs.items() if not (folder / RESULT).exists()}
    jobs = stacks_of(pending, resources.local_workers) if resources.device == "cuda" else []
    jobs += [{folder: runs[folder]} for folder in runs if not any(folder in job for job in jobs)]
    work = partial(_train_job, choose_plan, graphs, tensorboard, resources.in_process)
    failures: dict[Path, str] = {}
    bar = progress_bar("seeds", len(runs), 0, not resources.in_process)
    with bar, closing(run_jobs(work, jobs, resources)) as outcomes:
        for job, outcome in outcomes:
            if isinstance(outcome, Failure):
                failures |= dict.fromkeys(job, outcome.reason)
            bar.update(len(job))
    if ended := _with_siblings(runs, failures):
        check_seeds(ended)  # a source may have changed meanwhile
    return failures


def seeds_table(runs: Runs) -> str:
    """A row for each of these finished runs."""
    rows = []
    for folder, plan in runs.items():
        result = read_result(folder, plan)
        accuracy = f"{result['test']['accuracy']:.3%}" if result["test"] else ""
        rows.append([plan.settings.seed, result["status"], result["steps"], accuracy, folder])
    return table(("seed", "status", "steps", "test accuracy", "folder"), rows)
