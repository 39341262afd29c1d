"""Tasks and models that share nothing with the built-in ones, through the same trainer."""

import numpy as np
import pytest
import torch
from torch import nn

import grokadd as ga
from grokadd.models.engines import TorchEngine, open_engine
from grokadd.models.model import Model
from grokadd.models.scoring import decode, score
from grokadd.models.transformer import build_model
from grokadd.runs.plan import resolve
from grokadd.runs.recipes import STUDY
from grokadd.runs.trainer import Trainer
from grokadd.runs.user_code import UserCode
from grokadd.tasks.questions import read_typed
from grokadd.tasks.splits import stacked
from grokadd.tasks.task import count, exact_integers
from grokadd.training.ranks import Ranks
from grokadd.training.sampling import make_sampler

RECIPE = STUDY | {"warmup": 5, "lr": 0.02, "muon_embedding_rate": 2.0, "batch": 32}


class Modular(ga.Task):
    """`a b = c` mod 7, with no end token, and token ids past 255."""

    vocabulary, max_length, longest_reply = 308, 4, 1
    number_tokens = range(300, 307)

    def problems(self, split, group, seed):
        pairs = np.random.default_rng(seed).permutation(np.argwhere(np.ones((7, 7))))
        return {"train": pairs[:37], "validation": pairs[37:42], "test": pairs[42:]}[split]

    def answers(self, problems):
        return problems.sum(axis=1) % 7

    def prompts(self, problems):
        return [[300 + a, 300 + b, 307] for a, b in problems]

    def replies(self, problems, answers):
        return 300 + answers[:, None]

    def decode(self, reply):
        return reply[0] - 300 if reply[0] in self.number_tokens else None

    def parse(self, text):
        return tuple(map(int, text.split("+"))), None

    def extra_scores(self, problems, correct, trained):
        return {"doubles": count(correct[problems[:, 0] == problems[:, 1]])}


class LastDigit(ga.Task):
    """The last digit of a 20-digit number: too many to list, and too large for int64."""

    vocabulary, max_length, longest_reply = 12, 23, 2
    number_tokens, end_token, operand_names, drawn = range(10), 11, ("a",), True

    def _numbers(self, first_digit, size, rng):
        return exact_integers(
            [first_digit * 10**19 + int(n)] for n in rng.integers(10**18, size=size)
        )

    def problems(self, split, group, seed):
        first_digit = {"train": 7, "validation": 8, "test": 9}[split]
        return self._numbers(first_digit, 20, np.random.default_rng(seed))

    def draw(self, group, size, seed, rng):
        return self._numbers(7, size, rng)

    def answers(self, problems):
        return problems[:, 0] % 10

    def prompts(self, problems):
        return [[*map(int, str(a))] for (a,) in problems]

    def replies(self, problems, answers):
        return [[answer, 11] for answer in answers]

    def decode(self, reply):
        return reply[0] if len(reply) == 1 else None

    def parse(self, text):
        return (int(text),), None


class NoAttention(Model):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 16), nn.Linear(16, 12)

    def forward(self, tokens):
        is_prompt_end = torch.arange(tokens.shape[1])[:, None] == 19
        return self.head(self.embedding(tokens) * is_prompt_end)


def train(plan, model):
    """The last evaluation, and the scores and wrong answers of the final test."""
    with open_engine(model, 1) as engine:
        trainer = Trainer(plan, engine, Ranks(torch.device("cpu")))
        while trainer.progress.step < plan.steps:
            trainer.record_loss(trainer.train_block().item())
        trained = stacked(trainer.splits["train"])
        final = score(engine, plan.task, trainer.splits["test"], trained)
        return trainer.evaluate().history[-1], *final


@pytest.mark.slow
def test_a_modular_task_is_memorised_and_scored():
    plan = resolve({"width": 16, "layers": 1, "steps": 200}, RECIPE, UserCode(task := Modular()))
    evaluation, scores, wrong = train(plan, model := build_model(plan.model))
    assert evaluation["train"]["cells"] == {"all": {"correct": 37, "total": 37}}
    assert evaluation["epoch"] == pytest.approx(200 * 32 / 37)
    a, b = task.problems("train", "all", 0)[0]
    assert decode(TorchEngine(model), task, read_typed(task, [f"{a}+{b}"]).operands) == [
        (a + b) % 7
    ]
    assert (scores["total"], len(wrong)) == (7, 7 - scores["correct"])
    assert all(truth == (a + b) % 7 != reply for a, b, truth, reply in wrong)
    assert scores["doubles"]["total"] == sum(a == b for a, b in task.problems("test", "all", 0))


@pytest.mark.slow
@pytest.mark.parametrize("own_model", [False, True])
def test_a_drawn_task_with_twenty_digits_is_learned(own_model):
    plan = resolve(
        {"width": 16, "layers": 1, "steps": 100, "lr": 0.05}, RECIPE, UserCode(LastDigit())
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = NoAttention() if own_model else build_model(plan.model)
    _, scores, _ = train(plan, model)
    assert scores["cells"] == {"all": {"correct": 20, "total": 20}}
    first, again = (make_sampler(plan.task, plan.data, plan.training, seed=0) for _ in range(2))
    assert (first.batch(3) == again.batch(3)).all()
    assert not set(first.batch(3).flat) & set(first.batch(4).flat)


@pytest.mark.parametrize(
    ("settings", "base", "words"),
    [
        ({"curriculum": "free"}, RECIPE, "curriculum"),
        ({"train_fraction": 0.5}, RECIPE, "train_fraction"),
        ({"cells": ["1d+1d"]}, RECIPE, "choose from all"),
        ({"recipe": "modular"}, None, "no full batch"),
        ({"modulus": 7}, RECIPE, "your own task"),
    ],
)
def test_settings_that_a_task_cannot_follow(settings, base, words):
    with pytest.raises(ga.InputError, match=words):
        resolve(settings, base, UserCode(LastDigit()))
