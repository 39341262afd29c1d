"""The causal transformer, in plain torch.

This module defines the mathematics. It runs on a GPU, under hooks and in analysis; on a CPU,
training and scoring go through `fused` or `one_query`, which are tested against it.

- "paper": `torch.nn.TransformerEncoderLayer` (post-norm, GELU, four dropout sites) with torch's
  initialisation, drawn afresh for each layer, and sinusoidal positions.
- "prenorm": pre-norm, learned positions, and residual branches that start at zero.
- "bare": that of Nanda et al. (2023). It has learned positions, ReLU, no norms, biases only in the
  feed-forward layers, and normal initial weights.

The embedding always starts random and untied: nothing tells the model a token's digits.
Activations pass through hook points, which have TransformerLens's names and shapes.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from grokadd.models.config import ModelConfig, ModelSettings
from grokadd.models.model import Model, ParameterGroup
from grokadd.models.positions import column_bias, coupled_positions, rotated, sinusoidal_positions
from grokadd.tasks.task import Task
from smoothrate._runkit.seeds import seeded
from smoothrate._runkit.settings import build


def has_hooks(module: nn.Module) -> bool:
    """Whether the module itself has a forward or backward hook. torch has no public way to ask."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(module, f"_{kind}_hooks") for kind in kinds)


class HookPoint(nn.Identity):
    """Passes its input on. It has no weights, so it adds nothing to a `state_dict`."""

    @property
    def hooked(self) -> bool:
        return has_hooks(self)


