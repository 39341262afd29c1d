"""The front of every command: parsing, signals, messages and exit codes."""

import argparse
import contextlib
import io
import logging
import re
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from smoothrate._runkit.checks import InputError

if TYPE_CHECKING:
    from smoothrate._runkit.jobs import Resources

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


def resources_of(flags: Any, **more: Any) -> "Resources":
    """From the flags `device`, `workers`, `threads` and `scheduler`."""
    from smoothrate._runkit.jobs import Resources

    if flags.scheduler and flags.workers is not None:
        raise InputError("a Dask cluster has its own workers; drop --workers")
    names = ("device", "workers", "threads", "scheduler")
    return Resources(**{name: getattr(flags, name) for name in names}, **more)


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
        action(_parse(kind, program.replace(".", " ")))
    except InputError as error:
        _exit(2, f"error: {error}")
    except KeyboardInterrupt as stop:
        _exit(128 + getattr(stop, "number", signal.SIGINT), f"interrupted; {_RESUME}")
    except OSError as error:
        _exit(1, f"error: {error}; fix that, then {_RESUME}")
    except MemoryError:
        _exit(1, "error: out of memory; ask for less, or use fewer workers")


def run_subcommand(package: str, commands: Mapping[str, str]) -> None:
    """`package NAME …` does what `python -m package.NAME …` does."""
    parser = argparse.ArgumentParser(package, exit_on_error=False)
    choices = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, purpose in commands.items():
        choices.add_parser(name, help=purpose)
    try:
        name = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    except argparse.ArgumentError:
        _exit(2, f"error: there is no command {sys.argv[1]!r}; choose from {', '.join(commands)}")
    del sys.argv[1]
    sys.path.insert(0, "")  # as under `python -m`, so that MODULE:NAME finds this folder's modules
    module = import_module(f"{package}.{name}")
    run_command(f"{package}.{name}", module.Flags, module.main)


def _exit(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(code)
