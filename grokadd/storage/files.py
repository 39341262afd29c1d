"""The files of a run folder: write them, check them against each other, and restore them."""

import json
import logging
from pathlib import Path
from typing import cast

from grokadd.config.plan import RunPlan
from grokadd.storage.checkpoints import (
    Checkpoint,
    Tensors,
    latest_checkpoint,
    load_tensors,
    save_tensors,
)
from grokadd.storage.records import Evaluation, RunResult
from smoothrate._runkit.folder import RESULT, check_stamp
from smoothrate._runkit.storage import DamagedFile, read_json, write_atomic

MODEL = "model.safetensors"
EMBEDDINGS = "embeddings.safetensors"
METRICS = "metrics.jsonl"
WRONG = "wrong.csv"
PATCHING = "patching.json"

_log = logging.getLogger(__name__)
_RESULT_KEYS = ("recipe", "status", "steps", "test", "helix", "device", "wall_seconds")


def write_history(folder: Path, history: list[Evaluation]) -> None:
    lines = (json.dumps(row, allow_nan=False) + "\n" for row in history)
    write_atomic(folder / METRICS, "".join(lines))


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
    # An early result has no stamp, but it does name its recipe and its steps.
    known = {"recipe": content["recipe"]}
    if content["status"] == "finished":
        known["steps"] = content["steps"]
    check_stamp(folder, content.get("produced_by", known), plan.stamp())
    return cast(RunResult, content)


def read_checkpoint(folder: Path, plan: RunPlan) -> Checkpoint | None:
    """The newest whole checkpoint. Refuses one that other settings than the plan's produced."""
    if checkpoint := latest_checkpoint(folder):
        check_stamp(folder, checkpoint.progress.produced_by, plan.stamp())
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
