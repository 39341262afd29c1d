import json
import math

import numpy as np
import pytest
from support import call

from smoothrate.spaces.smoothness import risk_floor


@pytest.fixture
def theory(capsys):
    def ask(flags):
        assert call("smoothrate.theory", *flags.split(), "--json") == 0
        return json.loads(capsys.readouterr().out)

    return ask


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "a_dagger"),
    [
        ("--space mixed --a 1 2.5 4", 1),
        ("--space anisotropic --a 1.2 1.5 2", 0.5),
        ("--family linear --a 2", 2),
        ("--space anisotropic --family power --growth 2", 6 / math.pi**2),
        ("--space anisotropic --family power --growth 2 --channels 2", 6 / math.pi**2 / 1.25),
        ("--space anisotropic --family geometric --a 3 --growth 1", 1.5),
    ],
)
def test_a_dagger_and_exponent(theory, flags, a_dagger):
    facts = theory(flags)
    assert facts["a_dagger"] == pytest.approx(a_dagger)
    assert facts["exponent"] == pytest.approx(2 * a_dagger / (2 * a_dagger + 1))
    assert facts["admissible"]


@pytest.mark.parametrize(
    ("flags", "alpha", "power"),
    [
        ("--family linear", 1, 8),
        ("--family linear --piecewise", 1, 11),
        ("--family power --growth 0.5", 0.5, 14),
        ("--family geometric", None, 6),
        ("--a 1 4 9", 2, 7),
    ],
)
def test_alpha_and_log_power(theory, flags, alpha, power):
    facts = theory(flags)
    assert (facts["alpha"], facts["log_power"]) == pytest.approx((alpha, power))


@pytest.mark.parametrize(
    ("flags", "failed"),
    [
        ("--a 1 1 2", ["ā₁ < ā₂"]),
        ("--space anisotropic --family linear", ["Σ 1/ā"]),
        ("--family logarithmic", ["sup"]),
        ("--family logarithmic --piecewise", ["sup", "a grows"]),
        ("--family constant", ["sup", "a grows", "ā₁ < ā₂"]),
    ],
)
def test_failed_conditions_are_named(theory, flags, failed):
    facts = theory(flags)
    names = [condition["name"] for condition in facts["conditions"] if not condition["holds"]]
    assert not facts["admissible"]
    assert all(name.startswith(start) for name, start in zip(names, failed, strict=True))


def test_network_sizes(theory):
    sizes = theory("--family linear --channels 30 --n 32768")["network"]
    rule = 1 + 1.5 * (np.outer(range(1, 31), range(1, 99)) - 1)
    assert (sizes["truncation"], sizes["width"]) == pytest.approx((5, 32))
    assert (sizes["active_coordinates"], sizes["radius"]) == ((rule < 5).sum(), 1)


def test_sample_needed_for_a_risk(theory):
    n = theory("--risk 0.01 --noise 2 --outputs 3")["n_needed"]
    assert risk_floor(1, 3 * n, 2) <= 0.01 < risk_floor(1, 3 * (n - 1), 2)
