"""What an estimator is told, and what it must offer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from numpy.lib.stride_tricks import sliding_window_view

from smoothrate._runkit.checks import InputError, check_integer, check_real
from smoothrate.functions.problem import Columns
from smoothrate.functions.spaces import Floats
from smoothrate.functions.targets import Target


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a factory gets: the shapes of one fit, and what is known of its problem.

    x is (n, outputs + 2·radius, channels) and y is (n, outputs). An estimator that reads `noise`,
    `a_dagger`, `roughest` or `basis` is told something that a learner seldom knows.

    Arguments:
        n: Sequences in the sample.
        seed: For the estimator's own randomness. It is below 2³², which every library accepts.
        device: "cpu" or "cuda".
        radius: Tokens on each side of an output.
        channels: Numbers in a token.
        outputs: Outputs of each sequence.
        noise: The noise's standard deviation σ; None for a data set.
        a_dagger: The effective smoothness a†; None for a problem with no theory.
        roughest: The smallest smoothness of any coordinate.
        basis: The target with all its coefficients set to zero.
        inputs: The name of the inputs' law, in a built-in space.
        piecewise: Whether the tokens that matter move with the input.
        reach: If so, how far a token's importance looks. `radius` includes it.
        max_weight, max_nonzeros: The paper's B and S, if the transformers must keep to them.
        columns: Of a data set that was a pandas table, the `names` of its channels. A column that
            holds no numbers comes as places among its `levels`, and a missing value as NaN.
    """

    n: int
    seed: int
    device: str
    radius: int
    channels: int
    outputs: int
    noise: float | None = None
    a_dagger: float | None = None
    roughest: float | None = None
    basis: Target | None = field(default=None, repr=False)
    inputs: str = "uniform"
    piecewise: bool = False
    reach: int = 0
    max_weight: float | None = None
    max_nonzeros: int | None = None
    columns: Columns | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, least in (("n", 1), ("radius", 0), ("channels", 1), ("outputs", 1)):
            check_integer(name, getattr(self, name), least, 2**40)
        check_integer("reach", self.reach, 0, self.radius)
        for name in ("noise", "a_dagger", "roughest"):
            if (value := getattr(self, name)) is not None:
                check_real(name, value, 0)
        if self.basis is not None:
            space = self.basis.space
            if (space.radius, space.channels) != (self.radius, self.channels):
                raise InputError(
                    f"basis has radius {space.radius} and {space.channels} channel(s); "
                    "give the task the same"
                )

    @property
    def information(self) -> float:
        """Observations over σ², or the observations alone if σ is unknown or zero."""
        return self.n * self.outputs / (self.noise or 1) ** 2

    def one_output(self, radius: int, channels: int) -> "Task":
        """The task of fitting each output apart, to tokens that were picked from its window."""
        n = self.n * self.outputs
        return replace(self, n=n, outputs=1, radius=radius, channels=channels, reach=0, basis=None)

    @property
    def ranked_window(self) -> int:
        """How many tokens a piecewise target sorts."""
        return 2 * (self.radius - self.reach) + 1

    def required_theory(self) -> tuple[float, float]:
        """a† and σ, for an estimator that cannot do without them."""
        if not (self.a_dagger and self.noise):
            raise InputError("this estimator must be told a† and σ; use transformer-trained")
        return self.a_dagger, self.noise


class Estimator(Protocol):
    """It may also set any of these, in `fit`.

    - `details`: a dict of numbers and flags, which is kept in the fit's record.
    - `model` and `history`, which `Result.fitted` hands on.
    - `attention_history`: rows with a `step` and `weights` (heads, offsets), for the report.
    """

    def fit(self, x: Floats, y: Floats) -> Any: ...

    def predict(self, x: Floats) -> Any: ...


Factory = Callable[[Task], Estimator]


class Diverged(ArithmeticError):
    """Training produced numbers that are not finite."""


def windows(x: Floats, radius: int) -> Floats:
    """(n · outputs, (2·radius + 1) · channels): each output's window as one row."""
    view = sliding_window_view(x, 2 * radius + 1, axis=1).swapaxes(2, 3)
    return view.reshape(-1, (2 * radius + 1) * x.shape[2])
