"""The model that a plan asks for, with fresh weights or with those of an earlier run."""

import logging
from pathlib import Path

from grokadd.config.defaults import SIZES
from grokadd.config.plan import KIND, RunPlan, resolve
from grokadd.config.user_code import CONFIG_KEYS
from grokadd.models.model import Model
from grokadd.models.transformer import build_model
from grokadd.models.user_model import check_answers, from_factory
from grokadd.storage.checkpoints import Tensors, load_tensors
from grokadd.storage.files import MODEL
from grokadd.storage.planted import planted_embedding
from grokadd.tasks.contract import check_problems
from grokadd.tasks.splits import trial_sequences
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, read_config
from smoothrate._runkit.seeds import derive_seed

_log = logging.getLogger(__name__)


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
    usual = resolve({"recipe": settings.recipe}).settings
    if idle := [n for n in (*SIZES, "dropout") if getattr(settings, n) != getattr(usual, n)]:
        _log.warning("note: your own model is not affected by %s", ", ".join(idle))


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
