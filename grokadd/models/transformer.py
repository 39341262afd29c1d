"""The causal transformer, in plain torch.

This module defines the mathematics. It runs on a GPU, under hooks and in analysis; on a CPU,
training and scoring go through `fused`, which is tested against it.

- "paper": `torch.nn.TransformerEncoderLayer` (post-norm, GELU, four dropout sites) with torch's
  initialisation, drawn afresh for each layer, and sinusoidal positions.
- "prenorm": pre-norm, learned positions, and residual branches that start at zero.

In both the embedding starts random, unscaled and untied: nothing tells the model a token's digits.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from grokadd.tasks.names import HEADS
from grokadd.tasks.tokens import EQUALS, MAX_LENGTH, PAD, VOCABULARY
from smoothrate._runkit.seeds import seeded


def sinusoidal_positions(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def scored_positions(tokens: Tensor, answer_only: bool) -> Tensor:
    """(batch, length − 1): true where the next token counts in the loss."""
    scored = tokens[:, 1:] != PAD
    return scored & ((tokens[:, :-1] == EQUALS).cumsum(1) > 0) if answer_only else scored


class Layer(nn.Module):
    def __init__(self, width: int, dropout: float, prenorm: bool) -> None:
        super().__init__()
        self.dropout, self.prenorm = dropout, prenorm
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        nn.init.xavier_uniform_(self.qkv.weight)
        at_zero = [self.out.weight, self.down.weight, self.down.bias] if prenorm else []
        for parameter in [self.qkv.bias, self.out.bias, *at_zero]:
            nn.init.zeros_(parameter)

    def _drop(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.dropout, self.training)

    def _attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        rate = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        return self._drop(self.out(mixed.transpose(1, 2).flatten(2)))

    def _feed(self, x: Tensor) -> Tensor:
        return self._drop(self.down(self._drop(functional.gelu(self.up(x)))))

    def forward(self, x: Tensor) -> Tensor:
        if self.prenorm:
            x = x + self._attend(self.norm1(x))
            return x + self._feed(self.norm2(x))
        x = self.norm1(x + self._attend(x))
        return self.norm2(x + self._feed(x))


class Transformer(nn.Module):
    """Maps tokens (batch, length) to next-token logits (batch, length, 105)."""

    positions: Tensor

    def __init__(self, width: int, layers: int, architecture: str, dropout: float = 0.0) -> None:
        super().__init__()
        self.width, self.dropout, self.prenorm = width, dropout, architecture == "prenorm"
        self.embedding = nn.Embedding(VOCABULARY, width)
        if self.prenorm:
            nn.init.normal_(self.embedding.weight, std=0.5)
            self.positions = nn.Parameter(0.5 * torch.randn(MAX_LENGTH, width))
        else:
            self.register_buffer("positions", sinusoidal_positions(MAX_LENGTH, width))
        self.layers = nn.ModuleList(Layer(width, dropout, self.prenorm) for _ in range(layers))
        self.norm = nn.LayerNorm(width) if self.prenorm else nn.Identity()
        self.head = nn.Linear(width, VOCABULARY)

    def residual_streams(self, tokens: Tensor) -> list[Tensor]:
        """The stream (batch, length, width) after each layer."""
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        return [x := layer(x) for layer in self.layers]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.residual_streams(tokens)[-1]))

    def summed_loss(self, tokens: Tensor, answer_only: bool) -> Tensor:
        """Cross-entropy summed over the scored positions, in shapes that no data can change."""
        targets = torch.where(scored_positions(tokens, answer_only), tokens[:, 1:], PAD)
        logits = self(tokens[:, :-1]).flatten(0, 1)
        return functional.cross_entropy(
            logits, targets.flatten(), ignore_index=PAD, reduction="sum"
        )


def build_model(
    width: int, layers: int, architecture: str, dropout: float = 0.0, seed: int = 0
) -> Transformer:
    """A model initialised from `seed`, leaving the caller's random state as it was."""
    with seeded(seed):
        return Transformer(width, layers, architecture, dropout)
