"""What a study needs to know of each finished run."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from grokadd.analysis.grokking import Grokking, first_step_at, measure_grokking
from grokadd.analysis.helix_fit import circular_share
from grokadd.storage.run import Run, learning_curves, load_run
from grokadd.studies.design import Design
from grokadd.tasks.problems import Task, in_cells, split_problems
from grokadd.tasks.tokens import NUMBER_TOKENS
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import RESULT
from smoothrate._runkit.storage import read_json, write_json

PATCHED_PERIODS = {"10": [10.0], "2, 5, 10, 100": [2.0, 5.0, 10.0, 100.0]}


@cache
def _training_set(
    task: Task, seed: int, fraction: float, cells: tuple[str, ...]
) -> tuple[int, int]:
    ids = in_cells(split_problems(seed, fraction)["train"], cells)
    seen = np.bincount(task.sequences()[ids].ravel(), minlength=NUMBER_TOKENS)[:NUMBER_TOKENS]
    return len(ids), int((seen == 0).sum())


@dataclass(frozen=True)
class Outcome:
    """Accuracies are shares of 1."""

    run: Run
    result: dict[str, Any]

    @property
    def cells(self) -> tuple[str, ...]:
        return self.run._plan.settings.cells

    def accuracy(self, *cells: str) -> float:
        """On the whole test set, or on some cells of it."""
        counts = [self.result["test"]["cells"][cell] for cell in cells] or [self.result["test"]]
        return sum(count["correct"] for count in counts) / sum(count["total"] for count in counts)

    @property
    def helix(self) -> dict[str, Any]:
        return self.result["helix"]

    @cached_property
    def curves(self) -> dict[str, list[float]]:
        """On the cells that it was trained on."""
        helix = [row["helix_r2"] for row in self.run.history]
        circle = [circular_share(self.run.embeddings(row["step"])) for row in self.run.history]
        return learning_curves(self.run, self.cells) | {"helix_r2": helix, "circular": circle}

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
        s = self.run._plan.settings
        return _training_set(Task(s.operation, s.tokens), s.split_seed, s.train_fraction, s.cells)

    @cached_property
    def patching(self) -> dict[str, Any]:
        """By periods. It takes seconds, so the run's folder keeps it."""
        path = self.run.folder / "patching.json"
        with suppress(InputError):
            return read_json(path)
        found = {name: self.run._intervene(periods) for name, periods in PATCHED_PERIODS.items()}
        write_json(path, found)
        return found


Seed = dict[str, Outcome]  # one seed's runs, by arm


def read_outcomes(design: Design, arms: list[str]) -> dict[int, Seed]:
    """Runs that are unfinished or diverged are absent."""
    seeds: dict[int, Seed] = {seed: {} for seed in design.seeds}
    for seed, found in seeds.items():
        for arm in arms:
            if (design.run_folder(arm, seed) / RESULT).exists():
                run = load_run(design.run_folder(arm, seed))
                if run.result and run.result["helix"]:
                    found[arm] = Outcome(run, run.result)
    return seeds
