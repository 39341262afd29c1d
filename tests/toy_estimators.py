"""Users' estimators, well and badly behaved."""

import os
import time

import numpy as np


class Mean:
    def __init__(self, task):
        self.task = task

    def fit(self, x, y):
        self.mean = y.mean() + 1e-3 * np.random.rand()  # noqa: NPY002  (the sweep must seed this)

    def predict(self, x):
        return np.full((len(x), self.task.outputs), self.mean)


class Slow(Mean):
    def fit(self, x, y):
        time.sleep(float(os.environ.get("TOY_SECONDS", 0)))
        super().fit(x, y)


class Unreliable(Mean):
    """Fails in another way at each of three sizes, and works at the others."""

    def fit(self, x, y):
        super().fit(x, y)
        if self.task.n == 16:
            raise RuntimeError("=no luck")
        if self.task.n == 32:
            self.mean = np.nan
        if self.task.n == 64:
            os._exit(1)


class Stuck(Mean):
    def fit(self, x, y):
        if os.environ.get("TOY_STUCK_AT") == str(self.task.n):
            time.sleep(3600)
        super().fit(x, y)
