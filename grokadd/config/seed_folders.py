"""The run folders of `--seeds`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grokadd.config.plan import RunPlan, plan_for
from grokadd.config.user_code import UserCode
from smoothrate._runkit.checks import InputError, check_seed
from smoothrate._runkit.folder import CONFIG

MAX_SEEDS = 1000


def seed_folders(out: Path, seeds: Sequence[int], seed_given: bool) -> dict[Path, int]:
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


def plan_for_seed(
    seeds: dict[Path, int],
    values: dict[str, Any],
    config: Path | None,
    user: UserCode,
    folder: Path,
) -> RunPlan:
    """`plan_for` one of the `seed_folders`."""
    return plan_for(folder, values | {"seed": seeds[folder]}, config, user)
