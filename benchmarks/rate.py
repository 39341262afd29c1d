"""Windowed attention and the rate sweep, beside plain PyTorch."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.fourier import DEFAULT
from benchmarks.timing import Setup, Timing, race, require_agreement, row, seconds_of, watch_memory
from smoothrate._runkit.threads import limit_threads
from smoothrate.estimators.interface import Task
from smoothrate.estimators.options import SearchOptions, TransformerOptions
from smoothrate.estimators.searched.transformer import SearchedTransformer
from smoothrate.estimators.trained.transformer import TrainedTransformer
from smoothrate.measure import measure_rate
from smoothrate.networks import windowed_attention
from smoothrate.spaces.targets import sample_data
from smoothrate.sweeps.settings import Settings
from smoothrate.sweeps.spec import resolve
from smoothrate.sweeps.suite import PROBLEMS

LENGTH, RADIUS, HEADS, SIZE = 4096, 8, 8, 16
_REPEATS = 4


def attention_pass(attend: Callable[..., Tensor], length: int, device: str) -> Callable[[], Tensor]:
    """Forward and backward, on the same inputs for every `attend`."""
    generator, keys = torch.Generator().manual_seed(0), length + 2 * RADIUS
    q, k, v, d_out = (
        (0.5 * torch.randn(1, HEADS, count, SIZE, generator=generator)).to(device).requires_grad_()
        for count in (length, keys, keys, length)
    )

    def work() -> Tensor:
        return torch.autograd.grad(attend(q, k, v), (q, k, v), d_out)[1]

    return work


def _unfolded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    keys, values = (part.unfold(2, 2 * RADIUS + 1, 1) for part in (k, v))
    weights = torch.einsum("bhid,bhidw->bhiw", q, keys).softmax(-1)
    return torch.einsum("bhiw,bhidw->bhid", weights, values)


def attention(setup: Setup) -> Iterator[list[str]]:
    lag = torch.arange(LENGTH + 2 * RADIUS) - torch.arange(LENGTH)[:, None]
    band = torch.where((lag >= 0) & (lag <= 2 * RADIUS), 0, -torch.inf).to(setup.device)
    masked = partial(scaled_dot_product_attention, attn_mask=band, scale=1.0)
    attention_pass(windowed_attention, 2, setup.device)()  # loads the kernels
    passes = (
        attention_pass(way, LENGTH, setup.device) for way in (windowed_attention, masked, _unfolded)
    )
    ours, *peers = race(setup.rounds, *passes)
    for peer, name, target in zip(
        peers, ("band-masked SDPA", "unfold, einsum"), (10, 2), strict=True
    ):
        require_agreement(name, (ours.output - peer.output).abs().max().item(), 1e-4)
        yield row(f"attention, length {LENGTH:,}, U = {RADIUS}", name, ours, peer, target)


def sweep(setup: Setup) -> Iterator[list[str]]:
    """Whole calls, the start of workers included. The peer gets a worker on every core too."""
    workers = setup.threads if setup.device == "cpu" else None
    contestants = [
        ("transformer", Timing()),
        (partial(SearchedTransformer, options=SearchOptions(), eager=True), Timing()),
    ]

    def fit_all(factory: object, timing: Timing) -> None:
        estimators: dict = {"it": factory}
        result = measure_rate(
            DEFAULT,
            estimators,
            repeats=_REPEATS,
            workers=workers,
            device=setup.device,
            progress=False,
        )
        timing.output = np.array([point["risk"] for point in result["it"].points], dtype=float)

    for _ in range(setup.rounds):
        for factory, timing in contestants:
            with watch_memory(timing, pause=0.25):
                timing.seconds.append(seconds_of(partial(fit_all, factory, timing)))
    (_, ours), (_, peer) = contestants
    require_agreement("sweep", np.abs(ours.output / peer.output - 1).max(), 0.02)
    yield row(f"rate sweep, {_REPEATS * len(Settings.sizes)} fits", "eager PyTorch", ours, peer, 3)


def _whole_fit(task: Task, sample: tuple[Any, Any], way: str) -> float:
    """Returns the first stage's loss, since later stages magnify rounding."""
    estimator = TrainedTransformer(task, TransformerOptions(), eager=way != "fused")
    if way == "compiled":
        estimator.model.compile(dynamic=False)
    estimator.fit(*sample)
    return estimator.history[0]["loss"]


def trained(setup: Setup) -> Iterator[list[str]]:
    """Whole fits on one thread, as a worker makes them. Only the gradient differs between ways.

    Compiling is not timed, though torch would do it anew for each size of a sweep.
    """
    peers = {"eager": ("eager PyTorch", 5)}
    if shutil.which("c++"):
        peers["compiled"] = ("torch.compile", 2)
    for problem, n in (("additive", 8192), ("moving", 2048), ("long", 512), ("wide", 512)):
        target = resolve(PROBLEMS[problem]).draws.target(0)
        radius, channels = target.space.radius, target.space.channels
        task = Task(n=n, seed=0, device="cpu", radius=radius, channels=channels, outputs=1)
        fit = partial(_whole_fit, task, sample_data(target, n))
        with limit_threads(1):
            ours, *others = race(setup.rounds, *(partial(fit, way) for way in ("fused", *peers)))
        for (name, aim), peer in zip(peers.values(), others, strict=True):
            require_agreement(name, abs(peer.output / ours.output - 1), 0.01)
            yield row(f"transformer-trained on {problem}, n = {n:,}", name, ours, peer, aim)
