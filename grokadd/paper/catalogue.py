"""The studies. Each is one record: its arms, its claims, its tables and its figures.

The paper's 13 claims have numbers, and are stated in its own sense. The others are ours.
"""

from collections.abc import Callable
from dataclasses import dataclass

from grokadd.comparisons.outcomes import ByArm
from grokadd.comparisons.statistics import HALF, RISEN
from grokadd.comparisons.verdicts import Claim, Measure
from grokadd.grokking.delays import DELAYED
from grokadd.models.config import EMBEDDING_SCALES
from grokadd.paper import figures, margins, tables
from grokadd.paper.arms import BASELINE, BRIDGE, EQUAL_SIZE, IMBALANCED, SAME_DIGIT, SHAPES
from grokadd.tasks import published
from grokadd.tasks.settings import CELLS

_SMALL_CELLS = {"1d+1d": 10, "1d+2d": 90, "2d+1d": 90}  # with their test problems
# The smallest effects that would matter.
_POINTS = 1.0  # of accuracy, or of the embeddings' variance
_FEW_PROBLEMS = 5.0  # points, on cells with under 200 test problems
_SOONER = 5.0  # percent of the budget
_SHARPER = 0.5
_LATER = 0.1
_CIRCLE = "variance on a circle that passes the helix test"
_LATENESS = f"test's midpoint over training's, minus {DELAYED:g}"


@dataclass(frozen=True, kw_only=True)
class Study:
    """Tables and figures get the finished runs of this study's arms, and the arms' labels."""

    name: str
    arms: dict[str, str]  # the label of each arm, by its name in `ARMS`
    claims: tuple[Claim, ...]
    tables: Callable[[ByArm, dict[str, str]], list[tables.Table]]
    figures: dict[str, figures.Drawing]  # by file name
    patched: bool = False  # whether its runs need the interventions on their helix


def _published_small_cells(arm: str) -> float:
    weighted = (published.BY_CELL[arm][cell] * size for cell, size in _SMALL_CELLS.items())
    return sum(weighted) / sum(_SMALL_CELLS.values())


def _r2_order(*pairs: tuple[str, str]) -> tuple[Measure, float]:
    """That in each pair the first arm has the higher R²; and that margin in the paper."""
    parts = (margins.contrast(margins.r2_paper, [high], [low]) for high, low in pairs)
    theirs = min(published.HELIX[high][0] - published.HELIX[low][0] for high, low in pairs)
    return margins.all_of(*parts), 100 * theirs


_ACCURACY = {arm: published.DEPTH[shape][3] for arm, shape in SHAPES.items()} | published.ACCURACY
_BY_CELLS, _PUBLISHED_BY_CELLS = _r2_order(
    ("3d+2d", "1d+1d"), ("3d+2d", "2d+2d"), ("mix", "3d+2d"), ("mix", BASELINE)
)
_BY_CURRICULUM, _PUBLISHED_BY_CURRICULUM = _r2_order(("frozen", BASELINE), ("free", "frozen"))

DEPTH = Study(
    name="depth",
    arms={arm: f"width {w}, {n} layers" for arm, (w, n) in SHAPES.items()},
    claims=(
        Claim(
            "At about equal size, (32, 16) is more accurate than (64, 4)",
            "the difference in accuracy; points",
            margins.ends_higher("32x16", BASELINE),
            smallest=_POINTS,
            number=1,
            published=_ACCURACY["32x16"] - _ACCURACY[BASELINE],
        ),
        Claim(  # a stall is a statement about the budget, so it needs no convergence
            "At width 32, learning stalls with 4 and 8 layers and succeeds with 16",
            "the least distance of the three from 50%, each on its side; points",
            margins.all_of(
                margins.mean_of(lambda run: 50 - margins.points(run), ["32x4"]),
                margins.mean_of(lambda run: 50 - margins.points(run), ["32x8"]),
                margins.mean_of(lambda run: margins.points(run) - 50, ["32x16"]),
            ),
            smallest=10 * _POINTS,
            number=2,
            published=50 - _ACCURACY["32x8"],
        ),
        Claim(
            "At (64, 16), 3d+1d and 3d+3d are learned before the other imbalanced cells",
            "mean steps to 50%, the others' minus theirs; % of the budget",
            margins.cells_lead(HALF, "64x16", ("3d+1d", "3d+3d"), ("1d+3d", "2d+3d", "3d+2d")),
            smallest=_SOONER,
            number=4,
        ),
    ),
    tables=tables.depth,
    figures={
        "table-2": figures.shapes,
        "depth": figures.panels,
        "depth-cells": figures.cells_of_the_largest,
    },
)

