"""A run's report, built from its stored records alone."""

from typing import cast

from scipy.stats import binomtest

from grokadd.geometry.fit import line_and_circle_shares
from grokadd.geometry.report import helix_summary, verdict_figure, verdict_sentence
from grokadd.grokking.report import (
    accuracy_figure,
    learning_section,
    length_figure,
    measures_note,
    measures_table,
    progress_figure,
)
from grokadd.models.scoring import Scores
from grokadd.runs.evaluation import PROBES
from grokadd.runs.folder import WRONG, RunResult
from grokadd.runs.plan import RunPlan, resolve
from grokadd.runs.run import Run, learning_curves
from grokadd.runs.user_code import OPENED_WITH, STEP_PARTS
from grokadd.tasks.addition import ThreeDigits
from grokadd.tasks.lineage import held_by
from grokadd.tasks.modular import Modular
from grokadd.tasks.published import DEPTH
from grokadd.tasks.settings import TaskSettings
from grokadd.tasks.splits import split_problems, stacked
from grokadd.tasks.task import Count
from grokadd.training.settings import PATTERNS
from smoothrate._runkit.folder import REPORT
from smoothrate._runkit.presentation import (
    duration,
    literal,
    plain_text,
    save_figure,
    table,
    write_csv,
)
from smoothrate._runkit.storage import write_atomic

_ACCURACY_COLUMNS = ("correct", "accuracy", "95% interval")
_LABELS = {  # of extra scores
    "unmirrored": "b, a not trained",
    "carries": "columns that carry",
    "beyond": "beyond training",
}


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    low, high = binomtest(correct, total).proportion_ci(method="wilson")
    return float(low), float(high)


def _accuracy_row(name: str, count: Count) -> list[str]:
    correct, total = count["correct"], count["total"]
    low, high = wilson_interval(correct, total)
    return [name, f"{correct:,}/{total:,}", f"{correct / total:.3%}", f"{low:.2%} to {high:.2%}"]


def _extra_scores(test: Scores) -> tuple[dict[str, Count], dict[str, dict[str, Count]]]:
    """The task's own scores: those that are one count, and those that are counts by name."""
    single, broken_down = {}, {}
    for name, value in test.items():
        if name != "cells" and isinstance(value, dict):
            if isinstance(value.get("total"), int):
                single[name] = cast(Count, value)
            else:
                broken_down[name] = value
    return single, broken_down


def _result(run: Run) -> RunResult:
    assert run.result is not None, "only a run that has ended has a report"
    return run.result


def _task_name(settings: TaskSettings) -> str:
    if settings.modulus is not None:
        return f"{settings.operation} mod {settings.modulus}"
    spelling = [
        *([f"{settings.digits} digits"] if settings.digits != 3 else []),
        *(["digit tokens"] if settings.tokens == "digit" else []),
        *([settings.answer] if settings.answer != "plain" else []),
    ]
    return f"{settings.operation} ({', '.join(spelling)})" if spelling else settings.operation


def _title(run: Run) -> str:
    settings, own = run.settings, run.plan.user.records
    task = own["task"]["name"] if "task" in own else _task_name(run.plan.data)
    model = f"at ({settings.width}, {settings.layers})"
    if "model" in own:
        model = f"with {own['model']['name']}"
    curriculum = "" if settings.curriculum == "none" else f", {settings.curriculum} curriculum"
    return f"{task} {model}, {settings.recipe} recipe{curriculum}, seed {settings.seed}"


def follows_nanda(plan: RunPlan) -> bool:
    """Whether the run is the `modular` recipe as it stands, for any number of steps."""
    theirs = resolve({"recipe": "modular"})
    same = (plan.data, plan.model, plan.optimizer) == (theirs.data, theirs.model, theirs.optimizer)
    own = plan.user.records or plan.has_given_start
    return same and plan.trains_on_all_at_once and not own


def _cells_and_total(test: Scores) -> list[tuple[str, Count]]:
    cells = list(test["cells"].items())
    if list(test["cells"]) == ["all"]:
        return cells
    total = "all"
    while total in test["cells"]:
        total += " together"
    return [*cells, (total, test)]


def embedding_note(run: Run) -> str | None:
    """Says where the number embeddings came from, unless they started at random."""
    settings = run.settings
    planted = [each.embedding for each in run.plan.ancestors]
    inherited = next((name for name in planted if name in PATTERNS), None)
    if settings.embedding in PATTERNS:
        source = f"were planted as the pattern `{settings.embedding}`"
    elif given := settings.embedding or settings.from_run:
        source = f"were taken from {plain_text(given)}"
        if inherited and not (settings.embedding and settings.from_run):
            source += f", which descends from the planted pattern `{inherited}`"
    else:
        return "The embeddings were frozen at random." if settings.freeze_embedding else None
    if settings.freeze_embedding:
        return f"The embeddings {source}, and frozen, so this run learned none of their structure."
    return f"The embeddings {source}, so their structure need not have been learned in this run."


def _ancestors_note(run: Run, test: Scores) -> str | None:
    plan = run.plan
    if not plan.ancestors:
        return None
    whole = stacked(split_problems(plan.task, "test", plan.settings.split_seed, plan.task.groups))
    if not (seen := int(held_by(plan.ancestors, whole).sum())):
        return None
    counted = (
        "No score counts them."
        if "start" in _result(run)
        else ("These stored scores count them; repeat the run for scores that do not.")
    )
    return (
        f"{seen:,} of the test split's {len(whole):,} problems were in the training split of a run "
        f"that this one descends from. {counted}"
    )


