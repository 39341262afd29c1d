"""Each study's tables: our median over seeds with its range, and the paper's in parentheses."""

from collections import Counter
from collections.abc import Callable
from functools import reduce
from typing import Any

from grokadd.comparisons.outcomes import PATCHED_PERIODS, ByArm, Outcome
from grokadd.comparisons.statistics import HALF, arrival_cells, arrival_columns, median_and_range
from grokadd.paper.arms import SHAPES
from grokadd.tasks import published
from grokadd.tasks.settings import CELLS

Table = tuple[list[str], list[list[object]]]
Value = Callable[[Outcome], float | None]

_ABLATION = ("variance", "removed", "kept")
_HELIX = ["circles", "on the circle, %", "r2", "r2_paper", "importance"]
_LEARNING = ["learning", "test midpoint, step", "delay, steps", "delay, epochs", "sharpness"]


def _figure(runs: list[Outcome], value: Value, digits: int, theirs: object = None) -> str:
    ours = median_and_range(map(value, runs), digits)
    return ours if theirs is None else f"{ours} ({theirs})"


def _percent(runs: list[Outcome], cells: tuple[str, ...], theirs: object = None) -> str:
    return _figure(runs, lambda run: 100 * run.accuracy(*cells), 1, theirs)


def _helix(runs: list[Outcome], arm: str) -> list[str]:
    r2, importance = published.HELIX.get(arm, (None, None))
    return [
        f"{sum(run.helix['verdict'] == 'circle' for run in runs)} of {len(runs)}",
        _figure(runs, lambda run: 100 * run.helix["circular"], 1),
        _figure(runs, lambda run: run.helix["r2"], 3),
        _figure(runs, lambda run: run.helix["r2_paper"], 3, r2),
        _figure(runs, lambda run: run.helix["importance"][0], 1, importance),
    ]


def _learning(runs: list[Outcome], arm: str) -> list[str]:
    kinds = Counter(run.grokking.kind for run in runs)
    theirs = f" ({published.GROKKING[arm]})" if arm in published.GROKKING else ""

    def in_epochs(run: Outcome) -> float | None:
        delay = run.grokking.delay
        return None if delay is None else delay / run.epoch_steps

    return [
        ", ".join(f"{kind} ×{count}" for kind, count in kinds.most_common()) + theirs,
        _figure(runs, lambda run: run.grokking.test.midpoint if run.grokking.test else None, 0),
        _figure(runs, lambda run: run.grokking.delay, 0),
        _figure(runs, in_epochs, 1),
        _figure(runs, lambda run: run.sharpness or None, 1),
    ]


def depth(runs: ByArm, names: dict[str, str]) -> list[Table]:
    rows: list[list[object]] = []
    for arm, size in SHAPES.items():
        mine, (*accuracies, mse) = runs[arm], published.DEPTH[size]
        shown = [
            _percent(mine, *pair) for pair in zip(published.DEPTH_CELLS, accuracies, strict=True)
        ]
        rows.append([size, *shown, _figure(mine, lambda run: run.test["mse"], 1, mse)])
    return [(["width, layers", "1d+1d, %", "2d+2d, %", "3d+3d, %", "all, %", "MSE"], rows)]


def training_data(runs: ByArm, names: dict[str, str]) -> list[Table]:
    learning: list[list[object]] = []
    helices: list[list[object]] = []
    for arm in filter(runs.get, names):
        mine, (size, unseen) = runs[arm], runs[arm][0].training_set
        train = _figure(mine, lambda run: 100 * run.curves["train"][-1], 1)
        learning.append([names[arm], train, _percent(mine, mine[0].cells), *_learning(mine, arm)])
        helices.append([names[arm], f"{size:,}", unseen, *_helix(mine, arm)])
    return [
        (["trained on", "training, %", "test, %", *_LEARNING], learning),
        (["trained on", "problems", "tokens never seen", *_HELIX], helices),
    ]


def _by_cell(runs: ByArm, names: dict[str, str], quoted: bool) -> Table:
    cells = published.BY_CELL if quoted else {}
    rows: list[list[object]] = [
        [cell, *(_percent(runs[arm], (cell,), cells.get(arm, {}).get(cell)) for arm in names)]
        for cell in CELLS
    ]
    return ["test, %", *names.values()], rows


def curriculum(runs: ByArm, names: dict[str, str]) -> list[Table]:
    rows: list[list[object]] = [
        [name, _percent(runs[arm], (), published.ACCURACY[arm]), *_helix(runs[arm], arm)]
        for arm, name in names.items()
    ]
    return [(["training", "all, %", *_HELIX], rows), _by_cell(runs, names, quoted=True)]


def comparison(runs: ByArm, names: dict[str, str]) -> list[Table]:
    rows: list[list[object]] = [
        [name, _percent(runs[arm], ()), *_learning(runs[arm], arm), *_helix(runs[arm], arm)[:4]]
        for arm, name in names.items()
    ]
    return [(["training", "all, %", *_LEARNING, *_HELIX[:4]], rows)]


def starts(runs: ByArm, names: dict[str, str]) -> list[Table]:
    """With the circle through training, since a pattern that is erased has not been tested."""

    def circle_at_half(run: Outcome) -> float | None:
        if (step := run.arrival(HALF).step) is None:
            return None
        return 100 * run.curves["circular"][run.curves["step"].index(step)]

    rows: list[list[object]] = [
        [
            names[arm],
            *arrival_cells([run.arrival(HALF) for run in runs[arm]]),
            _figure(runs[arm], lambda run: 100 * run.curves["circular"][0], 1),
            _figure(runs[arm], circle_at_half, 1),
        ]
        for arm in filter(runs.get, names)
    ]
    circles = ["on the circle at first, %", f"on reaching {HALF:.0%}, %"]
    return [(["start", *arrival_columns(HALF), *circles], rows), *comparison(runs, names)]


def with_cells(runs: ByArm, names: dict[str, str]) -> list[Table]:
    return [*comparison(runs, names), _by_cell(runs, names, quoted=False)]


def patching(runs: ByArm, names: dict[str, str]) -> list[Table]:
    def percent(arm: str, *keys: str) -> str:
        def value(run: Outcome) -> float | None:
            found: Any = reduce(lambda part, key: part.get(key, {}), keys, run.patching)
            return None if found == {} else 100 * found

        return _figure(runs[arm], value, 1)

    ablations: list[list[object]] = []
    rotations: list[list[object]] = []
    for arm, name in names.items():
        for periods in PATCHED_PERIODS:
            row = [name, periods]
            for space in ("helix", "principal", "random", "matched"):
                parts = (percent(arm, periods, "ablation", space, key) for key in _ABLATION)
                ablations.append([*row, space, percent(arm, periods, "ablation", "intact"), *parts])
            moves = [("helix", "moved"), ("helix", "unchanged"), ("random", "moved")]
            rotations.append([*row, *(percent(arm, periods, "rotation", *keys) for keys in moves)])
    ablated = ["subspace", "intact, %", "its variance, %", "removed, %", "kept alone, %"]
    rotated = ["rotated to b + 1, %", "unchanged, %", "to b + 1 by a random move, %"]
    return [
        (["model", "periods", *ablated], ablations),
        (["model", "periods", *rotated], rotations),
    ]
