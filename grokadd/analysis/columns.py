"""The decimal digits and carries of problems, and pairs of problems that differ in one of them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from grokadd.analysis.aligned import Aligned
from grokadd.tasks.task import Problems

PLACES = {"units": 1, "tens": 10, "hundreds": 100, "thousands": 1000}
MIN_PAIRS = 10

Labels = NDArray[np.int64]


@dataclass(frozen=True)
class Pairs:
    """Activations are copied from each `source` into its `base`. Their replies differ."""

    base: Aligned
    source: Aligned


def _digit(numbers: NDArray[np.int64], unit: int) -> Labels:
    return (abs(numbers) // unit % 10).astype(np.int64)


def carry_kind(sample: Aligned) -> str | None:
    """Sums have a "carry", differences a "borrow", and other answers neither."""
    if sample.problems.shape[1] < 2:
        return None
    answers, (a, b) = sample.task.answers(sample.problems), sample.problems.T[:2]
    if (answers == a + b).all():
        return "carry"
    return "borrow" if (answers == a - b).all() else None


def _carries(problems: Problems, kind: str | None) -> dict[str, Labels]:
    """Out of each column. Borrows are those of the larger operand minus the smaller."""
    if kind is None:
        return {}
    low, high = problems[:, :2].min(axis=1), problems[:, :2].max(axis=1)
    carries = {}
    for place, unit in PLACES.items():
        lower, upper = low % (10 * unit), high % (10 * unit)
        passed = lower + upper >= 10 * unit if kind == "carry" else upper < lower
        carries[f"{place} {kind}"] = passed.astype(np.int64)
    return carries


def features(sample: Aligned, kind: str | None) -> dict[str, Labels]:
    """Each digit of the operands, each carry of this `kind`, and each digit of the answer."""
    operands = zip(sample.task.operand_names, sample.problems.T, strict=True)
    answers = sample.task.answers(sample.problems)
    return {
        **{
            f"{name} {place}": _digit(numbers, unit)
            for name, numbers in operands
            for place, unit in PLACES.items()
        },
        **_carries(sample.problems, kind),
        **{f"answer {place}": _digit(answers, unit) for place, unit in PLACES.items()},
    }


def _shifted(numbers: NDArray[np.int64], unit: int, shift: Labels | int) -> NDArray[np.int64]:
    digit = _digit(numbers, unit)
    return numbers + ((digit + shift) % 10 - digit) * unit


def _pairs(sample: Aligned, sources: Problems, wanted: NDArray[np.bool_], size: int) -> Pairs:
    low, high = sample.problems.min(axis=0), sample.problems.max(axis=0)
    rows = np.flatnonzero(wanted & ((low <= sources) & (sources <= high)).all(axis=1))
    if len(rows):
        rows = rows[sample.fits(sources[rows])]
    if len(rows):
        replies = replace(sample, problems=sources[rows]).replies
        rows = rows[(replies != sample.replies[rows]).any(dim=1).numpy()]
    return Pairs(sample[rows[:size]], replace(sample, problems=sources[rows[:size]]))


def contrasts(sample: Aligned, size: int, rng: np.random.Generator) -> dict[str, Pairs]:
    """Up to `size` pairs for each digit of an operand and for each carry.

    A digit's pairs differ in that digit and in no carry. A carry's pairs have both digits of its
    column moved by 5, so that the answer's digit there stays and only the carry out of it changes.
    """
    kind, found = carry_kind(sample), {}
    carries = _carries(sample.problems, kind)
    for operand, name in enumerate(sample.task.operand_names):
        for place, unit in PLACES.items():
            sources, shifts = sample.problems.copy(), rng.integers(1, 10, len(sample))
            sources[:, operand] = _shifted(sources[:, operand], unit, shifts)
            same = np.ones(len(sample), bool)
            for carry, labels in _carries(sources, kind).items():
                same &= labels == carries[carry]
            found[f"{name} {place}"] = _pairs(sample, sources, same, size)
    for name, unit in zip(carries, PLACES.values(), strict=False):
        sources = sample.problems.copy()
        sources[:, :2] = _shifted(sources[:, :2], unit, 5)
        found[name] = _pairs(sample, sources, _carries(sources, kind)[name] != carries[name], size)
    return {name: pairs for name, pairs in found.items() if len(pairs.base) >= MIN_PAIRS}
