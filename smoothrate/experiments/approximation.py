"""The approximation experiment: error against non-zeros, of constructed and of trained networks."""

import logging
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from smoothrate._runkit.checks import InputError, check_integer, check_real, check_seed
from smoothrate._runkit.dry_run import Forecast, Prober
from smoothrate._runkit.folder import check_stamp, reconcile, stamp
from smoothrate._runkit.jobs import Failure
from smoothrate._runkit.resumable import Job, JobFolder, Perform
from smoothrate._runkit.seeds import derive_seed, seeded
from smoothrate._runkit.settings import build
from smoothrate._runkit.storage import DamagedFile, read_json, write_json
from smoothrate.estimators.catalogue import BuiltIn
from smoothrate.estimators.task import Task
from smoothrate.experiments.constants import Constants, Values, take_constants
from smoothrate.experiments.cost import LIBRARY_BYTES
from smoothrate.experiments.plan import MAX_REPEATS, space_of
from smoothrate.experiments.reuse import set_aside
from smoothrate.experiments.settings import KIND, Settings
from smoothrate.functions.floor import terms_within
from smoothrate.functions.spaces import Space, truncation_for
from smoothrate.functions.targets import MAX_VALUES, draw_target, sample_data

_log = logging.getLogger(__name__)

PRESET = "approximation"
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
class ApproximationPlan:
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
    constants: Constants

    @property
    def domain(self) -> Space:
        return space_of(Settings(**{name: getattr(self, name) for name in _FLAGS}))

    @property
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

    def _settings(self) -> Values:
        return {name: value for name, value in asdict(self).items() if name != "constants"}

    def to_config(self) -> Values:
        return {"kind": KIND, "preset": PRESET, **self._settings(), **self.constants.to_config()}

    def stamp(self) -> Values:
        options = {f"the option {k}": v for k, v in self.constants.of("transformer").items()}
        return stamp(self._settings() | options | {"repeats": None})


