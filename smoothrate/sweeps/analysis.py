"""From a sweep's records to exponents and verdicts."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import check_choice
from smoothrate.curves.curve import (
    MIN_REPEATS,
    Curve,
    Difference,
    FailedFit,
    Irreducible,
    Point,
    height_of,
    judge,
)
from smoothrate.curves.power_law import (
    MIN_SIZES,
    Comparison,
    Interval,
    compare_risks,
    exponent_of,
    fit_power_law,
    paired_exponent,
)
from smoothrate.estimators.factories import BUILT_IN, design_of
from smoothrate.spaces.random_targets import SpaceProblem
from smoothrate.sweeps.records import Record, built_in_of
from smoothrate.sweeps.spec import Key, Spec

FLOOR_TOLERANCE = 0.03


def _point(n: int, risks: Floats, floor: float | None) -> Point:
    done = risks[~np.isnan(risks)]
    error = float(done.std(ddof=1) / np.sqrt(len(done))) if len(done) > 1 else None
    mean = float(done.mean()) if len(done) else None
    return {"n": n, "risk": mean, "standard_error": error, "floor": floor, "fits": len(done)}


class Curves(Mapping[str, Curve]):
    """A sweep's curves, by estimator."""

    def __init__(self, spec: Spec, records: dict[Key, Record]) -> None:
        self.spec, self.records = spec, records
        self.sizes = np.array(spec.sizes)
        self.a_dagger, self.theory_exponent = spec.problem.a_dagger, spec.problem.exponent
        floors = [spec.floor(n) for n in spec.sizes]
        self.floors = None if None in floors else np.array(floors, dtype=float)
        self.floor_exponent = None if self.floors is None else exponent_of(self.sizes, self.floors)
        self._curves = {name: self._curve(name) for name in spec.estimators}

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
        check_choice("the estimator", name, self.spec.estimators)
        table = np.full((self.spec.repeats_of(name), len(self.sizes)), np.nan)
        for record in self.records_of(name):
            column = self.spec.sizes.index(record["n"])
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
        if self.spec.draws.noise is None:
            return "subsamples of one data set are not independent, so their interval is no test"
        return None

    def _ridge_risks(self, name: str) -> Floats | None:
        """If ridge and this other estimator both have two repeats or more, with every fit."""
        if name == "ridge" or "ridge" not in self.spec.estimators:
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
        options = self.spec.options_of(built_in) | changes
        entry = BUILT_IN[design_of(built_in, options)]
        told = "σ" if options.get("steps_follow_noise") else entry.told
        if self.spec.is_piecewise and entry.ranks:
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
        sizes = self.spec.sizes
        points = [_point(n, risks[:, i], self.spec.floor(n)) for i, n in enumerate(sizes)]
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
        if self.spec.draws.noise is None and fitted_sizes > MIN_SIZES:
            levelled = fit_curve(irreducible="fit")
            found["irreducible"] = Irreducible(
                error=levelled.irreducible, exponent=levelled.exponent, interval=levelled.interval
            )
        if theory is not None and obstacle is None:
            bound = self._bound_gained_on(interval, found.get("versus_ridge"))
            tolerance = self.spec.tolerance
            found["verdict"], found["reason"] = judge(interval, theory, tolerance, bound)
        return Curve(exponent=exponent, interval=interval, warning=law.warning, **found)

    def to_json(self) -> dict[str, Any]:
        problem, own = self.spec.problem, {}
        if isinstance(problem, SpaceProblem):
            own = {"terms": problem.terms, "target_variance": problem.variance_shares()}
        return {
            "theory": {"a_dagger": self.a_dagger, "exponent": self.theory_exponent},
            "floor": {"exponent": self.floor_exponent},
            "estimators": {name: asdict(curve) for name, curve in self.items()},
            "notes": self.spec.cautions(),
            **own,
        }


Parts = Mapping[str, Curves]  # of a preset, by the name of each sweep
