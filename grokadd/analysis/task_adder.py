"""One of our own models, as the patching test of `layer_patching` asks for it."""

import numpy as np
import torch
from torch import Tensor

from grokadd.analysis.layer_fits import Numbers
from grokadd.analysis.layer_patching import Reading
from grokadd.analysis.spectra import Floats
from grokadd.analysis.tracing import Edit, run_with_hooks, stream_names
from grokadd.models.transformer import Transformer
from grokadd.tasks.task import Problems, Task

PAIRS = 500


class TaskAdder:
    """An `Adder` over the first `count` numbers that have tokens, on some of `problems`.

    A reply may have several tokens. The logit is that of the first in which the two replies differ,
    and the source's answer wins only if the model writes all of it.
    """

    def __init__(self, model: Transformer, task: Task, problems: Problems, count: int) -> None:
        self.model, self.task, self.numbers = model, task, np.arange(count)
        self._problems = problems[problems[:, 0] < count].astype(np.int64)
        each = np.repeat(problems[:1], count, axis=0)
        each[:, 0] = self.numbers
        tokens = task.encode(each).tokens
        self._position = int(np.argmax(tokens[0] != tokens[1]))
        start = self._tensor(tokens[:, : self._position + 1])
        trace = run_with_hooks(model, start, names=stream_names(model))
        self.streams = torch.stack(list(trace.values()))[:, :, -1].double().cpu().numpy()

    def _tensor(self, tokens: np.ndarray) -> Tensor:
        return torch.from_numpy(tokens).long().to(self.model.device)

    def problems(self, rng: np.random.Generator) -> tuple[Numbers, Numbers]:
        base = rng.permutation(self._problems)[:PAIRS]
        source = base.copy()
        source[:, 0] = rng.choice(self.numbers, len(base))
        differ = self.task.answers(base) != self.task.answers(source)
        return base[differ], source[differ]

    def read(
        self, base: Numbers, source: Numbers, patch: tuple[int, Floats] | None = None
    ) -> Reading:
        both = self.task.encode(np.concatenate([base, source]))
        own, wanted = both[: len(base)], both[len(base) :]
        inputs, targets = wanted.tokens[:, :-1].copy(), wanted.tokens[:, 1:]
        inputs[:, self._position] = own.tokens[:, self._position]
        edits: dict[str, Edit] = {}
        if patch is not None:
            layer, vectors = patch

            def replace(stream: Tensor) -> None:
                stream[:, self._position] = torch.from_numpy(vectors).to(stream)

            edits[f"blocks.{layer}.hook_resid_pre"] = replace
        logits = run_with_hooks(self.model, self._tensor(inputs), edits).logits.cpu().numpy()
        scored, rows = wanted.scored_mask(), np.arange(len(base))
        parting = (scored & (targets != own.tokens[:, 1:])).argmax(axis=1)
        wins = ((logits.argmax(axis=-1) == targets) | ~scored).all(axis=1)
        return Reading(logits[rows, parting, targets[rows, parting]].astype(float), wins)
