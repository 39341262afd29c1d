"""The plan of a run: its settings with nothing left open, and all that follows from them."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from grokadd.config.recipes import DEFAULT_LR, MAX_STEPS, RECIPES, Recipe
from grokadd.config.settings import CURRICULA, Settings
from grokadd.models.config import ModelConfig
from grokadd.tasks.splits import Grouped, kept_size, split_problems
from grokadd.tasks.task import Task
from grokadd.tasks.three_digits import ThreeDigits
from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_integer,
    check_real,
    check_seed,
)
from smoothrate._runkit.folder import read_config
from smoothrate._runkit.provenance import stamp
from smoothrate._runkit.reconcile import reconcile, refuse_changes
from smoothrate._runkit.seeds import derive_seed
from smoothrate._runkit.settings import build

KIND = "grokadd"
MAX_EVALUATIONS = 10_000
_FROM_RECIPE = ("steps", "batch", "optimizer", "lr", "weight_decay", "dropout")
_EVALUATIONS = 20


@dataclass(frozen=True)
class RunPlan:
    """Resolved settings, the recipe that they were resolved against, and the task."""

    settings: Settings
    base: Recipe
    task: Task

    @property
    def recipe(self) -> Recipe:
        return replace(self.base, **{name: getattr(self.settings, name) for name in _FROM_RECIPE})

    @property
    def steps(self) -> int:
        return self.settings.steps or 0

    @property
    def eval_every(self) -> int:
        return self.settings.eval_every or 0

    @property
    def phase_change(self) -> int:
        """Steps in the first phase; 0 without a curriculum."""
        if self.settings.curriculum == "none":
            return 0
        return round(self.settings.phase_share * self.steps)

    @property
    def first_cells(self) -> tuple[str, ...]:
        """Those of a curriculum's first phase."""
        return tuple(cell for cell in self.settings.cells if cell in self.task.curriculum_groups)

    @property
    def epoch_steps(self) -> float:
        return _training_size(self.settings, self.task) / self.recipe.batch

    @property
    def model_config(self) -> ModelConfig:
        return ModelConfig(
            vocabulary=self.task.vocabulary,
            max_length=self.task.max_length,
            width=self.settings.width,
            layers=self.settings.layers,
            architecture=self.recipe.architecture,
            dropout=self.recipe.dropout,
        )

    @property
    def weights_seed(self) -> int:
        return derive_seed(self.settings.seed, "weights")

    def problems(self, split: str) -> Grouped:
        """Training problems are those of the chosen cells; validation and test cover all."""
        task, settings = self.task, self.settings
        if split != "train":
            return split_problems(task, split, settings.split_seed, task.groups)
        return split_problems(
            task, split, settings.split_seed, settings.cells, settings.train_fraction
        )

    @property
    def lr_note(self) -> str | None:
        """Says so when the optimiser is not the recipe's, and trains at its own default."""
        optimizer, lr = self.settings.optimizer, self.settings.lr
        if optimizer == self.base.optimizer or lr != (self.base.other_optimizer_lr or self.base.lr):
            return None
        return f"{optimizer} trains at a learning rate of {lr:g}; --lr sets another"

    def stamp(self) -> dict[str, Any]:
        """What checkpoints and results keep of the plan, to show if `config.json` was edited."""
        return stamp(asdict(self.recipe) | asdict(self.settings))

    def to_config(self) -> dict[str, Any]:
        return {"kind": KIND, **asdict(self.settings), "recipe_values": asdict(self.base)}


def _training_size(settings: Settings, task: Task) -> int:
    sizes = (task.training_size(cell, settings.split_seed) for cell in settings.cells)
    return sum(kept_size(size, settings.train_fraction) for size in sizes)


def _checked(settings: Settings, task: Task) -> Settings:
    check_choice("recipe", settings.recipe, RECIPES)
    check_choice("curriculum", settings.curriculum, CURRICULA)
    check_real("phase_share", settings.phase_share, 0, 1, strict=True)
    check_real("train_fraction", settings.train_fraction, 0, 1, strict=True)
    if task.drawn and settings.train_fraction < 1:
        raise InputError("this task draws fresh problems at every step; drop train_fraction")
    check_seed("seed", settings.seed)
    check_seed("split_seed", settings.split_seed)
    cells = (settings.cells,) if isinstance(settings.cells, str) else settings.cells
    if not isinstance(cells, tuple) or not cells:
        raise InputError(f"cells is {cells!r}; list some of {', '.join(task.groups)}")
    for cell in cells:
        check_choice("a cell", cell, task.groups)
    return replace(settings, cells=tuple(cell for cell in task.groups if cell in cells))


