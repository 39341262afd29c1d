import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import call, design_matrix, strict_json

import smoothrate as sr
from smoothrate._runkit.seeds import derive_seed, seeded
from smoothrate._runkit.threads import limit_threads
from smoothrate.estimators.baselines.rivals import MaxPool
from smoothrate.estimators.searched.importance_fit import fit_scores
from smoothrate.estimators.searched.options import SearchOptions
from smoothrate.estimators.task import Task
from smoothrate.experiments.plan import resolve
from smoothrate.functions.floor import risk_floor
from smoothrate.functions.names import IMPORTANCES
from smoothrate.functions.targets import draw_target
from smoothrate.networks.transformer import Transformer
from smoothrate.reports.piecewise import attention_by_rank
from smoothrate.studies.presets import PRESETS

TOKENWISE = ("level", "content")
seeds = st.integers(0, 2**32)


def ranked(radius=2, kind=sr.Mixed, channels=1):
    a = [1, 1.5] if kind is sr.Mixed else [2, 3]
    return kind.from_offsets(a, radius=radius, channels=channels)


@st.composite
def spaces(draw, importances=IMPORTANCES):
    radius, beta = draw(st.integers(1, 9)), draw(st.sampled_from([0, 0.5, 1, 2]))
    importance = draw(st.sampled_from(importances))
    largest = (1 if importance == "level" else 0.6) / sum(
        i**-beta for i in range(1, 2 * radius + 1)
    )
    inner = ranked(
        radius, draw(st.sampled_from([sr.Mixed, sr.Anisotropic])), draw(st.integers(1, 3))
    )
    gap = draw(st.sampled_from([None, largest, largest / 10]))
    return sr.Piecewise(inner, importance, gap=gap, beta=beta, seed=draw(seeds))


def drawn(space, seed, outputs=4):
    f = sr.sample_target(space, 5, seed)
    return f, sr.sample_data(f, 6, outputs, seed=seed)[0]


def importance_windows(space, x):
    mu, window = space.importance_of(x), space.a.shape[1]
    return np.stack([mu[:, i : i + window] for i in range(mu.shape[1] - window + 1)], axis=1)


@given(spaces(), seeds)
def test_the_gap_holds_in_every_window(space, seed):
    _, x = drawn(space, seed, outputs=25)
    falling = -np.sort(-importance_windows(space, x), axis=2)
    required = space.gap * np.arange(1.0, falling.shape[2]) ** -space.beta
    assert (falling[..., :-1] - falling[..., 1:] >= required - 1e-12).all()
    assert 0 <= x.min() <= x.max() <= 1
    assert space.gap_of(x) == pytest.approx(space.gap)


@given(spaces(), seeds)
def test_the_order_is_a_bijection_that_sorts(space, seed):
    _, x = drawn(space, seed)
    places = space.order(x) + space.ranked.radius
    assert (np.sort(places, axis=2) == np.arange(places.shape[2])).all()
    assert (np.diff(np.take_along_axis(importance_windows(space, x), places, 2)) < 0).all()


@given(spaces(TOKENWISE), seeds)
def test_shuffling_a_window_leaves_the_target_unchanged(space, seed):
    f, x = drawn(space, seed, outputs=1)
    shuffled = x[:, np.random.default_rng(seed).permutation(x.shape[1])]
    np.testing.assert_allclose(f(shuffled), f(x), atol=1e-13)


@given(spaces(), seeds)
def test_shift_equivariance_and_the_unit_ball(space, seed):
    f, x = drawn(space, seed)
    np.testing.assert_allclose(f(x[:, 2:]), f(x)[:, 2:], atol=1e-13)
    assert 0.999 < f.norm() <= 1


def test_a_target_is_the_series_of_the_sorted_window():
    f, x = drawn(sr.Piecewise(ranked(channels=2), "neighbours"), 0, outputs=3)
    waves = np.sin(2 * np.pi * x[..., 0])
    mu = x[:, 1:-1, 2] + 0.1 * (waves[:, :-2] + waves[:, 2:])
    np.testing.assert_allclose(f.space.importance_of(x), mu)
    for row, output in product(range(len(x)), range(3)):
        first, second, third, fourth, fifth = output + np.argsort(-mu[row, output : output + 5])
        window = x[row, 1:-1][[fifth, third, first, second, fourth], :2]
        expected = design_matrix(f.frequencies, window[None]) @ f.coefficients
        assert f(x)[row, output] == pytest.approx(expected.item())


