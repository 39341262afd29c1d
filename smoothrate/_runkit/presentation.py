"""Progress bars, tables and figures, alike in both packages."""

import csv
import io
import re
import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smoothrate._runkit.storage import write_atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's palette for colour-blind readers; markers tell curves apart in grey too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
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


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{c}" if isinstance(c, str) and re.match(r"\s*[=+\-@]", c) else c for c in row]
        for row in (header, *rows)
    )
    write_atomic(path, text.getvalue())


def new_figure(width: float, height: float) -> "Figure":
    """A figure outside pyplot, so that the caller's backend and open figures are untouched."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", stem: Path) -> None:
    """Write `stem`.png and `stem`.pdf."""
    for kind in ("png", "pdf"):
        image = io.BytesIO()
        figure.savefig(image, format=kind, dpi=150)
        write_atomic(stem.with_name(f"{stem.name}.{kind}"), image.getvalue())
