"""A GPU's steps: what they ask of the host, and their speed as graphs and as a stack."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from statistics import median
from time import thread_time
from timeit import repeat
from typing import Any, cast
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.addition import stock_step
from benchmarks.stock import StockTransformer
from benchmarks.timing import Disagreement, Setup, race, require_agreement, row
from grokadd.models.engines import TorchEngine
from grokadd.models.stacked import choice
from grokadd.models.transformer import Transformer
from grokadd.runs.plan import resolve
from grokadd.runs.start import new_model
from grokadd.runs.trainer import BLOCK, LONGEST_BLOCK, Lockstep, Trainer
from grokadd.runs.training import LARGEST_STACK
from grokadd.training.ranks import Ranks
from grokadd.training.stack import Work, capture_cuda_graph

HOST_COLUMNS = ("a paper step at (64, 4)", "measured", "target")
MOST_LAUNCHES, MOST_HOST_SECONDS = 300, 1e-4
_NO_KERNEL = ("_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty")


def _trainer(device: str, graphs: bool = True, **settings: object) -> Trainer:
    plan = resolve({"recipe": "study", "steps": 10**6, "eval_every": 10**6} | settings)
    model = new_model(plan).to(device)
    return Trainer(plan, TorchEngine(model), Ranks(torch.device(device)), graphs)


class _Operations(TorchDispatchMode):
    """Counts those that compute or copy."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or func.overloadpacket.__name__ in _NO_KERNEL)
        return func(*args, **kwargs or {})


def _one_eager_step(device: str, **settings: object) -> Work:
    trainers = [_trainer(device, False, recipe="paper", **settings)]
    step = partial(Lockstep(trainers, None).train_block, trainers, 1)
    step()
    return step


def operations_in_a_step(fused: bool) -> int:
    """The count depends on neither the batch nor the problems, so both are small here.

    Triton's kernels are counted, and not run.
    """
    with ExitStack() as held:
        launch = mock.Mock()
        if fused:
            held.enter_context(mock.patch.object(choice, "has_kernels", return_value=True))
            held.enter_context(mock.patch.object(choice, "_error_of", return_value=0))
            grid = "triton.runtime.jit.KernelInterface.__getitem__"
            held.enter_context(mock.patch(grid, return_value=launch))
        step = _one_eager_step("cpu", batch=4, cells=("2d+2d",))
        launch.reset_mock()
        with _Operations() as operations:
            step()
    return operations.count + launch.call_count


def _kernels_in_a_step() -> int:
    step = _one_eager_step("cuda")
    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events() or ())


def _host_seconds(rounds: int) -> float:
    """CPU time to draw a step's full batch, and to issue a step that has next to no arithmetic.

    The time that CUDA's driver takes for each of the five launches is not in it.
    """
    full = _trainer("cpu", recipe="paper")
    draw = partial(full.next_block, LONGEST_BLOCK, full.input_shape[1], {})

    trainers, idle = [_trainer("cpu", recipe="paper", width=4, batch=1, cells=("1d+1d",))], False
    lockstep = Lockstep(trainers, lambda work: lambda: idle or work())

    def block() -> None:
        full.progress.step += len(draw().rates)
        lockstep.train_block(trainers, LONGEST_BLOCK)

    lockstep.train_block(trainers, 1)
    idle = True
    block()
    blocks = round(5 * full.plan.epoch_steps / LONGEST_BLOCK)  # each epoch is shuffled on the clock
    times = repeat(block, "pass", thread_time, rounds, blocks)
    return median(times) / (blocks * LONGEST_BLOCK)


def host_work(setup: Setup) -> Iterator[list[str]]:
    """An operation launches one kernel or a few, so only a GPU can count those."""

    def line(name: str, found: float, limit: float) -> list[str]:
        return [name, f"{found:.3g}", f"under {limit:g}, {'met' if found < limit else 'MISSED'}"]

    if find_spec("triton"):
        yield line("operations, with Triton", operations_in_a_step(True), MOST_LAUNCHES)
    yield line("operations, in plain torch", operations_in_a_step(False), MOST_LAUNCHES)
    yield line("host time, ms", 1e3 * _host_seconds(setup.rounds), 1e3 * MOST_HOST_SECONDS)
    if setup.device == "cuda":
        yield line("kernels", _kernels_in_a_step(), MOST_LAUNCHES)


def graphs(setup: Setup) -> Iterator[list[str]]:
    for recipe in ("study", "paper"):
        replayed, eager = (_trainer(setup.device, each, recipe=recipe) for each in (True, False))
        ours, peer = race(setup.rounds, replayed.train_block, eager.train_block)
        if not all(stack.replays for stack in cast(Lockstep, replayed.lockstep).stacks.values()):
            raise Disagreement("the step was not replayed, so it would be timed against itself")
        require_agreement("loss", abs(ours.output.item() / peer.output.item() - 1), 1e-2)
        yield row(f"{BLOCK} {recipe} steps, as CUDA graphs", "eager steps", ours, peer, None)


def many_seeds(setup: Setup, count: int = LARGEST_STACK) -> Iterator[list[str]]:
    """Ours draws its batches on the clock; the peer reuses one that is on the device."""
    trainers = [_trainer(setup.device, seed=seed) for seed in range(count)]
    lockstep = Lockstep(trainers, capture_cuda_graph if setup.device == "cuda" else None)
    stock = StockTransformer(cast(Transformer, trainers[0].model)).to(setup.device)
    adam = torch.optim.AdamW(stock.parameters(), 1e-4, fused=True)
    tokens = torch.from_numpy(trainers[0].next_steps()[0].batch.tokens).long().to(setup.device)
    ours, peer = race(
        setup.rounds,
        partial(lockstep.train_block, trainers),
        partial(stock_step, stock, adam, tokens, answer_only=True),
    )
    work = f"{BLOCK} study steps of {count} seeds, as a stack"
    yield row(work, "stock layers, a model at a time", ours, peer, 20, scale=count * BLOCK)
