from .comparisons.compare import Comparison, compare
from .geometry.fit import fit_helix
from .grokking.delays import measure_grokking
from .models.model import Model
from .models.transformer import Transformer
from .runs.explaining import explain_model
from .runs.run import Run, load_run
from .runs.training import train
from .tasks.task import InputError, Task
from .tasks.tokens import encode_number

__all__ = [
    "Comparison",
    "InputError",
    "Model",
    "Run",
    "Task",
    "Transformer",
    "compare",
    "encode_number",
    "explain_model",
    "fit_helix",
    "load_run",
    "measure_grokking",
    "train",
]
