"""Named studies. A preset is one sweep, or several parts that each get a folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from smoothrate._runkit.checks import InputError
from smoothrate.experiments.constants import Values
from smoothrate.experiments.settings import Settings
from smoothrate.reports.comparison import Extras, Parts
from smoothrate.reports.ladder import RUNGS, ladder_extras
from smoothrate.reports.piecewise import piecewise_extras
from smoothrate.reports.preset_figures import dimension_extras, smoothness_extras


@dataclass(frozen=True, kw_only=True)
class Preset:
    parts: dict[str, Values]  # each sweep's settings, by its folder's name; a lone one is under ""
    fixed: tuple[str, ...] = ()  # what it varies, or holds to make its point: no flag may set it
    question: str = ""  # the opening of the page that compares its parts
    extras: Callable[[Parts], Extras] | None = None  # that page's figures and further tables


_FIVE_SIZES = (256, 1024, 4096, 16384, 65536)
# Each rival network takes these steps, and chooses among these rates and decays on its own sample.
_RIVALS_SEARCH: Values = {
    "lr": (0.004, 0.016),
    "weight_decay": (0.03, 0.3),
    "trial_fraction": 0.2,
    "base_steps": 1600,
    "growth": 0.5,
    "steps_follow_noise": False,
    "batch": 128,
}


def _smoothness() -> Preset:
    spaces = {  # slopes scatter more as a† grows
        "0.5": ((0.5, 1.0, 1.5), (1.2, 1.5, 2.0), 90, 20),
        "1": ((1.0, 1.5, 2.0), (2.5, 3.0, 3.75), 300, 30),
        "2": ((2.0, 2.5, 3.0), (5.0, 6.0, 7.5), 750, 60),
    }
    return Preset(
        parts={
            f"{kind}-{a_dagger}": {
                "space": kind,
                "a": a,
                "repeats": repeats,
                "costly_repeats": costly,
            }
            for a_dagger, (*lists, repeats, costly) in spaces.items()
            for kind, a in zip(("mixed", "anisotropic"), lists, strict=True)
        },
        fixed=("space", "a"),
        question="Does the exponent follow the smoothness? Here every coordinate matters.",
        extras=smoothness_extras,
    )


def _dimension() -> Preset:
    def part(radius: int, channels: int, outputs: int = 1) -> Values:
        rivals = ("mlp", "knn") if outputs == 1 else ()
        shape = {"radius": radius, "channels": channels, "outputs": outputs}
        common = {"a": (1.0,), "permute_channels": True, "sizes": _FIVE_SIZES, "repeats": 40}
        return (
            common | shape | {"estimators": (*Settings.estimators, *rivals), "costly_repeats": 12}
        )

    return Preset(
        parts={
            "coordinates-3": part(1, 1),
            "coordinates-25": part(2, 5),
            "outputs-4": part(2, 5, outputs=4),
            "outputs-16": part(2, 5, outputs=16),
            "coordinates-108": part(4, 12),
            "coordinates-510": part(8, 30),
        },
        fixed=("space", "a", "radius", "channels", "outputs", "piecewise"),
        question=(
            "Does the dimension matter to the risk? Smoothness is 1 + 1.5(c·k − 1) on channel c "
            "at place k, and channels are shuffled in each repeat. Only the few roughest "
            "coordinates, about eight at the largest n, enter the target; the rest are distractors."
        ),
        extras=dimension_extras,
    )


def _piecewise() -> Preset:
    """Ranks 1 and 2 carry most of the target. Rivals get the draws of the sweeps at 17 tokens."""
    sizes = (512, 2048, 8192, 32768)
    common = {"piecewise": True, "a": (1.0, 1.5), "sizes": sizes, "tolerance": 0.08}
    cells: dict[str, Values] = {
        f"{importance}-{2 * radius + 1}": {
            "importance": importance,
            "radius": radius,
            "estimators": ("transformer-trained", "transformer", "ridge"),
            "repeats": 60,
            "costly_repeats": 20,
        }
        for importance in ("level", "content", "neighbours")
        for radius in (2, 8, 32)
    }
    cells["content-17"]["costly_repeats"] = 40
    for near_an_edge in ("level-5", "level-17", "content-17", "content-65"):  # of the tolerance
        cells[near_an_edge]["repeats"] = 180
    networks = ("transformer-stock", "ssm", "mlp", "cnn", "maxpool")
    options: Values = dict.fromkeys(networks, _RIVALS_SEARCH)
    options |= dict.fromkeys(("cnn", "maxpool"), _RIVALS_SEARCH | {"width": 32})
    rivals: dict[str, Values] = {
        f"rivals-{importance}-17": {
            "importance": importance,
            "radius": 8,
            "repeats": 10,
            "estimators": ("splines",),
        }
        for importance in ("level", "content", "neighbours")
    }
    for hidden_order in ("rivals-content-17", "rivals-neighbours-17"):
        rivals[hidden_order] |= {"estimators": ("splines", *networks), "options": options}
    return Preset(
        parts={name: common | part for name, part in (cells | rivals).items()},
        fixed=("radius", "importance"),
        question=(
            "Does attention keep the rate when the tokens that matter move with the input? No "
            "estimator but ridge is told the importance or the order."
        ),
        extras=piecewise_extras,
    )


def _ladder() -> Preset:
    rungs = ("transformer-trained", "transformer", "ridge", "transformer-stock", "splines")
    fixed_penalty: Values = {"adapt_penalty": False}
    weight_decay = fixed_penalty | {"spectrum_power": 1.0, "flat_modes": 0.0}
    ablations = {
        "adam": weight_decay | {"precondition": False},
        "eigenbasis": weight_decay,
        "spectrum": fixed_penalty,
    }
    common = {"sizes": _FIVE_SIZES, "repeats": 20}
    steps = {
        name: common | {"estimators": rungs[:1], "options": {"transformer-trained": options}}
        for name, options in ablations.items()
    }
    return Preset(
        parts={RUNGS: common | {"estimators": rungs}} | steps,
        fixed=("estimators", "piecewise", "inputs"),
        question=(
            "How near the floor does each estimator come, and what is it told? The other sweeps "
            "take parts out of transformer-trained. All see the same draws."
        ),
        extras=ladder_extras,
    )


PRESETS = {
    "default": Preset(parts={"": {}}),
    "quick": Preset(parts={"": {"sizes": (256, 1024, 4096), "repeats": 5}}),
    "ladder": _ladder(),
    "smoothness": _smoothness(),
    "dimension": _dimension(),
    "piecewise": _piecewise(),
}


def stored_parts(path: Path, config: Values) -> dict[str, Values]:
    if "parts" not in config:
        return {"": config}
    parts = config["parts"]
    if not isinstance(parts, dict) or not all(
        name.replace("-", "").replace(".", "").isalnum() and isinstance(values, dict)
        for name, values in parts.items()
    ):
        raise InputError(f"the parts of {path} are damaged; restore the file")
    return parts
