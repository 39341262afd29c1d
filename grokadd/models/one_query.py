"""The fast engine for a one-layer model without norms, on problems `a b =`.

Only the last position is scored, and its token never changes, so there is one query. Keys and
values depend on a token and its position alone, and nothing between the values and the ReLU, or
between the ReLU and the logits, is nonlinear. So each pass starts by multiplying adjacent matrices
into small tables, with a row for each token at each operand's position. A problem then needs only
its attention weights, a weighted sum of table rows, and one product from the ReLUs to the logits.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32, int32
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from grokadd.models.fused.products import Scratch, ThreadScratch, add_gradients, multiply, tile_for
from grokadd.models.model import ComputedApart
from grokadd.models.transformer import Transformer
from grokadd.tasks.task import Sequences
from smoothrate._runkit.jit import kernel
from smoothrate._runkit.simd import lanes, load, store, total, zeros
from smoothrate._runkit.threads import ThreadTeam

Array32 = NDArray[float32]
Indices = NDArray[int32]

_OPERANDS = 2
_CHUNK = 960  # problems at a time; with fewer, the threads wait for each other's Python
_TILE = 24  # second operands whose table rows do, too
_PIECE = lanes(32)
_ZERO = float32(0)
_NEVER = -1e30  # the logit of a column that is no token


class Tables(NamedTuple):
    """A *row* is a token at an operand's position. The *columns* are the ReLUs and then the
    *outputs*: the logits, and spare ones up to a multiple of the kernels' vectors.

    Attention weights sum to 1, so scores and values are taken relative to those of "=" itself.
    """

    scores: Tensor  # (rows, heads)
    fetched: Tensor  # (heads, rows, head width): each head's own value
    through: Tensor  # (heads, head width, columns): from it to the ReLUs' inputs and the logits
    base: Tensor  # (columns,): those inputs and logits if every head attends to "=" alone
    readout: Tensor  # (ReLUs, outputs)

    def values(self, scratch: Scratch) -> Array32:
        """(heads, rows, columns): what a head adds to the columns."""
        heads, rows, _ = self.fetched.shape
        values = scratch.take(heads * rows, len(self.base)).reshape(heads, rows, -1)
        return torch.bmm(self.fetched, self.through, out=torch.from_numpy(values)).numpy()


def _tables(model: Transformer, equals: int) -> Tables:
    config, weight = model.config, model.get_parameter
    heads, embedding = config.heads, model.embedding.weight
    last = embedding[equals] + model.positions[_OPERANDS]
    rows = (embedding + (model.positions[:_OPERANDS, None] - last)).flatten(0, 1)
    to_query, to_key, to_value = weight("layers.0.qkv.weight").view(3, heads, -1, config.width)
    query = to_query @ last / config.head_width**0.5  # (heads, head width)
    scores = rows @ (query[:, :, None] * to_key).sum(dim=1).T

    spare = -(config.ffn_width + config.vocabulary) % len(_PIECE)
    head = functional.pad(model.head.weight, (0, 0, 0, spare))
    readers = torch.cat([weight("layers.0.up.weight"), head])  # (columns, width)
    out = weight("layers.0.out.weight")
    through = (out.T @ readers.T).view(heads, config.head_width, -1)
    bypass = functional.pad(
        model.head.weight @ weight("layers.0.down.bias"), (0, spare), value=_NEVER
    )
    biases = torch.cat([weight("layers.0.up.bias"), bypass])
    base = readers @ (last + out @ (to_value @ last).flatten()) + biases
    return Tables(
        scores, rows @ to_value.mT, through, base, weight("layers.0.down.weight").T @ head.T
    )


@kernel
def _attend(
    rows: Indices, scores: Array32, values: Array32, base: Array32,
    weights: Array32, hidden: Array32, logits: Array32,
) -> None:  # fmt: skip
    """Write each problem's attention weights, its ReLUs, and the logits that bypass them."""
    (heads, table_rows, columns), units = values.shape, hidden.shape[1]
    mixed = np.empty_like(base)
    for i in range(len(rows)):
        a, b = rows[i, 0], rows[i, 1]
        for h in range(heads):
            top = max(scores[a, h], scores[b, h], _ZERO)
            on_a, on_b = np.exp(scores[a, h] - top), np.exp(scores[b, h] - top)
            mass = on_a + on_b + np.exp(-top)
            weights[i, h, 0], weights[i, h, 1] = on_a / mass, on_b / mass
        for j in range(0, columns, len(_PIECE)):
            piece = load(base, j, _PIECE)
            for h in range(heads):
                piece += weights[i, h, 0] * load(values, (h * table_rows + a) * columns + j, _PIECE)
                piece += weights[i, h, 1] * load(values, (h * table_rows + b) * columns + j, _PIECE)
            store(mixed, j, piece)
        for j in range(units):
            hidden[i, j] = _ZERO if mixed[j] < _ZERO else mixed[j]
        bypass = mixed[units:]
        for j in range(logits.shape[1]):
            logits[i, j] = bypass[j]