TRAINING_CELLS = Study(
    name="cells",
    arms={arm: arm for arm in (*CELLS, "mix", *(f"{cell}-small" for cell in EQUAL_SIZE))}
    | {BASELINE: "all cells"},
    claims=(
        Claim(
            "Trained alone, imbalanced cells rise more suddenly than 2d+2d and 3d+3d",
            "the difference in mean sharpness",
            margins.contrast(margins.sharpness, IMBALANCED, SAME_DIGIT),
            smallest=_SHARPER,
            number=5,
        ),
        Claim(
            "Trained alone, 1d+1d and 2d+1d do not generalise",
            "90% minus the higher of their accuracies; points",
            margins.all_of(*(margins.ends_below(RISEN, cell) for cell in ("1d+1d", "2d+1d"))),
            smallest=_FEW_PROBLEMS,
            number=6,
        ),
        Claim(
            "R² is lower on 1d+1d and 2d+2d than on 3d+2d, and highest on the mix",
            "the least of those differences in r2_paper; points",
            _BY_CELLS,
            smallest=_POINTS,
            number=7,
            published=_PUBLISHED_BY_CELLS,
        ),
        Claim(
            "The helix forms in step with the ability to add",
            "1 minus the doublings of time between the circle's onset and the midpoint of test "
            "accuracy, on 3d+2d and the mix",
            margins.circle_in_step(("3d+2d", "mix")),
            smallest=_LATER,
            number=8,
        ),
        Claim(
            "Imbalanced cells grok, with a delay",
            _LATENESS,
            margins.lateness(IMBALANCED),
            smallest=_LATER,
        ),
        Claim(
            "2d+3d and 3d+2d form more of a circle than 2d+2d and 3d+3d",
            f"the difference in {_CIRCLE}; points",
            margins.contrast(margins.circle, ("2d+3d", "3d+2d"), SAME_DIGIT),
            smallest=_POINTS,
        ),
        Claim(
            "They do so at equal training size too",
            "the same, on 6,480 problems each",
            margins.contrast(
                margins.circle, ("2d+3d-small", "3d+2d-small"), ("2d+2d", "3d+3d-small")
            ),
            smallest=_POINTS,
        ),
    ),
    tables=tables.training_data,
    figures={
        "table-3": figures.rises,
        "table-4": figures.helices,
        "cells": figures.panels,
    },
)

_LOSES_SMALL_CELLS = "accuracy on 1d+1d, 1d+2d and 2d+1d, at once minus free; points"
_EFFICIENCY = "steps to 90%, at once minus free; % of the budget"

