"""A run's record: all that a study's report reads, in a few kilobytes and without weights.

A study resumes from its records, so pieces from several machines merge by copying them together.
"""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from grokadd import upgrade
from grokadd.comparisons.statistics import Arrival, arrival
from grokadd.geometry.fit import circular_share, fit_helix
from grokadd.grokking.delays import Grokking, Rise, measure_grokking
from grokadd.runs.plan import RunPlan
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import differences
from smoothrate._runkit.settings import build
from smoothrate._runkit.storage import FORMAT, DamagedFile, check_format, read_json, write_atomic

if TYPE_CHECKING:
    from grokadd.runs.run import Run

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
    curves: dict[str, tuple[float, ...]]  # step, loss, train, test, circular, each cell, …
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
        """On problems whose mirror was not trained, if the record has them."""
        test = self.curves.get("unmirrored", self.curves["test"])
        return measure_grokking(self.curves["step"], self.curves["train"], test)

    @cached_property
    def rise(self) -> Rise | None:
        """Of accuracy on all test problems, which is what the paper looks at."""
        return measure_grokking(self.curves["step"], self.curves["train"], self.curves["test"]).test

    @property
    def sharpness(self) -> float:
        """0 if test accuracy never rose."""
        return self.rise.sharpness if self.rise else 0.0

    def arrival(self, level: float, curve: str = "test") -> Arrival:
        """At this test accuracy, on the trained cells or on one cell."""
        return arrival(self.curves["step"], self.curves[curve], level, self.budget)


Seed = dict[str, Outcome]  # one seed's runs, by arm
ByArm = dict[str, list[Outcome]]  # every seed's run, by arm


_RECORDS, _TABLE = "records", "records.jsonl"
_HELIX = ("r2", "r2_paper", "linear", "circular", "p_value", "importance")
_MACHINE = ("versions", "platform", "device", "wall_seconds")


def curves_of(run: "Run") -> dict[str, tuple[float, ...]]:
    from grokadd.runs.run import learning_curves  # torch is slow to load, and no report needs it

    curves = learning_curves(run, run.settings.cells)
    curves["loss"] = [row["loss"] for row in run.history]
    curves["circular"] = [circular_share(run.embeddings(row["step"])) for row in run.history]
    for cell in run.task.groups:
        counts = (row["test"]["cells"][cell] for row in run.history)
        curves[cell] = [count["correct"] / count["total"] for count in counts]
    return {name: tuple(round(value, 6) for value in curve) for name, curve in curves.items()}


def _helix(run: "Run", stored: dict[str, Any]) -> dict[str, Any]:
    """With today's verdict, so that a study never mixes two tests."""
    (test,) = fit_helix(run.embeddings(), [10]).periodicity
    return {name: stored[name] for name in _HELIX} | {"verdict": test["verdict"]}


def _training_set(run: "Run") -> tuple[int, int]:
    problems, task = run.problems("train"), run.task
    seen = np.bincount(task.encode(problems).tokens.ravel(), minlength=task.vocabulary)
    return len(problems), int((seen[list(task.number_tokens)] == 0).sum())


def outcome_of(run: "Run", patched: bool, drawn: bool) -> Outcome:
    """Of a run that has ended. `patched` runs the interventions; `drawn` keeps the embeddings."""
    assert run.result is not None
    result: dict[str, Any] = dict(run.result)
    whole = bool(result["test"] and result["helix"])
    periods = PATCHED_PERIODS if whole and patched else {}
    return Outcome(
        cells=run.settings.cells,
        budget=run.plan.steps,
        steps=result["steps"],
        phase_change=run.plan.training.phase_change,
        epoch_steps=run.plan.epoch_steps,
        training_set=_training_set(run),
        curves=curves_of(run),
        test={k: result["test"][k] for k in ("correct", "total", "mse", "cells")} if whole else {},
        helix=_helix(run, result["helix"]) if whole else {},
        patching={name: run.patch_helix(chosen) for name, chosen in periods.items()},
        embeddings=run.embeddings().astype(float).round(4).tolist() if whole and drawn else (),
        machine={name: result[name] for name in _MACHINE},
        produced_by=run.plan.stamp(),
    )


def write_record(folder: Path, name: str, outcome: Outcome) -> None:
    (folder / _RECORDS).mkdir(exist_ok=True)
    write_atomic(folder / _RECORDS / f"{name}.json", _line(asdict(outcome)))


def _line(content: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **content}, allow_nan=False, separators=(",", ":")) + "\n"


def stored_records(folder: Path) -> dict[str, dict[str, Any]]:
    """By name: the lines of `records.jsonl`, and the files in `records/`."""
    found, table = {}, folder / _TABLE
    for number, line in enumerate(table.read_bytes().splitlines() if table.exists() else [], 1):
        try:
            content = json.loads(line)
            name, version = content.pop("name"), content.pop("format")
        except (ValueError, KeyError, AttributeError, TypeError):
            raise DamagedFile(
                f"line {number} of {table} is damaged; restore or delete it"
            ) from None
        check_format(table, version)
        found[name] = content
    return found | {path.stem: read_json(path) for path in (folder / _RECORDS).glob("[!.]*.json")}


def pack_records(folder: Path) -> None:
    """Gather a study's records in one table, for publication."""
    records = sorted(stored_records(folder).items())
    write_atomic(folder / _TABLE, "".join(_line({"name": name} | each) for name, each in records))
    for name, _ in records:
        (folder / _RECORDS / f"{name}.json").unlink(missing_ok=True)


def read_record(name: str, content: dict[str, Any], plan: RunPlan) -> Outcome:
    """Refuses one that other settings than the plan's produced."""
    try:
        outcome = build(Outcome, content)
    except InputError as error:
        raise DamagedFile(f"the record {name} is damaged ({error}); restore or delete it") from None
    stored = upgrade.stamp(outcome.produced_by)
    shared = {setting: value for setting, value in plan.stamp().items() if setting in stored}
    for setting, held, value in differences(stored, shared):
        raise InputError(
            f"the record {name} comes from other settings than this study's ({setting} was "
            f"{held!r}, and is {value!r}); restore config.json, or take that record out"
        )
    return outcome
