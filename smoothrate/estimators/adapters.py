"""Factories from scikit-learn regressors and torch modules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from smoothrate._runkit import settings
from smoothrate._runkit.checks import InputError
from smoothrate.estimators.options import LoopOptions
from smoothrate.estimators.task import Estimator, Factory, Task, windows
from smoothrate.functions.spaces import Floats


class _OnWindows:
    def __init__(self, task: Task, regressor: Any) -> None:
        from sklearn.base import clone

        self.radius, self.regressor = task.radius, clone(regressor)

    def fit(self, x: Floats, y: Floats) -> None:
        self.regressor.fit(windows(x, self.radius).copy(), y.ravel())

    def predict(self, x: Floats) -> Floats:
        return self.regressor.predict(windows(x, self.radius).copy()).reshape(len(x), -1)


@dataclass(frozen=True)
class SklearnFactory:
    wrapped: Any

    def __call__(self, task: Task) -> Estimator:
        return _OnWindows(task, self.wrapped)


@dataclass(frozen=True)
class TorchFactory:
    wrapped: Callable[[Task], Any]
    changes: dict[str, Any]  # to the defaults of `LoopOptions`

    def __call__(self, task: Task) -> Estimator:
        from smoothrate.estimators.loop import TrainedModule

        return TrainedModule(task, settings.build(LoopOptions, self.changes), self.wrapped(task))


def from_sklearn(regressor: Any) -> Factory:
    """A factory that fits a scikit-learn regressor to each output's window, flattened.

    Arguments:
        regressor: An instance, which is cloned for each fit.
    """
    if isinstance(regressor, type) or not hasattr(regressor, "get_params"):
        raise InputError(f"regressor is {regressor!r}; give a scikit-learn regressor instance")
    return SklearnFactory(regressor)


def from_torch(
    build: Callable[[Task], Any],
    *,
    optimizer: str | None = None,
    lr: float | Sequence[float] | None = None,
    weight_decay: float | Sequence[float] | None = None,
    steps: int | None = None,
    batch: int | None = None,
) -> Factory:
    """A factory that trains a torch module on the squared loss.

    An eighth of each sample is held out. It chooses the checkpoint, and among the values of a list.
    A sweep warns of fits whose held-out loss was still falling when their steps ran out.

    Arguments:
        build: Makes a new module from the `Task`. The module maps (batch, length, channels) to
            (batch, outputs).
        optimizer: "adamw" (the default), "adam", or "sgd", which has a momentum of 0.9.
        lr: The peak learning rate, or a list to choose from; by default 0.01.
        weight_decay: A number, or a list to choose from; by default 0.1 with AdamW, and 0 with the
            others, in which it is a far stronger L2 penalty.
        steps: Updates of each fit. By default they are 800 at n = 4,096, and grow like (n/σ²)^0.35.
        batch: Outputs in each update; by default 256.
    """
    if not callable(build) or (hasattr(build, "forward") and not isinstance(build, type)):
        raise InputError("build must make a new module from the task, as in `lambda task: Net()`")
    if weight_decay is None and optimizer in ("adam", "sgd"):
        weight_decay = 0.0
    asked = {"optimizer": optimizer, "lr": lr, "weight_decay": weight_decay, "steps": steps}
    given = {name: value for name, value in (asked | {"batch": batch}).items() if value is not None}
    checked = settings.build(LoopOptions, given)
    return TorchFactory(build, {name: getattr(checked, name) for name in given})