@kernel
def _attend_backward(
    rows: Indices, values: Array32, weights: Array32, hidden: Array32,
    d_hidden: Array32, d_logits: Array32, d_scores: Array32, d_values: Array32, d_base: Array32,
) -> None:  # fmt: skip
    (heads, table_rows, columns), units = values.shape, hidden.shape[1]
    d_mixed = np.zeros_like(d_base)
    d_bypass = d_mixed[units:]
    for i in range(len(rows)):
        for j in range(units):
            d_mixed[j] = d_hidden[i, j] * float32(hidden[i, j] > _ZERO)
        for j in range(d_logits.shape[1]):
            d_bypass[j] = d_logits[i, j]
        for j in range(columns):
            d_base[j] += d_mixed[j]
        a, b = rows[i, 0], rows[i, 1]
        for h in range(heads):
            on_a, on_b = weights[i, h, 0], weights[i, h, 1]
            at_a, at_b = (h * table_rows + a) * columns, (h * table_rows + b) * columns
            along_a, along_b = zeros(values, _PIECE), zeros(values, _PIECE)
            for j in range(0, columns, len(_PIECE)):
                d = load(d_mixed, j, _PIECE)
                along_a += d * load(values, at_a + j, _PIECE)
                along_b += d * load(values, at_b + j, _PIECE)
                store(d_values, at_a + j, load(d_values, at_a + j, _PIECE) + on_a * d)
                store(d_values, at_b + j, load(d_values, at_b + j, _PIECE) + on_b * d)
            d_on_a, d_on_b = total(along_a), total(along_b)
            mean = on_a * d_on_a + on_b * d_on_b
            d_scores[a, h] += on_a * (d_on_a - mean)
            d_scores[b, h] += on_b * (d_on_b - mean)


@kernel
def _cross_entropy(logits: Array32, chances: Array32, targets: Indices) -> float:
    """The summed loss. Turns `chances`, the softmax of `logits`, into the logits' gradient.

    Late in training the target's chance rounds to 1. The sum of the other chances does not round
    to 0, so taking loss and gradient from it gives what a softmax in float64 would.
    """
    loss = 0.0
    for i in range(len(logits)):
        target, others = targets[i], _ZERO
        chance, chances[i, target] = chances[i, target], _ZERO
        for j in range(logits.shape[1]):
            others += chances[i, j]
        if chance > 1e-30:
            loss += np.log1p(np.float64(others) / chance)
        else:
            top = chances[i].argmax()
            loss += logits[i, top] - logits[i, target] - np.log(chances[i, top])
        chances[i, target] = -others
    return loss


