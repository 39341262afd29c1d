"""The approximation experiment: error against non-zeros, of constructed and of trained networks."""

import logging
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, cast

import numpy as np

from smoothrate import upgrade
from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError, check_integer, check_real, check_seed
from smoothrate._runkit.dry_run import Forecast, Prober
from smoothrate._runkit.folder import REPORT, RESULT, check_stamp, provenance, reconcile, stamp
from smoothrate._runkit.presentation import (
    curve_style,
    new_figure,
    plain_text,
    save_figure,
    table,
    write_csv,
)
from smoothrate._runkit.resumable import Job, Perform
from smoothrate._runkit.seeds import derive_seed, seeded
from smoothrate._runkit.settings import build
from smoothrate._runkit.storage import DamagedFile, read_json, write_atomic, write_json
from smoothrate._runkit.workers import Failure
from smoothrate.approximation.construction import construct_network
from smoothrate.curves.power_law import exponent_of, jackknife
from smoothrate.estimators.factories import BuiltIn, Values, all_options, layered_options
from smoothrate.estimators.interface import Task
from smoothrate.spaces.smoothness import Space, terms_within, truncation_for
from smoothrate.spaces.targets import MAX_VALUES, draw_target, sample_data
from smoothrate.sweeps.records import set_aside
from smoothrate.sweeps.settings import KIND, Settings
from smoothrate.sweeps.spec import MAX_REPEATS, space_of
from smoothrate.sweeps.sweep import LIBRARY_BYTES, Experiment

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_log = logging.getLogger(__name__)

APPROXIMATION = "approximation"  # as `--preset` and a `config.json` name this experiment
_FLAGS = ("space", "a", "radius", "channels", "repeats", "seed")
_TEST_POINTS = 4096
_FINEST_WAVES = 3000  # terms that the finest default accuracy needs, about
_ROUNDING = 1e-3  # the share by which another machine may move an error
_TRAINING = {"steps": 4000, "batch": 1024, "growth": 1e-6}


class Network(NamedTuple):
    kind: str  # constructed or trained
    place: int  # of its accuracy, or of its bound on the non-zeros
    repeat: int


class Measured(TypedDict, total=False):
    error: float
    nonzeros: float
    max_weight: float
    device: str
    reason: str  # if it failed
    wall_seconds: float
    settings: Values


@dataclass(frozen=True, kw_only=True)
class ApproximationSpec:
    space: str = Settings.space
    a: tuple[float, ...] = Settings.a
    radius: int | None = None
    channels: int = 1
    repeats: int = 5
    seed: int = 0
    accuracies: tuple[float, ...] = ()  # by default, six that suit a†
    trained_nonzeros: tuple[int, ...] = (1000, 4000, 16_000, 64_000, 256_000)
    trained_sequences: int = 65_536
    trained_noise: float = 0.05  # labels are exact; this only weighs the smoothness penalty
    options: dict[str, Values]  # every constant of `transformer`, which makes the trained networks

    @cached_property
    def domain(self) -> Space:
        if np.isinf(np.array(self.a, float)).any():
            raise InputError("a holds inf, which this preset does not take; give a large number")
        return space_of(Settings(**{name: getattr(self, name) for name in _FLAGS}))

    @cached_property
    def truncation(self) -> float:
        """The series continues well past the finest accuracy."""
        space = self.domain
        return truncation_for(space, terms_within(space.a_dagger, (min(self.accuracies) / 5) ** 2))

    @property
    def asked(self) -> dict[str, tuple[float, ...]]:
        return {"constructed": self.accuracies, "trained": self.trained_nonzeros}

    def networks(self) -> list[Network]:
        return [
            Network(kind, place, repeat)
            for repeat in range(self.repeats)
            for kind, values in self.asked.items()
            for place in range(len(values))
        ]

    def to_config(self) -> Values:
        return {"kind": KIND, "preset": APPROXIMATION, **asdict(self)}

    def stamp(self) -> Values:
        values: Values = asdict(self) | {"repeats": None}
        options = values.pop("options")["transformer"]
        return stamp(values | {f"the option {k}": v for k, v in options.items()})


