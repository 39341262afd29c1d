"""`grokadd helix`: how much of a set of number embeddings is a helix."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from smoothrate._runkit.checks import InputError, check_choice, check_integer
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.device import DEVICES, resolve_device
from smoothrate._runkit.storage import to_json

if TYPE_CHECKING:
    from grokadd.geometry.layers import Adder
    from grokadd.runs.run import Run

_log = logging.getLogger("grokadd.helix")


@dataclass(frozen=True)
class Flags:
    """Find the periods of number embeddings, and test them for a helix: circle, periodic, none."""

    source: Positional[str]
    """A run folder; a .npy, .csv or .safetensors matrix (row a is the number a); or hf:MODEL."""
    periods: tuple[float, ...] = (10,)
    """Periods T to fit, with all the evidence; others are searched for anyway. For a run modulo p
    the default is p/k, for each key frequency k. Otherwise the held-out fits by layer use 2, 5, 10
    and 100 by default."""
    numbers: int | None = None
    """Use the numbers below this; by default a matrix's every row, and 100 of a model."""
    tensor: str | None = None
    """The matrix to read from safetensors weights; by default the token embedding."""
    numbers_in: str | None = None
    """For a matrix: rows or columns; by default rows, and one that looks transposed is refused."""
    layers: bool = False
    """For a run or hf: fit the first operand's residual stream after each layer too. It is implied
    if the model spells a number in several tokens, which is then read at its last."""
    patch: bool = False
    """For a run or hf: put the fitted helix in the model, to test whether it is used."""
    out: Path | None = None
    """A folder for the figures, the periods and the spectrum; by default nothing is written."""
    json: bool = False
    """Print JSON."""
    leading_space: bool = False
    """For hf: read the tokens that start with a space, as numbers inside a sentence do."""
    revision: str | None = None
    """For hf: a branch, tag or commit, such as step1000; by default main."""
    encoding: str | None = None
    """For a text matrix: its encoding, such as cp932; by default it is detected."""
    prompt: str | None = None
    """For hf: with --layers or --patch, how a sum is posed, such as "{a} + {b} = {c}"."""
    device: str = "auto"
    """For hf: with --layers or --patch, where the model runs: auto, cpu or cuda."""


def _check_flags(flags: Flags) -> None:
    from grokadd.geometry.fit import MAX_ROWS
    from grokadd.geometry.matrix_file import LAYOUTS

    if flags.numbers is not None:
        check_integer("numbers", flags.numbers, 2, MAX_ROWS)
    if flags.numbers_in is not None:
        check_choice("numbers_in", flags.numbers_in, LAYOUTS)
    check_choice("device", flags.device, DEVICES)
    is_hub, runs_model = flags.source.startswith("hf:"), _runs_language_model(flags)
    is_file = not is_hub and not Path(flags.source).expanduser().is_dir()
    whole_model = "an hf: model with --layers or --patch"
    for name, is_given, applies, owner in (
        ("--leading-space", flags.leading_space, is_hub, "an hf: model"),
        ("--revision", flags.revision is not None, is_hub, "an hf: model"),
        ("--prompt", flags.prompt is not None, runs_model, whole_model),
        ("--device cuda", flags.device == "cuda", runs_model, whole_model),
        ("--encoding", flags.encoding is not None, is_file, "a text matrix"),
        ("--numbers-in", flags.numbers_in is not None, is_file, "a matrix file"),
        (
            "--tensor",
            flags.tensor is not None,
            is_file or (is_hub and not runs_model),
            "a .safetensors file, or an hf: model without --layers and --patch",
        ),
    ):
        if is_given and not applies:
            raise InputError(f"{name} belongs to {owner}; drop it")
    if flags.prompt is not None and flags.leading_space:
        raise InputError(
            "--prompt decides where spaces go; put them in it, and drop --leading-space"
        )


def _runs_language_model(flags: Flags) -> bool:
    return flags.source.startswith("hf:") and (flags.layers or flags.patch)


def _open_run(flags: Flags, folder: Path) -> "tuple[Any, Run | None, Sequence[float]]":
    from grokadd.geometry.fit import natural_periods
    from grokadd.runs.folder import final_embeddings, has_own_code
    from grokadd.runs.run import load_run

    chosen = flags.periods if "periods" in given(flags) else None
    if has_own_code(folder):
        if flags.layers or flags.patch:
            raise InputError("--layers and --patch need a built-in task and model; drop them")
        matrix, periods = final_embeddings(folder)
        return matrix[: flags.numbers], None, chosen or periods
    run = load_run(folder)
    matrix = run.embeddings()
    if flags.patch and (flags.numbers or len(matrix)) < len(matrix):
        raise InputError(f"--patch edits all {len(matrix)} numbers of a run; drop it or --numbers")
    return matrix[: flags.numbers], run, chosen or natural_periods(run.task, matrix)


def _open(flags: Flags) -> "tuple[Any, Run | None, Sequence[float]]":
    """The matrix, the run if there is one, and the periods to test."""
    from grokadd.tasks.tokens import NUMBER_TOKENS

    path = Path(flags.source).expanduser()
    if flags.source and (path / "tokenizer.json").is_file():
        raise InputError(f"{path} holds a language model, not a run; give hf:{path}")
    if flags.source and path.is_dir():
        return _open_run(flags, path)
    if flags.layers or flags.patch:
        raise InputError("--layers and --patch need the model; give a run folder or hf:MODEL")
    if flags.source.startswith("hf:"):
        from grokadd.geometry.hub import hub_embeddings

        matrix = hub_embeddings(
            flags.source.removeprefix("hf:"),
            flags.tensor,
            flags.numbers or NUMBER_TOKENS,
            leading_space=flags.leading_space,
            revision=flags.revision,
        )
        return matrix, None, flags.periods
    from grokadd.geometry.matrix_file import read_matrix

    rows = read_matrix(path, flags.tensor, flags.numbers, flags.encoding, flags.numbers_in)
    return rows, None, flags.periods


