"""The rate experiment from Python."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import as_path, claim
from smoothrate._runkit.jobs import Resources
from smoothrate.estimators.task import Factory
from smoothrate.experiments.plan import plan_for
from smoothrate.experiments.results import Result, load_result
from smoothrate.experiments.settings import IMPORTANCES
from smoothrate.experiments.sweep import Sweep, find_sources, run_sweeps
from smoothrate.functions.piecewise import Piecewise
from smoothrate.functions.spaces import Space, check_space
from smoothrate.reports.sweep import write_report


def measure_rate(
    space: Space,
    estimators: Mapping[str, Factory | str] | Sequence[str] = ("transformer", "ridge"),
    *,
    out: str | PathLike[str] | None = None,
    refit: Sequence[str] = (),
    device: str = "auto",
    workers: int | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Measure how fast each estimator's risk falls on random targets from `space`.

    `estimators` maps names to factories or to built-in names; a list of built-in names will do.
    `settings` are the flags of `python -m smoothrate.rate_experiment`, such as `sizes`, `repeats`,
    `noise`, `outputs` and `seed`. With `out`, the sweep is kept in that folder and can go on or
    grow. `workers=1` fits in this process, where a debugger can follow.
    """
    check_space(space)
    for name in settings.keys() & {
        "a",
        "radius",
        "channels",
        "piecewise",
        "importance",
        "gap",
        "beta",
    }:
        raise InputError(f"{name} belongs to the space; set it there")
    if isinstance(estimators, str) or not isinstance(estimators, Mapping | Sequence):
        raise InputError(
            f"estimators is {estimators!r}; give a dict of factories, or a list of names"
        )
    factories = estimators if isinstance(estimators, Mapping) else None
    values = settings | {"space": space.kind, "a": space.a, "estimators": list(estimators)}
    if isinstance(space, Piecewise):
        if not isinstance(space.importance, str):
            raise InputError(
                f"a sweep stores its importance by name; choose from {', '.join(IMPORTANCES)}"
            )
        values |= {name: getattr(space, name) for name in ("importance", "gap", "beta")}
        values["piecewise"] = True
    resources = Resources(
        device=device,
        workers=workers,
        threads=threads,
        scheduler=scheduler,
        in_process=workers == 1 and scheduler is None,
    )
    with ExitStack() as stack:
        folder = (
            Path(stack.enter_context(TemporaryDirectory())) if out is None else as_path("out", out)
        )
        plan = plan_for(folder, values)  # refuse before anything is written
        sweep = Sweep(folder, plan, find_sources(plan, resources, factories), refit)
        resources.check_scheduler()
        stack.enter_context(claim(folder))
        plan_for(folder, values)  # another process may have come between
        run_sweeps([sweep], resources, progress)
        result = load_result(folder)
        if out is not None:
            write_report(folder, result)
        return result
