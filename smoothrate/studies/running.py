"""What the command runs: one sweep, or a preset's sweeps and the page that compares them."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from smoothrate._runkit.checks import InputError, check_choice
from smoothrate._runkit.folder import CONFIG, REPORT, RESULT, claim, read_config, stored_config
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.presentation import save_figure, table, write_csv
from smoothrate._runkit.storage import write_atomic, write_json
from smoothrate.experiments.plan import Plan, plan_for
from smoothrate.experiments.results import Result, load_result, result_json
from smoothrate.experiments.settings import KIND
from smoothrate.experiments.sweep import Sweep, run_sweeps
from smoothrate.reports.figures import dimension_figure, smoothness_figure
from smoothrate.reports.piecewise import attention_figure, piecewise_figure, rival_table
from smoothrate.reports.sweep import (
    CURVE_COLUMNS,
    curve_cells,
    failure_lines,
    provenance,
    summary,
    write_report,
)
from smoothrate.studies.presets import FIXED, PARTS, PRESETS, QUICK, Values

_FIGURES = {
    "smoothness": smoothness_figure,
    "dimension": dimension_figure,
    "piecewise": piecewise_figure,
}
_EXPLANATIONS = {
    "smoothness": "Does the exponent follow the smoothness? Here every coordinate matters.",
    "dimension": (
        "Does the exponent ignore the dimension? Smoothness is 1 + 1.5(c·k − 1) on channel c at "
        "place k, and channels are shuffled in each repeat. Only the few roughest coordinates, "
        "about eight at the largest n, enter the target; the rest are distractors."
    ),
    "piecewise": (
        "Does attention keep the rate when the tokens that matter move with the input? No "
        "estimator but ridge is told the importance or the order."
    ),
}


@dataclass(frozen=True)
class Study:
    """`parts` holds each sweep's settings by its folder's name; a lone sweep is under ""."""

    folder: Path
    preset: str | None  # set if there are several parts
    parts: dict[str, Values]

    def plans(self) -> dict[str, Plan]:
        """Checked against what the folder holds. Nothing is written."""
        stored = stored_config(self.folder, KIND)
        if self.preset and stored is not None and stored.get("preset") != self.preset:
            held = f"the preset {stored['preset']}" if "preset" in stored else "a single sweep"
            raise InputError(f"{self.folder} holds {held}, not {self.preset}; give another --out")
        return {name: plan_for(self.folder / name, values) for name, values in self.parts.items()}


def compose(folder: Path, preset: str | None, config: Path | None, flags: Values) -> Study:
    """Flags on top of a preset or a config file."""
    if config is None:
        check_choice("preset", preset := preset or "default", PRESETS)
        named = PARTS.get(preset) or {"": QUICK if preset == "quick" else {}}
        # A release may retune a preset's constants; a part that has begun keeps its own.
        parts = {
            name: values | {"rule": {}} if (folder / name / CONFIG).exists() else values
            for name, values in named.items()
        }
    elif "parts" in (stored := read_config(config, KIND)):
        check_choice("the config's preset", preset := stored.get("preset"), PARTS)
        parts = stored["parts"]
        if not isinstance(parts, dict) or not all(
            name.replace("-", "").replace(".", "").isalnum() and isinstance(values, dict)
            for name, values in parts.items()
        ):
            raise InputError(f"the parts of {config} are damaged; restore the file")
    else:
        parts = {"": stored}
    for name in flags.keys() & FIXED.get(preset or "", ()):
        raise InputError(f"the preset {preset} sets --{name} itself; drop one of them")
    merged = {name: values | flags for name, values in parts.items()}
    return Study(folder, preset if preset in PARTS else None, merged)


def run_study(study: Study, sweeps: dict[str, Sweep], resources: Resources) -> str:
    """Fit what is missing, write the reports, and return the closing table."""
    resources.check_scheduler()
    with ExitStack() as stack:
        stack.enter_context(claim(study.folder))
        study.plans()  # another process may have come between
        if study.preset:
            configs = {name: sweep.plan.to_config() for name, sweep in sweeps.items()}
            parts = {
                name: {k: v for k, v in c.items() if k != "kind"} for name, c in configs.items()
            }
            write_json(
                study.folder / CONFIG, {"kind": KIND, "preset": study.preset, "parts": parts}
            )
            for sweep in sweeps.values():
                stack.enter_context(claim(sweep.folder))
            if any(sweep.pending() for sweep in sweeps.values()):
                (study.folder / RESULT).unlink(missing_ok=True)
        run_sweeps(list(sweeps.values()), resources, shown=True)
        results = {name: load_result(sweep.folder) for name, sweep in sweeps.items()}
        for name, result in results.items():
            write_report(sweeps[name].folder, result)
        if study.preset:
            return _write_comparison(study.folder, study.preset, results)
        return summary(results[""])


def _write_comparison(folder: Path, preset: str, results: dict[str, Result]) -> str:
    curves = [(part, r, name, curve) for part, r in results.items() for name, curve in r.items()]
    rows = [
        [part, r._plan.settings.repeats, f"{r.theory_exponent:.3f}", name, *curve_cells(curve)]
        for part, r, name, curve in curves
    ]
    closing = table(["sweep", "repeats", "theory", "estimator", *CURVE_COLUMNS], rows)
    failures = [line for p, _, name, c in curves for line in failure_lines(f"{p}, {name}", c)]
    closing += "\n" * bool(failures) + "".join(f"\n- {line}" for line in failures)
    figures = [f"![exponents]({preset}.png)"]
    if preset == "piecewise":
        closing = f"{closing}\n\n{rival_table(results)}".rstrip()
        if attention := attention_figure(list(results.values())):
            save_figure(attention, folder / "attention")
            figures.append("![attention against rank](attention.png)")
    write_csv(
        folder / "exponents.csv",
        ["sweep", "estimator", "theory", "exponent", "low", "high", "verdict"],
        (
            [part, name, r.theory_exponent, c.exponent, *(c.interval or (None, None)), c.verdict]
            for part, r, name, c in curves
        ),
    )
    save_figure(_FIGURES[preset](results), folder / preset)
    links = ", ".join(f"[{part}]({part}/{REPORT})" for part in results)
    page = [f"# Preset {preset}", _EXPLANATIONS[preset], *figures, closing]
    write_atomic(folder / REPORT, "\n\n".join([*page, f"Each sweep has a report: {links}."]) + "\n")
    records = (record for result in results.values() for record in result._records.values())
    parts = {part: result_json(result) for part, result in results.items()}
    write_json(folder / RESULT, {"preset": preset, "parts": parts} | provenance(folder, records))
    return closing
