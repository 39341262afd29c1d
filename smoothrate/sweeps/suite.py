"""The suite: seven problems whose floor is known, and a score for how near it an estimator comes.

A score can be cited only with its version, so any change to the draws or the score raises that.
"""

import csv
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from smoothrate._runkit.presentation import curve_style, literal, plain_text, table
from smoothrate.curves.curve import finish_ratios
from smoothrate.curves.power_law import Interval, jackknife
from smoothrate.estimators.factories import Values
from smoothrate.sweeps.analysis import Curves
from smoothrate.sweeps.records import Record
from smoothrate.sweeps.report import styles_of
from smoothrate.sweeps.spec import Key, Spec, resolve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VERSION = 1
SHIPPED = "suite-fits.csv"
_HIDDEN: Values = {"a": (1.0, 1.5, 2.0, math.inf), "permute_coordinates": True, "truncation": 8.0}
# Truncations are stated, so that both forms have the same targets.
PROBLEMS: dict[str, Values] = {
    "additive": {"a": (1.0, 2.5, 4.0), "truncation": 8.0},
    "interacting": {"a": (1.0, 1.2, 1.4), "interactions": 0.6, "truncation": 8.0},
    "diffuse": {"a": tuple(round(j**0.25, 3) for j in range(1, 18)), "truncation": 4.0},
    "long": _HIDDEN | {"radius": 64},
    "wide": _HIDDEN | {"radius": 8, "channels": 30},
    "moving": {
        "a": (1.0, 1.5),
        "piecewise": True,
        "importance": "content",
        "radius": 8,
        "truncation": 7.0,
    },
    "sequence": {"a": (1.0, math.inf, 1.5, math.inf, 2.0), "outputs": 16, "truncation": 8.0},
}


def form(quick: bool) -> Values:
    sizes = (512, 2048, 8192, 32768)
    return {"sizes": sizes[:3], "repeats": 4} if quick else {"sizes": sizes, "repeats": 10}


def is_published(problem: str, spec: Spec) -> bool:
    """Whether it has the draws that published scores have."""
    return spec.draws.to_config() == resolve(PROBLEMS[problem] | form(False)).draws.to_config()


def with_shipped(
    problem: str, spec: Spec, own: Mapping[Key, Record]
) -> tuple[Spec, dict[Key, Record]]:
    """The sweep, and each built-in that it lacks and whose fits on the same draws we ship."""
    records = dict(own)
    if not is_published(problem, spec):
        return spec, records
    text = files(__package__).joinpath(SHIPPED).read_text(encoding="utf-8")
    risks = {
        Key(row["estimator"], int(row["n"]), int(row["repeat"])): float(row["risk"])
        for row in csv.DictReader(text.splitlines())
        if row["problem"] == problem
    }
    for name in dict.fromkeys(key.estimator for key in risks):
        keys = replace(spec, estimators=(name,)).fit_keys()
        if name not in spec.estimators and all(key in risks for key in keys):
            spec = replace(spec, estimators=(*spec.estimators, name))
            common = {"status": "ok", "fingerprint": f"built-in {name}", "details": {}}
            records |= {k: cast(Record, k._asdict() | common | {"risk": risks[k]}) for k in keys}
    return spec, records


@dataclass(frozen=True)
class Score:
    score: float | None  # None unless every fit of every problem has a risk
    interval: Interval | None
    problems: dict[str, float | None]
    skipped: dict[str, str]  # why a problem has no score


def _log_score(heights: Any) -> float:
    return float(np.log(heights).mean())


def _score(name: str, results: Mapping[str, Curves]) -> Score:
    heights, skipped = {}, {}
    for problem, result in results.items():
        if name in result and not np.isnan(risks := result.risks(name)).any():
            heights[problem] = risks / np.asarray(result.floors)
        else:
            failures = result[name].failures if name in result else []
            skipped[problem] = failures[0]["reason"] if failures else "its fits are not all done"
    each = {problem: math.exp(_log_score(h.mean(axis=0))) for problem, h in heights.items()}
    problems = {problem: each.get(problem) for problem in results}
    if skipped:
        return Score(None, None, problems, skipped)
    # Problems share their seeds, so the jackknife leaves a repeat out of all of them at once.
    repeats = min(map(len, heights.values()))
    joined = np.hstack([ratios[:repeats] for ratios in heights.values()])
    low, high = jackknife(_log_score, joined) if repeats > 1 else (None, None)
    interval = None if low is None or high is None else (math.exp(low), math.exp(high))
    return Score(math.exp(_log_score(joined.mean(axis=0))), interval, problems, skipped)


class Scores(Mapping[str, Score]):
    """By estimator, the best first."""

    def __init__(self, results: Mapping[str, Curves]) -> None:
        self.results = dict(results)
        names = dict.fromkeys(name for result in results.values() for name in result)
        scores = {name: _score(name, results) for name in names}
        self._scores = dict(sorted(scores.items(), key=lambda item: item[1].score or math.inf))

    def __getitem__(self, name: str) -> Score:
        return self._scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)

    @property
    def title(self) -> str:
        """All that a citation of a score needs."""
        text = f"smoothrate suite {VERSION}, {len(self.results)} of {len(PROBLEMS)} problems"
        for spec in [result.spec for result in self.results.values()][:1]:
            text += f", n up to {spec.sizes[-1]:,}, {spec.repeats} repeats, seed {spec.draws.seed}"
        return text

    def cells(self) -> tuple[list[str], list[list[str]]]:
        def shown(value: float | None) -> str:
            return "–" if value is None else f"{value:,.{2 if value < 100 else 0}f}"

        rows = [
            [
                name,
                shown(found.score),
                " to ".join(map(shown, found.interval)) if found.interval else "–",
                *map(shown, found.problems.values()),
            ]
            for name, found in self.items()
        ]
        return ["risk ÷ floor", "score", "95% interval", *self.results], rows

    def __repr__(self) -> str:
        notes = "\n".join(
            f"- {plain_text(f'{name} has no score on {problem}: {reason[:300]}')}"
            for name, found in self.items()
            for problem, reason in found.skipped.items()
        )
        return "\n\n".join(filter(None, [f"{self.title}.", table(*self.cells()), notes]))

    def draw(self, axes: "Axes") -> None:
        places, styles = np.arange(len(self.results) + 1), styles_of(self)
        for index, (name, found) in enumerate(self.items()):
            heights = np.array([*found.problems.values(), found.score], dtype=float)
            nudged = places + 0.6 * ((index + 0.5) / len(self) - 0.5)
            style = curve_style(styles[name])
            axes.plot(nudged, heights, linestyle="none", label=literal(name), **style)
            if found.interval:
                axes.vlines(nudged[-1], *found.interval, color=style["color"])
        axes.axvline(places[-1] - 0.5, color="0.8")
        axes.set_xticks(places, [*self.results, "score"])
        axes.set_title(self.title, fontsize=10)
        axes.grid(True, axis="y", alpha=0.25)
        finish_ratios(axes)
        axes.legend(
            frameon=False, fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=4
        )
