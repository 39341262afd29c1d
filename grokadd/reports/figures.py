"""The two figures of a run: learning by cell, and the helix."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from grokadd.analysis.helix_fit import (
    circle_coordinates,
    detrended_spectrum,
    line_and_circle_shares,
    line_coordinates,
)
from grokadd.analysis.spectra import Floats
from grokadd.storage.records import Evaluation
from smoothrate._runkit.presentation import COLOURS, MARKERS, literal, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Shapes tell the ten digits apart in grey too.
_DIGIT_MARKERS = (*MARKERS, "<", ">")
_LABELLED_PEAKS, _LABEL_WIDTH = 3, 0.09  # the width is in units of frequency


def accuracy_figure(
    history: list[Evaluation],
    phase_change: int,
    title: str,
    embeddings: Sequence[ArrayLike] = (),
) -> "Figure":
    """Each cell on problems whose mirror was not trained, with all its test problems faint behind.

    With `embeddings`, one for each row of `history`, the circle is drawn apart from the line.
    """
    figure = new_figure(7, 5)
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    steps = [row["step"] for row in history]
    cells, apart = history[-1]["test"]["cells"], all("unmirrored" in row for row in history)
    for index, cell in enumerate(cells):
        counts = [row["test"]["cells"][cell] for row in history]
        first, second = divmod(index, 3)
        if apart and cell in history[-1]["unmirrored"]["cells"]:
            usual = [100 * count["correct"] / count["total"] for count in counts]
            above.plot(steps, usual, color=COLOURS[first % len(COLOURS)], alpha=0.3, linewidth=0.8)
            counts = [row["unmirrored"]["cells"][cell] for row in history]
        above.plot(
            steps,
            [100 * count["correct"] / count["total"] for count in counts],
            color=COLOURS[first % len(COLOURS)],
            linestyle=(":", "--", "-")[second],
            marker=MARKERS[first % len(MARKERS)],
            markersize=3.5,
            markevery=max(1, len(steps) // 20),
            label=literal(cell),
        )
    which = "\nwhere b, a was not trained; faint: all" if apart else ""
    above.set(ylabel=f"test accuracy (%){which}", ylim=(-2, 102))
    above.set_title(title, wrap=True)
    columns = 1 + len(cells) // 14  # more would not fit beside the axes
    above.legend(
        loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=3, ncols=columns
    )
    if len(embeddings):
        line, circle = np.transpose([line_and_circle_shares(matrix) for matrix in embeddings])
        below.plot(steps, circle, color="black", label="circle, T = 10")
        below.plot(steps, line, color="grey", linestyle="--", label="line")
    else:
        below.plot(
            steps, [row["helix_r2"] for row in history], color="black", label="line + circle"
        )
    below.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=3)
    below.set(xlabel="step", ylabel="fraction of\nvariance", ylim=(0, None), xlim=(0, None))
    for axes in (above, below):
        axes.grid(alpha=0.25)
        if phase_change:
            axes.axvline(phase_change, color="grey", linewidth=1)
    return figure


def _draw_numbers(axes: Any, points: Floats, period: float) -> None:
    """A colour and shape for each class of a mod T; with more than ten, a colour for each phase."""
    from matplotlib import colormaps

    colours = colormaps["tab10"]
    numbers, size = np.arange(len(points)), 4.5 if len(points) <= 300 else 1.5
    if period == int(period) and period <= len(_DIGIT_MARKERS):
        for residue, marker in enumerate(_DIGIT_MARKERS[: int(period)]):
            members = points[residue :: int(period)].T
            axes.plot(*members, marker, color=colours(residue), markersize=size, label=str(residue))
    else:
        phases = numbers % float(period)
        axes.scatter(*points.T, c=phases, s=size**2, cmap="hsv", vmin=0, vmax=float(period))


def _draw_spectrum(axes: "Axes", embeddings: ArrayLike) -> None:
    frequencies, variances = detrended_spectrum(embeddings)
    axes.plot(frequencies, variances, color=COLOURS[0], linewidth=1)
    chance = 2 / (np.shape(embeddings)[0] - 1)
    axes.axhline(chance, color="black", linestyle=":", label="random embeddings")
    unlabelled = variances.copy()
    for _ in range(_LABELLED_PEAKS):
        top = int(unlabelled.argmax())
        near = np.abs(frequencies - frequencies[top]) < _LABEL_WIDTH / 2
        if unlabelled[top] > 1.5 * chance and variances[top] == variances[near].max():
            place = (frequencies[top], variances[top])
            text = f"{1 / frequencies[top]:.3g}"
            axes.annotate(text, place, (0, 3), textcoords="offset points", ha="center", fontsize=8)
        unlabelled[near] = 0
    axes.set(title="spectrum after the trend; peaks show T", xlabel="frequency 1/T")
    axes.set(ylabel="fraction of variance", ylim=(0, 1.25 * max(variances.max(), chance)))
    axes.legend(frameon=False, loc="upper right")


def helix_figure(
    embeddings: ArrayLike, title: str, period: float = 10, verdict: str | None = None
) -> "Figure":
    """The numbers along the fitted line and on the fitted circle's plane, and their spectrum."""
    figure = new_figure(12, 4.6)
    figure.suptitle(f"{title}: verdict at T = {period:g} is {verdict}" if verdict else title)
    grid = figure.add_gridspec(1, 3, width_ratios=(1, 1, 1.25))
    space: Any = figure.add_subplot(grid[0], projection="3d")
    plane, powers = figure.add_subplot(grid[1]), figure.add_subplot(grid[2])

    points = circle_coordinates(embeddings, period)
    raised = np.column_stack([points, line_coordinates(embeddings, period)])
    space.plot(*raised.T, color="grey", linewidth=0.5, alpha=0.6)
    _draw_numbers(space, raised, period)
    space.set(title="in order, with the line upwards", xticks=[], yticks=[], zticks=[])
    space.set_box_aspect((1, 1, 1.4), zoom=1.05)
    space.view_init(elev=14)

    _draw_numbers(plane, points, period)
    plane.set(title=f"on the T = {period:g} plane", xticks=[], yticks=[])
    plane.set(xlabel="first axis of the plane", ylabel="second axis of the plane")
    plane.set_aspect("equal", adjustable="datalim")
    key = f"a mod {period:g}"
    if plane.collections:
        figure.colorbar(plane.collections[0], ax=plane, location="bottom", label=key)
    else:
        figure.legend(
            *plane.get_legend_handles_labels(),
            title=key,
            loc="outside left center",
            frameon=False,
            handletextpad=0.2,
        )
    _draw_spectrum(powers, embeddings)
    return figure
