"""How `transformer` learns its scores: the kernels against plain formulas."""

import numpy as np
import pytest
import torch

import smoothrate as sr
from smoothrate.estimators.options import SearchOptions
from smoothrate.estimators.searched.importance import KNOTS, ScoreDescent, Scores


def test_a_score_is_a_sum_of_interpolated_curves():
    rng, grid = np.random.default_rng(0), np.linspace(0, 1, KNOTS)
    tables, x = rng.standard_normal((3, 2, KNOTS)), rng.uniform(-0.2, 1.2, (50, 9, 2))
    expected = sum(
        np.interp(x[:, place : place + 7, channel], grid, tables[place, channel])
        for place, channel in np.ndindex(3, 2)
    )
    np.testing.assert_allclose(Scores(tables)(x), expected, atol=1e-12)


@pytest.mark.parametrize("shape", [(4, 9, 1), (4, 9, 3), (4, 9), (4, 2, 2)])
def test_inputs_of_another_shape_are_refused(shape):
    with pytest.raises(ValueError, match=r"give \(n, length, 2\)"):
        Scores(np.zeros((3, 2, KNOTS)))(np.zeros(shape))


def objective(descent, task, x, weights):
    options, span, window = descent.options, 2 * task.reach + 1, task.ranked_window
    change, readout, log_sharpness, constant = weights.split(
        [descent.change.size, descent.readout.size, 1, 1]
    )
    change, readout = change.view(descent.change.shape), readout.view(descent.readout.shape)
    features = torch.tensor(descent.features[(x * len(descent.features)).astype(int)])
    windows = features.unfold(1, 2 * task.radius + 1, 1).flatten(0, 1)
    by_place = torch.einsum("bcft,pcf->pbt", windows, torch.tensor(descent.start) + change)
    scores = sum(by_place[place, :, place : place + window] for place in range(span))
    logits, fetched = descent.sharpness * log_sharpness.exp() * scores, []
    for head in readout:
        attention, inner = logits.softmax(1), windows[..., task.reach : task.reach + window]
        fetched.append(torch.einsum("bt,bcft,cfk->bk", attention, inner, head))
        logits = logits + 4 * (1 - attention).log()
    products = (fetched[0] * (sum(fetched) - fetched[0]))[:, 1:].sum(1)
    errors = sum(fetched)[:, 0] + products + constant - torch.tensor(descent.labels).ravel()
    groups = (change.square().sum(2) + 1e-8).sqrt().sum()
    prior = options.score_penalty * groups + readout.square().sum() / 2
    return errors.square().mean() / (2 * descent.variance) + prior / len(errors)


@pytest.mark.parametrize(
    ("reach", "outputs", "changes"),
    [(0, 1, {}), (1, 3, {}), (1, 2, {"score_products": 0}), (0, 1, {"score_heads": 1})],
)
def test_the_gradient_is_that_of_autograd(reach, outputs, changes):
    shape = {"radius": 3 + reach, "reach": reach, "channels": 2, "outputs": outputs}
    task = sr.Task(n=40, seed=0, device="cpu", piecewise=True, a_dagger=1, noise=0.7, **shape)
    rng = np.random.default_rng(0)
    x, y = rng.random((40, outputs + 2 * task.radius, 2)), rng.standard_normal((40, outputs))
    descent = ScoreDescent(task, SearchOptions(**changes), x, y)
    descent.weights += 0.1 * rng.standard_normal(descent.weights.shape)
    weights = torch.tensor(descent.weights, requires_grad=True)
    objective(descent, task, x, weights).backward()
    np.testing.assert_allclose(descent.gradient(np.arange(y.size)), weights.grad, atol=1e-10)
