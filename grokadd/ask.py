"""`python -m grokadd.ask`: put problems to a trained model."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.command import run_command

if TYPE_CHECKING:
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


def _count_seen(pairs: list[tuple[int, int]], trained: "Problems") -> int:
    import numpy as np

    nearby = trained[np.isin(trained[:, 0], [a for a, _ in pairs])]
    known = set(map(tuple, nearby.tolist()))
    return sum(pair in known for pair in pairs)


def main(flags: Flags) -> None:
    if not flags.problems and flags.file is None:
        raise InputError('no problem was given; add one, such as "123+45", or a --file with some')

    from grokadd.readers.problem_file import read_problems
    from grokadd.storage.run import load_run
    from grokadd.tasks.names import SIGNS
    from grokadd.tasks.questions import parse_question

    run = load_run(flags.run)
    operation = run.settings.operation
    parse = partial(parse_question, operation=operation)
    asked, questions = list(flags.problems), [*map(parse, flags.problems)]
    if flags.file is not None:
        asked += read_problems(flags.file, flags.encoding, SIGNS[operation], parse).values()
        questions += map(parse, asked[len(questions) :])
    replies = run.answer(asked)
    print("\n".join("?" if reply is None else str(reply) for reply in replies))
    scored = [
        (q, reply) for q, reply in zip(questions, replies, strict=True) if q.expected is not None
    ]
    if scored:
        matches = sum(question.expected == reply for question, reply in scored)
        seen = _count_seen([(q.a, q.b) for q, _ in scored], run.problems("train"))
        print(
            f"{matches} of {len(scored)} match the answers given; "
            f"{seen} of the {len(scored)} were in training",
            file=sys.stderr,
        )


if __name__ == "__main__":
    run_command("grokadd.ask", Flags, main)
