"""The blocks with which the trained transformer orders a window, in plain torch.

1. The first block has a head for each neighbour within `reach`. Its ReLU network gives each token
   a *score*: a linear function of its own and its neighbours' channels, plus ReLUs on each of them.
2. Each later block has one head, which attends by that score, less a penalty on every place that
   earlier heads have taken. It fetches the channels of the tokens there.

`ranked_form.py` writes the same function with the paper's own matrices.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from smoothrate.estimators.options import REFERENCE
from smoothrate.estimators.trained.eigenbasis import eigenbasis
from smoothrate.estimators.trained.options import TrainedOptions
from smoothrate.estimators.trained.weights import draw_units

GROUP_SMOOTHING = 1e-6  # so that a group at zero has a gradient


def _parameter(values: object) -> nn.Parameter:
    return nn.Parameter(torch.tensor(values, dtype=torch.float32))


class Ranking(nn.Module):
    """Reads standardised windows (batch, tokens + 2·reach, channels).

    A *source* is one channel of a token or of a neighbour, and the token's own come first.
    `curves` and `readout` are in the eigenbasis of the ReLUs, which `measure_basis` sets.
    """

    to_weights: Tensor
    to_score_weights: Tensor
    means: Tensor

    def __init__(
        self, channels: int, reach: int, ranks: int, options: TrainedOptions, seed: int
    ) -> None:
        super().__init__()
        rng, span, units = np.random.default_rng(seed), 2 * reach + 1, options.score_units
        self.channels, self.reach, self.options = channels, reach, options
        sources, spread = span * channels, options.initial_mixing
        neighbours = rng.permutation(np.delete(np.eye(span), reach, axis=0))
        noise = options.initial_logit * rng.standard_normal(neighbours.shape)
        self.logits = _parameter(options.neighbour_margin * neighbours + noise)
        gain, bias = np.stack([draw_units(units, options, rng) for _ in range(sources)], axis=1)
        self.gain, self.bias = _parameter(gain), _parameter(bias)
        direction = rng.standard_normal(sources)
        self.direction = _parameter(direction / np.linalg.norm(direction))
        self.curves = _parameter(spread / units * rng.standard_normal((sources, units)))
        self.readout = _parameter(spread / units * rng.standard_normal((channels, units, ranks)))
        self.constant = _parameter(0.0)
        self.log_sharpness = _parameter(np.zeros(ranks))
        self.avoidance = _parameter(options.avoidance)
        self.threshold = _parameter(options.taken_above)
        self.sharpness = options.first_sharpness  # a factor on all keys, which follows a schedule
        for name in ("to_weights", "to_score_weights"):
            self.register_buffer(name, torch.eye(units).repeat(sources, 1, 1))
        self.register_buffer("means", torch.zeros(sources, units))

    @torch.no_grad()
    def measure_basis(self, windows: Tensor) -> None:
        """From the inputs alone."""
        arrays = (self.sources(windows).flatten(0, 1), self.gain, self.bias)
        outputs, gain, bias = (array.detach().cpu().numpy() for array in arrays)
        basis = eigenbasis(outputs, gain, bias, self.options)
        self.to_weights.copy_(torch.from_numpy(basis.to_weights))
        self.means.copy_(torch.from_numpy(basis.means))
        smoother = replace(self.options, spectrum_power=self.options.score_spectrum_power)
        basis = eigenbasis(outputs, gain, bias, smoother)
        self.to_score_weights.copy_(torch.from_numpy(basis.to_weights))

    def sources(self, windows: Tensor) -> Tensor:
        """(batch, tokens, sources)."""
        own = windows[:, self.reach : windows.shape[1] - self.reach]
        fetched = windows.unfold(1, 2 * self.reach + 1, 1) @ self.logits.softmax(1).T
        return torch.cat([own, fetched.mT.flatten(2)], dim=2)

    def score_weights(self) -> tuple[Tensor, Tensor]:
        """On the sources, and on their ReLUs. The first has length 1, which fixes the scale."""
        on_units = (self.to_score_weights @ self.curves[..., None]).flatten()
        return self.direction / self.direction.norm(), on_units

    def head_sharpness(self) -> Tensor:
        return self.sharpness * self.log_sharpness.exp()

    def attend(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Weights (batch, ranks, tokens), and the ReLUs (batch, tokens, sources, units)."""
        sources, (on_sources, on_units) = self.sources(windows), self.score_weights()
        units = torch.addcmul(self.bias, sources[..., None], self.gain).relu()
        scores, weights = sources @ on_sources + units.flatten(2) @ on_units, []
        for sharpness in self.head_sharpness():
            weights.append((sharpness * scores).softmax(1))
            scores = scores - self.avoidance * (weights[-1] - self.threshold).relu()
        return torch.stack(weights, dim=1), units

    def fetch(self, windows: Tensor) -> Tensor:
        """(batch, ranks · channels): what the heads hand to the last ReLU network."""
        own = windows[:, self.reach : windows.shape[1] - self.reach]
        return (self.attend(windows)[0] @ own).flatten(1)

    def forward(self, windows: Tensor) -> Tensor:
        """(batch,): the output of the first stage, in which the heads' values go straight to it."""
        weights, units = self.attend(windows)
        own = slice(self.channels)
        on_units = (self.to_weights[own] @ self.readout).flatten(0, 1)
        values = units[:, :, own].flatten(2) @ on_units
        centre = (self.means[own, :, None] * self.readout).sum()
        return (weights * values.mT).sum((1, 2)) - centre + self.constant

    def penalty_factors(self, observations: int) -> tuple[float, float]:
        """On the scores, and on the values."""
        options = self.options
        growth = (observations / REFERENCE) ** options.score_penalty_growth
        return options.score_penalty * growth / observations, options.value_penalty / observations

    def penalty(self, observations: int) -> Tensor:
        """A group lasso on each source's part of the score, and an L2 penalty on the values."""
        on_scores, on_values = self.penalty_factors(observations)
        squares = torch.cat([self.curves.square().sum(1), self.score_weights()[0].square()])
        groups = (squares + GROUP_SMOOTHING).sqrt().sum()
        return on_scores * groups + on_values * self.readout.square().sum() / 2
