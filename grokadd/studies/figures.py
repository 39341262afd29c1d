"""Each study's figures. A line is one seed."""

import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING

from grokadd.reports.figures import helix_figure
from grokadd.studies.outcomes import Runs
from grokadd.tasks.names import CELLS
from smoothrate._runkit.presentation import COLOURS, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Drawing = Callable[[Runs, dict[str, str]], "Figure | None"]  # None if its runs are missing

_LINES = {
    "train": ("training accuracy", "--"),
    "test": ("test accuracy", "-"),
    "circular": ("variance on the circle", ":"),
}
_TITLE_LINE = 25  # characters that fit over a panel


def panels(runs: Runs, titles: dict[str, str]) -> "Figure | None":
    """Learning curves, a panel for each arm that has runs."""
    titles = {arm: title for arm, title in titles.items() if runs[arm]}
    if not titles:
        return None
    columns = min(len(titles), 5 if len(titles) > 9 else 3)
    rows = -(-len(titles) // columns)
    figure = new_figure(max(6, 2.6 * columns), 1.3 + 2.1 * rows)
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, (arm, title) in zip(grid.flat, titles.items(), strict=False):
        for place, run in enumerate(runs[arm]):
            for colour, (name, (label, style)) in zip(COLOURS, _LINES.items(), strict=False):
                shown = None if place else label
                axes.plot(run.curves["step"], run.curves[name], style, color=colour, label=shown)
        if change := runs[arm][0].phase_change:
            axes.axvline(change, color="grey", linewidth=1, label="second phase begins")
        axes.set(title=textwrap.fill(title, _TITLE_LINE), ylim=(-0.02, 1.02))
        axes.grid(alpha=0.25)
    for axes in grid.flat[len(titles) :]:
        axes.remove()
    figure.supxlabel("step", fontsize="medium")
    figure.supylabel("accuracy, or fraction of variance", fontsize="medium")
    drawn = max((axes.get_legend_handles_labels() for axes in figure.axes), key=lambda h: len(h[0]))
    figure.legend(*drawn, loc="outside upper center", ncols=4, frameon=False)
    return figure


def cells_of_the_largest(runs: Runs, titles: dict[str, str]) -> "Figure | None":
    """The paper's Figure 2."""
    if not runs["64x16"]:
        return None
    figure = new_figure(8, 7)
    grid = figure.subplots(3, 3, sharex=True, sharey=True)
    for axes, cell in zip(grid.flat, CELLS, strict=True):
        for run in runs["64x16"]:
            axes.plot(run.curves["step"], run.curves[cell], color=COLOURS[1], linewidth=1)
        axes.set(title=cell, ylim=(-0.02, 1.02))
        axes.grid(alpha=0.25)
    figure.suptitle(titles["64x16"])
    figure.supxlabel("step", fontsize="medium")
    figure.supylabel("test accuracy", fontsize="medium")
    return figure


def curriculum_helix(runs: Runs, titles: dict[str, str]) -> "Figure | None":
    """The paper's Figure 3."""
    if not (runs["free"] and (first := runs["free"][0]).embeddings):
        return None
    title = f"{titles['free']} curriculum, first seed"
    return helix_figure(first.embeddings, title, verdict=first.helix["verdict"])
