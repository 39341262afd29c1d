"""A Gaussian over a module's weights, with a prior that the sample sets.

- Each weight has a Gaussian prior, whose variance is a product of one factor for each of its
  indices. So a unit, a channel or an offset can be strong, weak or pruned. The factors maximise
  the evidence (MacKay, 1992), and those of one axis share a heavy-tailed law.
- A tensor of three axes has a further factor for each *fibre*: the weights that share their first
  and last index, such as a head's function of one channel. Among many idle fibres some fit the
  noise by chance, so each is charged the log of the number that it was chosen from.
- Adam runs in units of that prior, in the eigenbasis of a Kronecker-factored curvature, as in SOAP
  (Vyas et al., 2024). The curvature is read from the scatter of the batches' gradients.

Weights are one flat vector. For a stack of fits, each such vector has a row for each of them.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smoothrate._runkit.arrays import Floats
from smoothrate.estimators.interface import Diverged
from smoothrate.estimators.options import TrainerOptions

_AXES = 3  # further axes of a tensor are merged into its third
_PLACES = _AXES + 1  # a tensor's fibres count as one more axis
_LONGEST_AXIS = 512  # a longer one keeps its own basis, since eigenvectors cost its cube
_REMEMBERED = 25  # about this many gradients make a covariance
_TINY = 1e-20
_LEAST_SCALE = 1e-6
_LARGEST_MOVE = 4.0  # of a factor of the prior's variance, in one stage
_LARGEST_GROWTH = 20.0  # of a prior's standard deviation; weights that cancel could run away

_Product = tuple[Tensor, Tensor | None, Tensor]


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    """A row for each fit. A lone one has no such axis, since batched products are slower."""
    return torch.stack(list(parts)) if len(parts) > 1 else parts[0]


def ramp(first: float, last: float, done: Any) -> Any:
    return first + (last - first) * np.minimum(done, 1)


def as_real(weight: Tensor) -> Tensor:
    return torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight


def _axes(weight: Tensor) -> list[int]:
    sizes = [size for size in weight.shape if size > 1] or [1]
    return sizes if len(sizes) <= _AXES else [*sizes[: _AXES - 1], math.prod(sizes[_AXES - 1 :])]


def _sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    sums = values.new_zeros(*values.shape[:-1], count)
    return sums.scatter_add_(-1, groups.expand_as(values), values)


class Layout:
    """All the weights as one flat vector, and the indices of all their axes as another."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.shapes = [_axes(weight) for weight in weights]
        self.sizes = [weight.numel() for weight in weights]
        self.lengths: list[int] = []
        indices, places, choices = [], list[int](), list[int]()
        for shape in self.shapes:
            # A tensor with fewer axes has axes of one index in their place, and one fibre.
            padded, has_fibres = shape + [1] * (_AXES - len(shape)), len(shape) == _AXES
            first, middle, last = np.indices(padded).reshape(_AXES, -1)
            fibre = (first * padded[-1] + last) * has_fibres
            lengths = [*padded, fibre[-1] + 1]
            starts = sum(self.lengths) + np.cumsum(lengths) - lengths
            indices.append(np.stack([first, middle, last, fibre]) + starts[:, None])
            places += [k if k < len(shape) or has_fibres else -1 for k in range(_PLACES)]
            choices += [1] * _AXES + [padded[0]]
            self.lengths += map(int, lengths)
        axes = np.arange(len(places)).repeat(self.lengths)
        # For each weight its indices. For each index its axis, that axis's place, and among how
        # many it was chosen.
        self._indices, self._axis_of, self.places, self.choices = (
            torch.as_tensor(array).to(weights[0].device)
            for array in (np.hstack(indices), axes, np.array(places)[axes], np.array(choices)[axes])
        )

    def by_index(self, values: Tensor, place: int) -> Tensor:
        """Sums over the weights of each index whose axis is in this place; zero for the others."""
        return _sums(values, self._indices[place], len(self.places))

    def by_axis(self, values: Tensor) -> Tensor:
        """For each index, the sum over its axis."""
        return _sums(values, self._axis_of, len(self.lengths)).index_select(-1, self._axis_of)

    def spread(self, values: Tensor, place: int) -> Tensor:
        """For each weight, the value of its index."""
        return values.index_select(-1, self._indices[place])

    def product(self, values: Tensor, places: int) -> Tensor:
        """For each weight, over its indices in the first so many places."""
        return reduce(torch.mul, (self.spread(values, place) for place in range(places)))


