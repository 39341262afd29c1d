"""A file of problems in a notation that only a user's own task can read: one a line."""

from collections.abc import Callable
from pathlib import Path

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.storage import decode_file


def read_lines(path: Path, encoding: str | None, parse: Callable[[str], object]) -> list[str]:
    problems = []
    for number, line in enumerate(decode_file(path, encoding)[0].splitlines(), 1):
        if problem := line.strip():
            try:
                parse(problem)
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            problems.append(problem)
    if not problems:
        raise InputError(f"{path} is empty; write a problem on each line")
    return problems
