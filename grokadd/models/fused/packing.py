"""Turn padded sequences into rows, one for each token that has to be computed.

Padding gets no row. Under a causal mask, sequences that start alike have the same activations
there, so neighbours in a sorted batch share the rows of their common prefix.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grokadd.tasks.sequences import Sequences


class Rows(NamedTuple):
    """The first `scored` rows need logits; they come in reading order, and are never shared."""

    scored: int
    token: NDArray[np.int32]
    position: NDArray[np.int32]
    sequence: NDArray[np.int32]  # a sequence that holds the row
    paths: NDArray[np.int32]  # (sequences, length): the row of each token


def pack(sequences: Sequences, share: bool) -> Rows:
    """Rows for all positions up to the last that is scored."""
    tokens, positions = sequences.tokens, np.arange(sequences.tokens.shape[1])
    needed = positions < sequences.stop[:, None]
    context = needed & (positions < sequences.first[:, None])
    scored, own = needed & ~context, context.copy()
    if share:
        alike = context[1:] & context[:-1] & (tokens[1:] == tokens[:-1])
        own[1:] &= ~np.logical_and.accumulate(alike, axis=1)
    cells = np.concatenate([np.flatnonzero(scored), np.flatnonzero(own)]).astype(np.int32)
    paths = np.zeros(tokens.shape, np.int32)
    paths.reshape(-1)[cells] = np.arange(len(cells))
    # Context rows are numbered last and in order, so a token shares the largest above it.
    np.copyto(paths, np.maximum.accumulate(paths, axis=0), where=context)
    sequence, position = np.divmod(cells, np.int32(len(positions)))
    return Rows(int(scored.sum()), tokens.take(cells), position, sequence, paths)
