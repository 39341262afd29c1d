"""Train the runs of a user's grid, and report them with the studies' statistics."""

from typing import Any

from grokadd.config.plan import checked_plan
from grokadd.experiments.stacked_runs import Runs
from grokadd.storage.files import read_result, restore_damaged
from grokadd.storage.new_models import check_start
from grokadd.studies.grid import Grid, reconciled
from grokadd.studies.run_jobs import RunJobs
from grokadd.studies.sweep_report import write_report
from smoothrate._runkit.folder import CONFIG, RESULT
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.resumable import Job, completed


class SweepFolder(RunJobs):
    def __init__(self, grid: Grid, resources: Resources, graphs: bool = True) -> None:
        super().__init__(grid.folder, resources, graphs)
        self.grid = grid
        for point in grid.points:
            if not all((grid.run_folder(point, seed) / CONFIG).exists() for seed in grid.seeds):
                check_start(grid.plan(point, grid.seed))

    def run_count(self) -> int:
        return len(self.grid.runs)

    def pending(self) -> Runs:
        return {f: plan for f, plan in self.grid.runs.items() if not (f / RESULT).exists()}

    def checked_config(self) -> dict[str, Any]:
        self.grid = reconciled(self.grid)
        for folder, plan in self.grid.runs.items():
            checked_plan(folder, plan)
            if (folder / RESULT).exists():
                read_result(folder, plan)
        return self.grid.to_config()

    def prepare_jobs(self) -> list[Job]:
        for folder, plan in self.grid.runs.items():
            if (folder / RESULT).exists():
                restore_damaged(folder, plan)
        return super().prepare_jobs()


def run_sweep(sweep: SweepFolder) -> str:
    """Returns the closing tables."""
    with completed([sweep], sweep.resources, "runs"):
        return write_report(sweep.grid)
