"""Problems whose tokens line up, so that a position means the same thing in all of them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grokadd.analysis.tracing import Edit, Trace, run_with_hooks
from grokadd.models.transformer import Transformer
from grokadd.tasks.sequences import GAP, as_array
from grokadd.tasks.task import Problems, Task

_BATCH = 250


@dataclass(frozen=True)
class Aligned:
    """Problems that all have prompts of `prompt_length` tokens and replies of `reply_length`."""

    task: Task
    problems: Problems
    prompt_length: int
    reply_length: int

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, rows: slice | NDArray[np.integer | np.bool_]) -> "Aligned":
        return replace(self, problems=self.problems[rows])

    def fits(self, problems: Problems) -> NDArray[np.bool_]:
        """Which of other problems line up with these."""
        sequences = self.task.encode(problems)
        length = self.prompt_length + self.reply_length
        return (sequences.first + 1 == self.prompt_length) & (sequences.stop + 1 == length)

    def like(self, problems: Problems) -> "Aligned":
        """Those of other problems that line up with these."""
        return replace(self, problems=problems[self.fits(problems)])

    @cached_property
    def tokens(self) -> Tensor:
        return torch.from_numpy(self.task.encode(self.problems).tokens).long()

    @property
    def inputs(self) -> Tensor:
        """The prompt and the true reply, without its last token, which the model never reads."""
        return self.tokens[:, :-1]

    @property
    def replies(self) -> Tensor:
        return self.tokens[:, self.prompt_length :]

    @property
    def writing(self) -> slice:
        """The positions that predict the reply's tokens."""
        return slice(self.prompt_length - 1, None)

    def trace(
        self,
        model: Transformer,
        edits: Mapping[str, Edit] | None = None,
        names: Collection[str] = (),
    ) -> Trace:
        """A pass over `inputs`, in batches: an edit must treat all problems alike."""
        parts = [
            run_with_hooks(model, tokens.to(model.device), edits, names)
            for tokens in self.inputs.split(_BATCH)
        ]
        joined = {name: torch.cat([part[name] for part in parts]).cpu() for name in names}
        return Trace(self.inputs, torch.cat([part.logits for part in parts]).cpu(), joined)

    def correct(self, logits: Tensor) -> Tensor:
        """(problems, reply tokens): whether each true token is the likeliest."""
        return logits[:, self.writing].argmax(dim=-1) == self.replies

    def accuracy(self, logits: Tensor) -> float:
        return self.correct(logits).all(dim=1).double().mean().item()

    def losses(self, logits: Tensor) -> Tensor:
        """(problems, reply tokens): the cross-entropy of each true token."""
        scores = logits[:, self.writing].log_softmax(dim=-1)
        return -scores.gather(-1, self.replies[..., None])[..., 0]


def commonest_layout(task: Task, problems: Problems) -> Aligned:
    """The problems with the commonest lengths of prompt and reply."""
    sequences = task.encode(problems)
    lengths = zip(sequences.first + 1, sequences.stop - sequences.first, strict=True)
    ((prompt, reply), _), *_ = Counter(lengths).most_common(1)
    return Aligned(task, problems, int(prompt), int(reply)).like(problems)


def _moved_by(sample: Aligned, operand: int) -> NDArray[np.bool_]:
    """The prompt's positions whose token changes when this operand does."""
    others = sample.problems.copy()
    others[:, operand] = np.roll(others[:, operand], 1)
    changed = np.zeros(sample.prompt_length, bool)
    own = sample.tokens[:, : sample.prompt_length].numpy()
    for before, row in zip(own, as_array(sample.task.prompts(others)), strict=True):
        if len(after := row[row != GAP]) == len(before):
            changed |= after != before
    return changed


def position_names(sample: Aligned, sign: str) -> list[str]:
    """A name for each position of `tokens`, such as BOS a1 a2 + b1 b2 = c1 c2 EOS."""
    kinds = [sign] * sample.prompt_length + ["c"] * sample.reply_length
    kinds[0], kinds[sample.prompt_length - 1] = "BOS", "="
    if sample.task.end_token is not None:
        kinds[-1] = "EOS"
    numbers, numbered = list(sample.task.number_tokens), (*sample.task.operand_names, "c")
    for position, token in enumerate(sample.tokens[0, : sample.prompt_length].tolist()):
        if token in numbers:  # stays only where no operand moves it, as with padding zeros
            kinds[position] = str(numbers.index(token))
    for operand, name in enumerate(sample.task.operand_names):
        for position in np.flatnonzero(_moved_by(sample, operand)).tolist():
            kinds[position] = name
    return [
        f"{kind}{kinds[: position + 1].count(kind)}"
        if kind in numbered and kinds.count(kind) > 1
        else kind
        for position, kind in enumerate(kinds)
    ]
