"""A stage of the general trainer: the steps between two renewals of the prior and the curvature.

Numbers that differ between the fits of a stack are NumPy vectors on the host, and a column on the
device.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import is_lazy

from smoothrate._runkit.arrays import Floats
from smoothrate.estimators.posterior import Posterior

# From a batch's rows to its mean squared error. It writes that error's gradient, as a flat vector.
Gradient = Callable[[Tensor, Tensor], Tensor | float]


class Steps(NamedTuple):
    rows: NDArray[np.int64]  # (steps, fits, batch)
    rates: Floats
    penalties: Floats  # as shares of the prior's


def on_host(values: Tensor) -> Floats:
    return values.cpu().double().numpy().reshape(-1)


def _take_steps(
    posterior: Posterior,
    gradient_of: Gradient,
    weight: Tensor,
    jitters: Tensor,
    steps: Sequence[tuple[Tensor, ...]],
) -> None:
    for index, (rows, rate, penalty, loss, gradient) in enumerate(steps):
        jitter = jitters[index // 2]  # opposite draws cancel most of each other's noise
        posterior.load(posterior.mean - jitter if index % 2 else posterior.mean + jitter)
        loss[...] = gradient_of(rows, gradient)
        turned = posterior.basis.into(gradient * weight)
        posterior.step(turned.addcmul_(posterior.mean, penalty), rate)


def _replayed(steps: Callable[[], None]) -> Iterator[None]:
    """Each item takes the steps: the first as they are, and the others as a CUDA graph."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        steps()  # libraries set themselves up for a stream on first use, which cannot be captured
    torch.cuda.current_stream().wait_stream(side)
    yield
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        steps()
    while True:
        graph.replay()
        yield


def _is_writable(buffer: Tensor) -> bool:
    """As running statistics are. Lazy, sparse and expanded buffers cannot be copied into."""
    return not is_lazy(buffer) and buffer.layout == torch.strided and buffer.is_contiguous()


class Stage:
    """Its steps read and write only tensors that last, so that a GPU can replay them.

    Afterwards, `gradients` holds the gradient of each step.
    """

    def __init__(
        self,
        posterior: Posterior,
        gradient: Gradient,
        batch: int,
        generators: Sequence[torch.Generator | None],
        buffers: Iterable[Tensor],
        *,
        replays: bool,
    ) -> None:
        self._posterior, self._generators = posterior, generators
        steps, flat, fits = posterior.options.stage_steps, posterior.mean, posterior.mean.shape[:-1]
        self._rows = flat.new_zeros((steps, *fits, batch), dtype=torch.long)
        self._penalties, self._weight = flat.new_zeros(steps), torch.zeros_like(flat)
        self.gradients = flat.new_zeros(steps, *flat.shape)
        self._rates, self._losses = flat.new_zeros(steps, *fits, 1), flat.new_zeros(steps, *fits)
        self._normals, self._jitters = flat.new_zeros(2, (steps + 1) // 2, *flat.shape)
        each = self._rows, self._rates, self._penalties, self._losses, self.gradients
        by_step = list(zip(*each, strict=True))
        # Not a method: a graph in a cycle of references might be freed during a later capture.
        run = partial(_take_steps, posterior, gradient, self._weight, self._jitters, by_step)
        self._run = _replayed(run).__next__ if replays else run
        self._changing = [*posterior.changed_by_a_step, *filter(_is_writable, buffers)]
        self._trust = np.ones(len(generators))

    def take(
        self, steps: Steps, precision: Floats, temperature: float, usual_loss: Floats
    ) -> Floats:
        """Returns each fit's loss. One that blows up goes back, and halves its steps and draws.

        The others of its stack go back with it, and repeat exactly what they did. `precision`
        turns a mean squared error into the sample's negative log-likelihood.
        """
        self._rows.copy_(torch.from_numpy(steps.rows).view_as(self._rows))
        self._penalties.copy_(torch.from_numpy(steps.penalties))
        torch.mul(self._posterior.scale, self._posterior.column(precision), out=self._weight)
        options, before = self._posterior.options, [each.clone() for each in self._changing]
        size, is_due = self._trust.copy(), np.ones(len(self._trust), bool)
        for attempt in range(options.tries):
            if attempt:
                torch._foreach_copy_(self._changing, before)
                size[is_due] /= 2
            self._rates.copy_(torch.from_numpy(np.outer(steps.rates, size)).view_as(self._rates))
            self._draw_jitters(size * temperature**0.5, is_due)
            self._run()
            loss = on_host(self._losses.mean(0))
            is_due &= ~(loss < options.blow_up * usual_loss)
            if not is_due.any():
                break
        self._trust = np.where(is_due, self._trust, np.minimum(1, options.recovery * size))
        return loss

    def _draw_jitters(self, size: Floats, is_due: NDArray[np.bool_]) -> None:
        for normals in self._normals.view(len(self._normals), len(size), -1):
            for fit in np.flatnonzero(is_due).tolist():
                normals[fit].normal_(generator=self._generators[fit])
        deviation = (1 + self._posterior.curvature).rsqrt_() * self._posterior.column(size)
        torch.mul(self._normals, deviation, out=self._jitters)
