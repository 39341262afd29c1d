"""Which problems each step trains on.

A batch is a function of the seed and the step alone. So a resumed run needs no stored random
state, and every rank knows the whole global batch.
"""

import numpy as np

from grokadd.config.recipes import Recipe
from grokadd.tasks.problems import OPERANDS, Ids, cell_index


class ShuffledEpochs:
    """Every problem once an epoch. A batch may span two epochs, so all have one size."""

    def __init__(self, ids: Ids, batch: int, seed: int) -> None:
        self.ids, self.size, self.seed = ids, batch, seed
        self._epoch, self._order = -1, ids

    def batch(self, step: int) -> Ids:
        epochs, places = np.divmod(step * self.size + np.arange(self.size), len(self.ids))
        chosen = np.empty(self.size, np.int64)
        for epoch in range(epochs[0], epochs[-1] + 1):
            if epoch != self._epoch:
                self._epoch = epoch
                self._order = np.random.default_rng([self.seed, epoch]).permutation(self.ids)
            chosen[epochs == epoch] = self._order[places[epochs == epoch]]
        return np.sort(chosen)


class WeightedCells:
    """Draws cells by weight, in groups that share a first operand.

    a is drawn from its marginal and each b given a, so grouping leaves a problem's chance as it is.
    """

    def __init__(
        self, ids: Ids, weights: tuple[float, ...], batch: int, group: int, seed: int
    ) -> None:
        self.ids, self.size, self.seed = np.sort(ids), batch, seed
        self.shape = (-(-batch // group), group)
        cells = cell_index(self.ids)
        mass = np.concatenate(
            [[0], np.cumsum(np.array(weights)[cells] / np.bincount(cells)[cells])]
        )
        self._inner_edges = mass[1:-1]
        self._operand_edges = mass[np.searchsorted(self.ids, OPERANDS * np.arange(OPERANDS + 1))]

    def batch(self, step: int) -> Ids:
        rng, edges = np.random.default_rng([self.seed, step]), self._operand_edges
        a = np.searchsorted(edges, edges[-1] * rng.random((self.shape[0], 1)), side="right") - 1
        draws = rng.uniform(edges[a], edges[a + 1], self.shape).ravel()[: self.size]
        return np.sort(self.ids[np.searchsorted(self._inner_edges, draws, side="right")])


def make_sampler(ids: Ids, recipe: Recipe, seed: int) -> ShuffledEpochs | WeightedCells:
    if recipe.cell_weights is None:
        return ShuffledEpochs(ids, recipe.batch, seed)
    return WeightedCells(ids, recipe.cell_weights, recipe.batch, recipe.group, seed)
