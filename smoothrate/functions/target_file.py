"""Targets and their samples as `.npz` files of plain arrays, which any framework can read."""

import io
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from numpy.typing import ArrayLike

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import as_path, check_writable
from smoothrate._runkit.storage import FORMAT, DamagedFile, check_format, write_atomic
from smoothrate.functions.piecewise import Piecewise
from smoothrate.functions.spaces import SPACES, Floats, Space
from smoothrate.functions.targets import Target

_NESTED = "importance_"  # the prefix of the arrays of an importance's h


def _arrays(target: Target) -> dict[str, Any]:
    space = target.space
    arrays = {
        "space": space.kind,
        "a": space.a,
        "truncation": target.truncation,
        "p": target.p,
        "theta": target.theta,
        "active": target._blocks.active,
        "frequencies": target._terms,
        "coefficients": target.coefficients,
    }
    if isinstance(space, Piecewise):
        unnamed = "own" if space._own else "target"
        arrays |= {
            "space": f"piecewise {space.kind}",  # so that an earlier release refuses the file
            "importance": space.importance if isinstance(space.importance, str) else unnamed,
            "channel": space.importance_channel,
            **{name: getattr(space, name) for name in ("gap", "beta", "reach")},
        }
        if space._correction:
            arrays |= {_NESTED + name: part for name, part in _arrays(space._correction).items()}
    return arrays


def save_target(target: Target, path: str | PathLike[str], **samples: Any) -> None:
    check_writable(path := as_path("path", path))
    content = io.BytesIO()
    np.savez(content, format=FORMAT, **_arrays(target), **samples)
    write_atomic(path, content.getvalue())


def _space(stored: Mapping[str, Any], own: Any) -> Space:
    kind = stored["space"].item()
    ranked = SPACES[kind.removeprefix("piecewise ")](stored["a"])
    name = stored["importance"].item() if kind.startswith("piecewise ") else None
    if name == "own" and not callable(own):
        raise InputError("the target uses your own importance function; pass it as importance=")
    if name != "own" and own is not None:
        raise InputError("the file holds the whole target; drop importance=")
    if name is None:
        return ranked
    law = {"gap": stored["gap"].item(), "beta": stored["beta"].item()}
    if name == "own":
        space = Piecewise(ranked, own, reach=stored["reach"].item(), **law)
    elif name == "level":
        space = Piecewise(ranked, **law)
    else:
        nested = {key.removeprefix(_NESTED): stored[key] for key in stored if _NESTED in key}
        space = Piecewise(ranked, correction := _target(nested, None), **law)
        space._correction = correction  # to the last bit; it was scaled before it was saved
        space.importance = correction if name == "target" else name
    return space._with_importance_at(stored["channel"].item())


def _target(stored: Mapping[str, Any], own: Any) -> Target:
    truncation, p, theta = (stored[name].item() for name in ("truncation", "p", "theta"))
    target = Target(_space(stored, own), truncation, stored["coefficients"], p, theta)
    whole = target.coefficients.shape == (len(target._terms),)
    if not (whole and np.array_equal(stored["frequencies"], target._terms)):
        raise KeyError("frequencies")
    return target


def load_target(
    path: str | PathLike[str], *, importance: Callable[[Floats], ArrayLike] | None = None
) -> Target:
    """Read what `target.save` or `target.export` wrote.

    Nothing is unpickled, so a piecewise target with your own `importance` needs it again here.
    """
    path = as_path("path", path)
    if not path.is_file():
        raise InputError(f"there is no file {path}; check the path")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            check_format(path, stored["format"].item())
            return _target(stored, importance)
    except InputError:
        raise
    except (
        OSError, ValueError, KeyError, TypeError, AttributeError, EOFError, BadZipFile, ZlibError
    ):  # fmt: skip
        raise DamagedFile(
            f"{path} is damaged or not a target; give a file from target.save"
        ) from None
