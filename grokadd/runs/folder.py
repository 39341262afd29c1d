"""The files of a run folder: write them, check them against each other, and restore them.

Tensors are in safetensors files, with a format number and a checksum. Nothing is unpickled.
"""

import hashlib
import json
import logging
import os
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from grokadd import upgrade
from grokadd.grokking.progress import FourierMeasures
from grokadd.models.scoring import Scores
from grokadd.runs.plan import KIND, RunPlan
from grokadd.runs.user_code import CONFIG_KEYS, OPENED_WITH
from grokadd.tasks.task import Count
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, RESULT, check_stamp, read_config
from smoothrate._runkit.storage import FORMAT, DamagedFile, check_format, read_json, write_atomic


class SplitScores(TypedDict):
    accuracy: float  # the cells' accuracies, weighted by their sizes
    cells: dict[str, Count]
    loss: NotRequired[float]  # with a modulus; and on validation, under a recipe that stops early


class Evaluation(FourierMeasures):
    step: int
    epoch: float
    phase: int
    loss: float  # the mean over the steps since the evaluation before
    helix_r2: float
    weight_norm: NotRequired[float]  # of all parameters together
    train: SplitScores
    validation: SplitScores
    test: SplitScores
    unmirrored: NotRequired[SplitScores]  # those of `test` whose mirror was not trained, if any
    beyond: NotRequired[dict[str, Count]]  # with `test_digits`, by length


class RunResult(TypedDict):
    recipe: str
    status: str  # "finished", "stopped early" or "diverged"
    steps: int
    parameters: int
    test: Scores | None  # None if the run diverged
    helix: dict[str, Any] | None  # the fields of `HelixFit`
    produced_by: NotRequired[dict[str, Any]]  # a stamp of the settings
    start: NotRequired[str | None]  # a digest of the source weights and embedding
    versions: dict[str, str]
    platform: str
    device: str
    precision: str  # "float32" or "bfloat16"; both, joined by "+", if it changed on resuming
    ranks: int
    threads: int
    wall_seconds: float


_log = logging.getLogger(__name__)
_CHECKPOINTS = "checkpoints"
_LAST = 2
_EVALUATIONS, _PAGE = "evaluations", 10  # a folder, and the evaluations in each of its files
_AS_PAIRS = ".(real, imaginary)"  # safetensors has no type for complex128

Tensors = dict[str, Tensor]


@dataclass
class Progress:
    """All that a run has done, beside its weights. Batches and dropout follow from `step`."""

    step: int = 0
    ending: str | None = None  # "finished", "stopped early" or "diverged"
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)  # block sums since the last evaluation
    history: list[Evaluation] = field(default_factory=list)
    produced_by: dict[str, Any] | None = None  # a stamp of the settings
    precisions: list[str] = field(default_factory=list)  # in which steps were taken
    # For the early stop: the step and the validation loss at the end of each recent epoch.
    epoch_losses: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    weights: Tensors
    optimizer: Tensors
    embeddings: Tensors  # by the step of each evaluation


