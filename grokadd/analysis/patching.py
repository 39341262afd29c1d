"""Is the helix used, or only there? Change the number embeddings, and score the model again.

- Ablation removes the helix's subspace from them, or keeps nothing else. The controls do the same
  with random subspaces, and with the leading principal one, of equal rank.
- Rotation moves the last token of b one step round the fitted circles and leaves the rest of it
  alone. A model that reads the circles then answers for b + 1. The control makes the same move
  with the circles' directions turned at random.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from grokadd.analysis.helix_fit import Floats, helix_basis, helix_directions, orthonormal_span
from grokadd.analysis.scoring import Marks, mark_sequences
from grokadd.models.engines import Engine, open_engine
from grokadd.models.transformer import Transformer
from grokadd.tasks.problems import Ids, Task, Tokens
from grokadd.tasks.tokens import EQUALS, NUMBER_TOKENS, VOCABULARY
from smoothrate._runkit.threads import thread_budget

PROBLEMS, CONTROLS = 2000, 5


class _Bench:
    """A copy of the model whose table has a spare row for each number, after the vocabulary."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._table = engine, engine.model.embedding.weight.detach()
        self.numbers = self._table[:NUMBER_TOKENS].double().cpu().numpy()

    def marks(self, tokens: Tokens, numbers: Floats, spare: Floats | None = None) -> Marks:
        self._table[:NUMBER_TOKENS] = torch.from_numpy(numbers)
        self._table[VOCABULARY:] = torch.from_numpy(numbers if spare is None else spare)
        return mark_sequences(self.engine, tokens)


@contextmanager
def _bench(model: Transformer) -> Iterator[_Bench]:
    model = copy.deepcopy(model).eval()
    table = model.embedding.weight.detach()
    model.embedding.weight = torch.nn.Parameter(torch.cat([table, table[:NUMBER_TOKENS]]))
    with open_engine(model, thread_budget()) as engine:
        yield _Bench(engine)


def _random_frame(rng: np.random.Generator, width: int) -> Floats:
    frame, triangle = np.linalg.qr(rng.standard_normal((width, width)))
    return frame * np.sign(triangle.diagonal())


def _ablate(bench: _Bench, tokens: Tokens, periods: Sequence[float]) -> dict[str, Any]:
    mean, rng = bench.numbers.mean(axis=0), np.random.default_rng(0)
    centred = bench.numbers - mean
    helix = orthonormal_span(helix_directions(bench.numbers, periods).T)
    width, rank = helix.shape
    subspaces = {
        "helix": [helix],
        "principal": [np.linalg.svd(centred, full_matrices=False)[2][:rank].T],
        "random": [_random_frame(rng, width)[:, :rank] for _ in range(CONTROLS)],
    }
    found: dict[str, Any] = {"rank": rank, "intact": bench.marks(tokens, bench.numbers).mean()}
    for name, spans in subspaces.items():
        parts = [centred @ span @ span.T for span in spans]
        found[name] = {
            "variance": np.mean([np.sum(part**2) for part in parts]) / np.sum(centred**2),
            "removed": np.mean([bench.marks(tokens, bench.numbers - part) for part in parts]),
            "kept": np.mean([bench.marks(tokens, mean + part) for part in parts]),
        }
    return found


def _rotate(bench: _Bench, task: Task, ids: Ids, periods: Sequence[float]) -> dict[str, Any]:
    """Over the problems that the model gets right both for b and for b + 1."""
    ids = ids[ids % 10 != 9]  # so that b + 1 differs in its last token alone
    same, next_ = task.sequences()[ids], task.sequences()[ids + 1]
    known = bench.marks(same, bench.numbers) & bench.marks(next_, bench.numbers)
    known &= (same != next_).sum(axis=1) > 1  # not 0 × b, whose answer cannot move
    if not known.any():
        return {"problems": 0}
    same, next_ = same[known], next_[known]
    rows, last = np.arange(len(same)), (same == EQUALS).argmax(axis=1) - 1
    same[rows, last] = next_[rows, last] = same[rows, last] + VOCABULARY
    steps = np.diff(helix_basis(NUMBER_TOKENS + 1, periods), axis=0)[:, 1:]
    move, rng = steps @ helix_directions(bench.numbers, periods)[1:], np.random.default_rng(0)
    turned = [move @ _random_frame(rng, move.shape[1]) for _ in range(CONTROLS)]
    found: dict[str, Any] = {"problems": len(same)}
    for name, moves in (("helix", [move]), ("random", turned)):
        found[name] = {
            outcome: np.mean([bench.marks(tokens, bench.numbers, bench.numbers + m) for m in moves])
            for outcome, tokens in (("moved", next_), ("unchanged", same))
        }
    return found


def intervene(model: Transformer, task: Task, ids: Ids, periods: Sequence[float]) -> dict[str, Any]:
    """Both experiments, on up to `PROBLEMS` of `ids`. The model is left as it was."""
    ids = np.sort(np.random.default_rng(0).permutation(ids)[:PROBLEMS])
    with _bench(model) as bench:
        return {
            "periods": list(periods),
            "problems": len(ids),
            "ablation": _ablate(bench, task.sequences()[ids], periods),
            "rotation": _rotate(bench, task, ids, periods),
        }
