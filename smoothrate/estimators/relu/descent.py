"""The `transformer-relu` estimator: a random start, and gradient descent on every weight.

It reads the sample and its shapes, and is told nothing else. Of the labels it takes only their mean
and scale before training. Nothing is held out: the penalty does the work of early stopping.

A head that has settled on a coordinate can no longer move. So where there are more coordinates than
heads, training opens with rounds after which the idle heads are drawn again at random. Those that
are idle after the last round are pruned.

The objective is half the mean squared error, plus an L2 penalty on the second layer and readout,
plus the penalty of `kernels.focus_gradient` on attention and values.
"""

import math
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from scipy.special import softmax

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.threads import flushed_denormals
from smoothrate.estimators.adam import adam_step
from smoothrate.estimators.interface import Diverged, Task, windows
from smoothrate.estimators.loop import predict_in_pieces
from smoothrate.estimators.options import ReluOptions
from smoothrate.estimators.relu import kernels
from smoothrate.estimators.relu.kernels import FusedGradient, Gradient, PlainGradient
from smoothrate.estimators.relu.network import (
    OffsetTransformer,
    Sizes,
    Weights,
    draw_attention,
    random_weights,
    zero_weights,
)
from smoothrate.estimators.relu.penalty import curvatures, eigenbasis, updated_factors
from smoothrate.networks import Transformer
from smoothrate.spaces.smoothness import Singles

_EPSILON = 1e-9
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
        options: ReluOptions,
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
        adam = [part.flat for part in (state, gradient, self._first, self._second, rates, decays)]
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
            adam_step(*adam, lr, options.beta2, _EPSILON, self.steps)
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


_SETTLING_STAGES = 2  # before the evidence is first read
_DUPLICATE = 0.5  # overlap above which two heads read the same coordinate
_MEASURED_SIZE = 256  # window plus channels, up to which the paper's B and S are always reported


class Progress(TypedDict):
    step: int
    loss: float  # the mean squared error on the batches since the row before


def standardising(x: Floats) -> tuple[Floats, Floats]:
    """Each channel's mean and standard deviation; 1 in place of that of a constant channel."""
    centre, spread = x.mean(axis=(0, 1)), x.std(axis=(0, 1))
    return centre, np.where(spread <= 1e-12 * np.abs(centre), 1, spread)


