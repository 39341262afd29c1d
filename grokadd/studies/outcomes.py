"""What a study needs to know of each finished run."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from grokadd.analysis.grokking import Grokking, first_step_at, measure_grokking
from grokadd.analysis.helix_fit import circular_share
from grokadd.analysis.scoring import Scores
from grokadd.storage.files import PATCHING
from grokadd.storage.records import RunResult
from grokadd.storage.run import Run, learning_curves, load_run
from grokadd.tasks.task import Count
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import RESULT
from smoothrate._runkit.storage import read_json

PATCHED_PERIODS = {"10": [10.0], "2, 5, 10, 100": [2.0, 5.0, 10.0, 100.0]}


@dataclass(frozen=True)
class Outcome:
    """Read from a run's records; no model is run. Accuracies are fractions of 1."""

    run: Run
    result: RunResult
    test: Scores
    helix: dict[str, Any]
    patching: dict[str, Any]  # by the names of `PATCHED_PERIODS`; empty if it was not patched

    @property
    def cells(self) -> tuple[str, ...]:
        return self.run.settings.cells

    def accuracy(self, *cells: str) -> float:
        """On the whole test set, or on some cells of it."""
        counts: list[Count] = [self.test["cells"][cell] for cell in cells] or [self.test]
        return sum(count["correct"] for count in counts) / sum(count["total"] for count in counts)

    @cached_property
    def curves(self) -> dict[str, list[float]]:
        """On the cells that it was trained on."""
        circle = [circular_share(self.run.embeddings(row["step"])) for row in self.run.history]
        return learning_curves(self.run, self.cells) | {"circular": circle}

    @cached_property
    def grokking(self) -> Grokking:
        return measure_grokking(self.curves["step"], self.curves["train"], self.curves["test"])

    @property
    def sharpness(self) -> float:
        """0 if test accuracy never rose."""
        return self.grokking.test.sharpness if self.grokking.test else 0.0

    def step_at(self, level: float, *cells: str) -> int:
        """The first evaluation with this test accuracy; the last, if none has it."""
        curves = learning_curves(self.run, cells or self.cells)
        return first_step_at(curves["step"], curves["test"], level)

    @property
    def training_set(self) -> tuple[int, int]:
        """Its size, and how many number tokens occur nowhere in it."""
        problems, task = self.run.problems("train"), self.run.task
        seen = np.bincount(task.encode(problems).tokens.ravel(), minlength=task.vocabulary)
        return len(problems), int((seen[list(task.number_tokens)] == 0).sum())


Seed = dict[str, Outcome]  # one seed's runs, by arm
Runs = dict[str, list[Outcome]]  # every seed's run, by arm


def read_outcome(folder: Path) -> Outcome | None:
    """None if the run is unfinished or diverged."""
    if not (folder / RESULT).exists():
        return None
    run = load_run(folder)
    if not (run.result and run.result["test"] and run.result["helix"]):
        return None
    patching = {}
    with suppress(InputError):
        patching = read_json(folder / PATCHING)
    return Outcome(run, run.result, run.result["test"], run.result["helix"], patching)
