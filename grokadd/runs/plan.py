"""From a request to a plan: a run's settings, resolved once, with nothing left open."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from grokadd import upgrade
from grokadd.models.config import SIZES, ModelConfig
from grokadd.runs.recipes import PAPER, RECIPES, WITHOUT_CELLS, Recipe, Settings
from grokadd.runs.user_code import BUILT_IN, CONFIG_KEYS, STEP_PARTS, UserCode
from grokadd.tasks.catalogue import PAIR_FRACTION, task_for
from grokadd.tasks.lineage import TrainingSet, held_by, held_out, training_set
from grokadd.tasks.settings import CELLS, SPELLING, TASK, TaskSettings
from grokadd.tasks.splits import Grouped, kept_size, split_problems, trial_sequences
from grokadd.tasks.task import Marks, Problems, Task
from grokadd.training.settings import (
    MAX_BATCH,
    MAX_EVALUATIONS,
    MAX_FULL_BATCH,
    MAX_STEPS,
    OWN_OPTIMIZER,
    PATTERNS,
    OptimizerSettings,
    TrainingSettings,
)
from smoothrate._runkit.checks import InputError, check_choice, check_integer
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
from smoothrate._runkit.settings import check_names, take

KIND = "grokadd"
FLAGS = tuple(field.name for field in fields(Settings))
_TRAINING_SET = {"modulus", "operation", "pair_fraction", "train_fraction", "cells"}
_EVALUATIONS = 20

Request = dict[str, Any]  # some of `FLAGS`, with their values


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """The four parts of the settings, the task, and the recipe that filled them in.

    `start` and `ancestors` are filled in when a run begins, and when its folder is opened.
    """

    data: TaskSettings
    model: ModelConfig
    optimizer: OptimizerSettings
    training: TrainingSettings
    task: Task
    recipe: Recipe
    user: UserCode = BUILT_IN
    start: str | None = None  # a digest of the source weights and embedding
    ancestors: tuple[TrainingSet, ...] = ()

    @property
    def values(self) -> dict[str, Any]:
        """Of all four parts, by name."""
        return vars(self.data) | vars(self.model) | vars(self.optimizer) | vars(self.training)

    @property
    def settings(self) -> Any:
        """The flags among them, as attributes."""
        return take(Settings, self.values)

    @property
    def steps(self) -> int:
        return self.training.steps

    @property
    def first_cells(self) -> tuple[str, ...]:
        """Those of a curriculum's first phase."""
        return tuple(cell for cell in self.data.cells if cell in self.task.curriculum_groups)

    @property
    def training_size(self) -> int:
        return _training_size(self.data, self.task)

    @property
    def epoch_steps(self) -> float:
        return self.training_size / self.training.batch

    @property
    def check_every(self) -> int:
        """Steps between two looks of the early stop, which are an epoch apart; 0 without it."""
        return _epoch(self.training_size, self.training.batch) if self.training.early_stop else 0

    @property
    def trains_on_all_at_once(self) -> bool:
        """Whether every step has the same batch: the whole training set."""
        listed = not self.task.drawn and self.training.cell_weights is None
        return listed and not self.training.phase_change and self.epoch_steps == 1

    @property
    def has_given_start(self) -> bool:
        """Whether some weights start otherwise than at random."""
        return self.training.from_run is not None or self.training.embedding is not None

    @property
    def depends_on_seed(self) -> bool:
        """False if the seed changes neither the first weights, nor the batches, nor dropout."""
        training = self.training
        phases = [self.data.cells, *([self.first_cells] if training.phase_change else [])]
        sizes = (_training_size(replace(self.data, cells=cells), self.task) for cells in phases)
        if self.task.drawn or training.cell_weights or training.embedding in PATTERNS:
            return True
        if training.label_noise or any(training.batch % size for size in sizes):
            return True
        if self.user.model is None:
            return training.from_run is None or self.model.dropout > 0
        from grokadd.models.user_model import varies_with_seed  # torch is slow to load

        sample, fresh = trial_sequences(self.task), training.from_run is None
        return varies_with_seed(self.user.model, self.task, sample, fresh)

    @property
    def code(self) -> tuple[tuple[str, str], ...]:
        """The hashes of the user's parts."""
        return tuple((part, record["hash"]) for part, record in self.user.records.items())

    @property
    def but_for_seed(self) -> object:
        """Equal for the seeds of one experiment."""
        return self.data, self.model, self.optimizer, replace(self.training, seed=0), self.code

    @property
    def weights_seed(self) -> int:
        return derive_seed(self.training.seed, "weights")

    def problems(self, split: str) -> Grouped:
        """Training problems are those of the chosen cells.

        Validation and test cover all cells, less what an ancestor trained on.
        """
        task, data = self.task, self.data
        if split == "train":
            return split_problems(task, split, data.split_seed, data.cells, data.train_fraction)
        if self.ancestors:
            return self._held_out[split]
        return split_problems(task, split, data.split_seed, task.groups)

    @cached_property
    def _held_out(self) -> dict[str, Grouped]:
        return held_out(self.ancestors, self.task, self.data)

    @cached_property
    def training_set(self) -> TrainingSet:
        record, task = self.user.records.get("task"), self.user.task
        own_task = None if task is None else record["hash"] if record else ""
        return training_set("this run", self.values, own_task, task)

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
        optimizer, lr, recipe = self.optimizer.optimizer, self.optimizer.lr, self.recipe
        if optimizer == recipe["optimizer"]:
            return None
        if optimizer == OWN_OPTIMIZER:
            return f"your own optimiser is given a learning rate of {lr:g}; lr sets another"
        if self.user.has_foreign_model:
            return (
                f"your own model trains with {optimizer} at a learning rate of {lr:g}, not with "
                f"the recipe's {recipe['optimizer']} at {recipe['lr']:g}; --optimizer and --lr "
                "set others"
            )
        if lr != recipe["other_optimizer_lr"]:
            return None
        return f"{optimizer} trains at a learning rate of {lr:g}; --lr sets another"

    def stamp(self) -> dict[str, Any]:
        """What checkpoints and results keep of the plan, to show if `config.json` was edited."""
        return stamp(self.values)

    def to_config(self) -> dict[str, Any]:
        config = {"kind": KIND, **asdict(self.settings), "recipe_values": self.recipe}
        return config | self.user.to_config()


