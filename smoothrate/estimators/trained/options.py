"""The constants of `transformer-trained`: a rule in the number of observations and the shapes.

It never sees a†, σ or the smoothness of any coordinate.
"""

import math
from dataclasses import dataclass

from smoothrate._runkit.checks import InputError, check_integer, check_real
from smoothrate.estimators.options import Options, grown


@dataclass(frozen=True, kw_only=True)
class TrainedOptions(Options):
    """Steps and batch are those at 4,096 observations. Other rates are multiples of `lr`."""

    may_be_zero = ("flat_modes", "overlap", "revival_rounds", "more_rounds", "penalty_slope")

    # The network.
    heads: int = 8  # or one for each coordinate, if there are fewer
    units: float = 3.0  # first-layer ReLUs on each head, times the cube root of the observations
    max_units: int = 128
    width: int = 16  # sums that the second layer reads
    bundle: int = 6  # second-layer ReLUs on each sum
    # Its random start.
    initial_logit: float = 0.5
    initial_reach: float = 1.8  # ReLUs turn on within this many standard deviations of the mean
    initial_mixing: float = 0.3
    initial_offset: float = 0.4
    initial_spread: float = 1.1  # of the biases in a bundle
    initial_readout: float = 0.5
    # The optimiser.
    steps: float = 700
    batch: float = 600
    growth: float = 0.3
    stages: int = 20  # the eigenbasis and the penalty are renewed before each
    warmup: int = 20
    lr: float = 0.02
    logit_rate: float = 3.0
    value_rate: float = 1.5
    embedding_rate: float = 0.05
    unit_rate: float = 0.64  # over the number of units, since they then lie closer together
    shift_rate: float = 0.05
    beta2: float = 0.99
    precondition: bool = True  # run Adam in the eigenbasis of the first layer's activations
    # The penalty on the ReLU layers, in units of the residual variance over the observations.
    penalty: float = 8.0
    readout_penalty: float = 3.0
    spectrum_power: float = 0.75  # of an eigenvalue, for its prior variance; 1 is weight decay
    flat_modes: float = 3.0  # about this many leading eigenvectors have the same prior variance
    adapt_penalty: bool = True  # by the evidence
    evidence_weight: float = 1.5
    evidence_window: float = 1.2  # eigenvectors within this much in log rank share their evidence
    penalty_slope: float = 1.2  # a head's penalty falls no faster than this power of the rank
    lightest: float = 0.02  # bounds on the factor by which the evidence changes a penalty
    heaviest: float = 1000.0
    # The penalty on attention and values, in units of the labels' variance.
    first_focus: float = 1e-4  # it grows to `focus`, and draws each head to one coordinate
    focus: float = 0.02
    focusing_fraction: float = 0.4  # of the steps
    overlap: float = 0.5  # keeps heads apart, if there is one for each coordinate
    length_penalty: float = 0.2  # holds a head's value vector near length 1
    # With more coordinates than heads, training begins with rounds that redraw idle heads.
    revival_rounds: float = 0.9  # times the square root of the number of coordinates
    more_rounds: int = 6  # and these
    revival_steps: int = 25  # in each of a round's three stages
    revival_speedup: float = 2.0  # of logits and values
    revived_mixing: float = 0.5
    revived_linear: float = 0.3  # a factor on the leading eigenvector, in every other new head
    revived_penalty: float = 3.0
    revived_focus: float = 3e-4
    kept_heads: int = 4  # at most this many outlast a round, except the last
    idle_below: float = 2.0  # times log(coordinates): the saliency that a head needs to stay
    saliency_rows: float = 16384
    # On piecewise targets, the blocks that order a window, and their start.
    ranks: int = 4  # blocks that each fetch a token
    score_units: int = 24  # ReLUs on each channel of a token and of its neighbours
    neighbour_margin: float = 8.0  # by which a head's own neighbour outscores the others
    avoidance: float = 6.0  # the score that a place loses, for each unit of weight that it had
    taken_above: float = 0.2  # less weight than this costs a place nothing
    # Their training.
    starts: int = 3  # pairs of random starts
    opening_steps: int = 50  # that each of them takes
    opening_batch: int = 128
    score_steps: float = 500
    score_batch: float = 160
    score_lr: float = 0.14
    slow_rate: float = 0.01  # of all weights but those that sum the ReLUs and the channels
    first_sharpness: float = 1.0  # the factor on the keys grows from this
    last_sharpness: float = 6.0
    hard_sharpness: float = 1000.0  # and is this once they are frozen
    score_penalty: float = 25.0  # at 4,096 observations
    score_penalty_growth: float = 0.6  # soft attention biases a score, however large the sample
    score_spectrum_power: float = 1.5  # as `spectrum_power`; a wiggle in a score swaps two tokens
    value_penalty: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("width", self.width, 1, 256)
        check_real("beta2", self.beta2, 0, 0.99999)
        if not self.precondition and (
            self.adapt_penalty or self.flat_modes or self.spectrum_power != 1
        ):
            raise InputError(
                "without precondition the penalty is plain weight decay; "
                "set adapt_penalty=False, spectrum_power=1 and flat_modes=0"
            )

    def unit_count(self, observations: int) -> int:
        return max(2, min(self.max_units, int(self.units * observations ** (1 / 3))))

    def step_count(self, observations: int) -> int:
        return max(self.stages, grown(self.steps, observations, self.growth))

    def batch_size(self, observations: int) -> int:
        return min(observations, grown(self.batch, observations, self.growth))

    def round_count(self, coordinates: int) -> int:
        rounds = math.ceil(self.revival_rounds * math.sqrt(coordinates)) + self.more_rounds
        return min(rounds, 100) if coordinates > self.heads else 0
