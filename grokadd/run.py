"""`grokadd run`: train one model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

from grokadd.runs.recipes import Settings
from smoothrate._runkit.checks import InputError, check_seed
from smoothrate._runkit.command import given, run_command
from smoothrate._runkit.folder import CONFIG, REPORT, Stopwatch

MAX_SEEDS = 1000


@dataclass(frozen=True, kw_only=True)
class Flags(Settings):
    """Train a transformer on arithmetic, by default three-digit sums, and report what it learns."""

    from_run: Annotated[str | None, arg(name="from", metavar="RUN")] = None
    """A finished run whose weights to start from. Its recipe, sizes, task and split are the
    defaults."""
    task: str | None = None
    """Your own Task, as MODULE:NAME."""
    model: str | None = None
    """Your own factory from a task to a torch module, as MODULE:NAME."""
    out: Path = Path("runs/addition")
    """Run folder. The same command on the same folder resumes where it stopped."""
    config: Path | None = None
    """A run's config.json to repeat; other flags override it."""
    device: str = "auto"
    """auto, cpu or cuda."""
    threads: int | None = None
    """CPU threads; by default all cores."""
    seeds: tuple[int, ...] | None = None
    """Train a run for each of these seeds, in OUT/seed-N."""
    no_graphs: bool = False
    """On a GPU, take eager steps in place of replaying a CUDA graph."""
    tensorboard: bool = False
    """Also log each evaluation for TensorBoard, in the run folder."""
    dry_run: bool = False
    """Print the settings and an estimate of time and memory, and write nothing."""


def _seed_folders(out: Path, seeds: Sequence[int], seed_given: bool) -> dict[Path, int]:
    """`out/seed-N` for each seed N."""
    if seed_given:
        raise InputError("--seed and --seeds are both given; drop one")
    if not 0 < len(seeds) <= MAX_SEEDS:
        raise InputError(f"--seeds lists {len(seeds):,} seeds; give 1 to {MAX_SEEDS:,}")
    for index, seed in enumerate(seeds):
        check_seed("a seed", seed)
        if seed in seeds[:index]:
            raise InputError(f"--seeds lists {seed} twice; give each seed once")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("--seeds starts its own workers; run it without torchrun")
    if out.is_file() or (out / CONFIG).exists():
        raise InputError(f"{out} is a file or holds a run of its own; give --seeds another --out")
    return {out / f"seed-{seed}": seed for seed in seeds}


def main(flags: Flags) -> None:
    clock = Stopwatch()

    from grokadd.runs.plan import plan_for
    from grokadd.runs.user_code import import_code, user_code

    user, request = user_code(*import_code(flags.task, flags.model)), given(flags, Settings)
    if flags.from_run is not None:
        request["from_run"] = flags.from_run
    requests = {flags.out: request}
    if flags.seeds is not None:
        folders = _seed_folders(flags.out, flags.seeds, "seed" in request)
        requests = {folder: request | {"seed": seed} for folder, seed in folders.items()}
    # Bad input is refused here, before torch loads.
    runs = {folder: plan_for(folder, each, flags.config, user) for folder, each in requests.items()}

    import torch

    from grokadd.comparisons.seeds import Seeds
    from grokadd.runs.report import summary
    from grokadd.runs.run import read_run
    from grokadd.runs.training import Options, train_runs
    from grokadd.training.stack import CaptureFailed

    options = Options(flags.threads, not flags.no_graphs, flags.tensorboard, progress=True)
    try:
        if flags.dry_run:
            print(Seeds(flags.out, runs, flags.device, options).describe(start_up=clock.seconds))
        elif flags.seeds is not None:
            print((seeds := Seeds(flags.out, runs, flags.device, options)).train())
            seeds.exit_if_any_failed()
        elif train_runs(runs, flags.device, options):
            run = read_run(flags.out, runs[flags.out])
            print(f"{summary(run)}\n\nReport: {flags.out / REPORT}")
    except torch.OutOfMemoryError:
        raise SystemExit(
            "error: the GPU ran out of memory; free it or use --device cpu, and the run resumes"
        ) from None
    except CaptureFailed as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    run_command("grokadd.run", Flags, main)
