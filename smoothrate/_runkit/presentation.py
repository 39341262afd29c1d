"""Progress bars, tables and figures, alike in both packages."""

import csv
import io
import logging
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.storage import write_atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_log = logging.getLogger(__name__)
_MISSING_GLYPH = "Glyph .* missing from|Matplotlib currently does not support"

# Okabe and Ito's palette for colour-blind readers; markers tell curves apart in grey too.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999999", "#999933", "#332288"),  # so that each built-in estimator has its own
    *("#EE3377", "#117733", "#8C510A", "#7B3FC4", "#44AA99"),
    *("#CC3311", "#AA4499", "#004F5E", "#B8860B", "#5D6D9E", "#66A61E"),  # and each of a user's
)
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")


def curve_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def progress_bar(label: str, total: float, done: float, shown: bool) -> Any:
    """A bar on stderr with the time left. In a log file it writes twice a minute."""
    from tqdm import tqdm

    pause = 0.2 if sys.stderr.isatty() else 30
    # tqdm's own lock is a system semaphore, which a stopped worker would leak, with a warning.
    bar: Any = type("Bar", (tqdm,), {})
    bar.set_lock(threading.RLock())
    return bar(
        desc=label,
        total=total,
        initial=done,
        disable=not shown or done >= total,
        mininterval=pause,
        maxinterval=max(pause, 10),
        smoothing=0.02,
        bar_format="{desc} {percentage:3.0f}% |{bar:20}| {elapsed}, {remaining} left{postfix}",
    )


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def plain_text(text: str) -> str:
    """A user's text, escaped so that Markdown shows it as it is."""
    return re.sub(r"([\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def literal(text: str) -> str:
    """A user's text, so that matplotlib neither reads it as a formula nor hides it."""
    return " ".join(text.split()).replace("$", r"\$").replace("_", "\u200b_", text.startswith("_"))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table, padded so that it also reads well in a terminal."""
    cells = [[plain_text(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(f"| {line} |" for line in lines)


_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
    "÷": r"$\div$", "†": r"$^\dagger$", "σ": r"$\sigma$", "–": "--",
}  # fmt: skip


def latex_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A tabular for the package booktabs, in which text stays text."""
    first, *others = (
        " & ".join(" ".join(str(cell).split()).translate(str.maketrans(_LATEX)) for cell in row)
        + r" \\"
        for row in (header, *rows)
    )
    opening = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n".join(
        [opening, r"\toprule", first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}"]
    )


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{c}" if isinstance(c, str) and re.match(r"\s*[=+\-@]", c) else c for c in row]
        for row in (header, *rows)
    )
    write_atomic(path, text.getvalue())


def data_frame(rows: Sequence[dict[str, Any]], columns: Sequence[str] | None = None) -> Any:
    try:
        import pandas
    except ImportError:
        raise InputError("to_frame needs pandas; install it with: pip install pandas") from None
    return pandas.DataFrame(rows, columns=columns)


@cache
def figure_class() -> "type[Figure]":
    """A figure whose PDFs embed TrueType fonts, since many journals refuse Type 3."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    class PrintableFigure(Figure):
        def savefig(self, *arguments: Any, **options: Any) -> None:
            with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
                super().savefig(*arguments, **options)

    return PrintableFigure


def new_figure(width: float, height: float) -> "Figure":
    """A figure outside pyplot, so that the caller's backend and open figures are untouched."""
    return figure_class()(figsize=(width, height), layout="constrained")


def legend_entries(figure: "Figure") -> tuple[list[Any], list[str]]:
    """The handles and labels of all its axes, with each label once."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    return list(entries.values()), list(entries)


def save_figure(figure: "Figure", stem: Path) -> None:
    """Write `stem`.png and `stem`.pdf."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _MISSING_GLYPH)
        for kind in ("png", "pdf"):
            image = io.BytesIO()
            figure.savefig(image, format=kind, dpi=150)
            write_atomic(stem.with_name(f"{stem.name}.{kind}"), image.getvalue())
    others = [each for each in caught if not re.match(_MISSING_GLYPH, str(each.message))]
    for each in others:
        warnings.warn(each.message, stacklevel=2)
    if len(others) < len(caught):
        _log.warning(
            "note: the font lacks some characters of %s.png; name one that has them as "
            "font.family in your matplotlibrc",
            stem,
        )
