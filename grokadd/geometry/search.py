"""Every circle and periodic code in a model's numbers, layer by layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from grokadd.geometry.fit import VERDICT_STYLES, axes_or_new, compact_rows
from grokadd.geometry.layers import stream_label
from grokadd.geometry.periodicity import Verdict, measure_periodicity
from grokadd.geometry.spectra import MIN_ROWS, RESOLUTION, find_waves, strongest_peaks
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.presentation import data_frame, table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AREAS = 5, 150  # of the smallest and the largest mark, in square points


class Code(TypedDict):
    """A period that stands out in one layer."""

    layer: int  # 0 is the embedding
    period: float
    verdict: Verdict  # "circle" or "periodic"
    variance: float  # the fraction of the layer's that this wave adds to the trend and the others


@dataclass(frozen=True, repr=False)
class Periods:
    """What `find_periods` found. It prints as a table.

    Attributes:
        codes: For each layer and period, its `layer`, `period`, `verdict` and `variance`.
        layers: How many matrices were searched.
        numbers: How many rows each has.
    """

    codes: list[Code]
    layers: int
    numbers: int

    def by_period(self) -> dict[str, list[Code]]:
        """The longest first. Layers whose estimates cannot be told apart share one period."""
        groups: list[list[Code]] = []
        for code in sorted(self.codes, key=lambda code: -code["period"]):
            apart = 1 / code["period"] - 1 / groups[-1][0]["period"] if groups else np.inf
            if apart * self.numbers >= 1.5 * RESOLUTION:  # as two waves of one layer always are
                groups.append([])
            groups[-1].append(code)
        return {f"{median(code['period'] for code in each):.4g}": each for each in groups}

    def __repr__(self) -> str:
        if not self.codes:
            return "No period stands out from the trend and the noise."
        columns = [{code["layer"]: code for code in each} for each in self.by_period().values()]

        def cell(code: Code | None) -> str:
            if code is None:
                return ""
            return f"{code['variance']:.1%}{' circle' if code['verdict'] == 'circle' else ''}"

        rows = (
            [stream_label(layer), *(cell(column.get(layer)) for column in columns)]
            for layer in range(self.layers)
        )
        lead = (
            "The periods that a search finds, with their fraction of the variance. Those that are "
            "no circle are periodic in another way:"
        )
        return f"{lead}\n\n{table(['period', *self.by_period()], rows)}"

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each layer and period."""
        return data_frame([dict(code) for code in self.codes], list(Code.__annotations__))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """A mark for each layer and period, on `ax` or on new axes, which it returns."""
        groups = self.by_period()
        ax = axes_or_new(ax, max(5, 2 + 0.25 * self.layers), 2 + 0.22 * len(groups))
        largest = max((code["variance"] for code in self.codes), default=1)
        for verdict, style in VERDICT_STYLES.items():
            marks = [
                (code["layer"], row, max(_AREAS[0], _AREAS[1] * code["variance"] / largest))
                for row, each in enumerate(groups.values())
                for code in each
                if code["verdict"] == verdict
            ]
            ax.scatter(*np.reshape(marks, (-1, 3)).T, linewidths=0, label=verdict, **style)
        ax.set_yticks(range(len(groups)), list(groups))
        ax.set(xlim=(-0.7, self.layers - 0.3), ylim=(max(len(groups), 1) - 0.3, -0.7))
        ax.set(xlabel="after layer (0 is the embedding)", ylabel="period")
        ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]
        scale = f"area is variance,\nup to {largest:.1%}" if self.codes else "no period stands out"
        key = ax.legend(title=scale, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
        for handle in key.legend_handles:
            handle.set_sizes([50])  # type: ignore[union-attr]
        return ax


def _codes(layer: int, matrix: ArrayLike) -> list[Code]:
    rows = compact_rows(matrix)
    peaks = strongest_peaks(rows, found := find_waves(rows))
    periods = [peak["period"] for peak in peaks]
    tests = measure_periodicity(rows, periods, found, searched=True) if peaks else []
    return [
        Code(layer=layer, period=peak["period"], verdict=test["verdict"], variance=peak["variance"])
        for peak, test in zip(peaks, tests, strict=True)
        if test["verdict"] in VERDICT_STYLES
    ]


def find_periods(streams: Sequence[ArrayLike] | ArrayLike) -> Periods:
    """Search each layer for its periods, and test each as `fit_helix(matrix, "auto")` does.

    Arguments:
        streams: For each layer, a matrix (numbers, width) whose row a belongs to the number a, as
            in `[run.embeddings(), *run.operand_streams()]`. Widths may differ.

    Returns:
        `Periods`, which has `codes`, `plot` and `to_frame`.
    """
    try:
        matrices: list[Any] = list(streams)  # type: ignore[arg-type]
        shapes = [tuple(np.shape(matrix)) for matrix in matrices]
    except (TypeError, ValueError):
        shapes = []
    if not shapes or any(len(shape) != 2 or shape[0] != shapes[0][0] for shape in shapes):
        raise InputError(
            "streams is no list of matrices with equally many rows; give one (numbers, width) for "
            "each layer, or [matrix]"
        )
    if (count := shapes[0][0]) < MIN_ROWS:
        raise InputError(f"{count} numbers are too few to search; give at least {MIN_ROWS}")
    varying = ((layer, each) for layer, each in enumerate(matrices) if _differs(each))
    return Periods([code for each in varying for code in _codes(*each)], len(matrices), count)


def _differs(matrix: Any) -> bool:
    """Equal rows, as at a token that all numbers share, have no period and are no error."""
    rows = matrix if hasattr(matrix, "detach") else np.asarray(matrix)
    return bool((rows != rows[0]).any())
