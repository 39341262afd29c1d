"""The rate experiment from Python: sweeps, the suite and trials, and what they return."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from smoothrate._runkit.checks import InputError, check_choice, check_flag, check_integer
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.folder import CONFIG, as_path
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.presentation import data_frame, figure_class, latex_table
from smoothrate._runkit.settings import build, documented
from smoothrate._runkit.threads import limit_threads
from smoothrate.approximation.experiment import APPROXIMATION, Approximation, curves_of
from smoothrate.curves.curve import CURVE_COLUMNS, curve_cells
from smoothrate.estimators.factories import Values
from smoothrate.estimators.interface import Factory
from smoothrate.spaces.piecewise import Piecewise
from smoothrate.spaces.problems import Problem
from smoothrate.spaces.smoothness import Anisotropic, Mixed, Space
from smoothrate.sweeps.analysis import Curves
from smoothrate.sweeps.comparison import PresetSweeps, comparison_tables, stored_parts
from smoothrate.sweeps.fits import Fit, Fitted, Parcel, configured, find_factory, sampler_of
from smoothrate.sweeps.presets import PRESETS
from smoothrate.sweeps.records import Record, built_in_factory, read_records
from smoothrate.sweeps.report import COLUMN, draw_ratios, draw_risks, summary
from smoothrate.sweeps.settings import SPACE_SETTINGS, Settings
from smoothrate.sweeps.spec import Key, Spec, read_settings, resolve, space_of
from smoothrate.sweeps.suite import PROBLEMS, Scores, form, with_shipped
from smoothrate.sweeps.sweep import Sweep, check_refit
from smoothrate.sweeps.trials import Submissions, Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


_FRAME_COLUMNS = ("estimator", "n", "repeat", "risk", "floor", "status", "reason", "seconds")


def _new_axes(size: tuple[float, float]) -> "Axes":
    from matplotlib import pyplot

    return pyplot.figure(FigureClass=figure_class(), figsize=size, layout="constrained").subplots()


def _chosen(what: str, names: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    if not (names := (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))):
        raise InputError(f"no name is given; choose from {', '.join(known)}")
    for name in names:
        check_choice(what, name, known)
    return names


class Result(Curves):
    """What `measure_rate` and `load_result` return: a mapping from estimators' names to curves.

    A curve has `exponent`, its 95% `interval`, a `verdict` with its `reason`, a `height` (risk ÷
    floor at the largest n), what the estimator is `told`, and `points`: the mean risk and the
    floor at each n. It prints as a table.

    Arguments:
        spec: The sweep's resolved settings.
        records: Its fits, by estimator, n and repeat.
        sweep: The sweep that made them, which holds a user's factories and problem.
    """

    def __init__(self, spec: Spec, records: dict[Key, Record], sweep: Sweep | None = None) -> None:
        super().__init__(spec, records)
        self._sweep = sweep

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sweep": None}  # a user's factories may not pickle

    def __repr__(self) -> str:
        return summary(self)

    def plot(
        self, ax: "Axes | None" = None, *, ratio: bool = False, only: Sequence[str] | None = None
    ) -> "Axes":
        """Draw risk against n, with the floor and theory's slope.

        Arguments:
            ax: Where to draw. By default it is a new pyplot figure, one journal column wide, whose
                PDFs embed no Type 3 fonts.
            ratio: Draw risk ÷ floor instead, which is flat for an estimator that has the rate.
            only: The estimators to draw; by default all. Each keeps its colour.
        """
        check_flag("ratio", ratio)
        if ratio and self.floors is None:
            raise InputError("this problem has no floor; drop ratio=True")
        names = None if only is None else _chosen("the estimator", only, list(self))
        (draw_ratios if ratio else draw_risks)(self, ax := ax or _new_axes(COLUMN), only=names)
        return ax

    def to_latex(self) -> str:
        """The printed table, as a tabular for the package booktabs."""
        rows = ([name, *curve_cells(curve)] for name, curve in self.items())
        return latex_table(["estimator", *CURVE_COLUMNS], rows)

    def to_frame(self) -> "DataFrame":
        """A pandas table with a row for each fit, and a column for each of its `details` too."""
        floors = {n: self.spec.floor(n) for n in self.spec.sizes}
        rows = []
        for key, record in sorted(self.records.items()):
            own = {name: record.get(name) for name in _FRAME_COLUMNS} | {"floor": floors[key.n]}
            rows.append(own | {k: v for k, v in record.get("details", {}).items() if k not in own})
        return data_frame(rows, None if rows else _FRAME_COLUMNS)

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
        sizes = self.spec.sizes
        check_choice("the estimator", name, list(self))
        check_integer("n", n := sizes[-1] if n is None else n, sizes[0], sizes[-1])
        if n not in sizes:
            raise InputError(f"n is {n}; choose from {', '.join(map(str, sizes))}")
        check_integer("repeat", repeat, 0, self.spec.repeats_of(name) - 1)
        made, draws = self._factory(name, factory), self.spec.at(n)
        own = self._sweep.users_sampler if self._sweep else None
        sampler = own or sampler_of(draws, draws.target(repeat))
        fit = Fit(draws=draws, factory=made, sampler=sampler, n=n, repeat=repeat)
        device = resolve_device(device)
        import torch  # noqa: F401  (before the thread limit, which covers only what is loaded)

        with limit_threads(1):
            return fit.perform(device)[0]

    def _factory(self, name: str, factory: Factory | None) -> Parcel[Factory]:
        if factory is None and self._sweep is not None and name in self._sweep.sources:
            return self._sweep.sources[name].factory
        if factory is None and (records := self.records_of(name)):
            factory = built_in_factory(records[0])
        if factory is None:
            raise InputError(f"the folder does not hold the code of {name}; pass it as factory=")
        return Parcel(configured(find_factory(name, factory), self.spec))


class PresetResult(dict[str, Result]):
    """The `Result` of each of a preset's sweeps, by the name of its folder."""

    def __repr__(self) -> str:
        return comparison_tables(self)

    def to_frame(self) -> "DataFrame":
        """The tables of all the sweeps, with a column `sweep`."""
        frames = [result.to_frame().assign(sweep=name) for name, result in self.items()]
        import pandas  # after `Result.to_frame`, which says how to install it

        return pandas.concat(frames, ignore_index=True)


