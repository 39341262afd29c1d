"""Write a deep, sparse ReLU network as ordinary arithmetic.

A `Form` is an affine function of one layer's units. Adding forms of different depths carries the
shallower one's units forward, at one weight a layer, since relu(u) = u for a unit u.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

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
