"""The general trainer: variational learning of a `Posterior`, for one fit or a stack of them.

It sees a module's weight tensors and their gradients, and nothing of its architecture. Gradients
are taken at weights drawn from the posterior. That penalises a layer for leaning on what another
has fitted to noise. It also makes the training loss an estimate of the noise's variance, so no part
of the sample is held out.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.threads import flushed_denormals
from smoothrate.estimators.interface import Diverged, Estimator, Task
from smoothrate.estimators.loop import PlainLoop, like, predict_in_pieces, squared_loss
from smoothrate.estimators.options import LoopOptions, TrainerOptions
from smoothrate.estimators.posterior import Posterior, as_real, ramp
from smoothrate.estimators.stage import Gradient, Stage, Steps, on_host

_LEAST_NOISE = 1e-8  # of the labels' variance, so that exact labels leave some penalty

Outcome = TypeVar("Outcome")


class Progress(TypedDict):
    step: int
    loss: float  # the mean squared error on the batches since the row before


def _batches(n: int, size: int, seed: int) -> Iterator[Any]:
    rng = np.random.default_rng(seed)
    while True:
        yield from rng.permutation(n)[: n // size * size].reshape(-1, size)


class Trainer:
    """Fits any module that maps (batch, length, channels) to (batch, outputs)."""

    replays = False  # whether the module can be captured as a CUDA graph, as not every user's can

    def __init__(self, task: Task, options: TrainerOptions, module: nn.Module) -> None:
        self.task, self.options, self.model = task, options, module.to(task.device)

    def fit(self, x: Floats, y: Floats) -> None:
        self.history: list[Progress] = []
        model = self.model.train()
        train = _joins_a_stack.get(lambda member: _train([member]))
        train(_Member(self, like(model, x), like(model, y), float(y.var()) or 1.0))
        model.eval().zero_grad()
        self.details: dict[str, float] = {"steps": self.history[-1]["step"]}

    def predict(self, x: Floats) -> Floats:
        return predict_in_pieces(self.model, x)

    @property
    def weights(self) -> dict[str, Tensor]:
        named = self.model.named_parameters()
        return {name: w for name, w in named if w.requires_grad and not is_lazy(w) and w.numel()}

    def gradient_on(self, x: Tensor, y: Tensor) -> Gradient:
        weights = list(self.weights.values())

        def gradient(rows: Tensor, out: Tensor) -> Tensor:
            for weight in weights:
                weight.grad = None
            loss = squared_loss(self.model(x.index_select(0, rows)), y.index_select(0, rows))
            loss.backward()
            parts = (torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in weights)
            torch.cat([as_real(part).flatten() for part in parts], out=out)
            return loss.detach()

        return gradient

    def note(self, progress: Progress) -> None:
        """After each stage, with the module at the running mean of its weights."""
        self.history.append(progress)


def trainer_for(task: Task, options: LoopOptions, module: nn.Module) -> Estimator:
    return (Trainer if options.is_general else PlainLoop)(task, options, module)


class _Member(NamedTuple):
    trainer: Trainer
    x: Tensor
    y: Tensor
    variance: float  # of the labels
    generator: torch.Generator | None = None  # in a stack, so that it draws what it would alone


def _copy_of_generator(device: torch.device) -> torch.Generator:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return torch.Generator(device).set_state(state)


_joins_a_stack: ContextVar[Callable[[_Member], None]] = ContextVar("joins_a_stack")


def as_a_stack(fits: Sequence[Callable[[], Outcome]]) -> list[Outcome]:
    """Call each, and train their modules together, so that a GPU launches each kernel once.

    The fits must have the same shapes and options. Their modules may differ only in parameters and
    buffers, and must not draw random numbers.

    A fit runs as far as its training, and starts the next from there. The last trains them all,
    and then each goes on. So nothing that wraps a `Trainer` needs to know of stacks.
    """
    waiting, members, outcomes = enumerate(fits), list[_Member](), dict[int, Outcome]()

    def go_on() -> None:
        for index, fit in waiting:
            outcomes[index] = fit()
        if members:
            _train(members)
            members.clear()

    def join(member: _Member) -> None:
        members.append(member._replace(generator=_copy_of_generator(member.x.device)))
        go_on()

    token = _joins_a_stack.set(join)
    try:
        go_on()
    finally:
        _joins_a_stack.reset(token)
    return [outcomes[index] for index in range(len(fits))]


def _stacked_gradient(members: list[_Member]) -> Gradient:
    models, weights = [m.trainer.model for m in members], [m.trainer.weights for m in members]
    x, y = torch.stack([m.x for m in members]), torch.stack([m.y for m in members])
    parameters, buffers = torch.func.stack_module_state(models)
    fixed = {name: each.detach() for name, each in (parameters | buffers).items()}
    places = torch.arange(len(members)).to(x.device)[:, None]

    @torch.func.vmap
    def losses_of(state: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return squared_loss(torch.func.functional_call(models[0], state, x), y)

    def gradient(rows: Tensor, out: Tensor) -> Tensor:
        now = {name: torch.stack([own[name] for own in weights]) for name in weights[0]}
        losses = losses_of(fixed | now, x[places, rows], y[places, rows])
        parts = torch.autograd.grad(losses.sum(), list(now.values()), materialize_grads=True)
        torch.cat([part.flatten(1) for part in parts], dim=1, out=out)
        return losses.detach()

    return gradient


def _schedule(options: TrainerOptions, observations: int) -> tuple[Floats, Floats]:
    """(stages, steps): the learning rates, and the shares of the prior's penalty."""
    length = options.stage_steps
    steps = np.arange(1, options.stage_count(observations) * length + 1).reshape(-1, length)
    falling = (1 - (steps - 1) / steps.size) / options.falling_fraction
    shape = np.minimum(steps / options.rising_steps, falling).clip(max=1)
    penalties = ramp(options.first_penalty, 1, steps / steps.size / options.penalty_fraction)
    return options.peak_rate(observations) * shape, penalties


