"""The sizes of a transformer. Free of torch, so that bad settings are refused at once."""

from dataclasses import dataclass

from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_real

ARCHITECTURES = ("paper", "prenorm", "bare")
EMBEDDING_SCALES = ("none", "sqrt", "tutorial")
MAX_WIDTH, MAX_LAYERS, MAX_WEIGHTS = 1024, 64, 60_000_000


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that `Transformer` and the fused engine need to know of a model's shape.

    Arguments:
        vocabulary: The number of token ids.
        max_length: The number of positions.
        width: The size of the residual stream, a multiple of `heads`.
        layers: The number of layers.
        heads: Attention heads in each layer.
        ffn: The width of the feed-forward layers; by default four times `width`.
        architecture: "paper" (post-norm, sinusoidal positions), "prenorm" (learned positions) or
            "bare" (learned positions, no norms, ReLU).
        dropout: The probability of dropping an activation in training.
        position_spread: The initial deviation of the positions, under "prenorm".
        embedding_scale: "none"; "sqrt", which multiplies each token's vector by √width, as Vaswani
            et al. do; or "tutorial", which also starts the table uniform in ±0.1, as PyTorch's
            transformer tutorial does.
    """

    vocabulary: int
    max_length: int
    width: int
    layers: int
    heads: int = 4
    ffn: int | None = None
    architecture: str = "prenorm"
    dropout: float = 0.0
    position_spread: float = 0.5
    embedding_scale: str = "none"

    def __post_init__(self) -> None:
        check_integer("heads", self.heads, 1, MAX_WIDTH)
        check_integer("width", self.width, self.heads, MAX_WIDTH)
        if self.width % self.heads:
            raise InputError(
                f"width is {self.width}; give a multiple of {self.heads}, the head count"
            )
        check_integer("layers", self.layers, 1, MAX_LAYERS)
        check_integer("ffn", self.ffn_width, 1, MAX_WEIGHTS)
        for name in ("vocabulary", "max_length"):
            check_integer(name, getattr(self, name), 1, MAX_WEIGHTS // self.width)
        if self.layer_weights > MAX_WEIGHTS:
            raise InputError(
                f"width {self.width}, ffn {self.ffn_width} and {self.layers} layers make "
                f"{self.layer_weights:,} weights; lower one, to stay within {MAX_WEIGHTS:,}"
            )
        check_choice("architecture", self.architecture, ARCHITECTURES)
        check_real("dropout", self.dropout, 0, 0.9999)
        check_real("position_spread", self.position_spread, 0, 1e12)
        check_choice("embedding_scale", self.embedding_scale, EMBEDDING_SCALES)

    @property
    def embedding_factor(self) -> float:
        return 1.0 if self.embedding_scale == "none" else self.width**0.5

    @property
    def ffn_width(self) -> int:
        return 4 * self.width if self.ffn is None else self.ffn

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def prenorm(self) -> bool:
        return self.architecture == "prenorm"

    @property
    def bare(self) -> bool:
        return self.architecture == "bare"

    @property
    def has_one_query(self) -> bool:
        """Whether this is one bare layer with room for `a b = c` alone, which `one_query` runs."""
        plain = not self.dropout and self.embedding_factor == 1
        return self.bare and self.layers == 1 and self.max_length == 4 and plain

    @property
    def layer_weights(self) -> int:
        """The entries of all the layers' matrices."""
        return self.layers * self.width * (4 * self.width + 2 * self.ffn_width)
