"""`transformer-relu`: the four conditions that make it a trained transformer, and its risk."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import smoothrate as sr
from smoothrate.estimators.options import ReluOptions
from smoothrate.estimators.relu import kernels
from smoothrate.estimators.relu.descent import Descent, Stage, TrainedTransformer
from smoothrate.estimators.relu.kernels import FusedGradient, PlainGradient
from smoothrate.estimators.relu.network import (
    OffsetTransformer,
    Sizes,
    random_weights,
    zero_weights,
)
from smoothrate.estimators.relu.penalty import updated_factors
from smoothrate.networks import Transformer
from smoothrate.spaces.targets import draw_target

OPTIONS = ReluOptions()
SIZES = Sizes(heads=3, window=5, channels=2, units=11, width=16, bundle=4)
SPACE = sr.Mixed.from_offsets([1, 2.5, 4])


def task_for(x, y, seed=0, **told):
    shape = {"radius": (x.shape[1] - y.shape[1]) // 2, "channels": x.shape[2]}
    return sr.Task(n=len(x), outputs=y.shape[1], seed=seed, device="cpu", **shape, **told)


def fitted(x, y, task=None, **options):
    estimator = sr.estimator("transformer-relu", **options)(task or task_for(x, y))
    estimator.fit(x, y)
    return estimator


def scrambled(sizes=SIZES):
    rng = np.random.default_rng(0)
    weights = random_weights(sizes, OPTIONS, rng)
    weights.flat[:] += 0.2 * rng.standard_normal(len(weights.flat))
    return weights


def sample(rows=70):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((rows, SIZES.window * SIZES.channels), np.float32)
    x[:2] *= 9  # beyond the kernel's lookup table, on either side
    return x, rng.standard_normal(rows, np.float32)


def test_the_fused_loss_and_gradient_are_the_plain_modules(device):
    weights, found = scrambled(), []
    for gradient in (FusedGradient(*sample()), PlainGradient(*sample(), device)):
        found.append(zero_weights(SIZES))
        for _ in range(2):  # the second time, the units come in another order
            weights.bias[:] *= -1
            loss = gradient(weights, slice(70), found[-1])
        found[-1] = (loss, found[-1])
    (fused_loss, fused), (plain_loss, plain) = found
    assert fused_loss == pytest.approx(plain_loss, rel=1e-5)
    for name, expected in plain.named().items():
        assert np.abs(expected).max() > 1e-4, name
        np.testing.assert_allclose(fused.named()[name], expected, atol=2e-5, rtol=1e-3)


def test_the_penalty_on_attention_has_the_gradient_of_its_formula():
    weights, focus = scrambled(), np.array([0.1, 0.2, 0.3], np.float32)
    logits, values, embedding = (torch.tensor(part, requires_grad=True) for part in weights[:3])
    p, u = (2 * logits).softmax(1), values * embedding
    q, lengths = u**2 / (u**2).sum(1, keepdim=True), (u**2).sum(1)
    penalty = -torch.tensor(focus) @ ((p**2).sum(1) + (q**2).sum(1))
    penalty += 0.5 * ((p @ p.T) * (q @ q.T)).triu(1).sum() + 0.2 * ((lengths - 1) ** 2).sum() / 4
    gradient = zero_weights(SIZES)
    kernels.focus_gradient(*weights[:3], focus, 0.5, 0.2, *gradient[:3])
    expected = torch.autograd.grad(penalty, (logits, values, embedding))
    for found, wanted in zip(gradient[:3], expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_first_step_goes_down_the_gradient_of_the_penalised_loss():
    """Adam's first step is the gradient's sign, here by finite differences in its coordinates."""
    x, y = sample(40)
    descent = Descent(scrambled(), FusedGradient(x, y), 20, OPTIONS, np.random.default_rng(0))
    x[20:], y[20:] = x[:20], y[:20]  # every batch is the whole sample
    before, slopes = descent.state.mixing.copy(), np.empty((3, 4))
    for place in np.ndindex(slopes.shape):
        losses = []
        for change in (1e-3, -1e-3):
            descent.state.mixing[(*place, 0)] += change
            module = OffsetTransformer(descent.weights()).double()
            errors = module(torch.tensor(x[:20]).view(20, 5, 2))[:, 0].detach().numpy() - y[:20]
            decay = OPTIONS.penalty / 20 * np.square(descent.state.mixing, dtype=float).sum()
            losses.append((np.mean(errors**2) + decay) / 2)
            descent.state.mixing[:] = before
        slopes[place] = losses[0] - losses[1]
    descent.run(Stage(schedule=np.ones(1), focus=np.zeros(3)))
    moved = (descent.state.mixing - before)[:, :4, 0]
    np.testing.assert_array_equal(np.sign(moved), -np.sign(slopes))


@pytest.mark.parametrize("window", [1, 5])
def test_it_is_a_member_of_the_papers_class(window):
    rng = np.random.default_rng(0)
    weights = scrambled(SIZES._replace(window=window))
    module = OffsetTransformer(weights, rng.random(2), 1 + rng.random(2), 0.7, 1.3).double()
    written = module.in_paper_form()
    assert type(written) is Transformer
    x = torch.tensor(rng.random((6, 12, 2)))
    torch.testing.assert_close(written(x), module(x))


def test_every_weight_is_learned_and_the_trained_function_predicts():
    f = draw_target(sr.Mixed.from_offsets([1, 1.5, 2], channels=2), 6, 0)
    x, y = sr.sample_data(f, 500, outputs=2, noise=0.3)
    still, trained = fitted(x, y, lr=1e-20, steps=20), fitted(x, y)
    for name, start in still.model.named_parameters():
        change = (trained.model.get_parameter(name) - start).abs()
        assert (change > 1e-5).float().mean() > 0.97, name
    turning_points = [-fit.model.bias / fit.model.gain for fit in (still, trained)]
    assert torch.sub(*turning_points).abs().mean() > 0.01  # so they are no fixed knots
    np.testing.assert_allclose(trained.predict(x), trained.model(torch.tensor(x)).detach())
    last_loss = np.mean((trained.predict(x) - y) ** 2)
    assert trained.history[-1]["loss"] == pytest.approx(last_loss, rel=0.02)


def test_the_start_favours_no_coordinate_and_ignores_the_labels():
    x, y = sr.sample_data(draw_target(sr.Mixed.from_offsets([1], radius=2, channels=3), 4, 0), 64)
    starts = [TrainedTransformer(task_for(x, y, seed), OPTIONS).start for seed in range(150)]
    favourites = [np.abs(kernels.read_vectors(*start[:3])[1]).argmax(axis=1) for start in starts]
    assert chisquare(np.bincount(np.ravel(favourites), minlength=15)).pvalue > 0.01
    assert not np.isin(starts[0].bias, starts[1].bias).any()
    untrained = {"lr": 1e-20, "steps": 20, "heads": 15}
    first, second = (fitted(x, labels, **untrained) for labels in (y, y[::-1].copy()))
    np.testing.assert_allclose(first.predict(x), second.predict(x), atol=1e-5)


def test_without_gradient_steps_no_head_finds_the_coordinate_that_matters():
    """A search or a screening would find it at any learning rate."""
    a = np.full((6, 7), 50.0)
    a[4, 1] = 1
    f = draw_target(sr.Mixed(a), 5, 1)
    x, y = sr.sample_data(f, 2048, noise=0.5)
    brief = {"revival_rounds": 0.0, "more_rounds": 3, "steps": 300}
    for lr, is_found in ((1e-20, False), (OPTIONS.lr, True)):
        model = fitted(x, y, lr=lr, **brief).model
        on_it = model.attention()[:, 1] * (model.values**2)[:, 4] / (model.values**2).sum(1)
        assert (on_it.max() > 0.95) == is_found
        assert (np.mean((model(torch.tensor(x)).detach().numpy() - f(x)) ** 2) < 0.03) == is_found


def test_it_is_told_nothing_and_follows_the_scale_of_the_data():
    f = draw_target(SPACE, 6, 0)
    x, y = sr.sample_data(f, 200)
    plain = fitted(x, y).predict(x)
    told = task_for(x, y, a_dagger=3.0, noise=0.01, roughest=7.0, basis=f)
    np.testing.assert_array_equal(fitted(x, y, told).predict(x), plain)
    np.testing.assert_allclose(fitted(8 * x, 4 * y).predict(8 * x), 4 * plain)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "noise"), [(256, 1.0), (4096, 1.0), (1024, 0.3)])
def test_its_risk_is_near_that_of_ridge(n, noise):
    risks = np.zeros(2)
    for seed in range(4):
        f = draw_target(SPACE, 8, seed)
        (x, y), (fresh, truth) = sr.sample_data(f, n, 1, noise), sr.sample_data(f, 1000, 1, 0, 1)
        for i, name in enumerate(("transformer-relu", "ridge")):
            fit = sr.estimator(name)(task_for(x, y, seed, a_dagger=1, noise=noise, basis=f))
            fit.fit(x, y)
            risks[i] += np.mean((fit.predict(fresh) - truth) ** 2)
    assert risks[0] < 2.2 * risks[1]


def test_the_evidence_silences_noise_and_frees_a_signal():
    variances, curvature, noise = np.full((2, 8), 0.1), np.ones(1), 1e-3
    rng, factors = np.random.default_rng(0), np.ones((2, 8))
    measured = np.sqrt(noise / 0.1) * rng.standard_normal((2, 8)) + [[0], [3]]
    for _ in range(12):  # the penalised fit of each coefficient, given its penalty
        fit = measured * variances / (variances + OPTIONS.penalty * noise * factors)
        factors = updated_factors(factors, fit[..., None], variances, curvature, noise, OPTIONS)
    assert factors[0].min() > 30
    assert factors[1].max() < 0.1


def test_constant_inputs_and_labels_are_fitted():
    x = np.random.default_rng(0).random((40, 1, 2))
    x[..., 1] = 5
    np.testing.assert_allclose(fitted(x, np.full((40, 1), 3.0)).predict(x), 3, atol=1e-12)


def test_eager_training_ends_where_fused_training_does(device):
    x, y = sr.sample_data(draw_target(SPACE, 6, 0), 300)
    options, task = replace(OPTIONS, steps=150), task_for(x, y)
    eager = TrainedTransformer(replace(task, device=device), options, eager=True)
    eager.fit(x, y)
    assert np.mean((eager.predict(x) - fitted(x, y, steps=150).predict(x)) ** 2) < 1e-3
