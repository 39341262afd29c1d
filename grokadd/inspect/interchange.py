"""Patching between problems: copy one position's residual stream, and see if the answer follows.

A pair is read at the first token where its two replies differ, so the model has seen the same
reply in both up to there.
"""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from grokadd.inspect.aligned import Pairs
from grokadd.inspect.probes import Site
from grokadd.models.tracing import Edit, run_with_hooks, stream_names
from grokadd.models.transformer import Transformer


class Effect(TypedDict):
    flipped: float  # the fraction of pairs in which the source's token is the likeliest
    logit_difference: float  # the source's token minus the base's


class Interchange(TypedDict):
    pairs: int
    base: Effect  # with no patch
    source: Effect  # on the source problem itself
    flipped: list[list[float]]  # (stream, position), as is the next
    logit_difference: list[list[float]]


class Patcher:
    def __init__(self, model: Transformer, pairs: Pairs) -> None:
        self.model, self.names = model, stream_names(model)
        base, source = (sample.tokens.to(model.device) for sample in (pairs.base, pairs.source))
        differs = (base != source)[:, pairs.base.prompt_length :]
        self.rows = torch.arange(len(base), device=model.device)
        written = pairs.base.prompt_length + differs.int().argmax(dim=1)
        self.reading, self.length = written - 1, int(written.max())
        self.base_token, self.source_token = base[self.rows, written], source[self.rows, written]
        self.base = run_with_hooks(model, base[:, : self.length], names=self.names)
        self.source = run_with_hooks(model, source[:, : self.length], names=self.names)

    def effect(self, logits: Tensor) -> Effect:
        read = logits[self.rows, self.reading]
        difference = read[self.rows, self.source_token] - read[self.rows, self.base_token]
        return {
            "flipped": (read.argmax(dim=1) == self.source_token).float().mean().item(),
            "logit_difference": difference.mean().item(),
        }

    def patched(self, site: Site) -> Effect:
        name, position = self.names[site["stream"]], site["position"]
        if position >= self.length or torch.equal(
            self.base[name][:, position], self.source[name][:, position]
        ):
            return self.effect(self.base.logits)

        def copy(stream: Tensor) -> None:
            stream[:, position] = self.source[name][:, position]

        edits: Mapping[str, Edit] = {name: copy}
        return self.effect(run_with_hooks(self.model, self.base.tokens, edits).logits)


def interchange(model: Transformer, pairs: Pairs) -> Interchange:
    """Patch every stream at every position, one at a time."""
    patcher, positions = Patcher(model, pairs), range(pairs.base.inputs.shape[1])
    effects = [
        [patcher.patched({"stream": stream, "position": position}) for position in positions]
        for stream in range(len(patcher.names))
    ]
    return {
        "pairs": len(pairs.base),
        "base": patcher.effect(patcher.base.logits),
        "source": patcher.effect(patcher.source.logits),
        "flipped": [[effect["flipped"] for effect in row] for row in effects],
        "logit_difference": [[effect["logit_difference"] for effect in row] for row in effects],
    }


def carriers(found: Interchange, threshold: float = 0.25) -> list[list[int]]:
    """For each stream, the positions whose patch flips `threshold` more pairs than no patch."""
    rises = np.array(found["flipped"]) - found["base"]["flipped"]
    return [np.flatnonzero(row >= threshold).tolist() for row in rises]
