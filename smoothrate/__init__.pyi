from ._runkit.checks import InputError
from .estimators.adapters import from_sklearn, from_torch
from .estimators.catalogue import estimator
from .estimators.task import Task
from .functions.floor import risk_floor
from .functions.piecewise import Piecewise
from .functions.problem import Problem
from .functions.spaces import Anisotropic, Mixed
from .functions.target_file import load_target
from .functions.targets import Target, sample_data, sample_target
from .networks.construction import construct_network
from .rates.power_law import fit_power_law
from .studies.measure import measure_rate
from .studies.result import Result, load_result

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
