"""Number embeddings of a Hugging Face model. Only the tokenizer and those rows are downloaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grokadd.readers.tensor_reader import Bytes, TensorReader, choose_embedding, local_bytes
from smoothrate._runkit.checks import InputError

_WEIGHTS = "model.safetensors"


@contextmanager
def _reading(model: str, name: str) -> Iterator[None]:
    """The hub's clients raise many kinds of error, and the tokenizer's a bare Exception."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot read {name} of {model} ({type(error).__name__}); check the name, the "
            "connection, and that the model has a tokenizer.json and safetensors weights"
        ) from None


def _whole_file(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def _file_bytes(model: str, name: str) -> Bytes:
    from huggingface_hub import get_session, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.utils import build_hf_headers

    if Path(model).is_dir():
        return local_bytes(Path(model, name))
    if isinstance(cached := try_to_load_from_cache(model, name), str):
        return local_bytes(Path(cached))
    url, headers = hf_hub_url(model, name), build_hf_headers()

    def read(start: int, count: int) -> bytes:
        ranged = headers | {"Range": f"bytes={start}-{start + count - 1}"}
        with get_session().stream("GET", url, headers=ranged, follow_redirects=True) as reply:
            if reply.raise_for_status().status_code != 206:
                raise InputError(f"the server sends no part of {name}; download {model} first")
            return bytes(reply.read())

    return read


def _number_tokens(model: str, count: int) -> list[int]:
    from tokenizers import Tokenizer

    with _reading(model, "tokenizer.json"):
        tokenizer: Any = Tokenizer.from_file(str(_whole_file(model, "tokenizer.json")))
    if hasattr(tokenizer, "compile"):  # from version 1
        tokenizer.padding = None
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_padding()
    ids: list[int] = []
    for number in map(str, range(count)):
        encoded = tokenizer.encode(number, add_special_tokens=False).ids
        # SentencePiece may put a lone space first.
        pieces = [(i, text) for i in encoded if (text := tokenizer.decode([i]).strip())]
        if [text for _, text in pieces] != [number]:
            fewer = f"give --numbers {number}, or " if len(ids) >= 20 else ""
            raise InputError(
                f"the tokenizer of {model} splits {number} into {[text for _, text in pieces]}, so "
                f"it has no embedding of its own; {fewer}use a model with a token for each number"
            )
        ids.append(pieces[0][0])
    return ids


def _weights(model: str, tensor: str | None) -> TensorReader:
    try:
        index = _whole_file(model, f"{_WEIGHTS}.index.json").read_text(encoding="utf-8")
    except Exception:  # the weights are in one file; a real fault shows when that is read
        return TensorReader(_file_bytes(model, _WEIGHTS), model)
    shards = json.loads(index)["weight_map"]
    return TensorReader(_file_bytes(model, shards[choose_embedding(shards, tensor, model)]), model)


def hub_embeddings(model: str, tensor: str | None, count: int) -> NDArray[np.float64]:
    """`model` is a name on the hub, or a folder. Row a is the token of a, with no leading space."""
    try:
        import huggingface_hub  # noqa: F401
        import tokenizers  # noqa: F401
    except ImportError:
        raise InputError(
            "hf: sources need two more packages; run: pip install huggingface_hub tokenizers"
        ) from None
    ids = _number_tokens(model, count)
    with _reading(model, _WEIGHTS):
        reader = _weights(model, tensor)
        return reader.rows(reader.embedding_name(tensor), ids)
