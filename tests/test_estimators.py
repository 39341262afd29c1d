import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor
from support import design_matrix

import smoothrate as sr
from smoothrate._runkit.seeds import seeded
from smoothrate._runkit.threads import limit_threads
from smoothrate.estimators.baselines.rivals import DilatedCNN
from smoothrate.estimators.baselines.state_space import GatedConvolution
from smoothrate.estimators.catalogue import BUILT_IN
from smoothrate.estimators.task import Task, windows
from smoothrate.functions.floor import risk_floor, term_variances
from smoothrate.functions.targets import draw_target
from smoothrate.networks.attention import plain_attention, windowed_attention
from smoothrate.networks.transformer import Block, Transformer

SPACE = sr.Mixed.from_offsets([1, 2.5, 4])


def fitted(
    name, space=SPACE, n=1024, outputs=1, noise=1.0, device="cpu", seed=0, options=None, **extras
):
    f = draw_target(space, 7, seed)
    x, y = sr.sample_data(f, n, outputs, noise, seed + 100)
    shape = {"radius": space.radius, "channels": space.channels, "outputs": outputs}
    told = {"a_dagger": space.a_dagger, "roughest": space.a.min(), "noise": noise, "basis": f}
    task = Task(n=n, seed=0, device=device, **told, **shape, **extras)
    with seeded(0, device), limit_threads(1):
        estimator = sr.estimator(name, **options or {})(task)
        estimator.fit(x, y)
    return estimator, f, x, y


def briefly(name, steps):
    return {"base_steps": steps} if hasattr(BUILT_IN[name].options, "base_steps") else {}


def risk(estimator, f, outputs=1):
    x, truth = sr.sample_data(f, 1000, outputs, noise=0, seed=999)
    return np.mean((estimator.predict(x) - truth) ** 2)


@pytest.mark.parametrize("attention", [windowed_attention, plain_attention])
@pytest.mark.parametrize("radius", [0, 3])
def test_attention_and_gradients_match_a_band_mask(attention, radius, device):
    generator = torch.Generator().manual_seed(0)
    q, k, v, d_out = (
        torch.randn(2, 3, length, size, generator=generator, dtype=torch.float64).to(device)
        for length, size in ((20, 2), (20 + 2 * radius, 2), (20 + 2 * radius, 5), (20, 5))
    )
    inputs = [part.requires_grad_() for part in (q, k, v)]
    lag = (torch.arange(k.shape[2]) - torch.arange(20)[:, None]).to(device)
    expected = (q @ k.mT).masked_fill((lag < 0) | (lag > 2 * radius), -math.inf).softmax(-1) @ v
    found = attention(q, k, v)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(o, inputs, d_out) for o in (found, expected)))


@torch.no_grad()
def test_network_is_the_papers_formula():
    with seeded(0):
        model = Transformer(2, [Block(2, 2, [5, 7, 5]), Block(1, 3, [5, 6, 1])], clip=0.4).double()
        for weight in model.parameters():
            weight.normal_(std=0.5)
        x = torch.rand(1, 14, 2, dtype=torch.float64)
    angles = [2 * math.pi / 5 * i for i in range(14)]
    tokens = [
        model.embedding @ token + token.new_tensor([math.cos(angle), math.sin(angle), 0, 0, 0])
        for token, angle in zip(x[0], angles, strict=True)
    ]
    for block in model.blocks:
        u, after = block.radius, []
        for i in range(u, len(tokens) - u):
            window, token = torch.stack(tokens[i - u : i + u + 1], dim=1), tokens[i]
            for q, k, v in zip(block.query, block.key, block.value, strict=True):
                token = token + v @ window @ ((k @ window).T @ (q @ tokens[i])).softmax(0)
            first, last = block.linears()
            after.append(last.weight @ (first.weight @ token + first.bias).relu() + last.bias)
        tokens = after
    torch.testing.assert_close(model(x)[0], torch.cat(tokens).clamp(-0.4, 0.4))


def test_assembled_transformer_is_the_trained_network():
    space = sr.Mixed.from_offsets([1, 1.5, 2], radius=2, channels=2)
    estimator, _, x, _ = fitted("transformer", space, outputs=3)
    trained = estimator.spline(estimator.fetch(x, estimator.heads))
    assert isinstance(estimator.model, Transformer)
    np.testing.assert_allclose(estimator.predict(x).ravel(), trained, atol=0.015)
    feed = torch.cat([weight.flatten() for weight in estimator.model.blocks[0].feed.parameters()])
    assert estimator.details["nonzeros"] == (feed != 0).sum()


