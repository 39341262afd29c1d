"""The general trainer, and `transformer-trained`: its kernel, its conditions and its risk."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import smoothrate as sr
from smoothrate._runkit.seeds import seeded
from smoothrate.estimators import posterior
from smoothrate.estimators.interface import Diverged
from smoothrate.estimators.options import TrainerOptions, TransformerOptions
from smoothrate.estimators.posterior import Eigenbasis, Layout
from smoothrate.estimators.trained.transformer import TrainedTransformer
from smoothrate.estimators.trainer import Trainer

TASK = sr.Task(n=512, seed=0, device="cpu", radius=2, channels=3, outputs=1)
RNG = np.random.default_rng(0)
X, FRESH = RNG.random((2, 512, 5, 3))
NOISE = RNG.standard_normal((512, 1))


def wave(x):
    return np.cos(2 * np.pi * x[:, 3:4, 1])


def fitted(x=X, y=None, task=TASK, name="transformer-trained", **options):
    estimator = sr.estimator(name, **options)(task)
    estimator.fit(x, wave(x) + 0.3 * NOISE if y is None else y)
    return estimator


def test_the_basis_is_that_of_a_kronecker_product(monkeypatch):
    monkeypatch.setattr(posterior, "_LONGEST_AXIS", 4)
    with seeded(0):
        weights = [torch.zeros(2, 5, 3), torch.zeros(4)]
        first, last = torch.randn(2, 2), torch.randn(3, 3)
        middle = torch.arange(1.0, 6).diag()  # too long to be turned
    root = torch.block_diag(first.kron(middle).kron(last), torch.arange(1.0, 5).diag())
    layout, curvature = Layout(weights), root.T @ root
    basis = Eigenbasis(layout, [True, False], torch.zeros(34))
    values = basis.renew(root, curvature.diag(), torch.ones(len(layout.places)), 0)
    vectors = torch.stack([basis.out_of(row) for row in torch.eye(34)])
    torch.testing.assert_close(vectors.T @ values.diag() @ vectors, curvature, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(basis.into(vectors[7]), torch.eye(34)[7])
    torch.testing.assert_close(basis.diagonal_of(values), curvature.diag(), atol=1e-3, rtol=1e-4)


def test_the_trainer_prunes_idle_inputs_and_finds_the_noise():
    x = np.random.default_rng(1).standard_normal((512, 1, 200))
    truth = np.r_[1, -1, 0.5, np.zeros(197)]
    y = x @ truth + NOISE
    with seeded(0):
        fit = Trainer(TASK, TrainerOptions(), nn.Sequential(nn.Flatten(), nn.Linear(200, 1)))
        fit.fit(x, y)
    found, plain = fit.model[1].weight.detach().numpy()[0], np.linalg.lstsq(x[:, 0], y)[0][:, 0]
    assert np.square(found - truth).sum() < 0.15 * np.square(plain - truth).sum()
    assert fit.history[-1]["loss"] == pytest.approx(NOISE.var(), rel=0.15)


class Heads(nn.Module):
    """Linear, with weights (channels, features, heads). Head h reads token h."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(12, 8, 6))

    def forward(self, x):
        return torch.einsum("nhcf,cfh->n", x.unflatten(2, (12, 8)), self.weight)


def test_the_trainer_prunes_idle_fibres_of_channels_and_heads_that_are_in_use():
    rng, truth = np.random.default_rng(1), np.zeros((12, 8, 6))
    for pair in range(6):
        truth[pair, :, pair] = 0.3 * rng.standard_normal(8)
    x = rng.standard_normal((512, 6, 96))
    y = np.einsum("nhcf,cfh->n", x.reshape(512, 6, 12, 8), truth)[:, None] + NOISE
    errors = []
    for sparsity in (0.0, 1.0):
        with seeded(0):
            (fit := Trainer(TASK, TrainerOptions(sparsity=sparsity), Heads())).fit(x, y)
        errors.append(np.square(fit.model.weight.detach().numpy() - truth).sum())
    known_support = 48 / (512 - 48)  # the error of least squares on the true weights alone
    assert errors[1] < 2 * known_support < errors[0]


