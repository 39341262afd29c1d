"""A run's report, built from its stored records alone."""

import math
from typing import Any

from grokadd.figures import accuracy_figure, helix_figure
from grokadd.stored_run import Run
from grokadd.training import PROBES
from smoothrate._runkit.folder import REPORT
from smoothrate._runkit.presentation import duration, save_figure, table
from smoothrate._runkit.storage import write_atomic

# Kumadaki and Yoshinaga, Table 2: test accuracy in % by (width, layers).
PUBLISHED = {(32, 4): 7.85, (32, 8): 10.25, (64, 4): 95.63, (32, 16): 99.93, (64, 8): 99.99,
             (64, 16): 99.99}  # fmt: skip
_Z = 1.959964


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% score interval of a proportion."""
    spread = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4)
    low, high = ((correct + _Z**2 / 2 + sign * spread) / (total + _Z**2) for sign in (-1, 1))
    return max(0.0, low), min(1.0, high)


def _accuracy_row(name: str, count: dict[str, Any]) -> list[str]:
    correct, total = count["correct"], count["total"]
    low, high = wilson_interval(correct, total)
    return [name, f"{correct:,}/{total:,}", f"{correct / total:.3%}", f"{low:.2%} to {high:.2%}"]


def _title(run: Run) -> str:
    settings = run._plan.settings
    curriculum = "" if settings.curriculum == "none" else f", {settings.curriculum} curriculum"
    return (
        f"{settings.operation} at ({settings.width}, {settings.layers}), "
        f"{settings.recipe} recipe{curriculum}, seed {settings.seed}"
    )


def summary(run: Run) -> str:
    """The closing table of a run that has ended."""
    result = run.result or {}
    head = (
        f"{_title(run)}: {result['status']} after {result['steps']:,} steps and "
        f"{duration(result['wall_seconds'])} on {result['device']}."
    )
    if (test := result["test"]) is None:
        return f"{head}\n\nThe loss or the weights stopped being finite. Try a lower --lr."
    counts = {**test["cells"], "all": test, "b, a not trained": test["unmirrored"]}
    rows = [_accuracy_row(name, count) for name, count in counts.items()]
    mse = "undefined" if test["mse"] is None else f"{test['mse']:.4g}"
    lines = [f"Mean squared error {mse}; {test['no_number']:,} answers were no number."]
    if helix := result["helix"]:
        lines.append(f"Helix at T = 10: R² {helix['r2']:.3f} (chance {helix['chance']:.3f}).")
    scores = table(["test problems", "correct", "accuracy", "95% interval"], rows)
    return "\n\n".join([head, scores, " ".join(lines)])


def _helix_section(helix: dict[str, Any]) -> str:
    rows = [
        ("R²", f"{helix['r2']:.3f}", "share of the variance of tokens 0..99 on the helix"),
        ("linear share", f"{helix['linear']:.3f}", "the line alone"),
        ("circular share", f"{helix['circular']:.3f}", "what the circle adds"),
        ("chance", f"{helix['chance']:.3f}", "R² of random embeddings, a third of it linear"),
        ("lookup", f"{helix['lookup']:.3f}", "R² of a random vector for each last digit"),
        ("p-value", f"{helix['p_value']:.3f}", "against 999 shuffles of the rows"),
        (
            "R² as published",
            f"{helix['r2_paper']:.3f}",
            "no intercept; the paper has .261 at (64, 4)",
        ),
        ("importance", f"{helix['importance'][0]:.2f}", "power at 1/10 over the mean; 1 for noise"),
    ]
    return f"## Helix\n\n{table(['measure', 'value', 'meaning'], rows)}\n\n![helix](helix.png)"


def write_report(run: Run) -> None:
    plan, result, title = run._plan, run.result or {}, _title(run)
    settings = plan.settings
    parts = [f"# {title}", summary(run)]
    published = PUBLISHED.get((settings.width, settings.layers))
    if published and settings.operation == "add":
        parts.append(
            f"Kumadaki and Yoshinaga report {published}% for a model of this size, trained on "
            "all cells at once with L2R tokens and the `paper` recipe."
        )
    if run.history:
        save_figure(accuracy_figure(run.history, plan.phase_change, title), run.folder / "accuracy")
        parts.append(
            "## Learning\n\n![accuracy by cell](accuracy.png)\n\n"
            f"Each point scores up to {PROBES} test problems of a cell (1d+1d has ten). "
            "`metrics.jsonl` has the training and validation figures too."
        )
    if result["helix"]:
        save_figure(helix_figure(run.embeddings(), title), run.folder / "helix")
        parts.append(_helix_section(result["helix"]))
    parts.append("Repeat this run with `python -m grokadd.run --config config.json --out NEW`.")
    write_atomic(run.folder / REPORT, "\n\n".join(parts) + "\n")
