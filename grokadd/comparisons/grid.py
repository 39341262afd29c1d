"""A user's own grid over run settings: which runs a sweep's folder is to hold."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from types import NoneType
from typing import Any, get_args
from urllib.parse import quote

from grokadd import upgrade
from grokadd.comparisons.settings import StudySettings
from grokadd.runs.plan import RunPlan, inherited, refuse_idle, resolve
from grokadd.runs.recipes import RECIPES, Recipe, Settings
from grokadd.runs.user_code import UserCode
from smoothrate._runkit.checks import InputError, check_integer, check_seed
from smoothrate._runkit.folder import CONFIG, reconcile, refuse_changes, stored_config
from smoothrate._runkit.settings import check_names
from smoothrate._runkit.storage import DamagedFile

KIND = "grokadd sweep"
MAX_POINTS, MAX_RUNS, _LONGEST_NAME = 64, 10_000, 200
_TYPES = {field.name: field.type for field in fields(Settings) if field.name != "seed"}
_WORDS = {"true": True, "false": False}

Point = dict[str, Any]  # a value for each varied setting


def _value(name: str, text: str) -> Any:
    kinds = get_args(_TYPES[name]) or (_TYPES[name],)
    if name == "cells":
        return tuple(text.split("/"))
    if text.lower() == "default" and NoneType in kinds:
        return None
    try:
        return _WORDS[text.lower()] if bool in kinds else kinds[0](text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "whole numbers", float: "numbers"}[kinds[0]]
        raise InputError(f"vary gives {name} the value {text!r}; give {wanted}") from None


def parse_vary(entries: Sequence[str]) -> dict[str, list[Any]]:
    """From words such as "weight-decay=0.1,1"."""
    varied: dict[str, list[Any]] = {}
    for entry in entries:
        flag, _, listed = entry.partition("=")
        name = "from_run" if flag == "from" else flag.replace("-", "_")
        if name == "seed":
            raise InputError(
                "every point has the same seeds; choose them with --seed and --repeats"
            )
        check_names([name], _TYPES)
        texts = [text.strip() for text in listed.split(",")]
        if not all(texts) or name in varied:
            raise InputError(f"vary has {entry!r}; name a setting once, like weight-decay=0.1,1")
        varied[name] = list(dict.fromkeys(_value(name, text) for text in texts))
    return varied


def shown(value: Any) -> str:
    """A value as `--vary` takes it."""
    if isinstance(value, tuple | list):
        return "/".join(value)
    if value is None or isinstance(value, bool):
        return "default" if value is None else str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Grid:
    folder: Path
    varied: dict[str, list[Any]]  # a setting with one value is fixed
    seed: int
    repeats: int
    recipes: dict[str, Recipe]  # stored, so that a run added later matches the earlier ones
    user: UserCode

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.repeats)

    @property
    def points(self) -> list[Point]:
        rows = itertools.product(*self.varied.values())
        return [dict(zip(self.varied, row, strict=True)) for row in rows]

    def run_folder(self, point: Point, seed: int) -> Path:
        parts = (f"{name}={quote(shown(value), safe='+')}" for name, value in sorted(point.items()))
        return self.folder / "runs" / f"{','.join(parts)}-seed{seed}"

    def plan(self, point: Point, seed: int) -> RunPlan:
        values = {name: value for name, value in point.items() if value is not None}
        values = inherited(values, None, self.user) | values | {"seed": seed}
        return resolve(values, None, self.user, self.recipes)

    @cached_property
    def runs(self) -> dict[Path, RunPlan]:
        """Seed by seed, so that a sweep cut short is still balanced."""
        pairs = [(point, seed) for seed in self.seeds for point in self.points]
        return {self.run_folder(*pair): self.plan(*pair) for pair in pairs}

    def to_config(self) -> dict[str, Any]:
        config = {"kind": KIND, "vary": self.varied, "seed": self.seed, "repeats": self.repeats}
        return config | self.user.to_config() | {"recipes": self.recipes}


def _stored_grid(folder: Path, user: UserCode, config: dict[str, Any]) -> Grid:
    user.require(config)
    if changes := user.changes(config):
        raise InputError(
            f"{folder} holds a sweep with other code ({'; '.join(changes.values())}); undo the "
            "change or give another --out"
        )
    try:
        varied = {name: list(values) for name, values in config["vary"].items()}
        recipes = dict(upgrade.comparison_config(config)["recipes"].items())
        return Grid(folder, varied, int(config["seed"]), int(config["repeats"]), recipes, user)
    except (KeyError, AttributeError, TypeError):
        raise DamagedFile(f"{folder / CONFIG} is damaged; restore it") from None


def reconciled(asked: Grid) -> Grid:
    """The grid to follow in its folder, which may gain values and repeats. Nothing is written."""

    def extended(earlier: Grid | None) -> Grid:
        if earlier is None:
            return asked
        for name in earlier.varied.keys() | asked.varied.keys():
            old, new = ([*map(shown, grid.varied.get(name, []))] for grid in (earlier, asked))
            if not (old and set(old) <= set(new)):
                refuse_changes(asked.folder, {name: old}, {name: new})
        return replace(asked, recipes=asked.recipes | earlier.recipes)

    read = partial(_stored_grid, asked.folder, asked.user)
    free = ["vary", "recipes", *asked.user.to_config()]
    return reconcile(asked.folder, KIND, read, extended, growing=["repeats"], free=free)


def grid_for(folder: Path, vary: Sequence[str], flags: dict[str, Any], user: UserCode) -> Grid:
    """Check a command's settings. Those of `flags` that a run takes are fixed at every point."""
    flags, varied = dict(flags), parse_vary(vary)
    stored = stored_config(folder, KIND) or {}
    seed = flags.pop("seed", StudySettings.seed)
    repeats = flags.pop("repeats", stored.get("repeats", StudySettings.repeats))
    if not varied:
        raise InputError(
            "a sweep needs settings to vary; give some, like --vary weight-decay=0.1,1"
        )
    for name, value in flags.items():
        if name in varied:
            raise InputError(f"{name} is given both as a flag and in vary; drop one")
        varied[name] = [value]
    points = math.prod(map(len, varied.values()))
    check_integer("the number of points in the grid", points, 1, MAX_POINTS)
    check_integer("repeats", repeats, 1, MAX_RUNS // points)
    check_seed("seed", seed)
    grid = reconciled(Grid(folder, varied, seed, repeats, dict(RECIPES), user))
    for point in [] if stored else grid.points:
        # Where the curriculum varies, these act at some points and not at others.
        partly = ("phase_share", "freeze_embedding") if "curriculum" in varied else ()
        refuse_idle({k: v for k, v in point.items() if k not in partly}, grid.plan(point, seed))
    if len(name := max((run.name for run in grid.runs), key=len)) > _LONGEST_NAME:
        raise InputError(f"the run {name} has too long a name for a folder; give shorter paths")
    return grid
