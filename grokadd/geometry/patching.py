"""Is the helix used, or only there? Change the number embeddings, and score the model again.

- Ablation removes the helix's subspace from them, or keeps nothing else. The controls do the same
  with random subspaces, and with the leading principal one, of equal rank. Those random ones hold
  far less variance than the helix, so the "matched" control grows one until it holds as much.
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

from grokadd.geometry.fit import Floats, helix_basis, helix_directions, orthonormal_span
from grokadd.models.engines import Engine, open_engine
from grokadd.models.model import Model
from grokadd.models.scoring import mark_sequences
from grokadd.tasks.task import Marks, Problems, Sequences, Task, sorting_order
from smoothrate._runkit.threads import thread_budget

PROBLEMS, CONTROLS = 2000, 5


class Bench:
    """A copy of the model with its table twice over: token t has a spare row, t + vocabulary."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self._table = engine, engine.model.embedding.weight.detach()
        self._rows = torch.tensor(list(task.number_tokens))
        self._spare_rows = self._rows + task.vocabulary
        self.numbers = engine.model.number_embeddings(task.number_tokens).double().numpy()

    def marks(self, sequences: Sequences, numbers: Floats, spare: Floats | None = None) -> Marks:
        """Score the model with these number embeddings, and with these in their spare rows."""
        spare = numbers if spare is None else spare
        self._table[self._rows] = torch.from_numpy(numbers).to(self._table)
        self._table[self._spare_rows] = torch.from_numpy(spare).to(self._table)
        return mark_sequences(self.engine, sequences)


@contextmanager
def open_bench(model: Model, task: Task) -> Iterator[Bench]:
    model = copy.deepcopy(model).eval()
    model.embedding.weight = torch.nn.Parameter(model.embedding.weight.detach().repeat(2, 1))
    with open_engine(model, thread_budget()) as engine:
        yield Bench(engine, task)


def _random_frame(rng: np.random.Generator, width: int) -> Floats:
    frame, triangle = np.linalg.qr(rng.standard_normal((width, width)))
    return frame * np.sign(triangle.diagonal())


def _matched_part(centred: Floats, frame: Floats, variance: float) -> Floats:
    """The part along the frame's first directions, the last one shrunk to make up `variance`."""
    coordinates = centred @ frame
    held = np.sum(coordinates**2, axis=0)
    shares = np.clip((variance - (np.cumsum(held) - held)) / held, 0, 1)
    return (coordinates * np.sqrt(shares)) @ frame.T


def _ablate(bench: Bench, tokens: Sequences, periods: Sequence[float]) -> dict[str, Any]:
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
    removals = {name: [centred @ s @ s.T for s in spans] for name, spans in subspaces.items()}
    variance = float(np.sum(removals["helix"][0] ** 2))
    frames = (_random_frame(rng, width) for _ in range(CONTROLS))
    removals["matched"] = [_matched_part(centred, frame, variance) for frame in frames]
    for name, parts in removals.items():
        found[name] = {
            "variance": np.mean([np.sum(part**2) for part in parts]) / np.sum(centred**2),
            "removed": np.mean([bench.marks(tokens, bench.numbers - part) for part in parts]),
            "kept": np.mean([bench.marks(tokens, mean + part) for part in parts]),
        }
    return found


def _rotate(
    bench: Bench, task: Task, problems: Problems, periods: Sequence[float]
) -> dict[str, Any]:
    """Over the problems that the model gets right both for b and for b + 1."""
    problems = problems[problems[:, 1] % 10 != 9]  # so that b + 1 differs in one token alone
    both = task.encode(np.concatenate([problems, problems + np.array([0, 1])]))
    same, next_ = both[: len(problems)], both[len(problems) :]
    known = bench.marks(same, bench.numbers) & bench.marks(next_, bench.numbers)
    known &= (same.tokens != next_.tokens).sum(axis=1) > 1  # not 0 × b, whose answer cannot move
    if not known.any():
        return {"problems": 0}
    same, next_ = same[known], next_[known]
    units = np.arange(len(same)), (same.tokens != next_.tokens).argmax(axis=1)  # b's last token
    same.tokens[units] = next_.tokens[units] = same.tokens[units] + task.vocabulary
    steps = np.diff(helix_basis(len(bench.numbers) + 1, periods), axis=0)[:, 1:]
    move, rng = steps @ helix_directions(bench.numbers, periods)[1:], np.random.default_rng(0)
    turned = [move @ _random_frame(rng, move.shape[1]) for _ in range(CONTROLS)]
    found: dict[str, Any] = {"problems": len(same)}
    for name, moves in (("helix", [move]), ("random", turned)):
        found[name] = {
            outcome: np.mean([bench.marks(tokens, bench.numbers, bench.numbers + m) for m in moves])
            for outcome, tokens in (("moved", next_), ("unchanged", same))
        }
    return found


def intervene(
    model: Model, task: Task, problems: Problems, periods: Sequence[float]
) -> dict[str, Any]:
    """Both experiments, on up to `PROBLEMS` of `problems`. The model is left as it was."""
    problems = problems[np.random.default_rng(0).permutation(len(problems))[:PROBLEMS]]
    problems = problems[sorting_order(problems)]
    with open_bench(model, task) as bench:
        return {
            "periods": list(periods),
            "problems": len(problems),
            "ablation": _ablate(bench, task.encode(problems), periods),
            "rotation": _rotate(bench, task, problems, periods),
        }
