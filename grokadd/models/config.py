"""The sizes of a transformer. Free of torch, so that bad settings are refused at once."""

from dataclasses import dataclass

from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_real

ARCHITECTURES = ("paper", "prenorm", "bare")
EMBEDDING_SCALES = ("none", "sqrt", "tutorial")
POSITIONS = ("sinusoidal", "learned", "rotary", "none", "coupled")
SIZES = ("width", "layers", "heads", "ffn")
MAX_WIDTH, MAX_LAYERS, MAX_WEIGHTS = 1024, 64, 60_000_000


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    width: int = 64
    """Model width, a multiple of the number of heads."""
    layers: int = 4
    """Transformer layers."""
    heads: int = 4
    """Attention heads in each layer."""
    ffn: int | None = None
    """Width of the feed-forward layers; by default four times the model's."""
    dropout: float = 0.0
    """Dropout probability; by default the recipe's."""
    embedding_scale: str = "none"
    """none; sqrt, to multiply the token embeddings by √width, as Vaswani et al. do; or tutorial, to
    start them uniform in ±0.1 as well, as PyTorch's tutorial does. By default the recipe's."""
    positions: str | None = None
    """sinusoidal, learned, rotary, none, or coupled, which gives digits of equal significance one
    position. By default the recipe's."""
    locality: float | None = None
    """With coupled positions: how far an attention score falls for each column between two tokens.
    By default 0, as in Cho et al., and 1 in the length recipe."""
    architecture: str = "prenorm"  # `transformer.py` describes the three
    position_spread: float = 0.5  # the positions' initial deviation, under "prenorm"


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelSettings):
    """All that `Transformer` and the engines need: the settings, and the sizes of the task."""

    vocabulary: int
    max_length: int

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
        check_choice("positions", self.position_code, POSITIONS)
        check_real("locality", self.locality or 0, 0, 100)
        if self.position_code == "rotary" and self.head_width % 2:
            raise InputError(
                f"rotary positions turn pairs of columns, and a head has {self.head_width}; "
                "change width or heads"
            )

    @property
    def position_code(self) -> str:
        return self.positions or self._usual_positions

    @property
    def _usual_positions(self) -> str:
        return "sinusoidal" if self.architecture == "paper" else "learned"

    @property
    def has_usual_positions(self) -> bool:
        return self.position_code == self._usual_positions

    @property
    def learns_positions(self) -> bool:
        return self.position_code in ("learned", "coupled")

    @property
    def position_count(self) -> int:
        """Rows of their table. Coupled ones are for a number's digits, a third of a sequence."""
        return self.max_length // 3 + 1 if self.position_code == "coupled" else self.max_length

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
        plain = not self.dropout and self.embedding_factor == 1 and self.has_usual_positions
        return self.bare and self.layers == 1 and self.max_length == 4 and plain

    @property
    def is_stackable(self) -> bool:
        """`stacked/` has the layers with norms, and their usual positions."""
        return not self.bare and self.has_usual_positions

    @property
    def layer_weights(self) -> int:
        """The entries of all the layers' matrices."""
        return self.layers * self.width * (4 * self.width + 2 * self.ffn_width)
