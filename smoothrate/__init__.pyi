from ._runkit.checks import InputError
from .approximation.construction import construct_network
from .curves.power_law import fit_power_law
from .estimators.factories import estimator, from_sklearn, from_torch
from .estimators.interface import Task
from .measure import Result, Scorecard, load_result, measure_rate, run_suite, suite_problems, trials
from .spaces.piecewise import Piecewise
from .spaces.problems import Problem
from .spaces.smoothness import Anisotropic, Mixed, risk_floor
from .spaces.target_file import load_target
from .spaces.targets import Target, sample_data, sample_target
from .sweeps.trials import Trial

__all__ = [
    "Anisotropic",
    "InputError",
    "Mixed",
    "Piecewise",
    "Problem",
    "Result",
    "Scorecard",
    "Target",
    "Task",
    "Trial",
    "construct_network",
    "estimator",
    "fit_power_law",
    "from_sklearn",
    "from_torch",
    "load_result",
    "load_target",
    "measure_rate",
    "risk_floor",
    "run_suite",
    "sample_data",
    "sample_target",
    "suite_problems",
    "trials",
]
