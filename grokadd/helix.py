"""`python -m grokadd.helix`: how much of a set of number embeddings is a helix."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError, check_integer
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.storage import to_json

if TYPE_CHECKING:
    from grokadd.storage.run import Run


@dataclass(frozen=True)
class Flags:
    """Test number embeddings for a helix: none, periodic or circle, with the evidence."""

    source: Positional[str]
    """A run folder; a .npy, .csv or .safetensors matrix (row a is the number a); or hf:MODEL."""
    periods: tuple[float, ...] = (10,)
    """Periods T of the circles. For a run modulo p the default is p/k, for each key frequency k."""
    numbers: int | None = None
    """Use the numbers below this; by default a matrix's every row, and 100 of a model."""
    tensor: str | None = None
    """The matrix to read from safetensors weights; by default the token embedding."""
    layers: bool = False
    """For a run: fit the first operand's residual stream after each layer too."""
    patch: bool = False
    """For a run: remove, keep and rotate the helix, and score the model on test problems."""
    out: Path | None = None
    """A folder for the figure and the spectrum; by default nothing is written."""
    json: bool = False
    """Print JSON."""
    leading_space: bool = False
    """For hf: read the tokens that start with a space, as numbers inside a sentence do."""
    revision: str | None = None
    """For hf: a branch, tag or commit, such as step1000; by default main."""
    encoding: str | None = None
    """For a text matrix: its encoding, such as cp932; by default it is detected."""


def _open_run(flags: Flags, folder: Path) -> "tuple[Any, Run | None, Sequence[float]]":
    from grokadd.analysis.task_helix import natural_periods
    from grokadd.storage.embedding_source import final_embeddings, has_own_code
    from grokadd.storage.run import load_run

    if flags.tensor is not None:
        raise InputError("--tensor belongs to a .safetensors file or an hf: model; drop it")
    chosen = flags.periods if "periods" in given(flags) else None
    if has_own_code(folder):
        if flags.layers or flags.patch:
            raise InputError("--layers and --patch need a built-in task and model; drop them")
        matrix, periods = final_embeddings(folder)
        return matrix[: flags.numbers], None, chosen or periods
    run = load_run(folder)
    matrix = run.embeddings()
    return matrix[: flags.numbers], run, chosen or natural_periods(run.task, matrix)


def _open(flags: Flags) -> "tuple[Any, Run | None, Sequence[float]]":
    """The matrix, the run if there is one, and the periods to test."""
    from grokadd.tasks.tokens import NUMBER_TOKENS

    path = Path(flags.source).expanduser()
    is_model = flags.source.startswith("hf:")
    if not is_model and (flags.leading_space or flags.revision is not None):
        raise InputError("--leading-space and --revision belong to an hf: model; drop them")
    if flags.source and (path / "tokenizer.json").is_file():
        raise InputError(f"{path} holds a language model, not a run; give hf:{path}")
    if flags.source and path.is_dir():
        return _open_run(flags, path)
    if flags.layers or flags.patch:
        raise InputError("--layers and --patch need the model; give a run folder")
    if is_model:
        from grokadd.readers.hub import hub_embeddings

        matrix = hub_embeddings(
            flags.source.removeprefix("hf:"),
            flags.tensor,
            flags.numbers or NUMBER_TOKENS,
            leading_space=flags.leading_space,
            revision=flags.revision,
        )
        return matrix, None, flags.periods
    from grokadd.readers.matrix_file import read_matrix

    return read_matrix(path, flags.tensor, flags.numbers, flags.encoding), None, flags.periods


def main(flags: Flags) -> None:
    from grokadd.analysis.helix_fit import checked_periods, fit_helix
    from grokadd.readers.limits import MAX_ROWS
    from grokadd.reports.helix import helix_summary, write_files

    checked_periods(flags.periods)
    if flags.numbers is not None:
        check_integer("numbers", flags.numbers, 2, MAX_ROWS)
    matrix, run, periods = _open(flags)
    periods = checked_periods(periods)
    found = asdict(fit_helix(matrix, periods))
    if len(matrix) < (flags.numbers or 0):
        raise InputError(
            f"numbers is {flags.numbers}, but the source has {len(matrix)}; give fewer"
        )
    if run is not None and flags.layers:
        streams = run.operand_streams()[:, : flags.numbers]
        found["layers"] = [asdict(fit_helix(stream, periods)) for stream in streams]
    if run is not None and flags.patch:
        found["patching"] = run.patch_helix(periods)
    if flags.out is not None:
        write_files(flags.out, matrix, found, flags.source)
    if flags.json:
        print(to_json(found), end="")
        return
    print(helix_summary(found))


if __name__ == "__main__":
    run_command("grokadd.helix", Flags, main)
