"""`python -m smoothrate.rate_experiment`: measure how fast risk falls with the sample."""

import sys
from dataclasses import dataclass
from pathlib import Path

from smoothrate._runkit.checks import InputError, check_choice
from smoothrate._runkit.command import given, resources_of, run_command
from smoothrate.sweeps.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Flags(Settings):
    """Fit estimators to random smooth targets at growing n, and test the rate n^(-2a†/(2a†+1))."""

    preset: str | None = None
    """quick, suite, suite-quick, ladder, smoothness, dimension, piecewise or approximation."""
    config: Path | None = None
    """A run's config.json to repeat; other flags override it."""
    out: Path | None = None
    """Run folder; by default runs/rate, or runs/PRESET. A rerun resumes, or extends the sweep."""
    refit: tuple[str, ...] = ()
    """Estimators to fit again; their stored fits are kept aside."""
    device: str = "auto"
    """auto, cpu or cuda."""
    workers: int | None = None
    """Processes; by default one for each core, or for each GPU."""
    threads: int | None = None
    """Threads of each worker; by default 1."""
    scheduler: str | None = None
    """Address of a Dask scheduler, to fit on its workers."""
    fit_timeout: float | None = None
    """Seconds after which a fit is stopped and counts as failed; a rerun tries it again."""
    dry_run: bool = False
    """Print the settings, the jobs and their time and memory, from trial fits; write nothing."""


def main(flags: Flags) -> None:
    from smoothrate.approximation.experiment import APPROXIMATION, Approximation
    from smoothrate.sweeps.comparison import open_sweeps
    from smoothrate.sweeps.presets import PRESETS
    from smoothrate.sweeps.spec import read_settings

    if flags.preset and flags.config:
        raise InputError("--preset and --config both give the settings; drop one")
    folder = flags.out or Path("runs", flags.preset or "rate")
    resources, typed = resources_of(flags, timeout=flags.fit_timeout), given(flags, Settings)
    config = read_settings(flags.config) if flags.config else None
    name = (config or {}).get("preset", flags.preset or "default")
    check_choice("preset", name, [*PRESETS, APPROXIMATION])
    experiment = (
        Approximation(folder, config or {}, typed | ({"refit": True} if flags.refit else {}))
        if name == APPROXIMATION
        else open_sweeps(folder, name, config, typed, resources, flags.refit)
    )
    if flags.dry_run:
        print(experiment.dry_run(resources))
        return
    print(f"{experiment.run(resources)}\n\nReport: {folder / 'report.md'}")
    if not experiment.has_results():
        message = f"all the {experiment.noun} failed; the report gives the reasons"
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    run_command("smoothrate.rate_experiment", Flags, main)
