"""Named studies. A preset is one sweep, or several parts that each get a folder."""

from typing import Any

Values = dict[str, Any]

QUICK: Values = {"sizes": (256, 1024, 4096), "repeats": 5}


def _smoothness() -> dict[str, Values]:
    """Six spaces in which every coordinate matters. Slopes scatter more as a† grows."""
    spaces = {
        "0.5": ((0.5, 1.0, 1.5), (1.2, 1.5, 2.0), 30),
        "1": ((1.0, 1.5, 2.0), (2.5, 3.0, 3.75), 100),
        "2": ((2.0, 2.5, 3.0), (5.0, 6.0, 7.5), 250),
    }
    return {
        f"{kind}-{a_dagger}": {"space": kind, "a": a, "repeats": repeats}
        for a_dagger, (*lists, repeats) in spaces.items()
        for kind, a in zip(("mixed", "anisotropic"), lists, strict=True)
    }


def _dimension() -> dict[str, Values]:
    """The rule a = 1 + 1.5(c·k − 1), on ever more coordinates and then with more outputs."""
    sizes = (256, 1024, 4096, 16384, 65536)
    rivals = ("transformer", "ridge", "mlp", "knn")

    def part(radius: int, channels: int, outputs: int = 1) -> Values:
        shape = {"radius": radius, "channels": channels, "outputs": outputs}
        estimators = rivals if outputs == 1 else rivals[:2]
        common = {"a": (1.0,), "permute_channels": True, "sizes": sizes, "repeats": 20}
        return common | shape | {"estimators": estimators}

    return {
        "coordinates-3": part(1, 1),
        "coordinates-25": part(2, 5),
        "outputs-4": part(2, 5, outputs=4),
        "outputs-16": part(2, 5, outputs=16),
        "coordinates-108": part(4, 12),
        "coordinates-510": part(8, 30),
    }


PARTS = {"smoothness": _smoothness(), "dimension": _dimension()}
PRESETS = ("default", "quick", *PARTS, "approximation")
# What a preset varies, or holds fixed to make its point, cannot be set by a flag.
FIXED = {
    "smoothness": ("space", "a"),
    "dimension": ("space", "a", "radius", "channels", "outputs"),
}