class AttentionPoints(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hook_q = HookPoint()  # (batch, position, head, head width), as are k, v and z
        self.hook_k = HookPoint()
        self.hook_v = HookPoint()
        self.hook_attn_scores = HookPoint()  # (batch, head, query, key); −∞ at later keys
        self.hook_pattern = HookPoint()  # their softmax
        self.hook_z = HookPoint()  # each head's mixture of values


class FeedForwardPoints(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hook_pre = HookPoint()  # (batch, position, feed-forward width), before GELU or ReLU
        self.hook_post = HookPoint()  # and after it


# The settings of the run whose factory is being called.
RUNS_MODEL: ContextVar[ModelSettings] = ContextVar("RUNS_MODEL")


class Layer(nn.Module):
    """Under post-norm, `hook_resid_mid` and `hook_resid_post` come after their norms."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, bare = config.width, config.bare
        self.heads, self.dropout = config.heads, config.dropout
        self.prenorm = config.prenorm or bare  # either leaves the stream itself unnormalised
        self.activation = functional.relu if bare else functional.gelu
        self.sinusoids: Tensor | None
        rotary = config.position_code == "rotary"
        turns = sinusoidal_positions(config.max_length, config.head_width) if rotary else None
        self.register_buffer("sinusoids", turns, persistent=False)
        self.qkv = nn.Linear(width, 3 * width, bias=not bare)
        self.out = nn.Linear(width, width, bias=not bare)
        self.up = nn.Linear(width, config.ffn_width)
        self.down = nn.Linear(config.ffn_width, width)
        self.norm1 = nn.Identity() if bare else nn.LayerNorm(width)
        self.norm2 = nn.Identity() if bare else nn.LayerNorm(width)
        at_zero: list[Tensor]
        if bare:
            for linear in (self.qkv, self.out, self.up, self.down):
                nn.init.normal_(linear.weight, std=width**-0.5)
            at_zero = [self.up.bias, self.down.bias]
        else:
            nn.init.xavier_uniform_(self.qkv.weight)
            at_zero = [self.qkv.bias, self.out.bias]
        if config.prenorm:
            at_zero += [self.out.weight, self.down.weight, self.down.bias]
        for parameter in at_zero:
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

    def _mix_values(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        """All are (batch, head, position, head width). `bias` is added to the scores."""
        if bias is None and not (
            self.attn.hook_attn_scores.hooked or self.attn.hook_pattern.hooked
        ):
            dropout = self.dropout if self.training else 0.0
            return functional.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True)
        # The fast call above never forms the pattern, so a hook on it needs the formula.
        scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if bias is None else bias)
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = self.attn.hook_attn_scores(scores.masked_fill(later, -torch.inf))
        return self._drop(self.attn.hook_pattern(scores.softmax(dim=-1))) @ v

    def _attend(self, x: Tensor, bias: Tensor | None) -> Tensor:
        stacked = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        q, k = self.attn.hook_q(stacked[:, :, 0]), self.attn.hook_k(stacked[:, :, 1])
        if self.sinusoids is not None:
            q, k = rotated(q, self.sinusoids), rotated(k, self.sinusoids)
        q, k, v = (each.transpose(1, 2) for each in (q, k, self.attn.hook_v(stacked[:, :, 2])))
        z = self.attn.hook_z(self._mix_values(q, k, v, bias).transpose(1, 2))
        return self.hook_attn_out(self._drop(self.out(z.flatten(2))))

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.mlp.hook_post(self.activation(self.mlp.hook_pre(self.up(x))))
        return self.hook_mlp_out(self._drop(self.down(self._drop(hidden))))

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = self.hook_resid_pre(x)
        if self.prenorm:
            x = self.hook_resid_mid(x + self._attend(self.norm1(x), bias))
            return self.hook_resid_post(x + self._feed_forward(self.norm2(x)))
        x = self.hook_resid_mid(self.norm1(x + self._attend(x, bias)))
        return self.hook_resid_post(self.norm2(x + self._feed_forward(x)))


class Transformer(Model):
    """The built-in model: tokens (batch, length) to next-token logits (batch, length, vocabulary).

    Give a subclass to `train` as `model`, and it takes the run's recipe, sizes and optimiser. To
    wrap it, call `Transformer(task)` in your factory.

    Arguments:
        task: Gives the vocabulary and the longest sequence.
        settings: Any of width, layers, heads, ffn, dropout, positions and embedding_scale. By
            default they are those of the run that builds it.
    """

    positions: Tensor

    def __init__(self, task: Task | ModelConfig, **settings: Any) -> None:
        super().__init__()
        sizes = {"vocabulary": task.vocabulary, "max_length": task.max_length}
        usual = task if isinstance(task, ModelConfig) else RUNS_MODEL.get(ModelSettings())
        config = build(ModelConfig, vars(usual) | sizes | settings)
        self.config, self.width = config, config.width
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        if config.prenorm or config.bare:
            nn.init.normal_(self.embedding.weight, std=config.width**-0.5 if config.bare else 0.5)
        shape = config.position_count, config.width
        if config.learns_positions:
            spread = config.width**-0.5 if config.bare else config.position_spread
            self.positions = nn.Parameter(spread * torch.randn(shape))
        else:
            added = config.position_code == "sinusoidal"
            self.register_buffer("positions", sinusoidal_positions(*shape) * added)
        if config.embedding_scale == "tutorial":
            nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.hook_embed = HookPoint()  # (batch, position, width)
        self.hook_pos_embed = HookPoint()  # likewise
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width) if config.prenorm else nn.Identity()
        self.head = nn.Linear(config.width, config.vocabulary, bias=not config.bare)
        if config.bare:
            nn.init.normal_(self.head.weight, std=config.vocabulary**-0.5)
        self._parts_as_built = [type(part) for part in self.modules()]

    @property
    def is_stock(self) -> bool:
        """Whether an engine may compute this model without calling `forward`."""
        if type(self) is not Transformer or self.users_own:
            return False
        parts = list(self.modules())
        altered = any(has_hooks(part) or "forward" in vars(part) for part in parts)
        return not altered and [type(part) for part in parts] == self._parts_as_built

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
        bias = None
        if self.config.position_code == "coupled":
            bias = column_bias(tokens, self.config.locality) if self.config.locality else None
            draws = torch.rand(len(tokens), device=tokens.device) if self.training else None
            positions = self.positions[coupled_positions(tokens, self.config, draws)]
        else:  # a copy for each sequence, so that a hook that edits in place spares the weights
            positions = self.positions[: tokens.shape[1]].repeat(len(tokens), 1, 1)
        vectors = self.embedding(tokens) * self.config.embedding_factor
        x = self.hook_embed(vectors) + self.hook_pos_embed(positions)
        return [x := layer(x, bias) for layer in self.layers]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.residual_streams(tokens)[-1]))


def build_model(config: ModelConfig, seed: int = 0) -> Transformer:
    """A model initialised from `seed`, leaving the caller's random state as it was."""
    with seeded(seed):
        return Transformer(config)
