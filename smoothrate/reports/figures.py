"""Figures of a sweep, and of the presets that compare sweeps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from smoothrate._runkit.presentation import curve_style, literal, new_figure
from smoothrate.experiments.results import Curve, Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _column(curve: Curve, name: str) -> Any:
    return np.array([point[name] for point in curve.points], dtype=float)


def _draw_curves(result: Result, axes: "Axes", unit: Any) -> None:
    for index, (name, curve) in enumerate(result.items()):
        slope = "no fit" if curve.exponent is None else f"{curve.exponent:.3f}"
        axes.errorbar(
            result._sizes,
            _column(curve, "risk") / unit,
            np.nan_to_num(_column(curve, "standard_error")) / unit,
            markersize=4,
            label=f"{literal(name)}: {slope}",
            **curve_style(index),
        )
    axes.set_xscale("log", base=2)
    axes.set(xlabel="sequences n")
    axes.grid(alpha=0.25)


def draw_risks(result: Result, axes: "Axes") -> None:
    sizes, floors = result._sizes, np.array(result._floors)
    axes.loglog(sizes, floors, "k:", label=f"floor: {result.floor_exponent:.3f}")
    # Theory gives a slope and no height, so its line is drawn clear of the floor, below it.
    theory = sizes**-result.theory_exponent
    theory *= 0.6 * np.exp(np.log(floors / theory).mean())
    axes.plot(
        sizes, theory, "--", color="grey", label=f"theory's slope: {result.theory_exponent:.3f}"
    )
    _draw_curves(result, axes, 1.0)
    axes.set(ylabel="risk")
    axes.legend(title="exponent", frameon=False, fontsize=9, loc="lower left")


def rate_figure(result: Result, title: str) -> "Figure":
    figure = new_figure(9, 4)
    figure.suptitle(title)
    risks, ratios = figure.subplots(1, 2, width_ratios=(3, 2))
    draw_risks(result, risks)
    _draw_curves(result, ratios, np.array(result._floors))
    ratios.axhline(1, color="black", linestyle=":")
    ratios.set(ylabel="risk ÷ floor")
    if ratios.get_ylim()[1] > 12:
        ratios.set_yscale("log")
    else:
        ratios.set_ylim(bottom=0)
    return figure


def _draw_exponents(axes: "Axes", places: Any, curves: list[Curve], **style: Any) -> None:
    exponents = np.array([curve.exponent for curve in curves], dtype=float)
    halves = [np.ptp(curve.interval or (0, 0)) / 2 for curve in curves]
    axes.errorbar(places, exponents, halves, capsize=3, markersize=5, **style)
    axes.grid(alpha=0.25)


def smoothness_figure(parts: Mapping[str, Result]) -> "Figure":
    figure = new_figure(6, 5)
    axes, first = figure.subplots(), next(iter(parts.values()))
    line, tolerance = np.array([0.45, 0.85]), first._plan.settings.tolerance
    axes.plot(line, line, "k:", label="theory")
    axes.fill_between(
        line, line - tolerance, line + tolerance, color="0.92", label=f"± {tolerance:g}"
    )
    for index, name in enumerate(first):
        for side, kind in enumerate(("mixed", "anisotropic")):
            results = [result for result in parts.values() if result._plan.space.kind == kind]
            nudge = 0.005 * (2 * index + side - len(first) + 0.5)  # or the markers would overlap
            _draw_exponents(
                axes,
                [result.theory_exponent + nudge for result in results],
                [result[name] for result in results],
                linestyle="none",
                markerfacecolor="white" if side else None,
                label=f"{literal(name)}, {kind}",
                **curve_style(index),
            )
    axes.set(xlabel="predicted exponent 2a†/(2a†+1)", ylabel="measured exponent, with 95% interval")
    axes.legend(frameon=False)
    return figure


def dimension_figure(parts: Mapping[str, Result]) -> "Figure":
    figure = new_figure(9, 4)
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    single = [result for result in parts.values() if result._plan.settings.outputs == 1]
    widths = {r._plan.space.a.size for r in parts.values() if r._plan.settings.outputs > 1}
    several = [result for result in parts.values() if result._plan.space.a.size in widths]
    series = (
        ("coordinates in the window", single, [r._plan.space.a.size for r in single]),
        ("outputs of a sequence", several, [r._plan.settings.outputs for r in several]),
    )
    for axes, (label, results, places) in zip(panels, series, strict=True):
        axes.axhline(results[0].theory_exponent, color="black", linestyle=":", label="theory")
        for index, name in enumerate(single[0]):
            if all(name in result for result in results):
                curves = [result[name] for result in results]
                _draw_exponents(axes, places, curves, label=literal(name), **curve_style(index))
        axes.set(xscale="log", xlabel=label)
        axes.set_xticks(places, map(str, places))
        axes.minorticks_off()
    panels[0].set(ylabel="measured exponent, with 95% interval")
    panels[1].legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="lower right")
    return figure
