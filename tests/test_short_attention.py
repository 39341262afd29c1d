"""The stock transformer's attention, against torch's own."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from smoothrate._runkit.seeds import seeded
from smoothrate.estimators.baselines.short_attention import attend
from smoothrate.estimators.baselines.stock import StockBlock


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
