"""`python -m smoothrate.fit_curve`: the exponent of anyone's learning curve."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError, check_choice
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.presentation import curve_style, literal, new_figure, save_figure, table
from smoothrate._runkit.storage import to_json, writing_to
from smoothrate.readers.curve_table import Columns, Series, read_curves

if TYPE_CHECKING:
    from smoothrate.rates.power_law import PowerLaw

_MARKS = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class Flags:
    """Fit error ≈ irreducible + scale · n^(-exponent) to a table of sizes and errors."""

    file: Positional[Path]
    """A CSV file, such as a sweep's fits.csv. A repeat or seed column ties rows into runs."""
    size: str | None = None
    """The column of sizes; by default found by its name (n, size, samples, …)."""
    error: tuple[str, ...] = ()
    """The column of errors (risk, error, loss, …), or several for a curve each."""
    group: str | None = None
    """The column that names the curves (estimator, model, …)."""
    decimal: str | None = None
    """point or comma; by default read from the numbers."""
    irreducible: str = "0"
    """The error that no amount of data removes: a number, or fit."""
    out: Path = Path("runs/curves")
    """Folder for the figure, which is named after the file."""
    json: bool = False
    """Print JSON; then the figure is drawn only if --out is given."""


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
        style, (sizes, places) = (
            curve_style(index),
            np.unique(curves[name].sizes, return_inverse=True),
        )
        means = np.bincount(places, curves[name].errors) / np.bincount(places)
        axes.loglog(curves[name].sizes, curves[name].errors, ".", color=style["color"], alpha=0.2)
        label = f"{literal(name) or 'fit'}: {law.exponent:.3f}"
        axes.plot(sizes, means, linestyle="none", label=label, **style)
        grid = np.geomspace(sizes[0], sizes[-1])
        axes.plot(grid, law.irreducible + law.scale * grid**-law.exponent, color=style["color"])
    axes.set(xlabel="size n", ylabel="error")
    axes.legend(title="exponent", frameon=False)
    with writing_to(stem.parent):
        save_figure(figure, stem)


def main(flags: Flags) -> None:
    from smoothrate.rates.power_law import fit_power_law

    if flags.decimal is not None:
        check_choice("decimal", flags.decimal, _MARKS)
    columns = Columns(flags.size, flags.error, flags.group, _MARKS.get(flags.decimal or ""))
    (curves, notes), level = read_curves(flags.file, columns), _irreducible(flags.irreducible)
    laws, refusals = {}, []
    for name, series in curves.items():
        try:
            laws[name] = fit_power_law(
                series.sizes, series.errors, repeats=series.repeats or None, irreducible=level
            )
        except InputError as error:
            refusals.append(f"{name!r} was not fitted: {error}" if name else str(error))
    if not laws:
        raise InputError(f"{flags.file}: {refusals[0]}")
    if not flags.json or "out" in given(flags):
        _draw(curves, laws, stem := flags.out / flags.file.stem)
        print(f"figure: {stem}.png", file=sys.stderr)
    for note in (notes := notes + refusals):
        print(f"note: {note}", file=sys.stderr)
    if flags.json:
        fits = {name or "curve": asdict(law) for name, law in laws.items()}
        alone = next(iter(fits.values())) if len(fits) == 1 else {}
        print(to_json(alone | {"estimators": fits, "notes": notes}), end="")
        return
    rows = [
        [name or "curve", f"{law.exponent:.3f}", "{:.3f} to {:.3f}".format(*law.interval),
         f"{law.scale:.4g}", f"{law.irreducible:.4g}"]
        for name, law in laws.items()
    ]  # fmt: skip
    print(table(["curve", "exponent", "95% interval", "scale", "irreducible"], rows))
    for name, law in laws.items():
        if law.warning:
            print(f"warning: {name or 'curve'}: {law.warning}")


if __name__ == "__main__":
    run_command("smoothrate.fit_curve", Flags, main)
