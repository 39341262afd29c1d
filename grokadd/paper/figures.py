"""Each study's figures, with a line or a dot for each seed, beside the paper's value."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from grokadd.comparisons.outcomes import ByArm
from grokadd.geometry.report import helix_figure
from grokadd.paper import margins
from grokadd.paper.arms import BASELINE, SHAPES
from grokadd.paper.tables import Value
from grokadd.tasks import published
from grokadd.tasks.settings import CELLS
from smoothrate._runkit.presentation import COLOURS, legend_entries, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


Drawing = Callable[[ByArm, dict[str, str]], "Figure | None"]  # None if its runs are missing

_LINES = {
    "train": ("training accuracy", "--"),
    "test": ("test accuracy", "-"),
    "circular": ("variance on the circle", ":"),
}
_TITLE_LINE = 25  # characters that fit over a panel


def panels(runs: ByArm, titles: dict[str, str]) -> "Figure | None":
    """Learning curves, a panel for each arm that has runs."""
    titles = {arm: title for arm, title in titles.items() if runs[arm]}
    if not titles:
        return None
    columns = min(len(titles), 5 if len(titles) > 9 else 3)
    rows = -(-len(titles) // columns)
    figure = new_figure(max(6, 2.6 * columns), 1.3 + 2.1 * rows)
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, (arm, title) in zip(grid.flat, titles.items(), strict=False):
        for run in runs[arm]:
            for colour, (name, (label, style)) in zip(COLOURS, _LINES.items(), strict=False):
                axes.plot(run.curves["step"], run.curves[name], style, color=colour, label=label)
        if change := runs[arm][0].phase_change:
            axes.axvline(change, color="grey", linewidth=1, label="second phase begins")
        axes.set(title=textwrap.fill(title, _TITLE_LINE), ylim=(-0.02, 1.02))
        axes.grid(alpha=0.25)
    for axes in grid.flat[len(titles) :]:
        axes.remove()
    figure.supxlabel("step", fontsize="medium")
    figure.supylabel("accuracy, or fraction of variance", fontsize="medium")
    figure.legend(*legend_entries(figure), loc="outside upper center", ncols=4, frameon=False)
    return figure


def cells_of_the_largest(runs: ByArm, titles: dict[str, str]) -> "Figure | None":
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


def curriculum_helix(runs: ByArm, titles: dict[str, str]) -> "Figure | None":
    """The paper's Figure 3."""
    if not (runs["free"] and (first := runs["free"][0]).embeddings):
        return None
    title = f"{titles['free']} curriculum, first seed"
    return helix_figure(first.embeddings, title, verdict=first.helix["verdict"])


Seeds = Mapping[str, Sequence[float | None]]  # by row

_LABEL_LINE = 26  # characters that fit under a column
_SPREAD = 0.25  # of a row's height each way, so that equal seeds do not hide each other


@dataclass(frozen=True)
class Column:
    label: str
    seeds: Seeds
    paper: Mapping[str, float] = field(default_factory=dict)  # by row
    is_accuracy: bool = False
    is_logarithmic: bool = False  # beyond 1; zero must still show


def _draw_column(axes: "Axes", column: Column, rows: list[str]) -> None:
    for height, row in enumerate(rows):
        values = [value for value in column.seeds[row] if value is not None]
        offsets = np.linspace(-_SPREAD, _SPREAD, len(values)) * (len(values) > 1)
        axes.plot(values, height + offsets, "o", color=COLOURS[1], markersize=3.5, label="one seed")
        if row in column.paper:
            theirs = column.paper[row]
            axes.plot(theirs, height, "D", color=COLOURS[0], fillstyle="none", label="the paper")
        if height % 2:
            axes.axhspan(height - 0.5, height + 0.5, color="0.95", zorder=0)
    if column.is_accuracy:
        axes.set_xlim(-5, 105)
    if column.is_logarithmic:
        axes.set_xscale("symlog", linthresh=1)
        axes.locator_params("x", numticks=4)
    axes.set_xlabel(textwrap.fill(column.label, _LABEL_LINE), fontsize=9)
    axes.tick_params(labelsize=9)


