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
from grokadd.analysis import periodicity
from grokadd.analysis.helix_fit import detrended_spectrum, line_and_circle_shares
from grokadd.analysis.residues import probe_accuracy, whiten

A = np.arange(100)


def circle(count, period):
    angles = 2 * np.pi * np.arange(count) / period
    return np.column_stack([np.sin(angles), np.cos(angles)])


def detrended(matrix):
    powers = np.vander(np.linspace(-1, 1, len(matrix)), 5)
    return matrix - powers @ np.linalg.lstsq(powers, matrix)[0]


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
        case "ramp":
            return ramp + 0.1 * noise
        case "faint ramp":
            return ramp + noise
    # A circle of the size at which r2 is 0.15: the noise alone gives 3 / (count - 1).
    plane = np.linalg.qr(rng.normal(size=(width, 2)))[0].T
    return noise + circle(count, period) @ plane * np.sqrt(width * (0.15 - 3 / (count - 1)) / 0.85)


@pytest.mark.parametrize(
    ("count", "width", "period", "draws"),
    [
        (100, 64, 10, 45),
        (100, 8, 10, 30),
        (60, 32, 5, 30),
        (150, 16, 7, 30),
        (100, 32, 20, 30),
        (100, 24, 6.47, 30),
    ],
)
def test_error_rates_by_simulation(count, width, period, draws, monkeypatch):
    monkeypatch.setattr(periodicity, "probe_accuracy", lambda *_: 0.0)  # it decides nothing
    rng = np.random.default_rng(0)

    def verdicts(kind):
        matrices = (draw(kind, rng, count, width, period) for _ in range(draws))
        found = (periodicity.measure_periodicity(m - m.mean(axis=0), [period]) for m in matrices)
        return Counter(test["verdict"] for (test,) in found)

    for kind in ("noise", "line", "random walk", "smooth curve", "low-rank noise"):
        assert verdicts(kind)["none"] >= 0.93 * draws, kind
    for kind in ("table", "ramp"):
        found = verdicts(kind)
        assert found["circle"] <= 0.07 * draws, kind
        assert found["periodic"] >= 0.93 * draws, kind
    for kind in ("faint table", "faint ramp"):
        assert verdicts(kind)["circle"] <= 0.07 * draws, kind
    assert verdicts("circle")["circle"] >= 0.95 * draws
    r2 = [sum(line_and_circle_shares(draw("circle", rng, count, width, 10))) for _ in range(10)]
    assert np.mean(r2) == pytest.approx(0.15, abs=0.02)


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
    assert (long["verdict"], long["peak"]) == ("none", None)
    assert "too long to tell from the trend" in long["reason"]


def test_the_measures_against_plain_formulas():
    matrix = draw("circle", np.random.default_rng(1), 100, 200, 10) + A[:, None] ** 2 / 500
    (found,), residual = ga.fit_helix(matrix).periodicity, detrended(matrix)
    power = (np.abs(np.fft.fft(residual, axis=0)) ** 2).sum(axis=1)
    neighbours = power[[6, 7, 8, 9, 11, 12, 13, 14]].mean()
    assert found["peak"] == pytest.approx(power[10] / neighbours, rel=0.03)
    means = residual.reshape(10, 10, -1).mean(axis=0)
    harmonics = (np.abs(np.fft.fft(means, axis=0)) ** 2).sum(axis=1)
    assert found["first_harmonic"] == pytest.approx(2 * harmonics[1] / harmonics[1:].sum())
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
    assert ramp["net_first_harmonic"] == pytest.approx(0.635, abs=0.05)


def test_p_values_of_noise_are_uniform(monkeypatch):
    monkeypatch.setattr(periodicity, "probe_accuracy", lambda *_: 0.0)
    rng = np.random.default_rng(3)
    matrices = (draw("low-rank noise", rng, 100, 16, 10) for _ in range(150))
    tests = [periodicity.measure_periodicity(m - m.mean(axis=0), [10])[0] for m in matrices]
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
    first, second, *rest = ga.fit_helix(matrix).peaks
    assert (first["period"], second["period"]) == pytest.approx((6.47, 10), abs=0.04)
    assert (first["variance"], second["variance"]) == pytest.approx((1 / total, 0.25 / total), 0.03)
    assert all(peak["variance"] < 0.002 for peak in rest)  # side lobes are not peaks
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
    assert test["verdict"] in (("none",) if kind == "line" else ("none", "periodic", "circle"))
