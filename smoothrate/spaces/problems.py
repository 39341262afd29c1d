"""What a sweep learns. A space of random targets is one kind of problem, and a user's another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from smoothrate._runkit.arrays import Floats, finite_array
from smoothrate._runkit.checks import InputError, check_integer, check_real, check_seed
from smoothrate.spaces.smoothness import MAX_CHANNELS, MAX_RADIUS

Sample = tuple[Floats, Floats]  # x (n, outputs + 2·radius, channels) and y (n, outputs)


class Sampler(Protocol):
    """The data of one repeat."""

    def sample(self, n: int, outputs: int, noise: float, seed: int) -> Sample:
        """To train on."""

    def test_sample(self, n: int, outputs: int, seed: int) -> Sample:
        """To take the risk on: fresh, and without noise where that is possible."""


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What a sweep stores of a user's problem. It is all that a report needs."""

    radius: int
    channels: int
    exponent: float | None
    sequences: int | None = None  # of a data set, those that sizes are drawn from
    outputs: int | None = None  # of a data set


class RateProblem(ABC):
    """The part of a problem that a sweep stores and a report reads."""

    radius: int
    channels: int
    exponent: float | None  # that theory gives, if there is one
    title: str

    @property
    def coordinates(self) -> int:
        """In an output's window."""
        return (2 * self.radius + 1) * self.channels

    @property
    def a_dagger(self) -> float | None:
        """The effective smoothness that has this exponent, if any has."""
        if self.exponent is None or self.exponent >= 1:
            return None
        return self.exponent / (2 - 2 * self.exponent)

    def floor(self, observations: int, noise: float) -> float | None:
        """The least average risk that any estimator can have, where that is known."""
        return None

    @abstractmethod
    def to_config(self) -> dict[str, Any]:
        """What a `config.json` holds of it."""

    @abstractmethod
    def cautions(self, largest: int, outputs: int, noise: float) -> list[str]:
        """What a reader must know before trusting a sweep that goes up to `largest` sequences."""


class UsersProblem(RateProblem):
    """A user's problem as a folder knows it, without its code or data."""

    def __init__(self, facts: Facts) -> None:
        check_integer("radius", facts.radius, 0, MAX_RADIUS)
        check_integer("channels", facts.channels, 1, MAX_CHANNELS)
        if facts.exponent is not None:
            check_real("exponent", facts.exponent, 0, 100, strict=True)
        self.facts, self.radius, self.channels = facts, int(facts.radius), int(facts.channels)
        self.exponent = None if facts.exponent is None else float(facts.exponent)
        kind = "your target" if facts.sequences is None else "your data"
        self.title = f"{kind}, {self.coordinates} coordinates"

    def to_config(self) -> dict[str, Any]:
        return {"problem": asdict(self.facts)}

    def cautions(self, largest: int, outputs: int, noise: float) -> list[str]:
        if (sequences := self.facts.sequences) is None:
            return []
        return [
            "The error is measured against held-out labels, so it includes their noise and levels "
            "off above zero. The fit with an irreducible part allows for that.",
            f"Repeats are subsamples of one data set (up to {largest:,} of {sequences:,} rows) "
            "with one held-out part, and are not independent. An interval covers only the choice "
            "of subsample, and is too narrow for a new data set.",
        ]


def _shaped(name: str, values: object, shape: tuple[int, ...]) -> Floats:
    if (array := finite_array(name, values)).shape != shape:
        raise InputError(f"{name} has shape {array.shape}; return {shape}")
    return array


@dataclass(frozen=True)
class _Function:
    target: Callable[[Floats], ArrayLike]
    inputs: Callable[[int, int, np.random.Generator], ArrayLike]
    radius: int
    channels: int

    def sample(self, n: int, outputs: int, noise: float, seed: int) -> Sample:
        rng, length = np.random.default_rng(seed), outputs + 2 * self.radius
        shape = (n, length, self.channels)
        x = _shaped("what inputs returned", self.inputs(n, length, rng), shape)
        truth = _shaped("what target returned", self.target(x.copy()), (n, outputs))
        return x, truth + noise * rng.standard_normal((n, outputs))

    def test_sample(self, n: int, outputs: int, seed: int) -> Sample:
        return self.sample(n, outputs, 0.0, seed)


@dataclass(frozen=True)
class _DataSet:
    pool: Sample
    held_out: Sample

    def sample(self, n: int, outputs: int, noise: float, seed: int) -> Sample:
        rows = np.random.default_rng(seed).choice(len(self.pool[0]), n, replace=False)
        return self.pool[0][rows], self.pool[1][rows]

    def test_sample(self, n: int, outputs: int, seed: int) -> Sample:
        return self.held_out[0].copy(), self.held_out[1].copy()


