"""`splines` on piecewise targets: sort each window by the best channel, then fit splines.

It has no attention. If it does as well as a transformer, then the target did not need any.
"""

import numpy as np

from smoothrate.estimators.baselines.options import SplineOptions
from smoothrate.estimators.baselines.splines import Splines, chi_squares
from smoothrate.estimators.task import Task, windows
from smoothrate.functions.spaces import Floats


class SortedSplines:
    def __init__(self, task: Task, options: SplineOptions) -> None:
        self._task, self._ranks = task, min(options.ranks, task.ranked_window)
        self._splines = Splines(task.one_output(0, self._ranks * task.channels), options)

    def _ranked_tokens(self, x: Floats) -> Floats:
        """(n · outputs, 2V+1, channels)."""
        task = self._task
        tokens = windows(x, task.radius).reshape(-1, 2 * task.radius + 1, task.channels)
        return tokens[:, task.reach : task.reach + task.ranked_window]

    def _leading(self, tokens: Floats) -> Floats:
        """(n · outputs, 1, ranks · channels)."""
        places = np.argsort(-self.sign * tokens[..., self.channel], axis=1)[:, : self._ranks, None]
        return np.take_along_axis(tokens, places, axis=1).reshape(len(tokens), 1, -1)

    def fit(self, x: Floats, y: Floats) -> None:
        """The best channel, rising or falling, is the one whose first token explains most of y."""
        tokens, labels = self._ranked_tokens(x), y.reshape(-1, 1)

        def explained(key: tuple[int, int]) -> float:
            channel, sign = key
            first = tokens[np.arange(len(tokens)), (sign * tokens[..., channel]).argmax(axis=1)]
            scaled = (first - first.min(axis=0)) / np.ptp(first, axis=0).clip(1e-30)
            return chi_squares(scaled, (labels - labels.mean()).ravel()).max()

        keys = [(channel, sign) for channel in range(self._task.channels) for sign in (1, -1)]
        self.channel, self.sign = max(keys, key=explained)
        self._splines.fit(self._leading(tokens), labels)
        self.details = self._splines.details | {"sorted_by": self.channel}

    def predict(self, x: Floats) -> Floats:
        return self._splines.predict(self._leading(self._ranked_tokens(x))).reshape(len(x), -1)


def splines(task: Task, options: SplineOptions) -> SortedSplines | Splines:
    return (SortedSplines if task.piecewise else Splines)(task, options)
