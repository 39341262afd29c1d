"""A curve as a row of a table, and what went wrong in it."""

from collections import Counter

from smoothrate._runkit.presentation import plain_text
from smoothrate.experiments.results import Curve, Point, height_of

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
