"""A run's number embeddings for `helix`, even if its task or model is not at hand."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from grokadd.config.plan import KIND
from grokadd.config.user_code import CONFIG_KEYS
from grokadd.storage.checkpoints import load_tensors
from grokadd.storage.files import EMBEDDINGS
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, RESULT, read_config
from smoothrate._runkit.storage import read_json


def has_own_code(folder: Path) -> bool:
    return not read_config(folder / CONFIG, KIND).keys().isdisjoint(CONFIG_KEYS.values())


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