def _resolve(values: Values, earlier: ApproximationPlan | None = None) -> ApproximationPlan:
    values = {name: value for name, value in values.items() if name not in ("preset", "kind")}
    if earlier is None:
        values.setdefault("rule", _TRAINING)
    else:
        values = {k: v for k, v in earlier.to_config().items() if k not in _FLAGS} | values
        del values["kind"], values["preset"]
    constants = take_constants(values, earlier.constants if earlier else None)
    values["constants"] = constants.completed(["transformer"])
    space = build(ApproximationPlan, values).domain
    check_real("a†", space.a_dagger, 0.25, 3)
    default = np.geomspace(10, _FINEST_WAVES, 6) ** -space.a_dagger * 2**space.a_dagger
    values.setdefault("accuracies", [float(f"{value:.2g}") for value in default])
    plan = build(ApproximationPlan, values)
    check_integer("repeats", plan.repeats, 1, MAX_REPEATS)
    check_seed("seed", plan.seed)
    check_real("trained_noise", plan.trained_noise, 1e-6, 1e6)
    check_integer("trained_sequences", plan.trained_sequences, 8, MAX_VALUES // space.a.size)
    for name, low in (("accuracies", 1e-12), ("trained_nonzeros", 1)):
        if not isinstance(listed := getattr(plan, name), tuple) or len(listed) < 3:
            raise InputError(f"{name} is {listed!r}; list three or more")
        for value in listed:
            check_real(f"one of {name}", value, low)
    check_real("truncation", plan.truncation, 0)  # finding it refuses a series that is too long
    return plan


def _measure(plan: ApproximationPlan, network: Network, device: str) -> Measured:
    from smoothrate.networks.construction import construct_network

    (kind, place, repeat), space = network, plan.domain
    target = draw_target(space, plan.truncation, derive_seed(plan.seed, "target", repeat))
    fresh, truth = sample_data(target, _TEST_POINTS, 1, 0, derive_seed(plan.seed, "test", repeat))
    if kind == "constructed":
        built = construct_network(target, plan.accuracies[place])
        outputs, sizes = built(fresh), built.model.size()
    else:
        seed = derive_seed(plan.seed, "sample", repeat)
        task = Task(
            n=plan.trained_sequences,
            seed=seed % 2**32,
            device=device,
            a_dagger=space.a_dagger,
            noise=plan.trained_noise,
            radius=space.radius,
            channels=space.channels,
            outputs=1,
            max_nonzeros=plan.trained_nonzeros[place],
            roughest=float(space.a.min()),
        )
        with seeded(task.seed, device):
            fitted: Any = BuiltIn("transformer", plan.constants.of("transformer"))(task)
            fitted.fit(*sample_data(target, task.n, 1, 0, seed))
        outputs, sizes = fitted.predict(fresh), fitted.model.size()
    error = float(np.sqrt(np.mean((outputs - truth) ** 2)))
    return cast(Measured, {"error": error, "device": device, **sizes})


def _measure_on_cpu(plan: ApproximationPlan, network: Network, device: str) -> Measured:
    return _measure(plan, network, "cpu")


def _is_whole(record: Values) -> bool:
    numbers = [record.get(name) for name in ("error", "nonzeros", "max_weight")]
    measured = all(isinstance(v, int | float) and 0 <= v < math.inf for v in numbers)
    return measured or ("reason" in record and "error" not in record)


class Approximation(JobFolder):
    def __init__(self, folder: Path, config: Values, flags: Values) -> None:
        if foreign := [name.replace("_", "-") for name in flags if name not in _FLAGS]:
            raise InputError(f"the preset {PRESET} has no --{foreign[0]}; drop it")
        self.folder, self._values = folder, config | flags
        self.plan = self._planned()

    def _planned(self) -> ApproximationPlan:
        def read(stored: Values) -> ApproximationPlan:
            if stored.get("preset") != PRESET:
                raise InputError(
                    f"{self.folder} holds another study, not {PRESET}; give another --out"
                )
            return _resolve(stored)

        asked = partial(_resolve, self._values)
        return reconcile(self.folder, KIND, read, asked, growing=["repeats"])

    def checked_config(self) -> Values:
        self.records()
        return self._planned().to_config()

    def job_count(self) -> int:
        return len(self.plan.networks())

    def _path(self, network: Network) -> Path:
        return self.folder / "networks" / "{}-{}-r{}.json".format(*network)

    def records(self) -> dict[Network, Measured]:
        records, current = {}, self.plan.stamp()
        for network in self.plan.networks():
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
        return [network for network in self.plan.networks() if network not in done]

    def review(self, perform: Perform) -> None:
        """Before more are added, the smallest network of each kind must come out as it did."""
        done = {network: r["error"] for network, r in self.records().items() if "error" in r}
        for kind in dict.fromkeys(network.kind for network in self._pending()):
            if (network := min((n for n in done if n.kind == kind), default=None)) is None:
                continue
            again = perform(partial(_measure_on_cpu, self.plan, network))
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
                work=partial(_measure, self.plan, network),
                store=partial(self._store, network),
                prefers_cpu=True,
            )
            for network in self._pending()
        ]

    def _store(self, network: Network, outcome: Measured | Failure, seconds: float) -> str | None:
        if isinstance(outcome, Failure):
            outcome = {"reason": outcome.reason}
        origin = {"wall_seconds": seconds, "settings": self.plan.stamp()}
        write_json(self._path(network), {**outcome, **origin})
        return outcome.get("reason")

    def forecast(self, prober: Prober) -> Forecast:
        plan, pending, seconds = self.plan, self._pending(), {}
        sizes = {"constructed": [1 / value for value in plan.accuracies]}
        sizes["trained"] = list(plan.trained_nonzeros)
        for kind in dict.fromkeys(network.kind for network in pending):
            ranked = sorted(enumerate(sizes[kind]), key=lambda pair: pair[1])
            works = {size: partial(_measure, plan, Network(kind, i, 0)) for i, size in ranked}
            seconds[kind] = prober.seconds(works, warm_up=kind)[0]
        return Forecast(
            config=self.checked_config(),
            jobs=f"{len(pending)} of {self.job_count()} networks to do",
            seconds=[seconds[kind][sizes[kind][place]] for kind, place, _ in pending],
            memory=2 * LIBRARY_BYTES,
        )
