"""The helix's fit and patch at every layer, as tables and a figure."""

from typing import TYPE_CHECKING

from grokadd.analysis.layer_fits import LayerFits, stream_label
from grokadd.analysis.layer_patching import MIN_ACCURACY, MIN_PAIRS, LayerPatching
from smoothrate._runkit.presentation import curve_style, new_figure, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
