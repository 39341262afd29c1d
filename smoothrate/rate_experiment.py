"""`python -m smoothrate.rate_experiment`: measure how fast risk falls with the sample."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.folder import read_config
from smoothrate.experiments.settings import KIND, Settings

if TYPE_CHECKING:
    from smoothrate._runkit.jobs import Resources


@dataclass(frozen=True, kw_only=True)
class Flags(Settings):
    """Fit estimators to random smooth targets at growing n, and test the rate n^(-2a†/(2a†+1))."""

    preset: str | None = None
    """quick, smoothness, dimension, piecewise or approximation; other flags override it."""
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


def _resources(flags: Flags) -> "Resources":
    from smoothrate._runkit.jobs import Resources

    return Resources(
        device=flags.device, workers=flags.workers, threads=flags.threads, scheduler=flags.scheduler
    )


def _approximation(flags: Flags, folder: Path, config: dict[str, Any]) -> str:
    from smoothrate.experiments.approximation import describe, plan_for, run_approximation

    if flags.refit:
        raise InputError("the preset approximation has no --refit; drop it")
    plan = plan_for(folder, config, given(flags, Settings))
    return (describe if flags.dry_run else run_approximation)(folder, plan, _resources(flags))


def _sweeps(flags: Flags, folder: Path) -> str:
    from smoothrate.experiments.cost import describe
    from smoothrate.experiments.sweep import Sweep, check_refit, find_sources
    from smoothrate.studies.running import compose, run_study

    study = compose(folder, flags.preset, flags.config, given(flags, Settings))
    plans = study.plans()
    estimators = dict.fromkeys(name for plan in plans.values() for name in plan.settings.estimators)
    check_refit(flags.refit, estimators)
    resources, sweeps = _resources(flags), {}
    for name, plan in plans.items():
        refit = set(flags.refit) & set(plan.settings.estimators)
        sweeps[name] = Sweep(folder / name, plan, find_sources(plan, resources), refit)
    return describe(sweeps, resources) if flags.dry_run else run_study(study, sweeps, resources)


def main(flags: Flags) -> None:
    if flags.preset and flags.config:
        raise InputError("--preset and --config both give the settings; drop one")
    folder = flags.out or Path("runs", flags.preset or "rate")
    config = read_config(flags.config, KIND) if flags.config else {}
    if config.get("preset", flags.preset) == "approximation":
        print(_approximation(flags, folder, config))
    else:
        print(_sweeps(flags, folder))
    if not flags.dry_run:
        print(f"\nReport: {folder / 'report.md'}")


if __name__ == "__main__":
    run_command("smoothrate.rate_experiment", Flags, main)
