"""Problems whose tokens line up, their digits and carries, and pairs that differ in one of them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grokadd.models.tracing import Edit, Trace, run_with_hooks
from grokadd.models.transformer import Transformer
from grokadd.tasks.task import GAP, Problems, Task, as_array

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


PLACES = {"units": 1, "tens": 10, "hundreds": 100, "thousands": 1000}
MIN_PAIRS = 10

Labels = NDArray[np.int64]


@dataclass(frozen=True)
class Pairs:
    """Activations are copied from each `source` into its `base`. Their replies differ."""

    base: Aligned
    source: Aligned


def _digit(numbers: NDArray[np.int64], unit: int) -> Labels:
    return (abs(numbers) // unit % 10).astype(np.int64)


def carry_kind(sample: Aligned) -> str | None:
    """Sums have a "carry", differences a "borrow", and other answers neither."""
    if sample.problems.shape[1] < 2:
        return None
    answers, (a, b) = sample.task.answers(sample.problems), sample.problems.T[:2]
    if (answers == a + b).all():
        return "carry"
    return "borrow" if (answers == a - b).all() else None


def _carries(problems: Problems, kind: str | None) -> dict[str, Labels]:
    """Out of each column. Borrows are those of the larger operand minus the smaller."""
    if kind is None:
        return {}
    low, high = problems[:, :2].min(axis=1), problems[:, :2].max(axis=1)
    carries = {}
    for place, unit in PLACES.items():
        lower, upper = low % (10 * unit), high % (10 * unit)
        passed = lower + upper >= 10 * unit if kind == "carry" else upper < lower
        carries[f"{place} {kind}"] = passed.astype(np.int64)
    return carries


def features(sample: Aligned, kind: str | None) -> dict[str, Labels]:
    """Each digit of the operands, each carry of this `kind`, and each digit of the answer."""
    operands = zip(sample.task.operand_names, sample.problems.T, strict=True)
    answers = sample.task.answers(sample.problems)
    return {
        **{
            f"{name} {place}": _digit(numbers, unit)
            for name, numbers in operands
            for place, unit in PLACES.items()
        },
        **_carries(sample.problems, kind),
        **{f"answer {place}": _digit(answers, unit) for place, unit in PLACES.items()},
    }


def _shifted(numbers: NDArray[np.int64], unit: int, shift: Labels | int) -> NDArray[np.int64]:
    digit = _digit(numbers, unit)
    return numbers + ((digit + shift) % 10 - digit) * unit


def _pairs(sample: Aligned, sources: Problems, wanted: NDArray[np.bool_], size: int) -> Pairs:
    low, high = sample.problems.min(axis=0), sample.problems.max(axis=0)
    rows = np.flatnonzero(wanted & ((low <= sources) & (sources <= high)).all(axis=1))
    if len(rows):
        rows = rows[sample.fits(sources[rows])]
    if len(rows):
        replies = replace(sample, problems=sources[rows]).replies
        rows = rows[(replies != sample.replies[rows]).any(dim=1).numpy()]
    return Pairs(sample[rows[:size]], replace(sample, problems=sources[rows[:size]]))


def contrasts(sample: Aligned, size: int, rng: np.random.Generator) -> dict[str, Pairs]:
    """Up to `size` pairs for each digit of an operand and for each carry.

    A digit's pairs differ in that digit and in no carry. A carry's pairs have both digits of its
    column moved by 5, so that the answer's digit there stays and only the carry out of it changes.
    """
    kind, found = carry_kind(sample), {}
    carries = _carries(sample.problems, kind)
    for operand, name in enumerate(sample.task.operand_names):
        for place, unit in PLACES.items():
            sources, shifts = sample.problems.copy(), rng.integers(1, 10, len(sample))
            sources[:, operand] = _shifted(sources[:, operand], unit, shifts)
            same = np.ones(len(sample), bool)
            for carry, labels in _carries(sources, kind).items():
                same &= labels == carries[carry]
            found[f"{name} {place}"] = _pairs(sample, sources, same, size)
    for name, unit in zip(carries, PLACES.values(), strict=False):
        sources = sample.problems.copy()
        sources[:, :2] = _shifted(sources[:, :2], unit, 5)
        found[name] = _pairs(sample, sources, _carries(sources, kind)[name] != carries[name], size)
    return {name: pairs for name, pairs in found.items() if len(pairs.base) >= MIN_PAIRS}
