"""Does the model compute with the helix? The patching test of Kantamneni and Tegmark (2025).

The model runs on a + b. At one layer's input, the stream at a is replaced by a fit's prediction for
another number a′. If the fit holds what the model uses, the model answers a′ + b.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from grokadd.analysis.layer_fits import Numbers, held_out_fits
from grokadd.analysis.spectra import Floats

MIN_ACCURACY, MIN_PAIRS = 0.25, 10


class Reading(NamedTuple):
    """Of the answer to each source problem."""

    logits: Floats
    wins: NDArray[np.bool_]


class Adder(Protocol):
    """A model that is asked problems whose first operand is one token.

    Attributes:
        numbers: The values of that operand, rising.
        streams: (layers + 1, numbers, width): the stream at it, before each layer and after all.
    """

    numbers: Numbers
    streams: Floats

    def problems(self, rng: np.random.Generator) -> tuple[Numbers, Numbers]:
        """Base and source problems, (pairs, operands), that differ in the first operand alone."""

    def read(
        self, base: Numbers, source: Numbers, patch: tuple[int, Floats] | None = None
    ) -> Reading:
        """Run on `base`. A patch is a layer, and each problem's new input to it at the operand."""


class Outcome(TypedDict):
    logit_rise: list[float]  # at each layer's input: of the source's answer, over no patch
    wins: list[float]  # the fraction of pairs in which the model gives that answer


class LayerPatching(TypedDict):
    periods: list[float]
    problems: int
    accuracy: float  # on those, unpatched
    pairs: int  # with both problems answered correctly; 0 if the model cannot add
    patches: dict[str, Outcome]  # "activation", and each kind of fit


def patch_layers(adder: Adder, periods: Sequence[float]) -> LayerPatching:
    base, source = adder.problems(np.random.default_rng(0))
    right = adder.read(base, base).wins if len(base) else np.zeros(0, bool)
    found: LayerPatching = {
        "periods": list(periods),
        "problems": len(base),
        "accuracy": float(right.sum() / max(1, len(base))),
        "pairs": 0,
        "patches": {},
    }
    if found["accuracy"] < MIN_ACCURACY:
        return found
    right &= adder.read(source, source).wins
    if right.sum() < MIN_PAIRS:
        return found
    base, source, found["pairs"] = base[right], source[right], int(right.sum())
    unpatched, rows = adder.read(base, source), np.searchsorted(adder.numbers, source[:, 0])
    for layer, stream in enumerate(adder.streams[:-1]):
        stand_ins = {"activation": stream, **held_out_fits(adder.numbers, stream, periods)}
        for name, vectors in stand_ins.items():
            patched = adder.read(base, source, (layer, vectors[rows]))
            outcome = found["patches"].setdefault(name, {"logit_rise": [], "wins": []})
            outcome["logit_rise"].append(float(np.mean(patched.logits - unpatched.logits)))
            outcome["wins"].append(float(patched.wins.mean()))
    return found
