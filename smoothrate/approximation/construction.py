"""A member of the paper's class that approximates a target, written down with no training.

Heads fetch the coordinates by offset. The series is rewritten as plane waves A·cos(2πω·x + φ), and
the ReLU network sums the largest of them:

1. log₂|ω| folds bring the angle into [0, π], at two units each.
2. ν more folds, then undone by rotations, give the cosine's interpolant on 2^ν pieces. (This is the
   polygon of Ben-Tal and Nemirovski's approximation of the circle.)

A large wave gets a large ν, and most need the least. So N waves take about N·log N non-zeros, and
the error falls as S^(−a†) up to that logarithm.

The network is written as ordinary arithmetic on `Form`s, each an affine function of one layer's
units. Adding forms of different depths carries the shallower one's units forward, at one weight a
layer, since relu(u) = u for a unit u.
"""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError, check_real
from smoothrate.networks import POSITION_SIZE, Block, Transformer
from smoothrate.spaces.smoothness import FixedSpace, Integers, Space
from smoothrate.spaces.targets import Target

_NEGLIGIBLE = 1e-15  # cos(π/2), in floating point


class SparseLinear(nn.Module):
    """An affine layer whose parameters are its non-zero weights and its biases."""

    places: Tensor

    def __init__(self, rows: list["Form"], inputs: int) -> None:
        super().__init__()
        self.shape = (len(rows), inputs)
        entries = [(i, j, w) for i, row in enumerate(rows) for j, w in sorted(row.weights.items())]
        table = torch.tensor(entries, dtype=torch.float64).reshape(-1, 3)
        self.register_buffer("places", table[:, :2].T.long().contiguous())
        self.values = nn.Parameter(table[:, 2].clone())
        self.bias = nn.Parameter(torch.tensor([row.constant for row in rows], dtype=torch.float64))

    @property
    def weight(self) -> Tensor:
        with torch.sparse.check_sparse_tensor_invariants(False):
            return torch.sparse_coo_tensor(self.places, self.values, self.shape, is_coalesced=True)

    def forward(self, x: Tensor) -> Tensor:
        out = torch.sparse.mm(self.weight, x.reshape(-1, x.shape[-1]).T) + self.bias[:, None]
        return out.T.reshape(*x.shape[:-1], -1)


class Circuit:
    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._layers: list[list[Form]] = []
        self._carried: dict[tuple[int, int], int] = {}

    def affine(self, weights: dict[int, float], constant: float) -> "Form":
        """A function of the inputs. Those that get carried forward must not be negative."""
        return Form(self, 0, weights, constant)

    def add_unit(self, form: "Form") -> int:
        if form.depth == len(self._layers):
            self._layers.append([])
        self._layers[form.depth].append(form)
        return len(self._layers[form.depth]) - 1

    def carry(self, depth: int, unit: int) -> int:
        if (depth, unit) not in self._carried:
            self._carried[depth, unit] = self.add_unit(Form(self, depth, {unit: 1.0}, 0.0))
        return self._carried[depth, unit]

    def network(self, output: "Form") -> nn.Sequential:
        layers = [*self._layers, [output.at_depth(len(self._layers))]]
        sizes = [self._inputs, *map(len, self._layers)]
        parts = [(SparseLinear(*pair), nn.ReLU()) for pair in zip(layers, sizes, strict=True)]
        return nn.Sequential(*[module for part in parts for module in part][:-1])


@dataclass(frozen=True)
class Form:
    circuit: Circuit
    depth: int
    weights: dict[int, float]
    constant: float

    def relu(self) -> "Form":
        return Form(self.circuit, self.depth + 1, {self.circuit.add_unit(self): 1.0}, 0.0)

    def at_depth(self, depth: int) -> "Form":
        weights = self.weights
        for layer in range(self.depth, depth):
            weights = {self.circuit.carry(layer, unit): w for unit, w in weights.items()}
        return Form(self.circuit, depth, weights, self.constant)

    def __add__(self, other: "Form | float") -> "Form":
        if not isinstance(other, Form):
            return Form(self.circuit, self.depth, self.weights, self.constant + other)
        return total([self, other])

    def __mul__(self, factor: float) -> "Form":
        weights = {unit: w * factor for unit, w in self.weights.items()}
        kept = weights if abs(factor) > _NEGLIGIBLE else {}
        return Form(self.circuit, self.depth, kept, self.constant * factor)

    def __sub__(self, other: "Form | float") -> "Form":
        return self + other * -1.0


