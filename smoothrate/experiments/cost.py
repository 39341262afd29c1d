"""What a sweep will cost, for `--dry-run`."""

import json

from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.presentation import duration
from smoothrate.experiments.plan import Plan
from smoothrate.experiments.sweep import Sweep

_LIBRARIES = 500 * 2**20  # bytes in each worker
_START_SECONDS = 10


def _fit_seconds(estimator: str, n: int, plan: Plan) -> float:
    """From operation counts, at the speed of one 2.6 GHz core. A user's is taken to be an MLP."""
    settings, rule, coordinates = plan.settings, plan.rule, plan.space.a.size
    m = n * settings.outputs
    information = m / settings.noise**2
    sampling = 0.005 + m * (1e-10 * plan.terms + 1e-8 * coordinates)
    if estimator == "ridge":
        return sampling + 2e-9 * m * min(plan.terms, 12 * information ** (1 - plan.space.exponent))
    if estimator == "knn":
        return sampling + 5000 * m * (3e-9 + 2e-11 * coordinates)
    if estimator == "transformer":
        step = (
            3e-8 * rule.batch_size(m)
            + 8e-9 * rule.mode_count(information, plan.space.a_dagger) ** 2
        )
        if settings.piecewise:
            sampling += rule.score_step_count(information) * (1e-3 + 2e-5 * coordinates)
        return sampling + 0.02 + rule.step_count(information) * step * min(coordinates, 6) / 1.5
    by_token = {"cnn": 6e-10, "maxpool": 2e-10}.get(estimator, 0) * 2 * plan.space.radius
    step = 8e-4 + 1e-6 * coordinates + by_token * rule.loop_batch * rule.loop_width**2
    return sampling + rule.loop_step_count(information) * step


def describe(sweeps: dict[str, Sweep], resources: Resources) -> str:
    lines, seconds, memory = [], 0.0, 0
    for name, sweep in sweeps.items():
        plan, pending, settings = sweep.plan, sweep.pending(), sweep.plan.settings
        total = len(settings.sizes) * settings.repeats * len(settings.estimators)
        lines += [f"sweep {name}"] * bool(name) + [json.dumps(plan.to_config())]
        lines.append(
            f"jobs: {len(pending):,} of {total:,} fits to do ({len(settings.estimators)} "
            f"estimators × {len(settings.sizes)} sizes × {settings.repeats} repeats), "
            f"on targets of {plan.terms:,} terms"
        )
        lines += [f"note: {caution}" for caution in plan.cautions()]
        seconds += sum(_fit_seconds(estimator, n, plan) for estimator, n, _ in pending)
        values = (
            settings.sizes[-1] * (settings.outputs + 2 * plan.space.radius) * plan.space.channels
        )
        memory = max(
            memory, 20 * values + 100 * settings.sizes[-1] * settings.outputs + 200 * plan.terms
        )
    workers = 1 if resources.scheduler else resources.local_workers
    lines.append(
        f"estimate: about {duration(_START_SECONDS + seconds / workers)} on {workers} CPU "
        f"worker(s), with {(_LIBRARIES + memory) / 2**30:.1f} GiB of memory each"
    )
    return "\n".join(lines)
