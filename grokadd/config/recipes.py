"""Named ways to train. All but the modular ones share the data, split, tokens, width and depth."""

from dataclasses import dataclass, replace

from grokadd.models.config import ARCHITECTURES, EMBEDDING_SCALES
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
    embedding_scale: str = "none"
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
    adamw_embedding_rate: float = 1.0  # the embeddings' multiple where AdamW updates everything
    momentum: float = 0.95
    beta2: float = 0.999
    clip: float = 0.0
    warmup: int = 0
    decay_share: float = 0.0  # the last fraction of the steps, over which `lr` falls to zero
    cell_weights: tuple[float, ...] | None = None  # one for each group; None: shuffled epochs
    late_cell_weights: tuple[float, ...] | None = (
        None  # those of the last `late_share` of the steps
    )
    late_share: float = 0.0
    end_every: int = 1  # the end token is scored in one of so many problems; it costs a position
    position_spread: float = 0.5  # the initial deviation of the pre-norm model's positions
    group: int = 1  # problems of a batch that share their first operand, and so its activations
    full_batch: bool = False  # unless told otherwise, `batch` becomes the whole training set
    precise_loss: bool = False  # in float32 a late loss rounds to zero, which stalls grokking
    longest_interval: int = MAX_STEPS  # the most steps between evaluations, by default

    def __post_init__(self) -> None:
        check_choice("architecture", self.architecture, ARCHITECTURES)
        check_choice("embedding_scale", self.embedding_scale, EMBEDDING_SCALES)
        check_choice("optimizer", self.optimizer, DEFAULT_LR)
        for name in ("full_batch", "precise_loss"):
            check_flag(name, getattr(self, name))
        check_integer("batch", self.batch, 1, MAX_FULL_BATCH if self.full_batch else MAX_BATCH)
        if self.steps is not None:
            check_integer("steps", self.steps, 1, MAX_STEPS)
        for name in ("epochs", "warmup"):
            check_integer(name, getattr(self, name), 0, MAX_STEPS)
        for name in ("group", "end_every", "longest_interval"):
            check_integer(name, getattr(self, name), 1, MAX_STEPS)
        for name in ("lr", "embedding_rate", "head_rate", "adamw_embedding_rate"):
            check_real(name, getattr(self, name), 0, 1e12, strict=True)
        for name in ("weight_decay", "clip", "position_spread"):
            check_real(name, getattr(self, name), 0, 1e12)
        for name in ("dropout", "momentum", "beta2"):
            check_real(name, getattr(self, name), 0, 0.9999)
        for name in ("decay_share", "late_share"):
            check_real(name, getattr(self, name), 0, 1)
        for name in ("cell_weights", "late_cell_weights"):
            if (weights := getattr(self, name)) is None:
                continue
            if not isinstance(weights, tuple) or len(weights) != len(self.cell_weights or ()):
                raise InputError(f"{name} is {weights!r}; give one for each cell")
            for weight in weights:
                check_real("a cell weight", weight, 0, strict=True)

    def without_cells(self) -> "Recipe":
        """For a task that lacks the nine cells, and the short replies, that it was tuned on."""
        return replace(self, cell_weights=None, late_cell_weights=None, group=1, end_every=1)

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

# It keeps the paper's learning rate × steps, in a 150th of its problems.
PAPER_SHORT = replace(PAPER, batch=256, lr=0.002, steps=20_000, epochs=0, early_stop=False)

# Tuned on validation accuracy, with seeds from 100 up.
FAST = Recipe(
    architecture="prenorm",
    dropout=0.0,
    answer_only=True,
    batch=352,
    steps=800,
    optimizer="muon",
    lr=0.03,
    other_optimizer_lr=DEFAULT_LR["adamw"],
    weight_decay=0.06,
    embedding_rate=2.7,
    head_rate=0.14,
    momentum=0.8,
    beta2=0.95,
    clip=1.0,
    warmup=50,
    decay_share=0.45,
    # Cells of unequal lengths teach the order of the numbers and the digits of a token. 3d+3d needs
    # both, so most of it comes after them.
    cell_weights=(30, 200, 700, 200, 250, 450, 700, 450, 600),
    late_cell_weights=(35, 80, 120, 80, 200, 650, 120, 650, 1500),
    late_share=0.68,
    end_every=16,
    position_spread=0.15,
    group=16,
)

# Tuned likewise, on all cells at once at (64, 4). With the paper's dropout, a budget that a CPU can
# afford ends near 10%, where no claim can be tested.
STUDY = Recipe(
    architecture="paper",
    dropout=0.0,
    answer_only=True,
    batch=256,
    steps=1600,
    optimizer="muon",
    lr=0.008,
    other_optimizer_lr=DEFAULT_LR["adamw"],
    weight_decay=0.01,
    embedding_rate=20.0,
    head_rate=0.5,
    momentum=0.9,
    beta2=0.95,
    clip=1.0,
    warmup=50,
    decay_share=0.6,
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

# The same model and data. The plateau lasts as long as decay takes to shrink what was memorised, so
# its length goes as 1/(lr · weight_decay). Tuned on validation accuracy, with seeds from 100 up.
MODULAR_FAST = replace(
    MODULAR,
    steps=800,
    lr=0.008,
    weight_decay=2.0,
    beta2=0.9,
    warmup=30,
    decay_share=0.3,
    longest_interval=20,
)

RECIPES = {
    "fast": FAST,
    "study": STUDY,
    "paper": PAPER,
    "paper-short": PAPER_SHORT,
    "grokking": GROKKING,
    "modular": MODULAR,
    "modular-fast": MODULAR_FAST,
}
# The settings whose defaults a recipe changes.
RECIPE_SETTINGS = {
    name: {"width": 128, "layers": 1, "modulus": 113, "pair_fraction": 0.3}
    for name in ("modular", "modular-fast")
}
