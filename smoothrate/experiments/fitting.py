"""One fit: draw a sample, train an estimator, and take its risk on fresh data.

A fit holds all that it needs, so it can run on a machine that shares no disk. Its seeds follow
from its size and repeat, so every estimator sees the same draws.
"""

import math
import time
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from smoothrate._runkit.arrays import finite_array
from smoothrate._runkit.seeds import derive_seed, seeded
from smoothrate.estimators.task import Diverged, Estimator, Factory, Task
from smoothrate.experiments.plan import Plan
from smoothrate.experiments.records import Outcome
from smoothrate.experiments.sources import Parcel
from smoothrate.functions.piecewise import Piecewise
from smoothrate.functions.problem import Sampler
from smoothrate.functions.space_problem import TargetSampler
from smoothrate.functions.spaces import Floats

_SHOWN_RANKS, _ATTENDED_PAIRS = 16, 2**19
_SHOWN_OFFSETS = 65


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """A fitted estimator, with its sample and its risk."""

    estimator: Estimator
    task: Task
    x: Floats
    y: Floats
    risk: float

    @property
    def model(self) -> Any:
        """The torch module, if the estimator has one. It takes `x` as it is."""
        return getattr(self.estimator, "model", None)

    @property
    def history(self) -> list[Any]:
        """A row for each stage of training; empty if the estimator keeps none."""
        return getattr(self.estimator, "history", [])

    def predict(self, x: Floats) -> Floats:
        return np.asarray(self.estimator.predict(finite_array("x", x, may_be_missing=True)))

    def __repr__(self) -> str:
        return f"Fitted(n={self.task.n}, risk={self.risk:.4g})"


@dataclass(frozen=True, kw_only=True)
class Fit:
    plan: Plan
    factory: Parcel[Factory]
    sampler: Parcel[Sampler]
    n: int
    repeat: int

    def _seed(self, purpose: str) -> int:
        return derive_seed(self.plan.settings.seed, purpose, self.n, self.repeat)

    def _task(self, sampler: Sampler, device: str) -> Task:
        settings, problem = self.plan.settings, self.plan.problem
        task = Task(
            n=self.n,
            seed=self._seed("estimator") % 2**32,
            device=device,
            radius=problem.radius,
            channels=problem.channels,
            outputs=settings.outputs,
            noise=self.plan.noise,
            a_dagger=problem.a_dagger,
            max_weight=settings.max_weight,
            max_nonzeros=settings.max_nonzeros,
            columns=getattr(sampler, "columns", None),
        )
        if not isinstance(sampler, TargetSampler):
            return task
        space = sampler.space
        return replace(
            task,
            a_dagger=space.a_dagger,
            roughest=float(space.a.min()),
            basis=sampler.target.with_coefficients(0 * sampler.coefficients),
            inputs=sampler.inputs,
            piecewise=isinstance(space, Piecewise),
            reach=space.reach if isinstance(space, Piecewise) else 0,
        )

    def perform(self, device: str) -> tuple[Fitted, Outcome]:
        settings, start = self.plan.settings, time.perf_counter()
        sampler = self.sampler.open()
        if isinstance(sampler, TargetSampler):
            sampler = replace(sampler)  # so that its table of terms is freed with this fit
        task, tests = (
            self._task(sampler, device),
            math.ceil(self.plan.test_points / settings.outputs),
        )
        with seeded(self._seed("sample")):  # a user's input law may use the global generators
            x, y = sampler.sample(self.n, settings.outputs, settings.noise, self._seed("sample"))
            fresh, truth = sampler.test_sample(tests, settings.outputs, self._seed("test"))
        with seeded(task.seed, device):
            estimator = self.factory.open()(task)
            estimator.fit(x, y)
            risk = _risk(estimator.predict(fresh), truth)
        outcome: Outcome = {
            "status": "ok",
            "risk": risk,
            "seconds": time.perf_counter() - start,
            "device": device,
            "details": _details(estimator),
        }
        if isinstance(sampler, TargetSampler):
            outcome["target_norm"] = sampler.target.norm()
            outcome["target_sup"] = float(np.abs(truth).max())
            if isinstance(sampler.space, Piecewise) and hasattr(estimator, "weights_on_windows"):
                outcome["attention"] = _attention_by_rank(estimator, sampler.space, fresh)
        is_shown = self.repeat == 0 and 2 * task.radius < _SHOWN_OFFSETS
        if is_shown and (history := getattr(estimator, "attention_history", None)):
            outcome["attention_history"] = history
        return Fitted(estimator=estimator, task=task, x=x, y=y, risk=risk), outcome

    def __call__(self, device: str) -> Outcome:
        try:
            return self.perform(device)[1]
        except Diverged as error:
            return {"status": "diverged", "reason": str(error)}


def _risk(predicted: object, truth: Floats) -> float:
    predictions = np.asarray(predicted, dtype=np.float64)
    if predictions.shape not in (truth.shape, truth.squeeze().shape):
        raise ValueError(f"predict returned {predictions.shape}; return {truth.shape}")
    with np.errstate(over="ignore", invalid="ignore"):
        risk = float(np.mean((predictions.reshape(truth.shape) - truth) ** 2))
    if not risk < 1e100:
        raise Diverged("the predictions are not finite")
    return risk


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


def _attention_by_rank(estimator: Any, space: Piecewise, x: Floats) -> list[list[float]]:
    """Each head's mean weight on the tokens of true rank 1, 2, …"""
    window = 2 * space.radius + 1
    x = np.ascontiguousarray(x[: min(256, _ATTENDED_PAIRS // window**2 + 1), :window])
    places = space.order(x)[None, ..., :_SHOWN_RANKS] + space.ranked.radius
    weights = np.take_along_axis(estimator.weights_on_windows(x), places, axis=3)
    return weights.mean(axis=(1, 2)).round(5).tolist()