class Gated(nn.Module):
    """A polynomial of degree 32, which a little too much weight throws far out."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(15, 30) for _ in range(5))
        self.head, self.unused = nn.Linear(15, 1), nn.LazyBatchNorm1d()
        self.register_buffer("expanded", torch.ones(1).expand(3))

    def forward(self, x):
        x = x.flatten(1)
        for layer in self.layers:
            x = torch.addcmul(x, *layer(x).chunk(2, dim=1))
        return self.head(x)


@pytest.mark.parametrize("seed", range(2))
def test_a_stage_that_blows_up_is_taken_again_with_smaller_steps(seed):
    def fit(**options):
        with seeded(seed):
            trainer = Trainer(TASK, TrainerOptions(**options), Gated())
            trainer.fit(2 * X - 1, wave(X) + 0.3 * NOISE)
        return trainer, max(row["loss"] for row in trainer.history)

    guarded, highest = fit()
    assert highest < 2 and fit(tries=1)[1] > 100
    assert np.median((guarded.predict(2 * FRESH - 1) - wave(FRESH)) ** 2) < 0.1 * wave(FRESH).var()


def test_an_outlier_in_some_stages_is_no_blow_up():
    x, y = np.tile(X, (4, 1, 1)) - 0.5, np.tile(20 * X[:, :1, 0] - 10 + 0.1 * NOISE, (4, 1))
    y[0] += 500
    with seeded(0):
        module = nn.Sequential(nn.Flatten(), nn.Linear(15, 1))
        (fit := Trainer(TASK, TrainerOptions(batch=32), module)).fit(x, y / 5)
    assert max(row["loss"] for row in fit.history) > 4 * (y / 5).var()
    assert fit.model[1].weight[0, 0].item() == pytest.approx(4, abs=1)


def test_a_loss_that_is_not_finite_is_a_divergence():
    module = nn.Sequential(nn.Flatten(), nn.Linear(15, 1), nn.Threshold(0, torch.inf))
    with seeded(0), pytest.raises(Diverged):
        Trainer(TASK, TrainerOptions(), module).fit(X - 0.5, NOISE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("radius", "outputs", "changes"),
    [(2, 4, {}), (0, 1, {"key_size": 2}), (3, 1, {"learn_attention": False, "key_size": 1})],
)
def test_the_kernel_has_the_networks_loss_and_gradients(radius, outputs, changes):
    task = replace(TASK, radius=radius, outputs=outputs)
    estimator = TrainedTransformer(task, TransformerOptions(**changes))
    model = estimator.model
    with seeded(0), torch.no_grad():
        x, y = 4 * torch.rand(9, outputs + 2 * radius, 3) - 1.5, torch.randn(9, outputs)
        model.adjust_to(x, 0.3, 2.0)
        model.stretch.normal_(), model.shift.normal_()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    sizes, rows = [weight.numel() for weight in weights], torch.tensor([8, 0, 3, 3, 5])
    fused, plain = torch.zeros(2, sum(sizes))
    loss = estimator.gradient_on(x, y)(rows, fused)
    wanted_loss = Trainer.gradient_on(estimator, x, y)(rows, plain)
    assert loss == pytest.approx(float(wanted_loss), 1e-4)
    for found, wanted in zip(fused.split(sizes), plain.split(sizes), strict=True):
        assert (found - wanted).norm() <= 1e-3 * wanted.norm() + 1e-6 * plain.norm()


@pytest.mark.slow
def test_it_learns_every_weight_and_reads_only_the_sample():
    start = TrainedTransformer(TASK, TransformerOptions()).model
    told = replace(TASK, a_dagger=3, noise=9, piecewise=True, reach=1)
    blind, other = fitted(stages=3), fitted(task=told, stages=3)
    np.testing.assert_array_equal(blind.predict(FRESH), other.predict(FRESH))
    for before, after in zip(start.parameters(), blind.model.parameters(), strict=True):
        assert (before != after).float().mean() > 0.9
    frozen = fitted(name="transformer-frozen", stages=3).model
    assert torch.equal(frozen.attention(), start.attention())
    assert torch.equal(frozen.keys, start.keys)


@pytest.mark.slow
def test_it_finds_a_coordinate_with_no_linear_trend(device):
    estimator = fitted(task=replace(TASK, device=device), stages=30)
    assert np.mean((estimator.predict(FRESH) - wave(FRESH)) ** 2) < 0.01
    assert estimator.model.attention().shape == (16, 5)
    assert np.argmax(estimator.attention_history[-1]["weights"][0]) == 3


@pytest.mark.slow
def test_its_queries_and_keys_find_a_token_by_content():
    def marked(x):
        return np.take_along_axis(x[..., 1], x[..., 0].argmax(1)[:, None], 1)

    estimator = fitted(y=marked(X) + 0.05 * NOISE)
    assert np.mean((estimator.predict(FRESH) - marked(FRESH)) ** 2) < 0.2 * marked(FRESH).var()


@pytest.mark.slow
def test_it_keeps_to_bounds_and_fits_constant_labels():
    bounded = fitted(task=replace(TASK, max_weight=0.5, max_nonzeros=100), stages=2)
    assert (bounded.details["max_weight"], bounded.details["nonzeros"]) == (0.5, 100)
    np.testing.assert_allclose(fitted(y=np.full(512, 3.0), stages=8).predict(FRESH), 3)
