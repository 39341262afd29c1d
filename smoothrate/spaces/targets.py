"""Random targets in a γ-smooth space, applied along sequences, and noisy samples of them."""

import copy
import io
import math
from functools import cached_property
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smoothrate._runkit.arrays import Floats, finite_array
from smoothrate._runkit.checks import InputError, check_integer, check_real, check_seed
from smoothrate._runkit.folder import as_path, check_writable
from smoothrate._runkit.storage import FORMAT, write_atomic
from smoothrate.spaces.fourier import FourierBasis
from smoothrate.spaces.smoothness import (
    Space,
    check_space,
    floor_of,
    kept_blocks,
    ordered_terms,
    variances_of,
)

MAX_VALUES = 2**30  # numbers in one array of inputs or frequencies
_QUADRATURE_POINTS = 2**16


class Target:
    """A truncated series in the space's basis. `sample_target` and `load_target` make one.

    It is shift-equivariant: every output is the same function of the window around its token.

    Arguments:
        space: The space that it lies in.
        truncation: It has the blocks with γ(s) below this.
        coefficients: One for each term, from rough to smooth.
        p, theta: The exponents of its `norm`.
    """

    def __init__(
        self,
        space: Space,
        truncation: float,
        coefficients: Floats,
        p: float = 2,
        theta: float = math.inf,
    ) -> None:
        for name, value, low in (("p", p, 2), ("theta", theta, 1)):
            if value != math.inf:
                check_real(name, value, low)
        check_space(space)
        self.space, self.truncation, self.p, self.theta = space, truncation, p, theta
        self.blocks = kept_blocks(space, truncation)
        self.terms, self.block_of = ordered_terms(space, self.blocks)
        self.coefficients = self._checked(coefficients)

    def _checked(self, coefficients: ArrayLike) -> Floats:
        array, count = finite_array("coefficients", coefficients), len(self.terms)
        if array.shape != (count,):
            raise InputError(f"coefficients has shape {array.shape}; give {count}, one a term")
        return array.copy()

    @property
    def frequencies(self) -> NDArray[np.int32]:
        """(terms, channels, 2V+1): negative for a cosine, positive for a sine."""
        shape = (len(self.terms), self.space.a.size)
        check_integer("terms × coordinates", math.prod(shape), 1, MAX_VALUES)
        dense = np.zeros(shape, np.int32)
        dense[:, self.blocks.active] = self.terms
        return dense.reshape(-1, *self.space.a.shape)

    def norm(self) -> float:
        """(Σ_s (2^γ(s)·‖δ_s f‖_p)^θ)^(1/θ), exact for p = 2 and by quadrature for other p.

        In a piecewise space it is of δ_s f∘Π under the input law. That is the same, since ranks are
        independent of what f reads; with a user's own importance it is taken from a sample.
        """
        every = range(len(self.blocks.gamma))
        if (points := self.space.norm_points()) is not None:
            blocks = np.array([self._sampled_block_norm(block, points) for block in every])
        elif self.p == 2:
            blocks = np.sqrt(np.bincount(self.block_of, self.coefficients**2))
        else:
            blocks = np.array([self._block_norm(block) for block in every])
        return _power_sum(2**self.blocks.gamma * blocks, self.theta)

    def risk_floor(self, observations: float, noise: float) -> float:
        """The least average risk that any estimator can have on targets drawn as this one was.

        It is `risk_floor` over this target's terms, at the scale that its coefficients have.

        Arguments:
            observations: Sequences times the outputs of each.
            noise: The standard deviation σ of the noise.
        """
        check_real("noise", noise, 0, strict=True)
        check_real("observations", observations, 0, strict=True)
        drawn = (variances := variances_of(self.space, self.blocks)) > 0
        scale = np.mean(self.coefficients[drawn] ** 2 / variances[drawn])
        return floor_of(scale * variances, observations, noise)

    def _block_norm(self, block: int) -> float:
        """On a grid that is exact for even p ≤ 16, or on Sobol points where it is too large."""
        from scipy.stats import qmc

        members, levels = self.block_of == block, self.blocks.levels[block].astype(int)
        if not levels.any():
            return abs(self.coefficients[members][0])
        counts = (16 * 2 ** levels[levels > 0]).tolist()
        if math.prod(counts) <= 4 * _QUADRATURE_POINTS:
            points = np.indices(counts).reshape(len(counts), -1).T / counts
        else:
            points = qmc.Sobol(len(counts), seed=0).random(_QUADRATURE_POINTS)
        terms = self.terms[members][:, levels > 0]
        basis = FourierBasis(terms, np.arange(len(counts)))
        values = basis.combine(self.coefficients[members], np.ascontiguousarray(points))
        return _mean_norm(values, self.p)

    def _sampled_block_norm(self, block: int, points: Floats) -> float:
        members = self.block_of == block
        values = self.basis_of(members).combine(self.coefficients[members], points)
        return _mean_norm(values, self.p)

    def basis_of(self, terms: slice | NDArray[np.bool_]) -> FourierBasis:
        """It reads what `space.arrange` returns."""
        channels = len(self.space.a)
        channel, place = np.unravel_index(self.blocks.active, self.space.a.shape)
        return FourierBasis(self.terms[terms], place * channels + channel, stride=channels)

    @cached_property
    def _basis(self) -> FourierBasis:
        return self.basis_of(slice(None))

    def __call__(self, x: ArrayLike) -> Floats:
        """(n, length, channels) → (n, length − 2V). Output i belongs to token i + V."""
        space = self.space
        x, window = space.checked_inputs(x), space.a.shape[1]
        values = [
            self._basis.combine(self.coefficients, piece, piece.shape[1] - window + 1)
            for piece in map(space.arrange, space.pieces(x))
        ]
        return np.concatenate(values).reshape(len(x), x.shape[1] - 2 * space.radius)

    def with_coefficients(self, coefficients: Floats) -> Self:
        """The same terms, with other coefficients."""
        other = copy.copy(self)
        other.coefficients = self._checked(coefficients)
        return other

    def to_arrays(self) -> dict[str, Any]:
        return self.space.to_arrays() | {
            "truncation": self.truncation,
            "p": self.p,
            "theta": self.theta,
            "active": self.blocks.active,
            "frequencies": self.terms,
            "coefficients": self.coefficients,
        }

    def save(self, path: str | PathLike[str]) -> None:
        """Write the target to the `.npz` file `path`, which `load_target` reads."""
        _write_arrays(path, self.to_arrays())

    def export(
        self, path: str | PathLike[str], n: int, outputs: int = 1, noise: float = 1.0, seed: int = 0
    ) -> None:
        """`save`, with `x` and `y` of `sample_data` beside it, and the noiseless `truth`."""
        x, y = sample_data(self, n, outputs, noise, seed)
        sample = {"x": x, "y": y, "truth": self(x), "noise": noise, "seed": seed}
        _write_arrays(path, self.to_arrays() | sample)