@dataclass(frozen=True)
class Columns:
    """The columns of a pandas table whose rows are held as numbers.

    A value that is no number is held as its place among its column's `levels`.
    """

    names: tuple[Any, ...]
    dtypes: tuple[Any, ...]
    levels: tuple[Any, ...]  # None for a column of numbers

    @classmethod
    def of(cls, frame: Any) -> tuple["Columns", Floats]:
        import pandas

        frame, rows, levels = frame.infer_objects(), np.empty(frame.shape), list[Any]()
        for place, (name, column) in enumerate(frame.items()):
            if column.dtype.kind in "biufc":
                numbers, found = column.where(column.notna()), None
                rows[:, place] = finite_array(f"the column {name!r}", numbers, may_be_missing=True)
            else:
                codes, found = pandas.factorize(column)
                rows[:, place] = np.where(codes < 0, np.nan, codes)
            levels.append(found)
        return cls(tuple(frame.columns), tuple(frame.dtypes), tuple(levels)), rows

    @property
    def not_numeric(self) -> list[Any]:
        pairs = zip(self.names, self.levels, strict=True)
        return [name for name, levels in pairs if levels is not None]

    def frame(self, rows: Floats, *, typed: bool) -> Any:
        """These rows as a table again. Unless it is `typed`, every column holds floats."""
        import pandas

        columns = [pandas.Series(values) for values in rows.T]
        for place, levels in enumerate(self.levels if typed else ()):
            if levels is not None:
                columns[place] = pandas.Series(levels).reindex(rows[:, place])
            columns[place] = columns[place].reset_index(drop=True).astype(self.dtypes[place])
        return pandas.concat(columns, axis=1).set_axis(list(self.names), axis=1)


@dataclass(frozen=True)
class _Table(_DataSet):
    columns: Columns


@dataclass(frozen=True)
class _Uniform:
    channels: int

    def __call__(self, n: int, length: int, rng: np.random.Generator) -> Floats:
        return rng.random((n, length, self.channels))


class Problem(UsersProblem):
    """Your own target and input law, for `measure_rate`. For a data set, see `Problem.from_data`.

    Each repeat draws new samples of the one target, and adds Gaussian noise to its values.

    Arguments:
        target: Maps x (n, length, channels) to (n, length − 2·radius). Output i belongs to the
            token i + radius.
        inputs: `inputs(n, length, rng)` returns x, drawn from the NumPy generator `rng`. By default
            x is uniform on [0, 1].
        radius: Tokens on each side of an output that the target may read.
        channels: Numbers in a token.
        exponent: The convergence rate that your theory gives. Without one there is no verdict.
    """

    def __init__(
        self,
        target: Callable[[Floats], ArrayLike],
        inputs: Callable[[int, int, np.random.Generator], ArrayLike] | None = None,
        radius: int = 1,
        channels: int = 1,
        exponent: float | None = None,
    ) -> None:
        super().__init__(Facts(radius=radius, channels=channels, exponent=exponent))
        code = (target, _Uniform(self.channels) if inputs is None else inputs)
        for name, function in zip(("target", "inputs"), code, strict=True):
            if not callable(function):
                raise InputError(f"{name} is a {type(function).__name__}; give a function")
        self.sampler: Sampler = _Function(*code, self.radius, self.channels)

    @classmethod
    def from_data(
        cls,
        x: ArrayLike,
        y: ArrayLike,
        *,
        test_fraction: float = 0.2,
        exponent: float | None = None,
        seed: int = 0,
    ) -> "Problem":
        """A data set. Each size is a subsample of it, and the error is taken on a held-out part.

        Arguments:
            x: (n, length, channels), or a table (n, features), whose row is then a single token.
                Missing values, and a pandas table's names and text, reach `from_sklearn`.
            y: (n,) or (n, outputs), where length − outputs is even: twice the radius.
            test_fraction: The fraction of the rows to hold out.
            exponent: The convergence rate that your theory gives, if any.
            seed: Seed of the choice of held-out rows.
        """
        columns = None
        if hasattr(x, "columns") and hasattr(x, "iloc"):
            columns, x = Columns.of(x)
        x, y = finite_array("x", x, may_be_missing=True), finite_array("y", y)
        check_real("test_fraction", test_fraction, 0, 0.9, strict=True)
        check_seed("seed", seed)
        tokens, labels = x[:, None] if x.ndim == 2 else x, y[:, None] if y.ndim == 1 else y
        fits = (tokens.ndim, labels.ndim) == (3, 2) and len(x) == len(y) and labels.size
        if not fits or (spare := tokens.shape[1] - labels.shape[1]) < 0 or spare % 2:
            raise InputError(
                f"x has shape {x.shape} and y {y.shape}; give (n, features) with (n,), or "
                "(n, outputs + 2·radius, channels) with (n, outputs)"
            )
        held = math.ceil(test_fraction * len(x))
        test, pool = np.split(np.random.default_rng(seed).permutation(len(x)), [held])
        facts = Facts(
            radius=spare // 2,
            channels=tokens.shape[2],
            exponent=exponent,
            sequences=len(pool),
            outputs=labels.shape[1],
        )
        problem = cls.__new__(cls)
        UsersProblem.__init__(problem, facts)
        parts = (tokens[pool], labels[pool]), (tokens[test], labels[test])
        problem.sampler = _Table(*parts, columns) if columns else _DataSet(*parts)
        return problem
