"""The figure of the preset `ladder`: every rung, and the steps from a stock transformer to ours."""

from smoothrate._runkit.presentation import new_figure, table
from smoothrate.reports.comparison import Extras, Parts
from smoothrate.reports.figures import draw_curve, draw_ratios, finish_ratios, legend_below
from smoothrate.reports.tables import floor_multiple

RUNGS = "rungs"
# Each step keeps the changes before it: its sweep, its estimator, and what it changes.
_STEPS = (
    (RUNGS, "transformer-stock", "transformer-stock"),
    ("adam", "transformer-trained", "the paper's class, by Adam with an L2 penalty"),
    ("eigenbasis", "transformer-trained", "+ Adam in the units' eigenbasis"),
    ("spectrum", "transformer-trained", "+ a penalty that follows the eigenvalues"),
    (RUNGS, "transformer-trained", "+ set by the evidence: transformer-trained"),
)


def ladder_extras(parts: Parts) -> Extras:
    figure = new_figure(10, 5.6)
    rungs, ablation = figure.subplots(1, 2, sharey=True)
    steps = [(parts[part], name, label) for part, name, label in _STEPS if name in parts[part]]
    styles = {name: index for index, name in enumerate(parts[RUNGS])}
    for index, (result, name, label) in enumerate(steps, len(styles) - 2):
        style = styles[name] if result is parts[RUNGS] else index  # a rung looks the same in both
        draw_curve(ablation, label, result[name], style, result.floors)
    draw_ratios(parts[RUNGS], rungs)  # only now, since it fixes the limits that both share
    finish_ratios(ablation)
    legend_below(ablation)
    rungs.set_title("The ladder")
    ablation.set(title="From stock to trained (all told nothing)", ylabel="")
    rows = [
        [label, result[name].repeats, *map(floor_multiple, result[name].points)]
        for result, name, label in steps
    ]
    header = ["risk ÷ floor", "repeats", *(f"n = {n:,}" for n in parts[RUNGS].sizes)]
    return Extras({"ladder": figure}, [table(header, rows)])
