"""Choose the fastest way to take a model's steps."""

from typing import cast

from grokadd.config.plan import RunPlan
from grokadd.models.engines import Engine, TorchEngine
from grokadd.models.transformer import Transformer
from grokadd.training.graphs import capture_cuda_graph
from grokadd.training.optimizer import Optimizer
from grokadd.training.ranks import Ranks
from grokadd.training.stack import Stack, can_stack, input_length
from grokadd.training.steps import AutogradStepper, Stepper


def make_stepper(
    plan: RunPlan, engine: Engine, optimizer: Optimizer, ranks: Ranks, graphs: bool
) -> Stepper:
    """`graphs` says whether a GPU may replay the step as a CUDA graph."""
    if ranks.count == 1 and ranks.device.type == "cuda" and can_stack(engine.model):
        capture = capture_cuda_graph if graphs else None
        return Stack([cast(Transformer, engine.model)], [optimizer], input_length(plan), capture)
    if ranks.count == 1 and not isinstance(engine, TorchEngine):
        from grokadd.models.fused.engine import FusedEngine  # numba is slow to load
        from grokadd.training.fused_steps import FusedStepper

        if isinstance(engine, FusedEngine):
            return FusedStepper(engine, optimizer)
    return AutogradStepper(engine, optimizer, ranks)
