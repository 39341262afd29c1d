"""The ways to run a model: compiled kernels on a CPU, and plain torch on any device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from grokadd.models.model import Model
from grokadd.models.transformer import Transformer
from grokadd.tasks.task import Sequences
from smoothrate._runkit.threads import limit_threads, training_team

_SCORING_BATCH = 4096
UNSCORED = -100


class Engine(Protocol):
    @property
    def model(self) -> Model: ...

    def batches(self, steps: Sequence[Sequences]) -> Sequence[Any]:
        """The sequences of the next few steps, all of one shape, as `summed_loss` takes them."""

    def summed_loss(self, batch: Any, seed: int, offset: int = 0) -> Tensor:
        """The training loss of one batch, which starts at `offset` in the global batch."""

    def training_logits(self, batch: Any, seed: int, offset: int = 0) -> tuple[Tensor, Tensor]:
        """For another loss: the scored positions' logits, ready for `backward`, and targets."""

    def logits(self, sequences: Sequences) -> NDArray[np.float32]:
        """Logits at the scored positions of each sequence, stacked; without dropout."""

    def each(self, work: Callable[[Any], object], items: Iterable[Any]) -> list[object]:
        """Do independent pieces of work, in parallel if that helps."""


def precision_of(model: Model) -> str:
    """Of the products in training, on the model's device. All else is in float32."""
    if model.training_precision != "auto":
        return model.training_precision
    gains = model.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if gains else "float32"


def products_in(precision: str, device: torch.device) -> torch.autocast:
    # A CUDA graph cannot be captured with the cache of rounded weights.
    mixed = precision == "bfloat16"
    return torch.autocast(device.type, torch.bfloat16, enabled=mixed, cache_enabled=False)


@contextmanager
def pinned_kernels(device: torch.device) -> Iterator[None]:
    """Keep a GPU from rounding float32 to TF32, and from choosing among attention kernels.

    The memory-efficient kernel is the only fused one that takes both of our precisions. Shapes that
    it cannot take get the plain formula.
    """
    with ExitStack() as held:
        if device.type == "cuda":
            cudnn: Any = torch.backends.cudnn
            for library in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
                held.callback(setattr, library, "fp32_precision", library.fp32_precision)
                library.fp32_precision = "ieee"
            held.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
        yield


class TorchEngine:
    """Calls the model's `forward`. No step reads anything back from the device."""

    def __init__(self, model: Model) -> None:
        self.model, self.device = model, model.device
        self._on_gpu = self.device.type == "cuda"
        self._precision = precision_of(model)

    def batches(self, steps: Sequence[Sequences]) -> Sequence[Tensor]:
        """Inputs and targets, (2, batch, length − 1) for each step, sent over in one transfer."""
        pairs = [
            (step.tokens[:, :-1], np.where(step.scored_mask(), step.tokens[:, 1:], UNSCORED))
            for step in steps
        ]
        return torch.from_numpy(np.array(pairs)).to(self.device).long().unbind()

    def _training_pass(self, inputs: Tensor, seed: int) -> Tensor:
        generator = torch.default_generator
        if self._on_gpu:
            generator = torch.cuda.default_generators[self.device.index]
        callers_state = generator.get_state()
        generator.manual_seed(seed)
        try:
            with products_in(self._precision, self.device):
                return self.model.train()(inputs)
        finally:
            generator.set_state(callers_state)

    def summed_loss(self, batch: Tensor, seed: int, offset: int = 0) -> Tensor:
        inputs, targets = batch
        logits = self._training_pass(inputs, seed + offset).flatten(0, 1)
        if self.model.precise_loss or self._precision == "bfloat16":
            logits = logits.double() if self.model.precise_loss else logits.float()
        return functional.cross_entropy(
            logits, targets.flatten(), ignore_index=UNSCORED, reduction="sum"
        )

    def training_logits(self, batch: Tensor, seed: int, offset: int = 0) -> tuple[Tensor, Tensor]:
        inputs, targets = batch
        scored = targets != UNSCORED
        return self._training_pass(inputs, seed + offset)[scored], targets[scored]

    @torch.no_grad()
    def device_logits(self, sequences: Sequences) -> Tensor:
        """`logits`, left on the model's device."""
        length = int(sequences.stop.max())
        inputs = torch.from_numpy(sequences.tokens[:, :length]).to(self.device).long()
        wanted = torch.from_numpy(sequences.scored_mask()[:, :length]).to(self.device)
        pairs = zip(inputs.split(_SCORING_BATCH), wanted.split(_SCORING_BATCH), strict=True)
        return torch.cat([self.model.eval()(part)[mask] for part, mask in pairs])

    def logits(self, sequences: Sequences) -> NDArray[np.float32]:
        return self.device_logits(sequences).cpu().numpy()

    def each(self, work: Callable[[Any], object], items: Iterable[Any]) -> list[object]:
        return [work(item) for item in items]


@contextmanager
def open_engine(model: Model, threads: int) -> Iterator[Engine]:
    """The fastest engine for this model, on the device that it is on."""
    compiled = model.device.type == "cpu" and precision_of(model) == "float32"
    if isinstance(model, Transformer) and model.is_stock and compiled:
        from grokadd.models.fused.engine import FusedEngine, can_fuse  # numba is slow to load
        from grokadd.models.one_query import OneQueryEngine

        if model.config.has_one_query:
            with training_team(threads) as team:
                yield OneQueryEngine(model, team, TorchEngine(model))
            return
        if not model.config.bare and can_fuse(model):
            with training_team(threads) as team:
                yield FusedEngine(model, team)
            return
    with limit_threads(threads):
        yield TorchEngine(model)
