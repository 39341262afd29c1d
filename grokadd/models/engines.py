"""The two ways to run a model: fused kernels on a CPU, and plain torch on any device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grokadd.models.transformer import Transformer
from grokadd.tasks.problems import Ids, Task, Tokens, span_mask
from smoothrate._runkit.threads import limit_threads, training_team

_SCORING_BATCH = 4096


class Engine(Protocol):
    model: Transformer

    def batches(self, task: Task, ids: Ids) -> Any:
        """Token batches for a (steps, batch) block of problems, where the engine computes."""

    def summed_loss(self, tokens: Any, answer_only: bool, seed: int, offset: int = 0) -> Tensor:
        """The training loss of one batch, which starts at `offset` in the global batch."""

    def logits(self, tokens: Tokens, first: Ids, stop: Ids) -> NDArray[np.float32]:
        """Logits at positions first..stop − 1 of each sequence, stacked; without dropout."""

    def each(self, work: Callable[[Any], object], items: Iterable[Any]) -> list[object]:
        """Do independent pieces of work, in parallel if that helps."""


class TorchEngine:
    """All problems stay on the device, and no step reads anything back from it."""

    def __init__(self, model: Transformer) -> None:
        self.model, self.device = model, model.head.weight.device
        self._on_gpu = self.device.type == "cuda"
        self._mixed = self._on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        self._tables: dict[Task, Tensor] = {}

    def batches(self, task: Task, ids: Ids) -> Tensor:
        if task not in self._tables:
            self._tables[task] = torch.from_numpy(task.sequences()).to(self.device)
        return self._tables[task][torch.from_numpy(ids).to(self.device)].long()

    def summed_loss(self, tokens: Tensor, answer_only: bool, seed: int, offset: int = 0) -> Tensor:
        generator = torch.default_generator
        if self._on_gpu:
            generator = torch.cuda.default_generators[self.device.index]
        callers_state = generator.get_state()
        generator.manual_seed(seed + offset)
        try:
            with torch.autocast("cuda", torch.bfloat16, enabled=self._mixed):
                return self.model.train().summed_loss(tokens, answer_only)
        finally:
            generator.set_state(callers_state)

    @torch.no_grad()
    def logits(self, tokens: Tokens, first: Ids, stop: Ids) -> NDArray[np.float32]:
        length = int(stop.max())
        inputs = torch.from_numpy(tokens[:, :length]).to(self.device).long()
        wanted = torch.from_numpy(span_mask(first, stop, length)).to(self.device)
        pairs = zip(inputs.split(_SCORING_BATCH), wanted.split(_SCORING_BATCH), strict=True)
        return torch.cat([self.model.eval()(part)[mask] for part, mask in pairs]).cpu().numpy()

    def each(self, work: Callable[[Any], object], items: Iterable[Any]) -> list[object]:
        return [work(item) for item in items]


@contextmanager
def open_engine(model: Transformer, threads: int) -> Iterator[Engine]:
    """The fastest engine for the device that the model is on."""
    if model.head.weight.is_cpu:
        from grokadd.models.fused.engine import FusedEngine

        with training_team(threads) as team:
            yield FusedEngine(model, team)
    else:
        with limit_threads(threads):
            yield TorchEngine(model)