@pytest.mark.parametrize("importance", ["content", "smooth"])
def test_the_norm_under_the_input_law_is_that_of_the_sorted_series(importance):
    f = sr.sample_target(sr.Piecewise(ranked(), importance), 4)
    x, gamma = sr.sample_data(f, 40_000)[0], f.blocks.gamma
    blocks = [type(f)(f.space, 4, f.coefficients * (f.block_of == b)) for b in range(len(gamma))]
    norms = [np.sqrt(np.mean(block(x) ** 2)) for block in blocks]
    assert max(2**gamma * norms) == pytest.approx(f.norm(), rel=0.02)


def test_no_fixed_threshold_finds_the_top_token_even_among_513():
    f = sr.sample_target(sr.Piecewise(ranked(256)), 4)
    levels = np.sort(sr.sample_data(f, 200)[0][..., 1], axis=1)
    assert levels.shape[1] == 513
    assert levels[:, -1].min() < levels[:, -2].max()
    assert 0 < levels.min() < levels.max() < 1


@pytest.mark.parametrize(("importance", "largest"), [("level", 0.2957), ("smooth", 0.1774)])
def test_an_impossible_gap_is_refused_with_the_largest_that_works(importance, largest):
    with pytest.raises(ValueError, match=f"largest c that works is {largest}$"):
        sr.Piecewise(ranked(8), importance, gap=0.3)
    sr.Piecewise(ranked(8), importance, gap=largest)
    with pytest.raises(ValueError, match="largest c"):
        sr.Piecewise(ranked(8), importance, gap=largest + 1e-4)


def squared(x):
    return (1 + x[..., -1]) ** 2 / 4


def test_a_users_importance_is_checked_against_the_gap():
    with pytest.raises(ValueError, match="largest c it meets") as refusal:
        sr.sample_target(sr.Piecewise(ranked(), squared), 4)
    gap = 0.99 * float(re.search(r"[\d.]+$", str(refusal.value))[0])
    f, x = drawn(sr.Piecewise(ranked(), squared, gap=gap), 0)
    plain = sr.sample_target(sr.Piecewise(ranked()), 5)
    np.testing.assert_allclose(f(x), plain(x), rtol=0.03)  # the same order; its norm is sampled
    with pytest.raises(ValueError, match="ties"):
        sr.sample_target(sr.Piecewise(ranked(), lambda x: 0 * x[..., 0]), 4)
    with pytest.raises(ValueError, match="reach"):
        sr.sample_target(sr.Piecewise(ranked(), lambda x: x[:, 1:-1, 0]), 4)


GIVEN = sr.sample_target(sr.Anisotropic.from_offsets([2, 2, 3, 3, 4]), 5)


@pytest.mark.parametrize("importance", [None, *IMPORTANCES, GIVEN, squared])
def test_every_kind_of_target_saves_and_exports(importance, tmp_path):
    space = ranked(kind=sr.Anisotropic)
    if importance is not None:
        space = sr.Piecewise(space, importance, gap=0.01, beta=0.5, seed=3).with_importance_at(1)
    f, again = sr.sample_target(space, 5), {"importance": squared} if importance is squared else {}
    f.save(tmp_path / "f.npz")
    f.export(tmp_path / "data.npz", 20, outputs=2, noise=0.5, seed=7)
    with np.load(tmp_path / "data.npz") as data:
        np.testing.assert_array_equal(data["truth"], f(data["x"]))
        for name in ("f.npz", "data.npz"):
            x, y = sr.sample_data(sr.load_target(tmp_path / name, **again), 20, 2, 0.5, 7)
            np.testing.assert_array_equal(x, data["x"])
            np.testing.assert_array_equal(y, data["y"])
    with pytest.raises(ValueError, match="importance="):
        sr.load_target(tmp_path / "f.npz", importance=None if again else squared)


