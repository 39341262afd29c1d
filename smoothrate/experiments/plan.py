"""A sweep with nothing left open: checked, stored as `config.json`, and extended."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_flag,
    check_integer,
    check_real,
    check_seed,
)
from smoothrate._runkit.folder import stored_config
from smoothrate._runkit.reconcile import refuse_changes
from smoothrate._runkit.seeds import derive_seed
from smoothrate._runkit.settings import build
from smoothrate.estimators.rule import TrainingRule, amended, stored_rule
from smoothrate.experiments.settings import IMPORTANCES, KIND, Settings
from smoothrate.functions.floor import CUT_SHARE, cut_energy, risk_floor, terms_needed
from smoothrate.functions.piecewise import Piecewise
from smoothrate.functions.spaces import MAX_TERMS, SPACES, Space, kept_blocks, truncation_for
from smoothrate.functions.targets import MAX_VALUES
from smoothrate.rates.power_law import MIN_SIZES

MIN_SIZE, MAX_SIZE, MAX_OUTPUTS, MAX_REPEATS, MAX_FITS = 8, 2**26, 4096, 10_000, 1_000_000
_TEST_POINTS = 4096
_EXTENDABLE = ("sizes", "repeats", "estimators")


def space_of(settings: Settings, repeat: int | None = None) -> Space:
    """`a` is a list in the order of `--a`, or from Python the whole array.

    A `repeat` has its own order of channels and its own smooth importance, if those are asked for.
    """
    check_choice("space", settings.space, SPACES)
    for name in ("piecewise", "permute_channels"):
        check_flag(name, getattr(settings, name))
    kind, a = SPACES[settings.space], settings.a
    if isinstance(a, tuple) and a and isinstance(a[0], tuple):
        space = kind(a)
    else:
        space = kind.from_offsets(a, radius=settings.radius, channels=settings.channels)
    rng = None
    if settings.permute_channels and repeat is not None:
        rng = np.random.default_rng(derive_seed(settings.seed, "channels", repeat))
        space = kind(rng.permutation(space.a))
    if not settings.piecewise:
        for name in ("importance", "gap", "beta"):
            if getattr(settings, name) != getattr(Settings, name):
                raise InputError(f"{name} belongs to piecewise targets; add --piecewise")
        return space
    check_choice("importance", settings.importance, IMPORTANCES)
    seed = 0 if repeat is None else derive_seed(settings.seed, "importance", repeat)
    sorting = Piecewise(space, settings.importance, gap=settings.gap, beta=settings.beta, seed=seed)
    return sorting._with_importance_at(int(rng.integers(sorting.channels))) if rng else sorting


@dataclass(frozen=True)
class Plan:
    settings: Settings
    rule: TrainingRule
    test_points: int  # noiseless outputs on which each risk is taken

    @cached_property
    def space(self) -> Space:
        return space_of(self.settings)

    @property
    def truncation(self) -> float:
        return self.settings.truncation or 0.0

    @cached_property
    def terms(self) -> int:
        return int(kept_blocks(self.space, self.truncation).sizes.sum())

    def floor(self, n: int) -> float:
        """Over the terms that the targets have, so that it is a true lower bound."""
        observations = n * self.settings.outputs
        return risk_floor(self.space.a_dagger, observations, self.settings.noise, self.terms)

    def cautions(self) -> list[str]:
        settings, a_dagger, notes = self.settings, self.space.a_dagger, []
        if settings.space == "mixed" and (self.space.a == a_dagger).sum() > 1:
            notes.append("The two smallest a are equal, a case that the theorem does not cover.")
        if settings.piecewise and settings.outputs > 1:
            notes.append(
                "Neighbouring outputs mostly share their top tokens, so the floor may be out of "
                "reach. Measure piecewise rates with one output a sequence."
            )
        least = risk_floor(a_dagger, settings.sizes[-1] * settings.outputs, settings.noise)
        if (share := cut_energy(a_dagger, self.terms) / least) >= CUT_SHARE:
            notes.append(
                f"The truncation is too tight for n = {settings.sizes[-1]:,}: it cuts off "
                f"{share:.0%} of the floor, and curves will fall too fast. Start a new folder "
                "with these sizes and the default truncation."
            )
        return notes

    def to_config(self) -> dict[str, Any]:
        extras = {"test_points": self.test_points, "rule": asdict(self.rule)}
        return {"kind": KIND, **asdict(self.settings), **extras}


def _checked(settings: Settings) -> Settings:
    space = space_of(settings)
    check_real("a†", space.a_dagger, 0.05, 50)
    check_integer("outputs", settings.outputs, 1, MAX_OUTPUTS)
    check_real("noise", settings.noise, 1e-6, 1e6)
    check_integer("repeats", settings.repeats, 1, MAX_REPEATS)
    check_real("tolerance", settings.tolerance, 0, 1, strict=True)
    check_seed("seed", settings.seed)
    if settings.max_weight is not None:
        check_real("max_weight", settings.max_weight, 0, strict=True)
    if settings.max_nonzeros is not None:
        check_integer("max_nonzeros", settings.max_nonzeros, 1, 10**9)
    for name, kind in (("sizes", int), ("estimators", str)):
        values = getattr(settings, name)
        if not (isinstance(values, tuple) and values and all(isinstance(v, kind) for v in values)):
            raise InputError(
                f"{name} is {values!r}; give a list of one or more, each {kind.__name__}"
            )
    for size in settings.sizes:
        check_integer("a size", size, MIN_SIZE, MAX_SIZE)
    sizes, estimators = (
        tuple(sorted(set(settings.sizes))),
        tuple(dict.fromkeys(settings.estimators)),
    )
    if len(sizes) < MIN_SIZES:
        raise InputError(
            f"sizes has {len(sizes)} different values; a slope needs {MIN_SIZES} or more"
        )
    length = settings.outputs + 2 * space.radius
    check_integer("size × length × channels", sizes[-1] * length * space.channels, 1, MAX_VALUES)
    fits = len(sizes) * settings.repeats * len(estimators)
    check_integer("sizes × repeats × estimators", fits, 1, MAX_FITS)
    filled: dict[str, Any] = {"radius": space.a.shape[1] // 2, "channels": len(space.a)}
    if isinstance(space, Piecewise):  # each output's window is sorted apart
        sorted_values = sizes[-1] * settings.outputs * space.a.size
        check_integer("size × outputs × coordinates", sorted_values, 1, MAX_VALUES // 4)
        filled["gap"] = space.gap
    return replace(settings, sizes=sizes, estimators=estimators, **filled)


def _default_truncation(settings: Settings) -> float:
    space = space_of(settings)
    terms = terms_needed(space.a_dagger, settings.sizes[-1] * settings.outputs, settings.noise)
    if terms > MAX_TERMS:
        raise InputError(
            f"a† = {space.a_dagger:g} at n = {settings.sizes[-1]:,} needs over {MAX_TERMS:,} "
            "terms, too many for memory; use smaller sizes, more noise or a smoother space"
        )
    return truncation_for(space, terms)


def resolve(values: dict[str, Any]) -> Plan:
    """A plan from settings, or from a stored config."""
    values = dict(values)
    rule = stored_rule(values.pop("rule", {}))
    test_points = values.pop("test_points", _TEST_POINTS)
    check_integer("test_points", test_points, 1, 2**20)
    settings = _checked(build(Settings, values))
    if settings.truncation is not None:
        check_real("truncation", settings.truncation, 0, strict=True)
    else:
        settings = replace(settings, truncation=_default_truncation(settings))
    plan = Plan(settings, rule, test_points)
    check_integer("terms", plan.terms, 1, MAX_TERMS)
    test_values = np.ceil(test_points / settings.outputs) * plan.space.a.size
    check_integer("test points × coordinates", int(test_values), 1, MAX_VALUES)
    return plan


def plan_for(folder: Path, values: dict[str, Any]) -> Plan:
    """The plan to follow in `folder`: a new one, or the stored one, perhaps extended."""
    if (stored := stored_config(folder, KIND)) is None:
        return resolve(values)
    if "preset" in stored:
        raise InputError(f"{folder} holds the preset {stored.get('preset')}; give another --out")
    earlier = resolve(stored)
    kept = {name: stored[name] for name in ("truncation", "test_points") if name in stored}
    given = {name: value for name, value in values.items() if value is not None}
    asked = resolve(kept | given | {"rule": amended(earlier.rule, given.get("rule", {}))})
    old, new = earlier.settings, asked.settings
    grows = {
        "sizes": set(old.sizes) <= set(new.sizes),
        "repeats": old.repeats <= new.repeats,
        "estimators": set(old.estimators) <= set(new.estimators),
    }
    free = [name for name in _EXTENDABLE if grows[name]]
    refuse_changes(folder, earlier.to_config(), asked.to_config(), free)
    return asked
