"""What a user may choose for a study. Free of numerics, so that `--help` can import it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    recipe: str = "study"
    """study, fast, paper or paper-short. The grokking study has a recipe of its own."""
    repeats: int = 6
    """Seeds of each run; six are the fewest that can give a verdict."""
    steps: int | None = None
    """Updates of each run; by default the recipe's."""
    budgets: tuple[int, ...] = ()
    """In place of steps: judge each claim at each of these numbers of steps."""
    equal: str | None = None
    """What arms with fewer training problems share with a run on all cells: steps or epochs. By
    default epochs under the paper's recipes at their own length, and else steps."""
    rates: tuple[str, ...] = ()
    """Peak learning rates of single shapes, such as 32x16=0.004; the others take lr."""
    optimizer: str | None = None
    """muon or adamw; by default the recipe's."""
    lr: float | None = None
    """Peak learning rate; by default the recipe's, or that of an optimizer other than its own."""
    warmup: int | None = None
    """Steps over which the learning rate rises linearly to its peak; by default the recipe's."""
    dropout: float | None = None
    """Dropout probability; by default the recipe's."""
    seed: int = 0
    """The first seed; the others follow it."""
