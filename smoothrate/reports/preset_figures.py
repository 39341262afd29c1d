"""The figures that compare the sweeps of a preset."""

from typing import TYPE_CHECKING, Any

import numpy as np

from smoothrate._runkit.presentation import curve_style, new_figure
from smoothrate.experiments.results import Curve, Curves
from smoothrate.reports.comparison import Extras, Parts
from smoothrate.reports.figures import named

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _draw_exponents(axes: "Axes", places: Any, curves: list[Curve], **style: Any) -> None:
    exponents = np.array([curve.exponent for curve in curves], dtype=float)
    halves = [np.ptp(curve.interval or (0, 0)) / 2 for curve in curves]
    axes.errorbar(places, exponents, halves, capsize=3, markersize=5, **style)
    axes.grid(True, alpha=0.25)


def _estimators(parts: Parts) -> dict[str, Curve]:
    """Each estimator of any part, with one of its curves."""
    return {name: curve for result in parts.values() for name, curve in result.items()}


def smoothness_extras(parts: Parts) -> Extras:
    figure = new_figure(7, 5.5)
    axes, estimators = figure.subplots(), _estimators(parts)
    line, tolerance = np.array([0.45, 0.85]), next(iter(parts.values())).plan.settings.tolerance
    axes.plot(line, line, "k:", label="theory")
    axes.fill_between(
        line, line - tolerance, line + tolerance, color="0.92", label=f"± {tolerance:g}"
    )
    for index, (name, curve) in enumerate(estimators.items()):
        for side, kind in enumerate(("mixed", "anisotropic")):
            results = [r for r in parts.values() if r.plan.space.kind == kind and name in r]
            nudge = 0.005 * (2 * index + side - len(estimators) + 0.5)  # or markers would overlap
            _draw_exponents(
                axes,
                [result.plan.space.exponent + nudge for result in results],
                [result[name] for result in results],
                linestyle="none",
                markerfacecolor="white" if side else None,
                label=f"{named(name, curve)}, {kind}",
                **curve_style(index),
            )
    axes.set(xlabel="predicted exponent 2a†/(2a†+1)", ylabel="measured exponent, with 95% interval")
    axes.legend(frameon=False, fontsize=8.5, loc="upper left")
    return Extras({"smoothness": figure})


def _coordinates(result: Curves) -> int:
    return result.plan.space.a.size


def dimension_extras(parts: Parts) -> Extras:
    figure = new_figure(9, 4.6)
    panels = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    single = [result for result in parts.values() if result.plan.settings.outputs == 1]
    widths = {_coordinates(r) for r in parts.values() if r.plan.settings.outputs > 1}
    several = [result for result in parts.values() if _coordinates(result) in widths]
    series = (
        ("coordinates in the window", single, [_coordinates(result) for result in single]),
        ("outputs of a sequence", several, [result.plan.settings.outputs for result in several]),
    )
    for axes, (label, results, places) in zip(panels, series, strict=True):
        axes.axhline(results[0].plan.space.exponent, color="black", linestyle=":", label="theory")
        for index, (name, curve) in enumerate(_estimators(parts).items()):
            if all(name in result for result in results):
                curves = [result[name] for result in results]
                _draw_exponents(
                    axes, places, curves, label=named(name, curve), **curve_style(index)
                )
        axes.set(xscale="log", xlabel=label)
        axes.set_xticks(places, map(str, places))
        axes.minorticks_off()
    panels[0].set(ylabel="measured exponent, with 95% interval")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, frameon=False, fontsize=9, loc="outside lower center", ncols=3)
    return Extras({"dimension": figure})
