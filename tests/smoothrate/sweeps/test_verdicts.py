"""From stored risks to verdicts."""

import csv

import numpy as np
import pytest
from support import ROOT

import smoothrate as sr
from smoothrate.curves.curve import judge
from smoothrate.sweeps.presets import PRESETS
from smoothrate.sweeps.spec import Key, resolve

SIZES = [256, 2048, 16384]


def curves(heights, repeats=12, **settings):
    """Made-up fits, each within a few percent of so many times the floor."""
    values = {"sizes": SIZES, "repeats": repeats, "estimators": list(heights)} | settings
    spec, rng, records = resolve(values), np.random.default_rng(0), {}
    floors = {n: sr.risk_floor(1, n, 1) for n in SIZES}
    for key in spec.fit_keys():
        height = heights[key.estimator][SIZES.index(key.n)] * rng.uniform(0.97, 1.03)
        outcome = {"status": "ok", "risk": height * floors[key.n], "details": {}}
        records[key] = key._asdict() | outcome | {"fingerprint": "own"}
    return sr.Result(spec, records)


def test_a_poor_start_is_catching_up_and_every_verdict_has_its_height():
    heights = {"late": [12, 4, 1.5], "high": [20, 20, 20], "worse": [1, 3, 9], "ridge": [1, 1, 1]}
    result = curves(heights)
    assert [(curve.verdict, round(curve.height)) for curve in result.values()][1:] == [
        ("consistent", 20), ("slower", 9), ("consistent", 1)
    ]  # fmt: skip
    for words in ("catching up, at 1.5 times the floor", "consistent, at 20 times the floor"):
        assert words in repr(result)
    assert "verdict='catching up', height=1.5" in repr(result["late"])
    assert curves(heights, inputs="markov")["late"].verdict == "catching up"  # on ridge
    assert curves({"late": heights["late"]}, inputs="markov")["late"].verdict == "faster"


@pytest.fixture(scope="module")
def published():
    with (ROOT / "benchmarks/results/piecewise.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("part", [p for p in PRESETS["piecewise"].parts if "rivals" not in p])
def test_the_published_piecewise_verdicts_follow_from_the_fits(part, published):
    rows = [row for row in published if row["part"] == part]
    spec, records = resolve(PRESETS["piecewise"].parts[part]), {}
    for row in rows:
        key = Key(row["estimator"], int(row["n"]), int(row["repeat"]))
        outcome = {"status": "ok", "risk": float(row["risk"])}
        records[key] = key._asdict() | outcome | {"fingerprint": f"built-in {key.estimator}"}
    result, page = sr.Result(spec, records), (ROOT / "docs/smoothrate/results.md").read_text()
    line = page.partition("| `{}` | {} |".format(*part.split("-")))[2].partition("\n")[0]
    for name in ("transformer-relu", "transformer"):
        curve = result[name]
        assert "that tokens are ranked" in curve.told
        half = np.ptp(curve.interval) / 2
        assert f"{curve.exponent:.3f} ± {half:.3f} | {curve.verdict} |" in line


def test_the_dimension_preset_draws_and_judges_the_rise_in_risk():
    def part(channels, heights, outputs=1):
        both = {"steady": [1.5] * 3, "lost": heights}
        return curves(both, a=(1.0,), radius=1, channels=channels, outputs=outputs)

    parts = {"few": part(1, [2, 2, 2]), "many": part(9, [96, 24, 6]), "more": part(9, [1] * 3, 2)}
    extras = PRESETS["dimension"].extras(parts)
    found = extras.findings["dimension"]
    assert [(round(each["rise"]), each["matters"]) for each in found.values()] == [
        (1, "no"), (12, "yes")
    ]  # fmt: skip
    drawn = extras.figures["dimension"].axes[0].lines[1]
    assert list(drawn.get_xdata()) == [3, 27]
    assert list(drawn.get_ydata()) == pytest.approx([2, 24], rel=0.02)


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [
        ((0.46, 0.54), "consistent"),
        ((0.3, 0.44), "slower"),
        ((0.56, 0.6), "faster"),
        ((0.44, 0.52), "inconclusive"),
        ((0.2, 0.8), "inconclusive"),
    ],
)
def test_verdicts(interval, verdict):
    assert judge(interval, 0.5, 0.05)[0] == verdict
