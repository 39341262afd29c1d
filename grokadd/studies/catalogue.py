"""The studies. Each is one record: its arms, its claims, its tables and its figures."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from grokadd.analysis.grokking import DELAYED
from grokadd.reports import published
from grokadd.studies import figures, margins, table_figures, tables
from grokadd.studies.arms import (
    BASELINE,
    BRIDGE,
    EQUAL_SIZE,
    EQUAL_SIZED,
    IMBALANCED,
    SAME_DIGIT,
    SHAPES,
)
from grokadd.studies.claims import Claim
from grokadd.studies.outcomes import Runs
from grokadd.studies.summaries import HALF
from grokadd.tasks.names import CELLS

_SMALL_CELLS = {"1d+1d": 10, "1d+2d": 90, "2d+1d": 90}  # with their test problems
# The smallest effects that would matter.
_POINTS = 1.0  # of accuracy, or of the embeddings' variance
_SOONER = 5.0  # percent of the budget
_SHARPER = 0.5
_CIRCLE = "variance on a circle that passes the helix test"
_LATENESS = f"test's midpoint over training's, minus {DELAYED:g}"


def _published_small_cells(arm: str) -> float:
    weighted = (published.BY_CELL[arm][cell] * size for cell, size in _SMALL_CELLS.items())
    return sum(weighted) / sum(_SMALL_CELLS.values())


@dataclass(frozen=True, kw_only=True)
class Study:
    """Tables and figures get the finished runs of this study's arms, and the arms' labels."""

    name: str
    arms: dict[str, str]  # the label of each arm, by its name in `ARMS`
    claims: tuple[Claim, ...]
    tables: Callable[[Runs, dict[str, str]], list[tables.Table]]
    figures: dict[str, figures.Drawing]  # by file name
    patched: bool = False  # whether its runs need the interventions on their helix


_SHALLOW, _MIDDLE, _DEEP, _WIDE = (
    published.DEPTH[shape][3] for shape in ((32, 4), (32, 8), (32, 16), (64, 4))
)

DEPTH = Study(
    name="depth",
    arms={arm: f"width {w}, {n} layers" for arm, (w, n) in SHAPES.items()},
    claims=(
        Claim(
            "Depth beats width",
            "accuracy, (32, 16) minus (64, 4), at equal weights; points",
            *margins.contrast(margins.points, ["32x16"], [BASELINE]),
            smallest=_POINTS,
            published=_DEEP - _WIDE,
        ),
        Claim(
            "There is a depth threshold at width 32",
            "gain from 8 to 16 layers minus that from 4 to 8; points",
            *margins.threshold("32x4", "32x8", "32x16"),
            smallest=10 * _POINTS,
            published=(_DEEP - _MIDDLE) - (_MIDDLE - _SHALLOW),
        ),
        Claim(
            "3d+1d is learned first",
            "its lead over the next cell to 50%, at (64, 16); % of the budget",
            *margins.lead_of("3d+1d", "64x16"),
            smallest=_SOONER / 10,  # the easy cells are all learned early
        ),
    ),
    tables=tables.depth,
    figures={
        "table-2": table_figures.shapes,
        "depth": figures.panels,
        "depth-cells": figures.cells_of_the_largest,
    },
)

TRAINING_CELLS = Study(
    name="cells",
    arms={arm: arm for arm in (*CELLS, "mix", *(f"{cell}-small" for cell in EQUAL_SIZE))},
    claims=(
        Claim(
            "Imbalanced cells rise more suddenly",
            "sharpness, imbalanced minus same-digit",
            *margins.contrast(margins.sharpness, IMBALANCED, SAME_DIGIT),
            smallest=_SHARPER,
        ),
        Claim(
            "Imbalanced cells grok, with a delay",
            _LATENESS,
            *margins.lateness(IMBALANCED),
            source="ours",
        ),
        *(
            Claim(
                f"{' and '.join(cells)} form more of a helix than same-digit cells",
                f"{_CIRCLE}, theirs minus same-digit; points",
                *margins.contrast(margins.circle, cells, SAME_DIGIT),
                smallest=_POINTS,
            )
            for cells in (("2d+3d", "3d+2d"), ("1d+3d", "3d+1d"))
        ),
        Claim(
            "2d+3d and 3d+2d do so at equal training size too",
            "the same, on 6,480 problems each",
            *margins.contrast(margins.circle, ("2d+3d-small", "3d+2d-small"), EQUAL_SIZED[1]),
            smallest=_POINTS,
            source="ours",
        ),
        Claim(
            "Same-digit cells memorise",
            "training minus test accuracy, minus 10; points",
            *margins.mean_of(margins.generalisation_gap, SAME_DIGIT),
        ),
        Claim(
            "The helix forms when accuracy jumps",
            "fraction of the circle's growth inside the rise, minus 50; points",
            *margins.helix_in_the_jump(),
            smallest=10 * _POINTS,
        ),
    ),
    tables=tables.training_data,
    figures={
        "table-3": table_figures.rises,
        "table-4": table_figures.helices,
        "cells": figures.panels,
    },
)

CURRICULUM = Study(
    name="curriculum",
    arms={BASELINE: "at once", "frozen": "frozen", "free": "free"},
    claims=(
        Claim(
            "The curriculum learns sooner",
            "steps to 90%, at once minus free; % of the budget",
            *margins.sooner(0.9, "free", BASELINE),
            smallest=_SOONER,
        ),
        Claim(
            "The curriculum wins",
            "accuracy, free minus at once; points",
            *margins.contrast(margins.points, ["free"], [BASELINE]),
            smallest=_POINTS,
            published=published.ACCURACY["free"] - published.ACCURACY[BASELINE],
        ),
        Claim(
            "The curriculum costs the small cells",
            "accuracy on 1d+1d, 1d+2d and 2d+1d, at once minus free; points",
            *margins.contrast(lambda run: 100 * run.accuracy(*_SMALL_CELLS), [BASELINE], ["free"]),
            smallest=5 * _POINTS,  # they have 190 test problems
            published=_published_small_cells(BASELINE) - _published_small_cells("free"),
        ),
        Claim(
            "A free embedding beats a frozen one",
            "accuracy, free minus frozen; points",
            *margins.contrast(margins.points, ["free"], ["frozen"]),
            smallest=_POINTS,
            published=published.ACCURACY["free"] - published.ACCURACY["frozen"],
        ),
        Claim(
            "A free embedding strengthens the helix",
            f"{_CIRCLE}, free minus frozen; points",
            *margins.contrast(margins.circle, ["free"], ["frozen"]),
            smallest=_POINTS,
        ),
    ),
    tables=tables.curriculum,
    figures={
        "table-5": table_figures.curricula,
        "table-6": table_figures.cells,
        "curriculum": figures.panels,
        "curriculum-helix": figures.curriculum_helix,
    },
)

TOKENS = Study(
    name="tokens",
    arms={BASELINE: "L2R", "r2l": "R2L"},
    claims=(
        Claim(
            "L2R groks and R2L does not",
            "sharpness, L2R minus R2L",
            *margins.contrast(margins.sharpness, [BASELINE], ["r2l"]),
            smallest=_SHARPER,
        ),
        Claim(
            "L2R ends higher than R2L",
            "accuracy, L2R minus R2L; points",
            *margins.contrast(margins.points, [BASELINE], ["r2l"]),
            smallest=_POINTS,
        ),
    ),
    tables=tables.tokens,
    figures={"tokens": figures.panels},
)


def _removal(control: str, described: str) -> Claim:
    return Claim(
        f"The helix matters more than {described}",
        f"accuracy without the {control} subspace minus that without the helix; points",
        *margins.removal(control),
        smallest=5 * _POINTS,
        source="ours",
    )


PATCHING = Study(
    name="patching",
    arms={BASELINE: "at once", "mix": "mix", "free": "free"},
    claims=(
        _removal("random", "a random subspace"),
        _removal("principal", "the principal subspace"),
        Claim(
            "Rotating the T = 10 plane moves most answers",
            "fraction that moves to b + 1, minus 50; points",
            *margins.rotation(),
            source="ours",
        ),
        _removal("matched", "a random subspace of equal variance"),
    ),
    tables=tables.patching,
    figures={},
    patched=True,
)

GROKKING = Study(
    name="grokking",
    arms={"grokking": "grokking"},
    claims=(
        Claim(
            "A small training set groks, with a delay",
            _LATENESS,
            *margins.lateness(["grokking"]),
            source="ours",
        ),
    ),
    tables=tables.training_data,
    figures={"grokking": figures.panels},
)

_STARTS = {
    BASELINE: "random",
    "helix": "helix",
    "helix-frozen": "helix, frozen",
    "scrambled": "scrambled",
    "lookup": "lookup",
    "line": "line",
    "circle": "circle",
}

PLANTED = Study(
    name="planted",
    arms=_STARTS,
    claims=tuple(
        Claim(
            f"A planted helix learns sooner than the {_STARTS[control]} start",
            f"steps to 50%, {_STARTS[control]} minus helix; % of the budget",
            *margins.sooner(HALF, "helix", control),
            smallest=_SOONER,
            source="ours",
        )
        for control in (BASELINE, "scrambled", "lookup", "line", "circle")
    ),
    tables=tables.starts,
    figures={"planted": figures.panels},
)

_LEVELS = {"adamw": "AdamW", "dropout": "and dropout", "every-token": "and loss on every token"}


def _bridged(level: str) -> list[Claim]:
    """The claims about (64, 4) alone, read from this level's arms."""
    own = {BASELINE: level, "free": f"{level}-free", "r2l": f"{level}-r2l"}

    def at_level(claim: Claim) -> Claim:
        return replace(
            claim,
            text=f"{claim.text} ({level})",
            margin=lambda runs: claim.margin({arm: runs[own[arm]] for arm in claim.arms}),
            arms=tuple(own[arm] for arm in claim.arms),
            source="ours",
        )

    helix = Claim(
        "Training at once forms a helix",
        f"{_CIRCLE}; points",
        *margins.mean_of(margins.circle, [BASELINE]),
        smallest=_POINTS,
    )
    claims = (*CURRICULUM.claims, *TOKENS.claims, helix)
    return [at_level(claim) for claim in claims if own.keys() >= set(claim.arms)]


TOWARDS_THE_PAPER = Study(
    name="bridge",
    arms={
        f"{level}{suffix}": f"{_LEVELS[level]}, {name}"
        for level in BRIDGE
        for suffix, name in (("", "at once"), ("-free", "free"), ("-r2l", "R2L"))
    },
    claims=tuple(claim for level in BRIDGE for claim in _bridged(level)),
    tables=tables.comparison,
    figures={"bridge": figures.panels},
)

_OF_ALL = (DEPTH, TRAINING_CELLS, CURRICULUM, TOKENS, PATCHING, GROKKING)
ALL = tuple(study.name for study in _OF_ALL)
STUDIES = {study.name: study for study in (*_OF_ALL, PLANTED, TOWARDS_THE_PAPER)}
