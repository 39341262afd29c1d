"""What a user may choose for a sweep. Free of numerics, so that `--help` can import it."""

from dataclasses import dataclass

KIND = "smoothrate"
# What a space holds itself, and what else only a space of random targets has a use for.
SPACE_SETTINGS = (
    "space", "a", "interactions", "piecewise", "importance", "gap", "beta", "radius", "channels"
)  # fmt: skip
TARGET_SETTINGS = ("truncation", "permute_channels", "permute_coordinates", "inputs")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A request. `spec.resolve` checks it and fills in what it leaves open."""

    space: str = "mixed"
    """mixed (γ = Σ a·s) or anisotropic (γ = max a·s)."""
    a: tuple[float, ...] = (1.0, 2.5, 4.0)
    """Smoothness of offsets 0, +1, -1, +2, … on the first channel; inf leaves one out."""
    interactions: float | None = None
    """The share of the variance in terms of several tokens; by default --a decides it."""
    piecewise: bool = False
    """Sort each window by importance, which an extra channel carries; --a is then by rank."""
    importance: str = "level"
    """With --piecewise: level, content, neighbours, or smooth (drawn anew in each repeat)."""
    gap: float | None = None
    """Ranks i and i+1 lie gap·i^-beta apart; by default all the ranks span half of [0, 1]."""
    beta: float = 1.0
    """See --gap."""
    radius: int | None = None
    """Tokens on each side of an output; by default just enough for --a. Added ones are smoother."""
    channels: int = 1
    """Numbers in a token. Added ones are smoother."""
    permute_channels: bool = False
    """Shuffle the channels in each repeat, so that only ridge knows which matter."""
    permute_coordinates: bool = False
    """Shuffle the places in the window too, and each token's channels apart."""
    inputs: str = "uniform"
    """uniform, beta (skewed and independent) or markov (neighbouring tokens are correlated)."""
    outputs: int = 1
    """Outputs of each sequence."""
    noise: float = 1.0
    """The noise's standard deviation; the target's variance is about 1."""
    sizes: tuple[int, ...] = (256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536)
    """Numbers of sequences, validation included; at least three."""
    repeats: int = 60
    """Targets; each is fitted at every size."""
    costly_repeats: int | None = None
    """Fewer repeats for the slow transformers and ssm; ridge's others steady the exponent.
    It is 20 unless you give --estimators or --repeats."""
    estimators: tuple[str, ...] = ("transformer-trained", "transformer", "ridge")
    """transformer, transformer-trained, -frozen, -relu, -stock or -plain, splines, ridge, mlp, cnn,
    maxpool, ssm, gated-convolution, linear-attention, trees, knn, or module:factory. A folder fits
    its own unless you list some."""
    truncation: float | None = None
    """Keep the blocks with γ below this; by default enough for the sizes, with room to grow."""
    max_weight: float | None = None
    """Bound B on the size of the transformers' weights."""
    max_nonzeros: int | None = None
    """Bound S on the non-zeros in the transformers' ReLU network."""
    tolerance: float = 0.05
    """How far from theory an exponent may lie and still be consistent."""
    seed: int = 0
    """Seed of targets, samples and initial weights."""
