"""What a run started from. Its folder keeps this, so that its sources may move or change."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from grokadd.config.lineage import TrainingSet, training_set
from grokadd.config.plan import KIND, RunPlan, names_a_path
from grokadd.config.user_code import CONFIG_KEYS
from grokadd.storage.checkpoints import load_tensors, save_tensors
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, read_config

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
        return read_config(folder / CONFIG, KIND)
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
    found = list(_ancestors(asdict(plan.settings), plan))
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
