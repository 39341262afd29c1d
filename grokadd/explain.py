"""`grokadd explain`: look inside a trained model."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError, check_integer
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.folder import REPORT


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


def main(flags: Flags) -> None:
    if flags.threads is not None:
        check_integer("threads", flags.threads, 1, 1024)

    from grokadd.runs.explaining import explain_model, followed_steps
    from grokadd.runs.run import load_run
    from grokadd.runs.user_code import import_code
    from smoothrate._runkit.threads import limit_threads, thread_budget

    task, model = import_code(flags.task, flags.model)
    run = load_run(flags.run, flags.step, task=task, model=model)
    if flags.points > 1 and "points" in given(flags) and not followed_steps(run, flags.points):
        raise InputError(
            f"{flags.run} kept no earlier step for --points to follow; drop it, or train with "
            "--keep-every"
        )
    name = "explain" if flags.step is None else f"explain-step-{flags.step}"
    out = flags.out or run.folder / name
    options = {name: getattr(flags, name) for name in ("cell", "problems", "points", "seed")}
    with limit_threads(flags.threads or thread_budget()):
        found = explain_model(run, out=out, progress=True, **options)
    print(f"{found}\n\nReport: {out / REPORT}")


if __name__ == "__main__":
    run_command("grokadd.explain", Flags, main)
