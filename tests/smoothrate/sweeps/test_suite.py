"""The suite's problems and score, and trials for a loop of the user's own."""

import math

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import smoothrate as sr
from smoothrate.spaces.targets import draw_target
from smoothrate.spaces.theorem import predict_finite
from smoothrate.sweeps.spec import resolve
from smoothrate.sweeps.suite import PROBLEMS, form, with_shipped

SPACE = sr.Mixed.from_offsets([1, math.inf, 2], interactions=0.3)
SMALL = {"sizes": [16, 32, 64], "repeats": 2}
HERE = {"workers": 1, "progress": False}


class Mean:
    def __init__(self, task):
        if task.outputs > 1:
            raise ValueError("one output only")

    def fit(self, x, y):
        self.mean = y.mean()

    def predict(self, x):
        return np.full(len(x), self.mean)


def spec_of(name):
    return resolve(PROBLEMS[name] | form(quick=False))


def test_each_problem_has_what_its_name_says():
    def places(name, repeat=0):
        return np.argwhere(spec_of(name).draws.target(repeat).frequencies.any(axis=0)).tolist()

    assert [spec_of(name).cautions() for name in PROBLEMS] == [[]] * 7
    assert spec_of("interacting").problem.variance_shares()["interactions"] > 0.59
    assert len(places("diffuse")) == 17
    assert [spec_of(name).space.a.size for name in ("long", "wide")] == [129, 510]
    for name in ("long", "wide"):
        assert len(places(name)) == 3
        assert places(name) != places(name, 1)
    assert places("sequence") == [[0, 0], [0, 1], [0, 2]]  # the offsets −2, −1 and 0


def test_interactions_have_their_share_of_the_variance():
    """By the analysis of variance of values on a grid, which knows nothing of terms."""
    grid = np.arange(32) / 32
    x = np.stack(np.meshgrid(grid, grid, [0.5], indexing="ij"), -1).reshape(-1, 3, 1)
    values = np.array([draw_target(SPACE, 5, seed)(x).reshape(32, 32) for seed in range(300)])
    additive = values.mean(1).var(1).mean() + values.mean(2).var(1).mean()
    assert additive == pytest.approx(0.7, rel=0.12)
    assert values.var((1, 2)).mean() - additive == pytest.approx(0.3, rel=0.12)


def test_a_left_out_coordinate_does_not_count_and_a_missing_share_is_refused():
    assert predict_finite(sr.Anisotropic.from_offsets([2, math.inf, 2])).a_dagger == 1
    with pytest.raises(sr.InputError, match="two tokens"):
        sr.sample_target(SPACE, truncation=2.5)


@pytest.mark.slow
def test_the_posterior_mean_meets_the_floor_with_interactions(tmp_path, no_figures):
    result = sr.measure_rate(SPACE, ["ridge"], sizes=[1000, 2000, 4000], repeats=20, **HERE)
    assert (result.risks("ridge") / result.floors).mean() == pytest.approx(1, abs=0.1)
    (target := sr.sample_target(sr.Piecewise(SPACE), 5)).save(tmp_path / "f.npz")
    assert sr.load_target(tmp_path / "f.npz").risk_floor(99, 1) == target.risk_floor(99, 1)


@pytest.mark.slow
def test_the_score_is_a_geometric_mean_beside_the_shipped_fits(tmp_path, no_figures):
    chosen = ["additive", "interacting"]
    card = sr.run_suite({"a_&": Mean}, problems=chosen, out=tmp_path, **HERE)
    heights = [p["risk"] / p["floor"] for name in chosen for p in card.results[name]["a_&"].points]
    assert card["a_&"].score == pytest.approx(math.prod(heights) ** (1 / 6))
    assert card["a_&"].interval[0] < card["a_&"].score < card["a_&"].interval[1]
    assert card.to_frame().estimator.tolist()[:: len(card) - 1] == ["ridge", "a_&"]
    assert "\na\\_\\& & " in card.to_latex()
    assert len(card.plot(Figure().subplots()).get_legend().texts) == len(card)

    assert "one output only" in repr(
        sr.run_suite({"a_&": Mean}, problems=["sequence"], out=tmp_path, **HERE)
    )
    stored = sr.load_result(tmp_path)["a_&"]
    assert (stored.score, stored.problems) == (None, card["a_&"].problems | {"sequence": None})
    assert list(sr.run_suite({"mean": Mean}, problems=chosen[:1], seed=1, **HERE)) == ["mean"]


@pytest.mark.slow
@pytest.mark.parametrize("problem", PROBLEMS)
def test_shipped_fits_are_of_todays_draws(problem):
    spec = resolve(PROBLEMS[problem] | form(quick=True) | {"estimators": ["knn"]})
    shipped = sr.Result(*with_shipped(problem, spec, {}))
    given = sr.suite_problems()[problem]
    again = sr.measure_rate(given, ["ridge"], sizes=[8, 16, 512], repeats=1, **HERE)
    assert again.risks("ridge")[0, -1] == pytest.approx(shipped.risks("ridge")[0, 0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
def test_a_loop_of_ones_own_gets_a_sweeps_draws_and_loses_nothing(own, tmp_path, no_figures):
    space = sr.Problem(lambda x: x[:, 0] ** 2) if own else SPACE
    for trial in sr.trials(space, out=tmp_path, **SMALL):
        trial.submit("loop", torch.full((len(trial.x_test),), trial.y.mean(), dtype=float))
    result = sr.measure_rate(space, {"factory": Mean}, out=tmp_path, **SMALL, **HERE)
    assert result.risks("loop") == pytest.approx(result.risks("factory"))

    trial = next(sr.trials(space, out=tmp_path, **SMALL))
    assert (trial.done, len(trial.dataset())) == ({"loop", "factory"}, 16)
    zeros = np.zeros(len(trial.x_test))
    for name, values in (("factory", zeros), ("ridge", zeros), ("new", zeros[1:])):
        with pytest.raises(sr.InputError):
            trial.submit(name, values)
    risk = trial.submit("loop", zeros)
    assert [r["risk"] for r in sr.load_result(tmp_path).records_of("loop")] == [risk]
    assert len(list(tmp_path.glob("superseded/loop/1/*.json"))) == 6
    with pytest.raises(sr.InputError):
        sr.trials(sr.Problem(lambda x: x[:, 0]), out=tmp_path, **SMALL)


def test_an_estimator_keeps_its_colour():
    result = sr.measure_rate(SPACE, {"mean": Mean, "ridge": "ridge"}, **SMALL, **HERE)

    def colours(*only):
        return [c[0].get_color() for c in result.plot(Figure().subplots(), only=only).containers]

    assert colours("mean", "ridge") == colours("mean") + colours("ridge")
    assert len(set(colours("mean", "ridge"))) == 2
    assert result.to_latex().isascii()


def test_a_chosen_curve_keeps_the_exponent_that_ridge_steadied():
    settings = SMALL | {"repeats": 4, "costly_repeats": 2}
    estimators = {"ssm": sr.estimator("ssm", steps=1, lr=0.01, weight_decay=0.0), "ridge": "ridge"}
    result = sr.measure_rate(SPACE, estimators, **settings, **HERE)
    (curve,) = result.plot(Figure().subplots(), only=["ssm"]).containers
    assert result["ssm"].paired
    assert curve.get_label().endswith(f"{result['ssm'].exponent:.3f}")
