"""The `transformer-trained` estimator: a random start, and gradient descent on every weight.

It reads the sample and its shapes, and is told nothing else. Of the labels it takes only their mean
and scale before training. Nothing is held out: the penalty does the work of early stopping.

A head that has settled on a coordinate can no longer move. So where there are more coordinates than
heads, training opens with rounds after which the idle heads are drawn again at random. Those that
are idle after the last round are pruned.
"""

import math
from typing import TypedDict

import numpy as np
from scipy.special import softmax

from smoothrate._runkit.threads import flushed_denormals
from smoothrate.estimators.loop import predict_in_pieces
from smoothrate.estimators.task import Task, windows
from smoothrate.estimators.trained.descent import Descent, Stage
from smoothrate.estimators.trained.gradients import FusedGradient, Gradient, PlainGradient
from smoothrate.estimators.trained.module import OffsetTransformer
from smoothrate.estimators.trained.options import TrainedOptions
from smoothrate.estimators.trained.weights import Sizes, random_weights
from smoothrate.functions.spaces import Floats
from smoothrate.networks.transformer import Transformer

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

    def __init__(self, task: Task, options: TrainedOptions, eager: bool = False) -> None:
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
