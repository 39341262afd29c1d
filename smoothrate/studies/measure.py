"""The rate experiment from Python."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, as_path
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.resumable import completed
from smoothrate._runkit.settings import documented
from smoothrate.estimators.task import Factory
from smoothrate.experiments.results import read_sweep
from smoothrate.experiments.settings import SPACE_SETTINGS, Settings
from smoothrate.experiments.sweep import PATIENCE, Sweep, check_refit
from smoothrate.functions.piecewise import Piecewise
from smoothrate.functions.problem import Problem
from smoothrate.functions.spaces import Anisotropic, Mixed, Space
from smoothrate.reports.sweep import write_report
from smoothrate.studies.result import Result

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


@documented(Settings, without=SPACE_SETTINGS)
def measure_rate(
    space: Space | Problem,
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
        space: A space, from which each repeat draws a random target; or your own `Problem`.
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
    _check_problem(space)
    if misplaced := [name for name in SPACE_SETTINGS if name in settings]:
        raise InputError(f"{misplaced[0]} belongs to the space or the problem; set it there")
    if estimators is None and not (out is not None and (as_path("out", out) / CONFIG).exists()):
        is_own = isinstance(space, Problem)
        estimators = ["transformer-trained"] if is_own else ["transformer", "ridge"]
    if isinstance(estimators, str) or not isinstance(estimators, Mapping | Sequence | None):
        raise InputError(
            f"estimators is {estimators!r}; give a dict of factories, or a list of names"
        )
    resources = Resources(
        device=device,
        workers=workers,
        threads=threads,
        scheduler=scheduler,
        timeout=fit_timeout,
        in_process=workers == 1 and scheduler is None and fit_timeout is None,
    )
    factories = estimators if isinstance(estimators, Mapping) else None
    values = settings | {"estimators": None if estimators is None else list(estimators)}
    with ExitStack() as stack:
        place = stack.enter_context(TemporaryDirectory()) if out is None else as_path("out", out)
        sweep = Sweep(Path(place), values, resources, space, factories, refit)
        check_refit(refit, sweep.sources)
        with completed([sweep], resources, "fits", shown=progress, patience=PATIENCE):
            result = Result(*read_sweep(sweep.folder), sweep)
            if out is not None:
                write_report(sweep.folder, result)
    return result
