"""`python -m benchmarks.trainer`: what the general trainer gains over tuned AdamW, on the suite.

It fits three networks under AdamW. The general trainer's fits of the same draws are shipped.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import smoothrate as sr
from smoothrate._runkit.presentation import table
from smoothrate.curves.power_law import jackknife

NETWORKS = ("mlp", "gated-convolution", "linear-attention")


def under_adamw(network: str) -> str:
    return f"{network}-adamw"


def gain(card: sr.Scorecard, network: str) -> list[str]:
    """AdamW's score over the trainer's. Both had the same draws, so the jackknife is paired."""
    names, results = (under_adamw(network), network), card.results.values()
    risks = np.hstack([result.risks(name) for name in names for result in results])

    def log_gain(means: np.ndarray) -> float:
        return float(np.subtract(*np.log(means).reshape(2, -1)).mean())

    theirs, ours = (card[name] for name in names)
    if not (theirs.score and ours.score):
        sys.exit(f"{network} has no gain, since fits are missing: {theirs.skipped | ours.skipped}")
    interval = " to ".join(f"{end:.2f}" for end in np.exp(jackknife(log_gain, risks)))
    each = np.array([*theirs.problems.values()]) / np.array([*ours.problems.values()])
    scores = [f"{score:.3g}" for score in (ours.score, theirs.score)]
    overall = f"{theirs.score / ours.score:.2f} ({interval})"
    return [network, *scores, overall, *(f"{ratio:.2f}" for ratio in each)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--out", type=Path, default=Path("runs/trainer"))
    parser.add_argument("--workers", type=int)
    asked = parser.parse_args()
    tuned = {under_adamw(name): sr.estimator(name, optimizer="adamw") for name in asked.networks}
    scorecard = sr.run_suite(tuned, out=asked.out, workers=asked.workers)
    header = ["", "the trainer", "AdamW", "the gain", *scorecard.results]
    print(table(header, [gain(scorecard, name) for name in asked.networks]))
