"""The studies. Each is one record: its arms, its claims, its tables and its figures."""

from collections.abc import Callable
from dataclasses import dataclass

from grokadd.analysis.grokking import DELAYED
from grokadd.reports import published
from grokadd.studies import figures, margins, tables
from grokadd.studies.arms import BASELINE, EQUAL_SIZE
from grokadd.studies.claims import Claim
from grokadd.studies.outcomes import Runs
from grokadd.tasks.names import CELLS, IMBALANCED_MIX

_IMBALANCED = (*IMBALANCED_MIX, "mix")
_SAME_DIGIT = ("2d+2d", "3d+3d")  # 1d+1d has 80 training problems, and 10 to test
_SMALL_CELLS = ("1d+1d", "1d+2d", "2d+1d")
_EQUAL_SIZED = (("1d+3d", "3d+1d", "2d+3d-small", "3d+2d-small"), ("2d+2d", "3d+3d-small"))


@dataclass(frozen=True, kw_only=True)
class Study:
    """Tables and figures get the finished runs of this study's arms, and the arms' labels."""

    name: str
    arms: dict[str, str]  # the label of each arm, by its name in `ARMS`
    claims: tuple[Claim, ...]
    tables: Callable[[Runs, dict[str, str]], list[tables.Table]]
    figures: dict[str, figures.Drawing]  # by file name
    patched: bool = False  # whether its runs need the interventions on their helix


DEPTH = Study(
    name="depth",
    arms={f"{w}x{n}": f"width {w}, {n} layers" for w, n in published.DEPTH},
    claims=(
        Claim(
            "Depth beats width",
            "accuracy, (32, 16) minus (64, 4), at equal weights; points",
            margins.contrast(margins.points, ["32x16"], [BASELINE]),
        ),
        Claim(
            "There is a depth threshold at width 32",
            "gain from 8 to 16 layers minus that from 4 to 8; points",
            margins.threshold,
        ),
        Claim(
            "3d+1d is learned first",
            "its lead over the next cell to 50%, at (64, 16); steps",
            margins.lead_of_3d_1d,
        ),
    ),
    tables=tables.depth,
    figures={"depth": figures.panels, "depth-cells": figures.cells_of_the_largest},
)

TRAINING_CELLS = Study(
    name="cells",
    arms={arm: arm for arm in (*CELLS, "mix", *(f"{cell}-small" for cell in EQUAL_SIZE))},
    claims=(
        Claim(
            "Imbalanced cells rise more suddenly",
            "sharpness, imbalanced minus same-digit",
            margins.contrast(margins.sharpness, _IMBALANCED, _SAME_DIGIT),
        ),
        Claim(
            "Imbalanced cells grok, with a delay",
            f"test's midpoint over training's, minus {DELAYED:g}",
            lambda runs: margins.lateness(runs, _IMBALANCED),
        ),
        Claim(
            "Imbalanced cells form more of a helix",
            "r2, imbalanced minus same-digit",
            margins.contrast(margins.helix_r2, _IMBALANCED, _SAME_DIGIT),
        ),
        Claim(
            "They do so at equal training size too",
            "the same, on 6,480 to 7,200 problems each",
            margins.contrast(margins.helix_r2, *_EQUAL_SIZED),
        ),
        Claim(
            "Same-digit cells memorise",
            "training minus test accuracy, minus 10; points",
            lambda runs: margins.mean_over(runs, _SAME_DIGIT, margins.generalisation_gap),
        ),
        Claim(
            "The helix forms when accuracy jumps",
            "fraction of the circle's growth inside the rise, minus 50; points",
            margins.helix_in_the_jump,
        ),
    ),
    tables=tables.training_data,
    figures={"cells": figures.panels},
)

CURRICULUM = Study(
    name="curriculum",
    arms={BASELINE: "at once", "frozen": "frozen", "free": "free"},
    claims=(
        Claim("The curriculum learns sooner", "steps to 90%, at once minus free", margins.sooner),
        Claim(
            "The curriculum wins",
            "accuracy, free minus at once; points",
            margins.contrast(margins.points, ["free"], [BASELINE]),
        ),
        Claim(
            "The curriculum costs the small cells",
            "accuracy on 1d+1d, 1d+2d and 2d+1d, at once minus free; points",
            margins.contrast(lambda run: 100 * run.accuracy(*_SMALL_CELLS), [BASELINE], ["free"]),
        ),
        Claim(
            "A free embedding beats a frozen one",
            "accuracy, free minus frozen; points",
            margins.contrast(margins.points, ["free"], ["frozen"]),
        ),
        Claim(
            "A free embedding raises R²",
            "r2_paper, free minus frozen",
            margins.contrast(lambda run: run.helix["r2_paper"], ["free"], ["frozen"]),
        ),
    ),
    tables=tables.curriculum,
    figures={"curriculum": figures.panels, "curriculum-helix": figures.curriculum_helix},
)

TOKENS = Study(
    name="tokens",
    arms={BASELINE: "L2R", "r2l": "R2L"},
    claims=(
        Claim(
            "L2R groks and R2L does not",
            "sharpness, L2R minus R2L",
            margins.contrast(margins.sharpness, [BASELINE], ["r2l"]),
        ),
        Claim(
            "L2R ends higher than R2L",
            "accuracy, L2R minus R2L; points",
            margins.contrast(margins.points, [BASELINE], ["r2l"]),
        ),
    ),
    tables=tables.tokens,
    figures={"tokens": figures.panels},
)

PATCHING = Study(
    name="patching",
    arms={BASELINE: "at once", "mix": "mix", "free": "free"},
    claims=(
        Claim(
            "The helix matters more than a random subspace",
            "accuracy without the random one minus that without the helix; points",
            margins.removal("random"),
        ),
        Claim(
            "The helix matters more than the principal subspace",
            "the same, for the principal one; points",
            margins.removal("principal"),
        ),
        Claim(
            "Rotating the T = 10 plane moves most answers",
            "fraction that moves to b + 1, minus 50; points",
            margins.rotation,
        ),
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
            f"test's midpoint over training's, minus {DELAYED:g}",
            lambda runs: margins.lateness(runs, ["grokking"]),
        ),
    ),
    tables=tables.training_data,
    figures={"grokking": figures.panels},
)

STUDIES = {
    study.name: study for study in (DEPTH, TRAINING_CELLS, CURRICULUM, TOKENS, PATCHING, GROKKING)
}
