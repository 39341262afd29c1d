"""Named ways to train. A recipe gives a value to each setting that a request may leave open.

Beside fields of the settings, it has five that only help to fill others in:

- `epochs`: passes over the training problems, where `steps` is None;
- `other_optimizer_lr`: the learning rate of the optimiser that is not the recipe's own;
- `longest_interval`: the most steps between evaluations, by default;
- `study_evaluations`: how many a study makes within its smallest budget;
- a `batch` of None, which is the whole training set.
"""

from typing import Any

from grokadd.models.config import ModelSettings
from grokadd.tasks.settings import TaskSettings
from grokadd.training.settings import DEFAULT_LR, MAX_STEPS, OptimizerSettings, TrainingSettings
from smoothrate._runkit.settings import gathered

Recipe = dict[str, Any]

# For a task that lacks the nine cells, and the short replies, that a recipe was tuned on.
WITHOUT_CELLS: Recipe = {
    "cell_weights": None,
    "late_cell_weights": None,
    "end_every": 1,
    "group": 1,
}

# Kumadaki and Yoshinaga's, with torch's defaults where they are silent.
PAPER: Recipe = WITHOUT_CELLS | {
    "architecture": "paper",
    "position_spread": 0.5,
    "embedding_scale": "tutorial",  # the reading nearest to their figures; see the study `scale`
    "dropout": 0.1,
    "answer_only": False,
    "precision": "float32",
    "precise_loss": False,
    "batch": 2048,
    "late_share": 0.0,
    "steps": None,
    "epochs": 1000,
    "early_stop": True,
    "longest_interval": MAX_STEPS,
    "study_evaluations": 100,
    "optimizer": "adamw",
    "lr": 1e-4,
    "other_optimizer_lr": DEFAULT_LR["muon"],
    "weight_decay": 0.01,
    "muon_embedding_rate": 1.0,
    "head_rate": 1.0,
    "momentum": 0.95,
    "beta2": 0.999,
    "clip": 1.0,
    "warmup": 0,
    "decay_share": 0.0,
}

# It keeps the paper's learning rate × steps, and is too short for the early stop to act. Its
# updates are far noisier than the paper's, so it cools down before its accuracy is read.
PAPER_SHORT = PAPER | {
    "batch": 256,
    "lr": 0.002,
    "steps": 20_000,
    "decay_share": 0.1,
    "early_stop": False,
}

# Tuned on validation accuracy, with seeds from 100 up, on all cells at once at (64, 4).
STUDY = PAPER_SHORT | {
    "precision": "auto",
    "embedding_scale": "none",
    "dropout": 0.0,
    "answer_only": True,
    "batch": 256,
    "steps": 1600,
    "study_evaluations": 40,
    "optimizer": "muon",
    "lr": 0.008,
    "other_optimizer_lr": DEFAULT_LR["adamw"],
    "muon_embedding_rate": 20.0,
    "head_rate": 0.5,
    "momentum": 0.9,
    "beta2": 0.95,
    "warmup": 50,
    "decay_share": 0.6,
}

# Tuned likewise.
FAST: Recipe = STUDY | {
    "architecture": "prenorm",
    "position_spread": 0.15,
    "batch": 352,
    "steps": 800,
    "lr": 0.03,
    "weight_decay": 0.06,
    "muon_embedding_rate": 2.7,
    "head_rate": 0.14,
    "momentum": 0.8,
    "decay_share": 0.45,
    # Cells of unequal lengths teach the order of the numbers and the digits of a token. 3d+3d needs
    # both, so most of it comes after them.
    "cell_weights": (30, 200, 700, 200, 250, 450, 700, 450, 600),
    "late_cell_weights": (35, 80, 120, 80, 200, 650, 120, 650, 1500),
    "late_share": 0.68,
    "end_every": 16,
    "group": 16,
}

# For a small training set. The learning rate is constant, so no schedule can cause a late rise.
GROKKING = STUDY | {
    "batch": 128,
    "steps": 6000,
    "lr": 0.004,
    "muon_embedding_rate": 40.0,
    "weight_decay": 0.1,
    "decay_share": 0.0,
}

# Nanda et al. (2023), with the warm-up of their published code.
MODULAR = PAPER | {
    "modulus": 113,
    "pair_fraction": 0.3,
    "architecture": "bare",
    "width": 128,
    "layers": 1,
    "embedding_scale": "none",
    "dropout": 0.0,
    "answer_only": True,
    "precise_loss": True,
    "batch": None,
    "steps": 40_000,
    "early_stop": False,
    "longest_interval": 200,
    "lr": 1e-3,
    "weight_decay": 1.0,
    "beta2": 0.98,
    "clip": 0.0,
    "warmup": 10,
}

# The same model and data. The plateau lasts as long as decay takes to shrink what was memorised, so
# its length goes as 1/(lr · weight_decay). Tuned on validation accuracy, with seeds from 100 up.
MODULAR_FAST = MODULAR | {
    "steps": 800,
    "longest_interval": 20,
    "lr": 0.008,
    "weight_decay": 2.0,
    "beta2": 0.9,
    "warmup": 30,
    "decay_share": 0.3,
}

# For sums longer than those in training. Tuned on lengths up to 14, with seeds from 100 up.
LENGTH = (
    FAST
    | WITHOUT_CELLS
    | {
        "digits": 10,
        "test_digits": 20,
        "tokens": "digit",
        "answer": "reversed",
        "padded": False,
        "positions": "coupled",
        "locality": 1.0,
        "width": 128,
        "layers": 1,
        "heads": 2,
        "position_spread": 0.5,
        "batch": 64,
        "steps": 2000,
        "lr": 0.01,
        "weight_decay": 0.0,
        "muon_embedding_rate": 1.0,
        "momentum": 0.9,
    }
)

RECIPES = {
    "fast": FAST,
    "study": STUDY,
    "paper": PAPER,
    "paper-short": PAPER_SHORT,
    "grokking": GROKKING,
    "length": LENGTH,
    "modular": MODULAR,
    "modular-fast": MODULAR_FAST,
}

# Every flag of a run, side by side. As a request it has None where the recipe decides.
Settings: Any = gathered(
    "Settings", [TrainingSettings, TaskSettings, ModelSettings, OptimizerSettings], PAPER, __name__
)
