"""What piecewise sweeps add to a report: where the heads look, and the rivals beside them."""

from typing import TYPE_CHECKING, cast

import numpy as np

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.presentation import curve_style, legend_entries, literal, new_figure, table
from smoothrate.curves.curve import draw_curve, named
from smoothrate.spaces.piecewise import Piecewise

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from smoothrate.sweeps.analysis import Curves, Parts

_SHOWN_HEADS, _SHOWN_RANKS, _COLUMNS = 4, 8, 3


def attention_by_rank(result: "Curves", name: str, n: int) -> list[Floats]:
    """For each head, its weight on ranks 1, 2, …: the mean over the fits that have that head."""
    fits = [r["attention"] for r in result.records_of(name) if r["n"] == n and "attention" in r]
    heads = range(min(_SHOWN_HEADS, max(map(len, fits), default=0)))
    return [np.mean([fit[head] for fit in fits if len(fit) > head], axis=0) for head in heads]


def _title(result: "Curves") -> str:
    space = cast(Piecewise, result.spec.space)
    return f"{space.a.shape[1]} tokens, {space.importance} importance"


def _grid(count: int, columns: int, height: float) -> tuple["Figure", list["Axes"]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = new_figure(3 + 3 * columns, height * rows)
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _attending(result: "Curves") -> list[str]:
    return [name for name in result if attention_by_rank(result, name, result.sizes[-1])]


def _attention_panels(shown: list[tuple["Curves", str, int]], columns: int) -> "Figure | None":
    """A panel for each sweep, estimator and size."""
    if not shown:
        return None
    figure, panels = _grid(len(shown), columns, 2.7)
    for axes, (result, name, n) in zip(panels, shown, strict=True):
        for head, weights in enumerate(attention_by_rank(result, name, n)):
            ranks = np.arange(1, min(len(weights), _SHOWN_RANKS) + 1)
            axes.plot(ranks, weights[ranks - 1], label=f"head {head + 1}", **curve_style(head))
            axes.set_xticks(ranks)
        axes.set_title(f"{_title(result)}\n{literal(name)}, n = {n:,}", fontsize=10)
        axes.set(xlabel="true importance rank", ylim=(-0.03, 1.03))
        axes.grid(alpha=0.25)
    for axes in panels[::columns]:
        axes.set(ylabel="mean attention weight")
    figure.legend(*legend_entries(figure), loc="outside right center", frameon=False)
    return figure


def attention_figure(result: "Curves") -> "Figure | None":
    """Each estimator that attends, at the smallest and the largest size."""
    shown = [(result, name, n) for name in _attending(result) for n in result.sizes[[0, -1]]]
    return _attention_panels(shown, 2)


def _our_transformer(result: "Curves") -> str | None:
    return next((name for name in ("transformer-trained", "transformer") if name in result), None)


def _rivals(parts: "Parts") -> dict[str, list["Curves"]]:
    """Each sweep of our transformers, with the sweeps that put rivals to the same draws."""
    others = [result for result in parts.values() if not _our_transformer(result)]
    return {
        name: [
            other
            for other in others
            if other.spec.draws.to_config() == result.spec.draws.to_config()
        ]
        for name, result in parts.items()
        if _our_transformer(result) or len(others) == len(parts)
    }


def _risk_figure(parts: "Parts") -> "Figure":
    rivals = _rivals(parts)
    names = list(dict.fromkeys(name for result in parts.values() for name in result))
    figure, panels = _grid(len(rivals), _COLUMNS, 3.2)
    handles = {}
    for axes, (part, others) in zip(panels, rivals.items(), strict=True):
        for sweep in (parts[part], *(other for other in others if other is not parts[part])):
            for name, curve in sweep.items():
                draw_curve(axes, name, curve, names.index(name), sweep.floors)
                handles[named(name, curve)] = axes.get_legend_handles_labels()[0][-1]
        axes.axhline(1, color="black", linestyle=":")
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_title(_title(parts[part]), fontsize=10)
    for axes in panels[::_COLUMNS]:
        axes.set(ylabel="risk ÷ floor")
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    return figure


def rival_table(parts: "Parts") -> str:
    """Risk at the largest n over our transformer's, on the targets that both have fitted."""
    rows = []
    for part, sweeps in _rivals(parts).items():
        if (ours := _our_transformer(parts[part])) is None:
            continue
        for sweep, rival in ((other, name) for other in sweeps for name in other):
            risks = sweep.risks(rival)[:, -1], parts[part].risks(ours)[:, -1]
            pairs = np.array([*zip(*risks, strict=False)])
            if len(pairs := pairs[np.isfinite(pairs).all(axis=1)]):
                each, mean = np.divide(*pairs.T), np.divide(*pairs.mean(axis=0))
                spread = f"{each.min():.1f} to {each.max():.1f}"
                wins = f"{np.sum(each < 1)} of {len(each)}"
                rows.append([part, rival, ours, f"{mean:.1f}", spread, wins])
    header = ["sweep", "rival", "against", "ratio of risks, largest n", "by target", "rival wins"]
    return table(header, rows) if rows else ""


def piecewise_figures(parts: "Parts") -> dict[str, "Figure"]:
    shown = [
        (result, name, result.sizes[-1])
        for result in parts.values()
        for name in _attending(result)[:1]
    ]
    attention = _attention_panels(shown, _COLUMNS)
    return {"piecewise": _risk_figure(parts)} | ({"attention": attention} if attention else {})
