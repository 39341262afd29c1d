"""`python -m grokadd.run`: train one model."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from grokadd.config.settings import Settings
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.folder import REPORT, Stopwatch


@dataclass(frozen=True, kw_only=True)
class Flags(Settings):
    """Train a transformer on three-digit addition; report its accuracy by cell and its helix."""

    out: Path = Path("runs/addition")
    """Run folder. The same command on the same folder resumes where it stopped."""
    config: Path | None = None
    """A run's config.json to repeat; other flags override it."""
    device: str = "auto"
    """auto, cpu or cuda."""
    threads: int | None = None
    """CPU threads; by default all cores."""
    tensorboard: bool = False
    """Also log each evaluation for TensorBoard, in the run folder."""
    dry_run: bool = False
    """Print the settings and an estimate of time and memory, and write nothing."""


def main(flags: Flags) -> None:
    clock = Stopwatch()

    from grokadd.config.plan import plan_for

    choose_plan = partial(plan_for, flags.out, given(flags, Settings), flags.config)
    plan = choose_plan()  # refuses bad input before torch loads

    from grokadd.experiments.cost import describe_run
    from grokadd.experiments.single_run import checked_threads, run_in_folder
    from grokadd.reports.run import summary
    from grokadd.storage.run import load_run

    threads = checked_threads(flags.threads)
    if flags.dry_run:
        print(describe_run(plan, flags.out, flags.device, threads, start_up=clock.seconds))
        return
    leads = run_in_folder(
        flags.out,
        choose_plan,
        device=flags.device,
        threads=threads,
        progress=True,
        tensorboard=flags.tensorboard,
    )
    if leads:
        print(f"{summary(load_run(flags.out))}\n\nReport: {flags.out / REPORT}")


if __name__ == "__main__":
    run_command("grokadd.run", Flags, main)
