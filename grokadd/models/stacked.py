"""Several transformers of one shape as one computation, for a GPU.

The mathematics is that of `transformer.py`. Every weight has a leading dimension of models, so a
linear layer is one batched product. Dropout is the fused engine's hash of a seed, which is a
tensor here: no generator is reseeded, and a model's masks do not depend on its neighbours.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from grokadd.models.config import ModelConfig
from grokadd.models.positions import sinusoidal_positions

_SIGN_BIT = -(2**31)


def _fold(key: Tensor, bits: int) -> Tensor:
    return key ^ ((key >> bits) & (2 ** (32 - bits) - 1))  # the mask undoes the shift's sign


def _mix(key: Tensor) -> Tensor:
    """The fused engine's hash. It is in int32, since torch has no arithmetic on uint32."""
    key = _fold(key, 16) * 0x7FEB352D
    key = _fold(key, 15) * (0x846CA68B - 2**32)
    return _fold(key, 16)


class StackedTransformer:
    """Holds no weights, and takes batches of one shape only."""

    def __init__(self, config: ModelConfig, batch: int, length: int, device: torch.device) -> None:
        self.config, self.batch, self.length = config, batch, length
        self._sinusoids = sinusoidal_positions(length, config.width).to(device)
        sequence = torch.arange(batch, dtype=torch.int32, device=device)[:, None]
        position = torch.arange(length, dtype=torch.int32, device=device)
        self._run_keys = _mix(position // 32).repeat(batch)
        self._row_keys = _mix(sequence * 32 + position % 32).flatten()
        self._later = position[:, None] < position

    def logits(self, weights: dict[str, Tensor], tokens: Tensor, seeds: Tensor) -> Tensor:
        """Training logits, (models, batch · length, vocabulary).

        Arguments:
            weights: By a `Transformer`'s names, each with a leading dimension of models.
            tokens: (models, batch, length).
            seeds: Each model's dropout seed, in int32.
        """
        config, mixed_seeds = self.config, _mix(seeds)[:, None]

        def linear(x: Tensor, name: str) -> Tensor:
            return torch.baddbmm(weights[name + ".bias"][:, None], x, weights[name + ".weight"].mT)

        def norm(x: Tensor, name: str) -> Tensor:
            gain, shift = weights[name + ".weight"][:, None], weights[name + ".bias"][:, None]
            return torch.addcmul(shift, functional.layer_norm(x, (config.width,)), gain)

        def drop(x: Tensor, site: int) -> Tensor:
            return self._drop(x, mixed_seeds + site) if config.dropout else x

        x = self._embed(weights, tokens)
        for index in range(config.layers):
            layer, site = f"layers.{index}.", 4 * index
            qkv = linear(norm(x, layer + "norm1") if config.prenorm else x, layer + "qkv")
            x = x + drop(linear(self._attend(qkv, mixed_seeds + site + 1), layer + "out"), site + 2)
            x = x if config.prenorm else norm(x, layer + "norm1")
            hidden = linear(norm(x, layer + "norm2") if config.prenorm else x, layer + "up")
            x = x + drop(linear(drop(functional.gelu(hidden), site + 3), layer + "down"), site + 4)
            x = x if config.prenorm else norm(x, layer + "norm2")
        return linear(norm(x, "norm") if config.prenorm else x, "head")

    def _embed(self, weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
        tables = weights["embedding.weight"] * self.config.embedding_factor
        starts = torch.arange(len(tables), device=tokens.device) * self.config.vocabulary
        x = functional.embedding(tokens + starts[:, None, None], tables.flatten(0, 1))
        learned = self.config.prenorm
        positions = weights["positions"][:, None, : self.length] if learned else self._sinusoids
        return (x + positions).flatten(1, 2)

    def _drop(self, x: Tensor, site_seeds: Tensor) -> Tensor:
        """`x` is (models, batch · length, columns)."""
        keys = _mix((_mix(site_seeds) + self._run_keys) ^ self._row_keys)
        columns = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)
        threshold = int(np.float32(self.config.dropout) * 2**32) + _SIGN_BIT
        kept = (_mix(keys[..., None] + columns) ^ _SIGN_BIT) >= threshold  # compared as unsigned
        return x * kept / (1 - self.config.dropout)

    def _attend(self, qkv: Tensor, site_seeds: Tensor) -> Tensor:
        models, heads, length = len(qkv), self.config.heads, self.length
        q, k, v = qkv.view(models * self.batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        if self.config.dropout:
            scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(self._later, -torch.inf)
            # The hash numbers a query's weights by key, and then by head.
            pattern = scores.softmax(dim=-1).permute(0, 2, 3, 1).reshape(models, -1, length * heads)
            pattern = self._drop(pattern, site_seeds).view(-1, length, length, heads)
            mixed = pattern.permute(0, 3, 1, 2) @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(1, 2).reshape(models, -1, self.config.width)