def summary(run: Run) -> str:
    """The closing table of a run that has ended."""
    result = _result(run)
    head = (
        f"{plain_text(_title(run))}: {result['status']} after {result['steps']:,} steps and "
        f"{duration(result['wall_seconds'])} on {result['device']}."
    )
    if (test := result["test"]) is None:
        return f"{head}\n\nThe loss or the weights stopped being finite. Try a lower --lr."
    counts = [
        *_cells_and_total(test),
        *((_LABELS.get(name, name), count) for name, count in _extra_scores(test)[0].items()),
        *((f"{name}, beyond training", count) for name, count in test.get("beyond", {}).items()),
    ]
    rows = [_accuracy_row(name, count) for name, count in counts if count["total"]]
    mse = "undefined" if test["mse"] is None else f"{test['mse']:.4g}"
    lines = [f"Mean squared error {mse}; {test['no_number']:,} answers were no number."]
    scores = table(["test problems", *_ACCURACY_COLUMNS], rows)
    left_out, origin = _ancestors_note(run, test), embedding_note(run)
    if isinstance(run.task, Modular):
        trained = f"It trained on {len(run.problems('train')):,} of the {run.task.pairs:,} pairs."
        measures = measures_table(run.history, follows_nanda(run.plan))
        return "\n\n".join(filter(None, [f"{head} {trained}", scores, left_out, measures, origin]))
    if helix := result["helix"]:
        lines += map(verdict_sentence, helix["periodicity"])
        lines.append(
            f"The circle explains {helix['circular']:.1%} of the variance, and the line "
            f"{helix['linear']:.1%}."
        )
    lines += [origin] if origin else []
    return "\n\n".join(filter(None, [head, scores, left_out, " ".join(lines)]))


def _errors_section(test: Scores) -> str:
    tables = [
        table(
            [_LABELS.get(score, score), *_ACCURACY_COLUMNS],
            [_accuracy_row(name, count) for name, count in counts.items() if count["total"]],
        )
        for score, counts in _extra_scores(test)[1].items()
        if counts and score != "beyond"  # the summary has those
    ]
    listed = f"`{WRONG}` lists the {test['total'] - test['correct']:,} wrong answers."
    return "\n\n".join(["## Errors", *tables, listed])


def _write_accuracies(run: Run, test: Scores) -> None:
    groups = [
        ("cell", _cells_and_total(test)),
        *((name, list(counts.items())) for name, counts in _extra_scores(test)[1].items()),
    ]
    rows = (
        [group, name, c["correct"], c["total"], *wilson_interval(c["correct"], c["total"])]
        for group, counts in groups
        for name, c in counts
        if c["total"]
    )
    write_csv(run.folder / "accuracy.csv", ["by", "group", "correct", "total", "low", "high"], rows)


def _draw_learning(run: Run, title: str) -> str:
    if isinstance(run.task, Modular):
        save_figure(progress_figure(run.history, title), run.folder / "progress")
        return f"![progress measures](progress.png)\n\n{measures_note(run.task)}"
    shares = [line_and_circle_shares(run.embeddings(row["step"])) for row in run.history]
    figure = accuracy_figure(run.history, run.plan.training.phase_change, title, shares)
    save_figure(figure, run.folder / "accuracy")
    if "beyond" not in run.history[0]:
        return "![accuracy by cell](accuracy.png)"
    save_figure(length_figure(run.history, title), run.folder / "length")
    return "![accuracy by cell](accuracy.png)\n\n![accuracy by length](length.png)"


def write_report(run: Run, figures: bool = True) -> None:
    plan, result, title = run.plan, _result(run), literal(_title(run))
    settings = plan.settings
    parts = [f"# {plain_text(_title(run))}", summary(run)]
    if settings.from_run is not None:
        parts.append(f"Training started from the weights of {plain_text(settings.from_run)}.")
    if plan.lr_note:
        parts.append(f"Note: {plan.lr_note}.")
    published = DEPTH.get((settings.width, settings.layers))
    if plan.user.model or settings.heads != 4 or plan.model.ffn_width != 4 * settings.width:
        published = None
    if published and isinstance(run.task, ThreeDigits) and settings.operation == "add":
        parts.append(
            f"Kumadaki and Yoshinaga report {published[3]}% for a model of this size, trained on "
            "all cells at once with L2R tokens and the `paper` recipe."
        )
    if run.history:
        by_cell = {cell: learning_curves(run, (cell,)) for cell in settings.cells}
        parts += ["## Learning", *([_draw_learning(run, title)] if figures else [])]
        parts.append(learning_section(run.task, run.history, by_cell, run.task.probes or PROBES))
    if test := result["test"]:
        _write_accuracies(run, test)
        if (run.folder / WRONG).exists():
            parts.append(_errors_section(test))
    if helix := result["helix"]:
        parts += filter(None, ["## Helix", embedding_note(run), helix_summary(helix)])
        if figures:
            planted = f", embedding {literal(settings.embedding)}" if settings.embedding else ""
            figure = verdict_figure(run.embeddings(), helix, title + planted)
            save_figure(figure, run.folder / "helix")
            parts.append("![helix](helix.png)")
    if replaced := [part for part in STEP_PARTS if part in plan.user.records]:
        parts.append(
            f"It had its own {' and '.join(replaced)}; give `train` the same to repeat it."
        )
    else:
        own = "".join(f" --{part} MODULE:NAME" for part in OPENED_WITH if part in plan.user.records)
        parts.append(f"Repeat this run with `grokadd run --config config.json{own} --out NEW`.")
        parts += [] if figures else ["With `--out .` instead, that command draws its figures."]
    write_atomic(run.folder / REPORT, "\n\n".join(parts) + "\n")
