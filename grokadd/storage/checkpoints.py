"""Tensors on disk: safetensors files with a format number and a checksum. Nothing is unpickled."""

import hashlib
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from grokadd.storage.records import Evaluation
from smoothrate._runkit.storage import FORMAT, DamagedFile, check_format, write_atomic

_log = logging.getLogger(__name__)
_FOLDER = "checkpoints"
_KEPT = 2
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
    produced_by: dict[str, Any] | None = None  # a stamp of the settings; early folders lack it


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


def _paths(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted((folder / _FOLDER).glob("step-*.safetensors"), reverse=True)


def has_checkpoint(folder: Path) -> bool:
    return bool(_paths(folder))


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    tensors = {
        f"{part}:{name}": tensor
        for part in ("weights", "optimizer", "embeddings")
        for name, tensor in getattr(checkpoint, part).items()
    }
    path = folder / _FOLDER / f"step-{checkpoint.progress.step:09d}.safetensors"
    path.parent.mkdir(exist_ok=True)
    save_tensors(path, tensors, json.dumps(vars(checkpoint.progress)))
    # A later file can only be a damaged one, and must not count among those kept.
    for old in [other for other in _paths(folder) if other <= path][_KEPT:]:
        old.unlink()


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    paths = _paths(folder)
    for path in paths:
        try:
            tensors, notes = load_tensors(path)
        except DamagedFile:
            fallback = "no earlier one is left" if path == paths[-1] else "using the one before"
            _log.warning("checkpoint %s is damaged; %s", path, fallback)
            continue
        parts: dict[str, Tensors] = {"weights": {}, "optimizer": {}, "embeddings": {}}
        for key, tensor in tensors.items():
            part, _, name = key.partition(":")
            parts[part][name] = tensor
        return Checkpoint(Progress(**json.loads(notes)), **parts)
    return None
