"""A full-batch step of the modular recipe, beside torch's stock layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.timing import Setup, race, require_agreement, row
from grokadd.config.plan import resolve
from grokadd.models.engines import open_engine
from grokadd.models.transformer import Transformer, build_model
from grokadd.training.ranks import Ranks
from grokadd.training.trainer import Trainer
from smoothrate._runkit.threads import limit_threads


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
    recipe, model = plan.recipe, build_model(plan.model_config).to(setup.device)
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