def total(forms: list[Form]) -> Form:
    depth, weights = max(form.depth for form in forms), dict[int, float]()
    for form in forms:
        for unit, weight in form.at_depth(depth).weights.items():
            weights[unit] = weights.get(unit, 0.0) + weight
    return Form(forms[0].circuit, depth, weights, sum(form.constant for form in forms))


MAX_WAVES, MAX_CHANNELS = 50_000, 256
_LEVELS = np.arange(21)  # ν; 0 stands for a wave that is left out
_LEAK_SHARE = 1e-3  # of the accuracy, for what heads fetch from other offsets
_UNITS_AT_ONCE = 2**22


@dataclass(frozen=True, kw_only=True, eq=False)
class Construction:
    """Call it like the target. `model` is the torch module, in float64."""

    model: Transformer
    error_bound: float  # proved, on the root mean square error under uniform inputs
    max_weight: float  # B
    nonzeros: int  # S
    waves: int
    space: Space

    @torch.no_grad()
    def __call__(self, x: ArrayLike) -> Floats:
        inputs = torch.tensor(self.space.checked_inputs(x)).to(self.model.embedding)
        pieces = inputs.split(max(1, _UNITS_AT_ONCE // (inputs.shape[1] * (self.waves + 64))))
        return torch.cat([self.model(piece) for piece in pieces]).double().cpu().numpy()


def plane_waves(target: Target) -> tuple[Integers, Floats, Floats]:
    """Frequencies ω (waves, active coordinates), amplitudes and phases, without the constant."""
    terms, weights = target.terms.astype(np.int64), target.coefficients.astype(complex)
    for column, r in enumerate(terms.T):
        mirrored = terms * np.where(np.arange(terms.shape[1]) == column, -1, 1)
        partner = np.empty(len(terms), np.int64)
        partner[np.lexsort(mirrored.T)] = np.lexsort(terms.T)
        # √2·(a·cos + b·sin) = (a − ib)/√2·e^(+iθ) + (a + ib)/√2·e^(−iθ)
        mixed = np.where(r > 0, weights[partner] - 1j * weights, weights + 1j * weights[partner])
        weights = np.where(r == 0, weights, mixed / np.sqrt(2))
    # Of each conjugate pair keep the one whose first non-zero frequency is positive.
    signs = np.sign(np.column_stack([terms, np.zeros(len(terms), np.int64)]))
    kept = signs[np.arange(len(terms)), np.abs(signs).argmax(axis=1)] > 0
    return terms[kept], 2 * np.abs(weights[kept]), np.angle(weights[kept])


def _gain(level: Integers) -> Floats:
    """Times this, the interpolant is cos θ + Σ cos(kθ)/k² over k > 1 with k ≡ ±1 mod 2^(ν+1)."""
    return np.sinc(0.5 ** (level + 1)) ** -2


def _error_bound(amplitudes: Floats, levels: Integers) -> float:
    """The k-th harmonics of different waves are orthogonal; sum their norms over k."""
    energy = np.bincount(levels, amplitudes**2 / 2, len(_LEVELS))
    harmonics = _gain(_LEVELS[1:]) - 1  # Σ 1/k² at each level, and the levels' sets are nested
    return math.sqrt(energy[0]) + float(-np.diff(harmonics, append=0) @ energy[1:].cumsum() ** 0.5)


def _choose_levels(frequencies: Integers, amplitudes: Floats, accuracy: float) -> Integers:
    """Trade each wave's squared error against its non-zeros, at the highest price that will do."""
    folding = 8 + 5 * np.log2(2 + 2 * np.abs(frequencies).sum(axis=1))
    errors = np.r_[1, (_gain(_LEVELS[1:]) - 1) ** 2]
    costs = np.maximum(_LEVELS - 1, 0) * (25 + _LEVELS)

    def levels_at(price: float) -> Integers:
        levels, least = np.zeros(len(amplitudes), np.int64), amplitudes**2
        for level in _LEVELS[1:]:
            loss = amplitudes**2 * errors[level] + price * (folding + costs[level])
            levels[loss < least], least = level, np.minimum(loss, least)
        return levels

    low, high = (2 * math.log(amplitudes.max(initial=0) + accuracy) + end for end in (-90, 0))
    for _ in range(30):
        middle = (low + high) / 2
        enough = _error_bound(amplitudes, levels_at(math.exp(middle))) <= accuracy
        low, high = (middle, high) if enough else (low, middle)
    return levels_at(math.exp(low))


def _polygon_point(angle: Form, span: float, folds: int) -> tuple[Form, Form]:
    """(cos, sin) of an angle in [0, span], interpolated on 2^folds pieces."""
    if folds == 0:
        return angle * ((math.cos(span) - 1) / span) + 1, angle * (math.sin(span) / span)
    above, below = (angle - span / 2).relu(), (angle * -1 + span / 2).relu()
    cos, size = _polygon_point(above + below, span / 2, folds - 1)
    offset = above - below  # |offset| ≥ size, so clipping it to ±size gives size its sign
    sin = (offset + size).relu() - (offset - size).relu() - size
    turn_cos, turn_sin = math.cos(span / 2), math.sin(span / 2)
    return cos * turn_cos - sin * turn_sin, cos * turn_sin + sin * turn_cos


def _cosine(circuit: Circuit, slopes: dict[int, float], phase: float, level: int) -> Form:
    """The interpolant of cos(π·t), t = Σ slope·x + phase, for x in [0, 1]."""
    lowest = phase + sum(min(slope, 0) for slope in slopes.values())
    t = circuit.affine(slopes, phase - 2 * math.floor(lowest / 2))
    top = t.constant + sum(max(slope, 0) for slope in slopes.values())
    while top > 1:  # the cosine is even about every whole t
        top = math.ceil(top / 2)
        t = t.relu() - (t - top).relu() * 2
    return _polygon_point(t * math.pi, math.pi, 0 if level == 1 else level)[0]


def _summed(waves: list[Form], constant: Form, bound: float) -> Form:
    """Waves end at different depths; one unit carries the sum so far, lifted above zero."""
    running = constant
    for depth, ending in groupby(sorted(waves, key=lambda w: w.depth), lambda w: w.depth):
        if running.weights:
            running = (running + bound).relu() - bound
        running = total([running.at_depth(depth), *ending])
    return running


def construct_network(target: Target, accuracy: float) -> Construction:
    """A transformer whose root mean square distance from `target` is at most `accuracy`.

    Arguments:
        target: From `sample_target`, in a `Mixed` or `Anisotropic` space.
        accuracy: The distance allowed, under uniform inputs.

    Returns:
        A callable like the target, with the torch `model`, its proved `error_bound`, and the
        paper's B and S as `max_weight` and `nonzeros`.
    """
    if not isinstance(target, Target) or not isinstance(space := target.space, FixedSpace):
        raise InputError("give a target from sample_target, in a Mixed or Anisotropic space")
    if space.channels > MAX_CHANNELS:
        raise InputError(f"the target has {space.channels} channels; give at most {MAX_CHANNELS}")
    frequencies, amplitudes, phases = plane_waves(target)
    bound = abs(target.coefficients[0]) + float(_gain(_LEVELS[1:2])[0] * amplitudes.sum())
    check_real("accuracy", accuracy, 1e-9 * bound, strict=True)
    levels = _choose_levels(frequencies, amplitudes, (1 - _LEAK_SHARE) * accuracy)
    if len(kept := np.flatnonzero(levels)) > MAX_WAVES:
        raise InputError(
            f"accuracy {accuracy:g} takes {len(kept):,} waves, over the limit of {MAX_WAVES:,}; "
            "ask for less"
        )
    used = np.flatnonzero(frequencies[kept].any(axis=0))
    channel, place = np.unravel_index(target.blocks.active[used], space.a.shape)
    coordinates = (place * space.channels + channel).tolist() or [0]
    size = POSITION_SIZE + space.channels + len(coordinates)
    with torch.random.fork_rng(devices=[]):  # the block draws a dense layer, which is replaced
        block = Block(space.radius, len(coordinates), [size, 1])
    model = Transformer(space.channels, [block], clip=bound).double()
    scales = (amplitudes * _gain(levels))[kept]
    steepness = 1 + math.tau * scales @ np.abs(frequencies[kept]).sum(axis=1)
    margin = max(1.0, math.log(space.a.shape[1] * steepness / (_LEAK_SHARE * accuracy)))
    slots, circuit = model.fetch_by_offset(coordinates, margin).tolist(), Circuit(size)
    waves = []
    for wave, scale in zip(kept.tolist(), scales.tolist(), strict=True):
        slopes = {slots[i]: 2.0 * r for i, r in enumerate(frequencies[wave, used].tolist()) if r}
        waves.append(_cosine(circuit, slopes, phases[wave] / math.pi, int(levels[wave])) * scale)
    block.feed = circuit.network(_summed(waves, circuit.affine({}, target.coefficients[0]), bound))
    sizes = model.size()
    return Construction(
        model=model,
        error_bound=_error_bound(amplitudes, levels) + _LEAK_SHARE * accuracy,
        max_weight=sizes["max_weight"],
        nonzeros=int(sizes["nonzeros"]),
        waves=len(kept),
        space=space,
    )
