"""`python -m grokadd.run`: train one model."""

import json
from dataclasses import dataclass
from pathlib import Path

from grokadd.config.settings import Plan, Settings, plan_for
from smoothrate._runkit.command import given, run_command


@dataclass(frozen=True, kw_only=True)
class Flags(Settings):
    """Train a transformer on three-digit addition; report its accuracy by cell and its helix."""

    out: Path = Path("runs/addition")
    """Run folder. The same command on the same folder goes on where it stopped."""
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


def _describe(plan: Plan, device: str, threads: int) -> str:
    from grokadd.experiments.cost import estimate_cost
    from smoothrate._runkit.presentation import duration

    seconds, memory = estimate_cost(plan, device, threads)
    return (
        f"{json.dumps(plan.to_config(), indent=1)}\n"
        f"jobs: 1 training run of up to {plan.steps:,} steps on {device}\n"
        f"estimate: {duration(seconds)}, {memory / 2**30:.1f} GiB of memory"
    )


def main(flags: Flags) -> None:
    settings = given(flags, Settings)
    plan = plan_for(flags.out, settings, flags.config)  # refuses bad input before torch loads

    from grokadd.experiments.single_run import checked_threads, run_in_folder
    from grokadd.reports.run import summary
    from grokadd.storage.run import load_run
    from smoothrate._runkit.device import resolve_device

    if flags.dry_run:
        print(_describe(plan, resolve_device(flags.device), checked_threads(flags.threads)))
        return
    where = (flags.out, settings, flags.config, flags.device, flags.threads)
    if run_in_folder(*where, on_eval=None, progress=True, tensorboard=flags.tensorboard):
        print(f"{summary(load_run(flags.out))}\n\nReport: {flags.out / 'report.md'}")


if __name__ == "__main__":
    run_command("grokadd.run", Flags, main)
