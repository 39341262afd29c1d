"""The rival networks, against plain formulas and torch's own attention."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from smoothrate._runkit.seeds import seeded
from smoothrate.estimators.interface import Task
from smoothrate.estimators.rivals import DilatedCNN, StateSpaceBlock, StockBlock
from smoothrate.estimators.short_attention import attend


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("queries", "keys", "size", "lanes"), [(5, 5, 4, 64), (1, 19, 2, 37), (3, 1, 6, 1)]
)
def test_values_and_gradients(queries, keys, size, lanes, dtype):
    with seeded(0):
        q, k, v, upstream = (
            2 * torch.randn(tokens, size, lanes, dtype=dtype, requires_grad=True)
            for tokens in (queries, keys, keys, queries)
        )
    by_lane = (part.permute(2, 0, 1) for part in (q, k, v))
    expected = scaled_dot_product_attention(*by_lane, scale=1).permute(1, 2, 0)
    found, wanted = (
        (mixed, *torch.autograd.grad(mixed, (q, k, v), upstream))
        for mixed in (attend(q, k, v), expected)
    )
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-4)


def test_a_second_derivative_is_refused_in_single_precision_and_right_in_double():
    with seeded(0):
        q = torch.randn(3, 2, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(attend(q, q, q).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.sum().backward()
    assert torch.autograd.gradgradcheck(lambda x: attend(x, x, x), q.double())


def test_a_nan_is_not_hidden():
    q = torch.ones(3, 2, 4)
    k = q.clone()
    k[1, 0, 2] = torch.nan
    assert attend(q, k, q).isnan().all(dim=(0, 1)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("wanted", [slice(None), slice(3, 4)])
@torch.no_grad()
def test_a_block_is_rotary_attention_and_a_network(wanted):
    with seeded(0):
        block, x = StockBlock(window=7, heads=3, head_size=4), torch.randn(7, 5, 12)
    q, k, v = block.qkv(block.norm1(x)).view(7, 5, 3, 3, 4).permute(2, 1, 3, 0, 4)
    q, k = (torch.einsum("bhtd,tde->bhte", part, block.turns) for part in (q, k))
    stream = x + block.out(scaled_dot_product_attention(q, k, v).permute(2, 0, 1, 3).flatten(2))
    expected = stream + block.feed(block.norm2(stream))
    torch.testing.assert_close(block(x, wanted), expected[wanted])


@pytest.mark.parametrize("radius", [0, 1, 2, 8])
def test_cnn_sees_exactly_its_window(radius):
    task = Task(n=8, seed=0, device="cpu", a_dagger=1, noise=1, radius=0, channels=2, outputs=2)
    with seeded(0):
        model = DilatedCNN(replace(task, radius=radius), 64)
        x = torch.rand(1, 2 * radius + 2, 2, requires_grad=True)
    model(x)[0, 0].backward()
    assert x.grad[0].any(dim=1).tolist() == [True] * (2 * radius + 1) + [False]
    plain = x.mT
    for dilation, taps in zip(model.dilations, model.taps, strict=True):
        kernel = taps.weight.unflatten(1, (3, -1)).mT
        plain = torch.conv1d(plain, kernel, taps.bias, dilation=dilation).relu()
    torch.testing.assert_close(model(x), model.head(plain.mT)[..., 0])


@torch.no_grad()
def test_a_gated_convolution_is_a_recurrence_in_each_direction():
    with seeded(0):
        block, x = StateSpaceBlock(window=6, width=3, states=2).double(), torch.randn(4, 6, 3)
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
