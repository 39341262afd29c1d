"""A study folder's report, built from its runs without training."""

import math
from typing import Any

from grokadd.studies.claims import CLAIMS, judge
from grokadd.studies.design import STUDIES, Design
from grokadd.studies.figures import study_figures
from grokadd.studies.outcomes import Outcome, read_outcomes
from grokadd.studies.tables import TABLES, spread
from grokadd.tasks.names import CELLS
from smoothrate._runkit.folder import REPORT, RESULT
from smoothrate._runkit.presentation import save_figure, table, write_csv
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
        "mse": run.result["test"]["mse"],
        **{cell: run.accuracy(cell) for cell in CELLS},
        **{name: run.helix[name] for name in ("r2", "r2_paper", "linear", "circular", "p_value")},
        "importance": run.helix["importance"][0],
        "learning": run.grokking.kind,
        **{f"{name}_midpoint": rise.midpoint if rise else None for name, rise in rises.items()},
        "sharpness": run.sharpness or None,
    }


def _verdict_table(verdicts: list[dict[str, Any]]) -> str:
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


def write_report(design: Design) -> str:
    """Covers every study that the folder holds, and returns the tables of those asked for."""
    folder, settings = design.folder, design.settings
    arms = list(dict.fromkeys(arm for study in design.held for arm in STUDIES[study]))
    seeds = read_outcomes(design, arms)
    runs = {arm: [found[arm] for found in seeds.values() if arm in found] for arm in arms}
    verdicts = [judge(c, list(seeds.values())) for c in CLAIMS if c.study in design.held]
    missing = [design.run_folder(a, s).name for s in seeds for a in arms if a not in seeds[s]]
    changed = {name: getattr(settings, name) for name in ("steps", "optimizer", "lr", "dropout")}
    changes = "".join(f", {name} {value}" for name, value in changed.items() if value is not None)
    head = [f"The `{settings.recipe}` recipe{changes}, {settings.repeats} seed(s). {_METHOD}"]
    head += [f"Unfinished or diverged, and left out: {', '.join(missing)}."] if missing else []
    page, closing = ["# The addition study", *head], head
    for study in design.held:
        section = [f"## {study}", *(table(*parts) for parts in TABLES[study](runs))]
        section.append(_verdict_table([found for found in verdicts if found["study"] == study]))
        closing = closing + section if study in design.asked else closing
        for name, figure in study_figures(study, runs).items():
            save_figure(figure, folder / name)
            section.append(f"![{name}]({name}.png)")
        page += section
    rows = [
        _row(arm, seed, seeds[seed][arm]) for arm in arms for seed in seeds if arm in seeds[seed]
    ]
    if rows:
        write_csv(folder / "runs.csv", list(rows[0]), (list(row.values()) for row in rows))
    columns = ["study", "claim", "verdict", "mean", "half_width", "measure"]
    write_csv(folder / "claims.csv", columns, ([v[name] for name in columns] for v in verdicts))
    write_atomic(folder / REPORT, "\n\n".join(page) + "\n")
    results = [run.result for group in runs.values() for run in group]
    facts = {name: results[0][name] if results else None for name in ("versions", "platform")}
    facts["device"] = "+".join(sorted({result["device"] for result in results})) or "none"
    facts["wall_seconds"] = sum(result["wall_seconds"] for result in results)
    content = {"recipe": settings.recipe, "claims": verdicts, "runs": rows, "missing": missing}
    write_json(folder / RESULT, content | facts)
    return "\n\n".join(closing)
