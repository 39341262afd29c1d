"""The constants of every built-in estimator, which a sweep stores and resumes with.

They need no torch, so that a result opens quickly.
"""

import math
from dataclasses import dataclass, fields
from itertools import product
from typing import ClassVar, get_args

from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_flag,
    check_integer,
    check_real,
)

REFERENCE = 4096  # observations at which a growing size has its stated value
OPTIMIZERS = ("adamw", "adam", "sgd")
Choices = float | tuple[float, ...]  # a tuple is chosen from, on the sample

_MAX_GROWN, _MAX_STEPS, _MAX_CHOICES = 100_000, 10**8, 64


def grown(value: float, size: float, power: float) -> int:
    return min(_MAX_GROWN, math.ceil(value * (size / REFERENCE) ** min(power, 1)))


def as_tuple(choices: Choices) -> tuple[float, ...]:
    return choices if isinstance(choices, tuple) else (choices,)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field by its type. Numbers are positive, except those in `may_be_zero`."""

    may_be_zero: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            strict = name not in self.may_be_zero
            if value is None and type(None) in get_args(field.type):
                continue
            if field.type == int | None:
                check_integer(name, value, 1, _MAX_STEPS)
            elif field.type is int:
                check_integer(name, value, int(strict), 4096)
            elif field.type is bool:
                check_flag(name, value)
            elif field.type is float:
                check_real(name, value, 0, 1e6, strict=strict)
            elif field.type == Choices | None:
                if not 1 <= len(as_tuple(value)) <= _MAX_CHOICES:
                    raise InputError(f"{name} is {value!r}; give 1 to {_MAX_CHOICES} numbers")
                for choice in as_tuple(value):
                    check_real(name, choice, 0, 1e6, strict=strict)


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(Options):
    """Of the general trainer. Stages and batch are those at 4,096 observations."""

    may_be_zero: ClassVar[tuple[str, ...]] = (
        "first_temperature", "temperature", "wander", "sparsity",
    )  # fmt: skip

    # The budget.
    stages: float = 46  # the prior and the curvature are renewed after each
    stage_steps: int = 10
    stage_growth: float = 0.18
    batch: int | None = None  # outputs; by default `base_batch`, grown with the sample
    base_batch: float = 330
    batch_growth: float = 0.5
    # Adam, in units of the prior's standard deviation.
    rate: float = 0.11
    rate_decay: float = 0.25  # beyond 4,096 observations the rate falls as this power of them
    rising_steps: float = 12
    falling_fraction: float = 0.57  # of the steps
    momentum: float = 0.73
    second_momentum: float = 0.91
    damping: float = 0.018  # times the batches in an epoch, whose noise it keeps from idle weights
    carried_momentum: float = 0.43  # at most, in standard deviations, into a new basis
    averaging: float = 0.23  # the weight of a step in the running mean of the weights
    # Early draws can throw a deep or gated network far out. Such a stage is taken again.
    blow_up: float = 2.0  # its loss is this many times both the last one's and the labels' variance
    tries: int = 6  # each with steps and draws of half the size
    recovery: float = 1.1  # the factor by which they grow back in each later stage
    # The curvature.
    memory: float = 0.62  # the weight of earlier stages
    measured: float = 0.47  # the weight of a direction's own scatter, beside the Kronecker product
    # The prior.
    matrix_prior: float = 1.2  # its first standard deviation, over that of the initial weights
    least_prior: float = 1.9  # over the root of the fan-in; torch starts its layers at 0.58
    vector_prior: float = 0.33
    first_penalty: float = 0.18  # so that random features last until later layers can use them
    penalty_fraction: float = 0.23  # of the steps, over which that grows to 1
    first_thrift: float = 0.87  # a degree of freedom costs this many times what the evidence says
    thrift: float = 1.1
    wander: float = 0.49  # how much of the optimiser's own noise is discounted
    pooling: float = 0.9  # degrees of freedom of the Student law that an axis's factors share
    reserve: float = 0.35  # penalty that an idle pool is credited with, so that it can come back
    reserve_freedom: float = 0.19
    adaptation: float = 0.73  # the power of the evidence's step that is taken
    sparsity: float = 1.0  # a fibre is charged this many times log(choices); 0 for no fibres
    sparse_from: float = 0.15  # of the steps; a weak fibre needs time to be found
    sparse_over: float = 0.3
    # The draws of the weights, whose variance is the posterior's times a temperature.
    first_temperature: float = 0.085
    temperature: float = 0.76
    heating_fraction: float = 0.8
    cooling_fraction: float = 0.25  # at the end it falls to zero, and the prior is left alone
    optimism: float = 1.0  # the share of the degrees of freedom that the noise's estimate counts
    noise_rate: float = 0.57  # the weight of a stage in the estimate of the noise's variance

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("stage_steps", self.stage_steps, 2, 4096)
        for name in ("momentum", "second_momentum", "averaging", "memory", "measured"):
            check_real(name, getattr(self, name), 0, 0.99999)

    @property
    def is_general(self) -> bool:
        """Whether the general trainer takes the steps."""
        return True

    def peak_rate(self, observations: int) -> float:
        return self.rate * max(observations / REFERENCE, 1) ** -self.rate_decay

    def stage_count(self, observations: int) -> int:
        return grown(self.stages, observations, self.stage_growth)

    def batch_size(self, observations: int) -> int:
        return self.batch or grown(self.base_batch, observations, self.batch_growth)


_SEARCHED_LOOP = {"optimizer": "adamw", "lr": (0.004, 0.016), "weight_decay": (0.03, 0.3)}


@dataclass(frozen=True, kw_only=True)
class LoopOptions(TrainerOptions):
    """Of any torch module's training. Ours and a user's get the same, so as to compare.

    Giving any of the first four selects the plain loop in place of the general trainer. The other
    fields here are the plain loop's alone.
    """

    may_be_zero = (*TrainerOptions.may_be_zero, "weight_decay")

    optimizer: str | None = None
    lr: Choices | None = None
    weight_decay: Choices | None = None
    steps: int | None = None  # by default `base_steps`, grown with the sample
    base_steps: float = 1600
    growth: float = 0.5
    trial_fraction: float = 0.2  # of the steps, in the runs that choose a learning rate and decay
    steps_follow_noise: bool = False  # they grow with m/σ², and not with m alone
    warmup: int = 20
    beta2: float = 0.99
    averaged_fraction: float = 0.1
    checkpoints: int = 20
    held_out: int = 8  # one sequence in this many chooses the checkpoint

    def __post_init__(self) -> None:
        if any(getattr(self, name) is not None for name in (*_SEARCHED_LOOP, "steps")):
            for name, value in (_SEARCHED_LOOP | {"batch": 256}).items():
                if getattr(self, name) is None:
                    object.__setattr__(self, name, value)
            check_choice("optimizer", self.optimizer, OPTIMIZERS)
        super().__post_init__()
        check_real("trial_fraction", self.trial_fraction, 0, 1)
        check_real("beta2", self.beta2, 0, 0.99999)
        check_integer("held_out", self.held_out, 2, 4096)

    @property
    def is_general(self) -> bool:
        return self.optimizer is None

    def choices(self) -> list[tuple[float, float]]:
        """The plain loop's pairs of a learning rate and a decay."""
        return list(product(as_tuple(self.lr or ()), as_tuple(self.weight_decay or 0.0)))


