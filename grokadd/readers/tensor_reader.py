"""Read some rows of the token embedding in a safetensors file."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from grokadd.readers.limits import check_shape
from smoothrate._runkit.checks import InputError

LANGUAGE_EMBEDDINGS = "wte|embed_tokens|embed_in|word_embeddings|tok_embeddings|shared"
# Patterns for the name of a token embedding, the surest first. T5 stores copies of `shared`.
_EMBEDDINGS = (
    r"\bshared\W+(weight|embedding)$",
    r"\b(wte|w_e|embed_in)\b|(tok|word|vocab|input|num|digit)[a-z]*[._/]?emb|emb[a-z]*_tok",
    "emb",
)
_OTHER_TABLES = r"(?<![a-z])(w?pe\b|w?pos|time|type|segment|rotary|rel|patch|(un|de)_?emb|out|head)"
_ANOTHER_MATRIX = "save the right matrix alone, or name it to grokadd.helix with --tensor"
_FRAMEWORKS = {"F64": "np", "F32": "np", "F16": "np", "BF16": "pt"}  # NumPy has no bfloat16


def _embeddings_among(names: list[str]) -> list[str]:
    spelled = {name: re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in names}
    tables = [name for name in names if not re.search(_OTHER_TABLES, spelled[name])]
    matches = ([name for name in tables if re.search(each, spelled[name])] for each in _EMBEDDINGS)
    return next(filter(None, matches), [])


def choose_embedding(names: Iterable[str], asked: str | None, source: str) -> str:
    names = list(names)
    if asked is not None:
        found = [name for name in names if name == asked]
    else:
        found = names if len(names) == 1 else _embeddings_among(names)
    if len(found) != 1:
        what = "no single token embedding" if asked is None else f"no matrix {asked!r}"
        some = ", ".join((found or names)[:4]) or "none is there"
        raise InputError(f"{source} has {what} ({some}); {_ANOTHER_MATRIX}")
    return found[0]


class TensorReader:
    def __init__(self, path: Path, source: str) -> None:
        self._path, self._source = path, source
        try:
            file = safe_open(path, "np")
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read {source} as safetensors ({error}); replace it") from None
        tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (no dict)
        self._matrices = {name: t for name, t in tensors.items() if len(t.get_shape()) == 2}

    def embedding_name(self, asked: str | None) -> str:
        return choose_embedding(self._matrices, asked, self._source)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._matrices[name].get_shape())

    def rows(self, name: str, wanted: Sequence[int]) -> NDArray[np.float64]:
        kind, (count, width) = self._matrices[name].get_dtype(), self.shape(name)
        check_shape((len(wanted), width))
        if kind not in _FRAMEWORKS:
            raise InputError(f"{name} is stored as {kind}; give one of {', '.join(_FRAMEWORKS)}")
        if max(wanted) >= count:
            raise InputError(f"{name} has {count} rows, too few for its tokens; {_ANOTHER_MATRIX}")
        matrix = safe_open(self._path, _FRAMEWORKS[kind]).get_slice(name)
        rows = (matrix[i : i + 1][0] for i in wanted)
        return np.array([row.float().numpy() if kind == "BF16" else row for row in rows], float)
