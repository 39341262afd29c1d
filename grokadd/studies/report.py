"""A study folder's report, built from its runs without training."""

import math
from typing import Any

from grokadd.studies.catalogue import STUDIES
from grokadd.studies.claims import Verdict, judge
from grokadd.studies.design import Design, arms_of
from grokadd.studies.outcomes import Outcome, Seed, read_outcome
from grokadd.studies.tables import spread
from grokadd.tasks.names import CELLS
from smoothrate._runkit.folder import REPORT, RESULT
from smoothrate._runkit.presentation import save_figure, table, write_csv
from smoothrate._runkit.provenance import provenance
from smoothrate._runkit.storage import write_atomic, write_json

_METHOD = (
    "Figures are means over seeds ± their 95% t interval; the paper's are in brackets, and come "
    "from its own recipe. A claim holds if its margin's interval lies above zero, fails if it lies "
    "at or below zero, and is otherwise undecided, as it is with under three seeds."
)


def _row(arm: str, seed: int, run: Outcome) -> dict[str, Any]:
    rises = {"train": run.grokking.train, "test": run.grokking.test}
    return {
        "arm": arm,
        "seed": seed,
        "steps": run.result["steps"],
        "accuracy": run.accuracy(),
        "mse": run.test["mse"],
        **{cell: run.accuracy(cell) for cell in CELLS},
        **{name: run.helix[name] for name in ("r2", "r2_paper", "linear", "circular", "p_value")},
        "importance": run.helix["importance"][0],
        "learning": run.grokking.kind,
        **{f"{name}_midpoint": rise.midpoint if rise else None for name, rise in rises.items()},
        "sharpness": run.sharpness or None,
    }


def _verdict_table(verdicts: list[Verdict]) -> str:
    rows = []
    for found in verdicts:
        known = [margin for margin in found["margins"] if margin is not None]
        size = max(abs(found["mean"] or 0), found["half_width"] or 0, 1e-3)
        margin = spread(
            found["mean"], found["half_width"], max(0, 1 - math.floor(math.log10(size)))
        )
        favour = f"{sum(value > 0 for value in known)} of {len(known)}"
        rows.append([found["claim"], found["verdict"], margin, favour, found["measure"]])
    return table(["claim", "verdict", "margin", "seeds for", "the margin is"], rows)


def _read_seed(design: Design, arms: list[str], seed: int) -> Seed:
    outcomes = {arm: read_outcome(design.run_folder(arm, seed)) for arm in arms}
    return {arm: outcome for arm, outcome in outcomes.items() if outcome is not None}


def _introduction(design: Design, missing: list[str]) -> list[str]:
    settings = design.settings
    changed = {name: getattr(settings, name) for name in ("steps", "optimizer", "lr", "dropout")}
    changes = "".join(f", {name} {value}" for name, value in changed.items() if value is not None)
    parts = [f"The `{settings.recipe}` recipe{changes}, {settings.repeats} seed(s). {_METHOD}"]
    parts += [f"Note: {note}." for note in design.lr_notes()]
    if missing:
        parts.append(f"Unfinished or diverged, and left out: {', '.join(missing)}.")
    return parts


def _write_tables(design: Design, rows: list[dict[str, Any]], verdicts: list[Verdict]) -> None:
    if rows:
        write_csv(design.folder / "runs.csv", list(rows[0]), (list(row.values()) for row in rows))
    columns = ("study", "claim", "verdict", "mean", "half_width", "measure")
    claims = ([verdict.get(name) for name in columns] for verdict in verdicts)
    write_csv(design.folder / "claims.csv", columns, claims)


def write_report(design: Design) -> str:
    """Covers every study that the folder holds, and returns the tables of those asked for."""
    folder, arms = design.folder, arms_of(design.held)
    seeds = {seed: _read_seed(design, arms, seed) for seed in design.seeds}
    missing = [design.run_folder(a, s).name for s in seeds for a in arms if a not in seeds[s]]
    closing = _introduction(design, missing)
    page, verdicts = ["# The addition study", *closing], []
    for study in (STUDIES[name] for name in design.held):
        runs = {arm: [seed[arm] for seed in seeds.values() if arm in seed] for arm in study.arms}
        judged = [judge(study.name, claim, list(seeds.values())) for claim in study.claims]
        tables = [table(*parts) for parts in study.tables(runs, study.arms)]
        section = [f"## {study.name}", *tables, _verdict_table(judged)]
        verdicts += judged
        page += section
        if study.name in design.asked:
            closing += section
        for name, draw in study.figures.items():
            if (figure := draw(runs, study.arms)) is not None:
                save_figure(figure, folder / name)
                page.append(f"![{name}]({name}.png)")

    finished = [(arm, seed) for arm in arms for seed in seeds if arm in seeds[seed]]
    rows = [_row(arm, seed, seeds[seed][arm]) for arm, seed in finished]
    _write_tables(design, rows, verdicts)
    write_atomic(folder / REPORT, "\n\n".join(page) + "\n")
    found = {"recipe": design.settings.recipe, "claims": verdicts, "runs": rows, "missing": missing}
    facts = provenance(folder, (seeds[seed][arm].result for arm, seed in finished))
    write_json(folder / RESULT, found | facts)
    return "\n\n".join(closing)
