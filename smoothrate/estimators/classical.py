"""The estimators with no network: `ridge`, `knn` and `splines`."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from scipy import sparse
from scipy.interpolate import BSpline
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError
from smoothrate.estimators.interface import Diverged, Task, windows
from smoothrate.estimators.options import NeighbourOptions, RidgeOptions, SplineOptions, TreeOptions
from smoothrate.spaces.random_targets import INPUT_LAWS
from smoothrate.spaces.smoothness import variances_of


class Ridge:
    """The reference: the posterior mean on the true basis under the true law.

    It is told the target's frequencies and each term's variance, never its coefficients, so it
    shows what the sample allows. Conjugate gradients solve it without forming the design matrix.
    """

    def __init__(self, task: Task, options: RidgeOptions) -> None:
        if (target := task.basis) is None:
            raise InputError("ridge needs the true basis; use it on a Mixed or Anisotropic space")
        self._noise, variances = (
            task.required_theory()[1],
            variances_of(target.space, target.blocks),
        )
        kept = (variances * task.information >= options.negligible) | (variances == variances.max())
        self.task, self._basis = task, target.basis_of(kept)
        self._space, self._to_uniform = target.space, INPUT_LAWS[task.inputs].to_uniform
        self._penalty = self._noise**2 / variances[kept]
        self.details = {"terms": int(kept.sum())}

    def fit(self, x: Floats, y: Floats) -> None:
        x = self._space.arrange(self._to_uniform(x))
        y = y.reshape(len(x), -1)
        basis, penalty, shape = self._basis, self._penalty, (len(self._penalty),) * 2

        def normal_matrix(c: Floats) -> Floats:
            return basis.correlate(basis.combine(c, x, y.shape[1]), x) + penalty * c

        self.coefficients, unfinished = cg(
            LinearOperator(shape, normal_matrix, dtype=float),
            basis.correlate(y, x),
            M=LinearOperator(shape, lambda c: c / (y.size + penalty), dtype=float),
            rtol=min(1e-6, 1e-4 * self._noise),
            maxiter=20_000,
        )
        if unfinished:
            raise Diverged("conjugate gradients did not converge")

    def predict(self, x: Floats) -> Floats:
        arranged = self._space.arrange(self._to_uniform(x))
        outputs = arranged.shape[1] - self._space.a.shape[1] + 1
        return self._basis.combine(self.coefficients, arranged, outputs).reshape(len(x), -1)


_DISTANCES_AT_ONCE = 2**22


def _running_means(points: Tensor, labels: Tensor, queries: Tensor, most: int) -> Tensor:
    """(queries, most): the mean label of the nearest 1, 2, … points."""
    half_squares, means = points.square().sum(1) / 2, []
    for piece in queries.split(max(64, _DISTANCES_AT_ONCE // len(points))):
        nearest = torch.addmm(half_squares, piece, points.T, alpha=-1).topk(most, largest=False)
        means.append(labels[nearest.indices].cumsum(1))
    return torch.cat(means) / torch.arange(1, most + 1, device=points.device)


class NearestNeighbours:
    """On whole windows, with k chosen on a held-out part of the sample."""

    def __init__(self, task: Task, options: NeighbourOptions) -> None:
        self.task, self.options = task, options

    def _tensor(self, array: Floats) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.task.device)

    def _points(self, x: Floats) -> Tensor:
        return self._tensor(windows(x, self.task.radius)) - 0.5

    def fit(self, x: Floats, y: Floats) -> None:
        points, labels = self._kept = self._points(x), self._tensor(y.ravel())
        held = (
            max(1, min(len(x) // self.options.held_out, self.options.max_held_out // y.shape[1]))
            * y.shape[1]
        )
        most = min(self.options.max_neighbours, len(points) - held)
        means = _running_means(points[held:], labels[held:], points[:held], most)
        self.k = int((means - labels[:held, None]).square().mean(0).argmin()) + 1
        self.details = {"neighbours": self.k}

    def predict(self, x: Floats) -> Floats:
        means = _running_means(*self._kept, self._points(x), self.k)[:, -1]
        return means.double().cpu().numpy().reshape(len(x), -1)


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
    """Penalised cubic B-splines (Eilers and Marx, 1996). It is told nothing.

    The model is a sum of a smooth function of each of a few coordinates, and of each pair of the
    strongest. Coordinates enter by forward selection. Each term has its own penalty, set by
    restricted maximum likelihood (Wood and Fasiolo, 2017).
    """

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


class SortedSplines:
    """On piecewise targets: sort each window by the best channel, then fit splines.

    It has no attention. If it does as well as a transformer, then the target did not need any.
    """

    def __init__(self, task: Task, options: SplineOptions) -> None:
        self._task, self._ranks = task, min(options.ranks, task.ranked_window)
        self._splines = Splines(task.one_output(0, self._ranks * task.channels), options)

    def _ranked_tokens(self, x: Floats) -> Floats:
        """(n · outputs, 2V+1, channels)."""
        task = self._task
        tokens = windows(x, task.radius).reshape(-1, 2 * task.radius + 1, task.channels)
        return tokens[:, task.reach : task.reach + task.ranked_window]

    def _leading(self, tokens: Floats) -> Floats:
        """(n · outputs, 1, ranks · channels)."""
        places = np.argsort(-self.sign * tokens[..., self.channel], axis=1)[:, : self._ranks, None]
        return np.take_along_axis(tokens, places, axis=1).reshape(len(tokens), 1, -1)

    def fit(self, x: Floats, y: Floats) -> None:
        """The best channel, rising or falling, is the one whose first token explains most of y."""
        tokens, labels = self._ranked_tokens(x), y.reshape(-1, 1)

        def explained(key: tuple[int, int]) -> float:
            channel, sign = key
            first = tokens[np.arange(len(tokens)), (sign * tokens[..., channel]).argmax(axis=1)]
            scaled = (first - first.min(axis=0)) / np.ptp(first, axis=0).clip(1e-30)
            return chi_squares(scaled, (labels - labels.mean()).ravel()).max()

        keys = [(channel, sign) for channel in range(self._task.channels) for sign in (1, -1)]
        self.channel, self.sign = max(keys, key=explained)
        self._splines.fit(self._leading(tokens), labels)
        self.details = self._splines.details | {"sorted_by": self.channel}

    def predict(self, x: Floats) -> Floats:
        return self._splines.predict(self._leading(self._ranked_tokens(x))).reshape(len(x), -1)


def splines(task: Task, options: SplineOptions) -> SortedSplines | Splines:
    return (SortedSplines if task.piecewise else Splines)(task, options)


class BoostedTrees:
    """scikit-learn's gradient-boosted trees on each output's window, stopped on held-out data."""

    def __init__(self, task: Task, options: TreeOptions) -> None:
        try:
            from sklearn.ensemble import HistGradientBoostingRegressor
        except ImportError:
            raise InputError("trees needs scikit-learn; run pip install scikit-learn") from None
        self._radius = task.radius
        self.regressor = HistGradientBoostingRegressor(
            learning_rate=options.lr,
            max_iter=options.max_trees,
            max_leaf_nodes=options.leaves,
            early_stopping=True,
            validation_fraction=1 / options.held_out,
            n_iter_no_change=20,
            random_state=task.seed,
        )

    def fit(self, x: Floats, y: Floats) -> None:
        self.regressor.fit(windows(x, self._radius), y.ravel())

    def predict(self, x: Floats) -> Floats:
        return self.regressor.predict(windows(x, self._radius)).reshape(len(x), -1)