def test_heads_find_the_rough_coordinates_among_distractors():
    a = np.full((20, 9), 50.0)
    a[13, 1], a[4, 8] = 1, 1.2
    estimator, f, _, _ = fitted("transformer", sr.Mixed(a), n=4096)
    assert {divmod(head, 20) for head in estimator.heads[:2]} == {(1, 13), (8, 4)}
    assert risk(estimator, f) < 0.05


def test_transformer_stays_near_the_floor(device):
    risks = [
        risk(*fitted("transformer", n=8192, seed=seed, device=device)[:2]) for seed in range(5)
    ]
    assert np.mean(risks) < 3 * risk_floor(1, 8192, 1)


@pytest.mark.parametrize("name", ["transformer", "transformer-plain"])
def test_bounds_on_weights_are_enforced(name):
    estimator, *_ = fitted(
        name, n=256, max_weight=2.0, max_nonzeros=1500, options=briefly(name, 100)
    )
    assert max(weight.abs().max() for weight in estimator.model.parameters()) <= 2
    assert 0 < sum(w.count_nonzero() for w in estimator.model.blocks[0].feed.parameters()) <= 1500


@pytest.mark.parametrize("noise", [1.0, 0.1])
def test_ridge_is_the_posterior_mean(noise):
    estimator, f, x, y = fitted("ridge", n=200, outputs=2, noise=noise)
    terms = estimator.details["terms"]
    matrix = design_matrix(f.frequencies[:terms], x)
    penalty = np.diag(noise**2 / term_variances(1, terms))
    expected = np.linalg.solve(matrix.T @ matrix + penalty, matrix.T @ y.ravel())
    np.testing.assert_allclose(estimator.predict(x).ravel(), matrix @ expected, atol=1e-4)


def test_neighbours_match_scikit_learn():
    estimator, f, x, y = fitted("knn", n=300, outputs=2)
    fresh, _ = sr.sample_data(f, 20, outputs=2, seed=5)
    peer = KNeighborsRegressor(estimator.k).fit(windows(x, 1), y.ravel())
    expected = peer.predict(np.hstack([fresh[:, 0:3, 0], fresh[:, 1:4, 0]]).reshape(-1, 3))
    np.testing.assert_allclose(estimator.predict(fresh).ravel(), expected, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "maxpool"])  # blind to order
def test_every_estimator_learns(name, device):
    estimator, f, x, _ = fitted(
        name, outputs=2, noise=0.5, device=device, seed=1, options=briefly(name, 300)
    )
    assert risk(estimator, f, outputs=2) < 0.35 * f(x).var()


@pytest.mark.parametrize("radius", [0, 1, 2, 8])
def test_cnn_sees_exactly_its_window(radius):
    task = Task(n=8, seed=0, device="cpu", a_dagger=1, noise=1, radius=0, channels=2, outputs=2)
    with seeded(0):
        model = DilatedCNN(replace(task, radius=radius), 64)
        x = torch.rand(1, 2 * radius + 2, 2, requires_grad=True)
    model(x)[0, 0].backward()
    assert x.grad[0].any(dim=1).tolist() == [True] * (2 * radius + 1) + [False]


@torch.no_grad()
def test_a_gated_convolution_is_a_recurrence_in_each_direction():
    with seeded(0):
        block, x = GatedConvolution(window=6, width=3, states=2).double(), torch.randn(4, 6, 3)
    x, mixed = x.double(), torch.zeros(4, 6, 3, dtype=torch.float64)
    for side, places in enumerate((range(6), range(5, -1, -1))):
        pole = torch.complex(-block.log_decay.exp(), block.frequency)[side, ..., 0].exp()
        readout = torch.complex(block.cosine, -block.sine)[side, ..., 0]
        readout, state = readout / sum(pole.abs() ** lag for lag in range(6)), 0
        for place in places:
            token = block.value(x[:, place])[..., None]
            state = pole * state + token
            mixed[:, place] += (readout * (state - side * token)).real.sum(2)
    expected = x + block.gate(x) * mixed
    found = block(x.permute(2, 1, 0), slice(None)).permute(2, 1, 0)
    torch.testing.assert_close(found, expected + block.feed(expected))
