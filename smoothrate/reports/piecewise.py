"""What piecewise sweeps add to a report: where the heads look, and the rivals beside them."""

from typing import TYPE_CHECKING

import numpy as np

from smoothrate._runkit.presentation import curve_style, new_figure, table
from smoothrate.experiments.results import Curves
from smoothrate.functions.spaces import Floats
from smoothrate.reports.comparison import Extras, Parts
from smoothrate.reports.figures import draw_curve, draw_risks, named

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_HEADS, _SHOWN_RANKS = 4, 8


def attention_by_rank(result: Curves, n: int) -> list[Floats]:
    """For each head, its weight on ranks 1, 2, …: the mean over the fits that have that head."""
    fits = [r["attention"] for r in result.records.values() if r["n"] == n and "attention" in r]
    heads = range(min(_SHOWN_HEADS, max(map(len, fits), default=0)))
    return [np.mean([fit[head] for fit in fits if len(fit) > head], axis=0) for head in heads]


def _title(result: Curves) -> str:
    return f"{result.plan.space.a.shape[1]} tokens, {result.plan.settings.importance} importance"


def attention_figure(results: list[Curves]) -> "Figure | None":
    results = [result for result in results if attention_by_rank(result, result.sizes[-1])]
    if not results:
        return None
    figure = new_figure(1.5 + 2.7 * len(results), 5)
    panels = figure.subplots(2, len(results), sharey=True, squeeze=False)
    for column, result in zip(panels.T, results, strict=True):
        for axes, n in zip(column, result.sizes[[0, -1]], strict=True):
            for head, weights in enumerate(attention_by_rank(result, n)):
                ranks = np.arange(1, min(len(weights), _SHOWN_RANKS) + 1)
                axes.plot(ranks, weights[ranks - 1], label=f"head {head + 1}", **curve_style(head))
                axes.set_xticks(ranks)
            axes.set_title(f"{_title(result)}\nn = {n:,}", fontsize=10)
            axes.grid(alpha=0.25)
        column[1].set(xlabel="true importance rank")
    for axes in panels[:, 0]:
        axes.set(ylabel="mean attention weight", ylim=(-0.03, 1.03))
    figure.legend(
        *panels[1, 0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    return figure


def _rivals(parts: Parts) -> dict[str, list[Curves]]:
    """Each sweep of the transformer, with the sweeps that put rivals to the same draws."""
    others = [result for result in parts.values() if "transformer" not in result]
    return {
        name: [other for other in others if other.plan.draws() == result.plan.draws()]
        for name, result in parts.items()
        if "transformer" in result or len(others) == len(parts)
    }


def _risk_figure(parts: Parts) -> "Figure":
    rivals = _rivals(parts)
    rows = -(-len(rivals) // 2)
    figure = new_figure(13, 3.4 * rows)
    panels = figure.subplots(rows, 2, sharey=True).flat
    for axes, (name, sweeps) in zip(panels, rivals.items(), strict=False):
        draw_risks(parts[name], axes, legend=False)
        curves = [pair for sweep in sweeps if sweep is not parts[name] for pair in sweep.items()]
        for index, (rival, curve) in enumerate(curves, len(parts[name])):
            draw_curve(axes, named(rival, curve), curve, index)
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        axes.legend(title="exponent", fontsize=8, **beside)
        axes.set_title(_title(parts[name]))
    return figure


def _rival_table(parts: Parts) -> str:
    """Risk at the largest n over the transformer's, on the targets that both have fitted."""
    rows = []
    for name, sweeps in _rivals(parts).items():
        for sweep in sweeps if "transformer" in parts[name] else ():
            for rival in sweep:
                theirs, ours = sweep.risks(rival)[:, -1], parts[name].risks("transformer")[:, -1]
                pairs = np.array([*zip(theirs, ours, strict=False)])
                if len(pairs := pairs[np.isfinite(pairs).all(axis=1)]):
                    each, mean = np.divide(*pairs.T), np.divide(*pairs.mean(axis=0))
                    spread = f"{each.min():.1f} to {each.max():.1f}"
                    rows.append([name, rival, len(pairs), f"{mean:.1f}", spread])
    header = ["sweep", "rival", "targets", "risk ÷ the transformer's, largest n", "by target"]
    return table(header, rows) if rows else ""


def piecewise_extras(parts: Parts) -> Extras:
    figures = {"piecewise": _risk_figure(parts)}
    if attention := attention_figure(list(parts.values())):
        figures["attention"] = attention
    return Extras(figures, [_rival_table(parts)])
