"""`grokadd ask`: put problems to a trained model."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.command import run_command

if TYPE_CHECKING:
    from grokadd.runs.plan import RunPlan
    from grokadd.tasks.task import Problems


@dataclass(frozen=True)
class Flags:
    """Print a trained model's answers, one a line; "?" where it gives no number."""

    run: Positional[Path]
    """A run folder."""
    problems: Positional[tuple[str, ...]] = ()
    """Problems such as "123+45". Those with an answer after "=" are scored."""
    file: Path | None = None
    """A text file with a problem on each line, or a CSV or JSON table of problems or operands."""
    encoding: str | None = None
    """The file's encoding, such as cp932; by default it is detected."""
    task: str | None = None
    """For a run with your own task: that task again, as MODULE:NAME."""
    model: str | None = None
    """For a run with your own model: its factory again, as MODULE:NAME."""


def _training_note(plan: "RunPlan", problems: "Problems") -> str | None:
    """How many of the problems this run or an ancestor trained on, as far as that is known."""
    from grokadd.tasks.lineage import held_by

    listed = [each for each in plan.lineage if not each.is_drawn]
    surely, possibly = (int(held_by(sets, problems).sum()) for sets in (listed, plan.lineage))
    where = f"of the {len(problems)} were in training"
    if plan.ancestors:
        where += ", in this run or in one that it descends from"
    if not plan.knows_its_training:
        return f"at least {surely} {where}" if surely else None
    if possibly == surely:
        return f"{surely} {where}"
    # A task that draws its problems keeps no list of those that came up.
    return f"{surely} to {possibly} {where}" if surely else f"up to {possibly} {where}"


def main(flags: Flags) -> None:
    if not flags.problems and flags.file is None:
        raise InputError('no problem was given; add one, such as "123+45", or a --file with some')
    if flags.encoding is not None and flags.file is None:
        raise InputError("--encoding belongs to a --file; drop it")

    from grokadd.runs.run import load_run
    from grokadd.runs.user_code import import_code
    from grokadd.tasks.problem_file import read_lines, read_problems
    from grokadd.tasks.questions import parse_text
    from grokadd.tasks.settings import SIGNS
    from grokadd.tasks.task import exact_integers

    task, model = import_code(flags.task, flags.model)
    run, asked = load_run(flags.run, task=task, model=model), list(flags.problems)
    if flags.file is not None and task is not None:
        asked += read_lines(flags.file, flags.encoding, partial(parse_text, task))
    elif flags.file is not None:
        sign = SIGNS[run.settings.operation]
        asked += read_problems(flags.file, flags.encoding, sign, run.task.parse).values()
    replies = run.answer(asked)
    print("\n".join("?" if reply is None else str(reply) for reply in replies))
    scored, matches = [], 0
    for (operands, expected), reply in zip(map(run.task.parse, asked), replies, strict=True):
        if expected is not None:
            scored.append(operands)
            matches += expected == reply
    if scored:
        print(f"{matches} of {len(scored)} match the answers given", file=sys.stderr)
        if note := _training_note(run.plan, exact_integers(scored)):
            print(note, file=sys.stderr)


if __name__ == "__main__":
    run_command("grokadd.ask", Flags, main)
