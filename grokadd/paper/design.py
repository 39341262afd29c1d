"""Which runs a study folder is to hold."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from grokadd import upgrade
from grokadd.comparisons.settings import StudySettings
from grokadd.comparisons.statistics import STAGES
from grokadd.paper.arms import ARMS, BASELINE, SHAPES
from grokadd.paper.catalogue import ALL, STUDIES
from grokadd.runs.plan import RunPlan, resolve
from grokadd.runs.recipes import PAPER, RECIPES, Recipe
from grokadd.tasks.settings import TASK
from grokadd.training.settings import MAX_STEPS
from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_real
from smoothrate._runkit.folder import CONFIG, reconcile
from smoothrate._runkit.settings import build
from smoothrate._runkit.storage import DamagedFile

KIND = "grokadd study"
MAX_REPEATS, MAX_BUDGETS = 1000, 10
_KEPT = ("repeats", "equal")  # unless they are given, a folder keeps its own
_OF_EVERY_RUN = ("recipe", "optimizer", "lr", "warmup", "dropout")
_REPLACING = {"optimizer": "optimizer", "lr": "lr", "rates": "lr", "dropout": "dropout"}


class RunKey(NamedTuple):
    arm: str
    seed: int
    budget: int | None = None  # None in a study without `budgets`

    @property
    def name(self) -> str:
        return f"{self.arm}{f'-{self.budget}' if self.budget else ''}-seed{self.seed}"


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
        """Those of every arm."""
        return range(self.settings.seed, self.settings.seed + self.settings.repeats)

    @property
    def staged_seeds(self) -> range:
        """With those that the arms of open claims may gain."""
        most = max(self.settings.repeats, *STAGES)
        return range(self.seeds[0], self.seeds[0] + most)

    @property
    def budgets(self) -> tuple[int | None, ...]:
        return self.settings.budgets or (None,)

    def run_folder(self, arm: str, seed: int, budget: int | None = None) -> Path:
        return self.folder / "runs" / RunKey(arm, seed, budget).name

    def keys(self, arms: Iterable[str], seeds: Iterable[int]) -> list[RunKey]:
        """Seed by seed, so that a study cut short is still balanced."""
        arms = list(arms)
        return [RunKey(a, seed, budget) for seed in seeds for a in arms for budget in self.budgets]

    def plans(self, studies: tuple[str, ...]) -> dict[RunKey, RunPlan]:
        return {key: self.plan(key) for key in self.keys(arms_of(studies), self.seeds)}

    def plan(self, key: RunKey) -> RunPlan:
        settings, arm = self.settings, dict(ARMS[key.arm])
        values = {name: getattr(settings, name) for name in _OF_EVERY_RUN}
        values |= {"steps": key.budget or settings.steps, "seed": key.seed}
        if "recipe" not in arm:
            shape = key.arm if key.arm in SHAPES else BASELINE
            values["lr"] = _rates(settings).get(shape, settings.lr)
        base = self.recipes[arm.get("recipe", settings.recipe)] | arm.pop("recipe_values", {})
        values |= arm
        whole = resolve({"recipe": values["recipe"], "steps": values["steps"]}, base)
        share = 1.0
        if settings.equal == "epochs" and "recipe" not in arm:
            share, changes = _at_equal_epochs(resolve(values, base), whole, settings)
            values = values | changes | arm
        values["steps"] = max(1, round(share * whole.steps))
        shortest = max(1, round(share * min(settings.budgets, default=whole.steps)))
        every = math.ceil(shortest / base["study_evaluations"])
        return resolve(values | {"eval_every": every}, base)

    def to_config(self) -> dict[str, Any]:
        head = {"kind": KIND, "studies": self.held}
        return head | asdict(self.settings) | {"recipes": self.recipes}


def _is_as_published(settings: StudySettings) -> bool:
    return settings.recipe.startswith("paper") and not (settings.budgets or settings.steps)


def _at_equal_epochs(
    arm: RunPlan, whole: RunPlan, settings: StudySettings
) -> tuple[float, dict[str, Any]]:
    """An arm's share of the steps that all cells get, and its batch and learning rate.

    An epoch is so many of the paper's batches, each no larger than it need be. A shortened recipe
    leaves a small arm the paper's steps, since a higher rate does not make up for fewer. Its rate
    falls to match, so that learning rate × steps is still in proportion to the epoch.
    """
    own, all_cells = (math.ceil(each.training_size / PAPER["batch"]) for each in (arm, whole))
    share = alike = own / all_cells
    if _is_as_published(settings):
        share = min(1.0, arm.recipe["epochs"] * own / whole.steps)
    changes: dict[str, Any] = {}
    if own < all_cells:
        changes["batch"] = min(arm.training.batch, math.ceil(arm.training_size / own))
    if not math.isclose(share, alike):
        changes["lr"] = float(f"{arm.optimizer.lr * alike / share:.3g}")
    return share, changes


def _rates(settings: StudySettings) -> dict[str, float]:
    rates = {}
    for entry in settings.rates:
        shape, _, rate = str(entry).partition("=")
        check_choice("a shape in rates", shape, [name for name in SHAPES if name not in rates])
        try:
            rates[shape] = float(rate)
        except ValueError:
            raise InputError(f"rates has {entry!r}; write it like 32x16=0.004") from None
        check_real(f"the rate of {shape}", rates[shape], 0, strict=True)
    return rates


def _stored_design(folder: Path, config: dict[str, Any]) -> Design:
    config = upgrade.comparison_config(config)
    studies, recipes = config.get("studies"), config.get("recipes")
    values = {
        field.name: config[field.name] for field in fields(StudySettings) if field.name in config
    }
    if not (
        isinstance(studies, list)
        and isinstance(recipes, dict)
        and all(isinstance(recipe, dict) for recipe in recipes.values())
        and isinstance(values.get("repeats"), int)
    ):
        raise DamagedFile(f"{folder / CONFIG} is damaged; restore it")
    held = tuple(name for name in STUDIES if name in studies)
    return Design(folder, build(StudySettings, values), (), held, recipes)


def _refuse_ignored(settings: StudySettings, studies: list[str]) -> None:
    """An arm's own settings are what its study compares, so no flag may replace them."""
    for study in studies:
        arms = [ARMS[arm] for arm in STUDIES[study].arms]
        for flag, name in _REPLACING.items():
            if getattr(settings, flag) not in (None, ()) and any(name in arm for arm in arms):
                raise InputError(f"the arms of {study} have their own {name}; drop --{flag}")
    arms = [ARMS[arm] for arm in arms_of(tuple(studies))]
    own = {arm.get("recipe", settings.recipe) for arm in arms}
    if own and settings.recipe not in (*own, StudySettings.recipe):
        raise InputError(f"{studies[0]} has a recipe of its own; drop --recipe")


