"""`python -m grokadd.explain`: look inside a trained model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError, check_choice, check_integer, check_seed
from smoothrate._runkit.command import run_command
from smoothrate._runkit.folder import REPORT, Stopwatch

if TYPE_CHECKING:
    from grokadd.analysis.explanation import Explainer
    from grokadd.models.transformer import Transformer
    from grokadd.storage.run import Run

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
    """Test problems to score on. Probes are fitted on four times as many training problems."""
    points: int = 11
    """The most kept steps to follow the findings through; 0 for none."""
    seed: int = 0
    """Seed of the pairs that are patched, and of the shuffled control."""
    threads: int | None = None
    """CPU threads; by default all cores."""


def _report_folder(flags: Flags) -> Path:
    if flags.out is None:
        name = "explain" if flags.step is None else f"explain-step-{flags.step}"
        return flags.run.expanduser() / name
    out = flags.out.expanduser()
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / RECORD).exists()):
        raise InputError(f"{out} holds other files; give a new or empty --out")
    return out


def _transformer(run: "Run") -> "Transformer":
    from grokadd.models.transformer import Transformer

    if not isinstance(run.model, Transformer):
        raise InputError(f"{run.folder} has its own model; put torch hooks on run.model")
    return run.model


def _explainer(run: "Run", cell: str, flags: Flags) -> "Explainer":
    from grokadd.analysis.explanation import Explainer
    from grokadd.tasks.names import SIGNS

    task, settings = run.task, run.settings
    train, test = (task.problems(split, cell, settings.split_seed) for split in ("train", "test"))
    sign = SIGNS.get(settings.operation, "op")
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
    check_seed("seed", flags.seed)
    if flags.threads is not None:
        check_integer("threads", flags.threads, 1, 1024)
    folder = _report_folder(flags)

    from grokadd.reports.explanation import summary, write_report
    from grokadd.storage.run import load_run
    from smoothrate._runkit.presentation import progress_bar
    from smoothrate._runkit.threads import limit_threads, thread_budget

    run = load_run(flags.run, flags.step)
    if not all(weights.isfinite().all() for weights in run.model.parameters()):
        raise InputError(f"the run in {flags.run} diverged; explain another, or an earlier --step")
    seed, cell = run.settings.split_seed, flags.cell
    if cell is None:
        longest_first = reversed(run.settings.cells)  # cells that are sampled have equal sizes
        cell = max(longest_first, key=lambda name: run.task.training_size(name, seed))
    check_choice("cell", cell, run.task.groups)
    explainer, steps = _explainer(run, cell, flags), _followed_steps(run, flags.points)

    bar = progress_bar("explaining", explainer.stages + len(steps), 0, shown=True)

    def kept_models() -> "Iterator[tuple[int, Transformer]]":
        for step in steps:
            yield step, _transformer(load_run(flags.run, step))
            bar.update()

    with bar, limit_threads(flags.threads or thread_budget()):
        found = explainer.explain(_transformer(run), bar.update)
        timeline = explainer.follow(kept_models(), found) if steps else None
    about = {"cell": cell, "step": run.step, "seed": flags.seed, "wall_seconds": clock.seconds}
    write_report(folder / RECORD, found, timeline, about)
    print(f"{summary(found, timeline)}\n\nReport: {folder / REPORT}")


if __name__ == "__main__":
    run_command("grokadd.explain", Flags, main)
