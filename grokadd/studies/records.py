"""A run's record: all that a study's report reads, in a few kilobytes and without weights.

A study resumes from its records, so pieces from several machines merge by copying them together.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from grokadd.analysis.helix_fit import circular_share, fit_helix
from grokadd.config.plan import RunPlan
from grokadd.storage.run import Run, learning_curves
from grokadd.studies.outcomes import PATCHED_PERIODS, Outcome
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import differences
from smoothrate._runkit.settings import build
from smoothrate._runkit.storage import FORMAT, DamagedFile, read_json, write_atomic

_HELIX = ("r2", "r2_paper", "linear", "circular", "p_value", "importance")
_MACHINE = ("versions", "platform", "device", "wall_seconds")


def _curves(run: Run) -> dict[str, tuple[float, ...]]:
    curves = learning_curves(run, run.settings.cells)
    curves["loss"] = [row["loss"] for row in run.history]
    curves["circular"] = [circular_share(run.embeddings(row["step"])) for row in run.history]
    for cell in run.task.groups:
        counts = (row["test"]["cells"][cell] for row in run.history)
        curves[cell] = [count["correct"] / count["total"] for count in counts]
    return {name: tuple(round(value, 6) for value in curve) for name, curve in curves.items()}


def _helix(run: Run, stored: dict[str, Any]) -> dict[str, Any]:
    """An early run has no verdict stored."""
    tests = stored.get("periodicity") or fit_helix(run.embeddings(), [10]).periodicity
    return {name: stored[name] for name in _HELIX} | {"verdict": tests[0]["verdict"]}


def _training_set(run: Run) -> tuple[int, int]:
    problems, task = run.problems("train"), run.task
    seen = np.bincount(task.encode(problems).tokens.ravel(), minlength=task.vocabulary)
    return len(problems), int((seen[list(task.number_tokens)] == 0).sum())


def outcome_of(run: Run, patched: bool, drawn: bool) -> Outcome:
    """Of a run that has ended. `patched` runs the interventions; `drawn` keeps the embeddings."""
    assert run.result is not None
    result: dict[str, Any] = dict(run.result)
    whole = bool(result["test"] and result["helix"])
    periods = PATCHED_PERIODS if whole and patched else {}
    return Outcome(
        cells=run.settings.cells,
        budget=run.plan.steps,
        steps=result["steps"],
        phase_change=run.plan.phase_change,
        epoch_steps=run.plan.epoch_steps,
        training_set=_training_set(run),
        curves=_curves(run),
        test={k: result["test"][k] for k in ("correct", "total", "mse", "cells")} if whole else {},
        helix=_helix(run, result["helix"]) if whole else {},
        patching={name: run.patch_helix(chosen) for name, chosen in periods.items()},
        embeddings=run.embeddings().astype(float).round(4).tolist() if whole and drawn else (),
        machine={name: result[name] for name in _MACHINE},
        produced_by=run.plan.stamp(),
    )


def write_record(path: Path, outcome: Outcome) -> None:
    path.parent.mkdir(exist_ok=True)
    content = {"format": FORMAT, **asdict(outcome)}
    write_atomic(path, json.dumps(content, allow_nan=False, separators=(",", ":")) + "\n")


def read_record(path: Path, plan: RunPlan) -> Outcome | None:
    """None if there is none. Refuses one that other settings than the plan's produced."""
    if not path.exists():
        return None
    content = read_json(path)
    try:
        outcome = build(Outcome, content)
    except InputError as error:
        raise DamagedFile(f"{path} is damaged ({error}); restore or delete it") from None
    shared = {name: value for name, value in plan.stamp().items() if name in outcome.produced_by}
    if changes := list(differences(outcome.produced_by, shared)):
        name, held, value = changes[0]
        raise InputError(
            f"{path} comes from other settings than this study's ({name} was {held!r}, and is "
            f"{value!r}); restore config.json, or take that record out"
        )
    return outcome
