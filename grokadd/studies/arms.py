"""The arms of the studies: each is a run's settings. Studies that need the same arm share it."""

from typing import Any

from grokadd.reports.published import DEPTH
from grokadd.tasks.names import CELLS, IMBALANCED_MIX

BASELINE = "64x4"

# The fractions that leave these cells as many training problems as 2d+2d has.
EQUAL_SIZE = {"2d+3d": 0.1, "3d+2d": 0.1, "3d+3d": 0.01}

ARMS: dict[str, dict[str, Any]] = {
    **{f"{width}x{layers}": {"width": width, "layers": layers} for width, layers in DEPTH},
    **{cell: {"cells": (cell,)} for cell in CELLS},
    "mix": {"cells": IMBALANCED_MIX},
    **{f"{c}-small": {"cells": (c,), "train_fraction": f} for c, f in EQUAL_SIZE.items()},
    "frozen": {"curriculum": "frozen"},
    "free": {"curriculum": "free"},
    "r2l": {"tokens": "r2l"},
    "grokking": {"recipe": "grokking", "cells": ("2d+2d",), "layers": 2, "train_fraction": 0.28},
}
