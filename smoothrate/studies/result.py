"""A sweep's result as a user holds it: its curves, with a figure, a table and its fits."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from smoothrate._runkit.checks import InputError, check_choice, check_flag, check_integer
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.folder import CONFIG, as_path, read_config
from smoothrate._runkit.presentation import figure_class
from smoothrate._runkit.threads import limit_threads
from smoothrate.estimators.catalogue import BuiltIn
from smoothrate.estimators.task import Factory
from smoothrate.experiments import approximation
from smoothrate.experiments.fitting import Fit, Fitted
from smoothrate.experiments.plan import Plan
from smoothrate.experiments.records import Key, Record, built_in_of
from smoothrate.experiments.results import Curves, read_sweep
from smoothrate.experiments.settings import KIND
from smoothrate.experiments.sources import Parcel, Source, Travel, find_source
from smoothrate.experiments.sweep import Sweep, drawn_target, sampler_of
from smoothrate.functions.problem import Sampler
from smoothrate.functions.space_problem import SpaceProblem
from smoothrate.reports.approximation import curves_of
from smoothrate.reports.comparison import comparison_tables
from smoothrate.reports.figures import COLUMN, draw_ratios, draw_risks
from smoothrate.reports.sweep import summary
from smoothrate.studies.presets import stored_parts

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_FRAME_COLUMNS = ("estimator", "n", "repeat", "risk", "floor", "status", "reason", "seconds")


class Result(Curves):
    """What `measure_rate` and `load_result` return: a mapping from estimators' names to curves.

    A curve has `exponent`, its 95% `interval`, a `verdict` with its `reason`, a `height` (risk ÷
    floor at the largest n), what the estimator is `told`, and `points`: the mean risk and the
    floor at each n. It prints as a table.

    Arguments:
        plan: The sweep's resolved settings.
        records: Its fits, by estimator, n and repeat.
        sweep: The sweep that made them, which holds a user's factories and problem.
    """

    def __init__(self, plan: Plan, records: dict[Key, Record], sweep: Sweep | None = None) -> None:
        super().__init__(plan, records)
        self._sweep = sweep

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sweep": None}  # a user's factories may not pickle

    def __repr__(self) -> str:
        return summary(self)

    def plot(self, ax: "Axes | None" = None, *, ratio: bool = False) -> "Axes":
        """Draw risk against n, with the floor and theory's slope.

        Arguments:
            ax: Where to draw. By default it is a new pyplot figure, one journal column wide, whose
                PDFs embed no Type 3 fonts.
            ratio: Draw risk ÷ floor instead, which is flat for an estimator that has the rate.
        """
        check_flag("ratio", ratio)
        if ratio and self.floors is None:
            raise InputError("this problem has no floor; drop ratio=True")
        if ax is None:
            from matplotlib import pyplot

            options = {"figsize": COLUMN, "layout": "constrained"}
            ax = pyplot.figure(FigureClass=figure_class(), **options).subplots()  # type: ignore[arg-type]
        (draw_ratios if ratio else draw_risks)(self, ax)
        return ax

    def to_frame(self) -> "DataFrame":
        """A pandas table with a row for each fit, and a column for each of its `details` too."""
        try:
            import pandas
        except ImportError:
            raise InputError("to_frame needs pandas; run: pip install pandas") from None
        floors = {n: self.plan.floor(n) for n in self.plan.settings.sizes}
        rows = []
        for key, record in sorted(self.records.items()):
            own = {name: record.get(name) for name in _FRAME_COLUMNS} | {"floor": floors[key.n]}
            rows.append(own | {k: v for k, v in record.get("details", {}).items() if k not in own})
        return pandas.DataFrame(rows, columns=None if rows else _FRAME_COLUMNS)

    def fitted(
        self,
        name: str,
        n: int | None = None,
        repeat: int = 0,
        *,
        factory: Factory | None = None,
        device: str = "cpu",
    ) -> Fitted:
        """Make one of the sweep's fits again, from its seeds, to look inside it.

        Arguments:
            name: The estimator.
            n: One of the sweep's sizes; by default the largest.
            repeat: Counted from 0.
            factory: Your estimator again, for a result that was loaded from a folder.
            device: "cpu", "cuda" or "auto".

        Returns:
            The `estimator` with its `model` and `history`, its sample `x` and `y`, and its `risk`.
        """
        sizes = self.plan.settings.sizes
        check_choice("the estimator", name, list(self))
        check_integer("n", n := sizes[-1] if n is None else n, sizes[0], sizes[-1])
        if n not in sizes:
            raise InputError(f"n is {n}; choose from {', '.join(map(str, sizes))}")
        check_integer("repeat", repeat, 0, self.plan.repeats_of(name) - 1)
        made = self._source(name, factory).factory
        fit = Fit(
            plan=self.plan, factory=made, sampler=self._sampler(n, repeat), n=n, repeat=repeat
        )
        device = resolve_device(device)
        import torch  # noqa: F401  (before the thread limit, which covers only what is loaded)

        with limit_threads(1):
            return fit.perform(device)[0]

    def _source(self, name: str, factory: Factory | None) -> Source:
        if factory is None and self._sweep is not None and name in self._sweep.sources:
            return self._sweep.sources[name]
        records = self.records_of(name)
        if factory is None and records and (built_in := built_in_of(records[0])):
            factory = BuiltIn(built_in, records[0].get("changes", {}))
        if factory is None:
            raise InputError(f"the folder does not hold the code of {name}; pass it as factory=")
        return find_source(name, factory, self.plan.constants, Travel())

    def _sampler(self, n: int, repeat: int) -> Parcel[Sampler]:
        if self._sweep is not None:
            return self._sweep.sampler(n, repeat)
        if not isinstance(self.plan.problem, SpaceProblem):
            raise InputError("the folder does not hold your problem; call measure_rate on it again")
        return sampler_of(self.plan, drawn_target(self.plan, n, repeat))


class PresetResult(dict[str, Result]):
    """The `Result` of each of a preset's sweeps, by the name of its folder."""

    def __repr__(self) -> str:
        return comparison_tables(self)

    def to_frame(self) -> "DataFrame":
        """The tables of all the sweeps, with a column `sweep`."""
        frames = [result.to_frame().assign(sweep=name) for name, result in self.items()]
        import pandas  # after `Result.to_frame`, which says how to install it

        return pandas.concat(frames, ignore_index=True)


def load_result(folder: str | PathLike[str]) -> Any:
    """The result of a sweep or a preset, from the fits that are done so far.

    Arguments:
        folder: The `out` of `measure_rate` or of the command.

    Returns:
        A `Result`. For a preset of several sweeps, a dict with the `Result` of each; it prints as
        one table, and has `to_frame`. For `approximation`, a dict with the `exponent`, `interval`
        and `points` of each kind of network.
    """
    path = as_path("folder", folder)
    config = read_config(path / CONFIG, KIND)
    if config.get("preset") == approximation.PRESET:
        experiment = approximation.Approximation(path, config, {})
        return curves_of(experiment.plan, experiment.records())
    if "parts" not in config:
        return Result(*read_sweep(path))
    begun = [
        name for name in stored_parts(path / CONFIG, config) if (path / name / CONFIG).exists()
    ]
    return PresetResult({name: Result(*read_sweep(path / name)) for name in begun})
