"""How a run starts: its model, the weights that it is given, and the runs that it descends from.

Its folder keeps all that, so that its sources may move or change.
"""

import json
from collections.abc import Iterator, Mapping
from contextvars import copy_context
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grokadd.geometry.planted import from_matrix, with_pattern
from grokadd.models.model import Model
from grokadd.models.transformer import RUNS_MODEL, build_model
from grokadd.models.user_model import check_answers, from_factory, own_module
from grokadd.runs.folder import (
    MODEL,
    Checkpoint,
    Evaluation,
    Progress,
    Tensors,
    checksum,
    has_checkpoint,
    last_snapshot,
    load_tensors,
    read_checkpoint,
    save_checkpoint,
    save_tensors,
)
from grokadd.runs.plan import RunPlan, names_a_path, read_run_config
from grokadd.runs.user_code import CONFIG_KEYS
from grokadd.tasks.contract import check_problems
from grokadd.tasks.lineage import TrainingSet, training_set
from grokadd.tasks.splits import trial_sequences
from grokadd.training.own_parts import measure
from grokadd.training.settings import OWN_OPTIMIZER, PATTERNS
from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, RESULT
from smoothrate._runkit.seeds import derive_seed
from smoothrate._runkit.storage import write_json

ORIGIN = "origin.safetensors"


@dataclass(frozen=True)
class Origin:
    start: str | None  # a digest of the source weights and embedding
    trained: TrainingSet
    ancestors: tuple[TrainingSet, ...]
    embeddings: Tensor | None  # of the number tokens, at step 0


def write_origin(folder: Path, plan: RunPlan, embeddings: Tensor | None) -> None:
    sets = [{f.name: getattr(each, f.name) for f in fields(each)} for each in plan.lineage]
    tensors = {} if embeddings is None else {"embeddings": embeddings}
    save_tensors(folder / ORIGIN, tensors, json.dumps({"start": plan.start, "trained": sets}))


def read_origin(folder: Path) -> Origin | None:
    """None for a folder that has no such record."""
    if not (folder / ORIGIN).exists():
        return None
    tensors, notes = load_tensors(folder / ORIGIN)
    record = json.loads(notes)
    own, *ancestors = (TrainingSet(**each) for each in record["trained"])
    return Origin(record["start"], own, tuple(ancestors), tensors.get("embeddings"))


def _run_config(folder: Path) -> dict[str, Any] | None:
    try:
        return read_run_config(folder)
    except InputError:
        return None


def _parents(config: Mapping[str, Any]) -> Iterator[Path]:
    """The runs that these settings start from. A file in a run's folder counts as that run."""
    if source := config.get("from_run"):
        yield Path(source).expanduser()
    if (source := config.get("embedding")) and names_a_path(source):
        path = Path(source).expanduser()
        if path.is_dir() or not (path.exists() or path.suffix[1:].isalpha()):
            yield path
        else:  # kept steps lie one level down
            yield from [folder for folder in path.resolve().parents[:2] if _run_config(folder)][:1]


def _ancestors(
    config: Mapping[str, Any], plan: RunPlan, followed: tuple[Path, ...] = ()
) -> Iterator[TrainingSet]:
    for folder in _parents(config):
        if origin := read_origin(folder):
            yield from (replace(origin.trained, run=folder.as_posix()), *origin.ancestors)
        elif folder in followed or (stored := _run_config(folder)) is None:
            yield TrainingSet(folder.as_posix(), None)
        else:
            own_task = stored.get(CONFIG_KEYS["task"], {}).get("hash")
            task = plan.user.task if own_task == plan.training_set.own_task else None
            yield training_set(folder.as_posix(), stored, own_task, task)
            yield from _ancestors(stored, plan, (*followed, folder))


def with_ancestors(plan: RunPlan) -> RunPlan:
    """The plan with the ancestors that its sources have now."""
    found = list(_ancestors(plan.values, plan))
    return replace(plan, ancestors=tuple(a for i, a in enumerate(found) if a not in found[:i]))


def with_origin(folder: Path, plan: RunPlan) -> RunPlan:
    """The plan of a run that has begun, with what it started from."""
    if not plan.has_given_start:
        return plan
    if origin := read_origin(folder):
        return replace(plan, start=origin.start, ancestors=origin.ancestors)
    return with_ancestors(plan)


def list_own_task(folder: Path, plan: RunPlan) -> None:
    """Give a folder that lacks it the list of its own task's problems, for runs that follow it."""
    if plan.user.task is not None and not (folder / ORIGIN).exists():
        plan = with_origin(folder, plan)
        if plan.knows_its_training:
            write_origin(folder, plan, None)


