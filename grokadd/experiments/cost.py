"""What a run will cost, for `--dry-run`."""

import time

import torch

from grokadd.config.settings import Plan
from grokadd.models.engines import open_engine
from grokadd.training.ranks import Ranks
from grokadd.training.trainer import Trainer, model_for

_LIBRARIES = 600 * 2**20  # bytes that torch, numba and the problems take
_SCORING_COST = 40_000  # the final test costs about as much as training on this many problems


def estimate_cost(plan: Plan, device: str, threads: int) -> tuple[float, float]:
    """Seconds, from timing a few real steps, and bytes, from counting."""
    settings, batch = plan.settings, plan.recipe.batch
    model = model_for(plan).to(device)
    with open_engine(model, threads) as engine:
        trainer = Trainer(plan, engine, Ranks(torch.device(device)))
        trainer.train_block(limit=2).item()  # compiles, and grows the scratch memory
        trainer.progress.step, start = 0, time.perf_counter()
        trainer.train_block(limit=3).item()
        step_seconds = (time.perf_counter() - start) / trainer.progress.step
    parameters = sum(parameter.numel() for parameter in model.parameters())
    at_once = batch if device == "cuda" else min(batch, 128 * threads)
    floats = parameters * (6 + batch / 128) + at_once * 10 * 60 * settings.width * settings.layers
    return step_seconds * (plan.steps + _SCORING_COST / batch), _LIBRARIES + 4 * floats
