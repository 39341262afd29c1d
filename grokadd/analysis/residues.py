"""The classes of a mod T, and a linear probe that reads them from held-out numbers."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular

from grokadd.analysis.spectra import Floats

FOLDS = 10
_FEWEST_BINS = 5


def phase_classes(count: int, period: float) -> NDArray[np.intp]:
    """The class of each number: a mod T, or its bin of phase if T is no whole number."""
    phase_bins = max(_FEWEST_BINS, min(round(3 * period), count // 4))
    bins = period if period == int(period) else phase_bins
    nearest = np.rint(np.arange(count) * (bins / period)) % float(bins)
    return np.unique(nearest, return_inverse=True)[1]


def whiten(rows: Floats, penalty: float) -> Floats:
    """`rows` in coordinates where rowsᵀ rows + penalty · I is the identity."""
    # Single precision is twice as fast, and enough when the penalty bounds the condition number.
    if penalty > 1e-5 * np.vdot(rows, rows):
        rows = rows.astype(np.float32)
    gram = rows.T @ rows
    gram[np.diag_indices_from(gram)] += penalty
    factor = cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False)
    return solve_triangular(factor, rows.T, lower=True, check_finite=False).T


def stratified_folds(classes: NDArray[np.intp]) -> NDArray[np.intp]:
    """The fold of each row: the members of every class are dealt to the folds in turn."""
    order = np.argsort(classes, kind="stable")
    folds = np.empty_like(classes)
    folds[order] = (
        np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    ) % FOLDS
    return folds


def probe_accuracy(whitened: Floats, classes: NDArray[np.intp]) -> float:
    """Cross-validated accuracy of linear discriminant analysis, with `whiten`'s ridge penalty.

    A fold's penalised within-class scatter is I - UᵀU, where U stacks the held-out rows and the
    scaled class means. So U (I - UᵀU)⁻¹ Uᵀ = (I - U Uᵀ)⁻¹ - I holds every product that the
    discriminant needs, and no fold factorises a matrix as large as the width.
    """
    folds, sizes = stratified_folds(classes), np.bincount(classes)
    sums = (classes == np.arange(len(sizes))[:, None]) @ whitened
    correct = 0
    for fold in np.unique(folds):
        held, labels = whitened[folds == fold], classes[folds == fold]
        members = labels == np.arange(len(sizes))[:, None]
        trained = sizes - members.sum(axis=1)
        roots = np.sqrt(np.maximum(trained, 1))
        stacked = np.vstack([(sums - members @ held) / roots[:, None], held], dtype=held.dtype)
        identity = np.eye(len(stacked))
        products = (np.linalg.inv(identity - stacked @ stacked.T) - identity)[:, : len(sizes)]
        scores = products[len(sizes) :] / roots - products.diagonal() / (2 * roots**2)
        correct += int((np.where(trained > 0, scores, -np.inf).argmax(axis=1) == labels).sum())
    return correct / len(classes)
