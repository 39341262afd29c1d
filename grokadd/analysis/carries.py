"""Accuracy by which columns carry, after Quirke and Barez (2024)."""

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.problems import OPERANDS, Ids

_COLUMNS = {"units": 10, "tens": 100, "hundreds": 1000}


def carry_counts(ids: Ids, correct: NDArray[np.bool_], operation: str) -> dict[str, dict[str, int]]:
    """Under subtraction, by the borrows of the larger less the smaller. Products have none."""
    if operation == "mul":
        return {}
    low, high = np.sort(np.divmod(ids, OPERANDS), axis=0)
    patterns = sum(
        (high % unit + low % unit >= unit if operation == "add" else high % unit < low % unit) << i
        for i, unit in enumerate(_COLUMNS.values())
    )
    return {
        ", ".join(name for i, name in enumerate(_COLUMNS) if pattern >> i & 1) or "none": {
            "correct": int(correct[patterns == pattern].sum()),
            "total": int(np.sum(patterns == pattern)),
        }
        for pattern in np.unique(patterns).tolist()
    }
