"""A run's history as TensorBoard scalars."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grokadd.runs.folder import Evaluation
from smoothrate._runkit.checks import InputError

_OPTIONAL = ("weight_norm", "restricted_loss", "excluded_loss", "gini")


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs its package; run: pip install tensorboard")


@contextmanager
def tensorboard_log(
    folder: Path, history: list[Evaluation]
) -> Iterator[Callable[[Evaluation], None]]:
    """Yields a function that logs a row. The log starts again from `history`, so it has no gaps."""
    from torch.utils.tensorboard import SummaryWriter

    for earlier in (folder / "tensorboard").glob("events.out.tfevents.*"):
        earlier.unlink()
    with SummaryWriter(str(folder / "tensorboard")) as writer:

        def log(row: Evaluation) -> None:
            scalars = {"loss": row["loss"], "helix_r2": row["helix_r2"]}
            measures: Mapping[str, Any] = row
            scalars |= {name: measures[name] for name in _OPTIONAL if name in row}
            own = row.keys() - Evaluation.__annotations__.keys()  # a user's metrics
            scalars |= {name: measures[name] for name in own if measures[name] is not None}
            for split in ("train", "validation", "test"):
                if "loss" in row[split]:
                    scalars[f"loss/{split}"] = row[split]["loss"]
                scalars[f"accuracy/{split}"] = row[split]["accuracy"]
                for cell, count in row[split]["cells"].items():
                    scalars[f"{split}/{cell}"] = count["correct"] / count["total"]
            if "unmirrored" in row:
                scalars["accuracy/unmirrored"] = row["unmirrored"]["accuracy"]
            for name, value in scalars.items():
                writer.add_scalar(name, value, row["step"])
            writer.flush()

        for row in history:
            log(row)
        yield log