# One run with no search, at under a third of the cost: for a user who chooses how to train.
PLAIN_LOOP = {
    "lr": 0.01,
    "weight_decay": 0.1,
    "base_steps": 800,
    "growth": 0.35,
    "trial_fraction": 1.0,
    "steps_follow_noise": True,
}


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(LoopOptions):
    width: int = 64


@dataclass(frozen=True, kw_only=True)
class PlainOptions(NetworkOptions):
    optimizer: str | None = "adamw"
    heads: int = 5
    head_size: int = 4
    margin: float = 10.0  # by which a head's own offset outscores the others at the start


@dataclass(frozen=True, kw_only=True)
class StockOptions(LoopOptions):
    blocks: int = 2
    heads: int = 4
    head_size: int = 4


@dataclass(frozen=True, kw_only=True)
class StateSpaceOptions(LoopOptions):
    blocks: int = 2
    width: int = 16
    states: int = 4  # damped oscillations in a channel's filter, in each direction


@dataclass(frozen=True, kw_only=True)
class LayerOptions(LoopOptions):
    width: int = 16


@dataclass(frozen=True, kw_only=True)
class TreeOptions(Options):
    lr: float = 0.08
    leaves: int = 6
    max_trees: int = 1000
    held_out: int = 8  # one output in this many says when to stop

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("leaves", self.leaves, 2, 4096)
        check_integer("held_out", self.held_out, 2, 4096)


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


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Options):
    """Of `transformer`, which sees the observations m, σ, a† and the smallest a.

    Sizes are those at 4,096 observations.
    """

    may_be_zero = ("late_strength", "pooling", "score_products", "score_hardening", "score_growth")

    # The search for heads.
    max_heads: int = 12
    search_rounds: int = 4
    pilot_speedup: int = 4  # a fit that only guides the search takes this many times fewer steps
    # The spline network.
    modes: float = 2.2  # times (m/σ²)^(1/(2a†+1)), the theorem's width
    max_modes: int = 128
    width: int = 32
    rounding: float = 0.6  # half the width over which a unit is quadratic
    initial_modes: float = 0.3  # standard deviations of the initial weights
    initial_bias: float = 0.4
    initial_readout: float = 0.5
    # Its training.
    steps: float = 700
    batch: float = 800
    growth: float = 0.35  # steps and batch grow as this power
    lr: float = 0.022
    warmup: int = 20
    stages: int = 20  # the penalties are reweighted after each
    averaged_fraction: float = 0.1
    saga: bool = True
    saga_epochs: int = 4  # SAGA pays only if each batch comes round this often
    # Its penalty.
    penalty: float = 8.5
    penalty_growth: float = 0.15
    bias_penalty: float = 0.2
    length_scale: float = 0.3
    length_scale_power: float = 0.18  # it shortens where the roughest a is above a†
    head_power: float = 1.1  # how hard weak heads are penalised
    band_power: float = 0.42  # and weak octaves of modes
    idle_head: float = 0.01  # a head's penalty is at most 1/this times the strongest head's
    pooling: float = 1.0  # on shapes that no head uses, once the smallest a reaches `pooled_from`
    pooled_from: float = 2.0
    unused_shape: float = 0.1  # a shape's penalty is at most 1/this times the commonest one's
    pooled_split: int = 2  # pooled shapes settle slowly: more steps, on smaller batches
    # Above a† = 1 the kernel is smoother, the units rounder and the penalty lighter.
    max_softening: float = 2.0
    soft_rounding_power: float = 0.75
    soft_penalty_power: float = 0.5
    # As the attainable risk falls, constants move by these factors: see `precision`.
    late_strength: float = 1.0  # 0 holds them still, and keeps the prior at a†
    late_from_bits: float = 8
    late_over_bits: float = 5
    late_lr: float = 0.45
    late_penalty: float = 0.35
    late_rounding: float = 1.6
    late_head_power: float = 1.2
    late_band_power: float = 1.15
    fine_units_from: float = 0.6  # above this precision a rounded unit is 16 ReLUs, not 8
    # The attention scores, on piecewise targets.
    ranks: int = 11  # the search for heads sees this many best-scored tokens
    score_steps: float = 300
    score_batch: int = 128
    score_lr: float = 0.02
    score_readout_lr: float = 0.1
    score_penalty: float = 50.0
    score_modes: int = 8
    score_heads: int = 3
    score_products: int = 3  # of the first head's value with the others'
    score_factor: float = 1.0  # the standard deviation of a product's first factor, at the start
    # Soft attention finds its way on a small sample, but biases the score on a large one.
    score_sharpness: float = 16.0
    score_hardening: float = 1.0  # the rise in log sharpness during descent; at 0 it is learned
    score_growth: float = 0.35  # the sharpness and batch grow as this power, and the rates fall

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("score_products", self.score_products, 0, 63)
        check_real("score_hardening", self.score_hardening, 0, 10)

    def mode_count(self, information: float, a_dagger: float) -> int:
        """`information` is m/σ²."""
        return 4 + min(self.max_modes, int(self.modes * information ** (1 / (2 * a_dagger + 1))))

    def step_count(self, information: float) -> int:
        return max(100, grown(self.steps, information, self.growth))

    def batch_size(self, observations: int) -> int:
        return min(observations, grown(self.batch, observations, self.growth))

    def softening(self, a_dagger: float) -> float:
        """Above a† = 1, a smoother kernel, rounder units and less penalty lower the risk."""
        return min(max(a_dagger, 1.0), self.max_softening)

    def prior(self, a_dagger: float, roughest: float) -> tuple[float, float]:
        """The Matérn kernel's smoothness and length scale.

        In an anisotropic space even the roughest coordinate is smoother than a†.
        """
        excess = (roughest / a_dagger) ** min(self.late_strength, 1)
        smoothness = min(a_dagger * self.softening(a_dagger), 4) * excess
        return smoothness, self.length_scale * min(excess, 4) ** -self.length_scale_power

    def precision(self, information: float, a_dagger: float) -> float:
        """From 0 to 1 as the theorem's risk goes from 2⁻⁸ to 2⁻¹³.

        A precise fit wants smaller steps, and a penalty that is lighter on what is strong and
        heavier on what is weak.
        """
        bits = math.log2(information) * 2 * a_dagger / (2 * a_dagger + 1)
        return min(self.late_strength, 1) * min(
            max((bits - self.late_from_bits) / self.late_over_bits, 0), 1
        )

    def weight_penalty(self, information: float) -> float:
        return self.penalty * (information / REFERENCE) ** min(self.penalty_growth, 1) / information

    def score_step_count(self, information: float) -> int:
        return max(50, grown(self.score_steps, information, self.growth))


