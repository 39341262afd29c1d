from .comparisons.compare import Comparison, compare
from .geometry.fit import fit_helix
from .geometry.search import Periods, find_periods
from .grokking.delays import measure_grokking
from .models.model import Model
from .models.tracing import trace_model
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
    "Periods",
    "Run",
    "Task",
    "Transformer",
    "compare",
    "encode_number",
    "explain_model",
    "find_periods",
    "fit_helix",
    "load_run",
    "measure_grokking",
    "trace_model",
    "train",
]
