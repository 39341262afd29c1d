"""How a run learned, as figures and tables: by cell, and by Nanda et al.'s measures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from grokadd.grokking.delays import Collapse, Rise, measure_grokking
from grokadd.tasks.modular import Modular
from grokadd.tasks.task import Task
from smoothrate._runkit.presentation import COLOURS, MARKERS, literal, new_figure, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from grokadd.runs.folder import Evaluation


Curves = Mapping[str, Sequence[float]]  # step, train, test and unmirrored


def accuracy_figure(
    history: "Sequence[Evaluation]",
    phase_change: int,
    title: str,
    shares: Sequence[tuple[float, float]],
) -> "Figure":
    """Each cell on problems whose mirror was not trained, with all its test problems faint behind.

    `shares` has the embeddings' variance on the line and on the circle, for each row of `history`.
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
    line, circle = np.transpose(shares)
    below.plot(steps, circle, color="black", label="circle, T = 10")
    below.plot(steps, line, color="grey", linestyle="--", label="line")
    below.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=3)
    below.set(xlabel="step", ylabel="fraction of\nvariance", ylim=(0, None), xlim=(0, None))
    for axes in (above, below):
        axes.grid(alpha=0.25)
        if phase_change:
            axes.axvline(phase_change, color="grey", linewidth=1)
    return figure


_LEARNED = 0.99
# From re-analyses of the run of Nanda et al. (2023). There a step is an epoch.
_PUBLISHED = ("memorising ends by about 1,400", "near 10,600", "five", "0.74")
_SMALLEST_DRAWN_LOSS = 1e-12


def length_figure(history: "Sequence[Evaluation]", title: str) -> "Figure":
    """Accuracy by length through training, with a line above the lengths that were trained."""
    by_step = [row["test"]["cells"] | row["beyond"] for row in history]
    names, steps = list(by_step[0]), [row["step"] for row in history]
    shares = [
        [100 * each[name]["correct"] / each[name]["total"] for each in by_step] for name in names
    ]
    figure = new_figure(7, 1.5 + 0.17 * len(names))
    axes = figure.add_subplot(title=title, xlabel="step")
    mesh = axes.pcolormesh([0, *steps], np.arange(len(names) + 1) - 0.5, shares, vmin=0, vmax=100)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.axhline(len(history[0]["test"]["cells"]) - 0.5, color=COLOURS[1])
    figure.colorbar(mesh, label="test accuracy (%)")
    return figure


def _first_learned(history: "Sequence[Evaluation]", accuracies: Sequence[float]) -> str:
    steps = (row["step"] for row, a in zip(history, accuracies, strict=True) if a >= _LEARNED)
    return next((f"{step:,}" for step in steps), "not reached")


def measures_table(history: "Sequence[Evaluation]", as_published: bool) -> str:
    """`as_published`: whether the run has the set-up of Nanda et al., to compare it with."""
    last = history[-1]
    rows = [
        [
            f"first step with {_LEARNED:.0%} in training",
            _first_learned(history, [row["train"]["accuracy"] for row in history]),
        ],
        [
            f"first step with {_LEARNED:.0%} on test",
            _first_learned(history, [row["test"]["accuracy"] for row in history]),
        ],
    ]
    if "gini" in last:
        rows.append(["key frequencies", ", ".join(map(str, last["key_frequencies"])) or "none"])
        rows.append(["Gini coefficient of the embedding", f"{last['gini']:.2f}"])
    header = ["measure", "this run"]
    if as_published:
        header.append("Nanda et al.")
        rows = [[*row, published] for row, published in zip(rows, _PUBLISHED, strict=True)]
    if all("unmirrored" in row for row in history):
        step = _first_learned(history, [row["unmirrored"]["accuracy"] for row in history])
        name = f"first step with {_LEARNED:.0%} where b, a was not trained"
        rows.insert(2, [name, step, ""][: len(header)])
    return table(header, rows)


