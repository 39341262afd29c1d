"""The sweeps that a command asks for: a lone one, or a preset's with a page that compares them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.dry_run import Forecast, Prober
from smoothrate._runkit.folder import CONFIG, REPORT, RESULT, provenance
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.presentation import save_figure, table, write_csv
from smoothrate._runkit.resumable import Job
from smoothrate._runkit.storage import write_atomic, write_json
from smoothrate.curves.curve import CURVE_COLUMNS, curve_cells, trouble_lines
from smoothrate.estimators.factories import BUILT_IN, Values
from smoothrate.sweeps.analysis import Parts
from smoothrate.sweeps.presets import PRESETS, Extras
from smoothrate.sweeps.settings import KIND
from smoothrate.sweeps.spec import Spec, read_settings, resolve
from smoothrate.sweeps.sweep import Experiment, Sweep, check_refit

_KEPT_BY_A_PART = ("options", "estimators", "costly_repeats")


def comparison_tables(parts: Parts, more: Sequence[str] = ()) -> str:
    curves = [(part, r, name, curve) for part, r in parts.items() for name, curve in r.items()]
    rows = [
        [part, f"{r.theory_exponent:.3f}", name, *curve_cells(curve)]
        for part, r, name, curve in curves
    ]
    troubles = [line for p, _, name, c in curves for line in trouble_lines(f"{p}, {name}", c)]
    blocks = [table(["sweep", "theory", "estimator", *CURVE_COLUMNS], rows), *more]
    return "\n\n".join(filter(None, [*blocks, "\n".join(f"- {line}" for line in troubles)]))


class PresetSweeps(Experiment):
    """The folder above a preset's sweeps. It has no jobs of its own."""

    def __init__(self, folder: Path, preset: str, sweeps: dict[str, Sweep]) -> None:
        super().__init__(folder)
        self.preset, self.sweeps, self.parts = preset, sweeps, list(sweeps.values())
        if (found := self._found) is not None and found.get("preset") != preset:
            held = f"the preset {found['preset']}" if "preset" in found else "a single sweep"
            raise InputError(f"{folder} holds {held}, not {preset}; give another --out")

    def config(self) -> Values:
        parts = {name: sweep.config() for name, sweep in self.sweeps.items()}
        for config in parts.values():
            del config["kind"]
        earlier = (self._found or {}).get("parts", {})  # the suite may be run a problem at a time
        return {"kind": KIND, "preset": self.preset, "parts": earlier | parts}

    def records(self) -> Values:
        return {}

    def job_count(self) -> int:
        return 0

    def prepare_jobs(self) -> list[Job]:
        return []

    def forecasts(self, prober: Prober) -> list[Forecast]:
        return [
            replace(forecast, title=f"sweep {name}")
            for name, sweep in self.sweeps.items()
            for forecast in sweep.forecasts(prober)
        ]

    def has_results(self) -> bool:
        return any(sweep.has_results() for sweep in self.parts)

    def write_report(self) -> str:
        folder, preset = self.folder, PRESETS[self.preset]
        parts = {name: sweep.reported_curves() for name, sweep in self.sweeps.items()}
        extras = preset.extras(parts) if preset.extras else Extras({})
        closing = comparison_tables(parts, extras.tables)
        columns = ["sweep", "estimator", "theory", "exponent", "low", "high", "verdict", "told"]
        rows = []
        for part, result in parts.items():
            for name, curve in result.items():
                fit = [curve.exponent, *(curve.interval or (None, None)), curve.verdict]
                rows.append([part, name, result.theory_exponent, *fit, curve.told, curve.height])
        write_csv(folder / "exponents.csv", [*columns, "height"], rows)
        for name, figure in extras.figures.items():
            save_figure(figure, folder / name)
        links = ", ".join(f"[{part}]({part}/{REPORT})" for part in parts)
        images = (f"![{name}]({name}.png)" for name in extras.figures)
        page = [f"# Preset {self.preset}", preset.question, *images, closing]
        write_atomic(folder / REPORT, "\n\n".join([*page, f"Each sweep has a report: {links}.\n"]))
        records = (record for result in parts.values() for record in result.records.values())
        content = {"preset": self.preset, "parts": {part: r.to_json() for part, r in parts.items()}}
        write_json(folder / RESULT, content | extras.findings | provenance(folder, records))
        return closing


def stored_parts(config: Values) -> dict[str, Values]:
    if "parts" not in config:
        return {"": config}
    parts = config["parts"]
    if not isinstance(parts, dict) or not all(
        name.replace("-", "").replace(".", "").isalnum() and isinstance(values, dict)
        for name, values in parts.items()
    ):
        raise InputError(f"the parts in {CONFIG} are damaged; restore the file")
    return parts


def _preset_parts(folder: Path, preset: str) -> dict[str, Values]:
    """A release may retune a preset, or replace its parts. What has begun keeps its own."""
    stored = read_settings(folder / CONFIG) if (folder / CONFIG).exists() else {}
    if stored.get("preset") == preset:
        begun = stored_parts(stored)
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
    if not flags:
        return values
    merged = values | flags
    merged.pop("outgrown", None)  # a folder keeps its own, and a new one has nothing to outgrow
    is_inherited = values.get("truncation") is not None and "truncation" not in flags
    if (
        is_inherited
        and resolve(merged).is_truncated_too_soon > resolve(values).is_truncated_too_soon
    ):
        del merged["truncation"]
    return merged


def _check_obeyed(flags: Values, specs: list[Spec]) -> None:
    """Refuse a flag that nothing in these sweeps would act on."""
    names = {name for spec in specs for name in spec.estimators}
    obeying = {"costly_repeats": [name for name, entry in BUILT_IN.items() if entry.costly]}
    if names <= BUILT_IN.keys():  # a user's own estimator finds the bounds in its task
        bounded = [name for name, entry in BUILT_IN.items() if entry.bounded]
        obeying |= {"max_weight": bounded, "max_nonzeros": bounded}
    for flag, estimators in obeying.items():
        if flag in flags and names.isdisjoint(estimators):
            raise InputError(
                f"--{flag.replace('_', '-')} applies to {', '.join(estimators)}; drop it"
            )
    for flag in ("importance", "gap", "beta"):
        if flag in flags and not any(spec.is_piecewise for spec in specs):
            raise InputError(f"--{flag} belongs to piecewise targets; add --piecewise")


def open_sweeps(
    folder: Path,
    preset: str,
    config: Values | None,
    flags: Values,
    resources: Resources,
    refit: Collection[str],
) -> Experiment:
    """`flags` on top of a `config`, or else of the preset."""
    if fixed := [name.replace("_", "-") for name in PRESETS[preset].fixed if name in flags]:
        raise InputError(f"the preset {preset} sets --{fixed[0]} itself; drop one of them")
    parts = _preset_parts(folder, preset) if config is None else stored_parts(config)
    sweeps = {
        name: Sweep(folder / name, _overridden(values, flags), resources, refit=refit)
        for name, values in parts.items()
    }
    check_refit(refit, {name: None for sweep in sweeps.values() for name in sweep.sources})
    _check_obeyed(flags, [sweep.spec for sweep in sweeps.values()])
    return sweeps.get("") or PresetSweeps(folder, preset, sweeps)
