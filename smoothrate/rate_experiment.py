"""`python -m smoothrate.rate_experiment`: measure how fast risk falls with the sample."""

from dataclasses import dataclass
from pathlib import Path

from smoothrate._runkit.command import given, run_command
from smoothrate.sweep_settings import Settings


@dataclass(frozen=True, kw_only=True)
class Flags(Settings):
    """Fit estimators to random smooth targets at growing n, and test the rate n^(-2a†/(2a†+1))."""

    preset: str | None = None
    """quick, smoothness or dimension; other flags override it."""
    config: Path | None = None
    """A run's config.json to repeat; other flags override it."""
    out: Path | None = None
    """Run folder; by default runs/rate, or runs/PRESET. A rerun goes on, or extends the sweep."""
    refit: tuple[str, ...] = ()
    """Estimators to fit again, even if their code looks the same."""
    device: str = "auto"
    """auto, cpu or cuda."""
    workers: int | None = None
    """Processes; by default one for each core, or for each GPU."""
    threads: int | None = None
    """Threads of each worker; by default 1."""
    scheduler: str | None = None
    """Address of a Dask scheduler, to fit on its workers."""
    dry_run: bool = False
    """Print the settings, the jobs and an estimate of time and memory, and write nothing."""


def main(flags: Flags) -> None:
    from smoothrate._runkit.jobs import Resources
    from smoothrate.estimate import describe
    from smoothrate.study import compose, run_study
    from smoothrate.sweep import Sweep, check_refit, find_sources

    settings = given(flags, Settings)
    folder = flags.out or Path("runs", flags.preset or "rate")
    study = compose(folder, flags.preset, flags.config, settings)
    plans = study.plans()
    estimators = dict.fromkeys(name for plan in plans.values() for name in plan.settings.estimators)
    check_refit(flags.refit, estimators)
    resources = Resources(
        device=flags.device, workers=flags.workers, threads=flags.threads, scheduler=flags.scheduler
    )
    sweeps = {}
    for name, plan in plans.items():
        refit = set(flags.refit) & set(plan.settings.estimators)
        sweeps[name] = Sweep(folder / name, plan, find_sources(plan, resources), refit)
    if flags.dry_run:
        print(describe(sweeps, resources))
    else:
        print(f"{run_study(study, sweeps, resources)}\n\nReport: {folder / 'report.md'}")


if __name__ == "__main__":
    run_command("smoothrate.rate_experiment", Flags, main)
