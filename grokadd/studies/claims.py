"""The paper's claims, each as a margin that is positive if the claim is true.

A margin is taken within each seed. A claim holds if the 95% t interval of its mean lies above zero,
fails if it lies at or below zero, and is otherwise undecided.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from grokadd.analysis.grokking import DELAYED
from grokadd.studies.design import BASELINE
from grokadd.studies.outcomes import Outcome, Seed
from grokadd.tasks.names import CELLS, IMBALANCED_MIX

MIN_SEEDS = 3
_IMBALANCED = (*IMBALANCED_MIX, "mix")
_SAME_DIGIT = ("2d+2d", "3d+3d")  # 1d+1d has 80 training problems, and 10 to test
_SMALL_CELLS = ("1d+1d", "1d+2d", "2d+1d")
_EQUAL_SIZED = (("1d+3d", "3d+1d", "2d+3d-small", "3d+2d-small"), ("2d+2d", "3d+3d-small"))
_SPLITTING = ("2d+3d", "3d+2d", "mix")


@dataclass(frozen=True)
class Claim:
    study: str
    text: str
    measure: str
    margin: Callable[[Seed], float | None]


def mean_interval(values: Iterable[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% interval."""
    data = np.array(list(values), dtype=float)
    if len(data) < 2:
        return float(data[0]), None
    half = stdtrit(len(data) - 1, 0.975) * data.std(ddof=1) / np.sqrt(len(data))
    return float(data.mean()), float(half)


def judge(claim: Claim, seeds: list[Seed]) -> dict[str, Any]:
    margins = []
    for runs in seeds:
        try:
            margins.append(claim.margin(runs))
        except KeyError:  # a run is missing
            margins.append(None)
    known = [margin for margin in margins if margin is not None]
    mean, half = mean_interval(known) if known else (None, None)
    verdict = "undecided"
    if mean is not None and half is not None and len(known) == len(seeds) >= MIN_SEEDS:
        verdict = "holds" if mean - half > 0 else "fails" if mean + half <= 0 else verdict
    found = {"margins": margins, "mean": mean, "half_width": half, "verdict": verdict}
    return {"study": claim.study, "claim": claim.text, "measure": claim.measure} | found


def _mean(runs: Seed, arms: Iterable[str], value: Callable[[Outcome], float]) -> float:
    return float(np.mean([value(runs[arm]) for arm in arms]))


def _contrast(
    value: Callable[[Outcome], float], more: Iterable[str], less: Iterable[str]
) -> Callable[[Seed], float]:
    return lambda runs: _mean(runs, more, value) - _mean(runs, less, value)


def _points(run: Outcome) -> float:
    return 100 * run.accuracy()


def _r2(run: Outcome) -> float:
    return float(run.helix["r2"])


def _sharpness(run: Outcome) -> float:
    return run.sharpness


def _threshold(runs: Seed) -> float:
    shallow, middle, deep = (_points(runs[f"32x{layers}"]) for layers in (4, 8, 16))
    return (deep - middle) - (middle - shallow)


def _lead_of_3d_1d(runs: Seed) -> float | None:
    steps = {cell: runs["64x16"].step_at(0.5, cell) for cell in CELLS}
    own, last = steps.pop("3d+1d"), runs["64x16"].curves["step"][-1]
    return None if own == last == min(steps.values()) else min(steps.values()) - own


def _lateness(runs: Seed, arms: Iterable[str]) -> float | None:
    """Over the runs in which both accuracies rose."""
    rises = [runs[arm].grokking for arm in arms]
    ratios = [g.test.midpoint / g.train.midpoint for g in rises if g.test and g.train]
    return float(np.mean(ratios)) - DELAYED if ratios else None


def _generalisation_gap(run: Outcome) -> float:
    return 100 * (run.curves["train"][-1] - run.accuracy(*run.cells)) - 10


def _helix_in_the_jump(runs: Seed) -> float | None:
    shares = []
    for run in (runs[arm] for arm in _SPLITTING):
        steps, r2 = run.curves["step"], run.curves["circular"]  # the line comes long before
        if (rise := run.grokking.test) and r2[-1] > r2[0]:
            before, after = np.interp(rise.midpoint + rise.duration * np.r_[-0.5, 0.5], steps, r2)
            shares.append((after - before) / (r2[-1] - r2[0]))
    return 100 * float(np.mean(shares)) - 50 if shares else None


