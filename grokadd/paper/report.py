"""A study folder's report, built from its records alone."""

import math
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grokadd import upgrade
from grokadd.comparisons.outcomes import Outcome, Seed
from grokadd.comparisons.statistics import (
    COVERAGE,
    LEARNING_COLUMNS,
    LEARNING_NOTE,
    RISEN,
    STAGES,
    learning_cells,
)
from grokadd.comparisons.verdicts import Verdict, judge, mark_holm
from grokadd.paper.catalogue import STUDIES, Study
from grokadd.paper.design import Design, RunKey, arms_of
from grokadd.paper.tables import Table
from grokadd.tasks.settings import CELLS
from smoothrate._runkit.folder import REPORT, RESULT, provenance
from smoothrate._runkit.presentation import (
    COLOURS,
    legend_entries,
    literal,
    new_figure,
    save_figure,
    table,
    write_csv,
)
from smoothrate._runkit.storage import write_atomic, write_json

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_VERDICTS = {
    "holds": (COLOURS[2], "o"),
    "negligible": (COLOURS[5], "D"),
    "fails": (COLOURS[1], "X"),
    "undecided": ("grey", "s"),
    "not testable": (COLOURS[4], "v"),
}
_COLUMNS, _LINE = 4, 44  # characters


def _draw_claim(axes: "Axes", by_budget: list[Verdict]) -> None:
    claim = by_budget[0]
    for height, found in enumerate(by_budget):
        colour, marker = _VERDICTS[found["verdict"]]
        known = [margin for margin in found["margins"] if margin is not None]
        axes.plot(known, [height + 0.25] * len(known), "|", color="black", label="one seed")
        if found["low"] is not None and found["high"] is not None:
            axes.plot([found["low"], found["high"]], [height] * 2, color=colour, linewidth=2.5)
        if found["median"] is not None:
            axes.plot(found["median"], height, marker, color=colour, label=found["verdict"])
    axes.axvline(0, color="black", linewidth=0.8)
    axes.axvspan(-claim["smallest"], claim["smallest"], color="0.9", label="too small to matter")
    if claim["published"] is not None:
        axes.axvline(claim["published"], color=COLOURS[0], linestyle="--", label="the paper")
    budgets = [f"{found['budget']:,}" if found["budget"] else "" for found in by_budget]
    axes.set_yticks(range(len(by_budget)), budgets)
    axes.set_ylim(-0.5, len(by_budget) - 0.4)
    title = (
        f"{claim['number']}. {claim['claim']}" if claim["number"] else f"{claim['claim']} (ours)"
    )
    axes.set_title(textwrap.fill(literal(title), _LINE - 9), fontsize=9, fontweight="bold")
    axes.set_xlabel(textwrap.fill(claim["measure"], _LINE), fontsize=8)
    axes.tick_params(labelsize=8)


