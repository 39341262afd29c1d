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

_LEAST_NOISE = 1e-8  # of the labels' variance, so that exact labels leave some penalty

# From a batch's rows to its mean squared error. It writes that error's gradient, as a flat vector.
Gradient = Callable[[Tensor, Tensor], Tensor | float]
Outcome = TypeVar("Outcome")


class Stage:
    """Some steps. They read and write only tensors that last, so that a GPU can replay them."""

    def __init__(self, posterior: Posterior, gradient: Gradient, steps: int, batch: int) -> None:
        self._posterior, self._gradient, flat = posterior, gradient, posterior.mean
        self.rows = flat.new_zeros((steps, *flat.shape[:-1], batch), dtype=torch.long)
        self.rates, self.penalties = flat.new_zeros(2, steps)
        self.losses, self.weight = flat.new_zeros(steps, *flat.shape[:-1]), torch.zeros_like(flat)
        self.gradients = flat.new_zeros(steps, *flat.shape)
        self.jitters = flat.new_zeros((steps + 1) // 2, *flat.shape)
        each = self.rows, self.rates, self.penalties, self.losses, self.gradients
        self._steps = list(zip(*each, strict=True))

    def draw_jitters(self, deviation: Tensor, generators: list[torch.Generator | None]) -> None:
        for jitter in self.jitters.view(len(self.jitters), len(generators), -1):
            for row, generator in zip(jitter, generators, strict=True):
                row.normal_(generator=generator)
        self.jitters.mul_(deviation)

    def __call__(self) -> None:
        posterior = self._posterior
        for index, (rows, rate, penalty, loss, gradient) in enumerate(self._steps):
            jitter = self.jitters[index // 2]  # opposite draws cancel most of each other's noise
            posterior.load(posterior.mean - jitter if index % 2 else posterior.mean + jitter)
            loss[...] = self._gradient(rows, gradient)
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


class Trainer:
    """Fits any module that maps (batch, length, channels) to (batch, outputs)."""

    replays = False  # whether the module can be captured as a CUDA graph, as not every user's can

    def __init__(self, task: Task, options: TrainerOptions, module: nn.Module) -> None:
        self.task, self.options, self.model = task, options, module.to(task.device)

    def fit(self, x: Floats, y: Floats) -> None:
        self.history: list[Progress] = []
        model = self.model.train()
        member = _Member(self, like(model, x), like(model, y), float(y.var()) or 1.0)
        if join := _join.get():
            join(member._replace(generator=_copy_of_generator(member.x.device)))
        else:
            _train([member])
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
    return (Trainer if options.optimizer is None else PlainLoop)(task, options, module)


class _Member(NamedTuple):
    trainer: Trainer
    x: Tensor
    y: Tensor
    variance: float  # of the labels
    generator: torch.Generator | None = None  # in a stack, so that it draws what it would alone


def _copy_of_generator(device: torch.device) -> torch.Generator:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return torch.Generator(device).set_state(state)


_join: ContextVar[Callable[[_Member], None] | None] = ContextVar("join", default=None)


def as_a_stack(fits: Sequence[Callable[[], Outcome]]) -> list[Outcome]:
    """Call each, and train their modules together, so that a GPU launches each kernel once.

    The fits must have the same shapes and options. Their modules may differ only in parameters and
    buffers, and must not draw random numbers.

    A fit runs as far as its training, and starts the next from there. The last trains them all,
    and then each goes on. So nothing that wraps a `Trainer` needs to know of stacks.
    """
    waiting, members, outcomes = enumerate(fits), list[_Member](), dict[int, Outcome]()

    def go_on(*arrived: _Member) -> None:
        members.extend(arrived)
        for index, fit in waiting:
            outcomes[index] = fit()
        if members:
            _train(members)
            members.clear()

    token = _join.set(go_on)
    try:
        go_on()
    finally:
        _join.reset(token)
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


def _is_writable(buffer: Tensor) -> bool:
    """As running statistics are. Lazy, sparse and expanded buffers cannot be copied into."""
    return not is_lazy(buffer) and buffer.layout == torch.strided and buffer.is_contiguous()


@flushed_denormals()
def _train(members: list[_Member]) -> None:
    """Numbers that differ between the fits, such as the noise's variance, are a column."""
    (first, x, y, *_), trainers = members[0], [member.trainer for member in members]
    options, count, length = first.options, y.numel(), first.options.stage_steps
    size = min(max(len(x) // 2, 2), max(2, options.batch_size(count) // y.shape[1]))
    batches, epoch = [_batches(len(x), size, each.task.seed) for each in trainers], len(x) / size
    generators = [member.generator for member in members]
    posterior = Posterior([list(each.weights.values()) for each in trainers], options, epoch)
    gradient = _stacked_gradient(members) if members[1:] else first.gradient_on(x, y)
    stage = Stage(posterior, gradient, length, size)
    replays = _replayed(stage) if first.replays and x.is_cuda else None

    steps = np.arange(1, options.stage_count(count) * length + 1).reshape(-1, length)
    falling = (1 - (steps - 1) / steps.size) / options.falling_fraction
    rates = options.peak_rate(count) * np.minimum(steps / options.rising_steps, falling).clip(max=1)
    penalties = ramp(options.first_penalty, 1, steps / steps.size / options.penalty_fraction)

    def read(values: Tensor) -> Floats:
        return values.cpu().double().numpy().reshape(-1)

    def column(values: Floats) -> Tensor:
        return posterior.mean.new_tensor(values).view(*posterior.mean.shape[:-1], 1)

    variance = np.array([member.variance for member in members])
    noise, loss, temperature, trust = variance, variance * np.inf, 0.0, 1.0
    changing = [*posterior.changed_by_a_step, *filter(_is_writable, first.model.buffers())]
    for index, last in enumerate(steps[:, -1].tolist()):
        rows = np.array([[next(own) for own in batches] for _ in range(length)])
        stage.rows.copy_(torch.from_numpy(rows).view(stage.rows.shape))
        stage.penalties.copy_(torch.from_numpy(penalties[index]))
        torch.mul(posterior.scale, column(count / 2 / noise), out=stage.weight)
        before, usual = [each.clone() for each in changing], np.maximum(loss, variance)
        for tried in trust * 0.5 ** np.arange(options.tries):
            if tried < trust:
                torch._foreach_copy_(changing, before)
            stage.rates.copy_(torch.from_numpy(tried * rates[index]))
            deviation = (1 + posterior.curvature).rsqrt_() * (tried * temperature**0.5)
            stage.draw_jitters(deviation, generators)
            next(replays) if replays else stage()
            if ((loss := read(stage.losses.mean(0))) < options.blow_up * usual).all():
                trust = min(1.0, options.recovery * tried)
                break
            if members[1:] and options.tries > 1:
                raise Diverged("a member of the stack needs smaller steps")
        if not np.isfinite(loss).all():  # one that is only high comes from outliers in the batches
            raise Diverged(f"the loss was not finite after step {last}")
        posterior.load(posterior.average)
        for trainer, own in zip(trainers, loss.tolist(), strict=True):
            trainer.note({"step": last, "loss": own})
        if (done := last / steps.size) == 1:
            break
        loss = np.maximum(loss, _LEAST_NOISE * variance)
        if (warmth := (1 - done) / options.cooling_fraction) >= 1:
            # Cold draws make up for only a part of the noise that the weights have fitted.
            fitted = options.optimism * (1 - temperature) * read(posterior.freedom()) / count
            found = np.minimum(loss / np.maximum(1 - fitted, 1e-3), variance)
            noise = noise + (found - noise) * (options.noise_rate if index else 1)
        # Successive gradients differ by the noise of their batches, and of their draws.
        unit = count / np.sqrt(8 * (length - 1) * (epoch + temperature / 2) * loss * noise)
        growth = posterior.evidence(done, rates[index, -1]) if index and warmth >= 1 else None
        posterior.renew(stage.gradients.diff(dim=0) * column(unit), growth)
        heat = done / options.heating_fraction
        temperature = ramp(options.first_temperature, options.temperature, heat) * min(warmth, 1)
