"""A run, read back from its folder."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from grokadd.analysis.patching import intervene
from grokadd.analysis.scoring import decode
from grokadd.config.settings import KIND, Plan, plan_from_config
from grokadd.models.engines import TorchEngine
from grokadd.models.transformer import Transformer
from grokadd.storage.checkpoints import Tensors, latest_checkpoint, load_tensors
from grokadd.tasks.names import SIGNS, cell_size
from grokadd.tasks.problems import SPLITS, Ids, encode_prompts, in_cells, operands
from grokadd.tasks.questions import operand_pairs
from grokadd.tasks.tokens import NUMBER_TOKENS, PAD
from grokadd.training.trainer import model_for, splits_for, task_for
from smoothrate._runkit.checks import InputError, check_choice, check_integer
from smoothrate._runkit.folder import CONFIG, RESULT, as_path, read_config
from smoothrate._runkit.storage import DamagedFile, read_json

MODEL = "model.safetensors"
EMBEDDINGS = "embeddings.safetensors"
METRICS = "metrics.jsonl"
WRONG = "wrong.csv"
MAX_ACTIVATIONS = 2**30


@dataclass(frozen=True, eq=False)
class Run:
    """`history` holds the rows of `metrics.jsonl`; `result` is None until the run has ended."""

    folder: Path
    model: Transformer = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    result: dict[str, Any] | None = field(repr=False)
    _plan: Plan = field(repr=False)
    _embeddings: Tensors = field(repr=False)

    def answer(self, problems: Iterable[str]) -> list[int | None]:
        """The model's greedy answers; None where it gives no number."""
        pairs = operand_pairs(problems, self._plan.settings.operation)
        return decode(TorchEngine(self.model), task_for(self._plan), pairs)

    @torch.no_grad()
    def activations(self, problems: Iterable[str]) -> NDArray[np.float32]:
        """The residual stream after each layer, (layers, problems, tokens, width).

        The tokens are `BOS a + b =`. Places past the end of a shorter problem hold NaN.
        """
        pairs = operand_pairs(problems, self._plan.settings.operation)
        if not len(pairs):
            raise InputError("problems is empty; give at least one")
        prompts = encode_prompts(pairs, self._plan.settings.tokens)
        values = prompts.size * self.model.width * len(self.model.layers)
        check_integer("layers × problems × tokens × width", values, 1, MAX_ACTIVATIONS)
        tokens = torch.from_numpy(prompts).long().to(self.model.head.weight.device)
        streams = torch.stack(self.model.eval().residual_streams(tokens)).cpu().numpy()
        streams[:, prompts == PAD] = np.nan
        return streams

    def embeddings(self, step: int | None = None) -> NDArray[np.float32]:
        """The embeddings of 0..99, (100, width): at the end, or at the evaluation of `step`."""
        if step is None:
            return self.model.embedding.weight.detach()[:NUMBER_TOKENS].cpu().numpy().copy()
        if str(step) not in self._embeddings:
            raise InputError(f"step {step!r} was not evaluated; take a step from run.history")
        return self._embeddings[str(step)].numpy().copy()

    def problems(self, split: str) -> Ids:
        """The operands (k, 2) of "train", "validation" or "test"."""
        check_choice("split", split, SPLITS)
        return operands(splits_for(self._plan)[split])

    def _operand_streams(self) -> NDArray[np.float32]:
        """(layers, 100, width) at a first operand of 0..99, where nothing later has an effect."""
        sign = SIGNS[self._plan.settings.operation]
        return self.activations([f"{a}{sign}0" for a in range(NUMBER_TOKENS)])[:, :, 1]

    def _intervene(self, periods: list[float]) -> dict[str, Any]:
        """On test problems of the cells that the model was trained on."""
        ids = in_cells(splits_for(self._plan)["test"], self._plan.settings.cells)
        return intervene(self.model, task_for(self._plan), ids, periods)


def learning_curves(run: Run, cells: tuple[str, ...]) -> dict[str, list[float]]:
    """Steps, and accuracy on the trained `cells` together, each weighted by its size."""
    curves = {"step": [row["step"] for row in run.history]}
    for split in ("train", "test"):
        counts = [[row[split]["cells"][cell] for cell in cells] for row in run.history]
        rates = [[count["correct"] / count["total"] for count in row] for row in counts]
        curves[split] = [float(np.average(r, weights=[*map(cell_size, cells)])) for r in rates]
    return curves


def _read_history(path: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    except (OSError, ValueError):
        raise DamagedFile(f"{path} is missing or damaged; restore it") from None


def load_run(folder: str | PathLike[str]) -> Run:
    """Open a run folder. An unfinished run opens at its latest checkpoint."""
    path = as_path("folder", folder)
    plan = plan_from_config(read_config(path / CONFIG, KIND))
    if (path / RESULT).exists():
        result, history = read_json(path / RESULT), _read_history(path / METRICS)
        weights, embeddings = (load_tensors(path / name)[0] for name in (MODEL, EMBEDDINGS))
    elif checkpoint := latest_checkpoint(path):
        result, history = None, checkpoint.progress.history
        weights, embeddings = checkpoint.weights, checkpoint.embeddings
    else:
        raise InputError(f"{path} holds no weights yet; let its training run first")
    model = model_for(plan).eval()
    try:
        model.load_state_dict(weights)
    except RuntimeError:
        raise DamagedFile(f"the weights in {path} do not fit its {CONFIG}; restore it") from None
    return Run(path, model, history, result, plan, embeddings)
