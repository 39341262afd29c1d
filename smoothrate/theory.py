"""`python -m smoothrate.theory`: what the theorem predicts for a space."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_real
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.storage import to_json


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Derive a†, the exponent and the log power of a space, and check the theorem's conditions."""

    space: str = "mixed"
    """mixed or anisotropic."""
    a: tuple[float, ...] = (1.0, 2.5, 4.0)
    """Smoothness of offsets 0, +1, -1, …; with --family, one value: the first (by default 1)."""
    family: str | None = None
    """A formula in m = channel × place: linear, a + g(m-1); power, a·m^g; geometric,
    a(1+g)^(m-1); logarithmic, a + g·log m; or constant."""
    growth: float = 1.5
    """The family's g."""
    radius: int | None = None
    """As in rate_experiment."""
    channels: int = 1
    """Numbers in a token."""
    piecewise: bool = False
    """Use the conditions and log power of piecewise targets."""
    n: int = 65536
    """Print the network sizes for this many sequences."""
    risk: float | None = None
    """Print the n at which the floor reaches this risk."""
    noise: float = 1.0
    """σ, for --risk."""
    outputs: int = 1
    """Outputs of each sequence, for --risk."""
    json: bool = False
    """Print JSON."""


def _predict(flags: Flags) -> Any:
    from smoothrate.spaces.smoothness import SPACES
    from smoothrate.spaces.theorem import predict_family, predict_finite

    check_choice("space", flags.space, SPACES)
    if flags.family is None:
        if "growth" in given(flags):
            raise InputError("--growth belongs to a family; add --family")
        space = SPACES[flags.space].from_offsets(
            flags.a, radius=flags.radius, channels=flags.channels
        )
        return predict_finite(space, flags.piecewise)
    first = flags.a if "a" in given(flags) else (1.0,)
    if len(first) != 1 or flags.radius is not None:
        raise InputError("a family is infinite; give one value of --a, and no --radius")
    return predict_family(
        flags.space, flags.family, first[0], flags.growth, flags.channels, flags.piecewise
    )


def _facts(flags: Flags) -> dict[str, Any]:
    from smoothrate.spaces.theorem import balance, network_sizes, sequences_needed

    check_real("noise", flags.noise, 1e-6, 1e6)
    check_integer("outputs", flags.outputs, 1, 10**9)
    check_integer("n", flags.n, 2, 10**18)
    prediction = _predict(flags)
    a_dagger, alpha = float(prediction.a_dagger), float(prediction.alpha)
    facts = {
        "a_dagger": a_dagger,
        "exponent": float(prediction.exponent),
        "exact": {"a_dagger": str(prediction.a_dagger), "exponent": str(prediction.exponent)},
        "formula": str(balance()[1]),
        "alpha": alpha if math.isfinite(alpha) else None,
        "log_power": prediction.log_power,
        "admissible": all(condition.holds for condition in prediction.conditions),
        "conditions": [asdict(condition) for condition in prediction.conditions],
        "network": network_sizes(prediction, flags.n) if a_dagger else None,
    }
    if flags.risk is not None:
        check_real("a† (for --risk)", a_dagger, 0.05, 50)
        facts["n_needed"] = sequences_needed(a_dagger, flags.risk, flags.noise, flags.outputs)
    return facts


def _text(facts: dict[str, Any], flags: Flags) -> str:
    power = "none" if facts["log_power"] is None else f"{facts['log_power']:.4g}"
    lines = [
        f"a_dagger    {facts['a_dagger']:.6g}  ({facts['exact']['a_dagger']})",
        f"exponent    {facts['exponent']:.6g}  ({facts['formula']}, where bias meets variance)",
        "alpha       " + ("any" if facts["alpha"] is None else f"{facts['alpha']:.4g}"),
        f"log_power   {power}",
        f"admissible  {'yes' if facts['admissible'] else 'no, so this rate is not promised'}",
    ]
    for condition in facts["conditions"]:
        verdict = "holds" if condition["holds"] else "FAILS"
        lines.append(f"  {verdict}: {condition['name']} ({condition['reason']})")
    if sizes := facts["network"]:
        active, radius = sizes["active_coordinates"], sizes["radius"]
        lines += [
            f"network for n = {flags.n:,}, up to constants and logs:",
            f"  truncation T = {sizes['truncation']:.3g}; "
            f"width W and non-zeros S about {sizes['width']:.3g}",
            "  unboundedly many coordinates have a < T"
            if active is None
            else f"  {active:,} coordinates have a < T, so the window's radius U is {radius:,}",
            "  depth, heads and embedding size grow like powers of log n",
        ]
    if "n_needed" in facts:
        lines.append(f"n_needed    {facts['n_needed']:,}  (the floor reaches {flags.risk:g} there)")
    return "\n".join(lines) + "\n"


def main(flags: Flags) -> None:
    facts = _facts(flags)
    print(to_json(facts) if flags.json else _text(facts, flags), end="")


if __name__ == "__main__":
    run_command("smoothrate.theory", Flags, main)
