"""The readers of users' files, beside a parser that checks and converts nothing."""

import csv
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import Setup, race, row
from grokadd.geometry.matrix_file import read_matrix
from grokadd.tasks.problem_file import read_problems
from smoothrate.curves.table import ColumnChoices, read_curves


def _plain(path: Path) -> list[list[str]]:
    with path.open(newline="") as file:
        return list(csv.reader(file))


def against_csv(setup: Setup) -> Iterator[list[str]]:
    matrix = np.random.default_rng(0).standard_normal((100, 4096))
    prose = "Some words, and no sums at all in this line.\n"
    cases: dict[str, tuple[str, Callable[[Path], object]]] = {
        "read a matrix, 100 × 4,096": (
            "\n".join(",".join(map(str, values)) for values in matrix),
            partial(read_matrix, tensor=None, count=None),
        ),
        "read a curve, 100,000 rows": (
            "step,loss\n" + "".join(f"{n},{n**-0.3}\n" for n in range(1, 100_001)),
            partial(read_curves, asked=ColumnChoices()),
        ),
        "read prose, 50,000 lines": (prose * 50_000 + "1+1\n", read_problems),
        "read prose, 100,000 lines": (prose * 100_000 + "1+1\n", read_problems),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (text, read) in cases.items():
            (path := Path(folder, "input.csv")).write_text(text)
            ours, peer = race(setup.rounds, partial(read, path), partial(_plain, path))
            yield row(name, "csv.reader", ours, peer, None)
