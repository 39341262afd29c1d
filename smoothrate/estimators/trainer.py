"""The general trainer: variational learning, with a prior that the sample sets.

It sees a module's weight tensors and their gradients, and nothing of its architecture.

- Each weight has a Gaussian prior, whose variance is a product of one factor for each of its
  indices. So a unit, a channel or an offset can be strong, weak or pruned. The factors maximise
  the evidence (MacKay, 1992), and those of one axis share a heavy-tailed law.
- Adam runs in units of that prior, in the eigenbasis of a Kronecker-factored curvature, as in SOAP
  (Vyas et al., 2024). The curvature is read from the scatter of the batches' gradients.
- Gradients are taken at weights drawn from the Gaussian posterior that these give. That penalises
  a layer for leaning on what another has fitted to noise. It also makes the training loss an
  estimate of the noise's variance, so no part of the sample is held out.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.threads import flushed_denormals
from smoothrate.estimators.interface import Diverged, Estimator, Task
from smoothrate.estimators.loop import PlainLoop, like, predict_in_pieces, squared_loss
from smoothrate.estimators.options import LoopOptions, TrainerOptions

_AXES = 3  # further axes of a tensor are merged into its third
_LONGEST_AXIS = 512  # a longer one keeps its own basis, since eigenvectors cost its cube
_REMEMBERED = 25  # about this many gradients make a covariance
_TINY = 1e-20
_LEAST_SCALE = 1e-6
_LARGEST_MOVE = 4.0  # of a factor of the prior's variance, in one stage
_LARGEST_GROWTH = 20.0  # of a prior's standard deviation; weights that cancel could run away
_LEAST_NOISE = 1e-8  # of the labels' variance, so that exact labels leave some penalty

# From a batch's rows to its mean squared error. It writes that error's gradient, as a flat vector.
Gradient = Callable[[Tensor, Tensor], Tensor | float]
_Product = tuple[Tensor, Tensor | None, Tensor]


def _real(weight: Tensor) -> Tensor:
    return torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight


def _axes(weight: Tensor) -> list[int]:
    sizes = [size for size in weight.shape if size > 1] or [1]
    return sizes if len(sizes) <= _AXES else [*sizes[: _AXES - 1], math.prod(sizes[_AXES - 1 :])]


class Layout:
    """All the weights as one flat vector, and the indices of all their axes as another."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.shapes = [_axes(weight) for weight in weights]
        self.sizes = [weight.numel() for weight in weights]
        # A tensor with fewer axes has axes of one index in their place.
        padded = [shape + [1] * (_AXES - len(shape)) for shape in self.shapes]
        self.lengths = [length for shape in padded for length in shape]
        starts = (np.cumsum(self.lengths) - self.lengths).reshape(-1, _AXES, 1)
        pairs = zip(padded, starts, strict=True)
        indices = np.hstack([np.indices(shape).reshape(_AXES, -1) + at for shape, at in pairs])
        places = [k if k < len(shape) else -1 for shape in self.shapes for k in range(_AXES)]
        axes = np.arange(len(places)).repeat(self.lengths)
        # For each weight its three indices; for each index its axis, and that axis's place.
        self._indices, self._axis_of, self.places = (
            torch.as_tensor(array).to(weights[0].device)
            for array in (indices, axes, np.array(places)[axes])
        )

    def by_index(self, values: Tensor, place: int) -> Tensor:
        """Sums over the weights of each index whose axis is in this place; zero for the others."""
        return values.new_zeros(len(self.places)).scatter_add_(0, self._indices[place], values)

    def by_axis(self, values: Tensor) -> Tensor:
        """For each index, the sum over its axis."""
        sums = values.new_zeros(len(self.lengths)).scatter_add_(0, self._axis_of, values)
        return sums.index_select(0, self._axis_of)

    def spread(self, values: Tensor, place: int) -> Tensor:
        """For each weight, the value of its index."""
        return values.index_select(0, self._indices[place])

    def product(self, values: Tensor) -> Tensor:
        return self.spread(values, 0) * self.spread(values, 1) * self.spread(values, 2)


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
            flat.new_zeros(sum(size**2 for size in self._turned.values())) for _ in range(3)
        )
        vectors, squares = self._matrices(self._vectors), self._matrices(self._squares)
        for matrix in (*vectors, *squares):
            matrix.diagonal().fill_(1)
        self._buffers = [torch.empty_like(flat) for _ in range(_AXES + 1)]
        self._into = self._products(vectors)
        self._out_of = self._products([matrix.T for matrix in vectors])
        self._diagonal = self._products([matrix.T for matrix in squares])

    def _matrices(self, flat: Tensor) -> list[Tensor]:
        sizes = list(self._turned.values())
        parts = flat.split([size**2 for size in sizes])
        return [part.view(size, size) for part, size in zip(parts, sizes, strict=True)]

    def _products(self, matrices: list[Tensor]) -> list[_Product]:
        """Each turns a tensor's first axis and moves it to the end, from a buffer to the next."""
        matrix_of, products = dict(zip(self._turned, matrices, strict=True)), []
        parts = [buffer.split(self._layout.sizes) for buffer in self._buffers]
        for tensor in dict.fromkeys(tensor for tensor, _ in matrix_of):
            shape = self._layout.shapes[tensor]
            path = [parts[buffer][tensor] for buffer in (*range(len(shape)), _AXES)]
            for place, size in enumerate(shape):
                source, out = path[place].view(size, -1).T, path[place + 1].view(-1, size)
                products.append((source, matrix_of.get((tensor, place)), out))
        return products

    def _apply(self, products: list[_Product], flat: Tensor) -> Tensor:
        self._buffers[0].copy_(flat)
        self._buffers[-1].copy_(flat)
        for source, matrix, out in products:
            if matrix is None:
                out.copy_(source)
            else:
                torch.mm(source, matrix, out=out)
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
        layout = self._layout
        parts, grown = samples.split(layout.sizes, 1), growth.split(layout.lengths)
        for (tensor, place), old in zip(
            self._turned, self._matrices(self._covariances), strict=True
        ):
            rows = parts[tensor].view(-1, *layout.shapes[tensor]).movedim(place + 1, 0).flatten(1)
            factor = grown[_AXES * tensor + place]
            old.mul_(factor.outer(factor)).addmm_(rows, rows.T, beta=memory, alpha=1 - memory)
        sums = torch.stack([layout.by_index(diagonal, place) for place in range(_AXES)]).sum(0)
        # Small eigenproblems are quicker on the host.
        values, vectors = sums.to("cpu", copy=True), self._covariances.to("cpu", copy=True)
        if not vectors.isfinite().all():
            raise Diverged("the gradients were not finite")
        by_axis = values.split(layout.lengths)
        for (tensor, place), matrix in zip(self._turned, self._matrices(vectors), strict=True):
            found = torch.linalg.eigh(matrix.double())
            by_axis[_AXES * tensor + place].copy_(found.eigenvalues)
            matrix.copy_(found.eigenvectors)
        torch.square(self._vectors.copy_(vectors), out=self._squares)
        shares = values.to(diagonal.device).clamp_(min=_TINY)
        trace = layout.spread(layout.by_axis(sums), 0)
        return trace * layout.product(shares / layout.by_axis(shares))


