"""Numbers as people and spreadsheets write them: 0.5, 0,5, 1,024, 1 024, 1.024,5, 12%, 4k."""

import re
import unicodedata
from collections.abc import Iterable

_SUFFIXES = {"": 1.0, "%": 0.01, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
_NUMERAL = re.compile(r"([+-]?)(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)? ?([%kKMB]?)")
_PLAIN = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def _parts(text: str) -> re.Match[str] | None:
    plain = unicodedata.normalize("NFKC", text).replace("−", "-").strip().lstrip("'")
    return _NUMERAL.fullmatch(re.sub(r"(?<=\d)[ '’_](?=\d{3}(?!\d))", "", plain))


def is_numeral(text: str) -> bool:
    return bool(_PLAIN.fullmatch(text) or _parts(text))


def counts_up(texts: list[str]) -> bool:
    """Whether they are 0, 1, 2, … or 1, 2, 3, …"""
    return any(texts == [str(start + i) for i in range(len(texts))] for start in (0, 1))


def reads_either_way(text: str) -> bool:
    """Whether it is like 1,024 or 1.024: a thousand in one country and one in another."""
    parts = None if text.isdecimal() else _parts(text)
    return parts is not None and not parts[3] and _EITHER_WAY.fullmatch(parts[2]) is not None


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The marks that some numeral uses as its decimal mark beyond doubt."""
    marks: set[str] = set()
    for text in texts:
        may_add = ("." in text and "." not in marks) or ("," in text and "," not in marks)
        if (may_add or not text.isascii()) and (parts := _parts(text)):
            found = re.findall("[.,]", parts[2])
            if found and found.count(found[-1]) == 1 and not reads_either_way(text):
                marks.add(found[-1])
    return marks


def parse_numeral(text: str, decimal: str) -> float | None:
    """The value, with `decimal` as the decimal mark; None if the text is no such number."""
    if decimal == "." and _PLAIN.fullmatch(text):
        return float(text)
    if (parts := _parts(text)) is None:
        return None
    whole, _, fraction = parts[2].partition(decimal)
    if not re.fullmatch(r"\d*|[1-9]\d{0,2}([.,]\d{2,3})*[.,]\d{3}", whole) or re.search(
        r"\D", fraction
    ):
        return None
    digits = re.sub("[.,]", "", whole) or "0"
    return float(f"{parts[1]}{digits}.{fraction}0{parts[3] or ''}") * _SUFFIXES[parts[4]]
