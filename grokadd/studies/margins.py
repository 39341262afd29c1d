"""The quantities that claims compare. A margin is positive if its claim is true of one seed."""

from collections.abc import Callable, Iterable

import numpy as np

from grokadd.analysis.grokking import DELAYED
from grokadd.studies.arms import BASELINE
from grokadd.studies.outcomes import Outcome, Seed
from grokadd.tasks.names import CELLS

_SPLITTING = ("2d+3d", "3d+2d", "mix")  # arms that must learn to split a token into digits


def mean_over(runs: Seed, arms: Iterable[str], value: Callable[[Outcome], float]) -> float:
    return float(np.mean([value(runs[arm]) for arm in arms]))


def contrast(
    value: Callable[[Outcome], float], higher: Iterable[str], lower: Iterable[str]
) -> Callable[[Seed], float]:
    return lambda runs: mean_over(runs, higher, value) - mean_over(runs, lower, value)


def points(run: Outcome) -> float:
    return 100 * run.accuracy()


def helix_r2(run: Outcome) -> float:
    return float(run.helix["r2"])


def sharpness(run: Outcome) -> float:
    return run.sharpness


def threshold(runs: Seed) -> float:
    shallow, middle, deep = (points(runs[f"32x{layers}"]) for layers in (4, 8, 16))
    return (deep - middle) - (middle - shallow)


def lead_of_3d_1d(runs: Seed) -> float | None:
    steps = {cell: runs["64x16"].step_at(0.5, cell) for cell in CELLS}
    own, last = steps.pop("3d+1d"), runs["64x16"].curves["step"][-1]
    return None if own == last == min(steps.values()) else min(steps.values()) - own


def lateness(runs: Seed, arms: Iterable[str]) -> float | None:
    """Over the runs in which both accuracies rose."""
    rises = [runs[arm].grokking for arm in arms]
    ratios = [g.test.midpoint / g.train.midpoint for g in rises if g.test and g.train]
    return float(np.mean(ratios)) - DELAYED if ratios else None


def generalisation_gap(run: Outcome) -> float:
    return 100 * (run.curves["train"][-1] - run.accuracy(*run.cells)) - 10


def helix_in_the_jump(runs: Seed) -> float | None:
    fractions = []
    for run in (runs[arm] for arm in _SPLITTING):
        steps, r2 = run.curves["step"], run.curves["circular"]  # the line comes long before
        if (rise := run.grokking.test) and r2[-1] > r2[0]:
            before, after = np.interp(rise.midpoint + rise.duration * np.r_[-0.5, 0.5], steps, r2)
            fractions.append((after - before) / (r2[-1] - r2[0]))
    return 100 * float(np.mean(fractions)) - 50 if fractions else None


def sooner(runs: Seed) -> float | None:
    plain, taught = (runs[arm].step_at(0.9) for arm in (BASELINE, "free"))
    return None if plain == taught == runs["free"].curves["step"][-1] else plain - taught


def removal(control: str) -> Callable[[Seed], float]:
    def margin(runs: Seed) -> float:
        found = runs["free"].patching["10"]["ablation"]
        return 100 * float(found[control]["removed"] - found["helix"]["removed"])

    return margin


def rotation(runs: Seed) -> float | None:
    found = runs["free"].patching["10"]["rotation"]
    return 100 * found["helix"]["moved"] - 50 if found["problems"] else None