def _noise_of(loss: Floats, posterior: Posterior, temperature: float, observations: int) -> Floats:
    """Cold draws make up for only a part of the noise that the weights have fitted."""
    fitted = posterior.options.optimism * (1 - temperature) * on_host(posterior.freedom())
    return loss / np.maximum(1 - fitted / observations, 1e-3)


@flushed_denormals()
def _train(members: list[_Member]) -> None:
    (first, x, y, *_), trainers = members[0], [member.trainer for member in members]
    options, count, length = first.options, y.numel(), first.options.stage_steps
    size = min(max(len(x) // 2, 2), max(2, options.batch_size(count) // y.shape[1]))
    batches, epoch = [_batches(len(x), size, each.task.seed) for each in trainers], len(x) / size
    posterior = Posterior([list(each.weights.values()) for each in trainers], options, epoch)
    gradient = _stacked_gradient(members) if members[1:] else first.gradient_on(x, y)
    generators, replays = [member.generator for member in members], first.replays and x.is_cuda
    stage = Stage(posterior, gradient, size, generators, first.model.buffers(), replays=replays)

    rates, penalties = _schedule(options, count)
    variance = np.array([member.variance for member in members])
    noise, loss, temperature = variance, variance * np.inf, 0.0
    for index, last in enumerate(range(length, rates.size + 1, length)):
        rows = np.array([[next(own) for own in batches] for _ in range(length)])
        steps = Steps(rows, rates[index], penalties[index])
        loss = stage.take(steps, count / 2 / noise, temperature, np.maximum(loss, variance))
        if not np.isfinite(loss).all():  # one that is only high comes from outliers in the batches
            raise Diverged(f"the loss was not finite after step {last}")
        posterior.load(posterior.average)
        for trainer, own in zip(trainers, loss.tolist(), strict=True):
            trainer.note({"step": last, "loss": own})
        if (done := last / rates.size) == 1:
            break
        loss = np.maximum(loss, _LEAST_NOISE * variance)
        if (warmth := (1 - done) / options.cooling_fraction) >= 1:
            found = np.minimum(_noise_of(loss, posterior, temperature, count), variance)
            noise = noise + (found - noise) * (options.noise_rate if index else 1)
        # Successive gradients differ by the noise of their batches, and of their draws.
        unit = count / np.sqrt(8 * (length - 1) * (epoch + temperature / 2) * loss * noise)
        growth = posterior.evidence(done, rates[index, -1]) if index and warmth >= 1 else None
        posterior.renew(stage.gradients.diff(dim=0) * posterior.column(unit), growth)
        heat = done / options.heating_fraction
        temperature = ramp(options.first_temperature, options.temperature, heat) * min(warmth, 1)