def reconciled(folder: Path, values: dict[str, Any], asked: tuple[str, ...]) -> Design:
    """The design to follow in `folder`, which may gain studies and repeats. Nothing is written."""

    def extended(earlier: Design | None) -> Design:
        before = earlier.held if earlier else ()
        kept = {name: getattr(earlier.settings, name) for name in _KEPT} if earlier else {}
        settings = _checked(build(StudySettings, kept | values))
        _refuse_ignored(settings, [name for name in asked if name not in before])
        recipes = {name: RECIPES[name] for name in (settings.recipe, "grokking")}
        held = tuple(name for name in STUDIES if name in (*asked, *before))
        return Design(folder, settings, asked, held, recipes | (earlier.recipes if earlier else {}))

    read = partial(_stored_design, folder)
    return reconcile(folder, KIND, read, extended, growing=["repeats", "studies"], free=["recipes"])


def _checked(settings: StudySettings) -> StudySettings:
    check_choice(
        "recipe",
        settings.recipe,
        [name for name in RECIPES if RECIPES[name].keys().isdisjoint(TASK)],
    )
    check_integer("repeats", settings.repeats, 1, MAX_REPEATS)
    check_integer("the number of budgets", len(settings.budgets), 0, MAX_BUDGETS)
    for budget in settings.budgets:
        check_integer("a budget", budget, 1, MAX_STEPS)
    if settings.budgets and settings.steps is not None:
        raise InputError("budgets takes the place of steps; drop one")
    equal = settings.equal or ("epochs" if _is_as_published(settings) else "steps")
    check_choice("equal", equal, ("steps", "epochs"))
    budgets, rates = sorted(set(settings.budgets)), sorted(settings.rates)
    return replace(settings, budgets=tuple(budgets), rates=tuple(rates), equal=equal)


def design_for(folder: Path, study: str, values: dict[str, Any]) -> Design:
    """Check a command's settings, by themselves and against the folder."""
    check_choice("study", study, [*STUDIES, "sweep", "all"])
    design = reconciled(folder, values, ALL if study == "all" else (study,))
    design.plans(design.asked)  # refuses settings that no run can follow
    return design