class Posterior:
    """A Gaussian over a module's weights. Its state is in the eigenbasis, in units of the prior.

    A matrix's prior is centred on zero, and starts at least as wide as its initial weights. That of
    a vector, such as a bias or a gain, is centred on its initial value. `batches` make an epoch.
    """

    def __init__(self, weights: list[Tensor], options: TrainerOptions, batches: float) -> None:
        self.options, self._batches, self._damping = options, batches, options.damping * batches
        self._weights = [_real(weight.detach()) for weight in weights]
        self._layout = layout = Layout(self._weights)
        start = torch.cat([weight.flatten() for weight in self._weights])
        start = start.to(torch.promote_types(start.dtype, torch.float32))
        self._drawn, self._centre, self.scale = (torch.zeros_like(start) for _ in range(3))
        pairs = zip(self._drawn.split(layout.sizes), self._weights, strict=True)
        self._views = [part.view(weight.shape) for part, weight in pairs]
        parts = (flat.split(layout.sizes) for flat in (start, self._centre, self.scale))
        for weight, values, centre, scale in zip(weights, *parts, strict=True):
            if weight.ndim > 1:
                size, fan_in = float(values.square().mean().sqrt()), weight[0].numel()
                scale.fill_(max(options.matrix_prior * size, options.least_prior / fan_in**0.5))
            else:
                centre.copy_(values)
                scale.fill_(options.vector_prior)
        self._widest = _LARGEST_GROWTH * self.scale
        self.basis = Eigenbasis(layout, [weight.ndim > 1 for weight in weights], start)
        self.mean = (start - self._centre) / self.scale
        self.average = self.mean.clone()
        self.curvature, self._momentum, self._second, self._diagonal = (
            torch.zeros_like(start) for _ in range(4)
        )
        self._factors = start.new_ones(len(layout.places))  # of the prior's variance, by index
        self._lengths, self._memory = layout.by_axis(self._factors), 0.0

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

    def freedom(self) -> float:
        return (self.curvature / (1 + self.curvature)).sum().item()

    def evidence(self, done: float, rate: float) -> Tensor:
        """The factor by which each index's prior standard deviation should grow.

        At the evidence's maximum, a group of weights pays as much penalty as it has degrees of
        freedom. An index with few of those follows the pool of its axis's weak indices.
        """
        layout, options, curvature = self._layout, self.options, self.curvature
        thrift = _ramp(options.first_thrift, options.thrift, done / options.heating_fraction)
        second = curvature * self._batches
        wander = options.wander * rate / 2 * second * (second + self._damping).rsqrt()
        freedom = self.basis.diagonal_of((thrift * curvature + wander) / (1 + curvature))
        paid, growth = self.basis.out_of(self.average).square(), torch.ones_like(self._factors)
        weakness = 1 / self._factors
        weakness *= self._lengths / layout.by_axis(weakness)
        for place in range(_AXES):
            pays, has = layout.by_index(paid, place), layout.by_index(freedom, place)
            pool = layout.by_axis(weakness * pays) + options.reserve
            pool /= layout.by_axis(weakness * has) + options.reserve_freedom
            pays += options.pooling * weakness * pool.clamp_(1 / _LARGEST_MOVE, _LARGEST_MOVE)
            move = (pays / (has + options.pooling)).clamp_(1 / _LARGEST_MOVE, _LARGEST_MOVE)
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
        self.scale.mul_(self._layout.product(growth)).clamp_(min=_LEAST_SCALE).clamp_(
            max=self._widest
        )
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


