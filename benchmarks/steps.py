"""A training step on addition, beside stock layers, `torch.compile` and JAX.

All take the same model from the same weights, with the same batches and optimiser.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import cast

import torch

from benchmarks.addition import open_trainer, stock_step
from benchmarks.stock import StockTransformer
from benchmarks.timing import Setup, Skipped, race, require_agreement, require_package, row
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.transformer import Transformer, build_model
from grokadd.runs.plan import resolve
from grokadd.runs.trainer import BLOCK, Trainer
from grokadd.runs.user_code import user_code
from grokadd.training.ranks import Ranks
from smoothrate._runkit.threads import core_count

Block = Callable[[], float]  # takes ten steps, and returns their summed mean losses

# The masks differ, so with dropout the losses agree only roughly.
_TOLERANCE = {"paper-short": 2e-2, "study": 1e-3}


def _grokfast() -> Callable[[torch.nn.Module, int], None]:
    means: dict[str, torch.Tensor] = {}

    def apply(model: torch.nn.Module, step: int) -> None:
        for name, weight in model.named_parameters():
            assert weight.grad is not None
            means[name] = means.get(name, weight.grad).lerp(weight.grad, 0.02)
            weight.grad = weight.grad + 2 * means[name]

    return apply


OWN_PARTS = user_code(None, None, optimizer=torch.optim.AdamW, gradient_filter=_grokfast)


def _on_threads(threads: int, block: Block) -> Block:
    def work() -> float:
        torch.set_num_threads(threads)  # our engine holds the caller's at 1
        loss = block()
        torch.set_num_threads(1)
        return loss

    return work


def _stock(trainer: Trainer, setup: Setup) -> Block:
    if (settings := trainer.plan.optimizer).optimizer != "adamw":
        raise Skipped("stock layers are trained by AdamW")
    model = StockTransformer(cast(Transformer, trainer.model)).to(setup.device)
    adam = torch.optim.AdamW(model.parameters(), settings.lr, fused=True)

    def block() -> float:
        steps = trainer.next_steps()
        trainer.progress.step += len(steps)
        batches = (torch.from_numpy(step.batch.tokens).long().to(setup.device) for step in steps)
        return float(sum(stock_step(model, adam, tokens, answer_only=False) for tokens in batches))

    return _on_threads(setup.threads, block)


def _compiled(trainer: Trainer, setup: Setup) -> Block:
    """The layers are compiled one by one, so that all of them share one compilation."""
    if setup.device != "cpu" or not any(map(shutil.which, ("g++", "clang++", "cl"))):
        raise Skipped("torch.compile is timed on a CPU, and needs a C++ compiler")
    for layer in trainer.model.get_submodule("layers").children():
        layer.compile(dynamic=False, fullgraph=True)
    return _on_threads(setup.threads, lambda: trainer.train_block().item())


def _jax(trainer: Trainer, setup: Setup) -> Block:
    require_package("jax")
    if setup.device != "cpu" or setup.threads != core_count():
        raise Skipped("JAX is timed on a CPU, and takes every core")
    from benchmarks.jax_model import JaxSteps

    return JaxSteps(trainer).train_block


_PEERS = {
    "stock layers, padded to the longest": (_stock, 4),
    "torch.compile": (_compiled, 2),
    "JAX jit": (_jax, 2),
}


def _rows(setup: Setup, recipe: str, width: int, layers: int) -> Iterator[list[str]]:
    settings = {"recipe": recipe, "width": width, "layers": layers, "steps": 10**5}
    plan, peers = resolve(settings), {}
    for name, (make, _) in _PEERS.items():
        model = build_model(plan.model, plan.weights_seed)
        with suppress(Skipped):
            peers[name] = make(Trainer(plan, TorchEngine(model), Ranks(torch.device("cpu"))), setup)
    with open_trainer(setup, **settings) as trainer:
        ours, *others = race(
            3 * setup.rounds, lambda: trainer.train_block().item(), *peers.values()
        )
    for timing in (ours, *others):
        timing.seconds = [seconds / BLOCK for seconds in timing.seconds]
    for name, peer in zip(peers, others, strict=True):
        require_agreement(name, abs(ours.output / peer.output - 1), _TOLERANCE[recipe])
        yield row(f"{recipe} step at ({width}, {layers})", name, ours, peer, _PEERS[name][1])


def with_dropout(setup: Setup) -> Iterator[list[str]]:
    for width in (64, 32):
        yield from _rows(setup, "paper-short", width, 4)


def with_own_parts(setup: Setup) -> Iterator[list[str]]:
    """The peer is spared the filter, and has torch's fused AdamW."""
    plan, ranks = resolve({"recipe": "paper-short"}, user=OWN_PARTS), Ranks(torch.device("cpu"))
    mine, theirs = (build_model(plan.model, plan.weights_seed) for _ in range(2))
    stock = _stock(Trainer(resolve({"recipe": "paper-short"}), TorchEngine(theirs), ranks), setup)
    with open_engine(mine, setup.threads) as engine:
        ours, peer = race(3 * setup.rounds, Trainer(plan, engine, ranks).train_block, stock)
    for timing in (ours, peer):
        timing.seconds = [seconds / BLOCK for seconds in timing.seconds]
    work = "paper-short step at (64, 4), with your optimiser and filter"
    yield row(work, "stock layers, padded to the longest", ours, peer, 2.5)


def with_muon(setup: Setup) -> Iterator[list[str]]:
    for width, layers in ((64, 4), (32, 16)):
        yield from _rows(setup, "study", width, layers)
