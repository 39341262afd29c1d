"""Rebuild every figure of the manual: `python -m benchmarks.figures`.

Each is drawn from a table in `benchmarks/results`, but for the README's two, which its own
examples draw.
"""

import contextlib
import csv
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import grokadd as ga
import smoothrate as sr

ROOT = Path(__file__).resolve().parent.parent
RESULTS, FIGURES = ROOT / "benchmarks/results", ROOT / "docs/figures"
PIECEWISE_TERMS = 209  # of the preset's targets, which set its floor
STYLES = {
    "transformer-trained": ("#0072B2", "o"),
    "transformer": ("#D55E00", "s"),
    "ridge": ("#009E73", "^"),
    "splines": ("#CC79A7", "D"),
    "transformer-stock": ("#E69F00", "v"),
    "ssm": ("#56B4E9", "P"),
    "mlp": ("#000000", "X"),
    "cnn": ("#882255", "<"),
    "maxpool": ("#999999", ">"),
    "transformer-relu": ("#EE3377", "d"),
    "transformer-frozen": ("#117733", "h"),
}

Rows = list[dict[str, str]]


def read(name: str) -> Rows:
    with (RESULTS / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def by(key: str, rows: Iterable[dict[str, str]]) -> dict[str, Rows]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def column(key: str, rows: Rows) -> np.ndarray:
    return np.array([float(row[key]) for row in rows])


def panels(rows: int, columns: int, height: float = 3.4, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9 if columns > 1 else 4.8, height), layout="constrained")
    axes = figure.subplots(rows, columns, **shared)
    for ax in figure.axes:
        ax.grid(alpha=0.25)
    return figure, axes


def style(estimator: str) -> dict[str, Any]:
    colour, marker = STYLES[estimator]
    return {"color": colour, "marker": marker, "markersize": 4, "label": estimator}


def log_axes(ax: Axes, heights: Iterable[float] = ()) -> None:
    """Sizes in powers of two. With `heights` as ticks, the axis is risk ÷ floor."""
    ax.set_xscale("log", base=2)
    ax.set_yscale("log")
    if heights := list(heights):
        ax.set_yticks(heights, [f"{height:g}" for height in heights])
        ax.set_yticks([], minor=True)
        ax.axhline(1, color="black", linestyle=":")


def draw_means(ax: Axes, fits: Rows, units: dict[str, float]) -> None:
    """Each estimator's mean risk with its standard error, in the unit of each n."""
    for estimator, own in by("estimator", fits).items():
        risks = {int(n): column("risk", rows) / units[n] for n, rows in by("n", own).items()}
        errors = [each.std(ddof=1) / np.sqrt(len(each)) for each in risks.values()]
        ax.errorbar(list(risks), [r.mean() for r in risks.values()], errors, **style(estimator))


def rate() -> Figure:
    fits, (figure, (left, right)) = read("rate"), panels(1, 2)
    floors = {row["n"]: float(row["floor"]) for row in fits}
    draw_means(left, fits, dict.fromkeys(floors, 1.0))
    left.plot(list(map(int, floors)), list(floors.values()), "k:", label="floor")
    log_axes(left)
    left.set(xlabel="sequences n", ylabel="risk")
    left.legend()
    draw_means(right, fits, floors)
    log_axes(right, [1, 1.25, 1.5, 2])
    right.set(xlabel="sequences n", ylabel="risk ÷ floor")
    return figure


def smoothness() -> Figure:
    figure, ax = panels(1, 1, height=3.8)
    ends = np.array([0.45, 0.85])
    ax.fill_between(ends, ends - 0.05, ends + 0.05, color="0.9", label="theory ± 0.05")
    for estimator, own in by("estimator", read("smoothness")).items():
        for space, rows in by("space", own).items():
            face = None if space == "mixed" else "none"
            look = style(estimator) | {"label": f"{estimator}, {space}", "markerfacecolor": face}
            x, y, margin = (column(key, rows) for key in ("theory", "exponent", "margin"))
            ax.errorbar(x, y, margin, linestyle="", **look)
    ax.set(xlabel="exponent in theory", ylabel="measured exponent")
    ax.legend(fontsize=8)
    return figure