def claims_figure(verdicts: list[Verdict]) -> "Figure":
    """A panel for each claim that has seeds, since their margins have different units."""
    by_claim: dict[str, list[Verdict]] = {}
    for found in sorted(verdicts, key=lambda found: found["number"] or math.inf):
        by_claim.setdefault(found["claim"], []).append(found)
    begun = [group for group in by_claim.values() if any(found["seeds"] for found in group)]
    panels = begun or list(by_claim.values())
    columns = min(_COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    figure = new_figure(max(7.0, 3.3 * columns), 0.7 + 2.3 * rows)
    for place, by_budget in enumerate(panels, 1):
        _draw_claim(figure.add_subplot(rows, columns, place), by_budget)
    figure.legend(
        *legend_entries(figure), loc="outside upper center", ncols=2 * columns, frameon=False
    )
    figure.supylabel("budget, in steps", fontsize="medium")
    return figure


Outcomes = dict[RunKey, Outcome]

_METHOD = (
    "A claim is negligible if the interval of its median margin lies within the smallest effect "
    "that matters, either way. Otherwise it holds if that interval lies above zero, and fails if "
    "it lies below. It is not testable if it is about the end of training and an arm has not "
    "converged, or if the arms are at the ceiling. It is judged at {}, {} and {} seeds, and over "
    f"those three looks the interval covers the median {COVERAGE:.1%} of the time."
).format(*STAGES)
_TABLES = (
    "Tables and curves are at the largest budget. A figure is the median over seeds, with their "
    "range in brackets; the paper's is in parentheses, and comes from its own recipe. "
    f"{LEARNING_NOTE}"
)
_CLAIM_COLUMNS = (
    *("study", "claim", "verdict", "mean", "at_budget", "measure", "source", "seeds", "budget"),
    *("median", "low", "high", "smallest", "published", "p_value", "holm", "seeds_needed"),
    *("number", "recipe", "reason"),
)
CLAIMS = "claims.csv"


def seeds_at(design: Design, outcomes: Outcomes, budget: int | None) -> list[Seed]:
    seeds: dict[int, Seed] = {seed: {} for seed in design.staged_seeds}
    for key, outcome in outcomes.items():
        if key.budget == budget:
            seeds[key.seed][key.arm] = outcome
    return list(seeds.values())


def judge_study(design: Design, outcomes: Outcomes) -> list[Verdict]:
    verdicts = []
    by_budget = {budget: seeds_at(design, outcomes, budget) for budget in design.budgets}
    for name in design.held:
        for claim in STUDIES[name].claims:
            for budget, seeds in by_budget.items():
                found = judge(claim, seeds, name)
                plans = [design.plan(RunKey(arm, design.seeds[0], budget)) for arm in claim.arms]
                found["recipe"] = plans[0].training.recipe
                found["budget"] = max(plan.steps for plan in plans)
                verdicts.append(found)
    for place in range(len(by_budget)):
        mark_holm(verdicts[place :: len(by_budget)])
    return verdicts


def run_row(key: RunKey, run: Outcome) -> dict[str, Any]:
    rises = {"train": run.grokking.train, "test": run.grokking.test}
    return {
        "arm": key.arm,
        "seed": key.seed,
        "steps": run.steps,
        "accuracy": run.accuracy(),
        "mse": run.test["mse"],
        **{cell: run.accuracy(cell) for cell in CELLS},
        **{name: run.helix[name] for name in ("r2", "r2_paper", "linear", "circular", "p_value")},
        "importance": run.helix["importance"][0],
        "learning": run.grokking.kind,
        **{f"{name}_midpoint": rise.midpoint if rise else None for name, rise in rises.items()},
        "sharpness": run.sharpness or None,
        "budget": run.budget,
        "helix": run.helix["verdict"],
    }


def _number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:z,.{max(0, 2 - math.floor(math.log10(max(abs(value), 0.01))))}f}"


def _is_evenly_split(found: Verdict) -> bool:
    """Whether a sign test on known margins found no majority to project seeds from."""
    no_majority = found["verdict"] == "undecided" and not found["seeds_needed"]
    return found["seeds"] >= min(STAGES) and no_majority and None not in found["margins"]


def _remark(found: Verdict) -> str:
    unknown, needed = found["margins"].count(None), found["seeds_needed"] or 0
    too_few = found["seeds"] < min(STAGES)  # the first look may well decide it
    remarks = {
        f"unknown in {unknown} seed(s)": unknown,
        f"about {needed:,} seeds would decide it": needed and not too_few,
        f"a verdict takes at least {min(STAGES)} seeds": needed and too_few,
        "the seeds are evenly split": _is_evenly_split(found),
        f"{found['reason']}; at this budget: {found['at_budget']}": found["reason"],
        "survives Holm's correction": found["holm"],
    }
    return "; ".join(text for text, applies in remarks.items() if applies)


def _verdict_table(verdicts: Iterable[Verdict]) -> str:
    rows = (
        [
            f"{found['number'] or 'ours'}",
            found["claim"],
            f"{found['budget']:,}",
            found["verdict"] if found["seeds"] else "not run",
            _number(found["median"]),
            f"{_number(found['low'])} to {_number(found['high'])}".replace("– to –", "–"),
            f"{sum((margin or 0) > 0 for margin in found['margins'])} of {found['seeds']}",
            found["measure"],
            _remark(found),
        ]
        for found in verdicts
    )
    header = ["claim", "budget", "verdict", "margin", "interval", "seeds for", "the margin is"]
    return table(["", *header, ""], rows)


def _trained_as(design: Design) -> str:
    """Read from the runs' own settings, so that it names nothing that they did not follow."""
    plans = [design.plan(key) for key in design.keys(arms_of(design.held), design.seeds[:1])]
    names = {"recipe": "recipe", "optimizer": "optimiser", "lr": "learning rate"}
    parts = []
    for name, word in (names | {"warmup": "warm-up", "dropout": "dropout"}).items():
        values = sorted({plan.values[name] for plan in plans})
        parts.append(f"{word} {' or '.join(map(str, values))}")
    return f"{', '.join(parts).capitalize()}, and equal {design.settings.equal}"


