"""Train whatever runs a study's folder still lacks, and then report."""

import json
import logging
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from grokadd.config.settings import KIND, Plan, plan_from_config, refuse_other_plan
from grokadd.experiments.cost import estimate_cost
from grokadd.experiments.single_run import run_in_folder
from grokadd.studies.design import Design
from grokadd.studies.report import write_report
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.folder import CONFIG, RESULT, claim, stored_config
from smoothrate._runkit.jobs import Failure, Resources, run_jobs
from smoothrate._runkit.presentation import duration, progress_bar
from smoothrate._runkit.storage import write_atomic, write_json

_log = logging.getLogger(__name__)

Job = tuple[Path, Plan]


def _pending(design: Design) -> list[Job]:
    jobs = []
    for key, plan in design.plans().items():
        if (stored := stored_config(folder := design.run_folder(*key), KIND)) is not None:
            refuse_other_plan(folder, plan_from_config(stored), plan)
        if not (folder / RESULT).exists():
            jobs.append((folder, plan))
    return jobs


def _train(shared_disk: bool, job: Job, device: str) -> dict[str, bytes]:
    """A cluster's worker may not see the folder, so it sends the finished files back."""
    with TemporaryDirectory() as scratch:
        folder = job[0] if shared_disk else Path(scratch, "run")
        write_json(config := Path(scratch, CONFIG), job[1].to_config())
        run_in_folder(folder, {}, config, device, None, None, False)
        files = [] if shared_disk else folder.glob("[!.]*.*")
        return {file.name: file.read_bytes() for file in files}


def _cost(plan: Plan) -> float:
    return plan.steps * plan.settings.layers * plan.settings.width**1.3 * plan.recipe.batch


def describe(design: Design, resources: Resources) -> str:
    """The time is scaled from a few steps of the cheapest run."""
    jobs, seconds, memory = _pending(design), 0.0, 0.0
    workers = 1 if resources.scheduler else resources.local_workers
    if jobs:
        plans = sorted((plan for _, plan in jobs), key=_cost)
        device = "cpu" if resources.scheduler else resolve_device(resources.device)
        seconds, memory = estimate_cost(plans[0], device, resources.threads or 1)
        seconds *= sum(map(_cost, plans)) / _cost(plans[0]) / workers
    return (
        f"{json.dumps(design.to_config())}\n"
        f"jobs: {len(jobs)} of {len(design.plans())} runs to do: "
        f"{' '.join(folder.name for folder, _ in jobs)}\n"
        f"estimate: about {duration(seconds)} on {workers} worker(s), "
        f"with {memory / 2**30:.1f} GiB of memory each or a little more"
    )


def run_study(design: Design, resources: Resources) -> str:
    """Returns the closing tables."""
    _pending(design)  # refuse before anything is written
    resources.check_scheduler()
    with claim(design.folder):
        write_json(design.folder / CONFIG, design.to_config())
        if jobs := _pending(design):
            (design.folder / RESULT).unlink(missing_ok=True)
        outcomes = run_jobs(partial(_train, resources.scheduler is None), jobs, resources)
        total = sum(_cost(plan) for _, plan in jobs)
        with progress_bar("training", total, 0, True) as bar, closing(outcomes):
            for done, ((folder, plan), files) in enumerate(outcomes, 1):
                if isinstance(files, Failure):
                    _log.warning("%s failed, and a rerun will try again: %s", folder, files.reason)
                else:
                    folder.mkdir(parents=True, exist_ok=True)
                    for name in sorted(files, key=lambda name: (name == RESULT, name != CONFIG)):
                        write_atomic(folder / name, files[name])
                bar.set_postfix_str(f"{done}/{len(jobs)} runs", refresh=False)
                bar.update(min(_cost(plan), total - bar.n))
        return write_report(design)
