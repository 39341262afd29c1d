"""`splines`: penalised cubic B-splines (Eilers and Marx, 1996), with no transformer at all.

The model is a sum of a smooth function of each of a few coordinates, and of each pair of the
strongest. Coordinates enter by forward selection. Each term has its own penalty, set by restricted
maximum likelihood (Wood and Fasiolo, 2017). It is told nothing.
"""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline
from scipy.linalg import cho_factor, cho_solve

from smoothrate.estimators.baselines.options import SplineOptions
from smoothrate.estimators.task import Task, windows
from smoothrate.functions.spaces import Floats

_BINS = 6  # of a coordinate, when it is screened
_NULL_SPACE = 0.1  # a light penalty on lines, so that a whole term can shrink to nothing


def _b_splines(values: Floats, pieces: int) -> sparse.csr_array:
    """`values` lie in [0, 1]."""
    return BSpline.design_matrix(values, np.arange(-3, pieces + 4) / pieces, 3)


def _row_products(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """The tensor product of two cubic bases, each of which has four entries in a row."""
    rows = left.shape[0]
    data = left.data.reshape(rows, 4, 1) * right.data.reshape(rows, 1, 4)
    places = left.indices.reshape(rows, 4, 1) * right.shape[1] + right.indices.reshape(rows, 1, 4)
    parts = data.ravel(), places.ravel(), 16 * np.arange(rows + 1)
    return sparse.csr_array(parts, shape=(rows, left.shape[1] * right.shape[1]))


def _prior_root(pieces: int) -> Floats:
    """Coefficients are this times white noise, under a penalty on second differences.

    Each column is a function with mean zero, so a product of two holds no main effect.
    """
    differences = np.diff(np.eye(pieces + 3), 2, axis=0)
    roughness, vectors = np.linalg.eigh(differences.T @ differences)
    root = vectors / np.sqrt(np.maximum(roughness / roughness[2], _NULL_SPACE))
    return root - _b_splines(np.linspace(0, 1, 8 * pieces), pieces).mean(axis=0) @ root


@dataclass(frozen=True)
class _Term:
    coordinates: tuple[int, ...]
    pieces: int

    def design(self, z: Floats) -> sparse.csr_array:
        bases = [_b_splines(z[:, coordinate], self.pieces) for coordinate in self.coordinates]
        return bases[0] if len(bases) == 1 else _row_products(*bases)

    def root(self) -> Floats:
        root = _prior_root(self.pieces)
        return np.asarray(root if len(self.coordinates) == 1 else np.kron(root, root), np.float64)


def _design(terms: list[_Term], z: Floats) -> sparse.csr_array:
    return sparse.hstack([term.design(z) for term in terms], format="csr")


def _fit_terms(terms: list[_Term], z: Floats, y: Floats, iterations: int) -> Floats:
    """B-spline coefficients for the centred y, with a variance for each term by Fellner–Schall."""
    design = _design(terms, z)
    roots = [term.root() for term in terms]
    root = sparse.block_diag(roots).toarray()
    means = design.mean(axis=0)
    gram = root.T @ ((design.T @ design).toarray() - len(y) * np.outer(means, means)) @ root
    moments, term_of = root.T @ (design.T @ y), np.repeat(range(len(terms)), list(map(len, roots)))
    penalties, identity = np.ones(len(terms)), np.eye(len(gram))
    for _ in range(iterations):
        inverse = cho_solve(cho_factor(gram + np.diag(penalties[term_of])), identity)
        weights = inverse @ moments
        freedom = np.bincount(term_of, 1 - penalties[term_of] * inverse.diagonal()).clip(1e-9)
        residual = max(y @ y - 2 * weights @ moments + weights @ gram @ weights, 1e-10 * len(y))
        noise = residual / max(len(y) - freedom.sum() - 1, 1)
        penalties = (noise * freedom / (np.bincount(term_of, weights**2) + 1e-30)).clip(1e-6, 1e10)
    return root @ weights


def chi_squares(z: Floats, residual: Floats) -> Floats:
    """For each coordinate, how much of the residual its bins' means explain, in units of noise."""
    scores = []
    for column in z.T:
        bins = np.minimum((column * _BINS).astype(int), _BINS - 1)
        scores.append((np.bincount(bins, residual) ** 2 / np.bincount(bins).clip(1)).sum())
    return np.array(scores) / max(residual.var(), 1e-30)


class Splines:
    def __init__(self, task: Task, options: SplineOptions) -> None:
        self._radius, self.options, observations = task.radius, options, task.n * task.outputs
        self._pieces = max(1, min(options.max_knots, int(options.knots * observations ** (1 / 3))))
        self._pair_pieces = max(1, min(16, int(options.pair_knots * observations ** (1 / 6))))

    def _scaled(self, x: Floats) -> Floats:
        return ((windows(x, self._radius) - self._low) / self._range).clip(0, 1)

    def _fit(self, terms: list[_Term], z: Floats, y: Floats) -> Floats:
        """Returns the residual."""
        self._terms, self._coefficients = terms, _fit_terms(terms, z, y, self.options.iterations)
        fitted = _design(terms, z) @ self._coefficients
        self._offset = fitted.mean()
        return y - fitted + self._offset

    def _choose_coordinates(self, z: Floats, y: Floats) -> list[int]:
        """The strongest first. All are taken if they are few, since the penalty can remove any."""
        count, chosen, residual = z.shape[1], list[int](), y
        are_few = count <= self.options.paired_coordinates
        while len(chosen) < min(count, self.options.max_coordinates):
            scores = chi_squares(z, residual)
            scores[chosen] = -1
            if chosen and not are_few and scores.max() < _BINS + 3 * math.log(count):
                break
            chosen.append(int(scores.argmax()))
            residual = self._fit([_Term((c,), self._pair_pieces * 2) for c in chosen], z, y)
        return chosen

    def fit(self, x: Floats, y: Floats) -> None:
        rows = windows(x, self._radius)
        self._low, self._range = rows.min(axis=0), np.where((span := np.ptp(rows, 0)) > 0, span, 1)
        self._mean, self._scale = y.mean(), y.std() or 1.0
        z, labels = self._scaled(x), (y.ravel() - self._mean) / self._scale
        chosen = self._choose_coordinates(z, labels)
        pairs = combinations(chosen[: self.options.paired_coordinates], 2)
        terms = [_Term((coordinate,), self._pieces) for coordinate in chosen]
        self._fit(terms + [_Term(pair, self._pair_pieces) for pair in pairs], z, labels)
        self.details = {"coordinates": len(chosen)}

    def predict(self, x: Floats) -> Floats:
        values = _design(self._terms, self._scaled(x)) @ self._coefficients - self._offset
        return (values * self._scale + self._mean).reshape(len(x), -1)
