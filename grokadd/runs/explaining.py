"""Put the tools of `inspect` to a run, or to a model that was trained elsewhere."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from torch import nn

from grokadd.inspect.explanation import Explainer, Explanation, Timeline
from grokadd.inspect.report import summary, write_report
from grokadd.models.model import Model
from grokadd.models.user_model import as_model, check_answers, reading
from grokadd.runs.run import Run, read_run
from grokadd.tasks.contract import check_attributes
from grokadd.tasks.settings import SIGNS
from grokadd.tasks.splits import split_problems, trial_sequences
from grokadd.tasks.task import Task
from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_seed
from smoothrate._runkit.folder import Stopwatch, as_path
from smoothrate._runkit.presentation import progress_bar

RECORD = "explanation.json"


@dataclass(frozen=True, repr=False)
class Explained:
    """What `explain_model` found. It prints as the report's summary.

    Attributes:
        findings: The contents of `explanation.json`: attention, ablation, lens, probes, patching.
        timeline: When each finding appears, if the run kept earlier steps; else None.
    """

    findings: Explanation
    timeline: Timeline | None

    def __repr__(self) -> str:
        return summary(self.findings, self.timeline)


def followed_steps(run: Run, points: int) -> list[int]:
    """Evenly spread over the kept steps, and ending at the model that is explained."""
    steps = [*(step for step in run.kept_steps if step < run.step), run.step]
    if min(points, len(steps)) < 2:
        return []
    return sorted({steps[round(i * (len(steps) - 1) / (points - 1))] for i in range(points)})


def _report_folder(out: object) -> Path:
    folder = as_path("out", out)
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / RECORD).exists()):
        raise InputError(f"{folder} holds other files; give a new or empty --out")
    return folder


def explain_model(
    model: Run | nn.Module,
    *,
    task: Task | None = None,
    cell: str | None = None,
    problems: int = 500,
    points: int = 11,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    progress: bool = False,
) -> Explained:
    """Find how a model answers, as `grokadd explain` does.

    Probes and patching take any model, through the outputs of its named layers. Attention,
    ablations and the logit lens need a `Transformer`.

    Arguments:
        model: A `Run`, or a torch module from tokens to logits that was trained elsewhere.
        task: For a module, the task that spells its problems. Its split of seed 0 is used.
        cell: The group whose problems are used; by default the largest that was trained on.
        problems: The most test problems to score on. Probes are fitted on four times as many.
        points: The most kept steps of a run to follow the findings through; 0 for none.
        seed: Of the pairs that are patched, and of the shuffled control.
        out: A folder for the report and its figures; by default nothing is written.
        progress: Whether to show a progress bar.
    """
    clock, folder = Stopwatch(), None if out is None else _report_folder(out)
    check_integer("problems", problems, 20, 10_000)
    check_integer("points", points, 0, 10_000)
    if points == 1:
        raise InputError("points is 1, which follows nothing; give 2 or more, or 0 for none")
    check_seed("seed", seed)
    run = model if isinstance(model, Run) else None
    if run is not None and task is None:
        task, network, data = run.task, run.network, run.plan.data
        if not all(weights.isfinite().all() for weights in network.parameters()):
            raise InputError(
                f"the run in {run.folder} diverged; explain another, or an earlier step"
            )
        run.check_answers()
        split_seed, trained, tested = data.split_seed, data.cells, run.plan.problems("test")
    elif isinstance(model, nn.Module) and task is not None:
        check_attributes(task)
        sample = trial_sequences(task)
        with reading(sample.tokens.shape[1] - 1, task.vocabulary - 1):
            check_answers(network := as_model(deepcopy(model), task, sample), task, sample)
        split_seed, trained, tested = 0, task.groups, split_problems(task, "test", 0, task.groups)
    else:
        raise InputError("give a Run alone, or a torch module with its task")
    if cell is None:  # cells that are sampled have equal sizes, and the longest comes last
        sizes = {name: task.training_size(name, split_seed) for name in trained if name in tested}
        cell = max(reversed(sizes), key=sizes.__getitem__)
    check_choice("cell", cell, tested)
    sign = SIGNS.get(getattr(task, "operation", ""), "op")
    train = task.problems("train", cell, split_seed)
    explainer = Explainer(task, train, tested[cell], problems, sign, seed)
    steps = followed_steps(run, points) if run else []

    def kept_models(run: Run) -> Iterator[tuple[int, Model]]:
        for step in steps:
            yield step, read_run(run.folder, run.plan, step).network
            bar.update()

    with progress_bar("explaining", explainer.stages + len(steps), 0, progress) as bar:
        found = explainer.explain(network, bar.update)
        timeline = explainer.follow(kept_models(run), found) if run and steps else None
    if folder is not None:
        about = {"cell": cell, "step": run and run.step, "seed": seed}
        write_report(folder / RECORD, found, timeline, about | {"wall_seconds": clock.seconds})
    return Explained(found, timeline)
