"""A user's own target, input law or data set."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from support import design_matrix

import smoothrate as sr
from smoothrate.spaces.random_targets import SpaceProblem
from smoothrate.spaces.smoothness import term_variances

SPACE = sr.Mixed.from_offsets([1, 2.5, 4])


HERE = {"workers": 1, "device": "cpu", "progress": False}


SMALL = HERE | {"sizes": [32, 64, 128]}


LINE = sr.from_sklearn(LinearRegression())


def straight(task):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3, 1))


def sloped(x):
    return 3 * x[:, 1:-1, 0]


@pytest.mark.slow
def test_from_torch_chooses_on_the_sample_and_warns_when_cut_short():
    estimators = {
        "chosen": sr.from_torch(straight, optimizer="sgd", lr=[1e-6, 0.1, 1e6], steps=150),
        "short": sr.from_torch(straight, lr=1e-3, weight_decay=0, steps=30),
    }
    options = HERE | {"sizes": [256, 512, 1024], "repeats": 1, "noise": 0.3}
    result = sr.measure_rate(sr.Problem(sloped), estimators, **options)
    assert set(result.to_frame().query("estimator == 'chosen'").lr) == {0.1}
    assert result["chosen"].points[-1]["risk"] < 0.003
    assert (result["chosen"].cut_short, result["short"].cut_short) == (0, 3)
    assert "short: 3 fit(s) were cut short" in repr(result)
    assert result.fitted("short").history[-1]["step"] == 30


def normal(n, length, rng):
    return rng.standard_normal((n, length, 1))


@pytest.mark.slow
def test_a_users_problem_has_a_verdict_only_with_a_theory(tmp_path):
    options = HERE | {"sizes": [64, 512, 4096], "repeats": 60, "tolerance": 0.2}
    curve = sr.measure_rate(sr.Problem(sloped, normal, exponent=1), {"line": LINE}, **options)[
        "line"
    ]
    assert curve.verdict == "consistent"
    assert curve.points[-1]["risk"] == pytest.approx(4 / 4096, rel=0.3)  # σ²·parameters/n
    options = SMALL | {"repeats": 2, "out": tmp_path}
    sr.measure_rate(sr.Problem(sloped, normal), {"line": LINE}, **options)
    curve = sr.load_result(tmp_path)["line"]
    assert (curve.verdict, curve.points[0]["floor"], curve.points[0]["fits"]) == (None, None, 2)
    for other in (sr.Problem(sloped), SPACE):
        with pytest.raises(sr.InputError, match="another"):
            sr.measure_rate(other, {"line": LINE}, **options)


@pytest.mark.parametrize(
    ("problem", "names", "words"),
    [
        (sr.Problem(lambda x: x[:, 1:-1, 0] * np.nan), ["knn"], "NaN"),
        (sr.Problem(lambda x: x[:, :, 0]), ["knn"], r"return \(9, 1\)"),
        (sr.Problem(sloped, normal, channels=2), ["knn"], "inputs"),
        (sr.Problem(sloped), ["ridge"], "basis"),
        (sr.Problem(sloped), ["transformer"], "a_dagger"),
        (sr.Problem.from_data(np.eye(100), np.ones(100)), ["knn"], "80 rows"),
    ],
)
def test_a_faulty_problem_is_refused_before_any_fit(problem, names, words, tmp_path):
    with pytest.raises(sr.InputError, match=words):
        sr.measure_rate(problem, names, out=tmp_path, **SMALL)
    assert not list(tmp_path.iterdir())


def test_a_data_set_is_subsampled_apart_from_its_test_rows():
    x, y = load_diabetes(return_X_y=True)
    problem = sr.Problem.from_data(x, y)
    result = sr.measure_rate(
        problem, {"line": LINE}, sizes=[22, 44, 88, 176, 352], repeats=8, **HERE
    )
    held_out = {row.tobytes() for row in problem.sampler.test_sample(1, 1, 0)[0]}
    trained = {row.tobytes() for row in result.fitted("line").x}
    assert (len(held_out), len(trained), held_out & trained) == (89, 352, set())
    curve = result["line"]
    assert 0.8 < curve.irreducible["error"] / curve.points[-1]["risk"] <= 1
    assert curve.irreducible["exponent"] > 2 * curve.exponent
    assert all(words in repr(result) for words in ("includes their noise", "not independent"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("law", "mean", "correlation"), [("beta", 2 / 7, 0), ("markov", 0.5, 0.68)]
)
def test_other_input_laws(law, mean, correlation):
    options = HERE | {"sizes": [256, 1024, 4096], "repeats": 20, "inputs": law}
    result = sr.measure_rate(SPACE, ["ridge"], **options)
    x = result.fitted("ridge").x[..., 0]
    assert x.mean(axis=0) == pytest.approx([mean] * 3, abs=0.02)
    assert np.corrcoef(x.T)[[0, 1], [1, 2]] == pytest.approx([correlation] * 2, abs=0.05)
    last = result["ridge"].points[-1]
    assert last["risk"] == pytest.approx(sr.risk_floor(1, 4096, 1), rel=0.3)
    assert (last["floor"] is None) == (law == "markov")


def test_the_variance_shares_are_those_of_the_terms():
    problem = SpaceProblem(sr.Anisotropic.from_offsets([2, 3, 3.5], channels=2), 7)
    frequencies = problem.target(0, 0).frequencies
    x = np.random.default_rng(0).random((1, 3, 2))
    moved = [np.where(np.arange(3)[:, None] == token, 0.123, x) for token in range(3)]
    reads = np.array(
        [design_matrix(frequencies, m) != design_matrix(frequencies, x) for m in moved]
    )
    tokens, energy = reads[:, 0].sum(axis=0), term_variances(problem.a_dagger, len(frequencies))
    kinds = (tokens == 1) & reads[1, 0], (tokens == 1) & ~reads[1, 0], tokens > 1
    expected = [energy[kind].sum() / energy[1:].sum() for kind in kinds]
    assert list(problem.variance_shares().values()) == pytest.approx(expected)
