"""Names that the flags choose from. Free of numerics, so that `--help` can import it."""

OPERANDS = 1000  # of the three-digit task: 0 to 999
CELLS = tuple(f"{a}d+{b}d" for a in (1, 2, 3) for b in (1, 2, 3))
IMBALANCED_MIX = ("1d+3d", "2d+3d", "3d+1d", "3d+2d")
SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
DIRECTIONS = ("l2r", "r2l")
TOKENS = (*DIRECTIONS, "digit")
ANSWERS = ("plain", "reversed", "steps")
MAX_MODULUS, MAX_DIGITS, MAX_SEQUENCE = 1000, 20, 256
SPLITS = ("train", "validation", "test")
