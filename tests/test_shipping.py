"""Which fits `benchmarks.suite` ships, and the gain that `benchmarks.trainer` reports."""

from dataclasses import replace

import pytest

import smoothrate as sr
from benchmarks.suite import ship
from benchmarks.trainer import gain
from smoothrate.sweeps.spec import resolve
from smoothrate.sweeps.suite import PROBLEMS, form

SHIPPED = "problem,estimator,n,repeat,risk\nadditive,knn,512,0,9\nlong,knn,512,0,9\n"


def card_of(risks, **settings):
    """Of one problem. Each estimator has the same risk in every fit; None is a failure."""
    spec = replace(resolve(PROBLEMS["additive"] | form(True) | settings), estimators=tuple(risks))
    records = {}
    for key in spec.fit_keys():
        outcome = {"status": "ok", "risk": risks[key.estimator], "details": {}}
        if outcome["risk"] is None:
            outcome = {"status": "crashed", "reason": "no memory"}
        records[key] = key._asdict() | outcome | {"fingerprint": f"built-in {key.estimator}"}
    return sr.Scorecard({"additive": sr.Result(spec, records)})


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(sr, "load_result", lambda card: card)
    (path := tmp_path / "fits.csv").write_text(SHIPPED)
    return path


def test_new_fits_replace_their_own_rows_alone(shipped):
    ship([card_of({"knn": 0.5})], shipped)
    _, *additive, other = shipped.read_text().splitlines()
    assert [row.split(",")[-1] for row in additive] == ["0.5"] * 12
    assert other == "long,knn,512,0,9"


@pytest.mark.parametrize("settings", [{"seed": 1}, {"options": {"knn": {"max_neighbours": 3}}}])
def test_other_draws_and_options_are_not_shipped(shipped, settings):
    ship([card_of({"knn": 0.5}, **settings)], shipped)
    assert shipped.read_text() == SHIPPED


def test_a_failed_fit_ships_nothing(shipped):
    with pytest.raises(SystemExit, match="ridge failed on additive"):
        ship([card_of({"knn": 0.5, "ridge": None})], shipped)
    assert shipped.read_text() == SHIPPED


def test_the_gain_is_the_ratio_of_risks_and_needs_every_fit():
    assert gain(card_of({"mlp": 0.2, "mlp-adamw": 0.6}), "mlp")[3:] == [
        "3.00 (3.00 to 3.00)",
        "3.00",
    ]
    with pytest.raises(SystemExit, match="no memory"):
        gain(card_of({"mlp": 0.2, "mlp-adamw": None}), "mlp")
