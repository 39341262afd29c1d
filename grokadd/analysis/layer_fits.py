"""The helix, and its rivals, fitted to a residual stream (Kantamneni and Tegmark, 2025).

Each number's row is predicted from a fit to other numbers. One split into folds serves the fit and
every later use of it. The numbers need not be consecutive.
"""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from grokadd.analysis.helix_fit import helix_basis
from grokadd.analysis.spectra import Floats, orthonormal_span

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
