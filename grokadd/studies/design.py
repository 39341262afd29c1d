"""Which runs each study makes. Studies that need the same run share it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from grokadd.config.recipes import RECIPES, Recipe
from grokadd.config.settings import Plan, resolve
from grokadd.reports.published import DEPTH
from grokadd.tasks.names import CELLS, IMBALANCED_MIX
from smoothrate._runkit.checks import check_choice, check_integer
from smoothrate._runkit.folder import CONFIG, stored_config
from smoothrate._runkit.reconcile import refuse_changes
from smoothrate._runkit.settings import build
from smoothrate._runkit.storage import DamagedFile

KIND = "grokadd study"
BASELINE = "64x4"
MAX_REPEATS = 1000
_EVALUATIONS = 40

# The shares that leave these cells as many training problems as 2d+2d has.
_EQUAL_SIZE = {"2d+3d": 0.1, "3d+2d": 0.1, "3d+3d": 0.01}

ARMS: dict[str, dict[str, Any]] = {
    **{f"{width}x{layers}": {"width": width, "layers": layers} for width, layers in DEPTH},
    **{cell: {"cells": (cell,)} for cell in CELLS},
    "mix": {"cells": IMBALANCED_MIX},
    **{f"{c}-small": {"cells": (c,), "train_fraction": f} for c, f in _EQUAL_SIZE.items()},
    "frozen": {"curriculum": "frozen"},
    "free": {"curriculum": "free"},
    "r2l": {"tokens": "r2l"},
    "grokking": {"recipe": "grokking", "cells": ("2d+2d",), "layers": 2, "train_fraction": 0.28},
}
STUDIES = {
    "depth": tuple(f"{width}x{layers}" for width, layers in DEPTH),
    "cells": (*CELLS, "mix", *(f"{cell}-small" for cell in _EQUAL_SIZE)),
    "curriculum": (BASELINE, "frozen", "free"),
    "tokens": (BASELINE, "r2l"),
    "patching": (BASELINE, "mix", "free"),
    "grokking": ("grokking",),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: str = "study"
    """study, fast or paper. The grokking study has a recipe of its own."""
    repeats: int = 3
    """Seeds of each run."""
    steps: int | None = None
    """Updates of each run; by default the recipe's."""
    optimizer: str | None = None
    """muon or adamw; by default the recipe's. Give --lr with it."""
    lr: float | None = None
    """Peak learning rate; by default the recipe's."""
    dropout: float | None = None
    """Dropout rate; by default the recipe's."""
    seed: int = 0
    """The first seed; the others follow it."""


@dataclass(frozen=True)
class Design:
    folder: Path
    settings: Settings
    asked: tuple[str, ...]  # the studies to run now
    held: tuple[str, ...]  # those, and what the folder held before
    recipes: dict[str, Recipe]  # stored, so that a run added later matches the earlier ones

    @property
    def seeds(self) -> range:
        return range(self.settings.seed, self.settings.seed + self.settings.repeats)

    def run_folder(self, arm: str, seed: int) -> Path:
        return self.folder / "runs" / f"{arm}-seed{seed}"

    def plans(self) -> dict[tuple[str, int], Plan]:
        """Seed by seed, so that a study cut short is still balanced."""
        arms = dict.fromkeys(arm for study in self.asked for arm in STUDIES[study])
        return {(arm, seed): self._plan(arm, seed) for seed in self.seeds for arm in arms}

    def _plan(self, arm: str, seed: int) -> Plan:
        values: dict[str, Any] = asdict(self.settings) | ARMS[arm]
        values["seed"] = seed
        del values["repeats"]
        base = self.recipes[values["recipe"]]
        if base.steps is None and values["steps"] is None:  # equal steps, however small the cell
            values["steps"] = resolve({"recipe": values["recipe"]}, base).steps
        steps = resolve(values, base).steps
        evaluations = base.epochs if base.early_stop else _EVALUATIONS
        return resolve(values | {"eval_every": -(-steps // evaluations)}, base)

    def to_config(self) -> dict[str, Any]:
        recipes = {name: asdict(recipe) for name, recipe in self.recipes.items()}
        return {"kind": KIND, "studies": self.held, **asdict(self.settings), "recipes": recipes}


def design_for(folder: Path, study: str, values: dict[str, Any]) -> Design:
    """The design to follow in `folder`, which may gain studies and repeats. Nothing is written."""
    check_choice("study", study, [*STUDIES, "all"])
    settings, asked = build(Settings, values), tuple(STUDIES) if study == "all" else (study,)
    check_choice("recipe", settings.recipe, RECIPES)
    check_integer("repeats", settings.repeats, 1, MAX_REPEATS)
    recipes = {name: RECIPES[name] for name in (settings.recipe, "grokking")}
    before: Any = []
    if (stored := stored_config(folder, KIND)) is not None:
        before, kept, repeats = (stored.get(name) for name in ("studies", "recipes", "repeats"))
        if not (isinstance(before, list) and isinstance(kept, dict) and isinstance(repeats, int)):
            raise DamagedFile(f"{folder / CONFIG} is damaged; restore it")
        grows = ["repeats"] if settings.repeats >= repeats else []
        refuse_changes(folder, stored, asdict(settings), grows)
        recipes |= {name: build(Recipe, recipe) for name, recipe in kept.items()}
    held = tuple(name for name in STUDIES if name in (*asked, *before))
    design = Design(folder, settings, asked, held, recipes)
    design.plans()
    return design
