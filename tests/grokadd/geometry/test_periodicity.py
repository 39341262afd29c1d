"""The helix verdict, on impostors as well as on circles, and against plain formulas."""

import json
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter1d

import grokadd as ga
from grokadd.geometry.fit import detrended_spectrum
from grokadd.geometry.periodicity import measure_periodicity, probe_accuracy, whiten
from grokadd.geometry.spectra import find_waves

A = np.arange(100)
PUBLISHED = [2, 5, 10, 100]  # Kantamneni and Tegmark's periods
WITHOUT_PERIOD = ["noise", "line", "random walk", "smooth curve", "low-rank noise"]
WITHOUT_CIRCLE = ["table", "ramp", "scrambled", "flat ellipse"]
FAINT = ["faint table", "faint ramp"]


def circle(count, period):
    angles = 2 * np.pi * np.arange(count) / period
    return np.column_stack([np.sin(angles), np.cos(angles)])


def detrended(matrix):
    powers = np.vander(np.linspace(-1, 1, len(matrix)), 5)
    return matrix - powers @ np.linalg.lstsq(powers, matrix)[0]


def embedded(features, rng, width):
    return features @ np.linalg.qr(rng.normal(size=(width, features.shape[1])))[0].T


def verdicts(matrix, periods):
    return [test["verdict"] for test in ga.fit_helix(matrix, periods).periodicity]


def judged(matrix, period):
    """Without the regression, whose shuffles are slow."""
    rows = matrix - matrix.mean(axis=0)
    return measure_periodicity(rows, [period], find_waves(rows))[0]


