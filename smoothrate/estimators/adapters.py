"""Factories from scikit-learn regressors and torch modules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from smoothrate._runkit.checks import InputError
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


def _in_loop(task: Task, build: Callable[[Task], Any]) -> Estimator:
    from smoothrate.estimators.loop import TrainedModule

    return TrainedModule(task, build(task))


@dataclass(frozen=True)
class Adapter:
    """Keeps the user's part in view, so that a change to it can be noticed."""

    make: Callable[[Task, Any], Estimator]
    wrapped: Any

    def __call__(self, task: Task) -> Estimator:
        return self.make(task, self.wrapped)


def from_sklearn(regressor: Any) -> Factory:
    """A factory that fits a clone of `regressor` to each output's window, flattened."""
    if isinstance(regressor, type) or not hasattr(regressor, "get_params"):
        raise InputError(f"regressor is {regressor!r}; give a scikit-learn regressor instance")
    return Adapter(_OnWindows, regressor)


def from_torch(build: Callable[[Task], Any]) -> Factory:
    """A factory that trains `build(task)`, a module from (batch, length, channels) to
    (batch, outputs), with the loop that trains the built-in MLP and CNN."""
    if not callable(build) or (hasattr(build, "forward") and not isinstance(build, type)):
        raise InputError("build must make a new module from the task, as in `lambda task: Net()`")
    return Adapter(_in_loop, build)
