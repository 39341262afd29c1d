"""Fixed names and sizes of the study. Free of numerics, so that `--help` can import it."""

CELLS = tuple(f"{a}d+{b}d" for a in (1, 2, 3) for b in (1, 2, 3))
IMBALANCED_MIX = ("1d+3d", "2d+3d", "3d+1d", "3d+2d")
SIGNS = {"add": "+", "sub": "-", "mul": "*"}
CURRICULA = ("none", "frozen", "free")
ARCHITECTURES = ("paper", "prenorm")
OPTIMIZERS = ("adamw", "muon")
HEADS = 4


def cell_size(cell: str) -> int:
    numbers_of_length = {"1": 10, "2": 90, "3": 900}
    return numbers_of_length[cell[0]] * numbers_of_length[cell[3]]