class Scorecard(Scores):
    """What `run_suite` returns: a mapping from estimators' names to their scores.

    Each has a `score`, the geometric mean over problems and sizes of mean risk ÷ floor, with its
    95% `interval`, and the same for each problem in `problems`. An estimator that failed on a
    problem has no score, and `skipped` gives the reason. It prints as a table.

    Arguments:
        results: The `Result` of each problem, with the shipped fits of the built-ins in it.
    """

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each estimator's risk ÷ floor on each problem, on `ax` or a new pyplot figure."""
        self.draw(ax := ax or _new_axes((7, 4.2)))
        return ax

    def to_frame(self) -> "DataFrame":
        """A pandas table with a row for each estimator."""
        rows = []
        for name, found in self.items():
            low, high = found.interval or (None, None)
            rows.append(
                {"estimator": name, "score": found.score, "low": low, "high": high} | found.problems
            )
        return data_frame(rows)

    def to_latex(self) -> str:
        """The printed table, as a tabular for the package booktabs."""
        return f"% {self.title}\n{latex_table(*self.cells())}"


def _stored(folder: Path) -> tuple[Spec, dict[Key, Record]]:
    spec = resolve(read_settings(folder / CONFIG))
    return spec, read_records(folder, spec)


def load_result(folder: str | PathLike[str]) -> Any:
    """The result of a sweep or a preset, from the fits that are done so far.

    Arguments:
        folder: The `out` of `measure_rate` or of the command.

    Returns:
        A `Result`. For a preset of several sweeps, a dict with the `Result` of each; it prints as
        one table, and has `to_frame`. For `approximation`, a dict with the `exponent`, `interval`
        and `points` of each kind of network. For the suite, its `Scorecard`.
    """
    path = as_path("folder", folder)
    config = read_settings(path / CONFIG)
    if config.get("preset") == APPROXIMATION:
        experiment = Approximation(path, config, {})
        return curves_of(experiment.spec, experiment.records())
    if "parts" not in config:
        return Result(*_stored(path))
    begun = [name for name in stored_parts(config) if (path / name / CONFIG).exists()]
    if str(config.get("preset")).startswith("suite"):
        return Scorecard({n: Result(*with_shipped(n, *_stored(path / n))) for n in begun})
    return PresetResult({name: load_result(path / name) for name in begun})


