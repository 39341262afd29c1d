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
from smoothrate.plan import Plan
from smoothrate.spaces import Floats, Space
from smoothrate.targets import Target, draw_target, sample_data


def target_for(plan: Plan, repeat: int) -> Target:
    space, seed = plan.space, plan.settings.seed
    if plan.settings.permute_channels:
        rng = np.random.default_rng(derive_seed(seed, "channels", repeat))
        space = type(space)(rng.permutation(space.a))
    return draw_target(space, plan.truncation, derive_seed(seed, "target", repeat))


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
        max_weight=settings.max_weight,
        max_nonzeros=settings.max_nonzeros,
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
    }
