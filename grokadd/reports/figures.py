"""The two figures of a run: learning by cell, and the helix."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from grokadd.analysis.helix_fit import circle_coordinates, spectrum
from grokadd.tasks.names import CELLS
from smoothrate._runkit.presentation import COLOURS, MARKERS, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def accuracy_figure(history: list[dict[str, Any]], phase_change: int, title: str) -> "Figure":
    figure = new_figure(7, 5)
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    steps = [row["step"] for row in history]
    for index, cell in enumerate(CELLS):
        counts = [row["test"]["cells"][cell] for row in history]
        first, second = divmod(index, 3)
        above.plot(
            steps,
            [100 * count["correct"] / count["total"] for count in counts],
            color=COLOURS[first],
            linestyle=(":", "--", "-")[second],
            marker=MARKERS[first],
            markersize=3.5,
            markevery=max(1, len(steps) // 20),
            label=cell,
        )
    above.set(ylabel="test accuracy (%)", ylim=(-2, 102), title=title)
    above.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=3)
    below.plot(steps, [row["helix_r2"] for row in history], color="black", marker=".")
    below.set(xlabel="step", ylabel="helix R², T = 10", ylim=(0, None), xlim=(0, None))
    for axes in (above, below):
        axes.grid(alpha=0.25)
        if phase_change:
            axes.axvline(phase_change, color="grey", linewidth=1)
    return figure


def helix_figure(embeddings: NDArray[np.float32], title: str, period: float = 10) -> "Figure":
    figure = new_figure(9, 4.3)
    figure.suptitle(title)
    plane, powers = figure.subplots(1, 2)
    points = circle_coordinates(embeddings, period)
    plane.scatter(*points.T, s=0)
    for number, point in enumerate(points):
        colour = COLOURS[number % 10 % 5]  # neighbouring digits differ; the label tells the rest
        plane.text(*point, str(number), color=colour, fontsize=7, ha="center", va="center")
    plane.set(title=f"numbers on the T = {period:g} plane", xticks=[], yticks=[], aspect="equal")
    frequencies = np.arange(1, len(embeddings) // 2 + 1) / len(embeddings)
    powers.bar(frequencies, spectrum(embeddings, frequencies), 0.7 / len(points), color=COLOURS[0])
    powers.axhline(1, color="black", linestyle=":", label="random embeddings")
    powers.set(title="spectrum", xlabel="frequency 1/T", ylabel="power ÷ mean power")
    powers.legend(frameon=False)
    return figure
