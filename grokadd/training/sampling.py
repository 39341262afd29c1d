"""Which problems each step trains on.

A batch is a function of the seed and the step alone. So a resumed run needs no stored random
state, and every rank knows the whole global batch. Batches are sorted, so that neighbours can
share the activations of a common prefix.
"""

from copy import copy
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.settings import TaskSettings
from grokadd.tasks.splits import Grouped, split_problems, stacked
from grokadd.tasks.task import Problems, Task, sorting_order
from grokadd.training.settings import TrainingSettings

Rows = NDArray[np.int64]


class Sampler(Protocol):
    def batch(self, step: int) -> Problems: ...

    def draw(self, steps: range) -> tuple[Problems, Rows]:
        """The same batches, in any order, as (steps, batch) places in a list of problems.

        Unless the task draws its problems, the list is always the whole training set as `stacked`
        has it, so a GPU needs to be sent only the places.
        """


def _sorted(problems: Problems) -> Problems:
    return problems[sorting_order(problems)]


class ShuffledEpochs:
    """Every problem once an epoch. A batch may span two epochs, so all have one size."""

    def __init__(self, problems: Problems, batch: int, seed: int) -> None:
        self.problems, self.size, self.seed = problems, batch, seed
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def _shuffled(self, epoch: int) -> Rows:
        if epoch != self._epoch:
            rng = np.random.default_rng([self.seed, epoch])
            self._epoch, self._order = epoch, rng.permutation(len(self.problems))
        return self._order

    def draw(self, steps: range) -> tuple[Problems, Rows]:
        count, start, stop = len(self.problems), steps.start * self.size, steps.stop * self.size
        parts = [
            self._shuffled(epoch)[max(start - epoch * count, 0) : stop - epoch * count]
            for epoch in range(start // count, -(-stop // count))
        ]
        return self.problems, np.concatenate(parts).reshape(len(steps), self.size)

    def batch(self, step: int) -> Problems:
        problems, (rows,) = self.draw(range(step, step + 1))
        return _sorted(problems[rows])


class WeightedCells:
    """Draws cells by weight, and `sharing` problems at a time with one first operand.

    a is drawn from its marginal and each b given a, so sharing leaves a problem's chance as it is.
    """

    def __init__(
        self, cells: Grouped, weights: dict[str, float], batch: int, sharing: int, seed: int
    ) -> None:
        self.problems, self.size, self.seed = stacked(cells), batch, seed
        self._order = order = sorting_order(self.problems)
        self._sorted = self.problems[order]
        self.shape = (-(-batch // sharing), sharing)
        self._sizes = {cell: len(rows) for cell, rows in cells.items()}
        self._cell_of = np.repeat(np.arange(len(cells)), list(self._sizes.values()))[order]
        self._weigh(weights)

    def _weigh(self, weights: dict[str, float]) -> None:
        chances = np.array([weights[cell] / size for cell, size in self._sizes.items()])
        mass = np.concatenate([[0], np.cumsum(chances[self._cell_of])])
        new_operand = 1 + np.flatnonzero(np.diff(self._sorted[:, 0]))
        self._inner_edges = mass[1:-1]
        self._operand_edges = mass[np.concatenate([[0], new_operand, [len(self.problems)]])]

    def reweighted(self, weights: dict[str, float]) -> "WeightedCells":
        other = copy(self)
        other._weigh(weights)
        return other

    def _sorted_rows(self, step: int) -> Rows:
        rng, edges = np.random.default_rng([self.seed, step]), self._operand_edges
        a = np.searchsorted(edges, edges[-1] * rng.random((self.shape[0], 1)), side="right") - 1
        draws = rng.uniform(edges[a], edges[a + 1], self.shape).ravel()[: self.size]
        return np.sort(np.searchsorted(self._inner_edges, draws, side="right"))

    def rows(self, step: int) -> Rows:
        return self._order[self._sorted_rows(step)]

    def draw(self, steps: range) -> tuple[Problems, Rows]:
        return self.problems, np.stack([self.rows(step) for step in steps])

    def batch(self, step: int) -> Problems:
        return self._sorted[self._sorted_rows(step)]


@dataclass(frozen=True)
class Switching:
    early: WeightedCells
    late: WeightedCells
    first_late_step: int

    def _at(self, step: int) -> WeightedCells:
        return self.early if step < self.first_late_step else self.late

    def draw(self, steps: range) -> tuple[Problems, Rows]:
        return self.early.problems, np.stack([self._at(step).rows(step) for step in steps])

    def batch(self, step: int) -> Problems:
        return self._at(step).batch(step)


class FreshDraws:
    """For a task with too many problems to list: it draws them, from groups chosen by weight."""

    def __init__(
        self, task: Task, weights: dict[str, float], batch: int, split_seed: int, seed: int
    ) -> None:
        self.task, self.size, self.split_seed, self.seed = task, batch, split_seed, seed
        self._groups = list(weights)
        self._chances = np.array(list(weights.values())) / sum(weights.values())

    def batch(self, step: int) -> Problems:
        rng = np.random.default_rng([self.seed, step])
        sizes = zip(self._groups, rng.multinomial(self.size, self._chances).tolist(), strict=True)
        drawn = [self.task.draw(group, size, self.split_seed, rng) for group, size in sizes if size]
        return _sorted(np.concatenate(drawn))

    def draw(self, steps: range) -> tuple[Problems, Rows]:
        problems = np.concatenate([self.batch(step) for step in steps])
        return problems, np.arange(len(problems)).reshape(len(steps), self.size)


def make_sampler(
    task: Task, data: TaskSettings, training: TrainingSettings, seed: int, origin: int = 0
) -> Sampler:
    """Over the training problems of `data`. Its step 0 is the run's step `origin`."""
    every_weight = zip(task.groups, training.cell_weights or [1.0] * len(task.groups), strict=True)
    weights = {cell: weight for cell, weight in every_weight if cell in data.cells}
    if task.drawn:
        return FreshDraws(task, weights, training.batch, data.split_seed, seed)
    problems = split_problems(task, "train", data.split_seed, data.cells, data.train_fraction)
    if training.cell_weights is None:
        return ShuffledEpochs(stacked(problems), training.batch, seed)
    early = WeightedCells(problems, weights, training.batch, training.group, seed)
    if training.late_cell_weights is None:
        return early
    late = early.reweighted(dict(zip(task.groups, training.late_cell_weights, strict=True)))
    return Switching(early, late, round((1 - training.late_share) * training.steps) - origin)
