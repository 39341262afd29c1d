"""The figures of `grokadd.explain`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from grokadd.analysis.explanation import Explanation, Timeline
from grokadd.analysis.layer_fits import stream_label
from smoothrate._runkit.presentation import curve_style, new_figure

if TYPE_CHECKING:
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure

_MEASURES = {
    "overall": "accuracy; fraction of variance",
    "attention": "attention weight",
    "ablation": "accuracy lost",
    "lens": "accuracy",
    "probes": "computed",
    "patching": "fraction flipped",
}


def _colours() -> "Colormap":
    """One hue, so that values read in grey too, and tinted at zero, so that tiles show."""
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list("blues", ["#eef3f8", "#6baed6", "#08306b"])


def _percentages(
    values: ArrayLike, columns: Sequence[str], rows: Sequence[str], title: str
) -> "Figure":
    figure = new_figure(1.8 + 0.6 * len(columns), 0.8 + 0.3 * len(rows))
    axes = figure.subplots()
    axes.imshow(values, cmap=_colours(), vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(rows)), rows)
    axes.tick_params(labelsize=8, length=0)
    axes.set_title(title, size=10)
    for (row, column), value in np.ndenumerate(np.asarray(values)):
        colour = "white" if value > 0.6 else "black"
        axes.text(column, row, f"{value:.0%}", ha="center", va="center", color=colour, size=8)
    return figure


def _panels(
    maps: Mapping[str, ArrayLike],
    found: Explanation,
    rows: Sequence[str],
    across: int,
    labels: tuple[str, str, str],
) -> "Figure":
    """A heat map for each entry, by position. `labels` are for x, y and the colours.

    All are tiles of one image, since dozens of axes would take longer to draw than to compute.
    """
    down, positions = -(-len(maps) // across), found["positions"][:-1]
    width, height = len(positions) + 1, len(rows) + 3  # of a tile, with its gap, title and labels
    tiles = np.full((down * height, across * width - 1), np.nan)
    figure = new_figure(0.22 * across * width + 1.8, 0.15 * down * height + 0.4)
    axes = figure.subplots()
    for index, (title, values) in enumerate(maps.items()):
        top, left = index // across * height + 1, index % across * width
        tiles[top : top + len(rows), left : left + len(positions)] = values
        axes.text(left - 0.5, top - 0.75, title, size=8, in_layout=False)
        for column, name in enumerate(positions):
            axes.text(
                left + column, top + len(rows) + 0.3, name, ha="center", size=7, in_layout=False
            )
    image = axes.imshow(tiles, cmap=_colours(), vmin=0, vmax=1, aspect="auto", interpolation="none")
    ticks = [tile * height + 1 + row for tile in range(down) for row in range(len(rows))]
    axes.set_yticks(ticks, list(rows) * down)
    axes.set(xticks=[], xlabel=labels[0], ylabel=labels[1], frame_on=False)
    axes.tick_params(labelsize=7, length=0)
    figure.colorbar(image, ax=axes, label=labels[2], shrink=0.7, aspect=10 * down, pad=0.02)
    return figure


def _streams(found: Explanation) -> list[str]:
    return [stream_label(stream) for stream in range(len(found["attention"]) + 1)]


def attention_figure(found: Explanation) -> "Figure":
    maps = {
        f"blocks.{layer} head {head}": pattern
        for layer, heads in enumerate(found["attention"])
        for head, pattern in enumerate(heads)
    }
    across = min(8, len(found["attention"][0]))
    return _panels(maps, found, found["positions"][:-1], across, ("key", "query", "mean attention"))


def ablation_figure(found: Explanation) -> "Figure":
    layers, heads = np.shape(found["attention"])[:2]
    costs = np.reshape([part["accuracy_cost"] for part in found["ablation"]], (layers, heads + 1))
    columns = [*(f"head {head}" for head in range(heads)), "MLP"]
    rows = [f"blocks.{layer}" for layer in range(layers)]
    return _percentages(costs, columns, rows, "Accuracy lost by mean ablation")


def lens_figure(found: Explanation) -> "Figure":
    tokens, accuracy = found["positions"][found["prompt_length"] :], found["lens"]["accuracy"]
    return _percentages(accuracy, tokens, _streams(found), "Accuracy of the logit lens")


def probe_figure(found: Explanation) -> "Figure":
    """Each feature's accuracy, with its shuffled control on the right."""
    maps: dict[str, ArrayLike] = {}
    for name, probe in found["probes"].items():
        maps |= {name: probe["accuracy"], f"{name}, shuffled": probe["shuffled"]}
    return _panels(maps, found, _streams(found), 4, ("position", "stream", "held-out accuracy"))


def computed_figure(found: Explanation) -> "Figure":
    maps = {name: probe["computed"] for name, probe in found["probes"].items()}
    return _panels(maps, found, _streams(found), 3, ("position", "stream", "computed"))


def patching_figure(found: Explanation) -> "Figure":
    maps = {name: patching["flipped"] for name, patching in found["patching"].items()}
    return _panels(maps, found, _streams(found), 3, ("position", "stream", "fraction flipped"))


def timeline_figure(timeline: Timeline) -> "Figure":
    """A panel for each tool. Accuracy is repeated in grey behind each, for comparison."""
    steps, (accuracy, *_) = timeline["steps"], timeline["curves"]
    tools = list(dict.fromkeys(curve["tool"] for curve in timeline["curves"]))
    figure = new_figure(8, 1.5 * len(tools) + 0.5)
    panels = figure.subplots(len(tools), sharex=True, squeeze=False)[:, 0]
    for tool, axes in zip(tools, panels, strict=True):
        axes.fill_between(steps, accuracy["values"], color="0.92")
        curves = (curve for curve in timeline["curves"] if curve["tool"] == tool)
        for index, curve in enumerate(curves):
            axes.plot(steps, curve["values"], ms=3, label=curve["name"], **curve_style(index))
        axes.set(ylim=(-0.05, 1.05), xlim=(steps[0], steps[-1]))
        axes.set_title(f"{tool}: {_MEASURES[tool]}", size=9, loc="left")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7)
    panels[-1].set_xlabel("step")
    return figure
