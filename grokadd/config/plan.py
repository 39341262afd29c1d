"""The plan of a run: its settings with nothing left open, and all that follows from them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from grokadd.config.defaults import (
    SPELLING,
    TASK,
    inherited_settings,
    refuse_idle,
    task_for,
    with_defaults,
)
from grokadd.config.lineage import TrainingSet, held_by, held_out, training_set
from grokadd.config.recipes import DEFAULT_LR, MAX_BATCH, MAX_STEPS, RECIPES, Recipe
from grokadd.config.settings import CURRICULA, PATTERNS, Settings
from grokadd.config.user_code import BUILT_IN, CONFIG_KEYS, UserCode
from grokadd.models.config import ModelConfig
from grokadd.tasks.names import CELLS
from grokadd.tasks.splits import Grouped, kept_size, split_problems, trial_sequences
from grokadd.tasks.task import Marks, Problems, Task
from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_integer,
    check_real,
    check_seed,
)
from smoothrate._runkit.folder import (
    CONFIG,
    RESULT,
    as_path,
    read_config,
    reconcile,
    refuse_changes,
    stamp,
    stored_config,
)
from smoothrate._runkit.seeds import derive_seed
from smoothrate._runkit.settings import build

KIND = "grokadd"
MAX_EVALUATIONS = 10_000  # and as many kept steps
_FROM_RECIPE = ("steps", "batch", "optimizer", "lr", "weight_decay", "dropout", "embedding_scale")
_TRAINING_SET = {"modulus", "operation", "pair_fraction", "train_fraction", "cells"}
_EVALUATIONS = 20


@dataclass(frozen=True)
class RunPlan:
    """Resolved settings, the recipe that they were resolved against, the task and any user code.

    `start` and `ancestors` are filled in when a run begins, and when its folder is opened.
    """

    settings: Settings
    base: Recipe
    task: Task
    user: UserCode = BUILT_IN
    start: str | None = None  # a digest of the source weights and embedding
    ancestors: tuple[TrainingSet, ...] = ()

    @property
    def recipe(self) -> Recipe:
        chosen = {name: getattr(self.settings, name) for name in _FROM_RECIPE}
        if (rate := self.settings.embedding_rate) is not None:
            chosen |= {"embedding_rate": rate, "adamw_embedding_rate": rate}
        return replace(self.base, **chosen)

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
    def trains_on_all_at_once(self) -> bool:
        """Whether every step has the same batch: the whole training set."""
        listed = not self.task.drawn and self.recipe.cell_weights is None
        return listed and not self.phase_change and self.epoch_steps == 1

    @property
    def model_config(self) -> ModelConfig:
        return ModelConfig(
            vocabulary=self.task.vocabulary,
            max_length=self.task.max_length,
            width=self.settings.width,
            layers=self.settings.layers,
            heads=self.settings.heads,
            ffn=self.settings.ffn,
            architecture=self.recipe.architecture,
            dropout=self.recipe.dropout,
            position_spread=self.recipe.position_spread,
            embedding_scale=self.recipe.embedding_scale,
        )

    @property
    def has_given_start(self) -> bool:
        """Whether some weights start otherwise than at random."""
        return self.settings.from_run is not None or self.settings.embedding is not None

    @property
    def depends_on_seed(self) -> bool:
        """False if the seed changes neither the first weights, nor the batches, nor dropout."""
        settings = self.settings
        phases = [settings.cells, *([self.first_cells] if self.phase_change else [])]
        sizes = (_training_size(replace(settings, cells=cells), self.task) for cells in phases)
        if self.task.drawn or self.recipe.cell_weights or settings.embedding in PATTERNS:
            return True
        if any(self.recipe.batch % size for size in sizes):
            return True
        if self.user.model is None:
            return settings.from_run is None or self.recipe.dropout > 0
        from grokadd.models.user_model import varies_with_seed  # torch is slow to load

        sample, fresh = trial_sequences(self.task), settings.from_run is None
        return varies_with_seed(self.user.model, self.task, sample, fresh)

    @property
    def weights_seed(self) -> int:
        return derive_seed(self.settings.seed, "weights")

    def problems(self, split: str) -> Grouped:
        """Training problems are those of the chosen cells.

        Validation and test cover all cells, less what an ancestor trained on.
        """
        task, settings = self.task, self.settings
        if split == "train":
            return split_problems(
                task, split, settings.split_seed, settings.cells, settings.train_fraction
            )
        if self.ancestors:
            return self._held_out[split]
        return split_problems(task, split, settings.split_seed, task.groups)

    @cached_property
    def _held_out(self) -> dict[str, Grouped]:
        return held_out(self.ancestors, self.task, self.settings)

    @cached_property
    def training_set(self) -> TrainingSet:
        record, task = self.user.records.get("task"), self.user.task
        own_task = None if task is None else record["hash"] if record else ""
        return training_set("this run", asdict(self.settings), own_task, task)

    @property
    def lineage(self) -> tuple[TrainingSet, ...]:
        """What this run trains on, and what its ancestors did."""
        return (self.training_set, *self.ancestors)

    @property
    def knows_its_training(self) -> bool:
        return all(each.is_known for each in self.lineage)

    def unmirrored(self, problems: Problems) -> Marks:
        """The pairs whose mirror (b, a) is known not to be trained on, here or by an ancestor."""
        if problems.shape[1] != 2 or not self.knows_its_training:
            return np.zeros(len(problems), bool)
        return ~held_by(self.lineage, problems[:, ::-1])

    @property
    def lr_note(self) -> str | None:
        """Says so when the optimiser or its learning rate may not be what the user expects."""
        optimizer, lr, base = self.settings.optimizer, self.settings.lr, self.base
        if optimizer == base.optimizer:
            return None
        if self.user.model is not None:
            return (
                f"your own model trains with {optimizer} at a learning rate of {lr:g}, not with "
                f"the recipe's {base.optimizer} at {base.lr:g}; --optimizer and --lr set others"
            )
        if lr != (base.other_optimizer_lr or base.lr):
            return None
        return f"{optimizer} trains at a learning rate of {lr:g}; --lr sets another"

    def stamp(self) -> dict[str, Any]:
        """What checkpoints and results keep of the plan, to show if `config.json` was edited."""
        return stamp(asdict(self.settings) | asdict(self.recipe))

    def to_config(self) -> dict[str, Any]:
        config = {"kind": KIND, **asdict(self.settings), "recipe_values": asdict(self.base)}
        return config | self.user.to_config()


def _training_size(settings: Settings, task: Task) -> int:
    sizes = (task.training_size(cell, settings.split_seed) for cell in settings.cells)
    return sum(kept_size(size, settings.train_fraction) for size in sizes)


def _checked(settings: Settings, task: Task) -> Settings:
    check_choice("recipe", settings.recipe, RECIPES)
    check_choice("curriculum", settings.curriculum, CURRICULA)
    check_real("phase_share", settings.phase_share, 0, 1, strict=True)
    check_real("train_fraction", settings.train_fraction, 0, 1, strict=True)
    if task.drawn and settings.train_fraction < 1:
        raise InputError("this task draws fresh problems at every step; give train_fraction 1")
    if settings.freeze_embedding and settings.embedding_rate is not None:
        raise InputError("freeze_embedding leaves embedding_rate nothing to do; drop one")
    check_seed("seed", settings.seed)
    check_seed("split_seed", settings.split_seed)
    cells = (settings.cells,) if isinstance(settings.cells, str) else settings.cells
    if not isinstance(cells, tuple) or not cells:
        raise InputError(f"cells is {cells!r}; list some of {', '.join(task.groups)}")
    for cell in cells:
        check_choice("a cell", cell, task.groups)
    return replace(settings, cells=tuple(cell for cell in task.groups if cell in cells))


def _full_batch(settings: Settings, task: Task) -> int:
    if task.drawn:
        raise InputError("this task draws its problems, so it has no full batch; give a batch")
    return _training_size(settings, task)


def _check_batch(plan: RunPlan) -> None:
    """Only the engine for one layer on `a b =` takes a batch of any size in little memory."""
    config = plan.model_config
    if plan.recipe.batch > MAX_BATCH and (plan.user.records or not config.has_one_query):
        raise InputError(
            f"batch is {plan.recipe.batch:,}; give at most {MAX_BATCH:,}, or train the modular "
            "recipe's own model, with one layer and no dropout"
        )


def _chosen_recipe(settings: Settings, base: Recipe) -> Recipe:
    chosen = {name: getattr(settings, name) for name in _FROM_RECIPE}
    recipe = replace(base, **{name: value for name, value in chosen.items() if value is not None})
    if settings.lr is None and recipe.optimizer != base.optimizer:
        return replace(recipe, lr=base.other_optimizer_lr or base.lr)
    return recipe


def _check_curriculum(plan: RunPlan) -> None:
    if not plan.task.curriculum_groups:
        raise InputError("this task has no cells to start a curriculum on; give curriculum none")
    if not plan.first_cells:
        first = ", ".join(plan.task.curriculum_groups)
        raise InputError(f"a curriculum starts on {first}; add one to cells")
    if not 0 < plan.phase_change < plan.steps:
        raise InputError(
            f"phase_share {plan.settings.phase_share:g} of {plan.steps} steps leaves a phase "
            "empty; change either"
        )


def resolve(
    values: dict[str, Any],
    base: Recipe | None = None,
    user: UserCode = BUILT_IN,
    recipes: Mapping[str, Recipe] = RECIPES,
) -> RunPlan:
    """Check the settings, and fill in what they leave open.

    Arguments:
        values: Fields of `Settings`.
        base: The recipe to fill them from; by default the one that they name.
        user: A user's task and model, in place of those that the settings describe.
        recipes: What the names of recipes mean.
    """
    settings = build(Settings, with_defaults(values, user))
    task = task_for(settings, user)
    if "cells" not in values:
        settings = replace(settings, cells=task.groups)
    settings = _checked(settings, task)
    if base is None:
        base = recipes[settings.recipe]
        if task.groups != CELLS:
            base = base.without_cells()
    if base.full_batch and settings.batch is None:
        settings = replace(settings, batch=_full_batch(settings, task))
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
        every = epoch if recipe.early_stop else -(-steps // _EVALUATIONS)
        every = max(min(every, recipe.longest_interval), shortest_interval)
    for name, interval in (("eval_every", every), ("keep_every", settings.keep_every)):
        if interval is not None:
            check_integer(name, interval, 1, 10 * MAX_STEPS)
            if interval < shortest_interval:
                raise InputError(
                    f"{name} is {interval}, which is over {MAX_EVALUATIONS:,} times in {steps:,} "
                    f"steps; give {shortest_interval:,} or more"
                )

    filled: dict[str, Any] = {name: getattr(recipe, name) for name in _FROM_RECIPE}
    filled["steps"] = steps
    plan = RunPlan(replace(settings, **filled, eval_every=every), base, task, user)
    _check_batch(plan)  # which refuses impossible sizes too
    if settings.curriculum != "none":
        _check_curriculum(plan)
    return plan


def plan_from_config(
    config: dict[str, Any], changes: dict[str, Any] | None = None, user: UserCode = BUILT_IN
) -> RunPlan:
    """A stored plan. It keeps its stored recipe, whatever that recipe's name means today."""
    user.require(config)
    values = {name: value for name, value in config.items() if name not in CONFIG_KEYS.values()}
    changes = changes or {}
    stored = values.pop("recipe_values", None)
    if changes.get("recipe", values.get("recipe")) != values.get("recipe"):
        raise InputError("recipe differs from the config's, which fixes its values; drop one")
    base = None if stored is None else build(Recipe, stored)
    if changes.get("optimizer", values.get("optimizer")) != values.get("optimizer"):
        values["lr"] = None  # it belonged to the other optimiser
        if base is not None and base.other_optimizer_lr is None:
            (other,) = DEFAULT_LR.keys() - {base.optimizer}
            base = replace(base, other_optimizer_lr=DEFAULT_LR[other])
    changed = {name for name, value in changes.items() if value != values.get(name)}
    if base and base.full_batch and changed & _TRAINING_SET:
        earlier = resolve(values, base, user)
        if earlier.trains_on_all_at_once:
            values["batch"] = None  # it was the size of the other training set
    left_behind = _of_another_task(changed)
    if "task" in user.records and CONFIG_KEYS["task"] not in config:
        left_behind = {*TASK, "cells"}
    values = {name: value for name, value in values.items() if name not in left_behind} | changes
    if base and "cells" in left_behind:
        settings = build(Settings, with_defaults(values, user))
        base = base if task_for(settings, user).groups == CELLS else base.without_cells()
    return resolve(values, base, user)


