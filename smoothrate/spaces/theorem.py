"""What the theorem predicts, derived in SymPy.

A family is a formula a = g(c·k) for channel c = 1..d and place k = 1, 2, … (offsets 0, +1, −1, …).
The sequence is infinite and the channels finite, as in the paper.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import sympy as sp

from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_real
from smoothrate.spaces.smoothness import MAX_CHANNELS, SPACES, Space, offset_ranks, risk_floor

_M = sp.Symbol("m", positive=True, integer=True)
_A_DAGGER, _T, _LOG_N = sp.symbols("a_dagger T log2_n", positive=True)

# Each takes the first smoothness and a growth parameter.
FAMILIES: dict[str, Callable[[sp.Expr, sp.Expr], sp.Expr]] = {
    "linear": lambda first, growth: first + growth * (_M - 1),
    "power": lambda first, growth: first * _M**growth,
    "geometric": lambda first, growth: first * (1 + growth) ** (_M - 1),
    "logarithmic": lambda first, growth: first + growth * sp.log(_M),
    "constant": lambda first, growth: first + 0 * _M,
}


@cache
def balance() -> tuple[sp.Expr, sp.Expr]:
    """The best truncation T and the exponent of the risk, as functions of a† and log₂ n.

    Cutting the series at T leaves a squared bias of 2^(−2T) and keeps 2^(T/a†) terms, each of
    which adds a variance of 1/n. The sum is least, up to a constant, where the two are equal.
    """
    log_bias, log_variance = -2 * _T, _T / _A_DAGGER - _LOG_N
    (truncation,) = sp.solve(sp.Eq(log_bias, log_variance), _T)
    return truncation, sp.simplify(-log_bias.subs(_T, truncation) / _LOG_N)


def log_power(alpha: sp.Expr, piecewise: bool) -> sp.Expr:
    """k in the bound n^(−exponent)·(log n)^k."""
    return (5 if piecewise else 2) / alpha + 2 + sp.Max(4 / alpha, 4)


@dataclass(frozen=True)
class Condition:
    name: str
    holds: bool
    reason: str


@dataclass(frozen=True)
class Prediction:
    """a† is 0 where an anisotropic sum diverges: then there is no polynomial rate."""

    a_dagger: sp.Expr
    alpha: sp.Expr
    conditions: list[Condition]
    piecewise: bool
    reach: Callable[[float], tuple[int, int] | None]  # coordinates with a < T, and the farthest

    @property
    def exponent(self) -> sp.Expr:
        return (
            sp.nsimplify(0) if self.a_dagger == 0 else balance()[1].subs(_A_DAGGER, self.a_dagger)
        )

    @property
    def log_power(self) -> float | None:
        return float(log_power(self.alpha, self.piecewise)) if self.alpha > 0 else None


def _exact(value: float) -> sp.Expr:
    return sp.Rational(repr(float(value)))


def _gap_condition(first: sp.Expr, second: sp.Expr) -> Condition:
    holds = bool(first < second)
    reason = f"ā₁ = {float(first):g} and ā₂ = {float(second):g}"
    return Condition(
        "ā₁ < ā₂", holds, reason + ("" if holds else "; the theorem does not cover a tie")
    )


def predict_finite(space: Space, piecewise: bool = False) -> Prediction:
    """α is the largest for which j^α/ā_j ≤ max(1, 1/ā₁) throughout, or 1 if none is positive."""
    ordered = np.sort(space.a[np.isfinite(space.a)])
    first = _exact(ordered[0])
    if space.kind == "mixed":
        a_dagger = first
    elif len(ordered) <= 64:
        a_dagger = 1 / sum(1 / _exact(a) for a in ordered)
    else:  # exact fractions would run to thousands of digits
        a_dagger = sp.Float(space.a_dagger)
    places = np.arange(1, len(ordered) + 1)
    slopes = np.log(ordered[1:] / min(1, ordered[0])) / np.log(places[1:])
    alpha = float(slopes.min()) if len(slopes) and slopes.min() > 0 else 1.0
    constant = float((places**alpha / ordered).max())
    conditions = [
        Condition("sup j^α/ā_j is finite", True, f"it is {constant:.3g} at α = {alpha:.3g}"),
        Condition("a grows with the offset", True, "a finite array meets this up to a constant"),
    ]
    if space.kind == "mixed" and len(ordered) > 1:
        conditions.append(_gap_condition(first, _exact(ordered[1])))

    def reach(truncation: float) -> tuple[int, int]:
        active = space.a < truncation
        return int(active.sum()), int(
            (offset_ranks(space.radius) // 2)[active.any(0)].max(initial=0)
        )

    return Prediction(a_dagger, sp.Float(alpha), conditions, piecewise, reach)


def _reciprocal_sum(formula: sp.Expr, channels: int) -> sp.Expr:
    """Σ 1/a over all coordinates, for a formula whose sum converges."""
    terms = (
        sp.powdenest(sp.expand_power_exp(1 / formula.subs(_M, c * _M)))
        for c in range(1, channels + 1)
    )
    total = sp.Add(*(sp.summation(term, (_M, 1, sp.oo)) for term in terms))
    return total if channels == 1 and not total.has(sp.Sum) else total.evalf()


def predict_family(
    kind: str, family: str, first: float, growth: float, channels: int = 1, piecewise: bool = False
) -> Prediction:
    check_choice("space", kind, SPACES)
    check_choice("family", family, FAMILIES)
    check_real("a", first, 0, 1e6, strict=True)
    check_real("growth", growth, 1e-3, 100)
    check_integer("channels", channels, 1, MAX_CHANNELS if kind == "mixed" else 64)
    formula = FAMILIES[family](_exact(first), _exact(growth))
    # The order of growth, lim log g/log m, by l'Hôpital. Finitely many channels do not change it.
    alpha = sp.limit(sp.simplify(_M * sp.diff(formula, _M) / formula), _M, sp.oo)
    polynomial = bool(alpha > 0)
    outgrows_log = bool(alpha > 0 or sp.limit(formula / sp.log(_M), _M, sp.oo) > 0)
    order = f"a = {formula} at m = c·k"
    conditions = [
        Condition(
            "sup j^α/ā_j is finite for some α > 0",
            polynomial,
            f"{order} grows with order {alpha}"
            if polynomial
            else f"{order} grows slower than any power",
        ),
        Condition(
            "a grows like |j|^α" if piecewise else "a grows at least like log(|j| + 1)",
            grows := polynomial if piecewise else outgrows_log,
            f"{order} {'does' if grows else 'does not'}",
        ),
    ]
    if kind == "mixed":
        a_dagger = formula.subs(_M, 1)
        conditions.append(_gap_condition(a_dagger, formula.subs(_M, 2)))
    else:
        converges = bool(alpha > 1)  # no family here is a borderline case such as m·log² m
        a_dagger = 1 / _reciprocal_sum(formula, channels) if converges else sp.Integer(0)
        reason = f"its terms fall with order {alpha}, {'over' if converges else 'not over'} 1"
        conditions.append(Condition("Σ 1/ā converges", converges, reason))

    def reach(truncation: float) -> tuple[int, int] | None:
        smoothness = sp.lambdify(_M, formula, "mpmath")
        high = 1
        while smoothness(high) < truncation:
            if (high := 2 * high) > 2**40:
                return None
        low = bisect_left(range(1, high), truncation, key=smoothness)
        return sum(low // c for c in range(1, channels + 1)), low // 2

    return Prediction(a_dagger, alpha, conditions, piecewise, reach)


def network_sizes(prediction: Prediction, n: int) -> dict[str, float | None]:
    """The sizes that attain the rate at n sequences, up to constants and powers of log n."""
    check_integer("n", n, 2, 10**18)
    values = {_A_DAGGER: prediction.a_dagger, _LOG_N: sp.log(n, 2)}
    truncation = balance()[0].subs(values)
    active, farthest = prediction.reach(float(truncation)) or (None, None)
    terms = float(2 ** (truncation / prediction.a_dagger))
    return {
        "n": n,
        "truncation": float(truncation),
        "width": terms,
        "nonzeros": terms,
        "active_coordinates": active,
        "radius": farthest,
    }


def sequences_needed(a_dagger: float, risk: float, noise: float, outputs: int) -> int:
    """The least n whose floor is at most `risk`. No estimator can do with fewer."""
    check_real("risk", risk, 0, strict=True)
    low, high = 0, 1
    while risk_floor(a_dagger, high * outputs, noise) > risk:
        if (high := 16 * high) > 10**18:
            raise InputError(f"risk {risk:g} needs over 10^18 sequences; ask for a larger risk")
    while high - low > max(1, math.floor(1e-9 * high)):
        middle = (low + high) // 2
        enough = risk_floor(a_dagger, middle * outputs, noise) <= risk
        low, high = (low, middle) if enough else (middle, high)
    return high
