"""A sweep's tables, figures and files, built from its records alone."""

import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from smoothrate._runkit.folder import REPORT, RESULT, provenance
from smoothrate._runkit.presentation import (
    COLOURS,
    literal,
    new_figure,
    plain_text,
    save_figure,
    table,
    write_csv,
)
from smoothrate._runkit.storage import write_atomic, write_json
from smoothrate.curves.curve import (
    CURVE_COLUMNS,
    Curve,
    Point,
    column_of,
    curve_cells,
    draw_curve,
    finish_ratios,
    floor_multiple,
    legend_below,
    named,
    trouble_lines,
)
from smoothrate.estimators.factories import BUILT_IN
from smoothrate.spaces.piecewise import Piecewise
from smoothrate.spaces.piecewise_report import attention_figure
from smoothrate.spaces.random_targets import SpaceProblem
from smoothrate.sweeps.analysis import Curves
from smoothrate.sweeps.fits import Attention

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


COLUMN = (3.4, 3.7)  # inches: one column of a journal
_SHOWN_HEADS = 8
_FIRST_STYLED = ("transformer-trained", "transformer", "ridge", "splines", "transformer-stock")
_BUILT_IN_STYLES = {name: k for k, name in enumerate(dict.fromkeys([*_FIRST_STYLED, *BUILT_IN]))}
_SPARE_STYLES = len(COLOURS) - len(BUILT_IN)


def styles_of(names: Iterable[str]) -> dict[str, int]:
    """An estimator's style follows from its name, so that it is the same in every figure."""
    styles = {name: _BUILT_IN_STYLES.get(name, -1) for name in names}
    for name in sorted(name for name, style in styles.items() if style < 0):
        first = zlib.crc32(name.encode())
        spare = [len(BUILT_IN) + (first + k) % _SPARE_STYLES for k in range(_SPARE_STYLES)]
        styles[name] = next((s for s in spare if s not in styles.values()), len(styles) + first)
    return styles


def _draw_curves(result: Curves, axes: "Axes", names: Iterable[str], unit: Any = 1.0) -> None:
    styles = styles_of(result)
    for name in names:
        draw_curve(axes, named(name, result[name]), result[name], styles[name], unit)


def draw_risks(
    result: Curves, axes: "Axes", legend: bool = True, only: Sequence[str] | None = None
) -> None:
    sizes, names = result.sizes.astype(float), only or list(result)
    _draw_curves(result, axes, names)
    heights = np.array([column_of(result[name], "risk") for name in names])
    if result.floors is not None:
        axes.plot(sizes, result.floors, "k:", label=f"floor: {result.floor_exponent:.3f}")
        heights = np.vstack([heights, result.floors])
    if (exponent := result.theory_exponent) is not None and (heights > 0).any():
        # Theory gives a slope and no height. It is an upper bound, so it is drawn above the best.
        best = np.fmin.reduce(heights[: len(names)])
        lowest = best if result.floors is None else np.fmax(best, result.floors)
        line = 3 * np.nanmax(lowest * sizes**exponent) * sizes**-exponent
        axes.plot(sizes, line, "--", color="grey", label=f"theory's slope: {exponent:.3f}")
    if (heights > 0).any():
        axes.set_yscale("log")
    axes.set(ylabel="held-out error" if result.spec.draws.noise is None else "risk")
    if legend:
        legend_below(axes)


def draw_ratios(
    result: Curves, axes: "Axes", legend: bool = True, only: Sequence[str] | None = None
) -> None:
    _draw_curves(result, axes, only or result, result.floors)
    finish_ratios(axes)
    if legend:
        legend_below(axes)