def _of_another_task(changed: set[str]) -> set[str]:
    """The settings of a config that lose their meaning when these change."""
    if "modulus" in changed:
        return {*SPELLING, "cells"}
    if "digits" in changed:
        return {"modulus", "pair_fraction", "cells"}
    return set()


def names_a_path(embedding: str) -> bool:
    return embedding not in PATTERNS and not embedding.startswith("hf:")


def inherited(values: dict[str, Any], earlier: RunPlan | None, user: UserCode) -> dict[str, Any]:
    """The defaults that come with `from_run`. A run that has begun no longer needs that folder."""
    if (source := values.get("from_run")) is None:
        return {}
    if earlier is not None and earlier.settings.from_run == source:
        return inherited_settings(asdict(earlier.settings), values, user)
    folder = Path(source).expanduser()
    if not (folder / RESULT).is_file():
        raise InputError(f"from is {source!r}, which holds no finished run; give one")
    return inherited_settings(read_config(folder / CONFIG, KIND), values, user)


def plan_for(
    folder: Path, values: dict[str, Any], config: Path | None, user: UserCode = BUILT_IN
) -> RunPlan:
    """The plan to follow in `folder`: a new one, or the stored one if the settings agree."""
    for name, flag in (("from_run", "from"), ("embedding", "embedding")):
        if (source := values.get(name)) is not None:
            as_path(flag, source)
            text = Path(source).as_posix()  # which drops a "./" that tells a file from a pattern
            if name == "embedding" and text in PATTERNS and source != text:
                text = f"./{text}"
            values = values | {name: text}
    if (stored := stored_config(folder, KIND)) and (changes := user.changes(stored)):
        raise InputError(
            f"{folder} holds a run with other code ({'; '.join(changes.values())}); undo the "
            "change or give another --out"
        )

    def asked(earlier: RunPlan | None) -> RunPlan:
        if config:
            plan = plan_from_config(read_config(config, KIND), values, user)
        else:
            plan = resolve(chosen := inherited(values, earlier, user) | values, None, user)
        if earlier is None:
            context = {name: getattr(plan.settings, name) for name in ("recipe", "curriculum")}
            refuse_idle(values | context, user)
            return plan
        # Another recipe differs in most of its values, and its name says it all.
        refuse_changes(folder, asdict(earlier.settings), {"recipe": plan.settings.recipe})
        return plan if config else resolve(chosen, earlier.base, user)

    return reconcile(folder, KIND, partial(plan_from_config, user=user), asked)


def checked_plan(folder: Path, plan: RunPlan) -> RunPlan:
    """`plan`, unless `folder` holds a run with other settings."""
    read = partial(plan_from_config, user=plan.user)
    return reconcile(folder, KIND, read, lambda earlier: plan)
