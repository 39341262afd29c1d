"""Modular addition: a full-batch step beside torch's stock layers, and the time to grok."""

from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import grokadd as ga
from benchmarks.steps import OWN_PARTS
from benchmarks.timing import Setup, clock, race, require_agreement, row, show_seconds
from grokadd.models.engines import open_engine
from grokadd.models.transformer import Transformer, build_model
from grokadd.runs.plan import resolve
from grokadd.runs.run import learning_curves
from grokadd.runs.trainer import Trainer
from grokadd.training.ranks import Ranks
from smoothrate._runkit.threads import limit_threads

GROKKING_COLUMNS = (
    "modular-fast",
    "99% in training",
    "99% on test",
    "kind",
    "collapses",
    "final test",
    "time to 99% on test",
    "whole run",
    "target",
)
_LEARNED, _MOST_SECONDS = 0.99, 60


class StockModular(nn.Module):
    """The same mathematics, with a copy of the model's weights in the same order."""

    def __init__(self, model: Transformer) -> None:
        super().__init__()
        config, width = model.config, model.config.width
        self.positions = nn.Parameter(torch.empty(config.max_length, width))
        self.embedding = nn.Embedding(config.vocabulary, width)
        self.attention = nn.MultiheadAttention(width, config.heads, bias=False, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, config.ffn_width), nn.ReLU(), nn.Linear(config.ffn_width, width)
        )
        self.head = nn.Linear(width, config.vocabulary, bias=False)
        for mine, theirs in zip(self.parameters(), model.parameters(), strict=True):
            mine.data = theirs.detach().clone()

    def summed_loss(self, tokens: Tensor) -> Tensor:
        """`tokens` is (problems, 4): `a b = c`."""
        x = self.embedding(tokens[:, :3]) + self.positions[:3]
        later = torch.ones(3, 3, dtype=torch.bool, device=x.device).triu(1)
        x = x + self.attention(x, x, x, attn_mask=later, need_weights=False, is_causal=True)[0]
        logits = self.head(x + self.mlp(x))[:, -1]
        return functional.cross_entropy(logits.double(), tokens[:, 3], reduction="sum")


def step(setup: Setup) -> Iterator[list[str]]:
    plan = resolve({"recipe": "modular"})
    recipe, model = plan.optimizer, build_model(plan.model).to(setup.device)
    model.precise_loss = True
    stock = StockModular(model)
    options: dict[str, Any] = {"betas": (0.9, recipe.beta2), "weight_decay": recipe.weight_decay}
    adam = torch.optim.AdamW(stock.parameters(), recipe.lr, fused=True, **options)
    sequences = plan.task.encode(plan.problems("train")["all"])
    tokens = torch.from_numpy(sequences.tokens).long().to(setup.device)

    def stock_step() -> float:
        with limit_threads(setup.threads):  # our engine holds torch to one thread while it is open
            adam.zero_grad()
            (loss := stock.summed_loss(tokens) / len(tokens)).backward()
            adam.step()
        return loss.item()

    with open_engine(model, setup.threads) as engine:
        trainer = Trainer(plan, engine, Ranks(torch.device(setup.device)))
        ours, peer = race(setup.rounds, lambda: trainer.train_block(limit=1).item(), stock_step)
        require_agreement("the first loss", abs(ours.output - peer.output), 1e-4)
        yield row("modular step, p = 113, full batch", "stock layers", ours, peer, 7)
        own = resolve({"recipe": "modular"}, user=OWN_PARTS)
        trainer = Trainer(own, engine, Ranks(torch.device(setup.device)))
        ours, peer = race(setup.rounds, lambda: trainer.train_block(limit=1).item(), stock_step)
    yield row("the same, with your optimiser and filter", "stock layers", ours, peer, 7)


def _first_learned(steps: list[float], accuracies: list[float]) -> int | None:
    return next((int(s) for s, a in zip(steps, accuracies, strict=True) if a >= _LEARNED), None)


def _grokking_row(setup: Setup, seed: int) -> list[str]:
    reached: dict[int | None, float] = {}
    with TemporaryDirectory() as folder:
        start = clock()
        run = ga.train(
            folder,
            recipe="modular-fast",
            seed=seed,
            device=setup.device,
            threads=setup.threads,
            progress=False,
            on_eval=lambda evaluation: reached.update({evaluation["step"]: clock() - start}),
        )
        whole = clock() - start
    curves = learning_curves(run, run.task.groups)
    found = ga.measure_grokking(curves["step"], curves["train"], curves["test"])
    learned = [_first_learned(curves["step"], curves[split]) for split in ("train", "test")]
    seconds = reached.get(learned[1], float("inf"))
    met = found.kind == "delayed" and not found.collapses and seconds < _MOST_SECONDS
    return [
        f"seed {seed}",
        *("never" if step is None else f"step {step:,}" for step in learned),
        found.kind,
        str(len(found.collapses)),
        f"{curves['test'][-1]:.2%}",
        show_seconds(seconds),
        show_seconds(whole),
        f"{_MOST_SECONDS} s, {'met' if met else 'MISSED'}",
    ]


def time_to_grok(setup: Setup) -> Iterator[list[str]]:
    """Whole runs, with their evaluations and checkpoints on the clock."""
    return (_grokking_row(setup, seed) for seed in range(5))
