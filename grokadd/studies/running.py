"""Train whatever runs a study's folder still lacks, record them, and then report."""

import logging
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from grokadd.config.plan import checked_plan
from grokadd.experiments.stacked_runs import Runs
from grokadd.storage.files import PATCHING, read_result, restore_damaged
from grokadd.storage.run import read_run
from grokadd.studies.catalogue import STUDIES
from grokadd.studies.claims import UNDECIDED, complete_seeds, judge
from grokadd.studies.design import Design, RunKey, arms_of, reconciled
from grokadd.studies.records import outcome_of, read_record, write_record
from grokadd.studies.report import Outcomes, seeds_at, write_report
from grokadd.studies.run_jobs import RunJobs
from grokadd.studies.statistics import STAGES
from smoothrate._runkit.checks import InputError, check_choice, check_integer
from smoothrate._runkit.folder import RESULT
from smoothrate._runkit.jobs import Resources
from smoothrate._runkit.resumable import Job, completed
from smoothrate._runkit.storage import write_json

_log = logging.getLogger(__name__)
_FIGURE_SECONDS = 1.5  # for each figure of the study's report


def next_stage(design: Design, outcomes: Outcomes, most_repeats: int) -> list[RunKey]:
    """The runs of the next look at each claim that is open at the largest budget."""
    seeds, keys = seeds_at(design, outcomes, design.budgets[-1]), []
    for name in design.asked:
        for claim in STUDIES[name].claims:
            done = len(complete_seeds(claim, seeds))
            later = [count for count in STAGES if done < count <= most_repeats]
            if later and judge(claim, seeds)["verdict"] == UNDECIDED:
                keys += design.keys(claim.arms, design.staged_seeds[: later[0]])
    return sorted(dict.fromkeys(keys), key=lambda key: key.seed)


class StudyFolder(RunJobs):
    """`most_repeats` lets open claims gain seeds. The `only_` arguments pick a piece."""

    def __init__(
        self,
        design: Design,
        resources: Resources,
        graphs: bool = True,
        most_repeats: int | None = None,
        only_seeds: Collection[int] | None = None,
        only_arms: Collection[str] | None = None,
        only_budgets: Collection[int] | None = None,
    ) -> None:
        super().__init__(design.folder, resources, graphs)
        if most_repeats is not None:
            check_choice("most_repeats", str(most_repeats), [str(count) for count in STAGES])
        seeds = design.staged_seeds if most_repeats else design.seeds
        for seed in only_seeds or ():
            check_integer("a seed of only_seeds", seed, seeds[0], seeds[-1])
        for arm in only_arms or ():
            check_choice("an arm of only_arms", arm, arms_of(design.asked))
        if only_budgets and not design.settings.budgets:
            raise InputError("only_budgets picks among budgets, and this study has none")
        for budget in only_budgets or ():
            check_choice("a budget of only_budgets", str(budget), list(map(str, design.budgets)))
        self.design, self.most_repeats = design, most_repeats or 0
        self.only_seeds, self.only_arms, self.only_budgets = only_seeds, only_arms, only_budgets
        self.outcomes: Outcomes = {}
        self._keys: dict[Path, RunKey] = {}  # of every run that the folder may hold

    def _is_patched(self, key: RunKey) -> bool:
        studies = (STUDIES[name] for name in self.design.held)
        return any(study.patched and key.arm in study.arms for study in studies)

    def _is_recorded(self, key: RunKey) -> bool:
        if (outcome := self.outcomes.get(key)) is None:
            return False
        return outcome.diverged or bool(outcome.patching) or not self._is_patched(key)

    def _wanted(self) -> list[RunKey]:
        design = self.design
        keys = design.keys(arms_of(design.asked), design.seeds)
        keys += next_stage(design, self.outcomes, self.most_repeats)
        return [
            key
            for key in dict.fromkeys(keys)
            if key.seed in (self.only_seeds or [key.seed])
            and key.arm in (self.only_arms or [key.arm])
            and key.budget in (self.only_budgets or design.budgets)
        ]

    def run_count(self) -> int:
        return len(self._wanted())

    def pending(self) -> Runs:
        folders = {
            self.design.run_folder(*k): k for k in self._wanted() if not self._is_recorded(k)
        }
        return {f: self.design.plan(key) for f, key in folders.items() if not (f / RESULT).exists()}

    def checked_config(self) -> dict[str, Any]:
        design = self.design = reconciled(
            self.folder, asdict(self.design.settings), self.design.asked
        )
        keys = design.keys(arms_of(design.held), design.staged_seeds)
        self._keys, self.outcomes = {design.run_folder(*key): key for key in keys}, {}
        # The report covers every study held, so each of their runs must be what it claims to be.
        for folder, key in self._keys.items():
            if folder.exists() or design.record(key).exists():
                checked_plan(folder, plan := design.plan(key))
                if (folder / RESULT).exists():
                    read_result(folder, plan)
                if outcome := read_record(design.record(key), plan):
                    self.outcomes[key] = outcome
        return design.to_config()

    def prepare_jobs(self) -> list[Job]:
        for folder, key in self._keys.items():
            if (folder / RESULT).exists():
                restore_damaged(folder, self.design.plan(key))
                if not self._is_recorded(key):
                    self.note_ending(folder)
        return super().prepare_jobs()

    def note_ending(self, folder: Path) -> None:
        key = self._keys[folder]
        drawn = key == RunKey("free", self.design.seeds[0], self.design.budgets[-1])
        run = read_run(folder, self.design.plan(key))
        outcome = outcome_of(run, self._is_patched(key), drawn)
        if outcome.patching:
            write_json(folder / PATCHING, outcome.patching)
        write_record(self.design.record(key), outcome)
        self.outcomes[key] = outcome


def describe_study(study: StudyFolder, start_up: float) -> str:
    figures = 1 + sum(len(STUDIES[name].figures) for name in study.design.held)
    return study.describe(study.design.lr_notes(), start_up, _FIGURE_SECONDS * figures)


def run_study(study: StudyFolder) -> str:
    """Returns the closing tables."""
    for note in study.design.lr_notes():
        _log.warning("note: %s", note)
    study.checked_config()
    tried: set[Path] = set()
    while True:
        tried |= study.pending().keys()
        with completed([study], study.resources, "runs"):
            if tried >= study.pending().keys():  # what is left has failed, or nothing is
                return write_report(study.design, study.outcomes)
