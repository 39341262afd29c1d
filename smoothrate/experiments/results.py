"""From a sweep's records to exponents and verdicts."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from smoothrate._runkit.checks import check_choice
from smoothrate._runkit.folder import CONFIG, read_config
from smoothrate.estimators.catalogue import BUILT_IN
from smoothrate.experiments.plan import Plan, resolve
from smoothrate.experiments.records import Key, Record, built_in_of, read_records
from smoothrate.experiments.settings import KIND
from smoothrate.functions.space_problem import SpaceProblem
from smoothrate.functions.spaces import Floats
from smoothrate.rates.paired import Comparison, compare_risks, paired_exponent
from smoothrate.rates.power_law import MIN_SIZES, Interval, exponent_of, fit_power_law

MIN_REPEATS = 5
FLOOR_TOLERANCE = 0.03
_DESIGNED_TO_RANK = ("transformer-trained", "transformer", "splines")  # on piecewise targets


class Point(TypedDict):
    n: int
    risk: float | None  # the mean
    standard_error: float | None
    floor: float | None
    fits: int


class FailedFit(TypedDict):
    n: int
    repeat: int
    status: str
    reason: str


class Difference(TypedDict):
    difference: float
    interval: Interval


class Irreducible(TypedDict):
    error: float
    exponent: float
    interval: Interval


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One estimator's result. `exponent` is None if fewer than three sizes have a fit."""

    exponent: float | None
    interval: Interval | None
    verdict: str | None  # consistent, slower, catching up, faster, inconclusive; None if no theory
    height: float | None  # risk ÷ floor at the largest n with a fit; None if there is no floor
    reason: str
    points: list[Point]
    failures: list[FailedFit]
    told: str  # what it knows beyond its sample; empty for a user's own
    cut_short: int  # fits that were still improving when their steps ran out
    repeats: int
    paired: bool = False  # whether ridge's further repeats have steadied the exponent
    warning: str | None = None
    versus_ridge: Difference | None = None  # of exponents, on the same draws
    irreducible: Irreducible | None = None  # for a data set: the fit that allows for its noise


def judge(
    interval: Interval, theory: float, tolerance: float, gaining_on: str | None = None
) -> tuple[str, str]:
    """`gaining_on` names the lower bound that the risk surely falls towards, if there is one."""
    band = f"theory ± {tolerance:g}"
    if theory - tolerance <= interval[0] and interval[1] <= theory + tolerance:
        return "consistent", f"the interval lies inside {band}"
    if interval[1] < theory - tolerance:
        return "slower", (
            f"the interval lies below {band}. That is slower than the pure power, and does not "
            "refute a bound that holds up to logs"
        )
    if interval[0] > theory + tolerance and gaining_on:
        return "catching up", (
            f"the interval lies above {band}, but the risk is only closing in on {gaining_on}, "
            "which it cannot pass. That is a poor start, and no faster rate"
        )
    if interval[0] > theory + tolerance:
        return "faster", f"the interval lies above {band}, which an upper bound allows"
    return "inconclusive", f"the interval crosses an edge of {band}; more repeats would narrow it"


def _point(n: int, risks: Floats, floor: float | None) -> Point:
    done = risks[~np.isnan(risks)]
    error = float(done.std(ddof=1) / np.sqrt(len(done))) if len(done) > 1 else None
    mean = float(done.mean()) if len(done) else None
    return {"n": n, "risk": mean, "standard_error": error, "floor": floor, "fits": len(done)}


def height_of(point: Point) -> float | None:
    risk, floor = point["risk"], point["floor"]
    return None if risk is None or floor is None else risk / floor


