"""Run the benchmarks, and print their tables as Markdown."""

import sys
from dataclasses import dataclass

import torch

from benchmarks import (
    addition,
    fourier,
    modular,
    piecewise,
    rate,
    readers,
    scaling,
    stacks,
    steps,
)
from benchmarks.timing import COLUMNS, Disagreement, Setup, Skipped
from smoothrate._runkit.checks import InputError, check_choice, check_integer
from smoothrate._runkit.command import run_command
from smoothrate._runkit.presentation import table
from smoothrate._runkit.threads import core_count, limit_threads

GROUPS = {
    "numpy": (COLUMNS, fourier.against_numpy),
    "finufft": (COLUMNS, fourier.against_finufft),
    "attention": (COLUMNS, rate.attention),
    "sweep": (COLUMNS, rate.sweep),
    "trained": (COLUMNS, rate.trained),
    "piecewise": (COLUMNS, piecewise.against_torch),
    "step": (COLUMNS, steps.with_dropout),
    "own-step": (COLUMNS, steps.with_own_parts),
    "muon-step": (COLUMNS, steps.with_muon),
    "modular": (COLUMNS, modular.step),
    "grokking": (modular.GROKKING_COLUMNS, modular.time_to_grok),
    "launches": (stacks.HOST_COLUMNS, stacks.host_work),
    "graphs": (COLUMNS, stacks.graphs),
    "stack": (COLUMNS, stacks.many_seeds),
    "accuracy": (COLUMNS, addition.time_to_accuracy),
    "scoring": (COLUMNS, addition.scoring),
    "readers": (COLUMNS, readers.against_csv),
    "shares": (scaling.SHARE_COLUMNS, scaling.shares),
    "growth": (scaling.GROWTH_COLUMNS, scaling.growth),
    "start": (scaling.START_COLUMNS, scaling.start_up),
}
_GPU_ONLY = {"graphs", "stack"}
# On a GPU the others would not use it, or would time one torch path against itself.
_ON_GPU = _GPU_ONLY | {"launches", "step", "accuracy", "scoring", "shares", "growth"}


@dataclass(frozen=True)
class Flags:
    """Measure each fast path beside its peers. Use an idle machine."""

    only: tuple[str, ...] = tuple(GROUPS)
    """Groups to run."""
    device: str = "cpu"
    """cpu or cuda."""
    threads: int | None = None
    """For us and the peers alike; by default all cores."""
    rounds: int = 3
    """Timed rounds of each contestant."""


def _check_device(name: str, device: str) -> None:
    if device == "cpu" and name in _GPU_ONLY:
        raise Skipped("it needs --device cuda")
    if device == "cuda" and name not in _ON_GPU:
        raise Skipped("it measures a CPU path")


def main(flags: Flags) -> None:
    check_choice("device", flags.device, ("cpu", "cuda"))
    check_integer("rounds", flags.rounds, 1, 1000)
    check_integer("threads", threads := flags.threads or core_count(), 1, core_count())
    for name in flags.only:
        check_choice("a group", name, GROUPS)
    if flags.device == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', and torch sees no GPU; give --device cpu")
    failed = False
    tables: dict[tuple[str, ...], list[list[str]]] = {}
    for name in flags.only:
        columns, measure = GROUPS[name]
        try:
            _check_device(name, flags.device)
            with limit_threads(threads):
                for row in measure(Setup(flags.device, threads, flags.rounds)):
                    print(" | ".join(row), file=sys.stderr)
                    tables.setdefault(columns, []).append(row)
        except Skipped as reason:
            print(f"skipped {name}: {reason}")
        except Disagreement as reason:
            print(f"failed {name}: {reason}")
            failed = True
    print("\n\n".join(table(columns, rows) for columns, rows in tables.items()))
    sys.exit(int(failed))


if __name__ == "__main__":
    run_command("benchmarks", Flags, main)
