"""What a user may choose, and the full plan that it resolves to."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from grokadd.config.recipes import MAX_STEPS, RECIPES, Recipe
from grokadd.tasks.names import CELLS, CURRICULA, HEADS, IMBALANCED_MIX, SIGNS, cell_size
from grokadd.tasks.tokens import DIRECTIONS
from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_integer,
    check_real,
    check_seed,
)
from smoothrate._runkit.folder import read_config, stored_config
from smoothrate._runkit.reconcile import refuse_changes
from smoothrate._runkit.settings import build

KIND = "grokadd"
MAX_WIDTH, MAX_LAYERS, MAX_PARAMETERS, MAX_EVALUATIONS = 1024, 64, 60_000_000, 10_000
_FROM_RECIPE = ("steps", "batch", "optimizer", "lr", "weight_decay", "dropout")
_EVALUATIONS = 20


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: str = "fast"
    """fast, study (the paper's layers and sampling, with a fast optimiser), paper or grokking."""
    width: int = 64
    """Model width, a multiple of 4."""
    layers: int = 4
    """Transformer layers."""
    steps: int | None = None
    """Updates; by default the recipe's."""
    cells: tuple[str, ...] = CELLS
    """Digit counts to train on. All nine are scored."""
    tokens: str = "l2r"
    """Cut numbers from the left (l2r) or from the right (r2l)."""
    curriculum: str = "none"
    """none; or train on the imbalanced cells first, then with the embedding frozen or free."""
    phase_share: float = 0.5
    """Share of the steps in a curriculum's first phase."""
    operation: str = "add"
    """add, sub or mul."""
    batch: int | None = None
    """Problems a step, over all ranks; by default the recipe's."""
    optimizer: str | None = None
    """muon or adamw; by default the recipe's. Give --lr with it."""
    lr: float | None = None
    """Peak learning rate; by default the recipe's."""
    weight_decay: float | None = None
    """Decoupled weight decay; by default the recipe's."""
    dropout: float | None = None
    """Dropout rate; by default the recipe's."""
    train_fraction: float = 1.0
    """Share of the training split to use."""
    eval_every: int | None = None
    """Steps between evaluations; by default 20 a run, or one an epoch for the paper recipe."""
    split_seed: int = 0
    """Seed of the 80/10/10 split."""
    seed: int = 0
    """Seed of the initial weights, the batches and dropout."""


@dataclass(frozen=True)
class Plan:
    """Settings with nothing left open, and the recipe that they were resolved against."""

    settings: Settings
    base: Recipe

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
        return tuple(cell for cell in self.settings.cells if cell in IMBALANCED_MIX)

    @property
    def epoch_steps(self) -> float:
        return _training_problems(self.settings) / self.recipe.batch

    def to_config(self) -> dict[str, Any]:
        return {"kind": KIND, **asdict(self.settings), "recipe_values": asdict(self.base)}


def _training_problems(settings: Settings) -> int:
    sizes = map(cell_size, settings.cells)
    return sum(max(1, round(0.8 * size * settings.train_fraction)) for size in sizes)


def _checked(settings: Settings) -> Settings:
    check_integer("width", settings.width, HEADS, MAX_WIDTH)
    if settings.width % HEADS:
        raise InputError(f"width is {settings.width}; give a multiple of {HEADS}, the head count")
    check_integer("layers", settings.layers, 1, MAX_LAYERS)
    check_integer(
        "12 × width² × layers", 12 * settings.width**2 * settings.layers, 1, MAX_PARAMETERS
    )
    check_choice("tokens", settings.tokens, DIRECTIONS)
    check_choice("curriculum", settings.curriculum, CURRICULA)
    check_choice("operation", settings.operation, SIGNS)
    check_real("phase_share", settings.phase_share, 0, 1, strict=True)
    check_real("train_fraction", settings.train_fraction, 0, 1, strict=True)
    check_seed("seed", settings.seed)
    check_seed("split_seed", settings.split_seed)
    cells = (settings.cells,) if isinstance(settings.cells, str) else settings.cells
    if not isinstance(cells, tuple) or not cells:
        raise InputError(f"cells is {cells!r}; list some of {', '.join(CELLS)}")
    for cell in cells:
        check_choice("a cell", cell, CELLS)
    return replace(settings, cells=tuple(cell for cell in CELLS if cell in cells))


def resolve(values: dict[str, Any], base: Recipe | None = None) -> Plan:
    """Check the settings, and fill what they leave open from `base` or the named recipe."""
    settings = _checked(build(Settings, values))
    check_choice("recipe", settings.recipe, RECIPES)
    base = base or RECIPES[settings.recipe]
    chosen = {name: getattr(settings, name) for name in _FROM_RECIPE}
    recipe = replace(base, **{name: value for name, value in chosen.items() if value is not None})
    epoch = max(1, round(_training_problems(settings) / recipe.batch))
    steps = recipe.steps or recipe.epochs * epoch
    check_integer("steps", steps, 1, MAX_STEPS)
    every = settings.eval_every
    if every is None:
        every = epoch if recipe.early_stop else -(-steps // _EVALUATIONS)
        every = max(every, -(-steps // MAX_EVALUATIONS))
    check_integer("eval_every", every, -(-steps // MAX_EVALUATIONS), MAX_STEPS)
    filled: dict[str, Any] = {name: getattr(recipe, name) for name in _FROM_RECIPE}
    filled["steps"] = steps
    plan = Plan(replace(settings, **filled, eval_every=every), base)
    if settings.curriculum != "none":
        if not plan.first_cells:
            raise InputError(
                f"a curriculum starts on {', '.join(IMBALANCED_MIX)}; add one to cells"
            )
        if not 0 < plan.phase_change < steps:
            raise InputError(
                f"phase_share {settings.phase_share:g} of {steps} steps leaves a phase empty; "
                "change either"
            )
    return plan


def plan_from_config(config: dict[str, Any], changes: dict[str, Any] | None = None) -> Plan:
    """A stored plan. It keeps its stored recipe, whatever that recipe's name means today."""
    values, changes = dict(config), changes or {}
    stored = values.pop("recipe_values", None)
    if changes.get("recipe", values.get("recipe")) != values.get("recipe"):
        raise InputError("recipe differs from the config's, which fixes its values; drop one")
    return resolve(values | changes, None if stored is None else build(Recipe, stored))


def refuse_other_plan(folder: Path, earlier: Plan, plan: Plan) -> None:
    refuse_changes(folder, asdict(earlier.settings), asdict(plan.settings))
    refuse_changes(folder, asdict(earlier.recipe), asdict(plan.recipe))


def plan_for(folder: Path, values: dict[str, Any], config: Path | None) -> Plan:
    """The plan to follow in `folder`: a new one, or the stored one if the settings agree."""
    plan = plan_from_config(read_config(config, KIND), values) if config else resolve(values)
    if (stored := stored_config(folder, KIND)) is None:
        return plan
    earlier = plan_from_config(stored)
    if config is None and plan.settings.recipe == earlier.settings.recipe:
        plan = resolve(values, earlier.base)
    refuse_other_plan(folder, earlier, plan)
    return earlier
