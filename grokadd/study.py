"""`python -m grokadd.study`: the paper's experiments over seeds, with a verdict on each claim."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from grokadd.studies.settings import StudySettings
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.folder import REPORT, Stopwatch


@dataclass(frozen=True, kw_only=True)
class Flags(StudySettings):
    """Run a study as a resumable sweep, and print its figures beside the published ones."""

    study: Positional[str]
    """depth, cells, curriculum, tokens, patching, grokking, or all."""
    out: Path = Path("runs/study")
    """Run folder. Studies in one folder share their runs; a rerun resumes, or adds repeats."""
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


def main(flags: Flags) -> None:
    clock = Stopwatch()

    from grokadd.studies.design import design_for
    from grokadd.studies.running import describe_study, run_study
    from smoothrate._runkit.jobs import Resources

    design = design_for(flags.out, flags.study, given(flags, StudySettings))
    resources = Resources(
        device=flags.device, workers=flags.workers, threads=flags.threads, scheduler=flags.scheduler
    )
    if flags.dry_run:
        print(describe_study(design, resources, start_up=clock.seconds))
    else:
        tables = run_study(design, resources, graphs=not flags.no_graphs)
        print(f"{tables}\n\nReport: {flags.out / REPORT}")


if __name__ == "__main__":
    run_command("grokadd.study", Flags, main)
