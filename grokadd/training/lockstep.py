"""Advance several trainers together, as stacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from grokadd.models.transformer import Transformer
from grokadd.training.graphs import Capture
from grokadd.training.stack import Stack, input_length
from grokadd.training.trainer import BLOCK, Trainer

Members = tuple[Trainer, ...]


class Lockstep:
    """The trainers may be at different steps. A stack is built anew when its members change."""

    def __init__(self, trainers: Sequence[Trainer], capture: Capture | None) -> None:
        plans = {replace(each.plan.settings, seed=0): each.plan for each in trainers}
        self._length, self._capture = max(map(input_length, plans.values())), capture
        self._stacks: dict[tuple[bool, Members], Stack] = {}

    def _stack(self, members: Members) -> Stack:
        models = [cast(Transformer, member.model) for member in members]
        return Stack(models, [member.optimizer for member in members], self._length, self._capture)

    def train_block(self, trainers: Sequence[Trainer], limit: int = BLOCK) -> list[float]:
        """Take as many steps as all can. Returns each trainer's summed mean losses."""
        steps = {trainer: trainer.next_steps(limit) for trainer in trainers}
        count, groups = min(map(len, steps.values())), defaultdict(list)
        for trainer in trainers:  # a curriculum may just have frozen some embeddings
            groups[trainer.model.embedding.weight.requires_grad].append(trainer)
        keys = [(free, tuple(members)) for free, members in groups.items()]
        self._stacks = {key: stack for key, stack in self._stacks.items() if key in keys}
        losses: dict[Trainer, float] = {}
        for key in keys:
            members = key[1]
            if key not in self._stacks:
                self._stacks[key] = self._stack(members)
            summed = self._stacks[key].take_each([steps[member][:count] for member in members])
            losses.update(zip(members, summed.tolist(), strict=True))
        for trainer in trainers:
            trainer.progress.step += count
        return [losses[trainer] for trainer in trainers]
