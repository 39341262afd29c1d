"""A GPU's steps: a replayed one beside an eager one, and a stack beside a single stock model."""

from collections.abc import Iterator
from functools import partial
from typing import cast

import torch

from benchmarks.addition import stock_step
from benchmarks.stock import StockTransformer
from benchmarks.timing import Disagreement, Setup, race, require_agreement, row
from grokadd.models.engines import TorchEngine
from grokadd.models.transformer import Transformer, build_model
from grokadd.runs.plan import resolve
from grokadd.runs.trainer import BLOCK, Lockstep, Trainer
from grokadd.runs.training import LARGEST_STACK
from grokadd.training.ranks import Ranks
from grokadd.training.stack import Stack, capture_cuda_graph


def _trainer(device: str, seed: int = 0, graphs: bool = True) -> Trainer:
    plan = resolve({"recipe": "study", "steps": 10**5, "seed": seed})
    model = build_model(plan.model, plan.weights_seed).to(device)
    return Trainer(plan, TorchEngine(model), Ranks(torch.device(device)), graphs)


def graphs(setup: Setup) -> Iterator[list[str]]:
    replayed, eager = _trainer(setup.device), _trainer(setup.device, graphs=False)
    ours, peer = race(setup.rounds, replayed.train_block, eager.train_block)
    if not cast(Stack, replayed.stepper).replays:
        raise Disagreement("the step was not replayed, so it would be timed against itself")
    require_agreement("loss", abs(ours.output.item() / peer.output.item() - 1), 1e-2)
    yield row(f"{BLOCK} study steps, as a CUDA graph", "eager steps", ours, peer, None)


def many_seeds(setup: Setup, count: int = LARGEST_STACK) -> Iterator[list[str]]:
    """Ours draws and sends its batches on the clock; the peer reuses one that is on the device."""
    trainers = [_trainer(setup.device, seed) for seed in range(count)]
    lockstep = Lockstep(trainers, capture_cuda_graph if setup.device == "cuda" else None)
    stock = StockTransformer(cast(Transformer, trainers[0].model)).to(setup.device)
    adam = torch.optim.AdamW(stock.parameters(), 1e-4, fused=True)
    tokens = torch.from_numpy(trainers[0].next_steps()[0].batch.tokens).long().to(setup.device)
    ours, peer = race(
        setup.rounds,
        partial(lockstep.train_block, trainers),
        partial(stock_step, stock, adam, tokens, answer_only=True),
    )
    work = f"{BLOCK} study steps of {count} seeds, as a stack"
    yield row(work, "stock layers, a model at a time", ours, peer, 20, scale=count * BLOCK)
