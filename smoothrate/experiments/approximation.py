"""The preset `approximation`: error against non-zeros, of constructed and of trained networks."""

import json
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from smoothrate._runkit.checks import InputError, check_integer, check_real, check_seed
from smoothrate._runkit.folder import CONFIG, RESULT, Stopwatch, claim, stored_config
from smoothrate._runkit.jobs import Failure, Resources, run_jobs
from smoothrate._runkit.presentation import duration, progress_bar
from smoothrate._runkit.reconcile import refuse_changes
from smoothrate._runkit.seeds import derive_seed, seeded
from smoothrate._runkit.settings import build
from smoothrate._runkit.storage import DamagedFile, read_json, write_json
from smoothrate.estimators.rule import TrainingRule, amended, stored_rule
from smoothrate.estimators.task import Task
from smoothrate.experiments.plan import MAX_REPEATS, space_of
from smoothrate.experiments.settings import KIND, Settings
from smoothrate.functions.floor import terms_within
from smoothrate.functions.spaces import Space, truncation_for
from smoothrate.functions.targets import MAX_VALUES, draw_target, sample_data

PRESET = "approximation"
Job = tuple[str, int, int]  # "constructed" or "trained", the place of its accuracy or bound, repeat

_FLAGS = ("space", "a", "radius", "channels", "repeats", "seed")
_TEST_POINTS = 4096
_FINEST_WAVES = 3000  # terms that the finest default accuracy needs, about
_TRAINED_NOISE = 0.05  # labels are exact; this only sets the weight of the smoothness penalty
_TRAINING = {"steps": 4000, "batch": 1024, "growth": 1e-6}


@dataclass(frozen=True, kw_only=True)
class Approximation:
    space: str = Settings.space
    a: tuple[float, ...] = Settings.a
    radius: int | None = None
    channels: int = 1
    repeats: int = 5
    seed: int = 0
    accuracies: tuple[float, ...] = ()  # by default, six that suit a†
    trained_nonzeros: tuple[int, ...] = (1000, 4000, 16_000, 64_000, 256_000)
    trained_sequences: int = 65_536
    rule: dict[str, Any]

    @property
    def domain(self) -> Space:
        return space_of(Settings(**{name: getattr(self, name) for name in _FLAGS}))

    @property
    def truncation(self) -> float:
        """The series goes on well past the finest accuracy."""
        space = self.domain
        return truncation_for(space, terms_within(space.a_dagger, (min(self.accuracies) / 5) ** 2))

    def jobs(self) -> list[Job]:
        counts = {"constructed": len(self.accuracies), "trained": len(self.trained_nonzeros)}
        return [
            (kind, place, repeat)
            for repeat in range(self.repeats)
            for kind, count in counts.items()
            for place in range(count)
        ]


