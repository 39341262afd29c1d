"""`transformer-relu` on piecewise targets: the same four conditions, and its risk."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import smoothrate as sr
from smoothrate._runkit.seeds import seeded
from smoothrate.estimators.options import ReluOptions
from smoothrate.estimators.relu import ranking_descent
from smoothrate.estimators.relu.ranking import Ranking
from smoothrate.estimators.relu.ranking_descent import FusedGradient, PlainGradient, objective
from smoothrate.networks import Transformer
from smoothrate.spaces.smoothness import risk_floor
from smoothrate.spaces.targets import draw_target

BRIEF = {"starts": 1, "opening_steps": 5, "score_steps": 20, "steps": 20}


def target(importance, radius=2, seed=0):
    space = sr.Piecewise(sr.Mixed.from_offsets([1, 1.5], radius=radius), importance)
    return draw_target(space, 7, seed)


def fitted(f, n, outputs=1, name="transformer-relu", told=None, **options):
    shape = {"radius": f.space.radius, "channels": f.space.channels, "reach": f.space.reach}
    task = sr.Task(n=n, outputs=outputs, seed=0, device="cpu", piecewise=True, **shape)
    estimator = sr.estimator(name, **options)(replace(task, **told or {}))
    estimator.fit(*sr.sample_data(f, n, outputs, seed=1))
    return estimator


def risk(estimator, f):
    x, truth = sr.sample_data(f, 1000, noise=0, seed=2)
    return np.mean((estimator.predict(x) - truth) ** 2)


@pytest.mark.parametrize("importance", ["content", "neighbours"])
@pytest.mark.parametrize("sharpness", [2.0, 1000.0])
def test_it_is_a_member_of_the_papers_class(importance, sharpness):
    f = target(importance)
    estimator = fitted(f, 100, 3, hard_sharpness=sharpness, neighbour_margin=1.0, **BRIEF)
    written, x = estimator.model.in_paper_form(), sr.sample_data(f, 20, 3, seed=2)[0]
    extra = sum(block.radius for block in written.blocks) - f.space.radius
    before, after = np.random.default_rng(0).random((2, len(x), extra, 2))
    with torch.no_grad():
        whole = Transformer.forward(written, torch.tensor(np.hstack([before, x, after])))
    np.testing.assert_allclose(estimator.predict(x), whole, atol=1e-7)


def test_bounds_on_weights_are_enforced():
    model = fitted(target("level"), 100, told={"max_weight": 2.0}, **BRIEF).model
    assert max(weight.abs().max() for weight in model.parameters()) == 2


def test_every_weight_that_orders_is_learned_and_nothing_else_is_read():
    f = target("neighbours")
    still, trained = (fitted(f, 300, score_lr=lr, **BRIEF) for lr in (1e-20, 0.06))
    for name, start in still.model.ranking.named_parameters():
        change = (trained.model.ranking.get_parameter(name) - start).abs()
        assert (change > 1e-6).float().mean() > 0.9, name
    told = {"a_dagger": 3.0, "noise": 0.01, "roughest": 7.0, "basis": f}
    assert risk(fitted(f, 300, told=told, score_lr=0.06, **BRIEF), f) == risk(trained, f)


def test_the_start_favours_no_channel_and_no_offset():
    starts = (Ranking(2, 1, 4, ReluOptions(), seed) for seed in range(300))
    favourites = [start.direction.abs().argmax().item() for start in starts]
    assert chisquare(np.bincount(favourites, minlength=6)).pvalue > 0.01


@pytest.mark.slow
@pytest.mark.real_card
def test_descent_finds_an_order_that_no_channel_holds(device):
    f = target("content", radius=4, seed=1)
    trained = fitted(f, 4096, told={"device": device})
    x = sr.sample_data(f, 500, seed=2)[0]
    places = trained.weights_on_windows(x).argmax(axis=3) - 4
    assert np.mean(places[0] == f.space.order(x)[..., 0]) > 0.97
    assert np.mean(places[1] == f.space.order(x)[..., 1]) > 0.8
    assert risk(trained, f) < 0.25 * risk(fitted(f, 4096, name="splines"), f)


def test_sorting_by_the_best_channel_is_enough_where_one_holds_the_order():
    f = draw_target(target("level", radius=8).space.with_importance_at(0), 7, 0)
    splines = fitted(f, 2048, name="splines")
    assert (splines.channel, splines.sign) == (0, 1)
    assert risk(splines, f) < 3 * risk_floor(1, 2048, 1)


def test_constant_labels_are_fitted():
    f = target("content")
    estimator, x = fitted(f, 64, **BRIEF), sr.sample_data(f, 64, seed=1)[0]
    estimator.fit(x, np.full((64, 1), 3.0))
    np.testing.assert_allclose(estimator.predict(x), 3, atol=1e-12)


@pytest.mark.parametrize(("channels", "reach", "tokens"), [(2, 0, 5), (3, 1, 17), (1, 2, 8)])
@pytest.mark.parametrize("sharpness", [1.0, 6.0])
def test_the_fused_gradient_is_that_of_autograd(channels, reach, tokens, sharpness):
    options = ReluOptions(neighbour_margin=1.0)
    with seeded(0):
        ranking = Ranking(channels, reach, 4, options, seed=0)
        windows, labels = torch.randn(200, tokens + 2 * reach, channels), torch.randn(200)
        for weight in ranking.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
    ranking.measure_basis(windows)
    ranking.sharpness, rows = sharpness, np.arange(3, 200, 2)
    sizes = [weight.numel() for weight in ranking.parameters()]
    fused, plain = (
        kind(ranking, windows, labels)(rows).split(sizes) for kind in (FusedGradient, PlainGradient)
    )
    for (name, _), found, expected in zip(ranking.named_parameters(), fused, plain, strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm(), name


@pytest.mark.parametrize("gradient", [FusedGradient, PlainGradient])
def test_the_descent_is_torchs_adam(gradient, monkeypatch):
    monkeypatch.setattr(ranking_descent, "FusedGradient", gradient)  # the plain one is a GPU's
    options, rates = ReluOptions(neighbour_margin=1.0), np.array([1, 0.7, 0.4])
    with seeded(0):
        windows, labels = torch.randn(200, 7, 2), torch.randn(200)
    ours, theirs = (Ranking(2, 1, 3, options, seed=0) for _ in range(2))
    for ranking in (ours, theirs):
        ranking.measure_basis(windows)
    ranking_descent.RankingDescent(windows, labels, options, 0).run(ours, rates, 2 * rates, 64)
    groups = [{"params": [part], "name": name} for name, part in theirs.named_parameters()]
    adam = torch.optim.Adam(groups, betas=(0.9, options.beta2))
    for rate, rows in zip(rates, np.random.default_rng(0).integers(200, size=(3, 64)), strict=True):
        theirs.sharpness = 2 * rate
        for group in adam.param_groups:
            is_fast = group["name"] in ("direction", "curves", "readout")
            group["lr"] = options.score_lr * rate * (1 if is_fast else options.slow_rate)
        adam.zero_grad()
        objective(theirs, windows, labels, rows).backward()
        adam.step()
    with torch.no_grad():
        torch.testing.assert_close(ours(windows), theirs(windows), atol=2e-3, rtol=0)
