"""A task and models as a user would write them."""

import numpy as np
from torch import nn

import grokadd as ga


class Larger(ga.Task):
    """The larger of two numbers below 8, spelled `a b = c END`."""

    vocabulary, max_length, longest_reply = 10, 5, 2
    number_tokens, end_token = range(8), 9

    def problems(self, split, group, seed):
        pairs = np.array([divmod((27 * i + seed) % 64, 8) for i in range(64)])
        return {"train": pairs[:48], "validation": pairs[48:56], "test": pairs[56:]}[split]

    def answers(self, problems):
        return problems.max(axis=1)

    def prompts(self, problems):
        return [[a, b, 8] for a, b in problems]

    def replies(self, problems, answers):
        return [[answer, 9] for answer in answers]

    def decode(self, reply):
        return reply[0] if len(reply) == 1 and reply[0] < 8 else None

    def parse(self, text):
        return tuple(map(int, text.split(","))), None


class Recurrent(nn.Module):
    """With dropout, tied weights and a weight that is never used."""

    def __init__(self, task):
        super().__init__()
        self.tokens, self.spare = nn.Embedding(task.vocabulary, 8), nn.Linear(1, 1)
        self.gru, self.drop = nn.GRU(8, 8, batch_first=True), nn.Dropout(0.05)
        self.head = nn.Linear(8, task.vocabulary)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        return self.head(self.drop(self.gru(self.tokens(tokens))[0]))
