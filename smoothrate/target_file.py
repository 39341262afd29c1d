"""A target as one `.npz` file of plain arrays, which any framework can read."""

import io
from os import PathLike
from zipfile import BadZipFile

import numpy as np

from smoothrate._runkit.checks import InputError
from smoothrate._runkit.folder import as_path
from smoothrate._runkit.storage import FORMAT, DamagedFile, check_format, write_atomic
from smoothrate.spaces import SPACES
from smoothrate.targets import Target


def save_target(target: Target, path: str | PathLike[str]) -> None:
    content = io.BytesIO()
    np.savez(
        content,
        format=FORMAT,
        space=target.space.kind,
        a=target.space.a,
        truncation=target.truncation,
        p=target.p,
        theta=target.theta,
        active=target._blocks.active,
        frequencies=target._terms,
        coefficients=target.coefficients,
    )
    write_atomic(as_path("path", path), content.getvalue())


def load_target(path: str | PathLike[str]) -> Target:
    """Read what `target.save` wrote. Nothing is unpickled."""
    path = as_path("path", path)
    if not path.is_file():
        raise InputError(f"there is no file {path}; check the path")
    damaged = DamagedFile(f"{path} is damaged or not a target; give a file from target.save")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            check_format(path, stored["format"].item())
            space = SPACES[stored["space"].item()](stored["a"])
            truncation, p, theta = (stored[name].item() for name in ("truncation", "p", "theta"))
            target = Target(space, truncation, stored["coefficients"], p, theta)
            frequencies = stored["frequencies"]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile):
        raise damaged from None
    whole = target.coefficients.shape == (len(target._terms),)
    if not (whole and np.array_equal(frequencies, target._terms)):
        raise damaged
    return target
