"""What a user does with a result: compare, look inside and draw."""

import io
import pickle

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from support import strict_json
from toy_estimators import Mean

import smoothrate as sr
from smoothrate._runkit.presentation import curve_style, new_figure
from smoothrate.estimators.factories import BUILT_IN

SPACE = sr.Mixed.from_offsets([1, 2.5, 4])
HERE = {"workers": 1, "device": "cpu", "progress": False}
SMALL = HERE | {"sizes": [32, 64, 128]}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    brief = sr.estimator("transformer-trained", stages=2)
    estimators = {"transformer-trained": brief, "ridge": "ridge", "mean": Mean}
    options = {"repeats": 6, "costly_repeats": 3, "out": folder}
    return folder, sr.measure_rate(SPACE, estimators, **options, **SMALL)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_report_says_what_each_is_told_and_shows_the_heads(stored):
    report = (stored[0] / "report.md").read_text()
    assert all(words in report for words in ("| nothing", "| everything", "(offsets.png)"))
    shares = strict_json(stored[0] / "result.json")["target_variance"]
    assert f"{shares['centre']:.1%} is in the centre token" in report


@pytest.mark.slow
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


def test_every_built_in_can_share_a_figure_in_a_colour_of_its_own():
    assert len({curve_style(index)["color"] for index in range(len(BUILT_IN))}) == len(BUILT_IN)
