"""A run's updates, and when it evaluates and ends, alone or in step with others. It does no I/O."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from grokadd.models.engines import Engine, TorchEngine, precision_of
from grokadd.models.model import Model
from grokadd.models.stacked.choice import can_stack
from grokadd.models.transformer import Transformer
from grokadd.models.user_model import check_answers
from grokadd.runs.evaluation import Evaluator
from grokadd.runs.folder import Checkpoint, Evaluation, Progress, Tensors
from grokadd.runs.plan import RunPlan
from grokadd.runs.start import new_model
from grokadd.tasks.settings import SPLITS
from grokadd.tasks.splits import noisy_answers, stacked, trial_sequences
from grokadd.tasks.task import Answers, Marks, Problems, Sequences
from grokadd.training.optimizer import Optimizer
from grokadd.training.own_parts import OwnOptimizer, measure, schedule_factor
from grokadd.training.ranks import Ranks
from grokadd.training.sampling import make_sampler
from grokadd.training.stack import (
    Block,
    Capture,
    Stack,
    capture_cuda_graph,
    input_shape,
    table_of,
)
from grokadd.training.steps import AutogradStepper, Step, Stepper
from smoothrate._runkit.seeds import derive_seed, seeded

BLOCK = 10  # steps between two looks at the loss and at signals
# A look makes a GPU wait for the host, so a stack takes more steps, up to so many products.
LONGEST_BLOCK, _BLOCK_PRODUCTS = 100, 2**39
STOP_EPOCHS, STOP_GAIN = 50, 1e-5
_NOISE_POOL = 10_000  # training problems whose answers serve as noisy labels


def has_stalled(losses: list[float], window: int) -> bool:
    """Whether the last `window` losses improve on the `window` before by less than `STOP_GAIN`."""
    if len(losses) < 2 * window:
        return False
    return bool(np.mean(losses[-2 * window : -window]) - np.mean(losses[-window:]) < STOP_GAIN)


def _has_finite_losses(row: Evaluation) -> bool:
    losses = [scores.get("loss", 0) for scores in (row["train"], row["validation"], row["test"])]
    return math.isfinite(sum(losses) + row.get("restricted_loss", 0))


def _generalises(row: Evaluation, level: float | None) -> bool:
    held_out = row["validation"], row.get("unmirrored", row["test"])
    return level is not None and all(scores["accuracy"] >= level for scores in held_out)


class Trainer:
    def __init__(self, plan: RunPlan, engine: Engine, ranks: Ranks, graphs: bool = True) -> None:
        self.graphs = graphs
        self.plan, self.training, self.task = plan, plan.training, plan.task
        self.engine, self.model, self.ranks = engine, engine.model, ranks
        self.optimizer, user = Optimizer(self.model, plan.optimizer), plan.user
        if user.optimizer or user.gradient_filter:
            with seeded(derive_seed(self.training.seed, "parts")):
                parts = user.optimizer, user.gradient_filter
                self.optimizer = OwnOptimizer(self.model, plan.optimizer, *parts)
        self.progress = Progress(produced_by=plan.stamp())
        self.embeddings: Tensors = {}
        self.splits = {split: plan.problems(split) for split in SPLITS}
        self.evaluator = Evaluator(plan, engine, self.splits, self.labelled)
        self._phase = self._origin = 0
        self._full_batch: Sequences | None = None
        self.stepper: Stepper | None = None

    def checkpoint(self) -> Checkpoint:
        weights = dict(self.model.state_dict())
        return Checkpoint(self.progress, weights, self.optimizer.tensors(), self.embeddings)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.model.load_state_dict(checkpoint.weights)
        self.optimizer.restore(checkpoint.optimizer)
        self.progress, self.embeddings = checkpoint.progress, checkpoint.embeddings
        self.progress.produced_by = self.plan.stamp()

    def _enter_phase(self) -> None:
        plan = self.plan
        phase = 2 if 0 < self.training.phase_change <= self.progress.step else 1
        if phase == self._phase:
            return
        self._phase = phase
        cells = (
            plan.first_cells if self.progress.step < self.training.phase_change else plan.data.cells
        )
        self._origin = self.training.phase_change if phase == 2 else 0
        seed = derive_seed(self.training.seed, "batches", phase)
        self._data = replace(plan.data, cells=cells)
        self.sampler = make_sampler(self.task, self._data, self.training, seed, self._origin)
        if self.training.freeze_embedding or (phase == 2 and self.training.curriculum == "frozen"):
            self.model.embedding.requires_grad_(False)
        self.stepper = None  # it fixed what is frozen, and DDP must drop its hooks first

    def steps_ahead(self, limit: int) -> range:
        """The next steps, up to an evaluation or a look of the early stop."""
        self._enter_phase()
        step, intervals = self.progress.step, (self.training.eval_every, self.plan.check_every)
        marks = [(step // every + 1) * every for every in intervals if every]
        marks += [self.training.phase_change, self.plan.steps]
        return range(step, min(mark for mark in marks if mark > step))[:limit]

    @cached_property
    def _answer_pool(self) -> Answers:
        problems = stacked(self.splits["train"])
        return self.task.answers(problems[:: 1 + len(problems) // _NOISE_POOL])

    def labelled(self, problems: Problems) -> Sequences:
        """Training problems with the answers that they are trained on."""
        if not (share := self.training.label_noise):
            return self.task.encode(problems)
        seed = derive_seed(self.training.seed, "labels")
        answers = noisy_answers(self.task, problems, self._answer_pool, share, seed)
        return self.task.encode_with(problems, answers)

    def _scores_end(self, steps: range) -> Marks | None:
        """For each problem of these steps, whether its end token is scored; None if all are."""
        if (every := self.training.end_every) == 1 or self.task.end_token is None:
            return None
        return np.add.outer(steps, np.arange(self.training.batch)) % every == 0

    def _scored(self, problems: Problems) -> Sequences:
        return self.labelled(problems).scoring(self.training.answer_only)

    def _prepare(self, steps: range) -> list[Sequences]:
        problems = np.concatenate([self.sampler.batch(step - self._origin) for step in steps])
        block, size = self._scored(problems), self.training.batch
        if (turns := self._scores_end(steps)) is not None:
            block = block.scoring_last(turns.ravel())
        return [block[start : start + size] for start in range(0, len(block), size)]

    def _batches(self, steps: range) -> list[Sequences]:
        if self._full_batch is None and self.plan.trains_on_all_at_once:
            (self._full_batch,) = self._prepare(steps[:1])
        return self._prepare(steps) if self._full_batch is None else [self._full_batch] * len(steps)

    def _lr_at(self, step: int) -> float:
        settings, schedule = self.plan.optimizer, self.plan.user.schedule
        if schedule is None:
            return settings.lr_at(step, self.plan.steps)
        return settings.lr * schedule_factor(schedule, step, self.plan.steps)

    def next_steps(self, limit: int = BLOCK) -> list[Step]:
        """The next few steps. Whoever takes them adds their number to `progress.step`."""
        steps = self.steps_ahead(min(limit, BLOCK - self.progress.step % BLOCK))
        return [
            Step(
                batch=batch,
                dropout_seed=derive_seed(self.training.seed, "dropout", step),
                lr=self._lr_at(step),
                number=step,
            )
            for step, batch in zip(steps, self._batches(steps), strict=True)
        ]

    def next_block(self, count: int, length: int, tables: dict[object, Tensor]) -> Block:
        """`next_steps` for a stack. Runs that spell the same problems alike share a table."""
        steps, training = self.steps_ahead(count), self.training
        problems, rows = self.sampler.draw(
            range(steps.start - self._origin, steps.stop - self._origin)
        )
        turns, noise = self._scores_end(steps), training.label_noise
        key = self._data, training.answer_only, turns is None, noise and (noise, training.seed)
        if self.task.drawn or key not in tables:
            table = table_of(self._scored, problems, length, also_without_end=turns is not None)
            tables[key] = table.to(self.model.device)
        seed = derive_seed(training.seed, "dropout")
        return Block(
            table=tables[key],
            rows=rows if turns is None else rows + len(problems) * ~turns,
            seeds=[seed + step * training.batch for step in steps],
            rates=[self._lr_at(step) for step in steps],
        )

    @property
    def input_shape(self) -> tuple[int, int]:
        if self.training.label_noise:  # any answer may follow any prompt
            return self.training.batch, self.task.max_length - 1
        return input_shape(self.task, stacked(self.splits["train"]), self.training.batch)

    @property
    def _has_own_update(self) -> bool:
        return bool(self.plan.user.loss) or isinstance(self.optimizer, OwnOptimizer)

    @cached_property
    def lockstep(self) -> "Lockstep | None":
        """On a GPU a run is a stack of one, if it can be."""
        if self.ranks.device.type != "cuda" or self._has_own_update or not can_stack(self.model):
            return None
        return Lockstep([self], capture_cuda_graph if self.graphs else None)

    def _fastest_stepper(self) -> Stepper:
        engine, alone = self.engine, self.ranks.count == 1
        if self._has_own_update:
            return AutogradStepper(engine, self.optimizer, self.ranks, self.plan.user.loss)
        if alone and not isinstance(engine, TorchEngine):
            from grokadd.models.fused.engine import FusedEngine  # numba is slow to load
            from grokadd.training.fused_steps import FusedStepper

            if isinstance(engine, FusedEngine):
                return FusedStepper(engine, self.optimizer)
        return AutogradStepper(engine, self.optimizer, self.ranks)

    def train_block(self, limit: int = BLOCK) -> Tensor:
        """Take the next few steps. Returns this rank's part of their summed mean losses."""
        if self.lockstep:
            return self.lockstep.train_block([self], limit)[0]
        steps = self.next_steps(limit)
        if self.stepper is None:
            self.stepper = self._fastest_stepper()
        loss = self.stepper.take(steps)
        self.progress.step += len(steps)
        return loss

    def record_loss(self, loss: float) -> None:
        self.progress.losses.append(loss)
        self.progress.precisions = sorted({*self.progress.precisions, precision_of(self.model)})
        if self.stepper is not None:  # a stack looks at its own weights, without waiting
            weights = [parameter.detach().sum() for parameter in self.model.parameters()]
            loss += abs(torch.stack(weights).sum().item())
        if not math.isfinite(loss):
            self.progress.ending = "diverged"

    @property
    def epoch_ended(self) -> bool:
        """Whether the early stop needs the validation loss now."""
        step, every = self.progress.step, self.plan.check_every
        return bool(every) and step % every == 0 and self.progress.ending is None

    def note_epoch(self) -> Progress:
        """Take that loss alone, which costs far less than an evaluation."""
        progress, loss = self.progress, self.evaluator.validation_loss()
        if math.isfinite(loss):
            progress.epoch_losses.append((progress.step, loss))
            del progress.epoch_losses[: -2 * STOP_EPOCHS]
        else:
            progress.ending = "diverged"
        return progress

    @property
    def _has_stalled(self) -> bool:
        if not self.epoch_ended:
            return False
        noted, since = self.progress.epoch_losses, self.training.phase_change
        return has_stalled([loss for step, loss in noted if step > since], STOP_EPOCHS)

    @property
    def evaluation_due(self) -> bool:
        step, training = self.progress.step, self.training
        due = step % training.eval_every == 0 or step in (training.phase_change, self.plan.steps)
        return self.progress.ending is None and (due or self._has_stalled)

    @cached_property
    def _trial(self) -> tuple[Sequences, Model]:
        """Problems to try a user's model on, and a second model to open its weights in."""
        return trial_sequences(self.task), new_model(self.plan).to(self.model.device)

    def evaluate(self) -> Progress:
        """Add a row to the history, and note whether the run ends here."""
        progress, plan = self.progress, self.plan
        if plan.user.model is not None:
            sample, reopened = self._trial
            check_answers(self.model, self.task, sample, progress.step, reopened)
        since = progress.step - (progress.history[-1]["step"] if progress.history else 0)
        embedding = self.model.number_embeddings(self.task.number_tokens)
        place = {
            "step": progress.step,
            "epoch": progress.step / plan.epoch_steps,
            "phase": self._phase,
            "loss": sum(progress.losses) / since,
        }
        row = cast(Evaluation, place | self.evaluator.measure(embedding))
        if self.training.early_stop:
            noted = dict(progress.epoch_losses).get(progress.step)
            row["validation"]["loss"] = self.evaluator.validation_loss() if noted is None else noted
        if not _has_finite_losses(row):
            progress.ending = "diverged"
            return progress
        cast(dict[str, object], row).update(measure(plan.user.metrics, self.model))
        progress.losses = []
        progress.history.append(row)
        self.embeddings[str(progress.step)] = embedding
        if progress.step == plan.steps:
            progress.ending = "finished"
        elif _generalises(row, self.training.stop_at) or self._has_stalled:
            progress.ending = "stopped early"
        return progress


