"""The kernels of the piecewise study, beside plain PyTorch, on one thread as in a worker."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.timing import Setup, race, require_agreement, row
from smoothrate._runkit.seeds import seeded
from smoothrate._runkit.threads import flushed_denormals, limit_threads
from smoothrate.estimators.options import ReluOptions
from smoothrate.estimators.relu.ranking import Ranking
from smoothrate.estimators.relu.ranking_descent import FusedGradient, PlainGradient
from smoothrate.estimators.short_attention import attend

_BATCH = 256


def _ranking(setup: Setup, tokens: int, reach: int) -> list[str]:
    windows, labels = torch.randn(_BATCH, tokens + 2 * reach, 2), torch.randn(_BATCH)
    gradients = []
    for kind in (FusedGradient, PlainGradient):
        ranking = Ranking(2, reach, 4, ReluOptions(), seed=0)
        ranking.measure_basis(windows)
        gradients.append(partial(kind(ranking, windows, labels), np.arange(_BATCH)))
        gradients[-1]()  # loads the kernel
    ours, peer = race(setup.rounds, *gradients)
    require_agreement("ranking", (ours.output - peer.output).norm() / peer.output.norm(), 1e-3)
    return row(
        f"gradient of the order, {tokens} tokens, reach {reach}", "autograd", ours, peer, None
    )


def _attention(setup: Setup) -> list[str]:
    """Each contestant gets the inputs in its own layout."""

    def by_query(way: Callable[..., Tensor], parts: Tensor) -> Tensor:
        *inputs, upstream = parts.detach().requires_grad_()
        return torch.autograd.grad(way(*inputs), inputs, upstream)[0]

    by_lane = torch.randn(4, 17, 4, 4 * _BATCH)
    by_token = by_lane.permute(0, 3, 1, 2).contiguous().unflatten(1, (_BATCH, 4))
    by_query(attend, by_lane)  # loads the kernels
    ours, peer = race(
        setup.rounds,
        partial(by_query, attend, by_lane),
        partial(by_query, partial(scaled_dot_product_attention, scale=1.0), by_token),
    )
    difference = ours.output.permute(2, 0, 1) - peer.output.flatten(0, 1)
    require_agreement("short attention", difference.abs().max().item(), 1e-3)
    return row("transformer-stock's attention, 17 tokens", "SDPA", ours, peer, None)


def against_torch(setup: Setup) -> Iterator[list[str]]:
    with limit_threads(1), flushed_denormals(), seeded(0):
        rows = [_ranking(setup, 17, 0), _ranking(setup, 65, 1), _attention(setup)]
    yield from rows
