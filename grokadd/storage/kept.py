"""The weights that `keep_every` keeps through training: one file for each step."""

from numbers import Integral
from pathlib import Path

from grokadd.storage.checkpoints import Tensors, load_tensors, save_tensors
from smoothrate._runkit.checks import InputError

_FOLDER = "kept"


def _path(folder: Path, step: int) -> Path:
    return folder / _FOLDER / f"step-{step:09d}.safetensors"


def keep_weights(folder: Path, step: int, weights: Tensors) -> None:
    (folder / _FOLDER).mkdir(exist_ok=True)
    save_tensors(_path(folder, step), weights)


def kept_steps(folder: Path) -> list[int]:
    numbers = (path.stem[len("step-") :] for path in (folder / _FOLDER).glob("step-*.safetensors"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def read_kept(folder: Path, step: object) -> Tensors:
    steps = kept_steps(folder)
    if not steps:
        raise InputError(f"{folder} kept no steps; train with --keep-every, in another --out")
    if isinstance(step, bool) or not isinstance(step, Integral) or int(step) not in steps:
        shown = steps if len(steps) <= 8 else [*steps[:3], "…", *steps[-2:]]
        raise InputError(f"step {step!r} was not kept; choose from {', '.join(map(str, shown))}")
    return load_tensors(_path(folder, int(step)))[0]