def dimension() -> Figure:
    heights, (figure, axes) = read("dimension"), panels(1, 2, sharey=True)
    series = {
        "coordinates": by("outputs", heights)["1"],
        "outputs": by("coordinates", heights)["25"],
    }
    for ax, (varied, own) in zip(axes, series.items(), strict=True):
        for estimator, rows in by("estimator", own).items():
            ax.plot(column(varied, rows), column("height", rows), **style(estimator))
        log_axes(ax, [1, 2, 5, 10, 20, 50])
        ax.set_xticks(list(map(int, by(varied, own))), list(by(varied, own)))
        ax.set(xlabel=varied)
    axes[0].set(ylabel="risk ÷ floor at n = 16,384")
    axes[0].legend()
    return figure


def piecewise() -> Figure:
    fits, (figure, axes) = read("piecewise"), panels(3, 3, 7.5, sharex=True, sharey=True)
    floors = {n: sr.risk_floor(1, int(n), 1, PIECEWISE_TERMS) for n in by("n", fits)}
    parts = by("part", fits)
    for row, importance in zip(axes, ("level", "content", "neighbours"), strict=True):
        for ax, tokens in zip(row, (5, 17, 65), strict=True):
            part = f"{importance}-{tokens}"
            draw_means(ax, parts[part] + parts[f"rivals-{part}"], floors)
            log_axes(ax, [1, 10, 100])
            ax.set(title=f"{importance}, {tokens} tokens", xlabel="sequences n")
            ax.set(ylabel="risk ÷ floor")
            ax.label_outer()
    handles, names = axes[2, 1].get_legend_handles_labels()  # the panel with every rival
    figure.legend(handles, names, loc="outside lower center", ncols=5, frameon=False)
    return figure


def accuracy() -> Figure:
    figure, (left, right) = panels(1, 2, height=3.8)
    for cell, rows in by("cell", read("addition")).items():
        left.plot(column("step", rows), column("correct", rows) / column("total", rows), label=cell)
    left.set(xlabel="step", ylabel="test accuracy")
    left.legend(fontsize=8)

    embeddings = np.loadtxt(RESULTS / "addition-embeddings.csv", delimiter=",")
    embeddings -= embeddings.mean(axis=0)
    numbers = np.arange(len(embeddings))
    angles = 2 * np.pi * numbers / 10
    basis = np.column_stack([np.cos(angles), np.sin(angles), numbers - numbers.mean()])
    plane = np.linalg.qr(np.linalg.lstsq(basis, embeddings)[0][:2].T)[0]
    points = embeddings @ plane
    right.scatter(*points.T, s=0)
    for number, point in zip(numbers, points, strict=True):
        right.text(*point, str(number), color=f"C{number % 10}", size=7, ha="center", va="center")
    verdict = ga.fit_helix(embeddings).periodicity[0]["verdict"]
    right.set(title=f"embeddings at period 10: {verdict}", aspect="equal", xticks=[], yticks=[])
    return figure


def language_models() -> Figure:
    figure, axes = panels(1, 2, height=3, sharey=True)
    for ax, (model, rows) in zip(axes, by("model", read("language-models")).items(), strict=True):
        for fit, marker in (("helix", "o"), ("pca", "s"), ("polynomial", "^")):
            ax.plot(column("layer", rows), column(fit, rows), marker=marker, ms=4, label=fit)
        ax.set(title=model, xlabel="layer (0 is the embedding)", ylim=(0, 0.8))
    axes[0].set(ylabel="held-out R²")
    axes[0].legend()
    return figure


def language_periods() -> Figure:
    figure = Figure(figsize=(9, 12), layout="constrained")
    axes = figure.subplots(3, height_ratios=(13, 16, 21))
    for ax, (model, rows) in zip(axes, by("model", read("language-periods")).items(), strict=True):
        kinds = {"layer": int, "period": float, "verdict": str, "variance": float}
        codes: Any = [{name: kind(row[name]) for name, kind in kinds.items()} for row in rows]
        ga.Periods(codes, codes[-1]["layer"] + 1, numbers=500).plot(ax).set_title(model)
    return figure


def readme_examples() -> None:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for example in re.findall(r"```python\n(.*?)```", readme, re.DOTALL):
            exec(example, {"__name__": "__main__"})
        for picture in Path().glob("*.png"):
            shutil.copy(picture, FIGURES)


def from_tables() -> None:
    for draw in (
        rate,
        smoothness,
        dimension,
        piecewise,
        accuracy,
        language_models,
        language_periods,
    ):
        draw().savefig(FIGURES / f"{draw.__name__.replace('_', '-')}.png", dpi=130)


def main() -> None:
    from benchmarks.paper import publish

    pyplot.switch_backend("Agg")
    from_tables()
    publish()
    readme_examples()


if __name__ == "__main__":
    main()
