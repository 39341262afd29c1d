"""Accuracy by which columns carry, after Quirke and Barez (2024)."""

import numpy as np

from grokadd.tasks.task import Count, Marks, Problems, count

_COLUMNS = {"units": 10, "tens": 100, "hundreds": 1000}


def _carrying_columns(pattern: int) -> str:
    return ", ".join(name for bit, name in enumerate(_COLUMNS) if pattern >> bit & 1) or "none"


def carry_counts(problems: Problems, correct: Marks, operation: str) -> dict[str, Count]:
    """Under subtraction, by the borrows of the larger minus the smaller. Products have none."""
    if operation == "mul":
        return {}
    low, high = np.minimum(*problems.T), np.maximum(*problems.T)
    patterns = np.zeros(len(problems), np.int64)  # a bit for each column
    for bit, unit in enumerate(_COLUMNS.values()):
        carry = high % unit + low % unit >= unit if operation == "add" else high % unit < low % unit
        patterns |= carry << bit
    return {
        _carrying_columns(pattern): count(correct[patterns == pattern])
        for pattern in np.unique(patterns).tolist()
    }
