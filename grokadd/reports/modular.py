"""The progress measures of a modular run, as a figure and as a table beside Nanda et al.'s."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from grokadd.config.plan import RunPlan
from grokadd.config.recipes import MODULAR
from grokadd.storage.records import Evaluation
from grokadd.tasks.modular import Modular
from smoothrate._runkit.presentation import COLOURS, new_figure, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEARNED = 0.99
# From re-analyses of the run of Nanda et al. (2023). There a step is an epoch.
_PUBLISHED = ("memorising ends by about 1,400", "near 10,600", "five", "0.74")
_SMALLEST_DRAWN_LOSS = 1e-12


def _first_learned(history: Sequence[Evaluation], accuracies: Sequence[float]) -> str:
    steps = (row["step"] for row, a in zip(history, accuracies, strict=True) if a >= _LEARNED)
    return next((f"{step:,}" for step in steps), "not reached")


def _is_published_set_up(plan: RunPlan) -> bool:
    settings = plan.settings
    shape = (settings.width, settings.layers, settings.heads, plan.model_config.ffn_width)
    task = (settings.modulus, settings.operation, settings.pair_fraction, settings.train_fraction)
    own = plan.user.records or plan.has_given_start
    same_recipe = plan.recipe == replace(MODULAR, steps=plan.steps)
    return not own and same_recipe and shape == (128, 1, 4, 512) and task == (113, "add", 0.3, 1)


def measures_table(plan: RunPlan, history: Sequence[Evaluation]) -> str:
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
    if _is_published_set_up(plan):
        header.append("Nanda et al.")
        rows = [[*row, published] for row, published in zip(rows, _PUBLISHED, strict=True)]
    if all("unmirrored" in row for row in history):
        step = _first_learned(history, [row["unmirrored"]["accuracy"] for row in history])
        name = f"first step with {_LEARNED:.0%} where b, a was not trained"
        rows.insert(2, [name, step, ""][: len(header)])
    return table(header, rows)


def progress_figure(history: Sequence[Evaluation], title: str) -> "Figure":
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