_SPACES = (Mixed, Anisotropic, Piecewise)


def _check_problem(problem: object) -> None:
    """A folder stores a space by its numbers, and so cannot hold what a subclass changes."""
    if isinstance(problem, Problem):
        return
    if not isinstance(problem, _SPACES):
        raise InputError(
            f"space is a {type(problem).__name__}; give a Mixed, Anisotropic or Piecewise space, "
            "or a Problem"
        )
    base = next(kind for kind in _SPACES if isinstance(problem, kind))
    added = [kind for kind in type(problem).__mro__ if kind not in base.__mro__]
    changed = [
        name
        for kind in added
        for name in vars(kind)
        if not name.startswith(("__", "_abc_")) and (name.startswith("_") or hasattr(base, name))
    ]
    if changed:
        raise InputError(
            f"{type(problem).__name__} is a subclass of {base.__name__} that changes {changed[0]}, "
            "which a sweep would ignore; give your own target and inputs as a Problem"
        )
    if isinstance(problem, Piecewise):
        _check_problem(problem.ranked)


def _problem_and_settings(space: Any, settings: Values) -> tuple[Space | Problem, Values]:
    if isinstance(space, Mapping) and "space" in space:  # as from `suite_problems`
        settings = {**space, **settings}
        space = settings.pop("space")
    _check_problem(space)
    if misplaced := [name for name in SPACE_SETTINGS if name in settings]:
        raise InputError(f"{misplaced[0]} belongs to the space or the problem; set it there")
    return space, settings


def _listed(estimators: object) -> tuple[list[str] | None, Mapping[str, Any] | None]:
    """The names, and what they stand for if they are the user's."""
    if isinstance(estimators, str) or not isinstance(estimators, Mapping | Sequence | None):
        raise InputError(
            f"estimators is {estimators!r}; give a dict of factories, or a list of names"
        )
    factories = estimators if isinstance(estimators, Mapping) else None
    return None if estimators is None else list(estimators), factories


@contextmanager
def _folder(out: str | PathLike[str] | None) -> Iterator[Path]:
    """`out`, or else a folder that is deleted afterwards."""
    with TemporaryDirectory() if out is None else nullcontext(as_path("out", out)) as place:
        yield Path(place)


