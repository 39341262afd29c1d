"""Time the readers of users' files, beside a plain parser on the same file.

python -m benchmarks.readers
"""

import csv
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from grokadd.readers.matrix_file import read_matrix
from grokadd.readers.problem_file import read_problems
from smoothrate._runkit.presentation import table
from smoothrate.readers.curve_table import Columns, read_curves


def _seconds(read: Callable[[Path], object], path: Path) -> float:
    """The least CPU time of three readings."""
    times = []
    for _ in range(3):
        start = time.process_time()
        read(path)
        times.append(time.process_time() - start)
    return min(times)


def _plain(path: Path) -> list[list[str]]:
    with path.open(newline="") as file:
        return list(csv.reader(file))


def main() -> None:
    matrix = np.random.default_rng(0).standard_normal((100, 4096))
    prose = "Some words, and no sums at all in this line.\n"
    cases: dict[str, tuple[str, Callable[[Path], object]]] = {
        "a matrix, 100 × 4,096": (
            "\n".join(",".join(map(str, row)) for row in matrix),
            lambda path: read_matrix(path, None, None),
        ),
        "a curve, 100,000 rows": (
            "step,loss\n" + "".join(f"{n},{n**-0.3}\n" for n in range(1, 100_001)),
            lambda path: read_curves(path, Columns()),
        ),
        "prose, 50,000 lines": (prose * 50_000 + "1+1\n", read_problems),
        "prose, 100,000 lines": (prose * 100_000 + "1+1\n", read_problems),
    }
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (text, read) in cases.items():
            (path := Path(folder, "input.csv")).write_text(text)
            ours, plain = _seconds(read, path), _seconds(_plain, path)
            rows.append([name, f"{ours:.1f}", f"{ours / plain:.0f}"])
    print(table(["input", "CPU seconds", "times csv.reader"], rows))


if __name__ == "__main__":
    main()