@dataclass(frozen=True, kw_only=True)
class TransformerOptions(TrainerOptions):
    """Of `transformer-trained`, which sees only the number of observations and the shapes."""

    heads: int = 16
    key_size: int = 4
    width: int = 24  # gated units after attention
    units: float = 2.9  # of the embedding, times the cube root of the observations
    max_units: int = 128
    learn_attention: bool = True
    # The embedding's start. A gain is one over a unit's half-width, in standard deviations.
    least_gain: float = 0.62
    gain_step: float = 0.07  # from one unit to the next
    narrow_power: float = 0.85  # a unit's height falls as this power of its gain
    linear_height: float = 0.14
    unit_rate: float = 0.19  # a factor on the parameters that move and stretch the units
    # Standard deviations at the start.
    initial_value: float = 1.5
    initial_key: float = 1.2
    initial_feature: float = 1.1  # of the numbers that a token makes its queries from
    initial_query: float = 0.9
    initial_share_query: float = 3.4
    initial_logit: float = 2.2
    initial_hidden: float = 1.9
    initial_readout: float = 0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, most in (("heads", 64), ("key_size", 4), ("width", 256)):
            check_integer(name, getattr(self, name), 1, most)

    def unit_count(self, observations: int) -> int:
        return max(2, min(self.max_units, int(self.units * observations ** (1 / 3))))


@dataclass(frozen=True, kw_only=True)
class FrozenOptions(TransformerOptions):
    learn_attention: bool = False


@dataclass(frozen=True, kw_only=True)
class ReluOptions(Options):
    """Of `transformer-relu`, which sees only the number of observations and the shapes.

    Steps and batch are those at 4,096 observations. Other rates are multiples of `lr`.
    """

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
