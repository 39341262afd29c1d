"""How a model is trained. Free of numerics, so that `--help` can import it.

A field with a docstring is a flag. The others are left to the recipe.
"""

from dataclasses import dataclass

from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_flag,
    check_integer,
    check_real,
    check_seed,
)

MAX_STEPS, MAX_BATCH, MAX_FULL_BATCH = 10**8, 16_384, 10**6
MAX_EVALUATIONS = 10_000  # and as many kept steps
DEFAULT_LR = {"adamw": 1e-3, "muon": 0.02}  # torch's for AdamW, and its authors' for Muon
OWN_OPTIMIZER = "own"  # what the settings call a user's
CURRICULA = ("none", "frozen", "free")
PRECISIONS = ("float32", "bfloat16", "auto")
PATTERNS = ("helix", "scrambled", "lookup", "line", "circle")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: str
    """muon or adamw; by default the recipe's."""
    lr: float
    """Peak learning rate; by default the recipe's, or that of an optimizer other than its own."""
    warmup: int
    """Steps over which the learning rate rises linearly to its peak; by default the recipe's."""
    weight_decay: float
    """Decoupled weight decay; by default the recipe's."""
    embedding_rate: float | None = None
    """The embeddings' learning rate as a multiple of lr; by default the recipe's beside muon, and
    1 with adamw."""
    muon_embedding_rate: float  # beside Muon, AdamW's learning rates as multiples of `lr`
    head_rate: float
    momentum: float
    beta2: float
    clip: float  # the gradient's largest norm; 0 for none
    decay_share: float  # the last fraction of the steps, over which `lr` falls to zero

    def __post_init__(self) -> None:
        if self.optimizer != OWN_OPTIMIZER:
            check_choice("optimizer", self.optimizer, DEFAULT_LR)
        check_integer("warmup", self.warmup, 0, MAX_STEPS)
        for name in ("lr", "muon_embedding_rate", "head_rate"):
            check_real(name, getattr(self, name), 0, 1e12, strict=True)
        if self.embedding_rate is not None:
            check_real("embedding_rate", self.embedding_rate, 0, 1e12, strict=True)
        for name in ("weight_decay", "clip"):
            check_real(name, getattr(self, name), 0, 1e12)
        for name in ("momentum", "beta2"):
            check_real(name, getattr(self, name), 0, 0.9999)
        check_real("decay_share", self.decay_share, 0, 1)

    def lr_factor(self, role: str) -> float:
        """Of the parameters that AdamW updates, by their role in the model."""
        beside_muon = self.optimizer == "muon"
        if role == "embedding":
            return self.embedding_rate or (self.muon_embedding_rate if beside_muon else 1.0)
        return self.head_rate if beside_muon else 1.0

    def lr_at(self, step: int, steps: int) -> float:
        """The learning rate of update `step`, counted from 0, out of `steps`."""
        rise = (step + 1) / self.warmup if self.warmup else 1.0
        fall = (steps - step) / (self.decay_share * steps) if self.decay_share else 1.0
        return self.lr * min(rise, fall, 1.0)


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    recipe: str = "fast"
    """fast; paper, or paper-short for a 150th of its cost; study (the paper's layers and sampling,
    with a fast optimiser); grokking; length (for sums longer than in training); modular (Nanda et
    al.'s set-up, modulo 113); or modular-fast (the same, tuned to grok within a minute)."""
    seed: int = 0
    """Seed of the initial weights, the batches and dropout."""
    steps: int
    """Updates; by default the recipe's."""
    batch: int
    """Problems a step, over all ranks; by default the recipe's."""
    curriculum: str = "none"
    """none; or train on the imbalanced cells first, then with the embedding frozen or free."""
    phase_share: float = 0.5
    """Fraction of the steps in a curriculum's first phase."""
    from_run: str | None = None
    """A finished run whose weights to start from. Its recipe, sizes, task and split are the
    defaults."""
    embedding: str | None = None
    """Start the number embeddings from a pattern (helix, scrambled, lookup, line or circle), or
    from a finished run, a matrix file or hf:MODEL; by default they are random. A file with a
    pattern's name is written ./helix."""
    freeze_embedding: bool = False
    """Never update the token embeddings."""
    init_scale: float = 1.0
    """A factor on the initial weight matrices and embeddings."""
    label_noise: float = 0.0
    """The fraction of training problems that get another problem's answer, the same throughout."""
    stop_at: float | None = None
    """End the run once validation and test accuracy both reach this, such as 0.9. Test counts the
    problems whose mirror was not trained."""
    eval_every: int
    """Steps between evaluations; by default 20 a run, one an epoch for the paper recipe, and at
    most 200 apart for the modular one."""
    keep_every: int | None = None
    """Keep the weights every so many steps, from step 0, for load_run(step=) and explain."""
    precision: str
    """Of the matrix products in training: float32, bfloat16, or auto for bfloat16 on a GPU that has
    it and float32 elsewhere. By default float32 for the paper and modular recipes, else auto."""
    answer_only: bool  # the loss covers the answer, or else every token
    precise_loss: bool  # in float32 a late loss rounds to zero, which stalls grokking
    early_stop: bool
    cell_weights: tuple[float, ...] | None  # one for each group; None: shuffled epochs
    late_cell_weights: tuple[float, ...] | None  # those of the last `late_share` of the steps
    late_share: float
    end_every: int  # the end token is scored in one of so many problems; it costs a position
    group: int  # problems of a batch that share their first operand, and so its activations

    def __post_init__(self) -> None:
        check_seed("seed", self.seed)
        check_choice("curriculum", self.curriculum, CURRICULA)
        check_choice("precision", self.precision, PRECISIONS)
        check_real("phase_share", self.phase_share, 0, 1, strict=True)
        check_real("init_scale", self.init_scale, 0, 1e6, strict=True)
        check_real("label_noise", self.label_noise, 0, 1)
        if self.stop_at is not None:
            check_real("stop_at", self.stop_at, 0, 1, strict=True)
        if self.from_run is not None and self.init_scale != 1:
            raise InputError("from gives the initial weights, so init_scale cannot; drop one")
        check_real("late_share", self.late_share, 0, 1)
        for name in ("freeze_embedding", "answer_only", "precise_loss", "early_stop"):
            check_flag(name, getattr(self, name))
        for name in ("group", "end_every"):
            check_integer(name, getattr(self, name), 1, MAX_STEPS)
        for name in ("eval_every", "keep_every"):
            self._check_interval(name, getattr(self, name))
        for name in ("cell_weights", "late_cell_weights"):
            if (weights := getattr(self, name)) is None:
                continue
            if not isinstance(weights, tuple) or len(weights) != len(self.cell_weights or ()):
                raise InputError(f"{name} is {weights!r}; give one for each cell")
            for weight in weights:
                check_real("a cell weight", weight, 0, strict=True)
        if self.curriculum != "none" and not 0 < self.phase_change < self.steps:
            raise InputError(
                f"phase_share {self.phase_share:g} of {self.steps} steps leaves a phase empty; "
                "change either"
            )

    def _check_interval(self, name: str, interval: int | None) -> None:
        if interval is None:
            return
        check_integer(name, interval, 1, 10 * MAX_STEPS)
        if interval < (shortest := -(-self.steps // MAX_EVALUATIONS)):
            raise InputError(
                f"{name} is {interval}, which is over {MAX_EVALUATIONS:,} times in "
                f"{self.steps:,} steps; give {shortest:,} or more"
            )

    @property
    def phase_change(self) -> int:
        """Steps in the first phase; 0 without a curriculum."""
        return 0 if self.curriculum == "none" else round(self.phase_share * self.steps)
