"""A sweep with nothing left open: checked, stored as `config.json`, and extended."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_flag,
    check_integer,
    check_real,
    check_seed,
)
from smoothrate._runkit.folder import reconcile
from smoothrate._runkit.settings import build
from smoothrate.estimators.catalogue import BUILT_IN
from smoothrate.experiments.constants import Constants, Values, take_constants
from smoothrate.experiments.settings import KIND, SPACE_SETTINGS, TARGET_SETTINGS, Settings
from smoothrate.functions.floor import terms_needed
from smoothrate.functions.names import IMPORTANCES
from smoothrate.functions.piecewise import Piecewise
from smoothrate.functions.problem import Facts, RateProblem, UsersProblem
from smoothrate.functions.space_problem import SpaceProblem
from smoothrate.functions.spaces import MAX_TERMS, SPACES, Space, truncation_for
from smoothrate.functions.targets import MAX_VALUES
from smoothrate.rates.power_law import MIN_SIZES

MIN_SIZE, MAX_SIZE, MAX_OUTPUTS, MAX_REPEATS, MAX_FITS = 8, 2**26, 4096, 10_000, 1_000_000
_TEST_POINTS = 4096
_CHEAP_TERMS = 1024
_GROWING = ("sizes", "repeats", "costly_repeats")
_NOT_IN_A_FIT = (*_GROWING, "estimators", "tolerance", "kind", "rule", "options")


def space_of(settings: Settings) -> Space:
    """The space that flags or a config describe. `a` is in the order of `--a`, or a whole array."""
    check_choice("space", settings.space, SPACES)
    check_flag("piecewise", settings.piecewise)
    kind, a = SPACES[settings.space], settings.a
    if isinstance(a, tuple) and a and isinstance(a[0], tuple):
        space = kind(a)
        shape = space.radius, space.channels
        if settings.radius is not None and (settings.radius, settings.channels) != shape:
            raise InputError(
                "a is a whole array, with radius {} and {} channel(s); to change those, give --a "
                "too".format(*shape)
            )
    else:
        space = kind.from_offsets(a, radius=settings.radius, channels=settings.channels)
    if settings.piecewise:
        check_choice("importance", settings.importance, IMPORTANCES)
        return Piecewise(space, settings.importance, gap=settings.gap, beta=settings.beta)
    for name in ("importance", "gap", "beta"):
        if getattr(settings, name) != getattr(Settings, name):
            raise InputError(f"{name} belongs to piecewise targets; add --piecewise")
    return space


def _description(space: Space) -> Values:
    """The settings from which `space_of` makes this space again."""
    values = {"space": space.kind, "a": space.a}
    if not isinstance(space, Piecewise):
        return values
    if not isinstance(space.importance, str):
        raise InputError(
            f"a sweep stores its importance by name; choose from {', '.join(IMPORTANCES)}"
        )
    law = {name: getattr(space, name) for name in ("importance", "gap", "beta")}
    return values | law | {"piecewise": True}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    problem: RateProblem
    constants: Constants
    test_points: int  # noiseless outputs on which each risk is taken
    # A sweep that has outgrown its targets continues their series for the new sizes alone. These
    # are the plans that it followed before, each up to its largest size.
    outgrown: tuple["Plan", ...] = ()

    def at(self, n: int) -> "Plan":
        """The plan whose targets the fits of this size have."""
        return next((plan for plan in self.outgrown if n <= plan.settings.sizes[-1]), self)

    @property
    def space(self) -> Space:
        if not isinstance(self.problem, SpaceProblem):
            raise InputError("this sweep is of your own problem, which has no space")
        return self.problem.space

    @property
    def noise(self) -> float | None:
        """σ; None for a data set, whose noise is its own."""
        is_data = isinstance(self.problem, UsersProblem) and self.problem.facts.sequences
        return None if is_data else self.settings.noise

    def repeats_of(self, estimator: str) -> int:
        settings = self.settings
        is_costly = estimator in BUILT_IN and BUILT_IN[estimator].costly
        return min(settings.repeats, (is_costly and settings.costly_repeats) or settings.repeats)

    def floor(self, n: int) -> float | None:
        return self.at(n).problem.floor(n * self.settings.outputs, self.settings.noise)

    def cautions(self) -> list[str]:
        settings = self.settings
        own = self.problem.cautions(settings.sizes[-1], settings.outputs, settings.noise)
        return list(dict.fromkeys([*own, *(c for plan in self.outgrown for c in plan.cautions())]))

    @property
    def is_truncated_too_soon(self) -> bool:
        settings, problem = self.settings, self.problem
        observations = settings.sizes[-1] * settings.outputs
        return isinstance(problem, SpaceProblem) and problem.is_short(observations, settings.noise)

    def to_config(self) -> Values:
        values = asdict(self.settings)
        if isinstance(self.problem, UsersProblem):
            unused = (
                *SPACE_SETTINGS,
                *TARGET_SETTINGS,
                *(() if self.noise is not None else ["noise"]),
            )
            values = {name: value for name, value in values.items() if name not in unused}
            values["problem"] = asdict(self.problem.facts)
        extras = {"test_points": self.test_points, **self.constants.to_config()}
        if self.outgrown:
            extras["outgrown"] = [
                [p.settings.sizes[-1], p.settings.truncation] for p in self.outgrown
            ]
        return {"kind": KIND, **values, **extras}

    def draws(self) -> Values:
        """The settings that decide a fit's data. Sweeps that agree on them are paired."""
        return {
            name: value for name, value in self.to_config().items() if name not in _NOT_IN_A_FIT
        }


