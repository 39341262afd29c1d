"""From a sweep's records to exponents and verdicts."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import CONFIG, RESULT, as_path, read_config
from smoothrate.experiments.plan import Plan, resolve
from smoothrate.experiments.records import Key, Record, read_records
from smoothrate.experiments.settings import KIND
from smoothrate.functions.spaces import Floats
from smoothrate.rates.power_law import MIN_SIZES, Interval, exponent_of, fit_power_law, jackknife

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIN_REPEATS = 5
FLOOR_TOLERANCE = 0.03


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One estimator's result. `exponent` is None if fewer than three sizes have a fit."""

    exponent: float | None
    interval: Interval | None
    verdict: str  # consistent, slower, faster or inconclusive
    reason: str
    points: list[dict[str, Any]]  # n, risk (the mean), standard_error, floor, fits
    failures: list[dict[str, Any]]
    warning: str | None = None
    versus_ridge: dict[str, Any] | None = None  # the paired difference of exponents


def judge(interval: Interval, theory: float, tolerance: float) -> tuple[str, str]:
    band = f"theory ± {tolerance:g}"
    if theory - tolerance <= interval[0] and interval[1] <= theory + tolerance:
        return "consistent", f"the interval lies inside {band}"
    if interval[1] < theory - tolerance:
        return "slower", f"the interval lies below {band}"
    if interval[0] > theory + tolerance:
        return "faster", f"the interval lies above {band}, which an upper bound allows"
    return "inconclusive", f"the interval crosses an edge of {band}; more repeats would narrow it"


class Result(Mapping[str, Curve]):
    """A sweep's curves, by estimator."""

    def __init__(self, plan: Plan, records: dict[Key, Record]) -> None:
        self._plan, self._records = plan, records
        self._sizes = np.array(plan.settings.sizes)
        self._floors = [plan.floor(n) for n in plan.settings.sizes]
        self.a_dagger, self.theory_exponent = plan.space.a_dagger, plan.space.exponent
        self.floor_exponent = exponent_of(self._sizes, self._floors)
        self._curves = {name: self._curve(name) for name in plan.settings.estimators}

    def __getitem__(self, name: str) -> Curve:
        return self._curves[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._curves)

    def __len__(self) -> int:
        return len(self._curves)

    def __repr__(self) -> str:
        from smoothrate.reports.sweep import summary

        return summary(self)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw risk against n, with theory and floor; on a new pyplot figure if `ax` is None."""
        from smoothrate.reports.figures import draw_risks

        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        draw_risks(self, ax)
        return ax

    def _risks(self, name: str) -> Floats:
        """(repeats, sizes); NaN where a fit failed or is not done."""
        settings = self._plan.settings
        return np.array(
            [
                [self._records.get((name, n, r), {}).get("risk", np.nan) for n in settings.sizes]
                for r in range(settings.repeats)
            ]
        )

    def _obstacle(self, risks: Floats, failed: int) -> str | None:
        """Why no interval could settle the matter."""
        if failed:
            return f"{failed} of {risks.size} fits failed, and the rest may be the easy ones"
        if missing := int(np.isnan(risks).sum()):
            return f"{missing} of {risks.size} fits are not done yet"
        if abs(self.floor_exponent - self.theory_exponent) > FLOOR_TOLERANCE:
            return (
                f"at these sizes and this noise the floor itself falls with exponent "
                f"{self.floor_exponent:.3f}, over {FLOOR_TOLERANCE} from theory"
            )
        if len(risks) < MIN_REPEATS:
            return f"a verdict takes at least {MIN_REPEATS} repeats"
        return None

    def _versus_ridge(self, name: str) -> dict[str, Any] | None:
        both = np.hstack([self._risks(name), self._risks("ridge")])
        if name == "ridge" or len(both) < 2 or not (both > 0).all():
            return None

        def difference(means: Floats) -> float:
            mine, ridge = np.split(means, 2)
            return exponent_of(self._sizes, mine / ridge)

        return {"difference": difference(both.mean(0)), "interval": jackknife(difference, both)}

    def _curve(self, name: str) -> Curve:
        risks = self._risks(name)
        points = []
        for n, column, floor in zip(self._sizes.tolist(), risks.T, self._floors, strict=True):
            done = column[~np.isnan(column)]
            error = float(done.std(ddof=1) / np.sqrt(len(done))) if len(done) > 1 else None
            mean = float(done.mean()) if len(done) else None
            points.append(
                {"n": n, "risk": mean, "standard_error": error, "floor": floor, "fits": len(done)}
            )
        failures = [
            {field: record[field] for field in ("n", "repeat", "status", "reason")}
            for key, record in sorted(self._records.items())
            if key[0] == name and record["status"] != "ok"
        ]
        obstacle = self._obstacle(risks, len(failures))
        common: dict[str, Any] = {"points": points, "failures": failures}
        repeat, column = np.nonzero(risks > 0)
        if len(set(column)) < MIN_SIZES:
            reason = obstacle or "the risk is zero"
            return Curve(
                exponent=None, interval=None, verdict="inconclusive", reason=reason, **common
            )
        law = fit_power_law(self._sizes[column], risks[repeat, column], repeats=repeat)
        verdict, reason = judge(law.interval, self.theory_exponent, self._plan.settings.tolerance)
        return Curve(
            exponent=law.exponent,
            interval=law.interval,
            verdict="inconclusive" if obstacle else verdict,
            reason=obstacle or reason,
            warning=law.warning,
            versus_ridge=self._versus_ridge(name),
            **common,
        )


def result_json(result: Result) -> dict[str, Any]:
    return {
        "theory": {"a_dagger": result.a_dagger, "exponent": result.theory_exponent},
        "floor": {"exponent": result.floor_exponent},
        "estimators": {name: asdict(curve) for name, curve in result.items()},
        "terms": result._plan.terms,
        "notes": result._plan.cautions(),
    }


def load_result(folder: str | PathLike[str]) -> Result:
    """The result of the sweep in a run folder, from the fits that are done so far."""
    path = as_path("folder", folder)
    config = read_config(path / CONFIG, KIND)
    if "parts" in config:
        raise InputError(
            f"{path} holds several sweeps; load one of its folders: {', '.join(config['parts'])}"
        )
    if "preset" in config:
        raise InputError(f"{path} holds no sweep; read its {RESULT}")
    plan = resolve(config)
    return Result(plan, read_records(path, plan))
