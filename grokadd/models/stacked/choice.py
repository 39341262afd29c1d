"""What training asks of a stack's pass, and which of the two takes it."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import torch
from torch import Tensor

from grokadd.models.engines import precision_of
from grokadd.models.model import FlatLayout, Model
from grokadd.models.stacked.plain import PlainStack
from grokadd.models.transformer import Transformer

if TYPE_CHECKING:
    from grokadd.models.stacked.fused import FusedStack

_log = logging.getLogger(__name__)
_OLDEST_CARD = (8, 0)  # Ampere, the first with products in TF32 and bfloat16

Shape = tuple[int, int, int]  # models, batch, length


class StackedPass(Protocol):
    """It holds no weights. They are given as (models, parameters), in a `FlatLayout`."""

    def send_seeds(self, seeds: list[list[int]]) -> Iterable[Any]:
        """For each of some steps a seed for each model, as `draw_masks` takes them."""

    def draw_masks(self, seeds: Any) -> None:
        """Set dropout for the passes that follow. It is no part of a captured graph."""

    def differentiate(self, weights: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each model's summed loss, and its gradient.

        `tokens` are inputs and targets: (models, batch, 2, length).
        """


def can_stack(model: Model) -> TypeGuard[Transformer]:
    """A stack never calls `forward`, and has the layers with norms only."""
    return isinstance(model, Transformer) and model.is_stock and model.config.is_stackable


def has_kernels(device: torch.device) -> bool:
    if device.type != "cuda" or find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= _OLDEST_CARD


def fused_pass(model: Transformer, shape: Shape, training: bool) -> "FusedStack | None":
    """The kernels, if they take this model and build here. Scoring is in float32."""
    if not has_kernels(model.device) or model.precise_loss:
        return None
    (models, batch, length), layout = shape, FlatLayout(model)
    config = model.config if training else replace(model.config, dropout=0.0)
    precision = precision_of(model) if training else "float32"
    try:
        from grokadd.models.stacked.fused import FusedStack, fits

        if not fits(config, length):
            return None
        fused = FusedStack(config, layout, models, precision, model.device)
        weights = torch.zeros(models, layout.size, device=model.device)
        tokens = torch.zeros(models, batch, 2, length, dtype=torch.int32, device=model.device)
        if training:
            fused.differentiate(weights, tokens)
        else:
            fused.logits(weights, tokens[:, :, 0])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler, the C compiler and the driver have their own
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        _log.warning("note: using plain torch, since the GPU kernels did not build (%s)", reason)
        return None
    return fused


def training_pass(model: Transformer, shape: Shape) -> StackedPass:
    """The fastest pass for a stack of models like this one."""
    return fused_pass(model, shape, training=True) or PlainStack(
        model.config,
        FlatLayout(model),
        shape,
        precision_of(model),
        model.device,
        model.precise_loss,
    )
