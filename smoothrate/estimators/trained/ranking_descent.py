"""The first stage on piecewise targets: learn the order, by Adam through soft attention."""

import numpy as np
import torch
from torch import Tensor

from smoothrate._runkit.seeds import derive_seed
from smoothrate.estimators.options import grown
from smoothrate.estimators.task import Diverged, Task
from smoothrate.estimators.trained.options import TrainedOptions
from smoothrate.estimators.trained.ranking import Ranking

_JUDGING_ROWS = 2048
_LEAST_VARIANCE = 1e-6  # so that constant labels leave the objective finite


class RankingDescent:
    """`windows` (observations, length, channels) and `labels` are standardised and shuffled."""

    def __init__(self, windows: Tensor, labels: Tensor, options: TrainedOptions, seed: int) -> None:
        self._windows, self._labels, self._options = windows, labels, options
        self._rng = np.random.default_rng(seed)

    def objective(self, ranking: Ranking, rows: Tensor | slice) -> Tensor:
        """Minus the log posterior of an observation, with the noise set from the residuals."""
        errors = ranking(self._windows[rows]) - self._labels[rows]
        variance = errors.square().mean() + _LEAST_VARIANCE
        return variance.log() / 2 + ranking.penalty(len(self._labels))

    def run(self, ranking: Ranking, rates: np.ndarray, sharpness: np.ndarray, batch: int) -> None:
        options = self._options
        fast = [ranking.direction, ranking.curves, ranking.readout]
        slow = [p for p in ranking.parameters() if not any(p is other for other in fast)]
        groups = [{"params": fast, "factor": 1.0}, {"params": slow, "factor": options.slow_rate}]
        adam = torch.optim.Adam(groups, betas=(0.9, options.beta2), fused=True)
        drawn = torch.as_tensor(self._rng.integers(len(self._labels), size=(len(rates), batch)))
        for rate, sharp, rows in zip(rates, sharpness, drawn.to(self._labels.device), strict=True):
            ranking.sharpness = float(sharp)
            for group in adam.param_groups:
                group["lr"] = options.score_lr * rate * group["factor"]
            adam.zero_grad()
            self.objective(ranking, rows).backward()
            adam.step()

    @torch.no_grad()
    def judged(self, ranking: Ranking) -> float:
        if not np.isfinite(value := self.objective(ranking, slice(_JUDGING_ROWS)).item()):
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
