"""What training asks of a stack's pass, and which of the two takes it.

The kernels are compiled on the user's machine, so they are tried against plain torch before use.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grokadd.models.config import ModelConfig
from grokadd.models.engines import precision_of
from grokadd.models.model import FlatLayout, Model
from grokadd.models.stacked.plain import PlainStack
from grokadd.models.transformer import Transformer

if TYPE_CHECKING:
    from grokadd.models.stacked.fused import FusedStack

_log = logging.getLogger(__name__)
_OLDEST_CARD = (8, 0)  # Ampere, the first with products in TF32 and bfloat16
_TRIED, _TRIAL_SEED = 16, 2**40
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25}  # its rounding gives 0.07 at 16 layers

Words = NDArray[np.integer]  # of 32 bits, without a sign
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


def _scramble(x: Words) -> Words:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * np.uint32(0x846CA68B)


def hashed_masks(config: ModelConfig, seed: int, batch: int, length: int) -> Iterator[Tensor]:
    """What the kernels' dropout keeps, at each site of a pass, in the shape of its activations."""

    def mix(x: Words) -> Words:
        return (y := _scramble(x)) ^ (y >> 16)

    def spread(x: NDArray[np.int64]) -> Words:
        return x.astype(np.uint32) * np.uint32(0x9E3779B9)

    seeds, places = seed + np.arange(batch)[:, None], np.arange(length)
    sequences = mix(seeds.astype(np.uint32)) + (seeds >> 32).astype(np.uint32)
    attended = 256 * np.arange(config.heads)[:, None, None] + places
    sites = [attended, *map(np.arange, (config.width, config.ffn_width, config.width))]
    for site, columns in enumerate(sites * config.layers):
        keys = mix(sequences + spread(256 * site + places))[:, None, :, None]
        yield torch.from_numpy(_scramble(keys + spread(columns)) >= int(config.dropout * 2**32))


def _error_of(fused: "FusedStack", model: Model, shape: Shape, training: bool) -> float:
    """The largest relative one beside plain torch, on a few random sequences. It builds kernels."""
    (models, _, length), config, device = shape, fused.config, model.device
    layout, random = FlatLayout(model), torch.Generator()
    weights = torch.randn(models, layout.size, generator=random).to(device) / config.width**0.5
    for name, view in layout.views(weights).items():
        view += "norm" in name and name.endswith("weight")
    tokens = torch.randint(config.vocabulary, (models, _TRIED, 2, length), generator=random)
    tokens = tokens.int().to(device)
    plain = PlainStack(config, layout, (models, _TRIED, length), "float32", device)
    fused.draw_masks(*fused.send_seeds([[_TRIAL_SEED] * models]))
    hashed = hashed_masks(config, _TRIAL_SEED, _TRIED, length)
    for mask, kept in zip(plain.masks, hashed, strict=False):
        mask.copy_(kept.flatten())
    if training:
        with torch.enable_grad():
            gradients = (each.differentiate(weights, tokens)[1] for each in (fused, plain))
            found, expected = (list(layout.views(each).values()) for each in gradients)
    else:
        found = [fused.logits(weights, tokens[:, :, 0])]
        expected = [plain.logits(layout.views(weights), tokens[:, :, 0])]
    errors = torch.stack([(a - b).norm() for a, b in zip(found, expected, strict=True)])
    sizes = torch.stack([each.norm() for each in expected])
    # A deep post-norm stack leaves some gradients at the level of the others' rounding.
    return (errors / sizes.clamp(min=0.01 * sizes.max())).max().item()


def fused_pass(model: Transformer, shape: Shape, training: bool) -> "FusedStack | None":
    """The kernels, if they take this model, build here and are right. Scoring is in float32."""
    if not has_kernels(model.device) or model.precise_loss:
        return None
    config = model.config if training else replace(model.config, dropout=0.0)
    precision = precision_of(model) if training else "float32"
    try:
        from grokadd.models.stacked.fused import FusedStack, fits

        if not fits(config, shape[2]):
            return None
        fused = FusedStack(config, FlatLayout(model), shape[0], precision, model.device)
        if (error := _error_of(fused, model, shape, training)) < _TOLERANCE[precision]:
            return fused
        reason = f"differ from it by {error:.1%}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's compiler, the C compiler and the driver have their own
        first_line = str(failure).partition("\n")[0]
        reason = f"did not build ({type(failure).__name__}: {first_line})"
    _log.warning("note: using plain torch, since the GPU kernels %s", reason)
    return None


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
