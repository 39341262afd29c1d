"""Named studies. A preset is one sweep, or several parts that each get a folder."""

from typing import Any

Values = dict[str, Any]

QUICK: Values = {"sizes": (256, 1024, 4096), "repeats": 5}


def _smoothness() -> dict[str, Values]:
    """Six spaces in which every coordinate matters. Slopes scatter more as a† grows."""
    spaces = {
        "0.5": ((0.5, 1.0, 1.5), (1.2, 1.5, 2.0), 90),
        "1": ((1.0, 1.5, 2.0), (2.5, 3.0, 3.75), 300),
        "2": ((2.0, 2.5, 3.0), (5.0, 6.0, 7.5), 750),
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
        common = {"a": (1.0,), "permute_channels": True, "sizes": sizes, "repeats": 40}
        return common | shape | {"estimators": estimators}

    return {
        "coordinates-3": part(1, 1),
        "coordinates-25": part(2, 5),
        "outputs-4": part(2, 5, outputs=4),
        "outputs-16": part(2, 5, outputs=16),
        "coordinates-108": part(4, 12),
        "coordinates-510": part(8, 30),
    }


def _piecewise() -> dict[str, Values]:
    """Ranks 1 and 2 carry most of the target. Each rival has its own tuned constants."""
    sizes = (512, 2048, 8192, 32768)
    common = {"piecewise": True, "a": (1.0, 1.5), "sizes": sizes, "tolerance": 0.08}
    windows = {f"window-{2 * v + 1}": {"radius": v, "repeats": 20} for v in (2, 8, 32)}
    drawn = {"drawn-17": {"radius": 8, "importance": "smooth", "repeats": 8}}
    tuned = {
        "mlp": {"loop_width": 128, "loop_decay": 3.0},
        "cnn": {"loop_width": 32, "loop_batch": 128},
        "maxpool": {"loop_width": 32},
    }
    rivals = {
        f"{name}-65": {"radius": 32, "repeats": 3, "estimators": (name,), "rule": rule}
        for name, rule in tuned.items()
    }
    return {name: common | part for name, part in (windows | drawn | rivals).items()}


PARTS = {"smoothness": _smoothness(), "dimension": _dimension(), "piecewise": _piecewise()}
PRESETS = ("default", "quick", *PARTS, "approximation")
# What a preset varies, or holds fixed to make its point, cannot be set by a flag.
FIXED = {
    "smoothness": ("space", "a"),
    "dimension": ("space", "a", "radius", "channels", "outputs"),
    "piecewise": ("radius", "importance"),
}
