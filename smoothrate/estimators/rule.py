"""How the built-in networks grow with the sample: a rule fixed before any fit.

It sees the number of observations m, σ, a† and the smallest a, and nothing else of the target.
A sweep stores these constants, so it goes on with them whatever later releases choose. They were
tuned for low risk, never for slope, on targets that no reported run uses.
"""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeGuard

from smoothrate._runkit.checks import check_flag, check_integer, check_real
from smoothrate._runkit.settings import build

_REFERENCE = 4096  # the constants are the values at this many observations
_MAX_STEPS = 100_000
_BEFORE_THEY_EXISTED = {"ripening": 0.0, "pooling": 0.0, "remember_gradients": False}


@dataclass(frozen=True, kw_only=True)
class TrainingRule:
    # The transformer.
    modes: float = 2.2  # times (m/σ²)^(1/(2a†+1)), the theorem's width
    max_modes: int = 128
    width: int = 32
    steps: float = 700
    batch: float = 800
    growth: float = 0.35  # steps and batch grow as this power
    rate: float = 0.022
    penalty: float = 8.5
    penalty_growth: float = 0.15
    length_scale: float = 0.3
    bend: float = 0.6
    head_power: float = 1.1  # how hard weak heads are penalised
    band_power: float = 0.42  # and weak octaves of modes
    pooling: float = 1.0  # or shapes that no head uses, once the smallest a reaches `pooled_from`
    pooled_from: float = 2.0
    remember_gradients: bool = True
    max_softening: float = 2.0
    max_heads: int = 12
    # As the attainable risk falls, the constants above move by these factors: see `maturity`.
    ripening: float = 1.0  # 0 holds them still, and keeps the prior at a†
    late_rate: float = 0.45
    late_penalty: float = 0.35
    late_bend: float = 1.6
    late_head_power: float = 1.2
    late_band_power: float = 1.15
    # Its attention scores, on piecewise targets.
    score_steps: float = 300
    score_rate: float = 0.012
    score_penalty: float = 20.0
    # The loop that trains every other network.
    loop_width: int = 64
    loop_steps: float = 800
    loop_batch: int = 256
    loop_rate: float = 0.01
    loop_decay: float = 0.1

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is int:
                check_integer(field.name, getattr(self, field.name), 1, 4096)
            elif field.type is bool:
                check_flag(field.name, getattr(self, field.name))
            else:
                strict = field.name not in _BEFORE_THEY_EXISTED
                check_real(field.name, getattr(self, field.name), 0, 1e6, strict=strict)

    def _grown(self, value: float, size: float) -> int:
        return min(_MAX_STEPS, math.ceil(value * (size / _REFERENCE) ** min(self.growth, 1)))

    def mode_count(self, information: float, a_dagger: float) -> int:
        """`information` is m/σ²."""
        return 4 + min(self.max_modes, int(self.modes * information ** (1 / (2 * a_dagger + 1))))

    def step_count(self, information: float) -> int:
        return max(100, self._grown(self.steps, information))

    def batch_size(self, observations: int) -> int:
        return min(observations, self._grown(self.batch, observations))

    def softening(self, a_dagger: float) -> float:
        """Above a† = 1, a smoother kernel, rounder units and less penalty lower the risk."""
        return min(max(a_dagger, 1.0), self.max_softening)

    def prior(self, a_dagger: float, roughest: float) -> tuple[float, float]:
        """The Matérn kernel's smoothness and length scale.

        In an anisotropic space even the roughest coordinate is smoother than a†.
        """
        excess = (roughest / a_dagger) ** min(self.ripening, 1)
        smoothness = min(a_dagger * self.softening(a_dagger), 4) * excess
        return smoothness, self.length_scale * min(excess, 4) ** -0.18

    def maturity(self, information: float, a_dagger: float) -> float:
        """From 0 to 1 as the theorem's risk goes from 2⁻⁸ to 2⁻¹³.

        A precise fit wants smaller steps, and a penalty that is lighter on what is strong and
        heavier on what is weak.
        """
        bits = math.log2(information) * 2 * a_dagger / (2 * a_dagger + 1)
        return min(self.ripening, 1) * min(max((bits - 8) / 5, 0), 1)

    def weight_penalty(self, information: float) -> float:
        return (
            self.penalty * (information / _REFERENCE) ** min(self.penalty_growth, 1) / information
        )

    def score_step_count(self, information: float) -> int:
        return max(50, self._grown(self.score_steps, information))

    def loop_step_count(self, information: float) -> int:
        return max(100, self._grown(self.loop_steps, information))


def _is_whole(values: object) -> TypeGuard[dict[str, Any]]:
    """Whether these are all of a stored rule's constants, and not just changes to today's."""
    return isinstance(values, dict) and "max_heads" in values


def stored_rule(values: object) -> TrainingRule:
    """A rule from a config. One that was stored before a feature existed goes on without it."""
    if _is_whole(values):
        values = _BEFORE_THEY_EXISTED | values
    return build(TrainingRule, values)


def amended(earlier: TrainingRule, values: object) -> object:
    """What a config asks of a folder: constants that it leaves out keep their stored values."""
    if isinstance(values, dict) and not _is_whole(values):
        return asdict(earlier) | values
    return values
