"""Linear probes of the residual stream, fitted on some problems and scored on others.

A probe's accuracy shows that a feature can be read, but not that the model worked it out: a carry
is a linear function of its two digits, so any mixture of their embeddings gives it away. So each
probe also has a score `computed`. It is the partial R² of the stream, beyond a regression on the
one-hot tokens so far. A stream that only adds up vectors of its tokens scores 0.
"""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy import linalg
from torch import Tensor

from grokadd.inspect.aligned import Aligned, Labels, carry_kind, features
from grokadd.models.tracing import stream_names
from grokadd.models.transformer import Transformer
from smoothrate._runkit.arrays import Floats

COMPUTED = 0.5  # the score from which a feature counts as computed
_RIDGE = 1e-4  # as a fraction of the stream's mean variance
_GIVEN_AWAY = 0.01  # the tokens leave less than this fraction of a feature's variance


class Site(TypedDict):
    stream: int  # 0 is the embedding, and k the stream after k layers
    position: int


class Probe(TypedDict):
    accuracy: list[list[float]]  # (stream, position), as are the next two
    shuffled: list[list[float]]  # the same probe, fitted to shuffled labels
    computed: list[list[float]]
    first_computed: Site | None  # the best position of the first stream that reaches COMPUTED


def _one_hot(labels: Labels, fitted: int) -> Floats:
    """A column for each value that occurs in the first `fitted` rows."""
    return (labels[:, None] == np.unique(labels[:fitted])).astype(float)


class _Stream:
    """One site's activations, centred on the rows that probes are fitted to."""

    def __init__(self, activations: Tensor, fitted: int) -> None:
        rows = activations.double().numpy()
        self.rows = rows - rows[:fitted].mean(axis=0)
        self.fit, self.test = self.rows[:fitted], self.rows[fitted:]
        self.scatter = self.fit.T @ self.fit
        size = max(self.scatter.diagonal().mean(), 1e-6)
        self.ridge = _RIDGE * size * np.eye(len(self.scatter))

    def classify(self, classes: Floats) -> NDArray[np.intp]:
        """Linear discriminant analysis on one-hot `classes`: the class of each test row."""
        counts = classes.sum(axis=0)
        means = classes.T @ self.fit / counts[:, None]
        within = self.scatter - (means.T * counts) @ means
        weights = np.linalg.solve((within + self.ridge) / len(self.fit), means.T)
        offsets = np.log(counts) - (means.T * weights).sum(axis=0) / 2
        return (self.test @ weights + offsets).argmax(axis=1)


class _TokenRegression:
    """Least squares on the one-hot tokens up to one position."""

    def __init__(self, tokens: Tensor, fitted: int) -> None:
        columns = [_one_hot(column, fitted) for column in tokens.numpy().T]
        self.design, self.fitted = np.hstack(columns), fitted
        gram = self.design[:fitted].T @ self.design[:fitted]
        self.factor = linalg.cho_factor(gram + 1e-6 * np.eye(len(gram)))

    def residuals(self, values: Floats) -> Floats:
        products = self.design[: self.fitted].T @ values[: self.fitted]
        return values - self.design @ linalg.cho_solve(self.factor, products)


class Prober:
    """Probes for every digit and carry that varies among the `fit` problems."""

    def __init__(self, fit: Aligned, test: Aligned, rng: np.random.Generator) -> None:
        self.fitted = len(fit)
        self.both = fit.like(np.concatenate([fit.problems, test.problems]))
        labelled = features(self.both, carry_kind(self.both))
        classes = {name: _one_hot(labels, self.fitted) for name, labels in labelled.items()}
        self.classes = {name: table for name, table in classes.items() if table.shape[1] > 1}
        self.shuffle = rng.permutation(self.fitted)

    def _accuracy(self, stream: _Stream, name: str, *, shuffled: bool = False) -> float:
        fit, test = np.split(self.classes[name], [self.fitted])
        guesses = stream.classify(fit[self.shuffle] if shuffled else fit)
        return float(test[np.arange(len(test)), guesses].mean())

    def _computed(
        self, stream: _Stream, tokens: _TokenRegression, unexplained: Mapping[str, Floats]
    ) -> dict[str, float]:
        fit, test = np.split(tokens.residuals(stream.rows), [self.fitted])
        factor, scores = linalg.cho_factor(fit.T @ fit + stream.ridge), {}
        for name, residuals in unexplained.items():
            known, wanted = np.split(residuals, [self.fitted])
            missed = np.sum((wanted - test @ linalg.cho_solve(factor, fit.T @ known)) ** 2)
            variance = len(wanted) * self.classes[name].var(axis=0).sum()
            left = np.sum(wanted**2)
            scores[name] = max(0.0, 1 - missed / left) if left > _GIVEN_AWAY * variance else 0.0
        return scores

    def _token_regression(self, position: int) -> _TokenRegression:
        return _TokenRegression(self.both.inputs[:, : position + 1], self.fitted)

    def everywhere(self, model: Transformer) -> dict[str, Probe]:
        """Each feature's probe at every stream and position."""
        streams = list(self.both.trace(model, names=stream_names(model)).values())
        shape = (3, len(streams), self.both.inputs.shape[1])
        scores = {name: np.zeros(shape) for name in self.classes}
        for position in range(shape[2]):
            tokens = self._token_regression(position)
            unexplained = {name: tokens.residuals(table) for name, table in self.classes.items()}
            for index, activations in enumerate(streams):
                stream = _Stream(activations[:, position], self.fitted)
                for name, computed in self._computed(stream, tokens, unexplained).items():
                    real, control = (
                        self._accuracy(stream, name, shuffled=s) for s in (False, True)
                    )
                    scores[name][:, index, position] = real, control, computed
        return {
            name: {
                "accuracy": accuracy.tolist(),
                "shuffled": shuffled.tolist(),
                "computed": computed.tolist(),
                "first_computed": _first_computed(computed),
            }
            for name, (accuracy, shuffled, computed) in scores.items()
        }

    def computed_at(self, model: Transformer, sites: Mapping[str, Site]) -> dict[str, float]:
        """The score `computed` of some features, each at one site."""
        if not sites:
            return {}
        streams = list(self.both.trace(model, names=stream_names(model)).values())
        scores: dict[str, float] = {}
        for position in {site["position"] for site in sites.values()}:
            tokens = self._token_regression(position)
            for name, site in sites.items():
                if site["position"] == position:
                    stream = _Stream(streams[site["stream"]][:, position], self.fitted)
                    unexplained = {name: tokens.residuals(self.classes[name])}
                    scores |= self._computed(stream, tokens, unexplained)
        return {name: scores[name] for name in sites}


def _first_computed(scores: Floats) -> Site | None:
    for stream, row in enumerate(scores):
        if row.max() >= COMPUTED:
            return {"stream": stream, "position": int(row.argmax())}
    return None
