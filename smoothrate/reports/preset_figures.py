"""The figures that compare the sweeps of a preset."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.presentation import curve_style, new_figure, table
from smoothrate.experiments.results import MIN_REPEATS, Curve, Curves, height_of
from smoothrate.rates.paired import Comparison, compare_risks
from smoothrate.reports.comparison import Extras, Parts
from smoothrate.reports.figures import finish_ratios, named

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NOTABLE_RISE = 1.5  # of risk ÷ floor, from the fewest coordinates to the most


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


def _mean_height(curve: Curve) -> float:
    """The geometric mean, over sizes, of risk ÷ floor."""
    return float(np.exp(np.log([height_of(point) or np.nan for point in curve.points]).mean()))


def _dimension_figure(parts: Parts) -> "Figure":
    figure = new_figure(9, 7.4)
    panels = figure.subplots(2, 2, sharex="col", sharey="row", width_ratios=(3, 2))
    single = [result for result in parts.values() if result.plan.settings.outputs == 1]
    widths = {_coordinates(r) for r in parts.values() if r.plan.settings.outputs > 1}
    several = [result for result in parts.values() if _coordinates(result) in widths]
    series = (
        ("coordinates in the window", single, [_coordinates(result) for result in single]),
        ("outputs of a sequence", several, [result.plan.settings.outputs for result in several]),
    )
    for (above, below), (label, results, places) in zip(panels.T, series, strict=True):
        below.axhline(results[0].plan.space.exponent, color="black", linestyle=":", label="theory")
        for index, (name, curve) in enumerate(_estimators(parts).items()):
            if all(name in result for result in results):
                curves, style = [result[name] for result in results], curve_style(index)
                above.plot(places, [*map(_mean_height, curves)], markersize=5, **style)
                _draw_exponents(below, places, curves, label=named(name, curve), **style)
        above.grid(True, alpha=0.25)
        below.set(xscale="log", xlabel=label)
        below.set_xticks(places, map(str, places))
        below.minorticks_off()
    for axes in panels[0]:
        finish_ratios(axes)
    panels[0, 0].set(ylabel="risk ÷ floor, geometric mean over n")
    panels[0, 1].set(ylabel="")
    panels[1, 0].set(ylabel="measured exponent, with 95% interval")
    handles = panels[1, 0].get_legend_handles_labels()
    figure.legend(*handles, frameon=False, fontsize=9, loc="outside lower center", ncols=3)
    return figure


def _answer(rise: Comparison) -> str:
    low, high = rise.risk_ratio_interval
    if rise.repeats >= MIN_REPEATS and low > _NOTABLE_RISE:
        return "yes"
    return "no" if rise.repeats >= MIN_REPEATS and high < _NOTABLE_RISE else "inconclusive"


def dimension_extras(parts: Parts) -> Extras:
    single = [result for result in parts.values() if result.plan.settings.outputs == 1]
    fewest, most = min(single, key=_coordinates), max(single, key=_coordinates)
    rows, findings = [], {}
    for name in (name for name in most if name in fewest):
        heights = (r.risks(name) / (1 if r.floors is None else r.floors) for r in (most, fewest))
        with suppress(InputError):  # under two whole repeats
            rise = compare_risks(most.sizes, *heights)
            interval, answer = rise.risk_ratio_interval, _answer(rise)
            findings[name] = {"rise": rise.risk_ratio, "interval": interval, "matters": answer}
            spread = "{:.3g} to {:.3g}".format(*interval)
            last = rise.by_size[int(most.sizes[-1])]
            rows.append([name, f"{rise.risk_ratio:.3g}", spread, f"{last:.3g}", answer])
    header = ["estimator", "rise", "95% interval", "at the largest n", "does dimension matter?"]
    rule = (
        f"The rise is risk ÷ floor at {_coordinates(most)} coordinates over that at "
        f"{_coordinates(fewest)}, as a geometric mean over n. Dimension matters if its interval "
        f"lies above {_NOTABLE_RISE}, and does not if it lies below. An answer takes "
        f"{MIN_REPEATS} repeats."
    )
    tables = [table(header, rows), rule] if rows else [rule]
    return Extras({"dimension": _dimension_figure(parts)}, tables, {"dimension": findings})
