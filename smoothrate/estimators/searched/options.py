"""How `transformer` grows with the sample: a rule that is fixed before any fit.

It sees the number of observations m, σ, a† and the smallest a, and nothing else of the target.
"""

import math
from dataclasses import dataclass

from smoothrate._runkit.checks import check_integer, check_real
from smoothrate.estimators.options import REFERENCE, Options, grown


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Options):
    """Sizes are those at 4,096 observations."""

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
