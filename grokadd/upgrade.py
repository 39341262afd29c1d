"""What earlier releases stored, in today's form. No other module knows of those forms.

Each function leaves today's form as it is. `tests/fixtures` has a folder for each case.
"""

import csv
from dataclasses import asdict
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from grokadd.training.settings import DEFAULT_LR, MAX_STEPS

EARLIER_CLAIMS = "earlier-claims.csv"

# What a recipe did before it had these values.
_UNSTATED = {
    "embedding_scale": "none",
    "position_spread": 0.5,
    "precise_loss": False,
    "late_cell_weights": None,
    "late_share": 0.0,
    "end_every": 1,
    "longest_interval": MAX_STEPS,
}
_MODULAR = {"width": 128, "layers": 1, "modulus": 113, "pair_fraction": 0.3}
_RENAMED_RATES = ("embedding_rate", "adamw_embedding_rate")


def recipe(stored: Any, optimizer: str | None = None) -> Any:
    """A recipe's values, in a folder whose runs have this `optimizer`."""
    if not isinstance(stored, dict):
        return stored
    stored = {"precision": "float32" if stored.get("precise_loss") else "auto"} | stored
    stored.setdefault("study_evaluations", stored.get("epochs") if stored.get("early_stop") else 40)
    if "embedding_rate" not in stored:
        return stored
    values = _UNSTATED | stored | {"muon_embedding_rate": stored["embedding_rate"]}
    if values.pop("full_batch", False):
        values |= _MODULAR | {"batch": None}
    if values.get("other_optimizer_lr") is None:  # either optimiser took the recipe's rate
        other = "adamw" if values.get("optimizer") == "muon" else "muon"
        values["other_optimizer_lr"] = values.get("lr") if optimizer == other else DEFAULT_LR[other]
    return {name: value for name, value in values.items() if name not in _RENAMED_RATES}


def run_config(stored: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(values := stored.get("recipe_values"), dict):
        return dict(stored)
    values = recipe(values, stored.get("optimizer"))
    unstated = {"heads": 4, "embedding_scale": values.get("embedding_scale")}
    return unstated | stored | {"recipe_values": values}


def comparison_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a study or a sweep. Arms had equal steps, and there was a choice of rule."""
    config = {"equal": "steps"} | stored
    if isinstance(recipes := stored.get("recipes"), dict):
        optimizer = stored.get("optimizer")
        config["recipes"] = {name: recipe(each, optimizer) for name, each in recipes.items()}
    return config


def stamp(stored: Any) -> Any:
    """The settings that produced a record. `embedding_rate` was the recipe's, if none was given."""
    if not isinstance(stored, dict) or "muon_embedding_rate" in stored:
        return stored
    return {name: value for name, value in stored.items() if name not in _RENAMED_RATES}


def epoch_losses(progress: Any, every: int) -> list[tuple[int, float]]:
    """For an early stop that looks `every` so many steps. It used to read them from the history."""
    rows = (row for row in progress.history if every and row["step"] % every == 0)
    return progress.epoch_losses or [(row["step"], row["validation"]["loss"]) for row in rows]


def result_stamp(result: dict[str, Any]) -> Any:
    """A result without a stamp still names its recipe and, if it finished, its steps."""
    known = ("recipe", "steps") if result["status"] == "finished" else ("recipe",)
    return stamp(result.get("produced_by", {name: result[name] for name in known}))


def result(stored: dict[str, Any], precision: str) -> dict[str, Any]:
    """Of a run whose settings have this `precision`. A CPU had no other than float32."""
    return {"precision": "float32" if stored["device"] == "cpu" else precision} | stored


def helix(stored: dict[str, Any] | None, embeddings: ArrayLike) -> dict[str, Any] | None:
    """A fit that was stored without a verdict gets one."""
    if not stored or "periodicity" in stored:
        return stored
    from grokadd.geometry.fit import fit_helix  # SciPy is slow to load

    return asdict(fit_helix(embeddings, stored["periods"])) | stored


def stored_verdicts(claims: Path) -> list[dict[str, str]]:
    """Verdicts by another rule, which are set aside before `claims` is written again."""

    def rows(path: Path) -> list[dict[str, str]]:
        return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []

    aside = claims.with_name(EARLIER_CLAIMS)
    if any("at_budget" not in row for row in rows(claims)):
        claims.replace(aside)
    return rows(aside)
