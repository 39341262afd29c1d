"""`python -m smoothrate.fit_curve`: the exponent of anyone's learning curve."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError, check_choice, check_real
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.presentation import curve_style, literal, new_figure, save_figure, table
from smoothrate._runkit.storage import to_json, writing_to
from smoothrate.curves.table import ColumnChoices, CurveFile, Series, read_curves

if TYPE_CHECKING:
    from smoothrate.curves.power_law import PowerLaw

_MARKS = {"point": ".", "comma": ","}
_MAX_DRAWN = 2000  # points of one curve; the fit uses them all


@dataclass(frozen=True)
class Flags:
    """Fit error ≈ irreducible + scale · n^(-exponent) to a table of sizes and errors."""

    file: Positional[Path | None] = None
    """Required: a CSV, JSON or JSON Lines file, such as a sweep's fits.csv."""
    size: str | None = None
    """The column of sizes; by default found by its name (n, size, samples, …)."""
    error: tuple[str, ...] = ()
    """The column of errors or scores (loss, accuracy, r2, …), or several for a curve each."""
    best: float | None = None
    """That column's best possible value: 0 for an error, 1 or 100 for a score; by default found
    by its name."""
    zero: str | None = None
    """For sizes counted from 0: shift adds 1 to each, and drop leaves out size 0."""
    group: tuple[str, ...] = ()
    """The columns that name the curves (estimator, model, …), or none for one curve."""
    decimal: str | None = None
    """point or comma; by default read from the numbers."""
    irreducible: str = "0"
    """The error that no amount of data removes: a number, or fit."""
    out: Path = Path("runs/curves")
    """Folder for the figure, which is named after the file."""
    json: bool = False
    """Print JSON; then the figure is drawn only if --out is given."""
    encoding: str | None = None
    """The file's encoding, such as cp932; by default it is detected."""


def _irreducible(text: str) -> float | str:
    try:
        return text if text == "fit" else float(text)
    except ValueError:
        raise InputError(f"irreducible is {text!r}; give a number, or fit") from None


def _draw(curves: dict[str, Series], laws: dict[str, "PowerLaw"], stem: Path) -> None:
    import numpy as np

    figure = new_figure(6, 4.5)
    axes = figure.subplots()
    for index, (name, law) in enumerate(laws.items()):
        series, style = curves[name], curve_style(index)
        sizes, places = np.unique(series.sizes, return_inverse=True)
        means = np.bincount(places, series.errors) / np.bincount(places)
        rows, points = (slice(None, None, len(x) // _MAX_DRAWN + 1) for x in (places, sizes))
        axes.loglog(series.sizes[rows], series.errors[rows], ".", color=style["color"], alpha=0.2)
        label = f"{literal(name) or 'fit'}: {law.exponent:.3f}"
        axes.plot(sizes[points], means[points], linestyle="none", label=label, **style)
        grid = np.geomspace(sizes[0], sizes[-1])
        axes.plot(grid, law.irreducible + law.scale * grid**-law.exponent, color=style["color"])
    axes.set(xlabel="size n", ylabel="error")
    axes.legend(title="exponent", frameon=False)
    with writing_to(stem.parent):
        save_figure(figure, stem)


def _reading(found: CurveFile) -> str:
    """What was read, in a sentence."""
    roles = [f"{role} {names!r}" for role, names in found.columns.items() if names]
    return f"Read {found.rows}: {', '.join(roles)}."


def main(flags: Flags) -> None:
    from smoothrate.curves.power_law import fit_power_law

    if flags.decimal is not None:
        check_choice("decimal", flags.decimal, _MARKS)
    if flags.zero is not None:
        check_choice("zero", flags.zero, ("shift", "drop"))
    if flags.best is not None:
        check_real("best", flags.best, 0)
    path, group = flags.file, flags.group
    if path is None:  # in "--group model FILE", the flag takes the file too
        if len(group) < 2:
            raise InputError("no file was given; name a table of sizes and errors first")
        path, group = Path(group[-1]), group[:-1]
    mark = _MARKS.get(flags.decimal or "")
    columns = ColumnChoices(flags.size, flags.error, group, mark, flags.best, flags.zero)
    found = read_curves(path, columns, flags.encoding)
    curves, level = found.curves, _irreducible(flags.irreducible)
    laws, refusals = {}, []
    for name, series in curves.items():
        try:
            laws[name] = fit_power_law(
                series.sizes, series.errors, repeats=series.repeats or None, irreducible=level
            )
        except InputError as error:
            refusals.append(f"{name!r} was not fitted: {error}" if name else str(error))
    if not laws:
        raise InputError(f"{path}: {refusals[0]}")
    if not flags.json or "out" in given(flags):
        _draw(curves, laws, stem := flags.out / path.stem)
        print(f"figure: {stem}.png", file=sys.stderr)
    for note in (notes := found.notes + refusals):
        print(f"note: {note}", file=sys.stderr)
    if flags.json:
        fits = {name or "curve": asdict(law) for name, law in laws.items()}
        alone = next(iter(fits.values())) if len(fits) == 1 else {}
        reading = {"columns": found.columns, "rows": found.rows, "notes": notes}
        print(to_json(alone | {"estimators": fits} | reading), end="")
        return
    rows = [
        [name or "curve", f"{law.exponent:.3f}", "{:.3f} to {:.3f}".format(*law.interval),
         f"{law.scale:.4g}", f"{law.irreducible:.4g}"]
        for name, law in laws.items()
    ]  # fmt: skip
    print(_reading(found), end="\n\n")
    print(table(["curve", "exponent", "95% interval", "scale", "irreducible"], rows))
    for name, law in laws.items():
        if law.warning:
            print(f"warning: {name or 'curve'}: {law.warning}")


if __name__ == "__main__":
    run_command("smoothrate.fit_curve", Flags, main)