class Curves(Mapping[str, Curve]):
    """A sweep's curves, by estimator."""

    def __init__(self, plan: Plan, records: dict[Key, Record]) -> None:
        self.plan, self.records = plan, records
        self.sizes = np.array(plan.settings.sizes)
        self.a_dagger, self.theory_exponent = plan.problem.a_dagger, plan.problem.exponent
        floors = [plan.floor(n) for n in plan.settings.sizes]
        self.floors = None if None in floors else np.array(floors, dtype=float)
        self.floor_exponent = None if self.floors is None else exponent_of(self.sizes, self.floors)
        self._curves = {name: self._curve(name) for name in plan.settings.estimators}

    def __getitem__(self, name: str) -> Curve:
        return self._curves[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._curves)

    def __len__(self) -> int:
        return len(self._curves)

    def records_of(self, name: str) -> list[Record]:
        return [record for key, record in sorted(self.records.items()) if key.estimator == name]

    def risks(self, name: str) -> Floats:
        """An estimator's risks, (repeats, sizes); NaN where a fit failed or is not done."""
        check_choice("the estimator", name, self.plan.settings.estimators)
        table = np.full((self.plan.repeats_of(name), len(self.sizes)), np.nan)
        for record in self.records_of(name):
            column = self.plan.settings.sizes.index(record["n"])
            table[record["repeat"], column] = record.get("risk", np.nan)
        return table

    def compare(self, name: str, other: str) -> Comparison:
        """Compare two estimators on the repeats in which both have every fit.

        Both saw the same draws, so this is far tighter than their own intervals suggest.

        Arguments:
            name, other: The estimators. Ratios are the first's risk over the other's.

        Returns:
            `risk_ratio` and `exponent_difference`, each with its 95% interval, and `by_size`.
        """
        return compare_risks(self.sizes, self.risks(name), self.risks(other))

    def _obstacle(self, risks: Floats, failed: int) -> str | None:
        """Why no interval could settle the matter."""
        if failed:
            return f"{failed} of {risks.size} fits failed, and the rest may be the easy ones"
        if missing := int(np.isnan(risks).sum()):
            return f"{missing} of {risks.size} fits are not done yet"
        floor, theory = self.floor_exponent, self.theory_exponent
        if theory is None:
            return "the problem has no theory, so there is no verdict"
        if floor is not None and abs(floor - theory) > FLOOR_TOLERANCE:
            return (
                f"at these sizes and this noise the floor itself falls with exponent "
                f"{floor:.3f}, over {FLOOR_TOLERANCE} from theory"
            )
        if len(risks) < MIN_REPEATS:
            return f"a verdict takes at least {MIN_REPEATS} repeats"
        if self.plan.noise is None:
            return "subsamples of one data set are not independent, so their interval is no test"
        return None

    def _ridge_risks(self, name: str) -> Floats | None:
        """If ridge and this other estimator both have two repeats or more, with every fit."""
        if name == "ridge" or "ridge" not in self.plan.settings.estimators:
            return None
        mine, ridge = self.risks(name), self.risks("ridge")
        return ridge if len(mine) > 1 and (mine > 0).all() and (ridge > 0).all() else None

    def _bound_gained_on(self, interval: Interval, versus_ridge: Difference | None) -> str | None:
        """Where there is no floor, ridge stands in for it: it is the best on average."""
        if self.floor_exponent is not None:
            return "the floor" if interval[0] > self.floor_exponent else None
        return "ridge" if versus_ridge and versus_ridge["interval"][0] > 0 else None

    def _told(self, name: str) -> str:
        records = self.records_of(name)
        built_in = built_in_of(records[0]) if records else name
        if built_in not in BUILT_IN:
            return ""
        changes = records[0].get("changes", {}) if records else {}
        follows_noise = (self.plan.constants.of(built_in) | changes).get("steps_follow_noise")
        told = {None: BUILT_IN[built_in].told, True: "σ", False: "nothing"}[follows_noise]
        if self.plan.settings.piecewise and built_in in _DESIGNED_TO_RANK:
            return (
                "that tokens are ranked" if told == "nothing" else f"{told}, that tokens are ranked"
            )
        return told

    def _curve(self, name: str) -> Curve:
        risks, records, theory = self.risks(name), self.records_of(name), self.theory_exponent
        failures: list[FailedFit] = [
            {"n": r["n"], "repeat": r["repeat"], "status": r["status"], "reason": r["reason"]}
            for r in records
            if r["status"] != "ok"
        ]
        obstacle = self._obstacle(risks, len(failures))
        sizes = self.plan.settings.sizes
        points = [_point(n, risks[:, i], self.plan.floor(n)) for i, n in enumerate(sizes)]
        heights = [height for point in points if (height := height_of(point)) is not None]
        found: dict[str, Any] = {
            "points": points,
            "height": heights[-1] if heights else None,
            "failures": failures,
            "told": self._told(name),
            "cut_short": sum(bool(r.get("details", {}).get("cut_short")) for r in records),
            "repeats": len(risks),
            "verdict": None if theory is None else "inconclusive",
            "reason": obstacle or "the risk is zero",
        }
        repeat, column = np.nonzero(risks > 0)
        if (fitted_sizes := len(set(column))) < MIN_SIZES:
            return Curve(exponent=None, interval=None, **found)
        fit_curve = partial(
            fit_power_law, self.sizes[column], risks[repeat, column], repeats=repeat
        )
        law = fit_curve()
        exponent, interval = law.exponent, law.interval
        if (ridge := self._ridge_risks(name)) is not None:
            versus = compare_risks(self.sizes, risks, ridge)
            found["versus_ridge"] = Difference(
                difference=versus.exponent_difference, interval=versus.exponent_difference_interval
            )
            if len(ridge) > len(risks):
                exponent, interval = paired_exponent(self.sizes, risks, ridge)
                found["paired"] = True
        if self.plan.noise is None and fitted_sizes > MIN_SIZES:
            levelled = fit_curve(irreducible="fit")
            found["irreducible"] = Irreducible(
                error=levelled.irreducible, exponent=levelled.exponent, interval=levelled.interval
            )
        if theory is not None and obstacle is None:
            bound = self._bound_gained_on(interval, found.get("versus_ridge"))
            tolerance = self.plan.settings.tolerance
            found["verdict"], found["reason"] = judge(interval, theory, tolerance, bound)
        return Curve(exponent=exponent, interval=interval, warning=law.warning, **found)

    def to_json(self) -> dict[str, Any]:
        problem, own = self.plan.problem, {}
        if isinstance(problem, SpaceProblem):
            own = {"terms": problem.terms, "target_variance": problem.variance_shares()}
        return {
            "theory": {"a_dagger": self.a_dagger, "exponent": self.theory_exponent},
            "floor": {"exponent": self.floor_exponent},
            "estimators": {name: asdict(curve) for name, curve in self.items()},
            "notes": self.plan.cautions(),
            **own,
        }


def read_sweep(folder: Path) -> tuple[Plan, dict[Key, Record]]:
    plan = resolve(read_config(folder / CONFIG, KIND))
    return plan, read_records(folder, plan)
