"""What the command runs: a sweep, a preset's sweeps, or the approximation experiment."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path

from smoothrate._runkit.checks import InputError, check_choice
from smoothrate._runkit.dry_run import Forecast, Prober, describe, probing
from smoothrate._runkit.folder import CONFIG, read_config, stored_config
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.resumable import Job, JobFolder, completed
from smoothrate.estimators.catalogue import BUILT_IN
from smoothrate.experiments import approximation
from smoothrate.experiments.constants import Values
from smoothrate.experiments.cost import forecast
from smoothrate.experiments.plan import resolve
from smoothrate.experiments.results import Curves, read_sweep
from smoothrate.experiments.settings import KIND, Settings
from smoothrate.experiments.sweep import PATIENCE, Sweep, check_refit
from smoothrate.reports import approximation as approximation_report
from smoothrate.reports.comparison import write_comparison
from smoothrate.reports.sweep import summary, write_report
from smoothrate.studies.presets import PRESETS, stored_parts

_REPORT_SECONDS = 2.5  # of each folder
_BOUNDED = ("transformer-trained", "transformer", "transformer-plain")  # by B and S
_KEPT_BY_A_PART = ("rule", "options", "estimators", "costly_repeats")


class Study(ABC):
    """Folders of jobs, and the report that sums them up."""

    noun: str
    folders: Sequence[JobFolder]
    has_results = False  # whether any job that was asked for has succeeded, once it has run

    @abstractmethod
    def forecasts(self, prober: Prober) -> list[Forecast]: ...

    @abstractmethod
    def write_report(self) -> str:
        """Returns the closing table."""

    def run(self, resources: Resources) -> str:
        with completed(self.folders, resources, self.noun, patience=PATIENCE):
            return self.write_report()

    def dry_run(self, resources: Resources) -> str:
        for folder in self.folders:
            folder.checked_config()
        with probing(resources) as prober:
            forecasts = self.forecasts(prober)
        workers = 1 if resources.scheduler else resources.local_workers
        # This process has loaded as much as a worker has.
        overhead = 1.5 * prober.overhead + _REPORT_SECONDS * len(self.folders)
        return describe(forecasts, workers, overhead)


class _ApproximationStudy(Study):
    noun = "networks"

    def __init__(self, experiment: approximation.Approximation) -> None:
        self.experiment, self.folders = experiment, [experiment]

    def forecasts(self, prober: Prober) -> list[Forecast]:
        return [self.experiment.forecast(prober)]

    def write_report(self) -> str:
        experiment, records = self.experiment, self.experiment.records()
        self.has_results = any("error" in record for record in records.values())
        return approximation_report.write_report(experiment.folder, experiment.plan, records)


class _PresetFolder(JobFolder):
    """The folder above a preset's sweeps. It has no jobs of its own."""

    def __init__(self, folder: Path, preset: str, sweeps: dict[str, Sweep]) -> None:
        self.folder, self.preset, self._sweeps = folder, preset, sweeps

    def checked_config(self) -> Values:
        stored = stored_config(self.folder, KIND)
        if stored is not None and stored.get("preset") != self.preset:
            held = f"the preset {stored['preset']}" if "preset" in stored else "a single sweep"
            raise InputError(f"{self.folder} holds {held}, not {self.preset}; give another --out")
        parts = {name: sweep.plan.to_config() for name, sweep in self._sweeps.items()}
        for config in parts.values():
            del config["kind"]
        return {"kind": KIND, "preset": self.preset, "parts": parts}

    def job_count(self) -> int:
        return 0

    def prepare_jobs(self) -> list[Job]:
        return []


