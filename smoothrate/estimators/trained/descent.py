"""Adam on every weight of the trained transformer, a stage of steps at a time.

The objective is half the mean squared error, plus an L2 penalty on the second layer and readout,
plus the penalty of `kernels.focus_gradient` on attention and values.
"""

from dataclasses import dataclass

import numpy as np

from smoothrate.estimators.task import Diverged
from smoothrate.estimators.trained import kernels
from smoothrate.estimators.trained.eigenbasis import eigenbasis
from smoothrate.estimators.trained.evidence import curvatures, updated_factors
from smoothrate.estimators.trained.gradients import Gradient
from smoothrate.estimators.trained.options import TrainedOptions
from smoothrate.estimators.trained.weights import Weights, draw_attention, zero_weights
from smoothrate.functions.spaces import Floats, Singles

_BETA1 = 0.9
_BASIS_ROWS = 2048
_LOG_SPACING = 1.3  # attention moves most in the first steps, so it is noted most often there
_LEAST_NOISE = 1e-8  # of the labels' variance, so that exact labels leave some penalty


@dataclass(frozen=True, kw_only=True)
class Stage:
    schedule: Floats  # each step's learning rate, as a fraction of the peak
    focus: Floats  # for each head
    overlap: float = 0.0
    attention_speedup: float = 1.0
    waiting: tuple[int, ...] = ()  # heads whose second layer waits for their attention to move


