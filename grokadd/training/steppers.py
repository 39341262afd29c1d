"""Choose the fastest way to take a model's steps."""

from grokadd.models.engines import Engine, TorchEngine
from grokadd.training.optimizer import Optimizer
from grokadd.training.ranks import Ranks
from grokadd.training.steps import AutogradStepper, Stepper


def make_stepper(engine: Engine, optimizer: Optimizer, ranks: Ranks) -> Stepper:
    if ranks.count == 1 and not isinstance(engine, TorchEngine):
        from grokadd.models.fused.engine import FusedEngine  # numba is slow to load
        from grokadd.training.fused_steps import FusedStepper

        if isinstance(engine, FusedEngine):
            return FusedStepper(engine, optimizer)
    return AutogradStepper(engine, optimizer, ranks)
