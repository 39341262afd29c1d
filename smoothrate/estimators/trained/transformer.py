"""The trained transformer in plain torch, which defines it and makes its predictions.

It reads the sample and its shapes. Of the labels it takes only their mean and scale before
training, and the general trainer learns every weight.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.seeds import seeded
from smoothrate.estimators.interface import Task
from smoothrate.estimators.loop import like
from smoothrate.estimators.options import TransformerOptions
from smoothrate.estimators.stage import Gradient
from smoothrate.estimators.trained.kernel import fused_gradient
from smoothrate.estimators.trainer import Progress, Trainer

_SPREAD = 12**-0.5  # of a channel, as the network gets it
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fall evenly, so units of each width cover the range
_MARGIN = 1.1  # the units' centres reach a little beyond the inputs
_SAMPLED = 1024  # tokens or sequences on which a mean is taken
_SHOWN_HEADS, _LOG_SPACING = 4, 1.3


def _normal(deviation: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(deviation * torch.randn(shape))


class Network(nn.Module):
    """Maps (batch, length, channels) to (batch, length − 2·radius).

    1. Each channel passes through one layer of units max(0, 1 − |z|), and a linear unit. A token's
       values, key and query are linear in all of those.
    2. The heads share the keys, and each has its own query and its own logit for each offset. A key
       is extended by its softmax over the window, so that a head can pass over the best token.
    3. A head's weights are divided by their length, which keeps its spread as it sharpens.
    4. The output is the sum of the heads, plus a gated network (SwiGLU) on them.
    """

    first_gain: Tensor
    first_centre: Tensor
    heights: Tensor
    means: Tensor
    query_scale: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, task: Task, options: TransformerOptions) -> None:
        super().__init__()
        units, channels = options.unit_count(task.n * task.outputs), task.channels
        heads, size, width = options.heads, options.key_size, options.width
        self.unit_rate = options.unit_rate
        gain = options.least_gain + options.gain_step * (torch.arange(units) + torch.rand(units))
        heights = nn.functional.normalize(gain**-options.narrow_power, dim=0)
        heights = torch.cat([heights, torch.tensor([options.linear_height / _SPREAD])])
        scales = torch.tensor([options.initial_query, options.initial_share_query]) / size**0.5
        self.register_buffer("first_gain", gain / _SPREAD)
        self.register_buffer("first_centre", (torch.arange(units) * _GOLDEN + torch.rand(1)) % 1)
        self.register_buffer("heights", heights / channels**0.5)
        self.register_buffer("means", torch.zeros(channels, units + 1))
        self.register_buffer("query_scale", scales.repeat_interleave(size)[:, None])
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("scale", torch.tensor(1.0))
        self.stretch, self.shift = _normal(0, units), _normal(0, units)
        self.values = _normal(options.initial_value, channels, units + 1, heads)
        self.keys = _normal(options.initial_key, channels, units + 1, size)
        self.features = _normal(options.initial_feature, channels, units + 1, size)
        self.queries = _normal(1, size + 1, 2 * size, heads)  # of the features, and a bias
        self.logits = _normal(options.initial_logit, 2 * task.radius + 1, heads)
        self.hidden = _normal(options.initial_hidden / heads**0.5, heads, 2 * width)
        self.hidden_bias = _normal(0.5, 2 * width)
        self.readout = _normal(options.initial_readout / width**0.5, 1, width)
        self.constant = _normal(0, 1)
        for weight in (self.keys, self.features, self.queries, self.logits):
            weight.requires_grad_(options.learn_attention)

    @torch.no_grad()
    def adjust_to(self, x: Tensor, mean: float, scale: float) -> None:
        """Spread the units over the inputs, and centre them. The others are of the labels."""
        self.mean.fill_(mean)
        self.scale.fill_(scale)
        tokens = x.flatten(0, 1)
        tokens = tokens[:: math.ceil(len(tokens) / _SAMPLED)]
        self.first_centre.copy_(0.5 + _MARGIN * (tokens.quantile(self.first_centre) - 0.5))
        self.means.copy_(self.units(tokens).mean(0))

    def units(self, x: Tensor) -> Tensor:
        gain = self.first_gain * (self.unit_rate * self.stretch).exp()
        centre = self.first_centre + self.unit_rate * self.shift / self.first_gain
        bumps = (1 - torch.addcmul(-gain * centre, x[..., None], gain).abs()).relu_()
        return torch.cat([bumps, x[..., None]], dim=-1)

    def attend(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The weights (batch, outputs, heads, window), and the heads (batch, outputs, heads)."""
        parts, window = (self.values, self.keys, self.features), len(self.logits)
        embedding = (torch.cat(parts, dim=2) * self.heights[:, None]).flatten(0, 1)
        tokens = self.units(x).flatten(2) @ embedding - self.means.view(1, -1) @ embedding
        values, keys, features = tokens.unfold(1, window, 1).split([p.shape[2] for p in parts], 2)
        own = nn.functional.pad(features[..., window // 2], (0, 1), value=1.0)
        queries = torch.tensordot(own, self.queries * self.query_scale, dims=1)
        scores = queries.mT @ torch.cat([keys, keys.softmax(3)], dim=2) + self.logits.T
        weights = scores.softmax(3)
        return weights, (weights * values).sum(3) / weights.norm(dim=3)

    def attention(self) -> Tensor:
        """(heads, 2·radius + 1): each head's weights on the offsets, if all keys are equal."""
        return self.logits.T.softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attend(x)[1]
        gate, signal = (heads @ self.hidden + self.hidden_bias).chunk(2, dim=2)
        gated = (nn.functional.silu(gate) * signal @ self.readout.T)[..., 0] + self.constant
        return (gated + heads.sum(2) / heads.shape[2] ** 0.5) * self.scale + self.mean

    @torch.no_grad()
    def constrain(self, max_weight: float | None, max_nonzeros: int | None) -> dict[str, float]:
        """Clip all weights to B, and keep the S largest after attention. Returns B and S."""
        feed = self.hidden, self.hidden_bias, self.readout, self.constant
        sizes = torch.cat([weight.abs().flatten() for weight in feed])
        if max_nonzeros and len(sizes) > max_nonzeros:
            largest_dropped = sizes.kthvalue(len(sizes) - max_nonzeros).values
            for weight in feed:
                weight.mul_(weight.abs() > largest_dropped)
        for weight in self.parameters() if max_weight else ():
            weight.clamp_(-(max_weight or 0), max_weight)
        return {
            "max_weight": max(weight.abs().max().item() for weight in self.parameters()),
            "nonzeros": sum(int(weight.count_nonzero()) for weight in feed),
        }


class TrainedTransformer(Trainer):
    """`eager` takes gradients by autograd on the CPU too, as a reference for the kernel."""

    model: Any
    replays = True

    def __init__(self, task: Task, options: TransformerOptions, eager: bool = False) -> None:
        with seeded(task.seed):
            super().__init__(task, options, Network(task, options))
        self._eager = eager

    def fit(self, x: Floats, y: Floats) -> None:
        model, task = self.model, self.task
        some = like(model, x[:_SAMPLED])
        model.adjust_to(some, float(y.mean()), float(y.std()))
        self._attention = {0: model.attention().detach()}
        with seeded(task.seed + 1, task.device):
            super().fit(x, y)
        self.details |= model.constrain(task.max_weight, task.max_nonzeros)
        self._attention[self.history[-1]["step"]] = model.attention().detach()
        with torch.no_grad():
            spreads = model.attend(some[: _SAMPLED // 16])[1].var(dim=(0, 1))
        self._strongest = spreads.argsort(descending=True)[:_SHOWN_HEADS]
        shown = {t: rows[self._strongest].double().cpu() for t, rows in self._attention.items()}
        self.attention_history = [
            {"step": step, "weights": rows.numpy().round(4).tolist()}
            for step, rows in shown.items()
        ]

    def gradient_on(self, x: Tensor, y: Tensor) -> Gradient:
        if self._eager or not x.is_cpu or x.dtype != torch.float32:
            return super().gradient_on(x, y)
        return fused_gradient(self.model, x, y)

    def note(self, progress: Progress) -> None:
        super().note(progress)
        if progress["step"] >= _LOG_SPACING * max(self._attention):  # it moves most at first
            self._attention[progress["step"]] = self.model.attention().detach()

    @torch.no_grad()
    def weights_on_windows(self, x: Floats) -> Floats:
        """(heads, n, outputs, window), for the strongest heads, of x in [0, 1]."""
        weights = self.model.attend(like(self.model, x))[0].movedim(2, 0)
        return weights[self._strongest].double().cpu().numpy()
