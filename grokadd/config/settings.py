"""What a user may choose for a run. Free of numerics, so that `--help` can import it."""

from dataclasses import dataclass

from grokadd.tasks.names import CELLS
from smoothrate._runkit.checks import check_flag

CURRICULA = ("none", "frozen", "free")
PATTERNS = ("helix", "scrambled", "lookup", "line", "circle")


@dataclass(frozen=True, kw_only=True)
class Settings:
    recipe: str = "fast"
    """fast, study (the paper's layers and sampling, with a fast optimiser), paper, grokking,
    modular (Nanda et al.'s set-up, with one layer of width 128 and a modulus of 113), or
    modular-fast (the same, tuned to grok within a minute)."""
    width: int = 64
    """Model width, a multiple of the number of heads."""
    layers: int = 4
    """Transformer layers."""
    heads: int = 4
    """Attention heads in each layer."""
    ffn: int | None = None
    """Width of the feed-forward layers; by default four times the model's."""
    from_run: str | None = None
    """A finished run whose weights to start from. Its recipe, sizes, task and split are the
    defaults."""
    embedding: str | None = None
    """Start the number embeddings from a pattern (helix, scrambled, lookup, line or circle), or
    from a finished run, a matrix file or hf:MODEL; by default they are random. A file with a
    pattern's name is written ./helix."""
    embedding_scale: str | None = None
    """none; sqrt, to multiply the token embeddings by √width; or tutorial, to start them uniform in
    ±0.1 as well. By default the recipe's."""
    freeze_embedding: bool = False
    """Never update the token embeddings."""
    embedding_rate: float | None = None
    """The embeddings' learning rate as a multiple of lr; by default the recipe's beside muon, and
    1 with adamw."""
    steps: int | None = None
    """Updates; by default the recipe's."""
    cells: tuple[str, ...] = CELLS
    """The operands' digit counts to train on; with other digits than 3, lengths such as 5d. All
    cells are scored."""
    digits: int = 3
    """The most digits of an operand, up to 20."""
    tokens: str = "l2r"
    """Cut numbers from the left (l2r) or from the right (r2l), or give each digit a token."""
    answer: str = "plain"
    """plain, reversed, or steps: written-out working first, which implies digit tokens."""
    modulus: int | None = None
    """Do arithmetic modulo this number, up to 1,000, with one token for each residue."""
    pair_fraction: float | None = None
    """With a modulus: the training split's fraction of all pairs; by default 0.8, or 0.3 for the
    modular recipe."""
    curriculum: str = "none"
    """none; or train on the imbalanced cells first, then with the embedding frozen or free."""
    phase_share: float = 0.5
    """Fraction of the steps in a curriculum's first phase."""
    operation: str = "add"
    """add, sub, mul or, with a prime modulus, div."""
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
    """Steps between evaluations; by default 20 a run, one an epoch for the paper recipe, and at
    most 200 apart for the modular one."""
    keep_every: int | None = None
    """Keep the weights every so many steps, from step 0, for load_run(step=) and explain."""
    split_seed: int = 0
    """Seed of the split into training, validation and test problems."""
    seed: int = 0
    """Seed of the initial weights, the batches and dropout."""

    def __post_init__(self) -> None:
        check_flag("freeze_embedding", self.freeze_embedding)