def _draw_table(heading: str, rows: dict[str, str], columns: list[Column]) -> "Figure | None":
    """`rows` holds the label of each row. None if no seed has been run."""
    if not any(column.seeds[row] for column in columns for row in rows):
        return None
    figure = new_figure(max(7.0, 1.6 + 1.9 * len(columns)), 1.4 + 0.36 * max(len(rows), 3))
    grid = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for axes, column in zip(grid, columns, strict=True):
        _draw_column(axes, column, list(rows))
    grid[0].set_yticks(range(len(rows)), rows.values())
    grid[0].set(ylim=(len(rows) - 0.5, -0.5), ylabel=heading)
    figure.legend(*legend_entries(figure), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _seeds(runs: ByArm, value: Value) -> Seeds:
    return {arm: [value(run) for run in mine] for arm, mine in runs.items()}


def _accuracy(runs: ByArm, cells: tuple[str, ...], paper: Mapping[str, float]) -> Column:
    seeds = _seeds(runs, lambda run: 100 * run.accuracy(*cells))
    return Column(f"test accuracy on {', '.join(cells) or 'all cells'}, %", seeds, paper, True)


def _helix(runs: ByArm) -> list[Column]:
    r2, importance = ({arm: pair[i] for arm, pair in published.HELIX.items()} for i in (0, 1))
    powers = _seeds(runs, lambda run: run.helix["importance"][0])
    return [
        Column("R², by the paper's formula", _seeds(runs, lambda run: run.helix["r2_paper"]), r2),
        Column("importance (only the order compares)", powers, importance),
        Column("variance on a circle that passes the test, %", _seeds(runs, margins.circle)),
    ]


def shapes(runs: ByArm, names: dict[str, str]) -> "Figure | None":
    """Table 2."""
    *accuracies, mse = (
        dict(zip(SHAPES, column, strict=True))
        for column in zip(*published.DEPTH.values(), strict=True)
    )
    pairs = zip(published.DEPTH_CELLS, accuracies, strict=True)
    columns = [_accuracy(runs, cells, paper) for cells, paper in pairs]
    errors = _seeds(runs, lambda run: run.test["mse"])
    columns.append(Column("mean squared error", errors, mse, is_logarithmic=True))
    rows = {arm: str(shape) for arm, shape in SHAPES.items()}
    return _draw_table("width, layers", rows, columns)


def rises(runs: ByArm, names: dict[str, str]) -> "Figure | None":
    """Table 3. The paper gives no figures, so its rating stands in each row's label."""
    rows = {
        arm: f"{names[arm]} ({published.GROKKING.get(arm, 'not rated')})"
        for arm in filter(runs.get, names)
    }
    accuracy = _seeds(runs, lambda run: 100 * run.accuracy(*run.cells))
    columns = [
        Column("test accuracy on the trained cells, %", accuracy, is_accuracy=True),
        Column("sharpness of its rise", _seeds(runs, lambda run: run.sharpness or None)),
        Column("its delay after training's, steps", _seeds(runs, lambda run: run.grokking.delay)),
    ]
    return _draw_table("trained on (the paper's grokking)", rows, columns)


def helices(runs: ByArm, names: dict[str, str]) -> "Figure | None":
    """Table 4."""
    rows = {arm: names[arm] for arm in filter(runs.get, names)}
    return _draw_table("trained on", rows, _helix(runs))


def curricula(runs: ByArm, names: dict[str, str]) -> "Figure | None":
    """Table 5, whose accuracies are too close for an axis from 0 to 100."""
    accuracy = _seeds(runs, margins.points)
    columns = [Column("test accuracy on all cells, %", accuracy, published.ACCURACY), *_helix(runs)]
    return _draw_table("training", names, columns)


def cells(runs: ByArm, names: dict[str, str]) -> "Figure | None":
    """Table 6."""
    columns = [
        Column(
            f"test accuracy, {names[arm]}, %",
            {cell: [100 * run.accuracy(cell) for run in runs[arm]] for cell in CELLS},
            published.BY_CELL[arm],
            is_accuracy=True,
        )
        for arm in (BASELINE, "free")
    ]
    return _draw_table("cell", {cell: cell for cell in CELLS}, columns)