@documented(Settings, without=SPACE_SETTINGS)
def measure_rate(
    space: Space | Problem | Values,
    estimators: Mapping[str, Factory | str] | Sequence[str] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    refit: Sequence[str] = (),
    device: str = "auto",
    workers: int | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    fit_timeout: float | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Measure how fast each estimator's risk falls as the sample grows.

    Arguments:
        space: A space, from which each repeat draws a random target; your own `Problem`; or one
            of `suite_problems`.
        estimators: Maps names to factories or to built-in names; a list of built-in names will do.
            By default they are those of the folder; or else transformer and ridge, or
            transformer-trained on a `Problem`.
        out: A folder that keeps the sweep, so that it can resume or grow. By default none is kept.
        refit: Estimators to fit again. Their stored fits are kept aside.
        device: "auto", "cpu" or "cuda".
        workers: Processes; by default one for each core. With 1, fits run in this process, where a
            debugger can follow.
        threads: Threads of each worker; by default 1.
        scheduler: The address of a Dask scheduler, to fit on its workers.
        fit_timeout: Seconds after which a fit is stopped, and counts as failed.
        progress: Whether to show a progress bar.

    Returns:
        The curve of each estimator by its name, with any others that the folder holds.
    """
    space, settings = _problem_and_settings(space, settings)
    if estimators is None and not (out is not None and (as_path("out", out) / CONFIG).exists()):
        is_own = isinstance(space, Problem)
        estimators = ["transformer-trained"] if is_own else ["transformer", "ridge"]
    names, factories = _listed(estimators)
    resources = Resources.for_a_call(device, workers, threads, scheduler, fit_timeout)
    values = settings | {"estimators": names}
    with _folder(out) as folder:
        sweep = Sweep(folder, values, resources, space, factories, refit)
        check_refit(refit, sweep.sources)
        sweep.run(resources, progress=progress, reported=out is not None)
        return Result(sweep.spec, sweep.records(), sweep)


@documented(Settings, without=(*SPACE_SETTINGS, "estimators", "costly_repeats"))
def trials(
    space: Space | Problem | Values, *, out: str | PathLike[str], **settings: Any
) -> Iterator[Trial]:
    """The draws of `measure_rate`, one by one, for a training loop or framework of your own.

    Train on each trial's `x` and `y`, and `submit` your predictions for its `x_test`. Then
    `load_result(out)` has your curve, paired with any others in that folder.

    Arguments:
        space: As for `measure_rate`.
        out: The folder of the sweep. It may hold other estimators.
    """
    space, settings = _problem_and_settings(space, settings)
    if "estimators" in settings:
        raise InputError("trials takes no estimators; name yours when you submit")
    return iter(Submissions(as_path("out", out), settings, space))


def suite_problems() -> dict[str, Values]:
    """The suite's seven problems by name, each as `measure_rate` and `trials` take it.

    Each is a dict with a `space` and the settings of the suite's full form. Keywords override them.
    """
    return {
        name: {"space": space_of(build(Settings, values))}
        | {key: value for key, value in values.items() if key not in SPACE_SETTINGS}
        | form(quick=False)
        for name, values in PROBLEMS.items()
    }


def run_suite(
    estimators: Mapping[str, Factory | str] | Sequence[str],
    *,
    quick: bool = True,
    problems: Sequence[str] | None = None,
    out: str | PathLike[str] | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    fit_timeout: float | None = None,
    progress: bool = True,
) -> Scorecard:
    """Score estimators by how near the floor they come, on the seven `suite_problems`.

    Arguments:
        estimators: As for `measure_rate`.
        quick: Three sizes and four repeats, or else four sizes and ten repeats.
        problems: The names of some problems; by default all, which a score to cite needs.
        out: A folder that keeps the fits, so that the suite can resume. By default none is kept.
        seed: Tune on another than 0, the published one. Only that has shipped fits.
        device, workers, threads, scheduler, fit_timeout, progress: As for `measure_rate`.
    """
    check_flag("quick", quick)
    preset, (names, factories) = "suite-quick" if quick else "suite", _listed(estimators)
    chosen = _chosen("the problem", list(PROBLEMS) if problems is None else problems, [*PROBLEMS])
    resources = Resources.for_a_call(device, workers, threads, scheduler, fit_timeout)
    parts, flags = PRESETS[preset].parts, {"estimators": names, "seed": seed}
    with _folder(out) as folder:
        sweeps = {
            n: Sweep(folder / n, parts[n] | flags, resources, named=factories) for n in chosen
        }
        suite = PresetSweeps(folder, preset, sweeps)
        suite.run(resources, progress=progress, reported=out is not None)
        return Scorecard(
            {n: Result(*with_shipped(n, s.spec, s.records()), s) for n, s in sweeps.items()}
        )