def _introduction(design: Design, outcomes: Outcomes) -> list[str]:
    parts = [f"{_trained_as(design)}; {design.settings.repeats} seed(s). {_METHOD}", _TABLES]
    if design.settings.repeats < min(STAGES):
        parts.append(f"Note: no claim can be decided yet; run again with --repeats {min(STAGES)}.")
    return parts + _gaps(design, outcomes)


def _earlier_verdicts(folder: Path) -> list[str]:
    columns = ["claim", "budget", "verdict", "measure"]
    stored = upgrade.stored_verdicts(folder / CLAIMS)
    rows = [[row.get(name, "") for name in columns] for row in stored]
    return ["## Verdicts stored under an earlier rule", table(columns, rows)] if rows else []


def _gaps(design: Design, outcomes: Outcomes) -> list[str]:
    """What has not been run: whole arms, then an arm's whole budgets, then single runs."""
    begun = {(key.arm, key.budget) for key in outcomes}
    waiting = []
    for arm in arms_of(design.held):
        lacking = [budget for budget in design.budgets if (arm, budget) not in begun]
        if len(lacking) == len(design.budgets):
            waiting.append(arm)
        elif lacking:
            waiting.append(f"{arm} (at {' or '.join(f'{budget:,}' for budget in lacking)} steps)")
    missing = [key.name for key in _missing(design, outcomes) if (key.arm, key.budget) in begun]
    lists = {"Arms with no finished run": waiting, "Unfinished or diverged, and left out": missing}
    return [f"{title}: {', '.join(names)}." for title, names in lists.items() if names]


def _missing(design: Design, outcomes: Outcomes) -> list[RunKey]:
    keys = dict.fromkeys([*design.keys(arms_of(design.held), design.seeds), *outcomes])
    return [key for key in keys if key not in outcomes or outcomes[key].diverged]


def _learning_table(study: Study, design: Design, outcomes: Outcomes) -> Table:
    rows: list[list[object]] = []
    for arm, label in study.arms.items():
        for budget in design.budgets:
            runs = [run for key, run in outcomes.items() if (key.arm, key.budget) == (arm, budget)]
            if runs:
                finals = [run.accuracy(*run.cells) for run in runs]
                cells = learning_cells(finals, [run.arrival(RISEN) for run in runs])
                rows.append([label, f"{runs[0].budget:,}", *cells])
    return ["on the trained cells", "budget", *LEARNING_COLUMNS], rows


def write_report(design: Design, outcomes: Outcomes) -> str:
    """Covers every study that the folder holds, and returns the tables of those asked for."""
    folder, verdicts = design.folder, judge_study(design, outcomes)
    closing = _introduction(design, outcomes)
    page = ["# The addition study", *closing]
    if verdicts:
        save_figure(claims_figure(verdicts), folder / "claims")
        page.insert(1, "![claims](claims.png)")
    seeds = seeds_at(design, outcomes, design.budgets[-1])
    for study in (STUDIES[name] for name in design.held):
        runs = {
            arm: [seed[arm] for seed in seeds if arm in seed and not seed[arm].diverged]
            for arm in study.arms
        }
        tables = study.tables(runs, study.arms)
        if not study.patched:
            tables.append(_learning_table(study, design, outcomes))
        section = [
            f"## {study.name}",
            *(
                [_verdict_table(v for v in verdicts if v["study"] == study.name)]
                * bool(study.claims)
            ),
            *(table(header, rows) for header, rows in tables if rows),
        ]
        page += section
        if study.name in design.asked:
            closing += section
        for name, draw in study.figures.items():
            if (figure := draw(runs, study.arms)) is not None:
                save_figure(figure, folder / name)
                page.append(f"![{name}]({name}.png)")

    page += _earlier_verdicts(folder)

    order = {arm: place for place, arm in enumerate(arms_of(design.held))}
    keys = sorted(outcomes, key=lambda key: (order[key.arm], key.budget or 0, key.seed))
    if rows := [run_row(key, outcomes[key]) for key in keys if not outcomes[key].diverged]:
        write_csv(folder / "runs.csv", list(rows[0]), (list(row.values()) for row in rows))
    claims = ([verdict.get(name) for name in _CLAIM_COLUMNS] for verdict in verdicts)
    write_csv(folder / CLAIMS, _CLAIM_COLUMNS, claims)
    write_atomic(folder / REPORT, "\n\n".join(page) + "\n")
    found = {"recipe": design.settings.recipe, "claims": verdicts}
    found |= {"runs": rows, "missing": [key.name for key in _missing(design, outcomes)]}
    write_json(folder / RESULT, found | provenance(folder, (outcomes[key].machine for key in keys)))
    return "\n\n".join(closing)
