"""Figures of one sweep."""

from typing import TYPE_CHECKING, Any

import numpy as np

from smoothrate._runkit.presentation import curve_style, literal, new_figure
from smoothrate.experiments.records import Attention
from smoothrate.experiments.results import Curve, Curves

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLUMN = (3.4, 3.7)  # inches: one column of a journal
_SHOWN_HEADS = 8


def _column(curve: Curve, name: str) -> Any:
    return np.array([dict(point)[name] for point in curve.points], dtype=float)


def named(name: str, curve: Curve) -> str:
    """For a legend: the estimator, and what it is told."""
    return f"{literal(name)} (told {curve.told})" if curve.told else literal(name)


def draw_curve(axes: "Axes", label: str, curve: Curve, index: int, unit: Any = 1.0) -> None:
    slope = "no fit" if curve.exponent is None else f"{curve.exponent:.3f}"
    axes.errorbar(
        _column(curve, "n"),
        _column(curve, "risk") / unit,
        np.nan_to_num(_column(curve, "standard_error")) / unit,
        markersize=4,
        linewidth=1.2,
        label=f"{label}: {slope}",
        **curve_style(index),
    )
    axes.set_xscale("log", base=2)
    axes.set(xlabel="sequences n")
    axes.grid(True, alpha=0.25)


def legend_below(axes: "Axes") -> None:
    """Outside the axes, where no curve can run through it."""
    axes.legend(
        title="exponent", title_fontsize=8, fontsize=8, frameon=False, labelspacing=0.3,
        loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.2,
    )  # fmt: skip


def draw_risks(result: Curves, axes: "Axes", legend: bool = True) -> None:
    sizes = result.sizes.astype(float)
    for index, (name, curve) in enumerate(result.items()):
        draw_curve(axes, named(name, curve), curve, index)
    heights = np.array([_column(curve, "risk") for curve in result.values()])
    if result.floors is not None:
        axes.plot(sizes, result.floors, "k:", label=f"floor: {result.floor_exponent:.3f}")
        heights = np.vstack([heights, result.floors])
    if (exponent := result.theory_exponent) is not None and (heights > 0).any():
        # Theory gives a slope and no height. It is an upper bound, so it is drawn above the best.
        best = np.fmin.reduce(heights[: len(result)])
        lowest = best if result.floors is None else np.fmax(best, result.floors)
        line = 3 * np.nanmax(lowest * sizes**exponent) * sizes**-exponent
        axes.plot(sizes, line, "--", color="grey", label=f"theory's slope: {exponent:.3f}")
    if (heights > 0).any():
        axes.set_yscale("log")
    axes.set(ylabel="held-out error" if result.plan.noise is None else "risk")
    if legend:
        legend_below(axes)


def finish_ratios(axes: "Axes") -> None:
    axes.axhline(1, color="black", linestyle=":")
    axes.set(ylabel="risk ÷ floor")
    if axes.get_ylim()[1] > 12:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.set_ylim(bottom=0)


def draw_ratios(result: Curves, axes: "Axes", legend: bool = True) -> None:
    for index, (name, curve) in enumerate(result.items()):
        draw_curve(axes, named(name, curve), curve, index, result.floors)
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
