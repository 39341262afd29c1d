"""The page that compares the sweeps of a preset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smoothrate._runkit.folder import REPORT, RESULT, provenance
from smoothrate._runkit.presentation import save_figure, table, write_csv
from smoothrate._runkit.storage import write_atomic, write_json
from smoothrate.experiments.results import Curves
from smoothrate.reports.tables import CURVE_COLUMNS, curve_cells, trouble_lines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Parts = Mapping[str, Curves]


@dataclass(frozen=True)
class Extras:
    figures: dict[str, "Figure"]  # by file name
    tables: Sequence[str] = ()
    findings: dict[str, Any] = field(default_factory=dict)  # for result.json


def comparison_tables(parts: Parts, more: Sequence[str] = ()) -> str:
    curves = [(part, r, name, curve) for part, r in parts.items() for name, curve in r.items()]
    rows = [
        [part, f"{r.theory_exponent:.3f}", name, *curve_cells(curve)]
        for part, r, name, curve in curves
    ]
    troubles = [line for p, _, name, c in curves for line in trouble_lines(f"{p}, {name}", c)]
    blocks = [table(["sweep", "theory", "estimator", *CURVE_COLUMNS], rows), *more]
    return "\n\n".join(filter(None, [*blocks, "\n".join(f"- {line}" for line in troubles)]))


def write_comparison(
    folder: Path, preset: str, question: str, parts: Parts, extras: Extras | None
) -> str:
    """Returns the closing tables."""
    extras = extras or Extras({})
    closing = comparison_tables(parts, extras.tables)
    columns = ["sweep", "estimator", "theory", "exponent", "low", "high", "verdict", "told"]
    exponents = []
    for part, result in parts.items():
        for name, curve in result.items():
            fit = [curve.exponent, *(curve.interval or (None, None)), curve.verdict]
            exponents.append([part, name, result.theory_exponent, *fit, curve.told, curve.height])
    write_csv(folder / "exponents.csv", [*columns, "height"], exponents)
    for name, figure in extras.figures.items():
        save_figure(figure, folder / name)
    links = ", ".join(f"[{part}]({part}/{REPORT})" for part in parts)
    images = (f"![{name}]({name}.png)" for name in extras.figures)
    page = [f"# Preset {preset}", question, *images, closing, f"Each sweep has a report: {links}."]
    write_atomic(folder / REPORT, "\n\n".join(page) + "\n")
    records = (record for result in parts.values() for record in result.records.values())
    content = {"preset": preset, "parts": {part: r.to_json() for part, r in parts.items()}}
    write_json(folder / RESULT, content | extras.findings | provenance(folder, records))
    return closing
