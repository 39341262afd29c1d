"""Number embeddings of a Hugging Face model, from the hub or from a folder."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from grokadd.geometry.matrix_file import TensorReader, choose_embedding
from smoothrate._runkit.checks import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_log = logging.getLogger(__name__)
_WEIGHTS = "model.safetensors"
_SPACES = ("▁", "Ġ", " ")  # a leading space, as SentencePiece and byte-level vocabularies spell it


class SplitNumbers(InputError):
    """Some numbers have no token of their own, so the embedding has no row for them."""


def model_file(model: str, names: list[str], revision: str | None = None) -> Path:
    """The first of `names` that the model has, in its folder or in the hub library's cache."""
    from huggingface_hub import errors, hf_hub_download

    folder, cure = Path(model).expanduser(), "give a model that has it"
    if folder.is_dir() and revision is not None:
        raise InputError(f"--revision belongs to a model on the hub, and {model} is a folder")
    for name in names:
        try:
            if not folder.is_dir():
                return Path(hf_hub_download(model, name, revision=revision))
            if (folder / name).is_file():
                return folder / name
        except errors.LocalEntryNotFoundError as error:  # offline, the next name may be cached
            cure = f"it is not cached, and the hub failed ({error.__cause__}); check the connection"
        except errors.EntryNotFoundError:
            continue
        except errors.GatedRepoError:
            raise InputError(
                f"{model} is gated; accept its terms, and log in: hf auth login"
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{model} has no revision {revision!r}; check --revision") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"there is no folder or model {model!r}; check the name, or log in: hf auth login"
            ) from None
        except Exception as error:  # the HTTP client's errors have no stable base class
            raise InputError(f"cannot download {name} of {model} ({error}); try again") from None
    raise InputError(f"found no {names[0]} of {model}; {cure}")


@contextmanager
def _parsing(path: Path, cure: str) -> Iterator[None]:
    """The tokenizers library raises a bare Exception, or a Rust panic, which is not even that."""
    try:
        yield
    except (InputError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise InputError(f"cannot use {path} ({error}); {cure}") from None


def _number_tokens(
    tokenizer: "Tokenizer", model: str, count: int, leading_space: bool
) -> list[int]:
    """All in one form: a mix of "▁10" and "11" could fake a period."""

    def pieces(text: str) -> list[str]:
        return list(tokenizer.encode(text, add_special_tokens=False).tokens)

    def token(number: str, spaced: bool) -> int | None:
        if (space := pieces("0")[0][0]) in _SPACES:  # it adds a space itself, so look both forms up
            return tokenizer.token_to_id(space + number if spaced else number)
        found = tokenizer.encode(f" {number}" if spaced else number, add_special_tokens=False)
        is_whole = len(found.ids) == 1 and tokenizer.decode(found.ids).strip() == number
        return found.ids[0] if is_whole and (found.tokens[0][0] in _SPACES) == spaced else None

    reach = 0
    for spaced in (True,) if leading_space else (False, True):
        ids = [token(str(number), spaced) for number in range(count)]
        if None not in ids:
            _log.info("note: the tokens have %s leading space", "a" if spaced else "no")
            return [i for i in ids if i is not None]
        reach = max(reach, ids.index(None))
    split = pieces(f" {reach}" if leading_space else str(reach))
    fault = (
        f"splits {reach} into {split}"
        if len(split) > 1
        else f"has no token of that form for {reach}"
    )
    cure = f"give --numbers {reach}" if reach >= 20 else "use a model with a token for each number"
    other = ", or drop --leading-space" if leading_space else ""
    kind = SplitNumbers if len(split) > 1 else InputError
    raise kind(f"the tokenizer of {model} {fault}; {cure}{other}")


def _spellings(tokenizer: "Tokenizer", model: str, count: int) -> list[list[int]]:
    """The tokens that spell each number, without one that is only a space."""
    spellings, seen = [], set()
    for number in range(count):
        found = tokenizer.encode(str(number), add_special_tokens=False)
        ids = [i for i, piece in zip(found.ids, found.tokens, strict=True) if piece not in _SPACES]
        shares = frozenset((i, ids.count(i) / len(ids)) for i in ids)
        if not ids or shares in seen:
            raise InputError(
                f"the tokenizer of {model} spells {number} as {found.tokens}, whose mean does not "
                "tell it from other numbers; use a model with tokens of several digits"
            )
        seen.add(shares)
        spellings.append(ids)
    return spellings


@contextmanager
def _tokenizer(model: str, revision: str | None) -> Iterator["Tokenizer"]:
    """A faulty file may load and fail only in use, so errors in the block blame it too."""
    if not (find_spec("huggingface_hub") and find_spec("tokenizers")):
        raise InputError(
            "hf: sources need two more packages; run: pip install huggingface_hub tokenizers"
        )
    path = model_file(model, ["tokenizer.json"], revision)
    with _parsing(path, "it is damaged, or needs another version of tokenizers"):
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_padding()
        yield tokenizer


def _embedding(model: str, tensor: str | None, revision: str | None) -> tuple[TensorReader, str]:
    """The weights file that holds the token embedding, and its name there."""
    # As in transformers, a single file wins over an index, which may be stale.
    path = model_file(model, [_WEIGHTS, f"{_WEIGHTS}.index.json"], revision)
    if path.name != _WEIGHTS:
        with _parsing(path, "replace it"):
            shards = json.loads(path.read_bytes())["weight_map"]
            tensor = choose_embedding(shards, tensor, model)
            path = model_file(model, [shards[tensor]], revision)
    reader = TensorReader(path, model)
    return reader, reader.embedding_name(tensor)


def hub_embeddings(
    model: str,
    tensor: str | None,
    count: int,
    *,
    leading_space: bool = False,
    revision: str | None = None,
) -> NDArray[np.float64]:
    """(count, width), where row a is the token of a. `model` is a name on the hub, or a folder."""
    with _tokenizer(model, revision) as tokenizer:
        ids = _number_tokens(tokenizer, model, count, leading_space)
    reader, name = _embedding(model, tensor, revision)
    _log.info("note: read the tokens of 0 to %d from %s", count - 1, name)
    return reader.rows(name, ids)


def spelled_embeddings(model: str, count: int) -> NDArray[np.float64]:
    """(count, width), where row a is the mean of the tokens that spell a.

    Few models have a token for every number to 999. This is a start for training, and no evidence
    of a helix: the split numbers differ from the whole ones.
    """
    with _tokenizer(model, None) as tokenizer:
        spellings = _spellings(tokenizer, model, count)
    reader, name = _embedding(model, None, None)
    lengths = np.array([len(ids) for ids in spellings])
    if split := np.count_nonzero(lengths > 1):
        _log.info("note: %s splits %d numbers, which start at their tokens' mean", model, split)
    rows = reader.rows(name, [i for ids in spellings for i in ids])
    return np.add.reduceat(rows, lengths.cumsum() - lengths) / lengths[:, None]
