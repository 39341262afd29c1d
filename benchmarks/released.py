"""The fused step, and its compilation, beside those of the first release.

That release is taken from the repository's history, and runs in a process of its own.
"""

import os
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.addition import open_trainer
from benchmarks.timing import Setup, Skipped, Timing, race, require_agreement, row
from grokadd.training.trainer import BLOCK

RELEASE, SHAPES = "a10732a", ((64, 4), (32, 16))
ROOT = Path(__file__).resolve().parent.parent
_PEER = f"the engine of {RELEASE}"

# Takes a block of steps for each line that it reads, and prints the loss.
_SERVE_STEPS = """
import sys, torch
from grokadd.engines import open_engine
from grokadd.ranks import Ranks
from grokadd.settings import resolve
from grokadd.training import Trainer, model_for
width, layers, threads = map(int, sys.argv[1:])
plan = resolve({"recipe": "study", "width": width, "layers": layers, "steps": 10**5})
with open_engine(model_for(plan), threads) as engine:
    trainer = Trainer(plan, engine, Ranks(torch.device("cpu")))
    for _ in sys.stdin:
        print(trainer.train_block().item(), flush=True)
"""
# Starts a default run, and prints the seconds that numba compiled until its first evaluation.
_TIME_COMPILATION = """
import sys, grokadd
from numba.core.event import install_timer
with install_timer("numba:compile", print):
    try:
        grokadd.train(sys.argv[1], steps=2, eval_every=1, device="cpu", threads=1, progress=False,
                      on_eval=lambda row: sys.exit())
    except SystemExit:
        pass
"""


@contextmanager
def _released_tree() -> Iterator[Path]:
    with TemporaryDirectory() as scratch:
        archive = Path(scratch, "release.zip")
        command = ["git", "archive", f"--output={archive}", RELEASE, "grokadd", "smoothrate"]
        try:
            subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            raise Skipped(f"it needs git, and a checkout whose history holds {RELEASE}") from None
        with zipfile.ZipFile(archive) as files:
            files.extractall(scratch)
        yield Path(scratch)


def _python(tree: Path, script: str, *arguments: object, **variables: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(tree)} | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


@contextmanager
def _released_steps(tree: Path, *arguments: int) -> Iterator[Callable[[], float]]:
    def train_block() -> float:
        assert process.stdin and process.stdout
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with _python(tree, _SERVE_STEPS, *arguments) as process:
        yield train_block


def step_row(
    setup: Setup, width: int, layers: int, beside: str, peer: Callable[[], float], target: float
) -> list[str]:
    """`peer` takes a block of the same steps, and returns their summed mean losses."""
    with open_trainer(setup, recipe="study", width=width, layers=layers, steps=10**5) as trainer:
        ours, theirs = race(3 * setup.rounds, lambda: trainer.train_block().item(), peer)
    require_agreement("loss", abs(ours.output / theirs.output - 1), 1e-3)
    for timing in (ours, theirs):
        timing.seconds = [seconds / BLOCK for seconds in timing.seconds]
    threads = "one thread" if setup.threads == 1 else f"{setup.threads} threads"
    return row(f"study step at ({width}, {layers}), {threads}", beside, ours, theirs, target)


def step(setup: Setup) -> Iterator[list[str]]:
    with _released_tree() as tree:
        for width, layers in SHAPES:
            for threads in sorted({1, setup.threads}):
                with _released_steps(tree, width, layers, threads) as peer:
                    cells = step_row(
                        Setup("cpu", threads, setup.rounds), width, layers, _PEER, peer, 1.6
                    )
                yield [*cells[:-1], ""]  # the peer's memory would count its interpreter


def _compilation_seconds(tree: Path) -> float:
    with TemporaryDirectory() as scratch:
        process = _python(tree, _TIME_COMPILATION, Path(scratch, "run"), NUMBA_CACHE_DIR=scratch)
        return float(process.communicate()[0])


def compilation(setup: Setup) -> Iterator[list[str]]:
    ours, peer = Timing(), Timing()
    with _released_tree() as tree:
        for _ in range(setup.rounds):
            ours.seconds.append(_compilation_seconds(ROOT))
            peer.seconds.append(_compilation_seconds(tree))
    yield [*row("a first run's compilation", _PEER, ours, peer, 2)[:-1], ""]
