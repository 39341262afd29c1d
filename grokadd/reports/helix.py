"""Helix fits and interventions as tables and files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from grokadd.analysis.helix_fit import detrended_spectrum
from grokadd.analysis.periodicity import Periodicity
from grokadd.analysis.spectra import Peak
from grokadd.reports.figures import helix_figure
from grokadd.reports.helix_layers import fits_table, layers_figure, patching_table
from smoothrate._runkit.presentation import literal, save_figure, table, write_csv
from smoothrate._runkit.storage import writing_to

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A `HelixFit` as JSON holds it. The command adds `layers`, a list of such records, `patching`,
# `layer_fits`, `layer_patching` and, for a language model, `left_out` and `consecutive`.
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


def _left_out_sentence(found: HelixRecord) -> str:
    lead = f"The tokenizer splits {found['left_out']:,} of the numbers, which are left out."
    if not found["left_out"]:
        return "Every number is one token, and none is left out."
    if "periodicity" not in found:
        return f"{lead} Too few of the rest are consecutive for a verdict."
    first, last = found["consecutive"]
    return (
        f"{lead} Verdicts and the regression need consecutive numbers, and use {first} to {last}."
    )


def _test_sections(found: HelixRecord) -> list[str]:
    return [
        *map(verdict_sentence, found["periodicity"]),
        *_test_tables(found),
        _peaks_sentence(found["peaks"]),
        "The regression below measures size and does not detect a helix: a straight line has an "
        "r2 of 1 and a p-value of 0.001.",
        fit_table(found),
    ]


def helix_summary(found: HelixRecord) -> str:
    """A whole helix report as Markdown: verdicts, their evidence, the regression, any patching."""
    parts = [_left_out_sentence(found)] if "left_out" in found else []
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
    """Write the figures, the plain spectrum and the detrended one into `folder`."""
    fits, patching = helix.get("layer_fits"), helix.get("layer_patching")
    if fits or (patching and patching["patches"]):
        with writing_to(folder):
            save_figure(layers_figure(fits, patching, literal(title)), folder / "helix-layers")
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
