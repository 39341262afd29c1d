"""The causal transformer, in plain torch.

This module defines the mathematics. It runs on a GPU, under hooks and in analysis; on a CPU,
training and scoring go through `fused`, which is tested against it.

- "paper": `torch.nn.TransformerEncoderLayer` (post-norm, GELU, four dropout sites) with torch's
  initialisation, drawn afresh for each layer, and sinusoidal positions.
- "prenorm": pre-norm, learned positions, and residual branches that start at zero.

In both the embedding starts random, unscaled and untied: nothing tells the model a token's digits.
Activations pass through hook points, which have TransformerLens's names and shapes.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from grokadd.models.config import ModelConfig
from grokadd.models.hooks import AttentionPoints, FeedForwardPoints, HookPoint
from grokadd.models.model import Model, ParameterGroup
from smoothrate._runkit.seeds import seeded


def sinusoidal_positions(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width].contiguous()


class Layer(nn.Module):
    """Under post-norm, `hook_resid_mid` and `hook_resid_post` come after their norms."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        self.heads, self.dropout, self.prenorm = config.heads, config.dropout, config.prenorm
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, config.ffn_width)
        self.down = nn.Linear(config.ffn_width, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        nn.init.xavier_uniform_(self.qkv.weight)
        at_zero = [self.out.weight, self.down.weight, self.down.bias] if self.prenorm else []
        for parameter in [self.qkv.bias, self.out.bias, *at_zero]:
            nn.init.zeros_(parameter)

        self.hook_resid_pre = HookPoint()  # (batch, position, width), as are the other four
        self.attn = AttentionPoints()
        self.hook_attn_out = HookPoint()
        self.hook_resid_mid = HookPoint()
        self.mlp = FeedForwardPoints()
        self.hook_mlp_out = HookPoint()
        self.hook_resid_post = HookPoint()

    def _drop(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.dropout, self.training)

    def _mix_values(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All are (batch, head, position, head width)."""
        if not (self.attn.hook_attn_scores.hooked or self.attn.hook_pattern.hooked):
            dropout = self.dropout if self.training else 0.0
            return functional.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True)
        # The fast call above never forms the pattern, so a hook on it needs the formula.
        scores = q @ k.mT / q.shape[-1] ** 0.5
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = self.attn.hook_attn_scores(scores.masked_fill(later, -torch.inf))
        return self._drop(self.attn.hook_pattern(scores.softmax(dim=-1))) @ v

    def _attend(self, x: Tensor) -> Tensor:
        stacked = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        q = self.attn.hook_q(stacked[:, :, 0]).transpose(1, 2)
        k = self.attn.hook_k(stacked[:, :, 1]).transpose(1, 2)
        v = self.attn.hook_v(stacked[:, :, 2]).transpose(1, 2)
        z = self.attn.hook_z(self._mix_values(q, k, v).transpose(1, 2))
        return self.hook_attn_out(self._drop(self.out(z.flatten(2))))

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.mlp.hook_post(functional.gelu(self.mlp.hook_pre(self.up(x))))
        return self.hook_mlp_out(self._drop(self.down(self._drop(hidden))))

    def forward(self, x: Tensor) -> Tensor:
        x = self.hook_resid_pre(x)
        if self.prenorm:
            x = self.hook_resid_mid(x + self._attend(self.norm1(x)))
            return self.hook_resid_post(x + self._feed_forward(self.norm2(x)))
        x = self.hook_resid_mid(self.norm1(x + self._attend(x)))
        return self.hook_resid_post(self.norm2(x + self._feed_forward(x)))


class Transformer(Model):
    """Maps tokens (batch, length) to next-token logits (batch, length, vocabulary)."""

    positions: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.width = config, config.width
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        if config.prenorm:
            nn.init.normal_(self.embedding.weight, std=0.5)
            self.positions = nn.Parameter(0.5 * torch.randn(config.max_length, config.width))
        else:
            self.register_buffer("positions", sinusoidal_positions(config.max_length, config.width))
        self.hook_embed = HookPoint()  # (batch, position, width)
        self.hook_pos_embed = HookPoint()  # likewise
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width) if config.prenorm else nn.Identity()
        self.head = nn.Linear(config.width, config.vocabulary)

    @property
    def blocks(self) -> nn.ModuleList:
        """TransformerLens's name for `layers`, so that `get_submodule` takes its paths too."""
        return self.layers

    def hook_points(self) -> dict[str, HookPoint]:
        """Every hook point, under a name such as "blocks.0.attn.hook_z"."""
        return {
            path.replace("layers.", "blocks.", 1): module
            for path, module in self.named_modules()
            if isinstance(module, HookPoint)
        }

    def parameter_groups(self) -> list[ParameterGroup]:
        def matrices(name: str, blocks: int = 1) -> ParameterGroup:
            members = [layer.get_parameter(f"{name}.weight") for layer in self.layers]
            return ParameterGroup(name, "matrix", members, blocks)

        tables = [*self.embedding.parameters(), *self.parameters(recurse=False)]  # and positions
        groups = [
            matrices("qkv", blocks=3),
            matrices("out"),
            matrices("up"),
            matrices("down"),
            ParameterGroup("embedding", "embedding", tables),
        ]
        taken = {parameter for group in groups for parameter in group.parameters}
        others = [parameter for parameter in self.parameters() if parameter not in taken]
        return [*groups, ParameterGroup("other", "other", others)]

    def residual_streams(self, tokens: Tensor) -> list[Tensor]:
        """The stream (batch, length, width) after each layer."""
        # A copy for each sequence, so that a hook that edits in place cannot change the weights.
        positions = self.positions[: tokens.shape[1]].repeat(len(tokens), 1, 1)
        x = self.hook_embed(self.embedding(tokens)) + self.hook_pos_embed(positions)
        return [x := layer(x) for layer in self.layers]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.residual_streams(tokens)[-1]))


def build_model(config: ModelConfig, seed: int = 0) -> Transformer:
    """A model initialised from `seed`, leaving the caller's random state as it was."""
    with seeded(seed):
        return Transformer(config)
