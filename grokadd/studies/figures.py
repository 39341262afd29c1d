"""Each study's figures. A line is one seed."""

from typing import TYPE_CHECKING

from grokadd.reports.figures import accuracy_figure, helix_figure
from grokadd.studies.design import BASELINE, STUDIES
from grokadd.studies.tables import Runs
from smoothrate._runkit.presentation import COLOURS, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LINES = {
    "train": ("training accuracy", "--"),
    "test": ("test accuracy", "-"),
    "helix_r2": ("helix R², T = 10", ":"),
}


def _panels(runs: Runs, titles: dict[str, str]) -> "Figure":
    columns = min(len(titles), 5 if len(titles) > 6 else 3)
    rows = -(-len(titles) // columns)
    figure = new_figure(max(6, 2.6 * columns), 1.3 + 2.1 * rows)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, (arm, title) in zip(panels.flat, titles.items(), strict=False):
        for place, run in enumerate(runs[arm]):
            for colour, (name, (label, style)) in zip(COLOURS, _LINES.items(), strict=False):
                shown = None if place else label
                axes.plot(run.curves["step"], run.curves[name], style, color=colour, label=shown)
        if runs[arm] and (change := runs[arm][0].run._plan.phase_change):
            axes.axvline(change, color="grey", linewidth=1)
        axes.set(title=title, ylim=(-0.02, 1.02))
        axes.grid(alpha=0.25)
    for axes in panels.flat[len(titles) :]:
        axes.remove()
    figure.supxlabel("step", fontsize="medium")
    drawn = max((axes.get_legend_handles_labels() for axes in figure.axes), key=lambda h: len(h[0]))
    figure.legend(*drawn, loc="outside upper center", ncols=3, frameon=False)
    return figure


def study_figures(study: str, runs: Runs) -> dict[str, "Figure"]:
    """By file name."""
    arms = STUDIES[study]
    if study == "patching" or not any(runs[arm] for arm in arms):
        return {}
    titles = {
        "depth": {arm: "width {}, {} layers".format(*arm.partition("x")[::2]) for arm in arms},
        "curriculum": {BASELINE: "at once", "frozen": "frozen", "free": "free"},
        "tokens": {BASELINE: "L2R", "r2l": "R2L"},
    }.get(study, {arm: arm for arm in arms})
    figures = {study: _panels(runs, titles)}
    if study == "depth" and runs["64x16"]:  # the paper's Figure 2
        history = runs["64x16"][0].run.history
        figures["depth-cells"] = accuracy_figure(history, 0, "width 64, 16 layers, first seed")
    if study == "curriculum" and runs["free"]:  # and its Figure 3
        embeddings = runs["free"][0].run.embeddings()
        figures["curriculum-helix"] = helix_figure(embeddings, "free curriculum, first seed")
    return figures
