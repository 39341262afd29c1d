"""`grokadd study`: the paper's experiments over seeds, with a verdict on each claim."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import Positional, UseAppendAction

from grokadd.comparisons.settings import StudySettings
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.command import given, resources_of, run_command
from smoothrate._runkit.folder import REPORT, Stopwatch

if TYPE_CHECKING:
    from grokadd.comparisons.sweep import Sweep
    from grokadd.paper.running import StudyFolder
    from smoothrate._runkit.jobs import Resources

_OF_SWEEPS, _OF_STUDIES = (
    ("vary", "task", "model"),
    ("most_repeats", "only_seeds", "only_arms", "only_budgets", "budgets", "rates", "equal"),
)


@dataclass(frozen=True, kw_only=True)
class Flags(StudySettings):
    """Run a study as a resumable sweep, and print its figures beside the published ones."""

    study: Positional[str]
    """depth, cells, curriculum, tokens, patching, grokking, or all of these; planted; scale;
    bridge; or sweep, your own grid."""
    vary: Annotated[tuple[tuple[str, ...], ...], UseAppendAction] = ()
    """For sweep: run settings and their values, such as weight-decay=0.1,1 modulus=97."""
    task: str | None = None
    """For sweep: your own Task, as MODULE:NAME."""
    model: str | None = None
    """For sweep: your own factory from a task to a torch module, as MODULE:NAME."""
    most_repeats: int | None = None
    """Add seeds to the arms of open claims, in stages, up to 6, 12 or 24."""
    only_seeds: tuple[int, ...] | None = None
    """Train these seeds alone, and leave the others to other machines."""
    only_arms: tuple[str, ...] | None = None
    """Train these arms alone, such as 64x16 or 2d+3d, and leave the others for later."""
    only_budgets: tuple[int, ...] | None = None
    """Train these of the budgets alone. Tables and curves need only the largest."""
    out: Path = Path("runs/study")
    """Run folder; for sweep, runs/sweep. Studies in one folder share their runs; a rerun resumes,
    or adds repeats."""
    device: str = "auto"
    """auto, cpu or cuda."""
    workers: int | None = None
    """Processes; by default one for each core, or for each GPU."""
    threads: int | None = None
    """Threads of each worker; by default 1."""
    scheduler: str | None = None
    """Address of a Dask scheduler, to train on its workers."""
    no_graphs: bool = False
    """On a GPU, take eager steps in place of replaying a CUDA graph."""
    dry_run: bool = False
    """Print the settings, the jobs and an estimate of time and memory, and write nothing."""


def _sweep(flags: Flags, resources: "Resources") -> "Sweep":
    from grokadd.comparisons.grid import grid_for
    from grokadd.runs.user_code import import_code, user_code

    folder = flags.out if "out" in given(flags) else Path("runs/sweep")
    vary = [entry for entries in flags.vary for entry in entries]
    user = user_code(*import_code(flags.task, flags.model))
    grid = grid_for(folder, vary, given(flags, StudySettings), user)  # refuses before torch loads

    from grokadd.comparisons.sweep import Sweep
    from grokadd.runs.training import Options

    return Sweep(grid, resources, Options(graphs=not flags.no_graphs, figures=False))


def _study(flags: Flags, resources: "Resources") -> "StudyFolder":
    from grokadd.paper.design import design_for

    design = design_for(flags.out, flags.study, given(flags, StudySettings))

    from grokadd.paper.running import StudyFolder
    from grokadd.runs.training import Options

    piece = flags.only_seeds, flags.only_arms, flags.only_budgets
    options = Options(graphs=not flags.no_graphs, figures=False)
    return StudyFolder(design, resources, options, flags.most_repeats, *piece)


def main(flags: Flags) -> None:
    clock, is_sweep = Stopwatch(), flags.study == "sweep"
    for name in _OF_STUDIES if is_sweep else _OF_SWEEPS:
        if name in given(flags):
            owner = "the other studies" if is_sweep else "sweep"
            raise InputError(f"--{name.replace('_', '-')} belongs to {owner}; drop it")
    resources = resources_of(flags)
    runs = _sweep(flags, resources) if is_sweep else _study(flags, resources)
    if flags.dry_run:
        print(runs.dry_run(start_up=clock.seconds))
        return
    print(f"{runs.train()}\n\nReport: {runs.folder / REPORT}")
    runs.exit_if_any_failed()


if __name__ == "__main__":
    run_command("grokadd.study", Flags, main)
