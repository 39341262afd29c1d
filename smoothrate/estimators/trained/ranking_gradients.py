"""The gradient of the first stage's objective on a batch: by the fused kernel, or by autograd."""

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from smoothrate.estimators.trained.ranking import GROUP_SMOOTHING, Ranking
from smoothrate.estimators.trained.ranking_kernel import RankingWeights, add_gradient
from smoothrate.functions.spaces import Integers, Singles

_LEAST_VARIANCE = 1e-6  # so that constant labels leave the objective finite


def objective(ranking: Ranking, windows: Tensor, labels: Tensor, rows: Tensor | slice) -> Tensor:
    """Minus the log posterior of an observation, with the noise set from the residuals."""
    variance = (ranking(windows[rows]) - labels[rows]).square().mean() + _LEAST_VARIANCE
    return variance.log() / 2 + ranking.penalty(len(labels))


class PlainGradient:
    """The reference, and the path on a GPU. `weights` is one vector that the parameters share."""

    def __init__(self, ranking: Ranking, windows: Tensor, labels: Tensor) -> None:
        self.ranking, self.windows, self.labels = ranking, windows, labels
        self.weights = torch.nn.utils.parameters_to_vector(ranking.parameters()).detach()
        torch.nn.utils.vector_to_parameters(self.weights, ranking.parameters())

    def __call__(self, rows: Integers) -> Tensor:
        drawn = torch.as_tensor(rows, device=self.labels.device)
        value = objective(self.ranking, self.windows, self.labels, drawn)
        parts = torch.autograd.grad(value, list(self.ranking.parameters()))
        return torch.cat([part.flatten() for part in parts])


def _active_units(gain: Singles, turns: Singles) -> Singles:
    """(sources, segments, units): 1 where a ReLU is on, past that many turning points."""
    places = turns.argsort(axis=1).argsort(axis=1)
    is_past = np.arange(turns.shape[1] + 1)[:, None] > places[:, None]
    return (is_past == (gain > 0)[:, None]).astype(np.float32)


class FusedGradient(PlainGradient):
    def __init__(self, ranking: Ranking, windows: Tensor, labels: Tensor) -> None:
        super().__init__(ranking, windows, labels)
        self._arrays = {name: part.numpy() for name, part in ranking.state_dict().items()}
        self._names = [name for name, _ in ranking.named_parameters()]
        self._sample = windows.numpy(), labels.numpy()

    def _on_units(self) -> Singles:
        """(sources, units, 1 + ranks): each ReLU's weight in the score, and in each value."""
        own, channels = self._arrays, self.ranking.channels
        weights = np.zeros((*own["gain"].shape, 1 + own["readout"].shape[2]), np.float32)
        weights[..., :1] = own["to_score_weights"] @ own["curves"][..., None]
        weights[:channels, :, 1:] = own["to_weights"][:channels] @ own["readout"]
        return weights

    def __call__(self, rows: Integers) -> Tensor:
        own, channels = self._arrays, self.ranking.channels
        gain, bias, on_units = own["gain"][..., None], own["bias"][..., None], self._on_units()
        active = _active_units(own["gain"], turns := -own["bias"] / own["gain"])
        lines = own["direction"] / (length := np.linalg.norm(own["direction"]))
        means, attention = own["means"][:channels, :, None], softmax(own["logits"], axis=1)
        constant = own["constant"] - (means * own["readout"]).sum()
        net = RankingWeights(
            attention=attention,
            slopes=active @ (gain * on_units),
            intercepts=active @ (bias * on_units),
            sharpness=self.ranking.sharpness * np.exp(own["log_sharpness"]),
            scalars=np.array([constant, own["avoidance"], own["threshold"]]),
        )
        net.slopes[..., 0] += lines[:, None]

        by = RankingWeights(*(np.zeros(part.shape, np.float32) for part in net))
        squares = add_gradient(*self._sample, rows, turns, net, by)
        for part in by:
            part /= squares + len(rows) * _LEAST_VARIANCE

        # The chain rule back to the parameters, with the gradient of `Ranking.penalty`.
        on_scores, on_values = self.ranking.penalty_factors(len(self.labels))
        by_slope, by_intercept = active.mT @ by.slopes, active.mT @ by.intercepts
        by_units, by_logits = gain * by_slope + bias * by_intercept, attention * by.attention
        by_lines = by.slopes[..., 0].sum(axis=1) + on_scores * _group_slopes(lines[:, None])[:, 0]
        parts = {
            "logits": by_logits - attention * by_logits.sum(axis=1, keepdims=True),
            "gain": (on_units * by_slope).sum(axis=2),
            "bias": (on_units * by_intercept).sum(axis=2),
            "direction": (by_lines - lines * (lines @ by_lines)) / length,
            "curves": (own["to_score_weights"].mT @ by_units[..., :1])[..., 0]
            + on_scores * _group_slopes(own["curves"]),
            "readout": own["to_weights"][:channels].mT @ by_units[:channels, :, 1:]
            - by.scalars[0] * means
            + on_values * own["readout"],
            "log_sharpness": by.sharpness * net.sharpness,
            **dict(zip(("constant", "avoidance", "threshold"), by.scalars, strict=True)),
        }
        return torch.from_numpy(np.concatenate([parts[name] for name in self._names], axis=None))


def _group_slopes(groups: Singles) -> Singles:
    """The gradient of the sum of the rows' smoothed lengths."""
    return groups / np.sqrt((groups**2).sum(axis=1, keepdims=True) + GROUP_SMOOTHING)