class TrainedTransformer:
    """`eager` takes gradients by autograd on the CPU too, as a reference for the kernels."""

    def __init__(self, task: Task, options: ReluOptions, eager: bool = False) -> None:
        self.options, self._radius, self._device = options, task.radius, task.device
        self._plain = eager or task.device != "cpu"
        self._bounds = task.max_weight, task.max_nonzeros
        self._observations, self._rng = task.n * task.outputs, np.random.default_rng(task.seed)
        window = 2 * task.radius + 1
        self._coordinates = window * task.channels
        heads, units = min(options.heads, self._coordinates), options.unit_count(self._observations)
        sizes = Sizes(heads, window, task.channels, units, options.width, options.bundle)
        self.start = random_weights(sizes, options, self._rng)  # second layer in the eigenbasis

    def fit(self, x: Floats, y: Floats) -> None:
        centre, spread = standardising(x)
        # Constant labels keep their scale of 0: with nothing to fit, the descent does not settle.
        mean, self._scale = float(y.mean()), float(y.std())
        gradient = self._gradient_on((x - centre) / spread, (y - mean) / (self._scale or 1.0))
        start = self.start.of_heads(list(range(self.start.sizes.heads)))
        self.history: list[Progress] = []
        with flushed_denormals():
            descent = Descent(start, gradient, y.size, self.options, self._rng)
            self._note(descent)
            rounds = self.options.round_count(self._coordinates)
            if rounds:
                self._revive_heads(descent, rounds)
            self._converge(descent, settled=bool(rounds))
        self.attention_history = [
            {"step": step, "weights": softmax(logits.astype(float), axis=1).round(4).tolist()}
            for step, logits in descent.logits_by_step.items()
        ]
        module = OffsetTransformer(descent.weights(), centre, spread, mean, self._scale)
        self.model: OffsetTransformer | Transformer = module
        self.details: dict[str, float] = {"heads": len(module.logits), "steps": descent.steps}
        if any(self._bounds) or sum(start.sizes[1:3]) <= _MEASURED_SIZE:
            in_class = module.in_paper_form()
            in_class.constrain(*self._bounds)
            self.details |= in_class.size()
            self.model = in_class if any(self._bounds) else module

    def predict(self, x: Floats) -> Floats:
        model = self.model.to(self._device).double()
        return predict_in_pieces(model, x)

    def _gradient_on(self, x: Floats, y: Floats) -> Gradient:
        # A batch is consecutive rows of the shuffled sample, and the last one wraps around.
        order = np.resize(self._rng.permutation(y.size), y.size + self.options.batch_size(y.size))
        sample = windows(x.astype(np.float32), self._radius)[order], y.ravel()[order]
        inputs, labels = (np.ascontiguousarray(part, np.float32) for part in sample)
        if self._plain:
            return PlainGradient(inputs, labels, self._device)
        return FusedGradient(inputs, labels)

    def _note(self, descent: Descent) -> None:
        loss = descent.residual_variance * self._scale**2
        self.history.append({"step": descent.steps, "loss": loss})

    def _run(self, descent: Descent, stage: Stage) -> None:
        descent.run(stage)
        self._note(descent)

    def _revive_heads(self, descent: Descent, rounds: int) -> None:
        """In a round, new heads turn freely, then begin to focus, and then learn a function."""
        options, count = self.options, self.start.sizes.heads
        new = list(range(count))
        for left in range(rounds)[::-1]:
            for new_focus in (0.0, options.revived_focus, options.focus):
                if len(self.history) > _SETTLING_STAGES:
                    descent.adapt_penalty()
                descent.limit_penalty(new, options.revived_penalty)
                stage = Stage(
                    schedule=np.ones(options.revival_steps),
                    focus=np.where(np.isin(range(count), new), new_focus, options.focus),
                    attention_speedup=options.revival_speedup,
                    waiting=tuple(new) if new_focus < options.focus else (),
                )
                self._run(descent, stage)
            useful = self._useful_heads(descent)
            if left:
                new = [head for head in range(count) if head not in useful[: options.kept_heads]]
                for head in new:
                    descent.redraw(head)
        descent.keep(useful)

    def _useful_heads(self, descent: Descent) -> list[int]:
        """The most salient first, without those that are idle or repeat a better one."""
        saliency, shares = descent.saliencies(), descent.read_vectors() ** 2
        shares /= shares.sum(axis=1, keepdims=True)
        best, *others = np.argsort(-saliency, kind="stable").tolist()
        useful, needed = [best], self.options.idle_below * math.log(self._coordinates)
        for head in others:
            if saliency[head] > needed and (shares[useful] @ shares[head]).max() < _DUPLICATE:
                useful.append(head)
        return useful

    def _converge(self, descent: Descent, settled: bool) -> None:
        """The learning rate falls to zero. Heads that are not yet `settled` come into focus."""
        options, steps = self.options, self.options.step_count(self._observations)
        for index, schedule in enumerate(
            np.array_split(1 - np.arange(steps) / steps, options.stages)
        ):
            if len(self.history) > _SETTLING_STAGES:
                descent.adapt_penalty()
            done = 1.0 if settled else min(1.0, index / options.stages / options.focusing_fraction)
            focus = options.first_focus * (options.focus / options.first_focus) ** done
            stage = Stage(
                schedule=schedule,
                focus=np.full(descent.state.sizes.heads, focus),
                overlap=0.0 if settled else options.overlap,
            )
            self._run(descent, stage)
