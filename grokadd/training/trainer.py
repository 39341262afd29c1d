"""Updates and evaluations. No I/O: `experiment.py` decides when to save."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grokadd.analysis.helix_fit import helix_r2
from grokadd.analysis.scoring import cell_counts, mark, mean_loss
from grokadd.config.settings import Plan
from grokadd.models.engines import Engine
from grokadd.models.transformer import Transformer, build_model
from grokadd.storage.checkpoints import Checkpoint, Progress, Tensors
from grokadd.tasks.names import CELLS
from grokadd.tasks.problems import (
    Task,
    cell_index,
    first_of_each_cell,
    in_cells,
    scored_span,
    split_problems,
)
from grokadd.tasks.tokens import NUMBER_TOKENS
from grokadd.training.optimizer import Optimizer
from grokadd.training.ranks import Ranks
from grokadd.training.sampling import make_sampler
from smoothrate._runkit.seeds import derive_seed

BLOCK = 10  # steps between two looks at the loss and at signals
PROBES = 200  # problems of each cell and split, at an evaluation
STOP_EPOCHS, STOP_GAIN = 50, 1e-5


def model_for(plan: Plan) -> Transformer:
    settings, recipe = plan.settings, plan.recipe
    seed = derive_seed(settings.seed, "weights")
    return build_model(settings.width, settings.layers, recipe.architecture, recipe.dropout, seed)


def task_for(plan: Plan) -> Task:
    return Task(plan.settings.operation, plan.settings.tokens)


def splits_for(plan: Plan) -> dict[str, Any]:
    """Training problems are those of the chosen cells; validation and test cover all nine."""
    splits = split_problems(plan.settings.split_seed, plan.settings.train_fraction)
    return splits | {"train": in_cells(splits["train"], plan.settings.cells)}


def has_stalled(losses: list[float], window: int) -> bool:
    """Whether the last `window` losses improve on the `window` before by less than `STOP_GAIN`."""
    if len(losses) < 2 * window:
        return False
    return bool(np.mean(losses[-2 * window : -window]) - np.mean(losses[-window:]) < STOP_GAIN)


class _Objective(nn.Module):
    """The loss as a module that owns the parameters, which is what DDP wraps."""

    def __init__(self, engine: Engine, answer_only: bool) -> None:
        super().__init__()
        self.model, self.engine, self.answer_only = engine.model, engine, answer_only

    def forward(self, tokens: Any, seed: int, offset: int) -> Tensor:
        return self.engine.summed_loss(tokens, self.answer_only, seed, offset)


class Trainer:
    def __init__(self, plan: Plan, engine: Engine, ranks: Ranks) -> None:
        self.plan, self.recipe, self.engine, self.ranks = plan, plan.recipe, engine, ranks
        self.model, self.task, self.splits = engine.model, task_for(plan), splits_for(plan)
        self.optimizer = Optimizer(self.model, self.recipe)
        self.progress = Progress()
        self.embeddings: Tensors = {}
        self._probes = {name: first_of_each_cell(ids, PROBES) for name, ids in self.splits.items()}
        self._sizes = {
            name: np.bincount(cell_index(ids), minlength=len(CELLS))
            for name, ids in self.splits.items()
        }
        self._phase = 0

    def checkpoint(self) -> Checkpoint:
        weights = dict(self.model.state_dict())
        return Checkpoint(self.progress, weights, self.optimizer.tensors(), self.embeddings)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.model.load_state_dict(checkpoint.weights)
        self.optimizer.restore(checkpoint.optimizer)
        self.progress, self.embeddings = checkpoint.progress, checkpoint.embeddings

    def _enter_phase(self) -> None:
        plan = self.plan
        phase = 2 if 0 < plan.phase_change <= self.progress.step else 1
        if phase == self._phase:
            return
        self._phase = phase
        ids = self.splits["train"]
        if self.progress.step < plan.phase_change:
            ids = in_cells(ids, plan.first_cells)
        seed = derive_seed(plan.settings.seed, "batches", phase)
        self._sampler = make_sampler(ids, self.recipe, seed)
        self.model.embedding.requires_grad_(phase == 1 or plan.settings.curriculum != "frozen")
        self._objective = nn.Module()  # the old wrapper must drop its hooks first
        self._objective = self.ranks.wrap(_Objective(self.engine, self.recipe.answer_only))

    def _block_end(self) -> int:
        step, plan = self.progress.step, self.plan
        marks = [(step // size + 1) * size for size in (BLOCK, plan.eval_every)]
        return min(mark for mark in (*marks, plan.phase_change, plan.steps) if mark > step)

    def train_block(self, limit: int = BLOCK) -> Tensor:
        """Take the next few steps. Returns this rank's part of their summed mean losses."""
        self._enter_phase()
        steps = range(self.progress.step, self._block_end())[:limit]
        origin = self.plan.phase_change if self._phase == 2 else 0
        ids = np.stack([self._sampler.batch(step - origin) for step in steps])
        first, stop = scored_span(self.task.sequences()[ids.ravel()], self.recipe.answer_only)
        scored = (stop - first).reshape(ids.shape).sum(axis=1).tolist()
        mine = self.ranks.share(self.recipe.batch)
        batches = self.engine.batches(self.task, ids[:, mine])
        losses = []
        for step, tokens, count in zip(steps, batches, scored, strict=True):
            seed = derive_seed(self.plan.settings.seed, "dropout", step)
            loss = self._objective(tokens, seed, mine.start) / count
            (loss * self.ranks.count).backward()  # DDP averages over ranks, and we need the sum
            self.optimizer.step(self.recipe.rate_at(step, self.plan.steps), self.engine.each)
            losses.append(loss.detach())
        self.progress.step = steps.stop
        return torch.stack(losses).sum()

    def record_loss(self, loss: float) -> None:
        self.progress.losses.append(loss)
        weights = torch.stack([parameter.detach().sum() for parameter in self.model.parameters()])
        if not math.isfinite(loss + weights.sum().item()):
            self.progress.ending = "diverged"

    @property
    def evaluation_due(self) -> bool:
        step, plan = self.progress.step, self.plan
        due = step % plan.eval_every == 0 or step in (plan.phase_change, plan.steps)
        return due and self.progress.ending is None

    def evaluate(self) -> Progress:
        """Add a row to the history, and note whether the run ends here."""
        progress, plan = self.progress, self.plan
        since = progress.step - (progress.history[-1]["step"] if progress.history else 0)
        embedding = self.model.embedding.weight.detach()[:NUMBER_TOKENS].cpu().clone()
        row: dict[str, Any] = {
            "step": progress.step,
            "epoch": progress.step / plan.epoch_steps,
            "phase": self._phase,
            "loss": sum(progress.losses) / since,
            "helix_r2": helix_r2(embedding) if embedding.diff(dim=0).any() else 0.0,
        }
        for name, ids in self._probes.items():
            cells = cell_counts(ids, mark(self.engine, self.task, ids))
            sizes = [self._sizes[name][CELLS.index(cell)] for cell in cells]
            rates = [count["correct"] / count["total"] for count in cells.values()]
            row[name] = {"accuracy": float(np.average(rates, weights=sizes)), "cells": cells}
        if self.recipe.early_stop:
            ids = in_cells(self.splits["validation"], plan.settings.cells)
            loss = mean_loss(self.engine, self.task, ids, self.recipe.answer_only)
            if not math.isfinite(loss):
                progress.ending = "diverged"
                return progress
            row["validation"]["loss"] = loss
        progress.losses = []
        progress.history.append(row)
        self.embeddings[str(progress.step)] = embedding
        if progress.step == plan.steps:
            progress.ending = "finished"
        elif self.recipe.early_stop:
            rows = [row for row in progress.history if row["step"] > plan.phase_change]
            window = max(1, round(STOP_EPOCHS * max(1, plan.epoch_steps) / plan.eval_every))
            if has_stalled([row["validation"]["loss"] for row in rows], window):
                progress.ending = "stopped early"
        return progress
