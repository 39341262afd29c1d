"""Read a user's text file, whichever editor or spreadsheet saved it."""

import codecs
from pathlib import Path

from smoothrate._runkit.checks import InputError

MAX_BYTES = 100 * 2**20


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark; else Windows-1252."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check the path") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB; give a smaller file")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    elif len(content) > 1 and content[1::2].count(0) > 0.4 * len(content):
        text = content.decode("utf-16-le", errors="replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not text; save it as plain text or CSV")
    return text.rstrip("\x1a")
