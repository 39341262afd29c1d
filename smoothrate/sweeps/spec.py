"""A sweep with nothing left open: resolved once from a request, and stored as `config.json`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from smoothrate import upgrade
from smoothrate._runkit.checks import (
    InputError,
    check_choice,
    check_flag,
    check_integer,
    check_real,
    check_seed,
)
from smoothrate._runkit.folder import read_config, reconcile
from smoothrate._runkit.settings import build
from smoothrate.curves.power_law import MIN_SIZES
from smoothrate.estimators.factories import BUILT_IN, Values, all_options, layered_options
from smoothrate.spaces.piecewise import IMPORTANCES, Piecewise
from smoothrate.spaces.problems import Facts, RateProblem, UsersProblem
from smoothrate.spaces.random_targets import SpaceProblem, describe_space
from smoothrate.spaces.smoothness import MAX_TERMS, SPACES, Space, terms_needed, truncation_for
from smoothrate.spaces.targets import MAX_VALUES, Target
from smoothrate.sweeps.settings import KIND, TARGET_SETTINGS, Settings

MIN_SIZE, MAX_SIZE, MAX_OUTPUTS, MAX_REPEATS, MAX_FITS = 8, 2**26, 4096, 10_000, 1_000_000
_TEST_POINTS = 4096
_CHEAP_TERMS = 1024
_COSTLY_REPEATS = 20  # of the default experiment, so that it takes under five minutes
_GROWING = ("sizes", "repeats", "costly_repeats")
# What a user would not think to repeat, and a folder therefore supplies.
_INHERITED = ("truncation", "outgrown", "test_points", "estimators", "costly_repeats")


class Key(NamedTuple):
    """Of one fit."""

    estimator: str
    n: int
    repeat: int


@dataclass(frozen=True, kw_only=True)
class Draws:
    """All that decides a fit's data and its task. Sweeps that agree on it are paired."""

    problem: RateProblem
    outputs: int
    noise: float | None  # σ; None for a data set, whose noise is its own
    max_weight: float | None
    max_nonzeros: int | None
    seed: int
    test_points: int  # noiseless outputs on which each risk is taken

    @property
    def random_targets(self) -> SpaceProblem:
        if not isinstance(self.problem, SpaceProblem):
            raise InputError("this sweep is of your own problem; pass that to measure_rate again")
        return self.problem

    def target(self, repeat: int) -> Target:
        return self.random_targets.target(self.seed, repeat)

    def truncated(self, truncation: float) -> "Draws":
        return replace(self, problem=self.random_targets.truncated(truncation))

    def to_config(self) -> Values:
        left_out = ("problem", "noise") if self.noise is None else ("problem",)
        return self.problem.to_config() | {k: v for k, v in vars(self).items() if k not in left_out}


