"""What a user may choose for a run. Free of numerics, so that `--help` can import it."""

from dataclasses import dataclass

from grokadd.tasks.names import CELLS
from smoothrate._runkit.checks import check_integer

CURRICULA = ("none", "frozen", "free")
MAX_KEPT = 10_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: str = "fast"
    """fast, study (the paper's layers and sampling, with a fast optimiser), paper or grokking."""
    width: int = 64
    """Model width, a multiple of 4."""
    layers: int = 4
    """Transformer layers."""
    steps: int | None = None
    """Updates; by default the recipe's."""
    cells: tuple[str, ...] = CELLS
    """The operands' digit counts to train on. All nine cells are scored."""
    tokens: str = "l2r"
    """Cut numbers from the left (l2r) or from the right (r2l)."""
    curriculum: str = "none"
    """none; or train on the imbalanced cells first, then with the embedding frozen or free."""
    phase_share: float = 0.5
    """Fraction of the steps in a curriculum's first phase."""
    operation: str = "add"
    """add, sub or mul."""
    batch: int | None = None
    """Problems a step, over all ranks; by default the recipe's."""
    optimizer: str | None = None
    """muon or adamw; by default the recipe's."""
    lr: float | None = None
    """Peak learning rate; by default the recipe's, or that of an optimizer other than its own."""
    weight_decay: float | None = None
    """Decoupled weight decay; by default the recipe's."""
    dropout: float | None = None
    """Dropout probability; by default the recipe's."""
    train_fraction: float = 1.0
    """Fraction of the training split to use."""
    eval_every: int | None = None
    """Steps between evaluations; by default 20 a run, or one an epoch for the paper recipe."""
    keep_every: int | None = None
    """Keep the weights every so many steps, from step 0, for load_run(step=) and explain."""
    split_seed: int = 0
    """Seed of the 80/10/10 split."""
    seed: int = 0
    """Seed of the initial weights, the batches and dropout."""

    def __post_init__(self) -> None:
        if self.keep_every is not None:
            steps = self.steps if isinstance(self.steps, int) else 0
            check_integer("keep_every", self.keep_every, max(1, -(-steps // MAX_KEPT)), 10**9)