CURRICULUM = Study(
    name="curriculum",
    arms={BASELINE: "at once", "frozen": "frozen", "free": "free"},
    claims=(
        Claim(
            "Both curricula end more accurate than training at once",
            "the lesser of their leads; points",
            margins.all_of(*(margins.ends_higher(arm, BASELINE) for arm in ("frozen", "free"))),
            smallest=_POINTS,
            number=9,
            published=_ACCURACY["frozen"] - _ACCURACY[BASELINE],
        ),
        Claim(
            "The free embedding ends more accurate than the frozen one",
            "the difference in accuracy; points",
            margins.ends_higher("free", "frozen"),
            smallest=_POINTS,
            number=10,
            published=_ACCURACY["free"] - _ACCURACY["frozen"],
        ),
        Claim(
            "R² rises from training at once, to frozen, to free",
            "the lesser of the two rises in r2_paper; points",
            _BY_CURRICULUM,
            smallest=_POINTS,
            number=11,
            published=_PUBLISHED_BY_CURRICULUM,
        ),
        Claim(
            "The free curriculum loses the smallest cells",
            _LOSES_SMALL_CELLS,
            margins.ends_higher(BASELINE, "free", tuple(_SMALL_CELLS)),
            smallest=_FEW_PROBLEMS,
            number=12,
            published=_published_small_cells(BASELINE) - _published_small_cells("free"),
        ),
        Claim(
            "The curriculum is more efficient",
            _EFFICIENCY,
            margins.sooner(RISEN, "free", BASELINE),
            smallest=_SOONER,
            number=13,
        ),
    ),
    tables=tables.curriculum,
    figures={
        "table-5": figures.curricula,
        "table-6": figures.cells,
        "curriculum": figures.panels,
        "curriculum-helix": figures.curriculum_helix,
    },
)

TOKENS = Study(
    name="tokens",
    arms={BASELINE: "L2R", "r2l": "R2L"},
    claims=(
        Claim(
            "L2R tokens give a more sudden rise than R2L",
            "the difference in sharpness",
            margins.contrast(margins.sharpness, [BASELINE], ["r2l"]),
            smallest=_SHARPER,
            number=3,
        ),
    ),
    tables=tables.with_cells,
    figures={"tokens": figures.panels},
)


def _removal(control: str, described: str) -> Claim:
    return Claim(
        f"The helix matters more than {described}",
        f"accuracy without the {control} subspace minus that without the helix; points",
        margins.removal(control),
        smallest=5 * _POINTS,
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
            margins.rotation(),
            smallest=5 * _POINTS,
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
            margins.lateness(["grokking"]),
            smallest=_LATER,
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
            margins.sooner(HALF, "helix", control),
            smallest=_SOONER,
        )
        for control in (BASELINE, "scrambled", "lookup", "line", "circle")
    ),
    tables=tables.starts,
    figures={"planted": figures.panels},
)

SCALES = Study(
    name="scale",
    arms={f"scale-{scale}": scale for scale in EMBEDDING_SCALES},
    claims=(),
    tables=tables.with_cells,
    figures={"scale": figures.panels},
)

_LEVELS = {"adamw": "AdamW", "dropout": "and dropout", "every-token": "and loss on every token"}


def _bridged(level: str) -> list[Claim]:
    """The claims that need only (64, 4) on all cells, read from this level's arms."""
    free, r2l = f"{level}-free", f"{level}-r2l"
    rows = {
        "The curriculum is more efficient": (
            _EFFICIENCY, margins.sooner(RISEN, free, level), _SOONER
        ),
        "The free curriculum ends more accurate": (
            "the difference in accuracy; points", margins.ends_higher(free, level), _POINTS
        ),
        "The free curriculum loses the smallest cells": (
            _LOSES_SMALL_CELLS, margins.ends_higher(level, free, (*_SMALL_CELLS,)), _FEW_PROBLEMS
        ),
        "L2R tokens give a more sudden rise than R2L": (
            "the difference in sharpness",
            margins.contrast(margins.sharpness, [level], [r2l]),
            _SHARPER,
        ),
        "Training at once forms a circle": (
            f"{_CIRCLE}; points", margins.mean_of(margins.circle, [level]), _POINTS
        ),
    }  # fmt: skip
    return [Claim(f"{text} ({level})", *row) for text, row in rows.items()]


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
STUDIES = {study.name: study for study in (*_OF_ALL, PLANTED, SCALES, TOWARDS_THE_PAPER)}
