"""Named ways to train. All but `modular` share the data, split, tokens, width and depth."""

from dataclasses import dataclass, replace

from grokadd.models.config import ARCHITECTURES
from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_flag,
    check_integer,
    check_real,
)

MAX_STEPS, MAX_BATCH, MAX_FULL_BATCH = 10**8, 16_384, 10**6
DEFAULT_LR = {"adamw": 1e-3, "muon": 0.02}  # torch's for AdamW, and its authors' for Muon


@dataclass(frozen=True, kw_only=True)
class Recipe:
    architecture: str
    dropout: float
    answer_only: bool  # the loss covers the answer, or else every token
    batch: int  # over all ranks
    steps: int | None  # None: `epochs` passes over the training problems
    epochs: int = 0
    early_stop: bool = False
    optimizer: str
    lr: float
    # With the optimiser that is not the recipe's own. None, in early folders, means `lr`.
    other_optimizer_lr: float | None = None
    weight_decay: float
    embedding_rate: float = 1.0  # beside Muon, AdamW's learning rates as multiples of `lr`
    head_rate: float = 1.0
    momentum: float = 0.95
    beta2: float = 0.999
    clip: float = 0.0
    warmup: int = 0
    decay_share: float = 0.0  # the last fraction of the steps, over which `lr` falls to zero
    cell_weights: tuple[float, ...] | None = None  # one for each group; None: shuffled epochs
    group: int = 1  # problems of a batch that share their first operand, and so its activations
    full_batch: bool = False  # unless told otherwise, `batch` becomes the whole training set
    precise_loss: bool = False  # in float32 a late loss rounds to zero, which stalls grokking
    longest_interval: int = MAX_STEPS  # the most steps between evaluations, by default

    def __post_init__(self) -> None:
        check_choice("architecture", self.architecture, ARCHITECTURES)
        check_choice("optimizer", self.optimizer, DEFAULT_LR)
        for name in ("full_batch", "precise_loss"):
            check_flag(name, getattr(self, name))
        check_integer("batch", self.batch, 1, MAX_FULL_BATCH if self.full_batch else MAX_BATCH)
        if self.steps is not None:
            check_integer("steps", self.steps, 1, MAX_STEPS)
        for name, low in (("epochs", 0), ("warmup", 0), ("group", 1), ("longest_interval", 1)):
            check_integer(name, getattr(self, name), low, MAX_STEPS)
        for name in ("lr", "embedding_rate", "head_rate"):
            check_real(name, getattr(self, name), 0, 1e12, strict=True)
        for name in ("weight_decay", "clip"):
            check_real(name, getattr(self, name), 0, 1e12)
        for name in ("dropout", "momentum", "beta2"):
            check_real(name, getattr(self, name), 0, 0.9999)
        check_real("decay_share", self.decay_share, 0, 1)
        if (weights := self.cell_weights) is not None:
            if not isinstance(weights, tuple):
                raise InputError(f"cell_weights is {weights!r}; give one for each cell")
            for weight in weights:
                check_real("a cell weight", weight, 0, strict=True)

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate of update `step`, counted from 0, out of `steps`."""
        rise = (step + 1) / self.warmup if self.warmup else 1.0
        fall = (steps - step) / (self.decay_share * steps) if self.decay_share else 1.0
        return self.lr * min(rise, fall, 1.0)


PAPER = Recipe(
    architecture="paper",
    dropout=0.1,
    answer_only=False,
    batch=2048,
    steps=None,
    epochs=1000,
    early_stop=True,
    optimizer="adamw",
    lr=1e-4,
    other_optimizer_lr=DEFAULT_LR["muon"],
    weight_decay=0.01,
    clip=1.0,
)

# Tuned on validation accuracy, with seeds from 100 up.
FAST = Recipe(
    architecture="prenorm",
    dropout=0.0,
    answer_only=True,
    batch=256,
    steps=1400,
    optimizer="muon",
    lr=0.02,
    other_optimizer_lr=DEFAULT_LR["adamw"],
    weight_decay=0.05,
    embedding_rate=4.0,
    head_rate=0.4,
    momentum=0.9,
    beta2=0.95,
    clip=1.0,
    warmup=50,
    decay_share=0.6,
    # Cells of unequal lengths teach the model to split a token into digits, which is the hard part.
    cell_weights=(20, 100, 600, 100, 250, 550, 600, 550, 800),
    group=4,
)

# Tuned likewise, on all cells at once at (64, 4). With the paper's dropout, a budget that a CPU can
# afford ends near 10%, where no claim can be tested.
STUDY = replace(
    FAST,
    architecture="paper",
    cell_weights=None,
    group=1,
    lr=0.008,
    weight_decay=0.01,
    embedding_rate=20.0,
    head_rate=0.5,
    steps=1600,
)

# For a small training set. The learning rate is constant, so no schedule can cause a late rise.
GROKKING = replace(
    STUDY, batch=128, steps=6000, lr=0.004, embedding_rate=40.0, weight_decay=0.1, decay_share=0.0
)

# Nanda et al. (2023), with the warm-up of their published code.
MODULAR = Recipe(
    architecture="bare",
    dropout=0.0,
    answer_only=True,
    batch=3830,
    full_batch=True,
    steps=40_000,
    optimizer="adamw",
    lr=1e-3,
    other_optimizer_lr=DEFAULT_LR["muon"],
    weight_decay=1.0,
    beta2=0.98,
    warmup=10,
    precise_loss=True,
    longest_interval=200,
)

RECIPES = {"fast": FAST, "study": STUDY, "paper": PAPER, "grokking": GROKKING, "modular": MODULAR}
# The settings whose defaults a recipe changes.
RECIPE_SETTINGS = {"modular": {"width": 128, "layers": 1, "modulus": 113, "pair_fraction": 0.3}}
