"""What a study needs to know of each run that has ended, read from its record alone."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grokadd.analysis.grokking import Grokking, measure_grokking
from grokadd.studies.statistics import Arrival, arrival

PATCHED_PERIODS = {"10": [10.0], "2, 5, 10, 100": [2.0, 5.0, 10.0, 100.0]}


@dataclass(frozen=True)
class Outcome:
    """Accuracies are fractions of 1. A diverged run has no `test`, `helix` or `patching`."""

    cells: tuple[str, ...]  # those that it was trained on
    budget: int  # the steps that it was given
    steps: int  # those that it took
    phase_change: int
    epoch_steps: float
    training_set: tuple[int, int]  # its size, and how many number tokens occur nowhere in it
    curves: dict[str, tuple[float, ...]]  # step, loss, train, test, circular, and each cell's test
    test: dict[str, Any]  # mse, and counts in all and by cell
    helix: dict[str, Any]  # at T = 10
    patching: dict[str, Any]  # by the names of `PATCHED_PERIODS`; empty if it was not patched
    embeddings: tuple[tuple[float, ...], ...]  # the final ones, only if a figure draws them
    machine: dict[str, Any]  # versions, platform, device and wall time
    produced_by: dict[str, Any]

    @property
    def diverged(self) -> bool:
        return not self.test

    def accuracy(self, *cells: str) -> float:
        """On the whole test set, or on some cells of it."""
        if self.diverged:
            return 0.0
        counts = [self.test["cells"][cell] for cell in cells] or [self.test]
        return sum(count["correct"] for count in counts) / sum(count["total"] for count in counts)

    def has_converged(self, tolerance: float, *cells: str) -> bool:
        """Whether test accuracy, on the trained cells or on these, has no more to give.

        It is within `tolerance` of 1, or its last fifth gains less than that on the fifth before.
        """
        cells, stopped_early = cells or self.cells, self.steps < self.budget
        if stopped_early or self.accuracy(*cells) > 1 - tolerance:
            return True
        sizes = [self.test["cells"][cell]["total"] for cell in cells]
        curve = np.average([self.curves[cell] for cell in cells], axis=0, weights=sizes)
        if len(curve) < 5:
            return False
        *_, before, last = np.array_split(curve, 5)
        return bool(last.mean() - before.mean() < tolerance)

    @cached_property
    def grokking(self) -> Grokking:
        return measure_grokking(self.curves["step"], self.curves["train"], self.curves["test"])

    @property
    def sharpness(self) -> float:
        """0 if test accuracy never rose."""
        return self.grokking.test.sharpness if self.grokking.test else 0.0

    def arrival(self, level: float, curve: str = "test") -> Arrival:
        """At this test accuracy, on the trained cells or on one cell."""
        return arrival(self.curves["step"], self.curves[curve], level, self.budget)


Seed = dict[str, Outcome]  # one seed's runs, by arm
Runs = dict[str, list[Outcome]]  # every seed's run, by arm
