"""Train small transformers on three-digit addition, and measure what they learn."""

from typing import TYPE_CHECKING

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.lazy import exports

if TYPE_CHECKING:
    from grokadd.analysis.grokking import measure_grokking
    from grokadd.analysis.helix_fit import fit_helix
    from grokadd.experiments.single_run import train
    from grokadd.models.model import Model
    from grokadd.storage.run import Run, load_run
    from grokadd.tasks.task import Task
    from grokadd.tasks.tokens import encode_number

__all__ = [
    "InputError",
    "Model",
    "Run",
    "Task",
    "encode_number",
    "fit_helix",
    "load_run",
    "measure_grokking",
    "train",
]

__getattr__ = exports(
    __name__,
    {
        "Model": "models.model",
        "Run": "storage.run",
        "Task": "tasks.task",
        "encode_number": "tasks.tokens",
        "fit_helix": "analysis.helix_fit",
        "load_run": "storage.run",
        "measure_grokking": "analysis.grokking",
        "train": "experiments.single_run",
    },
)


def __dir__() -> list[str]:
    return __all__
