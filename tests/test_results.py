"""What a user does with a result: compare, look inside, draw; and problems of their own."""

import io
import pickle
import shutil

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from support import FIXTURES, design_matrix, strict_json
from toy_estimators import Mean

import smoothrate as sr
from smoothrate._runkit.presentation import curve_style, new_figure
from smoothrate.estimators.catalogue import BUILT_IN
from smoothrate.functions.floor import term_variances
from smoothrate.functions.space_problem import SpaceProblem
from smoothrate.rates.paired import compare_risks, paired_exponent

SPACE = sr.Mixed.from_offsets([1, 2.5, 4])
HERE = {"workers": 1, "device": "cpu", "progress": False}
SMALL = HERE | {"sizes": [32, 64, 128]}
LINE = sr.from_sklearn(LinearRegression())
SIZES = 4.0 ** np.arange(4, 9)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    brief = sr.estimator("transformer-trained", steps=100)
    estimators = {"transformer-trained": brief, "ridge": "ridge", "mean": Mean}
    options = {"repeats": 6, "costly_repeats": 3, "out": folder}
    return folder, sr.measure_rate(SPACE, estimators, **options, **SMALL)


def test_a_fit_is_made_again_from_its_seeds(stored):
    folder, result = stored
    for source in (result, sr.load_result(folder), pickle.loads(pickle.dumps(result))):
        fit = source.fitted("transformer-trained", n=64, repeat=2)
        assert fit.risk == result.risks("transformer-trained")[2, 1]
    assert isinstance(fit.model, torch.nn.Module)
    assert fit.history[-1]["step"] == fit.estimator.details["steps"]
    with pytest.raises(sr.InputError, match="factory="):
        source.fitted("mean")
    assert source.fitted("mean", factory=Mean).risk == result.risks("mean")[0, -1]


def test_the_frame_the_comparison_and_the_paired_exponent_agree(stored):
    result = stored[1]
    frame = result.to_frame()
    assert frame.groupby("estimator").size().to_dict() == {
        "mean": 18, "ridge": 18, "transformer-trained": 9
    }  # fmt: skip
    means = frame[frame.repeat < 3].pivot_table("risk", "n", "estimator")
    ratios = means["transformer-trained"] / means["ridge"]
    found = result.compare("transformer-trained", "ridge")
    assert found.risk_ratio == pytest.approx(ratios.prod() ** (1 / 3))
    slope = np.polyfit(np.log(ratios.index), np.log(ratios), 1)[0]
    assert found.exponent_difference == pytest.approx(-slope)
    assert result["transformer-trained"].exponent == pytest.approx(result["ridge"].exponent - slope)
    assert result.compare("mean", "ridge").risk_ratio_interval[0] > 1


def test_the_report_says_what_each_is_told_and_shows_the_heads(stored):
    report = (stored[0] / "report.md").read_text()
    assert all(words in report for words in ("| nothing", "| everything", "(offsets.png)"))
    shares = strict_json(stored[0] / "result.json")["target_variance"]
    assert f"{shares['centre']:.1%} is in the centre token" in report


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


def test_the_plot_keeps_theory_above_the_floor_and_embeds_no_type_3_font(stored):
    axes, pdf = stored[1].plot(), io.BytesIO()
    axes.figure.savefig(pdf, format="pdf")
    pyplot.close(axes.figure)
    assert b"/Type3" not in pdf.getvalue()
    lines = {line.get_label().partition(":")[0]: line.get_ydata() for line in axes.lines}
    assert (lines["theory's slope"] > lines["floor"]).all()
    ratios = stored[1].plot(new_figure(4, 4).subplots(), ratio=True).containers[1][0].get_ydata()
    assert list(ratios) == pytest.approx(
        [p["risk"] / p["floor"] for p in stored[1]["ridge"].points]
    )


def test_paired_intervals_cover_and_are_tighter():
    rng, hits, widths = np.random.default_rng(0), np.zeros(3), np.zeros(2)
    for _ in range(150):
        cheap = SIZES**-0.66 * rng.gamma(5, 1 / 5, (40, 5)) * rng.gamma(20, 1 / 20, (40, 1))
        costly = cheap[:8] * 2 * (SIZES / 4096) ** 0.04 * rng.gamma(30, 1 / 30, (8, 5))
        found, steadied = compare_risks(SIZES, costly, cheap), paired_exponent(SIZES, costly, cheap)
        intervals = found.risk_ratio_interval, found.exponent_difference_interval, steadied[1]
        hits += [a < true < b for (a, b), true in zip(intervals, (2, -0.04, 0.62), strict=True)]
        widths += np.ptp(steadied[1]), np.ptp(sr.fit_power_law(SIZES, costly).interval)
    assert (hits > 0.9 * 150).all()
    assert (hits < 150).all()
    assert widths[0] < 0.75 * widths[1]


def straight(task):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3, 1))


def sloped(x):
    return 3 * x[:, 1:-1, 0]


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


@pytest.mark.usefixtures("no_figures")
def test_stored_sweeps_of_the_newer_kinds_open_and_extend(tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / "rate-problems", tmp_path / "stored")
    expected = strict_json(folder / "expected.json")
    for name, exponents in expected.items():
        result = sr.load_result(folder / name)
        assert {key: curve.exponent for key, curve in result.items()} == pytest.approx(exponents)
    options = {"sizes": [16, 32, 64], "repeats": 2, "out": folder / "trained"}
    sr.measure_rate(SPACE, ["transformer-trained"], **options, **HERE)
    assert "reusing 3 of 6" in caplog.text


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


def test_every_built_in_can_share_a_figure_in_a_colour_of_its_own():
    assert len({curve_style(index)["color"] for index in range(len(BUILT_IN))}) == len(BUILT_IN)
