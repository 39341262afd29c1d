"""Train whatever runs a study's folder still lacks, record them, and then report."""

import logging
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from grokadd.comparisons.outcomes import outcome_of, read_record, stored_records, write_record
from grokadd.comparisons.run_set import RunSet
from grokadd.comparisons.statistics import STAGES
from grokadd.comparisons.verdicts import UNDECIDED, complete_seeds, judge
from grokadd.paper.catalogue import STUDIES
from grokadd.paper.design import Design, RunKey, arms_of, reconciled
from grokadd.paper.report import Outcomes, seeds_at, write_report
from grokadd.runs.folder import PATCHING, restore_damaged
from grokadd.runs.plan import Runs
from grokadd.runs.run import read_run
from grokadd.runs.training import Options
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


class StudyFolder(RunSet):
    """`most_repeats` lets open claims gain seeds. The `only_` arguments pick a piece."""

    def __init__(
        self,
        design: Design,
        resources: Resources,
        options: Options,
        most_repeats: int | None = None,
        only_seeds: Collection[int] | None = None,
        only_arms: Collection[str] | None = None,
        only_budgets: Collection[int] | None = None,
    ) -> None:
        super().__init__(design.folder, {}, resources, options)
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

    def pending(self) -> Runs:
        return {
            f: plan for f, plan in super().pending().items() if not self._is_recorded(self._keys[f])
        }

    def checked_config(self) -> dict[str, Any]:
        design = reconciled(self.folder, asdict(self.design.settings), self.design.asked)
        keys, records = (
            design.keys(arms_of(design.held), design.staged_seeds),
            stored_records(self.folder),
        )
        self.design, self.outcomes = design, {}
        self._keys = {design.run_folder(*key): key for key in keys}
        # The report covers every study held, so each of their runs must be what it claims to be.
        self.runs = {f: design.plan(key) for f, key in self._keys.items() if f.exists()}
        if self.runs:
            super().checked_config()
        for key in keys:
            if key.name in records:
                self.outcomes[key] = read_record(key.name, records[key.name], design.plan(key))
        self.choose_runs()
        return design.to_config()

    def choose_runs(self) -> None:
        """Open claims may want more of them, as records come in."""
        self.runs = {self.design.run_folder(*key): self.design.plan(key) for key in self._wanted()}

    def prepare_jobs(self) -> list[Job]:
        for folder, key in self._keys.items():
            if (folder / RESULT).exists() and not self._is_recorded(key):
                restore_damaged(folder, self.design.plan(key))
                self.note_ending(folder)
        self.choose_runs()
        return super().prepare_jobs()

    def notes(self) -> list[str]:
        return super().notes() if self.design.settings.lr is None else []

    def dry_run(self, start_up: float) -> str:
        figures = 1 + sum(len(STUDIES[name].figures) for name in self.design.held)
        return self.describe(start_up, _FIGURE_SECONDS * figures)

    def train(self) -> str:
        """Returns the closing tables."""
        self.checked_config()
        for note in self.notes():
            _log.warning("note: %s", note)
        tried: set[Path] = set()
        while True:
            tried |= self.pending().keys()
            with completed([self], self.resources, "runs"):
                self.choose_runs()
                if tried >= self.pending().keys():  # what is left has failed, or nothing is
                    return write_report(self.design, self.outcomes)

    def note_ending(self, folder: Path) -> None:
        key = self._keys[folder]
        drawn = key == RunKey("free", self.design.seeds[0], self.design.budgets[-1])
        run = read_run(folder, self.design.plan(key))
        outcome = outcome_of(run, self._is_patched(key), drawn)
        if outcome.patching:
            write_json(folder / PATCHING, outcome.patching)
        write_record(self.folder, key.name, outcome)
        self.outcomes[key] = outcome
