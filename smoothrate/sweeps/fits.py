"""One fit: draw a sample, train an estimator, and take its risk on fresh data.

A fit holds all that it needs, so it can run on a machine that shares no disk. Its seeds follow
from its size and repeat, so every estimator sees the same draws.
"""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pkgutil import resolve_name
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

import cloudpickle
import numpy as np

from smoothrate._runkit.arrays import Floats, finite_array
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.cluster import with_users_modules
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.seeds import derive_seed, seeded
from smoothrate.estimators.factories import BUILT_IN, FROM_TORCH, BuiltIn, TorchFactory
from smoothrate.estimators.interface import Diverged, Estimator, Factory, Task
from smoothrate.spaces.piecewise import Piecewise
from smoothrate.spaces.problems import Sampler
from smoothrate.spaces.random_targets import TargetSampler
from smoothrate.spaces.targets import Target
from smoothrate.sweeps.spec import Draws, Spec

Content = TypeVar("Content")


class Attention(TypedDict):
    step: int
    weights: list[list[float]]  # (heads, offsets)


class Outcome(TypedDict, total=False):
    """What a fit sends back."""

    status: str  # ok, diverged, or crashed, which a rerun tries again
    reason: str  # if it is not ok
    risk: float
    seconds: float
    device: str
    target_norm: float
    target_sup: float
    details: dict[str, float]
    attention: list[list[float]]  # on piecewise targets: (heads, ranks)
    attention_history: list[Attention]


@dataclass(frozen=True)
class Parcel(Generic[Content]):
    """A user's object, pickled now if it has to travel, so that a failure is refused at once."""

    content: Content | bytes

    def open(self) -> Content:
        return cloudpickle.loads(self.content) if isinstance(self.content, bytes) else self.content


def pack(what: str, content: Content, resources: Resources) -> Parcel[Content]:
    if resources.in_process:
        return Parcel(content)
    try:  # a cluster's workers may be unable to import the user's modules
        return Parcel((with_users_modules if resources.scheduler else cloudpickle.dumps)(content))
    except Exception as error:
        raise InputError(
            f"{what} cannot be sent to a worker ({error}); "
            "define it at the top of a module, or pass workers=1"
        ) from None


def _imported(path: str) -> Any:
    if ":" not in path:
        raise InputError(
            f"there is no estimator {path!r}; choose from {', '.join(BUILT_IN)}, "
            "or give module:factory"
        )
    try:
        return resolve_name(path)
    except Exception as error:
        raise InputError(
            f"cannot load estimator {path!r} ({type(error).__name__}: {error}); "
            "give module:factory, with the module importable from here"
        ) from None


def find_factory(name: str, given: Any) -> Factory:
    """`given` is a built-in's name, "module:factory", or a factory."""
    if isinstance(given, str):
        given = BuiltIn(given) if given in BUILT_IN else _imported(given)
    if not callable(given):
        raise InputError(f"estimator {name!r} is not callable; give a function of the task")
    return given


def options_name(factory: Factory) -> str | None:
    """Under which a sweep stores this estimator's options, if it has any."""
    if isinstance(factory, BuiltIn):
        return factory.name
    return FROM_TORCH if isinstance(factory, TorchFactory) else None


def configured(factory: Any, spec: Spec) -> Factory:
    """With the sweep's options, where the user has not changed them."""
    if (name := options_name(factory)) is None:
        return factory
    return replace(factory, changes=spec.options_of(name) | factory.changes)


def sampler_of(draws: Draws, target: Target) -> Parcel[Sampler]:
    return Parcel(TargetSampler.of(target, draws.random_targets.inputs))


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


class Drawn(NamedTuple):
    sampler: Sampler
    task: Task
    x: Floats
    y: Floats
    fresh: Floats  # test inputs
    truth: Floats


@dataclass(frozen=True, kw_only=True)
class Sample:
    """What every estimator gets at one size and repeat."""

    draws: Draws
    sampler: Parcel[Sampler]
    n: int
    repeat: int

    def _seed(self, purpose: str) -> int:
        return derive_seed(self.draws.seed, purpose, self.n, self.repeat)

    def _task(self, sampler: Sampler, device: str) -> Task:
        draws, problem = self.draws, self.draws.problem
        task = Task(
            n=self.n,
            seed=self._seed("estimator") % 2**32,
            device=device,
            radius=problem.radius,
            channels=problem.channels,
            outputs=draws.outputs,
            noise=draws.noise,
            a_dagger=problem.a_dagger,
            max_weight=draws.max_weight,
            max_nonzeros=draws.max_nonzeros,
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

    def draw(self, device: str) -> Drawn:
        draws, sampler = self.draws, self.sampler.open()
        if isinstance(sampler, TargetSampler):
            sampler = replace(sampler)  # so that its table of terms is freed with this fit
        task, tests = self._task(sampler, device), math.ceil(draws.test_points / draws.outputs)
        with seeded(self._seed("sample")):  # a user's input law may use the global generators
            x, y = sampler.sample(self.n, draws.outputs, draws.noise or 0, self._seed("sample"))
            fresh, truth = sampler.test_sample(tests, draws.outputs, self._seed("test"))
        return Drawn(sampler, task, x, y, fresh, truth)


@dataclass(frozen=True, kw_only=True)
class Fit(Sample):
    factory: Parcel[Factory]

    def perform(self, device: str) -> tuple[Fitted, Outcome]:
        start = time.perf_counter()
        sampler, task, x, y, fresh, truth = self.draw(device)
        with seeded(task.seed, device):
            estimator = self.factory.open()(task)
            estimator.fit(x, y)
            risk = risk_of(estimator.predict(fresh), truth)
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


def fit_together(fits: list[Fit], device: str) -> list[Outcome]:
    """As a stack, if there are several. If one diverges or the card is too small, one by one."""
    if len(fits) > 1:
        from torch import OutOfMemoryError  # torch is slow to load

        from smoothrate.estimators.trainer import as_a_stack

        start = time.perf_counter()
        with suppress(Diverged, OutOfMemoryError):
            done = as_a_stack([partial(fit.perform, device) for fit in fits])
            share: Outcome = {"seconds": (time.perf_counter() - start) / len(fits)}
            return [outcome | share for _, outcome in done]
    return [fit(device) for fit in fits]


def risk_of(predicted: object, truth: Floats) -> float:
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
    weights = estimator.weights_on_windows(x)
    places = space.order(x)[None, ..., :_SHOWN_RANKS] + weights.shape[3] // 2
    weights = np.take_along_axis(weights, places, axis=3)
    return weights.mean(axis=(1, 2)).round(5).tolist()
