"""What earlier releases stored, in today's terms. No other module knows those forms.

Reading changes nothing on disk, and a folder that resumes gets today's `config.json`. An
`adopted.json` is left unread: making a few fits again tells more than the hashes in it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import RESULT, edited_config
from smoothrate._runkit.settings import check_names
from smoothrate._runkit.storage import DamagedFile, read_json
from smoothrate.estimators.factories import DESIGN, FROM_TORCH, Values, layered_options
from smoothrate.estimators.options import PLAIN_LOOP, ReluOptions, TransformerOptions
from smoothrate.spaces.target_file import load_target
from smoothrate.spaces.targets import Target

# The flat table `rule` held the constants of `transformer`, and those of the loop that trains torch
# modules. These map its names to the options that they set.
_SAME_NAMES = """
    modes max_modes width steps batch growth penalty penalty_growth length_scale head_power
    band_power pooling pooled_from max_softening max_heads late_penalty late_head_power
    late_band_power score_steps score_penalty score_readout_lr score_sharpness score_products
    score_hardening score_growth
"""
_SEARCH = {name: name for name in _SAME_NAMES.split()} | {
    "rate": "lr", "bend": "rounding", "remember_gradients": "saga", "ripening": "late_strength",
    "late_rate": "late_lr", "late_bend": "late_rounding", "score_rate": "score_lr",
}  # fmt: skip
_LOOP = {
    "growth": "growth", "loop_steps": "base_steps", "loop_batch": "batch", "loop_rate": "lr",
    "loop_decay": "weight_decay",
}  # fmt: skip
_NETWORK = _LOOP | {"loop_width": "width"}
_RULED = {"transformer": _SEARCH, FROM_TORCH: _LOOP} | dict.fromkeys(
    ("transformer-plain", "mlp", "cnn", "maxpool"), _NETWORK
)
# A stored rule has all of these, and a hand-written one need not.
_ALWAYS_STORED = {*_NETWORK, "modes", "max_modes", "width", "steps", "batch", "rate", "max_heads"}
# What was in force before each of these could be set.
_UNSTATED_RULE = {
    "ripening": 0.0, "pooling": 0.0, "remember_gradients": False, "score_rate": 0.012,
    "score_penalty": 20.0, "score_readout_lr": 0.03, "score_sharpness": 15.0, "score_products": 0,
    "score_hardening": 0.0, "score_growth": 0.0,
}  # fmt: skip
_UNSTATED_BESIDE: dict[str, Values] = {  # by a setting that tells the kind of config
    "truncation": {"piecewise": False, "inputs": "uniform"},
    "trained_sequences": {"trained_noise": 0.05},
}

# `transformer-relu` had this name. It keeps it in such a sweep, so that no curve mixes the two.
_TRAINED = "transformer-trained"
_RELU_ONLY = asdict(ReluOptions()).keys() - asdict(TransformerOptions()).keys()
_OF_THE_TRAINER = {"stage_steps", "thrift", "wander", "reserve_freedom"}  # a sweep stores them all
_UNSTATED_TRAINER = {"sparsity": 0.0, "tries": 1}


def _options(estimator: str, stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    if estimator == _TRAINED and stored.keys() & _RELU_ONLY:
        return {DESIGN: "transformer-relu"} | stored
    return _UNSTATED_TRAINER | stored if stored.keys() >= _OF_THE_TRAINER else stored


def config(stored: Values) -> Values:
    """The settings of a `config.json`, with any `rule` turned into `options`."""
    stored = dict(stored)
    if isinstance(parts := stored.get("parts"), dict):
        stored["parts"] = {k: config(v) if isinstance(v, dict) else v for k, v in parts.items()}
    if isinstance(options := stored.get("options"), dict):
        stored["options"] = {name: _options(name, own) for name, own in options.items()}
    if (rule := stored.pop("rule", None)) is None:
        return stored
    if not isinstance(rule, dict):
        raise InputError(f"rule is {rule!r}; give names with their values")
    check_names(rule, _SEARCH | _NETWORK)
    if rule.keys() >= _ALWAYS_STORED:
        rule = _UNSTATED_RULE | rule
        for mark in _UNSTATED_BESIDE.keys() & stored.keys():
            stored = _UNSTATED_BESIDE[mark] | stored
    ruled = {
        name: ({} if table is _SEARCH else PLAIN_LOOP)
        | {option: rule[key] for key, option in table.items() if key in rule}
        for name, table in _RULED.items()
        if table.keys() & rule.keys()
    }
    return stored | {"options": layered_options(ruled, stored.get("options") or {})}


def check_unstamped_fits(
    folder: Path,
    records: Iterable[Mapping[str, Any]],
    floor: Callable[[int], float | None],
    first_target: Callable[[], Target],
) -> None:
    """The first release's fits hold no settings, so the floors and targets beside them are checked.

    `floor` and `first_target` follow from the folder's `config.json`, which may have been edited.
    """
    if all("settings" in record for record in records):
        return
    floors = {}
    with suppress(DamagedFile, LookupError, TypeError, AttributeError):
        if (folder / RESULT).exists():
            curves = read_json(folder / RESULT)["estimators"].values()
            floors = {int(p["n"]): float(p["floor"]) for curve in curves for p in curve["points"]}
    if any(not math.isclose(floor(n) or 0, stored) for n, stored in floors.items()):
        raise edited_config(folder, "they have another floor, so another noise, space or outputs")
    if (path := folder / "targets" / "r0.npz").exists():
        with suppress(DamagedFile):
            kept, drawn = load_target(path), first_target()
            pairs = (kept.space.a, drawn.space.a), (kept.coefficients, drawn.coefficients)
            if not all(a.shape == b.shape and np.allclose(a, b) for a, b in pairs):
                raise edited_config(folder, "they have other targets, so another seed or space")


# A hash of a user's code took in the module of each class or function of ours that it could reach.
_HASHED_MODULES = {
    "estimators.adapters": "SklearnFactory TorchFactory from_sklearn from_torch",
    "estimators.catalogue": "BuiltIn estimator",
    "estimators.task": "Task",
    "functions.floor": "risk_floor",
    "functions.fourier": "FourierBasis",
    "functions.fourier_grid": "FourierGrid",
    "functions.piecewise": "Piecewise",
    "functions.problem": "Columns Facts Problem _DataSet _Function _Table _Uniform",
    "functions.spaces": "Anisotropic Blocks FixedSpace Mixed Space",
    "functions.target_file": "load_target",
    "functions.targets": "Target sample_data sample_target",
    "networks.construction": "Construction construct_network",
    "networks.relu_circuit": "SparseLinear",
    "networks.transformer": "Block Transformer",
    "rates.power_law": "fit_power_law",
    "studies.measure": "measure_rate",
    "studies.result": "Result load_result",
}
_MODULE_OF = {name: module for module, names in _HASHED_MODULES.items() for name in names.split()}


def hashed_module(ours: Any) -> str:
    """The module under which stored hashes know this class or function."""
    module = _MODULE_OF.get(ours.__qualname__.partition(".")[0])
    return f"smoothrate.{module}" if module else ours.__module__