def _checked_sweep(settings: Settings, radius: int, channels: int) -> Settings:
    check_integer("outputs", settings.outputs, 1, MAX_OUTPUTS)
    check_integer("repeats", settings.repeats, 1, MAX_REPEATS)
    check_real("tolerance", settings.tolerance, 0, 1, strict=True)
    check_seed("seed", settings.seed)
    if settings.costly_repeats is not None:
        check_integer("costly_repeats", settings.costly_repeats, 1, MAX_REPEATS)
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
    sizes = tuple(sorted(set(settings.sizes)))
    estimators = tuple(dict.fromkeys(settings.estimators))
    if len(sizes) < MIN_SIZES:
        raise InputError(
            f"sizes has {len(sizes)} different values; a slope needs {MIN_SIZES} or more"
        )
    length = settings.outputs + 2 * radius
    check_integer("size × length × channels", sizes[-1] * length * channels, 1, MAX_VALUES)
    fits = len(sizes) * settings.repeats * len(estimators)
    check_integer("sizes × repeats × estimators", fits, 1, MAX_FITS)
    return replace(settings, sizes=sizes, estimators=estimators)


def _default_truncation(space: Space, settings: Settings) -> float:
    """Enough for the default sizes too, where that is cheap, so that a small sweep can grow."""
    terms, room = (
        terms_needed(space.a_dagger, sizes[-1] * settings.outputs, settings.noise)
        for sizes in (settings.sizes, Settings.sizes)
    )
    if terms > MAX_TERMS:
        raise InputError(
            f"a† = {space.a_dagger:g} at n = {settings.sizes[-1]:,} needs over {MAX_TERMS:,} "
            "terms, too many for memory; use smaller sizes, more noise or a smoother space"
        )
    return truncation_for(space, max(terms, min(room, _CHEAP_TERMS)))


