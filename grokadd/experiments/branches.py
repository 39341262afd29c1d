"""Train runs that differ only in their number of steps, and take their common steps once.

Batches follow from the seed and the step, so such runs agree until the shorter one's schedule first
depends on its length. Its checkpoint there starts the next run, which ends as it would have alone.
"""

from functools import partial
from itertools import zip_longest
from pathlib import Path

from grokadd.config.plan import RunPlan, checked_plan
from grokadd.experiments.single_run import run_in_folder
from grokadd.experiments.stacked_runs import Runs
from grokadd.storage.checkpoints import latest_checkpoint, save_checkpoint
from grokadd.storage.origin import ORIGIN
from grokadd.storage.records import Evaluation
from smoothrate._runkit.folder import CONFIG, claim
from smoothrate._runkit.storage import write_atomic, write_json


def shared_steps(plan: RunPlan) -> int:
    """The last evaluation before the cool-down, the late cell weights or a second phase."""
    if plan.settings.keep_every:  # each run must pass the steps that it keeps
        return 0
    recipe = plan.recipe
    steady = int((1 - max(recipe.decay_share, recipe.late_share)) * plan.steps)
    last = min(steady, plan.phase_change or plan.steps, plan.steps - 1)
    return last // plan.eval_every * plan.eval_every


def _branch(source: Path, step: int, folder: Path, plan: RunPlan, row: Evaluation) -> None:
    if row["step"] != step or (folder / CONFIG).exists():
        return
    checkpoint = latest_checkpoint(source)
    if checkpoint and checkpoint.progress.ending is None:
        with claim(folder):
            write_json(folder / CONFIG, plan.to_config())
            if (source / ORIGIN).exists():
                write_atomic(folder / ORIGIN, (source / ORIGIN).read_bytes())
            checkpoint.progress.produced_by = plan.stamp()
            save_checkpoint(folder, checkpoint)


def train_branches(runs: Runs, device: str, graphs: bool = True) -> None:
    """`runs` come shortest first, and agree in every setting but `steps`."""
    for (folder, plan), longer in zip_longest(runs.items(), list(runs.items())[1:]):
        run_in_folder(
            folder,
            partial(checked_plan, folder, plan),
            user=plan.user,
            device=device,
            graphs=graphs,
            on_eval=longer and partial(_branch, folder, shared_steps(plan), *longer),
        )