class Eigenbasis:
    """For each axis of each matrix, the covariance of the gradients along it, and its eigenvectors.

    Where the gradients are too few to give a covariance, as a vector's are, the basis stays.
    """

    def __init__(self, layout: Layout, are_matrices: list[bool], flat: Tensor) -> None:
        self._layout = layout
        self._turned = {
            (tensor, place): size
            for tensor, shape in enumerate(layout.shapes)
            for place, size in enumerate(shape)
            if are_matrices[tensor]
            and 1 < size <= min(_LONGEST_AXIS, _REMEMBERED * layout.sizes[tensor] / size)
        }
        self._covariances, self._vectors, self._squares = (
            flat.new_zeros(*flat.shape[:-1], sum(size**2 for size in self._turned.values()))
            for _ in range(3)
        )
        vectors, squares = self._matrices(self._vectors), self._matrices(self._squares)
        for matrix in (*vectors, *squares):
            matrix.diagonal(dim1=-2, dim2=-1).fill_(1)
        self._buffers = [torch.empty_like(flat) for _ in range(_AXES + 1)]
        self._into = self._products(vectors)
        self._out_of = self._products([matrix.mT for matrix in vectors])
        self._diagonal = self._products([matrix.mT for matrix in squares])

    def _matrices(self, flat: Tensor) -> list[Tensor]:
        sizes = list(self._turned.values())
        parts = flat.split([size**2 for size in sizes], -1)
        return [part.unflatten(-1, (size, size)) for part, size in zip(parts, sizes, strict=True)]

    def _products(self, matrices: list[Tensor]) -> list[_Product]:
        """Each turns a tensor's first axis and moves it to the end, from a buffer to the next."""
        matrix_of, products = dict(zip(self._turned, matrices, strict=True)), []
        parts = [buffer.split(self._layout.sizes, -1) for buffer in self._buffers]
        for tensor in dict.fromkeys(tensor for tensor, _ in matrix_of):
            shape = self._layout.shapes[tensor]
            path = [parts[buffer][tensor] for buffer in (*range(len(shape)), _AXES)]
            for place, size in enumerate(shape):
                source = path[place].unflatten(-1, (size, -1)).mT
                out = path[place + 1].unflatten(-1, (-1, size))
                products.append((source, matrix_of.get((tensor, place)), out))
        return products

    def _apply(self, products: list[_Product], flat: Tensor) -> Tensor:
        self._buffers[0].copy_(flat)
        self._buffers[-1].copy_(flat)
        multiply = torch.mm if flat.ndim == 1 else torch.bmm
        for source, matrix, out in products:
            if matrix is None:
                out.copy_(source)
            else:
                multiply(source, matrix, out=out)
        return self._buffers[-1].clone()

    def into(self, flat: Tensor) -> Tensor:
        return self._apply(self._into, flat)

    def out_of(self, flat: Tensor) -> Tensor:
        return self._apply(self._out_of, flat)

    def diagonal_of(self, eigenvalues: Tensor) -> Tensor:
        return self._apply(self._diagonal, eigenvalues)

    def renew(self, samples: Tensor, diagonal: Tensor, growth: Tensor, memory: float) -> Tensor:
        """Returns the eigenvalues of a Kronecker product, which has the trace of `diagonal`.

        `samples` (count, weights) are new gradients. Each index's unit has had this `growth`.
        """
        layout, add_product = self._layout, Tensor.addmm_ if growth.ndim == 1 else Tensor.baddbmm_
        parts = samples.movedim(0, -2).split(layout.sizes, -1)
        grown, covariances = growth.split(layout.lengths, -1), self._matrices(self._covariances)
        for (tensor, place), old in zip(self._turned, covariances, strict=True):
            rank, factor = len(shape := layout.shapes[tensor]), grown[_PLACES * tensor + place]
            along = parts[tensor].unflatten(-1, shape).movedim(place - rank, -rank - 1)
            rows = along.flatten(-rank)
            old.mul_(factor[..., None] * factor[..., None, :])
            add_product(old, rows, rows.mT, beta=memory, alpha=1 - memory)
        sums = torch.stack([layout.by_index(diagonal, place) for place in range(_AXES)]).sum(0)
        # Small eigenproblems are quicker on the host.
        values, vectors = sums.to("cpu", copy=True), self._covariances.to("cpu", copy=True)
        if not vectors.isfinite().all():
            raise Diverged("the gradients were not finite")
        by_axis = values.split(layout.lengths, -1)
        for (tensor, place), matrix in zip(self._turned, self._matrices(vectors), strict=True):
            found = torch.linalg.eigh(matrix.double())
            by_axis[_PLACES * tensor + place].copy_(found.eigenvalues)
            matrix.copy_(found.eigenvectors)
        torch.square(self._vectors.copy_(vectors), out=self._squares)
        shares = values.to(diagonal.device).clamp_(min=_TINY)
        trace = layout.spread(layout.by_axis(sums), 0)
        return trace * layout.product(shares / layout.by_axis(shares), _AXES)