def draw(kind, rng, count, width, period):
    a, noise = np.arange(count), rng.normal(size=(count, width))
    line = np.outer(a / count, rng.normal(size=width))
    ramp = np.outer(a % period / period, rng.normal(size=width))
    table = rng.normal(size=(count, width))[np.rint(a % period).astype(int)]
    match kind:
        case "noise":
            return noise
        case "line":
            return line + 0.03 * noise
        case "random walk":
            return noise.cumsum(axis=0)
        case "smooth curve":
            return gaussian_filter1d(noise, count / 20, axis=0)
        case "low-rank noise":
            return noise[:, :3] @ rng.normal(size=(3, width))
        case "table":
            return table + line + 0.3 * noise
        case "faint table":
            return 0.4 * table + noise
        case "digit tables":  # what a tokenizer of single digits gives
            places = [rng.normal(size=(10, width))[a // 10**place % 10] for place in range(3)]
            return sum(place * 2 ** rng.uniform(-1, 1) for place in places) + 0.1 * noise
        case "ramp":
            return ramp + 0.1 * noise
        case "faint ramp":
            return ramp + noise
        case "scrambled":
            classes = np.rint(a % period).astype(int)
            places = rng.permutation(circle(classes.max() + 1, classes.max() + 1))
            return embedded(places[classes], rng, width) + 0.05 * noise
        case "flat ellipse":
            return embedded(circle(count, period) * [1, 0.25], rng, width) + 0.1 * noise
        case "published helix":  # each part has a size of its own, from 1/3 to 3
            parts = [a[:, None] / count, circle(count, 2)[:, 1:]]
            parts += [circle(count, each) for each in PUBLISHED[1:]]
            sized = np.hstack([part * 3 ** rng.uniform(-1, 1) for part in parts])
            return embedded(sized, rng, width) + 0.1 * noise
    # A circle of the size at which r2 is 0.15: the noise alone gives 3 / (count - 1).
    radius = np.sqrt(width * (0.15 - 3 / (count - 1)) / 0.85)
    return noise + radius * embedded(circle(count, period), rng, width)


@pytest.mark.slow
def test_error_rates_by_simulation():
    rng = np.random.default_rng(0)
    shapes = [(100, 64, 10), (100, 8, 10), (60, 32, 5), (150, 16, 7), (100, 32, 20), (90, 24, 6.47)]

    def fractions(kinds):
        cases = [(kind, shape) for kind in kinds for shape in shapes for _ in range(6)]
        found = (judged(draw(kind, rng, *shape), shape[2])["verdict"] for kind, shape in cases)
        return Counter({verdict: n / len(cases) for verdict, n in Counter(found).items()})

    assert fractions(WITHOUT_PERIOD)["none"] >= 0.97
    assert fractions(WITHOUT_CIRCLE)["periodic"] >= 0.95
    assert fractions(FAINT)["circle"] <= 0.03
    assert fractions(["faint circle"])["circle"] >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("count", [40, 47, 100, 200, 400])
@pytest.mark.parametrize("width", [8, 64])
def test_the_published_helix_is_accepted_whichever_periods_are_asked_for(count, width):
    matrix = draw("published helix", np.random.default_rng([count, width]), count, width, 10)
    fit, longest = ga.fit_helix(matrix, PUBLISHED), "circle" if count >= 400 else "not testable"
    found = [test["verdict"] for test in fit.periodicity]
    assert found == ["periodic", "circle", "circle", longest]
    assert [judged(matrix, t)["verdict"] for t in (5, 10, 7)] == ["circle", "circle", "none"]
    assert {peak["period"] for peak in fit.peaks} == {t for t in PUBLISHED if count >= 4 * t}


@pytest.mark.parametrize(
    ("count", "period", "other"),
    [(20, 5, 10), (27, 5, 10), (40, 5, 10), (43, 10, 7), (60, 6, 2), (100, 10, 8.5)],
)
def test_a_larger_circle_beside_it_hides_no_circle(count, period, other):
    circles = np.hstack([circle(count, period), 3 * circle(count, other)])
    noise = np.random.default_rng(7).normal(0, 0.02, circles.shape)
    assert verdicts(circles + noise, [period]) == ["circle"]


def test_asking_for_a_harmonic_accepts_its_circle_but_never_a_table():
    assert verdicts(np.hstack([circle(100, 10), circle(100, 10 / 3)]), [10, 10 / 3])[0] == "circle"
    assert set(verdicts(np.eye(10)[A % 10], [10 / k for k in range(1, 6)])) == {"periodic"}


@pytest.mark.parametrize(("count", "listed"), [(100, []), (200, []), (300, []), (430, [100])])
def test_a_slow_circle_is_listed_truly_or_not_at_all(count, listed):
    matrix = np.column_stack([np.arange(count) / count, circle(count, 100)])
    matrix += np.random.default_rng(8).normal(0, 0.01, matrix.shape)
    assert [peak["period"] for peak in ga.fit_helix(matrix).peaks] == listed
    assert (detrended_spectrum(matrix)[1].max() > 0.001) == bool(listed)


@pytest.mark.parametrize("kind", WITHOUT_PERIOD)
def test_no_period_is_listed_where_there_is_none(kind):
    assert ga.fit_helix(draw(kind, np.random.default_rng(9), 100, 32, 10)).peaks == []


@pytest.mark.parametrize(
    ("matrix", "verdict"),
    [
        (A[:, None], "none"),
        (np.outer(A, [0.1, 0.7, -0.3]).astype(np.float32), "none"),  # its rounding errors repeat
        (np.log1p(A)[:, None], "none"),
        (np.eye(100), "none"),
        (circle(100, 7), "none"),
        (np.eye(10)[A % 10], "periodic"),
        (
            circle(10, 10)[[0, 3, 6, 9, 2, 5, 8, 1, 4, 7]][A % 10] + 0.3 * circle(100, 10),
            "periodic",
        ),
        (A[:, None] % 10, "periodic"),
        (circle(100, 10)[:, :1], "periodic"),
        (circle(100, 10), "circle"),
        (np.column_stack([A, circle(100, 10)]) * 1e-30, "circle"),
    ],
)
def test_shapes_without_noise(matrix, verdict):
    assert ga.fit_helix(matrix).periodicity[0]["verdict"] == verdict


def test_periods_that_cannot_be_tested_say_so():
    matrix = np.column_stack([circle(100, period) for period in (2, 3, 100)])
    two, three, long = ga.fit_helix(matrix, [2, 3, 100]).periodicity
    for short in (two, three):
        assert (short["verdict"], short["order_p"]) == ("periodic", None)
        assert "too few to test their order" in short["reason"]
    assert (long["verdict"], long["peak"]) == ("not testable", None)
    assert "too long to tell from the trend" in long["reason"]


def test_the_measures_against_plain_formulas():
    matrix = draw("faint circle", np.random.default_rng(1), 100, 200, 10) + A[:, None] ** 2 / 500
    (found,), residual = ga.fit_helix(matrix).periodicity, detrended(matrix)
    power = (np.abs(np.fft.fft(residual, axis=0)) ** 2).sum(axis=1)
    neighbours = power[[6, 7, 8, 9, 11, 12, 13, 14]].mean()
    assert found["peak"] == pytest.approx(power[10] / neighbours, rel=0.03)
    means = residual.reshape(10, 10, -1).mean(axis=0)
    harmonics = (np.abs(np.fft.fft(means, axis=0)) ** 2).sum(axis=1)
    assert found["first_harmonic"] == pytest.approx(2 * harmonics[1] / harmonics[1:].sum(), 0.02)
    long, short = np.linalg.svd(circle(100, 10).T @ residual, compute_uv=False)
    assert found["roundness"] == pytest.approx(short / long, rel=0.02)
    assert found["order_p"] <= 0.003


def test_the_noise_is_subtracted_from_an_ellipse_and_a_ramp():
    rng = np.random.default_rng(2)
    noise, plane = rng.normal(size=(100, 2000)), rng.normal(size=(2, 2000))
    (ellipse,) = ga.fit_helix(noise + circle(100, 10) * [0.4, 0.12] @ plane).periodicity
    assert ellipse["roundness"] > 0.4
    assert ellipse["net_roundness"] == pytest.approx(0.3, abs=0.05)
    assert ellipse["net_first_harmonic"] == pytest.approx(1, abs=0.05)
    (ramp,) = ga.fit_helix(noise + np.outer(A % 10 / 10, plane[0])).periodicity
    # A ramp's harmonic k has the power 1 / sin²(πk/10), and those at 2 and 5 are set aside.
    assert ramp["net_first_harmonic"] == pytest.approx(0.799, abs=0.05)


@pytest.mark.slow
def test_p_values_of_noise_are_uniform():
    rng = np.random.default_rng(3)
    tests = [judged(draw("low-rank noise", rng, 100, 16, 10), 10) for _ in range(150)]
    for name in ("peak_p", "order_p"):
        quantiles = np.quantile([test[name] for test in tests], [0.1, 0.5, 0.9])
        assert quantiles == pytest.approx([0.1, 0.5, 0.9], abs=0.1)


@pytest.mark.parametrize("penalty", [1e-3, 50])
def test_the_probe_is_discriminant_analysis_refitted_for_each_decade(penalty):
    rows, digits, correct = draw("faint table", np.random.default_rng(4), 100, 30, 10), A % 10, 0
    for decade in range(10):
        held = decade == A // 10
        means = np.array([rows[~held & (digits == digit)].mean(axis=0) for digit in range(10)])
        within = (rows - means[digits])[~held]
        weights = np.linalg.solve(within.T @ within + penalty * np.eye(30), means.T)
        scores = rows[held] @ weights - np.diag(means @ weights) / 2
        correct += (scores.argmax(axis=1) == digits[held]).sum()
    assert 20 < correct < 80
    assert probe_accuracy(whiten(rows, penalty), digits) == correct / 100


def test_the_probe_reads_a_table_and_a_helix_but_not_noise():
    rng = np.random.default_rng(5)
    table, noise = (draw(kind, rng, 100, 300, 10) for kind in ("table", "noise"))
    helix = np.column_stack([A, circle(100, 10)])
    probes = [ga.fit_helix(matrix).periodicity[0]["probe"] for matrix in (table, helix, noise)]
    assert min(probes[:2]) > 0.95
    assert probes[2] < 0.2


def test_the_spectrum_finds_a_period_between_bins_under_a_trend():
    matrix = np.column_stack([circle(100, 6.47), 0.5 * circle(100, 10), (A / 40) ** 2])
    total = matrix.var(axis=0).sum()
    first, second = ga.fit_helix(matrix).peaks  # side lobes are not peaks
    assert (first["period"], second["period"]) == (pytest.approx(6.47, abs=0.001), 10)
    assert (first["variance"], second["variance"]) == pytest.approx((1 / total, 0.25 / total), 0.03)
    frequencies, variances = detrended_spectrum(matrix)
    transform = np.exp(-2j * np.pi * np.outer(frequencies, A)) @ detrended(matrix)
    expected = 2 * (np.abs(transform) ** 2).sum(axis=1) / (100**2 * total)
    assert variances == pytest.approx(expected, abs=1e-6)


def test_the_shuffle_p_value_against_a_plain_loop():
    matrix, rng = np.random.default_rng(6).normal(size=(30, 40)), np.random.default_rng(0)
    basis = np.column_stack([np.arange(30), circle(30, 10)])
    span, rows = np.linalg.qr(basis - basis.mean(axis=0))[0], matrix - matrix.mean(axis=0)
    shuffled = np.array([((rng.permutation(span).T @ rows) ** 2).sum() for _ in range(999)])
    as_high = (shuffled >= ((span.T @ rows) ** 2).sum()).sum()
    assert ga.fit_helix(matrix).p_value == (1 + as_high) / 1000


@pytest.mark.slow
@given(
    count=st.integers(5, 60),
    width=st.integers(1, 70),
    period=st.integers(2, 12) | st.floats(2, 16) | st.just(1e308),
    kind=st.sampled_from(["noise", "line", "one row", "alternating"]),
)
def test_any_matrix_gets_a_verdict_in_strict_json(count, width, period, kind):
    a = np.arange(count)
    columns = {"line": a, "one row": a == 3, "alternating": a % 2}
    matrix = np.random.default_rng(0).normal(size=(count, width))
    fit = ga.fit_helix(np.outer(columns[kind], matrix[0]) if kind in columns else matrix, [period])
    (test,) = json.loads(json.dumps(asdict(fit), allow_nan=False))["periodicity"]
    assert (test["verdict"] == "not testable") == (count < max(16, 4 * period))
    assert kind != "line" or test["verdict"] in ("none", "not testable")


def test_a_search_by_layer_tells_helices_from_impostors():
    rng = np.random.default_rng(10)
    kinds = ["published helix", "table", "ramp", "flat ellipse", *WITHOUT_PERIOD]
    found = ga.find_periods([*(draw(kind, rng, 100, 24, 10) for kind in kinds), np.ones((100, 2))])
    by_layer = [{} for _ in range(found.layers)]
    for code in found.codes:
        by_layer[code["layer"]][code["period"]] = code["verdict"]
    harmonics = dict.fromkeys([10, 5, 10 / 3, 2.5, 2], "periodic")
    helix = {10: "circle", 5: "circle", 2: "periodic"}
    assert by_layer == [helix, harmonics, harmonics, {10: "periodic"}, *[{}] * 6]
    assert list(found.by_period()) == ["10", "5", "3.333", "2.5", "2"]
    circles, others = found.plot().collections
    assert circles.get_offsets().tolist() == [[0, 0], [0, 1]]
    assert len(others.get_offsets()) + 2 == len(found.to_frame()) == 14
    assert repr(found).count("% circle") == 2


def test_a_search_lists_more_than_five_circles_and_seldom_a_faint_tables_harmonic():
    rng, periods = np.random.default_rng(11), [113 / k for k in (9, 14, 20, 25, 31, 43, 50)]
    matrix = embedded(np.hstack([circle(113, period) for period in periods]), rng, 32)
    fit = ga.fit_helix(matrix + 0.05 * rng.normal(size=matrix.shape), "auto")
    assert sorted(fit.periods, reverse=True) == pytest.approx(periods, rel=0.01)
    assert {test["verdict"] for test in fit.periodicity} == {"circle"}
    tables = ga.find_periods([draw("faint table", rng, 100, 64, 20) for _ in range(10)])
    found = Counter(code["verdict"] for code in tables.codes)
    assert found["periodic"] > 30
    assert found["circle"] <= 0.03 * found.total()


@pytest.mark.slow
def test_a_table_of_the_tens_digit_is_no_circle_at_any_of_its_harmonics():
    rng = np.random.default_rng(12)
    found = ga.find_periods(
        [draw(k, rng, 400, 24, 10) for k in ("digit tables", "published helix")]
    )
    tables, helix = (
        {code["period"]: code["verdict"] for code in found.codes if code["layer"] == layer}
        for layer in (0, 1)
    )
    assert {50, 25, 20, 10} <= set(tables)
    assert set(tables.values()) == {"periodic"}
    assert helix == {100: "circle", 10: "circle", 5: "circle", 2: "periodic"}


@pytest.mark.parametrize(
    ("streams", "words"),
    [
        (circle(100, 10), r"or \[matrix\]"),
        ([], "no list of matrices"),
        (3, "no list of matrices"),
        ([circle(100, 10), circle(99, 10)], "equally many rows"),
        ([circle(10, 5)], "too few"),
        ([np.full((20, 2), np.nan)], "NaN"),
    ],
)
def test_what_cannot_be_searched_is_named(streams, words):
    with pytest.raises(ga.InputError, match=words):
        ga.find_periods(streams)
