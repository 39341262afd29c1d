"""Figures without a peer: growth with the size of the job, use of the machine, start-up."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import smoothrate as sr
from benchmarks.addition import open_trainer
from benchmarks.fourier import DEFAULT, Case
from benchmarks.rate import attention_pass
from benchmarks.timing import Setup, race, show_seconds
from grokadd.models.fused.network import pack
from grokadd.tasks.tokens import VOCABULARY
from smoothrate._runkit.threads import limit_threads
from smoothrate.estimators.options import SearchOptions
from smoothrate.estimators.searched.spline import Schedule, matern_modes, train_spline
from smoothrate.networks import windowed_attention

GROWTH_COLUMNS = ("ten times the", "time", "ratio", "peak MiB")
SHARE_COLUMNS = ("training step", "time", "GFLOP/s", "of the machine's")
START_COLUMNS = ("start-up", "result")
_HEADS, _MODES, _KNOTS, _WIDTH, _BATCH = 3, 92, 185, 32, 2048  # the default fit at n = 2¹⁶
_COMMANDS = ("smoothrate.rate_experiment", "smoothrate.theory", "smoothrate.fit_curve",
             "grokadd.run", "grokadd.ask", "grokadd.study", "grokadd.helix",
             "grokadd.explain")  # fmt: skip
_COMPILATIONS = """
import smoothrate as sr
from smoothrate.spaces import fourier
sr.sample_data(sr.sample_target(sr.Mixed([[1]]), 4), 9)
print(sum(fourier._combine.stats.cache_misses.values()))
"""


def _spline_fit(n: int, steps: int, device: str) -> Callable[[], object]:
    z = np.random.default_rng(0).random((n, _HEADS), np.float32)
    schedule = Schedule(
        modes=matern_modes(1.0, 0.3, _MODES, _KNOTS), width=_WIDTH, steps=steps, batch=_BATCH,
        lr=0.02, penalty=1e-4, rounding=0.6, head_power=1.0, band_power=0.3, pooling=0,
        options=SearchOptions(),
    )  # fmt: skip
    return partial(
        train_spline, z, np.sin(6 * z[:, 0]), schedule, 0, None if device == "cpu" else device
    )


def _piecewise_sample(radius: int) -> Callable[[], object]:
    space = sr.Piecewise(sr.Mixed.from_offsets([1, 1.5], radius=radius))
    return partial(sr.sample_data, sr.sample_target(space, 6), 10_000)


def growth(setup: Setup) -> Iterator[list[str]]:
    jobs: dict[str, Callable[[int], Callable[[], object]]] = {
        "points, from 10⁵": lambda k: Case(DEFAULT, 10**4, k * 10**5).ours,
        "terms, from 10⁴": lambda k: Case(DEFAULT, k * 10**4, 10**5).ours,
        "length, from 4,096": lambda k: attention_pass(windowed_attention, k * 4096, setup.device),
        "piecewise radius, from 26": lambda k: _piecewise_sample(k * 26),
        "n, from 2¹⁴, at 32 epochs": lambda k: _spline_fit(k * 2**14, k * 256, setup.device),
    }
    for name, job in jobs.items():
        with limit_threads(1 if name.startswith("n,") else setup.threads):
            job(1)()
            small, large = race(setup.rounds, job(1), job(10))
        yield [
            name,
            f"{show_seconds(small.median)} to {show_seconds(large.median)}",
            f"{large.median / small.median:.1f}×",
            f"{small.peak / 2**20:.0f} to {large.peak / 2**20:.0f}",
        ]


def _share_row(
    name: str, step: Callable[[], object], steps: int, flops: float, setup: Setup
) -> list[str]:
    """Beside a large square product on the same threads, in the same rounds."""
    square = torch.ones(2048, 2048, device=setup.device)

    def product() -> None:
        with limit_threads(setup.threads):
            square @ square

    ours, peak = race(setup.rounds, step, product, at_least=1)
    rate, best = steps * flops / ours.median / 1e9, 2 * 2048**3 / peak.median / 1e9
    return [
        name,
        show_seconds(ours.median / steps),
        f"{rate:.0f}",
        f"{rate / best:.0%} of {best:.0f}",
    ]


def shares(setup: Setup) -> Iterator[list[str]]:
    """Only products that are needed count: none for padding or for a shared prefix."""
    for name, batch in (("paper", 512), ("fast", 352)):
        with open_trainer(setup, recipe=name, batch=batch, steps=10**5) as trainer:
            recipe = trainer.plan.settings
            rows = pack(trainer.next_steps(1)[0].batch, share=not recipe.dropout)
            squares = 39 if name == "fast" else 36  # post-norm reads its first qkv from tables
            last_layer = rows.scored * (9 * 64**2 + 64 * VOCABULARY)
            weights = len(rows.token) * squares * 64**2 + last_layer
            muon = 4 * 5 * 2 * 30 * 64**3 if recipe.optimizer == "muon" else 0
            step = partial(trainer.train_block, 1)
            yield _share_row(f"addition, {name}, batch {batch}", step, 1, 6 * weights + muon, setup)
    flops = 4 * _HEADS * _KNOTS * _MODES * _WIDTH + _BATCH * _WIDTH * (8 * _HEADS + 6)
    with limit_threads(1):
        fit, alone = _spline_fit(2**16, 1000, setup.device), Setup(setup.device, 1, setup.rounds)
        yield _share_row("rate fit at n = 2¹⁶, one core", fit, 1000, flops, alone)


def start_up(setup: Setup) -> Iterator[list[str]]:
    def python(*arguments: str) -> str:
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, check=True
        )
        return done.stdout.strip()

    timings = race(setup.rounds, *(partial(python, "-m", name, "--help") for name in _COMMANDS))
    yield ["--help, the slowest command", show_seconds(max(timing.median for timing in timings))]
    python("-c", _COMPILATIONS)
    yield ["compilations of the Fourier kernel in a second process", python("-c", _COMPILATIONS)]