def rate_figure(result: Curves, title: str) -> "Figure":
    figure = new_figure(5.5 if result.floors is None else 9, 4.3 + 0.1 * len(result))
    figure.suptitle(title, fontsize=11)
    panels = figure.subplots(1, 1 if result.floors is None else 2, squeeze=False)[0]
    draw_risks(result, panels[0], legend=False)
    if result.floors is not None:
        draw_ratios(result, panels[1], legend=False)
    figure.legend(
        *panels[0].get_legend_handles_labels(), title="exponent", frameon=False, fontsize=9,
        loc="outside lower center", ncols=len(panels),
    )  # fmt: skip
    return figure


def offsets_figure(history: list[Attention], title: str) -> "Figure":
    """Each head's attention on each offset, through training."""
    steps = [row["step"] for row in history]
    weights = np.array([row["weights"] for row in history])[:, :_SHOWN_HEADS]
    _, heads, window = weights.shape
    columns = min(heads, 4)
    rows = -(-heads // columns)
    figure = new_figure(max(5, 1.2 + 2.3 * columns), 0.8 + 2.1 * rows)
    figure.suptitle(title, fontsize=10)
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    offsets = np.arange(window) - window // 2
    for head, axes in enumerate(panels.flat):
        if head >= heads:
            axes.remove()
            continue
        mesh = axes.pcolormesh(steps, offsets, weights[:, head].T, vmin=0, vmax=1, cmap="Blues")
        axes.set_title(f"head {head + 1}", fontsize=9)
        axes.set_xscale("symlog", linthresh=2)
        axes.set(xlim=(0, steps[-1]), yticks=offsets[:: max(1, window // 4)])
    figure.supxlabel("step", fontsize=10)
    figure.supylabel("offset", fontsize=10)
    figure.colorbar(mesh, ax=figure.axes, label="attention weight")
    return figure


_FIT_COLUMNS = ("estimator", "n", "repeat", "risk", "status", "reason")
_METHOD = (
    "An exponent is minus the log-log slope of the mean risk, and its interval leaves out whole "
    "repeats in turn. Error bars are standard errors."
)
_FLOOR = (
    " The theorem's log factor cannot be told from the exponent at these sizes, so the fit is a "
    "pure power. No estimator's risk can lie below the floor on average over targets; a mean of a "
    "few repeats can."
)


def _title(result: Curves) -> str:
    spec = result.spec
    noise = "" if spec.draws.noise is None else f", σ = {spec.draws.noise:g}"
    return f"{spec.problem.title}{noise}, {spec.repeats} repeats"


def _opening(result: Curves) -> str:
    text, problem = f"{_title(result)}.", result.spec.problem
    if result.theory_exponent is not None:
        floor = "" if result.floors is None else f", and the floor has {result.floor_exponent:.3f}"
        text += f" Theory gives the exponent {result.theory_exponent:.3f}{floor}."
    if isinstance(problem, SpaceProblem):
        token = "top-ranked" if isinstance(problem.space, Piecewise) else "centre"
        token = "roughest" if problem.permute_coordinates else token
        text += (
            " Of the targets' expected variance, {centre:.1%} is in the {token} token alone, "
            "{other_additive:.1%} in other single tokens and {interactions:.1%} in interactions."
        ).format(token=token, **problem.variance_shares())
    return text


def _remarks(name: str, curve: Curve) -> list[str]:
    remarks = [curve.reason]
    if curve.paired:
        remarks.append("its exponent is that of its ratio to ridge, plus ridge's over all repeats")
    if fit := curve.irreducible:
        remarks.append(
            "with an irreducible error of {:.4g}, the exponent is {:.3f} ({:.3f} to {:.3f})".format(
                fit["error"], fit["exponent"], *fit["interval"]
            )
        )
    elif curve.warning:
        remarks.append(curve.warning)
    return [plain_text(f"{name}: {remark}.") for remark in remarks]


def summary(result: Curves) -> str:
    """The closing table, and whatever a reader must know before trusting it."""
    rows = [[name, *curve_cells(curve)] for name, curve in result.items()]
    notes = result.spec.cautions()
    for name, curve in result.items():
        notes += _remarks(name, curve) + trouble_lines(name, curve)
    listed = "\n".join(f"- {note}" for note in notes)
    return f"{_opening(result)}\n\n{table(['estimator', *CURVE_COLUMNS], rows)}\n\n{listed}"


def _risk_table(result: Curves) -> str:
    def cell(point: Point) -> str:
        multiple = "" if point["floor"] is None else f" ({floor_multiple(point)}×)"
        return "–" if point["risk"] is None else f"{point['risk']:.3g}{multiple}"

    columns = {"n": [f"{n:,}" for n in result.sizes]}
    if result.floors is not None:
        columns["floor"] = [f"{floor:.3g}" for floor in result.floors]
    curves = [[cell(point) for point in curve.points] for curve in result.values()]
    return table([*columns, *result], zip(*columns.values(), *curves, strict=True))


def _diagnostics(result: Curves) -> list[str]:
    fits = [record for record in result.records.values() if record["status"] == "ok"]
    notes = [] if fits else ["No fit succeeded."]
    sizes = [(fit["target_norm"], fit["target_sup"]) for fit in fits if "target_norm" in fit]
    if sizes and isinstance(result.spec.problem, SpaceProblem):
        norm, sup = np.median(sizes, axis=0)
        notes.append(
            f"A target has {result.spec.problem.terms:,} terms. The median norm ρ is {norm:.3g} "
            f"and the median sup|F| on the test inputs {sup:.3g}: in the unit ball, the noise "
            "would be σ/ρ."
        )
    for name, curve in result.items():
        details = [fit["details"] for fit in fits if fit["estimator"] == name]
        if paired := curve.versus_ridge:
            notes.append(
                f"{name}: its exponent minus ridge's, on the same draws, is "
                + "{:+.3f} ({:+.3f} to {:+.3f}).".format(paired["difference"], *paired["interval"])
            )
        if sized := [each for each in details if {"nonzeros", "max_weight"} <= each.keys()]:
            weight, count = (max(size[key] for size in sized) for key in ("max_weight", "nonzeros"))
            notes.append(
                f"{name}: every fit lies in the class with B = {weight:.3g}, S = {count:,}."
            )
        if last := sum(bool(each.get("best_is_last")) for each in details):
            notes.append(
                f"{name}: in {last} of {len(details)} fits the last checkpoint was the best."
            )
    return [f"- {plain_text(note)}" for note in notes]


def _attention_sections(folder: Path, result: Curves) -> list[str]:
    sections = []
    if by_rank := attention_figure(result):
        save_figure(by_rank, folder / "attention")
        sections += ["## What the heads found", "![attention against rank](attention.png)"]
    traced = [record for record in result.records.values() if "attention_history" in record]
    if traced:
        fit = max(traced, key=lambda record: record["n"])
        title = f"{literal(fit['estimator'])}, n = {fit['n']:,}, first repeat"
        save_figure(offsets_figure(fit["attention_history"], title), folder / "offsets")
        sections += ["## Where the heads look", "![attention through training](offsets.png)"]
    return sections


def write_report(folder: Path, result: Curves) -> None:
    records = [record for _, record in sorted(result.records.items())]
    rows = ([record.get(column, "") for column in _FIT_COLUMNS] for record in records)
    write_csv(folder / "fits.csv", _FIT_COLUMNS, rows)
    save_figure(rate_figure(result, _title(result)), folder / "rate")
    has_floor = result.floors is not None
    parts = [
        "# How fast does the risk fall?",
        summary(result),
        "![risk against n](rate.png)",
        _METHOD + _FLOOR if has_floor else _METHOD,
        "## Mean risk, and its multiple of the floor" if has_floor else "## Mean risk",
        _risk_table(result),
    ]
    if diagnostics := _diagnostics(result):
        parts += ["## Diagnostics", "\n".join(diagnostics)]
    parts += _attention_sections(folder, result)
    write_atomic(folder / REPORT, "\n\n".join(parts) + "\n")
    write_json(folder / RESULT, result.to_json() | provenance(folder, records))
