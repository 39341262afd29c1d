"""Nearest neighbours on whole windows, with k chosen on a held-out part of the sample."""

import torch
from torch import Tensor

from smoothrate.estimators.baselines.options import NeighbourOptions
from smoothrate.estimators.task import Task, windows
from smoothrate.functions.spaces import Floats

_DISTANCES_AT_ONCE = 2**22


def _running_means(points: Tensor, labels: Tensor, queries: Tensor, most: int) -> Tensor:
    """(queries, most): the mean label of the nearest 1, 2, … points."""
    half_squares, means = points.square().sum(1) / 2, []
    for piece in queries.split(max(64, _DISTANCES_AT_ONCE // len(points))):
        nearest = torch.addmm(half_squares, piece, points.T, alpha=-1).topk(most, largest=False)
        means.append(labels[nearest.indices].cumsum(1))
    return torch.cat(means) / torch.arange(1, most + 1, device=points.device)


class NearestNeighbours:
    def __init__(self, task: Task, options: NeighbourOptions) -> None:
        self.task, self.options = task, options

    def _tensor(self, array: Floats) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.task.device)

    def _points(self, x: Floats) -> Tensor:
        return self._tensor(windows(x, self.task.radius)) - 0.5

    def fit(self, x: Floats, y: Floats) -> None:
        points, labels = self._kept = self._points(x), self._tensor(y.ravel())
        held = (
            max(1, min(len(x) // self.options.held_out, self.options.max_held_out // y.shape[1]))
            * y.shape[1]
        )
        most = min(self.options.max_neighbours, len(points) - held)
        means = _running_means(points[held:], labels[held:], points[:held], most)
        self.k = int((means - labels[:held, None]).square().mean(0).argmin()) + 1
        self.details = {"neighbours": self.k}

    def predict(self, x: Floats) -> Floats:
        means = _running_means(*self._kept, self._points(x), self.k)[:, -1]
        return means.double().cpu().numpy().reshape(len(x), -1)
