"""`python -m grokadd.run`: train one model."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import arg

from grokadd.config.settings import Settings
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.folder import CONFIG, REPORT, Stopwatch

if TYPE_CHECKING:
    from grokadd.config.plan import RunPlan


@dataclass(frozen=True, kw_only=True)
class Flags(Settings):
    """Train a transformer on arithmetic, by default three-digit sums, and report what it learns."""

    from_run: Annotated[str | None, arg(name="from", metavar="RUN")] = None
    """A finished run whose weights to start from. Its recipe, sizes, task and split are the
    defaults."""
    task: str | None = None
    """Your own Task, as MODULE:NAME."""
    model: str | None = None
    """Your own factory from a task to a torch module, as MODULE:NAME."""
    out: Path = Path("runs/addition")
    """Run folder. The same command on the same folder resumes where it stopped."""
    config: Path | None = None
    """A run's config.json to repeat; other flags override it."""
    device: str = "auto"
    """auto, cpu or cuda."""
    threads: int | None = None
    """CPU threads; by default all cores."""
    seeds: tuple[int, ...] | None = None
    """Train a run for each of these seeds, in OUT/seed-N."""
    no_graphs: bool = False
    """On a GPU, take eager steps in place of replaying a CUDA graph."""
    tensorboard: bool = False
    """Also log each evaluation for TensorBoard, in the run folder."""
    dry_run: bool = False
    """Print the settings and an estimate of time and memory, and write nothing."""


def main(flags: Flags) -> None:
    clock = Stopwatch()

    from grokadd.config.plan import plan_for
    from grokadd.config.seed_folders import plan_for_seed, seed_folders
    from grokadd.config.user_code import import_code, user_code

    user, values = user_code(*import_code(flags.task, flags.model)), given(flags, Settings)
    if flags.from_run is not None:
        values["from_run"] = flags.from_run
    if flags.seeds is not None:
        folders = seed_folders(flags.out, flags.seeds, "seed" in values)
        choose_seeds_plan = partial(plan_for_seed, folders, values, flags.config, user)
        return _run_seeds(flags, list(folders), choose_seeds_plan, clock)
    choose_plan = partial(plan_for, flags.out, values, flags.config, user)
    plan = choose_plan()  # refuses bad input before torch loads

    import torch

    from grokadd.experiments.cost import describe_run
    from grokadd.experiments.single_run import checked_threads, run_in_folder
    from grokadd.reports.run import summary
    from grokadd.storage.new_models import check_start
    from grokadd.storage.run import read_run

    threads = checked_threads(flags.threads)
    try:
        if flags.dry_run:
            if not (flags.out / CONFIG).exists():
                check_start(plan)
            print(describe_run(plan, flags.out, flags.device, threads, start_up=clock.seconds))
            return
        leads = run_in_folder(
            flags.out,
            choose_plan,
            user=user,
            device=flags.device,
            threads=threads,
            progress=True,
            tensorboard=flags.tensorboard,
            graphs=not flags.no_graphs,
        )
    except torch.OutOfMemoryError:
        raise SystemExit(
            "error: the GPU ran out of memory; free it or use --device cpu, and the run resumes"
        ) from None
    if leads:
        print(f"{summary(read_run(flags.out, plan))}\n\nReport: {flags.out / REPORT}")


def _run_seeds(
    flags: Flags, folders: list[Path], choose_plan: Callable[[Path], "RunPlan"], clock: Stopwatch
) -> None:
    runs = {folder: choose_plan(folder) for folder in folders}  # refuses bad input first

    from grokadd.experiments.cost import describe_seeds
    from grokadd.experiments.seeds import check_runs, seed_resources, seeds_table, train_seeds
    from grokadd.experiments.single_run import checked_threads

    resources = seed_resources(len(runs), flags.device, checked_threads(flags.threads))
    if flags.dry_run:
        check_runs(runs)
        print(describe_seeds(runs, resources, start_up=clock.seconds))
        return
    failures = train_seeds(
        folders, choose_plan, resources, graphs=not flags.no_graphs, tensorboard=flags.tensorboard
    )
    if (note := runs[folders[0]].lr_note) and not resources.in_process:
        print(f"note: {note}", file=sys.stderr)
    print(seeds_table({folder: plan for folder, plan in runs.items() if folder not in failures}))
    if failures:
        folder, reason = next(iter(failures.items()))
        raise SystemExit(f"error: {len(failures)} of {len(runs)} runs failed; {folder}: {reason}")


if __name__ == "__main__":
    run_command("grokadd.run", Flags, main)
