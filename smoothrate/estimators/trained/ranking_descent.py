"""The first stage on piecewise targets: learn the order, by Adam through soft attention."""

import numpy as np
import torch
from torch import Tensor

from smoothrate._runkit.seeds import derive_seed
from smoothrate.estimators.options import grown
from smoothrate.estimators.task import Diverged, Task
from smoothrate.estimators.trained.options import TrainedOptions
from smoothrate.estimators.trained.ranking import Ranking
from smoothrate.estimators.trained.ranking_gradients import FusedGradient, PlainGradient, objective

_JUDGING_ROWS = 2048
_BETA1 = 0.9
_FAST = ("direction", "curves", "readout")


class RankingDescent:
    """`windows` (observations, length, channels) and `labels` are standardised and shuffled."""

    def __init__(self, windows: Tensor, labels: Tensor, options: TrainedOptions, seed: int) -> None:
        self._windows, self._labels, self._options = windows, labels, options
        self._rng = np.random.default_rng(seed)

    def _peak_rates(self, ranking: Ranking) -> Tensor:
        """Of each weight."""
        factors = [
            torch.full_like(part.flatten(), 1.0 if name in _FAST else self._options.slow_rate)
            for name, part in ranking.named_parameters()
        ]
        return self._options.score_lr * torch.cat(factors)

    def run(self, ranking: Ranking, rates: np.ndarray, sharpness: np.ndarray, batch: int) -> None:
        kind = FusedGradient if self._labels.is_cpu else PlainGradient
        gradient, peaks = kind(ranking, self._windows, self._labels), self._peak_rates(ranking)
        (mean, square), beta2 = peaks.new_zeros(2, len(peaks)), self._options.beta2
        drawn = self._rng.integers(len(self._labels), size=(len(rates), batch))
        for step, (rate, sharp, rows) in enumerate(zip(rates, sharpness, drawn, strict=True), 1):
            ranking.sharpness = float(sharp)
            slope = gradient(rows)
            mean.lerp_(slope, 1 - _BETA1)
            square.lerp_(slope.square(), 1 - beta2)
            scale = (square / (1 - beta2**step)).sqrt_().add_(1e-8)
            gradient.weights.addcdiv_(peaks * mean, scale, value=-rate / (1 - _BETA1**step))

    @torch.no_grad()
    def judged(self, ranking: Ranking) -> float:
        value = objective(ranking, self._windows, self._labels, slice(_JUDGING_ROWS)).item()
        if not np.isfinite(value):
            raise Diverged("the attention scores were not finite")
        return value


def learn_ranking(task: Task, options: TrainedOptions, windows: Tensor, labels: Tensor) -> Ranking:
    """Several random starts take a few steps, and the one with the lowest objective goes on.

    Soft attention cannot tell the most important token from the least at first, so each start has
    a twin with the opposite score.
    """
    descent, starts = RankingDescent(windows, labels, options, task.seed), []
    ranks, opening = min(options.ranks, task.ranked_window), np.ones(options.opening_steps)
    for pair, sign in np.ndindex(options.starts, 2):
        seed = derive_seed(task.seed, "ranking", pair)
        ranking = Ranking(task.channels, task.reach, ranks, options, seed).to(task.device)
        ranking.direction.data *= (-1) ** sign
        ranking.measure_basis(windows[:_JUDGING_ROWS])
        descent.run(ranking, opening, options.first_sharpness * opening, options.opening_batch)
        starts.append(ranking)
    best = min(starts, key=descent.judged)
    steps, batch = (
        grown(size, len(labels), options.growth)
        for size in (options.score_steps, options.score_batch)
    )
    sharpness = np.geomspace(options.first_sharpness, options.last_sharpness, steps)
    descent.run(best, 1 - np.arange(steps) / steps, sharpness, batch)
    descent.judged(best)
    best.sharpness = options.hard_sharpness
    return best