def _on_space(values: Values, space: Space | None) -> tuple[Settings, RateProblem]:
    settings = build(Settings, values | (_description(space) if space else {}))
    space = space or space_of(settings)
    check_real("a†", space.a_dagger, 0.05, 50)
    check_real("noise", settings.noise, 1e-6, 1e6)
    check_flag("permute_channels", settings.permute_channels)
    settings = _checked_sweep(settings, space.radius, space.channels)
    filled: dict[str, Any] = {"radius": space.a.shape[1] // 2, "channels": len(space.a)}
    if isinstance(space, Piecewise):  # each output's window is sorted apart
        sorted_values = settings.sizes[-1] * settings.outputs * space.a.size
        check_integer("size × outputs × coordinates", sorted_values, 1, MAX_VALUES // 4)
        filled["gap"] = space.gap
    if (truncation := settings.truncation) is None:
        truncation = _default_truncation(space, settings)
    check_real("truncation", truncation, 0, strict=True)
    problem = SpaceProblem(space, truncation, settings.permute_channels, settings.inputs)
    return replace(settings, truncation=truncation, **filled), problem


def _on_users_problem(values: Values, problem: UsersProblem) -> tuple[Settings, RateProblem]:
    defaults: Values = {}
    if misplaced := [name for name in TARGET_SETTINGS if name in values]:
        raise InputError(f"{misplaced[0]} belongs to the built-in spaces; drop it")
    if (rows := problem.facts.sequences) is not None:
        if "noise" in values or values.get("outputs") not in (None, problem.facts.outputs):
            raise InputError("a data set has its own noise and outputs; drop those settings")
        check_integer("the number of rows to train on", rows, 4 * MIN_SIZE, MAX_VALUES)
        halvings = [min(rows, MAX_SIZE) >> k for k in range(7)]
        defaults = {
            "sizes": [n for n in halvings if n >= MIN_SIZE],
            "outputs": problem.facts.outputs,
        }
    settings = build(Settings, defaults | values)
    check_real("noise", settings.noise, 0, 1e6)
    settings = _checked_sweep(settings, problem.radius, problem.channels)
    if rows is not None and settings.sizes[-1] > rows:
        raise InputError(
            f"a size is {settings.sizes[-1]:,}, but {rows:,} rows are left to train on; give fewer"
        )
    return settings, problem


def resolve(
    values: Values, problem: Space | UsersProblem | None = None, earlier: Plan | None = None
) -> Plan:
    """A plan from settings or a stored config. Without a `problem`, they describe one.

    What a user would not think to repeat is taken from the `earlier` plan of the same folder.
    """
    values = {name: value for name, value in values.items() if value is not None}
    if earlier is not None:
        stored = earlier.to_config()
        kept = ("truncation", "outgrown", "test_points", "estimators", "costly_repeats")
        values = {name: stored[name] for name in kept if stored.get(name) is not None} | values
    elif values.get("piecewise"):  # the trained transformer costs five times as much there
        values.setdefault("estimators", ("transformer", "ridge"))
    constants = take_constants(values, earlier.constants if earlier else None)
    test_points = values.pop("test_points", _TEST_POINTS)
    stages = values.pop("outgrown", ())
    check_integer("test_points", test_points, 1, 2**20)
    if "problem" in values:
        problem = UsersProblem(build(Facts, values.pop("problem")))
    if isinstance(problem, UsersProblem):
        settings, resolved = _on_users_problem(values, problem)
    else:
        settings, resolved = _on_space(values, problem)
    coordinates = (2 * resolved.radius + 1) * resolved.channels
    test_values = math.ceil(test_points / settings.outputs) * coordinates
    check_integer("test points × coordinates", test_values, 1, MAX_VALUES)
    built_ins = [name for name in settings.estimators if name in BUILT_IN]
    plan = Plan(settings, resolved, constants.completed(built_ins), test_points)
    try:
        return replace(plan, outgrown=tuple(_truncated(plan, float(t), int(n)) for n, t in stages))
    except (TypeError, ValueError):
        raise InputError(f"outgrown is {stages!r}; give pairs of a size and a truncation") from None


def _truncated(plan: Plan, truncation: float, largest: int) -> Plan:
    """The plan with another truncation, up to this size."""
    sizes = (*(n for n in plan.settings.sizes if n < largest), largest)
    settings = replace(plan.settings, truncation=truncation, sizes=sizes)
    problem = SpaceProblem(plan.space, truncation, settings.permute_channels, settings.inputs)
    return replace(plan, settings=settings, problem=problem, outgrown=())


def _spelt_as(earlier: Plan, plan: Plan) -> Plan:
    """A flag lists `a` by offset and a space holds it as an array, which is no other setting."""
    if isinstance(plan.problem, SpaceProblem) and earlier.space.a.tolist() == plan.space.a.tolist():
        return replace(plan, settings=replace(plan.settings, a=earlier.settings.a))
    return plan


def plan_for(
    folder: Path,
    values: Values,
    problem: Space | UsersProblem | None = None,
    built_ins: tuple[str, ...] = (),
    has_fits: Callable[[str], object] = bool,
) -> Plan:
    """The plan to follow in `folder`: a new one, or the stored one, perhaps extended.

    `built_ins` are those that are used under other names, so that their options are stored too.
    A stored estimator that `has_fits` stays in the plan, listed or not.
    """

    def read(config: Values) -> Plan:
        if "preset" in config:
            raise InputError(f"{folder} holds the preset {config['preset']}; give another --out")
        if ("problem" in config) != (isinstance(problem, UsersProblem) or "problem" in values):
            raise InputError(f"{folder} holds a sweep of another problem; give another --out")
        return resolve(config)

    def asked(earlier: Plan | None) -> Plan:
        plan = resolve(values, problem, earlier)
        if earlier is not None:
            listed = plan.settings.estimators
            kept = [n for n in earlier.settings.estimators if n not in listed and has_fits(n)]
            plan = resolve(values | {"estimators": (*kept, *listed)}, problem, earlier)
            plan = _spelt_as(earlier, plan)
            stored.append(earlier)
        return replace(plan, constants=plan.constants.completed(built_ins))

    stored: list[Plan] = []
    free = ["estimators", "tolerance"]
    plan = reconcile(folder, KIND, read, asked, growing=_GROWING, free=free, gaining=["options"])
    largest = plan.settings.sizes[-1]
    before = stored[0].settings.sizes[-1] if stored else largest
    if before == largest or values.get("truncation") is not None or not plan.is_truncated_too_soon:
        return plan
    longer = _truncated(plan, _default_truncation(plan.space, plan.settings), largest)
    so_far = _truncated(plan, cast(float, plan.settings.truncation), before)
    return replace(longer, outgrown=(*plan.outgrown, so_far))