class Stage:
    """Some steps. They read and write only tensors that last, so that a GPU can replay them."""

    def __init__(self, posterior: Posterior, gradient: Gradient, steps: int, batch: int) -> None:
        self._posterior, self._gradient, flat = posterior, gradient, posterior.mean
        self.rows = flat.new_zeros((steps, batch), dtype=torch.long)
        self.rates, self.penalties, self.losses = (flat.new_zeros(steps) for _ in range(3))
        self.deviation, self.weight = torch.zeros_like(flat), torch.zeros_like(flat)
        self.gradients = flat.new_zeros(steps, len(flat))
        each = self.rows, self.rates, self.penalties, self.losses, self.gradients
        self._steps = list(zip(*each, strict=True))

    def __call__(self) -> None:
        posterior = self._posterior
        for index, (rows, rate, penalty, loss, gradient) in enumerate(self._steps):
            if index % 2 == 0:  # opposite draws cancel most of each other's noise
                jitter = torch.randn_like(self.deviation).mul_(self.deviation)
            posterior.load(posterior.mean - jitter if index % 2 else posterior.mean + jitter)
            loss.fill_(self._gradient(rows, gradient))
            turned = posterior.basis.into(gradient * self.weight)
            posterior.step(turned.addcmul_(posterior.mean, penalty), rate)


