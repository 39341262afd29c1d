"""Train the runs of a user's grid, and report them without running a model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grokadd.comparisons.grid import Grid, Point, reconciled, shown
from grokadd.comparisons.run_set import RunSet
from grokadd.comparisons.statistics import (
    LEARNING_COLUMNS,
    LEARNING_NOTE,
    RISEN,
    STAGES,
    Arrival,
    arrival,
    learning_cells,
    median_and_range,
    median_interval,
)
from grokadd.grokking.delays import measure_grokking
from grokadd.runs.folder import (
    EMBEDDINGS,
    Evaluation,
    RunResult,
    read_final,
    read_history,
    read_result,
)
from grokadd.runs.training import Options
from smoothrate._runkit.folder import REPORT, RESULT, provenance
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.presentation import (
    COLOURS,
    literal,
    new_figure,
    plain_text,
    save_figure,
    table,
    write_csv,
)
from smoothrate._runkit.resumable import completed
from smoothrate._runkit.storage import write_atomic, write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_FIGURE_SECONDS = 2.0
_METHOD = (
    "A figure is the median over seeds, with their range in brackets. Choose among settings by "
    "validation accuracy, which is that of the last evaluation's sample. The difference is in test "
    "accuracy, from the first row's within each seed. Its interval is that of the studies, from "
    f"the first {', '.join(map(str, STAGES))} seeds, and does not allow for the number of rows. "
    f"{LEARNING_NOTE}"
)


@dataclass(frozen=True)
class Ended:
    result: RunResult
    history: list[Evaluation]
    budget: int

    @property
    def test(self) -> float:
        return self.result["test"]["accuracy"] if self.result["test"] else 0.0

    @property
    def validation(self) -> float:
        return self.history[-1]["validation"]["accuracy"] if self.result["test"] else 0.0

    @property
    def curves(self) -> tuple[list[int], list[float], list[float]]:
        """Steps, training accuracy and test accuracy."""
        rows = self.history
        train, test = ([row[split]["accuracy"] for row in rows] for split in ("train", "test"))
        return [row["step"] for row in rows], train, test

    @property
    def arrival(self) -> Arrival:
        steps, _, test = self.curves
        return arrival(steps, test, RISEN, self.budget)

    def to_row(self) -> dict[str, Any]:
        steps, train, test = self.curves
        if all("unmirrored" in row for row in self.history):
            test = [row["unmirrored"]["accuracy"] for row in self.history]
        grokking = measure_grokking(steps, train, test) if self.history else None
        return {
            "status": self.result["status"],
            "validation": self.validation,
            "accuracy": self.test,
            "step_at_90": self.arrival.step,
            "learning": grokking and grokking.kind,
            "delay": grokking and grokking.delay,
        }


Seeds = dict[int, Ended]


def _read_point(grid: Grid, point: Point) -> Seeds:
    seeds = {}
    for seed in grid.seeds:
        if ((folder := grid.run_folder(point, seed)) / RESULT).exists():
            result = read_result(folder, plan := grid.runs[folder])
            history = read_history(folder, read_final(folder, EMBEDDINGS, result))
            seeds[seed] = Ended(result, history, plan.steps)
    return seeds


def _difference(grid: Grid, seeds: Seeds, first: Seeds) -> list[str]:
    if seeds is first:
        return ["", ""]
    paired = [
        100 * (seeds[seed].test - first[seed].test) if seed in seeds and seed in first else None
        for seed in grid.seeds
    ]
    interval = f"needs {min(STAGES)} seeds"
    if count := max((count for count in STAGES if count <= len(paired)), default=0):
        interval = "{:z.2f} to {:z.2f}".format(*median_interval(paired[:count]))
    return [median_and_range(paired, 2), interval]


def panel_columns(points: int, values: int) -> int:
    """Where they fit, each column keeps to one of the `values` of the last setting varied."""
    widest = 4 if points <= 16 else 8
    return min(points, widest // values * values or widest)


def _figure(labels: list[str], points: list[Seeds], columns: int) -> "Figure":
    rows = -(-len(points) // columns)
    figure = new_figure(max(6, 2.8 * columns), 1.1 + 2.3 * rows)
    for place, (label, seeds) in enumerate(zip(labels, points, strict=True), 1):
        axes = figure.add_subplot(rows, columns, place)
        for steps, train, test in (run.curves for run in seeds.values()):
            axes.plot(steps, train, "--", color=COLOURS[0], linewidth=1, label="training")
            axes.plot(steps, test, color=COLOURS[1], linewidth=1, label="test")
        axes.set_title(literal(label), fontsize=9, wrap=True)
        axes.set(ylim=(-0.02, 1.02), xlim=(0, None))
        axes.grid(alpha=0.25)
    lines = [line for axes in figure.axes for line in axes.lines][:2]
    if lines:
        figure.legend(handles=lines, loc="outside upper center", ncols=2, frameon=False)
    figure.supxlabel("step", fontsize="medium")
    figure.supylabel("accuracy, a line for each seed", fontsize="medium")
    return figure


def _listed(point: Point, names: list[str]) -> str:
    return ", ".join(f"{name.replace('_', '-')}={shown(point[name])}" for name in names)


def write_report(grid: Grid) -> str:
    """Returns the closing tables."""
    folder, points = grid.folder, grid.points
    ended = [_read_point(grid, point) for point in points]
    moving = [name for name, values in grid.varied.items() if len(values) > 1] or [*grid.varied]
    labels = [_listed(point, moving) for point in points]
    accuracy, learning = [], []
    for label, seeds in zip(labels, ended, strict=True):
        runs = seeds.values()
        validation = median_and_range((100 * run.validation for run in runs), 2)
        test = median_and_range((100 * run.test for run in runs), 2)
        accuracy.append([label, validation, test, *_difference(grid, seeds, ended[0])])
        finals, arrivals = [run.test for run in runs], [run.arrival for run in runs]
        learning.append([label, *learning_cells(finals, arrivals)])
    fixed = _listed(points[0], [name for name in grid.varied if name not in moving])
    closing = [
        f"{grid.repeats} seed(s){f', with {plain_text(fixed)}' if fixed else ''}. {_METHOD}",
        table(["setting", "validation, %", "test, %", "difference, points", "interval"], accuracy),
        table(["setting", *LEARNING_COLUMNS], learning),
    ]
    if missing := [run.name for run in grid.runs if not (run / RESULT).exists()]:
        closing.append(f"Unfinished, and left out: {plain_text(', '.join(missing))}.")

    rows = [
        {name: shown(value) for name, value in point.items()} | {"seed": seed} | run.to_row()
        for point, seeds in zip(points, ended, strict=True)
        for seed, run in seeds.items()
    ]
    if rows:
        write_csv(folder / "runs.csv", list(rows[0]), (list(row.values()) for row in rows))
    columns = panel_columns(len(points), len(grid.varied[moving[-1]]))
    save_figure(_figure(labels, ended, columns), folder / "sweep")
    write_atomic(
        folder / REPORT, "\n\n".join(["# A sweep", "![sweep](sweep.png)", *closing]) + "\n"
    )
    facts = provenance(folder, (run.result for seeds in ended for run in seeds.values()))
    write_json(folder / RESULT, {"runs": rows, "missing": missing} | facts)
    return "\n\n".join(closing)


class Sweep(RunSet):
    def __init__(self, grid: Grid, resources: Resources, options: Options) -> None:
        super().__init__(grid.folder, grid.runs, resources, options)
        self.grid = grid

    def checked_config(self) -> dict[str, Any]:
        self.grid = reconciled(self.grid)
        self.runs = self.grid.runs
        super().checked_config()
        return self.grid.to_config()

    def dry_run(self, start_up: float) -> str:
        return self.describe(start_up, _FIGURE_SECONDS)

    def train(self) -> str:
        """Returns the closing tables."""
        with completed([self], self.resources, "runs"):
            super().checked_config()  # a source may have changed meanwhile
            return write_report(self.grid)
