"""The fused step beside the same model, batches and optimiser under general compilers."""

import shutil
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch

from benchmarks.released import SHAPES, step_row
from benchmarks.timing import Setup, Skipped
from grokadd.config.plan import resolve
from grokadd.models.engines import TorchEngine
from grokadd.models.transformer import build_model
from grokadd.training.ranks import Ranks
from grokadd.training.trainer import Trainer
from smoothrate._runkit.threads import core_count


def _plain_trainer(width: int, layers: int) -> Trainer:
    plan = resolve({"recipe": "study", "width": width, "layers": layers, "steps": 10**5})
    model = build_model(plan.model_config, plan.weights_seed)
    return Trainer(plan, TorchEngine(model), Ranks(torch.device("cpu")))


def _compiled_steps(trainer: Trainer, threads: int) -> Callable[[], float]:
    """The layers are compiled one by one, so that all of them share one compilation."""
    for layer in trainer.model.get_submodule("layers").children():
        layer.compile(dynamic=False, fullgraph=True)

    def train_block() -> float:
        torch.set_num_threads(threads)  # our engine holds the caller's at 1
        loss = trainer.train_block().item()
        torch.set_num_threads(1)
        return loss

    return train_block


def against_torch_compile(setup: Setup) -> Iterator[list[str]]:
    if not any(map(shutil.which, ("g++", "clang++", "cl"))):
        raise Skipped("torch.compile needs a C++ compiler")
    for width, layers in SHAPES:
        peer = _compiled_steps(_plain_trainer(width, layers), setup.threads)
        yield step_row(setup, width, layers, "torch.compile", peer, 2)


def against_jax(setup: Setup) -> Iterator[list[str]]:
    if find_spec("jax") is None:
        raise Skipped('it needs JAX: pip install ".[benchmarks]"')
    if setup.threads != core_count():
        raise Skipped("JAX takes every core; drop --threads, or limit the cores with taskset")
    from benchmarks.jax_model import JaxSteps

    for width, layers in SHAPES:
        peer = JaxSteps(_plain_trainer(width, layers))
        yield step_row(setup, width, layers, "JAX jit", peer.train_block, 2)
