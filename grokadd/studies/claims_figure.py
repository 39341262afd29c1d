"""The figure that opens a study's report: every claim's margin at every budget."""

import math
import textwrap
from typing import TYPE_CHECKING

from grokadd.studies.claims import Verdict
from smoothrate._runkit.presentation import COLOURS, literal, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_VERDICTS = {
    "holds": (COLOURS[2], "o"),
    "negligible": (COLOURS[5], "D"),
    "fails": (COLOURS[1], "X"),
    "undecided": ("grey", "s"),
    "not testable": (COLOURS[4], "v"),
}
_COLUMNS, _LINE = 4, 44  # characters


def _draw_claim(axes: "Axes", by_budget: list[Verdict]) -> None:
    claim = by_budget[0]
    for height, found in enumerate(by_budget):
        colour, marker = _VERDICTS[found["verdict"]]
        known = [margin for margin in found["margins"] if margin is not None]
        axes.plot(known, [height + 0.25] * len(known), "|", color="black", label="one seed")
        if found["low"] is not None and found["high"] is not None:
            axes.plot([found["low"], found["high"]], [height] * 2, color=colour, linewidth=2.5)
        if found["median"] is not None:
            axes.plot(found["median"], height, marker, color=colour, label=found["verdict"])
    axes.axvline(0, color="black", linewidth=0.8)
    axes.axvspan(-claim["smallest"], claim["smallest"], color="0.9", label="too small to matter")
    if claim["published"] is not None:
        axes.axvline(claim["published"], color=COLOURS[0], linestyle="--", label="the paper")
    budgets = [f"{found['budget']:,}" if found["budget"] else "" for found in by_budget]
    axes.set_yticks(range(len(by_budget)), budgets)
    axes.set_ylim(-0.5, len(by_budget) - 0.4)
    title = (
        f"{claim['number']}. {claim['claim']}" if claim["number"] else f"{claim['claim']} (ours)"
    )
    axes.set_title(textwrap.fill(literal(title), _LINE - 9), fontsize=9, fontweight="bold")
    axes.set_xlabel(textwrap.fill(claim["measure"], _LINE), fontsize=8)
    axes.tick_params(labelsize=8)


def claims_figure(verdicts: list[Verdict]) -> "Figure":
    """A panel for each claim that has seeds, since their margins have different units."""
    by_claim: dict[str, list[Verdict]] = {}
    for found in sorted(verdicts, key=lambda found: found["number"] or math.inf):
        by_claim.setdefault(found["claim"], []).append(found)
    begun = [group for group in by_claim.values() if any(found["seeds"] for found in group)]
    panels = begun or list(by_claim.values())
    columns = min(_COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    figure = new_figure(max(7.0, 3.3 * columns), 0.7 + 2.3 * rows)
    for place, by_budget in enumerate(panels, 1):
        _draw_claim(figure.add_subplot(rows, columns, place), by_budget)
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(), entries, loc="outside upper center", ncols=2 * columns, frameon=False
    )
    figure.supylabel("budget, in steps", fontsize="medium")
    return figure
