"""One set of settings with several seeds, each in a folder of its own."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from grokadd.comparisons.run_set import RunSet
from grokadd.runs.folder import read_result
from grokadd.runs.plan import Runs
from grokadd.runs.start import check_seeds
from grokadd.runs.training import Options, train_runs
from smoothrate._runkit.device import resolve_device
from smoothrate._runkit.folder import RESULT
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.presentation import table
from smoothrate._runkit.resumable import do_jobs
from smoothrate._runkit.threads import core_count, thread_budget

_log = logging.getLogger(__name__)


def shared_resources(count: int, device: str, threads: int | None) -> Resources:
    """A worker for each GPU, or `threads` shared among `count` runs."""
    if resolve_device(device) == "cuda":
        return Resources(device="cuda", in_process=Resources(device="cuda").local_workers == 1)
    threads = min(threads or thread_budget(), core_count())
    workers = min(count, threads)
    return Resources(
        device="cpu", workers=workers, threads=threads // workers, in_process=workers == 1
    )


class Seeds(RunSet):
    """Their common folder is not locked, so other commands may train other seeds in it."""

    def __init__(self, folder: Path, runs: Runs, device: str, options: Options) -> None:
        resources = shared_resources(len(runs), device, options.threads)
        options = replace(options, threads=None, progress=resources.in_process)
        super().__init__(folder, runs, resources, options)

    def _with_siblings(self) -> Runs:
        """The runs, and the other seeds that their folder holds. All are taken to share a plan."""
        beside = sorted(path.parent for path in self.folder.glob(f"seed-*/{RESULT}"))
        runs = self.runs | dict.fromkeys(beside, next(iter(self.runs.values())))
        return {folder: plan for folder, plan in runs.items() if folder not in self.failures}

    def checked_config(self) -> dict[str, Any]:
        config = super().checked_config()
        check_seeds(self._with_siblings())
        return config

    def train(self) -> str:
        """Train whatever each folder lacks. Returns a table with a row for each finished run."""
        self.checked_config()
        for folder in self.runs.keys() - self.pending().keys():  # their reports are made again
            train_runs({folder: self.runs[folder]}, self.device, self.options)
        for note in [] if self.options.progress else self.notes():
            _log.warning("note: %s", note)
        do_jobs(self.prepare_jobs(), self.resources, "seeds", shown=not self.options.progress)
        if ended := self._with_siblings():
            check_seeds(ended)  # a source may have changed meanwhile
        rows = []
        for folder, plan in self.runs.items():
            if folder not in self.failures:
                result = read_result(folder, plan)
                accuracy = f"{result['test']['accuracy']:.3%}" if result["test"] else ""
                ending = result["status"], result["steps"]
                rows.append([plan.training.seed, *ending, accuracy, folder])
        return table(("seed", "status", "steps", "test accuracy", "folder"), rows)