def _replayed(stage: Stage) -> Iterator[None]:
    """Each item runs the stage: the first as it is, and the others as a CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stage()  # libraries set themselves up for a stream on first use, which cannot be captured
    torch.cuda.current_stream().wait_stream(side)
    yield
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        stage()
    while True:
        graph.replay()
        yield


class Progress(TypedDict):
    step: int
    loss: float  # the mean squared error on the batches since the row before


def _batches(n: int, size: int, seed: int) -> Iterator[Any]:
    rng = np.random.default_rng(seed)
    while True:
        yield from rng.permutation(n)[: n // size * size].reshape(-1, size)


def _ramp(first: float, last: float, done: Any) -> Any:
    return first + (last - first) * np.minimum(done, 1)


class Trainer:
    """Fits any module that maps (batch, length, channels) to (batch, outputs)."""

    replays = False  # whether the module can be captured as a CUDA graph, as not every user's can

    def __init__(self, task: Task, options: TrainerOptions, module: nn.Module) -> None:
        self.task, self.options, self.model = task, options, module.to(task.device)

    def fit(self, x: Floats, y: Floats) -> None:
        self.history: list[Progress] = []
        with flushed_denormals():
            self._train(like(self.model.train(), x), like(self.model, y), float(y.var()) or 1.0)
        self.model.eval().zero_grad()
        self.details: dict[str, float] = {"steps": self.history[-1]["step"]}

    def predict(self, x: Floats) -> Floats:
        return predict_in_pieces(self.model, x)

    def gradient_on(self, x: Tensor, y: Tensor, weights: list[Tensor]) -> Gradient:
        def gradient(rows: Tensor, out: Tensor) -> Tensor:
            for weight in weights:
                weight.grad = None
            loss = squared_loss(self.model(x.index_select(0, rows)), y.index_select(0, rows))
            loss.backward()
            parts = (torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in weights)
            torch.cat([_real(part).flatten() for part in parts], out=out)
            return loss.detach()

        return gradient

    def note(self, progress: Progress) -> None:
        """After each stage, with the module at the running mean of its weights."""
        self.history.append(progress)

    def _train(self, x: Tensor, y: Tensor, variance: float) -> None:
        options, count, length = self.options, y.numel(), self.options.stage_steps
        weights: list[Tensor] = [
            w for w in self.model.parameters() if w.requires_grad and not is_lazy(w) and w.numel()
        ]
        size = min(max(len(x) // 2, 2), max(2, options.batch_size(count) // y.shape[1]))
        batches, epoch = _batches(len(x), size, self.task.seed), len(x) / size
        posterior, stages = Posterior(weights, options, epoch), options.stage_count(count)
        stage = Stage(posterior, self.gradient_on(x, y, weights), length, size)
        replays = _replayed(stage) if self.replays and x.is_cuda else None
        steps = np.arange(1, stages * length + 1).reshape(stages, length)
        falling = (1 - (steps - 1) / steps.size) / options.falling_fraction
        rates = options.peak_rate(count) * np.minimum(steps / options.rising_steps, falling).clip(
            max=1
        )
        penalties = _ramp(options.first_penalty, 1, steps / steps.size / options.penalty_fraction)
        noise, temperature = variance, 0.0
        for index, last in enumerate(steps[:, -1].tolist()):
            stage.rows.copy_(torch.from_numpy(np.array([next(batches) for _ in range(length)])))
            stage.rates.copy_(torch.from_numpy(rates[index]))
            stage.penalties.copy_(torch.from_numpy(penalties[index]))
            torch.mul((1 + posterior.curvature).rsqrt_(), temperature**0.5, out=stage.deviation)
            torch.mul(posterior.scale, count / 2 / noise, out=stage.weight)
            next(replays) if replays else stage()
            if not math.isfinite(loss := stage.losses.mean().item()):
                raise Diverged(f"the loss was not finite after step {last}")
            posterior.load(posterior.average)
            self.note({"step": last, "loss": loss})
            if (done := last / steps.size) == 1:
                break
            loss, warmth = max(loss, _LEAST_NOISE * variance), (1 - done) / options.cooling_fraction
            if warmth >= 1:
                # Cold draws make up for only a part of the noise that the weights have fitted.
                fitted = options.optimism * (1 - temperature) * posterior.freedom() / count
                found = min(loss / max(1 - fitted, 1e-3), variance)
                noise += (found - noise) * (options.noise_rate if index else 1)
            # Successive gradients differ by the noise of their batches, and of their draws.
            unit = count / math.sqrt(8 * (length - 1) * (epoch + temperature / 2) * loss * noise)
            heat, growth = done / options.heating_fraction, None
            if index and warmth >= 1:
                growth = posterior.evidence(done, rates[index, -1])
            posterior.renew(stage.gradients.diff(dim=0) * unit, growth)
            temperature = _ramp(options.first_temperature, options.temperature, heat) * min(
                warmth, 1
            )


def trainer_for(task: Task, options: LoopOptions, module: nn.Module) -> Estimator:
    return (Trainer if options.optimizer is None else PlainLoop)(task, options, module)
