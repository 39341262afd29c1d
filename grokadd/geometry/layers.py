"""The helix in the residual stream, and whether it is used (Kantamneni and Tegmark, 2025).

The helix and its rivals predict each number's row from a fit to other numbers, which need not be
consecutive. One split into folds serves the fit and every later use of it.

In the patching test the model runs on a + b. At one layer's input, the stream at a is replaced by a
fit's prediction for another number a′. If the fit holds what the model uses, it answers a′ + b.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from grokadd.geometry.fit import helix_basis
from grokadd.geometry.spectra import orthonormal_span
from smoothrate._runkit.arrays import Floats

PERIODS = (2, 5, 10, 100)
FOLDS, PCA_DIMENSIONS = 10, 100
MIN_NUMBERS = 20

Numbers = NDArray[np.int64]


class LayerFits(TypedDict):
    periods: list[float]
    numbers: int
    rank: int  # of the helix, and so of the PCA and the polynomial
    r2: dict[str, list[float]]  # held out, for each kind of fit and each stream


def stream_label(stream: int) -> str:
    """The residual stream after so many layers."""
    return f"layer {stream}" if stream else "embedding"


def _helix(numbers: Numbers, periods: Sequence[float]) -> Floats:
    return helix_basis(int(numbers.max()) + 1, periods)[numbers]


def helix_rank(numbers: Numbers, periods: Sequence[float]) -> int:
    basis = _helix(numbers, periods)
    return orthonormal_span(basis - basis.mean(axis=0)).shape[1]


def _regress(basis: Floats, rows: Floats, known: NDArray[np.bool_]) -> Floats:
    """The prediction for the other numbers, from the centred `rows` of the `known` ones."""
    centred = basis - basis[known].mean(axis=0)
    return centred[~known] @ np.linalg.lstsq(centred[known], rows, rcond=1e-9)[0]


def _principal_axes(rows: Floats, count: int) -> Floats:
    """(at most `count`, width). Through the Gram matrix, since streams are wider than long."""
    variances, scores = np.linalg.eigh(rows @ rows.T)
    kept = np.flatnonzero(variances > 1e-12 * variances[-1])[::-1][:count]
    return (scores[:, kept] / np.sqrt(variances[kept])).T @ rows


def held_out_fits(numbers: Numbers, stream: Floats, periods: Sequence[float]) -> dict[str, Floats]:
    """For each kind of fit, its stand-in for each row of `stream`, which is (numbers, width).

    PCA alone sees the row that it stands in for, which it projects on the other rows' axes.
    """
    rng = np.random.default_rng(0)
    helix, rank = _helix(numbers, periods), helix_rank(numbers, periods)
    scaled = np.interp(numbers, (numbers.min(), numbers.max()), (-1, 1))
    bases = {
        "helix": helix,
        "circles": helix[:, 1:],
        "line": helix[:, :1],
        "polynomial": np.polynomial.legendre.legvander(scaled, rank)[:, 1:],
        "shuffled": rng.permutation(helix),
    }
    fits = {name: np.empty(stream.shape) for name in ("pca", *bases)}
    folds = rng.permutation(len(numbers)) % FOLDS
    for fold in np.unique(folds):
        known = folds != fold
        mean = stream[known].mean(axis=0)
        axes = _principal_axes(stream[known] - mean, PCA_DIMENSIONS)
        scores = (stream - mean) @ axes.T
        fits["pca"][~known] = mean + scores[~known, :rank] @ axes[:rank]
        for name, basis in bases.items():
            fits[name][~known] = mean + _regress(basis, scores[known], known) @ axes
    return fits


def fit_layers(numbers: Numbers, streams: Floats, periods: Sequence[float]) -> LayerFits:
    """The held-out R² of each fit, on `streams` of shape (streams, numbers, width)."""
    r2: dict[str, list[float]] = {}
    for stream in streams:
        total = np.sum((stream - stream.mean(axis=0)) ** 2)
        for name, fit in held_out_fits(numbers, stream, periods).items():
            score = 1 - np.sum((stream - fit) ** 2) / total if total else 0
            r2.setdefault(name, []).append(float(score))
    rank = helix_rank(numbers, periods)
    return {"periods": list(periods), "numbers": len(numbers), "rank": rank, "r2": r2}


def longest_stretch(numbers: Numbers) -> slice:
    """The rows of the longest run of consecutive numbers, which the helix test needs."""
    edges = np.r_[0, np.flatnonzero(np.diff(numbers) != 1) + 1, len(numbers)]
    longest = int(np.diff(edges).argmax())
    return slice(int(edges[longest]), int(edges[longest + 1]))


MIN_ACCURACY, MIN_PAIRS = 0.25, 10


class Reading(NamedTuple):
    """Of the answer to each source problem."""

    logits: Floats
    wins: NDArray[np.bool_]


class Adder(Protocol):
    """A model that is asked problems, and read at the last token of the first operand.

    Attributes:
        numbers: The values of that operand, rising.
        streams: (layers + 1, numbers, width): the stream at it, before each layer and after all.
    """

    numbers: Numbers
    streams: Floats

    def problems(self, rng: np.random.Generator) -> tuple[Numbers, Numbers]:
        """Base and source problems, (pairs, operands), that differ in the first operand alone."""

    def read(
        self, base: Numbers, source: Numbers, patch: tuple[int, Floats] | None = None
    ) -> Reading:
        """Run on `base`. A patch is a layer, and each problem's new input to it at the operand."""


class Outcome(TypedDict):
    logit_rise: list[float]  # at each layer's input: of the source's answer, over no patch
    wins: list[float]  # the fraction of pairs in which the model gives that answer


class LayerPatching(TypedDict):
    periods: list[float]
    problems: int
    accuracy: float  # on those, unpatched
    pairs: int  # with both problems answered correctly; 0 if the model cannot add
    patches: dict[str, Outcome]  # "activation", and each kind of fit


def patch_layers(adder: Adder, periods: Sequence[float]) -> LayerPatching:
    base, source = adder.problems(np.random.default_rng(0))
    right = adder.read(base, base).wins if len(base) else np.zeros(0, bool)
    found: LayerPatching = {
        "periods": list(periods),
        "problems": len(base),
        "accuracy": float(right.sum() / max(1, len(base))),
        "pairs": 0,
        "patches": {},
    }
    if found["accuracy"] < MIN_ACCURACY:
        return found
    right &= adder.read(source, source).wins
    if right.sum() < MIN_PAIRS:
        return found
    base, source, found["pairs"] = base[right], source[right], int(right.sum())
    unpatched, rows = adder.read(base, source), np.searchsorted(adder.numbers, source[:, 0])
    for layer, stream in enumerate(adder.streams[:-1]):
        stand_ins = {"activation": stream, **held_out_fits(adder.numbers, stream, periods)}
        for name, vectors in stand_ins.items():
            patched = adder.read(base, source, (layer, vectors[rows]))
            outcome = found["patches"].setdefault(name, {"logit_rise": [], "wins": []})
            outcome["logit_rise"].append(float(np.mean(patched.logits - unpatched.logits)))
            outcome["wins"].append(float(patched.wins.mean()))
    return found