Runs = dict[Path, RunPlan]  # by folder


def _training_size(data: TaskSettings, task: Task) -> int:
    sizes = (task.training_size(cell, data.split_seed) for cell in data.cells)
    return sum(kept_size(size, data.train_fraction) for size in sizes)


def _epoch(size: int, batch: int) -> int:
    return max(1, round(size / batch))


def _with_recipe(request: Request, recipe: Recipe, user: UserCode) -> dict[str, Any]:
    """The request, over the defaults that follow from it, over the recipe."""
    check_names(recipe, {*FLAGS, *PAPER, "padded"})
    if missing := [name for name in PAPER if name not in recipe]:
        raise InputError(f"the recipe's {missing[0]!r} is missing; add it")
    values = {name: value for name, value in recipe.items() if not (user.task and name in TASK)}
    if user.has_foreign_model:
        values.pop("positions", None)
        values["optimizer"] = "adamw"  # Muon needs to be told which weights are its own
    if request.get("answer") == "steps":
        values["tokens"] = "digit"
    if request.get("modulus") is not None:
        values.setdefault("pair_fraction", PAIR_FRACTION)
    values |= {name: value for name, value in request.items() if value is not None}
    if user.optimizer is not None:
        values["optimizer"] = OWN_OPTIMIZER
    like = "adamw" if values["optimizer"] == OWN_OPTIMIZER else values["optimizer"]
    if values.get("positions") == "coupled":
        values = {"tokens": "digit", "answer": "reversed"} | values | {"padded": False}
    if request.get("lr") is None and like != recipe["optimizer"]:
        values["lr"] = recipe["other_optimizer_lr"]
    return values


def _data(values: dict[str, Any], user: UserCode) -> tuple[TaskSettings, Task]:
    data = take(TaskSettings, values)
    task = task_for(data, user.task)
    if task.drawn and data.train_fraction < 1:
        raise InputError("this task draws fresh problems at every step; give train_fraction 1")
    cells = data.cells if "cells" in values else task.groups
    cells = (cells,) if isinstance(cells, str) else cells
    if not isinstance(cells, tuple) or not cells:
        raise InputError(f"cells is {cells!r}; list some of {', '.join(task.groups)}")
    for cell in cells:
        check_choice("a cell", cell, task.groups)
    return replace(data, cells=tuple(cell for cell in task.groups if cell in cells)), task


