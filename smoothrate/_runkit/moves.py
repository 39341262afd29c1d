"""Module paths of earlier releases, which still import."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the modules that hold its contents now.
MOVES: dict[str, tuple[str, ...]] = {
    "grokadd.analysis.carries": ("grokadd.tasks.carries",),
    "grokadd.checkpoints": ("grokadd.storage.checkpoints",),
    "grokadd.engines": ("grokadd.models.engines",),
    "grokadd.estimate": ("grokadd.experiments.cost",),
    "grokadd.evaluation": ("grokadd.analysis.scoring",),
    "grokadd.experiment": ("grokadd.experiments.single_run",),
    "grokadd.figures": ("grokadd.reports.figures",),
    "grokadd.fused": ("grokadd.models.fused",),
    "grokadd.fused.engine": ("grokadd.models.fused.engine",),
    "grokadd.fused.kernels": ("grokadd.models.fused.kernels",),
    "grokadd.fused.network": ("grokadd.models.fused.network",),
    "grokadd.fused.packing": ("grokadd.models.fused.packing",),
    "grokadd.helix_report": ("grokadd.reports.helix",),
    "grokadd.hub": ("grokadd.readers.hub",),
    "grokadd.matrix_file": ("grokadd.readers.matrix_file",),
    "grokadd.model": ("grokadd.models.transformer",),
    "grokadd.names": ("grokadd.tasks.names",),
    "grokadd.optimizer": ("grokadd.training.optimizer",),
    "grokadd.problem_file": ("grokadd.readers.problem_file",),
    "grokadd.problems": ("grokadd.tasks.three_digits", "grokadd.tasks.splits"),
    "grokadd.published": ("grokadd.reports.published",),
    "grokadd.questions": ("grokadd.tasks.questions",),
    "grokadd.ranks": ("grokadd.training.ranks",),
    "grokadd.recipes": ("grokadd.config.recipes",),
    "grokadd.report": ("grokadd.reports.run",),
    "grokadd.sampling": ("grokadd.training.sampling",),
    "grokadd.settings": ("grokadd.config.settings", "grokadd.config.plan"),
    "grokadd.stored_run": ("grokadd.storage.run", "grokadd.storage.files"),
    "grokadd.tensor_reader": ("grokadd.readers.tensor_reader",),
    "grokadd.tensorboard_log": ("grokadd.reports.tensorboard_log",),
    "grokadd.tokens": ("grokadd.tasks.tokens",),
    "grokadd.training": ("grokadd.training.trainer",),
    "smoothrate.approximation": ("smoothrate.experiments.approximation",),
    "smoothrate.approximation_report": ("smoothrate.reports.approximation",),
    "smoothrate.construction": ("smoothrate.networks.construction",),
    "smoothrate.curve_table": ("smoothrate.readers.curve_table",),
    "smoothrate.estimate": ("smoothrate.experiments.cost",),
    "smoothrate.estimators.attention": ("smoothrate.networks.attention",),
    "smoothrate.estimators.head_search": ("smoothrate.estimators.searched.head_search",),
    "smoothrate.estimators.importance_fit": ("smoothrate.estimators.searched.importance_fit",),
    "smoothrate.estimators.neighbours": ("smoothrate.estimators.baselines.neighbours",),
    "smoothrate.estimators.network": ("smoothrate.networks.transformer",),
    "smoothrate.estimators.ranking": ("smoothrate.estimators.searched.ranking",),
    "smoothrate.estimators.ridge": ("smoothrate.estimators.baselines.ridge",),
    "smoothrate.estimators.rivals": ("smoothrate.estimators.baselines.rivals",),
    "smoothrate.estimators.rule": ("smoothrate.experiments.constants",),
    "smoothrate.estimators.spline": ("smoothrate.estimators.searched.spline",),
    "smoothrate.estimators.spline_kernels": ("smoothrate.estimators.searched.spline_kernels",),
    "smoothrate.estimators.spline_steps": ("smoothrate.estimators.searched.spline_steps",),
    "smoothrate.estimators.transformer": ("smoothrate.estimators.searched.transformer",),
    "smoothrate.figures": ("smoothrate.reports.figures",),
    "smoothrate.fitting": ("smoothrate.experiments.fitting",),
    "smoothrate.floor": ("smoothrate.functions.floor",),
    "smoothrate.fourier": ("smoothrate.functions.fourier",),
    "smoothrate.importance": ("smoothrate.functions.importance",),
    "smoothrate.measure": ("smoothrate.studies.measure",),
    "smoothrate.piecewise": ("smoothrate.functions.piecewise",),
    "smoothrate.piecewise_report": ("smoothrate.reports.piecewise",),
    "smoothrate.plan": ("smoothrate.experiments.plan",),
    "smoothrate.power_law": ("smoothrate.rates.power_law",),
    "smoothrate.presets": ("smoothrate.studies.presets",),
    "smoothrate.records": ("smoothrate.experiments.records",),
    "smoothrate.relu_circuit": ("smoothrate.networks.relu_circuit",),
    "smoothrate.report": ("smoothrate.reports.sweep", "smoothrate.reports.tables"),
    "smoothrate.results": ("smoothrate.experiments.results", "smoothrate.studies.result"),
    "smoothrate.spaces": ("smoothrate.functions.spaces",),
    "smoothrate.study": ("smoothrate.studies.running",),
    "smoothrate.sweep": ("smoothrate.experiments.sweep",),
    "smoothrate.sweep_settings": ("smoothrate.experiments.settings", "smoothrate.functions.names"),
    "smoothrate.symbolic": ("smoothrate.rates.symbolic",),
    "smoothrate.target_file": ("smoothrate.functions.target_file",),
    "smoothrate.targets": ("smoothrate.functions.targets",),
}


def forwarded(old: str) -> Callable[[str], Any]:
    """A module `__getattr__` that finds the names of the module `old` where they are now."""

    def find(name: str) -> Any:
        homes = () if name.startswith("__") else MOVES[old]
        for module in map(import_module, homes):
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"module {old!r} has no attribute {name!r}")

    return find


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in MOVES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in MOVES)
        return ModuleSpec(name, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        homes = MOVES[module.__name__]
        if len(homes) == 1 and not hasattr(module, "__path__"):
            sys.modules[module.__name__] = import_module(homes[0])
        else:
            vars(module)["__getattr__"] = forwarded(module.__name__)


def keep_old_paths() -> None:
    """The finder comes last, so it never hides a real module."""
    if not any(isinstance(finder, _MovedModules) for finder in sys.meta_path):
        sys.meta_path.append(_MovedModules())