def progress_figure(history: "Sequence[Evaluation]", title: str) -> "Figure":
    figure = new_figure(7, 7)
    accuracy, loss, norm = figure.subplots(3, sharex=True, height_ratios=(2, 3, 2))
    steps = [row["step"] for row in history]
    for label, colour, scores in (
        ("training", COLOURS[0], [row["train"] for row in history]),
        ("test", COLOURS[1], [row["test"] for row in history]),
    ):
        accuracy.plot(steps, [100 * s["accuracy"] for s in scores], color=colour, label=label)
        losses = [max(s["loss"], _SMALLEST_DRAWN_LOSS) for s in scores]
        loss.plot(steps, losses, color=colour, label=label)
    if all("unmirrored" in row for row in history):
        accuracy.lines[-1].set(linestyle=":", label="test, all")
        shares = [100 * row["unmirrored"]["accuracy"] for row in history]
        accuracy.plot(steps, shares, color=COLOURS[1], label="test, where b, a\nwas not trained")
    if "excluded_loss" in history[0]:
        for label, colour, style, losses in (
            ("excluded", COLOURS[2], "--", [row["excluded_loss"] for row in history]),
            ("restricted", COLOURS[3], "-.", [row["restricted_loss"] for row in history]),
        ):
            losses = [max(value, _SMALLEST_DRAWN_LOSS) for value in losses]
            loss.plot(steps, losses, color=colour, linestyle=style, label=label)
    norm.plot(steps, [row["weight_norm"] for row in history], color="black")
    if "gini" in history[0]:
        gini = norm.twinx()
        gini.plot(steps, [row["gini"] for row in history], color="grey", linestyle="--")
        gini.set(ylabel="Gini coefficient (dashed)", ylim=(0, 1))
    accuracy.set(ylabel="accuracy (%)", ylim=(-2, 102), title=title)
    loss.set(ylabel="loss", yscale="log")
    norm.set(ylabel="weight norm", xlabel="step", xlim=(0, None))
    for axes in (accuracy, loss):
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for axes in (accuracy, loss, norm):
        axes.grid(alpha=0.25)
    return figure


def measures_note(task: Modular) -> str:
    if task.cycle is None:
        return f"The Fourier measures of products need an odd prime, and {task.modulus} is none."
    order = " Residues stand in the order of their discrete logarithms."
    return (
        "Restricted loss keeps only the logits' terms at the key frequencies. Excluded loss "
        "removes those terms, on training pairs. Both use the key frequencies that the embedding "
        "has at that step." + (order if task.operation in ("mul", "div") else "")
    )


def _collapses_cell(collapses: tuple[Collapse, ...]) -> str:
    if not collapses:
        return "none"
    first, last = collapses[0], collapses[-1]
    ending = "not recovered" if last.recovery is None else f"recovered at {last.recovery:,.0f}"
    if len(collapses) == 1:
        return f"at {first.step:,.0f}, {ending}"
    return f"{len(collapses)}, from {first.step:,.0f}; the last at {last.step:,.0f}, {ending}"


def _midpoint(rise: Rise | None) -> str:
    return f"{rise.midpoint:,.0f}" if rise else "–"


def learning_section(
    task: Task, history: "Sequence[Evaluation]", by_cell: Mapping[str, Curves], probes: int
) -> str:
    apart, rows = all("unmirrored" in row for row in history), []
    for cell, curves in by_cell.items():
        if "test" not in curves:  # an ancestor trained on all of them
            continue
        found = usual = measure_grokking(curves["step"], curves["train"], curves["test"])
        beside = []
        if apart:
            counts = history[-1]["unmirrored"]["cells"].get(cell)
            beside = [f"{counts['total']:,}" if counts else "none", _midpoint(usual.test)]
            if counts:
                found = measure_grokking(curves["step"], curves["train"], curves["unmirrored"])
        sharpness = f"{found.test.sharpness:.1f}" if found.test else "–"
        judged = [_midpoint(found.train), _midpoint(found.test), sharpness, found.kind]
        rows.append([cell, *judged, _collapses_cell(found.collapses), *beside])
    header = ["cell", "training midpoint", "test midpoint", "sharpness", "learning", "collapses"]
    mirror = "They may include problems whose mirror b, a was trained."
    if apart:
        header += ["b, a not trained", "midpoint on all"]
        mirror = (
            "Learning is judged on those whose mirror b, a was not trained, since a model may "
            "answer the others from memory; a cell that has none is judged on all. The last two "
            "columns give their number, and the test midpoint with the others counted too."
        )
    return (
        f"Each point scores up to {probes:,} test problems of a cell. "
        + (f"{mirror} " if len(task.operand_names) == 2 else "")
        + "Sharpness is a fitted rise's midpoint over its steps from 10% to 90% of the way. "
        "A collapse is a large fall in training or test accuracy after it has risen.\n\n"
        + table(header, rows)
    )
