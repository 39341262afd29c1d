"""The model that a plan asks for, with fresh weights or with those of an earlier run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from grokadd.config.plan import KIND, RunPlan, names_a_path
from grokadd.config.settings import PATTERNS
from grokadd.config.user_code import CONFIG_KEYS
from grokadd.models.model import Model
from grokadd.models.transformer import build_model
from grokadd.models.user_model import check_answers, from_factory, own_module
from grokadd.storage.checkpoints import Tensors, checksum, has_checkpoint, load_tensors
from grokadd.storage.files import MODEL
from grokadd.storage.origin import check_ancestors, read_origin, with_ancestors, write_origin
from grokadd.storage.planted import planted_embedding, read_source
from grokadd.tasks.contract import check_problems
from grokadd.tasks.splits import trial_sequences
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, RESULT, read_config
from smoothrate._runkit.seeds import derive_seed


def new_model(plan: RunPlan) -> Model:
    """Initialised from the plan's seed, leaving the caller's random state as it was."""
    model: Model
    if plan.user.model is None:
        model = build_model(plan.model_config, plan.weights_seed)
    else:
        sample = trial_sequences(plan.task)
        model = from_factory(plan.user.model, plan.task, sample, plan.weights_seed)
    model.precise_loss = plan.recipe.precise_loss
    return model


def _check_same_layers(plan: RunPlan, source: Path) -> None:
    """These differences change what the weights mean, and not their shapes."""
    config = read_config(source / CONFIG, KIND)
    if plan.user.model is not None or CONFIG_KEYS["model"] in config:
        return
    pairs = {
        "heads": (config.get("heads", 4), plan.settings.heads),
        "architecture": (
            config.get("recipe_values", {}).get("architecture"),
            plan.recipe.architecture,
        ),
    }
    for name, (there, here) in pairs.items():
        if there != here:
            raise InputError(
                f"{source} has {name} {there!r}, and this run {here!r}; give its heads and a "
                "recipe with its layers"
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
    if plan.user.model is None and not plan.has_given_start:
        return
    model = new_model(plan)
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


def begin(folder: Path, plan: RunPlan, model: Model) -> RunPlan:
    """Give a new model its starting weights, and note in the folder where they came from."""
    if plan.has_given_start:
        starting_weights(plan, model)
        plan = replace(with_ancestors(plan), start=start_digest(plan))
        check_ancestors(plan)
    write_origin(folder, plan, model.number_embeddings(plan.task.number_tokens))
    return plan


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