Members = tuple[Trainer, ...]


class Lockstep:
    """The trainers may be at different steps. A stack is built anew when its members change."""

    def __init__(self, trainers: Sequence[Trainer], capture: Capture | None) -> None:
        examples = {(each.plan.data, each.training.label_noise): each for each in trainers}
        self._shape, self._capture = max(each.input_shape for each in examples.values()), capture
        self._tables: dict[object, Tensor] = {}
        self.stacks: dict[tuple[bool, Members], Stack] = {}
        weights = sum(parameter.numel() for parameter in trainers[0].model.parameters())
        products = len(trainers) * math.prod(self._shape) * max(weights, 2**17)
        self._longest = min(max(BLOCK, _BLOCK_PRODUCTS // products), LONGEST_BLOCK)

    def _stack(self, members: Members) -> Stack:
        models = [cast(Transformer, member.model) for member in members]
        optimizers = [member.optimizer for member in members]
        return Stack(models, optimizers, self._shape, members[0].ranks, self._capture)

    def train_block(self, trainers: Sequence[Trainer], limit: int = BLOCK) -> Tensor:
        """Take as many steps as all can. Returns each trainer's summed mean losses."""
        count = min(len(trainer.steps_ahead(min(limit, self._longest))) for trainer in trainers)
        groups = defaultdict(list)
        for trainer in trainers:  # a curriculum may just have frozen some embeddings
            groups[trainer.model.embedding.weight.requires_grad].append(trainer)
        keys = [(free, tuple(members)) for free, members in groups.items()]
        self.stacks = {key: stack for key, stack in self.stacks.items() if key in keys}
        losses: dict[Trainer, Tensor] = {}
        for key in keys:
            members = key[1]
            if key not in self.stacks:
                self.stacks[key] = self._stack(members)
            blocks = [each.next_block(count, self._shape[1], self._tables) for each in members]
            losses.update(zip(members, self.stacks[key].take(blocks), strict=True))
        for trainer in trainers:
            trainer.progress.step += count
        return torch.stack([losses[trainer] for trainer in trainers])