def _prior_of(weight: Tensor, options: TrainerOptions) -> Tensor:
    """(3, entries): its first values, and its prior's centre and standard deviation.

    A matrix's prior is centred on zero, and starts at least as wide as its initial weights. That of
    a vector, such as a bias or a gain, is centred on its initial value.
    """
    values = as_real(weight.detach()).flatten()
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    centre, scale = values, options.vector_prior
    if weight.ndim > 1:
        size, fan_in = float(values.square().mean().sqrt()), weight[0].numel()
        centre = torch.zeros_like(values)
        scale = max(options.matrix_prior * size, options.least_prior / fan_in**0.5)
    return torch.stack([values, centre, torch.full_like(values, scale)])


class Posterior:
    """Its state is in the eigenbasis, in units of the prior.

    `fits` has the weights of each module in the stack, and `batches` make an epoch.
    """

    def __init__(self, fits: list[list[Tensor]], options: TrainerOptions, batches: float) -> None:
        self.options, self._batches, self._damping = options, batches, options.damping * batches
        self._weights = [as_real(weight.detach()) for weights in fits for weight in weights]
        self._layout = layout = Layout(self._weights[: len(fits[0])])
        priors = [torch.cat([_prior_of(w, options) for w in weights], dim=1) for weights in fits]
        start, self._centre, self.scale = map(_stacked, zip(*priors, strict=True))
        self._drawn = torch.zeros_like(start)
        parts = self._drawn.view(-1).split(layout.sizes * len(fits))
        self._views = [part.view(w.shape) for part, w in zip(parts, self._weights, strict=True)]
        self._widest = _LARGEST_GROWTH * self.scale
        self.basis = Eigenbasis(layout, [weight.ndim > 1 for weight in fits[0]], start)
        self.mean = (start - self._centre) / self.scale
        self.average = self.mean.clone()
        self.curvature, self._momentum, self._second, self._diagonal = (
            torch.zeros_like(start) for _ in range(4)
        )
        # Of the prior's variance, by index.
        self._factors = start.new_ones(*start.shape[:-1], len(layout.places))
        self._lengths, self._memory = layout.by_axis(self._factors), 0.0

    @property
    def changed_by_a_step(self) -> list[Tensor]:
        return [self.mean, self.average, self._momentum, self._second]

    def column(self, values: Floats) -> Tensor:
        """A number for each fit, in the shape that scales its row."""
        return self.mean.new_tensor(values).view(*self.mean.shape[:-1], 1)

    def load(self, point: Tensor) -> None:
        """Give the module the weights at this point."""
        torch.addcmul(self._centre, self.scale, self.basis.out_of(point), out=self._drawn)
        torch._foreach_copy_(self._weights, self._views)

    def step(self, gradient: Tensor, rate: Tensor) -> None:
        options = self.options
        self._momentum.lerp_(gradient, 1 - options.momentum)
        self._second.lerp_(gradient.square_(), 1 - options.second_momentum)
        self.mean.addcmul_((self._second + self._damping).rsqrt_(), self._momentum * rate, value=-1)
        self.average.lerp_(self.mean, options.averaging)

    def freedom(self) -> Tensor:
        return (self.curvature / (1 + self.curvature)).sum(-1)

    def evidence(self, done: float, rate: float) -> Tensor:
        """The factor by which each index's prior standard deviation should grow.

        At the evidence's maximum, a group of weights pays as much penalty as it has degrees of
        freedom. An index with few of those follows the pool of its axis's weak indices.
        """
        layout, options, curvature = self._layout, self.options, self.curvature
        thrift = ramp(options.first_thrift, options.thrift, done / options.heating_fraction)
        second = curvature * self._batches
        wander = options.wander * rate / 2 * second * (second + self._damping).rsqrt()
        freedom = self.basis.diagonal_of((thrift * curvature + wander) / (1 + curvature))
        paid, growth = self.basis.out_of(self.average).square(), torch.ones_like(self._factors)
        weakness = 1 / self._factors
        weakness *= self._lengths / layout.by_axis(weakness)
        strictness = np.clip((done - options.sparse_from) / options.sparse_over, 0, 1)
        charged = options.pooling + options.sparsity * strictness * layout.choices.log()
        for place in range(_PLACES if options.sparsity else _AXES):
            pays, has = layout.by_index(paid, place), layout.by_index(freedom, place)
            pool = layout.by_axis(weakness * pays) + options.reserve
            pool /= layout.by_axis(weakness * has) + options.reserve_freedom
            pays += options.pooling * weakness * pool.clamp_(1 / _LARGEST_MOVE, _LARGEST_MOVE)
            move = (pays / (has + charged)).clamp_(1 / _LARGEST_MOVE, _LARGEST_MOVE)
            move = move.pow_(options.adaptation).where(layout.places == place, 1)
            paid /= layout.spread(move, place)
            growth *= move
        self._factors *= growth
        self._factors *= self._lengths / layout.by_axis(self._factors)
        self._factors.clamp_(min=_LEAST_SCALE**2)
        return growth.sqrt_()

    def renew(self, scatter: Tensor, growth: Tensor | None) -> None:
        """The weights stay as they are. The curvature is the sum of `scatter`'s outer products."""
        basis, options, memory = self.basis, self.options, self._memory
        growth = torch.ones_like(self._factors) if growth is None else growth
        mean, momentum = basis.out_of(self.mean) * self.scale, basis.out_of(self._momentum)
        self.scale.mul_(self._layout.product(growth, _PLACES))
        self.scale.clamp_(min=_LEAST_SCALE).clamp_(max=self._widest)
        self._diagonal.lerp_(scatter.square().sum(0), 1 - memory)
        scatter, self._memory = scatter * self.scale, options.memory
        self.curvature = basis.renew(scatter, self._diagonal * self.scale.square(), growth, memory)
        measured = torch.stack([basis.into(row) for row in scatter]).square_().sum(0)
        self.curvature.lerp_(measured, options.measured)
        self.average.copy_(self.mean.copy_(basis.into(mean / self.scale)))
        torch.mul(self.curvature, self._batches, out=self._second)
        # What leaks from a stiff direction into a flat one would throw the weights far.
        limit = (self._second + self._damping).sqrt_() * options.carried_momentum
        torch.clamp(basis.into(momentum), -limit, limit, out=self._momentum)
