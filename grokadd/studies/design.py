"""Which runs a study folder is to hold."""

from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from grokadd.config.plan import RunPlan, resolve
from grokadd.config.recipes import RECIPE_SETTINGS, RECIPES, Recipe
from grokadd.studies.arms import ARMS
from grokadd.studies.catalogue import STUDIES
from grokadd.studies.settings import StudySettings
from smoothrate._runkit.checks import check_choice, check_integer
from smoothrate._runkit.folder import CONFIG
from smoothrate._runkit.reconcile import reconcile
from smoothrate._runkit.settings import build
from smoothrate._runkit.storage import DamagedFile

KIND = "grokadd study"
MAX_REPEATS = 1000
_EVALUATIONS = 40


def arms_of(studies: tuple[str, ...]) -> list[str]:
    return list(dict.fromkeys(arm for study in studies for arm in STUDIES[study].arms))


@dataclass(frozen=True)
class Design:
    folder: Path
    settings: StudySettings
    asked: tuple[str, ...]  # the studies to run now
    held: tuple[str, ...]  # those, and what the folder held before
    recipes: dict[str, Recipe]  # stored, so that a run added later matches the earlier ones

    @property
    def seeds(self) -> range:
        return range(self.settings.seed, self.settings.seed + self.settings.repeats)

    def run_folder(self, arm: str, seed: int) -> Path:
        return self.folder / "runs" / f"{arm}-seed{seed}"

    def plans(self, studies: tuple[str, ...]) -> dict[tuple[str, int], RunPlan]:
        """By arm and seed; seed by seed, so that a study cut short is still balanced."""
        arms = arms_of(studies)
        return {(arm, seed): self._plan(arm, seed) for seed in self.seeds for arm in arms}

    def _plan(self, arm: str, seed: int) -> RunPlan:
        values: dict[str, Any] = asdict(self.settings) | ARMS[arm]
        values["seed"] = seed
        del values["repeats"]
        base = self.recipes[values["recipe"]]
        if base.steps is None and values["steps"] is None:  # equal steps, however small the cell
            values["steps"] = resolve({"recipe": values["recipe"]}, base).steps
        steps = resolve(values, base).steps
        evaluations = base.epochs if base.early_stop else _EVALUATIONS
        return resolve(values | {"eval_every": -(-steps // evaluations)}, base)

    def lr_notes(self) -> list[str]:
        """The learning rates that were not asked for, and are not the recipes' own."""
        if self.settings.lr is not None:
            return []
        plans = (self._plan(arm, self.settings.seed) for arm in arms_of(self.held))
        return sorted({plan.lr_note for plan in plans if plan.lr_note})

    def to_config(self) -> dict[str, Any]:
        recipes = {name: asdict(recipe) for name, recipe in self.recipes.items()}
        return {"kind": KIND, "studies": self.held, **asdict(self.settings), "recipes": recipes}


def _stored_design(folder: Path, config: dict[str, Any]) -> Design:
    studies, recipes = config.get("studies"), config.get("recipes")
    values = {field.name: config.get(field.name) for field in fields(StudySettings)}
    if not (
        isinstance(studies, list)
        and isinstance(recipes, dict)
        and isinstance(values["repeats"], int)
    ):
        raise DamagedFile(f"{folder / CONFIG} is damaged; restore it")
    held = tuple(name for name in STUDIES if name in studies)
    kept = {name: build(Recipe, recipe) for name, recipe in recipes.items()}
    return Design(folder, build(StudySettings, values), (), held, kept)


def reconciled(folder: Path, settings: StudySettings, asked: tuple[str, ...]) -> Design:
    """The design to follow in `folder`, which may gain studies and repeats. Nothing is written."""

    def extended(earlier: Design | None) -> Design:
        recipes = {name: RECIPES[name] for name in (settings.recipe, "grokking")}
        if earlier is None:
            return Design(folder, settings, asked, asked, recipes)
        held = tuple(name for name in STUDIES if name in (*asked, *earlier.held))
        return Design(folder, settings, asked, held, recipes | earlier.recipes)

    read = partial(_stored_design, folder)
    return reconcile(folder, KIND, read, extended, growing=["repeats", "studies"], free=["recipes"])


def design_for(folder: Path, study: str, values: dict[str, Any]) -> Design:
    """Check a command's settings, by themselves and against the folder."""
    check_choice("study", study, [*STUDIES, "all"])
    settings = build(StudySettings, values)
    check_choice(
        "recipe", settings.recipe, [name for name in RECIPES if name not in RECIPE_SETTINGS]
    )
    check_integer("repeats", settings.repeats, 1, MAX_REPEATS)
    design = reconciled(folder, settings, tuple(STUDIES) if study == "all" else (study,))
    design.plans(design.asked)  # refuses settings that no run can follow
    return design