class Descent:
    """`state` holds the weights as Adam sees them, with the second layer in the eigenbasis."""

    def __init__(
        self,
        start: Weights,
        gradient: Gradient,
        observations: int,
        options: TrainedOptions,
        rng: np.random.Generator,
    ) -> None:
        self.state, self.options, self.steps = start, options, 0
        self._gradient, self._observations, self._rng = gradient, observations, rng
        self._first, self._second = zero_weights(start.sizes), zero_weights(start.sizes)
        self._factors = np.ones(start.gain.shape)  # of the penalty, by head and eigenvector
        self._basis = eigenbasis(self._head_outputs(), start.gain, start.bias, options)
        self.logits_by_step = {0: start.logits.copy()}
        self.residual_variance = 1.0  # labels are standardised

    def _head_outputs(self) -> Singles:
        rows = min(self._observations, _BASIS_ROWS)
        return self._gradient.x[:rows] @ self.read_vectors().T

    def read_vectors(self) -> Singles:
        """(heads, window · channels): each head's output is this times the window."""
        return kernels.read_vectors(*self.state[:3])[1]

    def _centring(self) -> Singles:
        return self._basis.means.ravel() @ self.state.mixing.reshape(self._basis.means.size, -1)

    def weights(self, out: Weights | None = None) -> Weights:
        """The network's own weights."""
        out = out or zero_weights(self.state.sizes)
        out.flat[:] = self.state.flat
        np.matmul(self._basis.to_weights, self.state.mixing, out=out.mixing)
        out.shift[:] -= self._centring()
        return out

    def _renew_basis(self, heads: Singles) -> None:
        """The function stays as it is. Adam's second moments stay with the eigenvectors' ranks."""
        weights, momentum = self.weights(), self._basis.from_weights.mT @ self._first.mixing
        self._basis = eigenbasis(heads, weights.gain, weights.bias, self.options)
        self.state.mixing[:] = self._basis.from_weights @ weights.mixing
        self.state.shift[:] = weights.shift + self._centring()
        self._first.mixing[:] = self._basis.to_weights.mT @ momentum

    @property
    def _noise(self) -> float:
        return max(self.residual_variance, _LEAST_NOISE) / self._observations

    def adapt_penalty(self) -> None:
        if self.options.adapt_penalty:
            curvature = curvatures(self.weights(), self._head_outputs())
            current = (self._factors, self.state.mixing, self._basis.variances)
            self._factors = updated_factors(*current, curvature, self._noise, self.options)

    def limit_penalty(self, heads: list[int], factor: float) -> None:
        self._factors[heads] = np.minimum(self._factors[heads], factor)

    def _rates_and_decays(self, stage: Stage) -> tuple[Weights, Weights]:
        options, sizes = self.options, self.state.sizes
        rates, decays = zero_weights(sizes), zero_weights(sizes)
        rates.flat[:] = 1
        rates.logits[:] = options.logit_rate * stage.attention_speedup
        rates.values[:] = options.value_rate * stage.attention_speedup
        rates.embedding[:] = options.embedding_rate
        rates.gain[:] = rates.bias[:] = options.unit_rate / sizes.units
        rates.mixing[list(stage.waiting)] = 0
        rates.shift[:] = options.shift_rate
        rates.readout[:] = 1 / sizes.bundle
        decays.mixing[:] = options.penalty * self._noise * self._factors[..., None]
        decays.readout[:] = options.penalty * self._noise * options.readout_penalty * sizes.bundle
        return rates, decays

    def run(self, stage: Stage) -> None:
        if self.steps:
            self._renew_basis(self._head_outputs())
        options, state, basis = self.options, self.state, self._basis
        rates, decays = self._rates_and_decays(stage)
        weights, gradient = zero_weights(state.sizes), zero_weights(state.sizes)
        adam = (
            state.flat,
            gradient.flat,
            self._first.flat,
            self._second.flat,
            rates.flat,
            decays.flat,
        )
        focus = (stage.focus.astype(np.float32), stage.overlap, options.length_penalty)
        transposed, rotated = np.ascontiguousarray(basis.to_weights.mT), np.empty_like(state.mixing)
        batch, loss = options.batch_size(self._observations), 0.0
        first = int(self._rng.integers(self._observations))  # so that epochs do not repeat
        for fraction in stage.schedule.tolist():
            self.steps += 1
            loss += self._gradient(self.weights(weights), slice(first, first + batch), gradient)
            first = (first + batch) % self._observations
            np.matmul(transposed, gradient.mixing, out=rotated)
            kernels.centre_gradient(rotated, basis.means, gradient.shift, gradient.mixing)
            kernels.focus_gradient(*state[:3], *focus, *gradient[:3])
            lr = options.lr * fraction * min(self.steps / options.warmup, 1)
            kernels.adam_update(*adam, lr, _BETA1, options.beta2, self.steps)
            if self.steps >= _LOG_SPACING * next(reversed(self.logits_by_step)):
                self.logits_by_step[self.steps] = state.logits.copy()
        self.logits_by_step[self.steps] = state.logits.copy()
        if not np.isfinite(state.flat).all():
            raise Diverged(f"the weights were not finite after step {self.steps}")
        self.residual_variance = 2 * loss / len(stage.schedule)

    def saliencies(self) -> Floats:
        """How far the squared error rises without each head, in units of the noise."""
        rows = slice(min(self._observations, int(self.options.saliency_rows)))
        unused = zero_weights(self.state.sizes)
        whole, losses = self._gradient(self.weights(), rows, unused), []
        for coefficients in self.state.mixing:
            kept, coefficients[:] = coefficients.copy(), 0
            losses.append(self._gradient(self.weights(), rows, unused))
            coefficients[:] = kept
        return (np.array(losses) - whole) / max(whole, _LEAST_NOISE) * rows.stop

    def redraw(self, head: int) -> None:
        """A random start: attention that favours no coordinate, and a small, smooth function."""
        options, (units, width) = self.options, self.state.mixing.shape[1:]
        draw_attention(self.state, head, options, self._rng)
        scales = options.revived_mixing / np.maximum(np.arange(units), 1) ** 2
        # A mostly even function can feel a coordinate that has no linear trend.
        scales[0] *= self._rng.choice([1, options.revived_linear])
        self.state.mixing[head] = scales[:, None] * self._rng.standard_normal((units, width))
        self._factors[head] = options.revived_penalty
        self._first.logits[head] = self._first.values[head] = self._first.mixing[head] = 0
        self._second.logits[head] = self._second.values[head] = 0

    def keep(self, heads: list[int]) -> None:
        """Prune all other heads."""
        self.state, self._first, self._second = (
            part.of_heads(heads) for part in (self.state, self._first, self._second)
        )
        self._factors = self._factors[heads]
        self.logits_by_step = {step: row[heads] for step, row in self.logits_by_step.items()}
        self._basis = type(self._basis)(*(part[heads] for part in vars(self._basis).values()))
