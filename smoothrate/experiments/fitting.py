"""One fit: draw a sample, train an estimator, and take its risk on fresh, noiseless data.

A job holds all that it needs, so it can run on a machine that shares no disk. Its seeds follow
from its size and repeat, so every estimator sees the same draws.
"""

import math
import time
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from smoothrate._runkit.seeds import derive_seed, seeded
from smoothrate.estimators.catalogue import Source
from smoothrate.estimators.task import Diverged, Task
from smoothrate.experiments.plan import Plan, space_of
from smoothrate.functions.piecewise import Piecewise
from smoothrate.functions.spaces import Floats, Space
from smoothrate.functions.targets import Target, draw_target, sample_data

_SHOWN_RANKS, _ATTENDED_PAIRS = 16, 2**19


def target_for(plan: Plan, repeat: int) -> Target:
    seed = derive_seed(plan.settings.seed, "target", repeat)
    return draw_target(space_of(plan.settings, repeat), plan.truncation, seed)


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    plan: Plan
    source: Source
    n: int
    repeat: int
    space: Space
    coefficients: Floats


def _details(estimator: object) -> dict[str, Any]:
    """The numbers and flags that an estimator chose to report."""
    details = getattr(estimator, "details", None)
    return {
        str(name): value.item() if isinstance(value, np.generic) else value
        for name, value in (details.items() if isinstance(details, dict) else ())
        if isinstance(value, int | float | np.generic)
        and isinstance(value, Real | np.bool_)
        and math.isfinite(value)
    }


def _attention_by_rank(estimator: Any, space: Space, x: Floats) -> dict[str, Any]:
    """Each head's mean weight on the tokens of true rank 1, 2, …"""
    if not (isinstance(space, Piecewise) and hasattr(estimator, "_weights_on_windows")):
        return {}
    window = 2 * space.radius + 1
    x = np.ascontiguousarray(x[: min(256, _ATTENDED_PAIRS // window**2 + 1), :window])
    places = space.order(x)[None, ..., :_SHOWN_RANKS] + space.ranked.radius
    weights = np.take_along_axis(estimator._weights_on_windows(x), places, axis=3)
    return {"attention": weights.mean(axis=(1, 2)).round(5).tolist()}


def run_fit(job: Job, device: str) -> dict[str, Any]:
    settings, start = job.plan.settings, time.perf_counter()
    target = Target(job.space, job.plan.truncation, job.coefficients)

    def seed(purpose: str) -> int:
        return derive_seed(settings.seed, purpose, job.n, job.repeat)

    x, y = sample_data(target, job.n, settings.outputs, settings.noise, seed("sample"))
    tests = math.ceil(job.plan.test_points / settings.outputs)
    fresh, truth = sample_data(target, tests, settings.outputs, 0, seed("test"))
    task = Task(
        n=job.n,
        seed=seed("estimator") % 2**32,
        device=device,
        a_dagger=job.space.a_dagger,
        noise=settings.noise,
        radius=job.space.radius,
        channels=job.space.channels,
        outputs=settings.outputs,
        piecewise=settings.piecewise,
        reach=getattr(job.space, "reach", 0),
        max_weight=settings.max_weight,
        max_nonzeros=settings.max_nonzeros,
        _roughest=float(job.space.a.min()),
        _rule=job.plan.rule,
    )
    try:
        with seeded(task.seed, device):
            estimator = job.source.make(task, target)
            estimator.fit(x, y)
            predictions = np.asarray(estimator.predict(fresh), dtype=np.float64)
        if predictions.shape not in (truth.shape, truth.squeeze().shape):
            raise ValueError(f"predict returned {predictions.shape}; return {truth.shape}")
        with np.errstate(over="ignore", invalid="ignore"):
            risk = float(np.mean((predictions.reshape(truth.shape) - truth) ** 2))
        if not risk < 1e100:
            raise Diverged("the predictions are not finite")
    except Diverged as error:
        return {"status": "diverged", "reason": str(error)}
    return {
        "status": "ok",
        "risk": risk,
        "seconds": time.perf_counter() - start,
        "device": device,
        "target_norm": target.norm(),
        "target_sup": float(np.abs(truth).max()),
        "details": _details(estimator),
    } | _attention_by_rank(estimator, job.space, fresh)