def _by_layer(adder: "Adder", flags: Flags, periods: list[float]) -> dict[str, Any]:
    """Kantamneni and Tegmark's fit and patch, with their periods unless user or task has others."""
    from grokadd.geometry.layers import PERIODS, fit_layers, patch_layers

    is_default = "periods" not in given(flags) and periods == list(flags.periods)
    chosen = PERIODS if is_default else periods
    found: dict[str, Any] = {}
    if flags.layers:
        found["layer_fits"] = fit_layers(adder.numbers, adder.streams, chosen)
    if flags.patch:
        found["layer_patching"] = patch_layers(adder, chosen)
    return found


def _search(streams: Sequence[Any]) -> dict[str, Any]:
    from grokadd.geometry.search import find_periods
    from grokadd.geometry.spectra import MIN_ROWS

    return {"search": asdict(find_periods(streams))} if len(streams[0]) >= MIN_ROWS else {}


def _test_run(run: "Run", count: int, flags: Flags, periods: list[float]) -> dict[str, Any]:
    from grokadd.geometry.adders import TaskAdder
    from grokadd.geometry.fit import fit_helix
    from grokadd.geometry.layers import MIN_NUMBERS
    from grokadd.models.transformer import Transformer
    from grokadd.tasks.splits import only, stacked

    found: dict[str, Any] = {}
    if flags.layers:
        streams = run.operand_streams()[:, :count]
        found |= _search([run.embeddings()[:count], *streams])
        found["layers"] = [asdict(fit_helix(stream, periods)) for stream in streams]
    if flags.patch:
        found["patching"] = run.patch_helix(periods)
    if count < MIN_NUMBERS:
        _log.warning("note: the held-out fits by layer need %d numbers or more", MIN_NUMBERS)
        return found
    assert isinstance(run.model, Transformer)  # `_open_run` refuses any other
    problems = stacked(only(run.plan.problems("test"), run.settings.cells))
    return found | _by_layer(TaskAdder(run.model, run.task, problems, count), flags, periods)


def _test_matrix(flags: Flags) -> tuple[Any, dict[str, Any]]:
    from grokadd.geometry.fit import checked_periods, fit_helix

    matrix, run, chosen = _open(flags)
    periods = checked_periods(chosen)
    found = asdict(fit_helix(matrix, periods)) | _search([matrix])
    if len(matrix) < (flags.numbers or 0):
        raise InputError(
            f"numbers is {flags.numbers}, but the source has {len(matrix)}; give fewer"
        )
    if run is not None:
        from grokadd.runs.report import embedding_note

        found |= {"embedding_note": note} if (note := embedding_note(run)) else {}
    if run is not None and (flags.layers or flags.patch):
        found |= _test_run(run, len(matrix), flags, periods)
    return matrix, found


def _test_language_model(flags: Flags, periods: list[float]) -> tuple[Any, dict[str, Any]]:
    from grokadd.geometry.adders import (
        PROMPT,
        SPACED_PROMPT,
        LanguageAdder,
        load_language_model,
        prompt_pieces,
    )
    from grokadd.geometry.fit import fit_helix
    from grokadd.geometry.layers import longest_stretch
    from grokadd.tasks.tokens import NUMBER_TOKENS

    usual = SPACED_PROMPT if flags.leading_space else PROMPT
    prompt = usual if flags.prompt is None else flags.prompt
    prompt_pieces(prompt)  # refuses a bad one before any download
    name, count = flags.source.removeprefix("hf:"), flags.numbers or NUMBER_TOKENS
    model = load_language_model(name, flags.revision, resolve_device(flags.device))
    adder = LanguageAdder(model, prompt, count)
    stretch = longest_stretch(adder.numbers)
    (matrix, *streams), found = adder.streams[:, stretch], {}
    if len(matrix) >= 2 * len(periods) + 3:
        found = asdict(fit_helix(matrix, periods))
        found |= _search([matrix, *streams] if flags.layers else [matrix])
        if flags.layers:
            found["layers"] = [asdict(fit_helix(stream, periods)) for stream in streams]
    found |= {
        "prompt": prompt,
        "split": int((adder.lengths > 1).sum()),
        "split_unevenly": bool((adder.lengths[1:] < adder.lengths[:-1]).any()),
        "left_out": count - len(adder.numbers),
        "consecutive": adder.numbers[stretch][[0, -1]].tolist(),
    }
    return matrix, found | _by_layer(adder, flags, periods)


def main(flags: Flags) -> None:
    from grokadd.geometry.fit import checked_periods
    from grokadd.geometry.hub import SplitNumbers
    from grokadd.geometry.report import helix_summary, write_files

    periods = checked_periods(flags.periods)
    _check_flags(flags)
    if not _runs_language_model(flags):
        try:
            matrix, found = _test_matrix(flags)
        except SplitNumbers:
            if flags.tensor is not None:
                raise
            _log.warning("note: some numbers take several tokens, so the model is run: --layers")
            flags = replace(flags, layers=True)
    if _runs_language_model(flags):
        matrix, found = _test_language_model(flags, periods)
    if flags.out is not None:
        write_files(flags.out, matrix, found, flags.source)
    if flags.json:
        print(to_json(found), end="")
        return
    print(helix_summary(found))
    if note := found.get("embedding_note"):
        print(f"\n{note}")


if __name__ == "__main__":
    run_command("grokadd.helix", Flags, main)
