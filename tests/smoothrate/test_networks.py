"""The paper's class of transformers, against its formulas."""

import math

import pytest
import torch

from smoothrate._runkit.seeds import seeded
from smoothrate.networks import Block, Transformer, plain_attention, windowed_attention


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
