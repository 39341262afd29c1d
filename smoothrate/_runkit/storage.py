"""Files: users' text in any encoding, writes that are whole or absent, and strict JSON."""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from smoothrate._runkit.checks import InputError

MAX_BYTES = 100 * 2**20
# Among all encodings, a few bytes of text are too often taken for a rare one.
ENCODINGS = frozenset({"ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be",
                       "cp1252", "cp932", "cp1251", "gb18030"})  # fmt: skip
# A byte-order mark, a terminal's colours, and the end-of-file mark of DOS tools.
_UNSEEN = re.compile(r"\A\ufeff|\x1b\[[\d;]*[mK]|\x1a\Z")


def decode_file(
    path: Path, encoding: str | None = None, among: frozenset[str] = ENCODINGS
) -> tuple[str, str]:
    """The file's text and its encoding, which is detected unless it is given."""
    import chardet

    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check the path") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB; give a smaller file")
    if encoding is None:
        encoding = chardet.detect(content, include_encodings=among, max_bytes=MAX_BYTES)["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not text, or has terminal colour codes; try --encoding utf-8")
    try:
        return _UNSEEN.sub("", content.decode(encoding)), encoding
    except (LookupError, ValueError):
        raise InputError(f"cannot read {path} as {encoding!r}; give another --encoding") from None


def read_text(path: Path) -> str:
    return decode_file(path)[0]


FORMAT = 1
PARTIAL_SUFFIX = ".partial"


class DamagedFile(InputError):
    """A stored file that cannot be read."""


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Create the folder given as --out, and blame it if writing fails."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"cannot write to {folder} ({error.strerror}); give another --out"
        ) from None


def write_atomic(path: Path, content: bytes | str) -> None:
    """Replace `path` in one step, so a kill or a full disk leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def to_json(content: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False) + "\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomic(path, to_json(content))


def check_format(path: Path, version: object) -> None:
    if isinstance(version, bool) or not isinstance(version, int) or version < 1:
        raise DamagedFile(f'{path} has no valid "format" number; give a file that a run wrote')
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT}; "
            "upgrade smoothrate to open it"
        )


def read_json(path: Path, *, hand_edited: bool = False) -> dict[str, Any]:
    """The file's object, without its format number. An editor may have changed its encoding."""
    if not path.is_file():
        raise InputError(f"there is no file {path}; check the path")
    try:
        content = json.loads(read_text(path) if hand_edited else path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{path} is not valid JSON ({error}); repair or replace it") from None
    check_format(path, content.pop("format", None) if isinstance(content, dict) else None)
    return content
