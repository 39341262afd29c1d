"""A stack's pass in plain torch, for any size and any device.

The mathematics is that of `transformer.py`. Every weight has a leading dimension of models, so a
linear layer is one batched product. Dropout's masks are an input: all of a model's are drawn before
the step, in one operation, from that model's seed. So they do not depend on its neighbours, and a
CUDA graph holds no generator.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from grokadd.models.config import ModelConfig
from grokadd.models.engines import UNSCORED, products_in
from grokadd.models.model import FlatLayout
from grokadd.models.positions import sinusoidal_positions


class _Masked(torch.autograd.Function):
    """x · kept · scale in one kernel each way: that which torch has for dropout's gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, kept: Tensor, scale: float) -> Tensor:
        context.mask = kept, scale
        return torch.ops.aten.native_dropout_backward(x, kept, scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.native_dropout_backward(gradient, *context.mask), None, None


class PlainStack:
    """Takes tokens of one `shape` only: (models, batch, length)."""

    def __init__(
        self,
        config: ModelConfig,
        layout: FlatLayout,
        shape: tuple[int, int, int],
        precision: str,
        device: torch.device,
        precise_loss: bool = False,
    ) -> None:
        self.config, (models, self.batch, self.length) = config, shape
        self._layout, self._precision = layout, precision
        self._loss_type = torch.float64 if precise_loss else torch.float32
        self._sinusoids = sinusoidal_positions(self.length, config.width).to(device)
        self._tables = config.vocabulary * torch.arange(models, device=device)[:, None, None]
        self._causal = torch.full((self.length, self.length), -torch.inf, device=device).triu(1)
        sites = [config.heads * self.length, config.width, config.ffn_width, config.width]
        sizes = [self.batch * self.length * size for size in sites if config.dropout]
        kept = torch.ones(models, sum(sizes) * config.layers, dtype=torch.bool, device=device)
        # For each site, in the order of a pass; and the same memory for each model.
        self.masks = kept.split(sizes * config.layers, dim=1) if sizes else ()
        self._kept, self._generator = kept.unbind(), torch.Generator(device)

    def send_seeds(self, seeds: list[list[int]]) -> Iterable[Sequence[int]]:
        return seeds

    def draw_masks(self, seeds: Sequence[int]) -> None:
        if self.masks:
            for kept, seed in zip(self._kept, seeds, strict=True):
                self._generator.manual_seed(seed)
                kept.bernoulli_(1 - self.config.dropout, generator=self._generator)

    def differentiate(self, weights: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        weights, (inputs, targets) = weights.detach().requires_grad_(), tokens.unbind(2)
        with products_in(self._precision, weights.device):
            logits = self.logits(self._layout.views(weights), inputs).flatten(0, 1)
        losses = functional.cross_entropy(
            logits.to(self._loss_type),
            targets.long().flatten(),
            ignore_index=UNSCORED,
            reduction="none",
        )
        sums = losses.view(len(weights), -1).sum(dim=1)
        return sums.detach(), torch.autograd.grad(sums.sum(), weights)[0]

    def logits(self, weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
        """Training logits, (models, batch · length, vocabulary).

        `weights` have a `Transformer`'s names, and a leading dimension of models. For a single
        model, torch has kernels that take a bias or a gain in the same launch.
        """
        config, masks, alone = self.config, iter(self.masks), len(tokens) == 1

        def linear(x: Tensor, name: str) -> Tensor:
            matrix, bias = weights[name + ".weight"], weights[name + ".bias"]
            if alone:
                return functional.linear(x, matrix.squeeze(0), bias.squeeze(0))
            return torch.baddbmm(bias[:, None], x, matrix.mT)

        def norm(x: Tensor, name: str) -> Tensor:
            gain, shift = weights[name + ".weight"], weights[name + ".bias"]
            if alone:
                return functional.layer_norm(x, (config.width,), gain.squeeze(0), shift.squeeze(0))
            normal = functional.layer_norm(x, (config.width,))
            return torch.addcmul(shift[:, None], normal, gain[:, None])

        x = self._embed(weights, tokens)
        for index in range(config.layers):
            layer = f"layers.{index}."
            qkv = linear(norm(x, layer + "norm1") if config.prenorm else x, layer + "qkv")
            x = x + self._drop(linear(self._attend(qkv, masks), layer + "out"), masks)
            x = x if config.prenorm else norm(x, layer + "norm1")
            hidden = linear(norm(x, layer + "norm2") if config.prenorm else x, layer + "up")
            hidden = self._drop(functional.gelu(hidden), masks)
            x = x + self._drop(linear(hidden, layer + "down"), masks)
            x = x if config.prenorm else norm(x, layer + "norm2")
        return linear(norm(x, "norm") if config.prenorm else x, "head")

    def _embed(self, weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
        tables = weights["embedding.weight"] * self.config.embedding_factor
        x = functional.embedding(tokens + self._tables, tables.flatten(0, 1))
        learned = self.config.prenorm
        positions = weights["positions"][:, None, : self.length] if learned else self._sinusoids
        return (x + positions).flatten(1, 2)

    def _drop(self, x: Tensor, masks: Iterator[Tensor]) -> Tensor:
        if not self.masks:
            return x
        kept = next(masks)
        return _Masked.apply(x.view_as(kept), kept, 1 / (1 - self.config.dropout)).view_as(x)

    def _attend(self, qkv: Tensor, masks: Iterator[Tensor]) -> Tensor:
        models, heads, length = len(qkv), self.config.heads, self.length
        parts = qkv.view(models * self.batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        if self.masks:  # a fused kernel would draw masks of its own
            q, k, v = parts.flatten(1, 2)
            scores = torch.baddbmm(self._causal, q, k.mT, alpha=q.shape[-1] ** -0.5)
            mixed = (self._drop(scores.softmax(dim=-1), masks) @ v).unflatten(0, (-1, heads))
        else:
            q, k, v = parts
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(1, 2).reshape(models, -1, self.config.width)
