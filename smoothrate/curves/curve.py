"""One estimator's learning curve: its verdict, its row in a table and its line in a figure."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from smoothrate._runkit.presentation import curve_style, literal, plain_text
from smoothrate.curves.power_law import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIN_REPEATS = 5


class Point(TypedDict):
    n: int
    risk: float | None  # the mean
    standard_error: float | None
    floor: float | None
    fits: int


class FailedFit(TypedDict):
    n: int
    repeat: int
    status: str
    reason: str


class Difference(TypedDict):
    difference: float
    interval: Interval


class Irreducible(TypedDict):
    error: float
    exponent: float
    interval: Interval


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One estimator's result. `exponent` is None if fewer than three sizes have a fit."""

    exponent: float | None
    interval: Interval | None
    verdict: str | None  # consistent, slower, catching up, faster, inconclusive; None if no theory
    height: float | None  # risk ÷ floor at the largest n with a fit; None if there is no floor
    reason: str
    points: list[Point]
    failures: list[FailedFit]
    told: str  # what it knows beyond its sample; empty for a user's own
    cut_short: int  # fits that were still improving when their steps ran out
    repeats: int
    paired: bool = False  # whether ridge's further repeats have steadied the exponent
    warning: str | None = None
    versus_ridge: Difference | None = None  # of exponents, on the same draws
    irreducible: Irreducible | None = None  # for a data set: the fit that allows for its noise


def judge(
    interval: Interval, theory: float, tolerance: float, gaining_on: str | None = None
) -> tuple[str, str]:
    """`gaining_on` names the lower bound that the risk surely falls towards, if there is one."""
    band = f"theory ± {tolerance:g}"
    if theory - tolerance <= interval[0] and interval[1] <= theory + tolerance:
        return "consistent", f"the interval lies inside {band}"
    if interval[1] < theory - tolerance:
        return "slower", (
            f"the interval lies below {band}. That is slower than the pure power, and does not "
            "refute a bound that holds up to logs"
        )
    if interval[0] > theory + tolerance and gaining_on:
        return "catching up", (
            f"the interval lies above {band}, but the risk is only closing in on {gaining_on}, "
            "which it cannot pass. That is a poor start, and no faster rate"
        )
    if interval[0] > theory + tolerance:
        return "faster", f"the interval lies above {band}, which an upper bound allows"
    return "inconclusive", f"the interval crosses an edge of {band}; more repeats would narrow it"


def height_of(point: Point) -> float | None:
    risk, floor = point["risk"], point["floor"]
    return None if risk is None or floor is None else risk / floor


CURVE_COLUMNS = (
    "is told", "repeats", "exponent", "95% interval", "risk ÷ floor, 3 largest n", "verdict"
)  # fmt: skip


def floor_multiple(point: Point) -> str:
    return "–" if (height := height_of(point)) is None else f"{height:.2f}"


def verdict_at_height(curve: Curve) -> str:
    """A slope means little without its height."""
    if curve.verdict is None or curve.height is None:
        return curve.verdict or "–"
    digits = 1 if curve.height < 10 else 0
    return f"{curve.verdict}, at {curve.height:,.{digits}f} times the floor"


def curve_cells(curve: Curve) -> list[str]:
    has_floor = curve.points[0]["floor"] is not None
    return [
        curve.told or "your choice",
        str(curve.repeats),
        "–" if curve.exponent is None else f"{curve.exponent:.3f}",
        "–" if curve.interval is None else "{:.3f} to {:.3f}".format(*curve.interval),
        ", ".join(map(floor_multiple, curve.points[-3:])) if has_floor else "–",
        verdict_at_height(curve),
    ]


def trouble_lines(name: str, curve: Curve) -> list[str]:
    counts = Counter((failure["status"], failure["reason"]) for failure in curve.failures)
    lines = [
        f"{name}: {count} fit(s) {status}: {reason[:300]}"
        for (status, reason), count in counts.most_common(5)
    ]
    if curve.cut_short:
        lines.append(
            f"{name}: {curve.cut_short} fit(s) were cut short, with the held-out loss still "
            "falling. The curve may measure the budget; give more steps."
        )
    return [plain_text(line) for line in lines]


def column_of(curve: Curve, name: str) -> Any:
    return np.array([dict(point)[name] for point in curve.points], dtype=float)


def named(name: str, curve: Curve) -> str:
    """For a legend: the estimator, and what it is told."""
    return f"{literal(name)} (told {curve.told})" if curve.told else literal(name)


def draw_curve(axes: "Axes", label: str, curve: Curve, index: int, unit: Any = 1.0) -> None:
    slope = "no fit" if curve.exponent is None else f"{curve.exponent:.3f}"
    axes.errorbar(
        column_of(curve, "n"),
        column_of(curve, "risk") / unit,
        np.nan_to_num(column_of(curve, "standard_error")) / unit,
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


def finish_ratios(axes: "Axes") -> None:
    axes.axhline(1, color="black", linestyle=":")
    axes.set(ylabel="risk ÷ floor")
    if axes.get_ylim()[1] > 12:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.set_ylim(bottom=0)
