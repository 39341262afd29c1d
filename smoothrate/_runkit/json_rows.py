"""JSON and JSON Lines as the rows of a table."""

import json
import re
from typing import Any

from smoothrate._runkit.checks import InputError

_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
_NOT_SPACE = re.compile(r"\S")


def _flatten(value: Any, name: str = "") -> dict[str, str]:
    """Nested values get dotted names, such as test.loss."""
    if not isinstance(value, dict | list):
        return {name[1:]: "" if value is None else str(value).strip()}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in _flatten(item, f"{name}.{key}").items()}


def _records(document: Any) -> list[Any]:
    """A list, the one list of objects inside an object, an object of columns, or a lone record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if value and isinstance(value, list)}
    tables = [key for key, value in lists.items() if isinstance(value[0], dict | list)]
    if len(tables) > 1 or len({*map(len, lists.values())}) > 1 > len(tables):
        raise InputError(f"the lists {', '.join(lists)} are not one table; keep one list of rows")
    if tables or not lists:
        return lists[tables[0]] if tables else [document]
    if any(map(str.isdigit, lists)):
        raise InputError("numbered lists could be rows or columns; give one list of rows")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def json_records(text: str) -> list[dict[str, str]]:
    """Each record's cells by name."""
    documents, end = [], 0
    try:
        while start := _NOT_SPACE.search(text, end):
            document, end = _DECODER.raw_decode(text, start.start())
            documents.append(document)
        return [*map(_flatten, _records(documents[0]) if len(documents) == 1 else documents)]
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"the JSON is not valid ({error}); repair it") from None
