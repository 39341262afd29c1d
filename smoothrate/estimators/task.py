"""What an estimator is told, and what it must offer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.lib.stride_tricks import sliding_window_view

from smoothrate.estimators.rule import TrainingRule
from smoothrate.functions.spaces import Floats


@dataclass(frozen=True, kw_only=True)
class Task:
    """x is (n, outputs + 2·radius, channels) and y is (n, outputs)."""

    n: int
    seed: int  # below 2³², which every library accepts
    device: str
    a_dagger: float
    noise: float
    radius: int
    channels: int
    outputs: int
    piecewise: bool = False  # whether the tokens that matter move with the input
    reach: int = 0  # if so, how far a token's importance looks; `radius` includes it
    max_weight: float | None = None  # the paper's B and S, if the transformers must keep to them
    max_nonzeros: int | None = None
    _roughest: float | None = field(default=None, repr=False)  # the smallest a
    _rule: TrainingRule = field(default_factory=TrainingRule, repr=False)

    @property
    def _information(self) -> float:
        return self.n * self.outputs / self.noise**2

    @property
    def _ranked_window(self) -> int:
        """How many tokens a piecewise target sorts."""
        return 2 * (self.radius - self.reach) + 1


class Estimator(Protocol):
    """It may also set a dict `details` of numbers and flags, which is kept in the fit's record."""

    def fit(self, x: Floats, y: Floats) -> Any: ...

    def predict(self, x: Floats) -> Any: ...


Factory = Callable[[Task], Estimator]


class Diverged(ArithmeticError):
    """Training produced numbers that are not finite."""


def windows(x: Floats, radius: int) -> Floats:
    """(n · outputs, (2·radius + 1) · channels): each output's window as one row."""
    view = sliding_window_view(x, 2 * radius + 1, axis=1).swapaxes(2, 3)
    return view.reshape(-1, (2 * radius + 1) * x.shape[2])