def check_ancestors(plan: RunPlan) -> None:
    """Refuse a new run unless it has problems to score that no ancestor can have trained on."""
    own = plan.training_set
    for each in plan.ancestors:
        if each.chosen is None:
            raise InputError(
                f"the source of this run started from {each.run}, which is gone, so its training "
                "problems are unknown; put it back, or start from another run"
            )
        same_split = (each.own_task, each.settings.split_seed) == (
            own.own_task,
            own.settings.split_seed,
        )
        if not (each.is_known or same_split):
            raise InputError(
                f"{each.run} has no list of what its own task trained on; give that task and its "
                "split_seed, or, unless the task is drawn, run its command again to make the list"
            )
    plan.problems("test")


def new_model(plan: RunPlan) -> Model:
    """Initialised from the plan's seed, leaving the caller's random state as it was."""
    model: Model
    if plan.user.model is None:
        model = build_model(plan.model, plan.weights_seed)
    else:
        sample = trial_sequences(plan.task)
        context = copy_context()
        context.run(RUNS_MODEL.set, plan.model)
        model = context.run(from_factory, plan.user.model, plan.task, sample, plan.weights_seed)
    if plan.training.init_scale != 1:
        for weight in (each for each in model.parameters() if each.ndim > 1):
            weight.detach().mul_(plan.training.init_scale)
    model.precise_loss = plan.training.precise_loss
    model.training_precision = plan.training.precision
    return model


def _check_same_layers(plan: RunPlan, source: Path) -> None:
    """These differences change what the weights mean, and not their shapes."""
    config = read_run_config(source)
    if plan.user.model is not None or CONFIG_KEYS["model"] in config:
        return
    theirs = config.get("recipe_values", {}) | config
    for name in ("heads", "architecture", "embedding_scale", "positions"):
        if theirs.get(name) != plan.values[name]:
            raise InputError(
                f"{source} has {name} {theirs.get(name)!r}, and this run {plan.values[name]!r}; "
                "give its heads, positions and embedding_scale, and a recipe with its layers"
            )


def _inherited_weights(plan: RunPlan, model: Model) -> Tensors:
    """The final weights of `from_run`. Positions that it lacks keep those of `model`."""
    source = Path(str(plan.settings.from_run)).expanduser()
    _check_same_layers(plan, source)
    weights, own = load_tensors(source / MODEL)[0], model.state_dict()
    trained = dict(own_module(model).named_parameters())
    if not all(value.isfinite().all() for name, value in weights.items() if name in trained):
        raise InputError(f"the run in {source} diverged; start from another")
    if plan.user.model is None and "positions" in weights:
        theirs, ours = weights["positions"], own["positions"].cpu().clone()
        if theirs.shape[1:] == ours.shape[1:]:
            ours[: len(theirs)] = theirs[: len(ours)]
            weights["positions"] = ours
    for name in sorted(weights.keys() | own.keys()):
        there, here = (tuple(side[name].shape) if name in side else None for side in (weights, own))
        if there != here:
            raise InputError(
                f"{name} is {there or 'missing'} in {source}, and {here or 'missing'} in this "
                "run; give the same sizes, and a task with the same tokens"
            )
    return weights


def read_source(source: str, count: int) -> Floats:
    """The first `count` rows of an `--embedding` that is no pattern."""
    path = Path(source).expanduser()
    if source.startswith("hf:"):
        from grokadd.geometry.hub import spelled_embeddings

        return spelled_embeddings(source.removeprefix("hf:"), count)
    if (path / RESULT).is_file():
        return last_snapshot(path)[:count].astype(float)
    if not path.is_file():
        raise InputError(
            f"embedding is {source!r}; give {', '.join(PATTERNS)}, a finished run, a matrix file "
            "or hf:MODEL"
        )
    from grokadd.geometry.matrix_file import read_matrix

    return np.asarray(read_matrix(path, None, count), float)[:count]


def planted_embedding(choice: str, random: Floats, seed: int) -> Floats:
    """What `--embedding` puts in the place of `random`, the model's own (numbers, width)."""
    rng = np.random.default_rng(seed)
    if choice in PATTERNS:
        return with_pattern(choice, random, rng)
    return from_matrix(choice, read_source(choice, len(random)), random, rng)


def starting_weights(plan: RunPlan, model: Model) -> Tensors:
    """Give a new model what `from_run` and `embedding` ask for, and return its weights."""
    settings = plan.settings
    if settings.from_run is not None:
        model.load_state_dict(_inherited_weights(plan, model))
    if settings.embedding is not None:
        tokens, table = list(plan.task.number_tokens), model.embedding.weight.detach()
        random, seed = model.number_embeddings(tokens), derive_seed(settings.seed, "embedding")
        planted = planted_embedding(settings.embedding, random.double().numpy(), seed)
        table[tokens] = table.new_tensor(planted)
    return {name: value.cpu() for name, value in model.state_dict().items()}