def checksum(tensors: Tensors, notes: str = "") -> str:
    digest = hashlib.sha256(notes.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def save_tensors(path: Path, tensors: Tensors, notes: str = "") -> None:
    # Copies, since safetensors refuses tied weights.
    tensors = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    for name in [name for name, value in tensors.items() if value.dtype == torch.complex128]:
        tensors[name + _AS_PAIRS] = torch.view_as_real(tensors.pop(name))
    header = {"format": str(FORMAT), "notes": notes, "sha256": checksum(tensors, notes)}
    write_atomic(path, save(tensors, header))


def load_tensors(path: Path) -> tuple[Tensors, str]:
    try:
        with safe_open(path, "pt") as file:
            header, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (SafetensorError, OSError) as error:
        raise DamagedFile(f"{path} cannot be read ({error}); restore it") from None
    version, notes = header.get("format", ""), header.get("notes", "")
    check_format(path, int(version) if version.isdecimal() else None)
    if header.get("sha256") != checksum(tensors, notes):
        raise DamagedFile(f"{path} does not match its checksum; restore it")
    for name in [name for name in tensors if name.endswith(_AS_PAIRS)]:
        tensors[name.removesuffix(_AS_PAIRS)] = torch.view_as_complex(tensors.pop(name))
    return tensors, notes


def _checkpoint_paths(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted((folder / _CHECKPOINTS).glob("step-*.safetensors"), reverse=True)


def has_checkpoint(folder: Path) -> bool:
    return bool(_checkpoint_paths(folder))


def _page_paths(folder: Path, page: int) -> list[Path]:
    """Two copies, as there are two checkpoints, so that no one damaged file loses a run."""
    return [folder / _EVALUATIONS / f"{page:04d}{copy}.safetensors" for copy in "ab"]


def _save_pages(folder: Path, history: list[Evaluation], embeddings: Tensors, since: int) -> int:
    """Write each full page of evaluations that is not there yet. Returns the number of pages."""
    for page in range(pages := len(history) // _PAGE):
        rows = history[page * _PAGE : (page + 1) * _PAGE]
        # A run that fell back on an earlier checkpoint fills its last pages for a second time.
        just_filled = rows[-1]["step"] > since
        for path in _page_paths(folder, page):
            if just_filled or not path.exists():
                path.parent.mkdir(exist_ok=True)
                steps = (str(row["step"]) for row in rows)
                save_tensors(path, {step: embeddings[step] for step in steps}, json.dumps(rows))
    return pages


def _load_page(folder: Path, page: int) -> tuple[Tensors, str]:
    first, second = _page_paths(folder, page)
    try:
        return load_tensors(first)
    except DamagedFile:
        return load_tensors(second)


def save_checkpoint(folder: Path, checkpoint: Checkpoint, since: int = 0) -> None:
    """It holds the latest evaluations only, and counts the pages that hold the earlier ones.

    `since` is the step of the checkpoint that this one follows on.
    """
    history = checkpoint.progress.history
    pages = _save_pages(folder, history, checkpoint.embeddings, since)
    rows = history[pages * _PAGE :]
    latest = {str(row["step"]): checkpoint.embeddings[str(row["step"])] for row in rows}
    parts = {"weights": checkpoint.weights, "optimizer": checkpoint.optimizer, "embeddings": latest}
    tensors = {f"{part}:{name}": value for part in parts for name, value in parts[part].items()}
    notes = vars(checkpoint.progress) | {"history": rows, "pages": pages}
    path = folder / _CHECKPOINTS / f"step-{checkpoint.progress.step:09d}.safetensors"
    path.parent.mkdir(exist_ok=True)
    save_tensors(path, tensors, json.dumps(notes))
    # A later file can only be a damaged one, and must not count among those kept.
    for old in [other for other in _checkpoint_paths(folder) if other <= path][_LAST:]:
        old.unlink()


def _load_checkpoint(folder: Path, path: Path) -> Checkpoint:
    tensors, notes = load_tensors(path)
    progress, earlier = json.loads(notes), []
    parts: dict[str, Tensors] = {"weights": {}, "optimizer": {}, "embeddings": {}}
    for page in range(progress.pop("pages", 0)):
        embeddings, rows = _load_page(folder, page)
        parts["embeddings"] |= embeddings
        earlier += json.loads(rows)
    for key, tensor in tensors.items():
        part, _, name = key.partition(":")
        parts[part][name] = tensor
    return Checkpoint(Progress(**progress | {"history": earlier + progress["history"]}), **parts)


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    paths = _checkpoint_paths(folder)
    for path in paths:
        try:
            return _load_checkpoint(folder, path)
        except DamagedFile:
            fallback = "no earlier one is left" if path == paths[-1] else "using the one before"
            _log.warning("checkpoint %s is damaged; %s", path, fallback)
    return None


MODEL = "model.safetensors"
EMBEDDINGS = "embeddings.safetensors"
METRICS = "metrics.jsonl"
WRONG = "wrong.csv"
PATCHING = "patching.json"

_RESULT_KEYS = ("recipe", "status", "steps", "test", "helix", "device", "wall_seconds")


def _lines(history: list[Evaluation]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in history).encode()


def write_history(folder: Path, history: list[Evaluation]) -> None:
    write_atomic(folder / METRICS, _lines(history))


def extend_history(folder: Path, history: list[Evaluation]) -> None:
    """Append the last row if the file ends with the one before it, and else write them all."""
    if (before := _lines(history[-2:-1])) and (folder / METRICS).exists():
        with (folder / METRICS).open("rb+") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - len(before)))
            if file.read() == before:
                file.write(_lines(history[-1:]))
                return
    write_history(folder, history)


def read_history(folder: Path, embeddings: Tensors) -> list[Evaluation]:
    """Each evaluation stored its `embeddings` too, which shows whether lines are missing."""
    path = folder / METRICS
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        whole = [row["step"] for row in rows] == sorted(map(int, embeddings)) and all(
            row.keys() >= Evaluation.__required_keys__ for row in rows
        )
    except (OSError, ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise DamagedFile(
            f"{path} is missing or damaged; run the same command again, which restores it if "
            "the last checkpoint is whole"
        )
    return rows


def read_result(folder: Path, plan: RunPlan) -> RunResult:
    """Refuses a result that other settings than the plan's produced."""
    content = read_json(folder / RESULT)
    if missing := [key for key in _RESULT_KEYS if key not in content]:
        raise DamagedFile(f"{folder / RESULT} lacks {missing[0]!r}; delete it, and run again")
    check_stamp(folder, upgrade.result_stamp(content), plan.stamp())
    return cast(RunResult, upgrade.result(content, plan.training.precision))


def read_checkpoint(folder: Path, plan: RunPlan) -> Checkpoint | None:
    """The newest whole checkpoint. Refuses one that other settings than the plan's produced."""
    if checkpoint := latest_checkpoint(folder):
        progress = checkpoint.progress
        check_stamp(folder, upgrade.stamp(progress.produced_by), plan.stamp())
        progress.epoch_losses = upgrade.epoch_losses(progress, plan.check_every)
    return checkpoint


def _final_checkpoint(folder: Path, result: RunResult) -> Checkpoint | None:
    checkpoint = latest_checkpoint(folder)
    return checkpoint if checkpoint and checkpoint.progress.step == result["steps"] else None


def read_final(folder: Path, name: str, result: RunResult, *, restore: bool = False) -> Tensors:
    """`MODEL` or `EMBEDDINGS`. The last checkpoint stands in for a damaged file."""
    path = folder / name
    try:
        return load_tensors(path)[0]
    except DamagedFile:
        if (checkpoint := _final_checkpoint(folder, result)) is None:
            raise
    tensors = checkpoint.weights if name == MODEL else checkpoint.embeddings
    if restore:
        save_tensors(path, tensors)
    action = "restored from" if restore else "using"
    _log.warning("%s is damaged; %s the last checkpoint", path, action)
    return tensors


def restore_damaged(folder: Path, plan: RunPlan) -> None:
    """Rewrite a finished run's damaged files from its last checkpoint, or raise `DamagedFile`."""
    result = read_result(folder, plan)
    read_final(folder, MODEL, result, restore=True)
    embeddings = read_final(folder, EMBEDDINGS, result, restore=True)
    try:
        read_history(folder, embeddings)
    except DamagedFile:
        if (checkpoint := _final_checkpoint(folder, result)) is None:
            raise DamagedFile(
                f"{folder / METRICS} is damaged, and no final checkpoint is left; restore it, or "
                f"delete {folder / RESULT} to train again"
            ) from None
        write_history(folder, checkpoint.progress.history)
        _log.warning("%s is damaged; restored from the last checkpoint", folder / METRICS)


_KEPT = "kept"


def _kept_path(folder: Path, step: int) -> Path:
    return folder / _KEPT / f"step-{step:09d}.safetensors"


def keep_weights(folder: Path, step: int, weights: Tensors) -> None:
    (folder / _KEPT).mkdir(exist_ok=True)
    save_tensors(_kept_path(folder, step), weights)


def kept_steps(folder: Path) -> list[int]:
    numbers = (path.stem[len("step-") :] for path in (folder / _KEPT).glob("step-*.safetensors"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def read_kept(folder: Path, step: object) -> Tensors:
    steps = kept_steps(folder)
    if not steps:
        raise InputError(f"{folder} kept no steps; train with --keep-every, in another --out")
    if isinstance(step, bool) or not isinstance(step, Integral) or int(step) not in steps:
        shown = steps if len(steps) <= 8 else [*steps[:3], "…", *steps[-2:]]
        raise InputError(f"step {step!r} was not kept; choose from {', '.join(map(str, shown))}")
    return load_tensors(_kept_path(folder, int(step)))[0]


def has_own_code(folder: Path) -> bool:
    return (
        not read_config(folder / CONFIG, KIND).keys().isdisjoint(map(CONFIG_KEYS.get, OPENED_WITH))
    )


def last_snapshot(folder: Path) -> NDArray[np.float32]:
    """The number embeddings at a finished run's last evaluation."""
    if read_json(folder / RESULT).get("status") == "diverged":
        raise InputError(f"the run in {folder} diverged; give another")
    snapshots = load_tensors(folder / EMBEDDINGS)[0]
    return snapshots[max(snapshots, key=int)].numpy()


def final_embeddings(folder: Path) -> tuple[NDArray[np.float32], list[float]]:
    """The embeddings at the last evaluation, and the periods of the helix in the result."""
    if not (folder / RESULT).exists():
        raise InputError(f"{folder} has its own task or model and has not ended; finish it first")
    if not (helix := read_json(folder / RESULT).get("helix")):
        raise InputError(
            f"{folder} has no number embeddings that a helix was fitted to; give another run"
        )
    return last_snapshot(folder), helix["periods"]
