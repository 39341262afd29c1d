"""The arms of the studies: each is a run's settings. Studies that need the same arm share it."""

from typing import Any

from grokadd.models.config import EMBEDDING_SCALES
from grokadd.tasks.published import DEPTH
from grokadd.tasks.settings import CELLS, IMBALANCED_MIX
from grokadd.training.settings import PATTERNS

BASELINE = "64x4"
SHAPES = {f"{width}x{layers}": (width, layers) for width, layers in DEPTH}

# The fractions that leave these cells as many training problems as 2d+2d has.
EQUAL_SIZE = {"2d+3d": 0.1, "3d+2d": 0.1, "3d+3d": 0.01}
IMBALANCED = (*IMBALANCED_MIX, "mix")
SAME_DIGIT = ("2d+2d", "3d+3d")  # 1d+1d has 80 training problems, and 10 to test

# From the study recipe towards the paper's; each level keeps the changes before it.
_ADAMW: dict[str, Any] = {"optimizer": "adamw", "lr": 0.003}
BRIDGE = {
    "adamw": _ADAMW,
    "dropout": _ADAMW | {"dropout": 0.1},
    "every-token": _ADAMW | {"dropout": 0.1, "recipe_values": {"answer_only": False}},
}
_VARIANTS: dict[str, dict[str, Any]] = {"free": {"curriculum": "free"}, "r2l": {"tokens": "r2l"}}

ARMS: dict[str, dict[str, Any]] = {
    **{arm: {"width": width, "layers": layers} for arm, (width, layers) in SHAPES.items()},
    **{cell: {"cells": (cell,)} for cell in CELLS},
    "mix": {"cells": IMBALANCED_MIX},
    **{f"{c}-small": {"cells": (c,), "train_fraction": f} for c, f in EQUAL_SIZE.items()},
    "frozen": {"curriculum": "frozen"},
    **_VARIANTS,
    "grokking": {"recipe": "grokking", "cells": ("2d+2d",), "layers": 2, "train_fraction": 0.28},
    **{pattern: {"embedding": pattern} for pattern in PATTERNS},
    "helix-frozen": {"embedding": "helix", "freeze_embedding": True},
    **{f"scale-{scale}": {"embedding_scale": scale} for scale in EMBEDDING_SCALES},
    **BRIDGE,
    **{
        f"{level}-{name}": changes | variant
        for level, changes in BRIDGE.items()
        for name, variant in _VARIANTS.items()
    },
}
