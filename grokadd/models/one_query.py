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

from grokadd.models.transformer import Transformer
from grokadd.tasks.sequences import Sequences
from smoothrate._runkit.jit import kernel
from smoothrate._runkit.simd import lanes, load, store, total, zeros
from smoothrate._runkit.threads import ThreadTeam

Array32 = NDArray[float32]
Indices = NDArray[int32]

_OPERANDS = 2
_CHUNK = 192  # problems whose activations stay in cache together
_TILE = 24  # second operands whose table rows do, too
_PIECE = lanes(32)
_ZERO = float32(0)


class Tables(NamedTuple):
    """A *row* is a token at an operand's position, and the columns are the ReLUs, the logits,
    and zeros up to a multiple of the kernels' vectors.

    Attention weights sum to 1, so scores and values are taken relative to those of "=" itself.
    """

    scores: Tensor  # (rows, heads)
    values: Tensor  # (heads, rows, columns): what a head adds to the ReLUs' inputs and the logits
    base: Tensor  # (columns,): those inputs and logits if every head attends to "=" alone
    readout: Tensor  # (ReLUs, vocabulary)


def _tables(model: Transformer, equals: int) -> Tables:
    config, weight = model.config, model.get_parameter
    heads, embedding, head = config.heads, model.embedding.weight, model.head.weight
    last = embedding[equals] + model.positions[_OPERANDS]
    rows = (embedding + (model.positions[:_OPERANDS, None] - last)).flatten(0, 1)
    to_query, to_key, to_value = weight("layers.0.qkv.weight").view(3, heads, -1, config.width)
    query = to_query @ last / config.head_width**0.5  # (heads, head width)
    scores = rows @ (query[:, :, None] * to_key).sum(dim=1).T

    spare = head.new_zeros(-(config.ffn_width + len(head)) % len(_PIECE), config.width)
    readers = torch.cat([weight("layers.0.up.weight"), head, spare])  # (columns, width)
    through = weight("layers.0.out.weight").T @ readers.T
    values = (rows @ to_value.mT) @ through.view(heads, config.head_width, -1)
    biases = torch.cat(
        [weight("layers.0.up.bias"), head @ weight("layers.0.down.bias"), spare[:, 0]]
    )
    base = readers @ last + (to_value @ last).flatten() @ through + biases
    return Tables(scores, values, base, weight("layers.0.down.weight").T @ head.T)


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

    def _forward(self, tables: Tables, rows: Indices, hidden: Tensor) -> tuple[Array32, Tensor]:
        """Attention weights and logits. The ReLUs are written to `hidden`."""
        weights = np.empty((len(rows), len(tables.values), _OPERANDS), float32)
        logits = hidden.new_empty(len(rows), tables.readout.shape[1])
        read = (table.numpy() for table in (tables.scores, tables.values, tables.base))
        _attend(rows, *read, weights, hidden.numpy(), logits.numpy())
        return weights, logits.addmm_(hidden, tables.readout)

    def logits(self, sequences: Sequences) -> Array32:
        if (rows := self._rows(sequences)) is None:
            return self.general.logits(sequences)
        with torch.no_grad():
            tables = _tables(self.model, int(sequences.tokens[0, _OPERANDS]))

        def chunk(start: int) -> Array32:
            part = rows[start : start + _CHUNK]
            hidden = tables.readout.new_empty(len(part), len(tables.readout))
            return self._forward(tables, part, hidden)[1].numpy()

        return np.concatenate(self.team.each(chunk, range(0, len(rows), _CHUNK)))

    def _loss_and_gradients(
        self, tables: Tables, rows: Indices, targets: Indices
    ) -> tuple[float, Tables]:
        loss, d = 0.0, Tables(*map(torch.zeros_like, tables))
        # Transposed, both products are faster; and fresh memory for each chunk would be slow.
        readout = tables.readout.T.contiguous()
        d_readout, buffers = (
            torch.zeros_like(readout),
            readout.new_empty(2, _CHUNK, readout.shape[1]),
        )
        values, sums = tables.values.numpy(), [x.numpy() for x in (d.scores, d.values, d.base)]
        for start in range(0, len(rows), _CHUNK):
            part = slice(start, start + _CHUNK)
            hidden, d_hidden = buffers[:, : len(rows[part])]
            weights, logits = self._forward(tables, rows[part], hidden)
            d_logits = logits.softmax(dim=1)
            loss += _cross_entropy(logits.numpy(), d_logits.numpy(), targets[part])
            d_readout.addmm_(d_logits.T, hidden)
            torch.mm(d_logits, readout, out=d_hidden)
            activations = (x.numpy() for x in (hidden, d_hidden, d_logits))
            _attend_backward(rows[part], values, weights, *activations, *sums)
        d.readout.copy_(d_readout.T)
        return loss, d

    def summed_loss(self, batch: Sequences, seed: int, offset: int = 0) -> Tensor:
        if (rows := self._rows(batch)) is None:
            return self.general.summed_loss(self.general.batches([batch])[0], seed, offset)
        tables = self._on_team(lambda: _tables(self.model, int(batch.tokens[0, _OPERANDS])))
        fixed = Tables(*(table.detach() for table in tables))
        order = np.argsort(rows[:, 1] // _TILE, kind="stable")
        rows, targets = rows[order], batch.tokens[order, _OPERANDS + 1]
        size = max(_CHUNK, -(-len(rows) // self.team.size))
        (loss, d_tables), *others = self.team.each(
            lambda at: self._loss_and_gradients(fixed, rows[at:][:size], targets[at:][:size]),
            range(0, len(rows), size),
        )
        for other_loss, other_gradients in others:
            loss += other_loss
            torch._foreach_add_(d_tables, other_gradients)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        gradients = self._on_team(lambda: torch.autograd.grad(tables, trained, d_tables))
        # A sum with these gradients and the value 0, so that DDP and optimisers work as usual.
        pairs = zip(trained, gradients, strict=True)
        linear = torch.stack([weight.flatten() @ d.flatten() for weight, d in pairs]).sum()
        return linear - linear.detach() + loss
