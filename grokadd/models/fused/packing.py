"""Turn padded sequences into rows, one for each token that has to be computed.

Padding gets no row. Under a causal mask, sequences that start alike have the same activations
there, so neighbours in a sorted batch share the rows of their common prefix.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.sequences import Positions, Sequences, Tokens
from smoothrate._runkit.jit import kernel


class Rows(NamedTuple):
    """The first `scored` rows need logits; they come in reading order, and are never shared."""

    scored: int
    token: NDArray[np.int32]
    position: NDArray[np.int32]
    sequence: NDArray[np.int32]  # a sequence that holds the row
    paths: NDArray[np.int32]  # (sequences, length): the row of each token


def pack(sequences: Sequences, share: bool) -> Rows:
    """Rows for all positions up to the last that is scored."""
    return Rows(*_pack(sequences.tokens, sequences.first, sequences.stop, share))


@kernel
def _pack(tokens: Tokens, first: Positions, stop: Positions, share: bool) -> tuple:
    token, position, sequence = np.empty((3, stop.sum()), np.int32)
    paths = np.empty(tokens.shape, np.int32)
    scored, count = 0, (stop - first).sum()
    for s in range(len(tokens)):
        alike = share and s > 0
        for p in range(stop[s]):
            alike = alike and p < min(first[s], first[s - 1]) and tokens[s, p] == tokens[s - 1, p]
            if alike:
                paths[s, p] = paths[s - 1, p]
                continue
            if p >= first[s]:
                row, scored = scored, scored + 1
            else:
                row, count = count, count + 1
            paths[s, p], token[row], position[row], sequence[row] = row, tokens[s, p], p, s
    return scored, token[:count].copy(), position[:count].copy(), sequence[:count].copy(), paths
