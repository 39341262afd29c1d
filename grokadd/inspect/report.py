"""The figures and the report of `grokadd explain`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from grokadd.geometry.layers import stream_label
from grokadd.inspect.components import component_name
from grokadd.inspect.explanation import MIN_COST, Explanation, Timeline
from grokadd.inspect.interchange import carriers
from grokadd.inspect.probes import COMPUTED
from smoothrate._runkit.folder import REPORT, environment
from smoothrate._runkit.presentation import curve_style, new_figure, plain_text, save_figure, table
from smoothrate._runkit.storage import write_atomic, write_json, writing_to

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


_LINKS_SHOWN = 3


def _ablation_table(found: Explanation) -> str:
    if not found["ablation"]:
        layers = (f"{stream_label(i)} is {plain_text(n)}" for i, n in enumerate(found["streams"]))
        return (
            f"The streams are the outputs of your model's own layers: {', '.join(layers)}. "
            "Attention, ablation and the logit lens need the built-in transformer."
        )
    names, rows = found["positions"], []
    for part in sorted(found["ablation"], key=lambda part: -part["loss_cost"]):
        links = ", ".join(
            f"{names[link['query']]} → {names[link['key']]} ({link['weight']:.2f})"
            for link in part["links"][:_LINKS_SHOWN]
        )
        cost = part["accuracy_cost"]
        if cost >= MIN_COST:
            rows.append([component_name(part), f"{cost:.1%}", f"{part['loss_cost']:.2f}", links])
    if not rows:
        return f"No single head or MLP costs {MIN_COST:.0%} of accuracy."
    return table(["part", "accuracy lost", "loss added", "attends, query → key"], rows)


def _probe_table(found: Explanation) -> str:
    rows = []
    for name, probe in found["probes"].items():
        if site := probe["first_computed"]:
            stream, position = site["stream"], site["position"]
            rows.append(
                [
                    name,
                    f"{found['positions'][position]}, {stream_label(stream)}",
                    f"{probe['computed'][stream][position]:.2f}",
                    f"{probe['accuracy'][stream][position]:.1%}",
                    f"{probe['shuffled'][stream][position]:.1%}",
                ]
            )
    if not rows:
        return "No probe finds a digit or a carry that the model has computed."
    return table(["feature", "first computed at", "computed", "accuracy", "shuffled"], rows)


def _patching_table(found: Explanation) -> str:
    names, rows = found["positions"], []
    for name, patching in found["patching"].items():
        cells = [
            ", ".join(f"{names[position]} {flipped[position]:.0%}" for position in positions)
            for positions, flipped in zip(carriers(patching), patching["flipped"], strict=True)
        ]
        if any(cells):
            rows.append([name, *(cell or "–" for cell in cells)])
    if not rows:
        return "No patch moves the answer."
    return table(["pairs differ in", *map(stream_label, range(len(rows[0]) - 1))], rows)


def _timeline_table(timeline: Timeline) -> str:
    curves = sorted(timeline["curves"], key=lambda curve: curve["onset"] or np.inf)
    rows = (
        [
            curve["tool"],
            curve["name"],
            curve["onset"] or "no rise",
            *(f"{curve['values'][end]:.2f}" for end in (0, -1)),
        ]
        for curve in curves
    )
    return table(["tool", "finding", "halfway by step", "first", "last"], rows)


def _lead(found: Explanation) -> str:
    return (
        f"The model answers {found['accuracy']:.1%} of {found['problems']:,} test problems of the "
        f"form {plain_text(' '.join(found['positions']))}."
    )


def summary(found: Explanation, timeline: Timeline | None) -> str:
    parts = [_lead(found), _ablation_table(found), _probe_table(found), _patching_table(found)]
    return "\n\n".join([*parts, *([_timeline_table(timeline)] if timeline else [])])


def _part_sections(found: Explanation, image: Callable[[str, "Figure"], str]) -> list[str]:
    return [
        "## Attention and ablation",
        image("attention", attention_figure(found)),
        "Each head and each MLP is replaced, in turn, by its mean output at each position. A part "
        f"that another can stand in for costs little. These cost {MIN_COST:.0%} or more:",
        _ablation_table(found),
        image("ablation", ablation_figure(found)),
        "## Logit lens",
        "Each stream is read through the model's final norm and unembedding, at the position "
        "before each token of the reply.",
        image("lens", lens_figure(found)),
    ]


def _sections(
    found: Explanation, timeline: Timeline | None, image: Callable[[str, "Figure"], str]
) -> list[str]:
    """`image` saves a figure under a name, and returns its link."""
    parts = _part_sections(found, image) if found["ablation"] else [_ablation_table(found)]
    if found["probes"]:
        parts += [
            "## Probes",
            f"Linear probes are fitted on {found['fitted']:,} training problems and scored on the "
            "test problems. The control is the same probe, fitted to shuffled labels.",
            image("probes", probe_figure(found)),
            "A carry can be read wherever its two digits have been gathered, even in a random "
            "network. `computed` is the fraction that a stream explains of what a linear function "
            f"of the tokens so far misses. These features reach {COMPUTED}:",
            _probe_table(found),
            image("computed", computed_figure(found)),
        ]
    if found["patching"]:
        parts += [
            "## Patching",
            "One position's stream is copied from a problem that differs in one digit, or in one "
            "carry alone. The table gives the fraction of pairs in which the model then writes the "
            "other problem's token, at the first place where the two replies differ.",
            _patching_table(found),
            image("patching", patching_figure(found)),
        ]
    parts.append("## Through training")
    if timeline is None:
        return [*parts, "No kept steps were followed. `grokadd.run --keep-every` keeps them."]
    return [
        *parts,
        "Each finding is measured at the same place in earlier weights. The table gives the first "
        "of those steps from which it stays past halfway. Accuracy is shaded in every panel.",
        _timeline_table(timeline),
        image("training", timeline_figure(timeline)),
    ]


def write_report(
    record: Path, found: Explanation, timeline: Timeline | None, about: Mapping[str, object]
) -> None:
    """Write `record`, and beside it the figures and the report. `about` has the cell and step."""
    folder = record.parent

    def image(name: str, figure: "Figure") -> str:
        save_figure(figure, folder / name)
        return f"![{name}]({name}.png)"

    when = "" if about["step"] is None else f" at step {about['step']}"
    head = [
        f"# Inside the model{when}, on {plain_text(str(about['cell']))}",
        f"{_lead(found)} Operands and the answer c are numbered by token, and the model is shown "
        "the true reply.",
    ]
    if found["ablation"]:
        head[-1] += (
            " A stream is the residual stream after so many layers, so layer 1 is the output of "
            "`blocks.0`."
        )
    with writing_to(folder):
        write_json(record, {**about, **environment(), **found, "training": timeline})
        parts = [*head, *_sections(found, timeline, image)]
        write_atomic(folder / REPORT, "\n\n".join(parts) + "\n")
