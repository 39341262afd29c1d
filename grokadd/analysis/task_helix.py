"""Which helix to look for in the number embeddings of a task."""

import numpy as np
from numpy.typing import NDArray

from grokadd.analysis.helix_fit import HelixFit, fit_helix
from grokadd.analysis.progress_measures import frequency_norms, key_frequencies
from grokadd.tasks.modular import Modular
from grokadd.tasks.task import Task
from smoothrate._runkit.checks import InputError

_FEWEST_NUMBERS = 5  # that `fit_helix` takes


def natural_periods(task: Task, embedding: NDArray[np.floating]) -> list[float]:
    """10 for decimal tokens. Modulo p, p/k for each key frequency k, the strongest first."""
    if not isinstance(task, Modular):
        return [10]
    if task.operation in ("mul", "div"):
        raise InputError(
            f"{task.operation} mod {task.modulus} puts no helix along 0, 1, 2, …; read the key "
            "frequencies in the run's report, or give --periods"
        )
    norms = frequency_norms(embedding)
    keys = key_frequencies(norms) or [1 + int(norms.argmax())]
    strongest = sorted(keys, key=lambda k: -norms[k - 1])[: max(1, (task.modulus - 3) // 2)]
    return [task.modulus / k for k in strongest]


def task_helix(task: Task, embedding: NDArray[np.floating]) -> HelixFit | None:
    """The fit at the task's natural periods; None if there is nothing to fit."""
    if len(embedding) < _FEWEST_NUMBERS or not np.diff(embedding, axis=0).any():
        return None
    if isinstance(task, Modular) and task.operation in ("mul", "div"):
        return None
    return fit_helix(embedding, natural_periods(task, embedding))
