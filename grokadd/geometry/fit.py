"""How much of a set of number embeddings is a helix (Kantamneni and Tegmark, 2025).

Row a is regressed on [a, sin(2πa/T), cos(2πa/T)] for each period T. The regression says how
much variance those columns explain; whether there is a circle is decided in `periodicity`.
"""

import logging
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import fft
from scipy.special import betaincc

from grokadd.geometry.periodicity import Periodicity, measure_periodicity
from grokadd.geometry.spectra import (
    Peak,
    find_waves,
    fine_spectrum,
    fourier_power,
    orthonormal_span,
    strongest_peaks,
    waves,
)
from grokadd.grokking.progress import frequency_norms, key_frequencies
from grokadd.tasks.modular import Modular
from grokadd.tasks.task import Task
from smoothrate._runkit.arrays import Floats, real_array
from smoothrate._runkit.checks import InputError, check_integer, check_real
from smoothrate._runkit.presentation import COLOURS, MARKERS, data_frame, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ROWS, MAX_COLUMNS = 5000, 65_536
TRANSPOSED = (
    "the matrix looks transposed, with a pattern from column to column and none down its rows"
)
_INSPECTED = 512  # rows and columns
_NO_PATTERN, _CLEAR_PATTERN = 1e-4, 1e-12  # p-values


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not (2 <= shape[0] <= MAX_ROWS and 1 <= shape[1] <= MAX_COLUMNS):
        raise InputError(
            f"the matrix has shape {shape}; give (numbers, width), "
            f"at most ({MAX_ROWS}, {MAX_COLUMNS})"
        )


