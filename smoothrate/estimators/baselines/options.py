"""The constants of the baselines."""

from dataclasses import dataclass

from smoothrate._runkit.checks import check_integer
from smoothrate.estimators.options import Choices, LoopOptions, Options


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(LoopOptions):
    width: int = 64


@dataclass(frozen=True, kw_only=True)
class PlainOptions(NetworkOptions):
    heads: int = 5
    head_size: int = 4
    margin: float = 10.0  # by which a head's own offset outscores the others at the start


@dataclass(frozen=True, kw_only=True)
class StockOptions(LoopOptions):
    lr: Choices = (0.004, 0.016)
    weight_decay: Choices = (0.03, 0.3)
    base_steps: float = 1600
    growth: float = 0.5
    trial_fraction: float = 0.2
    steps_follow_noise: bool = False
    blocks: int = 2
    heads: int = 4
    head_size: int = 4


@dataclass(frozen=True, kw_only=True)
class StateSpaceOptions(LoopOptions):
    steps_follow_noise: bool = False
    blocks: int = 2
    width: int = 16
    states: int = 4  # damped oscillations in a channel's filter, in each direction


@dataclass(frozen=True, kw_only=True)
class RidgeOptions(Options):
    # A term with under this fraction of σ²/m as its variance would gain under that of its own risk.
    negligible: float = 0.01


@dataclass(frozen=True, kw_only=True)
class NeighbourOptions(Options):
    max_neighbours: int = 512
    held_out: int = 8  # one sequence in this many chooses k
    max_held_out: int = 1024


@dataclass(frozen=True, kw_only=True)
class SplineOptions(Options):
    """Knot counts are multiples of a root of the number of observations m."""

    knots: float = 3.0  # times m^(1/3), for one coordinate
    max_knots: int = 200
    pair_knots: float = 1.3  # times m^(1/6), on each side of a pair
    max_coordinates: int = 8
    paired_coordinates: int = 4
    iterations: int = 15
    ranks: int = 5  # on piecewise targets, the leading tokens that are kept after sorting

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("max_coordinates", self.max_coordinates, 1, 64)