def _write_arrays(path: str | PathLike[str], arrays: dict[str, Any]) -> None:
    check_writable(path := as_path("path", path))
    content = io.BytesIO()
    np.savez(content, format=FORMAT, **arrays)
    write_atomic(path, content.getvalue())


def _mean_norm(values: Floats, power: float) -> float:
    return _power_sum(np.abs(values), power) / values.size ** (1 / power)


def _power_sum(values: Floats, power: float) -> float:
    top = float(values.max())
    return (
        top
        if power == math.inf or top == 0
        else top * ((values / top) ** power).sum() ** (1 / power)
    )


def draw_target(
    space: Space, truncation: float, seed: int, p: float = 2, theta: float = math.inf
) -> Target:
    """A draw from the law of `variances_of` at its own scale, which is what the floor assumes."""
    variances = variances_of(space, kept_blocks(space, truncation))
    normal = np.random.default_rng(seed).standard_normal(len(variances))
    return Target(space, truncation, normal * np.sqrt(variances), p, theta)


def sample_target(
    space: Space, truncation: float = 12.0, seed: int = 0, *, p: float = 2, theta: float = math.inf
) -> Target:
    """A random target of norm 1 with the blocks γ(s) < `truncation`, as rough as the space allows.

    With one seed, a lower truncation gives the first terms of a higher one, up to a factor.
    The floor at this scale is `target.risk_floor(observations, noise)`.

    Arguments:
        space: A `Mixed`, `Anisotropic` or `Piecewise` space.
        truncation: The bound on γ(s). The number of terms grows like 2^(truncation/a†).
        seed: Seed of the coefficients.
        p, theta: The norm is (Σ_s (2^γ(s)·‖δ_s f‖_p)^θ)^(1/θ), with p ≥ 2 and θ ≥ 1.
    """
    check_space(space)
    check_seed("seed", seed)
    drawn = draw_target(space, truncation, seed, p, theta)
    scale = (1 - 1e-14) / drawn.norm()  # rounding must not carry it out of the ball
    return Target(space, truncation, drawn.coefficients * scale, p, theta)


def sample_data(
    target: Target, n: int, outputs: int = 1, noise: float = 1.0, seed: int = 0
) -> tuple[Floats, Floats]:
    """Inputs (n, outputs + 2V, channels), and outputs (n, outputs) with N(0, noise²).

    Inputs are uniform, except the importance channel of a piecewise space.

    Arguments:
        target: From `sample_target` or `load_target`.
        n: Sequences.
        outputs: Outputs of each sequence. Output i belongs to the token i + V.
        noise: The standard deviation σ of the noise.
        seed: Seed of inputs and noise.
    """
    if not isinstance(target, Target):
        raise InputError(f"target is a {type(target).__name__}; give one from sample_target")
    check_integer("n", n, 1, MAX_VALUES)
    check_integer("outputs", outputs, 1, MAX_VALUES)
    check_real("noise", noise, 0)
    check_seed("seed", seed)
    shape = (int(n), int(outputs) + 2 * target.space.radius, target.space.channels)
    check_integer("n × length × channels", math.prod(shape), 1, MAX_VALUES)
    rng = np.random.default_rng(seed)
    x = target.space.draw_inputs(rng, *map(int, (n, outputs)))
    return x, target(x) + noise * rng.standard_normal((n, outputs))