def _pattern_p_value(rows: NDArray[np.float64]) -> float:
    """Of the largest share of the variance at one frequency, if the rows were in no order."""
    rows = rows - rows.mean(axis=0)
    count, total = len(rows), np.vdot(rows, rows)
    if count < 4 or not total > 0:
        return 1.0
    power = (np.abs(fft.rfft(rows, axis=0)) ** 2).sum(axis=1)
    power[1 : (count + 1) // 2] *= 2  # for the mirror images
    share = min(power.max() / (count * total), 1)
    width = total**2 / ((rows @ rows.T) ** 2).sum()  # so many independent columns act alike
    return float(count / 2 * betaincc(width, width * (count - 3) / 2, share))


def looks_transposed(matrix: NDArray[np.generic]) -> bool:
    """Whether the columns follow a trend or a wave as numbers do, and the rows do not."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        return False
    corner = np.asarray(matrix[:_INSPECTED, :_INSPECTED], float)
    if not np.isfinite(corner).all() or not corner.any():
        return False
    corner = corner / np.abs(corner).max()
    corner -= corner.mean(axis=0)  # what all rows share, such as a position's code, says nothing
    return _pattern_p_value(corner) > _NO_PATTERN and _pattern_p_value(corner.T) < _CLEAR_PATTERN


_log = logging.getLogger(__name__)
MAX_PERIODS = 2500
_PERMUTATIONS = 999
_SHUFFLED_COLUMNS = 600  # multiplied at once: enough for a fast matrix product


# Shapes tell the ten digits apart in grey too.
_DIGIT_MARKERS = (*MARKERS, "<", ">")
VERDICT_STYLES: dict[str, dict[str, Any]] = {
    "circle": {"marker": "o", "color": COLOURS[1]},
    "periodic": {"marker": "s", "color": COLOURS[0]},
}
_PLANES_IN_A_ROW = 6


def axes_or_new(ax: object, width: float, height: float) -> "Axes":
    """The axes that a user gave to `plot`, or those of a new figure."""
    from matplotlib.axes import Axes

    if ax is not None and not isinstance(ax, Axes):
        raise InputError(f"ax is {ax!r}; give one matplotlib Axes, and save with ax.figure.savefig")
    return ax or new_figure(width, height).add_subplot()


def draw_numbers(axes: Any, points: Floats, period: float, scale: float = 1) -> None:
    """A colour and shape for each class of a mod T; with more than ten, a colour for each phase."""
    from matplotlib import colormaps

    colours = colormaps["tab10"]
    numbers, size = np.arange(len(points)), scale * (4.5 if len(points) <= 300 else 1.5)
    if period == int(period) and period <= len(_DIGIT_MARKERS):
        for residue, marker in enumerate(_DIGIT_MARKERS[: int(period)]):
            members = points[residue :: int(period)].T
            axes.plot(*members, marker, color=colours(residue), markersize=size, label=str(residue))
    else:
        phases = numbers % float(period)
        axes.scatter(*points.T, c=phases, s=size**2, cmap="hsv", vmin=0, vmax=float(period))


@dataclass(frozen=True, kw_only=True, repr=False)
class HelixFit:
    """What `fit_helix` found. Fractions are of the variance about the mean row.

    Only `periodicity` says whether there is a circle: a straight line has an `r2` of 1 and the
    smallest possible `p_value`.
    """

    periods: list[float]
    periodicity: list[Periodicity] = field(default_factory=list)  # a verdict for each period
    r2: float  # the fraction that the line and the circles explain, with an intercept
    r2_paper: float  # without, as published: a perfect straight line scores only 0.257
    chance: float  # the mean of `r2` over random embeddings
    lookup: float  # its mean over embeddings that are a random vector for each last digit
    p_value: float  # of `r2`, against shuffled rows: any smooth dependence on a makes it small
    linear: float  # the fraction that the line explains alone
    circular: float  # what the circles add to it
    importance: list[float]  # power at 1/T over the mean power, trend included; 1 for noise
    spectrum: list[float]  # the same at the frequencies k/numbers, k = 1..numbers/2
    peaks: list[Peak] = field(default_factory=list)  # the strongest periods that stand out
    planes: InitVar[Sequence[Floats]] = ()  # the rows on each period's plane, for `plot`
    fine: InitVar[tuple[Floats, Floats] | None] = None  # and their `detrended_spectrum`

    def __post_init__(self, planes: Sequence[Floats], fine: tuple[Floats, Floats] | None) -> None:
        vars(self)["_fine"] = fine
        vars(self)["_planes"] = dict(zip(self.periods, planes, strict=False))

    def __repr__(self) -> str:
        verdicts = (f"T = {each['period']:.4g}: {each['verdict']}" for each in self.periodicity)
        return f"HelixFit({', '.join(verdicts)}; r2 = {self.r2:.3f})"

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each period: its verdict and the evidence."""
        return data_frame([dict(each) for each in self.periodicity])

    def _draw_plane(self, ax: "Axes", test: Periodicity, scale: float = 1) -> None:
        draw_numbers(ax, vars(self)["_planes"][test["period"]], test["period"], scale)
        ax.set(xticks=[], yticks=[])
        ax.set_aspect("equal", adjustable="datalim")

    def _draw_all(self, ax: "Axes") -> None:
        """The spectrum, and above it each period's plane, in the order of their frequencies."""
        tests = sorted(self.periodicity, key=lambda test: -test["period"])
        rows = -(-len(tests) // _PLANES_IN_A_ROW)
        columns, height = -(-len(tests) // rows), 1 / (rows + 1)
        for index, test in enumerate(tests):
            row, column = divmod(index, columns)
            corner = ((column + 0.06) / columns, 1 - (row + 0.97) * height)
            plane = ax.inset_axes((*corner, 0.88 / columns, 0.78 * height))
            self._draw_plane(plane, test, 0.6)
            plane.set_title(f"{test['period']:.4g}: {test['verdict']}", size=9, pad=3)
        frequencies, variances = vars(self)["_fine"]
        ax.plot(frequencies, variances, color="grey", linewidth=1)
        for verdict, style in VERDICT_STYLES.items():
            if at := [1 / test["period"] for test in tests if test["verdict"] == verdict]:
                ax.scatter(at, np.interp(at, frequencies, variances), zorder=3, **style)
        top = max(variances.max(), self.chance / len(tests))
        ax.set(xlabel="frequency 1/T", xlim=(0, 0.51), ylim=(0, 1.15 * top / height))
        ax.set_yticks([0, top], ["0", f"{top:.1%}"])
        ax.set_ylabel("variance", y=height / 2)

    def plot(self, ax: "Axes | None" = None, period: float | None = None) -> "Axes":
        """The numbers on the plane of each period, with its verdict, above their spectrum.

        If the fit has one period, or you choose a `period`, that plane is drawn alone. It draws on
        `ax` or on new axes, which it returns.
        """
        tests = [test for test in self.periodicity if period in (None, test["period"])]
        if not tests:
            raise InputError(f"period is {period!r}; choose from {self.periods}")
        if period is None and len(tests) > 1:
            if len(tests) > 4 * _PLANES_IN_A_ROW:
                raise InputError(f"{len(tests)} planes do not fit in a figure; give a period")
            rows = -(-len(tests) // _PLANES_IN_A_ROW)
            self._draw_all(ax := axes_or_new(ax, 9, 2.5 + 1.8 * rows))
            return ax
        self._draw_plane(ax := axes_or_new(ax, 5, 5), tests[0])
        ax.set_title(f"T = {tests[0]['period']:.4g}: {tests[0]['verdict']}")
        return ax


def checked_periods(periods: object) -> list[float]:
    listed = np.array(periods, dtype=object, ndmin=1).tolist()
    check_integer("the count of periods", len(listed), 1, MAX_PERIODS)
    for period in listed:
        check_real("a period", period, 2)
    return [int(period) if period == int(period) else float(period) for period in listed]


def _centred(matrix: ArrayLike) -> Floats:
    if hasattr(matrix, "shape"):  # before any copy is made
        check_shape(tuple(matrix.shape))
    if hasattr(matrix, "detach"):  # a torch tensor
        matrix = matrix.detach().cpu().double().numpy()
    rows = real_array("the matrix", matrix)
    check_shape(rows.shape)
    if not np.isfinite(rows).all():
        raise InputError("the matrix holds NaN or infinity; give finite numbers")
    if (rows == rows[0]).all():
        raise InputError("all rows of the matrix are equal; give one that varies")
    rows = rows / max(rows.max(), -rows.min())
    rows -= rows.mean(axis=0)
    return rows


def _compact(rows: Floats) -> Floats:
    """Rows with the same inner products, in no more columns than there are rows."""
    return np.linalg.qr(rows.T).R.T if rows.shape[1] > len(rows) else rows


def compact_rows(matrix: ArrayLike) -> Floats:
    """A user's matrix, checked, and as the search and the test take it."""
    return _compact(_centred(matrix))


def _share(span: Floats, rows: Floats) -> float:
    return float(((span.T @ rows) ** 2).sum() / (rows**2).sum())


def _mean_power(rows: Floats) -> float:
    """Over the non-zero Fourier frequencies, by Parseval's theorem."""
    return float(len(rows) * np.vdot(rows, rows) / (len(rows) - 1))


def _relative_power(rows: Floats, frequencies: ArrayLike) -> Floats:
    powers = ((waves(len(rows), frequencies).T @ rows) ** 2).sum(axis=1)
    return powers.reshape(2, -1).sum(axis=0) / _mean_power(rows)


def spectrum(matrix: ArrayLike, frequencies: ArrayLike) -> Floats:
    """Power at each frequency, summed over dimensions, over the mean of all non-zero ones."""
    return _relative_power(_centred(matrix), frequencies)


def detrended_spectrum(matrix: ArrayLike) -> tuple[Floats, Floats]:
    """A fine grid of frequencies, and the fraction of the variance at each, after the trend."""
    rows = compact_rows(matrix)
    return fine_spectrum(rows, find_waves(rows))


def helix_directions(matrix: Floats, periods: Sequence[float]) -> Floats:
    """(1 + 2·periods, width): the least-squares vector of each column of `helix_basis`."""
    basis = helix_basis(len(matrix), periods)
    return np.linalg.lstsq(basis - basis.mean(axis=0), matrix - matrix.mean(axis=0), 1e-9)[0]


def circle_coordinates(matrix: ArrayLike, period: float) -> Floats:
    """(numbers, 2): the rows projected on the plane of the fitted circle."""
    rows = _centred(matrix)
    points = rows @ np.linalg.qr(helix_directions(rows, [period])[1:].T)[0]
    return np.pad(points, ((0, 0), (0, 2 - points.shape[1])))


def moving_coordinates(matrices: Sequence[Floats], period: float) -> Floats:
    """(matrices, numbers, 2): each on the plane of the last one's circle.

    Each is centred and scaled to rows of mean square 1, so that weight decay shrinks no circle.
    """
    plane = np.linalg.qr(helix_directions(_centred(matrices[-1]), [period])[1:].T)[0]
    rows = np.array(matrices, float)
    rows -= rows.mean(axis=1, keepdims=True)
    sizes = np.sqrt((rows**2).sum(axis=2).mean(axis=1))
    points = rows @ plane / np.where(sizes > 0, sizes, 1)[:, None, None]
    return np.pad(points, ((0, 0), (0, 0), (0, 2 - points.shape[2])))


def line_coordinates(matrix: ArrayLike, period: float) -> Floats:
    """(numbers,): the rows projected on the part of the fitted line that leaves the circle's plane.

    It is zero if the line lies in that plane, as it must at a width of 2.
    """
    rows = _centred(matrix)
    directions = helix_directions(rows, [period])
    plane = orthonormal_span(directions[1:].T)
    axis = directions[0] - plane @ (plane.T @ directions[0])
    length = np.linalg.norm(axis)
    return rows @ axis / length if length > 1e-9 else np.zeros(len(rows))


def helix_basis(count: int, periods: Sequence[float]) -> Floats:
    """Columns: the line, each period's sine, and each period's cosine."""
    a = np.arange(count)
    angles = 2 * np.pi * a[:, None] / np.array(periods, dtype=float)
    return np.column_stack([a / count, np.sin(angles), np.cos(angles)])


def _linear_share(rows: Floats) -> float:
    line = helix_basis(len(rows), [])
    return _share(orthonormal_span(line - line.mean()), rows)


def _shuffle_p_value(span: Floats, rows: Floats, r2: float) -> float:
    """The fraction of shuffles that score `r2` or more, counting the rows as they are as one."""
    rng, total, single = np.random.default_rng(0), np.vdot(rows, rows), rows.astype(np.float32)
    batch, as_high = max(1, _SHUFFLED_COLUMNS // span.shape[1]), 0
    for done in range(0, _PERMUTATIONS, batch):
        spans = [rng.permutation(span) for _ in range(min(batch, _PERMUTATIONS - done))]
        fitted = np.hstack(spans, dtype=np.float32).T @ single
        shares = np.square(fitted, dtype=float).reshape(len(spans), -1).sum(axis=1) / total
        # Single precision is twice as fast, and only the close calls need more.
        for close in np.flatnonzero(np.isclose(shares, r2, rtol=1e-5, atol=1e-9)):
            shares[close] = _share(spans[close], rows)
        as_high += int((shares >= r2).sum())
    return (1 + as_high) / (1 + _PERMUTATIONS)


def fit_helix(matrix: ArrayLike, periods: Sequence[float] | str = (10,)) -> HelixFit:
    """Test number embeddings for a circle at each period, and regress them on a helix.

    Arguments:
        matrix: An array or tensor of shape (numbers, width), whose row a embeds the number a.
        periods: The periods T of the circles, each at least 2. They need not be whole numbers.
            "auto" takes all that stand out in the spectrum, the strongest first, or 10 if none
            does, and allows for that search in its verdicts.

    Returns:
        A `HelixFit`. Its `periodicity[i]["verdict"]` is "circle", "periodic", "none" or
        "not testable" for `periods[i]`, and its `r2` is the fraction of the variance that the helix
        explains.
    """
    rows = _centred(matrix)
    compact = _compact(rows)
    peaks = strongest_peaks(compact, found := find_waves(compact))
    if searched := isinstance(periods, str):
        if periods != "auto":
            raise InputError(f"periods is {periods!r}; give numbers, such as [10], or 'auto'")
        periods = [peak["period"] for peak in peaks] or [10]
    periods = checked_periods(periods)
    if looks_transposed(rows):
        _log.warning("warning: %s; if its columns are the numbers, pass matrix.T", TRANSPOSED)
    if len(rows) < 2 * len(periods) + 3:
        raise InputError(
            f"{len(rows)} rows are too few for {len(periods)} period(s); "
            f"give at least {2 * len(periods) + 3}, with a row for each number"
        )
    basis = helix_basis(len(rows), periods)
    span = orthonormal_span(basis - basis.mean(axis=0))
    r2, linear = _share(span, rows), _linear_share(rows)
    digits = np.eye(10)[np.arange(len(rows)) % 10]
    return HelixFit(
        periods=periods,
        periodicity=measure_periodicity(compact, periods, found, searched),
        r2=r2,
        r2_paper=_share(orthonormal_span(basis), rows),
        chance=span.shape[1] / (len(rows) - 1),
        lookup=_share(span, digits - digits.mean(axis=0)),
        p_value=_shuffle_p_value(span, compact, r2),
        linear=linear,
        circular=r2 - linear,
        importance=_relative_power(rows, 1 / np.array(periods, dtype=float)).tolist(),
        spectrum=(fourier_power(compact, len(rows))[1:] / _mean_power(rows)).tolist(),
        peaks=peaks,
        planes=[circle_coordinates(compact, period) for period in periods],
        fine=fine_spectrum(compact, found),
    )


def helix_r2(matrix: ArrayLike, period: float = 10) -> float:
    """`fit_helix(matrix).r2` alone, cheap enough for every evaluation."""
    rows = _centred(matrix)
    basis = helix_basis(len(rows), [period])
    return _share(orthonormal_span(basis - basis.mean(axis=0)), rows)


def circular_share(matrix: ArrayLike) -> float:
    """`fit_helix(matrix).circular` alone."""
    rows = _centred(matrix)
    return helix_r2(rows) - _linear_share(rows)


def line_and_circle_shares(matrix: ArrayLike) -> tuple[float, float]:
    """`linear` and `circular` of `fit_helix(matrix)`; both are 0 if all rows are equal."""
    if not np.diff(np.asarray(matrix), axis=0).any():
        return 0.0, 0.0
    linear = _linear_share(_centred(matrix))
    return linear, helix_r2(matrix) - linear


_FEWEST_NUMBERS = 5  # that `fit_helix` takes


def natural_periods(task: Task, embedding: NDArray[np.floating]) -> list[float]:
    """10 for decimal tokens. Modulo p, p/k for each key frequency k, the strongest first."""
    if not isinstance(task, Modular):
        return [10]
    if task.operation in ("mul", "div"):
        raise InputError(
            f"{task.operation} mod {task.modulus} puts no helix along 0, 1, 2, …; read the key "
            "frequencies in the run's report, or give --periods (in Python, a period)"
        )
    norms = frequency_norms(embedding)
    keys = key_frequencies(norms) or [1 + int(norms.argmax())]
    strongest = sorted(keys, key=lambda k: -norms[k - 1])[: max(1, (task.modulus - 3) // 2)]
    return [task.modulus / k for k in strongest]


def task_helix(task: Task, embedding: NDArray[np.floating]) -> HelixFit | None:
    """The fit at the task's natural periods; None if there is nothing to fit."""
    if len(embedding) < _FEWEST_NUMBERS or not np.diff(embedding, axis=0).any():
        return None
    if isinstance(task, Modular) and task.operation in ("mul", "div"):
        return None
    return fit_helix(embedding, natural_periods(task, embedding))
