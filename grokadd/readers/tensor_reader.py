"""Read some rows of one tensor from a safetensors file, here or on a server.

The safetensors library needs the whole file on disk, and NumPy has no bfloat16.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from grokadd.analysis.helix_fit import check_shape
from smoothrate._runkit.checks import InputError

Bytes = Callable[[int, int], bytes]  # (start, count) to that part of a file

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_EMBEDDING = re.compile(
    r"(^|\.)(wte|embed_tokens|embed_in|word_embeddings|tok_embeddings|shared|embeddings?)(\.weight)?$"
)
_MAX_HEADER = 100 * 2**20
_SKIPPED_BYTES = 2**16  # rows this near are read in one request


def local_bytes(path: Path) -> Bytes:
    def read(start: int, count: int) -> bytes:
        try:
            with path.open("rb") as file:
                file.seek(start)
                return file.read(count)
        except OSError as error:
            raise InputError(f"cannot read {path} ({error.strerror}); check the path") from None

    return read


def choose_embedding(names: Iterable[str], asked: str | None, source: str) -> str:
    names = list(names)
    if asked is not None:
        found = [name for name in names if name == asked]
    else:
        found = names if len(names) == 1 else [name for name in names if _EMBEDDING.search(name)]
    if len(found) != 1:
        what = "no single token embedding" if asked is None else f"no matrix {asked!r}"
        some = ", ".join((found or names)[:4]) or "none is there"
        raise InputError(f"{source} has {what}; name a matrix with --tensor ({some})")
    return found[0]


class TensorReader:
    def __init__(self, read: Bytes, source: str) -> None:
        self._read, self._source = read, source
        self._damaged = InputError(f"{source} is damaged or not a safetensors file; replace it")
        size = int.from_bytes(read(0, 8), "little")
        if size > _MAX_HEADER:
            raise self._damaged
        text = read(8, size)
        try:
            self._matrices = {
                name: (
                    entry["dtype"],
                    *map(int, entry["shape"]),
                    8 + size + entry["data_offsets"][0],
                )
                for name, entry in json.loads(text).items()
                if name != "__metadata__" and len(entry["shape"]) == 2
            }
        except (ValueError, TypeError, LookupError, AttributeError):
            raise self._damaged from None

    def embedding_name(self, asked: str | None) -> str:
        return choose_embedding(self._matrices, asked, self._source)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._matrices[name][1:3]

    def rows(self, name: str, wanted: Sequence[int]) -> NDArray[np.float64]:
        kind, count, width, start = self._matrices[name]
        check_shape((len(wanted), width))
        if kind not in _TYPES:
            raise InputError(f"{name} is stored as {kind}; give weights in {', '.join(_TYPES)}")
        if max(wanted) >= count:
            raise InputError(f"{name} has {count} rows, too few for its tokens; try --tensor")
        ids, places = np.unique(wanted, return_inverse=True)
        row_bytes = width * np.dtype(_TYPES[kind]).itemsize

        def fetch(run: NDArray[np.int64]) -> NDArray[np.generic]:
            size = int(run[-1] - run[0] + 1) * row_bytes
            if len(content := self._read(start + int(run[0]) * row_bytes, size)) != size:
                raise self._damaged
            return np.frombuffer(content, _TYPES[kind]).reshape(-1, width)[run - run[0]]

        runs = np.split(ids, 1 + np.flatnonzero((np.diff(ids) - 1) * row_bytes > _SKIPPED_BYTES))
        with ThreadPoolExecutor(8) as pool:
            rows = np.concatenate(list(pool.map(fetch, runs)))[places]
        if kind == "BF16":  # the upper half of a float32
            rows = (rows.astype(np.uint32) << 16).view(np.float32)
        return rows.astype(np.float64)
