"""`python -m grokadd.ask`: put problems to a trained model."""

import sys
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.command import run_command


@dataclass(frozen=True)
class Flags:
    """Print a trained model's answers, one a line; "?" where it gives no number."""

    run: Positional[Path]
    """A run folder."""
    problems: Positional[tuple[str, ...]] = ()
    """Problems such as "123+45". Those with an answer after "=" are scored."""
    file: Path | None = None
    """A text file with a problem on each line, or a table with a column of them."""


def main(flags: Flags) -> None:
    from grokadd.readers.problem_file import read_problems

    lines = read_problems(flags.file) if flags.file else {}
    asked = [("", text) for text in flags.problems]
    asked += [(f"{flags.file}, line {number}: ", text) for number, text in lines.items()]
    if not asked:
        raise InputError('no problem was given; add one, such as "123+45", or a --file with some')

    from grokadd.storage.run import load_run
    from grokadd.tasks.questions import parse_question

    run, expected = load_run(flags.run), []
    for place, text in asked:
        try:
            expected.append(parse_question(text, run._plan.settings.operation).expected)
        except InputError as error:
            raise InputError(f"{place}{error}") from None
    replies = run.answer([text for _, text in asked])
    print("\n".join("?" if reply is None else str(reply) for reply in replies))
    if marks := [a == b for a, b in zip(replies, expected, strict=True) if b is not None]:
        print(f"{sum(marks)} of {len(marks)} match the answers given", file=sys.stderr)


if __name__ == "__main__":
    run_command("grokadd.ask", Flags, main)
