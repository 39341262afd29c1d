"""A sweep's tables and files, built from its records alone."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from smoothrate._runkit.folder import REPORT, RESULT
from smoothrate._runkit.presentation import plain_text, save_figure, table, write_csv
from smoothrate._runkit.provenance import environment
from smoothrate._runkit.storage import DamagedFile, read_json, write_atomic, write_json
from smoothrate.experiments.records import Record
from smoothrate.experiments.results import Curve, Result, result_json
from smoothrate.reports.figures import rate_figure
from smoothrate.reports.piecewise import attention_figure

CURVE_COLUMNS = ("exponent", "95% interval", "risk ÷ floor, 3 largest n", "verdict")
_FIT_COLUMNS = ("estimator", "n", "repeat", "risk", "status", "reason")
_METHOD = (
    "An exponent is minus the log-log slope of the mean risk, and its interval leaves out whole "
    "repeats in turn. The theorem's log factor cannot be told from the exponent at these sizes, so "
    "the fit is a pure power. No estimator's risk can lie below the floor on average over targets; "
    "a mean of a few repeats can. Error bars are standard errors."
)


def _title(result: Result) -> str:
    space, settings = result._plan.space, result._plan.settings
    return (
        f"{'piecewise ' * settings.piecewise}{space.kind} space, a† = {result.a_dagger:.3g}, "
        f"{space.a.size} coordinates, σ = {settings.noise:g}, {settings.repeats} repeats"
    )


def _ratio(point: dict[str, Any]) -> str:
    return "–" if point["risk"] is None else f"{point['risk'] / point['floor']:.2f}"


def curve_cells(curve: Curve) -> list[str]:
    ratios = ", ".join(map(_ratio, curve.points[-3:]))
    if curve.exponent is None or curve.interval is None:
        return ["–", "–", ratios, curve.verdict]
    return [
        f"{curve.exponent:.3f}",
        "{:.3f} to {:.3f}".format(*curve.interval),
        ratios,
        curve.verdict,
    ]


def failure_lines(name: str, curve: Curve) -> list[str]:
    counts = Counter((failure["status"], failure["reason"]) for failure in curve.failures)
    return [
        plain_text(f"{name}: {count} fit(s) {status}: {reason[:300]}")
        for (status, reason), count in counts.most_common(5)
    ]


def summary(result: Result) -> str:
    """The closing table, and whatever a reader must know before trusting it."""
    rows = [[name, *curve_cells(curve)] for name, curve in result.items()]
    notes = result._plan.cautions()
    for name, curve in result.items():
        notes.append(plain_text(f"{name}: {curve.reason}."))
        notes += [plain_text(f"{name}: {curve.warning}.")] if curve.warning else []
        notes += failure_lines(name, curve)
    return (
        f"{_title(result)}. Theory gives the exponent {result.theory_exponent:.3f}, and the floor "
        f"has {result.floor_exponent:.3f}.\n\n{table(['estimator', *CURVE_COLUMNS], rows)}\n\n"
        + "\n".join(f"- {note}" for note in notes)
    )


def _risk_table(result: Result) -> str:
    def cell(point: dict[str, Any]) -> str:
        return "–" if point["risk"] is None else f"{point['risk']:.3g} ({_ratio(point)}×)"

    rows = [
        [f"{n:,}", f"{floor:.3g}", *(cell(curve.points[i]) for curve in result.values())]
        for i, (n, floor) in enumerate(zip(result._sizes, result._floors, strict=True))
    ]
    return table(["n", "floor", *result], rows)


def _diagnostics(result: Result) -> list[str]:
    fits = [record for record in result._records.values() if record["status"] == "ok"]
    notes = []
    if fits:
        norm, sup = (np.median([fit[key] for fit in fits]) for key in ("target_norm", "target_sup"))
        notes.append(
            f"A target has {result._plan.terms:,} terms. The median norm ρ is {norm:.3g} and the "
            f"median sup|F| on the test inputs {sup:.3g}: in the unit ball, the noise would be σ/ρ."
        )
    for name, curve in result.items():
        mine = [fit for fit in fits if fit["estimator"] == name]
        if paired := curve.versus_ridge:
            notes.append(
                f"{name}: its exponent less ridge's, on the same draws, is "
                + "{:+.3f} ({:+.3f} to {:+.3f}).".format(paired["difference"], *paired["interval"])
            )
        if sized := [
            fit["details"] for fit in mine if {"nonzeros", "max_weight"} <= {*fit["details"]}
        ]:
            weight, count = (max(size[key] for size in sized) for key in ("max_weight", "nonzeros"))
            notes.append(
                f"{name}: every fit lies in the class with B = {weight:.3g}, S = {count:,}."
            )
        if last := sum(bool(fit["details"].get("best_is_last")) for fit in mine):
            notes.append(f"{name}: in {last} of {len(mine)} fits the last checkpoint was the best.")
    return [f"- {plain_text(note)}" for note in notes]


def provenance(folder: Path, records: Iterable[Record]) -> dict[str, Any]:
    """Versions, device and wall time. A rebuilt report keeps the versions that did the fitting."""
    records, facts = list(records), environment()
    if (folder / RESULT).exists():
        try:
            stored = read_json(folder / RESULT)
            facts = {name: stored.get(name, value) for name, value in facts.items()}
        except DamagedFile:
            pass  # it is being rewritten from the records
    devices = sorted({record["device"] for record in records if "device" in record})
    seconds = sum(record.get("wall_seconds", 0) for record in records)
    return facts | {"device": "+".join(devices) or "none", "wall_seconds": seconds}


def write_report(folder: Path, result: Result) -> None:
    records = [record for _, record in sorted(result._records.items())]
    rows = ([record.get(column, "") for column in _FIT_COLUMNS] for record in records)
    write_csv(folder / "fits.csv", _FIT_COLUMNS, rows)
    save_figure(rate_figure(result, _title(result)), folder / "rate")
    parts = [
        "# How fast does the risk fall?",
        summary(result),
        "![risk against n](rate.png)",
        _METHOD,
        "## Mean risk, and its multiple of the floor",
        _risk_table(result),
        "## Diagnostics",
        "\n".join(_diagnostics(result)) or "No fit succeeded.",
    ]
    if attention := attention_figure([result]):
        save_figure(attention, folder / "attention")
        parts += ["## What the heads found", "![attention against rank](attention.png)"]
    write_atomic(folder / REPORT, "\n\n".join(parts) + "\n")
    write_json(folder / RESULT, result_json(result) | provenance(folder, records))