def _resolve(request: Values, stored: ApproximationSpec | None = None) -> ApproximationSpec:
    """What no flag can set is as `stored` in the same folder, unless a config states it."""
    kept = {k: v for k, v in asdict(stored).items() if k not in _FLAGS} if stored else {}
    values = kept | {name: value for name, value in request.items() if name != "preset"}
    earlier = stored.options if stored else {"transformer": _TRAINING}
    options = layered_options(earlier, request.get("options", {}))["transformer"]
    values["options"] = {"transformer": all_options("transformer", options)}
    space = build(ApproximationSpec, values).domain
    check_real("a†", space.a_dagger, 0.25, 3)
    default = np.geomspace(10, _FINEST_WAVES, 6) ** -space.a_dagger * 2**space.a_dagger
    values.setdefault("accuracies", [float(f"{value:.2g}") for value in default])
    spec = build(ApproximationSpec, values)
    check_integer("repeats", spec.repeats, 1, MAX_REPEATS)
    check_seed("seed", spec.seed)
    check_real("trained_noise", spec.trained_noise, 1e-6, 1e6)
    check_integer("trained_sequences", spec.trained_sequences, 8, MAX_VALUES // space.a.size)
    for name, low in (("accuracies", 1e-12), ("trained_nonzeros", 1)):
        if not isinstance(listed := getattr(spec, name), tuple) or len(listed) < 3:
            raise InputError(f"{name} is {listed!r}; list three or more")
        for value in listed:
            check_real(f"one of {name}", value, low)
    check_real("truncation", spec.truncation, 0)  # finding it refuses a series that is too long
    return spec


def _measure(spec: ApproximationSpec, network: Network, device: str) -> Measured:

    (kind, place, repeat), space = network, spec.domain
    target = draw_target(space, spec.truncation, derive_seed(spec.seed, "target", repeat))
    fresh, truth = sample_data(target, _TEST_POINTS, 1, 0, derive_seed(spec.seed, "test", repeat))
    if kind == "constructed":
        built = construct_network(target, spec.accuracies[place])
        outputs, sizes = built(fresh), built.model.size()
    else:
        seed = derive_seed(spec.seed, "sample", repeat)
        task = Task(
            n=spec.trained_sequences,
            seed=seed % 2**32,
            device=device,
            a_dagger=space.a_dagger,
            noise=spec.trained_noise,
            radius=space.radius,
            channels=space.channels,
            outputs=1,
            max_nonzeros=spec.trained_nonzeros[place],
            roughest=float(space.a.min()),
        )
        with seeded(task.seed, device):
            fitted: Any = BuiltIn("transformer", spec.options["transformer"])(task)
            fitted.fit(*sample_data(target, task.n, 1, 0, seed))
        outputs, sizes = fitted.predict(fresh), fitted.model.size()
    error = float(np.sqrt(np.mean((outputs - truth) ** 2)))
    return cast(Measured, {"error": error, "device": device, **sizes})


def _measure_on_cpu(spec: ApproximationSpec, network: Network, device: str) -> Measured:
    return _measure(spec, network, "cpu")


def _is_whole(record: Values) -> bool:
    numbers = [record.get(name) for name in ("error", "nonzeros", "max_weight")]
    measured = all(isinstance(v, int | float) and 0 <= v < math.inf for v in numbers)
    return measured or ("reason" in record and "error" not in record)


class Approximation(Experiment):
    noun = "networks"

    def __init__(self, folder: Path, config: Values, flags: Values) -> None:
        if foreign := [name.replace("_", "-") for name in flags if name not in _FLAGS]:
            raise InputError(f"the {APPROXIMATION} experiment has no --{foreign[0]}; drop it")
        super().__init__(folder)

        def read(stored: Values) -> ApproximationSpec:
            if stored.get("preset") != APPROXIMATION:
                raise InputError(f"{folder} holds another experiment; give another --out")
            return _resolve(upgrade.config(stored))

        asked = partial(_resolve, config | flags)
        self.spec = reconcile(folder, KIND, read, asked, growing=["repeats"])

    def config(self) -> Values:
        return self.spec.to_config()

    def job_count(self) -> int:
        return len(self.spec.networks())

    def _path(self, network: Network) -> Path:
        return self.folder / "networks" / "{}-{}-r{}.json".format(*network)

    def records(self) -> dict[Network, Measured]:
        records, current = {}, self.spec.stamp()
        for network in self.spec.networks():
            if (path := self._path(network)).exists():
                content: Values = {}
                with suppress(DamagedFile):
                    content = read_json(path)
                check_stamp(self.folder, content.get("settings"), current)
                if _is_whole(content):
                    records[network] = cast(Measured, content)
                else:
                    _log.warning("the record %s is damaged; its network counts as not done", path)
        return records

    def _pending(self) -> list[Network]:
        done = {network for network, record in self.records().items() if "error" in record}
        return [network for network in self.spec.networks() if network not in done]

    def review(self, perform: Perform) -> None:
        """Before more are added, the smallest network of each kind must come out as it did."""
        done = {network: r["error"] for network, r in self.records().items() if "error" in r}
        for kind in dict.fromkeys(network.kind for network in self._pending()):
            if (network := min((n for n in done if n.kind == kind), default=None)) is None:
                continue
            again = perform(partial(_measure_on_cpu, self.spec, network))
            if not isinstance(again, Failure) and abs(again["error"] - done[network]) > (
                _ROUNDING * done[network]
            ):
                kept = set_aside(self.folder, self.folder / "networks")
                _log.warning("note: these networks are now made otherwise; the old are in %s", kept)
                return

    def prepare_jobs(self) -> list[Job]:
        (self.folder / "networks").mkdir(exist_ok=True)
        return [
            Job(
                name=self._path(network).stem,
                work=partial(_measure, self.spec, network),
                store=partial(self._store, network),
                prefers_cpu=True,
            )
            for network in self._pending()
        ]

    def _store(self, network: Network, outcome: Measured | Failure, seconds: float) -> str | None:
        if isinstance(outcome, Failure):
            outcome = {"reason": outcome.reason}
        origin = {"wall_seconds": seconds, "settings": self.spec.stamp()}
        write_json(self._path(network), {**outcome, **origin})
        return outcome.get("reason")

    def forecasts(self, prober: Prober) -> list[Forecast]:
        spec, pending, seconds = self.spec, self._pending(), {}
        sizes = {"constructed": [1 / value for value in spec.accuracies]}
        sizes["trained"] = list(spec.trained_nonzeros)
        for kind in dict.fromkeys(network.kind for network in pending):
            ranked = sorted(enumerate(sizes[kind]), key=lambda pair: pair[1])
            works = {size: partial(_measure, spec, Network(kind, i, 0)) for i, size in ranked}
            seconds[kind] = prober.seconds(works, warm_up=kind)[0]
        forecast = Forecast(
            config=self.config(),
            jobs=f"{len(pending)} of {self.job_count()} networks to do",
            seconds=[seconds[kind][sizes[kind][place]] for kind, place, _ in pending],
            memory=2 * LIBRARY_BYTES,
        )
        return [forecast]

    def has_results(self) -> bool:
        return any("error" in record for record in self.records().values())

    def write_report(self) -> str:
        return _write_report(self.folder, self.spec, self.records())


_COLUMNS = ("network", "asked", "repeat", "nonzeros", "max_weight", "error", "reason")
_METHOD = (
    "A constructed network is asked for an accuracy, and a trained one, which sees noiseless "
    "labels, for a bound on S. Errors are root mean squares over targets and fresh inputs. The "
    "theorem's exponent holds up to logs: a wave of frequency ω costs log ω weights, which "
    "flattens the measured slope."
)


def _exponent(means: Floats) -> float:
    nonzeros, squares = np.split(means, 2)
    return exponent_of(nonzeros, np.sqrt(squares))


def _curve(asked: tuple[float, ...], rows: list[list[Any]]) -> dict[str, Any]:
    """`rows` has a list of records for each repeat. Repeats with a failure are left out."""
    rows = [row for row in rows if all("error" in record for record in row)]
    if not rows:
        return {"exponent": None, "interval": None, "points": []}
    nonzeros, errors, weights = (
        np.array([[record[name] for record in row] for row in rows])
        for name in ("nonzeros", "error", "max_weight")
    )
    both = np.hstack([nonzeros, errors**2])
    sloped = np.ptp(nonzeros, axis=1).all() and errors.all()
    columns = {
        "asked": asked,
        "nonzeros": nonzeros.mean(0).tolist(),
        "error": np.sqrt((errors**2).mean(0)).tolist(),
        "worst_error": errors.max(0).tolist(),
        "max_weight": weights.max(0).tolist(),
    }
    return {
        "exponent": _exponent(both.mean(0)) if sloped else None,
        "interval": jackknife(_exponent, both) if sloped and len(rows) > 1 else None,
        "points": [{name: c[i] for name, c in columns.items()} for i in range(len(asked))],
    }


def _slope(curve: dict[str, Any]) -> str:
    half = f" ± {np.ptp(curve['interval']) / 2:.2f}" if curve["interval"] else ""
    return "no fit" if curve["exponent"] is None else f"{curve['exponent']:.2f}{half}"


def _figure(curves: dict[str, dict[str, Any]], a_dagger: float) -> "Figure":
    figure = new_figure(6, 4.3)
    axes = figure.subplots()
    for index, (kind, curve) in enumerate(curves.items()):
        sizes, errors = (np.array([p[k] for p in curve["points"]]) for k in ("nonzeros", "error"))
        axes.loglog(sizes, errors, label=f"{kind}: {_slope(curve)}", **curve_style(index))
        if kind == "constructed" and len(sizes):
            line = 0.6 * errors[0] * (sizes / sizes[0]) ** -a_dagger
            axes.plot(sizes, line, "--", color="grey", label=f"theory's slope: {a_dagger:.2f}")
    axes.set(xlabel="non-zero parameters S", ylabel="root mean square error")
    axes.legend(title="exponent", frameon=False, loc="lower left")
    axes.grid(alpha=0.25)
    return figure


def curves_of(spec: ApproximationSpec, records: dict[Network, Measured]) -> dict[str, Any]:
    """For each kind of network, its `exponent`, `interval` and `points`."""
    return {
        kind: _curve(
            values,
            [
                [records.get(Network(kind, i, r), {}) for i in range(len(values))]
                for r in range(spec.repeats)
            ],
        )
        for kind, values in spec.asked.items()
    }


def _write_report(folder: Path, spec: ApproximationSpec, records: dict[Network, Measured]) -> str:
    asked, curves = spec.asked, curves_of(spec, records)
    rows = [
        [kind, f"{p['asked']:g}", f"{p['nonzeros']:,.0f}"]
        + [f"{p[name]:.3g}" for name in ("error", "worst_error", "max_weight")]
        for kind, curve in curves.items()
        for p in curve["points"]
    ]
    a_dagger = spec.domain.a_dagger
    slopes = "; ".join(f"{kind} {_slope(curve)}" for kind, curve in curves.items())
    reasons = {record["reason"] for record in records.values() if "reason" in record}
    closing = "\n\n".join(
        [
            f"Error falls as S to minus this power: theory {a_dagger:.2f}; {slopes}.",
            table(["network", "asked", "mean S", "error", "worst error", "B"], rows),
            *(f"- Failed, and its repeat left out: {plain_text(text)}" for text in sorted(reasons)),
        ]
    )
    write_csv(
        folder / "networks.csv",
        _COLUMNS,
        (
            [kind, asked[kind][place], repeat, *(record.get(name, "") for name in _COLUMNS[3:])]
            for (kind, place, repeat), record in sorted(records.items())
        ),
    )
    save_figure(_figure(curves, a_dagger), folder / APPROXIMATION)
    page = [
        "# How fast does the error fall with the size?",
        f"![error against non-zeros]({APPROXIMATION}.png)",
        closing,
        _METHOD,
    ]
    write_atomic(folder / REPORT, "\n\n".join(page) + "\n")
    result = {"preset": APPROXIMATION, "theory": {"a_dagger": a_dagger}, "networks": curves}
    write_json(folder / RESULT, result | provenance(folder, records.values()))
    return closing
