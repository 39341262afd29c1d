"""Read a target back from the plain arrays of its `.npz` file."""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from numpy.typing import ArrayLike

from smoothrate._runkit.arrays import Floats
from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import as_path
from smoothrate._runkit.storage import DamagedFile, check_format
from smoothrate.spaces.piecewise import NESTED, Piecewise
from smoothrate.spaces.smoothness import SPACES, Space
from smoothrate.spaces.targets import Target


def _check_importance(stored: Mapping[str, Any], own: Any) -> None:
    is_own = "importance" in stored and stored["importance"].tolist() == "own"
    if is_own and not callable(own):
        raise InputError("the target uses your own importance function; pass it as importance=")
    if not is_own and own is not None:
        raise InputError("the file holds the whole target; drop importance=")


def _space(stored: Mapping[str, Any], own: Any) -> Space:
    kind = stored["space"].item()
    share = stored["interactions"].item() if "interactions" in stored else None
    ranked = SPACES[kind.removeprefix("piecewise ")](stored["a"], interactions=share)
    name = stored["importance"].item() if kind.startswith("piecewise ") else None
    if name is None:
        return ranked
    law = {"gap": stored["gap"].item(), "beta": stored["beta"].item()}
    if name == "own":
        space = Piecewise(ranked, own, reach=stored["reach"].item(), **law)
    elif name == "level":
        space = Piecewise(ranked, **law)
    else:
        nested = {key.removeprefix(NESTED): stored[key] for key in stored if NESTED in key}
        space = Piecewise(ranked, correction := _target(nested, None), **law)
        space.correction = correction  # to the last bit; it was scaled before it was saved
        space.importance = correction if name == "target" else name
    return space.with_importance_at(stored["channel"].item())


def _target(stored: Mapping[str, Any], own: Any) -> Target:
    truncation, p, theta = (stored[name].item() for name in ("truncation", "p", "theta"))
    target = Target(_space(stored, own), truncation, stored["coefficients"], p, theta)
    for name, expected in (("frequencies", target.terms), ("active", target.blocks.active)):
        if not np.array_equal(stored[name], expected):
            raise KeyError(name)
    return target


def load_target(
    path: str | PathLike[str], *, importance: Callable[[Floats], ArrayLike] | None = None
) -> Target:
    """Read what `target.save` or `target.export` wrote.

    Arguments:
        path: The `.npz` file.
        importance: Your own importance function, if the target has one. Nothing is unpickled, so
            the file cannot hold it.
    """
    path = as_path("path", path)
    if not path.is_file():
        raise InputError(f"there is no file {path}; check the path")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            check_format(path, stored["format"].item())
            _check_importance(stored, importance)
            try:
                return _target(stored, importance)
            except InputError as error:
                fault = str(error).partition(";")[0]
                raise DamagedFile(
                    f"{path} is damaged ({fault}); give a file from target.save"
                ) from None
    except InputError:
        raise
    except (
        OSError, ValueError, KeyError, TypeError, AttributeError, EOFError, BadZipFile, ZlibError
    ):  # fmt: skip
        raise DamagedFile(
            f"{path} is damaged or not a target; give a file from target.save"
        ) from None
