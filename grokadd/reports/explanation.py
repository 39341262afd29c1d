"""The report of `grokadd.explain`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from grokadd.analysis.components import component_name
from grokadd.analysis.explanation import MIN_COST, Explanation, Timeline
from grokadd.analysis.interchange import carriers
from grokadd.analysis.layer_fits import stream_label
from grokadd.analysis.probes import COMPUTED
from grokadd.reports import explanation_figures as figures
from smoothrate._runkit.folder import REPORT, environment
from smoothrate._runkit.presentation import plain_text, save_figure, table
from smoothrate._runkit.storage import write_atomic, write_json, writing_to

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
        image("attention", figures.attention_figure(found)),
        "Each head and each MLP is replaced, in turn, by its mean output at each position. A part "
        f"that another can stand in for costs little. These cost {MIN_COST:.0%} or more:",
        _ablation_table(found),
        image("ablation", figures.ablation_figure(found)),
        "## Logit lens",
        "Each stream is read through the model's final norm and unembedding, at the position "
        "before each token of the reply.",
        image("lens", figures.lens_figure(found)),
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
            image("probes", figures.probe_figure(found)),
            "A carry can be read wherever its two digits have been gathered, even in a random "
            "network. `computed` is the fraction that a stream explains of what a linear function "
            f"of the tokens so far misses. These features reach {COMPUTED}:",
            _probe_table(found),
            image("computed", figures.computed_figure(found)),
        ]
    if found["patching"]:
        parts += [
            "## Patching",
            "One position's stream is copied from a problem that differs in one digit, or in one "
            "carry alone. The table gives the fraction of pairs in which the model then writes the "
            "other problem's token, at the first place where the two replies differ.",
            _patching_table(found),
            image("patching", figures.patching_figure(found)),
        ]
    parts.append("## Through training")
    if timeline is None:
        return [*parts, "No kept steps were followed. `grokadd.run --keep-every` keeps them."]
    return [
        *parts,
        "Each finding is measured at the same place in earlier weights. The table gives the first "
        "of those steps from which it stays past halfway. Accuracy is shaded in every panel.",
        _timeline_table(timeline),
        image("training", figures.timeline_figure(timeline)),
    ]


def write_report(
    record: Path, found: Explanation, timeline: Timeline | None, about: Mapping[str, object]
) -> None:
    """Write `record`, and beside it the figures and the report. `about` has the cell and step."""
    folder = record.parent

    def image(name: str, figure: "Figure") -> str:
        save_figure(figure, folder / name)
        return f"![{name}]({name}.png)"

    head = [
        f"# Inside the model at step {about['step']}, on {plain_text(str(about['cell']))}",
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
