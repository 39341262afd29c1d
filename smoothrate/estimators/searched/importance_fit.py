"""Learn which tokens matter, by gradient descent through soft attention.

A token's score is a sum of smooth functions of its channels, and of those of the tokens within
`reach`. Head k attends by that score to what heads 1..k−1 have left, and y is regressed on smooth
functions of what the heads fetch. Descent starts from the one channel, rising or falling, that
fits the sample best; a group penalty keeps out whatever else the sample does not call for.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from smoothrate.estimators.searched.options import SearchOptions
from smoothrate.estimators.searched.spline import matern_modes
from smoothrate.estimators.task import Diverged, Task
from smoothrate.functions.spaces import Floats

KNOTS = 33
_BINS = 256
_SCREENED_SEQUENCES, _SCREENED_VALUES = 2048, 2**24


@dataclass(frozen=True)
class Scores:
    tables: Floats  # (2·reach + 1, channels, KNOTS): piecewise-linear functions on [0, 1]

    def __call__(self, x: Floats) -> Floats:
        """(n, length − 2·reach)."""
        grid, count = np.linspace(0, 1, KNOTS), x.shape[1] - len(self.tables) + 1
        return sum(
            np.interp(x[:, place : place + count, channel], grid, self.tables[place, channel])
            for place, channel in np.ndindex(self.tables.shape[:2])
        ) + np.zeros((len(x), count))


def _features(a_dagger: float, options: SearchOptions, at: Floats) -> Floats:
    """(points, 1 + modes): a line, then the leading modes of the smoothness prior."""
    modes = matern_modes(max(a_dagger, 1.0), options.length_scale, options.score_modes, KNOTS)
    grid = np.linspace(0, 1, KNOTS)
    return np.column_stack([at - 0.5, *(np.interp(at, grid, mode) for mode in modes.T)])


def _peeled(scores: Tensor, heads: int) -> Tensor:
    """(batch, heads, window): softmax weights, each without the share that earlier heads took."""
    weights = [scores.softmax(-1)]
    for _ in range(heads - 1):
        scores = scores + (1 - weights[-1]).clamp(min=1e-30).log() * 4
        weights.append(scores.softmax(-1))
    return torch.stack(weights, dim=1)


def _best_start(
    tokens: Tensor, y: Tensor, variance: float, sharpness: float
) -> tuple[int, float, Tensor]:
    """The channel and sign whose one head fits best, and that fit's coefficients.

    `tokens` is (n, window, channels, features).
    """
    lines = sharpness * tokens[..., 0].mT
    pooled = (torch.cat([lines, -lines], dim=1).softmax(-1) @ tokens.flatten(2)).transpose(0, 1)
    pooled = (pooled - pooled.mean(1, keepdim=True)).double()
    gram = pooled.mT @ pooled / variance + torch.eye(pooled.shape[2], device=y.device)
    moments = pooled.mT @ y.double() / variance
    solutions = torch.linalg.solve(gram, moments)
    best = int(((solutions * moments).sum(1) - gram.logdet()).argmax())  # the marginal likelihood
    falling, channel = divmod(best, tokens.shape[2])
    return channel, -1.0 if falling else 1.0, solutions[best].float()


def fit_scores(task: Task, options: SearchOptions, x: Floats, y: Floats) -> Scores:
    """x is (n, outputs + 2·radius, channels); batches are drawn from all its windows."""
    a_dagger, noise = task.required_theory()
    device, rng = task.device, np.random.default_rng(task.seed)
    span, window = 2 * task.reach + 1, task.ranked_window
    table = (
        torch.tensor(_features(a_dagger, options, (np.arange(_BINS) + 0.5) / _BINS))
        .float()
        .to(device)
    )
    bins = torch.tensor((x * _BINS).clip(0, _BINS - 1).astype(np.uint8), device=device)
    windows = bins.unfold(1, 2 * task.radius + 1, 1).transpose(2, 3)
    labels = torch.tensor(y - y.mean(), dtype=torch.float32, device=device)
    variance = max(noise**2, 0.1 * float(y.var()))
    inner = slice(task.reach, task.reach + window)

    def fetch(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        where = tuple(torch.as_tensor(part, device=device) for part in divmod(rows, task.outputs))
        return torch.nn.functional.embedding(windows[where].int(), table), labels[where]

    affordable = _SCREENED_VALUES // ((window + 2 * task.channels) * task.channels * table.shape[1])
    tokens, wanted = fetch(np.arange(min(y.size, _SCREENED_SEQUENCES, max(64, affordable))))
    channel, sign, first = _best_start(tokens[:, inner], wanted, variance, options.score_sharpness)

    start = torch.zeros(span, task.channels, table.shape[1], device=device)
    start[task.reach, channel, 0] = sign
    change = torch.zeros_like(start, requires_grad=True)
    readout = torch.zeros(options.score_heads, len(first), device=device)
    readout[0] = first
    readout.requires_grad_()
    sharpness, constant = torch.zeros(2, device=device).unbind()
    others = [readout, sharpness.requires_grad_(), constant.requires_grad_()]
    adam = torch.optim.Adam([{"params": [change]}, {"params": others}], fused=True)
    steps = options.score_step_count(task.information)
    for step in range(steps):
        tokens, wanted = fetch(rng.integers(y.size, size=options.score_batch))
        tokens = tokens.flatten(2)
        by_place = tokens @ (start + change).flatten(1).T
        scores = sum(by_place[:, place : place + window, place] for place in range(span))
        weights = _peeled(options.score_sharpness * sharpness.exp() * scores, options.score_heads)
        fitted = ((weights @ tokens[:, inner]) * readout).sum((1, 2)) + constant
        groups = (change.square().sum(2) + 1e-8).sqrt().sum()
        prior = options.score_penalty * groups + readout.square().sum() / 2
        adam.zero_grad()
        ((fitted - wanted).square().mean() / (2 * variance) + prior / y.size).backward()
        for group, rate in zip(
            adam.param_groups, (options.score_lr, options.score_readout_lr), strict=True
        ):
            group["lr"] = rate * min((step + 1) / 20, 1 - step / steps)
        adam.step()
    weights_found = (start + change).detach().double().cpu().numpy()
    if not np.isfinite(weights_found).all():
        raise Diverged("the attention scores were not finite")
    return Scores(weights_found @ _features(a_dagger, options, np.linspace(0, 1, KNOTS)).T)