def _lengths(values: dict[str, Any], size: int, task: Task) -> dict[str, int]:
    """The batch, the steps and the steps between evaluations, for `size` training problems."""
    if values["batch"] is None and task.drawn:
        raise InputError("this task draws its problems, so it has no full batch; give a batch")
    batch = size if values["batch"] is None else values["batch"]
    check_integer("batch", batch, 1, MAX_FULL_BATCH)
    for name in ("epochs", "longest_interval"):
        check_integer(name, values[name], 0, MAX_STEPS)
    epoch = _epoch(size, batch)
    steps = values["epochs"] * epoch if values["steps"] is None else values["steps"]
    check_integer("steps", steps, 1, MAX_STEPS)
    every = epoch if values["early_stop"] else -(-steps // _EVALUATIONS)
    every = max(min(every, values["longest_interval"]), -(-steps // MAX_EVALUATIONS))
    return {"batch": batch, "steps": steps, "eval_every": values.get("eval_every", every)}


def _check_together(plan: RunPlan) -> None:
    """What no part can check alone."""
    training, task = plan.training, plan.task
    if training.freeze_embedding and plan.optimizer.embedding_rate is not None:
        raise InputError("freeze_embedding leaves embedding_rate nothing to do; drop one")
    if training.cell_weights is not None and len(training.cell_weights) != len(task.groups):
        raise InputError(
            f"the recipe weighs {len(training.cell_weights)} cells, and the task has "
            f"{len(task.groups)}; choose another recipe"
        )
    # Only the engine for one layer on `a b =` takes a batch of any size in little memory.
    if training.batch > MAX_BATCH and (
        plan.user.task or plan.user.model or not plan.model.has_one_query
    ):
        raise InputError(
            f"batch is {training.batch:,}; give at most {MAX_BATCH:,}, or train the modular "
            "recipe's own model, with one layer and no dropout"
        )
    if plan.model.position_code == "coupled":
        data = plan.data
        spelling = data.tokens, data.answer, data.operation in ("add", "sub"), training.answer_only
        if plan.user.task or spelling != ("digit", "reversed", True, True):
            raise InputError(
                "coupled positions need sums or differences in digit tokens, a reversed answer, "
                "and a recipe whose loss is on the answer; give those, or other positions"
            )
    if training.curriculum != "none" and not task.curriculum_groups:
        raise InputError("this task has no cells to start a curriculum on; give curriculum none")
    if training.curriculum != "none" and not plan.first_cells:
        first = ", ".join(task.curriculum_groups)
        raise InputError(f"a curriculum starts on {first}; add one to cells")


def resolve(
    request: Request,
    recipe: Recipe | None = None,
    user: UserCode = BUILT_IN,
    recipes: Mapping[str, Recipe] = RECIPES,
) -> RunPlan:
    """Check a request, and fill in what it leaves open.

    Arguments:
        request: The settings that were asked for.
        recipe: The values to fill it from; by default those of the recipe that it names.
        user: A user's task and model, in place of those that the settings describe.
        recipes: What the names of recipes mean.
    """
    check_names(request, FLAGS)
    check_choice("recipe", name := request.get("recipe", Settings.recipe), recipes)
    recipe = recipes[name] if recipe is None else recipe
    values = _with_recipe(request, recipe, user)
    data, task = _data(values, user)
    if task.groups != CELLS:
        recipe, values = recipe | WITHOUT_CELLS, values | WITHOUT_CELLS
    values |= _lengths(values, _training_size(data, task), task)
    values |= {"vocabulary": task.vocabulary, "max_length": task.max_length}
    plan = RunPlan(
        data=data,
        model=take(ModelConfig, values),
        optimizer=take(OptimizerSettings, values),
        training=take(TrainingSettings, values),
        task=task,
        recipe=recipe,
        user=user,
    )
    _check_together(plan)
    return plan


def refuse_idle(request: Request, plan: RunPlan) -> None:
    """Refuse settings that were given to a new run, and that it would ignore."""
    usual, curriculum = asdict(Settings()) | plan.recipe, plan.training.curriculum
    changed = {name for name, value in request.items() if value not in (None, usual[name])}
    if plan.user.has_foreign_model:
        for name in (*SIZES, "dropout", "embedding_scale", "positions", "locality"):
            if name in changed:
                raise InputError(
                    f"{name} is {request[name]!r}, but your own model decides that; drop it"
                )
    if "warmup" in changed and plan.user.schedule is not None:
        raise InputError(f"warmup is {request['warmup']}, but your schedule decides that; drop it")
    if "locality" in changed and plan.model.position_code != "coupled":
        raise InputError("locality counts columns; give coupled positions, or drop it")
    if curriculum == "none" and "phase_share" in changed:
        share = request["phase_share"]
        raise InputError(f"phase_share is {share!r}; give a curriculum, or drop it")
    if curriculum == "free" and "freeze_embedding" in changed:
        raise InputError("freeze_embedding leaves nothing free; give curriculum frozen, or drop it")


def read_run_config(folder: Path) -> dict[str, Any]:
    return upgrade.run_config(read_config(folder / CONFIG, KIND))


def plan_from_config(
    config: dict[str, Any], changes: Request | None = None, user: UserCode = BUILT_IN
) -> RunPlan:
    """A stored plan. It keeps its stored recipe, whatever that recipe's name means today."""
    user.require(config)
    request, changes = upgrade.run_config(config), changes or {}
    recipe = request.pop("recipe_values", None)
    request = {name: value for name, value in request.items() if name not in CONFIG_KEYS.values()}
    changed = {name for name, value in changes.items() if value != request.get(name)}
    if "recipe" in changed:
        raise InputError("recipe differs from the config's, which fixes its values; drop one")
    # Some stored values were only consequences of the ones that change.
    newly_own = user.optimizer is not None and request.get("optimizer") != OWN_OPTIMIZER
    stale: set[str] = {"lr"} if "optimizer" in changed or newly_own else set()
    if recipe and recipe.get("batch") is None and changed & _TRAINING_SET:
        stale |= {"batch"} if resolve(request, recipe, user).trains_on_all_at_once else set()
    if "task" in user.records and CONFIG_KEYS["task"] not in config:
        stale |= {*TASK, "cells"}
    elif "modulus" in changed:
        stale |= {*SPELLING, "cells"}
    elif "digits" in changed:
        stale |= {"modulus", "pair_fraction", "cells"}
    kept = {name: value for name, value in request.items() if name not in stale}
    return resolve(kept | changes, recipe, user)


def names_a_path(embedding: str) -> bool:
    return embedding not in PATTERNS and not embedding.startswith("hf:")


def inherited(request: Request, earlier: RunPlan | None, user: UserCode) -> Request:
    """The defaults that come with `from_run`. A run that has begun no longer needs that folder."""
    if (source := request.get("from_run")) is None:
        return {}
    if earlier is not None and earlier.training.from_run == source:
        theirs = earlier.values
    elif ((folder := Path(source).expanduser()) / RESULT).is_file():
        theirs = read_run_config(folder)
    else:
        raise InputError(f"from is {source!r}, which holds no finished run; give one")
    names = [
        "recipe",
        *SIZES,
        "embedding_scale",
        "positions",
        "split_seed",
        *(() if user.task else TASK),
    ]
    return {name: theirs[name] for name in names if name in theirs}


def with_plain_paths(request: Request) -> Request:
    for name, flag in (("from_run", "from"), ("embedding", "embedding")):
        if (source := request.get(name)) is not None:
            as_path(flag, source)
            text = Path(source).as_posix()  # which drops a "./" that tells a file from a pattern
            if name == "embedding" and text in PATTERNS and source != text:
                text = f"./{text}"
            request = request | {name: text}
    return request


def _refuse_other_code(folder: Path, user: UserCode) -> None:
    if stored := stored_config(folder, KIND):
        if changes := user.changes(stored):
            raise InputError(
                f"{folder} holds a run with other code ({'; '.join(changes.values())}); undo the "
                "change or give another --out"
            )
        user.require(stored, STEP_PARTS if (folder / RESULT).exists() else CONFIG_KEYS)


def plan_for(
    folder: Path, request: Request, config: Path | None, user: UserCode = BUILT_IN
) -> RunPlan:
    """The plan to follow in `folder`: a new one, or the stored one if the settings agree."""
    request = with_plain_paths(request)
    _refuse_other_code(folder, user)

    def asked(earlier: RunPlan | None) -> RunPlan:
        if config:
            user.require(repeated := read_config(config, KIND), STEP_PARTS)
            plan = plan_from_config(repeated, request, user)
        else:
            kept = {earlier.training.recipe: earlier.recipe} if earlier else {}
            plan = resolve(inherited(request, earlier, user) | request, None, user, RECIPES | kept)
        if earlier is None:
            refuse_idle(request, plan)
        else:  # another recipe differs in most of its values, and its name says it all
            refuse_changes(folder, earlier.values, {"recipe": plan.training.recipe})
        return plan

    read = partial(plan_from_config, user=user)
    return reconcile(folder, KIND, read, asked)


def checked_plan(folder: Path, plan: RunPlan) -> RunPlan:
    """`plan`, unless `folder` holds a run with other settings."""
    _refuse_other_code(folder, plan.user)
    read = partial(plan_from_config, user=plan.user)
    return reconcile(folder, KIND, read, lambda earlier: plan)