def task_for(space, n, outputs=1, device="cpu", **extras):
    shape = {"radius": space.radius, "channels": space.channels, "outputs": outputs}
    told = {"piecewise": True, "reach": space.reach, "a_dagger": 1.0, "noise": 1.0}
    return Task(n=n, seed=0, device=device, **shape, **told, **extras)


def fitted(name, f, task, **options):
    with seeded(0, task.device), limit_threads(1):
        estimator = sr.estimator(name, **options)(replace(task, basis=f, roughest=1.0))
        estimator.fit(*sr.sample_data(f, task.n, task.outputs, seed=1))
    return estimator


@pytest.mark.parametrize("name", ["transformer", "ridge"])
def test_the_fit_nears_the_floor_wherever_the_importance_is(name, device):
    space, risks = sr.Piecewise(ranked(8, channels=2)).with_importance_at(1), []
    for seed in range(4):  # the floor is a mean over targets
        f = draw_target(space, 7, seed)
        estimator = fitted(name, f, task_for(space, 2048, device=device))
        x, truth = sr.sample_data(f, 1000, noise=0, seed=2)
        risks.append(np.mean((estimator.predict(x) - truth) ** 2))
    assert np.mean(risks) < 3 * risk_floor(1, 2048, 1)


def test_max_pooling_learns_a_piecewise_target(device):
    f = draw_target(sr.Piecewise(ranked()), 7, 1)
    task = task_for(f.space, 2048, device=device)
    pooled = fitted("maxpool", f, task, base_steps=400, width=32)
    x, truth = sr.sample_data(f, 1000, noise=0, seed=2)
    assert np.mean((pooled.predict(x) - truth) ** 2) < 0.35 * truth.var()


def test_descent_learns_an_importance_that_no_channel_holds():
    space, found = sr.Piecewise(ranked(4), "content"), []
    for seed in range(3):
        x, y = sr.sample_data(draw_target(space, 7, seed), 5096, seed=1)
        with limit_threads(1):
            scores = fit_scores(task_for(space, 4096), SearchOptions(), x[:4096], y[:4096])
        top = space.importance_of(x[4096:]).argmax(axis=1)
        found.append(np.mean(scores(x[4096:]).argmax(axis=1) == top))
        assert found[-1] > np.mean(x[4096:, :, 1].argmax(axis=1) == top) + 0.1
    assert np.median(found) > 0.97  # a weak target leaves the importance partly unlearned


def test_soft_attention_does_not_hide_a_wrong_score_on_a_large_sample():
    space, second = sr.Piecewise(sr.Mixed.from_offsets([1, 1.5], radius=8), "content"), []
    for seed in range(4):
        x, y = sr.sample_data(draw_target(space, 7, seed), 2**15, seed=1)
        with limit_threads(1):
            scores = fit_scores(task_for(space, len(x)), SearchOptions(), x, y)
        second.append(np.mean(np.argsort(-scores(x))[:, 1] == space.order(x)[:, 0, 1] + 8))
    assert min(second) > 0.9


@pytest.mark.parametrize(("part", "repeat"), [("neighbours-17", 50), ("content-65", 62)])
def test_a_weak_target_neither_misleads_the_start_nor_lets_the_score_wander(part, repeat):
    plan = resolve(PRESETS["piecewise"].parts[part] | {"seed": 100})
    f = plan.problem.target(100, repeat)
    x, y = sr.sample_data(f, 2**15, seed=derive_seed(100, "sample", 2**15, repeat))
    task = replace(
        task_for(f.space, len(x)), seed=derive_seed(100, "estimator", 2**15, repeat) % 2**32
    )
    with limit_threads(1):
        scores = fit_scores(task, SearchOptions(), x, y)
    assert np.mean(scores(x).argmax(axis=1) == f.space.importance_of(x).argmax(axis=1)) > 0.97


