"""Number embeddings that a run starts from in place of random ones: a pattern, or another model's.

A pattern is a few features of each number, each of unit variance, added along random directions to
a weakened copy of the random embedding. All patterns of one seed share those directions, and the
three that code the last digit hold the same variance, so they differ only in what they say.
"""

import numpy as np

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError

_PERIOD = 10
_RANDOM_PART = 0.6
# Of a feature in each coordinate, beside the random embedding's deviation. An eighth of this is
# erased by the embedding's early, noisy updates before the layers can read it.
_STRENGTH = 1.5


def _features(pattern: str, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """The line (count, 1), and the code of the last digit (count, any); zeros if it has none."""
    numbers = np.arange(count)
    line, digits = (numbers - numbers.mean())[:, None] / numbers.std(), numbers % _PERIOD
    if pattern == "lookup":  # the corners of a simplex, so that no two digits are neighbours
        corners = np.eye(_PERIOD) - 1 / _PERIOD
        return line, corners[digits] * np.sqrt(2 / (1 - 1 / _PERIOD))
    places = rng.permutation(_PERIOD)[digits] if pattern == "scrambled" else digits
    angles = 2 * np.pi * places / _PERIOD
    circle = np.sqrt(2) * np.column_stack([np.cos(angles), np.sin(angles)])
    return line * (pattern != "circle"), circle * (pattern != "line")


def with_pattern(pattern: str, random: Floats, rng: np.random.Generator) -> Floats:
    count, width = random.shape
    if count < _PERIOD or width <= _PERIOD:
        raise InputError(
            f"embedding is {pattern!r}, which needs {_PERIOD} number tokens and a width above "
            f"{_PERIOD}, and the model has {count} of width {width}; raise those, or drop it"
        )
    directions = np.linalg.qr(rng.standard_normal((width, 1 + _PERIOD)))[0].T
    features = np.hstack(_features(pattern, count, rng))
    planted = features @ directions[: features.shape[1]] * np.sqrt(width)
    return _RANDOM_PART * random + _STRENGTH * random.std() * planted


def from_matrix(source: str, matrix: Floats, random: Floats, rng: np.random.Generator) -> Floats:
    """A matrix of another width keeps its leading components, at the random embedding's size."""
    count, width = random.shape
    if len(matrix) < count or not np.isfinite(matrix).all() or not np.ptp(matrix, axis=0).any():
        raise InputError(
            f"embedding {source!r} has {len(matrix)} rows; give {count} that are finite and not "
            "all alike, one for each number"
        )
    if matrix.shape[1] == width:
        return matrix
    left, sizes, _ = np.linalg.svd(matrix - matrix.mean(axis=0), full_matrices=False)
    components = (left * sizes)[:, :width]
    turned = components @ np.linalg.qr(rng.standard_normal((width, components.shape[1])))[0].T
    return turned * (random.std() / turned.std())
