"""Measure whether an estimator's risk falls at the rate that smoothness predicts."""

from typing import TYPE_CHECKING

from smoothrate._runkit.lazy import exports

if TYPE_CHECKING:
    from smoothrate.construction import construct_network
    from smoothrate.estimators.adapters import from_sklearn, from_torch
    from smoothrate.measure import measure_rate
    from smoothrate.piecewise import Piecewise
    from smoothrate.power_law import fit_power_law
    from smoothrate.results import load_result
    from smoothrate.spaces import Anisotropic, Mixed
    from smoothrate.target_file import load_target
    from smoothrate.targets import sample_data, sample_target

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
        "Anisotropic": "spaces",
        "Mixed": "spaces",
        "Piecewise": "piecewise",
        "construct_network": "construction",
        "fit_power_law": "power_law",
        "from_sklearn": "estimators.adapters",
        "from_torch": "estimators.adapters",
        "load_result": "results",
        "load_target": "target_file",
        "measure_rate": "measure",
        "sample_data": "targets",
        "sample_target": "targets",
    },
)


def __dir__() -> list[str]:
    return __all__