class OneQueryEngine:
    """`general` is an engine for the same model, and takes any sequences of another form."""

    def __init__(self, model: Transformer, team: ThreadTeam, general: Any) -> None:
        self.model, self.team, self.general = model, team, general
        self._scratch = ThreadScratch()

    def batches(self, steps: Sequence[Sequences]) -> Sequence[Sequences]:
        return steps

    def each(self, work: Callable[[Any], object], items: Iterable[Any]) -> list[object]:
        return self.team.each(work, items)

    def _rows(self, sequences: Sequences) -> Indices | None:
        """(problems, 2), the table row of each operand; None unless there is one query."""
        tokens = sequences.tokens
        if (sequences.first != _OPERANDS).any() or (sequences.stop != _OPERANDS + 1).any():
            return None
        if (tokens[:, _OPERANDS] != tokens[0, _OPERANDS]).any():
            return None
        return tokens[:, :_OPERANDS] + np.array([0, len(self.model.embedding.weight)], int32)

    def _on_team(self, work: Callable[[], Any]) -> Any:
        return self.team.submit(work).result()  # its threads flush denormals

    def _forward(
        self, tables: Tables, values: Array32, rows: Indices, hidden: Array32
    ) -> tuple[Array32, Array32]:
        """Attention weights and outputs. The ReLUs are written to `hidden`."""
        readout = tables.readout.numpy()
        weights = np.empty((len(rows), len(values), _OPERANDS), float32)
        logits = np.empty((len(rows), readout.shape[1]), float32)
        _attend(rows, tables.scores.numpy(), values, tables.base.numpy(), weights, hidden, logits)
        tile = tile_for(*readout.T.shape)
        return weights, multiply(hidden, readout, logits, tile, addend=logits)

    def logits(self, sequences: Sequences) -> Array32:
        if (rows := self._rows(sequences)) is None:
            return self.general.logits(sequences)
        with torch.no_grad():
            tables = _tables(self.model, int(sequences.tokens[0, _OPERANDS]))
        values = tables.values(Scratch())

        def chunk(start: int) -> Array32:
            part = rows[start : start + _CHUNK]
            hidden = np.empty((len(part), len(tables.readout)), float32)
            return self._forward(tables, values, part, hidden)[1][:, : self.model.config.vocabulary]

        return np.concatenate(self.team.each(chunk, range(0, len(rows), _CHUNK)))

    def _loss_and_gradients(
        self, tables: Tables, rows: Indices, targets: Indices | Array32
    ) -> tuple[float, Tables]:
        """Each thread has its own values, the largest table, and takes their gradient onward.

        `targets` are tokens, or else the logits' gradient under some other loss.
        """
        (scratch := self._scratch.own).reset()
        values, readout = tables.values(scratch), tables.readout.T.contiguous().numpy()
        d_values = scratch.take(1, values.size).reshape(values.shape)
        d_values.fill(0)
        d_scores, d_base = (
            np.zeros(table.shape, float32) for table in (tables.scores, tables.base)
        )
        d_readout, unused = np.zeros_like(readout), np.zeros(len(readout), float32)
        buffers = [scratch.take(_CHUNK, readout.shape[1]) for _ in range(2)]
        loss, tile = 0.0, tile_for(*readout.shape)
        for start in range(0, len(rows), _CHUNK):
            part = rows[start : start + _CHUNK]
            hidden, d_hidden = (buffer[: len(part)] for buffer in buffers)
            weights, logits = self._forward(tables, values, part, hidden)
            if (wanted := targets[start : start + _CHUNK]).ndim == 1:
                d_logits = torch.from_numpy(logits).softmax(dim=1).numpy()
                loss += _cross_entropy(logits, d_logits, wanted)
            else:
                d_logits = np.pad(wanted, ((0, 0), (0, logits.shape[1] - wanted.shape[1])))
            add_gradients(d_logits, hidden, d_readout, unused, tile)
            multiply(d_logits, readout, d_hidden, tile)
            _attend_backward(
                part, values, weights, hidden, d_hidden, d_logits, d_scores, d_values, d_base
            )
        return loss, Tables(
            scores=torch.from_numpy(d_scores),
            fetched=torch.from_numpy(d_values) @ tables.through.mT,
            through=tables.fetched.mT @ torch.from_numpy(d_values),
            base=torch.from_numpy(d_base),
            readout=torch.from_numpy(d_readout).T,
        )

    @property
    def _trained(self) -> list[Tensor]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def summed_loss(self, batch: Sequences, seed: int, offset: int = 0) -> Tensor:
        if (rows := self._rows(batch)) is None:
            return self.general.summed_loss(self.general.batches([batch])[0], seed, offset)
        loss, gradients = self._gradients(batch, rows, batch.tokens[:, _OPERANDS + 1])
        return ComputedApart.apply(
            torch.tensor(loss, dtype=torch.float32),
            lambda d: [d * each for each in gradients],
            *self._trained,
        )

    def training_logits(
        self, batch: Sequences, seed: int, offset: int = 0
    ) -> tuple[Tensor, Tensor]:
        if (rows := self._rows(batch)) is None:
            return self.general.training_logits(self.general.batches([batch])[0], seed, offset)
        logits = ComputedApart.apply(
            torch.from_numpy(self.logits(batch)),
            lambda d_logits: self._gradients(batch, rows, d_logits.numpy())[1],
            *self._trained,
        )
        return logits, torch.from_numpy(batch.targets()).long()

    def _gradients(
        self, batch: Sequences, rows: Indices, targets: Indices | Array32
    ) -> tuple[float, Sequence[Tensor]]:
        equals = int(batch.tokens[0, _OPERANDS])
        tables = self._on_team(torch.enable_grad()(lambda: _tables(self.model, equals)))
        fixed = Tables(*(table.detach() for table in tables))
        order = np.argsort(rows[:, 1] // _TILE, kind="stable")
        rows, targets = rows[order], targets[order]
        size = max(_CHUNK, -(-len(rows) // self.team.size))
        (loss, d_tables), *others = self.team.each(
            lambda at: self._loss_and_gradients(fixed, rows[at:][:size], targets[at:][:size]),
            range(0, len(rows), size),
        )
        for other_loss, other_gradients in others:
            loss += other_loss
            torch._foreach_add_(d_tables, other_gradients)
        return loss, self._on_team(lambda: torch.autograd.grad(tables, self._trained, d_tables))
