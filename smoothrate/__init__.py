"""Measure whether an estimator's risk falls at the rate that smoothness predicts."""

from typing import TYPE_CHECKING

from smoothrate._runkit.lazy import exports
from smoothrate._runkit.moves import keep_old_paths

if TYPE_CHECKING:
    from smoothrate.estimators.adapters import from_sklearn, from_torch
    from smoothrate.experiments.results import load_result
    from smoothrate.functions.piecewise import Piecewise
    from smoothrate.functions.spaces import Anisotropic, Mixed
    from smoothrate.functions.target_file import load_target
    from smoothrate.functions.targets import sample_data, sample_target
    from smoothrate.networks.construction import construct_network
    from smoothrate.rates.power_law import fit_power_law
    from smoothrate.studies.measure import measure_rate

__all__ = [
    "Anisotropic",
    "Mixed",
    "Piecewise",
    "construct_network",
    "fit_power_law",
    "from_sklearn",
    "from_torch",
    "load_result",
    "load_target",
    "measure_rate",
    "sample_data",
    "sample_target",
]

__getattr__ = exports(
    __name__,
    {
        "Anisotropic": "functions.spaces",
        "Mixed": "functions.spaces",
        "Piecewise": "functions.piecewise",
        "construct_network": "networks.construction",
        "fit_power_law": "rates.power_law",
        "from_sklearn": "estimators.adapters",
        "from_torch": "estimators.adapters",
        "load_result": "experiments.results",
        "load_target": "functions.target_file",
        "measure_rate": "studies.measure",
        "sample_data": "functions.targets",
        "sample_target": "functions.targets",
    },
)

keep_old_paths()  # of grokadd too, which imports this package first


def __dir__() -> list[str]:
    return __all__