@pytest.mark.parametrize("importance", ["level", "neighbours"])
def test_sorting_equals_the_papers_network_whatever_lies_outside_the_window(importance):
    f = draw_target(sr.Piecewise(ranked(), importance), 7, 0)
    estimator = fitted("transformer", f, task_for(f.space, 700, 3), steps=200)
    model, x = estimator.model, sr.sample_data(f, 50, 3, seed=2)[0]
    assert len(model.blocks) > 2
    extra = sum(block.radius for block in model.blocks) - f.space.radius
    before, after = np.random.default_rng(0).random((2, len(x), extra, 2))
    with torch.no_grad():
        whole = Transformer.forward(model, torch.tensor(np.hstack([before, x, after])))
        torch.testing.assert_close(model(torch.tensor(x)), whole, atol=1e-6, rtol=0)
    np.testing.assert_allclose(estimator.predict(x), whole, atol=0.02)  # rounded units, in ReLUs


def test_max_pooling_takes_each_windows_maximum():
    with seeded(0):
        network, x = MaxPool(task_for(sr.Piecewise(ranked()), 9, 3), 64), torch.rand(4, 7, 2)
    features = network.tokens(x)
    pooled = torch.stack([features[:, i : i + 5].amax(1) for i in range(3)], dim=1)
    torch.testing.assert_close(network(x), network.head(pooled)[..., 0])


@pytest.mark.usefixtures("jobs_in_process", "no_figures")
def test_a_piecewise_sweep_from_python_equals_the_commands(tmp_path):
    flags = "--piecewise --a 1 1.5 --radius 2 --importance smooth --beta 0.5 --estimators ridge"
    sweep = ["--sizes", 32, 64, 128, "--repeats", 2, "--workers", 1, "--out", tmp_path]
    assert call("smoothrate.rate_experiment", *flags.split(), *sweep) == 0
    space = sr.Piecewise(ranked(), "smooth", beta=0.5)
    result = sr.measure_rate(space, ["ridge"], sizes=[32, 64, 128], repeats=2, workers=1)
    assert result["ridge"].exponent == pytest.approx(sr.load_result(tmp_path)["ridge"].exponent)
    first, second = (sr.load_target(tmp_path / f"targets/r{r}.npz").space for r in (0, 1))
    assert not np.allclose(first.correction.coefficients, second.correction.coefficients)


@pytest.mark.usefixtures("jobs_in_process", "no_figures")
def test_the_preset_compares_rivals_and_shows_the_heads(tmp_path, monkeypatch, capsys):
    brief = {"starts": 1, "opening_steps": 2, "score_steps": 2, "steps": 20}
    small = {"sizes": (256, 512, 1024), "repeats": 1, "rule": {"score_steps": 1}}
    search = PRESETS["piecewise"].parts["rivals-content-17"]["options"]["mlp"] | {"steps": 2}
    changes = {
        "level-17": {"options": {"transformer-trained": brief}},
        "rivals-level-17": {"estimators": ("mlp",), "options": {"mlp": search}},
    }
    parts = {name: PRESETS["piecewise"].parts[name] | small | new for name, new in changes.items()}
    monkeypatch.setitem(PRESETS, "piecewise", replace(PRESETS["piecewise"], parts=parts))
    flags = ["--preset", "piecewise", "--out", tmp_path, "--workers", 1]
    assert call("smoothrate.rate_experiment", *flags) == 0
    ours, rivals = (sr.load_result(tmp_path / name) for name in parts)
    ratio = rivals.risks("mlp")[0, -1] / ours.risks("transformer-trained")[0, -1]
    assert f"| transformer-trained | {ratio:.1f} " in capsys.readouterr().out
    assert rivals["mlp"].told == "nothing"  # its steps do not follow σ here
    searched, trained = (
        attention_by_rank(ours, name, 1024) for name in ("transformer", "transformer-trained")
    )
    assert searched[0][0] > 0.95 > trained[0][0]  # each estimator's own heads, and not their mean
    assert all((tmp_path / f"{name}.pdf").exists() for name in ("piecewise", "attention"))

    parts["rivals-level-17"]["options"] = {"mlp": {"steps": 3}}  # as if a release had retuned it
    assert call("smoothrate.rate_experiment", *flags) == 0
    assert strict_json(tmp_path / "rivals-level-17/config.json")["options"]["mlp"]["steps"] == 2
    parts["renamed"] = parts.pop("level-17")  # or had replaced its parts
    assert call("smoothrate.rate_experiment", *flags) == 0
    assert list(strict_json(tmp_path / "result.json")["parts"]) == list(changes)
