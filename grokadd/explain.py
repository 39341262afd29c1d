"""`grokadd explain`: look inside a trained model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_seed
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.folder import REPORT, Stopwatch

if TYPE_CHECKING:
    from grokadd.inspect.explanation import Explainer
    from grokadd.models.model import Model
    from grokadd.runs.run import Run

RECORD = "explanation.json"


@dataclass(frozen=True)
class Flags:
    """Report how a model answers: attention, ablations, the logit lens, probes and patching."""

    run: Positional[Path]
    """A run folder. If it kept steps, the report also says when each finding appears."""
    out: Path | None = None
    """A folder for the report; by default explain/ in the run folder."""
    cell: str | None = None
    """The cell whose problems are used; by default the largest that was trained on."""
    step: int | None = None
    """Explain the weights of this kept step; by default the latest."""
    problems: int = 500
    """The most test problems to score on. Probes are fitted on four times as many training
    problems."""
    points: int = 11
    """The most kept steps to follow the findings through; 0 for none."""
    seed: int = 0
    """Seed of the pairs that are patched, and of the shuffled control."""
    threads: int | None = None
    """CPU threads; by default all cores."""
    task: str | None = None
    """For a run with your own task: that task again, as MODULE:NAME."""
    model: str | None = None
    """For a run with your own model: its factory again, as MODULE:NAME."""


def _report_folder(flags: Flags) -> Path:
    if flags.out is None:
        name = "explain" if flags.step is None else f"explain-step-{flags.step}"
        return flags.run.expanduser() / name
    out = flags.out.expanduser()
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / RECORD).exists()):
        raise InputError(f"{out} holds other files; give a new or empty --out")
    return out


def _explainer(run: "Run", cell: str, flags: Flags) -> "Explainer":
    from grokadd.inspect.explanation import Explainer
    from grokadd.tasks.settings import SIGNS

    task, settings = run.task, run.settings
    train, test = task.problems("train", cell, settings.split_seed), run.plan.problems("test")[cell]
    sign = SIGNS[settings.operation] if run.plan.user.task is None else "op"
    return Explainer(task, train, test, flags.problems, sign, flags.seed)


def _followed_steps(run: "Run", points: int) -> list[int]:
    """Evenly spread over the kept steps, and ending at the model that is explained."""
    steps = [*(step for step in run.kept_steps if step < run.step), run.step]
    if min(points, len(steps)) < 2:
        return []
    return sorted({steps[round(i * (len(steps) - 1) / (points - 1))] for i in range(points)})


def main(flags: Flags) -> None:
    clock = Stopwatch()
    check_integer("problems", flags.problems, 20, 10_000)
    check_integer("points", flags.points, 0, 10_000)
    if flags.points == 1:
        raise InputError("points is 1, which follows nothing; give 2 or more, or 0 for none")
    check_seed("seed", flags.seed)
    if flags.threads is not None:
        check_integer("threads", flags.threads, 1, 1024)
    folder = _report_folder(flags)

    from grokadd.inspect.report import summary, write_report
    from grokadd.runs.run import load_run, read_run
    from grokadd.runs.user_code import import_code
    from smoothrate._runkit.presentation import progress_bar
    from smoothrate._runkit.threads import limit_threads, thread_budget

    task, model = import_code(flags.task, flags.model)
    run = load_run(flags.run, flags.step, task=task, model=model)
    if not all(weights.isfinite().all() for weights in run.model.parameters()):
        raise InputError(f"the run in {flags.run} diverged; explain another, or an earlier --step")
    run.check_answers()
    seed, cell, tested = run.settings.split_seed, flags.cell, run.plan.problems("test")
    if cell is None:  # cells that are sampled have equal sizes, and the longest comes last
        trained = [name for name in reversed(run.settings.cells) if name in tested]
        cell = max(trained, key=lambda name: run.task.training_size(name, seed))
    check_choice("cell", cell, tested)
    explainer, steps = _explainer(run, cell, flags), _followed_steps(run, flags.points)
    if flags.points and not steps and "points" in given(flags):
        raise InputError(
            f"{flags.run} kept no earlier step for --points to follow; drop it, or train with "
            "--keep-every"
        )

    bar = progress_bar("explaining", explainer.stages + len(steps), 0, shown=True)

    def kept_models() -> "Iterator[tuple[int, Model]]":
        for step in steps:
            yield step, read_run(run.folder, run.plan, step).network
            bar.update()

    with bar, limit_threads(flags.threads or thread_budget()):
        found = explainer.explain(run.network, bar.update)
        timeline = explainer.follow(kept_models(), found) if steps else None
    about = {"cell": cell, "step": run.step, "seed": flags.seed, "wall_seconds": clock.seconds}
    write_report(folder / RECORD, found, timeline, about)
    print(f"{summary(found, timeline)}\n\nReport: {folder / REPORT}")


if __name__ == "__main__":
    run_command("grokadd.explain", Flags, main)
