"""`transformer-trained` on piecewise targets: the order is learned first, and then the function.

In the first stage the heads' values go straight to the output (`ranking_descent.py`). That path is
then pruned, the attention is sharpened and frozen, and the last ReLU network is trained on the
tokens that it fetches, exactly as it is on fixed offsets (`estimator.py`).
"""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from smoothrate._runkit.threads import flushed_denormals
from smoothrate.estimators.loop import predict_in_pieces
from smoothrate.estimators.task import Task, windows
from smoothrate.estimators.trained.estimator import TrainedTransformer, standardising
from smoothrate.estimators.trained.module import OffsetTransformer
from smoothrate.estimators.trained.options import TrainedOptions
from smoothrate.estimators.trained.ranked_form import in_paper_form
from smoothrate.estimators.trained.ranking import Ranking
from smoothrate.estimators.trained.ranking_descent import learn_ranking
from smoothrate.functions.spaces import Floats
from smoothrate.networks.transformer import Transformer

_ROWS_AT_ONCE = 512


class RankedNetwork(nn.Module):
    """Maps (n, length, channels) to (n, length − 2·radius)."""

    centre: Tensor
    spread: Tensor

    def __init__(
        self, radius: int, centre: Floats, spread: Floats, ranking: Ranking, last: OffsetTransformer
    ) -> None:
        super().__init__()
        self.radius, self.ranking, self.last = radius, ranking, last
        self.register_buffer("centre", torch.tensor(centre))
        self.register_buffer("spread", torch.tensor(spread))

    def windows(self, x: Tensor) -> Tensor:
        standard = (x - self.centre) / self.spread
        return standard.unfold(1, 2 * self.radius + 1, 1).mT.flatten(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.ranking.fetch(self.windows(x))[:, None]).view(len(x), -1)

    def in_paper_form(self) -> Transformer:
        """The same function as embedding, position code, Q, K, V and dense ReLU layers."""
        return in_paper_form(self.radius, self.centre, self.spread, self.ranking, self.last)


class TrainedRankedTransformer:
    def __init__(self, task: Task, options: TrainedOptions) -> None:
        self.task, self.options = task, options

    def fit(self, x: Floats, y: Floats) -> None:
        task, (centre, spread) = self.task, standardising(x)
        order = np.random.default_rng(task.seed).permutation(y.size)
        rows = windows(((x - centre) / spread).astype(np.float32), task.radius)[order]
        inputs = torch.from_numpy(rows).view(y.size, -1, task.channels).to(task.device)
        y = y.reshape(-1, 1)[order]
        labels = torch.from_numpy((y[:, 0] - y.mean()) / (y.std() or 1.0)).to(inputs)
        with flushed_denormals():
            ranking = learn_ranking(task, self.options, inputs, labels)
            with torch.no_grad():
                fetched = torch.cat([ranking.fetch(part) for part in inputs.split(_ROWS_AT_ONCE)])
        flat = replace(task, n=len(x)).one_output(0, fetched.shape[1])
        last = TrainedTransformer(replace(flat, max_weight=None, max_nonzeros=None), self.options)
        last.fit(fetched[:, None].double().cpu().numpy(), y)
        parts = ranking, cast(OffsetTransformer, last.model)
        self._network = RankedNetwork(task.radius, centre, spread, *parts).to(task.device).double()
        self.model: RankedNetwork | Transformer = self._network
        self.history = last.history
        self.details: dict[str, float] = {"heads": len(ranking.log_sharpness)}
        if task.max_weight or task.max_nonzeros:
            self.model = self._network.in_paper_form().to(task.device)
            self.model.constrain(task.max_weight, task.max_nonzeros)
            self.details |= self.model.size()

    def predict(self, x: Floats) -> Floats:
        return predict_in_pieces(self.model, x)

    @torch.no_grad()
    def weights_on_windows(self, x: Floats) -> Floats:
        """(heads, n, outputs, 2V+1): each ranking head's weights on each window."""
        network = self._network
        weights = network.ranking.attend(network.windows(torch.from_numpy(x).to(self.task.device)))
        return weights[0].transpose(0, 1).unflatten(1, (len(x), -1)).cpu().numpy()


def transformer(
    task: Task, options: TrainedOptions
) -> TrainedRankedTransformer | TrainedTransformer:
    return (TrainedRankedTransformer if task.piecewise else TrainedTransformer)(task, options)
