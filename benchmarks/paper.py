"""Rebuild the addition study's published tables and figures from its records."""

import csv
import json
import math
import shutil
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from grokadd.comparisons.outcomes import curves_of, pack_records
from grokadd.comparisons.settings import StudySettings
from grokadd.paper.arms import BASELINE
from grokadd.paper.design import design_for
from grokadd.paper.report import CLAIMS, write_report
from grokadd.paper.running import StudyFolder
from grokadd.runs import trainer
from grokadd.runs.plan import resolve
from grokadd.runs.recipes import PAPER, PAPER_SHORT
from grokadd.runs.run import Run
from grokadd.runs.training import Options, train
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.presentation import COLOURS, legend_entries, new_figure, write_csv

ROOT = Path(__file__).resolve().parent.parent
RESULTS, FIGURES = ROOT / "benchmarks/results/paper", ROOT / "docs/figures"
ALL_CELLS = RESULTS / "all-cells.csv"
# Each stored study, and those of its figures that the manual shows.
SHOWN = {
    "study": (
        "claims",
        *(f"table-{number}" for number in range(2, 7)),
        "depth-cells",
        "curriculum-helix",
        "cells",
    ),
    "short": (
        *(f"table-{number}" for number in (2, 3, 4, 6)),
        "depth",
        "depth-cells",
        "tokens",
        "cells",
        "curriculum",
        "curriculum-helix",
    ),
    "exact": (),
    "planted": ("planted",),
    "scale": ("scale",),
}


def open_study(folder: Path) -> StudyFolder:
    """With the settings that it has stored, and its records read."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    values = {each.name: config[each.name] for each in fields(StudySettings) if each.name in config}
    design = design_for(folder, config["studies"][0], values)
    study = StudyFolder(design, Resources(device="cpu"), Options())
    study.checked_config()
    return study


def draw_shortening() -> None:
    """Runs of the paper's recipe beside shortened ones, which share its learning rate × steps."""
    pilots: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for row in csv.DictReader((RESULTS / "shortening.csv").read_text("utf-8").splitlines()):
        point = int(row["step"]) * float(row["lr"]), 100 * float(row["test"])
        pilots[row["cell"], f"{int(row['steps']):,} steps of {row['batch']}"].append(point)
    exact, figure = open_study(RESULTS / "exact").outcomes, new_figure(8, 3.4)
    colours = dict(zip(dict.fromkeys(label for _, label in pilots), COLOURS, strict=False))
    for axes, cell in zip(figure.subplots(1, 2, sharey=True), ("1d+3d", "2d+2d"), strict=True):
        for curves in (run.curves for key, run in exact.items() if key.arm == cell):
            progress = [step * PAPER["lr"] for step in curves["step"]]
            axes.plot(progress, [100 * each for each in curves["test"]], "k", label="paper")
        for (own, label), points in pilots.items():
            if own == cell:
                axes.plot(*zip(*points, strict=True), color=colours[label], label=label)
        axes.set(title=cell, xlabel="learning rate × step")
    figure.axes[0].set_ylabel("test accuracy, %")
    figure.axes[0].legend(*legend_entries(figure), frameon=False)
    figure.savefig(FIGURES / "shortening.png", dpi=130)


def train_all_cells(folder: str, epochs: int) -> None:
    """Seed 0 of `paper` at (64, 4). It logs the loss that the early stop watches, but goes on."""
    steps = epochs * resolve({"recipe": "paper"}).check_every
    with patch.object(trainer, "STOP_GAIN", -math.inf):
        store_all_cells(train(folder, recipe="paper", steps=steps))


def store_all_cells(run: Run) -> None:
    validation = tuple(round(row["validation"]["loss"], 6) for row in run.history)
    curves = curves_of(run) | {"validation_loss": validation}
    write_csv(ALL_CELLS, list(curves), zip(*curves.values(), strict=True))


def read_all_cells() -> dict[str, list[float]]:
    columns = zip(*csv.reader(ALL_CELLS.read_text("utf-8").splitlines()), strict=True)
    return {name: list(map(float, values)) for name, *values in columns}


def early_stop(curves: dict[str, list[float]]) -> int:
    """The epoch at which the paper's rule ends a run that was evaluated once an epoch."""
    losses, window = curves["validation_loss"], trainer.STOP_EPOCHS
    return next(n for n in range(len(losses) + 1) if trainer.has_stalled(losses[:n], window))


def short_on_all_cells() -> list[dict[str, tuple[float, ...]]]:
    outcomes = open_study(RESULTS / "short").outcomes
    return [run.curves for key, run in outcomes.items() if key.arm == BASELINE]


def draw_all_cells() -> None:
    """The run of `paper` on all cells, beside every seed of `paper-short`."""
    exact, figure = read_all_cells(), new_figure(9, 3.8)
    losses, accuracies = figure.subplots(1, 2, sharex=True)
    for curves in short_on_all_cells():
        progress = np.multiply(curves["step"], PAPER_SHORT["lr"])
        losses.plot(progress, curves["loss"], color=COLOURS[1], label="paper-short", linewidth=1)
        accuracies.plot(progress, np.multiply(curves["test"], 100), color=COLOURS[1], linewidth=1)
    progress = np.multiply(exact["step"], PAPER["lr"])
    losses.plot(progress, exact["loss"], "k", label="paper")
    losses.plot(progress, exact["validation_loss"], color=COLOURS[0], label="its validation loss")
    accuracies.plot(progress, np.multiply(exact["test"], 100), "k")
    stop = progress[early_stop(exact) - 1]
    for axes in figure.axes:
        axes.axvline(stop, color="grey", ls=":", label="its early stop")
        axes.set(xlabel="learning rate × step", xscale="log", xlim=(0.2, 45))
    losses.set(ylabel="training loss", ylim=(1.55, 2.25))  # the first fall would hide the plateau
    accuracies.set_ylabel("test accuracy, %")
    figure.legend(*legend_entries(figure), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(FIGURES / "all-cells.png", dpi=130)


def publish() -> None:
    rows = []
    for name, figures in SHOWN.items():
        pack_records(RESULTS / name)
        with TemporaryDirectory() as scratch:
            for file in ("config.json", "records.jsonl"):
                shutil.copy(RESULTS / name / file, scratch)
            study = open_study(folder := Path(scratch))
            write_report(study.design, study.outcomes)
            for figure in figures:
                shutil.copy(
                    folder / f"{figure}.png",
                    FIGURES / f"{name}-{figure}.png".removeprefix(f"{figure}-"),
                )
            header, *claims = csv.reader((folder / CLAIMS).read_text("utf-8").splitlines())
        rows += [row for row in claims if int(row[header.index("seeds")])]
    with (RESULTS / CLAIMS).open("w", encoding="utf-8", newline="") as table:
        csv.writer(table, lineterminator="\n").writerows([header, *rows])
    draw_shortening()
    draw_all_cells()