@dataclass(frozen=True, kw_only=True)
class Spec:
    draws: Draws
    sizes: tuple[int, ...]
    repeats: int
    costly_repeats: int | None
    estimators: tuple[str, ...]
    tolerance: float
    options: dict[str, Values]  # every constant of each built-in estimator, and of `from_torch`
    # A sweep that has outgrown its targets continues their series for the new sizes alone. These
    # are the shorter draws, each with the largest size that has them.
    outgrown: tuple[tuple[int, Draws], ...] = ()

    @property
    def problem(self) -> RateProblem:
        return self.draws.problem

    @property
    def space(self) -> Space:
        return self.draws.random_targets.space

    @property
    def is_piecewise(self) -> bool:
        return isinstance(self.problem, SpaceProblem) and isinstance(self.space, Piecewise)

    @property
    def is_truncated_too_soon(self) -> bool:
        problem, observations = self.problem, self.sizes[-1] * self.draws.outputs
        noise = self.draws.noise or 0
        return isinstance(problem, SpaceProblem) and problem.is_short(observations, noise)

    def at(self, n: int) -> Draws:
        """The draws of the fits of this size."""
        return next((draws for largest, draws in self.outgrown if n <= largest), self.draws)

    def floor(self, n: int) -> float | None:
        return self.at(n).problem.floor(n * self.draws.outputs, self.draws.noise or 0)

    def cautions(self) -> list[str]:
        notes = (
            note
            for largest, draws in ((self.sizes[-1], self.draws), *self.outgrown)
            for note in draws.problem.cautions(largest, draws.outputs, draws.noise or 0)
        )
        return list(dict.fromkeys(notes))

    def repeats_of(self, estimator: str) -> int:
        is_costly = estimator in BUILT_IN and BUILT_IN[estimator].costly
        return min(self.repeats, (is_costly and self.costly_repeats) or self.repeats)

    def fit_keys(self) -> list[Key]:
        """Repeat by repeat, so that a sweep cut short is still balanced over sizes."""
        order = product(range(self.repeats), self.sizes[::-1], self.estimators)
        return [Key(name, n, repeat) for repeat, n, name in order if repeat < self.repeats_of(name)]

    def options_of(self, name: str) -> Values:
        return self.options.get(name) or all_options(name, {})

    def with_options_of(self, names: Iterable[str]) -> "Spec":
        return replace(self, options=self.options | {n: self.options_of(n) for n in names})

    def to_config(self) -> Values:
        own = {k: v for k, v in vars(self).items() if k not in ("draws", "outgrown")}
        stages = [[n, draws.random_targets.truncation] for n, draws in self.outgrown]
        outgrown = {"outgrown": stages} if stages else {}
        return {"kind": KIND, **self.draws.to_config(), **own, **outgrown}


def _with_infinity(a: Any) -> Any:
    """A config has null for a coordinate that is left out."""
    if isinstance(a, tuple):
        return tuple(map(_with_infinity, a))
    return math.inf if a is None else a


def space_of(settings: Settings) -> Space:
    """The space that flags or a config describe. `a` is in the order of `--a`, or a whole array."""
    check_choice("space", settings.space, SPACES)
    check_flag("piecewise", settings.piecewise)
    kind, a, share = SPACES[settings.space], _with_infinity(settings.a), settings.interactions
    if isinstance(a, tuple) and a and isinstance(a[0], tuple):
        space = kind(a, interactions=share)
        shape = space.radius, space.channels
        if settings.radius is not None and (settings.radius, settings.channels) != shape:
            raise InputError(
                "a is a whole array, with radius {} and {} channel(s); to change those, give --a "
                "too".format(*shape)
            )
    else:
        space = kind.from_offsets(
            a, radius=settings.radius, channels=settings.channels, interactions=share
        )
    if settings.piecewise:
        check_choice("importance", settings.importance, IMPORTANCES)
        return Piecewise(space, settings.importance, gap=settings.gap, beta=settings.beta)
    for name in ("importance", "gap", "beta"):
        if getattr(settings, name) != getattr(Settings, name):
            raise InputError(f"{name} belongs to piecewise targets; add --piecewise")
    return space


def _checked_sizes(asked: Settings, radius: int, channels: int) -> tuple[int, ...]:
    """In order. It checks the other settings that every kind of problem has, too."""
    check_integer("outputs", asked.outputs, 1, MAX_OUTPUTS)
    check_integer("repeats", asked.repeats, 1, MAX_REPEATS)
    check_real("tolerance", asked.tolerance, 0, 1, strict=True)
    check_seed("seed", asked.seed)
    if asked.costly_repeats is not None:
        check_integer("costly_repeats", asked.costly_repeats, 1, MAX_REPEATS)
    if asked.max_weight is not None:
        check_real("max_weight", asked.max_weight, 0, strict=True)
    if asked.max_nonzeros is not None:
        check_integer("max_nonzeros", asked.max_nonzeros, 1, 10**9)
    for name, kind in (("sizes", int), ("estimators", str)):
        values = getattr(asked, name)
        if not (isinstance(values, tuple) and values and all(isinstance(v, kind) for v in values)):
            raise InputError(
                f"{name} is {values!r}; give a list of one or more, each {kind.__name__}"
            )
    for size in asked.sizes:
        check_integer("a size", size, MIN_SIZE, MAX_SIZE)
    if len(sizes := tuple(sorted(set(asked.sizes)))) < MIN_SIZES:
        raise InputError(
            f"sizes has {len(sizes)} different values; a slope needs {MIN_SIZES} or more"
        )
    length = asked.outputs + 2 * radius
    check_integer("size × length × channels", sizes[-1] * length * channels, 1, MAX_VALUES)
    fits = len(sizes) * asked.repeats * len(set(asked.estimators))
    check_integer("sizes × repeats × estimators", fits, 1, MAX_FITS)
    return sizes


