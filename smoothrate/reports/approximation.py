"""The table and the figure of the preset `approximation`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from smoothrate._runkit.folder import REPORT, RESULT, provenance
from smoothrate._runkit.presentation import (
    curve_style,
    new_figure,
    plain_text,
    save_figure,
    table,
    write_csv,
)
from smoothrate._runkit.storage import write_atomic, write_json
from smoothrate.experiments.approximation import PRESET, ApproximationPlan, Measured, Network
from smoothrate.functions.spaces import Floats
from smoothrate.rates.power_law import exponent_of, jackknife

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("network", "asked", "repeat", "nonzeros", "max_weight", "error", "reason")
_METHOD = (
    "A constructed network is asked for an accuracy, and a trained one, which sees noiseless "
    "labels, for a bound on S. Errors are root mean squares over targets and fresh inputs. The "
    "theorem's exponent holds up to logs: a wave of frequency ω costs log ω weights, which "
    "flattens the measured slope."
)


def _exponent(means: Floats) -> float:
    nonzeros, squares = np.split(means, 2)
    return exponent_of(nonzeros, np.sqrt(squares))


def _curve(asked: tuple[float, ...], rows: list[list[Any]]) -> dict[str, Any]:
    """`rows` has a list of records for each repeat. Repeats with a failure are left out."""
    rows = [row for row in rows if all("error" in record for record in row)]
    if not rows:
        return {"exponent": None, "interval": None, "points": []}
    nonzeros, errors, weights = (
        np.array([[record[name] for record in row] for row in rows])
        for name in ("nonzeros", "error", "max_weight")
    )
    both = np.hstack([nonzeros, errors**2])
    sloped = np.ptp(nonzeros, axis=1).all() and errors.all()
    columns = {
        "asked": asked,
        "nonzeros": nonzeros.mean(0).tolist(),
        "error": np.sqrt((errors**2).mean(0)).tolist(),
        "worst_error": errors.max(0).tolist(),
        "max_weight": weights.max(0).tolist(),
    }
    return {
        "exponent": _exponent(both.mean(0)) if sloped else None,
        "interval": jackknife(_exponent, both) if sloped and len(rows) > 1 else None,
        "points": [{name: c[i] for name, c in columns.items()} for i in range(len(asked))],
    }


def _slope(curve: dict[str, Any]) -> str:
    half = f" ± {np.ptp(curve['interval']) / 2:.2f}" if curve["interval"] else ""
    return "no fit" if curve["exponent"] is None else f"{curve['exponent']:.2f}{half}"


def _figure(curves: dict[str, dict[str, Any]], a_dagger: float) -> "Figure":
    figure = new_figure(6, 4.3)
    axes = figure.subplots()
    for index, (kind, curve) in enumerate(curves.items()):
        sizes, errors = (np.array([p[k] for p in curve["points"]]) for k in ("nonzeros", "error"))
        axes.loglog(sizes, errors, label=f"{kind}: {_slope(curve)}", **curve_style(index))
        if kind == "constructed" and len(sizes):
            line = 0.6 * errors[0] * (sizes / sizes[0]) ** -a_dagger
            axes.plot(sizes, line, "--", color="grey", label=f"theory's slope: {a_dagger:.2f}")
    axes.set(xlabel="non-zero parameters S", ylabel="root mean square error")
    axes.legend(title="exponent", frameon=False, loc="lower left")
    axes.grid(alpha=0.25)
    return figure


def curves_of(plan: ApproximationPlan, records: dict[Network, Measured]) -> dict[str, Any]:
    """For each kind of network, its `exponent`, `interval` and `points`."""
    return {
        kind: _curve(
            values,
            [
                [records.get(Network(kind, i, r), {}) for i in range(len(values))]
                for r in range(plan.repeats)
            ],
        )
        for kind, values in plan.asked.items()
    }


def write_report(folder: Path, plan: ApproximationPlan, records: dict[Network, Measured]) -> str:
    asked, curves = plan.asked, curves_of(plan, records)
    rows = [
        [kind, f"{p['asked']:g}", f"{p['nonzeros']:,.0f}"]
        + [f"{p[name]:.3g}" for name in ("error", "worst_error", "max_weight")]
        for kind, curve in curves.items()
        for p in curve["points"]
    ]
    a_dagger = plan.domain.a_dagger
    slopes = "; ".join(f"{kind} {_slope(curve)}" for kind, curve in curves.items())
    reasons = {record["reason"] for record in records.values() if "reason" in record}
    closing = "\n\n".join(
        [
            f"Error falls as S to minus this power: theory {a_dagger:.2f}; {slopes}.",
            table(["network", "asked", "mean S", "error", "worst error", "B"], rows),
            *(f"- Failed, and its repeat left out: {plain_text(text)}" for text in sorted(reasons)),
        ]
    )
    write_csv(
        folder / "networks.csv",
        _COLUMNS,
        (
            [kind, asked[kind][place], repeat, *(record.get(name, "") for name in _COLUMNS[3:])]
            for (kind, place, repeat), record in sorted(records.items())
        ),
    )
    save_figure(_figure(curves, a_dagger), folder / PRESET)
    page = [f"# Preset {PRESET}", f"![error against non-zeros]({PRESET}.png)", closing, _METHOD]
    write_atomic(folder / REPORT, "\n\n".join(page) + "\n")
    result = {"preset": PRESET, "theory": {"a_dagger": a_dagger}, "networks": curves}
    write_json(folder / RESULT, result | provenance(folder, records.values()))
    return closing
