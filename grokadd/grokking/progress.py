"""The progress measures of Nanda et al. (2023), for arithmetic modulo p.

A model that has generalised embeds a as waves of a few *key frequencies* k, and its logits are sums
of cos and sin of 2πk(a + b)/p. *Restricted loss* keeps only those terms of the logits and their
mean. *Excluded loss* removes those terms, and is taken on training pairs: it is low only while the
model relies on what it has memorised.

For × and ÷ a residue stands at its discrete logarithm, and pairs with a 0 are left out.
"""

from collections.abc import Callable
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grokadd.tasks.modular import Modular
from grokadd.tasks.task import Problems
from smoothrate._runkit.arrays import Floats

Logits = Callable[[Problems], NDArray[np.floating]]  # (problems, vocabulary)

MAX_PAIRS = 2**14  # past p = 128, the logits' terms are estimated from a sample of first operands
_ABOVE_MEDIAN, _OF_STRONGEST = 2.0, 0.1


class FourierMeasures(TypedDict, total=False):
    key_frequencies: list[int]
    gini: float
    restricted_loss: float
    excluded_loss: float


def frequency_norms(embedding: ArrayLike) -> Floats:
    """The norm of the rows' Fourier component at each frequency k = 1..rows/2."""
    rows = np.asarray(embedding, dtype=float)
    return np.linalg.norm(np.fft.rfft(rows, axis=0)[1:], axis=1) * (2 / len(rows)) ** 0.5


def key_frequencies(norms: Floats) -> list[int]:
    """Those with over twice the median power and a tenth of the strongest. Noise has none."""
    power = norms**2
    least = max(_ABOVE_MEDIAN * np.median(power), _OF_STRONGEST * power.max())
    return (1 + np.flatnonzero(power > least)).tolist()


def gini(values: Floats) -> float:
    """0 if all values are equal, and near 1 if one of them holds the whole sum."""
    if not values.any():
        return 0.0
    ranks = 2 * np.arange(len(values)) + 1 - len(values)
    return float(ranks @ np.sort(values) / (len(values) * values.sum()))


def cross_entropy(logits: NDArray[np.floating], targets: NDArray[np.integer]) -> float:
    """The mean. The likeliest token is kept out of the sum, where it would swamp a small loss."""
    rows, likeliest = np.arange(len(targets)), logits.argmax(axis=1)
    odds = np.exp(logits - (top := logits[rows, likeliest])[:, None])
    odds[rows, likeliest] = 0
    return float(np.mean(top - logits[rows, targets] + np.log1p(odds.sum(axis=1, dtype=float))))


def sampled_pairs(task: Modular) -> Problems:
    """Those whose logits the measures read, beside the trained ones. None without a cycle."""
    if (cycle := task.cycle) is None:
        return np.empty((0, 2), np.int64)
    firsts = np.sort(np.random.default_rng(0).permutation(cycle)[: MAX_PAIRS // len(cycle)])
    return np.column_stack([firsts.repeat(len(cycle)), np.tile(cycle, len(firsts))])


def _logits_by_answer(logits: Logits, task: Modular, cycle: NDArray[np.int64]) -> Floats:
    """(cycle, p): the mean logits of the pairs with each answer.

    A wave in a + b is constant on those pairs, so its part of the logits is its part of this mean.
    """
    pairs = sampled_pairs(task)
    by_answer = pairs[np.argsort(task.answers(pairs), kind="stable")]
    grid = logits(by_answer)[:, : task.modulus].reshape(len(cycle), -1, task.modulus)
    return grid.mean(axis=1, dtype=float)[cycle - cycle.min()]


def fourier_measures(
    logits: Logits, task: Modular, embedding: ArrayLike, trained: Problems
) -> FourierMeasures:
    """The measures, at the key frequencies that `embedding` has now. Empty without a cycle."""
    if (cycle := task.cycle) is None:
        return {}
    norms = frequency_norms(np.asarray(embedding)[cycle])
    keys = key_frequencies(norms)
    means = _logits_by_answer(logits, task, cycle)
    spectrum = np.fft.rfft(means, axis=0)
    spectrum[~np.isin(np.arange(len(spectrum)), keys)] = 0
    key_terms = np.zeros((task.modulus, task.modulus))  # by answer
    key_terms[cycle] = np.fft.irfft(spectrum, len(cycle), axis=0)
    found: FourierMeasures = {
        "key_frequencies": keys,
        "gini": gini(norms),
        "restricted_loss": cross_entropy(key_terms[cycle] + means.mean(axis=0), cycle),
    }
    if len(trained := trained[np.isin(trained, cycle).all(axis=1)]):
        answers = task.answers(trained)
        rest = logits(trained)[:, : task.modulus] - key_terms[answers]
        found["excluded_loss"] = cross_entropy(rest, answers)
    return found