class _SweepStudy(Study):
    noun = "fits"

    def __init__(self, folder: Path, preset: str, sweeps: dict[str, Sweep]) -> None:
        self.sweeps = sweeps
        self.above = None if "" in sweeps else _PresetFolder(folder, preset, sweeps)
        self.folders = [*([self.above] if self.above else []), *sweeps.values()]

    def forecasts(self, prober: Prober) -> list[Forecast]:
        return [
            forecast(sweep, prober, f"sweep {name}" if name else "")
            for name, sweep in self.sweeps.items()
        ]

    def write_report(self) -> str:
        parts = {name: Curves(*read_sweep(sweep.folder)) for name, sweep in self.sweeps.items()}
        for name, curves in parts.items():
            sweep = self.sweeps[name]
            write_report(sweep.folder, curves)
            asked = (
                record for each in sweep.sources or curves for record in curves.records_of(each)
            )
            self.has_results |= any("risk" in record for record in asked)
        if self.above is None:
            return summary(parts[""])
        preset = PRESETS[self.above.preset]
        extras = preset.extras(parts) if preset.extras else None
        return write_comparison(
            self.above.folder, self.above.preset, preset.question, parts, extras
        )


def _preset_parts(folder: Path, preset: str) -> dict[str, Values]:
    """A release may retune a preset, or replace its parts. What has begun keeps its own."""
    stored = stored_config(folder, KIND) or {}
    if stored.get("preset") == preset:
        begun = stored_parts(folder / CONFIG, stored)
        if not begun.keys() <= PRESETS[preset].parts.keys():
            return begun
    return {
        name: {key: value for key, value in values.items() if key not in _KEPT_BY_A_PART}
        if (folder / name / CONFIG).exists()
        else values
        for name, values in PRESETS[preset].parts.items()
    }


def _overridden(values: Values, flags: Values) -> Values:
    """A config's truncation suits its own settings. If the flags outgrow it, it is chosen anew."""
    merged = values | flags
    if flags:  # a folder keeps its own, and a new one has nothing to outgrow
        merged.pop("outgrown", None)
    is_inherited = values.get("truncation") is not None and "truncation" not in flags
    if (
        is_inherited
        and resolve(merged).is_truncated_too_soon > resolve(values).is_truncated_too_soon
    ):
        del merged["truncation"]
    return merged


def _check_obeyed(flags: Values, sweeps: list[Settings]) -> None:
    """Refuse a flag that nothing in these sweeps would act on."""
    names = {name for settings in sweeps for name in settings.estimators}
    obeying = {"costly_repeats": tuple(name for name, entry in BUILT_IN.items() if entry.costly)}
    if names <= BUILT_IN.keys():  # a user's own estimator finds the bounds in its task
        obeying |= {"max_weight": _BOUNDED, "max_nonzeros": _BOUNDED}
    for flag, estimators in obeying.items():
        if flag in flags and names.isdisjoint(estimators):
            raise InputError(
                f"--{flag.replace('_', '-')} applies to {', '.join(estimators)}; drop it"
            )
    for flag in ("importance", "gap", "beta"):
        if flag in flags and not any(settings.piecewise for settings in sweeps):
            raise InputError(f"--{flag} belongs to piecewise targets; add --piecewise")


def open_study(
    folder: Path,
    preset: str | None,
    config_path: Path | None,
    flags: Values,
    resources: Resources,
    refit: Collection[str],
) -> Study:
    """`flags` on top of a preset or a config file. Nothing is written."""
    config = read_config(config_path, KIND) if config_path else {}
    preset = config.get("preset", preset or "default")
    check_choice("preset", preset, [*PRESETS, approximation.PRESET])
    if preset == approximation.PRESET:
        if refit:
            raise InputError(f"the preset {preset} has no --refit; drop it")
        return _ApproximationStudy(approximation.Approximation(folder, config, flags))
    if fixed := [name.replace("_", "-") for name in PRESETS[preset].fixed if name in flags]:
        raise InputError(f"the preset {preset} sets --{fixed[0]} itself; drop one of them")
    parts = stored_parts(config_path, config) if config_path else _preset_parts(folder, preset)
    sweeps = {
        name: Sweep(folder / name, _overridden(values, flags), resources, refit=refit)
        for name, values in parts.items()
    }
    check_refit(refit, {name: None for sweep in sweeps.values() for name in sweep.sources})
    _check_obeyed(flags, [sweep.plan.settings for sweep in sweeps.values()])
    return _SweepStudy(folder, preset, sweeps)
