"""Read a user's text file, whichever editor or spreadsheet saved it."""

import re
from pathlib import Path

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