def _default_truncation(space: Space, largest: int, outputs: int, noise: float) -> float:
    """Enough for the default sizes too, where that is cheap, so that a small sweep can grow."""
    terms, room = (
        terms_needed(space.a_dagger, n * outputs, noise) for n in (largest, Settings.sizes[-1])
    )
    if terms > MAX_TERMS:
        raise InputError(
            f"a† = {space.a_dagger:g} at n = {largest:,} needs over {MAX_TERMS:,} "
            "terms, too many for memory; use smaller sizes, more noise or a smoother space"
        )
    truncation = truncation_for(space, max(terms, min(room, _CHEAP_TERMS)))
    while SpaceProblem(space, truncation).is_short(largest * outputs, noise):  # one of two series
        truncation += space.a_dagger / 2
    return truncation


_Request = tuple[Settings, RateProblem, tuple[int, ...]]  # with its problem and its sizes


def _on_space(values: Values, space: Space | None, stored: Spec | None) -> _Request:
    asked = build(Settings, values | (describe_space(space) if space else {}))
    space, listed = space or space_of(asked), asked.a
    if stored and stored.space.a.tolist() == space.a.tolist():  # however the folder spells it
        listed = stored.draws.random_targets.listed or listed
    check_real("a†", space.a_dagger, 0.05, 50)
    check_real("noise", asked.noise, 1e-6, 1e6)
    check_flag("permute_channels", asked.permute_channels)
    check_flag("permute_coordinates", asked.permute_coordinates)
    sizes = _checked_sizes(asked, space.radius, space.channels)
    if isinstance(space, Piecewise):  # each output's window is sorted apart
        sorted_values = sizes[-1] * asked.outputs * space.a.size
        check_integer("size × outputs × coordinates", sorted_values, 1, MAX_VALUES // 4)
    if (truncation := asked.truncation) is None:
        truncation = _default_truncation(space, sizes[-1], asked.outputs, asked.noise)
    check_real("truncation", truncation, 0, strict=True)
    problem = SpaceProblem(
        space, truncation, asked.permute_channels, asked.inputs, listed, asked.permute_coordinates
    )
    return asked, problem, sizes


def _on_users_problem(values: Values, facts: Facts) -> _Request:
    problem, defaults = UsersProblem(facts), Values()
    if misplaced := [name for name in TARGET_SETTINGS if name in values]:
        raise InputError(f"{misplaced[0]} belongs to the built-in spaces; drop it")
    if (rows := facts.sequences) is not None:
        if "noise" in values or values.get("outputs") not in (None, facts.outputs):
            raise InputError("a data set has its own noise and outputs; drop those settings")
        check_integer("the number of rows to train on", rows, 4 * MIN_SIZE, MAX_VALUES)
        halvings = [min(rows, MAX_SIZE) >> k for k in range(7)]
        defaults = {"sizes": [n for n in halvings if n >= MIN_SIZE], "outputs": facts.outputs}
    asked = build(Settings, defaults | values)
    check_real("noise", asked.noise, 0, 1e6)
    sizes = _checked_sizes(asked, problem.radius, problem.channels)
    if rows is not None and sizes[-1] > rows:
        raise InputError(
            f"a size is {sizes[-1]:,}, but {rows:,} rows are left to train on; give fewer"
        )
    return asked, problem, sizes


def resolve(
    request: Values, given: Space | Facts | None = None, stored: Spec | None = None
) -> Spec:
    """`request` has fields of `Settings`, or is a config. Unless a problem is `given`, it has one.

    What it leaves open is as `stored` in the same folder, or else the default.
    """
    values = {name: value for name, value in request.items() if value is not None}
    if stored is not None:
        config = stored.to_config()
        values = {k: config[k] for k in _INHERITED if config.get(k) is not None} | values
    elif values.get("piecewise"):  # the trained transformer costs several times as much there
        values.setdefault("estimators", ("transformer", "ridge"))
    elif values.keys().isdisjoint(("estimators", "repeats")):
        values.setdefault("costly_repeats", _COSTLY_REPEATS)
    options = layered_options(stored.options if stored else {}, values.pop("options", {}))
    test_points, stages = values.pop("test_points", _TEST_POINTS), values.pop("outgrown", ())
    check_integer("test_points", test_points, 1, 2**20)
    if "problem" in values:
        given = build(Facts, values.pop("problem"))
    if isinstance(given, Facts):
        asked, problem, sizes = _on_users_problem(values, given)
    else:
        asked, problem, sizes = _on_space(values, given, stored)
    test_values = math.ceil(test_points / asked.outputs) * problem.coordinates
    check_integer("test points × coordinates", test_values, 1, MAX_VALUES)
    draws = Draws(
        problem=problem,
        outputs=asked.outputs,
        noise=None if isinstance(given, Facts) and given.sequences else asked.noise,
        max_weight=asked.max_weight,
        max_nonzeros=asked.max_nonzeros,
        seed=asked.seed,
        test_points=test_points,
    )
    try:
        outgrown = tuple((int(n), draws.truncated(float(short))) for n, short in stages)
    except (TypeError, ValueError):
        raise InputError(f"outgrown is {stages!r}; give pairs of a size and a truncation") from None
    return Spec(
        draws=draws,
        sizes=sizes,
        repeats=asked.repeats,
        costly_repeats=asked.costly_repeats,
        estimators=tuple(dict.fromkeys(asked.estimators)),
        tolerance=asked.tolerance,
        options={name: all_options(name, changes) for name, changes in options.items()},
        outgrown=outgrown,
    ).with_options_of(name for name in asked.estimators if name in BUILT_IN)


def read_settings(path: Path) -> Values:
    """Of a `config.json` that any release wrote."""
    return upgrade.config(read_config(path, KIND))


def spec_for(
    folder: Path, request: Values, given: Space | Facts | None, has_fits: Callable[[str], object]
) -> Spec:
    """The sweep to run in `folder`: a new one, or the stored one, perhaps extended.

    A stored estimator that `has_fits` stays in it, listed or not.
    """
    stored: Spec | None = None

    def read(config: Values) -> Spec:
        nonlocal stored
        if "preset" in config:
            raise InputError(f"{folder} holds the preset {config['preset']}; give another --out")
        if ("problem" in config) != (isinstance(given, Facts) or "problem" in request):
            raise InputError(f"{folder} holds a sweep of another problem; give another --out")
        return (stored := resolve(upgrade.config(config)))

    asked, free = partial(resolve, request, given), ["estimators", "tolerance"]
    spec = reconcile(folder, KIND, read, asked, growing=_GROWING, free=free, gaining=["options"])
    if stored is None:
        return spec
    kept = [name for name in stored.estimators if name not in spec.estimators and has_fits(name)]
    spec, draws = replace(spec, estimators=(*kept, *spec.estimators)), spec.draws
    has_grown = spec.sizes[-1] > stored.sizes[-1]
    if not (has_grown and request.get("truncation") is None and spec.is_truncated_too_soon):
        return spec
    longer = _default_truncation(spec.space, spec.sizes[-1], draws.outputs, draws.noise or 0)
    outgrown = (*spec.outgrown, (stored.sizes[-1], draws))
    return replace(spec, draws=draws.truncated(longer), outgrown=outgrown)