def _resolve(values: dict[str, Any]) -> Approximation:
    values = {name: value for name, value in values.items() if name != "preset"}
    values["rule"] = asdict(stored_rule(values.get("rule", _TRAINING)))
    space = build(Approximation, values).domain
    check_real("a†", space.a_dagger, 0.25, 3)
    default = np.geomspace(10, _FINEST_WAVES, 6) ** -space.a_dagger * 2**space.a_dagger
    values.setdefault("accuracies", [float(f"{value:.2g}") for value in default])
    plan = build(Approximation, values)
    check_integer("repeats", plan.repeats, 1, MAX_REPEATS)
    check_seed("seed", plan.seed)
    check_integer("trained_sequences", plan.trained_sequences, 8, MAX_VALUES // space.a.size)
    for name, low in (("accuracies", 1e-12), ("trained_nonzeros", 1)):
        if not isinstance(listed := getattr(plan, name), tuple) or len(listed) < 3:
            raise InputError(f"{name} is {listed!r}; list three or more")
        for value in listed:
            check_real(f"one of {name}", value, low)
    check_real("truncation", plan.truncation, 0)  # finding it refuses a series that is too long
    return plan


def plan_for(folder: Path, config: dict[str, Any], flags: dict[str, Any]) -> Approximation:
    for name in flags.keys() - set(_FLAGS):
        raise InputError(f"the preset {PRESET} has no --{name.replace('_', '-')}; drop it")
    if (stored := stored_config(folder, KIND)) is None:
        return _resolve(config | flags)
    if stored.get("preset") != PRESET:
        raise InputError(f"{folder} holds another study, not {PRESET}; give another --out")
    earlier = _resolve(stored)
    kept = {name: value for name, value in stored.items() if name not in _FLAGS}
    rule = amended(TrainingRule(**earlier.rule), config.get("rule", {}))
    asked = _resolve(kept | config | flags | {"rule": rule})
    free = ["repeats"] if asked.repeats >= earlier.repeats else []
    refuse_changes(folder, asdict(earlier), asdict(asked), free)
    return asked


def _measure(plan: Approximation, job: Job, device: str) -> dict[str, Any]:
    from smoothrate.estimators.searched.transformer import SearchedTransformer
    from smoothrate.networks.construction import construct_network

    (kind, place, repeat), space = job, plan.domain
    target = draw_target(space, plan.truncation, derive_seed(plan.seed, "target", repeat))
    fresh, truth = sample_data(target, _TEST_POINTS, 1, 0, derive_seed(plan.seed, "test", repeat))
    if kind == "constructed":
        network = construct_network(target, plan.accuracies[place])
        outputs, sizes = network(fresh), network.model.size()
    else:
        seed = derive_seed(plan.seed, "sample", repeat)
        task = Task(
            n=plan.trained_sequences,
            seed=seed % 2**32,
            device=device,
            a_dagger=space.a_dagger,
            noise=_TRAINED_NOISE,
            radius=space.radius,
            channels=space.channels,
            outputs=1,
            max_nonzeros=plan.trained_nonzeros[place],
            _roughest=float(space.a.min()),
            _rule=TrainingRule(**plan.rule),
        )
        with seeded(task.seed, device):
            (fitted := SearchedTransformer(task)).fit(*sample_data(target, task.n, 1, 0, seed))
        outputs, sizes = fitted.predict(fresh), fitted.model.size()
    return {"error": float(np.sqrt(np.mean((outputs - truth) ** 2))), "device": device, **sizes}


def _path(folder: Path, job: Job) -> Path:
    return folder / "networks" / "{}-{}-r{}.json".format(*job)


def _records(folder: Path, plan: Approximation) -> dict[Job, dict[str, Any]]:
    records = {}
    for job in plan.jobs():
        if _path(folder, job).exists():
            with suppress(DamagedFile):  # it is then measured again
                records[job] = read_json(_path(folder, job))
    return records


def describe(folder: Path, plan: Approximation, resources: Resources) -> str:
    left = len(plan.jobs()) - len(_records(folder, plan))
    workers = 1 if resources.scheduler else resources.local_workers
    return (
        f"{json.dumps(asdict(plan))}\njobs: {left} of {len(plan.jobs())} networks to do\n"
        f"estimate: about {duration(10 + 1.5 * left / workers)} on {workers} CPU worker(s), "
        "with 1 GiB of memory each"
    )


def run_approximation(folder: Path, plan: Approximation, resources: Resources) -> str:
    """Build and train what is missing, write the report, and return the closing table."""
    from smoothrate.reports.approximation import write_report

    resources.check_scheduler()
    with claim(folder):
        plan_for(folder, asdict(plan), {})  # another process may have come between
        write_json(folder / CONFIG, {"kind": KIND, "preset": PRESET, **asdict(plan)})
        (folder / "networks").mkdir(exist_ok=True)
        records, clock = _records(folder, plan), Stopwatch()
        if pending := [job for job in plan.jobs() if job not in records]:
            (folder / RESULT).unlink(missing_ok=True)
        outcomes = run_jobs(partial(_measure, plan), pending, resources)
        with progress_bar("building", len(pending), 0, True) as bar, closing(outcomes):
            for job, outcome in outcomes:
                found = {"reason": outcome.reason} if isinstance(outcome, Failure) else outcome
                records[job] = found | {"wall_seconds": clock.lap()}
                write_json(_path(folder, job), records[job])
                bar.update()
        return write_report(folder, plan, records)
