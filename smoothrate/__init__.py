"""Measure whether an estimator's risk falls at the rate that smoothness predicts."""

from typing import TYPE_CHECKING

from smoothrate._runkit.lazy import exports
from smoothrate._runkit.moves import keep_old_paths

if TYPE_CHECKING:
    from smoothrate._runkit.checks import InputError
    from smoothrate.estimators.adapters import from_sklearn, from_torch
    from smoothrate.estimators.catalogue import estimator
    from smoothrate.estimators.task import Task
    from smoothrate.functions.floor import risk_floor
    from smoothrate.functions.piecewise import Piecewise
    from smoothrate.functions.problem import Problem
    from smoothrate.functions.spaces import Anisotropic, Mixed
    from smoothrate.functions.target_file import load_target
    from smoothrate.functions.targets import Target, sample_data, sample_target
    from smoothrate.networks.construction import construct_network
    from smoothrate.rates.power_law import fit_power_law
    from smoothrate.studies.measure import measure_rate
    from smoothrate.studies.result import Result, load_result

__all__ = [
    "Anisotropic",
    "InputError",
    "Mixed",
    "Piecewise",
    "Problem",
    "Result",
    "Target",
    "Task",
    "construct_network",
    "estimator",
    "fit_power_law",
    "from_sklearn",
    "from_torch",
    "load_result",
    "load_target",
    "measure_rate",
    "risk_floor",
    "sample_data",
    "sample_target",
]

__getattr__ = exports(
    __name__,
    {
        "Anisotropic": "functions.spaces",
        "InputError": "_runkit.checks",
        "Mixed": "functions.spaces",
        "Piecewise": "functions.piecewise",
        "Problem": "functions.problem",
        "Result": "studies.result",
        "Target": "functions.targets",
        "Task": "estimators.task",
        "construct_network": "networks.construction",
        "estimator": "estimators.catalogue",
        "fit_power_law": "rates.power_law",
        "from_sklearn": "estimators.adapters",
        "from_torch": "estimators.adapters",
        "load_result": "studies.result",
        "load_target": "functions.target_file",
        "measure_rate": "studies.measure",
        "risk_floor": "functions.floor",
        "sample_data": "functions.targets",
        "sample_target": "functions.targets",
    },
)

keep_old_paths()  # of grokadd too, which imports this package first


def __dir__() -> list[str]:
    return __all__
