"""The front of every command: parsing, signals, messages and exit codes."""

import contextlib
import io
import logging
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import fields
from types import FrameType
from typing import Any, NoReturn, TypeVar

from smoothrate._runkit.checks import InputError

Flags = TypeVar("Flags")

_RESUME = "run the same command to resume"


class Stopped(KeyboardInterrupt):
    """A signal asked the process to stop."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    raise Stopped(number)


def _parse(kind: type[Flags], program: str) -> Flags:
    import tyro

    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            style = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
            return tyro.cli(kind, prog=program, config=style)
    except SystemExit as stop:
        if not stop.code:
            raise
    # tyro draws a box of many lines; its first paragraph names the fault.
    text = re.sub(r"\x1b\[[0-9;]*m", "", complaint.getvalue())
    paragraph = re.split(r"│ *─{3,}", text)[0].splitlines()
    words = " ".join(line.strip("│ ") for line in paragraph if line.startswith("│")) or text
    raise InputError(f"{' '.join(words.split()).rstrip('.')}; see --help")


def given(flags: Any, among: Any = None) -> dict[str, Any]:
    """The flags that were typed, which alone may override a preset or a config file.

    `among`, a dataclass that `flags` extends, keeps only its own fields.
    """
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in sys.argv if word[:2] == "--"}
    return {
        field.name: getattr(flags, field.name)
        for field in fields(among or flags)
        if field.name in typed
    }


def run_command(program: str, kind: type[Flags], action: Callable[[Flags], None]) -> None:
    """Parse flags into the dataclass `kind`, and act. Bad input exits 2, and signal k 128 + k."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a† must not crash a legacy console
    logging.basicConfig(format="%(message)s")
    for package in ("smoothrate", "grokadd"):
        logging.getLogger(package).setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, _stop)
    try:
        action(_parse(kind, f"python -m {program}"))
    except InputError as error:
        _exit(2, f"error: {error}")
    except KeyboardInterrupt as stop:
        _exit(128 + getattr(stop, "number", signal.SIGINT), f"interrupted; {_RESUME}")
    except OSError as error:
        _exit(1, f"error: {error}; fix that, then {_RESUME}")
    except MemoryError:
        _exit(1, "error: out of memory; ask for less, or use fewer workers")


def _exit(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(code)
