"""Helix fits and interventions as figures, tables and files."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from grokadd.geometry.fit import (
    circle_coordinates,
    detrended_spectrum,
    draw_numbers,
    line_coordinates,
    moving_coordinates,
)
from grokadd.geometry.layers import MIN_ACCURACY, MIN_PAIRS, LayerFits, LayerPatching, stream_label
from grokadd.geometry.periodicity import Periodicity
from grokadd.geometry.search import Code, Periods
from grokadd.geometry.spectra import Peak
from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.presentation import (
    COLOURS,
    curve_style,
    literal,
    new_figure,
    save_figure,
    table,
    write_csv,
)
from smoothrate._runkit.storage import writing_to

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_LABELLED_PEAKS, _LABEL_WIDTH = 3, 0.09  # the width is in units of frequency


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
    draw_numbers(space, raised, period)
    space.set(title="in order, with the line upwards", xticks=[], yticks=[], zticks=[])
    space.set_box_aspect((1, 1, 1.4), zoom=1.05)
    space.view_init(elev=14)

    draw_numbers(plane, points, period)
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


def embeddings_animation(
    embeddings: Mapping[int, Floats], period: float, draw_curves: Callable[["Axes"], object]
) -> "FuncAnimation":
    """The numbers at each step on the plane of the last, beside learning curves with a cursor."""
    from matplotlib.animation import FuncAnimation

    steps, points = list(embeddings), moving_coordinates(list(embeddings.values()), period)
    figure, reach = new_figure(8.4, 3.8), 1.08 * np.abs(points).max()
    plane, curves = figure.subplots(1, 2, width_ratios=(1, 1.2))
    draw_curves(curves)
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17), "ncols": 3}
    curves.legend(frameon=False, fontsize=8, **below)
    cursor = curves.axvline(steps[0], color="black", linewidth=1)

    def draw(frame: int) -> Any:
        for marks in (*plane.lines, *plane.collections):
            marks.remove()
        draw_numbers(plane, points[frame], period)
        plane.set_title(f"step {steps[frame]:,}, on the final plane of T = {period:.4g}", size=10)
        cursor.set_xdata([steps[frame]] * 2)

    plane.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", xticks=[], yticks=[])
    draw(len(steps) - 1)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # or the axes would shake from frame to frame
    return FuncAnimation(figure, draw, len(steps), interval=200)


_KINDS = ("helix", "pca", "circles", "line", "polynomial", "shuffled", "activation")


def _by_stream(columns: dict[str, list[str]]) -> str:
    rows = zip(*columns.values(), strict=True)
    return table(["stream", *columns], ([stream_label(i), *row] for i, row in enumerate(rows)))


def _periods(periods: list[float]) -> str:
    return ", ".join(f"{period:g}" for period in periods)


def fits_table(fits: LayerFits) -> str:
    lead = (
        f"R² at the first operand on held-out numbers, of {fits['numbers']} in all. The helix has "
        f"the periods {_periods(fits['periods'])} and rank {fits['rank']}, as have the PCA and "
        "the polynomial:"
    )
    columns = {name: [f"{value:.3f}" for value in values] for name, values in fits["r2"].items()}
    return f"{lead}\n\n{_by_stream(columns)}"


def patching_table(found: LayerPatching) -> str:
    if not found["problems"]:
        return "No patching by layer: no problem has a first operand and an answer that fit."
    score = f"it answers {found['accuracy']:.1%} of {found['problems']:,} problems"
    if not found["pairs"]:
        return (
            f"No patching by layer, because the model cannot add: {score}. The test needs "
            f"{MIN_ACCURACY:.0%}, and {MIN_PAIRS} pairs of problems with both answers right."
        )
    lead = (
        f"Unpatched, {score}. In {found['pairs']:,} pairs that it gets right, the stream at a is "
        f"replaced by that of a′, or by a fit to other numbers (periods "
        f"{_periods(found['periods'])}). The rise in the logit of the answer for a′, and how "
        "often that answer wins:"
    )
    columns = {
        name: [
            f"{rise:.1f} ({wins:.0%})"
            for rise, wins in zip(outcome["logit_rise"], outcome["wins"], strict=True)
        ]
        for name, outcome in found["patches"].items()
    }
    return f"{lead}\n\n{_by_stream(columns)}"


def layers_figure(fits: LayerFits | None, patching: LayerPatching | None, title: str) -> "Figure":
    panels = {} if fits is None else {"held-out R²": fits["r2"]}
    if patching is not None and (patches := patching["patches"]):
        panels["rise in the logit"] = {name: each["logit_rise"] for name, each in patches.items()}
        panels["fraction of wins"] = {name: each["wins"] for name, each in patches.items()}
    figure = new_figure(3 * len(panels) + 1.6, 3)
    for axes, (measure, curves) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name, values in curves.items():
            axes.plot(values, label=name, markersize=4, **curve_style(_KINDS.index(name)))
        axes.set(xlabel="after layer", ylabel=measure)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.25)
    if fits is not None:  # a polynomial can miss an end of the range by any amount
        figure.axes[0].set_ylim(bottom=max(-0.3, figure.axes[0].get_ylim()[0]))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.suptitle(title, size=10)
    return figure


# A `HelixFit` as JSON holds it. The command adds `search`, the fields of `Periods`; `layers`, a
# list of such records; `patching`, `layer_fits`, `layer_patching` and, for a language model,
# `split`, `split_unevenly`, `left_out` and `consecutive`.
HelixRecord = Mapping[str, Any]

_FIT_MEANINGS = {
    "r2": "fraction of the variance on the line and the circles",
    "linear": "the line alone",
    "circular": "what the circles add",
    "chance": "r2 of random embeddings",
    "lookup": "r2 of a random vector for each last digit",
    "p_value": "of r2, against 999 shuffles of the rows",
    "r2_paper": "r2 with no intercept, as published",
}
# Each measure's format and meaning.
_TEST_MEANINGS = {
    "verdict": ("", "circle, periodic or none"),
    "peak": (".3g", "power over that of neighbouring frequencies; 1 for noise"),
    "peak_p": (".2g", "of the peak, by an F test"),
    "first_harmonic": (".2f", "the circle's fraction of the power of all harmonics"),
    "net_first_harmonic": (".2f", "the same, without the noise and the other periods"),
    "order_p": (".3f", "of that fraction, against a random table"),
    "roundness": (".2f", "short axis over long axis"),
    "net_roundness": (".2f", "the same, with the noise subtracted"),
    "probe": (".2f", "accuracy of reading a mod T from a held-out number"),
}


def _verdict(test: Periodicity) -> str:
    """A stored result may say `none` of a period that it has no measures for."""
    return "not testable" if test["peak"] is None else test["verdict"]


def verdict_sentence(test: Periodicity) -> str:
    return f"Helix verdict at T = {test['period']:g}: {_verdict(test)} ({test['reason']})."


def _test_table(columns: Mapping[str, Periodicity]) -> str:
    rows = []
    for name, (style, meaning) in _TEST_MEANINGS.items():
        values = (dict(test, verdict=_verdict(test))[name] for test in columns.values())
        rows.append([name, *("–" if v is None else format(v, style) for v in values), meaning])
    return table(["test", *columns, "meaning"], rows)


def _test_tables(helix: HelixRecord) -> list[str]:
    """A column for each period or, if the record has layers, a table for each period."""
    tested = [(i, test) for i, test in enumerate(helix["periodicity"]) if test["peak"] is not None]
    if tested and not helix.get("layers"):
        return [_test_table({f"T = {test['period']:g}": test for _, test in tested})]
    tables = []
    for i, test in tested:
        columns = {f"embedding, T = {test['period']:g}": test}
        for number, layer in enumerate(helix["layers"], 1):
            columns[f"layer {number}"] = layer["periodicity"][i]
        tables.append(_test_table(columns))
    return tables


def fit_table(helix: HelixRecord) -> str:
    """The regression: a column for the embedding, and one for each of `layers` if it has them."""
    fits = [helix, *helix.get("layers", ())]
    rows = [
        [name, *(f"{fit[name]:.3f}" for fit in fits), meaning]
        for name, meaning in _FIT_MEANINGS.items()
    ]
    for i, period in enumerate(helix["periods"]):
        powers = (f"{fit['importance'][i]:.2f}" for fit in fits)
        rows.append([f"importance, T = {period:g}", *powers, "power over the mean; 1 for noise"])
    layers = (f"layer {number}" for number in range(1, len(fits)))
    return table(["measure", "embedding", *layers, "meaning"], rows)


def _peaks_sentence(found: Sequence[Peak]) -> str:
    if not found:
        return "No period stands out from the trend and the noise."
    listed = ", ".join(f"{round(peak['period'], 2):g} ({peak['variance']:.1%})" for peak in found)
    return f"Strongest periods after the trend, with their fraction of the variance: {listed}."


def _split_sentence(found: HelixRecord) -> str:
    if not found["split"]:
        return "Each number is read at its one token."
    read = f"{found['split']:,} numbers take several tokens, and are read at their last."
    if not found["split_unevenly"]:
        return read
    return (
        f"{read} Some larger ones take fewer, and a tokenizer that keeps round numbers whole makes "
        "a period by itself: compare each layer with the embedding."
    )


def _left_out_sentence(found: HelixRecord) -> str:
    lead = f"The tokenizer cannot spell {found['left_out']:,} of the numbers, which are left out."
    if "periodicity" not in found:
        return f"{lead} Too few of the rest are consecutive for a verdict."
    first, last = found["consecutive"]
    return (
        f"{lead} Verdicts and the regression need consecutive numbers, and use {first} to {last}."
    )


def _test_sections(found: HelixRecord) -> list[str]:
    return [
        *map(verdict_sentence, found["periodicity"]),
        repr(Periods(**found["search"])) if "search" in found else _peaks_sentence(found["peaks"]),
        *_test_tables(found),
        "The regression below measures size and does not detect a helix: a straight line has an "
        "r2 of 1 and a p-value of 0.001.",
        fit_table(found),
    ]


def helix_summary(found: HelixRecord) -> str:
    """A whole helix report as Markdown: verdicts, their evidence, the regression, any patching."""
    parts = [_split_sentence(found)] if "split" in found else []
    parts += [_left_out_sentence(found)] if found.get("left_out") else []
    if "periodicity" in found:
        parts += _test_sections(found)
    if "layer_fits" in found:
        parts.append(fits_table(found["layer_fits"]))
    if "patching" in found:
        parts.append(patch_tables(found["patching"]))
    if "layer_patching" in found:
        parts.append(patching_table(found["layer_patching"]))
    return "\n\n".join(parts)


def patch_tables(found: Mapping[str, Any]) -> str:
    ablation, rotation = found["ablation"], found["rotation"]
    parts = [
        f"Accuracy on {found['problems']:,} test problems is {ablation['intact']:.1%}. With a "
        f"subspace of rank {ablation['rank']} removed from the number embeddings, or kept alone "
        "(the matched one is random, of whatever rank gives it the helix's variance):",
        table(
            ["subspace", "its variance", "removed", "kept alone"],
            (
                [name, *(f"{ablation[name][key]:.1%}" for key in ("variance", "removed", "kept"))]
                for name in ("helix", "principal", "random", "matched")
            ),
        ),
    ]
    if not rotation["problems"]:
        return "\n\n".join([*parts, "No rotation: no problem is right for both b and b + 1."])
    rows = (
        [name, f"{rotation[name]['moved']:.1%}", f"{rotation[name]['unchanged']:.1%}"]
        for name in ("helix", "random")
    )
    lead = f"With the last token of b rotated one step, in {rotation['problems']:,} problems:"
    return "\n\n".join([*parts, lead, table(["plane", "answers for b + 1", "unchanged"], rows)])


def verdict_figure(matrix: ArrayLike, helix: HelixRecord, title: str) -> "Figure":
    """The helix at one period: a circle if any is one, and among those 10 or else the longest."""
    verdicts = {test["period"]: _verdict(test) for test in helix.get("periodicity", ())}
    period = max(helix["periods"], key=lambda t: (verdicts.get(t) == "circle", t == 10, t))
    return helix_figure(matrix, title, period, verdicts.get(period))


def write_files(folder: Path, matrix: ArrayLike, helix: HelixRecord, title: str) -> None:
    """Write the figures, the periods found, and the plain and detrended spectra into `folder`."""
    fits, patching = helix.get("layer_fits"), helix.get("layer_patching")
    if fits or (patching and patching["patches"]):
        with writing_to(folder):
            save_figure(layers_figure(fits, patching, literal(title)), folder / "helix-layers")
    if "search" in helix:
        search, header = Periods(**helix["search"]), list(Code.__annotations__)
        (axes := search.plot()).set_title(literal(title), size=10)
        with writing_to(folder):
            save_figure(cast("Figure", axes.figure), folder / "helix-periods")
            write_csv(folder / "periods.csv", header, (list(c.values()) for c in search.codes))
    if "periodicity" not in helix:
        return
    count, figure = np.shape(matrix)[0], verdict_figure(matrix, helix, literal(title))
    plain = ([k / count, count / k, power] for k, power in enumerate(helix["spectrum"], 1))
    frequencies, variances = detrended_spectrum(matrix)
    fine = np.column_stack([frequencies, 1 / frequencies, variances]).tolist()
    with writing_to(folder):
        save_figure(figure, folder / "helix-fit")
        write_csv(folder / "spectrum.csv", ["frequency", "period", "power"], plain)
        write_csv(folder / "spectrum-detrended.csv", ["frequency", "period", "variance"], fine)