def _check_users_model(plan: RunPlan, model: Model) -> None:
    another = new_model(plan)
    if any(p.requires_grad for p in set(model.parameters()) & set(another.parameters())):
        raise InputError(
            "model(task) gives the same weights at each call, so one run would go on from "
            "another; build the module inside it"
        )
    check_answers(model, plan.task, trial_sequences(plan.task), reopened=another)
    settings = plan.settings
    if settings.optimizer == "muon" and all(g.role != "matrix" for g in model.parameter_groups()):
        raise InputError(
            "optimizer is 'muon', but the model gives it no matrices; use adamw, or subclass "
            "grokadd.Model and write parameter_groups"
        )
    if settings.curriculum == "frozen" and not hasattr(model, "embedding"):
        raise InputError("the model has no nn.Embedding to freeze; give curriculum free")
    wanted = settings.embedding or settings.freeze_embedding or settings.embedding_rate
    if wanted and not hasattr(model, "embedding"):
        raise InputError("the model has no nn.Embedding; drop the embedding's settings")


def check_start(plan: RunPlan) -> None:
    """Refuse a user's task, a user's model or starting weights that training would fail on."""
    if plan.user.task is not None:
        check_problems(plan.task, plan.settings.split_seed)
    if plan.optimizer.optimizer == OWN_OPTIMIZER and plan.user.optimizer is None:
        raise InputError("optimizer is 'own'; give muon, adamw or, in Python, your optimiser")
    if not (plan.user.model or plan.user.metrics or plan.has_given_start):
        return
    model = new_model(plan)
    if taken := plan.user.metrics.keys() & {*Evaluation.__annotations__, "accuracy"}:
        raise InputError(f"the history has its own {taken.pop()!r}; give your metric another name")
    measure(plan.user.metrics, model)
    if plan.user.model is not None:
        _check_users_model(plan, model)
    if plan.has_given_start:
        starting_weights(plan, model)
        check_ancestors(with_ancestors(plan))


def _sources(plan: RunPlan) -> list[str]:
    """What `from_run` and `embedding` name, unless that is a pattern."""
    settings = plan.settings
    embedding = None if settings.embedding in PATTERNS else settings.embedding
    return [source for source in (settings.from_run, embedding) if source is not None]


def start_digest(plan: RunPlan) -> str | None:
    """Of the source weights and embedding, as they are now. None if the plan has no source."""
    settings, tensors = plan.settings, {}
    if settings.from_run is not None:
        tensors = load_tensors(Path(settings.from_run).expanduser() / MODEL)[0]
    if settings.embedding is not None and settings.embedding not in PATTERNS:
        matrix = read_source(settings.embedding, len(plan.task.number_tokens))
        tensors["--embedding"] = torch.tensor(matrix).contiguous()
    return checksum(tensors)[:16] if tensors else None


def open_run(folder: Path, plan: RunPlan) -> tuple[RunPlan, Checkpoint | None]:
    """The plan with its origin, and the checkpoint to go on from. The caller holds the lock.

    A new run notes where it comes from. Weights that it is given become a checkpoint at step 0, so
    that whoever trains it needs this folder alone.
    """
    if not (folder / CONFIG).exists():
        write_json(folder / CONFIG, plan.to_config())
    if checkpoint := read_checkpoint(folder, plan):
        return with_origin(folder, plan), checkpoint
    model = new_model(plan)
    if plan.has_given_start:
        weights = starting_weights(plan, model)
        checkpoint = Checkpoint(Progress(produced_by=plan.stamp()), weights, {}, {})
        plan = replace(with_ancestors(plan), start=start_digest(plan))
        check_ancestors(plan)
    write_origin(folder, plan, model.number_embeddings(plan.task.number_tokens))
    if checkpoint:
        save_checkpoint(folder, checkpoint)
    return plan, checkpoint


def _written_since(plan: RunPlan, folder: Path) -> bool:
    """Whether a source is newer than the run in `folder`, which kept no digest of it."""
    paths = [Path(source).expanduser() for source in _sources(plan) if names_a_path(source)]
    files = [path / MODEL if path.is_dir() else path for path in paths]
    began = (folder / CONFIG).stat().st_mtime
    return any(file.exists() and file.stat().st_mtime > began for file in files)


def check_seeds(runs: Mapping[Path, RunPlan]) -> None:
    """Refuse to count these runs as seeds of one experiment, unless the seed is all that differs.

    They have the same settings but for `seed`, and may be finished, under way or yet to begin.
    """
    plan = next(iter(runs.values()))
    begun = [folder for folder in runs if (folder / RESULT).exists() or has_checkpoint(folder)]
    if len(runs) > 1 and not plan.depends_on_seed:
        raise InputError(
            "every seed would give the same run, with the same first weights, full batches and no "
            "dropout; train one, or give a smaller batch"
        )
    if not _sources(plan):
        return
    starts = {folder: origin.start if (origin := read_origin(folder)) else None for folder in begun}
    digests = {digest for digest in starts.values() if digest}
    replaced = False
    if len(begun) < len(runs):
        digests.add(str(start_digest(plan)))
        replaced = any(_written_since(plan, folder) for folder in begun if not starts[folder])
    if len(digests) > 1 or replaced:
        raise InputError(
            f"{' or '.join(_sources(plan))} has changed since a run in {begun[0].parent} started "
            "from it, so the seeds would not be alike; restore it, or give another --out"
        )
