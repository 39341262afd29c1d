from .analysis.grokking import measure_grokking
from .analysis.helix_fit import fit_helix
from .experiments.single_run import train
from .models.model import Model
from .storage.run import Run, load_run
from .tasks.task import InputError, Task
from .tasks.tokens import encode_number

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
