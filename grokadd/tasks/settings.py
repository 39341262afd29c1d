"""Which problems a run trains on. Free of numerics, so that `--help` can import it."""

from dataclasses import dataclass

from smoothrate._runkit.checks import check_real, check_seed

OPERANDS = 1000  # of the three-digit task: 0 to 999
CELLS = tuple(f"{a}d+{b}d" for a in (1, 2, 3) for b in (1, 2, 3))
IMBALANCED_MIX = ("1d+3d", "2d+3d", "3d+1d", "3d+2d")
SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
DIRECTIONS = ("l2r", "r2l")
TOKENS = (*DIRECTIONS, "digit")
ANSWERS = ("plain", "reversed", "steps")
MAX_MODULUS, MAX_DIGITS, MAX_SEQUENCE = 1000, 20, 256
SPLITS = ("train", "validation", "test")
SPELLING = ("digits", "tokens", "answer", "test_digits")
TASK = (*SPELLING, "operation", "modulus", "pair_fraction")  # the settings that choose a task


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    operation: str = "add"
    """add, sub, mul or, with a prime modulus, div."""
    digits: int = 3
    """The most digits of an operand, up to 20."""
    test_digits: int | None = None
    """Also score, and answer, operands of up to so many digits, at every evaluation; by default two
    more than digits, at the end."""
    tokens: str = "l2r"
    """Cut numbers from the left (l2r) or from the right (r2l), or give each digit a token."""
    answer: str = "plain"
    """plain, reversed, or steps: written-out working first, which implies digit tokens."""
    modulus: int | None = None
    """Do arithmetic modulo this number, up to 1,000, with one token for each residue."""
    pair_fraction: float | None = None
    """With a modulus: the training split's fraction of all pairs; by default 0.8, or 0.3 for the
    modular recipes."""
    cells: tuple[str, ...] = CELLS
    """The operands' digit counts to train on; with other digits than 3, lengths such as 5d. All
    cells are scored."""
    train_fraction: float = 1.0
    """Fraction of the training split to use."""
    split_seed: int = 0
    """Seed of the split into training, validation and test problems."""
    padded: bool = True  # with digit tokens: to `digits`, or else to the longer operand alone

    def __post_init__(self) -> None:
        check_real("train_fraction", self.train_fraction, 0, 1, strict=True)
        check_seed("split_seed", self.split_seed)