def _chosen_recipe(settings: Settings, base: Recipe) -> Recipe:
    chosen = {name: getattr(settings, name) for name in _FROM_RECIPE}
    recipe = replace(base, **{name: value for name, value in chosen.items() if value is not None})
    if settings.lr is None and recipe.optimizer != base.optimizer:
        return replace(recipe, lr=base.other_optimizer_lr or base.lr)
    return recipe


def _check_curriculum(plan: RunPlan) -> None:
    if not plan.task.curriculum_groups:
        raise InputError("this task has no cells to start a curriculum on; drop curriculum")
    if not plan.first_cells:
        first = ", ".join(plan.task.curriculum_groups)
        raise InputError(f"a curriculum starts on {first}; add one to cells")
    if not 0 < plan.phase_change < plan.steps:
        raise InputError(
            f"phase_share {plan.settings.phase_share:g} of {plan.steps} steps leaves a phase "
            "empty; change either"
        )


def resolve(
    values: dict[str, Any], base: Recipe | None = None, task: Task | None = None
) -> RunPlan:
    """Check the settings, and fill in what they leave open.

    Arguments:
        values: Fields of `Settings`.
        base: The recipe to fill them from; by default the one that they name.
        task: By default the three-digit task that they describe.
    """
    settings = build(Settings, values)
    if task is None:
        task = ThreeDigits(settings.operation, settings.tokens)
    if "cells" not in values:
        settings = replace(settings, cells=task.groups)
    settings = _checked(settings, task)
    base = base or RECIPES[settings.recipe]
    recipe = _chosen_recipe(settings, base)
    if recipe.cell_weights is not None and len(recipe.cell_weights) != len(task.groups):
        raise InputError(
            f"the recipe weighs {len(recipe.cell_weights)} cells, and the task has "
            f"{len(task.groups)}; choose another recipe"
        )

    epoch = max(1, round(_training_size(settings, task) / recipe.batch))
    steps = recipe.steps or recipe.epochs * epoch
    check_integer("steps", steps, 1, MAX_STEPS)
    shortest_interval = -(-steps // MAX_EVALUATIONS)
    every = settings.eval_every
    if every is None:
        every = max(epoch if recipe.early_stop else -(-steps // _EVALUATIONS), shortest_interval)
    check_integer("eval_every", every, shortest_interval, MAX_STEPS)

    filled: dict[str, Any] = {name: getattr(recipe, name) for name in _FROM_RECIPE}
    filled["steps"] = steps
    plan = RunPlan(replace(settings, **filled, eval_every=every), base, task)
    _ = plan.model_config  # refuses impossible sizes
    if settings.curriculum != "none":
        _check_curriculum(plan)
    return plan


def plan_from_config(config: dict[str, Any], changes: dict[str, Any] | None = None) -> RunPlan:
    """A stored plan. It keeps its stored recipe, whatever that recipe's name means today."""
    values, changes = dict(config), changes or {}
    stored = values.pop("recipe_values", None)
    if changes.get("recipe", values.get("recipe")) != values.get("recipe"):
        raise InputError("recipe differs from the config's, which fixes its values; drop one")
    base = None if stored is None else build(Recipe, stored)
    if changes.get("optimizer", values.get("optimizer")) != values.get("optimizer"):
        values["lr"] = None  # it belonged to the other optimiser
        if base is not None and base.other_optimizer_lr is None:
            (other,) = DEFAULT_LR.keys() - {base.optimizer}
            base = replace(base, other_optimizer_lr=DEFAULT_LR[other])
    return resolve(values | changes, base)


def plan_for(folder: Path, values: dict[str, Any], config: Path | None) -> RunPlan:
    """The plan to follow in `folder`: a new one, or the stored one if the settings agree."""

    def asked(earlier: RunPlan | None) -> RunPlan:
        plan = plan_from_config(read_config(config, KIND), values) if config else resolve(values)
        if earlier is None:
            return plan
        # Another recipe differs in most of its values, and its name says it all.
        refuse_changes(folder, asdict(earlier.settings), {"recipe": plan.settings.recipe})
        return plan if config else resolve(values, earlier.base)

    return reconcile(folder, KIND, plan_from_config, asked)


def checked_plan(folder: Path, plan: RunPlan) -> RunPlan:
    """`plan`, unless `folder` holds a run with other settings."""
    return reconcile(folder, KIND, plan_from_config, lambda earlier: plan)
