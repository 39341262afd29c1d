"""What an evaluation measures of a model as it trains: one row of a run's history."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grokadd.geometry.fit import helix_r2
from grokadd.grokking.progress import cross_entropy, fourier_measures, sampled_pairs
from grokadd.models.engines import Engine
from grokadd.models.scoring import CardExam, Exam, exams, mark
from grokadd.runs.folder import SplitScores
from grokadd.runs.plan import RunPlan
from grokadd.tasks.lineage import unseen
from grokadd.tasks.modular import Modular
from grokadd.tasks.splits import Grouped, only, stacked
from grokadd.tasks.task import Count, Marks, Problems, Sequences, count

PROBES = 200  # problems of each cell and split, at an evaluation
_LONG_PROBES = 50  # and of each length beyond training


class Evaluator:
    """`labelled` spells training problems with the answers that they are trained on.

    Training is scored on those, so that memorising the noisy ones shows.
    """

    def __init__(
        self,
        plan: RunPlan,
        engine: Engine,
        splits: dict[str, Grouped],
        labelled: Callable[[Problems], Sequences],
    ) -> None:
        self._plan, self._task, self._engine = plan, plan.task, engine
        self._splits, self._labelled = splits, labelled
        self.probes = {
            split: {cell: rows[: plan.task.probes or PROBES] for cell, rows in cells.items()}
            for split, cells in splits.items()
        }

    @cached_property
    def _spelled(self) -> dict[str, Sequences]:
        return {
            split: (self._labelled if split == "train" else self._task.encode)(stacked(cells))
            for split, cells in self.probes.items()
        }

    @cached_property
    def _exams(self) -> dict[str, Exam | CardExam]:
        wanted, training = dict(self._spelled), self._plan.training
        if training.early_stop:
            problems = stacked(only(self._splits["validation"], self._plan.data.cells))
            wanted["early stop"] = self._task.encode(problems).scoring(training.answer_only)
        return exams(self._engine, wanted)

    def validation_loss(self) -> float:
        """What the early stop watches: on all validation problems of the trained cells."""
        return self._exams["early stop"].mean_loss()

    def measure(self, embedding: Tensor) -> dict[str, Any]:
        """The entries of a row that depend on the weights alone."""
        row: dict[str, Any] = {
            "helix_r2": helix_r2(embedding) if embedding.diff(dim=0).any() else 0.0,
            "weight_norm": self._weight_norm(),
        }
        if isinstance(self._task, Modular):
            with np.errstate(all="ignore"):  # divergence is read from the losses
                row |= self._modular_measures(self._task, embedding)
        else:
            row |= self._accuracies({split: self._exams[split].marks() for split in self.probes})
        if self._plan.data.test_digits is not None:
            row["beyond"] = self.score_beyond(_LONG_PROBES)
        return row

    def _weight_norm(self) -> float:
        weights = (p.detach() for p in self._engine.model.parameters())
        sizes = [(p.abs() if p.is_complex() else p).flatten() for p in weights]
        return torch.cat(sizes).double().norm().item()

    @cached_property
    def _unmirrored(self) -> Marks:
        return self._plan.unmirrored(stacked(self.probes["test"]))

    def _accuracies(self, marks: dict[str, Marks]) -> dict[str, Any]:
        found = {split: self._scores(split, correct) for split, correct in marks.items()}
        if self._unmirrored.any():
            found["unmirrored"] = self._scores("test", marks["test"], self._unmirrored)
        return found

    def _scores(self, split: str, correct: Marks, counted: Marks | None = None) -> SplitScores:
        """Of the split's probes, or the `counted` ones. Each stands for its share of its cell."""
        cells, sizes, start = {}, [], 0
        for cell, probes in self.probes[split].items():
            part = slice(start, start := start + len(probes))
            if len(marks := correct[part] if counted is None else correct[part][counted[part]]):
                cells[cell] = count(marks)
                sizes.append(len(self._splits[split][cell]) * len(marks) / len(probes))
        accuracies = [each["correct"] / each["total"] for each in cells.values()]
        return {"accuracy": float(np.average(accuracies, weights=sizes)), "cells": cells}

    @cached_property
    def _modular_pairs(self) -> tuple[NDArray[np.int64], Sequences]:
        """All that an evaluation reads, as a·p + b in order, and spelled."""
        task = cast(Modular, self._task)
        pairs = np.concatenate([*map(stacked, self.probes.values()), sampled_pairs(task)])
        known = np.unique(pairs @ (task.modulus, 1))
        return known, task.encode(np.column_stack(divmod(known, task.modulus)))

    def _modular_measures(self, task: Modular, embedding: Tensor) -> dict[str, Any]:
        """Accuracies, losses and progress measures read the same pairs, so one pass serves all."""
        probes = {split: stacked(cells) for split, cells in self.probes.items()}
        known, spelled = self._modular_pairs
        table = self._engine.logits(spelled)

        def logits(pairs: Problems) -> Any:
            return table[np.searchsorted(known, pairs @ (task.modulus, 1))]

        given = {split: (logits(probes[split]), self._spelled[split].targets()) for split in probes}
        row = self._accuracies({s: each.argmax(1) == true for s, (each, true) in given.items()})
        for split in ("train", "test"):
            row[split]["loss"] = cross_entropy(*given[split])
        return row | dict(fourier_measures(logits, task, embedding.numpy(), probes["train"]))

    @cached_property
    def _beyond(self) -> Grouped:
        """`Task.beyond`, less the kinds and problems that were trained on after all."""
        plan = self._plan
        kinds = {cell for each in plan.ancestors for cell in each.settings.cells}
        found = self._task.beyond(plan.data.split_seed)
        return unseen(
            plan.lineage, {name: rows for name, rows in found.items() if name not in kinds}
        )

    def score_beyond(self, most: int | None = None) -> dict[str, Count]:
        parts = ((name, rows[:most]) for name, rows in self._beyond.items() if len(rows))
        return {name: count(mark(self._engine, self._task, rows)) for name, rows in parts}
