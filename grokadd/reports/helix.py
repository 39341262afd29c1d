"""Helix fits and interventions as tables and files."""

from pathlib import Path
from typing import Any

import numpy as np

from grokadd.reports.figures import helix_figure
from smoothrate._runkit.presentation import literal, save_figure, table, write_csv
from smoothrate._runkit.storage import writing_to

_MEANINGS = {
    "r2": "share of the variance on the helix",
    "linear": "the line alone",
    "circular": "what the circles add",
    "chance": "r2 of random embeddings",
    "lookup": "r2 of a random vector for each last digit",
    "p_value": "of r2, against 999 shuffles of the rows",
    "r2_paper": "r2 with no intercept, as published",
}


def fit_table(helix: dict[str, Any]) -> str:
    """A column for the embedding, and one for each of `layers` if the fit has them."""
    fits = [helix, *helix.get("layers", ())]
    rows = [[name, *(f"{fit[name]:.3f}" for fit in fits), text] for name, text in _MEANINGS.items()]
    for i, period in enumerate(helix["periods"]):
        powers = (f"{fit['importance'][i]:.2f}" for fit in fits)
        rows.append([f"importance, T = {period:g}", *powers, "power over the mean; 1 for noise"])
    layers = (f"layer {number}" for number in range(1, len(fits)))
    return table(["measure", "embedding", *layers, "meaning"], rows)


def peaks(spectrum: list[float], numbers: int) -> str:
    strongest = np.argsort(spectrum)[::-1][:5]
    listed = ", ".join(f"{numbers / (k + 1):.3g} ({spectrum[k]:.1f})" for k in strongest)
    return f"Strongest periods, with their power over the mean: {listed}."


def patch_tables(found: dict[str, Any]) -> str:
    ablation, rotation = found["ablation"], found["rotation"]
    parts = [
        f"Accuracy on {found['problems']:,} test problems is {ablation['intact']:.1%}. With a "
        f"subspace of rank {ablation['rank']} removed from the number embeddings, or kept alone:",
        table(
            ["subspace", "its variance", "removed", "kept alone"],
            (
                [name, *(f"{ablation[name][key]:.1%}" for key in ("variance", "removed", "kept"))]
                for name in ("helix", "principal", "random")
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


def write_files(folder: Path, matrix: Any, helix: dict[str, Any], title: str) -> None:
    periods = helix["periods"]
    figure = helix_figure(matrix, literal(title), 10 if 10 in periods else max(periods))
    rows = ([k / len(matrix), len(matrix) / k, p] for k, p in enumerate(helix["spectrum"], 1))
    with writing_to(folder):
        save_figure(figure, folder / "helix-fit")
        write_csv(folder / "spectrum.csv", ["frequency", "period", "power"], rows)
