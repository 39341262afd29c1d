import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import call, strict_json

import smoothrate as sr
from smoothrate.approximation.construction import Circuit, _cosine, plane_waves
from smoothrate.spaces.targets import draw_target

SPACES = [
    sr.Mixed.from_offsets([1, 2.5, 4]),
    sr.Anisotropic.from_offsets([2.5, 3, 3.75]),
    sr.Mixed([[9, 3, 9, 9, 2], [9, 9, 9, 1.5, 9]]),
    sr.Mixed([[3]]),
]


def error_of(network, f, outputs=2):
    x, truth = sr.sample_data(f, 1500, outputs, noise=0)
    return np.sqrt(np.mean((network(x) - truth) ** 2))


@pytest.mark.parametrize("space", SPACES)
def test_plane_waves_sum_to_the_target(space):
    f = draw_target(space, 8, 0)
    x, truth = sr.sample_data(f, 30, noise=0)
    frequencies, amplitudes, phases = plane_waves(f)
    z = x.transpose(0, 2, 1).reshape(len(x), -1)[:, f.blocks.active]
    waves = np.cos(2 * np.pi * z @ frequencies.T + phases) @ amplitudes
    np.testing.assert_allclose(f.coefficients[0] + waves, truth[:, 0], atol=1e-12)


@given(st.integers(-70, 70), st.integers(1, 9), st.floats(-1, 1), st.integers(1, 9))
def test_a_wave_is_the_cosines_interpolant(first, second, phase, level):
    circuit, x = Circuit(2), np.random.default_rng(0).random((200, 2))
    network = circuit.network(_cosine(circuit, {0: 2 * first, 1: 2 * second}, phase, level))
    knots = np.linspace(0, 2, 2 ** (level + 1) + 1)
    expected = np.interp((x @ [2 * first, 2 * second] + phase) % 2, knots, np.cos(np.pi * knots))
    np.testing.assert_allclose(network(torch.tensor(x)).detach()[:, 0], expected, atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("accuracy", [0.3, 0.01, 1e-6])
def test_the_error_is_under_the_bound_and_not_far_under(space, accuracy):
    f = draw_target(space, 7, 1)
    network = sr.construct_network(f, accuracy)
    assert network.error_bound / 5 < error_of(network, f) <= network.error_bound <= accuracy


def test_a_loose_accuracy_gives_a_constant():
    for f in (sr.sample_target(SPACES[0], 5), sr.sample_target(SPACES[0], 0.5)):
        network = sr.construct_network(f, 10)
        assert (network.waves, network.nonzeros) == (0, 1)
        np.testing.assert_allclose(network(np.zeros((1, 3, 1))), f.coefficients[0])


@torch.no_grad()
def test_sizes_are_those_of_the_dense_network(device):
    f = draw_target(SPACES[2], 8, 0)
    network, x = sr.construct_network(f, 0.01), sr.sample_data(f, 20, 3)[0]
    model, (block,) = network.model, network.model.blocks
    layers = [(layer.weight.to_dense(), layer.bias.clone()) for layer in block.feed[::2]]
    hidden = block.attend(model.encode(torch.tensor(x)))
    for depth, (weight, bias) in enumerate(layers):
        hidden = (hidden.relu() if depth else hidden) @ weight.T + bias
    feed = [part for layer in layers for part in layer]
    others = [model.embedding, block.query, block.key, block.value]
    assert network.nonzeros == sum(int((part != 0).sum()) for part in feed)
    assert network.max_weight == max(part.abs().max().item() for part in feed + others)
    model.to(device)
    np.testing.assert_allclose(network(x), hidden[..., 0], atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("a_dagger", [1, 3])
def test_the_error_falls_at_the_predicted_order_less_a_log(a_dagger):
    f = draw_target(sr.Mixed([[a_dagger]]), 12.5 * a_dagger, 0)
    networks = [sr.construct_network(f, terms**-a_dagger) for terms in (16, 64, 256)]
    law = sr.fit_power_law([n.nonzeros for n in networks], [error_of(n, f) for n in networks])
    assert 0.8 * a_dagger < law.exponent < a_dagger


@pytest.mark.slow
def test_refusals():
    with pytest.raises(ValueError, match="Mixed or Anisotropic"):
        sr.construct_network(sr.sample_target(sr.Piecewise(SPACES[0]), 4), 0.1)
    with pytest.raises(ValueError, match="waves"):
        sr.construct_network(draw_target(sr.Mixed([[0.5]]), 8.6, 0), 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("jobs_in_process", "no_figures")
def test_the_experiment_reports_extends_and_refuses_changes(tmp_path, capsys):
    small = {"accuracies": [0.3, 0.1, 0.03], "trained_nonzeros": [500, 2000, 8000], "repeats": 1}
    small |= {"trained_sequences": 512, "options": {"transformer": {"steps": 100}}}
    config = {"format": 1, "kind": "smoothrate", "preset": "approximation", **small}
    (tmp_path / "small.json").write_text(json.dumps(config))
    command = ["smoothrate.rate_experiment", "--workers", 1, "--out", out := tmp_path / "out"]
    assert call(*command, "--config", tmp_path / "small.json", "--dry-run") == 0
    assert "jobs: 6 of 6 networks" in capsys.readouterr().out
    assert not out.exists()
    assert call(*command, "--config", tmp_path / "small.json") == 0
    first = (out / "networks/trained-0-r0.json").read_text()
    assert call(*command, "--preset", "approximation", "--repeats", 2) == 0
    assert (out / "networks/trained-0-r0.json").read_text() == first
    constructed, trained = strict_json(out / "result.json")["networks"].values()
    assert [p["worst_error"] < p["asked"] for p in constructed["points"]] == [True] * 3
    assert [p["nonzeros"] <= p["asked"] for p in trained["points"]] == [True] * 3
    assert constructed["interval"][0] < constructed["exponent"] < constructed["interval"][1]
    capsys.readouterr()
    assert call(*command, "--preset", "approximation", "--repeats", 2, "--seed", 1) == 2
    assert call(*command) == 2
    assert len(capsys.readouterr().err.splitlines()) == 2
