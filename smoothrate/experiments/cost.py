"""What a sweep will cost, for `--dry-run`. Times come from a few trial fits."""

from smoothrate._runkit.dry_run import Forecast, Prober
from smoothrate.experiments.records import Key
from smoothrate.experiments.sweep import Sweep
from smoothrate.functions.space_problem import SpaceProblem

LIBRARY_BYTES = 500 * 2**20  # in each worker


def _memory(sweep: Sweep) -> float:
    settings, problem = sweep.plan.settings, sweep.plan.problem
    n, terms = settings.sizes[-1], problem.terms if isinstance(problem, SpaceProblem) else 0
    inputs = n * (settings.outputs + 2 * problem.radius) * problem.channels
    return LIBRARY_BYTES + 20 * inputs + 100 * n * settings.outputs + 200 * terms


def forecast(sweep: Sweep, prober: Prober, title: str = "") -> Forecast:
    plan, pending = sweep.plan, sweep.expected_jobs()
    sampler = sweep.sampler(plan.settings.sizes[-1], 0)
    settings, seconds, notes = plan.settings, {}, plan.cautions()
    for name in dict.fromkeys(key.estimator for key in pending):
        sizes = sorted({key.n for key in pending if key.estimator == name})
        works = {n: sweep.fit(Key(name, n, 0), sampler) for n in sizes}
        seconds[name], trouble = prober.seconds(works, warm_up=name)
        if trouble:
            notes.append(f"the estimate is too low, since a trial fit of {name} failed: {trouble}")
    jobs = (
        f"{len(pending):,} of {sweep.job_count():,} fits to do ({len(sweep.sources)} "
        f"estimators × {len(settings.sizes)} sizes × up to {settings.repeats} repeats)"
    )
    if isinstance(plan.problem, SpaceProblem):
        jobs += f", on targets of {plan.problem.terms:,} terms"
    return Forecast(
        title=title,
        config=sweep.checked_config(),
        jobs=jobs,
        seconds=[seconds[key.estimator][key.n] for key in pending],
        memory=_memory(sweep),
        notes=notes,
    )