def _sooner(runs: Seed) -> float | None:
    plain, taught = (runs[arm].step_at(0.9) for arm in (BASELINE, "free"))
    return None if plain == taught == runs["free"].curves["step"][-1] else plain - taught


def _removal(control: str) -> Callable[[Seed], float]:
    def margin(runs: Seed) -> float:
        found = runs["free"].patching["10"]["ablation"]
        return 100 * float(found[control]["removed"] - found["helix"]["removed"])

    return margin


def _rotation(runs: Seed) -> float | None:
    found = runs["free"].patching["10"]["rotation"]
    return 100 * found["helix"]["moved"] - 50 if found["problems"] else None


CLAIMS = [
    Claim("depth", "Depth beats width",
          "accuracy, (32, 16) less (64, 4), at equal weights; points",
          _contrast(_points, ["32x16"], [BASELINE])),
    Claim("depth", "There is a depth threshold at width 32",
          "gain from 8 to 16 layers less that from 4 to 8; points", _threshold),
    Claim("depth", "3d+1d is learned first",
          "its lead over the next cell to 50%, at (64, 16); steps", _lead_of_3d_1d),
    Claim("cells", "Imbalanced cells rise more suddenly",
          "sharpness, imbalanced less same-digit",
          _contrast(_sharpness, _IMBALANCED, _SAME_DIGIT)),
    Claim("cells", "Imbalanced cells grok, with a delay",
          f"test's midpoint over training's, less {DELAYED:g}",
          lambda runs: _lateness(runs, _IMBALANCED)),
    Claim("cells", "Imbalanced cells form more of a helix", "r2, imbalanced less same-digit",
          _contrast(_r2, _IMBALANCED, _SAME_DIGIT)),
    Claim("cells", "They do so at equal training size too",
          "the same, on 6,480 to 7,200 problems each", _contrast(_r2, *_EQUAL_SIZED)),
    Claim("cells", "Same-digit cells memorise",
          "training less test accuracy, less 10; points",
          lambda runs: _mean(runs, _SAME_DIGIT, _generalisation_gap)),
    Claim("cells", "The helix forms when accuracy jumps",
          "share of the circle's growth inside the rise, less 50; points", _helix_in_the_jump),
    Claim("curriculum", "The curriculum learns sooner",
          "steps to 90%, at once less free", _sooner),
    Claim("curriculum", "The curriculum wins", "accuracy, free less at once; points",
          _contrast(_points, ["free"], [BASELINE])),
    Claim("curriculum", "The curriculum costs the small cells",
          "accuracy on 1d+1d, 1d+2d and 2d+1d, at once less free; points",
          _contrast(lambda run: 100 * run.accuracy(*_SMALL_CELLS), [BASELINE], ["free"])),
    Claim("curriculum", "A free embedding beats a frozen one", "accuracy, free less frozen; points",
          _contrast(_points, ["free"], ["frozen"])),
    Claim("curriculum", "A free embedding raises R²", "r2_paper, free less frozen",
          _contrast(lambda run: run.helix["r2_paper"], ["free"], ["frozen"])),
    Claim("tokens", "L2R groks and R2L does not", "sharpness, L2R less R2L",
          _contrast(_sharpness, [BASELINE], ["r2l"])),
    Claim("tokens", "L2R ends higher than R2L", "accuracy, L2R less R2L; points",
          _contrast(_points, [BASELINE], ["r2l"])),
    Claim("patching", "The helix matters more than a random subspace",
          "accuracy without the random one less that without the helix; points",
          _removal("random")),
    Claim("patching", "The helix matters more than the principal subspace",
          "the same, for the principal one; points", _removal("principal")),
    Claim("patching", "Rotating the T = 10 plane moves most answers",
          "share that moves to b + 1, less 50; points", _rotation),
    Claim("grokking", "A small training set groks, with a delay",
          f"test's midpoint over training's, less {DELAYED:g}",
          lambda runs: _lateness(runs, ["grokking"])),
]  # fmt: skip
