"""The presets: for each, its sweeps' settings, and the figures and tables that compare them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.presentation import curve_style, new_figure, table
from smoothrate.curves.curve import (
    MIN_REPEATS,
    Curve,
    draw_curve,
    finish_ratios,
    floor_multiple,
    height_of,
    legend_below,
    named,
)
from smoothrate.curves.power_law import Comparison, compare_risks
from smoothrate.estimators.factories import FROM_TORCH, Values
from smoothrate.spaces.piecewise_report import piecewise_figures, rival_table
from smoothrate.sweeps.analysis import Curves, Parts
from smoothrate.sweeps.report import draw_ratios, styles_of
from smoothrate.sweeps.settings import SPACE_SETTINGS, TARGET_SETTINGS, Settings
from smoothrate.sweeps.suite import PROBLEMS, Scores, form, with_shipped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Extras:
    """What a preset adds to the page that compares its sweeps."""

    figures: dict[str, "Figure"]  # by file name
    tables: Sequence[str] = ()
    findings: dict[str, Any] = field(default_factory=dict)  # for result.json


@dataclass(frozen=True, kw_only=True)
class Preset:
    parts: dict[str, Values]  # each sweep's settings, by its folder's name; a lone one is under ""
    fixed: tuple[str, ...] = ()  # what it varies, or holds to make its point: no flag may set it
    question: str = ""  # the opening of the page that compares its parts
    extras: Callable[[Parts], Extras] | None = None  # that page's figures and further tables


_FIVE_SIZES = (256, 1024, 4096, 16384, 65536)


RUNGS, _RELU = "rungs", "transformer-relu"
_ADAMW: Values = {"optimizer": "adamw"}
# Each step keeps the changes before it: its sweep, its estimator, and what it changes.
_STEPS = (
    (RUNGS, "transformer-stock", "transformer-stock"),
    ("adam", _RELU, "the paper's class, by Adam with an L2 penalty"),
    ("eigenbasis", _RELU, "+ Adam in the units' eigenbasis"),
    ("spectrum", _RELU, "+ a penalty that follows the eigenvalues"),
    (RUNGS, _RELU, "+ set by the evidence: transformer-relu"),
)


def ladder_extras(parts: Parts) -> Extras:
    figure = new_figure(10, 5.6)
    rungs, ablation = figure.subplots(1, 2, sharey=True)
    aliases = {} if _RELU in parts[RUNGS] else {_RELU: "transformer-trained"}  # see `upgrade`
    steps = [(parts[part], aliases.get(name, name), label) for part, name, label in _STEPS]
    steps = [(result, name, label) for result, name, label in steps if name in result]
    styles = styles_of(parts[RUNGS])
    for index, (result, name, label) in enumerate(steps, len(styles) - 2):
        style = styles[name] if result is parts[RUNGS] else index  # a rung looks the same in both
        draw_curve(ablation, label, result[name], style, result.floors)
    draw_ratios(parts[RUNGS], rungs)  # only now, since it fixes the limits that both share
    finish_ratios(ablation)
    legend_below(ablation)
    rungs.set_title("The ladder")
    ablation.set(title="From stock to trained (all told nothing)", ylabel="")
    rows = [
        [label, result[name].repeats, *map(floor_multiple, result[name].points)]
        for result, name, label in steps
    ]
    header = ["risk ÷ floor", "repeats", *(f"n = {n:,}" for n in parts[RUNGS].sizes)]
    return Extras({"ladder": figure}, [table(header, rows)])


def _ladder() -> Preset:
    rungs = (_RELU, "transformer", "ridge", "transformer-stock", "splines")
    fixed_penalty: Values = {"adapt_penalty": False}
    weight_decay = fixed_penalty | {"spectrum_power": 1.0, "flat_modes": 0.0}
    ablations = {
        "adam": weight_decay | {"precondition": False},
        "eigenbasis": weight_decay,
        "spectrum": fixed_penalty,
    }
    common = {"sizes": _FIVE_SIZES, "repeats": 20}
    steps = {
        name: common | {"estimators": rungs[:1], "options": {_RELU: options}}
        for name, options in ablations.items()
    }
    return Preset(
        parts={RUNGS: common | {"estimators": rungs, "options": {rungs[3]: _ADAMW}}} | steps,
        fixed=("estimators", "piecewise", "inputs"),
        question=(
            "How near the floor does each estimator come, and what is it told? The other sweeps "
            "take parts out of transformer-relu. All see the same draws."
        ),
        extras=ladder_extras,
    )


_NOTABLE_RISE = 1.5  # of risk ÷ floor, from the fewest coordinates to the most


def _draw_exponents(axes: "Axes", places: Any, curves: list[Curve], **style: Any) -> None:
    exponents = np.array([curve.exponent for curve in curves], dtype=float)
    halves = [np.ptp(curve.interval or (0, 0)) / 2 for curve in curves]
    axes.errorbar(places, exponents, halves, capsize=3, markersize=5, **style)
    axes.grid(True, alpha=0.25)


def _estimators(parts: Parts) -> dict[str, Curve]:
    """Each estimator of any part, with one of its curves."""
    return {name: curve for result in parts.values() for name, curve in result.items()}


def smoothness_extras(parts: Parts) -> Extras:
    figure = new_figure(7, 5.5)
    axes, estimators = figure.subplots(), _estimators(parts)
    line, tolerance = np.array([0.45, 0.85]), next(iter(parts.values())).spec.tolerance
    axes.plot(line, line, "k:", label="theory")
    axes.fill_between(
        line, line - tolerance, line + tolerance, color="0.92", label=f"± {tolerance:g}"
    )
    for index, (name, curve) in enumerate(estimators.items()):
        for side, kind in enumerate(("mixed", "anisotropic")):
            results = [r for r in parts.values() if r.spec.space.kind == kind and name in r]
            nudge = 0.005 * (2 * index + side - len(estimators) + 0.5)  # or markers would overlap
            _draw_exponents(
                axes,
                [result.spec.space.exponent + nudge for result in results],
                [result[name] for result in results],
                linestyle="none",
                markerfacecolor="white" if side else None,
                label=f"{named(name, curve)}, {kind}",
                **curve_style(styles_of(estimators)[name]),
            )
    axes.set(xlabel="predicted exponent 2a†/(2a†+1)", ylabel="measured exponent, with 95% interval")
    axes.legend(frameon=False, fontsize=8.5, loc="upper left")
    return Extras({"smoothness": figure})


def _smoothness() -> Preset:
    spaces = {  # slopes scatter more as a† grows
        "0.5": ((0.5, 1.0, 1.5), (1.2, 1.5, 2.0), 90, 20),
        "1": ((1.0, 1.5, 2.0), (2.5, 3.0, 3.75), 300, 30),
        "2": ((2.0, 2.5, 3.0), (5.0, 6.0, 7.5), 750, 60),
    }
    return Preset(
        parts={
            f"{kind}-{a_dagger}": {
                "space": kind,
                "a": a,
                "repeats": repeats,
                "costly_repeats": costly,
            }
            for a_dagger, (*lists, repeats, costly) in spaces.items()
            for kind, a in zip(("mixed", "anisotropic"), lists, strict=True)
        },
        fixed=("space", "a"),
        question="Does the exponent follow the smoothness? Here every coordinate matters.",
        extras=smoothness_extras,
    )


def _coordinates(result: Curves) -> int:
    return result.spec.space.a.size


def _mean_height(curve: Curve) -> float:
    """The geometric mean, over sizes, of risk ÷ floor."""
    return float(np.exp(np.log([height_of(point) or np.nan for point in curve.points]).mean()))


def _dimension_figure(parts: Parts) -> "Figure":
    figure = new_figure(9, 7.4)
    panels = figure.subplots(2, 2, sharex="col", sharey="row", width_ratios=(3, 2))
    single = [result for result in parts.values() if result.spec.draws.outputs == 1]
    widths = {_coordinates(r) for r in parts.values() if r.spec.draws.outputs > 1}
    several = [result for result in parts.values() if _coordinates(result) in widths]
    series = (
        ("coordinates in the window", single, [_coordinates(result) for result in single]),
        ("outputs of a sequence", several, [result.spec.draws.outputs for result in several]),
    )
    for (above, below), (label, results, places) in zip(panels.T, series, strict=True):
        below.axhline(results[0].spec.space.exponent, color="black", linestyle=":", label="theory")
        for name, curve in (estimators := _estimators(parts)).items():
            if all(name in result for result in results):
                curves = [result[name] for result in results]
                style = curve_style(styles_of(estimators)[name])
                above.plot(places, [*map(_mean_height, curves)], markersize=5, **style)
                _draw_exponents(below, places, curves, label=named(name, curve), **style)
        above.grid(True, alpha=0.25)
        below.set(xscale="log", xlabel=label)
        below.set_xticks(places, map(str, places))
        below.minorticks_off()
    for axes in panels[0]:
        finish_ratios(axes)
    panels[0, 0].set(ylabel="risk ÷ floor, geometric mean over n")
    panels[0, 1].set(ylabel="")
    panels[1, 0].set(ylabel="measured exponent, with 95% interval")
    handles = panels[1, 0].get_legend_handles_labels()
    figure.legend(*handles, frameon=False, fontsize=9, loc="outside lower center", ncols=3)
    return figure


def _answer(rise: Comparison) -> str:
    low, high = rise.risk_ratio_interval
    if rise.repeats >= MIN_REPEATS and low > _NOTABLE_RISE:
        return "yes"
    return "no" if rise.repeats >= MIN_REPEATS and high < _NOTABLE_RISE else "inconclusive"


def dimension_extras(parts: Parts) -> Extras:
    single = [result for result in parts.values() if result.spec.draws.outputs == 1]
    fewest, most = min(single, key=_coordinates), max(single, key=_coordinates)
    rows, findings = [], {}
    for name in (name for name in most if name in fewest):
        heights = (r.risks(name) / (1 if r.floors is None else r.floors) for r in (most, fewest))
        with suppress(InputError):  # under two whole repeats
            rise = compare_risks(most.sizes, *heights)
            interval, answer = rise.risk_ratio_interval, _answer(rise)
            findings[name] = {"rise": rise.risk_ratio, "interval": interval, "matters": answer}
            spread = "{:.3g} to {:.3g}".format(*interval)
            last = rise.by_size[int(most.sizes[-1])]
            rows.append([name, f"{rise.risk_ratio:.3g}", spread, f"{last:.3g}", answer])
    header = ["estimator", "rise", "95% interval", "at the largest n", "does dimension matter?"]
    method = (
        f"The rise is risk ÷ floor at {_coordinates(most)} coordinates over that at "
        f"{_coordinates(fewest)}, as a geometric mean over n. Dimension matters if its interval "
        f"lies above {_NOTABLE_RISE}, and does not if it lies below. An answer takes "
        f"{MIN_REPEATS} repeats."
    )
    tables = [table(header, rows), method] if rows else [method]
    return Extras({"dimension": _dimension_figure(parts)}, tables, {"dimension": findings})


def _dimension() -> Preset:
    def part(radius: int, channels: int, outputs: int = 1) -> Values:
        rivals = ("transformer-frozen", *(("mlp", "knn") if outputs == 1 else ()))
        shape = {"radius": radius, "channels": channels, "outputs": outputs}
        common = {"a": (1.0,), "permute_channels": True, "sizes": _FIVE_SIZES, "repeats": 40}
        return (
            common | shape | {"estimators": (*Settings.estimators, *rivals), "costly_repeats": 12}
        )

    return Preset(
        parts={
            "coordinates-3": part(1, 1),
            "coordinates-25": part(2, 5),
            "outputs-4": part(2, 5, outputs=4),
            "outputs-16": part(2, 5, outputs=16),
            "outputs-64": part(2, 5, outputs=64),
            "coordinates-108": part(4, 12),
            "coordinates-510": part(8, 30),
        },
        fixed=("space", "a", "radius", "channels", "outputs", "piecewise"),
        question=(
            "Does the dimension matter to the risk? Smoothness is 1 + 1.5(c·k − 1) on channel c "
            "at place k, and channels are shuffled in each repeat. Only the few roughest "
            "coordinates, about eight at the largest n, enter the target; the rest are distractors."
        ),
        extras=dimension_extras,
    )


def _piecewise() -> Preset:
    """Ranks 1 and 2 carry most of the target. Rivals get the draws of the sweeps at 17 tokens."""
    sizes = (512, 2048, 8192, 32768)
    common = {"piecewise": True, "a": (1.0, 1.5), "sizes": sizes, "tolerance": 0.08}
    cells: dict[str, Values] = {
        f"{importance}-{2 * radius + 1}": {
            "importance": importance,
            "radius": radius,
            "estimators": ("transformer-trained", _RELU, "transformer", "ridge"),
            "repeats": 60,
            "costly_repeats": 20,
        }
        for importance in ("level", "content", "neighbours")
        for radius in (2, 8, 32)
    }
    cells["content-17"]["costly_repeats"] = 40
    for near_an_edge in ("level-5", "level-17", "content-17", "content-65"):  # of the tolerance
        cells[near_an_edge]["repeats"] = 180
    networks = ("transformer-stock", "ssm", "mlp", "cnn", "maxpool")
    options: Values = {name: _ADAMW | {"batch": 128} for name in (*networks, FROM_TORCH)}
    options |= {name: options[name] | {"width": 32} for name in ("cnn", "maxpool")}
    rivals: dict[str, Values] = {
        f"rivals-{importance}-17": {
            "importance": importance,
            "radius": 8,
            "repeats": 10,
            "estimators": ("splines",),
        }
        for importance in ("level", "content", "neighbours")
    }
    for hidden_order in ("rivals-content-17", "rivals-neighbours-17"):
        rivals[hidden_order] |= {"estimators": ("splines", *networks), "options": options}
    return Preset(
        parts={name: common | part for name, part in (cells | rivals).items()},
        fixed=("radius", "importance"),
        question=(
            "Does attention keep the rate when the tokens that matter move with the input? No "
            "estimator but ridge is told the importance or the order."
        ),
        extras=lambda parts: Extras(piecewise_figures(parts), [rival_table(parts)]),
    )


def suite_extras(parts: Parts) -> Extras:
    card = Scores(
        {name: Curves(*with_shipped(name, part.spec, part.records)) for name, part in parts.items()}
    )
    figure = new_figure(7, 4.2)
    card.draw(figure.subplots())
    scores = {name: asdict(score) for name, score in card.items()}
    return Extras({"suite": figure}, [repr(card)], {"suite": card.title, "scores": scores})


def _suite(quick: bool) -> Preset:
    rest = form(quick) | {"estimators": ("transformer-trained",)}
    return Preset(
        parts={name: problem | rest for name, problem in PROBLEMS.items()},
        fixed=(*SPACE_SETTINGS, *TARGET_SETTINGS, "outputs", "noise", "sizes"),
        question="How near the least possible risk does each estimator come, on seven problems?",
        extras=suite_extras,
    )


PRESETS = {
    "default": Preset(parts={"": {}}),
    "quick": Preset(parts={"": {"sizes": (256, 1024, 4096), "repeats": 5}}),
    "ladder": _ladder(),
    "smoothness": _smoothness(),
    "dimension": _dimension(),
    "piecewise": _piecewise(),
    "suite": _suite(quick=False),
    "suite-quick": _suite(quick=True),
}
